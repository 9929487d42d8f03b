"""Warping between views. All of it runs in float32, also under autocast."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.depth.batch import Batch


def pixel_rays(intrinsics: Tensor, size: Sequence[int], stride: int = 1) -> Tensor:
    """[B, 3, h, w]: rays with z = 1 through every `stride`-th pixel, starting with the first."""
    entries = intrinsics.float()[..., None, None]  # each [B, 1, 1]
    fx, skew, cx = entries[:, 0].unbind(1)
    _, fy, cy = entries[:, 1].unbind(1)
    y = (stride * torch.arange(size[0], device=intrinsics.device)[:, None] - cy) / fy
    x = (stride * torch.arange(size[1], device=intrinsics.device) - cx - skew * y) / fx
    return torch.stack([x, y.expand_as(x), torch.ones_like(x)], 1)


def project(
    depth: Tensor, rays: Tensor, intrinsics: Tensor, source_from_reference: Tensor, size: Sequence[int], stride: int = 1
) -> tuple[Tensor, Tensor]:
    """Where the points at `depth` along the reference's `rays` fall in a source view, and whether it sees them.

    depth: [B, D, h, w] or [B, D, 1, 1]. The grid [B, D, h, w, 2] is for `sample`, on a map of `size` that has a value
    at every `stride`-th pixel of the image that `intrinsics` describe.
    """
    # Written out, as autocast and TensorFloat-32 would both round a matrix product by a good part of a pixel.
    projection = (intrinsics.float()[..., None] * source_from_reference[:, None, :3].float()).sum(2)[..., None, None]
    direction = (projection[:, :, :3] * rays[:, None]).sum(2)
    x, y, z = (direction[:, i, None] * depth.float() + projection[:, i, 3:] for i in range(3))
    ahead = z > 1e-3 * depth
    scale = 2 / torch.where(ahead, z * stride, 1.0)
    grid_x, grid_y = (x * scale + 1) / size[1] - 1, (y * scale + 1) / size[0] - 1
    return torch.stack([grid_x, grid_y], -1).clamp(-1, 1), ahead & (grid_x.abs() <= 1) & (grid_y.abs() <= 1)


def sample(source: Tensor, grid: Tensor, padding: str = "border") -> Tensor:
    """Bilinear samples [B, C, D, h, w] of a map [B, C, H, W]."""
    padding = "zeros" if source.is_mps else padding  # Apple GPUs lack `border`
    samples = F.grid_sample(source.float(), grid.flatten(1, 2), padding_mode=padding, align_corners=False)
    return samples.unflatten(2, grid.shape[1:3])


def warp(
    source: Tensor, depth: Tensor, rays: Tensor, intrinsics: Tensor, source_from_reference: Tensor
) -> tuple[Tensor, Tensor]:
    """What a source image shows of the points at `depth`, and whether it sees them."""
    grid, visible = project(depth, rays, intrinsics, source_from_reference, source.shape[-2:])
    return sample(source, grid), visible


def colour_errors(images: Tensor, depth: Tensor, intrinsics: Tensor, source_from_reference: Tensor) -> Tensor:
    """[B, sources, H, W]: how far each source, warped with `depth` [B, H, W], is from the reference. NaN if unseen."""
    rays = pixel_rays(intrinsics[:, 0], depth.shape[-2:])
    errors = []
    for view in range(1, images.shape[1]):
        warped, visible = warp(
            images[:, view], depth[:, None], rays, intrinsics[:, view], source_from_reference[:, view - 1]
        )
        errors.append((warped[:, :, 0] - images[:, 0]).abs().mean(1).masked_fill(~visible[:, 0], torch.nan))
    return torch.stack(errors, 1)


def resize(depth: Tensor, size: Sequence[int]) -> Tensor:
    """Maps [B, h, w] to [B, *size]."""
    return F.interpolate(depth[:, None], tuple(size), mode="bilinear")[:, 0]


def resized(batch: Batch, size: Sequence[int]) -> Batch:
    """The batch with its images at another size, and its intrinsics to match."""
    images, (fx_row, fy_row, last_row) = batch["images"], batch["intrinsics"].unbind(-2)
    if tuple(size) == images.shape[-2:]:
        return batch
    sy, sx = size[0] / images.shape[-2], size[1] / images.shape[-1]
    rows = [sx * fx_row + (sx - 1) / 2 * last_row, sy * fy_row + (sy - 1) / 2 * last_row, last_row]
    views = F.interpolate(images.flatten(0, 1), tuple(size), mode="bilinear", antialias=sx < 1)
    return {**batch, "images": views.unflatten(0, images.shape[:2]), "intrinsics": torch.stack(rows, -2)}


def first_sources(batch: Batch, count: int) -> Batch:
    """The batch with at most so many source views. They come in the order of their merit."""
    if batch["source_from_reference"].shape[1] <= count:
        return batch
    images, intrinsics = batch["images"][:, : count + 1], batch["intrinsics"][:, : count + 1]
    poses = batch["source_from_reference"][:, :count]
    return {**batch, "images": images, "intrinsics": intrinsics, "source_from_reference": poses}


def zoomed(batch: Batch, factor: float) -> Batch:
    return resized(batch, [round(factor * side) for side in batch["images"].shape[-2:]])
