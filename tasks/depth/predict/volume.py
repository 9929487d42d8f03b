"""A truncated signed distance volume (Curless and Levoy, 1996) that has voxels only near the surfaces."""

from collections.abc import Iterable
from itertools import product

import numpy as np
import torch

from tasks.depth.geometry.cameras import invert
from tasks.depth.predict.agreement import tolerance
from tasks.depth.predict.depth_views import DepthView

BLOCK = 8  # voxels along the side of a block
MAX_BLOCKS = 40_000  # 490 MB
CHUNK = 256  # blocks that are worked on at once
KEY_BITS = 21  # for each of the three coordinates in an int64
MARGIN = 2  # voxels that are kept round each point
BAND_VOXELS, BAND_TOLERANCES = 3, 2  # distances are truncated at the larger of these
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


def find_blocks(views: Iterable[DepthView], origin: np.ndarray, voxel: float) -> np.ndarray | None:
    """The sorted keys of the blocks round the views' points, or None if voxels of this size are too many."""
    keys = np.zeros(0, np.int64)
    for view in views:
        cells = np.floor((view.world_points(view.depth.isfinite()) - origin) / (MARGIN * voxel))
        if np.abs(cells).max(initial=0) * MARGIN > _MIDDLE - 4 * BLOCK:
            return None
        cells = unpack(np.unique(pack(cells.astype(np.int64))))
        keys = np.union1d(keys, pack((cells[:, None] + _CORNERS) // (BLOCK // MARGIN)))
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
        self.distance = torch.zeros(len(keys), BLOCK**3)  # in voxels, positive in front of a surface
        self.weight = torch.zeros(len(keys), BLOCK**3)
        self.colour = torch.zeros(len(keys), BLOCK**3, 4)  # red, green, blue, and their own weight

    def add(self, view: DepthView) -> None:
        if not view.depth.isfinite().any():
            return
        # Distances are taken along the surface's normal. Along the ray, a road would be thinner than a voxel.
        facing = view.facing(SLOPE_WINDOW).clamp(min=LEAST_FACING)
        depth = view.depth / self.voxel
        band = (BAND_TOLERANCES * tolerance(view) * depth * facing).clamp(min=BAND_VOXELS)
        weight = facing / (depth * (1 - view.confidence + LEAST_ERROR)) ** 2
        maps = torch.stack([depth, facing, band, weight], -1).flatten(0, 1)
        colours = torch.cat([view.colour.float(), torch.ones(*view.size, 1)], -1).flatten(0, 1)

        # float64 up to each block's corner, so that a camera far from the origin loses nothing.
        camera_from_world = invert(view.world_from_camera)
        turn = view.intrinsics @ camera_from_world[:3, :3]
        corners = (self.corners + (self.origin - view.world_from_camera[:3, 3]) / self.voxel) @ turn.T
        steps = VOXELS @ turn.T
        farthest = float((depth + band / facing).nan_to_num().max())
        blocks = torch.from_numpy(np.flatnonzero(_in_sight(corners, steps, view.size, farthest)))
        starts, offsets = torch.from_numpy(corners.T).float(), torch.from_numpy(steps.T).float().contiguous()
        for chunk in blocks.split(CHUNK):
            projected = starts[:, chunk, None] + offsets[:, None]
            self._update(chunk, projected, maps, colours, view.size)

    def _update(
        self,
        blocks: torch.Tensor,
        projected: torch.Tensor,
        maps: torch.Tensor,
        colours: torch.Tensor,
        size: tuple[int, int],
    ) -> None:
        """`projected` [3, B, BLOCK^3] holds the voxels' homogeneous pixel positions."""
        (x, y, z), (height, width) = projected, size
        column, row = (x / z).round(), (y / z).round()
        inside = (z > 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height)
        pixel = torch.where(inside, row * width + column, 0).long()
        depth, facing, band, weight = maps.index_select(0, pixel.flatten()).T.contiguous().view(4, *z.shape)
        distance = (depth - z) * facing
        # Behind a surface the view knows less and less.
        weight = (weight * inside * (2 + 2 * distance / band).clamp(0, 1)).nan_to_num()
        self.distance.index_add_(0, blocks, weight * distance.minimum(band).nan_to_num())
        self.weight.index_add_(0, blocks, weight)
        nearness = (weight * (1 - distance.abs() / band).clamp(min=0)).nan_to_num()
        seen = colours.index_select(0, pixel.flatten()).view(*z.shape, 4)
        self.colour.index_add_(0, blocks, seen * nearness[..., None])


def _in_sight(corners: np.ndarray, steps: np.ndarray, size: tuple[int, int], farthest: float) -> np.ndarray:
    """Which blocks reach into a view's frustum, from the homogeneous pixels of their corners and of steps in them."""
    height, width = size
    planes = np.array([[1, 0, 0.5], [0, 1, 0.5], [-1, 0, width], [0, -1, height], [0, 0, -1]]).T
    return (corners @ planes + (steps @ planes).max(0) + (0, 0, 0, 0, farthest) > 0).all(1)
