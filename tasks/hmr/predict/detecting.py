"""Finding the people in photos and frames that come without boxes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from common import Skipped, UserError
from tasks.hmr.data.boxes import MAX_BOX_ASPECT, MIN_BOX_SIDE
from tasks.hmr.data.formats.detections import ONE_PERSON
from tasks.hmr.data.formats.detectors import Detection
from tasks.vision.detection import DEFAULT_DETECTOR, Detector, DetectorUnavailable
from tasks.vision.images import ImageError, read_image
from tasks.vision.predicting import Device
from tasks.vision.progress import progress

log = logging.getLogger("quartet")


@dataclass
class DetectionConfig:
    """In `predict`: whom the detector reports."""

    min_score: float = 0.7
    """People of whom it is less sure are left out."""
    min_size: int = 32
    """So are people in photos whose box has no side of so many pixels."""
    side: int = 0
    """The shorter side in pixels at which it sees a photo; 0 for its own. Less is faster, and misses small people."""
    video_side: int = 480
    """The same for the frames of a video."""

    def validate(self) -> None:
        if not 0 <= self.min_score <= 1:
            raise UserError("--detection.min_score is a chance, from 0 to 1.")
        if min(self.min_size, self.side, self.video_side) < 0:
            raise UserError("--detection.min_size, side and video_side are in pixels, and at least 0.")


class PersonDetector:
    """The detector called `name`. It is loaded when first needed, so that given boxes need no download."""

    def __init__(self, name: str, config: DetectionConfig, device: Device) -> None:
        config.validate()
        self.name, self.config, self.device = name, config, device

    @cached_property
    def network(self) -> Detector | None:
        """None, after a warning, if it is turned off or the default cannot be had. A chosen one has to load."""
        if self.name.lower() == "none":
            log.warning(f"The detector is turned off. {ONE_PERSON}")
            return None
        try:
            return Detector(self.name, self.device)
        except DetectorUnavailable as error:
            if self.name != DEFAULT_DETECTOR:
                raise
            log.warning(f"There is no person detector. {error} {ONE_PERSON}")
            return None

    def boxes(self, pixels: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Boxes (N, 4) and scores (N,) of all the people in uint8 RGB, the surest first."""
        if self.network is None:
            return np.array([[0, 0, pixels.shape[1], pixels.shape[0]]], np.float32), np.ones(1, np.float32)
        found = self.network(pixels, ["person"], self.config.min_score, side)
        return found.boxes, found.scores

    def in_photo(self, pixels: np.ndarray) -> list[Detection]:
        """The same, less those of whom too little is seen to show a pose."""
        boxes, scores = self.boxes(pixels, self.config.side)
        if self.network is not None:
            short, long = np.sort(boxes[:, 2:], 1).T
            # A pixel to spare, so that no rounding makes the checks refuse a box.
            usable = (long >= self.config.min_size) & (short - 1 >= np.maximum(MIN_BOX_SIDE, long / MAX_BOX_ASPECT))
            boxes, scores = boxes[usable], scores[usable]
        return [Detection(number, box, score=float(scores[number])) for number, box in enumerate(boxes)]

    def in_files(self, photos: Sequence[Path], unreadable: Skipped) -> dict[Path, list[Detection]]:
        """The people of each photo that can be read."""
        found = {}
        for photo in progress(photos, "finding people", len(photos)):
            try:
                found[photo] = self.in_photo(read_image(photo))
            except ImageError as error:
                unreadable.add(photo, error.reason)
        if empty := [photo for photo, people in found.items() if not people]:
            log.warning(
                f"Found nobody in {len(empty)} of {len(found)} photos, such as {empty[0]}. "
                "If there is someone, lower --detection.min_score or --detection.min_size, or give boxes."
            )
        return found
