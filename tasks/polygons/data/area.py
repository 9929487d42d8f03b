"""The ground that --area names: where the labels are complete, or where to predict."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import UserError, heartbeat
from tasks.polygons.data.formats.placement import Footprints, MapFile, Reading, likely_cause
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.data.formats.vectors import read_map
from tasks.polygons.data.records import Scene, polygons_in
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import repair

log = logging.getLogger("quartet")

HAIRLINE = 1.0  # px: a gap or a strip of up to twice this comes from rounding, as between the squares of a task grid
SIDE_PIECES = 64  # a straight side across all the images is cut into so many, as it bends in another CRS
MEANT_SHARE = 0.1  # of a validation set's ground or buildings. An area that holds less only grazes the set.


class Area:
    """The polygons of a vector file as one piece of ground. On images with no georeference they are in pixels."""

    def __init__(self, path: Path, rasters: Sequence[Raster]) -> None:
        self.images = Footprints(rasters)
        self.file = read_map(path, self.images)
        if not len(self.file.polygons):
            raise UserError(f"--area {path} holds no polygon. Draw the area as polygons, not as lines or points.")
        if not self.images.unplaced:
            self._trim()
        self.meets_an_image = self.file.place(self.images)
        if self.file.reading.guess:
            log.warning(f"--area {path} is read {self.file.reading.guess}.")

    def over(self, raster: Raster) -> "shapely.Geometry":
        """The area in this raster's pixels, cut to it. It is empty if the two do not meet."""
        frame = shapely.box(*raster.box)
        pieces = shapely.intersection(repair(self.file.over(raster)), frame)
        ground = shapely.union_all(shapely.buffer(pieces, HAIRLINE, join_style="mitre"))
        for distance in (-2 * HAIRLINE, HAIRLINE):
            ground = shapely.buffer(ground, distance, join_style="mitre")
        return polygons_in(ground & frame)

    def require_overlap(self) -> None:
        if not self.meets_an_image:
            raise UserError(f"--area meets no image. {likely_cause(self.file, self.images.rasters[0])}")

    def _trim(self) -> None:
        """Keep what is near the images. The outline of a country may have no place in their CRS."""
        near = self.images.surroundings(Reading(self.file.crs))
        pieces = shapely.get_parts(shapely.intersection(repair(self.file.polygons), near))
        if len(pieces := pieces[shapely.area(pieces) > 0]):
            left, top, right, bottom = near.bounds
            pieces = shapely.segmentize(pieces, max(right - left, bottom - top) / SIDE_PIECES)
            self.file = MapFile(self.file.path, [(self.file.crs, pieces)])


def within_area(scenes: Sequence[Scene], path: Path, source: object, may_miss: bool = False) -> list[Scene]:
    """The scenes that the area meets, each with its part as its `area`.

    With `may_miss`, the scenes of `source` are all kept whole if the area seems to be drawn round other ground.
    """
    area = Area(path, [scene.raster for scene in scenes])
    inside = []
    for scene in scenes:
        heartbeat()
        if not (ground := area.over(scene.raster)).is_empty:
            is_whole = ground.covers(shapely.box(*scene.raster.box).buffer(-HAIRLINE))
            inside.append(replace(scene, area=None if is_whole else ground))
    share = sum(map(ground_in_use, inside)) / sum(map(ground_in_use, scenes))
    if may_miss and share < MEANT_SHARE and _count_buildings(inside) <= MEANT_SHARE * _count_buildings(scenes):
        log.warning(
            f"--area holds {share:.1%} of {source}, so this is taken to be fully labelled, and is scored whole."
        )
        return list(scenes)

    area.require_overlap()
    if not inside or not (may_miss or any(_count_buildings([scene]) for scene in inside)):
        raise UserError(f"No labelled building of {source} lies inside --area {path}. Draw it round the mapped ground.")
    log.info(f"--area holds {share:.1%} of {source}, on {len(inside)} of {len(scenes)} images. The rest is not used.")
    if len(area.images.unplaced) > 1:
        log.warning(f"{len(area.images.unplaced)} images have no georeference, so --area is the same pixels of each.")
    return inside


def ground_in_use(scene: Scene) -> float:
    """In square metres, or in pixels if their size is not known."""
    return float(scene.ground.area * np.prod(scene.raster.pixel_size or 1))


def _count_buildings(scenes: Sequence[Scene]) -> int:
    count = 0
    for scene in scenes:
        assert scene.labels is not None
        ground = scene.ground
        count += int(shapely.intersects(ground, shapely.centroid(scene.labels.near(ground.bounds))).sum())
    return count
