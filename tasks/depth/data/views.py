"""A frame's pixels as a distortion-free pinhole camera of any size would have seen them."""

from functools import lru_cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from common import UserError
from tasks.depth.data.photos import read_plain_photo
from tasks.depth.data.records import DepthMap, DepthPoints, Frame
from tasks.depth.geometry.cameras import resize_intrinsics, same_shape
from tasks.depth.geometry.lenses import Lens, distort, undistort
from tasks.vision.images import image_size, open_image, read_image, read_values

NO_DEPTH = 65535  # in a 16-bit image, as well as 0
Size = tuple[int, int]


def intrinsics_at(frame: Frame, size: Size) -> np.ndarray:
    return resize_intrinsics(frame.intrinsics, frame.size, size)


def rays(intrinsics: np.ndarray, size: Size) -> np.ndarray:
    """[H, W, 2]: x / z and y / z of each pixel's ray."""
    v, u = np.mgrid[: size[0], : size[1]]
    inverse = np.linalg.inv(intrinsics)
    return np.stack([u, v], -1) @ inverse[:2, :2].T + inverse[:2, 2]


def _pixels(directions: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    return directions @ intrinsics[:2, :2].T + intrinsics[:2, 2]


def _photo_pixels(frame: Frame, size: Size, intrinsics: np.ndarray) -> np.ndarray:
    """[H, W, 2]: where each pixel of the pinhole view lies in a distorted picture that has these `intrinsics`."""
    cameras = np.stack([intrinsics_at(frame, size), intrinsics]).astype(np.float64)
    return _lens_map(cameras.tobytes(), tuple(size), tuple(frame.distortion), frame.lens)


@lru_cache(4)  # a video's frames share one, which takes longer to work out than to apply
def _lens_map(cameras: bytes, size: Size, distortion: tuple[float, ...], lens: Lens) -> np.ndarray:
    of_view, of_photo = np.frombuffer(cameras).reshape(2, 3, 3)
    pixels = _pixels(distort(rays(of_view, size), distortion, lens), of_photo)
    pixels.flags.writeable = False
    return pixels


def _resample(values: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Bilinear samples of [H, W, C] at pixel positions [h, w, 2]."""
    grid = torch.from_numpy((2 * pixels + 1) / values.shape[1::-1] - 1).float()
    source = torch.from_numpy(values).float().permute(2, 0, 1)
    samples = F.grid_sample(source[None], grid[None], padding_mode="border", align_corners=False)
    return samples[0].permute(1, 2, 0).numpy()


def load_whole_image(frame: Frame) -> np.ndarray:
    """`load_image` at the frame's own size, by a shorter way for a plain photo."""
    photo = read_plain_photo(frame.image, frame.size) if frame.pixels is None and not frame.distortion else None
    return load_image(frame, frame.size) if photo is None else photo


def load_image(frame: Frame, size: Size) -> np.ndarray:
    """uint8 [H, W, 3] under `intrinsics_at(frame, size)`."""
    if frame.pixels is None:
        if not frame.opened and (found := image_size(frame.image, frame.upright)) != frame.size:
            raise UserError(
                f"{frame.image} is {found[1]}x{found[0]}, and its neighbours {frame.size[1]}x{frame.size[0]}. "
                "With --read.check_images, each image is held against its own intrinsics."
            )
        image = read_image(frame.image, size, frame.upright)
    else:
        image = np.array(Image.fromarray(frame.pixels).resize(size[::-1], Image.Resampling.BILINEAR))
    if not frame.distortion:
        return image
    seen_at = _photo_pixels(frame, size, intrinsics_at(frame, size))
    return np.ascontiguousarray(_resample(image, seen_at).round().astype(np.uint8))


def to_input_grid(depth: np.ndarray, frame: Frame) -> np.ndarray:
    """A pinhole depth map at the frame's size, moved onto the pixels of its distorted image."""
    if not frame.distortion:
        return depth
    camera = frame.intrinsics.astype(np.float64).tobytes()
    pixels = _inverse_lens_map(camera, tuple(frame.size), tuple(frame.distortion), frame.lens)
    return _resample(depth[..., None], pixels)[..., 0]


@lru_cache(2)  # it is found by iteration, which takes seconds at 1080p
def _inverse_lens_map(camera: bytes, size: Size, distortion: tuple[float, ...], lens: Lens) -> np.ndarray:
    intrinsics = np.frombuffer(camera).reshape(3, 3)
    pixels = _pixels(undistort(rays(intrinsics, size), distortion, lens), intrinsics)
    pixels.flags.writeable = False
    return pixels


def load_depth(frame: Frame, size: Size) -> np.ndarray:
    """float32 metres [H, W] under `intrinsics_at(frame, size)`, 0 where unknown. Depths are picked, never averaged."""
    try:
        if isinstance(frame.depth, DepthMap):
            depth = _from_map(frame, frame.depth, size)
        elif isinstance(frame.depth, DepthPoints):
            depth = _from_points(frame.depth, intrinsics_at(frame, size), size)
        else:
            return np.zeros(size, np.float32)
    except (OSError, ValueError, KeyError, IndexError, EOFError, BadZipFile) as error:
        raise UserError(f"Cannot read the depth of {frame.image}: {error}") from None
    return depth if frame.mask is None else depth * load_mask(frame, size)


def load_mask(frame: Frame, size: Size) -> np.ndarray:
    """bool [H, W] under `intrinsics_at(frame, size)`: False where the frame's mask says to ignore it."""
    if frame.mask is None:
        return np.ones(size, bool)
    with open_image(frame.mask) as image:
        stored = np.array(image if len(image.getbands()) == 1 else image.convert("L"))
    wanted = stored > (127 if stored.max() > 127 else 0)  # white may be 1 or 255, and a JPEG's black has specks
    if frame.mask_inverted:
        wanted = ~wanted
    return _pick(frame, wanted, _shared_intrinsics(frame, wanted, frame.mask), size)


def _read_map(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".bin":  # COLMAP's: the text `width&height&channels&`, then float32 rows
        width, height, _, content = path.read_bytes().split(b"&", 3)
        return np.frombuffer(content, "<f4").reshape(int(height), int(width))
    stored = np.load(path, allow_pickle=False).squeeze() if path.suffix.lower() == ".npy" else read_values(path)
    if stored.ndim != 2 or stored.dtype == np.uint8:
        raise UserError(f"{path} is an 8-bit or colour picture, not depth. Depth is one 16-bit or float channel.")
    if stored.dtype.kind != "f":
        stored[stored == NO_DEPTH] = 0
    return stored


def _shared_intrinsics(frame: Frame, stored: np.ndarray, path: Path) -> np.ndarray:
    """The intrinsics of a map that covers the frame's image, at any resolution."""
    height, width = stored.shape
    if not same_shape((height, width), frame.size):
        raise UserError(
            f"{path} is {width}x{height}, another shape than its image's {frame.size[1]}x{frame.size[0]}. "
            "Register it to the image first."
        )
    return intrinsics_at(frame, (height, width))


def _pick(frame: Frame, stored: np.ndarray, own: np.ndarray, size: Size) -> np.ndarray:
    """The nearest value of a map with the intrinsics `own` at each pixel of the pinhole view, or 0 outside the map."""
    if frame.distortion:
        u, v = np.moveaxis(_photo_pixels(frame, size, own), -1, 0)
    else:
        change = own @ np.linalg.inv(intrinsics_at(frame, size))
        u = (np.arange(size[1]) * change[0, 0] + change[0, 2])[None]
        v = (np.arange(size[0]) * change[1, 1] + change[1, 2])[:, None]
    u, v = (np.floor(coordinate + 0.5).astype(np.int64) for coordinate in (u, v))
    if np.array_equal(u, np.arange(stored.shape[1])[None]) and np.array_equal(v, np.arange(len(stored))[:, None]):
        return stored
    column, row = u.clip(0, stored.shape[1] - 1), v.clip(0, stored.shape[0] - 1)
    return np.where((column == u) & (row == v), stored[row, column], stored.dtype.type(0))


def _from_map(frame: Frame, label: DepthMap, size: Size) -> np.ndarray:
    stored = _read_map(label.path)
    own = _shared_intrinsics(frame, stored, label.path) if label.intrinsics is None else label.intrinsics
    depth = _pick(frame, stored, own, size).astype(np.float32, order="C")
    depth /= np.float32(label.units_per_metre)
    if stored.dtype.kind == "u":  # these hold nothing but depths and zeros
        return depth
    return np.where(np.isfinite(depth) & (depth > 0), depth, np.float32(0))


def _from_points(label: DepthPoints, intrinsics: np.ndarray, size: Size) -> np.ndarray:
    points = label.load() @ label.camera_from_points[:3, :3].T + label.camera_from_points[:3, 3]
    points = points[np.isfinite(points).all(1) & (points[:, 2] > 1e-6)]
    u, v = np.floor(_pixels(points[:, :2] / points[:, 2:], intrinsics) + 0.5).T
    inside = (u >= 0) & (u < size[1]) & (v >= 0) & (v < size[0])
    depth = np.full(size, np.inf, np.float32)
    np.minimum.at(depth, (v[inside].astype(int), u[inside].astype(int)), points[inside, 2].astype(np.float32))
    return np.where(np.isfinite(depth), depth, np.float32(0))
