"""Sketches: people in front of a camera, with their labels but no picture. The lifter learns from them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tasks.hmr.data.mocap import Mocap
from tasks.hmr.data.random_draws import SCENE_DRAWS
from tasks.hmr.data.rendering import sketch_scenes
from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.draws import Draws
from tasks.vision.rotations import axis_angle_to_matrix

SKETCHES_AT_ONCE = 128
CUT_OFF = 0.3  # share of the people whose lower body is out of view
JITTER = 0.03  # radians about each axis of each joint, so that a few thousand poses are not learned by heart


def draw_sketches(sets: Sequence[Mocap], count: int, body: Body, rng: np.random.Generator) -> dict[str, Tensor]:
    """At least `count` people under a batch's keys, in the poses that these sets' training scenes have."""
    sizes = np.array([len(data) for data in sets])
    parts = []
    for _ in range(0, count, SKETCHES_AT_ONCE):
        chosen = [sets[number] for number in rng.choice(len(sets), SKETCHES_AT_ONCE, p=sizes / sizes.sum())]
        poses = torch.from_numpy(np.array([data.any_pose(rng) for data in chosen])).to(body.template.device)
        draws = Draws(torch.from_numpy(rng.random((len(poses), SCENE_DRAWS), np.float32)).to(poses.device))
        poses = poses @ axis_angle_to_matrix(draws.normal(JITTER, poses.shape[1], 3))
        parts.append(sketch_scenes(poses, draws.chance(CUT_OFF), body, draws))
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
