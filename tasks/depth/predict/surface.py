"""From a scene's depth maps to its surface: check them against each other, fuse them, and extract a mesh."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from tqdm import tqdm

from common import heartbeat
from tasks.depth.geometry.cameras import invert
from tasks.depth.predict.agreement import choose_witnesses, confirmed
from tasks.depth.predict.cloud import VOXELS_PER_DEPTH
from tasks.depth.predict.depth_views import DepthView, ViewSpool
from tasks.depth.predict.meshing import Mesh, extract_mesh
from tasks.depth.predict.volume import Volume, find_blocks

log = logging.getLogger("quartet")

VOXEL_PIXELS = (1, 3)  # the least and most pixels across a voxel, at the median depth
GROWTH = 1.25  # of the voxels, each time that they are too many
LEAST_STEP, LEAST_TURN = 0.005, np.radians(3)  # of the depth; a frame closer than both to the last adds nothing


def each_view(views: ViewSpool, label: str) -> Iterator[DepthView]:
    for number in tqdm(range(len(views)), label, leave=False, disable=None, delay=2):
        heartbeat()
        yield views[number]


def is_new(world_from_camera: np.ndarray, views: ViewSpool, depth: float) -> bool:
    """Whether a camera has moved since the last view. Where it rests, its errors would outvote all other views."""
    if not len(views):
        return True
    change = invert(views.world_from_cameras[-1]) @ world_from_camera
    turn = np.arccos(np.clip((np.trace(change[:3, :3]) - 1) / 2, -1, 1))
    return bool(np.linalg.norm(change[:3, 3]) > LEAST_STEP * depth or turn > LEAST_TURN)


def keep_confirmed(views: ViewSpool, kept: ViewSpool) -> float:
    """Append each view to `kept` with only the depth that others confirm, and give the share of depth that stays."""
    poses, usable, passed = np.stack(views.world_from_cameras), 0, 0
    for view in each_view(views, "checking depth"):
        good = confirmed(view, [views[number] for number in choose_witnesses(view, poses)])
        kept.append(replace(view, depth=view.depth.masked_fill(~good, torch.nan)))
        usable += len(view.usable())
        passed += int(good.sum())
    return passed / max(usable, 1)


def fuse(views: ViewSpool, origin: np.ndarray, voxel: float | None = None) -> tuple[Mesh, float] | None:
    """The views' surface and the size of its voxels, or None if they show none."""
    sizes = [(float(view.depth.nanmedian()), view.focal) for view in each_view(views, "measuring")]
    sizes = [(depth, depth / focal) for depth, focal in sizes if np.isfinite(depth)]
    if not sizes:
        return None
    depth, pixel = np.median(sizes, axis=0).tolist()
    least, most = (pixels * pixel for pixels in VOXEL_PIXELS)
    wanted = voxel or min(max(depth / VOXELS_PER_DEPTH, least), most)
    voxel = max(wanted, least / 2)
    while (keys := find_blocks(each_view(views, "finding surfaces"), origin, voxel)) is None:
        voxel *= GROWTH
    if voxel > wanted:
        log.info(f"Voxels of {wanted:.3g} would be too many, or finer than the pixels. They are {voxel:.3g} instead.")

    volume = Volume(keys, origin, voxel)
    for view in each_view(views, "fusing depth"):
        volume.add(view)
    mesh = extract_mesh(volume)
    return (mesh, voxel) if len(mesh.faces) else None
