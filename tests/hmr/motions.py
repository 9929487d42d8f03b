"""A known motion for the tests of video."""

import torch

from tasks.hmr.predict.smoothing import Poses
from tasks.vision.rotations import axis_angle_to_matrix


def twirl(seconds):
    """Someone who turns round every two seconds, swings an arm and a leg, and walks away from the camera."""
    time = torch.from_numpy(seconds).float()
    angles = torch.zeros(len(time), 24, 3)
    angles[:, 0, 1] = torch.pi * time
    angles[:, 1, 0] = 0.5 * (5 * time).sin()
    angles[:, 16, 2] = 0.4 * (4 * time).cos() - 0.6
    angles[:, 19, 1] = 1.0
    rotations = axis_angle_to_matrix(angles)
    rotations[:, 0] *= torch.tensor([[1.0], [-1], [-1]])  # a camera has y down
    pelvis = torch.tensor([-0.5, 0.1, 4]) + time[:, None] * torch.tensor([0.5, 0, 0.4])
    return Poses(seconds, rotations, torch.linspace(-1, 1, 10).expand(len(time), -1), pelvis)
