"""What the predictor takes from Python: paths, or one photo with its people's boxes and keypoints."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image

from common import Skipped, UserError
from tasks.hmr.data.dataset import Photos
from tasks.hmr.data.formats.fields import point_rows, with_keypoints
from tasks.hmr.data.records import Person
from tasks.hmr.data.splits import Reader
from tasks.vision.files import require_path
from tasks.vision.images import to_rgb
from tasks.vision.video import is_video


def as_paths(photos: Any) -> list[Path] | None:
    """None for anything but one path or several."""
    listed = photos if isinstance(photos, list | tuple) else [photos]
    if listed and all(isinstance(path, str | os.PathLike) for path in listed):
        return [Path(path).expanduser() for path in listed]
    return None


def given_people(
    photo: Any, paths: list[Path] | None, boxes: ArrayLike | None, keypoints: ArrayLike | None, reader: Reader
) -> Photos:
    if paths is None:
        blank = Person(Path(), 0, pixels=as_pixels(photo))
    elif len(paths) == 1 and not paths[0].is_dir() and not is_video(paths[0]):
        blank = Person(require_path(paths[0]), 0, paths[0].name)
    else:
        raise UserError("`boxes` and `keypoints` are of one photo. Call the predictor once for each.")

    box_rows = _per_person(boxes, "boxes", 1, (4,), "(N, 4)")
    point_lists = _per_person(keypoints, "keypoints", 2, (2, 3), "(N, K, 2) or (N, K, 3)")
    if box_rows and point_lists and len(box_rows) != len(point_lists):
        raise UserError(f"There are {len(box_rows)} boxes, but keypoints of {len(point_lists)} people.")
    found = []
    for number in range(len(box_rows or point_lists)):
        person = replace(blank, id=number, box=box_rows[number] if box_rows else None)
        found.append((person, point_rows(point_lists[number]) if point_lists else None))
    skipped = Skipped("the given people")
    people = with_keypoints(found, skipped, forced=reader.options.keypoint_names, attribute="detected")
    data = reader.photos(people, skipped)
    skipped.report(len(data), max_share=0)  # a row of the result must stay the row of the input
    return data


def as_pixels(photo: Any) -> np.ndarray:
    wanted = "Give a path, a list of paths, or one RGB image (H, W, 3) of uint8 or of floats in 0..1"
    if not isinstance(photo, np.ndarray | torch.Tensor | Image.Image):
        raise UserError(f"{wanted}, not a {type(photo).__name__} of this kind.")
    if isinstance(photo, Image.Image):
        photo = photo.convert("RGB")
    pixels = photo.numpy(force=True) if isinstance(photo, torch.Tensor) else np.asarray(photo)
    has_shape = pixels.size > 0 and (pixels.ndim == 2 or pixels.shape[2:] == (3,))
    is_unit = has_shape and pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1
    if not has_shape or not (is_unit or pixels.dtype == np.uint8):
        raise UserError(f"{wanted}. This is {pixels.dtype} of shape {pixels.shape}, or has other values.")
    return np.ascontiguousarray(to_rgb(pixels))


def _per_person(
    values: ArrayLike | None, name: str, dimensions: int, widths: tuple[int, ...], shape: str
) -> list[np.ndarray]:
    """A float32 array for each person. One person's may come without the first axis."""
    if values is None:
        return []
    try:
        array = np.array(values.tolist() if isinstance(values, torch.Tensor) else values, np.float32)
    except (TypeError, ValueError):
        raise UserError(f"`{name}` must be numbers of the shape {shape}.") from None
    array = array[None] if array.ndim == dimensions else array
    if array.ndim != dimensions + 1 or array.shape[-1] not in widths or not array.size:
        raise UserError(f"`{name}` must have the shape {shape} and hold at least one person, not {array.shape}.")
    return list(array)
