"""From the paths in --data and --val_data to scenes for training and for validation."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from common import UserError
from tasks.polygons.data.area import ground_in_use
from tasks.polygons.data.demo import demo_folder
from tasks.polygons.data.formats.layouts import real_paths
from tasks.polygons.data.formats.mosaic import repeats
from tasks.polygons.data.formats.ogr import GIS_SUFFIXES
from tasks.polygons.data.formats.selection import LabelConfig
from tasks.polygons.data.ground import Headers
from tasks.polygons.data.imagery import MEASURED_IMAGES, Imagery, median_pixel_size
from tasks.polygons.data.index import ReadOptions, index_scenes, scenes_in
from tasks.polygons.data.joining import TOUCHING, joined
from tasks.polygons.data.records import Scene, any_building
from tasks.polygons.geometry.lazy import shapely
from tasks.vision.files import list_folders
from tasks.vision.index import Index, Rows, Scan, indexed

log = logging.getLogger("quartet")

HELD_OUT_SHARE = 0.15
TOP_ROWS, OTHER_ROWS = (0.0, HELD_OUT_SHARE), (HELD_OUT_SHARE, 1.0)
INRIA_TILE = re.compile(r"(austin|chicago|kitsap|tyrol-w|vienna)(\d+)")
INRIA_VAL_TILES = 5  # the first of each town, by convention


class DataOptions(Protocol):
    """The options of the script's Config that say what to read, and how."""

    data: tuple[Path, ...]
    bands: tuple[int, ...]
    pixel_size: float | None
    finest_pixel_size: float
    image_pixel_size: float | None
    image_crs: str | None
    mask_values: tuple[int, ...]

    @property
    def val_paths(self) -> dict[str, Path]: ...


class Split(NamedTuple):
    """The numbers of the scenes to train on and to hold out. If `by_rows`, each scene is cut in two for that."""

    train: Sequence[int]
    val: Sequence[int]
    description: str = ""
    by_rows: bool = False


def read_scenes(paths: Sequence[Path], cfg: DataOptions, need_labels: bool = True) -> list[Scene]:
    """Straight from the files, for what goes through them only once."""
    return _read_options(cfg).read(paths, need_labels)


def load_val_scenes(cfg: DataOptions, lazy: bool = False) -> dict[str, Sequence[Scene]]:
    """The scenes of each set in --val_data, as `load_data` gives them."""
    val_scenes = {name: _for_scoring(index, cfg) for name, index in _val_indexes(cfg).items()}
    return val_scenes if lazy else {name: list(part) for name, part in val_scenes.items()}


def load_data(cfg: DataOptions, lazy: bool = False) -> tuple[Sequence[Scene], dict[str, Sequence[Scene]]]:
    """The training scenes, and the validation scenes by name, from the index.

    They are lists unless `lazy`, which suits a large set: a scene is then made only when it is asked for.
    """
    scenes, val_scenes = _open_data(cfg)
    if lazy:
        return scenes, val_scenes
    return list(scenes), {name: list(part) for name, part in val_scenes.items()}


def _open_data(cfg: DataOptions) -> tuple[Sequence[Scene], dict[str, Sequence[Scene]]]:
    paths = cfg.data or (demo_folder(),)
    splits = [own_split(path) for path in paths]
    for path, (train_part, val_part) in zip(paths, splits, strict=True):
        others = [part.name for part in list_folders(path) if part not in (train_part, val_part)]
        if train_part != path and others:
            log.info(f"{path} has a split of its own, so these folders are not used: {', '.join(others)}")
    train_parts = [train_part for train_part, _ in splits]
    index = _index(train_parts, cfg)
    scenes = scenes_in(index)
    if not any_building(scenes):
        raise UserError("The training labels hold no building. Check that --data has the right label files.")
    if cfg.val_paths:
        val_indexes = _val_indexes(cfg)
        roots, indexes = [*train_parts, *_val_parts(cfg).values()], [index, *val_indexes.values()]
        split = _stored(roots, indexes, lambda: Split(_not_among(scenes, *map(scenes_in, val_indexes.values())), []))
        val_scenes = {name: _for_scoring(found, cfg) for name, found in val_indexes.items()}
        return _for_training(scenes.take(split.train), index, cfg, indexes[1:]), val_scenes
    if val_parts := [val_part for _, val_part in splits if val_part]:
        log.info(f"Validating on the data's own split: {', '.join(map(str, val_parts))}")
        labels = [path for path in paths if path.suffix.lower() in (".geojson", *GIS_SUFFIXES)]
        found = _index([*val_parts, *labels], cfg, area_may_miss=True)
        return _for_training(scenes, index, cfg, [found]), {"val": _for_scoring(found, cfg)}
    joins = getattr(cfg, "mosaic", False)
    split = _stored(train_parts, [index], lambda: _choose_held_out(scenes, joins), joins)
    log.info(f"Holding out {split.description} for validation. --val_data names another set.")
    if split.by_rows and (towns := _for_training(scenes, index, cfg)) is not scenes:
        return [replace(s, rows=OTHER_ROWS) for s in towns], {"val": [replace(s, rows=TOP_ROWS) for s in towns]}
    if split.by_rows:
        return scenes_in(index, OTHER_ROWS), {"val": scenes_in(index, TOP_ROWS)}
    return _for_training(scenes.take(split.train), index, cfg), {"val": _for_scoring(index, cfg, split.val)}


def _for_training(scenes: Rows[Scene], index: Index, cfg: DataOptions, val: Sequence[Index] = ()) -> Sequence[Scene]:
    """Files are joined only after the split, so that no mosaic holds a validation file."""
    return joined(scenes, index, apart_from=val) if getattr(cfg, "mosaic", False) else scenes


def _for_scoring(index: Index, cfg: DataOptions, chosen: Sequence[int] | None = None) -> Sequence[Scene]:
    """Files that overlap are joined, so that each place counts once."""
    scenes = scenes_in(index) if chosen is None else scenes_in(index).take(chosen)
    return joined(scenes, index, overlapping_only=True) if getattr(cfg, "mosaic", False) else scenes


def _read_options(cfg: DataOptions) -> ReadOptions:
    return ReadOptions(
        cfg.image_pixel_size,
        cfg.image_crs,
        cfg.mask_values,
        opens_all=getattr(cfg, "check_images", True),  # a copy of an older script lacks the later options
        labels=getattr(cfg, "labels", LabelConfig()),
        tile_names=getattr(cfg, "tile_names", "off"),
        area=getattr(cfg, "area", None),
    )


def _index(paths: Sequence[Path], cfg: DataOptions, area_may_miss: bool = False) -> Index:
    options = _read_options(cfg)
    return index_scenes(paths, replace(options, area_may_miss=area_may_miss and options.area is not None))


def _val_parts(cfg: DataOptions) -> dict[str, Path]:
    return {name: own_split(path)[1] or path for name, path in cfg.val_paths.items()}


def _val_indexes(cfg: DataOptions) -> dict[str, Index]:
    """An area that was given to score just these sets applies to them, however little of them it holds."""
    is_for_them = "area" in getattr(cfg, "given_options", ()) and set(cfg.data) <= set(cfg.val_paths.values())
    return {name: _index([part], cfg, area_may_miss=not is_for_them) for name, part in _val_parts(cfg).items()}


def _stored(roots: list[Path], indexes: list[Index], choose: Callable[[], Split], settings: object = None) -> Split:
    """A split takes a look at every scene, so it is an index too. `indexes` are those of the data at `roots`."""

    def build(scan: Scan) -> tuple[str, bool]:
        split = choose()
        scan.add("train", {"scene": np.array(split.train, np.int32)})
        scan.add("val", {"scene": np.array(split.val, np.int32)})
        return split.description, split.by_rows

    stored = indexed("polygons/split", roots, [settings, *(index.id for index in indexes)], build)
    return Split(stored["train"]["scene"], stored["val"]["scene"], *stored.facts)


def measure_imagery(scenes: Sequence[Scene], cfg: DataOptions) -> Imagery:
    """The bands, value range and pixel size that the network will take, going by the training scenes."""
    pixel_size = cfg.pixel_size or median_pixel_size(Headers.of(scenes).pixel_size, cfg.finest_pixel_size)
    rasters = [scene.raster for scene in scenes[:: max(1, len(scenes) // MEASURED_IMAGES)]]
    imagery = Imagery.measure(rasters, cfg.bands, pixel_size)
    log.info(f"The network's input: {imagery}")
    return imagery


def own_split(folder: Path) -> tuple[Path, Path | None]:
    """A data set's train and validation folders. A folder with no `train` inside is all training data."""
    parts = {part.name.lower(): part for part in list_folders(folder)}
    if "train" not in parts:
        return folder, None
    return parts["train"], next((parts[name] for name in ("val", "valid", "validation") if name in parts), None)


def hold_out(scenes: Sequence[Scene]) -> tuple[list[Scene], list[Scene], str]:
    """Training scenes, validation scenes that share no pixel with them, and a description of the choice."""
    split = _choose_held_out(scenes)
    train, val = [scenes[number] for number in split.train], [scenes[number] for number in split.val]
    if split.by_rows:
        train, val = [replace(s, rows=OTHER_ROWS) for s in train], [replace(s, rows=TOP_ROWS) for s in val]
    return train, val, split.description


def _choose_held_out(scenes: Sequence[Scene], joins: bool = False) -> Split:
    """With `joins`, images that overlap become one mosaic before any rows are held out."""
    rasters = [scene.raster for scene in scenes]
    numbers = np.arange(len(rasters))
    towns = [INRIA_TILE.fullmatch(raster.path.stem) for raster in rasters]
    usual = np.array([bool(town and int(town[2]) <= INRIA_VAL_TILES) for town in towns])
    if all(towns) and 0 < usual.sum() < len(rasters):
        return Split(numbers[~usual].tolist(), numbers[usual].tolist(), f"tiles 1 to {INRIA_VAL_TILES} of each town")
    if len(rasters) >= 2 and all(raster.crs for raster in rasters):
        ground = np.array([shapely.Polygon(raster.to_lon_lat(raster.corners())) for raster in rasters])
        order = np.argsort(-shapely.bounds(ground)[:, 3], kind="stable")  # from north to south
        count = _count_to_hold_out(scenes, order)
        held = order[: count or 1]
        apart = _lie_apart(ground, held)
        if apart.any() and len(rasters) >= 3 and count:
            left_out = len(rasters) - count - apart.sum()
            note = f", leaving out {left_out} more that overlap them" if left_out else ""
            return Split(numbers[apart].tolist(), held.tolist(), f"the {count} northernmost images{note}")
        if not apart.any() and (not joins or any(repeats(rasters))):
            log.warning("The images overlap, so held-out ground may be trained on. Give --val_data, or merge them.")
    elif len(rasters) >= 3 and (count := _count_to_hold_out(scenes, numbers[::-1])):
        return Split(numbers[:-count].tolist(), numbers[-count:].tolist(), f"the last {count} images")
    whole = "each image" if all(scene.area is None for scene in scenes) else "the area on each image"
    return Split(numbers.tolist(), numbers.tolist(), f"the top {HELD_OUT_SHARE:.0%} of {whole}", by_rows=True)


def _count_to_hold_out(scenes: Sequence[Scene], order: np.ndarray) -> int:
    """How many scenes, in this order. If an area leaves them unequal, their ground decides, and 0 is no fit."""
    if not Headers.of(scenes).has_area.any():
        return max(1, round(HELD_OUT_SHARE * len(scenes)))
    ground = np.array([ground_in_use(scene) for scene in scenes])[order].cumsum()
    misfit = np.abs(np.log2(ground / ground[-1] / HELD_OUT_SHARE))
    return int(misfit.argmin()) + 1 if misfit.min() <= 1 else 0  # from half the share to twice


def _lie_apart(ground: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Which outlines at most adjoin the `held` ones. Each is cut only against the held ground that it meets."""
    others = np.delete(np.arange(len(ground)), held)
    regions = shapely.get_parts(shapely.union_all(ground[held]))
    region, other = shapely.STRtree(ground[others]).query(regions, predicate="intersects")
    shared = shapely.area(shapely.intersection(ground[others[other]], regions[region]))
    apart = np.zeros(len(ground), bool)
    apart[others] = np.bincount(other, shared, len(others)) < TOUCHING * shapely.area(ground[others])
    return apart


def without(train: Sequence[Scene], val: Sequence[Scene]) -> list[Scene]:
    """The training scenes less those that are also validation scenes, unless that is all of them."""
    return [train[number] for number in _not_among(train, val)]


def _not_among(train: Sequence[Scene], *val_sets: Sequence[Scene]) -> Sequence[int]:
    held_out = {path for val in val_sets for path in real_paths(val)}
    rest = [number for number, path in enumerate(real_paths(train)) if path not in held_out]
    if not rest:
        log.warning("Every training image is also a validation image, so the scores say nothing about new ground.")
    elif len(rest) < len(train):
        log.warning(f"{len(train) - len(rest)} images are validation images too, and are left out of training.")
    return rest or range(len(train))
