"""A truncated signed distance volume (Curless and Levoy, 1996) that has voxels only near the surfaces."""

from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np
import torch

from tasks.depth.geometry.cameras import invert
from tasks.depth.predict.agreement import tolerance
from tasks.depth.predict.depth_views import DepthView

BLOCK = 8  # voxels along the side of a block
MAX_BLOCKS = 40_000  # 490 MB
CHUNK = 64  # blocks that are worked on at once
KEY_BITS = 21  # for each of the three coordinates in an int64
MARGIN = 2  # voxels that are kept round each point
BAND_VOXELS, BAND_TOLERANCES = 3, 0.5  # distances are truncated at the larger of these
BEHIND = 2 / 3  # of that band is kept behind a surface; more would fatten thin things
SLOPE_WINDOW = 5  # pixels
LEAST_FACING = 0.1  # it bounds how far along its ray a grazing pixel reaches
LEAST_ERROR = 0.02  # added to the model's own estimate, so that no pixel outvotes all others

VOXELS = np.array(list(product(range(BLOCK), repeat=3)))  # [BLOCK^3, 3], in the order that a block stores them
_CORNERS = np.array(list(product((-1, 1), repeat=3)))
_SHIFTS, _MIDDLE = KEY_BITS * np.array([2, 1, 0]), 1 << (KEY_BITS - 1)


def pack(cells: np.ndarray) -> np.ndarray:
    """An int64 key for each of the integer coordinates [..., 3]."""
    return (cells + _MIDDLE) @ (1 << _SHIFTS)


def unpack(keys: np.ndarray) -> np.ndarray:
    return (keys[..., None] >> _SHIFTS) % (1 << KEY_BITS) - _MIDDLE


def distinct(keys: np.ndarray) -> np.ndarray:
    """As `np.unique`, which is several times slower on these keys."""
    keys = np.sort(keys, axis=None)
    return keys[np.diff(keys, prepend=-1) > 0]


def voxel_numbers(blocks: np.ndarray) -> np.ndarray:
    """[B, BLOCK^3]: where the voxels of these blocks are stored."""
    return blocks[:, None] * BLOCK**3 + np.arange(BLOCK**3)


def find_blocks(views: Iterable[DepthView], origin: np.ndarray, voxel: float) -> np.ndarray | None:
    """The sorted keys of the blocks round the views' points, or None if voxels of this size are too many."""
    keys = np.zeros(0, np.int64)
    for view in views:
        cells = np.floor((view.world_points(view.usable()) - origin) / (MARGIN * voxel))
        if np.abs(cells).max(initial=0) * MARGIN > _MIDDLE - 4 * BLOCK:
            return None
        cells = unpack(distinct(pack(cells.astype(np.int64))))
        keys = distinct(np.append(keys, pack((cells[:, None] + _CORNERS) // (BLOCK // MARGIN))))
        if len(keys) > MAX_BLOCKS:
            return None
    return keys


class Volume:
    """Weighted sums over the views. Voxel (i, j, k) lies at `origin + voxel * (i, j, k)`.

    All blocks exist from the start, so every view clears the space that it sees through, in whatever order they come.
    """

    def __init__(self, keys: np.ndarray, origin: np.ndarray, voxel: float) -> None:
        self.keys, self.origin, self.voxel = keys, origin, voxel
        self.corners = BLOCK * unpack(keys)  # [N, 3], each block's first voxel
        voxels = len(keys) * BLOCK**3
        self.distance = np.zeros(voxels, np.float32)  # in voxels, positive in front of a surface
        self.weight = np.zeros(voxels, np.float32)
        self.colour = np.zeros((4, voxels), np.float32)  # red, green, blue, and their own weight

    def add(self, view: DepthView) -> None:
        # Distances are taken along the surface's normal. Along the ray, a road would be thinner than a voxel.
        slopes = view.slopes(SLOPE_WINDOW)
        facing = view.facing(slopes).clamp(min=LEAST_FACING)
        depth = view.depth / self.voxel
        band = (BAND_TOLERANCES * tolerance(view) * depth * facing).clamp(min=BAND_VOXELS)
        weight = facing / (depth * (1 - view.confidence + LEAST_ERROR)) ** 2
        maps = torch.stack([depth, facing, band, weight, *(slopes * view.depth)]).flatten(1).numpy()
        colours = view.colour.flatten(0, 1).T.contiguous().numpy()
        for voxels, pixels, place in self._in_reach(
            view, (depth + BEHIND * band / facing).nan_to_num().flatten().numpy()
        ):
            self._update(voxels, place, maps.take(pixels, axis=1), colours.take(pixels, axis=1))

    def _in_reach(self, view: DepthView, reach: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """In chunks: the voxels that are nearer than their pixel's `reach`, those pixels, and their u, v, z [3, N]."""
        # float64 up to each block's corner, so that a camera far from the origin loses nothing.
        turn = view.intrinsics @ invert(view.world_from_camera)[:3, :3]
        corners = (self.corners + (self.origin - view.world_from_camera[:3, 3]) / self.voxel) @ turn.T
        steps = VOXELS @ turn.T
        blocks = np.flatnonzero(_in_sight(corners, steps, view.size, reach.max()))
        corners, steps = (np.ascontiguousarray(part.T, np.float32) for part in (corners, steps))
        height, width = view.size
        for first in range(0, len(blocks), CHUNK):
            chunk = blocks[first : first + CHUNK]
            x, y, z = (corners.take(chunk, axis=1)[..., None] + steps[:, None]).reshape(3, -1)
            ahead = z.clip(1e-6)
            u, v = x / ahead, y / ahead
            column, row = np.rint(u), np.rint(v)
            inside = np.flatnonzero((z > 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height))
            pixels = row[inside].astype(np.int64) * width + column[inside].astype(np.int64)
            reached = np.flatnonzero(z[inside] < reach[pixels])
            kept = inside[reached]
            yield voxel_numbers(chunk).ravel()[kept], pixels[reached], np.stack([u[kept], v[kept], z[kept]])

    def _update(self, voxels: np.ndarray, place: np.ndarray, maps: np.ndarray, colours: np.ndarray) -> None:
        (u, v, z), (depth, facing, band, weight, slope_u, slope_v) = place, maps
        # Each pixel is a small tilted plane. Flat ones would turn a distant floor into stairs.
        depth = depth / (1 + slope_u * (u - np.rint(u)) + slope_v * (v - np.rint(v)))
        distance = (depth - z) * facing
        weight = weight * (2 + 2 * distance / (BEHIND * band)).clip(
            0, 1
        )  # behind a surface, the view knows less and less
        self.distance[voxels] += weight * np.minimum(distance, band)
        self.weight[voxels] += weight

        near = np.flatnonzero(np.abs(distance) < band)
        voxels, nearness = voxels[near], (weight * (1 - np.abs(distance) / band))[near]
        for sums, values in zip(self.colour, [*colours.take(near, axis=1), 1], strict=True):
            sums[voxels] += nearness * values


def _in_sight(corners: np.ndarray, steps: np.ndarray, size: tuple[int, int], farthest: float) -> np.ndarray:
    """Which blocks reach into a view's frustum, from the homogeneous pixels of their corners and of steps in them."""
    height, width = size
    planes = np.array([[1, 0, 0.5], [0, 1, 0.5], [-1, 0, width], [0, -1, height], [0, 0, -1]]).T
    return (corners @ planes + (steps @ planes).max(0) + (0, 0, 0, 0, farthest) > 0).all(1)
