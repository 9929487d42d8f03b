"""Running the network over a raster of any size, one row of blended tiles at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import UserError, added, heartbeat
from tasks.polygons.data.imagery import Window
from tasks.polygons.geometry.frame_field import INTERIOR, mirror, turn
from tasks.polygons.geometry.groups import linked_groups
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import NO_POLYGONS, Shape
from tasks.polygons.predict.polygonize import Buildings, PolygonizeConfig, polygonize

CONTEXT = 64  # px of maps that a building needs round it to come out as it would from the whole image
MAX_BUILDING = 2048  # px; anything longer is cut, so that memory stays bounded
MAX_BLOCK = 768  # px; a longer block of touching buildings is settled house by house
ACROSS, DOWN = 0, 1
MIN_TILE = 32  # px
MAX_ZOOM = 4
SNAP = 0.5  # px: a wall this near to that of a settled building is the same wall
# (mirrored, quarter turns). The half turn comes second: it cancels any shift that the network has learnt.
VIEWS = ((False, 0), (False, 2), (True, 1), (True, 3), (False, 1), (False, 3), (True, 0), (True, 2))

Reader = Callable[[Window], tuple[np.ndarray, np.ndarray]]  # to normalised pixels and their validity


@dataclass
class TileConfig:
    size: int = 768
    """Largest side of the tiles that large images are scored and predicted in, in pixels."""
    overlap: int = 128
    """How far neighbouring tiles overlap in prediction. They are blended there."""
    views: Literal[1, 2, 4, 8] = 4
    """Average the maps over this many flips and turns of each tile. Each costs one pass of the network."""
    zooms: tuple[float, ...] = added((), before=())
    """Also average over the tile enlarged by each of these factors, with half as many views. One view has none."""

    def __post_init__(self) -> None:
        if self.overlap < 0 or self.size < MIN_TILE:
            raise UserError(f"--tiles.size must be at least {MIN_TILE}, and --tiles.overlap cannot be negative.")
        if not all(1 / MAX_ZOOM <= zoom <= MAX_ZOOM for zoom in self.zooms):
            raise UserError(f"--tiles.zooms takes factors from {1 / MAX_ZOOM} to {MAX_ZOOM}, not {self.zooms}.")

    @property
    def description(self) -> str:
        """For the protocol of scores."""
        zoomed = f" and {self.views // 2} at zooms {list(self.zooms)}" if self.zooms and self.views > 1 else ""
        return f"{self.views} x flip and turn{zoomed}"

    def validate(self) -> None:
        """Check the options against each other. They are set one by one, so this must wait until all are."""
        if self.overlap > self.size // 2:
            raise UserError(f"--tiles.overlap {self.overlap} must be at most half of --tiles.size {self.size}.")


@torch.no_grad()
def predict_maps(
    model: nn.Module, image: np.ndarray, valid: np.ndarray, views: int = 1, zooms: Sequence[float] = ()
) -> np.ndarray:
    """The maps (6, H, W) of one tile (bands, H, W). They are 0 where it has no data."""
    if not valid.any():
        return np.zeros((6, *valid.shape), np.float32)

    images = torch.from_numpy(image)[None].to(next(model.parameters()).device)

    def seen(mirrored: bool, quarters: int, zoom: float = 1.0) -> Tensor:
        size = [max(1, round(side * zoom)) for side in valid.shape]
        zoomed = images if zoom == 1 else F.interpolate(images, size, mode="bicubic")
        logits, field = model((zoomed.flip(-1) if mirrored else zoomed).rot90(quarters, (-2, -1)))
        maps = turn(torch.cat([logits.sigmoid(), field], dim=1), -quarters)
        maps = mirror(maps) if mirrored else maps
        return maps if zoom == 1 else F.interpolate(maps, valid.shape, mode="bilinear")

    passes = [seen(*view) for view in VIEWS[:views]]
    passes += [seen(*view, zoom) for zoom in zooms for view in VIEWS[: views // 2]]
    return torch.cat(passes).mean(0).nan_to_num().cpu().numpy() * valid


def predict_strips(model: nn.Module, read: Reader, shape: Shape, cfg: TileConfig) -> Iterator[np.ndarray]:
    """An image's maps as strips (6, rows, W), from the top down. A pixel counts by how deep in its tile it lies."""
    cfg.validate()
    height, width = shape
    carried = np.zeros((7, 0, width), np.float32)  # the weighted sums of the maps, and the sum of the weights
    for (top, bottom), (next_top, _) in pairwise([*_spans(height, cfg), (height, height)]):
        total = np.zeros((7, bottom - top, width), np.float32)
        total[:, : carried.shape[1]] = carried
        for left, right in _spans(width, cfg):
            weight = np.outer(_depth(bottom - top), _depth(right - left))
            maps = predict_maps(model, *read((left, top, right, bottom)), cfg.views, cfg.zooms)
            total[:6, :, left:right] += weight * maps
            total[6, :, left:right] += weight
            heartbeat()
        finished, carried = total[:, : next_top - top], total[:, next_top - top :].copy()
        finished[:6] /= finished[6]
        yield finished[:6]


def polygonize_strips(strips: Iterable[np.ndarray], shape: Shape, cfg: PolygonizeConfig) -> Buildings:
    """The buildings of an image whose maps arrive in strips. Only a band of the maps is held at any time."""
    return all_of(settle_strips(strips, shape, cfg))


def settle_strips(strips: Iterable[np.ndarray], shape: Shape, cfg: PolygonizeConfig) -> Iterator[Buildings]:
    """As `polygonize_strips`, but it gives the buildings as soon as they are settled."""
    band, front = np.zeros((6, 0, shape[1]), np.float32), Front(DOWN, shape[0], cfg.min_area)
    for strip in strips:
        band, top = np.concatenate([band, strip], axis=1), front.start
        front.open(top + band.shape[1])
        if (band[INTERIOR] > cfg.level).any():
            yield front.settle(shifted(polygonize(band, cfg), (0, top)))
        front.close()
        band = band[:, front.start - top :].copy()


class Front:
    """Keeps buildings whole, and once each, while a window from `start` to `end` moves along an axis.

    A building is settled once a window shows it whole. One near the window's end waits, and the next window starts
    before it. So does its block, as the walls of neighbours are fitted together.
    """

    def __init__(self, axis: int, length: int, min_area: float) -> None:
        self.axis, self.length, self.min_area = axis, length, min_area
        self.start = self.end = self.seam = 0  # the seam is where the last window ended
        self.settled: list[np.ndarray] = [NO_POLYGONS]
        self.waiting: list[np.ndarray] = [NO_POLYGONS]

    def open(self, end: int) -> None:
        self.seam, self.end = self.end, end
        settled = np.concatenate(self.settled)
        self.settled = [settled[self._extent(settled)[1] > self.start]]
        self.before, self.waited = shapely.STRtree(self.settled[0]), shapely.STRtree(np.concatenate(self.waiting))
        self.waiting = [NO_POLYGONS]

    def settle(self, found: Buildings) -> Buildings:
        """Of some buildings in the open window, those that are new and finished."""
        polygons, scores = self._new(found)
        waits = self._must_wait(polygons)
        self.waiting.append(polygons[waits])
        may_be_seen_again = self._extent(polygons)[1] > self.end - MAX_BUILDING - CONTEXT
        self.settled.append(polygons[~waits & may_be_seen_again])
        return Buildings(polygons[~waits], scores[~waits])

    def close(self) -> None:
        first = self._extent(np.concatenate(self.waiting))[0].min(initial=self.end - CONTEXT)
        self.start = max(self.start, int(first) - CONTEXT)

    def _extent(self, polygons: np.ndarray) -> np.ndarray:
        """Where each starts and ends along the axis (2, N)."""
        return shapely.bounds(polygons).T[self.axis :: 2]

    def _must_wait(self, polygons: np.ndarray) -> np.ndarray:
        low, high = self._extent(polygons)
        waits = (high > self.end - CONTEXT) & (high - low < MAX_BUILDING) & (self.end < self.length)
        if not waits.any():
            return waits
        one, other = shapely.STRtree(polygons).query(polygons, "dwithin", SNAP)
        block = linked_groups(one, other, len(polygons))
        too_long = block[low < self.end - MAX_BLOCK]
        return waits | np.isin(block, np.setdiff1d(block[waits], too_long))

    def _new(self, found: Buildings) -> Buildings:
        """What is not settled yet, with the walls that it shares with settled buildings taken from those."""
        polygons, scores = [], []
        for polygon, score, high in zip(*found, self._extent(found.polygons)[1], strict=True):
            if high < self.seam - 1.5 * CONTEXT and not self._has_waited(polygon):
                continue  # the last window showed this ground better
            pieces = [polygon]
            if len(near := self.before.geometries[self.before.query(polygon, "dwithin", SNAP)]):
                taken = shapely.union_all(near)
                if (polygon & taken).area > polygon.area / 2 and high <= self.seam:
                    continue
                snapped = shapely.snap(polygon, shapely.extract_unique_points(shapely.multipolygons(near)), SNAP)
                rest = shapely.get_parts(shapely.make_valid(snapped, method="structure") - taken)
                pieces = list(rest[shapely.area(rest) > self.min_area])
            polygons += pieces
            scores += [score] * len(pieces)
        return Buildings(np.array(polygons, object), np.array(scores))

    def _has_waited(self, polygon: "shapely.Polygon") -> bool:
        near = self.waited.geometries[self.waited.query(polygon)]
        return bool(shapely.area(shapely.intersection(near, polygon)).sum() > polygon.area / 2)


def shifted(buildings: Buildings, offset: tuple[int, int]) -> Buildings:
    return Buildings(shapely.transform(buildings.polygons, lambda xy: xy + offset), buildings.scores)


def all_of(batches: Iterable[Buildings]) -> Buildings:
    return Buildings(*map(np.concatenate, zip((NO_POLYGONS, np.empty(0)), *batches, strict=True)))


def _spans(length: int, cfg: TileConfig) -> list[tuple[int, int]]:
    """The fewest equal tiles that cover a side."""
    count = max(1, math.ceil((length - cfg.overlap) / (cfg.size - cfg.overlap)))
    step = math.ceil((length - cfg.overlap) / count)
    return [(i * step, min((i + 1) * step + cfg.overlap, length)) for i in range(count)]


def _depth(length: int) -> np.ndarray:
    steps = np.arange(1, length + 1, dtype=np.float32)
    return np.minimum(steps, steps[::-1])
