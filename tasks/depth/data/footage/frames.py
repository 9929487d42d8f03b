"""Choosing sharp, well-spaced frames of a video by how far the picture moves, whatever the frame rate or the pace."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

SHARPNESS_SIZE, MOTION_SIZE = 640, 192  # pixels on the longer side at which each is measured
TILE = 48  # pixels; a shift of up to a third of that can be followed
LEAST_CONTRAST, LEAST_PEAK = 2.0, 0.25  # of a tile that can be followed: in grey levels, and of a perfect match
JITTER = 0.01  # of the longer side; shaking within this is no travel
WANTED_FRAMES = 30  # a clip with little motion is cut finer, to give so many
_WINDOW = np.outer(np.hanning(TILE), np.hanning(TILE)).astype(np.float32)
_BAND = np.exp(-(np.fft.fftfreq(TILE)[:, None] ** 2 + np.fft.rfftfreq(TILE) ** 2) / (2 * 0.2**2))  # finer is noise


def survey(greys: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each uint8 frame: how far the picture has travelled so far, in lengths of its longer side; its sharpness."""
    travels, sharpnesses = [], []
    anchor, travelled = None, 0.0
    for grey in greys:
        values = grey.astype(np.float32)
        curvature = 4 * values[1:-1, 1:-1] - values[2:, 1:-1] - values[:-2, 1:-1] - values[1:-1, 2:] - values[1:-1, :-2]
        sharpnesses.append(float(np.square(curvature).mean()) if curvature.size else 0.0)
        tiles = _tiles(grey)
        shift = 0.0 if anchor is None else _shift(anchor, tiles)
        travels.append(travelled + shift)
        if anchor is None or shift > JITTER:
            anchor, travelled = tiles, travelled + shift
    return np.maximum.accumulate(travels), np.array(sharpnesses)


def _tiles(grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The phases [N, TILE, TILE / 2 + 1] of overlapping tiles, and which of them have any texture."""
    height, width = (max(TILE, round(side * MOTION_SIZE / max(grey.shape))) for side in grey.shape)
    small = np.asarray(Image.fromarray(grey).resize((width, height), Image.Resampling.BILINEAR), np.float32)
    tiles = sliding_window_view(small, (TILE, TILE))[:: TILE // 2, :: TILE // 2].reshape(-1, TILE, TILE)
    spectra = np.fft.rfft2((tiles - tiles.mean((1, 2), keepdims=True)) * _WINDOW)
    return spectra / (np.abs(spectra) + 1e-6), tiles.std((1, 2)) > LEAST_CONTRAST


def _shift(before: tuple[np.ndarray, np.ndarray], after: tuple[np.ndarray, np.ndarray]) -> float:
    """The shift of the faster tiles, by phase correlation, since a subject that is circled hardly moves itself."""
    textured = before[1] | after[1]
    if not textured.any():
        return 0.0
    scores = np.fft.irfft2(before[0][textured] * after[0][textured].conj() * _BAND) / np.fft.irfft2(_BAND)[0, 0]
    tile = np.arange(len(scores))
    row, column = np.divmod(scores.reshape(len(scores), -1).argmax(1), TILE)
    peak, shifts = scores[tile, row, column], []
    for place, down, right in ((row, 1, 0), (column, 0, 1)):
        low, high = (scores[tile, (row + way * down) % TILE, (column + way * right) % TILE] for way in (-1, 1))
        fraction = (high - low) / (2 * (2 * peak - low - high) + 1e-9)  # the top of a parabola through the three
        shifts.append((place + TILE // 2) % TILE - TILE // 2 + fraction)
    distances = np.where(peak > LEAST_PEAK, np.hypot(*shifts), TILE / 3)  # a tile that is lost has moved out of reach
    return float(np.percentile(distances, 75)) / MOTION_SIZE


def choose(travel: np.ndarray, sharpness: np.ndarray, spacing: float, most: int) -> list[int]:
    """The sharpest frame of each stretch of travel. Frames that are about that far apart already are all kept."""
    total, count = float(travel[-1]), len(travel)
    if spacing == 0 or total == 0:
        travel, total, wanted = np.arange(count), count - 1, float(count)
    else:
        wanted = max(total / spacing, WANTED_FRAMES)
    if count <= min(most, 2 * wanted):
        return list(range(count))
    stretches = min(round(wanted), most)
    position = travel / total * stretches
    stretch = np.floor(position).clip(max=stretches - 1)
    merit = sharpness * (1 - np.square(position - stretch - 0.5))  # so that two chosen frames are seldom neighbours
    parts = np.split(np.arange(count), np.flatnonzero(np.diff(stretch)) + 1)
    return [int(part[merit[part].argmax()]) for part in parts]
