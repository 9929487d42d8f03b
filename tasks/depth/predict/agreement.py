"""Checking a depth map against those of other views: who confirms a point, and who sees through it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.depth.geometry.cameras import invert
from tasks.depth.predict.depth_views import DepthView

MATCH_ERROR = 0.5  # pixels
TOLERANCES = (0.02, 0.05)  # the least and most, as shares of the depth; poses and lenses are seldom better than 2%
LEAST_ANGLE = np.radians(1.0)  # between two rays; below it, two views agree whether or not they are right
AMPLE_ANGLE = np.radians(5.0)
WITNESSES = 8  # views that each one is checked against
CANDIDATES = 300  # the nearest cameras, among which they are chosen
PROBES = 200  # points of a view, by which they are chosen
CONFIRMATIONS = 2
CLEAR_MISS = 2  # tolerances by which a point must float before another view's surface to count against it


def tolerance(view: DepthView) -> Tensor:
    """[H, W]: the relative error to expect of a right match. It grows as the parallax shrinks."""
    parallax = view.focal * view.baseline / view.depth  # pixels
    return (MATCH_ERROR / parallax).clamp(*TOLERANCES)


def choose_witnesses(view: DepthView, world_from_cameras: np.ndarray) -> list[int]:
    """Numbers of the cameras [N, 4, 4] that see the view's points from clearly other places, and each other's not."""
    points = view.world_points(view.depth.isfinite())
    if not len(points):
        return []
    points = points[np.linspace(0, len(points) - 1, PROBES).astype(int)]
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
    """[H, W]: the pixels that enough witnesses confirm, and that fewer of them see through. Hidden ones abstain."""
    rays, allowed = view.rays(), tolerance(view)
    points = (rays * view.depth).flatten(1)
    directions, allowed = F.normalize(rays, dim=0).flatten(1), allowed.flatten()
    ranges = (points * directions).sum(0)
    agreeing, objecting = torch.zeros_like(allowed), torch.zeros_like(allowed)
    for other in witnesses:
        other_from_view = invert(other.world_from_camera) @ view.world_from_camera
        depth, seen_depth = _depths_in(other, points, other_from_view)
        miss = (seen_depth / depth - 1) / allowed  # positive: the point floats before what the witness sees

        centre = torch.from_numpy(invert(other_from_view)[:3, 3]).float()
        along = centre @ directions
        across = (centre @ centre - along * along).clamp(min=0).sqrt()
        apart = across > np.tan(LEAST_ANGLE) * (ranges - along)
        agreeing += apart & (miss.abs() < 1)
        objecting += miss > CLEAR_MISS
    needed = max(1, min(CONFIRMATIONS, len(witnesses) - 1))
    return ((agreeing >= needed) & (objecting < agreeing)).view(view.size)


def _depths_in(view: DepthView, points: Tensor, view_from_points: np.ndarray) -> tuple[Tensor, Tensor]:
    """The depth of points [3, N] in a view, and the view's own depth there, which is NaN if it has none."""
    projection = torch.from_numpy(view.intrinsics @ view_from_points[:3]).float()
    x, y, z = projection[:, :3] @ points + projection[:, 3:]
    height, width = view.size
    grid = torch.stack([(2 * x / z + 1) / width - 1, (2 * y / z + 1) / height - 1], -1).nan_to_num(2.0)
    inverse = F.grid_sample(1 / view.depth[None, None], grid[None, None], padding_mode="border", align_corners=False)
    inside = (z > 0) & (grid[:, 0].abs() < 1) & (grid[:, 1].abs() < 1)
    return z, torch.where(inside, 1 / inverse.flatten(), torch.nan)
