"""The loss terms. Each is a mean over frames of a mean over the whole crop, so batches can be split in any way.
With `per_frame`, an image term gives its value [N] in each frame instead.

To add a term, write it here, call it from `frame_terms` or the script's `compute_losses`, and give it a weight of the
same name in the script's `LossConfig`.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.reconstruction.batch import Batch, Extras, Outputs, Rendering
from tasks.reconstruction.geometry.skeleton import SPINE_BONES, rotation_matrices
from tasks.reconstruction.model.fields import as_unit_features
from tasks.reconstruction.model.stages import Stage
from tasks.vision.raster import take

Tensors = dict[str, Tensor]
POSITION_UNIT = 4  # a shift this long counts like a change of 1 in the rotation matrix
SAME_VIEW_COSINE = 0.7  # of about 45 degrees
SIDE_ON = 0.3  # the least sine of the azimuth, where it is certain which way the animal faces
LEG_GAP = 0.25  # between the axes of two legs that touch
FILLED = 0.9  # the share of a pixel from which its colour is the animal's alone
SCORE_WEIGHTS = {"mask": 5, "distance": 50, "color": 1, "features": 500}  # of the loss that a score predicts
UNIT_VARIANCE = 1 / 64  # of a channel under --model.unit_features, where it is otherwise 1

# 3D-Fauna's, for --preset paper. It has no coverage, curvature, tilt or zoom term.
PAPER_WEIGHTS = {
    "mask": 100.0,
    "distance": 1000.0,
    "coverage": 0.0,
    "crossing": 0.0,
    "color": 1.0,
    "features": 10.0,
    "late_features": 1.0,
    "hypothesis": 1.0,
    "adversarial": 0.1,
    "eikonal": 0.1,
    "curvature": 0.0,
    "joints": 0.2,
    "tilt": 0.0,
    "zoom": 0.0,
}


def targets(out: Rendering, batch: Batch, published: bool, unit_features: bool) -> Batch:
    """The batch as the image terms are to compare it, under --published_losses and --model.unit_features."""
    batch = batch.copy()
    if unit_features and "features" in batch:
        batch["features"] = as_unit_features(batch["features"])
    if published:
        batch["mask"] = mask = (batch["mask"] > FILLED).float()
        batch["distance"] = (batch["distance"] + 1 / mask.shape[-1]) * mask  # to the background, so none outside
        both = mask * (out["alpha"].detach() * batch["valid"] > 0)
        batch["overlap"] = (F.avg_pool2d(both[:, None], 3, 1, 1)[:, 0] > 0.99).float()  # less its rim
    return batch


def frame_terms(out: Rendering, batch: Batch, window: int, coverage: bool = True) -> Tensors:
    """The terms that apply at every stage, and in refinement: the fit to the frames, and the pose's priors.

    The `coverage` term can be left out, since it makes the host wait for the device.
    """
    terms = {
        "mask": mask_loss(out, batch),
        "distance": distance_loss(out, batch),
        **({"coverage": coverage_loss(out, batch)} if coverage else {}),
        "color": color_loss(out, batch),
        "joints": out["joints"].square().mean(),
        "tilt": out["view"][:, ::2].square().mean(),  # elevation and roll
        "zoom": out["position"][:, 2].square().mean(),
        "deformation": out["offsets"].square().mean(),
    }
    # These two are optional fields of `Batch`: the data says whether there is anything to compare with.
    if "features" in batch:
        terms["features"] = feature_loss(out, batch)
    if "flow" in batch:
        terms["flow"] = flow_loss(out, batch, window)
    if window > 1:
        terms["smoothness"] = smoothness_loss(out, window)
    return terms


def scored_terms(out: Outputs, batch: Batch, unit_features: bool) -> Tensors:
    """With scored hypotheses: the image terms again, with each frame's weight, and the error of the rendered score."""
    errors = {
        "mask": mask_loss(out, batch, per_frame=True),
        "distance": distance_loss(out, batch, per_frame=True),
        "color": color_loss(out, batch, per_frame=True),
        "features": feature_loss(out, batch, per_frame=True),
    }
    scales = SCORE_WEIGHTS | ({} if unit_features else {"features": SCORE_WEIGHTS["features"] * UNIT_VARIANCE})
    expected = torch.stack([scales[name] * error.detach() for name, error in errors.items()]).sum(0)
    terms = {name: (out["chosen_weight"] * error).mean() for name, error in errors.items()}
    return terms | {"hypothesis": F.mse_loss(out["chosen_score"], expected)}


def weights_at(stage: Stage, weights: Mapping[str, float]) -> dict[str, float]:
    """The script's `LossConfig`, as it applies in a stage."""
    now = dict(weights)
    if stage.late_features:
        now["features"] = weights["late_features"]
    if not stage.joint_prior:
        now["joints"] = 0.0
    return now


def weighted_sum(terms: Tensors, weights: Mapping[str, float]) -> Tensor:
    return torch.stack([weights[name] * term for name, term in terms.items()]).sum()


def stage_behind(out: Extras) -> Stage:
    """The stage that gave these outputs, as far as the losses go, for callers that have not kept it."""
    return Stage(
        estimate="scores" in out,
        search="best_hypothesis" in out,
        scored="chosen_score" in out,
        correct="correction" in out,
        keep_apart="leg_gaps" in out,
        seed=(0, 0) if "slope" in out else None,
        rehearse="rehearsed_view" in out,
        random_view="random_alpha" in out,
    )


def mask_loss(out: Rendering, batch: Batch, per_frame: bool = False) -> Tensor:
    """Squared error of the silhouette. Pixels outside the frame are unknown, not background."""
    return _mean((out["alpha"] - batch["mask"]).square() * batch["valid"], per_frame)


def distance_loss(out: Rendering, batch: Batch, per_frame: bool = False) -> Tensor:
    """Wrong pixels, each weighted by its distance from the true outline in crop sides."""
    return _mean((out["alpha"] - batch["mask"]).abs() * batch["distance"] * batch["valid"], per_frame)


def coverage_loss(out: Rendering, batch: Batch) -> Tensor:
    """The squared distance from each uncovered pixel of the mask to the nearest part of the body.

    The outline's gradient reaches one pixel. This term reaches a leg that is a whole stride away, and it moves the
    legs only: the shape would answer with a web between them, and the camera by coming closer.
    """
    frame, row, column = ((batch["mask"] > 0.5) & (out["alpha"] == 0)).nonzero().T
    pixels = (torch.stack([column, row], 1) + 0.5) / out["alpha"].shape[-1]
    markers = out["markers"]
    with torch.no_grad():
        x, y = (take(axis.contiguous(), frame) for axis in markers.unbind(2))
        nearest = ((x - pixels[:, :1]).square() + (y - pixels[:, 1:]).square()).argmin(1)
    gaps = take(markers.flatten(0, 1), frame * markers.shape[1] + nearest) - pixels
    return gaps.square().sum() / out["alpha"].numel()


def color_loss(out: Rendering, batch: Batch, per_frame: bool = False) -> Tensor:
    """Absolute colour error where both masks agree; and where they do not, if the empty background is known."""
    loss = _mean_on_overlap((out["colors"] - _under_pixels(batch["image"], out)).abs(), out, batch, per_frame)
    if "background" in batch:
        changed = (batch["image"] - batch["background"]).abs().mean(1) * batch["has_background"][:, None, None]
        loss = loss + _mean((1 - out["alpha"]) * changed * batch["mask"], per_frame)
    return loss


def feature_loss(out: Rendering, batch: Batch, per_frame: bool = False) -> Tensor:
    """The feature field sees no frame's code, so only a consistent correspondence between frames can lower this."""
    errors = (out["features"] - _under_pixels(batch["features"], out)).square()
    return _mean_on_overlap(errors, out, batch, per_frame)


def flow_loss(out: Rendering, batch: Batch, window: int) -> Tensor:
    """Squared error of each pixel's motion to the next frame, in units where the crop spans 2."""
    screen = out["screen"][..., :2] * (2 / out["alpha"].shape[-1])
    frame = out["pixel"] // out["alpha"][0].numel()
    motion = (screen.roll(-1, 0) - screen).flatten(0, 1)
    motion = (take(motion, out["corners"] + frame[:, None] * screen.shape[1]) * out["barycentrics"][..., None]).sum(1)
    usable = batch["has_flow"] * F.pad(_same_hypothesis(out, window), (0, 1)).flatten()
    error = (motion - _under_pixels(batch["flow"], out)).square() * take(usable, frame)[:, None]
    return _mean_on_overlap(error, out, batch)


def smoothness_loss(out: Rendering, window: int) -> Tensor:
    """Change of viewpoint from frame to frame, and of the joints' speed (of their angles, in a window of two)."""
    rigid = torch.cat([rotation_matrices(out["view"]).flatten(1), out["position"] / POSITION_UNIT], 1)
    rigid = rigid.unflatten(0, (-1, window))
    joints = out["joints"].unflatten(0, (-1, window)).diff(n=min(2, window - 1), dim=1)
    return (rigid.diff(dim=1).square().mean(2) * _same_hypothesis(out, window)).mean() + joints.square().mean()


def hypothesis_loss(out: Outputs, stage: Stage | None = None) -> Tensor:
    """The scores learn which hypothesis the search found best; the continuous azimuth follows the rendered one."""
    azimuth = out["view"][:, 1].detach()
    loss = F.mse_loss(out["heading"], torch.stack([azimuth.sin(), azimuth.cos()], 1))
    if (stage or stage_behind(out)).search:
        loss = loss + F.cross_entropy(out["scores"], out["best_hypothesis"])
    return loss


def facing_loss(out: Rendering, batch: Batch) -> Tensor:
    """The animal should point to the side where its front is seen, and the more so the clearer that is."""
    if "facing" not in batch:  # nothing told where this species has its front
        return out["view"].new_zeros(())
    shortfall = SIDE_ON * batch["facing"].abs() - batch["facing"].sign() * out["view"][:, 1].sin()
    return (batch["facing"].abs() * shortfall.clamp(min=0).square()).mean()


def crossing_loss(out: Outputs) -> Tensor:
    """Legs should swing along the body and stay on their own sides, so that neither passes through the other."""
    sideways = out["joints"][:, 2 * SPINE_BONES :, 1:].square().mean()
    return sideways + (LEG_GAP - out["leg_gaps"]).clamp(min=0).square().mean()


def practice_terms(out: Outputs, stage: Stage) -> Tensors:
    """The errors on the model's own pictures, and the corrector's lesson to the encoder, as far as they have begun."""
    terms = {}
    if stage.rehearse:
        terms["rehearsed_view"] = out["rehearsed_view"].square().mean()
        terms["rehearsed_legs"] = out["rehearsed_legs"].square().mean()
    if "rehearsed_shifts" in out:
        terms["rehearsed_shifts"] = out["rehearsed_shifts"].abs().mean()
    if "correction" in out:
        terms["correction"] = out["correction"].square().mean()
    return terms


def _same_hypothesis(out: Rendering, window: int) -> Tensor:
    """[windows, window - 1]: 0 where the azimuth jumps by over 45 degrees, which is a change of mind, not motion."""
    return (out["view"][:, 1].detach().view(-1, window).diff(dim=1).cos() > SAME_VIEW_COSINE).float()


def _under_pixels(images: Tensor, out: Rendering) -> Tensor:
    return take(images.permute(0, 2, 3, 1).flatten(0, 2), out["pixel"])


def _mean(errors: Tensor, per_frame: bool) -> Tensor:
    return errors.mean((1, 2)) if per_frame else errors.mean()


def _mean_on_overlap(errors: Tensor, out: Rendering, batch: Batch, per_frame: bool = False) -> Tensor:
    """The mean over all pixels of errors [P, C], counted where the animal fills the pixel."""
    counts = batch.get("overlap", batch["mask"])
    errors = errors.mean(1) * (take(counts.flatten(), out["pixel"]) > FILLED)
    if not per_frame:
        return errors.sum() / counts.numel()
    return errors.new_zeros(counts.numel()).index_copy(0, out["pixel"], errors).view(len(counts), -1).mean(1)
