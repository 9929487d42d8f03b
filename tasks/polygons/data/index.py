"""Scenes in the index: the readers run once, and every later start maps what they found.

Its tables are `scenes`, `masks`, `buildings` (each image's in a row) and `files` (of labels).
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from tasks.polygons.data.area import within_area
from tasks.polygons.data.cleaning import flattened
from tasks.polygons.data.formats.layouts import MASK_FOLDERS, find_scenes
from tasks.polygons.data.formats.masks import MaskOutlines
from tasks.polygons.data.formats.ogr import sidecars
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.data.formats.selection import LabelConfig
from tasks.polygons.data.formats.tile_names import TileScheme
from tasks.polygons.data.records import PLAIN_READER, Job, Notes, Outlines, Reader, Scene
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import Box
from tasks.vision.files import require_path
from tasks.vision.index import Columns, Index, Rows, Scan, Table, indexed
from tasks.vision.stamps import file_digest

PART = 256  # images in one job of the build
# What many rasters have in common, and is stored once for them all.
KIND = ("dtype", "band_count", "colour_bands", "is_photo", "band_names", "alpha_bands", "colour_space", "doubts", "crs")


@dataclass(frozen=True)
class ReadOptions:
    pixel_size: float | None = None
    crs: str | None = None
    mask_values: tuple[int, ...] = ()
    opens_all: bool = False
    labels: LabelConfig = field(default_factory=LabelConfig)
    tile_names: TileScheme = "off"
    area: Path | None = None
    area_may_miss: bool = False  # a set that the area does not meet is then kept whole

    def read(self, paths: Sequence[Path], need_labels: bool = True, reader: Reader = PLAIN_READER) -> list[Scene]:
        scenes = find_scenes(
            paths,
            need_labels,
            pixel_size=self.pixel_size,
            crs=self.crs,
            mask_values=self.mask_values,
            reader=reader,
            labels=self.labels,
            area=self.area,
            tile_names=self.tile_names,
        )
        return within_area(scenes, self.area, paths[0], self.area_may_miss) if self.area and need_labels else scenes


def index_scenes(paths: Sequence[Path], options: ReadOptions) -> Index:
    """The index of what `find_scenes` finds, for `scenes_in`."""

    def build(scan: Scan) -> dict[str, Any]:
        reader = _Indexer(scan, options.opens_all)
        return reader.store(options.read(paths, reader=reader))

    named_as_masks = [require_path(path).name.lower() in MASK_FOLDERS for path in paths]
    return indexed("polygons", paths, [options, named_as_masks, _beyond(paths, options.area)], build)


def _beyond(paths: Sequence[Path], area: Path | None) -> list[Any]:
    """What else the readers go by: the area, the sidecars of named files, and the folders of a z/x/y tile."""
    files = [file for path in paths if path.is_file() for file in sidecars(path)]
    if area:
        files += sorted(area.iterdir()) if area.is_dir() else [require_path(area), *sidecars(area)]
    numbered = [name for path in paths for name in path.absolute().parts[-3:] if name.isdecimal()]
    return [[file_digest(file.name, file) for file in files], numbered]


def scenes_in(index: Index, rows: tuple[float, float] = (0.0, 1.0)) -> Rows[Scene]:
    """The scenes, each made when it is asked for, with these `rows` in use."""
    kinds = index.facts["kinds"]

    def make(row: dict[str, Any]) -> Scene:
        labels: MaskOutlines | Outlines
        if row["mask"] >= 0:
            mask = index["masks"].row(row["mask"])
            labels = MaskOutlines(_raster(mask, kinds[mask["kind"]]), *mask["reading"])
        else:
            files = tuple(index["files"]["path"][int(number)] for number in row["files"].split())
            first, stop = row["buildings"].tolist()
            labels = StoredOutlines(index["buildings"], first, stop, files)
        image_id, category_id = json.loads(row["ids"])
        area = shapely.from_wkb(row["area"]) if row["has_area"] else None
        return Scene(_raster(row, kinds[row["kind"]]), labels, image_id, category_id, rows, area)

    table = index["scenes"]
    return Rows(Table(table.columns | {"rows": np.broadcast_to(rows, (len(table), 2))}), make)


class StoredOutlines(Outlines):
    """An image's rows in the table of buildings. Only those that a crop needs become polygons."""

    def __init__(self, table: Table, first: int, stop: int, files: tuple[Path, ...]) -> None:
        self.table, self.first, self.stop, self.files = table, first, stop, files

    @property
    def polygons(self) -> np.ndarray:  # type: ignore[override]
        return self._decoded(np.arange(self.stop - self.first))

    @property
    def bounds(self) -> np.ndarray:
        return self.table["bounds"][self.first : self.stop]

    @property
    def area(self) -> float:
        return float(self.table["area"][self.first : self.stop].sum())

    def near(self, box: Box) -> np.ndarray:
        return self._decoded(self._reaching(box))

    def _decoded(self, numbers: np.ndarray) -> np.ndarray:
        stored = self.table["wkb"]
        return shapely.from_wkb(np.array([stored[self.first + number] for number in numbers.tolist()], object))


class _Indexer(Reader):
    """Does the readers' work in parallel parts, which an interrupted build does not repeat."""

    def __init__(self, scan: Scan, opens_all: bool) -> None:
        self.scan, self.opens_all = scan, opens_all
        self.stored_buildings = 0

    def open(self, paths: Sequence[Path], crs: Any = None) -> list[Raster | str]:
        name = f"headers_{self.scan.calls}"

        def read(part: Sequence[Path]) -> dict[str, Columns]:
            found = Reader.open(self, part, crs)
            headers = [one if isinstance(one, Raster) else Raster(Path(), (0, 0)) for one in found]
            faults = [one if isinstance(one, str) else None for one in found]
            return {name: {**_placement(headers), "kind": list(map(_kind_as_text, headers)), "fault": faults}}

        if not paths:
            return []
        table = self.scan.map(read, _parts(paths), label="reading headers")[name]
        rows: list[dict[str, Any]] = [table.row(number) | {"path": path} for number, path in enumerate(paths)]
        return [row["fault"] or _raster(row, row["kind"]) for row in rows]

    def outline(
        self,
        read: Callable[[Sequence[Job], Notes], list[Outlines]],
        images: Sequence[Job],
        files: Sequence[Path],
        notes: Notes,
    ) -> list[Outlines]:
        name, numbers = f"outlines_{self.scan.calls}", {path: number for number, path in enumerate(files)}

        def read_part(part: Sequence[Job]) -> dict[str, Columns]:
            own_notes = Notes()
            labels = read(part, own_notes)
            polygons, image = flattened([one.polygons for one in labels])
            buildings = {"bounds": shapely.bounds(polygons), "area": shapely.area(polygons)}
            return {
                "buildings": {**buildings, "wkb": shapely.to_wkb(polygons).tolist()},
                name: {
                    "count": np.bincount(image, minlength=len(labels)),
                    "files": [" ".join(str(numbers[path]) for path in one.files) for one in labels],
                },
                f"{name}_notes": {"notes": [own_notes]},
            }

        if not images:
            return []
        tables = self.scan.map(read_part, _parts(images), label="reading outlines")
        for part_notes in tables[f"{name}_notes"]["notes"]:
            notes.update(part_notes)
        named = cache(lambda text: tuple(files[int(number)] for number in text.split()))
        labels: list[Outlines] = []
        for count, text in zip(tables[name]["count"].tolist(), tables[name]["files"], strict=True):
            first, self.stored_buildings = self.stored_buildings, self.stored_buildings + count
            labels.append(StoredOutlines(tables["buildings"], first, self.stored_buildings, named(text)))
        return labels

    def store(self, scenes: list[Scene]) -> dict[str, Any]:
        """Write the tables of scenes, masks and files, and give the facts that `scenes_in` needs."""
        labels: list[Any] = [scene.labels for scene in scenes]
        if strange := [one for one in labels if not isinstance(one, Outlines | MaskOutlines)]:
            raise TypeError(f"The index cannot keep a {type(strange[0]).__name__}. Add it to `store` and `scenes_in`.")
        # A reader need not go through `outline`.
        loose = [one for one in labels if not isinstance(one, StoredOutlines | MaskOutlines)]
        files = list({path: None for one in loose for path in one.files})
        stored = dict(zip(loose, self.outline(lambda part, _: list(part), loose, files, Notes()), strict=True))
        labels = [stored.get(one, one) for one in labels]

        kinds: dict[str, int] = {}
        rows: dict[Path, int] = {}  # of the label files
        numbered = cache(lambda paths: " ".join(str(rows.setdefault(path, len(rows))) for path in paths))
        masks = [one for one in labels if isinstance(one, MaskOutlines)]
        is_mask = np.array([isinstance(one, MaskOutlines) for one in labels])
        outlines = [None if isinstance(one, MaskOutlines) else one for one in labels]
        self.scan.add(
            "scenes",
            {
                **_raster_columns([scene.raster for scene in scenes], kinds),
                "ids": [json.dumps([scene.image_id, scene.category_id]) for scene in scenes],
                "has_area": np.array([scene.area is not None for scene in scenes]),
                "area": [None if scene.area is None else scene.area.wkb for scene in scenes],
                "mask": np.where(is_mask, is_mask.cumsum() - 1, -1),
                "buildings": np.array([(one.first, one.stop) if one else (0, 0) for one in outlines]),
                "files": [numbered(one.files if one else ()) for one in outlines],
            },
        )
        readings = [(one.values, one.has_void, one.has_ground) for one in masks]
        self.scan.add("masks", {**_raster_columns([one.mask for one in masks], kinds), "reading": readings})
        self.scan.add("files", {"path": list(rows)})
        return {"kinds": list(kinds)}


def _parts(items: Sequence[Job]) -> list[Sequence[Job]]:
    return [items[first : first + PART] for first in range(0, len(items), PART)]


def _raster_columns(rasters: list[Raster], kinds: dict[str, int]) -> Columns:
    """`kinds` numbers the kinds of raster, and gains the new ones."""
    numbers = np.array([kinds.setdefault(_kind_as_text(raster), len(kinds)) for raster in rasters], np.int32)
    return {"path": [raster.path for raster in rasters], "kind": numbers, **_placement(rasters)}


def _placement(rasters: list[Raster]) -> Columns:
    return {
        "shape": np.array([raster.shape for raster in rasters], np.int64).reshape(-1, 2),
        "pixel_size": np.array([raster.pixel_size or (math.nan, math.nan) for raster in rasters], float).reshape(-1, 2),
        "transform": [None if raster.transform is None else tuple(raster.transform)[:6] for raster in rasters],
    }


def _kind_as_text(raster: Raster) -> str:
    return _as_text(attrgetter(*KIND)(raster))


@cache
def _as_text(kind: tuple) -> str:
    *others, crs = kind
    return json.dumps([*others, None if crs is None else crs.to_wkt(version="WKT2_2019")])


@cache
def _from_text(text: str) -> dict[str, Any]:
    kind = dict(zip(KIND, (tuple(one) if isinstance(one, list) else one for one in json.loads(text)), strict=True))
    if kind["crs"] is not None:
        from rasterio.crs import CRS

        kind["crs"] = CRS.from_wkt(kind["crs"])
    return kind


def _raster(row: dict[str, Any], kind: str) -> Raster:
    transform, (down, across) = row["transform"], row["pixel_size"].tolist()
    if transform is not None:
        from rasterio import Affine

        transform = Affine(*transform)
    height, width = row["shape"].tolist()
    pixel_size = None if math.isnan(down) else (down, across)
    return Raster(row["path"], (height, width), transform=transform, pixel_size=pixel_size, **_from_text(kind))
