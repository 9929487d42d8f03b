"""A tiny data set and model for the tests that every script must pass."""

from pathlib import Path

from tasks.depth.data.demo import write_scene

TINY_MODEL = [
    *("--model.backbone", "tiny", "--model.stages", "1", "--model.widths", "8", "8", "8", "8"),
    *("--model.planes", "8", "--model.bins", "8", "--model.head_width", "8", "--model.match_channels", "4"),
    *("--backbone_weights", "none", "--optimizer", "adamw"),  # on a model this small, Muon would double a step
]


def write_data(folder: Path, val_count: int) -> list[str]:
    write_scene(folder / "train", seed=0, frames=10, size=(24, 32))
    write_scene(folder / "val", seed=1, frames=max(3, val_count), size=(24, 32))
    for extra in sorted((folder / "val" / "depth").iterdir())[val_count:]:
        extra.unlink()
    return ["--data", str(folder / "train"), "--val_data", str(folder / "val"), *TINY_MODEL]
