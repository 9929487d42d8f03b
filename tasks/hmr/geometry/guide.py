"""The guide: the 2D pose that tells the model whom to reconstruct. (B, 17, 3) of x, y in the crop and 1 if given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from common import UserError
from tasks.hmr.geometry.camera import MARGIN
from tasks.hmr.geometry.draws import Draws
from tasks.hmr.geometry.joints import COCO, MIRRORED_GUIDE, pick
from tasks.vision.devices import constant

# COCO's tolerance of each joint, and how often a detector jitters, misses, takes the other side or another person.
ERRORS = {
    "nose": (0.026, 0.10, 0.02, 0.00, 0.01),
    "eye": (0.025, 0.10, 0.02, 0.01, 0.01),
    "ear": (0.035, 0.15, 0.02, 0.01, 0.01),
    "shoulder": (0.079, 0.15, 0.05, 0.03, 0.06),
    "elbow": (0.072, 0.15, 0.10, 0.03, 0.06),
    "wrist": (0.062, 0.15, 0.10, 0.03, 0.06),
    "hip": (0.107, 0.20, 0.10, 0.06, 0.03),
    "knee": (0.087, 0.20, 0.10, 0.06, 0.03),
    "ankle": (0.089, 0.10, 0.05, 0.06, 0.03),
}
# PoseFix's own rates rise as fewer joints are labelled: jitter with up to 10 joints and with more, misses with up to
# 5, up to 10 and more, the other side, and another person with up to 10 joints and with more.
POSEFIX_RATES = {
    "nose": (0.15, 0.10, 0.15, 0.10, 0.02, 0.00, 0.02, 0.01),
    "eye": (0.20, 0.15, 0.15, 0.10, 0.02, 0.01, 0.02, 0.01),
    "ear": (0.20, 0.15, 0.15, 0.10, 0.02, 0.01, 0.02, 0.01),
    "shoulder": (0.20, 0.15, 0.20, 0.13, 0.05, 0.03, 0.15, 0.06),
    "elbow": (0.20, 0.15, 0.25, 0.15, 0.10, 0.03, 0.15, 0.06),
    "wrist": (0.20, 0.15, 0.25, 0.15, 0.10, 0.03, 0.15, 0.06),
    "hip": (0.25, 0.20, 0.25, 0.15, 0.10, 0.06, 0.10, 0.03),
    "knee": (0.15, 0.10, 0.25, 0.15, 0.10, 0.06, 0.10, 0.03),
    "ankle": (0.15, 0.10, 0.20, 0.13, 0.05, 0.06, 0.10, 0.03),
}
CLEAN = 0.35  # share of the training guides that carry no noise
DROPPED = 0.1  # share of the joints that a detector does not report
FACELESS = 0.1  # share of the training guides that lose the nose, eyes and ears
HEATMAP_SIGMA = 2.5 / 64  # as a share of the crop's side
MIN_SIGMA_CELLS = 0.7  # a narrower peak could fall between the cells of a coarse map
PERSON_IN_BOX = 0.53  # share of its box that a person covers, as CrowdPose assumes

# The pose finder's confidence is the chance that a keypoint is in view, and this near: a tenth of the box's side.
FOUND_WITHIN = 0.1 * 2 / MARGIN
MIN_CONFIDENCE = 0.1
# For its imitation: the usual log-odds of each joint, and of one that is not in view.
FINDER_ODDS = {
    "nose": (1.2,),
    "eye": (1.2,),
    "ear": (0.3,),
    "shoulder": (0.7,),
    "elbow": (0.0,),
    "wrist": (-0.2,),
    "hip": (0.0,),
    "knee": (0.0,),
    "ankle": (0.0,),
}
UNSEEN_ODDS = -4.0
# A real finder's misses mostly make another human pose, which nothing in the keypoints betrays. Only the rest are
# imitated: errors as large as the confidences say, but each on its own, would teach a network to ignore right answers.
COHERENT_ODDS = 2.5
OTHER_SIDE = 0.35  # share of its misses that are on the same joint of the other side
MOST_MISSED = 0.8  # in crop units


@dataclass
class GuideNoise:
    """What becomes of the labelled keypoints that guide a training sample."""

    clean: float = CLEAN
    """Share of the guides that carry no errors."""
    faceless: float = FACELESS
    """Share of the guides that lose the nose, eyes and ears."""
    errors: Literal["mild", "posefix"] = "mild"
    """`posefix` is JOTR's: larger errors, and more of them where few joints are labelled."""

    def validate(self) -> None:
        for name in ("clean", "faceless"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"--guide_noise.{name} is a share, from 0 to 1.")


def _by_joint(table: Mapping[str, tuple[float, ...]], like: Tensor) -> Tensor:
    """(columns, 17) of a table by body part."""
    return constant([table[name.split("_")[-1]] for name in COCO], like).T


def _posefix_rates(guide: Tensor) -> Tensor:
    """(B, 4, 17): how often each joint jitters, is missed, takes the other side, or takes another person."""
    rates, labelled = _by_joint(POSEFIX_RATES, guide), (guide[..., 2] > 0).sum(1, keepdim=True)
    few, very_few = labelled <= 10, labelled <= 5
    jitter = torch.where(few, rates[0], rates[1])
    miss = torch.where(very_few, rates[2], torch.where(few, rates[3], rates[4]))
    return torch.stack([jitter, miss, rates[5].expand_as(miss), torch.where(few, rates[6], rates[7])], 1)


def corrupt(guide: Tensor, neighbour: Tensor, box: Tensor, dice: Draws, posefix: bool = False) -> Tensor:
    """Give true keypoints a detector's errors (after PoseFix). `box` (B, 2) is the person's width and height."""
    table = _by_joint(ERRORS, guide)
    tolerances, rates = table[0], _posefix_rates(guide) if posefix else table[1:]
    kind = torch.sum(dice.uniform(0, 1, len(COCO), 1) > rates.cumsum(-2).mT, -1)
    jitter, miss, flip, swap = (kind == number for number in range(4))
    other_side = pick(guide, MIRRORED_GUIDE)
    flip, swap = flip & (other_side[..., 2] > 0), swap & (neighbour[..., 2] > 0)
    points = torch.where(flip[..., None], other_side[..., :2], guide[..., :2])
    points = torch.where(swap[..., None], neighbour[..., :2], points)

    # A joint's similarity to the truth (OKS) is exp(-e^2 / 2); these errors e mark 1, 0.85, 0.5 and 0.1.
    low, high = 0.57 * jitter + 1.18 * miss, 0.57 + 0.61 * jitter + 1.58 * miss
    if posefix:
        high = high + 0.61 * (flip | swap)
    person_size = ((1 if posefix else PERSON_IN_BOX) * box.prod(1, keepdim=True)).sqrt()
    distance = dice.uniform(low, high, len(COCO)) * 2 * tolerances * person_size
    angle = dice.uniform(0, 2 * torch.pi, len(COCO))
    points = points + distance[..., None] * torch.stack([angle.cos(), angle.sin()], -1)
    given = guide[..., 2] * ~dice.chance(DROPPED, len(COCO))
    return F.pad(points, (0, 1), value=1) * given[..., None]


def imitate_finder(guide: Tensor, dice: Draws) -> Tensor:
    """True keypoints as the pose finder gives them for new people: the lower its confidence, the further off.

    The finder's own answers cannot teach how far to trust it, since it knows the training people by heart.
    """
    labelled, other_side = guide[..., 2] > 0, pick(guide, MIRRORED_GUIDE)
    usual = torch.where(labelled, _by_joint(FINDER_ODDS, guide)[0], UNSEEN_ODDS)
    odds = usual + dice.normal(0.9, 1) + dice.normal(0.9, len(COCO))  # some people are hard, and some joints
    # Log-logistic, so that it is under FOUND_WITHIN with the chance sigmoid(odds + COHERENT_ODDS).
    distance = FOUND_WITHIN * ((dice.uniform(0, 1, len(COCO)).logit(1e-4) - odds - COHERENT_ODDS) / 2).exp()
    takes_other = (distance > FOUND_WITHIN) & dice.chance(OTHER_SIDE, len(COCO)) | ~labelled
    takes_other &= other_side[..., 2] > 0
    points = torch.where(takes_other[..., None], other_side[..., :2], guide[..., :2])
    distance = torch.where(takes_other, FOUND_WITHIN / 3, distance.clamp(max=MOST_MISSED))
    angle = dice.uniform(0, 2 * torch.pi, len(COCO))
    points = points + distance[..., None] * torch.stack([angle.cos(), angle.sin()], -1)
    return without_doubtful(torch.cat([points.clamp(-1, 1), odds.sigmoid()[..., None]], -1))


def without_doubtful(found: Tensor) -> Tensor:
    """Zero those of a pose finder's keypoints (..., 3) that are most likely wrong or out of view."""
    return torch.where(found[..., 2:] >= MIN_CONFIDENCE, found, 0)


def is_blank(guide: Tensor) -> Tensor:
    """(B,): who has no keypoint at all."""
    return ~(guide[..., 2] > 0).any(1)


def thin_out(guide: Tensor, blank_share: float, dice: Draws, faceless_share: float = FACELESS) -> Tensor:
    """Blank some guides whole, as for a bare box, and the faces of others, as in CrowdPose and Human3.6M."""
    on_face = torch.arange(len(COCO), device=guide.device) < COCO.index("left_shoulder")
    blank = dice.chance(blank_share, 1)
    faceless = dice.chance(faceless_share, 1)
    return guide * ~(blank | (faceless & on_face))[..., None]


def midpoint(guide: Tensor, part: str) -> Tensor:
    """(B, 1, 3): the middle of a COCO pose's left and right `part`, or zeros unless both are given."""
    left = COCO.index(f"left_{part}")
    pair = guide[:, left : left + 2]
    return pair.mean(1, keepdim=True) * (pair[..., 2:] > 0).all(1, keepdim=True)


def with_midpoints(guide: Tensor) -> Tensor:
    """(B, 19, 3): the guide, and then a pelvis and a neck."""
    return torch.cat([guide, midpoint(guide, "hip"), midpoint(guide, "shoulder")], 1)


def within_crop(keypoints: Tensor) -> Tensor:
    """Zero the keypoints (..., 3) that are unlabelled or outside the crop."""
    inside = (keypoints[..., :2].abs() <= 1).all(-1, keepdim=True) & (keypoints[..., 2:] > 0)
    return torch.where(inside, keypoints, 0)


def heatmaps(guide: Tensor, size: int) -> Tensor:
    """(B, joints, size, size): a Gaussian of peak 1 on each given joint."""
    cells = (torch.arange(size, device=guide.device) + 0.5) * 2 / size - 1
    sigma = max(HEATMAP_SIGMA, MIN_SIGMA_CELLS / size) * 2
    # The clamp keeps the far tails from becoming denormal numbers, which are slow on CPUs.
    exponents = (-0.5 * ((cells - guide[..., :2, None]) / sigma).square()).clamp(min=-20)
    across, down = exponents.exp().unbind(2)
    return guide[..., 2, None, None] * down[..., :, None] * across[..., None, :]
