"""Loss terms. Each is a sum over the valid pixels, which the script divides by their number in the global batch."""

import torch
import torch.nn.functional as F
from torch import Tensor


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
