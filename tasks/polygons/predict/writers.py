"""Files that are written piece by piece, so that a city never has to fit in memory. Each appears only when whole."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from common import UserError
from tasks.polygons.data.formats.rasters import GDAL_CACHE_BYTES, Raster
from tasks.polygons.data.imagery import View
from tasks.polygons.geometry.frame_field import INTERIOR
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.predict.polygonize import Buildings
from tasks.polygons.predict.sweep import GRID, MapWriter

BATCH = 4096  # buildings that are held at a time
FIELDS = ("building", "score", "area_m2")
PROBABILITY_STEPS = 1024  # finer steps say nothing, and do not compress
NO_PROBABILITY = -1.0


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden path to write to. It takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem}.tmp{path.suffix}")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class JsonList:
    """The items of a JSON list, with no spaces."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.count = file, 0

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.file.write("," * (self.count > 0) + json.dumps(item, separators=(",", ":"), allow_nan=False))
            self.count += 1


@contextmanager
def json_list(path: Path, before: str = "[", after: str = "]") -> Iterator[JsonList]:
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(before)
        yield JsonList(file)
        file.write(after)


def attributes(buildings: Buildings, raster: Raster) -> list[np.ndarray]:
    """A column for each of FIELDS."""
    assert raster.pixel_size is not None
    areas = shapely.area(buildings.polygons) * np.prod(raster.pixel_size)
    return [np.full(len(areas), "yes", object), np.round(np.asarray(buildings.scores, float), 4), areas.round(1)]


class GeoPackage:
    """A layer `buildings` in the imagery's CRS. Imagery in other CRSs gets `buildings_2` and so on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.layers: dict[Any, str] = {}

    def add(self, buildings: Buildings, raster: Raster) -> None:
        """Buildings in the raster's pixels."""
        from pyogrio.raw import write

        is_new = raster.crs not in self.layers
        name = self.layers.setdefault(raster.crs, f"buildings_{len(self.layers) + 1}" if self.layers else "buildings")
        polygons = shapely.orient_polygons(shapely.transform(buildings.polygons, raster.to_world))
        write(
            str(self.path),
            shapely.to_wkb(polygons),
            attributes(buildings, raster),
            FIELDS,
            layer=name,
            driver="GPKG",
            geometry_type="Polygon",
            crs=raster.crs.to_wkt(version="WKT2_2019"),
            append=not is_new,
            dataset_options={"VERSION": "1.2"},  # older GIS programs warn of a newer one
        )


def refuse_to_replace_geopackage(path: Path) -> None:
    """It may hold someone's labels, or an earlier prediction to which they added layers."""
    import pyogrio

    if not path.exists():
        return
    try:
        layers = [name for name, _ in pyogrio.list_layers(path)]
        is_ours = all(tuple(pyogrio.read_info(path, layer=name)["fields"]) == FIELDS for name in layers)
    except pyogrio.errors.DataSourceError:
        is_ours = False
    if not is_ours:
        raise UserError(f"{path} is no earlier prediction, and would be replaced. Choose another --output_dir.")


@contextmanager
def probability_geotiff(path: Path, view: View) -> Iterator[MapWriter]:
    """A writer of the interior map, at the network's pixel size. Ground that is never written takes no space."""
    import rasterio
    from rasterio.windows import Window

    height, width = view.shape
    transform = view.raster.transform_of(step=tuple((1 / view.scale).tolist()))
    profile = {"driver": "GTiff", "count": 1, "dtype": "float32", "nodata": NO_PROBABILITY, "bigtiff": "if_safer"}
    profile |= {"tiled": True, "blockxsize": GRID, "blockysize": GRID, "compress": "deflate", "sparse_ok": True}
    profile |= {"width": width, "height": height, "crs": view.raster.crs, "transform": transform}
    with (
        replacing(path) as partial,
        rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES),
        rasterio.open(partial, "w", **profile) as dataset,
    ):
        dataset.descriptions = ("building probability",)

        def write(maps: np.ndarray, left: int, top: int) -> None:
            rounded = np.rint(maps[INTERIOR] * PROBABILITY_STEPS) / PROBABILITY_STEPS
            values = np.where(maps.any(axis=0), rounded, NO_PROBABILITY)  # all maps are 0 where there is no data
            dataset.write(values, 1, window=Window(left, top, values.shape[1], values.shape[0]))

        yield write


class Shelf:
    """Each image's buildings, kept in a temporary database until its town is finished."""

    def __init__(self) -> None:
        self.database = sqlite3.connect("")  # with no name, it spills to a file that is gone when it is closed
        self.database.execute("CREATE TABLE buildings (image INTEGER, outline BLOB, score REAL)")
        self.database.execute("CREATE INDEX by_image ON buildings (image)")
        self.counts: Counter[int] = Counter()

    def add(self, image: int, buildings: Buildings) -> None:
        rows = zip(shapely.to_wkb(buildings.polygons), buildings.scores.tolist(), strict=True)
        self.database.executemany("INSERT INTO buildings VALUES (?, ?, ?)", ((image, *row) for row in rows))
        self.counts[image] += len(buildings.polygons)

    def batches(self, image: int) -> Iterator[Buildings]:
        rows = self.database.execute("SELECT outline, score FROM buildings WHERE image = ? ORDER BY rowid", (image,))
        while some := list(islice(rows, BATCH)):
            outlines, scores = zip(*some, strict=True)
            yield Buildings(shapely.from_wkb(np.array(outlines, object)), np.array(scores))

    def close(self) -> None:
        self.database.close()
