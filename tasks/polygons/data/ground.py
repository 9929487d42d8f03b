"""A set of scenes in the network's pixels. Its size is known from arrays, and a scene is made only when it is drawn."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tasks.polygons.data.formats.mosaic import Mosaic
from tasks.polygons.data.imagery import (
    CACHE_BYTES,
    MAX_ENLARGEMENT,
    Imagery,
    View,
    Window,
    fit_the_cache,
    resampled_shapes,
)
from tasks.polygons.data.records import Scene
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.segments import ranges
from tasks.vision.index import Rows

# A set of more than this many caches full is seldom found in it, so its workers spare that memory.
WORTH_CACHING = 4
KEPT_VIEWS, KEPT_VIEWS_UNCACHED = 16384, 256
LEAST_GROUND = 16  # px²: a tile with less in use is left out
INSET_STEP = 8  # px: insets are rounded to this, so that a scene needs few sets of triangles


class Place(NamedTuple):
    """A piece of a scene, in the network's pixels."""

    scene: Scene
    view: View
    window: Window


class Headers(NamedTuple):
    """What the scenes' sizes depend on, with a row for each."""

    shape: np.ndarray  # (N, 2)
    pixel_size: np.ndarray  # (N, 2), NaN if it is not known
    rows: np.ndarray  # (N, 2)
    kind: np.ndarray  # (N,): scenes with the same number have the same type of value and the same bands
    has_area: np.ndarray  # (N,)

    @classmethod
    def of(cls, scenes: Sequence[Scene]) -> "Headers":
        if isinstance(scenes, Rows):
            return cls(*map(scenes.column, cls._fields))
        rasters = [scene.raster for scene in scenes]
        kinds = [(r.dtype, r.band_count, r.colour_bands, r.band_names, r.alpha_bands) for r in rasters]
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
        return cls(
            np.array([raster.shape for raster in rasters], int).reshape(-1, 2),
            np.array([raster.pixel_size or (np.nan, np.nan) for raster in rasters]).reshape(-1, 2),
            np.array([scene.rows for scene in scenes]).reshape(-1, 2),
            np.array([numbers[kind] for kind in kinds], int),
            np.array([scene.area is not None for scene in scenes], bool),
        )


class Ground:
    """`regions` (N, 4) has the window in use of each scene, and `areas` (N,) how many of its pixels are in use.

    `whole_if_they_fit` suits many small reads of each scene.
    """

    def __init__(self, scenes: Sequence[Scene], imagery: Imagery, whole_if_they_fit: bool = False) -> None:
        self.scenes, self.imagery = scenes, imagery
        headers = Headers.of(scenes)
        scales = headers.pixel_size / (imagery.pixel_size or np.nan)
        height, width = resampled_shapes(headers.shape, scales).T
        top, bottom = np.rint(headers.rows * height[:, None]).astype(np.int64).T
        self.regions = np.column_stack([0 * width, np.minimum(top, height - 1), width, np.maximum(bottom, 1)])
        self.areas = window_areas(self.regions)
        self.patches: dict[int, Patch] = {}  # of the scenes that have an `area`
        for number in np.flatnonzero(headers.has_area).tolist():
            size = np.array([width[number], height[number]])
            patch = self.patches[number] = Patch(scenes[number].in_use, size / headers.shape[number, ::-1])
            self.regions[number] = np.minimum(patch.window, np.tile(size, 2))
            self.areas[number] = math.ceil(patch.ground.area)

        # A view refuses or warns of what does not suit the model. One of each sort of scene shows all of that now.
        sorts = headers.kind * 4 + np.isnan(headers.pixel_size[:, 0]) * 2 + (scales > MAX_ENLARGEMENT).any(axis=1)
        decoded = 0
        for first in np.sort(np.unique(sorts, return_index=True)[1]).tolist():
            pixels = int((height * width)[sorts == sorts[first]].sum())
            decoded += pixels * View(scenes[first].raster, imagery).bytes_per_pixel
        self.read_whole = whole_if_they_fit and fit_the_cache(decoded)
        in_use = self.areas.sum() / max(1, (height * width).sum())  # a mosaic's gaps are never read
        self.read_blocks = whole_if_they_fit and decoded * in_use <= CACHE_BYTES
        self.cached = decoded <= WORTH_CACHING * CACHE_BYTES
        self._recent: OrderedDict[int, tuple[Scene, View]] = OrderedDict()

    def at(self, number: int) -> tuple[Scene, View]:
        recent = self._recent
        if not self.cached and recent and (last := next(reversed(recent))) != number:
            recent[last][1].forget()
        if number not in recent:
            scene = self.scenes[number]
            view = View(scene.raster, self.imagery)
            view.read_whole |= self.read_whole
            view.read_blocks = self.read_blocks and isinstance(scene.raster, Mosaic)
            recent[number] = scene, view
            if len(recent) > (KEPT_VIEWS if self.cached else KEPT_VIEWS_UNCACHED):
                _, (_, oldest) = recent.popitem(last=False)
                oldest.forget()
        recent.move_to_end(number)
        return recent[number]

    def centre(self, number: int, inset: float, rng: np.random.Generator) -> np.ndarray:
        """A random point (x, y) of a scene's ground in use, `inset` from its border where there is room for that."""
        if number in self.patches:
            return self.patches[number].point(INSET_STEP * round(inset / INSET_STEP), rng)
        low, high = self.regions[number].reshape(2, 2)
        margin = np.minimum(inset, (high - low) / 2)
        return low + margin + rng.random(2) * (high - low - 2 * margin)

    def cell(self, number: int, region: Window, size: int, share: float) -> Window:
        """Of the crops that cover a region's ground in use, row after row, the one this share of the way through."""
        left, top, right, bottom = region
        if number in self.patches:
            cells = self.patches[number].cells(region, size)
            col, row = cells[min(int(share * len(cells)), len(cells) - 1)].tolist()
        else:
            rows, cols = math.ceil((bottom - top) / size), math.ceil((right - left) / size)
            row, col = divmod(min(int(share * rows * cols + 1e-9), rows * cols - 1), cols)
        x, y = min(left + (col + 1) * size, right), min(top + (row + 1) * size, bottom)  # the last ones are moved back
        return max(x - size, left), max(y - size, top), x, y

    def tiles(self, size: int) -> "Places":
        """The fewest equal windows of at most `size` a side that fill each region, less those with nothing in use."""
        corner, extent = self.regions[:, :2], self.regions[:, 2:] - self.regions[:, :2]
        counts = -(-extent // size)  # of columns and rows
        number, tile = ranges(np.zeros(len(corner)), counts.prod(axis=1))
        row, col = np.divmod(tile, counts[number, 0])
        cell, step = np.column_stack([col, row]), (extent / counts)[number]
        windows = np.rint(np.hstack([cell * step + corner[number], (cell + 1) * step + corner[number]])).astype(int)
        kept = np.ones(len(number), bool)
        for scene, patch in self.patches.items():
            own = slice(*np.searchsorted(number, [scene, scene + 1]))
            in_use = shapely.area(shapely.intersection(shapely.box(*windows[own].T), patch.ground))
            kept[own] = in_use >= min(LEAST_GROUND, in_use.max())
        return Places(self, number[kept], windows[kept])


class Patch:
    """Ground of any shape, in the network's pixels, which are `scale` (x, y) to one of its own."""

    def __init__(self, ground: "shapely.Geometry", scale: np.ndarray) -> None:
        self.ground = shapely.transform(ground, lambda xy: xy * scale)
        bounds = np.array(self.ground.bounds)
        self.window = np.concatenate([np.floor(bounds[:2]), np.ceil(bounds[2:])]).clip(min=0).astype(int)
        self._triangles: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._cells: dict[tuple[Window, int], np.ndarray] = {}

    def point(self, inset: int, rng: np.random.Generator) -> np.ndarray:
        """Drawn evenly from what lies `inset` from the border, and from the parts that are too narrow for that."""
        if inset not in self._triangles:
            core = self.ground.buffer(-inset, join_style="mitre")
            narrow = self.ground - core.buffer(2 * inset, join_style="mitre")
            triangles = shapely.get_parts(shapely.constrained_delaunay_triangles([core, narrow]))
            corners = shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]
            self._triangles[inset] = corners, shapely.area(triangles).cumsum()
        corners, ends = self._triangles[inset]
        return rng.dirichlet(np.ones(3)) @ corners[np.searchsorted(ends, rng.random() * ends[-1])]

    def cells(self, region: Window, size: int) -> np.ndarray:
        """The columns and rows (N, 2) of a region's grid whose middles are on the ground, or else one that meets it."""
        if (region, size) not in self._cells:
            left, top, right, bottom = region
            x, y = (np.arange(low, high, size) + size / 2 for low, high in ((left, right), (top, bottom)))
            shapely.prepare(self.ground)
            cells = np.argwhere(shapely.contains_xy(self.ground, x, y[:, None]))[:, ::-1]
            if not len(cells):
                inside = shapely.get_coordinates((self.ground & shapely.box(*region)).point_on_surface())
                cells = ((inside - (left, top)) // size).astype(int)
            self._cells[region, size] = cells
        return self._cells[region, size]


class Views(Sequence[View]):
    """Each scene's view, made when it is asked for."""

    def __init__(self, ground: Ground) -> None:
        self.ground = ground

    def __len__(self) -> int:
        return len(self.ground.scenes)

    def __getitem__(self, index: Any) -> Any:
        numbers = range(len(self))[index]
        return [self[number] for number in numbers] if isinstance(numbers, range) else self.ground.at(numbers)[1]


class Places(Sequence[Place]):
    """Windows (N, 4), each on the scene with its number (N,)."""

    def __init__(self, ground: Ground, numbers: np.ndarray, windows: np.ndarray) -> None:
        self.ground, self.numbers, self.windows = ground, numbers, windows

    @classmethod
    def listed(cls, ground: Ground, pairs: Sequence[tuple[int, Window]]) -> "Places":
        windows = np.array([window for _, window in pairs], int).reshape(-1, 4)
        return cls(ground, np.array([number for number, _ in pairs], int), windows)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Places(self.ground, self.numbers[index], self.windows[index])
        return Place(*self.ground.at(int(self.numbers[index])), tuple(self.windows[index].tolist()))


def window_areas(windows: np.ndarray) -> np.ndarray:
    left, top, right, bottom = windows.T
    return (right - left) * (bottom - top)
