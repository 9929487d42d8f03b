"""Which features of a map export are buildings, going by their properties."""

import re
from collections.abc import Sequence
from typing import Any

# OpenStreetMap's keys for areas. Beside `building` they say what it is used for; without it, that it is none.
AREA_KEYS = (
    *("landuse", "natural", "leisure", "amenity", "highway", "area:highway", "boundary", "place", "waterway", "water"),
    *("aeroway", "railway", "power", "man_made", "military", "tourism", "historic", "barrier", "building:part"),
)
OSM_IDS = ("osm_id", "osm_way_id", "osmid", "@id", "full_id")
CLASS_KEYS = ("fclass", "class", "class_name", "classname", "classification", "category", "label", "feature_type")
NESTING_KEYS = ("tags", "other_tags", "all_tags")  # Overpass's and GDAL's
TELLING_KEYS = frozenset(("building", "id", *AREA_KEYS, *OSM_IDS, *CLASS_KEYS, *NESTING_KEYS))
# What else is labelled in aerial images.
OTHER_GROUND = re.compile(
    r"(background|road|street|water|river|tree|forest|vegetation|grass|field|car|vehicle|pool|swimming.?pool)s?"
)
HOUSE = re.compile(r"house|roof|footprint|dwelling|structure|residential", re.IGNORECASE)
NO, ZERO, ONE = {"no", "false"}, {"0", "0.0"}, {"1", "1.0"}
NO_VALUE = ("", "none", "null", "nan", "<na>")  # how tables write an empty cell


def names_a_building(name: str) -> bool:
    """True for "Buildings" and "building_flooded", but not for "non-building"."""
    return "building" in name.lower() and not re.search(r"(?<![a-z])(no|non|not)[ _-]?building", name.lower())


def names_a_house(name: str) -> bool:
    return bool(HOUSE.search(name))


def names_other_ground(name: str) -> bool:
    return bool(OTHER_GROUND.fullmatch(name.strip().lower()))


def attributes_of(feature: Any) -> dict[str, Any]:
    """A GeoJSON feature's properties by their names in lower case, with those that exporters nest brought up."""
    properties = feature.get("properties") if isinstance(feature, dict) else None
    if not isinstance(properties, dict):
        return {}
    found = {key.lower(): value for key, value in properties.items()}
    for key in NESTING_KEYS:
        nested = found.get(key)
        if isinstance(nested, str):  # hstore or JSON
            nested = dict(re.findall(r'"([^"]+)" *(?:=>|:) *"([^"]*)"', nested))
        if isinstance(nested, dict):
            found |= {name.lower(): value for name, value in nested.items()}
    if isinstance(found.get("classification"), dict):  # QuPath
        found["classification"] = found["classification"].get("name")
    for name in (feature.get("id"), found.get("id")):
        if isinstance(name, str) and re.fullmatch(r"(way|relation)/\d+", name):
            found["osm_id"] = name
    return found


def has_value(cell: Any) -> bool:
    return str(cell).strip().lower() not in NO_VALUE


def tags_from(attributes: dict[str, Any]) -> dict[str, str]:
    """Those that tell what a feature is and have a value, as text in lower case."""
    telling = (key for key in attributes if key in TELLING_KEYS and has_value(attributes[key]))
    return {key: str(attributes[key]).strip().lower() for key in telling}


def other_kinds(features: Sequence[dict[str, str]], has_building_field: bool = False) -> list[str | None]:
    """For the tags of each feature in a file: what it is instead, or None if it counts as a building.

    A cadastre may give every building a `landuse`, so AREA_KEYS count only in a file that tags its buildings or
    that comes from OpenStreetMap. Likewise, a class counts only if "building" is among the classes.
    `has_building_field` shows that an export tags its buildings, even if the part that was read has none.
    """
    tags_buildings = any("building" in tags for tags in features)
    osm_tags_buildings = any("building" in tags and _is_from_osm(tags) for tags in features)
    osm_tags_buildings |= has_building_field and not tags_buildings
    is_numbered = any(tags.get("building", "").isdecimal() and tags["building"] not in ZERO | ONE for tags in features)
    denials = NO if is_numbered else NO | ZERO  # among building numbers, 0 is just the first
    class_keys = [key for key in CLASS_KEYS if any(tags.get(key) in ("building", "buildings") for tags in features)]

    def kind(tags: dict[str, str]) -> str | None:
        if "building" in tags:
            return "building=no" if tags["building"] in denials else None
        from_osm = _is_from_osm(tags)
        for key in ["fclass"] if from_osm and "fclass" in tags else class_keys:  # Geofabrik has a file for each class
            if key in tags:
                return None if names_a_building(tags[key]) else f"{key}={tags[key]}"
        if tags_buildings or from_osm:
            untagged = "no building tag" if from_osm and osm_tags_buildings else None
            return next((key for key in AREA_KEYS if key in tags), untagged)
        return None

    return [kind(tags) for tags in features]


def _is_from_osm(tags: dict[str, str]) -> bool:
    return any(key in tags for key in OSM_IDS)
