"""From one person's bodies, estimated frame by frame, to a motion: one shape, and smooth turns, place and depth.

Everything is stated in seconds and metres, so frames may come at any rate, unevenly, or with gaps.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.poses import mirror_rotations
from tasks.hmr.predict.optional import scipy_module
from tasks.vision.rotations import continuous, matrix_to_quaternion, quaternion_to_matrix

FLIP_COST = 1.0  # metres of the joints' travel that turning an estimate round must save, for each second of it
GLITCH_SECONDS = 0.1  # to each side: the neighbours that a body is held against
GLITCH_METRES, GLITCH_RATIO = 0.1, 4.0  # a glitch is further from them than this, and so many times the usual
GAP_WEIGHT = 0.02  # of the straight line across a gap, which keeps a curve from swinging out there
TRUSTED_RATIO = 3.0  # a value counts less once it is further from the curve than so many times the usual
MIN_DEPTH = 0.1  # metres
CHUNK = 1024  # bodies posed at once


@dataclass
class Poses:
    """One person at T times, in the camera's frame, on the CPU."""

    seconds: np.ndarray  # (T,) rising
    rotations: Tensor  # (T, 24, 3, 3)
    betas: Tensor  # (T, 10)
    pelvis: Tensor  # (T, 3) metres

    def joints(self, body: Body) -> Tensor:
        """(T, 30, 3), from the pelvis."""
        device = body.template.device
        chunks = zip(self.rotations.split(CHUNK), self.betas.split(CHUNK), strict=True)
        return torch.cat([body.joints(turns.to(device), betas.to(device)).cpu() for turns, betas in chunks])


def smooth_motion(
    estimates: Poses, weights: np.ndarray, seconds: np.ndarray, body: Body, period: float, depth_period: float
) -> Poses:
    """The person at `seconds`, among which are the times of the `estimates`. `weights` say how sure each estimate is.

    A swing that takes `period` seconds is halved, quicker ones fade, and slower ones stay. 0 smooths nothing.
    """
    weights = weights / weights.mean()
    shape = (estimates.betas * estimates.betas.new_tensor(weights)[:, None]).mean(0)
    reshaped = Poses(estimates.seconds, estimates.rotations, shape.expand_as(estimates.betas), estimates.pelvis)
    own_joints, joints = estimates.joints(body), reshaped.joints(body)
    # A larger body must stand further away to look the same. The joints' centre moves more calmly than the pelvis.
    centres = (estimates.pelvis + own_joints.mean(1)) * (_extent(joints) / _extent(own_joints))[:, None]

    sound = np.ones(len(weights), bool)
    if period:
        reshaped.rotations = _undo_flips(reshaped, body)
        sound = ~_glitches(reshaped.joints(body).numpy(), estimates.seconds)
    curves = Curves(seconds, estimates.seconds[sound], weights[sound])

    quaternions = continuous(matrix_to_quaternion(reshaped.rotations[sound]))
    turns = torch.stack([curves.through(joint, period) for joint in quaternions.unbind(1)], 1)
    depths = centres[sound, 2:].clamp(min=MIN_DEPTH)
    rays = F.pad(curves.through(centres[sound, :2] / depths, period), (0, 1), value=1)
    centres = rays * curves.through(depths.log(), depth_period).exp()
    motion = Poses(seconds, quaternion_to_matrix(turns), shape.expand(len(seconds), -1), centres)
    motion.pelvis = centres - motion.joints(body).mean(1)
    return motion


def resample(poses: Poses, seconds: np.ndarray) -> Poses:
    """A motion of one shape at other times, by straight lines between its own."""
    quaternions = continuous(matrix_to_quaternion(poses.rotations)).flatten(1)
    turns, pelvis = (_interpolate(seconds, poses.seconds, values.numpy()) for values in (quaternions, poses.pelvis))
    rotations = quaternion_to_matrix(torch.from_numpy(turns).float().unflatten(1, (-1, 4)))
    return Poses(seconds, rotations, poses.betas[:1].expand(len(seconds), -1), torch.from_numpy(pelvis).float())


def _interpolate(seconds: np.ndarray, known_seconds: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(seconds, known_seconds, column) for column in values.T], 1)


def _extent(joints: Tensor) -> Tensor:
    return (joints - joints.mean(1, keepdim=True)).norm(dim=-1).mean(1)


def flipped(rotations: Tensor, pelvis: Tensor) -> Tensor:
    """The pose with the same outline that faces the other way: mirrored along the line of sight, left for right."""
    sight = F.normalize(pelvis, dim=-1)
    mirror = torch.eye(3) - 2 * sight[:, :, None] * sight[:, None, :]
    result = torch.from_numpy(mirror_rotations(rotations.numpy()))
    result[:, 0] = mirror * torch.tensor([-1.0, 1, 1]) @ result[:, 0]
    return result


def _undo_flips(poses: Poses, body: Body) -> Tensor:
    """Turn round the estimates that mistake front for back, so that the joints travel least (by Viterbi)."""
    other = Poses(poses.seconds, flipped(poses.rotations, poses.pelvis), poses.betas, poses.pelvis)
    joints = np.stack([poses.joints(body).numpy(), other.joints(body).numpy()], 1)  # (T, 2, 30, 3)
    travel = np.linalg.norm(joints[:-1, :, None] - joints[1:, None], axis=-1).mean(-1)  # (T - 1, from, to)
    steps = np.diff(poses.seconds)
    if not len(steps):
        return poses.rotations
    prices = np.array([0, FLIP_COST * np.median(steps)])
    totals, sources = prices, []
    for step, distances in zip(steps, travel, strict=True):
        trust = min(1, 1.5 * np.median(steps) / step) if step > GLITCH_SECONDS else 1  # over a gap, people do turn
        options = totals[:, None] + trust * distances
        sources.append(options.argmin(0))
        totals = options.min(0) + prices
    choices = [totals.argmin()]
    for source in reversed(sources):
        choices.append(source[choices[-1]])
    is_flipped = torch.tensor(choices[::-1], dtype=torch.bool)
    return torch.where(is_flipped[:, None, None, None], other.rotations, poses.rotations)


def _glitches(joints: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Which bodies are far from the median of their neighbours. A quick, steady movement is its own median."""
    firsts = np.searchsorted(seconds, seconds - GLITCH_SECONDS * 1.01)
    stops = np.searchsorted(seconds, seconds + GLITCH_SECONDS * 1.01)
    medians = np.array([np.median(joints[first:stop], 0) for first, stop in zip(firsts, stops, strict=True)])
    distances = np.linalg.norm(joints - medians, axis=-1).mean(-1)
    return distances > max(GLITCH_METRES, GLITCH_RATIO * np.median(distances))


class Curves:
    """Smoothing splines at `seconds`, through values that are known at some of those times."""

    def __init__(self, seconds: np.ndarray, known_seconds: np.ndarray, weights: np.ndarray) -> None:
        self.seconds, self.known, self.weights = seconds, np.searchsorted(seconds, known_seconds), weights

    def through(self, values: Tensor, period: float) -> Tensor:
        """(T, C) from the known values (K, C). It minimises the squared distance plus the squared acceleration."""
        known = values.double().numpy()
        lines = _interpolate(self.seconds, self.seconds[self.known], known)
        if not period or len(known) < 3:
            return values.new_tensor(lines)
        stiffness = self._stiffness() * (period / (2 * np.pi)) ** 4
        # A value stands for the time to the next one, so that the rate of the values does not change the smoothing.
        weights = self.weights * np.median(np.diff(self.seconds[self.known]))
        curve = self._solve(lines, weights, stiffness)
        for _ in range(2):  # a stray limb must not drag the curve along
            distances = np.linalg.norm(curve[self.known] - known, axis=1).clip(1e-9)
            curve = self._solve(
                lines, weights * (TRUSTED_RATIO * np.median(distances) / distances).clip(max=1), stiffness
            )
        return values.new_tensor(curve)

    def _stiffness(self) -> np.ndarray:
        """The integral of the squared acceleration, as the diagonal (3, T) and the two below of its matrix."""
        steps = np.diff(self.seconds)
        before, after = 1 / steps[:-1], 1 / steps[1:]
        taps = np.array([before, -before - after, after]) / np.sqrt((steps[:-1] + steps[1:]) / 2)
        bands = np.zeros((3, len(self.seconds)))
        for first in range(3):
            for second in range(first, 3):
                bands[second - first, first : first + len(before)] += taps[first] * taps[second]
        return bands

    def _solve(self, lines: np.ndarray, weights: np.ndarray, stiffness: np.ndarray) -> np.ndarray:
        pull = GAP_WEIGHT * np.gradient(self.seconds)
        pull[self.known] = weights
        bands = stiffness + np.pad(pull[None], ((0, 2), (0, 0)))
        return scipy_module("linalg").solveh_banded(bands, pull[:, None] * lines, lower=True)
