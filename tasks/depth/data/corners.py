"""Sparse labels for a posed scene that has none: its corners, matched along their epipolar lines."""

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import UserError
from tasks.depth.data.records import DepthPoints, Frame, Scene
from tasks.depth.data.source_views import SourcePicker
from tasks.depth.data.views import intrinsics_at, load_image
from tasks.depth.geometry.cameras import shrunk
from tasks.depth.geometry.warping import pixel_rays, project, sample

PIXELS = 256 * 384  # corners are matched at about this size
CORNERS = 400  # at most about so many in a frame, one to a cell of a grid
SOURCES, ANGLE = 4, np.radians(4)
LEAST_CELL = 6  # pixels
NEAREST, FARTHEST = 0.2, 20  # multiples of the scene's typical depth
DEPTHS = (24, 128)  # the fewest and most that are tried; they lie a pixel of parallax apart
PATCH = (-3, -1, 0, 1, 3)  # the rows and columns round a corner that are compared
LEAST_CORRELATION, LEAST_LEAD = 0.85, 0.1  # of a match, and over the best one at another depth
SAME_DEPTH = 3  # steps; a peak of the correlation is about this wide on either side
LEAST_PARALLAX = 3  # pixels
KEPT_FRAMES = 4096


def with_corners(scene: Scene, typical_depth: float) -> Scene:
    """The scene with labels that are worked out when they are first read, from its own frames only."""
    points = lru_cache(KEPT_FRAMES)(partial(triangulate, SourcePicker(scene, typical_depth)))
    labels = (DepthPoints(partial(points, number), np.eye(4)) for number in range(len(scene.frames)))
    frames = [replace(frame, depth=label) for frame, label in zip(scene.frames, labels, strict=True)]
    return replace(scene, frames=frames, labels="triangulated corners", sparse=True)


def triangulate(picker: SourcePicker, reference: int) -> np.ndarray:
    """[N, 3] in the reference camera's axes: the corners that two other views find at the same, single depth."""
    frames = picker.scene.frames
    image, camera = _grey(frames[reference])
    rows, columns = _patches(image)
    rays = pixel_rays(camera, image.shape[-2:])[..., rows, columns]  # [1, 3, N, taps]
    patches = _standardised(image[0, 0, rows, columns])

    others = sorted(set(picker.pick(reference, SOURCES, ANGLE, None, None)) - {reference})
    poses = torch.from_numpy(picker.relative_poses(reference, others))
    parallax = float(camera[0, 0, 0]) * max(poses[:, :3, 3].norm(dim=1).tolist(), default=0)  # pixels, at a depth of 1
    count = int(np.clip(parallax / picker.typical_depth / NEAREST, *DEPTHS))
    inverse = torch.linspace(1 / FARTHEST, 1 / NEAREST, count) / picker.typical_depth

    curves = []
    for other, pose in zip(others, poses[:, None], strict=True):
        try:
            source, its_camera = _grey(frames[other])
        except UserError:  # counted when it is the reference
            continue
        grid, visible = project(1 / inverse[None, :, None, None], rays, its_camera, pose, source.shape[-2:])
        correlation = (_standardised(sample(source, grid)[0, 0]) * patches).sum(-1)
        curves.append(correlation.masked_fill(~visible[0].all(-1), -1))
    if not curves:
        return np.zeros((0, 3))

    step, clear = _peak(torch.stack(curves))
    depth = 1 / (inverse[0] + step * (inverse[1] - inverse[0]))
    clear &= parallax / depth > LEAST_PARALLAX
    return (rays[0, :, :, len(PATCH) ** 2 // 2] * depth).T[clear].double().numpy()


def _grey(frame: Frame) -> tuple[Tensor, Tensor]:
    """[1, 1, H, W], and its intrinsics [1, 3, 3]."""
    size = shrunk(frame.size, PIXELS)
    image = torch.from_numpy(load_image(frame, size).mean(-1, dtype=np.float32)) / 255
    return image[None, None], torch.from_numpy(intrinsics_at(frame, size))[None].float()


def _patches(image: Tensor) -> tuple[Tensor, Tensor]:
    """Rows and columns [N, taps] round each cell's best corner, where the image varies in every direction."""
    dy, dx = torch.gradient(image, dim=(2, 3))
    xx, yy, xy = F.avg_pool2d(torch.cat([dx * dx, dy * dy, dx * dy], 1), 5, 1, 2)[0]
    strength = xx + yy - torch.hypot(xx - yy, 2 * xy)
    margin, cell = PATCH[-1], max(LEAST_CELL, round((strength.numel() / CORNERS) ** 0.5))
    inner = strength[margin:-margin, margin:-margin]
    places = F.max_pool2d(inner[None], cell, ceil_mode=True, return_indices=True)[1].flatten()
    down, across = torch.cartesian_prod(torch.tensor(PATCH), torch.tensor(PATCH)).T + margin
    return places[:, None] // inner.shape[1] + down, places[:, None] % inner.shape[1] + across


def _standardised(patches: Tensor) -> Tensor:
    """The dot product of two such patches is their correlation. A flat one stays short, and so matches nothing."""
    return F.normalize(patches - patches.mean(-1, keepdim=True), dim=-1, eps=0.05)


def _peak(curves: Tensor) -> tuple[Tensor, Tensor]:
    """Where correlations [views, D, N] peak, in fractional steps, and whether that is beyond doubt.

    The two best views count, as the others may not see the corner.
    """
    best_two = curves.topk(min(2, len(curves)), dim=0).values
    curve = best_two.mean(0)
    top, step = curve.max(0)
    elsewhere = curve.masked_fill((torch.arange(len(curve))[:, None] - step).abs() <= SAME_DEPTH, -1).amax(0)
    clear = (best_two[-1].gather(0, step[None])[0] > LEAST_CORRELATION) & (top - elsewhere > LEAST_LEAD)
    clear &= (step > 0) & (step < len(curve) - 1)
    before, after = (curve.gather(0, (step + side).clamp(0, len(curve) - 1)[None])[0] for side in (-1, 1))
    return step + (after - before) / (2 * (2 * top - before - after)).clamp(min=1e-6), clear
