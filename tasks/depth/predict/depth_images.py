"""Depth and confidence as 16-bit PNG files."""

from pathlib import Path

import numpy as np
from PIL import Image

from tasks.depth.data.dataset import DepthRange
from tasks.depth.data.views import NO_DEPTH

MILLIMETRES = 1000
LEAST_STEPS = 500  # up to the typical depth of a scene that is not metric
PNG_EFFORT = 1  # of 9; noisy low bits hardly compress, however long it takes


def depth_scale(span: DepthRange, metric: bool) -> float:
    """Stored steps per unit of depth: 1000 where that fits, and else the largest power of ten that does."""
    if span.far * MILLIMETRES < NO_DEPTH and (metric or span.typical * MILLIMETRES >= LEAST_STEPS):
        return MILLIMETRES
    return float(10 ** np.floor(np.log10((NO_DEPTH - 1) / span.far)))


def write_depth(path: Path, depth: np.ndarray, scale: float) -> int:
    """Give the number of pixels that 16 bits cannot hold. They are stored as 0, for unknown, and never clipped."""
    steps = np.round(depth * scale)
    fits = (steps > 0) & (steps < NO_DEPTH)
    _write(path, np.where(fits, steps, 0))
    return int((~fits).sum())


def write_confidence(path: Path, confidence: np.ndarray) -> None:
    _write(path, np.round(np.nan_to_num(confidence).clip(0, 1) * np.iinfo(np.uint16).max))


def _write(path: Path, values: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values.astype(np.uint16)).save(path, compress_level=PNG_EFFORT)
