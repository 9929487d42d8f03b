"""Scenes that adjoin or overlap, joined into one scene for each town, so that crops run across the seams."""

from collections.abc import Sequence
from functools import cached_property, partial
from operator import methodcaller

import numpy as np

from common import UserError, heartbeat
from tasks.polygons.data.formats.masks import MaskOutlines
from tasks.polygons.data.formats.mosaic import HAIRLINE, Mosaic, closed_union, groups_of, mosaic_of, move_pixels
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.data.imagery import warn_once
from tasks.polygons.data.records import Scene
from tasks.polygons.geometry.groups import linked_groups
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import MIN_AREA, NO_POLYGONS, Box, repair, trace_mask

KEPT_PIXELS = 256e6  # the labels of a smaller set are mended once. Those of a larger one are, for each crop.
CONTACT = 0.15  # px beyond a seam's own width, within which two pieces of an outline meet
LOOSE_CUT = 1.5  # px: an outline that was traced from a mask may follow its image's border this far inside
OVERHANG = 4.0  # px, and at least a metre: how far a building is continued where the imagery ends
DATA_SIDE = 1024  # px: the size at which a file is read to outline its data


def join_scenes(scenes: Sequence[Scene], groups: Sequence[Sequence[int]] | None = None) -> list[Scene]:
    """A scene for each of the `groups_of` the scenes' rasters. One that stands alone stays as it is."""
    scenes = list(scenes)
    if groups is None:
        groups = groups_of([scene.raster for scene in scenes])
    is_small = sum(scene.raster.shape[0] * scene.raster.shape[1] for scene in scenes) <= KEPT_PIXELS
    return [_town([scenes[n] for n in group], is_small) if len(group) > 1 else scenes[group[0]] for group in groups]


def _town(scenes: list[Scene], keep_labels: bool) -> Scene:
    mosaic = mosaic_of([scene.raster for scene in scenes])
    by_raster = {id(scene.raster): scene for scene in scenes}
    scenes = [by_raster[id(part)] for part in mosaic.parts]
    area = mosaic.ground
    if any(scene.area is not None for scene in scenes):
        areas = [
            footprint if scene.area is None else _moved(np.array([scene.area]), scene.raster, mosaic)[0]
            for scene, footprint in zip(scenes, mosaic.footprints.geometries, strict=True)
        ]
        area = closed_union(np.array(areas))
    return Scene(mosaic, TownLabels(mosaic, scenes, keep_labels), area=area)


class TownLabels:
    """The labels of a mosaic's parts, in its pixels. Each place has those of the part that is shown there.

    A part's outlines end at its border, so the pieces on both sides of a seam are joined again.
    """

    def __init__(self, mosaic: Mosaic, scenes: Sequence[Scene], keep: bool = False) -> None:
        """`scenes` are those of the parts. With `keep`, all labels are mended at once, and held."""
        self.mosaic, self.labels, self.keep = mosaic, [scene.labels for scene in scenes], keep
        # Masks and COCO outlines are made image by image. Those from a map are cut exactly.
        self.is_loose = [isinstance(scene.labels, MaskOutlines) or scene.image_id is not None for scene in scenes]
        self.files = tuple(dict.fromkeys(path for own in self.labels if own for path in own.files))
        self.overhang = max(OVERHANG, 1 / min(mosaic.pixel_size or (1,)))
        self._shown: dict[int, shapely.Geometry] = {}
        self._data: dict[int, shapely.Geometry] = {}
        self._damaged: set[int] = set()

    def near(self, box: Box) -> np.ndarray:
        return _within(self._all_buildings, box) if self.keep else self._buildings(box)

    def unlabelled(self, box: Box) -> np.ndarray:
        return _within(self._all_unlabelled, box) if self.keep else self._pieces("unlabelled", box)[0]

    @cached_property
    def _all_buildings(self) -> "shapely.STRtree":
        return shapely.STRtree(self._buildings(self.mosaic.box))

    @cached_property
    def _all_unlabelled(self) -> "shapely.STRtree":
        return shapely.STRtree(self._pieces("unlabelled", self.mosaic.box)[0])

    def _buildings(self, box: Box) -> np.ndarray:
        box = tuple(np.add(box, np.multiply((-1, -1, 1, 1), self.overhang)).tolist())
        return self._continued(self._mended(*self._pieces("near", box)), box)

    def _pieces(self, method: str, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """What that method of the parts' labels gives, cut to where each part is shown, and the part of each piece."""
        window, mosaic = shapely.box(*box), self.mosaic
        pieces, owners = [NO_POLYGONS], [np.empty(0, int)]
        for number in np.sort(mosaic.footprints.query(window, "intersects")).tolist():
            heartbeat()
            part, shown = mosaic.parts[number], self._shown_of(number)
            corners = move_pixels(shapely.get_coordinates(window), mosaic, part).clip(0, part.box[2:])
            low, high = corners.min(axis=0), corners.max(axis=0)
            if self.labels[number] is None or shown.is_empty or (high <= low).any():
                continue
            found = self._of_part(number, method, (*low.tolist(), *high.tolist()))
            found = _moved(_cut_at_the_border(found, part) if self.is_loose[number] else found, part, mosaic)
            if shown is not mosaic.footprints.geometries[number]:
                found = shapely.intersection(found, shown)
            found = shapely.get_parts(found)
            found = found[shapely.area(found) > MIN_AREA]
            pieces.append(found)
            owners.append(np.full(len(found), number))
        return np.concatenate(pieces), np.concatenate(owners)

    def _of_part(self, number: int, method: str, box: Box) -> np.ndarray:
        """In the part's pixels. One damaged mask among many is unlabelled ground."""
        try:
            return methodcaller(method, box)(self.labels[number])
        except UserError as error:
            self._damaged.add(number)
            if 2 * len(self._damaged) > len(self.labels):
                raise
            warn_once(f"{str(error).rstrip('.')}. Its ground is left out.")
            return np.array([shapely.box(*box)]) if method == "unlabelled" else NO_POLYGONS

    def _mended(self, pieces: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Two pieces are one building if one of them meets the other along most of its cut."""
        one, other = shapely.STRtree(pieces).query(pieces, "dwithin", 2 * HAIRLINE)
        across = owners[one] != owners[other]
        one, other = one[across], other[across]
        if not len(one):
            return pieces
        here, beyond = (np.array([self._shown_of(n) for n in owners[side].tolist()]) for side in (one, other))
        reach = shapely.distance(here, beyond) + CONTACT
        cut = shapely.intersection(pieces[one], shapely.buffer(beyond, reach, join_style="mitre"))
        shared = shapely.area(shapely.intersection(cut, shapely.buffer(pieces[other], reach, quad_segs=2)))
        joins = shared - 2 * CONTACT**2 > shapely.area(cut) / 2  # less what two corners that touch would share
        building = linked_groups(one[joins], other[joins], len(pieces))
        is_cut = np.bincount(building)[building] > 1
        order = np.flatnonzero(is_cut)[np.argsort(building[is_cut], kind="stable")]
        groups = np.split(pieces[order], np.flatnonzero(np.diff(building[order])) + 1) if len(order) else []
        return np.concatenate([pieces[~is_cut], *(shapely.get_parts(closed_union(group)) for group in groups)])

    def _continued(self, buildings: np.ndarray, box: Box) -> np.ndarray:
        """The cut where the imagery ends is no wall, so it is moved out of sight."""
        window, ground = shapely.box(*box) & shapely.box(*self.mosaic.box), self.mosaic.ground
        shapely.prepare(ground)
        if ground.covers(window):
            return buildings
        gaps = window - ground
        shapely.prepare(gaps)
        is_cut = shapely.dwithin(gaps, buildings, HAIRLINE)
        beyond = shapely.buffer(buildings[is_cut], self.overhang, join_style="mitre") & gaps
        longer = [closed_union(np.array(pair)) for pair in zip(buildings[is_cut], beyond, strict=True)]
        return np.concatenate([buildings[~is_cut], shapely.get_parts(np.array(longer, object))])

    def _shown_of(self, number: int) -> "shapely.Geometry":
        """A part's footprint, less where those above it have data."""
        if number not in self._shown:
            tree = self.mosaic.footprints
            shown = tree.geometries[number]
            for above in np.sort(tree.query(shown)).tolist():
                if above < number and not (shown & tree.geometries[above]).buffer(-HAIRLINE / 2).is_empty:
                    shown = shown - self._data_of(above)
            self._shown[number] = shown & self._data_of(number) if self._lies_above_another(number) else shown
        return self._shown[number]

    def _lies_above_another(self, number: int) -> bool:
        tree = self.mosaic.footprints
        return bool((tree.query(tree.geometries[number].buffer(-HAIRLINE), "intersects") > number).any())

    def _data_of(self, number: int) -> "shapely.Geometry":
        """A part's footprint, less its nodata, such as the collar of a turned orthophoto."""
        if number not in self._data:
            part, data = self.mosaic.parts[number], self.mosaic.footprints.geometries[number]
            height, width = np.minimum(part.shape, DATA_SIDE).tolist()
            try:
                valid = part.read(part.box, (height, width), part.colour_bands)[1]
            except UserError:  # the mosaic says so when it reads the file
                valid = np.zeros((height, width), bool)
            if not valid.all():
                scale = np.divide(part.box[2:], (width, height))
                outlines = shapely.transform(trace_mask(valid), lambda xy: xy * scale)
                data = data & shapely.union_all(_moved(outlines, part, self.mosaic))
            self._data[number] = data
        return self._data[number]


def _cut_at_the_border(polygons: np.ndarray, part: Raster) -> np.ndarray:
    """With the sides that follow the image's border moved onto it, so that they meet those from the other side."""
    xy, owner = shapely.get_coordinates(polygons, return_index=True)
    is_side = owner[1:] == owner[:-1]
    moved, points = xy.copy(), xy[:, 0] + 1j * xy[:, 1]
    for axis, border in enumerate((0, 0, *part.box[2:])):
        is_near = np.abs(xy[:, axis % 2] - border) <= LOOSE_CUT
        follows = np.flatnonzero(is_side & is_near[1:] & is_near[:-1])
        ends = points[np.concatenate([follows, follows + 1])]
        moved[np.isin(points, ends), axis % 2] = border  # by value, as a ring's first point is also its last
    return shapely.set_coordinates(polygons.copy(), moved)


def _moved(polygons: np.ndarray, source: Raster, target: Raster) -> np.ndarray:
    if not len(polygons):
        return NO_POLYGONS
    return repair(shapely.transform(polygons, partial(move_pixels, source=source, target=target)))


def _within(tree: "shapely.STRtree", box: Box) -> np.ndarray:
    return tree.geometries[np.sort(tree.query(shapely.box(*box)))]
