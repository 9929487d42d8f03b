"""Mask IoU, keypoint transfer and Chamfer distance, each with a baseline that needs no model."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tasks.reconstruction.data.formats.meshes import read_mesh
from tasks.vision.raster import rasterize

SCORE_SIZE = 128  # the crop's side for all image scores, whatever size the model was trained at
PCK_THRESHOLD = 0.2  # of the root of the target mask's area
ALIGN_POINTS, SCORE_POINTS = 1000, 10_000


def mask_iou(predicted: Tensor, mask: Tensor, valid: Tensor) -> Tensor:
    """IoU [N] of boolean masks [N, H, W], over the pixels that lie in the frame."""
    return (predicted & mask & valid).sum((1, 2)) / ((predicted | mask) & valid).sum((1, 2)).clamp(min=1)


def moment_ellipse(mask: Tensor) -> Tensor:
    """The ellipses [N, H, W] with the centre and second moments of each mask."""
    axes = [torch.arange(side, device=mask.device).float() for side in mask.shape[1:]]
    points = torch.cartesian_prod(*axes)
    weights = torch.nn.functional.normalize(mask.flatten(1).float(), p=1)
    offsets = points - (weights @ points)[:, None]
    covariance = (offsets * weights[..., None]).mT @ offsets + torch.eye(2, device=mask.device) / 12
    return ((offsets @ covariance.inverse() * offsets).sum(-1) <= 4).view(mask.shape)


@dataclass
class Keypoints:
    """The annotations of A frames of one video, in the pixels of their crops."""

    points: Tensor  # [A, K, 2]
    visible: Tensor  # [A, K]
    tolerance: Tensor  # [A]
    pairs: Tensor | None = None  # bool [source, target]: those to score, if not all

    def score(self, guesses: Tensor) -> Tensor:
        """Whether each guess [source, target, K, 2] is close enough, for all ordered pairs that both show the point."""
        hit = (guesses - self.points).norm(dim=-1) <= self.tolerance[:, None]
        pairs = ~torch.eye(len(self.points), dtype=torch.bool, device=hit.device)
        if self.pairs is not None:
            pairs &= self.pairs
        return hit[pairs[..., None] & self.visible[:, None] & self.visible]

    def transfer(self, screen: Tensor, faces: Tensor, size: int) -> Tensor:
        return self.score(self.carried(screen, faces, size))

    def carried(self, screen: Tensor, faces: Tensor, size: int) -> Tensor:
        """Tie each keypoint to the nearest visible vertex of `screen` [A, V, 3], and follow it to the other frames."""
        fragments = rasterize(screen, faces, (size, size))
        hidden = torch.ones(screen.shape[:2], dtype=torch.bool, device=screen.device)
        hidden[fragments.image[:, None], fragments.corners] = False
        nearest = torch.cdist(self.points, screen[..., :2]).masked_fill(hidden[:, None], math.inf).argmin(-1)
        return screen[:, nearest, :2].transpose(0, 1)

    def stay_put(self) -> Tensor:
        """The baseline: each keypoint keeps its place in the crop."""
        return self.score(self.points[:, None])


def sample_surface(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Points spread evenly over a mesh; the same ones at every call."""
    import trimesh

    return np.asarray(
        trimesh.sample.sample_surface(trimesh.Trimesh(vertices, faces, process=False), SCORE_POINTS, seed=0)[0]
    )


def chamfer(points: np.ndarray, truth: np.ndarray) -> float:
    """The mean distance to the other surface's nearest point, averaged over both directions, and not squared."""
    from scipy.spatial import KDTree

    return float(KDTree(truth).query(points)[0].mean() + KDTree(points).query(truth)[0].mean()) / 2


def align(points: np.ndarray, truth: np.ndarray, affine: bool = False, rounds: int = 20) -> np.ndarray:
    """Move, turn and scale `points` onto `truth` by two-way ICP; `affine` may also stretch them.

    It starts from the orientation that they have, so an animal that faces the wrong way is not forgiven.
    """
    from scipy.spatial import KDTree

    points = points - points.mean(0)
    points = points * (truth.std(0) @ truth.std(0) / (points.std(0) @ points.std(0))) ** 0.5 + truth.mean(0)
    fixed = truth[:ALIGN_POINTS]
    tree = KDTree(fixed)
    for _ in range(rounds):
        moving = points[:ALIGN_POINTS]
        source = np.concatenate([moving, moving[KDTree(moving).query(fixed)[1]]])
        target = np.concatenate([fixed[tree.query(moving)[1]], fixed])
        # Weights of 1 / distance make each least-squares step lower the unsquared distance that is scored.
        weights = 1 / np.maximum(np.linalg.norm(source - target, axis=1, keepdims=True), 0.05 * fixed.std())
        origin, goal = ((weights * side).sum(0) / weights.sum() for side in (source, target))
        spread, cross = ((weights * (source - origin)).T @ side for side in (source - origin, target - goal))
        if affine:
            matrix = np.linalg.lstsq(spread, cross)[0]
        else:
            u, singular, vt = np.linalg.svd(cross)
            signs = np.array([1, 1, np.sign(np.linalg.det(u @ vt))])
            matrix = (u * signs) @ vt * (singular @ signs) / spread.trace()
        points = (points - origin) @ matrix + goal
    return points


def best_ellipsoid(truth: np.ndarray) -> np.ndarray:
    """Points on the ellipsoid that fits the true surface best, by the same alignment with free axes."""
    sphere = np.random.default_rng(0).normal(size=(SCORE_POINTS, 3))
    variances, axes = np.linalg.eigh(np.cov(truth.T))
    sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
    return align(sphere * np.sqrt(variances.clip(min=1e-12)) @ axes.T, truth, affine=True, rounds=30)


@cache
def ellipsoid_chamfer(mesh: Path) -> float:
    """The baseline, which is the same at every evaluation."""
    truth = sample_surface(*read_mesh(mesh))
    return chamfer(best_ellipsoid(truth), truth)
