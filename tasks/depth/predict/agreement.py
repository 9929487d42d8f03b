"""Checking a depth map against those of other views: who confirms a point, and who sees through it."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.depth.geometry.cameras import invert, pinhole
from tasks.depth.predict.depth_views import DepthView

MATCH_ERROR = 0.5  # pixels
TOLERANCES = (0.02, 0.05)  # the least and most, as shares of the depth; poses and lenses are seldom better than 2%
USUAL_MISSES, WIDEST = 2, 0.1  # where views agree less well, the tolerance is so many median misses, up to this
LEAST_ANGLE = np.radians(1.0)  # between two rays; below it, two views agree whether or not they are right
AMPLE_ANGLE = np.radians(5.0)
WITNESSES = 8  # views that each one is checked against
CANDIDATES = 300  # the nearest cameras, among which they are chosen
PROBES = 200  # points of a view, by which they are chosen
CLEAR_MISS = 2  # tolerances by which a point must float before another view's surface to count against it


def tolerance(view: DepthView) -> Tensor:
    """[H, W]: the relative error to expect of a right match. It grows as the parallax shrinks."""
    parallax = view.focal * view.baseline / view.depth  # pixels
    return (MATCH_ERROR / parallax).clamp(*TOLERANCES)


def choose_witnesses(view: DepthView, world_from_cameras: np.ndarray) -> list[int]:
    """Numbers of the cameras [N, 4, 4] that see the view's points from clearly other places, and each other's not."""
    usable = view.usable()
    if not len(usable):
        return []
    points = view.world_points(usable[np.linspace(0, len(usable) - 1, PROBES).astype(int)])
    own_centre, centres = view.world_from_camera[:3, 3], world_from_cameras[:, :3, 3]
    candidates = np.argsort(np.linalg.norm(centres - own_centre, axis=1))[:CANDIDATES]
    sights = points - centres[candidates, None]  # [C, P, 3]
    projected = sights @ world_from_cameras[candidates, :3, :3] @ view.intrinsics.T
    pixels = projected[..., :2] / projected[..., 2:].clip(1e-12)
    sees = (projected[..., 2] > 0) & ((pixels > 0) & (pixels < view.size[::-1])).all(-1)

    def angles_to(centre: np.ndarray) -> np.ndarray:
        others = points - centre
        lengths = np.linalg.norm(sights, axis=-1) * np.linalg.norm(others, axis=-1)
        return np.arccos(((sights * others).sum(-1) / lengths.clip(1e-30)).clip(-1, 1))

    angles = angles_to(own_centre)
    # A wide angle tells more, until the two views see different sides of things.
    worth = sees * (angles > LEAST_ANGLE) * (angles / AMPLE_ANGLE).clip(max=1) * np.cos(angles).clip(0) ** 2
    chosen, covered, novelty = [], np.zeros(len(points)), np.ones(len(candidates))
    for _ in range(WITNESSES):
        merit = novelty * (worth / (1 + covered)).sum(1)
        best = int(merit.argmax())
        if merit[best] <= 0:
            break
        chosen.append(int(candidates[best]))
        covered += worth[best]
        novelty = np.minimum(novelty, angles_to(centres[chosen[-1]]).mean(1) / AMPLE_ANGLE)
        worth[best] = 0
    return chosen


def confirmed(view: DepthView, witnesses: list[DepthView]) -> Tensor:
    """[H, W]: the pixels that some witness confirms, unless more of them see through the point."""
    pixels = view.usable()
    agreeing, objecting = _votes(view, pixels, witnesses)
    good = np.zeros(view.size, bool)
    good.flat[pixels[(agreeing > 0) & (objecting <= agreeing)]] = True
    return torch.from_numpy(good)


def _votes(view: DepthView, pixels: np.ndarray, witnesses: list[DepthView]) -> tuple[np.ndarray, np.ndarray]:
    """For each of the pixels, how many witnesses agree and object. One from which the point is hidden abstains."""
    points, allowed = view.points(pixels), tolerance(view).flatten().numpy()[pixels]
    squared_range = (points * points).sum(0)
    misses, apart = np.zeros((len(witnesses), len(pixels)), np.float32), np.zeros((len(witnesses), len(pixels)), bool)
    for number, other in enumerate(witnesses):
        other_from_view = invert(other.world_from_camera) @ view.world_from_camera
        # A miss is positive if the point floats before the other's surface.
        misses[number] = _depth_ratio(other, points, other_from_view) - 1
        centre = invert(other_from_view)[:3, 3].astype(np.float32)
        along = centre @ points
        # The sine and cosine of the angle between the two rays, each times the rays' lengths.
        sine = np.sqrt((centre @ centre * squared_range - along * along).clip(0))
        apart[number] = sine > math.tan(LEAST_ANGLE) * (squared_range - along)
    sizes = np.abs(misses)
    if (same_surface := sizes[apart & (sizes < WIDEST)]).size:
        allowed = np.maximum(allowed, min(USUAL_MISSES * float(np.median(same_surface)), WIDEST))
    return (apart & (sizes < allowed)).sum(0), (misses > CLEAR_MISS * allowed).sum(0)


def _depth_ratio(view: DepthView, points: np.ndarray, view_from_points: np.ndarray) -> np.ndarray:
    """[N]: the view's depth where it sees the points [3, N], over their own depth in it. NaN if it has none there."""
    height, width = view.size
    to_grid = pinhole(2 / width, 2 / height, 1 / width - 1, 1 / height - 1)  # the image spans -1..1
    projection = (to_grid @ view.intrinsics @ view_from_points[:3]).astype(np.float32)
    x, y, z = projection[:, :3] @ points + projection[:, 3:]
    inside = np.flatnonzero((np.abs(x) < z) & (np.abs(y) < z))
    x, y, z = x[inside], y[inside], z[inside]
    grid = torch.from_numpy(np.stack([x / z, y / z], -1))
    inverse = F.grid_sample(1 / view.depth[None, None], grid[None, None], padding_mode="border", align_corners=False)
    ratio = np.full(points.shape[1], np.nan, np.float32)
    ratio[inside] = 1 / (inverse.flatten().numpy() * z)
    return ratio
