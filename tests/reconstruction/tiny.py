"""A tiny data set and model for the tests that every script must pass."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

TINY_MODEL = [
    *("--model.backbone", "tiny", "--model.backbone_stages", "1", "--model.input_size", "16"),
    *("--model.render_size", "16", "--model.width", "8", "--model.layers", "1", "--model.code_size", "16"),
    *("--model.octaves", "3", "--model.deformations", "2", "--model.coarse_cell", "0.35", "--model.fine_cell", "0.3"),
    *("--feature_size", "32", "--backbone_weights", "none"),
]


def cartoon(time=0, color=(200, 120, 40), neck=8):
    """A 64 x 48 picture of a striding animal, and its mask."""
    image, mask = Image.new("RGB", (64, 48), (30, 110, 60)), Image.new("L", (64, 48))
    stride = 4 * np.sin(time)
    for canvas, coat, head in ((image, color, (30, 20, 20)), (mask, 255, 255)):
        pen = ImageDraw.Draw(canvas)
        pen.ellipse((12, 16, 46, 30), coat)
        pen.line((42, 22, 50, 22 - neck), coat, 5)
        pen.ellipse((47, 18 - neck, 56, 25 - neck), head)
        for hip, swing in ((18, stride), (18, -stride), (39, stride), (39, -stride)):
            pen.line((hip, 26, hip + swing, 42), coat, 3)
    return image, mask


def write_video(folder, frames, **looks):
    for name in ("frames", "masks"):
        (folder / name).mkdir(parents=True)
    for i in range(frames):
        image, mask = cartoon(i, **looks)
        image.save(folder / "frames" / f"{i}.png")
        mask.save(folder / "masks" / f"{i}.png")
    return folder


def write_data(folder: Path, val_count: int) -> list[str]:
    """Two species, so that the bank, the hypotheses and the discriminator all take part."""
    write_video(folder / "train" / "tan" / "a", 6)
    write_video(folder / "train" / "blue" / "b", 4, color=(90, 120, 220), neck=15)
    for first in range(0, val_count, 8):
        write_video(folder / "val" / f"c{first}", min(8, val_count - first), neck=9 + first // 4)
    return ["--data", str(folder / "train"), "--val_data", str(folder / "val"), *TINY_MODEL]
