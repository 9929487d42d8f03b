"""What augmentation does to a crop's pixels. The colour changes take them as a list (bands, N)."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from tasks.polygons.data.imagery import MEAN, STD, Window

TO_GREY = np.full((3, 3), 1 / 3)
QUARTER_TURN = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)  # of a colour's hue, round the grey axis


def warp(
    pixels: np.ndarray, valid: np.ndarray, window: Window, down: np.ndarray, across: np.ndarray, mode: str = "bilinear"
) -> tuple[np.ndarray, np.ndarray]:
    """A window's colours (bands, H, W) at the complex points `down[row] + across[col]`, and which are on its data."""
    left, top, right, bottom = window
    half = np.array([right - left, bottom - top]) / 2
    down = down - complex(left + right, top + bottom) / 2
    down, across = ((points.view(float).reshape(-1, 2) / half).astype(np.float32) for points in (down, across))
    # The window now runs from -1 to 1. The sum is taken as complex numbers, as NumPy is slow along a last axis of 2.
    xy = (down.view(np.complex64) + across.view(np.complex64).T).view(np.float32).reshape(len(down), -1, 2)
    if valid.all():
        inside = np.abs(xy) < 1
        on_data = inside[..., 0] & inside[..., 1]
    else:
        on_data = _interpolate(valid[None].astype(np.float32), xy, "bilinear")[0] > 0.5
    return _interpolate(pixels, xy, mode), on_data


def jitter(colours: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Random brightness, contrast, saturation and tint, for any number of bands. It overwrites `colours`."""
    brightness, contrast, saturation = (strength * rng.uniform(-1, 1, 3)).tolist()
    tint = strength / 2 * rng.uniform(-1, 1, (len(colours), 1)).astype(np.float32)
    grey = colours.sum(axis=0) / len(colours)
    colours -= grey
    colours *= 1 + 2 * saturation
    colours += grey
    colours *= 1 + contrast
    colours += 2 * brightness + tint
    return colours


def published_jitter(colours: np.ndarray, strengths: Sequence[float], rng: np.random.Generator) -> np.ndarray:
    """Random brightness, contrast, saturation and hue, as they act on RGB in 0..1. Other bands stay as they are."""
    brightness, contrast, saturation, hue = rng.uniform(-1, 1, 4) * strengths
    if len(colours) != 3:
        return colours
    turn = np.cos(2 * np.pi * hue) * (np.eye(3) - TO_GREY) + np.sin(2 * np.pi * hue) * QUARTER_TURN
    matrix = (1 + contrast) * (TO_GREY + (1 + saturation) * turn)
    colours = matrix.astype(np.float32) @ colours
    colours += float((1 + contrast) * (MEAN + brightness) - MEAN) / STD  # the colours are normalised
    return colours


def _interpolate(image: np.ndarray, xy: np.ndarray, mode: str) -> np.ndarray:
    """An image (C, ...), with 0 round it, at points (H, W, 2) that run from -1 to 1 across it."""
    return F.grid_sample(torch.from_numpy(image)[None], torch.from_numpy(xy)[None], mode, align_corners=False)[
        0
    ].numpy()
