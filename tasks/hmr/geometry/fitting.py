"""Fits bodies to 2D keypoints by damped Gauss-Newton steps.

Every term is a residual in deviations, with its derivatives by a step: a small turn of each joint in its own frame,
then the betas, then the camera. Nothing is summed over people, and no step is accepted or refused, so a person's fit
depends on nobody else and the host never waits for a GPU.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.hmr.geometry.body import BETAS, Body
from tasks.hmr.geometry.camera import project
from tasks.hmr.geometry.guide import ERRORS
from tasks.hmr.geometry.joints import COCO, GUIDE, JOINTS, MIRRORED_GUIDE, PARENTS, SKELETON, pick
from tasks.hmr.geometry.limits import excess
from tasks.hmr.geometry.poses import PosePrior
from tasks.vision.devices import constant
from tasks.vision.rotations import axis_angle_to_matrix, matrix_to_6d, matrix_to_axis_angle

STEP = (3 * len(SKELETON), BETAS, 3)
DAMPING = 10.0  # added to the curvature, which keeps a step to a few tenths of a radian

# How far a keypoint is expected to lie from its joint.
TOLERANCES = np.array([ERRORS[name.split("_")[-1]][0] for name in COCO])  # COCO's: least at the eyes, most at the hips
PLACING = 0.4  # metres for each unit of tolerance: even a label is not where the body model has that joint
NEAR = 0.1  # a confidence is the chance that the keypoint is within this share of the person's size
REUSE = 1.4  # widens a doubtful keypoint's error, since the network has already weighed the same keypoint
TAILS = 4.0  # Student's degrees of freedom. With so few, a stray keypoint hardly pulls.
SWAPS = 0.3  # share of the wrong keypoints that are on the joint of the other side
SLACK, TIGHTENING = 0.08, 0.6  # a further deviation, over the person's size, and what each step keeps of it

# How far the fit is expected to move from its start.
POSE_DRIFT = 0.9  # in deviations of the pose prior
JOINT_DRIFT = 0.2  # metres
TURN_DRIFT = 0.3  # radians, of the whole body
SHAPE_DRIFT = 0.5  # of each beta
CAMERA_DRIFT = (0.3, 0.3, 0.1)  # crop units in x and y, and the logarithm of the scale

PRIOR_WEIGHT = 0.25  # under 1, as the start holds the prior too
LIMIT_GIVE = 0.1  # radians past a joint's limit that count as one deviation; twice as far counts as four

Term = tuple[Tensor, Tensor]  # residuals (B, N) and their derivatives (B, N, sum(STEP))


class Estimate(NamedTuple):
    rotations: Tensor  # (B, 24, 3, 3)
    betas: Tensor  # (B, 10)
    camera: Tensor  # (B, 3) as camera.py has it


def _carried() -> np.ndarray:
    """(30, 24): 1 where a point is that joint, or hangs from it. The landmarks hang from the head."""
    carried = np.eye(len(JOINTS), len(SKELETON))
    parents = [*PARENTS, *[SKELETON.index("head")] * (len(JOINTS) - len(SKELETON))]
    for point in range(1, len(JOINTS)):
        carried[point] += carried[parents[point]]
    return carried


CARRIED = _carried()[GUIDE]


@torch.no_grad()
def fit(
    body: Body, prior: PosePrior, start: Estimate, keypoints: Tensor, focal: Tensor, size: Tensor, steps: int
) -> Estimate:
    """Bodies near `start` that project onto `keypoints` (B, 17, 3: x, y, confidence). `size` is the box's long side."""
    with torch.autocast(focal.device.type, enabled=False):
        estimate = start = Estimate(*(part.float() for part in start))
        start_points = pick(body.joints(start.rotations, start.betas), GUIDE)
        variance = _keypoint_variance(keypoints[..., 2], size, start.camera)
        for step in range(steps):
            points, slopes = _points(body, estimate)
            # Without slack at first, a limb that starts far off would take its keypoint for a stray one.
            slack = SLACK * TIGHTENING**step * size[:, None]
            terms = [
                _keypoint_term(points, slopes, estimate.camera, focal, keypoints, variance + slack.square()),
                _joint_term(points, slopes, start_points),
                _pose_term(estimate.rotations, start.rotations, prior),
                _limit_term(estimate.rotations),
                _drift_term(estimate, start),
            ]
            estimate = _moved(estimate, _best_step(terms))
    return estimate


def _keypoint_variance(confidence: Tensor, size: Tensor, camera: Tensor) -> Tensor:
    """(B, 17) the square of each keypoint's scale of error, in crop units."""
    placing = PLACING * constant(TOLERANCES, size) * camera[:, 2:].exp()
    radius = REUSE * NEAR * size[:, None] * constant(np.sqrt(TOLERANCES / np.median(TOLERANCES)), size)
    # In the plane, Student's errors of scale s lie within r with the chance 1 - (1 + r^2 / (TAILS s^2))^(-TAILS / 2).
    outside = (1 - confidence.clamp(1e-3, 1)) ** (2 / TAILS)
    return placing.square() + radius.square() * outside / (TAILS * (1 - outside))


def _points(body: Body, estimate: Estimate) -> tuple[Tensor, Tensor]:
    """COCO's points (B, 17, 3) on the body, and their derivatives (B, 17, 3, sum(STEP)), as if the head were rigid."""
    rotations, betas, _ = estimate
    joints = body.joints(rotations, betas)
    turns, _ = body.chain(rotations, torch.zeros_like(rotations[..., 0]))
    points, carried = pick(joints, GUIDE), constant(CARRIED, joints)

    # A turn swings all that hangs from a joint about one of its axes. A beta lengthens the bones on the way.
    levers = (points[:, :, None] - joints[:, None, : len(SKELETON)]) * carried[..., None]  # (B, 17, 24, 3)
    by_turn = torch.linalg.cross(turns.mT[:, None], levers[..., None, :]).flatten(2, 3).mT
    bones = body.joint_offsets - body.joint_offsets.index_select(1, body.parents)
    turned_bones = turns.index_select(1, body.parents) @ bones.permute(1, 2, 0)  # (B, 24, 3, BETAS)
    by_shape = (carried @ turned_bones.flatten(2)).unflatten(2, (3, BETAS))
    return points, F.pad(torch.cat([by_turn, by_shape], -1), (0, STEP[2]))


def _projected(points: Tensor, slopes: Tensor, camera: Tensor, focal: Tensor) -> tuple[Tensor, Tensor]:
    """`project` (B, 17, 2), and its derivatives (B, 17, 2, sum(STEP))."""
    seen, scale = project(points, camera, focal), camera[:, None, 2:].exp()
    rays, slopes = seen / focal[:, None, None], slopes[..., : -STEP[2]]
    by_body = scale[..., None] * (slopes[..., :2, :] - rays[..., None] * slopes[..., 2:, :])
    by_shift = torch.eye(2, device=seen.device).expand(*seen.shape, 2)
    by_zoom = scale * (points[..., :2] - rays * points[..., 2:])
    relative_depth = (1 + scale * points[..., 2:] / focal[:, None, None]).clamp(min=0.1)
    return seen, torch.cat([by_body, by_shift, by_zoom[..., None]], -1) / relative_depth[..., None]


def _keypoint_term(
    points: Tensor, slopes: Tensor, camera: Tensor, focal: Tensor, keypoints: Tensor, variance: Tensor
) -> Term:
    """Each keypoint pulls its joint, and the other side's as far as it seems to be on that one."""
    seen, derivatives = _projected(points, slopes, camera, focal)
    targets, confidence = keypoints[..., :2], keypoints[..., 2]
    from_own = TAILS * variance + (seen - targets).square().sum(-1)
    from_other = TAILS * variance + (pick(seen, MIRRORED_GUIDE) - targets).square().sum(-1)
    swap_odds = SWAPS * (1 - confidence) * (from_own / from_other) ** (TAILS / 2 + 1)

    # These are the weights under which least squares descends Student's likelihood.
    share = (confidence > 0) * (TAILS + 2) / (1 + swap_odds)
    own = (share / from_own)[..., None]
    other = pick(share * swap_odds / from_other, MIRRORED_GUIDE)[..., None]
    pull = own * (seen - targets) + other * (seen - pick(targets, MIRRORED_GUIDE))
    weight = (own + other).sqrt()
    return (pull / weight.clamp(min=1e-6)).flatten(1), (derivatives * weight[..., None]).flatten(1, 2)


def _joint_term(points: Tensor, slopes: Tensor, start_points: Tensor) -> Term:
    """Keeps the limbs' joints near their start in 3D, since keypoints do not show depth."""
    limbs = slice(COCO.index("left_shoulder"), None)
    return (points - start_points)[:, limbs].flatten(1) / JOINT_DRIFT, slopes[:, limbs].flatten(1, 2) / JOINT_DRIFT


def _pose_term(rotations: Tensor, start: Tensor, prior: PosePrior) -> Term:
    """The prior, and the pull to the start in the prior's measure, so that joints give way as they do in people."""
    weight = POSE_DRIFT**-2 + PRIOR_WEIGHT
    target = matrix_to_6d(start[:, 1:]).flatten(1).lerp(prior.mean, PRIOR_WEIGHT / weight)
    whitening = prior.whitening * weight**0.5
    x, y, z = rotations[:, 1:].unbind(-1)
    zero = torch.zeros_like(x)
    by_turn = torch.cat([torch.stack([zero, -z, y], -1), torch.stack([z, zero, -x], -1)], -2)  # (B, 23, 6, 3)
    derivatives = torch.einsum("njs,bjsa->bnja", whitening.unflatten(1, (-1, 6)), by_turn).flatten(2)
    return (matrix_to_6d(rotations[:, 1:]).flatten(1) - target) @ whitening.T, F.pad(derivatives, (3, sum(STEP[1:])))


def _limit_term(rotations: Tensor) -> Term:
    """The residual is the square of the excess, so that steps do not chatter at a limit."""
    angles = matrix_to_axis_angle(rotations[:, 1:])
    past = excess(angles) / LIMIT_GIVE
    axes = torch.eye(3, device=angles.device)
    cross = torch.linalg.cross(axes[None, None], angles[..., None, :])
    by_turn = axes + cross / 2 + cross @ cross / 12  # of an axis-angle, to the second order
    by_turn = by_turn * (2 * past.abs() / LIMIT_GIVE)[..., None]
    own_joint = torch.eye(angles.shape[1], device=angles.device)[:, None, :, None]
    derivatives = (by_turn[..., None, :] * own_joint).flatten(3).flatten(1, 2)
    return (past * past.abs()).flatten(1), F.pad(derivatives, (3, sum(STEP[1:])))


def _drift_term(estimate: Estimate, start: Estimate) -> Term:
    """Keeps the whole body's turn, its shape and the camera near their start."""
    turn = matrix_to_axis_angle(start.rotations[:, 0].mT @ estimate.rotations[:, 0])
    drift = torch.cat([turn, estimate.betas - start.betas, estimate.camera - start.camera], 1)
    deviations = constant([*[TURN_DRIFT] * 3, *[SHAPE_DRIFT] * BETAS, *CAMERA_DRIFT], drift)
    unit = torch.eye(sum(STEP), device=drift.device)
    derivatives = torch.cat([unit[:3], unit[STEP[0] :]]) / deviations[:, None]
    return drift / deviations, derivatives.expand(len(drift), -1, -1)


def _best_step(terms: list[Term]) -> Tensor:
    residuals, derivatives = (torch.cat(parts, 1) for parts in zip(*terms, strict=True))
    curvature = derivatives.mT @ derivatives + DAMPING * torch.eye(sum(STEP), device=residuals.device)
    # Unlike `solve`, this does not read back whether it failed. The damping makes sure that it does not.
    return -torch.linalg.solve_ex(curvature, derivatives.mT @ residuals[..., None]).result[..., 0]


def _moved(estimate: Estimate, step: Tensor) -> Estimate:
    turns, betas, camera = step.split(STEP, 1)
    rotations = estimate.rotations @ axis_angle_to_matrix(turns.unflatten(1, (-1, 3)))
    return Estimate(rotations, estimate.betas + betas, estimate.camera + camera)
