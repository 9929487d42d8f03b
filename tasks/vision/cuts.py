"""Finding the cuts in a film: frames that differ from the one before far more than their neighbours do."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

CELLS = 16  # along each side of the thumbnails that are compared
MIN_JUMP = 0.035  # as a share of the range of colours
STANDS_OUT = 2.5  # times the largest jump nearby
NEARBY = 6  # frames to each side: enough to see past repeated frames, and to see a flash end


def find_cuts(pictures: Iterable[np.ndarray]) -> list[int]:
    """The places of the uint8 RGB pictures that begin a new shot. Fades, and shots of a few frames, are not found."""
    jumps = np.array([_jump(*pair) for pair in pairwise(map(_thumbnail, pictures))])
    if len(jumps) < 2:
        return []
    around = sliding_window_view(np.pad(jumps, NEARBY), 2 * NEARBY + 1)
    usual = np.delete(around, NEARBY, axis=1).max(1)
    return (1 + np.flatnonzero(jumps > np.maximum(MIN_JUMP, STANDS_OUT * usual))).tolist()


def _thumbnail(picture: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).resize((CELLS, CELLS), Image.Resampling.BOX), np.float32) / 255


def _jump(before: np.ndarray, after: np.ndarray) -> float:
    """How far each cell's colour is from the most alike of the nine around it before, so that motion counts little."""
    around = sliding_window_view(np.pad(before, ((1, 1), (1, 1), (0, 0)), "edge"), (3, 3), (0, 1))
    return float(np.abs(around - after[..., None, None]).mean(2).min((2, 3)).mean())
