"""Scenes from the index: a data set is read once into tables, and a frame is made when it is asked for.

scenes    a row per scene, with the number of its rows in the other two
frames    image, pose, the files of the labels and the mask, and the camera's number within the scene
cameras   all else about a frame, which most frames of a scene share
skipped   what the readers left out, and why
"""

import os
from dataclasses import asdict, fields, replace
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np

from common import Skipped
from tasks.depth.data import formats
from tasks.depth.data.records import DepthMap, DepthPoints, Frame, Protocol, Published, ReadOptions, Scene, keep_usable
from tasks.vision.index import Columns, Rows, Scan, Table, indexed

SMALL_SET = 3000  # frames; up to so many, every image is opened in any case
KEPT_CAMERAS = 256  # decoded, in each process


def indexed_scenes(path: Path, options: ReadOptions) -> list[Scene]:
    """As `read_scenes`, but the frames are read-only, and those of a large set have not all been opened."""
    path = formats.named(path)
    if scenes := formats.footage_scenes(path, options, indexed_scenes):
        return scenes
    # A folder that is itself a data set may tell its camera or its split by its name.
    name = path.name if any(reader.detect(path) for reader in formats.FORMATS) else None
    settings = {"read": options, "name": name, "formats": [reader.__name__ for reader in formats.FORMATS]}
    index = indexed("depth", [path, *formats.used_beside(path, options)], settings, partial(_build, path, options))
    return _scenes(index.tables)


# ---- Into the tables ----


def _build(path: Path, options: ReadOptions, scan: Scan) -> None:
    parts = formats.find_parts(path, options)

    def read(number: int) -> tuple[list[Scene], Skipped]:
        skipped = Skipped(path)
        return formats.read_part(parts[number], path, options, skipped), skipped

    # Only reading tells whether the set is small. What was read to find out is not read again.
    first_parts, count = [], 0
    for number in range(len(parts)):
        first_parts.append(read(number))
        count += sum(len(scene.frames) for scene in first_parts[-1][0])
        if count > SMALL_SET:
            break

    def job(number: int) -> dict[str, Columns]:
        scenes, skipped = first_parts[number] if number < len(first_parts) else read(number)
        for scene in scenes:
            keep_usable(scene, options, skipped, open_all=options.check_images or count <= SMALL_SET)
        return _tables([scene for scene in scenes if scene.frames], skipped, parts[number].reader)

    jobs = range(len(parts))
    tables = scan.map(job, jobs) if len(first_parts) < len(parts) else scan.map(job, jobs, workers=0)
    skipped, left_out = Skipped(path), tables.get("skipped", Table({"name": [], "reason": []}))
    for name, reason in zip(left_out["name"], left_out["reason"], strict=True):
        skipped.add(name, reason)
    skipped.report(len(tables.get("frames", ())))
    formats.describe(path, _scenes(tables), parts)


def _tables(scenes: list[Scene], skipped: Skipped, reader: ModuleType) -> dict[str, Columns]:
    frames = [frame for scene in scenes for frame in scene.frames]
    numbers, examples, counts = [], [], []
    for scene in scenes:
        known: dict[tuple, int] = {}
        for frame in scene.frames:
            if (key := _camera_key(frame, reader)) not in known:
                known[key] = len(known)
                examples.append(frame)
            numbers.append(known[key])
        counts.append(len(known))
    return {
        "scenes": {
            "about": [_about_scene(scene) for scene in scenes],
            "folder": [_common_folder(scene) for scene in scenes],
            "frames": np.array([len(scene.frames) for scene in scenes], np.int64),
            "cameras": np.array(counts, np.int64),
        },
        "frames": {
            "image": [frame.image for frame in frames],
            "pose": np.array([frame.world_from_camera for frame in frames]),
            "labels": [frame.depth.path if frame.depth else None for frame in frames],
            "mask": [frame.mask for frame in frames],
            "has_depth": np.array([frame.depth is not None for frame in frames], bool),
            "listed": np.array([frame.listed for frame in frames], bool),
            "camera": np.array(numbers, np.int32),
        },
        "cameras": {
            "about": [_about_camera(frame, reader) for frame in examples],
            "points": [_points_in_memory(frame.depth, reader) for frame in examples],
            "pixels": [frame.pixels for frame in examples],
            "sparse": [points and points.load() for points in map(_points_apart, examples)],
            "sparse_file": [points and points.path for points in map(_points_apart, examples)],
        },
        "skipped": {
            "name": [name for names in skipped.names.values() for name in names],
            "reason": [reason for reason, names in skipped.names.items() for _ in names],
        },
    }


def _about_scene(scene: Scene) -> dict[str, Any]:
    about = {field.name: getattr(scene, field.name) for field in fields(Scene)}
    del about["frames"], about["folder"]
    return about | {"protocol": scene.protocol and asdict(scene.protocol)}


def _common_folder(scene: Scene) -> Path:
    names = [str(frame.image) for frame in scene.frames]
    return Path(os.path.commonpath([Path(name).absolute().parent for name in (min(names), max(names))]))


def _is_scan(label: DepthPoints, reader: ModuleType) -> bool:
    """Whether the points are read from their file when they are needed, by `partial(reader.read_scan, path)`."""
    load, read_scan = label.load, getattr(reader, "read_scan", None)
    return isinstance(load, partial) and load.func is read_scan and load.args == (label.path,) and not load.keywords


def _camera_key(frame: Frame, reader: ModuleType) -> tuple:
    """It is equal for frames that can share a row of the cameras."""
    label: Any = frame.depth
    if isinstance(label, DepthMap):
        label = label.units_per_metre, None if label.intrinsics is None else label.intrinsics.tobytes()
    elif isinstance(label, DepthPoints):
        label = label.camera_from_points.tobytes() if _is_scan(label, reader) else id(label)
    image = frame.size, frame.upright, frame.opened, frame.mask_inverted, id(frame.pixels)
    return frame.intrinsics.tobytes(), frame.distortion, frame.lens, image, label, id(frame.points)


def _about_camera(frame: Frame, reader: ModuleType) -> dict[str, Any]:
    names = ("size", "distortion", "upright", "lens", "mask_inverted", "opened")
    about = {name: getattr(frame, name) for name in names} | {"intrinsics": frame.intrinsics.tolist()}
    if isinstance(label := frame.depth, DepthMap):
        own = None if label.intrinsics is None else label.intrinsics.tolist()
        about["map"] = {"units_per_metre": label.units_per_metre, "intrinsics": own}
    elif label is not None:
        about["points"] = {"camera_from_points": label.camera_from_points.tolist(), "reader": reader.__name__}
    if frame.points is not None:
        about["camera_from_sparse"] = frame.points.camera_from_points.tolist()
    return about


def _points_apart(frame: Frame) -> DepthPoints | None:
    """A frame's sparse points, unless they are stored as its labels."""
    return None if frame.points is frame.depth else frame.points


def _points_in_memory(label: DepthMap | DepthPoints | None, reader: ModuleType) -> np.ndarray | None:
    """Points that have no file to themselves, such as COLMAP's, are kept in the index."""
    return label.load() if isinstance(label, DepthPoints) and not _is_scan(label, reader) else None


# ---- Out of them ----


def _scenes(tables: dict[str, Table]) -> list[Scene]:
    camera_row = lru_cache(KEPT_CAMERAS)(tables["cameras"].row)

    def frame(first_camera: int, row: dict[str, Any]) -> Frame:
        return _frame(row, camera_row(first_camera + row["camera"]))

    scenes, first_frame, first_camera = [], 0, 0
    for row in map(tables["scenes"].row, range(len(tables["scenes"]))):
        frames = Rows(tables["frames"], partial(frame, first_camera), range(first_frame, first_frame + row["frames"]))
        about = row["about"] | {"protocol": _protocol(row["about"]["protocol"])}
        scenes.append(Scene(frames=cast(list[Frame], frames), folder=row["folder"], **about))
        first_frame, first_camera = first_frame + row["frames"], first_camera + row["cameras"]
    return scenes


def _protocol(stored: dict[str, Any] | None) -> Protocol | None:
    if stored is None:
        return None
    crop, published = stored["crop"], stored["published"]
    return replace(Protocol(**stored), crop=crop and tuple(crop), published=published and Published(**published))


def _frame(row: dict[str, Any], camera: dict[str, Any]) -> Frame:
    about, label = camera["about"], _label(row["labels"], camera)
    return Frame(
        row["image"],
        np.array(about["intrinsics"]),
        row["pose"],
        label,
        size=tuple(about["size"]),
        distortion=tuple(about["distortion"]),
        upright=about["upright"],
        listed=row["listed"],
        lens=about["lens"],
        mask=row["mask"],
        pixels=camera["pixels"],
        mask_inverted=about["mask_inverted"],
        opened=about["opened"],
        points=_sparse_points(label, camera),
    )


def _sparse_points(label: DepthMap | DepthPoints | None, camera: dict[str, Any]) -> DepthPoints | None:
    if (camera_from_sparse := camera["about"].get("camera_from_sparse")) is None:
        return None
    if camera["sparse"] is None:
        return cast(DepthPoints, label)
    return DepthPoints(camera["sparse"].copy, np.array(camera_from_sparse), camera["sparse_file"])


def _label(path: Path, camera: dict[str, Any]) -> DepthMap | DepthPoints | None:
    if about := camera["about"].get("map"):
        return DepthMap(path, about["units_per_metre"], about["intrinsics"] and np.array(about["intrinsics"]))
    if about := camera["about"].get("points"):
        reader = next(reader for reader in formats.FORMATS if reader.__name__ == about["reader"])
        load = partial(reader.read_scan, path) if camera["points"] is None else camera["points"].copy
        return DepthPoints(load, np.array(about["camera_from_points"]), path)
    return None
