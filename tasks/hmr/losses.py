"""The supervised loss terms, and the priors that stand in where labels are missing.

A new term is a function here, a weight in the script's `LossConfig`, and a line in its `compute_losses`.
The contrastive terms read the network's volume, and are in model/contrast.py.
"""

from dataclasses import dataclass
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.hmr.batch import Batch, Outputs
from tasks.hmr.geometry.camera import DEPTH_RANGE
from tasks.hmr.geometry.guide import within_crop
from tasks.hmr.geometry.joints import GUIDE, JOINTS, QUERIED, pick
from tasks.vision.rotations import matrix_to_axis_angle

MIN_VARIANCE = 1e-3  # caps a learned weight at 500
LEAN_PENALTY = 4  # of a trunk along the line of sight, against about 1 for an odd pose

# The names that release 1.0 gave the weights of these terms, which still work as options.
RELEASED_WEIGHTS: dict[str, str | tuple[str, ...]] = {
    "loss_factors": ("loss.located", "loss.located_fit", "loss.pose", "loss.shape", "loss.keypoints", "loss.joints"),
    "spotter_weight": "loss.spotter",
    "prior_weight": "loss.prior",
    "joint_contrast_weight": "loss.joint_contrast",
    "background_contrast_weight": "loss.background_contrast",
}


@dataclass
class Objective:
    """How the terms are measured. The second choice of each is JOTR's."""

    pose: Literal["matrices", "axis_angles"] = "matrices"
    """What the pose term compares. Axis-angles jump at half a turn, which is how upright people face a camera."""
    mean_over: Literal["labelled", "all"] = "labelled"
    """With `all`, a missing label counts as no error, so a term's size depends on the mix of the data."""
    pelvis: Literal["labelled", "between_hips"] = "labelled"
    """With `between_hips`, a 2D pose that has no pelvis is given one."""
    priors: Literal["all", "pose"] = "all"
    """`pose` leaves out those on the shape and on the trunk's lean. The one that is left stands in for VPoser."""
    pairs: Literal["all", "drawn"] = "all"
    """The pairs that the contrast compares in training: all of them, or some at random for 100 anchors."""


def place_in_volume(keypoints: Tensor, joints: Tensor, has_depth: Tensor) -> tuple[Tensor, Tensor]:
    """The queried joints' places in the volume (B, 15, 3), and which of those coordinates are known and inside."""
    keypoints, depth = within_crop(pick(keypoints, QUERIED)), pick(joints[..., 2:3], QUERIED) / DEPTH_RANGE
    in_crop = keypoints[..., 2:] > 0
    in_depth = in_crop & pick(has_depth.expand_as(joints[..., :1]), QUERIED).bool() & (depth.abs() <= 1)
    return torch.cat([keypoints[..., :2], depth], -1), torch.cat([in_crop, in_crop, in_depth], -1)


def labelled_places(batch: Batch) -> tuple[Tensor, Tensor]:
    return place_in_volume(batch["keypoints"], batch["joints"], batch["joints"][..., 3:])


def supervised_targets(batch: Batch, axis_angles: bool = False) -> dict[str, tuple[str, Tensor, Tensor]]:
    """JOTR's six L1 terms: for each, the model's output that it is about, the target, and where the target is known."""
    keypoints, joints, fitted = within_crop(batch["keypoints"]), batch["joints"], batch["fitted_keypoints"]
    posed = batch["pose_mask"][..., None] > 0
    pose = ("rotations", batch["rotations"], posed[..., None])
    if axis_angles:
        pose = ("axis_angles", matrix_to_axis_angle(batch["rotations"]), posed)
    return {
        "located": ("located", *labelled_places(batch)),
        "located_fit": ("located", *place_in_volume(fitted, batch["fitted_joints"], fitted[..., 2:])),
        "pose": pose,
        "shape": ("betas", batch["betas"], batch["has_shape"][:, None]),
        "keypoints": ("keypoints", keypoints[..., :2], keypoints[..., 2:] > 0),
        "joints": ("joints", joints[..., :3], joints[..., 3:] > 0),
    }


def labelled_people(batch: Batch) -> dict[str, Tensor]:
    """How many people each supervised term is the mean of: those who have its labels, or with `mean_over_all`, all."""
    if batch.get("mean_over_all"):
        return dict.fromkeys(batch["targets"], torch.ones_like(batch["index"]).sum())
    return {name: known.flatten(1).any(1).sum() for name, (_, _, known) in batch["targets"].items()}


def masked_l1(predicted: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """Each person's mean absolute error (B,) over the known entries: 0 if there are none."""
    known = known.expand_as(predicted).flatten(1)
    return ((predicted - target).abs().flatten(1) * known).sum(1) / known.sum(1).clamp(min=1)


def supervised_error(term: str, outputs: Outputs, batch: Batch) -> Tensor:
    """Each person's error (B,) in one of the `supervised_targets`."""
    output, target, known = batch["targets"][term]
    if output == "axis_angles":
        predicted = matrix_to_axis_angle(outputs["rotations"])
    else:
        predicted = cast(dict[str, Tensor], outputs)[output]
    if batch.get("mean_over_all"):
        return ((predicted - target).abs() * known).flatten(1).mean(1)
    return masked_l1(predicted, target, known)


def learned_weighting(loss: Tensor, variance: Tensor, labelled_share: Tensor) -> Tensor:
    """L / (2 v) + ln(1 + v). With no labels the share is 0 and the term drops out; else it would drive v to 0."""
    return loss / (2 * variance.clamp(min=MIN_VARIANCE)) + labelled_share * variance.log1p()


def _nearest_cells(keypoints: Tensor, cells: Tensor) -> Tensor:
    """Bilinear weights (B, 17, cells) of the labelled keypoints, and zeros for the others."""
    cells_away = (keypoints[:, :, None, :2] - cells).abs() * len(cells) ** 0.5 / 2  # (B, 17, cells, 2)
    return keypoints[..., 2:] * (1 - cells_away).relu().prod(-1)


def spotter_loss(log_probabilities: Tensor, cells: Tensor, batch: Batch) -> Tensor:
    """Cross-entropy (B,) of the spotter's maps against each labelled keypoint, shared between its nearest cells."""
    keypoints = within_crop(pick(batch["keypoints"], GUIDE))
    return -(_nearest_cells(keypoints, cells) * log_probabilities).sum((1, 2)) / keypoints[..., 2].sum(1).clamp(min=1)


def finder_loss(log_probabilities: Tensor, keypoints: Tensor, counts: Tensor, cells: Tensor) -> Tensor:
    """The same for the pose finder, whose last class is `not in view`: the mean over the keypoints that count."""
    target = torch.cat([_nearest_cells(keypoints, cells), 1 - keypoints[..., 2:]], -1)
    return -(counts[..., None] * target * log_probabilities).sum() / counts.sum().clamp(min=1)


def implausibility(out: Outputs, batch: Batch, pose_distance: Tensor, priors: str = "all") -> Tensor:
    """(B,) what 2D labels cannot see: odd joint angles, odd shapes, and a trunk that leans along the line of sight."""
    trunk = F.normalize(out["joints"][:, JOINTS.index("neck")], dim=-1)
    unposed = batch["pose_mask"][:, 0] == 0
    pose = pose_distance * (batch["pose_mask"].amin(1) == 0)
    lean = LEAN_PENALTY * trunk[:, 2].square() * unposed
    shape = out["betas"].square().mean(1) * ~batch["has_shape"]
    return pose + lean + shape if priors == "all" else pose
