"""Polygons from GeoJSON, however its CRS is spelled or left out."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from common import UserError
from tasks.polygons.data.formats.crs import LON_LAT, crs_beside, parse_crs, read_crs
from tasks.polygons.data.formats.placement import MapFile, Part, may_be_degrees
from tasks.polygons.data.formats.rasters import RASTER_SUFFIXES
from tasks.polygons.data.formats.selection import Selection
from tasks.polygons.data.records import Notes
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import as_ring


class GeoJson(MapFile):
    """The buildings of one GeoJSON document, to be laid over any number of images."""

    def __init__(self, path: Path, document: Any, notes: Notes) -> None:
        super().__init__(path, geojson_parts(path, document, Selection(), notes))


def is_geojson(document: Any) -> bool:
    first = document[0] if isinstance(document, list) and document else document
    if not isinstance(first, dict) or "stac_version" in first:
        return False
    return bool(re.search("Feature|Polygon|Geometry", str(first.get("type"))))


def geojson_parts(path: Path, document: Any, selection: Selection, notes: Notes) -> list[Part]:
    """The polygons of the selected features, by their CRS."""
    if isinstance(document, list):
        document = {"type": "FeatureCollection", "features": document}
    features = document.get("features") if document.get("type") == "FeatureCollection" else [document]
    if not isinstance(features, list | None):
        raise UserError(f"{path}: `features` must be a list.")
    features = features or []

    # PostGIS names the CRS on each geometry, and others on each feature.
    by_member: dict[str, tuple[Any, list[Any]]] = {}
    for feature, objection in zip(features, selection.objections(features, notes), strict=True):
        polygons = _polygons(feature, notes)
        if polygons and objection:
            notes[objection] += 1
        elif polygons:
            holders = (feature.get("geometry") or {}, feature, document)
            member = next((holder["crs"] for holder in holders if holder.get("crs")), None)
            by_member.setdefault(str(member), (member, []))[1].extend(polygons)
    return [
        (_declared_crs(path, member) if member else _unstated_crs(path, polygons), np.array(polygons, object))
        for member, polygons in by_member.values()
    ]


def _polygons(feature: Any, notes: Notes) -> list["shapely.Polygon"]:
    geometry: Any = feature.get("geometry", feature) if isinstance(feature, dict) else None
    kind = geometry.get("type", "Feature") if isinstance(geometry, dict) else "Feature"
    if kind == "Feature" or not (geometry.get("coordinates") or geometry.get("geometries")):
        notes["features with no geometry skipped"] += 1
        return []
    if kind not in ("Polygon", "MultiPolygon", "GeometryCollection"):
        notes[f"{kind} features skipped"] += 1
        return []
    try:
        if kind == "GeometryCollection":
            return [polygon for member in geometry["geometries"] for polygon in _polygons(member, notes)]
        polygons = []
        for rings in geometry["coordinates"] if kind == "MultiPolygon" else [geometry["coordinates"]]:
            outer, *holes = (as_ring(np.array([point[:2] for point in ring], float)) for ring in rings)
            polygons.append(shapely.Polygon(outer, holes))
        return polygons
    except (ValueError, TypeError, KeyError):
        notes["malformed outlines skipped"] += 1
        return []


def _unstated_crs(path: Path, polygons: Any) -> Any:
    """Longitude and latitude, as RFC 7946 has it, unless a .prj file says otherwise.

    That may belong to an image of the same name, or to the shapefile that this one was converted from.
    """
    endings = [ending for suffix in (".shp", *RASTER_SUFFIXES) for ending in (suffix, suffix.upper())]
    if not any(path.with_suffix(ending).exists() for ending in endings):
        return crs_beside(path) or LON_LAT
    if not may_be_degrees(polygons):
        with suppress(UserError):
            return crs_beside(path) or LON_LAT
    return LON_LAT


def _declared_crs(path: Path, member: Any) -> Any:
    """Files from before RFC 7946 name their CRS, give its code, or link to it. A link may be to a file beside them."""
    spelling = member
    if isinstance(member, dict) and isinstance(properties := member.get("properties"), dict):
        keys = ("name", "code", "urn", "href", "wkt", "proj4")
        spelling = next((properties[key] for key in keys if properties.get(key)), member)
        link = Path(str(properties.get("href")))
        if "href" in properties and len(link.parts) == 1 and (path.parent / link).is_file():
            return read_crs(path.parent / link)
    try:
        return parse_crs(spelling)
    except ValueError:
        raise UserError(f"{path} names an unknown CRS, {member}. Export it again in WGS 84 (EPSG:4326).") from None
