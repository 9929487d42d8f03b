"""Depth maps as one coloured point cloud, with no check across views."""

from pathlib import Path

import numpy as np

from tasks.depth.batch import Batch, Outputs
from tasks.depth.data.records import Frame
from tasks.depth.data.views import load_mask, rays
from tasks.depth.model.network import fused_confidence
from tasks.depth.predict.depth_views import DepthView
from tasks.depth.predict.ply import write_ply

MAX_VOXELS = 3_000_000
VOXELS_PER_DEPTH = 150  # voxels are the scene's typical depth over this
MAP_COORDINATES = 1e4  # metres; positions beyond this lose too much in float32, so they get an origin
EDGE_SLOPE, EDGE_PERCENTILE = (
    0.05,
    80,
)  # an edge is steeper than this, in log depth per pixel, and than most of its view


def local_origin(position: np.ndarray) -> np.ndarray:
    """Where the coordinates in a scene's files count from, given a position in it."""
    return position if np.abs(position).max() > MAP_COORDINATES else np.zeros(3)


class PointCloud:
    """Points averaged in voxels. The voxels grow when there are too many, so a long video needs no more memory."""

    def __init__(self, voxel: float, origin: np.ndarray) -> None:
        self.voxel = voxel
        self.origin = local_origin(origin)
        self.parts = [np.zeros((0, 7))]  # sums of x y z r g b, and a count
        self.unmerged = 0

    def add(self, frame: Frame, batch: Batch, outputs: Outputs) -> None:
        """Add the more confident half of a view, less the depth edges, which would float between two surfaces."""
        confidence = fused_confidence(outputs)[0].cpu().numpy()
        intrinsics, depth = batch["intrinsics"][0, 0].cpu().numpy(), outputs["fused"][0].cpu().numpy()
        image = batch["images"][0, 0].permute(1, 2, 0).cpu().numpy()
        trusted = confidence >= np.median(confidence)
        slope = np.hypot(*np.gradient(np.log(depth)))
        smooth = slope < max(EDGE_SLOPE, float(np.percentile(slope, EDGE_PERCENTILE)))
        size = (depth.shape[0], depth.shape[1])
        keep = trusted & smooth & load_mask(frame, size)
        points = np.dstack([rays(intrinsics, size), np.ones_like(depth)])[keep] * depth[keep, None]
        world = points @ frame.world_from_camera[:3, :3].T + (frame.world_from_camera[:3, 3] - self.origin)
        self._add_points(world, image[keep])

    def add_view(self, view: DepthView) -> None:
        """Add the more confident half of a view."""
        pixels = view.usable()
        if len(pixels):
            confidence = view.confidence.flatten().numpy()[pixels]
            pixels = pixels[confidence >= np.median(confidence)]
            self._add_points(view.world_points(pixels) - self.origin, view.colour.flatten(0, 1).numpy()[pixels] / 255)

    def _add_points(self, world: np.ndarray, colours: np.ndarray) -> None:
        self.parts.append(np.column_stack([world, colours, np.ones(len(world))]))
        self.unmerged += len(world)
        if self.unmerged > MAX_VOXELS:
            self._merge()

    def _merge(self) -> np.ndarray:
        sums = np.concatenate(self.parts)
        while len(sums):
            cells = np.floor(sums[:, :3] / sums[:, 6:] / self.voxel).astype(np.int64)
            order = np.lexsort(cells.T)
            starts = np.flatnonzero(np.r_[True, np.diff(cells[order], axis=0).any(1)])
            sums = np.add.reduceat(sums[order], starts)
            if len(sums) <= MAX_VOXELS:
                break
            self.voxel *= 1.5
        self.parts, self.unmerged = [sums], 0
        return sums

    def write(self, path: Path) -> int:
        """Write a binary PLY file, and give its number of points."""
        sums = self._merge()
        write_ply(path, self.origin, sums[:, :3] / sums[:, 6:], (255 * sums[:, 3:6] / sums[:, 6:]).round())
        return len(sums)
