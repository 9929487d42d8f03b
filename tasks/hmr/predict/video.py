"""People in a video: find the cuts, detect and track, estimate a body in each frame, and smooth each track.

Each stage decodes the video anew and keeps only numbers, so a long one needs little memory.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import UserError, heartbeat
from tasks.hmr.data.records import Person
from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.camera import pinhole
from tasks.hmr.predict.smoothing import Poses, smooth_motion
from tasks.hmr.predict.tracking import Track, Tracker, main_tracks
from tasks.vision.cuts import find_cuts
from tasks.vision.progress import progress
from tasks.vision.rotations import axis_angle_to_matrix
from tasks.vision.video import Video

log = logging.getLogger("quartet")

BATCH_SIZE, BATCH_BYTES = 32, 200e6  # crops that wait for the network, and the frames that they are of
CUT_SIDE = 64  # pixels, of the frames in which cuts are looked for
MIN_WEIGHT = 0.05  # of a body whose keypoints were not found

Detect = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # RGB -> boxes (N, 4) of x, y, width, height; scores
Reconstruct = Callable[[list[Person]], Sequence[dict[str, Any]]]  # -> their entries of people.json, in order


@dataclass
class VideoOptions:
    """How people are followed through a video in `predict`."""

    detect_rate: float = 5.0
    """Frames a second that the detector looks at; boxes are interpolated between them. 0 for all."""
    pose_rate: float = 30.0
    """Frames a second in which bodies are estimated; a faster video's others are interpolated. 0 for all."""
    max_people: int = 6
    """Follow only so many people at a time, the largest. 0 for all."""
    min_size: float = 0.4
    """Leave out people under this share of the size of the largest one beside them. 0 for all."""
    max_gap: float = 1.5
    """Seconds for which a hidden person keeps their track."""
    smoothing: float = 0.3
    """Seconds. A swing of this period is halved; quicker ones fade and slower ones stay. 0 for none."""
    depth_smoothing: float = 1.5
    """The same for the distance from the camera, which single frames tell far less well."""

    def validate(self) -> None:
        for option in fields(self):
            if not 0 <= getattr(self, option.name) < np.inf:
                raise UserError(f"--video.{option.name} must be 0 or more, not {getattr(self, option.name)}.")
        if self.min_size > 1:
            raise UserError(f"--video.min_size is a share of the largest person's size, 0 to 1, not {self.min_size}.")


@dataclass
class Followed:
    """One person in every frame from their first sighting to their last."""

    frames: range
    boxes: np.ndarray  # (T, 4) x, y, width, height in pixels
    scores: np.ndarray  # (T,) the detector's
    seen: np.ndarray  # (T,) False where they were hidden, and the motion is filled in
    poses: Poses


@dataclass
class Footage:
    """A video and its people. A track's number is its place in `people`."""

    path: Path
    seconds: np.ndarray  # of each frame
    size: tuple[int, int]  # height and width
    intrinsics: np.ndarray  # (3, 3)
    people: list[Followed]

    def by_frame(self) -> Iterator[list[tuple[int, int]]]:
        """For each frame, who is in it: the track's number, and the row of that frame in the track."""
        starting = defaultdict(list)
        for number, person in enumerate(self.people):
            starting[person.frames.start].append(number)
        present: list[int] = []
        for frame in range(len(self.seconds)):
            present = [number for number in present + starting.pop(frame, []) if frame in self.people[number].frames]
            yield [(number, frame - self.people[number].frames.start) for number in present]


@torch.no_grad()
def follow_people(
    path: Path, detect: Detect, reconstruct: Reconstruct, body: Body, options: VideoOptions, focal: float | None = None
) -> Footage:
    """`focal` is in pixels."""
    options.validate()
    video = Video(path)
    seconds, size, shots = _survey(video)
    tracks = _track(video, seconds, shots, detect, options)
    footage = Footage(path, seconds, size, pinhole(*size, focal), [])
    plans = [_Plan(track, seconds, options) for track in tracks]
    _estimate(video, plans, footage, reconstruct)
    footage.people = [plan.smoothed(body, options) for plan in plans]
    return footage


def _survey(video: Video) -> tuple[np.ndarray, tuple[int, int], list[range]]:
    """The time of each frame, their size, and the frames of each shot."""
    seconds, size = [], (0, 0)

    def pictures() -> Iterator[np.ndarray]:
        nonlocal size
        for frame in progress(video, f"{video.path.name}: reading", video.stated_frames):
            seconds.append(frame.time)
            size = frame.display.size
            yield frame.rgb(CUT_SIDE)

    cuts = find_cuts(pictures())
    if video.damage:
        log.warning(f"{video.path}: {video.damage}")
    if cuts:
        log.info(f"{video.path.name} has {len(cuts) + 1} shots, and no track goes over a cut.")
    return np.array(seconds), size, [range(*ends) for ends in pairwise([0, *cuts, len(seconds)])]


def _spaced(frames: range, seconds: np.ndarray, rate: float) -> list[int]:
    """About `rate` of these frames a second, with the first and the last."""
    chosen = [frames[0]]
    for frame in frames[1:]:
        # The slack takes every frame of 30.3 a second as well as of 30, and lets rounded time stamps pass.
        if not rate or frame == frames[-1] or (seconds[frame] - seconds[chosen[-1]]) * rate >= 0.9:
            chosen.append(frame)
    return chosen


def _track(video: Video, seconds: np.ndarray, shots: list[range], detect: Detect, options: VideoOptions) -> list[Track]:
    trackers = [Tracker(options.max_gap) for _ in shots]
    tracker_at = {
        frame: tracker
        for shot, tracker in zip(shots, trackers, strict=True)
        for frame in _spaced(shot, seconds, options.detect_rate)
    }
    for frame in progress(video, f"{video.path.name}: finding people", len(seconds)):
        if frame.index in tracker_at:
            pixels = frame.rgb()
            tracker_at[frame.index].update(frame.index, frame.time, pixels, *detect(pixels))
    found = [track for tracker in trackers for track in tracker.lasting()]
    tracks = main_tracks(found, options.max_people, options.min_size)
    if len(tracks) < len(found):
        log.info(
            f"{video.path.name}: following {len(tracks)} of {len(found)} tracks. The others are small beside these, or "
            f"more than {options.max_people} at a time. --video.min_size 0 --video.max_people 0 follows all."
        )
    return tracks


class _Plan:
    """A track's box in every frame, the frames in which to estimate its body, and those estimates."""

    def __init__(self, track: Track, seconds: np.ndarray, options: VideoOptions) -> None:
        self.frames = range(track.frames[0], track.frames[-1] + 1)
        self.seconds, sightings = seconds[self.frames], seconds[track.frames]
        self.boxes = np.stack([np.interp(self.seconds, sightings, side) for side in np.transpose(track.boxes)], 1)
        self.scores = np.interp(self.seconds, sightings, track.scores)
        self.seen = np.ones(len(self.frames), bool)
        for hidden in track.occlusions:
            self.seen[hidden.start - self.frames.start : hidden.stop - self.frames.start] = False
        rows = _spaced(range(len(self.frames)), self.seconds, options.pose_rate)
        self.rows = [row for row in rows if self.seen[row]]
        self.estimates: list[np.ndarray] = []  # the pose, shape, translation and weight at each of `rows`

    def take(self, record: dict[str, Any]) -> None:
        weight = max(MIN_WEIGHT, np.mean(record.get("confidences", 1)))
        values = [*record["pose"], *record["shape"], *record["camera"]["translation"], weight]
        self.estimates.append(np.array(values, np.float32))

    def smoothed(self, body: Body, options: VideoOptions) -> Followed:
        heartbeat()
        pose, betas, shifts, weights = torch.from_numpy(np.array(self.estimates)).tensor_split([72, -4, -1], 1)
        pelvis = shifts + body.shaped_joints(betas.to(body.template.device))[:, 0].cpu()
        estimates = Poses(self.seconds[self.rows], axis_angle_to_matrix(pose.unflatten(1, (-1, 3))), betas, pelvis)
        periods = options.smoothing, options.depth_smoothing
        poses = smooth_motion(estimates, weights[:, 0].numpy(), self.seconds, body, *periods)
        return Followed(self.frames, self.boxes, self.scores, self.seen, poses)


def _estimate(video: Video, plans: list[_Plan], footage: Footage, reconstruct: Reconstruct) -> None:
    """Give each plan its estimates."""
    wanted = defaultdict(list)
    for number, plan in enumerate(plans):
        for row in plan.rows:
            wanted[plan.frames[row]].append(number)

    def batches() -> Iterator[list[Person]]:
        waiting: list[Person] = []
        held = 0
        for frame in progress(video, f"{video.path.name}: fitting bodies", len(footage.seconds)):
            if frame.index not in wanted:
                continue
            pixels = frame.rgb()
            held += pixels.nbytes
            for number in wanted.pop(frame.index):
                box = plans[number].boxes[frame.index - plans[number].frames.start]
                waiting.append(
                    Person(video.path, number, frame.name, footage.size, box, footage.intrinsics, pixels=pixels)
                )
                if len(waiting) == BATCH_SIZE or held > BATCH_BYTES:
                    yield waiting
                    waiting, held = [], 0
        if waiting:
            yield waiting

    for people in batches() if plans else ():
        for person, record in zip(people, reconstruct(people), strict=True):
            plans[int(person.id)].take(record)
