"""Loss terms, and where they apply.

Each is a sum over the valid pixels, which the script divides by their number in the global batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.depth.batch import CELL, Batch
from tasks.depth.geometry.warping import pixel_rays, warp

FAINT_VARIANCE = 1e-3  # of a window's colours; what varies less looks the same at any depth
COLOUR_SHARE = 0.15  # of the photometric error; the rest compares structure, which exposure hardly changes
UNSEEN = 2.0  # more than any photometric error
EDGE_COLOUR = 0.1  # depth may bend freely where the colour changes by much more than this
LARGEST_BEND = 0.05  # in log depth; a larger one is an edge, and costs no more


def loss_masks(batch: Batch) -> dict[str, Tensor]:
    """The pixels where each loss applies."""
    labelled = batch["depth"] > 0
    real = labelled & (batch["occluder"] == 0)  # one image cannot tell how far away a pasted cut-out hangs
    posed = labelled & batch["true_poses"][:, None, None]  # spoiled poses teach the gate, but would mislead matching
    masks = {"labelled": labelled, "real": real, "posed": posed, "cells": posed[:, ::CELL, ::CELL]}
    if "sparse" in batch:
        scenery = (batch["occluder"] == 0) & (batch["unmasked"] > 0)  # what is masked may move, and match falsely
        bare = scenery & (batch["sparse"] & batch["true_poses"])[:, None, None]
        masks |= {"bare": bare, "points": bare & labelled, "matched": bare | posed}
    return masks


def count_pixels(batch: Batch) -> dict[str, Tensor]:
    return {name: mask.sum() for name, mask in loss_masks(batch).items()}


def depth_error(depth: Tensor, truth: Tensor, valid: Tensor, in_metres: bool = False) -> Tensor:
    """L1 relative to the true depth, which suits any scale; or in metres, as published."""
    error = (depth - truth).abs() * valid
    return (error if in_metres else error / torch.where(valid, truth, 1.0)).sum()


def confidence_error(confidence: Tensor, depth: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
    """L1 between a branch's confidence and 1 - its relative error, which stops at 0."""
    target = (1 - (depth.detach() / torch.where(valid, truth, 1.0) - 1).abs()).clamp(min=0)
    return ((confidence - target).abs() * valid).sum()


def gate_error(odds: Tensor, multi: Tensor, single: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
    """Cross-entropy on which branch is better, weighted by how much. With L1 alone, the gate sticks wide open."""
    truth = torch.where(valid, truth, 1.0)
    advantage = (((single - truth).abs() - (multi - truth).abs()) / truth).detach().clamp(-1, 1) * valid
    return F.binary_cross_entropy_with_logits(odds, (advantage > 0).float(), advantage.abs(), reduction="sum")


def coarse_depth(log_probability: Tensor, planes: Tensor) -> Tensor:
    """The depth read straight from the cost volume, at stride 4."""
    return (log_probability.exp() * planes).sum(1).exp()


def plane_error(log_probability: Tensor, planes: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
    """Cross-entropy with the two planes round the true depth. It teaches matching even where the peak is far off."""
    log_truth, planes = torch.where(valid, truth, 1.0).log().flatten(1), planes.flatten(1)
    above = torch.searchsorted(planes, log_truth).clamp(1, planes.shape[1] - 1)
    near, far = planes.gather(1, above - 1), planes.gather(1, above)
    around = log_probability.flatten(2).gather(1, torch.stack([above - 1, above], 1))
    share = ((log_truth - near) / (far - near)).clamp(0, 1)
    return -(torch.lerp(around[:, 0], around[:, 1], share) * valid.flatten(1)).sum()


def photometric_error(depth: Tensor, batch: Batch, valid: Tensor) -> Tensor:
    """How unlike the reference the sources look when they are warped with this depth. It needs no labels.

    Each pixel counts only its best source, since the others may not see it. One that none has in view costs nothing.
    """
    images, cameras, poses = batch["images"], batch["intrinsics"], batch["source_from_reference"]
    reference, rays, errors = images[:, 0], pixel_rays(cameras[:, 0], depth.shape[-2:]), []
    for view in range(1, images.shape[1]):
        warped, visible = warp(images[:, view], depth[:, None], rays, cameras[:, view], poses[:, view - 1])
        errors.append(_unlikeness(reference, warped[:, :, 0]).masked_fill(~visible[:, 0], UNSEEN))
    least = torch.stack(errors).amin(0)
    return (least * (valid & (least < UNSEEN))).sum()


def _unlikeness(first: Tensor, second: Tensor) -> Tensor:
    """[B, H, W] in 0..1, of images [B, 3, H, W]: SSIM's term for structure, in 3 x 3 windows, and a little L1."""
    x, y = first.mean(1), second.mean(1)
    moments = torch.stack([x, y, x * x + y * y, x * y], 1)
    mean_x, mean_y, squares, product = F.avg_pool2d(moments, 3, 1, 1, count_include_pad=False).unbind(1)
    variances = squares - mean_x.square() - mean_y.square()
    likeness = (2 * (product - mean_x * mean_y) + FAINT_VARIANCE) / (variances + FAINT_VARIANCE)
    return torch.lerp((1 - likeness) / 2, (first - second).abs().mean(1), COLOUR_SHARE)


def roughness(depth: Tensor, batch: Batch, valid: Tensor) -> Tensor:
    """How much the surface bends where the reference is plain, and matching cannot tell."""
    image, total = batch["images"][:, 0], depth.new_zeros(())
    for axis in (-1, -2):
        bend = depth.log().diff(2, axis).abs().clamp(max=LARGEST_BEND)
        change = image.diff(1, axis).abs().mean(1).unfold(axis, 2, 1).sum(-1)
        total = total + (bend * (-change / EDGE_COLOUR).exp() * valid.narrow(axis, 1, bend.shape[axis])).sum()
    return total
