"""Georeferenced files that adjoin or overlap, as one raster. A file is open only while a window of it is read."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from common import UserError, heartbeat
from tasks.polygons.data.formats.crs import LON_LAT, reproject
from tasks.polygons.data.formats.pasting import GRID_SLACK, Pixels, layers_of, read_layer, same_crs
from tasks.polygons.data.formats.rasters import METRES_PER_DEGREE, Raster
from tasks.polygons.geometry.groups import linked_groups
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import Box, Shape

log = logging.getLogger("quartet")

ADJOINING = 3.0  # px: files that are this near to each other are joined
HAIRLINE = 0.5  # px: a gap of up to twice this between files is closed in `Mosaic.ground`
BLOCK = 512  # px of the result that are read at a time. So little ground maps to any CRS by an affine transform.
FULL_SHARE = 0.9  # of its box: a mosaic that covers more has no gaps to speak of
GRID_SHARE = 0.25  # a mosaic has the finest grid that this share of its ground reaches
# A file's border as shares of its width and height. Its sides bend in another CRS, so each has four points.
RISING, FALLING = np.arange(4) / 4, 1 - np.arange(4) / 4
BORDER = np.column_stack([[*RISING, *[1] * 4, *FALLING, *[0] * 4], [*[0] * 4, *RISING, *[1] * 4, *FALLING]])


@dataclass(frozen=True)
class Mosaic(Raster):
    """A pixel comes from the first of the `parts` that has data there. The path and the bands are the first's."""

    parts: tuple[Raster, ...] = field(default=(), compare=False, repr=False)
    faults: dict[Path, str] = field(default_factory=dict, compare=False, repr=False)  # of parts that failed to read

    @cached_property
    def footprints(self) -> "shapely.STRtree":
        """Where each part lies, in the mosaic's pixels."""
        borders = self.to_pixels(_borders(self.parts, self.crs).reshape(-1, 2))
        return shapely.STRtree(shapely.polygons(_snapped(borders).reshape(len(self.parts), -1, 2)))

    @cached_property
    def ground(self) -> "shapely.Geometry":
        """All that the parts cover, in the mosaic's pixels."""
        return closed_union(shapely.simplify(self.footprints.geometries, GRID_SLACK))

    def sample_windows(self, side: int) -> list[tuple[int, int, int, int]]:
        if self.ground.area > FULL_SHARE * self.shape[0] * self.shape[1]:
            return super().sample_windows(side)
        # Windows on an even grid might all fall into gaps.
        some = shapely.centroid(self.footprints.geometries[:: -(-len(self.parts) // 16)])
        windows = np.tile(shapely.get_coordinates(some), 2) + np.multiply((-1, -1, 1, 1), side // 2)
        return [tuple(window) for window in windows.astype(int).clip(0, self.box[2:] * 2).tolist()]

    def read(self, box: Box, shape: Shape, bands: Sequence[int]) -> Pixels:
        pixels, valid = np.zeros((len(bands), *shape), self.dtype), np.zeros(shape, bool)
        step = np.subtract(box[2:], box[:2]) / shape[::-1]
        for top, left in product(range(0, shape[0], BLOCK), range(0, shape[1], BLOCK)):
            block = np.s_[..., top : top + BLOCK, left : left + BLOCK]
            height, width = valid[block].shape
            corners = box[:2] + step * np.array([(left, top), (left + width, top), (left, top + height)])
            self._fill(pixels[block], valid[block], corners, bands)
        return pixels, valid

    def _fill(self, pixels: np.ndarray, valid: np.ndarray, corners: np.ndarray, bands: Sequence[int]) -> None:
        """Read a block, whose top-left, top-right and bottom-left `corners` (3, 2) are in the mosaic's pixels."""
        heartbeat()
        low, high = corners.min(axis=0), corners.max(axis=0)
        margin = ADJOINING * max(1, (high[0] - low[0]) / valid.shape[1])  # resampling looks beyond the block
        near = np.sort(self.footprints.query(shapely.box(*low - margin, *high + margin), "intersects"))
        read = partial(self._read_part, bands=bands)
        for layer in layers_of([self.parts[number] for number in near.tolist()]):
            on_its_grid = move_pixels(corners, self, layer.files[0])
            values, has_data = read_layer(layer, on_its_grid, valid.shape, len(bands), read)
            if pixels.dtype.kind != "f":
                values = values.round().clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
            np.copyto(pixels, values, casting="unsafe", where=has_data & ~valid)
            valid |= has_data
            if valid.all():
                break

    def _read_part(self, part: Raster, box: Box, shape: Shape, bands: Sequence[int]) -> Pixels:
        """One damaged file among many is a gap."""
        own = dict(zip(self.colour_bands, part.colour_bands, strict=False))  # each keeps its colours where it likes
        try:
            wanted = [own.get(band, band) for band in bands]
            if max(wanted) > part.band_count:
                raise UserError(f"{part.path} has no band {max(wanted)}, unlike {self.path}.")
            return part.read(box, shape, wanted)
        except UserError as error:
            is_new = part.path not in self.faults
            self.faults[part.path] = str(error)
            if 2 * len(self.faults) > len(self.parts):
                raise
            if is_new:
                log.warning(f"{str(error).rstrip('.')}. Its ground is left out.")
            return np.zeros((len(bands), *shape), np.float32), np.zeros(shape, bool)


def mosaic_of(parts: Sequence[Raster]) -> Mosaic:
    """Georeferenced files as one raster, with finer ones on top. No file is opened."""
    parts = [parts[number] for number in _finest_first(parts)]
    ground = np.cumsum([np.prod(part.shape) * _metres(part) ** 2 for part in parts])
    sizes = [_size_class(part) for part in parts]
    grid = parts[sizes.index(sizes[np.searchsorted(ground, GRID_SHARE * ground[-1])])]

    points = _snapped(grid.to_pixels(_borders(parts, grid.crs).reshape(-1, 2)))
    low, high = np.floor(points.min(axis=0)), np.ceil(points.max(axis=0))
    width, height = (high - low).astype(int).tolist()
    header = {option.name: getattr(parts[0], option.name) for option in fields(Raster)}
    transform = grid.transform_of(tuple(low.tolist()))
    unplaced = replace(Raster(**header), shape=(height, width), is_photo=False, transform=transform, crs=None)
    return Mosaic(**vars(unplaced.assuming(grid.crs)), parts=tuple(parts))


def join_rasters(rasters: Sequence[Raster], overlapping_only: bool = False) -> list[Raster]:
    """A mosaic for each group of files. Those that stand alone stay as they are."""
    groups = [[rasters[number] for number in group] for group in groups_of(rasters, overlapping_only)]
    return [mosaic_of(group) if len(group) > 1 else group[0] for group in groups]


def groups_of(
    rasters: Sequence[Raster], overlapping_only: bool = False, kind: Callable[[Raster], Hashable] | None = None
) -> list[list[int]]:
    """The numbers of the files of each town, in their order. Only files of one `kind` join.

    By default those are files with the same type of value and the same number of bands.
    """
    alike = defaultdict(list)
    for number, raster in enumerate(rasters):
        if raster.crs is not None:
            alike[kind(raster) if kind else (raster.dtype, len(raster.colour_bands))].append(number)
    links = [np.empty((2, 0), int)]
    for numbers in map(np.array, alike.values()):
        outlines, pixel, first, same_as = _distinct_outlines([rasters[number] for number in numbers])
        tree = shapely.STRtree(outlines)
        if overlapping_only:
            pairs = tree.query(shapely.buffer(outlines, -ADJOINING * pixel), "intersects")
        else:
            pairs = tree.query(outlines, "dwithin", ADJOINING * pixel)
        links += [numbers[first[pairs]], np.array([numbers, numbers[first[same_as]]])]
    one, other = np.hstack(links)
    groups = defaultdict(list)
    for number, label in enumerate(linked_groups(one, other, len(rasters)).tolist()):
        groups[label].append(number)
    return list(groups.values())


def repeats(rasters: Sequence[Raster]) -> list[bool]:
    """Which files lie wholly under one other, as a second date of the same place does."""
    placed = [number for number, raster in enumerate(rasters) if raster.crs is not None]
    order = np.array(placed, int)[_finest_first([rasters[number] for number in placed])]
    is_repeat = np.zeros(len(rasters), bool)
    if len(order):
        outlines, pixel, first, _ = _distinct_outlines([rasters[number] for number in order])
        inner, outer = first[shapely.STRtree(outlines).query(shapely.buffer(outlines, -ADJOINING * pixel), "within")]
        is_repeat[order] = True
        is_repeat[order[np.setdiff1d(first, inner[outer < inner])]] = False
    return is_repeat.tolist()


def outlines_on_earth(rasters: Sequence[Raster]) -> np.ndarray:
    """Each georeferenced file's border as a polygon in degrees. One across the antimeridian goes beyond 180."""
    borders = _borders(rasters, LON_LAT)
    longitudes = borders[..., 0]
    longitudes += 360 * np.rint((longitudes[:, :1] - longitudes) / 360)
    return shapely.polygons(borders)


def move_pixels(xy: np.ndarray, source: Raster, target: Raster) -> np.ndarray:
    """Points (N, 2) from one georeferenced raster's pixels to another's."""
    if source.transform == target.transform and same_crs(source, target):
        return xy
    world = source.to_world(xy)
    return target.to_pixels(world if same_crs(source, target) else reproject(world, source.crs, target.crs))


def closed_union(polygons: np.ndarray) -> "shapely.Geometry":
    """The union, without hairline gaps and without the vertices where the seams were."""
    grown = shapely.union_all(shapely.buffer(polygons, HAIRLINE, join_style="mitre"))
    return shapely.simplify(shapely.buffer(grown, -HAIRLINE, join_style="mitre"), GRID_SLACK)


def _distinct_outlines(rasters: Sequence[Raster]) -> tuple[np.ndarray, ...]:
    """Outlines in degrees, the size of a pixel there, the first file with each outline, and each file's outline.

    Many files of one place would otherwise all be compared with each other.
    """
    outlines = outlines_on_earth(rasters)
    points = shapely.get_coordinates(outlines).reshape(len(rasters), -1)
    _, first, same_as = np.unique(points, axis=0, return_index=True, return_inverse=True)
    pixel = np.array([_metres(rasters[number]) for number in first]) / METRES_PER_DEGREE
    return outlines[first], pixel, first, same_as.ravel()


def _borders(rasters: Sequence[Raster], crs: Any) -> np.ndarray:
    """Points (N, 16, 2) round each file, in this CRS."""
    borders = np.array([raster.to_world(BORDER * raster.shape[::-1]) for raster in rasters])
    by_crs = defaultdict(list)
    for number, raster in enumerate(rasters):
        by_crs[raster.crs.wkt].append(number)
    for numbers in by_crs.values():
        own = rasters[numbers[0]].crs
        if isinstance(crs, str) or own != crs:
            borders[numbers] = reproject(borders[numbers].reshape(-1, 2), own, crs).reshape(len(numbers), -1, 2)
    return borders


def _snapped(xy: np.ndarray) -> np.ndarray:
    return np.where(np.abs(xy - np.rint(xy)) <= GRID_SLACK, np.rint(xy), xy)


def _finest_first(rasters: Sequence[Raster]) -> list[int]:
    return sorted(range(len(rasters)), key=lambda number: _size_class(rasters[number]))


def _size_class(raster: Raster) -> int:
    """The pixel size in steps of 19%: that of one set of tiles drifts with the latitude."""
    return round(4 * np.log2(_metres(raster)))


def _metres(raster: Raster) -> float:
    assert raster.pixel_size is not None
    return (raster.pixel_size[0] * raster.pixel_size[1]) ** 0.5
