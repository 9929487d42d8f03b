"""The shots of a clip, and which of their frames are worth a mask."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from common import UserError
from tasks.reconstruction.data.dataset import ClipConfig
from tasks.reconstruction.data.records import Frame
from tasks.vision.cuts import find_cuts
from tasks.vision.progress import progress
from tasks.vision.video import USUAL_RATE, Video, fitted

THUMBNAIL = 128  # pixels on the longer side, at which cuts are looked for
LEAST_RATE = 4  # frames a second; with fewer, the animal is easily lost, and neighbours share no pose
LEAST_STRETCH = 10  # frames; no shot is cut down to fewer for want of room

Shot = list[int]  # the numbers of its frames


@dataclass
class Survey:
    shots: list[Shot]
    rate: float | None = None  # frames a second, if the clip is a video file
    notes: list[str] = field(default_factory=list)


def survey_video(path: Path, cfg: ClipConfig) -> Survey:
    """Of the frames that --clips.skip_first, skip_last and max_frames leave."""
    video, times = Video(path), []
    stop = None if cfg.max_frames is None else cfg.skip_first + cfg.max_frames + cfg.skip_last

    def thumbnails() -> Iterator[np.ndarray]:
        frames = progress(
            islice(video, stop), "looking for cuts", min(video.stated_frames, stop or video.stated_frames)
        )
        for frame in islice(frames, cfg.skip_first, None):
            times.append(frame.time)
            yield frame.rgb(THUMBNAIL)

    cuts = find_cuts(thumbnails())
    numbers = range(cfg.skip_first, cfg.skip_first + len(times) - cfg.skip_last)
    if not numbers:
        raise UserError(f"--clips.skip_first and --clips.skip_last leave no frame of {path}.")
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else video.rate
    return Survey(_split(numbers, cuts), rate, [video.damage] if video.damage else [])


def survey_frames(frames: Sequence[Frame], stills: bool) -> Survey:
    """Those that cannot be read are left out. A change of size is a cut too."""
    numbers, sizes, faults = [], [], []

    def thumbnails() -> Iterator[np.ndarray]:
        for frame in progress(frames, "reading the frames", len(frames)):
            try:
                picture = frame.read_image()
            except UserError as error:
                faults.append(error)
                continue
            numbers.append(frame.number)
            sizes.append(picture.shape)
            height, width = fitted(picture.shape[:2], THUMBNAIL)
            yield np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BOX))

    cuts = set(find_cuts(thumbnails()))
    if len(faults) > len(numbers):
        raise faults[0]
    cuts |= {place for place in range(1, len(sizes)) if sizes[place] != sizes[place - 1]}
    notes = [f"left out {len(faults)} frames. {faults[0]}"] if faults else []
    return Survey(_split(numbers, [] if stills else sorted(cuts)), None, notes)


def _split(numbers: Sequence[int], cuts: list[int]) -> list[Shot]:
    shots = (list(numbers[start:stop]) for start, stop in pairwise([0, *cuts, len(numbers)]))
    return [shot for shot in shots if shot]


def choose_frames(survey: Survey, rate: float, most: int | None, marked: int | None = None) -> list[Shot]:
    """At most `most` evenly spaced frames, at about `rate` a second or fewer.

    Where even LEAST_RATE gives too many, the longest shots come first, and the last to fit gives its middle. With a
    `marked` frame, only its shot is used, and the frames round that one.
    """
    shots = [shot for shot in survey.shots if marked is None or marked in shot]
    total = sum(map(len, shots))
    room = most or total
    densest = max(1, round(survey.rate / rate)) if survey.rate else 1
    sparsest = int((survey.rate or USUAL_RATE) / LEAST_RATE)
    stride = max(densest, min(math.ceil(total / room), sparsest))
    chosen: list[Shot] = []
    for shot in sorted(shots, key=len, reverse=True):
        thinned = shot[0 if marked is None else shot.index(marked) % stride :: stride]
        if len(thinned) > room:
            if chosen and room < LEAST_STRETCH:
                continue
            middle = len(thinned) // 2 if marked is None else thinned.index(marked)
            first = min(max(0, middle - room // 2), len(thinned) - room)
            thinned = thinned[first : first + room]
        chosen.append(thinned)
        room -= len(thinned)
    return sorted(chosen)
