"""The records that every reader gives: frames, their depth labels, and scenes.

Camera axes are x right, y down, z forward. Integer pixel coordinates are pixel centres. Depth is z, in metres, and
0 means unknown. Poses are float64: map coordinates in float32 would be off by decimetres.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from common import Skipped, UserError, added, spread
from tasks.depth.geometry.cameras import (  # noqa: F401 (also offered from here)
    from_euler,
    from_quaternion,
    invert,
    pinhole,
    resize_intrinsics,
    rigid,
    same_shape,
)
from tasks.depth.geometry.lenses import Lens
from tasks.vision.images import ImageError, image_size

LEAST_FOCAL = 0.05  # of the image's shorter side; less would be a field of view of over 168 degrees
ROTATION_TOLERANCE = 0.02  # enough for matrices that were written with two decimals
OPENED_IMAGES = 5  # of each video in a large set
FOOTAGE_RECORD = "footage.json"  # in a COLMAP project that was made from bare footage, beside its images/


@dataclass
class ReadOptions:
    """How to read the files, where the files themselves do not say."""

    depth_scale: float | None = None
    """Stored depth units per metre. Default: the format's own, such as 1000 for millimetres."""
    pose_scale: float = 1.0
    """Multiply camera positions by this to get metres."""
    invert_poses: bool = False
    """The poses are stored the other way round than the format says."""
    cameras: tuple[str, ...] = ()
    """DDAD cameras to read, such as CAMERA_01. Default: all."""
    kitti_depth: Literal["auto", "annotated", "lidar"] = "auto"
    """KITTI raw labels. `auto` takes annotated depth for a drive that has it, and lidar otherwise."""
    kitti_poses: str = "poses"
    """KITTI odometry's folder of poses."""
    train_list: Path | None = None
    """KITTI raw: an Eigen-style list of the training frames."""
    val_list: Path | None = None
    """KITTI raw: an Eigen-style list of the validation frames."""
    split_lists: bool = added(True, before=False)
    """Follow nerfstudio's and ScanNet's split lists, and train and val folders below the top level."""
    masks: bool = added(True, before=False)
    """Ignore the pixels that nerfstudio's and Instant-NGP's masks hide."""
    best_model: bool = added(True, before=False)
    """Of a COLMAP project's models, read the one with most depth maps or images, and not just the first."""
    check_images: bool = added(False, before=True)
    """Open every image of a large set before training, and leave out the unfit ones. Else they are found when drawn."""
    max_frames: int = 150
    """Footage without poses: the most frames or photos of a scene that are kept."""
    frame_spacing: float = 0.02
    """Footage: how far the picture moves between kept frames, as a share of its longer side. 0 spaces them by count."""
    frame_size: int = 1920
    """Footage: larger frames are shrunk to so many pixels on their longer side."""


@dataclass(frozen=True, slots=True)
class DepthMap:
    """Depth on a pixel grid: the colour image's, at any size, or one with `intrinsics` of its own."""

    path: Path
    units_per_metre: float
    intrinsics: np.ndarray | None = None


@dataclass(frozen=True, slots=True)
class DepthPoints:
    """Depth as points, from lidar or a sparse reconstruction. `load` gives [N, 3] in the points' own frame."""

    load: Callable[[], np.ndarray]
    camera_from_points: np.ndarray
    path: Path | None = None  # the file that holds them


@dataclass(slots=True)
class Frame:
    image: Path
    intrinsics: np.ndarray  # [3, 3], for an image of `size`
    world_from_camera: np.ndarray  # [4, 4]
    depth: DepthMap | DepthPoints | None = None
    size: tuple[int, int] = (0, 0)  # (height, width); if not given, the image file's
    distortion: tuple[float, ...] = ()  # the coefficients of `lens`
    upright: bool = True  # whether the intrinsics are those of the photo as its EXIF tag turns it
    listed: bool = True  # False: a split file leaves it out, so it is a source view only
    lens: Lens = "opencv"
    mask: Path | None = None  # an image that is black where the frame is to be ignored
    pixels: np.ndarray | None = None  # uint8 [H, W, 3] of a frame in memory; `image` then only names it
    mask_inverted: bool = False  # the mask is white, not black, where the frame is to be ignored
    opened: bool = True  # False: `size` is that of its neighbours, and is compared with the image's when that is read
    points: DepthPoints | None = None  # what structure from motion saw in it, never a sensor; it may also be `depth`


@dataclass(frozen=True)
class Published:
    """AFNet's own way with a benchmark, for --views.published_protocol."""

    low: float  # the depths that are swept and scored, with no Garg crop
    high: float
    focal: float | None = None  # lengths are rescaled as if every camera had this focal length, in pixels
    recolour: bool = True  # whether --views.augment.gamma_share applies


@dataclass(frozen=True)
class Protocol:
    """How a benchmark is scored, and how the paper cuts its images and picks its views."""

    low: float = 0.3
    high: float = 10.0
    garg_crop: bool = False
    crop: tuple[int, int] | None = None
    crop_at_bottom: bool = False
    frame_gap: int | None = None
    published: Published | None = None


@dataclass
class Scene:
    """Frames that share a world, in time order if `ordered`."""

    name: str
    frames: list[Frame]  # from the index, a read-only sequence that makes each frame anew; see places.py
    protocol: Protocol | None = None  # None: chosen by the scene's depth
    split: str | None = None  # "train", "val" or "test", if the data set says
    place: str = ""  # scenes of one place, such as a rig's cameras, are never split apart
    ordered: bool = True
    metric: bool = True
    labels: str = "depth maps"
    moves: bool = True  # False once the checks have found no usable baseline
    notes: list[str] = field(default_factory=list)
    folder: Path | None = None  # all its images lie in or below it; the index fills it in
    sparse: bool = False  # its labels are the points of structure from motion
    found_poses: bool = False  # it came as bare footage, so the user has no poses but ours


Read = Callable[[Skipped], list[Scene]]  # reads a data set, or a piece of one


def as_pose(numbers: np.ndarray | list[float], where: object) -> np.ndarray:
    """A pose from the 12 or 16 numbers of a row-major matrix."""
    if len(numbers) not in (12, 16):
        raise UserError(f"{where}: a pose is 16 numbers (or the first 12), row by row, but this has {len(numbers)}.")
    return np.array(numbers if len(numbers) == 16 else [*numbers, 0, 0, 0, 1], np.float64).reshape(4, 4)


def keep_usable(scene: Scene, options: ReadOptions, skipped: Skipped, open_all: bool = True) -> None:
    """Drop and count the frames with a lost pose or an unfit image, and refuse impossible cameras.

    Without `open_all`, a few images of a video stand for all, if they agree. Missing and empty files still go.
    """
    poses = np.array([frame.world_from_camera for frame in scene.frames]).reshape(-1, 4, 4)
    usual_size = None if open_all or not scene.ordered else _usual_size(scene.frames)
    readable = []
    sizes_by_camera: dict[bytes, Counter[tuple[int, int]]] = defaultdict(Counter)
    for frame, finite in zip(scene.frames, np.isfinite(poses).all((1, 2)).tolist(), strict=True):
        if not finite:
            skipped.add(frame.image, "pose is not finite")
            continue
        try:
            on_disk = usual_size if usual_size and _has_content(frame.image) else _image_size(frame)
        except ImageError as error:
            skipped.add(frame.image, error.reason)
            continue
        frame.opened = usual_size is None
        readable.append((frame, on_disk))
        sizes_by_camera[frame.intrinsics.tobytes()][on_disk] += 1

    scene.frames = []
    poses = np.array([frame.world_from_camera for frame, _ in readable]).reshape(-1, 4, 4)
    commonest = {camera: sizes.most_common(1)[0][0] for camera, sizes in sizes_by_camera.items()}
    resized: dict[tuple, np.ndarray] = {}
    for (frame, on_disk), pose, is_rigid in zip(readable, _as_meant(poses, options), _is_rigid(poses), strict=True):
        camera = frame.intrinsics.tobytes()
        if frame.size[0]:  # the intrinsics may be for a larger image than the one that was kept
            fits = frame.size == on_disk or same_shape(frame.size, on_disk)
        else:  # no file says what size they are for, so it is that of most images that share them
            frame.size = commonest[camera]
            fits = frame.size == on_disk
        if not fits:
            sizes = f"image is {on_disk[1]}x{on_disk[0]} but its intrinsics are for {frame.size[1]}x{frame.size[0]}"
            skipped.add(frame.image, f"{sizes}, so it was cropped, turned or stretched and needs its own")
            continue
        if (key := (camera, *frame.size, *on_disk)) not in resized or not is_rigid:
            require_camera(frame)
            resized[key] = resize_intrinsics(frame.intrinsics, frame.size, on_disk)
        frame.intrinsics, frame.size, frame.world_from_camera = resized[key].copy(), on_disk, pose
        scene.frames.append(frame)


def _image_size(frame: Frame) -> tuple[int, int]:
    return image_size(frame.image, frame.upright) if frame.pixels is None else frame.pixels.shape[:2]


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except OSError:
        return False


def _usual_size(frames: list[Frame]) -> tuple[int, int] | None:
    """The size of a few of the images, if they are readable and alike, and nothing says that others differ."""
    try:
        found = {_image_size(frame) for frame in spread(frames, OPENED_IMAGES)}
    except ImageError:
        return None
    return found.pop() if len(found) == 1 and len({tuple(frame.size) for frame in frames}) == 1 else None


def _as_meant(poses: np.ndarray, options: ReadOptions) -> np.ndarray:
    """world_from_camera [N, 4, 4] in metres, of the poses as they are stored."""
    poses = (invert(poses) if options.invert_poses else poses).astype(np.float64)
    poses[:, :3, 3] *= options.pose_scale
    poses[:, 3] = 0, 0, 0, 1
    return poses


def _is_rigid(poses: np.ndarray) -> np.ndarray:
    """For each of [N, 4, 4], whether it is a rotation and a translation."""
    rotations = poses[:, :3, :3]
    bent = np.abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)).max((1, 2)) > ROTATION_TOLERANCE
    return ~(bent | (np.linalg.det(rotations) < 0) | (np.abs(poses[:, 3] - (0, 0, 0, 1)).max(1) > 1e-4))


def require_camera(frame: Frame) -> None:
    """Refuse intrinsics and poses that no camera has."""
    (fx, _, cx), (_, fy, cy), last_row = frame.intrinsics.tolist()
    height, width = frame.size
    found = f"The intrinsics K of {frame.image} (fx {fx:g}, fy {fy:g}, cx {cx:g}, cy {cy:g}; image {width}x{height})"
    if last_row != [0, 0, 1]:
        raise UserError(f"{found} must end in the row 0 0 1. Is the matrix transposed?")
    if not (0 < fx < np.inf and 0 < fy < np.inf):
        raise UserError(f"{found} need positive focal lengths, in pixels. Camera axes are x right, y down.")
    if min(fx, fy) < LEAST_FOCAL * min(height, width) or (0 < cx <= 1 and 0 < cy <= 1):
        raise UserError(f"{found} look normalised. Give them in pixels.")
    if not (0 <= cx < width and 0 <= cy < height):
        raise UserError(f"{found} put the principal point outside the image. Were the images resized without K?")
    if not _is_rigid(frame.world_from_camera[None])[0]:
        raise UserError(f"The pose of {frame.image} is not a rotation and a translation. Is it transposed or scaled?")
