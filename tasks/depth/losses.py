"""Loss terms. Each is a sum over the valid pixels, which the script divides by their number in the global batch."""

import torch
from torch import Tensor


def depth_error(depth: Tensor, truth: Tensor, valid: Tensor, in_metres: bool = False) -> Tensor:
    """L1 on log depth, which weighs near and far alike and suits any scale; or in metres, as published."""
    truth = torch.where(valid, truth, 1.0)
    return ((depth - truth if in_metres else (depth / truth).log()).abs() * valid).sum()


def confidence_error(confidence: Tensor, depth: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
    """L1 between a branch's confidence and 1 - its relative error, which stops at 0."""
    target = (1 - (depth.detach() / torch.where(valid, truth, 1.0) - 1).abs()).clamp(min=0)
    return ((confidence - target).abs() * valid).sum()


def coarse_depth(log_probability: Tensor, planes: Tensor) -> Tensor:
    """The depth read straight from the cost volume, at stride 4."""
    return (log_probability.exp() * planes).sum(1).exp()


def plane_error(log_probability: Tensor, planes: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
    """Cross-entropy with the two planes round the true depth. It teaches matching even where the peak is far off."""
    last = planes.shape[1] - 1
    place = ((torch.where(valid, truth, 1.0).log() - planes[:, 0]) / (planes[:, 1] - planes[:, 0])).clamp(0, last)
    below = place.floor().clamp(max=last - 1)
    around = log_probability.gather(1, torch.stack([below, below + 1], 1).long())
    return -(torch.lerp(around[:, 0], around[:, 1], place - below) * valid).sum()
