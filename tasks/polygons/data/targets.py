"""Polygons to training targets.

Polygons are augmented first and drawn afterwards, so angles are never resampled. The work is
proportional to the length of the walls, which keeps it cheap enough to do for every crop.
"""

import math
from typing import NamedTuple

import numpy as np

from tasks.polygons.geometry.frame_field import right_angled
from tasks.polygons.geometry.segments import Segments, coverage, crossings, ranges
from tasks.polygons.geometry.segments import mean_inside as mean_inside
from tasks.polygons.geometry.shapes import Shape

EDGE_WIDTH = 4.0  # px
CORNER_RADIUS = 2.0  # px
GAP_REACH = 12.0  # px from a wall; farther out the gap weight is 0
GAP_FALLOFF = 100.0  # px²: the gap weight is exp(-width² / GAP_FALLOFF)
# The published weights, in px:
GROWTH = 2.0  # gaps are measured between buildings that have grown by this much
AREA_REACH = 6.0  # a building's area counts up to this far from it
WEIGHT_REACH = 24.0  # farther from a wall the gap weight is below 0.01
WEIGHT_STEP = 4


class _Runs(NamedTuple):
    """The pixels near some walls, as runs along the rows. A pixel is in one run for each wall that it is near."""

    wall: np.ndarray  # (runs,)
    row: np.ndarray  # (runs,)
    length: np.ndarray  # (runs,)
    col: np.ndarray  # (pixels,), run after run

    def each(self, values: np.ndarray) -> np.ndarray:
        """A value for each run, repeated for its pixels. This is several times faster than indexing."""
        return values.repeat(self.length)

    def flat(self, shape: Shape) -> np.ndarray:
        """Each pixel's place in the flattened image."""
        return self.each(self.row * shape[1]) + self.col


def draw_targets(sides: Segments, walls: Segments, shape: Shape) -> dict[str, np.ndarray]:
    """Soft `interior`, `edge` and `corner` masks, and the nearest wall's `angle`, each (H, W)."""
    runs = _near_walls(walls, shape, reach=EDGE_WIDTH / 2 + 0.5)
    pixel, distance = runs.flat(shape), _distances(walls, runs)
    nearest = _smallest_at(pixel, distance, shape)
    wins = np.flatnonzero(distance == nearest[pixel])
    angle = np.zeros_like(nearest)
    angle[pixel[wins]] = runs.each(np.angle(walls.end - walls.start)[runs.wall])[wins]

    edge = np.zeros_like(nearest)
    edge[pixel[wins]] = _soft_mask(distance[wins], EDGE_WIDTH / 2)
    return {
        "interior": coverage(sides, shape),
        "edge": edge.reshape(shape),
        "corner": _discs(walls.start, shape, CORNER_RADIUS),
        "angle": angle.reshape(shape),
    }


def ideal_maps(polygons: np.ndarray, shape: Shape) -> np.ndarray:
    """The maps (6, H, W) that a perfect network would predict for these polygons."""
    sides = Segments.of(polygons)
    targets = draw_targets(sides, sides.select(~sides.along_border(shape)), shape)
    return np.stack([targets["interior"], targets["edge"], *right_angled(targets["angle"])])


def draw_gaps(walls: Segments, shape: Shape) -> np.ndarray:
    """U-Net's weight map: near 1 between two close buildings, 0 far from any such pair."""
    nearest, second, _ = _two_nearest(walls, shape, GAP_REACH)
    return np.exp(-((nearest + second) ** 2) / GAP_FALLOFF)


def draw_published_weights(sides: Segments, shape: Shape) -> dict[str, np.ndarray]:
    """What the paper weighs a pixel by, each (H, W): its `gap` weight, and the `area` of the building at it, or 0.

    Both reach far from the walls and change slowly, so they are worked out at every WEIGHT_STEP-th pixel.
    """
    height, width = shape
    nodes = (height // WEIGHT_STEP + 2, width // WEIGHT_STEP + 2)
    start, end = ((points - (0.5 + 0.5j)) / WEIGHT_STEP + (0.5 + 0.5j) for points in (sides.start, sides.end))
    coarse = Segments(start, end, sides.owner)
    nearest, second, owner = _two_nearest(coarse, nodes, WEIGHT_REACH / WEIGHT_STEP)
    areas = np.abs(np.bincount(sides.owner, (sides.start.conj() * sides.end).imag, minlength=1)) / 2  # by the shoelace
    covering = _filled(coarse, areas, nodes)

    is_inside = covering > 1e-3  # the sums leave rounding errors
    nearest, second = np.where(is_inside, 0, nearest * WEIGHT_STEP), second * WEIGHT_STEP
    apart = np.maximum(nearest - GROWTH, 0) + np.maximum(second - GROWTH, 0)
    gap = _stretched(_stretched(np.exp(-(apart**2) / GAP_FALLOFF).T).T)
    area = np.where(is_inside, covering, areas[owner] * (nearest <= AREA_REACH)).astype(np.float32)
    half = WEIGHT_STEP // 2
    area = area.repeat(WEIGHT_STEP, axis=1)[:, half : half + width].repeat(WEIGHT_STEP, axis=0)
    return {"gap": gap[:height, :width], "area": area[half : half + height]}


def _discs(centres: np.ndarray, shape: Shape, radius: float) -> np.ndarray:
    """A soft mask (H, W) of the pixels within `radius` of any of some complex points."""
    steps = np.arange(-math.ceil(radius), math.ceil(radius) + 1)
    rows, cols = np.floor(centres.imag)[:, None, None] + steps[:, None], np.floor(centres.real)[:, None, None] + steps
    distance = np.hypot(rows + 0.5 - centres.imag[:, None, None], cols + 0.5 - centres.real[:, None, None])
    inside = (rows >= 0) & (rows < shape[0]) & (cols >= 0) & (cols < shape[1])
    pixel = (rows * shape[1] + cols)[inside].astype(np.intp)
    mask = np.zeros(shape[0] * shape[1], np.float32)
    np.maximum.at(mask, pixel, _soft_mask(distance[inside].astype(np.float32), radius))
    return mask.reshape(shape)


def _stretched(values: np.ndarray) -> np.ndarray:
    """With rows put in between, by linear interpolation, so that the given ones are WEIGHT_STEP apart."""
    shares = np.arange(WEIGHT_STEP, dtype=np.float32)[:, None] / WEIGHT_STEP
    values = np.ascontiguousarray(values)[:, None]
    rows = shares * (values[1:] - values[:-1])
    rows += values[:-1]
    return rows.reshape(-1, values.shape[-1])


def _filled(sides: Segments, values: np.ndarray, shape: Shape) -> np.ndarray:
    """An image of each polygon's value where it covers a pixel's centre, and 0 elsewhere."""
    height, width = shape
    side, row, x = crossings(sides, height, scanlines=1)
    col = np.clip(np.rint(x), 0, width).astype(np.intp)
    signed = np.sign(sides.end.imag - sides.start.imag) * values[sides.owner]
    steps = np.bincount(row * (width + 1) + col, signed[side], minlength=height * (width + 1))
    return np.abs(steps.reshape(height, width + 1).cumsum(axis=1)[:, :width])


def _two_nearest(walls: Segments, shape: Shape, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each (H, W): the distances to the walls of the two nearest buildings, or infinity, and which is the nearer."""
    runs = _near_walls(walls, shape, reach)
    pixel, distance, owner = runs.flat(shape), _distances(walls, runs), runs.each(walls.owner[runs.wall])
    nearest = _smallest_at(pixel, distance, shape)
    wins = np.flatnonzero(distance == nearest[pixel])
    nearest_owner = np.zeros(nearest.shape, np.intp)
    nearest_owner[pixel[wins]] = owner[wins]
    distance[owner == nearest_owner[pixel]] = np.inf
    second = _smallest_at(pixel, distance, shape)
    return nearest.reshape(shape), second.reshape(shape), nearest_owner.reshape(shape)


def _near_walls(walls: Segments, shape: Shape, reach: float) -> _Runs:
    """The pixels whose centres lie within `reach` of each wall, along both axes."""
    height, width = shape
    start, span = walls.start - (0.5 + 0.5j), walls.end - walls.start  # centres on whole numbers
    wall, row = ranges(*_covered(start.imag, (start + span).imag, reach, height))

    # On each row, only the stretch of the wall within `reach` above or below can matter.
    rise = np.where(span.imag == 0, 1e-9, span.imag)[wall]
    along = np.clip((row - start.imag[wall] + np.array([[-reach], [reach]])) / rise, 0, 1)
    one_end, other_end = start.real[wall] + along * span.real[wall]
    left, right = _covered(one_end, other_end, reach, width)
    length = right - left
    col = (right - length.cumsum()).repeat(length)
    col += np.arange(len(col))
    return _Runs(wall, row, length, col)


def _covered(one_end: np.ndarray, other_end: np.ndarray, reach: float, size: int) -> np.ndarray:
    """The first and the stop (2, N) of the whole numbers below `size` that lie within `reach` of each span."""
    ends = np.array([np.minimum(one_end, other_end) - reach, np.maximum(one_end, other_end) + reach])
    return np.ceil(ends).clip(0, size).astype(np.intp)


def _distances(walls: Segments, runs: _Runs) -> np.ndarray:
    """From each pixel of the runs to its run's wall. It works in place, as this is most of a crop's cost."""
    start, span = walls.start - (0.5 + 0.5j), walls.end - walls.start
    offset = runs.each(1j * runs.row - start[runs.wall])
    offset.real += runs.col
    offset *= runs.each((1 / span)[runs.wall])  # the wall now runs from 0 to 1
    offset.real -= offset.real.clip(0, 1)
    distance = np.abs(offset)
    distance *= runs.each(np.abs(span)[runs.wall])
    return distance.astype(np.float32)


def _soft_mask(distance: np.ndarray, radius: float) -> np.ndarray:
    """1 within `radius`, and falling to 0 over the pixel that it ends in."""
    return (radius + 0.5 - distance).clip(0, 1)


def _smallest_at(pixel: np.ndarray, values: np.ndarray, shape: Shape) -> np.ndarray:
    """A flat image of the smallest value that falls on each pixel, infinite where none does."""
    image = np.full(shape[0] * shape[1], np.inf, np.float32)
    np.minimum.at(image, pixel, values)
    return image
