"""transforms.json as nerfstudio and Instant-NGP write it, and NeRF's Blender layout with one such file per split."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from common import Skipped, UserError
from tasks.depth.data.formats import colmap
from tasks.depth.data.formats.colmap_files import is_model, read_photos
from tasks.depth.data.records import DepthMap, Frame, ReadOptions, Scene, as_pose
from tasks.depth.geometry.cameras import invert, pinhole
from tasks.depth.geometry.lenses import OPENCV_TERMS, Lens
from tasks.vision.files import IMAGE_SUFFIXES, list_files, natural_order
from tasks.vision.images import image_size
from tasks.vision.index import watch
from tasks.vision.text import read_json, read_text

FROM_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])  # its cameras have y up and look down -z
PERSPECTIVE = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
OTHER_LENS_FLAGS = ("is_fisheye", "latlong", "equirectangular", "orthographic", "ftheta_p1")  # Instant-NGP's
FOCAL_KEYS = {axis: {f"fl_{axis}", f"camera_angle_{axis}", f"{axis}_fov"} for axis in "xy"}
NGP_MODELS = ("colmap_text", "colmap_sparse/0")  # where Instant-NGP's converter leaves its COLMAP model
# Keys that the converters from structure from motion leave behind. Depth that comes with them is in the poses' units.
UNSCALED_MARKS = ("colmap_im_id", "applied_transform", "applied_scale", "sharpness")
SPLITS = ("val", "test", "train")  # a frame in two lists goes to the earlier
SPLIT_FILES = {f"transforms_{split}.json": split for split in SPLITS}
POSE_TOLERANCE = 0.02  # between two copies of a reconstruction, in radians and in shares of its extent

Entry = dict[str, Any]  # a frame's keys on top of its file's


def _candidates(path: Path) -> list[Path]:
    return [file for file in list_files(path, (".json",)) if file.name.lower().startswith("transforms")]


def _files(path: Path) -> list[Path]:
    if path.is_file():
        is_json = path.suffix.lower() == ".json"
        return (
            [path] if path.name.startswith("transforms") or (is_json and "transform_matrix" in read_text(path)) else []
        )
    files = _candidates(path)
    whole = [file for file in files if file.name.lower() == "transforms.json"]
    return whole or [file for file in files if file.name.lower() in SPLIT_FILES]


def detect(path: Path) -> bool:
    return bool(_files(path))


def read(path: Path, options: ReadOptions, skipped: Skipped) -> list[Scene]:
    files = _files(path)
    folder = files[0].parent
    scene = Scene(folder.absolute().name, [], ordered=False)
    if others := [file.name for file in _candidates(path) if file not in files]:
        scene.notes.append(f"{', '.join(others)} is not read. To use such a file, give it to --data.")

    entries: dict[Path, Entry] = {}
    lists: dict[str, set[Path]] = {}
    for file in files:
        record = read_json(file)
        own = [(_image(folder, entry["file_path"]), _entry(record, entry)) for entry in record["frames"]]
        is_split = path.is_dir() and file.name.lower() in SPLIT_FILES
        if is_split and SPLIT_FILES[file.name.lower()] != "train" and not any(image.is_file() for image, _ in own):
            scene.notes.append(f"{file.name} has no images, and is left out.")  # it may be a path to render
            continue
        for image, entry in own:
            if entries.setdefault(image, entry)["transform_matrix"] != entry["transform_matrix"]:
                raise UserError(f"{file} gives {image} a second pose. Give each image one, or --data just one file.")
        for split in SPLITS:
            if f"{split}_filenames" in record:
                lists[split] = {_image(folder, name) for name in record[f"{split}_filenames"]}
        if is_split:
            lists[SPLIT_FILES[file.name.lower()]] = {image for image, _ in own}
    if not entries:
        raise UserError(f"{files[0]} lists no image that is there. Check its file_path entries.")
    scene.frames = [_frame(image, entries[image], files[0]) for image in natural_order(entries)]

    if options.masks:
        _add_masks(scene, entries, folder)
    _add_depth_maps(scene, entries, folder, options)
    measured = any(frame.depth for frame in scene.frames)
    models = colmap.find_models(folder) or [folder / name for name in NGP_MODELS if is_model(folder / name)][:1]
    _add_colmap_points(scene, models, options, as_labels=not measured)
    unscaled = bool(models) or any(key in entry for entry in entries.values() for key in UNSCALED_MARKS)
    scene.metric = options.pose_scale != 1 or (measured and not unscaled)
    if not scene.metric:
        fix = "--read.pose_scale and --read.depth_scale convert" if measured else "--read.pose_scale converts"
        scene.notes.append(f"nothing shows that these poses are metric, so depth is in their units. {fix} them.")
    return _split(scene, lists if options.split_lists else {})


def _entry(record: Entry, own: Entry) -> Entry:
    """A frame's own focal length replaces its file's, even if one is in pixels and the other an angle."""
    replaced = FOCAL_KEYS["x"] & own.keys() and FOCAL_KEYS["x"] & record.keys()
    dropped = FOCAL_KEYS["x"] | FOCAL_KEYS["y"] if replaced else ()
    return {key: value for key, value in record.items() if key not in dropped} | own


def _path(folder: Path, name: str) -> Path:
    """A listed file. It may lie outside --data, and may come only later."""
    return watch(folder / name.replace("\\", "/"))


def _image(folder: Path, name: str) -> Path:
    """The Blender layout leaves the suffix out."""
    path = _path(folder, name)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return path
    return next(filter(Path.is_file, (Path(f"{path}{suffix}") for suffix in (".png", *IMAGE_SUFFIXES))), path)


def _frame(image: Path, entry: Entry, file: Path) -> Frame:
    height, width = (round(float(entry.get(key) or 0)) for key in ("h", "w"))
    if not (height and width):
        height, width = 0, 0
        if not all(key in entry for key in ("fl_x", "fl_y", "cx", "cy")):
            with suppress(UserError):  # an unreadable image is counted later
                height, width = image_size(image, upright=False)
    fx, fy = _focal(entry, "x", width), _focal(entry, "y", height)
    if fx is None and fy is None:
        raise UserError(f"{file} gives no focal length for {image.name}. It needs fl_x or camera_angle_x.")
    cx, cy = float(entry.get("cx", width / 2)), float(entry.get("cy", height / 2))
    distortion, lens = _lens(entry, file)
    return Frame(
        image,
        pinhole(fx or fy or 0, fy or fx or 0, cx - 0.5, cy - 0.5),  # its first pixel's centre is at 0.5
        as_pose(np.ravel(entry["transform_matrix"]), file) @ FROM_OPENGL,
        size=(height, width),
        distortion=distortion if any(distortion) else (),
        upright=False,
        lens=lens,
    )


def _focal(entry: Entry, axis: str, extent: int) -> float | None:
    """In pixels, from itself or from the field of view in radians or in degrees."""
    if f"fl_{axis}" in entry:
        return float(entry[f"fl_{axis}"])
    angle = np.radians(float(entry.get(f"{axis}_fov", 0))) or float(entry.get(f"camera_angle_{axis}", 0))
    return float(extent / 2 / np.tan(angle / 2)) if angle else None


def _lens(entry: Entry, file: Path) -> tuple[tuple[float, ...], Lens]:
    named = str(entry.get("camera_model") or "OPENCV").strip().upper()
    model = next((flag for flag in OTHER_LENS_FLAGS if entry.get(flag)), named)
    if model not in PERSPECTIVE:
        raise UserError(
            f"{file}: the lens model {model} is not supported, as no fisheye or panorama is. Undistort first."
        )
    terms = entry
    if listed := entry.get("distortion_params"):
        if len(listed) != 6:
            raise UserError(f"{file}: distortion_params must be the six numbers k1 k2 k3 k4 p1 p2.")
        terms = dict(zip(("k1", "k2", "k3", "k4", "p1", "p2"), listed, strict=True))
    coefficients = tuple(float(terms.get(key) or 0) for key in OPENCV_TERMS)
    if model == "FULL_OPENCV" or terms.get("k5") or terms.get("k6"):
        return coefficients, "opencv"
    return (coefficients[:6], "polynomial") if terms.get("k4") else (coefficients[:5], "opencv")


def _add_masks(scene: Scene, entries: dict[Path, Entry], folder: Path) -> None:
    """nerfstudio's are listed, and black where they hide. Instant-NGP's lie beside the images, and are white there."""
    absent = []
    for frame in scene.frames:
        if name := entries[frame.image].get("mask_path"):
            if _path(folder, name).is_file():
                frame.mask = _path(folder, name)
            else:
                absent.append(name)
        elif (file := frame.image.with_name(f"dynamic_mask_{frame.image.stem}.png")).is_file():
            frame.mask, frame.mask_inverted = file, True
    if absent:
        scene.notes.append(f"{len(absent)} of the masks that it lists are not there, such as {absent[0]}.")


def _add_depth_maps(scene: Scene, entries: dict[Path, Entry], folder: Path, options: ReadOptions) -> None:
    """nerfstudio's are in millimetres. Instant-NGP's have another key, and their unit is in the file."""
    absent, unitless = [], 0
    for frame in scene.frames:
        entry = entries[frame.image]
        name = entry.get("depth_file_path") or entry.get("depth_path")
        if not name:
            continue
        step = float(entry.get("integer_depth_scale", 0))
        if not _path(folder, name).is_file():
            absent.append(name)
        elif options.depth_scale or step > 0 or entry.get("depth_file_path"):
            frame.depth = DepthMap(_path(folder, name), options.depth_scale or (1 / step if step > 0 else 1000))
        else:
            unitless += 1
    if unitless:
        scene.notes.append(
            f"{unitless} depth_path files are not used: no integer_depth_scale or --read.depth_scale gives their unit."
        )
    if absent:
        scene.notes.append(f"{len(absent)} of the depth files that it lists are not there, such as {absent[0]}.")


def _add_colmap_points(scene: Scene, models: list[Path], options: ReadOptions, as_labels: bool) -> None:
    """Give the frames the sparse points of the COLMAP model that they were converted from."""
    ours, notes = {frame.image: frame for frame in scene.frames}, []
    for model in models:
        try:
            photos = read_photos(model)
            theirs = colmap.read_frames(model, photos, 1.0)
        except UserError as fault:  # the frames themselves are sound, and serve for prediction
            notes.append(f"the COLMAP model gives no labels: {fault}")
            continue
        if dense := any(colmap.dense_map(model, photo.name) for photo in photos):
            notes.append(f"COLMAP's dense depth maps are not used. For them, give --data {model}.")
        shared = [frame for frame in theirs if frame.image in ours]
        # Converters turn, shift and may rescale the world. The guess that they did no more is tested on the poses.
        scale = _relative_scale([ours[frame.image] for frame in shared], shared)
        if scale is None or any(ours[frame.image].depth for frame in shared if as_labels):
            if not dense:
                notes.append(f"{model} is not the source of these poses, and is not used. --data can name it.")
            continue
        for frame in colmap.read_frames(model, photos, scale * options.pose_scale):
            if frame.image in ours:
                ours[frame.image].points = frame.points
        if as_labels and not dense:
            for frame in shared:
                ours[frame.image].depth = ours[frame.image].points
            scene.labels, scene.sparse = colmap.SPARSE_LABELS, any(frame.depth for frame in scene.frames)
    if as_labels:
        scene.notes += notes


def _relative_scale(ours: list[Frame], theirs: list[Frame]) -> float | None:
    """Our units per theirs, if the two lists of cameras differ only by a rigid motion and a scale."""
    if len(ours) < 2:
        return None
    first, second = (
        invert(frames[0].world_from_camera) @ np.stack([frame.world_from_camera for frame in frames])
        for frames in (ours, theirs)
    )
    extent, their_extent = (float(np.linalg.norm(poses[:, :3, 3])) for poses in (first, second))
    if not (extent > 0 and their_extent > 0):
        return None
    turn = np.abs(first[:, :3, :3] - second[:, :3, :3]).max()
    shift = np.linalg.norm(first[:, :3, 3] / extent - second[:, :3, 3] / their_extent)
    return extent / their_extent if max(turn, shift) < POSE_TOLERANCE else None


def _split(scene: Scene, lists: dict[str, set[Path]]) -> list[Scene]:
    """A scene for each split, so that no validation frame is a source view in training."""
    if not lists:
        return [scene]
    if unknown := set().union(*lists.values()) - {frame.image for frame in scene.frames}:
        scene.notes.append(f"{len(unknown)} names in the split lists are not among the frames, such as {min(unknown)}.")
    if both := lists.get("train", set()) & (lists.get("val", set()) | lists.get("test", set())):
        if both == lists["train"]:
            scene.notes.append(
                "every training frame is also listed for validation or testing, so the lists are not used."
            )
            return [scene]
        scene.notes.append(f"{len(both)} training frames are also listed for validation or testing, and are held out.")
    parts: dict[str, list[Frame]] = {}
    for frame in scene.frames:
        split = next((split for split in SPLITS if frame.image in lists.get(split, ())), None)
        frame.listed = split is not None or "train" not in lists
        parts.setdefault(split or "train", []).append(frame)
    if unlisted := sum(not frame.listed for frame in scene.frames):
        scene.notes.append(f"{unlisted} frames are in no split list, so they serve as source views only.")
    return [replace(scene, frames=frames, split=split) for split, frames in parts.items()]
