"""From a loaded batch to the model's inputs and the losses' targets. It runs on the device, inside the step."""

from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.hmr.batch import Batch, Scenes
from tasks.hmr.data.rendering import render_scenes
from tasks.hmr.geometry.body import Bodies
from tasks.hmr.geometry.camera import fit_true_camera, project
from tasks.hmr.geometry.draws import Draws
from tasks.hmr.geometry.guide import (
    CLEAN,
    GuideNoise,
    corrupt,
    imitate_finder,
    is_blank,
    midpoint,
    thin_out,
    within_crop,
)
from tasks.hmr.geometry.joints import GUIDE, pick
from tasks.hmr.losses import Objective, supervised_targets

Guide = Literal["labels", "noisy", "none"]
CLEAN_GUIDES = CLEAN  # its name in release 1.0
KEYPOINTS_TO_PLACE = 4  # with fewer, a labelled body is not placed in the crop
DETECTOR_CONFIDENCE = 0.7  # of every point of a `noisy` guide, which does not say which of them are wrong


@torch.no_grad()
def prepare(
    batch: Batch,
    bodies: Bodies,
    guide: Guide | Literal["training"],
    blank_share: float = 0.0,
    noise: GuideNoise | None = None,
    objective: Objective | None = None,
    has_finder: bool = False,
) -> Batch:
    """Render the scenes, pose the labelled bodies and choose the guide.

    In "training" the kinds of guide are mixed, and for a model that `has_finder` the blank ones imitate its answers.
    """
    batch, objective, noise = batch.copy(), objective or Objective(), noise or GuideNoise()
    image = batch["image"] * (batch["gain"][:, None, None] / 255)
    batch["image"] = image.clamp(max=1).permute(0, 3, 1, 2)
    if (scenes := batch.pop("scene", None)) is not None:
        tensors = cast(dict[str, Tensor], batch)
        for key, values in render_scenes(scenes, batch["image"][scenes["row"]], bodies.of()).items():
            tensors[key] = tensors[key].index_copy(0, scenes["row"], values)
    _add_labelled_body(batch, bodies)
    if objective.pelvis == "between_hips":
        batch["keypoints"] = _with_pelvis(batch["keypoints"])
    if guide == "training" and has_finder:
        batch["guide"] = training_guide(batch, blank_share, noise)
    else:
        chosen = within_crop(_choose_guide(batch, guide, blank_share, noise))
        batch["guide"] = _without_scores(chosen)
        batch["confidence"] = chosen[..., 2] * (DETECTOR_CONFIDENCE if guide == "noisy" else 1)
    if "close_up" in batch:
        _complete_close_ups(batch, scenes, bodies)
    batch["targets"] = supervised_targets(batch, objective.pose == "axis_angles")
    if objective.mean_over == "all":
        batch["mean_over_all"] = True
    return batch


def training_guide(batch: Batch, imitated_share: float, noise: GuideNoise) -> Tensor:
    """Clean guides, noisy ones, and a share that imitates the pose finder, whose third column is a confidence."""
    mixed = _without_scores(within_crop(_choose_guide(batch, "training", imitated_share, noise)))
    labels = within_crop(batch["guide"])
    imitated = imitate_finder(labels, Draws(batch["guide_dice"]))  # a blank guide has not used its errors' numbers
    return torch.where((is_blank(mixed) & ~is_blank(labels))[:, None, None], imitated, mixed)


def _without_scores(guide: Tensor) -> Tensor:
    """A detector's scores mean something else than the finder's, so the network is told only what is given."""
    return torch.cat([guide[..., :2], (guide[..., 2:] > 0).float()], -1)


def _complete_close_ups(batch: Batch, scenes: Scenes | None, bodies: Bodies) -> None:
    images = batch["close_up"].permute(0, 3, 1, 2) / 255
    if scenes is not None and is_blank(batch["guide"]).any():  # nobody else's close-up is looked at
        images[scenes["row"]] = render_scenes(scenes, images[scenes["row"]], bodies.of())["image"]
    batch["close_up"] = images


def _add_labelled_body(batch: Batch, bodies: Bodies) -> None:
    """Place the labelled body where it best covers the keypoints. Where it is the truth, it gives the 3D joints."""
    fitted = bodies.pose(batch["rotations"], batch["betas"], batch["gender"])
    placed = (batch["pose_mask"][:, 0] > 0) & (batch["keypoints"][..., 2].sum(1) >= KEYPOINTS_TO_PLACE)
    camera, focal, centre = fit_true_camera(fitted, batch["keypoints"], batch["focal"], batch["lens"])
    in_crop = centre + project(fitted, camera, focal)
    batch["fitted_keypoints"] = F.pad(in_crop, (0, 1), value=1) * placed[:, None, None]
    batch["fitted_joints"] = fitted
    unmeasured = batch["pose_is_truth"] & (batch["joints"][..., 3].sum(1) == 0)
    batch["joints"] = torch.where(unmeasured[:, None, None], F.pad(fitted, (0, 1), value=1), batch["joints"])


def _with_pelvis(keypoints: Tensor) -> Tensor:
    labelled, between_hips = keypoints[:, :1], midpoint(pick(keypoints, GUIDE), "hip")
    return torch.cat([torch.where(labelled[..., 2:] > 0, labelled, between_hips), keypoints[:, 1:]], 1)


def _choose_guide(batch: Batch, kind: str, blank_share: float, noise: GuideNoise) -> Tensor:
    draws = Draws(batch["guide_dice"])
    is_labelled = batch["guide"].flatten(1).any(1)
    labels = torch.where(is_labelled[:, None, None], batch["guide"], batch["detected"])
    posefix = kind == "training" and noise.errors == "posefix"  # scores are taken under the same errors in any run
    noisy = corrupt(labels, batch["neighbour"], batch["box"], draws, posefix)
    # A real detector's answer stands even if it is empty. Noised labels in its place would give the truth away.
    noisy = torch.where(batch["has_detector"][:, None, None], batch["detected"], noisy)
    if kind == "training":
        mixed = torch.where(draws.chance(noise.clean, 1, 1), labels, noisy)
        return thin_out(mixed, blank_share, draws, noise.faceless)
    return {"labels": labels, "noisy": noisy, "none": torch.zeros_like(labels)}[kind]
