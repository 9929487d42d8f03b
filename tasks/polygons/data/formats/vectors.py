"""Vector files of any format: choosing among their layers, and reading these."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np

from common import UserError
from tasks.polygons.data.formats.geojson import geojson_parts, is_geojson
from tasks.polygons.data.formats.ogr import (
    ARCHIVE_SUFFIXES,
    GIS_SUFFIXES,
    JSON_SUFFIXES,
    Layer,
    UnreadableError,
    archive_members,
    layer_parts,
    list_layers,
    open_bytes,
)
from tasks.polygons.data.formats.placement import Footprints, MapFile, Part
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.data.formats.selection import Selection
from tasks.polygons.data.formats.tags import names_a_building
from tasks.polygons.data.records import Notes
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import repair
from tasks.vision.files import require_path
from tasks.vision.text import parse_json, read_json

log = logging.getLogger("quartet")
T = TypeVar("T")

AREA_LAYER = re.compile(r"(?<![a-z])(area|aoi|extent|boundary)(?![a-z])", re.IGNORECASE)
HOUSE_LAYER = re.compile(r"footprint|roof|(?<![a-z])house", re.IGNORECASE)
SHOWN_LAYERS = 20


def read_polygons(path: Path, crs: Any, near: Sequence[Raster] = (), buildings: bool = False) -> np.ndarray:
    """The valid single polygons of any vector file, in `crs`. With `buildings`, only those that their tags call so.

    A large file is read only `near` these images, which also settle a CRS that is missing or wrong.
    """
    images = Footprints(near)
    file = read_map(path, images, buildings)
    if near and len(file.polygons):
        file.place(images)
    polygons = shapely.get_parts(repair(file.tree_in(crs).geometries))
    return polygons[~shapely.is_empty(polygons)]


def read_map(path: Path, images: Footprints, buildings: bool = False) -> MapFile:
    """One file that is not among the labels, so that the options for those do not apply."""
    selection, notes = Selection(buildings=buildings), Notes()
    layers = _likeliest(layers_of(path), buildings, "Export the right one to a file of its own.")
    file = MapFile(path, [part for layer in layers for part in _parts(layer, None, images, selection, notes)])
    if notes := +notes:
        log.warning(f"{path}: " + ", ".join(f"{count} {what}" for what, count in notes.items()))
    return file


def read_labels(documents: Mapping[Path, Any], images: Footprints, selection: Selection, notes: Notes) -> list[MapFile]:
    """The buildings of these files, less those with no layer that is asked for. GeoJSON may come parsed, or as None."""
    layers = {path: layers_of(path) for path in documents}
    if selection.layers and any(path.suffix.lower() in GIS_SUFFIXES for path in layers):
        layers = _named(layers, selection.layers)
    else:
        layers = {path: _likeliest(own, True, "Choose with --labels.layer.") for path, own in layers.items()}
    files = []
    for path, own in layers.items():
        parts = [part for layer in own for part in _parts(layer, documents.get(path), images, selection, notes)]
        files.append(MapFile(path, parts))
    selection.require_some(next(iter(layers), ""))
    return files


def layers_of(path: Path) -> list[Layer]:
    suffix = require_path(path).suffix.lower()
    if suffix in JSON_SUFFIXES:
        return [Layer(path, path.stem)]
    if suffix not in GIS_SUFFIXES:
        raise UserError(how_to_convert(path))
    if suffix not in ARCHIVE_SUFFIXES:
        return list_layers(path)
    layers = []
    for member in archive_members(path):
        is_json = member.lower().endswith(JSON_SUFFIXES)
        layers += [Layer(path, PurePosixPath(member).stem, member)] if is_json else list_layers(path, member)
    if not layers:
        raise UnreadableError(f"{path} holds no vector file, such as a shapefile. Images and masks must be unpacked.")
    return layers


def named_as_buildings(items: Sequence[T], name: Callable[[T], str]) -> list[T]:
    """The layers or files whose names say that they hold buildings. Failing that, all but the outlines of an area."""
    for fits in (names_a_building, HOUSE_LAYER.search, lambda text: not AREA_LAYER.search(text)):
        if found := [item for item in items if fits(name(item))]:
            return found
    return list(items)


def how_to_convert(path: Path) -> str:
    ending = "_converted.geojson" if path.suffix.lower() in JSON_SUFFIXES else ".geojson"
    return (
        f"{path} is not read, as it is not GeoJSON, a GeoPackage or another format that is known. Convert it with: "
        f'ogr2ogr -f GeoJSON -t_srs EPSG:4326 "{path.with_name(path.stem + ending)}" "{path}"'
    )


def _parts(layer: Layer, document: Any, images: Footprints, selection: Selection, notes: Notes) -> list[Part]:
    if layer.suffix not in JSON_SUFFIXES:
        return layer_parts(layer, images, selection, notes)
    if not is_geojson(document := document or _document(layer)):
        raise UserError(how_to_convert(layer.path))
    return geojson_parts(layer.path, document, selection, notes)


def _document(layer: Layer) -> Any:
    if not layer.member:
        return read_json(layer.path)
    with open_bytes(layer.path, layer.member) as file:
        return parse_json(file.read().decode("utf-8-sig", errors="replace"), layer.path / layer.member)


def _named(layers: dict[Path, list[Layer]], patterns: Sequence[str]) -> dict[Path, list[Layer]]:
    def matches(layer: Layer, pattern: str) -> bool:
        return layer.name == pattern or fnmatchcase(layer.name.lower(), pattern.lower())

    everything = [layer for own in layers.values() for layer in own]
    for pattern in patterns:
        if not any(matches(layer, pattern) for layer in everything):
            raise UserError(
                f"--labels.layer {pattern} is not among the layers of {', '.join(map(str, list(layers)[:3]))}: "
                f"{_listed(everything)}."
            )
    chosen = {path: [one for one in own if any(matches(one, p) for p in patterns)] for path, own in layers.items()}
    return {path: own for path, own in chosen.items() if own}


def _likeliest(layers: list[Layer], buildings: bool, advice: str) -> list[Layer]:
    """The one layer of a file that can be meant, or none if it has none for polygons."""
    candidates = [layer for layer in layers if not re.search("Point|LineString", layer.geometry)]
    if len(candidates) < 2:
        return candidates or layers[:1]  # whose features are then counted as skipped
    candidates = [layer for layer in candidates if layer.name != "other_relations"] or candidates  # GDAL's, for OSM
    if buildings:
        shortlist = named_as_buildings(candidates, lambda layer: layer.name)
    else:
        shortlist = [layer for layer in candidates if AREA_LAYER.search(layer.name)] or candidates
    if len(shortlist) > 1:
        advice = advice if buildings else f"{advice} Or name it `area`."
        raise UserError(f"{layers[0].path} has several layers: {_listed(candidates)}. {advice}")
    log.info(f"Of the {len(layers)} layers of {layers[0].path}, {shortlist[0].name} is read.")
    return shortlist


def _listed(layers: Sequence[Layer]) -> str:
    more = f" and {len(layers) - SHOWN_LAYERS} more" if len(layers) > SHOWN_LAYERS else ""
    return ", ".join(layer.name for layer in layers[:SHOWN_LAYERS]) + more
