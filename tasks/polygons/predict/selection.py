"""Which of the buildings that were found are kept, and which files they go to."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import UserError
from tasks.polygons.data.area import Area
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.data.formats.vectors import read_polygons
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.predict.polygonize import Buildings

log = logging.getLogger("quartet")


@dataclass
class OutputConfig:
    min_score: float = 0.0
    """Leave out buildings with a lower score, which runs from 0 to 1."""
    min_area: float = 0.0
    """Leave out smaller buildings, in square metres."""
    mapped: Path | None = None
    """A vector file of the buildings that are already mapped, such as an OpenStreetMap export. They are left out."""
    mapped_share: float = 0.2
    """A building counts as mapped if those in that file cover more than this share of it."""
    geopackage: bool = False
    """Also write buildings.gpkg, in the imagery's CRS."""
    probability: bool = False
    """Also write the probability of a building at each pixel, as a GeoTIFF."""

    def __post_init__(self) -> None:
        if not (0 <= self.min_score <= 1 and 0 <= self.mapped_share < 1):
            raise UserError("--output.min_score and --output.mapped_share must lie between 0 and 1.")
        if not self.min_area >= 0:
            raise UserError(f"--output.min_area is in square metres, and cannot be {self.min_area}.")


class Selection:
    """The area and the mapped buildings of some images, read once. `left_out` counts what they remove."""

    def __init__(
        self, cfg: OutputConfig, area: Path | None, rasters: Sequence[Raster], pixel_size: float | None
    ) -> None:
        """`pixel_size` is in metres, for the images that have none."""
        self.cfg, self.pixel_size = cfg, pixel_size
        self.left_out: Counter[str] = Counter()
        if cfg.min_area and not pixel_size and not all(raster.pixel_size for raster in rasters):
            raise UserError("--output.min_area is in square metres. Give the images' scale with --image_pixel_size.")
        self.area = Area(area, rasters) if area else None
        if self.area:
            self.area.require_overlap()
        self.mapped = _read_mapped(cfg.mapped, rasters) if cfg.mapped else {}

    def area_over(self, raster: Raster) -> "shapely.Geometry | None":
        """Where to predict, in the raster's pixels. None means everywhere."""
        return self.area.over(raster) if self.area else None

    def meets(self, raster: Raster) -> bool:
        return self.area is None or not self.area.over(raster).is_empty

    def keep(self, found: Buildings, raster: Raster, area: "shapely.Geometry | None") -> Buildings:
        """`found` and `area` are in the raster's pixels. A building on the area's border is kept whole, or not."""
        polygons, scores = found
        reasons = {}
        if area is not None:
            shapely.prepare(area)
            is_inside = shapely.intersects(area, shapely.point_on_surface(polygons))
            polygons, scores = polygons[is_inside], scores[is_inside]
        reasons["under --output.min_score"] = scores < self.cfg.min_score
        if self.cfg.min_area:
            square_metres = shapely.area(polygons) * np.prod(raster.pixel_size or np.full(2, self.pixel_size))
            reasons["under --output.min_area"] = square_metres < self.cfg.min_area
        if self.mapped:
            reasons["already mapped"] = self._share_mapped(polygons, raster) > self.cfg.mapped_share
        kept = np.ones(len(polygons), bool)
        for reason, applies in reasons.items():
            self.left_out[reason] += int((kept & applies).sum())
            kept &= ~applies
        return Buildings(polygons[kept], scores[kept])

    def _share_mapped(self, polygons: np.ndarray, raster: Raster) -> np.ndarray:
        tree, on_the_map = self.mapped[raster.crs], shapely.transform(polygons, raster.to_world)
        shares = np.zeros(len(polygons))
        for number, polygon in enumerate(on_the_map):
            if len(near := tree.query(polygon, "intersects")):
                mapped = shapely.transform(shapely.union_all(tree.geometries[near]), raster.to_pixels)
                shares[number] = (shapely.make_valid(mapped) & polygons[number]).area / polygons[number].area
        return shares


def _read_mapped(path: Path, rasters: Sequence[Raster]) -> dict[object, "shapely.STRtree"]:
    """The mapped buildings in each CRS that the images have."""
    for raster in rasters:
        if raster.transform is None:
            raise UserError(f"{raster.path} has no georeference, so --output.mapped cannot be laid over it.")
    # Each is read near all the images, as a mosaic in one CRS may have parts in another.
    systems = {raster.crs for raster in rasters}
    trees = {crs: shapely.STRtree(read_polygons(path, crs, rasters, buildings=True)) for crs in systems}
    boxes = ((raster.crs, shapely.Polygon(raster.to_world(raster.corners()))) for raster in rasters)
    if not any(len(trees[crs].query(box)) for crs, box in boxes):
        log.warning(f"No building in {path} lies on the images, so none is left out. Is its CRS right?")
    return trees
