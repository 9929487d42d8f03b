"""Scores: the table on screen, results.json, and the best weights of each validation set."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from common import ranks
from common.config import BaseConfig
from common.disk import write_json
from common.errors import UserError
from common.weights import export_weights, read_header

log = logging.getLogger("quartet")

Results = Mapping[str, Mapping[str, Any]]  # set -> {"count": N, "protocol": "...", metric: value}


def scores_of(result: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: float(value) for name, value in result.items() if name != "count" and not isinstance(value, str | None)
    }


def headline(name: str, result: Mapping[str, Any]) -> str:
    """One line with the scores that have a baseline (the first four), or else the first scores, and any `caveat`."""
    scores = scores_of(result)
    shown = [key for key in scores if f"baseline/{key}" in scores] or list(scores)
    parts = (
        f"{key} {scores[key]:.4g}"
        + (f" (baseline {scores[base]:.4g})" if (base := f"baseline/{key}") in scores else "")
        for key in shown[:4]
    )
    loss = f", loss {scores['loss/total']:.4g}" if "loss/total" in scores and "loss/total" not in shown[:4] else ""
    caveat = f"; {result['caveat']}" if result.get("caveat") else ""
    return f"{name}: {', '.join(parts)}{loss}{caveat}"


def table(name: str, result: Mapping[str, Any]) -> str:
    """A row per metric, and a column per prefix such as `baseline/`."""
    cells = {}
    for key, value in scores_of(result).items():
        column, _, row = ("", "", key) if key.startswith("loss/") else key.rpartition("/")
        cells[column, row] = f"{value:.4f}"
    columns, rows = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    lines = [["", *(column or "model" for column in columns)]]
    lines += [[row, *(cells.get((column, row), "") for column in columns)] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
    body = ("".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in lines)
    return "\n".join([f"{name}: {result.get('count', '?')} samples; {result.get('protocol', '')}", *body])


def write_results(cfg: BaseConfig, step: int, results: Results) -> None:
    """Print the scores and write results.json. Every rank must call it."""
    for name, result in results.items():
        log.info(table(name, result))
    ranks.on_main(lambda: write_json(cfg.folder / "results.json", {"step": step, "sets": results}))
    log.info(f"Results: {cfg.folder / 'results.json'}")
    if (cfg.folder / "pictures").exists():
        log.info(f"Pictures: {cfg.folder / 'pictures'}")


def keep_best(cfg: BaseConfig, results: Results, model: nn.Module, header: dict[str, Any]) -> dict[str, Any]:
    """Export `model` wherever it beats the best so far, and give set -> metric -> {score, step} of the best.

    The score to beat is read from the exported file itself, so the two agree whenever the job was killed.
    """
    wanted = [entry.rsplit(":", 1) for entry in cfg.best_metric]
    known = {metric for result in results.values() for metric in scores_of(result)}
    if wanted and known and not any(metric in known for metric, _ in wanted):
        log.warning(f"No best weights are kept: --best_metric names none of {', '.join(sorted(known))}.")
    best: dict[str, Any] = {}
    for name, result in results.items():
        scores = scores_of(result)
        for place, (metric, direction) in enumerate(pair for pair in wanted if pair[0] in scores):
            path = cfg.folder / "best" / name / f"{metric.replace('/', '_') if place else 'model'}.safetensors"
            try:
                stored = read_header(path, cfg.task)
            except UserError:  # none yet, or damaged
                stored = {}
            record = stored.get("best")
            sign = 1 if direction == "max" else -1
            if record is not None and (record["metric"], record.get("direction")) != (metric, direction):
                record = None  # --best_metric has changed
            resampled = record is not None and stored["config"].get("val_samples", 0) != cfg.val_samples
            if resampled and stored.get("count") != result.get("count"):
                log.warning(f"--val_samples has changed, so the best {metric} of {name} starts anew.")
                record = None
            if math.isfinite(scores[metric]) and (record is None or sign * scores[metric] > sign * record["score"]):
                record = {"metric": metric, "direction": direction, "score": scores[metric], "step": header["step"]}
                export_weights(model, path, {**header, "best": record, "count": result.get("count")})
            best.setdefault(name, {})[metric] = record
    return best
