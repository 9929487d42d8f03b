"""One animal's frames and masks as they are given from Python: a video file, a folder, files or arrays."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common import UserError
from tasks.reconstruction.data.formats.folders import frames_in
from tasks.reconstruction.data.formats.layouts import find_footage
from tasks.reconstruction.data.records import Clip, Frame
from tasks.vision.files import IMAGE_SUFFIXES, require_path
from tasks.vision.images import to_rgb
from tasks.vision.masks import interpret_mask

Picture = Path | str | np.ndarray | Image.Image
Images = Picture | Sequence[Picture]


def read_input(frames: Images, masks: Images | None) -> Clip:
    """The frames as one clip. Given `masks` go to them in order."""
    if isinstance(frames, str | os.PathLike):
        clip = _only_clip(Path(frames).expanduser())
    else:
        clip = Clip("the input", "", _frames_of(_listed(frames)))
    if masks is None:
        return clip
    if clip.video:
        raise UserError(f"Masks go with frames, and not with the video file {clip.video}. Give its frames instead.")
    single = isinstance(masks, np.ndarray) and len(clip.frames) == 1 and (masks.ndim == 2 or len(masks) > 1)
    listed = [masks] if single or isinstance(masks, str | os.PathLike | Image.Image) else list(masks)
    if len(listed) != len(clip.frames):
        raise UserError(f"There are {len(clip.frames)} frames and {len(listed)} masks. Give one mask for each frame.")
    return replace(clip, frames=[_with_mask(frame, mask) for frame, mask in zip(clip.frames, listed, strict=True)])


def _only_clip(path: Path) -> Clip:
    clip, *others = find_footage(path)
    if others or (clip.stills and len(clip.frames) > 1):
        what = f"{1 + len(others)} videos" if others else "unrelated photos"
        raise UserError(f"{path} holds {what}. Give one video or photo at a call, or use --mode predict.")
    return clip


def _listed(frames: Any) -> list[Any]:
    several = isinstance(frames, Sequence) or getattr(frames, "ndim", 0) == 4
    if several and len(frames) == 0:
        raise UserError("There are no frames. Give at least one.")
    return list(frames) if several else [frames]


def _frames_of(pictures: list[Any]) -> list[Frame]:
    @cache
    def frames_by_image(folder: Path) -> dict[Path, Frame]:
        return {frame.image: frame for frame in frames_in(folder)}

    frames = []
    for number, picture in enumerate(pictures):
        if not isinstance(picture, str | os.PathLike):
            frames.append(Frame(Path(f"{number:05d}"), number, pixels=_as_rgb(picture)))
            continue
        path = require_path(Path(picture).expanduser()).absolute()
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            raise UserError(f"{path} is not an image. A list holds the frames of one video.")
        frames.append(replace(frames_by_image(path.parent).get(path) or Frame(path, 0), number=number))
    return frames


def _as_rgb(picture: Any) -> np.ndarray:
    pixels = np.asarray(picture.convert("RGB") if isinstance(picture, Image.Image) else picture)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.size == 0:
        raise UserError(f"A frame must be RGB of the shape [height, width, 3], not {list(pixels.shape)}.")
    in_unit_range = pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1
    if pixels.dtype != np.uint8 and not in_unit_range:
        raise UserError(f"A frame must be uint8, or floats in 0..1, not {pixels.dtype} up to {pixels.max()}.")
    return to_rgb(pixels)


def _with_mask(frame: Frame, mask: Any) -> Frame:
    if isinstance(mask, str | os.PathLike):
        return replace(frame, mask=require_path(Path(mask).expanduser()))
    return replace(frame, mask=None, labels=interpret_mask(np.asarray(mask), f"The mask of frame {frame.stem}"))
