"""Where the polygons of a vector file lie on the images, whether one file is for all of them or each has its own."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common import Skipped, UserError
from tasks.polygons.data.formats.crs import LON_LAT, describe_crs, is_in_degrees, parse_crs, reproject, utm_zone
from tasks.polygons.data.formats.pairing import pair_by_name
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.data.records import PLAIN_READER, Notes, Outlines, Reader, Scene
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import MIN_AREA, NO_POLYGONS

log = logging.getLogger("quartet")

DEGREE_LIMITS = (360, 90, 360, 90)  # of a box's west, south, east and north
SURROUNDINGS = 0.1  # of an image's side. Its straight borders bend by far less in another CRS.

Part = tuple[Any, np.ndarray]  # a CRS, and polygons in it


@dataclass(frozen=True)
class Reading:
    """A way to understand a file's coordinates."""

    crs: Any
    axes: tuple[tuple[int, int], tuple[int, int]] = ((1, 0), (0, 1))  # the matrix from the file's numbers to x and y
    guess: str = ""  # what is assumed beyond what the file says

    def turned(self, polygons: Any) -> Any:
        """From the file's numbers to x and y or, as each matrix is its own inverse, back."""
        return shapely.transform(polygons, lambda xy: xy @ np.array(self.axes))


class Footprints:
    """Images by where they lie, so that a label file is compared only with those near it."""

    def __init__(self, rasters: Sequence[Raster]) -> None:
        self.rasters = rasters
        self.unplaced = [raster for raster in rasters if raster.transform is None]
        self.by_crs: dict[Any, list[Raster]] = defaultdict(list)
        for raster in rasters:
            if raster.transform is not None:
                self.by_crs[raster.crs].append(raster)
        self.trees = {crs: shapely.STRtree(list(map(_footprint, own))) for crs, own in self.by_crs.items()}

    def near(self, labels: "MapFile") -> list[Raster]:
        """The images for which `labels.over` may give a polygon."""
        found = list(self.unplaced)
        for crs, tree in self.trees.items():
            _, numbers = tree.query(labels.tree_in(crs).geometries)
            found += [self.by_crs[crs][number] for number in np.unique(numbers).tolist()]
        return found

    def surroundings(self, reading: Reading) -> "shapely.Geometry":
        """The ground of the georeferenced images and a margin, in the numbers of a file that is read this way."""
        boxes = [NO_POLYGONS]
        for crs, tree in self.trees.items():
            bounds = shapely.bounds(tree.geometries if crs is None else in_crs(tree.geometries, crs, reading.crs))
            margin = SURROUNDINGS * (bounds[:, 2:] - bounds[:, :2])
            boxes.append(shapely.box(*(bounds + np.hstack([-margin, margin])).T))
        return reading.turned(shapely.union_all(np.concatenate(boxes)))

    def guesses(self, crs: Any, may_be_degrees: bool = True) -> list[Reading]:
        """How else a file in this CRS could be meant."""
        if not self.by_crs:
            return [Reading(crs, ((1, 0), (0, -1)), "with y negative down the image, as QGIS writes it")]
        guesses = [Reading(crs, ((0, 1), (1, 0)), "with latitude or northing first")]
        if is_in_degrees(crs):
            # Small numbers may be metres too. True degrees would give specks there, which meet no image.
            for own in (own for own in self.by_crs if own and own.is_projected):
                guesses.append(Reading(own, guess="in the images' own CRS, as the numbers cannot be degrees"))
        elif may_be_degrees:
            guesses.append(Reading(LON_LAT, guess="as longitude and latitude, although they name another CRS"))
        return guesses


class MapFile:
    """The polygons of one vector file, to be laid over any number of images."""

    def __init__(self, path: Path, parts: Sequence[Part]) -> None:
        self.path = path
        self.crs = parts[0][0] if parts else LON_LAT
        self.polygons = np.concatenate([NO_POLYGONS, *(in_crs(polygons, crs, self.crs) for crs, polygons in parts)])
        self._use(Reading(self.crs))

    def over(self, raster: Raster) -> np.ndarray:
        """The polygons near the raster, in its pixels. With no georeference, they are taken to be in pixels already."""
        if raster.transform is None:
            return self._polygons
        tree = self.tree_in(raster.crs)
        found = np.sort(tree.query(_footprint(raster)))
        return shapely.transform(tree.geometries[found], raster.to_pixels)

    def tree_in(self, crs: Any) -> "shapely.STRtree":
        if crs not in self._trees:
            self._trees[crs] = shapely.STRtree(in_crs(self._polygons, self.reading.crs, crs))
        return self._trees[crs]

    def place(self, images: Footprints) -> bool:
        """Choose the reading that puts some polygon on one of these images. False if there is none."""
        stated = Reading(self.crs)
        if self._meets(stated, images):
            return True
        guesses = images.guesses(self.crs, may_be_degrees(self.polygons))
        fitting = [reading for reading in guesses if self._meets(reading, images)]
        self._use(fitting[0] if len(fitting) == 1 else stated)  # several fit if images lie in two UTM zones
        return len(fitting) == 1

    def _use(self, reading: Reading) -> None:
        self.reading = reading
        self._polygons = reading.turned(self.polygons)
        self._trees: dict[Any, Any] = {}

    def _meets(self, reading: Reading, images: Footprints) -> bool:
        if reading != self.reading:
            self._use(reading)
        for raster in images.near(self):
            boxes = shapely.envelope(self.over(raster))  # unlike an outline, its box is always valid
            if (shapely.area(shapely.intersection(boxes, shapely.box(*raster.box))) > MIN_AREA).any():
                return True
        return False


def vector_scenes(
    files: list[MapFile], rasters: list[Raster], skipped: Skipped, notes: Notes, reader: Reader = PLAIN_READER
) -> list[Scene]:
    """Each image with the file that is named like it or, if the files are not named so, with all of them."""
    if not rasters:
        return []
    own = pair_by_name([raster.path for raster in rasters], [file.path for file in files])
    named_alike = 2 * len(own) > min(len(rasters), len(files))
    one_each = named_alike and (len(own) > 1 or rasters[0].transform is None)
    sources: dict[Raster, list[MapFile]] = {}  # the files that may have outlines for each image
    for raster in rasters:
        if one_each and raster.path not in own:
            skipped.add(raster.path.name, "no label file named like it")
        elif not one_each and raster.transform is None and len(rasters) > 1:
            skipped.add(raster.path.name, "no georeference or CRS, so the labels cannot be placed on it")
        else:
            sources[raster] = [files[own[raster.path]]] if one_each else []
    if not one_each and len(files) > 1:
        names = ", ".join(f"{file.path.name} ({len(file.polygons)})" for file in files[:5])
        log.warning(f"Polygons of {len(files)} files count as buildings: {names}. --data can name just one.")

    def outline(some: Sequence[Raster], notes: Notes) -> list[Outlines]:
        labels = []
        for raster in some:
            found = {file.path: file.over(raster) for file in sources[raster]}
            used = [path for path, polygons in found.items() if len(polygons) or one_each]
            labels.append(Outlines(np.concatenate([NO_POLYGONS, *found.values()]), raster, notes, used))
            notes["images with no outline on them, learnt as empty ground unless they are outside --area"] += not used
        return labels

    astray = _place_each(files, sources, notes) if one_each else _share_out(files, sources, notes)
    placed = []
    for raster, near in sources.items():
        if one_each and near[0] in astray:
            skipped.add(raster.path.name, "its label file lies elsewhere, or is in another CRS")
        else:
            placed.append(raster)
    return list(map(Scene, placed, reader.outline(outline, placed, [file.path for file in files], notes)))


def _place_each(files: list[MapFile], sources: dict[Raster, list[MapFile]], notes: Notes) -> set[MapFile]:
    """`_place_all` for files that are named like their images."""
    images: dict[MapFile, list[Raster]] = defaultdict(list)
    for raster, (file,) in sources.items():
        images[file].append(raster)
    return _place_all(files, {file: Footprints(own) for file, own in images.items()}, notes)


def _share_out(files: list[MapFile], sources: dict[Raster, list[MapFile]], notes: Notes) -> set[MapFile]:
    """`_place_all` for files that may lie on any image. Each is then added to the `sources` of those near it."""
    if not sources:
        return set()
    images = Footprints(list(sources))
    astray = _place_all(files, dict.fromkeys(files, images), notes)
    for file in files:
        for raster in images.near(file):
            sources[raster].append(file)
    return astray


def _place_all(files: list[MapFile], images: dict[MapFile, Footprints], notes: Notes) -> set[MapFile]:
    """Place each file on its images, and give those that meet none. It is an error if that is all of them."""
    filled = [file for file in files if len(file.polygons) and file in images]
    astray = [file for file in filled if not file.place(images[file])]
    if filled and len(astray) == len(filled):
        raise UserError(f"No label meets any image. {likely_cause(astray[0], images[astray[0]].rasters[0])}")
    for file in filled:
        if file.reading.guess:
            notes[f"label files read {file.reading.guess}"] += 1
    if images and (unused := astray + [file for file in files if file not in images]):
        names = ", ".join(file.path.name for file in unused[:5])
        log.warning(f"{len(unused)} label files meet no image, and are not used: {names}")
    return set(astray)


def likely_cause(labels: MapFile, raster: Raster) -> str:
    x, y = shapely.get_coordinates(labels.polygons[0])[0]
    found = f"{labels.path} has ({x:.7g}, {y:.7g})"
    if raster.transform is None:
        return (
            f"{found}, and {raster.path.name} has no georeference, so these numbers must be its pixels. "
            "If they are map coordinates, georeference the image with a world file, gdal_translate or gdalwarp."
        )
    found += f" in {describe_crs(labels.crs)}"
    start = f"{raster.path.name} starts at ({raster.transform.c:.7g}, {raster.transform.f:.7g})"
    if raster.crs is None:
        likely = [labels.crs] if not is_in_degrees(labels.crs) else [utm_zone(x, y), "EPSG:3857"]
        fitting = [crs for crs in likely if labels.place(Footprints([raster.assuming(parse_crs(crs))]))]
        hint = f" With --image_crs {fitting[0]} the labels lie on it." if fitting else ""
        return (
            f"{start} by its world file, but names no CRS, and {found}. "
            f"Give the images' CRS with --image_crs, or in a .prj file beside each.{hint}"
        )
    return (
        f"The likely cause is the CRS: {found}, and {start} in {describe_crs(raster.crs)}. Export the file in WGS 84 "
        "or in the images' CRS, or name its true CRS (in a `crs` member or a .prj file). Pixels will not do."
    )


def _footprint(raster: Raster) -> "shapely.Polygon":
    return shapely.Polygon(raster.to_world(raster.corners()))


def in_crs(polygons: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """Less those that have no place in `target`. With no target they stay as they are."""
    if target is None or source is target:
        return polygons
    if is_in_degrees(source):
        polygons = polygons[(np.abs(shapely.bounds(polygons)) <= DEGREE_LIMITS).all(axis=1)]
    polygons = shapely.transform(polygons, lambda xy: reproject(xy, source, target))
    return polygons[np.isfinite(shapely.bounds(polygons)).all(axis=1)]


def may_be_degrees(polygons: Any) -> bool:
    return bool((np.abs(shapely.bounds(polygons)) <= DEGREE_LIMITS).all())
