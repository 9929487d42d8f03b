"""Readers, one for each format.

To add a format, write a module with two functions and put it in `FORMATS`:

    detect(path) -> bool                            whether `path` is a data set of this format
    read(path, options, skipped) -> list[Scene]     its frames, as the records of records.py

A reader opens no image. It counts the frames that it leaves out in `skipped`, and puts other doubts in `Scene.notes`.
Source views, the depth range, the checks and the held-out part all follow from the frames. plain.py is the one to copy.

For the index, a reader may also have:

    parts(path, options) -> list[Read]              `read` in pieces that can run in parallel, such as one per drive
    beside(path, options) -> list[Path]             the files and folders outside `path` that it would use
    read_scan(path) -> points                       labels that load by `partial(read_scan, path)` are not copied
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

from common import Skipped, UserError
from tasks.depth.data.footage.clips import IMAGE_FOLDERS, find_clips
from tasks.depth.data.footage.projects import FootageError, posed_project
from tasks.depth.data.formats import colmap, ddad, kitti, kitti_odometry, nerfstudio, plain, scannet, seven_scenes, tum
from tasks.depth.data.places import has_depth
from tasks.depth.data.records import Read, ReadOptions, Scene, keep_usable
from tasks.vision.files import list_files, list_folders
from tasks.vision.video import VIDEO_SUFFIXES, VideoError

log = logging.getLogger("quartet")

FORMATS = (tum, ddad, kitti, kitti_odometry, scannet, seven_scenes, plain, nerfstudio, colmap)
SPLIT_FOLDERS = {"train": "train", "training": "train", "val": "val", "validation": "val", "test": "test"}
MORE_SPLIT_FOLDERS = {"valid": "val", "testing": "test"}
SEARCH_LEVELS = 3


@dataclass
class Part:
    """A data set at `place`, or a piece of it."""

    reader: ModuleType
    place: Path
    read: Read


def _name(reader: ModuleType) -> str:
    return reader.__name__.rpartition(".")[2]


def _find(path: Path, levels: int, unposed: list[Path]) -> list[tuple[ModuleType, Path]]:
    """The data sets at or under `path`. `unposed` collects the folders that have images but belong to none."""
    for reader in FORMATS:
        if reader.detect(path):
            return [(reader, path)]
    folders = list_folders(path)
    found = [one for folder in folders for one in _find(folder, levels - 1, unposed)] if levels else []
    if not found and any(folder.name in IMAGE_FOLDERS for folder in folders):
        unposed.append(path)
    return found


def _passed_over(path: Path, reader: ModuleType) -> list[Path]:
    """The data sets of other formats that lie directly inside this one. A NeRF project's COLMAP model is its own."""
    others = [other for other in FORMATS if other is not reader and (reader, other) != (nerfstudio, colmap)]
    return [folder for folder in list_folders(path) if any(other.detect(folder) for other in others)]


def _folder_split(parts: tuple[str, ...], options: ReadOptions) -> str | None:
    """The split that one of the folders above a data set names."""
    if not options.split_lists:
        return SPLIT_FOLDERS.get(parts[0].lower()) if parts else None
    names = SPLIT_FOLDERS | MORE_SPLIT_FOLDERS
    return next((names[part.lower()] for part in parts if part.lower() in names), None)


def _not_found(path: Path) -> UserError:
    if not path.exists():
        return UserError(f"{path} does not exist. Check the path.")
    if path.is_file():
        return UserError(f"{path} is one file, and not a video. Give the folder of its scene.")
    return UserError(
        f"Found no posed images, photos or videos in {path}. Expected those, or images/, K.txt and poses.txt, or "
        "TUM RGB-D, KITTI, DDAD, ScanNet, 7-Scenes, COLMAP, nerfstudio or NeRF files. See docs/depth_data.md."
    )


@contextmanager
def _fields_named(reader: ModuleType, place: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        fault = f"a field is missing or wrong: {error!r}"
        raise UserError(f"{place} looks like {_name(reader)} data, but {fault}.") from None


def named(path: Path) -> Path:
    """The path with a name, as readers go by the names of a folder and of its parents. It must exist."""
    path = path.resolve() if path.name in ("", "..") else path
    if not path.exists():
        raise _not_found(path)
    return path


def used_beside(path: Path, options: ReadOptions) -> list[Path]:
    """The files and folders outside `path` that bear on what is read there."""
    others = [other for reader in FORMATS if hasattr(reader, "beside") for other in reader.beside(path, options)]
    if path.is_file():  # it names the files round it
        others.append(path.parent)
    return [other for other in dict.fromkeys(others) if other.exists()]


def find_parts(path: Path, options: ReadOptions) -> list[Part]:
    """What there is to read at `path`, with a warning for what is passed over."""
    unposed: list[Path] = []
    found = _find(path, SEARCH_LEVELS, unposed)
    if not found:
        raise _not_found(path)
    if found[0][1] == path:
        for folder in _passed_over(path, found[0][0]):
            log.warning(f"{path}: the data set in {folder.name}/ is not read with it. --data can name that one too.")
    elif videos := list_files(path, VIDEO_SUFFIXES):
        log.warning(f"{path} holds posed data, so videos such as {videos[0].name} are not read. --data can name them.")
    if unposed:
        log.warning(f"{path}: {len(unposed)} folders have images but no poses and are left out, such as {unposed[0]}.")
    if (options.train_list or options.val_list) and all(reader is not kitti for reader, _ in found):
        log.warning(f"{path}: --read.train_list and --read.val_list are for KITTI raw, and are not used here.")
    parts = []
    for reader, place in found:
        with _fields_named(reader, place):
            reads = reader.parts(place, options) if hasattr(reader, "parts") else [partial(reader.read, place, options)]
        parts += [Part(reader, place, read) for read in reads]
    return parts


def read_part(part: Part, path: Path, options: ReadOptions, skipped: Skipped) -> list[Scene]:
    """The part's scenes, named from `path` on. They have yet to go through `keep_usable`."""
    with _fields_named(part.reader, part.place):
        scenes = part.read(skipped)
    folders = part.place.relative_to(path).parts
    for scene in scenes:
        scene.name = "/".join([*folders[:-1], scene.name])
        scene.place = os.path.normpath(part.place / scene.place)
        scene.split = scene.split or _folder_split(folders, options)
    return scenes


def _holds_poses(path: Path, levels: int) -> bool:
    if any(reader.detect(path) for reader in FORMATS):
        return True
    return levels > 0 and any(_holds_poses(folder, levels - 1) for folder in list_folders(path))


def footage_scenes(path: Path, options: ReadOptions, read: Callable[[Path, ReadOptions], list[Scene]]) -> list[Scene]:
    """If `path` has only bare videos or photos, a scene for each clip, by `read` of the project that is made of it."""
    clips = [] if _holds_poses(path, SEARCH_LEVELS) else find_clips(path, SEARCH_LEVELS)
    if clips and path.name in IMAGE_FOLDERS and _holds_poses(path.absolute().parent, 0):
        log.warning(f"{path} is taken as bare photos. For the poses that lie beside it, give --data {path.parent}.")
    scenes, failures = [], []
    for clip in clips:
        if not clip.is_video and clip.source.name in IMAGE_FOLDERS and clip.source.with_name("depth").is_dir():
            log.warning(f"The depth/ beside {clip.source} is not used without poses. See docs/depth_data.md.")
        try:
            project = posed_project(clip, options)
        except (FootageError, VideoError) as error:
            failures.append(error)
            continue
        folders = clip.source.relative_to(path).parts
        for scene in read(project, options):
            scene.name, scene.split = "/".join([*clip.folders, clip.name]), _folder_split(folders, options)
            scenes.append(scene)
    if 2 * len(failures) > len(clips):
        share = f"{len(failures)} of the {len(clips)} clips in {path} are unusable. " if len(clips) > 1 else ""
        raise UserError(f"{share}{failures[0]}")
    for failure in failures:
        log.warning(f"A clip is left out. {failure}")
    return scenes


def read_scenes(path: Path, options: ReadOptions) -> list[Scene]:
    """The scenes at `path`, which is one data set, or a folder with any number of them up to three levels down.

    This opens every image and keeps every frame in memory. Training takes `indexed_scenes` instead.
    """
    path = named(path)
    if scenes := footage_scenes(path, options, read_scenes):
        return scenes
    parts, scenes, skipped = find_parts(path, options), [], Skipped(path)
    for part in parts:
        for scene in read_part(part, path, options, skipped):
            keep_usable(scene, options, skipped)
            if scene.frames:
                scenes.append(scene)
    skipped.report(sum(len(scene.frames) for scene in scenes))
    describe(path, scenes, parts)
    return scenes


def describe(path: Path, scenes: list[Scene], parts: list[Part]) -> None:
    """Log what was found, and the readers' doubts."""
    formats = ", ".join(sorted({_name(part.reader) for part in parts}))
    frames, labelled = sum(len(scene.frames) for scene in scenes), sum(has_depth(scene).sum() for scene in scenes)
    labels = dict.fromkeys(scene.labels for scene in scenes if has_depth(scene).any())
    kinds = f" ({', '.join(labels)})" if labels else ""
    log.info(f"{path}: {formats} format, {len(scenes)} scenes, {frames} frames, {labelled} with depth{kinds}")
    for note in dict.fromkeys(note for scene in scenes for note in scene.notes):
        log.warning(f"{path}: {note}")
