"""Plausible poses made from ranges of anatomical angles, and a Gaussian prior over poses."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tasks.hmr.geometry.joints import MIRRORED, SKELETON
from tasks.vision.rotations import euler_to_matrix, matrix_to_6d

Ranges = list[tuple[int, int]]

# Each entry is (how common, ranges in degrees). Positive is forwards or outwards.
POSTURES = {
    #               pelvis tilt, spine bend, hip flexion, hip spread, knee flexion, stride
    "stand": (0.33, [(-5, 8), (-8, 15), (-8, 18), (-3, 12), (0, 25), (0, 8)]),
    "stride": (0.25, [(-3, 15), (-5, 18), (0, 30), (-4, 12), (0, 70), (5, 35)]),
    "sit": (0.17, [(-25, 10), (0, 35), (55, 95), (-3, 22), (45, 115), (0, 8)]),
    "crouch": (0.11, [(10, 40), (0, 30), (45, 115), (0, 28), (45, 135), (0, 15)]),
    "bend": (0.08, [(15, 55), (5, 40), (25, 70), (0, 20), (5, 50), (0, 18)]),
    "floor": (0.04, [(-30, 0), (5, 40), (60, 105), (0, 45), (0, 135), (0, 10)]),
    "lie": (0.02, [(-95, -55), (0, 25), (0, 45), (-3, 20), (0, 80), (0, 12)]),
}
GESTURES = {
    #              shoulder flexion, spread, twist, elbow flexion
    "hang": (0.32, [(-28, 25), (3, 22), (-45, 10), (5, 50)]),
    "hold": (0.34, [(-22, 50), (3, 35), (-75, 20), (50, 140)]),
    "reach": (0.15, [(20, 105), (-10, 45), (-55, 25), (0, 80)]),
    "spread": (0.13, [(-35, 40), (25, 100), (-75, 70), (0, 115)]),
    "raise": (0.06, [(95, 165), (0, 45), (-60, 10), (0, 120)]),
}


class Angles(NamedTuple):
    """Poses in degrees: (count,) for the trunk, and (2, count) for the left and right limbs."""

    tilt: np.ndarray  # of the whole body, forwards
    bend: np.ndarray  # of the spine, forwards
    hip: np.ndarray  # the thigh, forwards
    spread: np.ndarray  # the thigh, outwards
    knee: np.ndarray
    flexion: np.ndarray  # the upper arm, forwards
    lift: np.ndarray  # the upper arm, outwards
    twist: np.ndarray  # the upper arm about itself, outwards
    elbow: np.ndarray
    stride: np.ndarray | float = 0.0  # the thigh forwards, and the arm of that side back
    turn_out: np.ndarray | float = 0.0  # the thigh about itself
    toes: np.ndarray | float = 0.0  # pointed
    roll: np.ndarray | float = 0.0  # of the whole body, to its right
    spin: np.ndarray | float = 0.0  # of the whole body about its own length
    lean: np.ndarray | float = 0.0  # of the spine, to the right
    wring: np.ndarray | float = 0.0  # of the spine about itself


def mirror_rotations(rotations: np.ndarray) -> np.ndarray:
    """The pose (..., 24, 3, 3) as a mirror across x shows it."""
    signs = np.array([[1, -1, -1], [-1, 1, 1], [-1, 1, 1]], rotations.dtype)
    return rotations[..., MIRRORED[: len(SKELETON)], :, :] * signs


def generate_poses(count: int, rng: np.random.Generator) -> np.ndarray:
    """Rotations (count, 24, 3, 3) of people who stand, walk, sit, crouch or lie, facing +z with y up."""

    def draw(table: dict[str, tuple[float, Ranges]], same_kind: float) -> np.ndarray:
        shares, ranges = zip(*table.values(), strict=True)
        kinds = rng.choice(len(table), (2, count), p=shares)
        kinds[1] = np.where(rng.random(count) < same_kind, kinds[0], kinds[1])
        return draw_angles(np.array(ranges)[kinds], rng)

    tilt, bend, hip, spread, knee, stride = draw(POSTURES, same_kind=1.0)
    flexion, lift, twist, elbow = draw(GESTURES, same_kind=0.6)
    stride = stride[0] * rng.choice([-1, 1], count) * [[1], [-1]]
    return articulate(Angles(tilt[0], bend[0], hip, spread, knee, flexion, lift, twist, elbow, stride), rng)


def draw_angles(ranges: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Angles (A, 2 sides, count) within `ranges` (2 sides, count, A, 2). The sides are alike to a varying degree."""
    low, high = ranges.transpose(3, 2, 0, 1)
    position = rng.random(low.shape)
    position[:, 1] += rng.random(ranges.shape[1]) * (position[:, 0] - position[:, 1])
    return low + position * (high - low)


def articulate(angles: Angles, rng: np.random.Generator) -> np.ndarray:
    """Rotations (count, 24, 3, 3) with these angles. The collars, wrists, ankles and neck follow them loosely."""
    count = len(angles.tilt)

    def turn(order: str, *degrees: np.ndarray | float) -> np.ndarray:
        radians = np.radians(np.stack(np.broadcast_arrays(*degrees), -1))
        return euler_to_matrix(torch.from_numpy(radians), order).numpy()

    def wobble(degrees: float) -> np.ndarray:
        return rng.normal(0, degrees, (2, count))

    collar = turn("z", 0.15 * (angles.lift + 0.6 * angles.flexion - 50) + wobble(3))
    turn_out = 5 + 0.5 * angles.spread + wobble(8) + angles.turn_out
    left_side = {
        "hip": turn("xzy", -angles.hip - angles.stride, angles.spread, turn_out),
        "knee": turn("x", angles.knee),
        "ankle": turn("xy", wobble(9) - 0.1 * angles.knee + angles.toes, wobble(6)),
        "collar": collar,
        "shoulder": collar.mT @ turn("xzyz", -angles.flexion + 0.5 * angles.stride, angles.lift, angles.twist, -90),
        "elbow": turn("y", -angles.elbow),
        "wrist": turn("xzy", wobble(15), wobble(12), wobble(6)),
    }
    sides = np.tile(np.eye(3), (2, count, len(SKELETON), 1, 1))
    for name, rotation in left_side.items():
        sides[:, :, SKELETON.index(f"left_{name}")] = rotation
    poses = sides[0] @ mirror_rotations(sides[1])

    spine = turn("xyz", angles.bend / 3, wobble(4)[0] + angles.wring / 3, wobble(2.5)[0] + angles.lean / 3)
    stoop = angles.tilt.clip(-30) + angles.bend
    neck = turn("yxz", wobble(13)[0], 3 - 0.2 * stoop + wobble(7)[0], wobble(3.5)[0])
    pelvis = turn("xzy", angles.tilt, wobble(4)[0] + angles.roll, angles.spin)
    trunk = {"pelvis": pelvis, "spine1": spine, "spine2": spine, "spine3": spine, "neck": neck, "head": neck}
    for name, rotation in trunk.items():
        poses[:, SKELETON.index(name)] = rotation
    return poses.astype(np.float32)


class PosePrior(nn.Module):
    """A Gaussian over the 6D rotations of the 23 body joints. It keeps people human where only 2D labels pull."""

    mean: Tensor  # (23 * 6,)
    whitening: Tensor  # (23 * 6, 23 * 6)

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", matrix_to_6d(torch.eye(3)).repeat(len(SKELETON) - 1))
        self.register_buffer("whitening", torch.eye(len(self.mean)))

    def fit(self, rotations: np.ndarray, floor: float = 0.05) -> None:
        """Fit poses (N, 24, 3, 3) and their mirror images. Every direction gets a deviation of at least `floor`."""
        both = torch.from_numpy(np.concatenate([rotations, mirror_rotations(rotations)])).double()
        values = matrix_to_6d(both[:, 1:]).flatten(1)
        covariance = values.T.cov() + floor**2 * torch.eye(len(self.mean))
        self.mean.copy_(values.mean(0))
        self.whitening.copy_(torch.linalg.cholesky(covariance).inverse())

    def forward(self, rotations: Tensor) -> Tensor:
        """Squared Mahalanobis distance per dimension, (B,): under 1 for ordinary poses."""
        return ((matrix_to_6d(rotations[:, 1:]).flatten(1) - self.mean) @ self.whitening.T).square().mean(1)
