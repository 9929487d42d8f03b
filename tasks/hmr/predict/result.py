"""What the predictor gives back in Python."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tasks.hmr.geometry.body import BETAS, Body
from tasks.hmr.geometry.joints import GUIDE, JOINTS, SKELETON
from tasks.hmr.predict.export import Record, meshes_of

POSED_AT_ONCE = 32


@dataclass
class Prediction:
    """N people, in the order of the input: those of the photos, and then those of each frame of the videos.

    3D values are metres in their picture's camera: x right, y down, z forward.
    """

    file_names: list[str]  # of each person's photo or video; empty for an array
    ids: list[int | str]  # the person's id, or place in the input
    boxes: np.ndarray  # (N, 4) x, y, width, height in pixels
    keypoints: np.ndarray  # (N, 17, 2) COCO's keypoints in pixels
    joints: np.ndarray  # (N, 30, 3) ordered as JOINTS in geometry/joints.py
    pose: np.ndarray  # (N, 24, 3) axis-angles in radians; the first turns the whole body
    shape: np.ndarray  # (N, 10) betas
    translation: np.ndarray  # (N, 3) as SMPL has it: vertices = body(pose, shape) + translation
    intrinsics: np.ndarray  # (N, 3, 3) in pixels
    vertices: np.ndarray  # (N, V, 3)
    faces: np.ndarray  # (F, 3) indices of vertices
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (N,) the detector's; NaN for given people
    frames: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # (N,) in the video; -1 for a photo
    tracks: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # (N,) one a person and video; -1 for a photo

    def __len__(self) -> int:
        return len(self.ids)


def gather(records: Sequence[Record], body: Body) -> Prediction:
    """From entries of people.json. Without any, the arrays have no rows."""

    def stack(values: list[object], *shape: int) -> np.ndarray:
        return np.array(values, np.float32).reshape(len(records), *shape)

    def column(key: str, *shape: int) -> np.ndarray:
        return stack([record[key] for record in records], *shape)

    cameras = [record["camera"] for record in records]
    intrinsics = np.tile(np.eye(3, dtype=np.float32), (len(records), 1, 1))
    intrinsics[:, [0, 1], [0, 1]] = stack([camera["focal"] for camera in cameras], 2)
    intrinsics[:, :2, 2] = stack([camera["principal_point"] for camera in cameras], 2)
    vertices = np.empty((len(records), body.vertex_count, 3), np.float32)
    for start in range(0, len(records), POSED_AT_ONCE):
        rows = slice(start, start + POSED_AT_ONCE)
        vertices[rows] = meshes_of(records[rows], body).cpu().numpy()
    return Prediction(
        file_names=[record["file_name"] for record in records],
        ids=[record["annotation_id"] for record in records],
        boxes=column("bbox", 4),
        keypoints=column("keypoints", len(GUIDE), 2),
        joints=column("joints", len(JOINTS), 3),
        pose=column("pose", len(SKELETON), 3),
        shape=column("shape", BETAS),
        translation=stack([camera["translation"] for camera in cameras], 3),
        intrinsics=intrinsics,
        vertices=vertices,
        faces=body.faces.cpu().numpy().copy(),
        scores=stack([record.get("score", np.nan) for record in records]),
        frames=np.array([record.get("frame", -1) for record in records], int),
        tracks=np.array([record.get("track", -1) for record in records], int),
    )
