"""Finding the main animal of a shot, and its mask in each frame."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from common import UserError, spread
from tasks.reconstruction.data.footage.options import Choice, MaskConfig
from tasks.reconstruction.data.formats.layouts import MIN_MASK_PIXELS
from tasks.reconstruction.data.records import Frame, main_object
from tasks.vision.detection import ANIMALS, Detector
from tasks.vision.segmentation import Prompt, Segmenter

T = TypeVar("T")

DETECTOR_SIDE = 480  # pixels; an animal that is too small for this has no legs to model either
PROBES = (3, 12)  # frames of a shot that the detector looks at: first a few, and more if they show no animal
LEAST_SCORE = 0.7
BORDER, CUT_OFF_MERIT = 0.01, 0.5  # a box within this share of the picture's edge counts for so much less
NEIGHBOURS = 15  # frames on each side, whose masks say how large the animal should be
SLIVER = 0.3  # of that area; with less in sight, the animal counts as lost


class Follower:
    """Holds the two networks, each of which is loaded when it is first needed."""

    def __init__(self, cfg: MaskConfig, device: str, way_out: str) -> None:
        self.cfg, self.device, self.way_out = cfg, device, way_out

    @cached_property
    def detector(self) -> Detector:
        advice = "--masks.detector names another, and a --clips.click or --clips.box needs none."
        return self._loaded(lambda: Detector(self.cfg.detector, self.device, DETECTOR_SIDE), advice)

    @cached_property
    def segmenter(self) -> Segmenter:
        advice = "--masks.segmenter names another."
        return self._loaded(lambda: Segmenter(self.cfg.segmenter, self.device, self.cfg.size), advice)

    def _loaded(self, load: Callable[[], T], advice: str) -> T:
        try:
            return load()
        except UserError as error:
            raise UserError(f"There are no masks, and none can be found. {error} {advice} {self.way_out}") from None

    def main_animal(self, frames: Sequence[Frame]) -> tuple[Choice, str] | None:
        """The largest animal in a few of the frames, and what the detector calls it."""
        for count in PROBES if len(frames) > PROBES[0] else PROBES[:1]:
            if sightings := [found for frame in spread(frames, count) for found in self._sightings(frame)]:
                return max(sightings, key=lambda sighting: sighting[0])[1:]
        return None

    def _sightings(self, frame: Frame) -> Iterator[tuple[float, Choice, str]]:
        picture = frame.read_image()
        found, (height, width) = self.detector(picture, ANIMALS, LEAST_SCORE), picture.shape[:2]
        for (left, top, right, bottom), score, name in zip(
            found.corners.tolist(), found.scores, found.names, strict=True
        ):
            whole = min(left / width, top / height, 1 - right / width, 1 - bottom / height) > BORDER
            merit = score * (right - left) * (bottom - top) * (1 if whole else CUT_OFF_MERIT)
            yield merit, Choice(Prompt((left, top, right, bottom)), frame.number), name

    def masks(self, frames: Sequence[Frame], choice: Choice) -> Iterator[tuple[Frame, np.ndarray]]:
        """Each frame once, with its mask: from the marked one to the last, and then back to the first."""
        start = [frame.number for frame in frames].index(choice.number) if choice.number is not None else 0
        _require_inside(choice.prompt, frames[start])
        for run, first in ((frames[start:], 0), (frames[start::-1], 1)):
            if len(run) > first:
                masks = self.segmenter.follow((frame.read_image() for frame in run), choice.prompt)
                for place, (frame, mask) in enumerate(zip(run, masks, strict=True)):
                    if place >= first:
                        yield frame, main_object(mask)


def _require_inside(prompt: Prompt, frame: Frame) -> None:
    height, width = frame.size()
    points = list(prompt.clicks)
    if prompt.box is not None:
        left, top, right, bottom = prompt.box
        if right <= 1 and bottom <= 1:
            raise UserError(f"--clips.box is in pixels, and not in shares of the frame, which is {width}x{height}.")
        points.append(((left + right) / 2, (top + bottom) / 2))
    if not all(0 <= x < width and 0 <= y < height for x, y in points):
        raise UserError(
            f"--clips.click or --clips.box lies outside frame {frame.stem}, which is {width}x{height} pixels. "
            "x runs from the left, and y from the top."
        )


def in_sight(areas: Sequence[int]) -> list[bool]:
    """From the areas of a shot's masks, the frames in which the animal is neither lost nor mostly hidden."""
    seen = [place for place, area in enumerate(areas) if area >= MIN_MASK_PIXELS]
    kept = [False] * len(areas)
    for rank, place in enumerate(seen):
        usual = np.median([areas[other] for other in seen[max(0, rank - NEIGHBOURS) : rank + NEIGHBOURS + 1]])
        kept[place] = bool(areas[place] >= SLIVER * usual)
    return kept
