"""Motion capture as a data set. A sample is a pose and the random numbers for its scene; rendering.py draws it."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from common import Skipped, UserError
from tasks.hmr.data.formats.bvh import read_bvh
from tasks.hmr.data.random_draws import SCENE_DRAWS, evaluation_rng
from tasks.hmr.data.samples import Sample, blank_sample
from tasks.hmr.geometry.activities import Stock, varied_poses
from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.joints import SKELETON
from tasks.hmr.geometry.poses import generate_poses, mirror_rotations
from tasks.vision.images import read_image

SCENE_DICE = SCENE_DRAWS  # its name in release 1.0
STOCK_POSES = 4096
ARMS_ONLY = 0.3  # share of the generated poses that replace only a captured pose's arms
MIRRORED = 0.5  # share of the training poses
ON_PHOTOS = 0.8  # share of the training scenes with a photo behind them, if there are photos
CUT_OFF = 0.35  # share of training and occluded scenes whose lower body is behind a table or beyond the edge
ARMS = [joint for joint, name in enumerate(SKELETON) if name.endswith(("collar", "shoulder", "elbow", "wrist", "hand"))]

Faults = tuple[str, list[int]]  # of a clip: why it is unreadable, if it is, and which of its poses hold NaN


@cache
def everyday_poses() -> np.ndarray:
    """A fixed stock of generated poses. Capture sessions seldom hold the sitting and reaching that photos do."""
    return generate_poses(STOCK_POSES, np.random.default_rng(0))


def stock_poses(stock: Stock) -> np.ndarray:
    return varied_poses() if stock == "varied" else everyday_poses()


def read_clips(files: Sequence[Path], body: Body, source: object) -> list[np.ndarray]:
    """The poses (frames, 24, 3, 3) of each readable clip, without the frames that hold NaN."""
    return list(clips_by_file(files, body, source).values())


def clips_by_file(files: Sequence[Path], body: Body, source: object) -> dict[Path, np.ndarray]:
    """`read_clips`, under the path of each clip."""
    found = [read_clip(file, body, alone=len(files) == 1) for file in files]
    clips = {file: poses for file, (poses, _) in zip(files, found, strict=True) if poses is not None}
    report_clips(files, [faults for _, faults in found], [len(poses) for poses in clips.values()], source)
    return clips


def read_clip(file: Path, body: Body, alone: bool) -> tuple[np.ndarray | None, Faults]:
    """A clip's finite poses, or None if it is unreadable. That is an error if the clip is its data set's only one."""
    try:
        poses = read_bvh(file, body.rest_joints.cpu().numpy())
    except UserError as error:
        if alone:
            raise
        return None, (str(error).rstrip("."), [])
    finite = np.isfinite(poses).all((1, 2, 3))
    return poses[finite], ("", np.flatnonzero(~finite).tolist())


def report_clips(files: Sequence[Path], faults: Sequence[Faults], lengths: Sequence[int], source: object) -> None:
    """Warn of the faults of each file, and refuse many. `lengths` are those of the readable clips."""
    bad_clips, bad_frames = Skipped(source), Skipped(source)
    for file, (reason, poses) in zip(files, faults, strict=True):
        if reason:
            bad_clips.add(file.name, reason)
        for pose in poses:
            bad_frames.add(f"{file.name} pose {pose}", "frame with NaN")
    bad_clips.report(len(lengths))
    bad_frames.report(sum(lengths))


class Mocap:
    """Poses to be rendered. With `occluded`, every scene has an object and a second person in front."""

    has_3d, has_fits = True, False

    def __init__(
        self,
        clips: Sequence[np.ndarray],
        size: int,
        occluded: bool = False,
        paths: Sequence[Path] = (),
        lengths: Sequence[int] = (),
    ) -> None:
        """With `lengths`, `clips` is a single array that holds clips so long, and it is not copied."""
        self.paths = paths  # of the clips, unless they were generated
        self.poses = clips[0] if lengths else np.concatenate(clips)
        self.clip_lengths = list(lengths) or [len(clip) for clip in clips]
        self.size, self.occluded = size, occluded
        self.generated_share = 0.0  # of training samples that take their arms, or their whole pose, from the stock
        self.backdrops: Sequence[Path] = ()  # photos to put behind training scenes
        self.stock: Stock = "everyday"  # where generated poses and second people come from
        self.close_up = 0  # the side of the pose finder's crops, which plain samples then have too

    def __len__(self) -> int:
        return len(self.poses)

    def files(self, index: int) -> list[Path]:
        clip = np.searchsorted(np.cumsum(self.clip_lengths), index, side="right")
        return [self.paths[int(clip)]] if self.paths else []

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        """A new scene of a varied pose, or without `rng` the pose's own scene, which is always the same."""
        generator = rng or evaluation_rng(index)
        sample = blank_sample(index, self.size, generator)
        stock = stock_poses(self.stock)
        generated, partner = stock[generator.integers(len(stock), size=2)]
        pose, has_backdrop = self.poses[index].copy(), False
        if rng is not None:
            pose = self._vary(pose, generated, rng)
            if has_backdrop := bool(self.backdrops) and rng.random() < ON_PHOTOS:
                sample["image"] = _patch(self.backdrops[int(rng.integers(len(self.backdrops)))], self.size, rng)
        elif self.close_up:
            sample["close_up"] = np.zeros((self.close_up, self.close_up, 3), np.uint8)
        sample["scene"] = {
            "pose": pose,
            "partner": partner,
            "occluded": self.occluded,
            "cut_off": generator.random() < CUT_OFF and (rng is not None or self.occluded),
            "has_backdrop": has_backdrop,
            "dice": generator.random(SCENE_DRAWS, np.float32),
        }
        sample["pose_mask"][:] = 1
        return sample | {"pose_is_truth": True, "has_shape": True}

    def any_pose(self, rng: np.random.Generator) -> np.ndarray:
        """The pose of a random training scene."""
        stock = stock_poses(self.stock)
        return self._vary(self.poses[rng.integers(len(self))].copy(), stock[rng.integers(len(stock))], rng)

    def _vary(self, pose: np.ndarray, generated: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < self.generated_share:
            joints = ARMS if rng.random() < ARMS_ONLY else slice(None)
            pose[joints] = generated[joints]
        return mirror_rotations(pose) if rng.random() < MIRRORED else pose

    def describe(self) -> str:
        return f"{len(self)} poses in {len(self.clip_lengths)} clips" + ", always occluded" * self.occluded


@lru_cache(128)
def _backdrop(path: Path, side: int) -> np.ndarray:
    try:
        return read_image(path, (side, side))
    except UserError:  # the photo's own data set reports it
        return np.zeros((side, side, 3), np.uint8)


def _patch(path: Path, size: int, rng: np.random.Generator) -> np.ndarray:
    """A random square of the photo, turned on its side or head so that nobody in it looks like the subject."""
    side = size * rng.integers(2, 4)
    top, left = rng.integers(side - size, size=2)
    return np.rot90(_backdrop(path, int(side))[top : top + size, left : left + size], int(rng.integers(1, 4)))
