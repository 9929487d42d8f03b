"""Demo data: BVH clips of generated poses, in the layout that a user's own clips can have."""

from pathlib import Path

import numpy as np

from common.cache import cached_folder
from tasks.hmr.body import Body
from tasks.hmr.bvh import write_bvh
from tasks.hmr.poses import generate_poses


def write_demo(folder: Path, train_clips: int = 8, val_clips: int = 1, frames: int = 256) -> None:
    """Each frame is a pose of its own, so the clips are not motions."""
    rng, rest_joints = np.random.default_rng(1), Body().rest_joints.numpy()
    for split, count in (("train", train_clips), ("val", val_clips)):
        for number in range(count):
            write_bvh(folder / split / f"poses_{number}.bvh", generate_poses(frames, rng), rest_joints)


def demo_data() -> Path:
    return cached_folder("hmr-demo-1", write_demo)
