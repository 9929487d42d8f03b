"""Changes to a training sample that keep its geometry right, and those that spoil it on purpose."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.depth.data.source_views import perturb
from tasks.depth.geometry.cameras import pinhole

MIRROR = np.diag([-1.0, 1.0, 1.0, 1.0])
# Ranges of the factors on the colours.
BRIGHTNESS, TINT, EXPOSURE = (0.6, 1.2), (0.9, 1.1), (0.95, 1.05)  # for all views, each channel, and each view
GAMMA_FACTORS = (0.9, 1.1)  # for the exponent, the brightness and each channel, in the published recolouring
ERROR_GRID = (4, 6)  # the single view's noise is smooth: it has this many values over the image
OVERALL_ERROR, LOCAL_ERROR = 0.8, 1.3  # its two parts, as multiples of `single_error`
LOST_SHARE = 0.15  # of the spoiled samples have poses that are wholly wrong, as when tracking is lost
SHEET_GRID = (24, 32)  # the resolution of an occluder's outline
SHEET_SPAN = 1.5  # the reference view's extent on the occluder's own picture, which spans 2
LEAST_COVER = 0.05  # a pixel that the occluder covers this much belongs to it, as the nearer surface


@dataclass
class AugmentConfig:
    images: bool = True
    """Random zoom, mirror and colour."""
    occluder_share: float = 0.5
    """Share of the samples with a cut-out floating in front of the scene. Small data sets have few near things."""
    noise_share: float = 0.2
    """Share of the samples whose poses are spoiled, which teaches the gate when to fall back."""
    noise_limit: float = 0.12
    """The largest relative error of those poses."""
    single_error: float = 0.2
    """How far the single view's log depth is spoiled before the gate sees it. Less suits more data."""
    gamma_share: float = 0.0
    """Share of the samples with AFNet's recolouring: gamma, brightness and tint, the same in all views."""
    sweep_jitter: float = 0.15
    """How far each end of the sweep's range is moved, in log depth."""


def gamma_tables(cfg: AugmentConfig, rng: np.random.Generator) -> np.ndarray | None:
    """float32 [3, 256]: what each byte of each channel becomes, if this sample is recoloured."""
    if not cfg.gamma_share or rng.random() >= cfg.gamma_share:
        return None
    gamma, brightness = rng.uniform(*GAMMA_FACTORS, 2)
    tint = rng.uniform(*GAMMA_FACTORS, (3, 1))
    return ((np.arange(256) / 255) ** gamma * brightness * tint).clip(0, 1).astype(np.float32)


def augment(sample: dict[str, Any], cfg: AugmentConfig, rng: np.random.Generator) -> None:
    """In place. `images` is a tensor [V, 3, H, W] in 0..1, and the rest are arrays."""
    sample["occluder"] = np.zeros(sample["depth"].shape, np.float32)
    if sample["true_poses"] and rng.random() < cfg.occluder_share:
        add_occluder(sample, rng)
    if cfg.images:
        views = len(sample["images"])
        gain = rng.uniform(*BRIGHTNESS) * rng.uniform(*TINT, 3) * rng.uniform(*EXPOSURE, (views, 1))
        for view, gains in zip(sample["images"], gain.astype(np.float32).tolist(), strict=True):
            for channel, factor in zip(view, gains, strict=True):  # one at a time stays in the processor's cache
                channel.mul_(factor).clamp_(max=1)
        if rng.random() < 0.5:
            _mirror(sample)
    # Planes that move keep the multi-view branch from learning their places by heart.
    sample["sweep_range"] = sample["depth_range"] * np.exp(rng.uniform(-cfg.sweep_jitter, cfg.sweep_jitter, 2))
    error = OVERALL_ERROR * rng.normal() + LOCAL_ERROR * rng.normal(size=ERROR_GRID)
    sample["single_error"] = cfg.single_error * error
    if rng.random() < cfg.noise_share:
        _spoil_poses(sample, cfg.noise_limit, rng)


def _mirror(sample: dict[str, Any]) -> None:
    """The mirror image of the world: pixels, intrinsics and poses all change."""
    for view in sample["images"]:
        for channel in view:
            channel.copy_(channel.flip(-1))
    for name in sample.keys() & {"depth", "occluder", "unmasked"}:
        sample[name] = sample[name][:, ::-1]
    flip_columns = pinhole(-1, 1, sample["depth"].shape[1] - 1, 0)
    sample["intrinsics"] = flip_columns @ sample["intrinsics"] @ MIRROR[:3, :3]
    sample["source_from_reference"] = MIRROR @ sample["source_from_reference"] @ MIRROR


def _spoil_poses(sample: dict[str, Any], limit: float, rng: np.random.Generator) -> None:
    poses, size = sample["source_from_reference"], rng.uniform(0, limit)
    shape = (len(poses), 6)  # three angles and a translation for each source
    errors = rng.uniform(-1, 1, shape) if rng.random() < LOST_SHARE else size * rng.choice([-1, 1], shape)
    sample["source_from_reference"] = np.stack([perturb(p, e) for p, e in zip(poses, errors, strict=True)])
    sample["true_poses"] = False


def add_occluder(sample: dict[str, Any], rng: np.random.Generator) -> None:
    """Hang a ragged, tilted, textured sheet before the scene, as each view would see it."""
    images, depth, cameras = sample["images"], sample["depth"], sample["intrinsics"]
    known = depth[::3, ::3][depth[::3, ::3] > 0]
    if not known.size:
        return
    height, width = depth.shape
    # It hangs between the near end of the range and most of the way to the scene, evenly in log depth.
    nearest, farthest = 1.1 * sample["depth_range"][0], 0.7 * np.median(known)
    distance = nearest * max(1.0, farthest / nearest) ** rng.random()
    plane = np.array([*rng.uniform(-0.3, 0.3, 2), 1.0]) / distance  # its points have plane . X = 1
    opacity, texture = _sheet_opacity(rng), _sheet_texture(images[0], rng)

    def over_pixels(rows: np.ndarray) -> Tensor:
        """[..., H, W]: the value of a u + b v + c at each pixel, for rows [..., 3] of (a, b, c)."""
        a, b, c = torch.from_numpy(rows).float()[..., None, None].unbind(-3)
        return a * torch.arange(width) + (b * torch.arange(height)[:, None] + c)

    to_sheet = pinhole(SHEET_SPAN / width, SHEET_SPAN / height, -SHEET_SPAN / 2, -SHEET_SPAN / 2) @ cameras[0]
    poses = np.concatenate([np.eye(4)[None], sample["source_from_reference"]])
    homographies = cameras @ (poses[:, :3, :3] + poses[:, :3, 3:] * plane)  # from reference rays to each view's pixels
    x, y, z = over_pixels(to_sheet @ np.linalg.pinv(homographies)).unbind(1)
    grid = torch.stack([x / z.clamp(min=1e-6), y / z.clamp(min=1e-6)], -1)
    alpha = F.grid_sample(opacity.expand(len(images), 1, -1, -1), grid, align_corners=True).clamp_(0, 1)
    images.lerp_(F.grid_sample(texture.expand_as(images), grid, align_corners=True), alpha)

    covered = alpha[0, 0].numpy() > LEAST_COVER
    sheet_depth = 1 / over_pixels(plane @ np.linalg.inv(cameras[0])).numpy().clip(1e-9)
    sample["depth"] = np.where(covered, sheet_depth, depth)
    sample["occluder"] = covered.astype(np.float32)


def _sheet_opacity(rng: np.random.Generator) -> Tensor:
    """An ellipse with a noisy rim, over the sheet's own picture. It is yet to be clamped to 0..1."""
    y, x = torch.meshgrid(torch.linspace(-1, 1, SHEET_GRID[0]), torch.linspace(-1, 1, SHEET_GRID[1]), indexing="ij")
    centre, radii = rng.uniform(-SHEET_SPAN / 2, SHEET_SPAN / 2, 2), rng.uniform(0.15, 0.5, 2)
    outline = 1 - ((x - centre[0]) / radii[0]) ** 2 - ((y - centre[1]) / radii[1]) ** 2
    raggedness = rng.uniform(0.1, 1.0)
    outline = outline + torch.from_numpy(rng.normal(0, raggedness, outline.shape)).float()
    blur = float(np.exp(rng.uniform(-3, 0)))  # near things are often out of focus
    return outline / blur


def _sheet_texture(image: Tensor, rng: np.random.Generator) -> Tensor:
    """The image upside down, shifted, with its channels swapped, darkened and grainy: real texture, out of place."""
    height, width = image.shape[-2:]
    texture = image.flip(-2).roll(int(rng.integers(width)), -1)[rng.permutation(3).tolist()]
    log_brightness, graininess = rng.uniform(-2.3, 0), rng.uniform(0, 0.4)
    grain = torch.from_numpy(rng.normal(log_brightness, graininess, (1, 1, height // 3, width // 3)))
    return (texture * F.interpolate(grain.float().exp(), (height, width), mode="bilinear")).clamp_(max=1)
