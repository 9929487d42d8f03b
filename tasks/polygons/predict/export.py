"""What `--mode predict` writes: RFC 7946 GeoJSON, COCO results, pictures, and on request a GeoPackage and a GeoTIFF.

Each town goes through the network once. Its buildings are streamed to the files that all inputs share, and cut to each
image for that image's own files. Add a file in `_Export`.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common import Skipped, UserError, heartbeat
from tasks.polygons.data.formats.mosaic import Mosaic, mosaic_of, move_pixels, outlines_on_earth, repeats
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.data.imagery import View, resampled_shape, warn_once
from tasks.polygons.data.records import Scene
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import encode_rle, repair
from tasks.polygons.predict.inference import all_of
from tasks.polygons.predict.pictures import overview_of_batches
from tasks.polygons.predict.polygonize import Buildings
from tasks.polygons.predict.predictor import Predictor
from tasks.polygons.predict.sweep import MapWriter
from tasks.polygons.predict.writers import (
    FIELDS,
    GeoPackage,
    JsonList,
    Shelf,
    attributes,
    json_list,
    probability_geotiff,
    refuse_to_replace_geopackage,
    replacing,
)
from tasks.vision.files import output_stems
from tasks.vision.images import write_image

log = logging.getLogger("quartet")

DEGREE_DECIMALS = 9  # 0.1 mm: coarser rounding bends short walls
PIXEL_DECIMALS = 3
SHARED = "buildings"  # the stem of the files that hold all georeferenced input


def write_predictions(folder: Path, scenes: Sequence[Scene], predictor: Predictor) -> None:
    """Predict each town, and write its images' own files and those that all share."""
    with ExitStack() as files:
        export = _Export(folder, scenes, predictor, files)
        for town in export.towns:
            export.predict(town)
        if len(export.skipped) == len(scenes):
            export.skipped.report(0)  # it raises before empty files can replace an earlier prediction
    export.skipped.report(len(scenes) - len(export.skipped))
    if left_out := +export.selection.left_out:
        log.info("Left out: " + ", ".join(f"{count} buildings {reason}" for reason, count in left_out.items()))
    if export.features:
        log.info(f"{SHARED}.geojson: {export.features.count} buildings")
    log.info(f"Predictions: {folder}")


class _Export:
    """The files of one prediction. Images go by their numbers among the scenes."""

    def __init__(self, folder: Path, scenes: Sequence[Scene], predictor: Predictor, files: ExitStack) -> None:
        self.folder, self.scenes, self.predictor, self.cfg = folder, scenes, predictor, predictor.config.output
        self.stems, self.ids = _stems(scenes, folder), image_ids(scenes)
        self.rasters = [predictor.placed(scene.raster) for scene in scenes]
        self.skipped = Skipped("input")
        usable = [number for number in range(len(scenes)) if self._suits_the_model(number)]
        rasters = [self.rasters[number] for number in usable]
        self.towns = [[usable[place] for place in town] for town in predictor.towns(rasters)]
        self.placed_towns = [town for town in self.towns if self.rasters[town[0]].crs]
        self._refuse_to_replace_inputs()
        if not usable:
            self.skipped.report(0)
        self.selection = predictor.selection(rasters)

        self.results = files.enter_context(json_list(folder / "predictions.json"))
        self.features = self.geopackage = None
        if self.placed_towns:
            self.features = files.enter_context(_feature_collection(folder / f"{SHARED}.geojson"))
            if self.cfg.geopackage:
                self.geopackage = GeoPackage(files.enter_context(replacing(folder / f"{SHARED}.gpkg")))
                self.geopackage.add(all_of([]), self.rasters[self.placed_towns[0][0]])  # it is there even if empty
            self.footprints = shapely.STRtree(outlines_on_earth([raster for raster in rasters if raster.crs]))
            self.footprint_numbers = np.array([number for number in usable if self.rasters[number].crs])
        self.is_done = np.zeros(len(scenes), bool)

    def predict(self, town: list[int]) -> None:
        """Images outside the area get no files. One that lies wholly under another may show another date, so its
        own files get a pass of their own.
        """
        is_repeat = repeats([self.rasters[number] for number in town]) if len(town) > 1 else [False]
        wanted = {number for number in town if self.selection.meets(self.rasters[number])}
        alone = [number for number, repeat in zip(town, is_repeat, strict=True) if repeat and number in wanted]
        if alone:
            warn_once(f"Some images lie wholly under others. {SHARED}.geojson takes the finest there, or the first.")
        if wanted:
            self._pass(town, sorted(wanted - set(alone)), is_shared=True)
        for number in alone:
            self._pass([number], [number], is_shared=False)

    def _pass(self, numbers: list[int], written: list[int], is_shared: bool) -> None:
        """Predict some images together, and write the own files of those that are `written`."""
        rasters = [self.rasters[number] for number in numbers]
        number_of = {raster.path: number for raster, number in zip(rasters, numbers, strict=True)}
        with closing(Shelf()) as shelf:
            try:
                view = self.predictor.view(mosaic_of(rasters) if len(rasters) > 1 else rasters[0])
                is_shared = is_shared and view.raster.crs is not None
                with self._probability(view, numbers[0]) if is_shared else nullcontext() as write_maps:
                    for buildings in self.predictor.buildings(view, self.selection, write_maps):
                        if is_shared:
                            self._share(buildings, view.raster)
                        for raster, pieces in _cut_to_files(buildings, view, self.predictor.config.polygonize.min_area):
                            shelf.add(number_of[raster.path], pieces)
            except UserError as error:
                for _ in written:
                    self.skipped.add(error, "unusable")
                return
            self.is_done[numbers] = True
            for number in written:
                try:
                    self._write_own_files(number, shelf)
                except UserError as error:
                    self.skipped.add(error, "unusable")

    def _share(self, buildings: Buildings, raster: Raster) -> None:
        assert self.features is not None
        # Files of another kind, such as 16-bit beside 8-bit, are a town of their own, and may overlap this one.
        centres = shapely.transform(shapely.point_on_surface(buildings.polygons), raster.to_lon_lat)
        building, file = self.footprints.query(centres, "within")
        is_new = np.ones(len(centres), bool)
        is_new[building[self.is_done[self.footprint_numbers[file]]]] = False
        buildings = Buildings(buildings.polygons[is_new], buildings.scores[is_new])
        self.features.extend(_features(buildings, raster, self.features.count + 1))
        if self.geopackage and len(buildings.polygons):
            self.geopackage.add(buildings, raster)

    def _write_own_files(self, number: int, shelf: Shelf) -> None:
        raster, stem = self.rasters[number], self.stems[number]
        outlines = (buildings.polygons for buildings in shelf.batches(number))
        picture = overview_of_batches(View(raster, self.predictor.imagery), outlines)  # first, as a bad file fails here
        write_image(self.folder / f"{stem}_polygons.png", picture)
        where = {"stem": stem.as_posix()} if len(stem.parts) > 1 else {}  # tiles in z/x/y folders share their names
        for buildings in shelf.batches(number):
            results = coco_results(buildings, self.scenes[number], self.ids[number])
            self.results.extend(result | where for result in results)
        if raster.crs:
            with _feature_collection(self.folder / f"{stem}.geojson") as features:
                for buildings in shelf.batches(number):
                    features.extend(_features(buildings, raster, features.count + 1))
        else:
            warn_once("Images with no georeference get no GeoJSON. Their polygons are in predictions.json, in pixels.")
            if self.cfg.geopackage or self.cfg.probability:
                warn_once("Images with no georeference get no GeoPackage and no probability GeoTIFF.")
        log.info(f"{raster.path.name}: {shelf.counts[number]} buildings")
        heartbeat()

    def _probability(self, view: View, first: int) -> AbstractContextManager[MapWriter | None]:
        return probability_geotiff(self._probability_path(first), view) if self.cfg.probability else nullcontext()

    def _probability_path(self, first: int) -> Path:
        """For the town whose first image this is."""
        name = "probability.tif" if len(self.placed_towns) == 1 else f"probability/{self.stems[first]}.tif"
        return self.folder / name

    def _suits_the_model(self, number: int) -> bool:
        try:
            self.predictor.imagery.bands_of(self.rasters[number])
            resampled_shape(self.rasters[number], self.predictor.imagery.pixel_size)
        except UserError as error:
            self.skipped.add(error, "unusable")
            return False
        return True

    def _refuse_to_replace_inputs(self) -> None:
        """Before any work. An earlier prediction may be replaced, unless this one reads it."""
        outputs = [self.folder / f"{stem}.geojson" for stem in self.stems]
        if self.placed_towns:
            outputs.append(self.folder / f"{SHARED}.geojson")
        for path in outputs:
            refuse_to_replace_labels(path)
        if self.placed_towns and self.cfg.geopackage:
            outputs.append(self.folder / f"{SHARED}.gpkg")
            refuse_to_replace_geopackage(outputs[-1])
        if self.cfg.probability:
            outputs += [self._probability_path(town[0]) for town in self.placed_towns]
        inputs = [self.cfg.mapped, self.predictor.config.area, *(raster.path for raster in self.rasters)]
        read = {path.resolve() for path in inputs if path}
        if clash := next((path for path in outputs if path.resolve() in read), None):
            raise UserError(f"{clash} is an input, and would be replaced. Choose another --output_dir.")


def _stems(scenes: Sequence[Scene], folder: Path) -> list[Path]:
    """An image that is named like the shared files gets a folder."""
    stems = output_stems([scene.raster.path for scene in scenes], folder)
    return [stem / stem if str(stem).lower() == SHARED else stem for stem in stems]


def _cut_to_files(buildings: Buildings, view: View, min_area: float) -> Iterator[tuple[Raster, Buildings]]:
    """The pieces on each file of the view's raster, in that file's pixels. `min_area` is in the network's pixels."""
    town = view.raster
    if not isinstance(town, Mosaic) or len(town.parts) == 1:
        yield town, buildings
        return
    building, file = town.footprints.query(buildings.polygons, "intersects")
    for number in np.unique(file).tolist():
        part, on_it = town.parts[number], building[file == number]
        moved = repair(shapely.transform(buildings.polygons[on_it], partial(move_pixels, source=town, target=part)))
        frame = shapely.box(*part.box)
        cut = np.where(shapely.covers(frame, moved), moved, shapely.intersection(moved, frame))
        pieces, whole = shapely.get_parts(cut, return_index=True)
        network_pixels = town.footprints.geometries[number].area * view.scale.prod() / frame.area  # to one of its own
        kept = shapely.area(pieces) * network_pixels > min_area
        yield part, Buildings(pieces[kept], buildings.scores[on_it][whole[kept]])


def write_geojson(path: Path, buildings: Buildings, raster: Raster) -> None:
    """A FeatureCollection in WGS 84."""
    with _feature_collection(path) as features:
        features.extend(_features(buildings, raster, 1))


def _feature_collection(path: Path) -> AbstractContextManager[JsonList]:
    return json_list(path, '{"type":"FeatureCollection","features":[', "]}")


def _features(buildings: Buildings, raster: Raster, first_id: int) -> Iterator[dict[str, Any]]:
    """Shared vertices stay shared, as each is transformed and rounded alike."""
    geometries = np.array(
        [_split_at_antimeridian(p) for p in shapely.transform(buildings.polygons, raster.to_lon_lat)], object
    )
    geometries = shapely.orient_polygons(_rounded(geometries, DEGREE_DECIMALS))  # last, as the affine mirrors
    columns = [column.tolist() for column in attributes(buildings, raster)]
    for number, (geometry, *values) in enumerate(zip(geometries, *columns, strict=True), start=first_id):
        properties = dict(zip(FIELDS, values, strict=True))
        yield {
            "type": "Feature",
            "id": number,
            "properties": properties,
            "geometry": shapely.geometry.mapping(geometry),
        }


def refuse_to_replace_labels(path: Path) -> None:
    """Labels are often named after their image, just as predictions are."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(200)
        if b'"area_m2"' not in start and start.strip() != b'{"type":"FeatureCollection","features":[]}':
            raise UserError(f"{path} is no earlier prediction, and would be replaced. Choose another --output_dir.")


def image_ids(scenes: Sequence[Scene]) -> list[int | str]:
    """COCO's own ids; else the file names, if all are different numbers, as in COCO and CrowdAI; else 1, 2, 3 ..."""
    numbers = [int(scene.raster.path.stem) for scene in scenes if scene.raster.path.stem.isdecimal()]
    defaults = numbers if len(set(numbers)) == len(scenes) else range(1, len(scenes) + 1)
    return [n if scene.image_id is None else scene.image_id for scene, n in zip(scenes, defaults, strict=True)]


def coco_results(buildings: Buildings, scene: Scene, image_id: int | str) -> list[dict[str, Any]]:
    """COCO's polygon lists cannot hold a courtyard, so such a building is an RLE mask with its `rings` beside it."""
    results = []
    for polygon, score in zip(_rounded(buildings.polygons, PIXEL_DECIMALS), buildings.scores, strict=True):
        rings = [shapely.get_coordinates(ring)[:-1].ravel().tolist() for ring in shapely.get_rings(polygon)]
        left, top, right, bottom = polygon.bounds
        result = {
            "image_id": image_id,
            "file_name": scene.raster.path.name,
            "category_id": scene.category_id,
            "score": round(float(score), 6),
            "bbox": np.round([left, top, right - left, bottom - top], PIXEL_DECIMALS).tolist(),
            "segmentation": rings,
        }
        if len(rings) > 1:
            result |= {"segmentation": encode_rle(polygon, scene.raster.shape), "rings": rings}
        results.append(result)
    return results


def write_compact_json(path: Path, content: Any) -> None:
    """Streamed and with no spaces: `common.write_json` would give each of a city's coordinates a line."""
    with replacing(path) as hidden, hidden.open("w", encoding="utf-8") as file:
        json.dump(content, file, separators=(",", ":"), allow_nan=False)


write_json = write_compact_json  # its released name


def _rounded(geometries: np.ndarray, decimals: int) -> np.ndarray:
    """Rounded coordinates, except where rounding would make a sliver cross itself."""
    rounded = shapely.transform(geometries, lambda xy: xy.round(decimals))
    return np.where(shapely.is_valid(rounded), rounded, geometries)


def _split_at_antimeridian(polygon: "shapely.Polygon") -> "shapely.Geometry":
    west, _, east, _ = polygon.bounds
    if east - west < 180 and -180 <= west <= east <= 180:
        return polygon
    unwrapped = shapely.transform(polygon, lambda xy: np.column_stack([xy[:, 0] % 360, xy[:, 1]]))
    eastern = unwrapped & shapely.box(0, -90, 180, 90)
    western = shapely.transform(unwrapped & shapely.box(180, -90, 360, 90), lambda xy: np.subtract(xy, (360, 0)))
    parts = shapely.get_parts([eastern, western])
    return shapely.union_all(parts[shapely.area(parts) > 0])
