"""The buildings of a raster of any size and shape, in bounded memory.

The raster is cut into swaths from left to right, and each is predicted in strips from the top down. Only the ground
that is asked for is visited.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from torch import nn
from tqdm import tqdm

from tasks.polygons.data.imagery import View, Window
from tasks.polygons.geometry.frame_field import INTERIOR
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.predict.inference import ACROSS, CONTEXT, Front, TileConfig, predict_strips, settle_strips, shifted
from tasks.polygons.predict.polygonize import Buildings, PolygonizeConfig

SWATH = 4096  # px
GRID = 256  # px: the maps of two swaths meet at a multiple of this, so that a tiled file gets whole tiles

MapWriter = Callable[[np.ndarray, int, int], None]  # takes maps (6, H, W) and the column and row of their corner


def sweep(
    model: nn.Module,
    view: View,
    ground: "shapely.Geometry",
    tiling: TileConfig,
    polygonizing: PolygonizeConfig,
    write_maps: MapWriter | None = None,
) -> Iterator[Buildings]:
    """The buildings on `ground`, a few at a time. Both are in the view's pixels."""
    height, width = view.shape
    shapely.prepare(ground)
    front = Front(ACROSS, width, polygonizing.min_area)
    pixels = round(ground.area)
    with tqdm(desc="predicting", total=pixels, unit="px", unit_scale=True, leave=False, disable=None, delay=2) as bar:

        def passed_on(strips: Iterable[np.ndarray], left: int, top: int) -> Iterator[np.ndarray]:
            """Swaths overlap, but each pixel is counted and written once."""
            first = max(left, front.seam - CONTEXT)
            stop = width if front.end == width else front.end - CONTEXT
            for strip in strips:
                own = strip[..., first - left : max(0, stop - left)]
                if write_maps and own.size:
                    write_maps(own, first, top)
                bar.update(min(int(np.count_nonzero(own[INTERIOR])), pixels - bar.n))  # the maps are 0 in gaps
                top += strip.shape[1]
                yield strip

        for end in _swath_ends(width):
            front.open(end)
            for left, top, right, bottom in _stretches(ground, (front.start, 0, end, height)):
                shape = (bottom - top, right - left)
                strips = predict_strips(model, _reader(view, ground, left, top), shape, tiling)
                for buildings in settle_strips(passed_on(strips, left, top), shape, polygonizing):
                    yield front.settle(shifted(buildings, (left, top)))
            front.close()


def _swath_ends(width: int) -> list[int]:
    step = math.ceil(width / math.ceil(width / SWATH) / GRID) * GRID
    return [*range(step + CONTEXT, width, step), width]


def _stretches(ground: "shapely.Geometry", swath: Window) -> list[Window]:
    """Windows, from the top down, round the ground in a swath. The rows between them hold none."""
    pieces = shapely.get_parts(shapely.intersection(ground, shapely.box(*swath)))
    bounds = shapely.bounds(pieces[shapely.area(pieces) > 0]).round(3)
    windows: list[Window] = []
    for x0, y0, x1, y1 in bounds[np.argsort(bounds[:, 1])].tolist():
        left, top, right, bottom = math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)
        if windows and top <= windows[-1][3]:
            last = windows.pop()
            left, top, right, bottom = min(left, last[0]), last[1], max(right, last[2]), max(bottom, last[3])
        windows.append((left, top, right, bottom))
    return [(left, top, right, bottom) for left, top, right, bottom in windows if left < right and top < bottom]


def _reader(
    view: View, ground: "shapely.Geometry", x: int, y: int
) -> Callable[[Window], tuple[np.ndarray, np.ndarray]]:
    """Reads windows that count from (x, y). One that misses the ground is nodata, which the network skips."""

    def read(window: Window) -> tuple[np.ndarray, np.ndarray]:
        left, top, right, bottom = window
        moved = (left + x, top + y, right + x, bottom + y)
        if ground.intersects(shapely.box(*moved)):
            return view.read(moved)
        shape = (bottom - top, right - left)
        return np.zeros((len(view.bands), *shape), np.float32), np.zeros(shape, bool)

    return read
