"""How the scores hold up when the poses are wrong."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tasks.depth.data.dataset import DepthSet
from tasks.depth.predict.pictures import plot_robustness

Scores = dict[str, Any]


def robustness(
    score: Callable[[DepthSet], Scores], data: DepthSet, settings: Sequence[str]
) -> tuple[Scores, dict[str, Scores]]:
    """The set's scores under its own poses, with each branch's `r_rel` added, and its scores under each setting."""
    curve = {setting: score(data.with_pose_noise(setting)) for setting in settings}
    scores = dict(curve.get("0") or score(data))
    if curve:
        for prefix in ("", "single/", "multi/", "baseline/"):
            errors = [result[f"{prefix}abs_rel"] for result in curve.values()]
            scores[f"{prefix}r_rel"] = np.mean(errors) + np.std(errors)
    return scores, curve


def score_sets(
    score: Callable[[DepthSet], Scores], sets: Mapping[str, DepthSet], settings: Sequence[str], plots: Path | None
) -> dict[str, Scores]:
    """Each set's scores, and one more set for each setting of the noise. Their curves are drawn into `plots`."""
    results = {}
    for name, data in sets.items():
        results[name], curve = robustness(score, data, settings)
        results |= {f"{name}_noise_{setting}": result for setting, result in curve.items()}
        if curve and plots:
            plot_robustness(plots / f"{name}_pose_noise.png", name, curve)
    return results
