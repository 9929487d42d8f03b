"""Polygons from the files of a GIS, which GDAL reads through pyogrio: GeoPackage, Shapefile, FlatGeobuf and more."""

import logging
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from common import UserError, heartbeat
from tasks.polygons.data.formats.crs import LON_LAT, crs_beside, parse_crs
from tasks.polygons.data.formats.placement import Footprints, Part, Reading
from tasks.polygons.data.formats.selection import Selection
from tasks.polygons.data.records import Notes
from tasks.polygons.geometry.lazy import shapely

log = logging.getLogger("quartet")

_XML = rb"(\xef\xbb\xbf)?\s*(<\?.*?\?>\s*|<!--.*?-->\s*)*<(\w+:)?"
_JSON_LINES = rb"(\xef\xbb\xbf)?[\s\x1e]*\{"
# How each kind of file starts. GDAL goes by content, and would follow a file of another kind to wherever that points.
SIGNATURES = {
    ".gpkg": rb"SQLite format 3\x00",
    ".fgb": rb"fgb\x03",
    ".shp": rb"\x00\x00\x27\x0a",
    ".sqlite": rb"SQLite format 3\x00",
    ".kml": _XML + rb"(kml|Document)\b",
    ".osm": _XML + rb"osm\b",
    ".pbf": rb"\x00\x00\x00.\x0a\x09OSMHeader",
    ".geojsonl": _JSON_LINES,
    ".geojsons": _JSON_LINES,
    ".ndjson": _JSON_LINES,
}
ARCHIVE_SUFFIXES = (".zip", ".kmz", ".shz")
GEODATABASE = ".gdb"  # a folder
GIS_SUFFIXES = (*SIGNATURES, GEODATABASE, *ARCHIVE_SUFFIXES)
JSON_SUFFIXES = (".geojson", ".json")
SETTINGS = {
    "GDAL_HTTP_PROXY": "offline://",  # no such scheme exists, so every request fails before it is sent
    "GDAL_HTTPS_PROXY": "offline://",
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "SHAPE_RESTORE_SHX": "NO",  # it would write beside the input
    "OSM_USE_CUSTOM_INDEXING": "NO",  # JOSM and Overpass do not sort their nodes
}
READ_WHOLE = 20_000  # features. Of a larger layer, only those near the images are read.
DBF_HEADER = 32  # bytes
POLYGON, COLLECTION = 3, 4  # shapely's type ids; those from 4 on have parts


class UnreadableError(UserError):
    """A file is damaged, or not what its name says."""


@dataclass(frozen=True)
class Layer:
    path: Path
    name: str
    member: str = ""  # its file inside the archive at `path`
    geometry: str = "Unknown"  # GDAL's name for the type of its features

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.member or self.path.name).suffix.lower()


def archive_members(path: Path) -> list[str]:
    """The vector files in an archive."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.[^/]|__MACOSX)", name)]
    folders = {found[1] for name in names if (found := re.match(rf"(.*\{GEODATABASE})/", name, re.IGNORECASE))}
    return sorted([*folders, *(name for name in names if name.lower().endswith((*SIGNATURES, ".geojson")))])


@contextmanager
def open_bytes(path: Path, member: str = "") -> Iterator[IO[bytes]]:
    with _reading(path):
        if member:
            with zipfile.ZipFile(path) as archive, archive.open(member) as file:
                yield file
        else:
            with path.open("rb") as file:
                yield file


def list_layers(path: Path, member: str = "") -> list[Layer]:
    """The layers that have geometry, of a file or of one in an archive."""
    file = Layer(path, "", member)
    _check(file)
    with _gdal(file) as pyogrio:
        found = pyogrio.list_layers(_address(file))
    return [Layer(path, name, member, geometry) for name, geometry in found if geometry]


def layer_parts(layer: Layer, images: Footprints, selection: Selection, notes: Notes) -> list[Part]:
    """The polygons of the selected features. Curves become short straight sides, and heights are dropped."""
    with _gdal(layer) as pyogrio:
        about = pyogrio.read_info(_address(layer), layer.name)
    crs = _crs(layer, about["crs"])
    columns = [name for name in about["fields"] if selection.needs(name)]
    if 0 <= about["features"] <= READ_WHOLE or images.unplaced or not images.rasters:
        geometries, features = _read(layer, columns)
    else:
        geometries, features = _read_near(layer, columns, crs, images)

    polygons, feature = _polygons(geometries, notes)
    objections = selection.objections(features, notes)
    notes.update(objection for number in np.unique(feature).tolist() if (objection := objections[number]))
    polygons = polygons[np.array([objection is None for objection in objections], bool)[feature]]
    if layer.suffix == ".osm" and not len(geometries):
        log.warning(f"{layer.path} has no outlines. Its nodes must come before its ways: `osmium sort` sees to that.")
    return [(crs, polygons)] if len(polygons) else []


def _read_near(layer: Layer, columns: list[str], crs: Any, images: Footprints) -> tuple[np.ndarray, list[Any]]:
    """What lies on the images, if need be by another reading. Failing that, a few features, to say where they lie."""
    for readings in ([Reading(crs)], images.guesses(crs)):
        mask = shapely.union_all([images.surroundings(reading) for reading in readings])
        if not mask.is_empty and len((found := _read(layer, columns, mask=mask))[0]):
            return found
    return _read(layer, columns, max_features=100)


def _read(layer: Layer, columns: list[str], **limits: Any) -> tuple[np.ndarray, list[Any]]:
    """The geometries as WKB, and the attributes as GeoJSON features."""
    with _gdal(layer) as pyogrio:
        options = {"columns": columns, "force_2d": True, "datetime_as_string": True, **limits}
        about, _, geometries, values = pyogrio.raw.read(_address(layer), layer.name, **options)
    heartbeat()
    table = {name: column.tolist() for name, column in zip(about["fields"], values, strict=True)}
    rows = ({name: column[number] for name, column in table.items()} for number in range(len(geometries)))
    return geometries, [{"properties": row} for row in rows]


def _polygons(stored: np.ndarray, notes: Notes) -> tuple[np.ndarray, np.ndarray]:
    """The single polygons in some WKB geometries, and the number of the geometry that each comes from."""
    with np.errstate(invalid="ignore"):
        geometries = shapely.from_wkb(stored, on_invalid="fix")  # it closes open rings
    absent = np.array([wkb is None for wkb in stored], bool) | shapely.is_empty(geometries)
    notes["features with no geometry skipped"] += int(absent.sum())
    notes["malformed outlines skipped"] += int((shapely.is_missing(geometries) & ~absent).sum())
    parts, feature = shapely.get_parts(geometries, return_index=True)
    while (shapely.get_type_id(parts) >= COLLECTION).any():
        parts, whole = shapely.get_parts(parts, return_index=True)
        feature = feature[whole]
    parts, feature = parts[~shapely.is_empty(parts)], feature[~shapely.is_empty(parts)]
    is_polygon = shapely.get_type_id(parts) == POLYGON
    notes.update(f"{part.geom_type} features skipped" for part in parts[~is_polygon])
    is_finite = np.isfinite(shapely.length(parts))
    notes["malformed outlines skipped"] += int((is_polygon & ~is_finite).sum())
    return parts[is_polygon & is_finite], feature[is_polygon & is_finite]


def _crs(layer: Layer, stated: str | None) -> Any:
    """A layer with no CRS on the Earth is taken as GeoJSON is: in degrees, unless only the images' CRS fits."""
    if stated is None and layer.path.suffix.lower() == ".shp":
        return crs_beside(layer.path) or LON_LAT  # GDAL knows only WKT there
    try:
        return parse_crs(stated) if stated and '["undefined' not in stated.lower() else LON_LAT
    except ValueError:
        return LON_LAT


def _address(layer: Layer) -> str:
    path = str(layer.path.absolute())
    if layer.member:
        return f"/vsizip/{{{path}}}/{layer.member}"
    return f"/vsisubfile/0,{path}" if "!" in path else path  # pyogrio would take the mark for the end of an archive


def _check(file: Layer) -> None:
    """Refuse what GDAL would misread, or read only in part."""
    if file.suffix == GEODATABASE and (file.member or file.path.is_dir()):
        return
    name = f"{file.member} in {file.path}" if file.member else file.path
    with open_bytes(file.path, file.member) as stream:
        start = stream.read(4096)
    signature = SIGNATURES.get(file.suffix)
    if not signature or not re.match(signature, start, re.DOTALL) or b"<OGR" in start:
        raise UnreadableError(f"{name} is damaged, or is no {file.suffix} file. Export or download it again.")
    if file.suffix == ".shp":
        _check_shapefile(file, name, 2 * int.from_bytes(start[24:28], "big"))  # the header counts 16-bit words
    elif signature == _JSON_LINES:
        with open_bytes(file.path, file.member) as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - 256))
            if not stream.read().rstrip().endswith(b"}"):
                raise UnreadableError(f"{name} is cut short. Export or download it again.")


def _check_shapefile(file: Layer, name: object, stated_size: int) -> None:
    stem = (file.member or file.path.name)[: -len(".shp")]
    if file.member:
        with zipfile.ZipFile(file.path) as archive:
            found = {info.filename: info.file_size for info in archive.infolist()}
    else:
        found = {path.name: path.stat().st_size for path in (file.path, *sidecars(file.path))}
    sizes = {own.removeprefix(stem).lower(): size for own, size in found.items() if own.startswith(stem)}
    if sizes[".shp"] < stated_size or sizes.get(".dbf", DBF_HEADER) < DBF_HEADER:
        raise UnreadableError(f"{name} or its .dbf file is cut short. Export or download it again.")
    if ".shx" not in sizes:
        raise UnreadableError(f"{name} lacks its {stem}.shx. Copy a shapefile's .shx, .dbf and .prj files with it.")
    if ".dbf" not in sizes:
        log.warning(f"{name} lacks its {stem}.dbf, so it has no attributes, and all its polygons count.")


def sidecars(path: Path) -> list[Path]:
    """The files beside a vector file that are read with it."""
    endings = [ending for lower in (".shx", ".dbf", ".prj", ".cpg") for ending in (lower, lower.upper())]
    named = [*map(path.with_suffix, endings), Path(f"{path}.prj"), Path(f"{path}-wal")]
    return [file for file in named if file.is_file()]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:  # RuntimeError: a password
        raise UnreadableError(f"Cannot read {path}: {error}. Export or download it again.") from None


@contextmanager
def _gdal(layer: Layer) -> Iterator[Any]:
    """pyogrio, kept off the network. Its failures become a UserError."""
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    before = {name: pyogrio.get_gdal_config_option(name) for name in SETTINGS}
    pyogrio.set_gdal_config_options(SETTINGS)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield pyogrio
    except (DataSourceError, DataLayerError) as error:
        cause = str(error).partition("; It might help")[0].rstrip(".")
        raise UnreadableError(f"Cannot read {layer.path}: {cause}. Export or download it again.") from None
    except UnicodeError as error:
        raise UserError(
            f"The text in {layer.path} is not in the encoding that it states: {error}. "
            "Name the true one, such as 1252, in a shapefile's .cpg file, or export it again as UTF-8."
        ) from None
    finally:
        pyogrio.set_gdal_config_options(before)
