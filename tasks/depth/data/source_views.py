"""Which frames serve as source views, and what noise their poses get."""

from functools import cached_property

import numpy as np

from common import centred_window
from tasks.depth.data.places import poses_of
from tasks.depth.data.records import Scene
from tasks.depth.geometry.cameras import from_euler, invert, rigid

CANDIDATES = 10  # frames on either side, in a video
REACH = 0.25  # the baseline that the farthest candidate should have, as a share of the typical depth
MAX_GAP = 6  # frames between candidates, so that they do not span a whole recording
# A candidate's merit.
OVERLAP_MERIT = 2  # for the share of the reference that it sees, and again for the share that only it sees
ANGLE_COST = 0.5  # for the log of its angle over the wanted one
TIME_COST = 0.3  # for the log of its distance in frames: poses drift and things move as time passes
SAME_SIDE_COST = 0.2  # for lying on the same side in time as a view already chosen
CLOSE_VIEWS, WIDER = 4, 2.5  # outside training, sources after the first so many are wanted at this times the angle
MERIT_NOISE = 0.12  # in training
_GRID = np.stack(np.meshgrid(np.linspace(0.08, 0.92, 5), np.linspace(0.1, 0.9, 4)), -1).reshape(-1, 2)


class SourcePicker:
    """Chooses views that see the reference's content from about the wanted angle, however dense the frames are."""

    def __init__(self, scene: Scene, typical_depth: float) -> None:
        self.scene, self.typical_depth = scene, typical_depth
        self.world_from_camera = poses_of(scene)

    @property
    def camera_from_world(self) -> np.ndarray:
        return invert(self.world_from_camera)

    @cached_property
    def gap(self) -> int:
        """Frames between the candidates of a video."""
        centres = self.world_from_camera[:, :3, 3]
        step = np.median(np.linalg.norm(np.diff(centres, axis=0), axis=1)) if len(centres) > 1 else 0.0
        return int(np.clip(REACH * self.typical_depth / CANDIDATES / max(step, 1e-9), 1, MAX_GAP))

    def relative_poses(self, reference: int, others: np.ndarray | list[int]) -> np.ndarray:
        """other_from_reference [K, 4, 4]."""
        return invert(self.world_from_camera[others]) @ self.world_from_camera[reference]

    def candidates(self, reference: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Candidate frames [K], which of 20 points at the typical depth each sees [K, 20], and its angle [K]."""
        frames = self.scene.frames
        if self.scene.ordered:
            window = centred_window(len(frames), min(len(frames), 2 * CANDIDATES + 1), reference, self.gap)
            others = np.array(window[1:])
        else:
            others = np.delete(np.arange(len(frames)), reference)
        frame = frames[reference]
        focal, centre, extent = frame.intrinsics.diagonal()[:2], frame.intrinsics[:2, 2], np.array(frame.size[::-1])
        points = self.typical_depth * np.column_stack([(_GRID * extent - centre) / focal, np.ones(len(_GRID))])
        relative = self.relative_poses(reference, others)
        turned = points @ relative[:, :3, :3].swapaxes(1, 2)
        moved = turned + relative[:, None, :3, 3]
        pixels = moved[..., :2] / np.maximum(moved[..., 2:], 1e-9) * focal + centre
        sees = ((pixels > 0) & (pixels < extent)).all(-1) & (moved[..., 2] > 0)
        cosine = (turned * moved).sum(-1) / np.sqrt((turned**2).sum(-1) * (moved**2).sum(-1) + 1e-30)
        return others, sees, np.arccos(cosine.clip(-1, 1)).mean(1)

    survey = candidates  # its name in release 1.0.0

    def pick(
        self, reference: int, count: int, angle: float, gap: int | None, rng: np.random.Generator | None
    ) -> list[int]:
        """`count` source frames: `gap` frames away if that is given. A short scene repeats what it has."""
        length = len(self.scene.frames)
        if length == 1:
            return [reference] * count
        if gap is not None:
            chosen = centred_window(length, min(length, count + 1), reference, gap)[1:]
        else:
            chosen = self._best(reference, count, angle, rng)
        return [chosen[i % len(chosen)] for i in range(count)]

    def _best(self, reference: int, count: int, angle: float, rng: np.random.Generator | None) -> list[int]:
        others, sees, angles = self.candidates(reference)
        close, wide = (ANGLE_COST * np.abs(np.log(np.maximum(angles, 1e-4) / (k * angle))) for k in (1, WIDER))
        merit = OVERLAP_MERIT * sees.mean(1) - close
        if self.scene.ordered:
            merit -= TIME_COST * np.log(np.abs(others - reference))
        if rng is not None:
            merit = merit + rng.normal(0, MERIT_NOISE, len(merit))
        chosen: list[int] = []
        covered = np.zeros(sees.shape[1], bool)
        for _ in range(min(count, len(others))):
            if len(chosen) == CLOSE_VIEWS and rng is None:
                merit += close - wide
            # Each further view should add what the others miss, and come from the other side in time.
            same_side = np.isin(others > reference, [frame > reference for frame in chosen]) * self.scene.ordered
            best = int(np.argmax(merit + OVERLAP_MERIT * (sees & ~covered).mean(1) - SAME_SIDE_COST * same_side))
            chosen.append(int(others[best]))
            merit[best] = -np.inf
            covered |= sees[best]
        return chosen


def perturb(pose: np.ndarray, error: float | np.ndarray) -> np.ndarray:
    """A relative pose with its three Euler angles (R = Rz Ry Rx) and its translation multiplied by 1 + error."""
    r = pose[:3, :3]
    angles = [np.arctan2(r[2, 1], r[2, 2]), -np.arcsin(np.clip(r[2, 0], -1, 1)), np.arctan2(r[1, 0], r[0, 0])]
    numbers = np.concatenate([angles, pose[:3, 3]]) * (1 + error)
    return rigid(from_euler(*numbers[:3]), numbers[3:])
