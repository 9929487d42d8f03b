"""A COLMAP project or model, labelled by its dense depth maps or else by its sparse points."""

from functools import partial
from pathlib import Path

import numpy as np

from common import Skipped, UserError
from tasks.depth.data.formats.colmap_files import (
    MODELS,  # noqa: F401 (also offered from here)
    Photo,
    is_model,
    model_file,
    read_cameras,
    read_photos,
    read_points,
)
from tasks.depth.data.records import FOOTAGE_RECORD, DepthMap, DepthPoints, Frame, ReadOptions, Scene
from tasks.depth.geometry.cameras import from_quaternion, invert, pinhole, rigid
from tasks.vision.files import list_files, list_folders, natural_order
from tasks.vision.text import read_json

SPARSE_LABELS, DENSE_LABELS = "COLMAP's sparse points", "COLMAP's dense depth maps"


def _with_numbered(folder: Path) -> list[Path]:
    return [folder, *(child for child in list_folders(folder) if child.name.isdigit())]


def find_models(path: Path) -> list[Path]:
    """The model folders of a project: sparse/N and dense/N/sparse, with or without the N, and also under colmap/."""
    if is_model(path):
        return [path]
    usual, others = (_with_numbered(path), list_folders(path)) if path.name == "sparse" else ([], [])
    for project in (path, path / "colmap"):
        usual += _with_numbered(project / "sparse")
        dense = _with_numbered(project / "dense")
        usual += [folder for workspace in dense for folder in _with_numbered(workspace / "sparse")]
        # Merged models and dense workspaces have whatever names their users gave them.
        others += list_folders(project / "sparse")
        for workspace in list_folders(project) + list_folders(project / "dense"):
            if (workspace / "stereo" / "depth_maps").is_dir():
                others += _with_numbered(workspace / "sparse")
    if not any(map(is_model, usual)):  # then `path` is no project, and the others may be scenes of their own
        return []
    return [folder for folder in dict.fromkeys(usual + others) if is_model(folder)]


def detect(path: Path) -> bool:
    # Without images of its own, `path` may be a folder of data sets, of which one happens to be called colmap.
    own = is_model(path) or path.name == "sparse" or (path / "sparse").is_dir() or (path / "images").is_dir()
    return own and bool(find_models(path))


def _workspace(model: Path) -> Path:
    """The folder that holds the model's images/ and stereo/. The farthest is that of colmap/sparse/0."""
    above = [model, *model.parents[:3], *model.absolute().parents[:3]]
    return next((folder for folder in above if (folder / "images").is_dir() or (folder / "stereo").is_dir()), model)


def beside(path: Path, options: ReadOptions) -> list[Path]:
    """The images and depth maps, if `path` is a folder inside their project."""
    workspaces = [_workspace(model) for model in find_models(path)] if detect(path) else []
    return [folder / name for folder in workspaces if not folder.is_relative_to(path) for name in ("images", "stereo")]


def dense_map(model: Path, name: str) -> Path | None:
    """The depth map of the photo of this name. Geometric ones have been filtered for consistency between views."""
    folder = _workspace(model) / "stereo" / "depth_maps"
    return next(filter(Path.is_file, (folder / f"{name}.{kind}.bin" for kind in ("geometric", "photometric"))), None)


def read(path: Path, options: ReadOptions, skipped: Skipped) -> list[Scene]:
    # Each model has a scale of its own, so they cannot share a depth range. One is read, and the others are named.
    photos, faults = _readable_models(path)
    maps = {model: [dense_map(model, photo.name) for photo in photos[model]] for model in photos}
    best = max(photos, key=lambda model: (sum(map(bool, maps[model])), len(photos[model])))
    model = best if options.best_model else next(iter(photos))
    workspace = _workspace(model)
    name = path.name if path in workspace.parents else workspace.absolute().name
    scene = Scene(name, read_frames(model, photos[model], options.pose_scale), ordered=False, labels=SPARSE_LABELS)
    dense = {workspace / "images" / photo.name: file for photo, file in zip(photos[model], maps[model], strict=True)}
    for frame in scene.frames:
        if file := dense[frame.image]:
            frame.depth = DepthMap(file, options.depth_scale or 1 / options.pose_scale)
            scene.labels = DENSE_LABELS

    if (workspace / FOOTAGE_RECORD).is_file():  # nothing else tells the frames of a video from photos
        record = read_json(workspace / FOOTAGE_RECORD)
        scene.ordered, scene.found_poses = record["video"], True
    scene.sparse = scene.labels == SPARSE_LABELS and any(frame.points for frame in scene.frames)
    scene.metric = options.pose_scale != 1
    if not scene.metric:
        scene.notes.append("COLMAP's poses are not metric, so depth is in its units. --read.pose_scale converts them.")
    if scene.labels == DENSE_LABELS and (bare := maps[model].count(None)):
        scene.notes.append(f"{bare} images of {model} have no dense depth map, so their sparse points label them.")
    scene.notes += _unused(model, photos)
    scene.notes += [f"a model is passed over: {fault}" for fault in faults]
    return [scene]


def _readable_models(path: Path) -> tuple[dict[Path, list[Photo]], list[UserError]]:
    """The photos of each model that can be used, and why the others cannot. It is an error if none can."""
    photos, faults = {}, []
    for model in find_models(path):
        try:
            read_cameras(model)
            photos[model] = read_photos(model)
        except UserError as fault:
            faults.append(fault)
    if not photos:
        raise faults[0]
    return photos, faults


def _unused(model: Path, photos: dict[Path, list[Photo]]) -> list[str]:
    """Notes on the models and images that reading `model` leaves out."""
    notes, used = [], {photo.name for photo in photos[model]}
    for other, its_photos in photos.items():
        if other != model:
            extra = len({photo.name for photo in its_photos} - used)
            notes.append(f"{model} is read, and {other}, with {extra} other images, is not. --data can name either.")
    images = _workspace(model) / "images"
    on_disk = [file for folder in (images, *list_folders(images)) for file in list_files(folder)]
    if unposed := sum(file.relative_to(images).as_posix() not in used for file in on_disk):
        notes.append(f"{unposed} of the {len(on_disk)} images in {images} are not in {model} and are left out.")
    return notes


def read_frames(model: Path, photos: list[Photo], scale: float) -> list[Frame]:
    """The photos in name order, labelled by the sparse points that they see. `scale` applies to the labels alone."""
    cameras, points, images = read_cameras(model), read_points(model), _workspace(model) / "images"
    ids = np.array(sorted(points), dtype=np.int64)
    positions = np.array([points[i] for i in ids.tolist()]).reshape(len(ids), 3) * scale
    points_file = model_file(model, "points3D")
    frames = []
    for photo in natural_order(photos, lambda photo: photo.name):
        if photo.camera not in cameras:
            raise UserError(f"{model_file(model, 'cameras')} lacks camera {photo.camera}, which took {photo.name}.")
        camera = cameras[photo.camera]
        focals = camera.parameters[: camera.model.focals]
        cx, cy, *coefficients = camera.parameters[camera.model.focals :]
        if camera.model.lens == "opencv":
            coefficients += [0] * (4 - len(coefficients))  # at least k1 k2 p1 p2
        rotation, translation = from_quaternion(*photo.pose[:4]), np.array(photo.pose[4:])
        frame = Frame(
            images / photo.name,
            pinhole(focals[0], focals[-1], cx - 0.5, cy - 0.5),  # its first pixel's centre is at 0.5
            invert(rigid(rotation, translation)),
            size=(camera.height, camera.width),
            distortion=tuple(coefficients) if any(coefficients) else (),
            upright=False,
            lens=camera.model.lens,
        )
        if seen := [i for i in photo.point_ids.tolist() if i in points]:
            load = partial(np.take, positions, np.searchsorted(ids, seen), axis=0)
            frame.depth = frame.points = DepthPoints(load, rigid(rotation, translation * scale), points_file)
        frames.append(frame)
    return frames
