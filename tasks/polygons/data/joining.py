"""Which indexed scenes form mosaics. That takes a look at every scene, so the answer is an index too."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tasks.polygons.data.area import HAIRLINE, ground_in_use
from tasks.polygons.data.formats.mosaic import groups_of, move_pixels, outlines_on_earth, repeats
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.data.index import scenes_in
from tasks.polygons.data.records import Scene, polygons_in
from tasks.polygons.data.towns import join_scenes
from tasks.polygons.geometry.lazy import shapely
from tasks.vision.index import Index, Rows, Scan, indexed

log = logging.getLogger("quartet")

TOUCHING = 1e-3  # images that share less of their ground than this only adjoin


def joined(
    scenes: Rows[Scene], index: Index, overlapping_only: bool = False, apart_from: Sequence[Index] = ()
) -> Sequence[Scene]:
    """Some scenes of an index, with those that adjoin or overlap as mosaics, less the ground of other indexes.

    If there is nothing to join or to leave out, they are the same object.
    """
    placed = index["scenes"]["transform"].present()[scenes.numbers].sum()
    if placed < (1 if apart_from else 2):
        return scenes

    def build(scan: Scan) -> None:
        areas = _areas_apart(list(scenes), [scene for other in apart_from for scene in scenes_in(other)])
        kept = np.array([number for number in range(len(scenes)) if number not in areas or areas[number].area])
        groups = [kept[group] for group in _groups([scenes[number].raster for number in kept], overlapping_only)]
        scan.add("groups", {"size": np.array(list(map(len, groups)))})
        scan.add("members", {"scene": np.concatenate(groups)})
        scan.add("areas", {"scene": np.array(list(areas), int), "wkb": [area.wkb for area in areas.values()]})

    numbers = zlib.crc32(np.array(scenes.numbers, np.int64).tobytes())
    settings = [index.id, numbers, overlapping_only, [other.id for other in apart_from]]
    stored = indexed("polygons/towns", scenes[0].raster.path, settings, build)
    if len(stored["groups"]) == len(scenes) and not len(stored["areas"]):
        return scenes
    listed = list(scenes)
    for number, area in zip(stored["areas"]["scene"].tolist(), stored["areas"]["wkb"], strict=True):
        listed[number] = replace(listed[number], area=shapely.from_wkb(area))
    groups = np.split(stored["members"]["scene"], stored["groups"]["size"].cumsum()[:-1])
    return join_scenes(listed, [group.tolist() for group in groups])


def _groups(rasters: list[Raster], overlapping_only: bool) -> list[np.ndarray]:
    is_repeat = np.array(repeats(rasters))  # such as a second date of one place, which a mosaic would hide
    others = np.flatnonzero(~is_repeat)
    groups = [others[group] for group in groups_of([rasters[number] for number in others], overlapping_only)]
    if mosaics := [group for group in groups if len(group) > 1]:
        how = "overlap" if overlapping_only else "adjoin or overlap"
        made = "one mosaic" if len(mosaics) == 1 else f"{len(mosaics)} mosaics"
        log.info(f"{sum(map(len, mosaics))} images that {how} are read as {made}. --no_mosaic keeps them apart.")
    return groups + list(np.flatnonzero(is_repeat)[:, None])


def _areas_apart(train: list[Scene], val: list[Scene]) -> dict[int, Any]:
    """What is left of each training scene that shares ground with validation scenes, by its number."""
    placed = [number for number, scene in enumerate(train) if scene.raster.crs]
    val = [scene for scene in val if scene.raster.crs]
    if not placed or not val:
        return {}
    own, held = outlines_on_earth([train[n].raster for n in placed]), outlines_on_earth([s.raster for s in val])
    one, other = shapely.STRtree(held).query(own, "intersects")
    smaller = np.minimum(shapely.area(own[one]), shapely.area(held[other]))
    overlap = shapely.area(shapely.intersection(own[one], held[other])) > TOUCHING * smaller
    shared = defaultdict(list)
    for number, rival in zip(np.take(placed, one[overlap]).tolist(), other[overlap].tolist(), strict=True):
        to_own = partial(move_pixels, source=val[rival].raster, target=train[number].raster)
        shared[number].append(shapely.transform(val[rival].ground, to_own))

    areas = {}
    for number, pieces in shared.items():
        rest = train[number].ground - shapely.union_all(shapely.buffer(pieces, HAIRLINE, join_style="mitre"))
        areas[number] = polygons_in(rest.buffer(-HAIRLINE, join_style="mitre").buffer(HAIRLINE, join_style="mitre"))
    before = sum(map(ground_in_use, train))
    after = sum(ground_in_use(replace(scene, area=areas.get(n, scene.area))) for n, scene in enumerate(train))
    if not after:
        log.warning("All the training ground is validation ground too, so the scores say nothing about new ground.")
        return {}
    if areas:
        log.warning(
            f"{1 - after / before:.1%} of the training ground lies under validation images, and is left out of "
            "training. --no_mosaic keeps it."
        )
    return areas
