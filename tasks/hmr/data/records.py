"""What every reader of label files gives: a list of people. checks.py then completes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tasks.hmr.geometry.joints import rearrange


@dataclass(slots=True)
class Presumed:
    """For a photo that was not opened: what it takes to check a person again, should it prove to be of another size."""

    box: np.ndarray | None  # as labelled, before it was clipped
    own_camera: bool  # rather than the default for the photo's size
    focal: float | None  # of that default


@dataclass(slots=True)
class Person:
    """One person in one photo. 2D labels are in pixels and 3D labels in the photo's camera, in metres."""

    image: Path
    id: int | str
    file_name: str = ""  # as the annotations spell it
    size: tuple[int, int] = (0, 0)  # height and width: as annotated, until the checks read them from the photo
    box: np.ndarray | None = None  # x, y, width, height
    intrinsics: np.ndarray | None = None  # (3, 3)
    keypoints: np.ndarray | None = None  # (30, 3): x, y, 1 if labelled
    detected: np.ndarray | None = None  # (30, 3): the same, from a detector; all zeros if it missed the person
    joints: np.ndarray | None = None  # (30, 4): x, y, z, 1 if labelled
    pose: np.ndarray | None = None  # (24, 3) axis-angles
    pose_is_truth: bool = False  # rather than a fit to the other labels
    betas: np.ndarray | None = None
    gender: str = "neutral"
    translation: np.ndarray | None = None  # SMPL's, turned and moved into the camera's frame
    camera_from_world: np.ndarray | None = None  # (3, 3), if the body was posed in a world frame
    group: str = ""  # its sequence or subject, which a held-out split keeps together
    pixels: np.ndarray | None = None  # uint8 (H, W, 3): the photo itself, if it came as an array and not as a file
    presumed: Presumed | None = None  # set if `size` was not read from the photo
    scores: np.ndarray | None = None  # (30,) the confidence in each `detected` keypoint, 0 to 1; not kept in an index

    def set_keypoints(self, points: np.ndarray, layout: Sequence[str]) -> None:
        """Label the places where points (N, 3) in the camera's frame appear."""
        assert self.intrinsics is not None
        self.keypoints = seen_keypoints(points, self.intrinsics, layout)

    def set_joints(self, points: np.ndarray, layout: Sequence[str]) -> None:
        """Label measured joints (N, 3) in the camera's frame, in 3D and in the photo."""
        self.joints = measured_joints(points, layout)
        self.set_keypoints(points, layout)


def seen_keypoints(points: np.ndarray, intrinsics: np.ndarray, layout: Sequence[str]) -> np.ndarray:
    """`Person.keypoints` (..., 30, 3) of points (..., N, 3) in the camera's frame."""
    pixels = points @ intrinsics[:2].T / points[..., 2:].clip(1e-3)
    return rearrange(np.concatenate([pixels, points[..., 2:] > 0], -1), layout)


def measured_joints(points: np.ndarray, layout: Sequence[str]) -> np.ndarray:
    """`Person.joints` (..., 30, 4) of points (..., N, 3) in the camera's frame."""
    return rearrange(np.concatenate([points, np.ones_like(points[..., :1])], -1), layout)
