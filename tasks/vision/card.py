"""The model card of a finished run, with which its folder can go to the Hugging Face hub as it is."""

import json
import logging
from typing import Any

from common import BaseConfig, Weights, ranks
from common.disk import write_atomically

log = logging.getLogger("quartet")

MARK = "<!-- Written by Quartet. Remove this line to keep your own changes. -->"
USAGE = """```python
import quartet

predictor = quartet.load("PATH_OR_HUB_NAME")
result = predictor("my_input")
```
"""
TASKS = {
    "depth": ("depth-estimation", "depth from posed video"),
    "polygons": ("image-segmentation", "building polygons from aerial images"),
    "hmr": ("keypoint-detection", "human meshes from photos"),
    "reconstruction": ("image-to-3d", "an articulated 3D animal from video"),
}


def write_model_card(cfg: BaseConfig) -> None:
    """Write README.md beside the run's final weights, if it has them. Every rank must call it."""
    ranks.on_main(lambda: _write(cfg))


def _write(cfg: BaseConfig) -> None:
    path = cfg.folder / "README.md"
    if not (cfg.folder / "model.safetensors").exists():
        return
    if path.exists() and MARK.encode() not in path.read_bytes():
        log.info(f"{path} is your own, so no model card was written.")
        return
    pipeline, subject = TASKS.get(cfg.task, ("other", cfg.task))
    data = ", ".join(f"`{path.name}`" for path in cfg.data) or "generated demo data"
    lines = [
        f"---\nlibrary_name: quartet\npipeline_tag: {pipeline}\ntags: [quartet]\n---\n{MARK}\n",
        f"# {cfg.folder.resolve().name}\n",
        f"A Quartet model for {subject}. It was trained on {data} for {Weights(cfg.folder).step} steps of",
        f"{cfg.batch_size} samples, and knows only data like that. `config.yaml` has all its options.\n",
        USAGE,
    ]
    if getattr(cfg, "body", None):
        lines.append("It needs the body file that it was trained with, which is not included: give `body=PATH`.\n")
    for name, result in json.loads((cfg.folder / "results.json").read_bytes())["sets"].items():
        lines += _scores(name, result)
    write_atomically(path, "\n".join(lines).encode())


def _scores(name: str, result: dict[str, Any]) -> list[str]:
    """The headline scores, which are those that have a trivial baseline."""
    rows = [
        f"| {metric} | {score:.4g} | {result[f'baseline/{metric}']:.4g} |"
        for metric, score in result.items()
        if score is not None and result.get(f"baseline/{metric}") is not None
    ]
    heading = f"## Scores on `{name}`\n\n{result.get('count')} samples; {result.get('protocol')}.\n"
    return [heading, "| Metric | Model | Trivial baseline |\n|---|---|---|", *rows, ""]
