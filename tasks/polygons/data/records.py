"""What every reader gives: scenes, each an image with the outlines of its buildings."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from common import Skipped, UserError
from tasks.polygons.data.cleaning import Notes as Notes
from tasks.polygons.data.cleaning import clean_outlines
from tasks.polygons.data.formats.rasters import Raster, open_raster
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import NO_POLYGONS, Box

Job = TypeVar("Job")


class Labels(Protocol):
    files: tuple[Path, ...]

    def near(self, box: Box) -> np.ndarray:
        """Valid shapely polygons in the image's pixels: at least those that reach into `box`."""

    def unlabelled(self, box: Box) -> np.ndarray:
        """Likewise, the ground of which the labels say nothing. It is neither learnt nor scored."""


@dataclass(frozen=True)
class Scene:
    raster: Raster
    labels: Labels | None = None
    image_id: int | str | None = None  # COCO's
    category_id: int = 1
    rows: tuple[float, float] = (0.0, 1.0)  # the part in use, as shares of the height or else of the `area`
    area: Any = None  # a (Multi)Polygon in the image's pixels, if only a part of the image is labelled ground

    @property
    def ground(self) -> "shapely.Geometry":
        """The `area`, or else the whole image."""
        return shapely.box(*self.raster.box) if self.area is None else self.area

    @cached_property
    def in_use(self) -> Any:
        """The `rows` of the `area`, if there is one."""
        return None if self.area is None else rows_of(self.area, *self.rows)

    def unlabelled(self, box: Box) -> np.ndarray:
        """The ground in `box` that is neither learnt nor scored, as polygons."""
        found = self.labels.unlabelled(box) if self.labels else NO_POLYGONS
        if self.area is None or self.in_use.covers(frame := shapely.box(*box)):
            return found
        return np.concatenate([found, shapely.get_parts(frame - self.in_use)])


def rows_of(ground: "shapely.Geometry", first: float, stop: float) -> "shapely.Geometry":
    """The strip of whole rows between the lines that have these shares of the ground above them."""
    left, top, right, bottom = ground.bounds
    lines = range(math.floor(top), math.ceil(bottom) + 1)

    def line(share: float) -> int:
        above = partial(shapely.clip_by_rect, ground, left - 1, top - 2, right + 1)
        number = bisect_left(lines, share * ground.area, key=lambda y: above(y).area)
        return lines[min(max(number, 1), len(lines) - 2)]  # so that neither side is empty

    if (first, stop) != (0, 1):
        strip = shapely.box(left, line(first) if first > 0 else top, right, line(stop) if stop < 1 else bottom)
        ground = polygons_in(ground & strip)
    shapely.prepare(ground)
    return ground


def polygons_in(geometry: "shapely.Geometry") -> "shapely.MultiPolygon":
    """Less the lines and points that an intersection leaves where two outlines touch."""
    parts = shapely.get_parts(geometry)
    return shapely.MultiPolygon(parts[shapely.area(parts) > 0].tolist())


class Outlines:
    """An image's buildings as polygons. They are repaired and cut to the image; duplicates, zones and specks go."""

    def __init__(
        self, polygons: Sequence[Any] | np.ndarray, raster: Raster, notes: Notes, files: Iterable[Path] = ()
    ) -> None:
        self.files = tuple(files)
        (self.polygons,) = clean_outlines([polygons], [raster.shape], notes)

    @classmethod
    def of_clean(cls, polygons: np.ndarray, files: Iterable[Path]) -> "Outlines":
        """From what `clean_outlines` gave, which is much faster for many images at once."""
        outlines = cls.__new__(cls)
        outlines.polygons, outlines.files = polygons, tuple(files)
        return outlines

    @cached_property
    def bounds(self) -> np.ndarray:
        return shapely.bounds(self.polygons)

    @property
    def area(self) -> float:
        return float(shapely.area(self.polygons).sum())

    def near(self, box: Box) -> np.ndarray:
        """The polygons that may reach into `box`."""
        return self.polygons[self._reaching(box)]

    def unlabelled(self, box: Box) -> np.ndarray:
        return NO_POLYGONS

    def _reaching(self, box: Box) -> np.ndarray:
        left, top, right, bottom = self.bounds.T
        return np.flatnonzero((left < box[2]) & (top < box[3]) & (right > box[0]) & (bottom > box[1]))


class Reader:
    """The two things that a format's reader does for every image. An index has its own, which does them in parallel."""

    opens_all = True  # also where a large label file says what its images are like

    def open(self, paths: Sequence[Path], crs: Any = None) -> list[Raster | str]:
        """Each file's header, or why it cannot be read. `crs` is for those with a world file and none of their own."""
        found: list[Raster | str] = []
        for path in paths:
            try:
                found.append(open_raster(path).assuming(crs))
            except UserError as error:
                found.append(str(error).replace(f" {path}", "").replace(str(path), "it").rstrip("."))
        return found

    def outline(
        self,
        read: Callable[[Sequence[Job], Notes], list[Outlines]],
        images: Sequence[Job],
        files: Sequence[Path],
        notes: Notes,
    ) -> list[Outlines]:
        """What `read(some images, notes)` gives for all `images`, from these label `files`."""
        return read(images, notes)


PLAIN_READER = Reader()


def any_building(scenes: Iterable[Scene]) -> bool:
    return any(scene.labels and len(scene.labels.near(scene.raster.box)) for scene in scenes)


def open_rasters(
    paths: Sequence[Path], skipped: Skipped, crs: Any = None, reader: Reader = PLAIN_READER
) -> list[Raster]:
    """The files that can be read."""
    rasters = []
    for path, found in zip(paths, reader.open(paths, crs), strict=True):
        if isinstance(found, str):
            skipped.add(path.name, found)
        else:
            rasters.append(found)
    return rasters
