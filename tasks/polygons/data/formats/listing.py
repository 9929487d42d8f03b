"""Which files under --data are images, masks and labels, and which of them belong together."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from common import UserError
from tasks.polygons.data.formats.coco import compact, is_coco, listed_names
from tasks.polygons.data.formats.ogr import (
    ARCHIVE_SUFFIXES,
    GEODATABASE,
    GIS_SUFFIXES,
    UnreadableError,
    archive_members,
)
from tasks.polygons.data.formats.pairing import MASK_ENDING
from tasks.polygons.data.formats.rasters import RASTER_SUFFIXES
from tasks.polygons.data.formats.vectors import how_to_convert
from tasks.vision.files import list_files, list_folders, require_path
from tasks.vision.index import watch
from tasks.vision.text import read_json

log = logging.getLogger("quartet")

LABEL_SUFFIXES = (".geojson", ".json")
FOREIGN_SUFFIXES = (".gml", ".dxf", ".parquet", ".geoparquet", ".topojson")  # labels that must be converted first
MASK_FOLDERS = ("gt", "mask", "masks", "label", "labels", "annotations", "gts", "ground_truth", "targets", "ann_dir")
MASK_NAME = re.compile(r"(mask|gt|label)s?([_.-].*|\d+)?", re.IGNORECASE)  # mask.tif, mask_7.png
SPACENET_PRODUCTS = ("rgb-pansharpen", "ps-rgb", "mul-pansharpen", "ps-ms", "pan", "mul", "ms")  # best first


@dataclass
class Files:
    images: list[Path] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)
    labels: list[Path] = field(default_factory=list)  # JSON, and the files of a GIS that --data names
    vectors: list[Path] = field(default_factory=list)  # the files of a GIS that were only found in a folder

    @property
    def all_labels(self) -> list[Path]:
        return self.labels + self.masks + self.vectors

    def less(self, ignored: Path | None) -> "Files":
        def kept(paths: list[Path]) -> list[Path]:
            return [path for path in paths if not (ignored and path.exists() and path.samefile(ignored))]

        return replace(self, labels=kept(self.labels), vectors=kept(self.vectors))


def file_groups(paths: Sequence[Path], need_labels: bool, ignored: Path | None = None) -> list[tuple[str, Files]]:
    """The sets of files that are read together, each with a name for messages. The `ignored` file is no label."""
    for path in map(require_path, paths):
        if path.name.lower().endswith(FOREIGN_SUFFIXES):
            raise UserError(how_to_convert(path))
        if path.suffix.lower() in (".dbf", ".shx", ".prj", ".cpg"):
            raise UserError(f"{path} is only a part of a shapefile. Name its .shp file.")
        if path.is_file() and not _may_hold_vectors(path):
            raise UserError(f"{path} holds no vector file, such as a shapefile. Images and masks must be unpacked.")
    named = [path for path in paths if _names_labels(path) and (need_labels or not _is_folder(path))]
    others = {path: _list(path).less(ignored) for path in paths if path not in named}
    if not others:
        return [(name, files.less(ignored)) for name, files in _groups_of_labels(named)]

    given = Files()
    groups = []
    for path in named:
        if _is_folder(path):
            given = _walk(path, given, holds_masks=True).less(ignored)
            if not given.all_labels:
                raise UserError(no_images(path))
        elif path.suffix.lower() == ".json" and _stands_alone(path, list(others.values())):
            groups.append((str(path), _list(path)))
        else:
            given.labels.append(path)
    # A data set with labels of its own keeps them, if other images are there for the named ones.
    unlabelled = [path for path, files in others.items() if not _has_own_labels(path, files, given)]
    takers = (unlabelled or list(others)) if given.all_labels else []
    for path in takers:
        given.images += others[path].images
        if need_labels and _has_own_labels(path, others[path], given):
            log.warning(f"{path} has labels of its own, but those named in --data are used in their place.")
    if takers and len(takers) < len(others):
        log.info(f"The labels named in --data are for {', '.join(map(str, takers))}. Other folders keep their own.")
    groups += [(str(path), files) for path, files in others.items() if path not in takers]
    if takers:
        groups.append((", ".join(map(str, takers)), given))
    order = {str(path): place for place, path in enumerate(paths)}
    return sorted(groups, key=lambda group: order.get(group[0], 0))


def _names_labels(path: Path) -> bool:
    """Whether a path in --data stands for labels, and not for images or a whole data set."""
    if _is_folder(path):
        return path.name.lower() in MASK_FOLDERS or not _holds_images(path)
    return path.suffix.lower() in LABEL_SUFFIXES + GIS_SUFFIXES


def _is_folder(path: Path) -> bool:
    return path.is_dir() and path.suffix.lower() != GEODATABASE


def _holds_images(folder: Path) -> bool:
    if any(not _named_as_mask(image) for image in list_files(folder, RASTER_SUFFIXES)):
        return True
    inner = [child for child in list_folders(folder) if child.name.lower() not in MASK_FOLDERS]
    return any(_holds_images(child) for child in inner if not _is_loop(child))


def _groups_of_labels(paths: list[Path]) -> list[tuple[str, Files]]:
    """With no images named, each label file labels those beside it."""
    by_folder: dict[Path, Files] = {}
    groups = []
    for path in paths:
        if _is_folder(path) or path.suffix.lower() == ".json":
            groups.append((str(path), _list(path)))
        else:
            if path.parent not in by_folder:
                by_folder[path.parent] = Files(_list(path).images)
                groups.append((str(path.parent), by_folder[path.parent]))
            by_folder[path.parent].labels.append(path)
    return groups


def _has_own_labels(path: Path, files: Files, given: Files) -> bool:
    named = {label.resolve() for label in given.all_labels}
    own = {label.resolve() for label in files.all_labels}
    return path.is_dir() and bool(own) and not own & named


def _stands_alone(path: Path, others: list[Files]) -> bool:
    """Whether a named .json file is a COCO data set of its own, and not the labels of the other paths."""
    if any(path.resolve() == label.resolve() for files in others for label in files.labels):
        return False
    if not is_coco(document := read_json(path, compact)):
        return False
    unlabelled = {image.name.lower() for files in others if not files.labels + files.masks for image in files.images}
    return not unlabelled & listed_names(document) and bool(_list(path).images)


def _list(path: Path) -> Files:
    if _is_folder(path):
        return _walk(path, Files())
    if path.suffix.lower() in LABEL_SUFFIXES + GIS_SUFFIXES:
        # COCO's own layout has annotations/instances_val2017.json beside val2017/.
        twins = [folder for folder in list_folders(path.absolute().parent.parent) if path.stem.endswith(folder.name)]
        images = _walk(path.parent, Files()).images
        if not images and (twins or path.parent.name.lower() in MASK_FOLDERS or path.suffix.lower() == ".json"):
            images = _walk((twins or [path.parent / ".."])[0], Files()).images
        return Files(images, labels=[path])
    return Files([path], labels=list_files(path.parent, (".geojson",)), vectors=_vector_files(path.parent))


def _vector_files(folder: Path) -> list[Path]:
    return [path for path in list_files(folder, GIS_SUFFIXES + FOREIGN_SUFFIXES) if _may_hold_vectors(path)]


def _may_hold_vectors(path: Path) -> bool:
    """False only for an archive of other things."""
    try:
        return path.suffix.lower() not in ARCHIVE_SUFFIXES or bool(archive_members(path))
    except UnreadableError:
        return True


def _walk(folder: Path, files: Files, holds_masks: bool = False) -> Files:
    for image in list_files(watch(folder), RASTER_SUFFIXES):
        (files.masks if holds_masks or _named_as_mask(image) else files.images).append(image)
    labels = {path.name: path for path in list_files(folder, LABEL_SUFFIXES)}
    if "annotation.json" in labels:
        labels.pop("annotation-small.json", None)  # CrowdAI's subset of the same labels
    files.labels += labels.values()
    files.vectors += _vector_files(folder)

    children = list_folders(folder)
    products = [child for name in SPACENET_PRODUCTS for child in children if child.name.lower() == name]
    if len(products) > 1:
        log.info(f"{folder} holds the same ground in several products: using {products[0].name}.")
    for child in children:
        if (child / "run.json").exists() or (child / "predictions.json").exists():
            log.info(f"{child} holds the output of a run, and is not read.")
        elif not _is_folder(child):
            files.vectors.append(child)
        elif child not in products[1:] and not _is_loop(child):
            is_for_masks = child.name.lower() in MASK_FOLDERS or MASK_ENDING.search(child.name.removesuffix("s"))
            _walk(child, files, holds_masks or bool(is_for_masks))
    return files


def _named_as_mask(image: Path) -> bool:
    stem = image.stem
    return bool(MASK_ENDING.search(stem) or MASK_NAME.fullmatch(stem))


def _is_loop(folder: Path) -> bool:
    return folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())


def no_images(source: object) -> str:
    return f"{source} holds no images ({', '.join(sorted(set(RASTER_SUFFIXES)))})."
