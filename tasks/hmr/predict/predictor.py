"""A trained model, ready for photos and video:

predictor = Predictor.load("runs/hmr")
result = predictor("photo.jpg")
result = predictor("photo.jpg", boxes=[[310, 56, 88, 222]])
result = predictor("clip.mp4")
"""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from accelerate.utils import send_to_device
from numpy.typing import ArrayLike
from PIL import Image

from common import Skipped, UserError, Weights, added
from tasks.hmr.data.dataset import Photos
from tasks.hmr.data.formats.detections import people_to_predict, split_videos
from tasks.hmr.data.formats.detectors import Detection
from tasks.hmr.data.prepare import Guide, prepare
from tasks.hmr.data.records import Person
from tasks.hmr.data.splits import Reader, ReadOptions
from tasks.hmr.geometry.body import trained_bodies
from tasks.hmr.geometry.camera import CropConfig
from tasks.hmr.model.base import ModelConfig, Network
from tasks.hmr.model.network import network_from_facts
from tasks.hmr.predict import export
from tasks.hmr.predict.arguments import as_paths, as_pixels, given_people
from tasks.hmr.predict.detecting import DetectionConfig, PersonDetector
from tasks.hmr.predict.export import Record
from tasks.hmr.predict.result import Prediction, gather
from tasks.hmr.predict.video import Footage, VideoOptions, follow_people
from tasks.hmr.predict.video_export import video_records, write_video
from tasks.hmr.refinement import REFINE_STEPS, refine
from tasks.vision.detection import DEFAULT_DETECTOR
from tasks.vision.files import output_stems
from tasks.vision.predicting import Device, open_weights, predict_config, restore
from tasks.vision.progress import progress
from tasks.vision.video import VideoError

log = logging.getLogger("quartet")

BATCH_SIZE = 32
Photo = str | os.PathLike[str] | np.ndarray | Image.Image
Found = dict[Path, list[Detection]]  # the people of the photos that were searched
# The options that no training depends on.
PREDICT_OPTIONS = (
    "detector",
    *(f"detection.{option.name}" for option in fields(DetectionConfig)),
    *(f"video.{option.name}" for option in fields(VideoOptions)),
)


@dataclass
class PredictConfig:
    """The options of train_hmr.py that prediction needs."""

    model: ModelConfig = field(default_factory=ModelConfig)
    read: ReadOptions = field(default_factory=ReadOptions)
    body: tuple[Path, ...] = ()
    """The SMPL files, if the model was trained with them. Their licence keeps them out of the weights."""
    guide: Guide | None = None
    """The 2D pose that the model is given. Default: `labels`, the keypoints as they are."""
    crop: CropConfig = field(default_factory=CropConfig)
    refine_steps: int = added(REFINE_STEPS, before=0)
    """Steps that fit each body to its keypoints: the given ones, or else the pose finder's."""
    detector: str = DEFAULT_DETECTOR
    """Finds the people in photos and video without boxes: a hub name, a folder, or `none`."""
    detection: DetectionConfig = field(default_factory=DetectionConfig)
    video: VideoOptions = field(default_factory=VideoOptions)


class Predictor:
    """Call it with photos or video. `model` is the network, and `config` holds the options."""

    def __init__(self, model: Network, config: PredictConfig, weights: Weights) -> None:
        self.model, self.config, self.device = model.eval(), config, next(model.parameters()).device
        self.bodies = trained_bodies(weights.facts, config.body).to(self.device)
        # The readers check labels against a body on the CPU.
        host_bodies = trained_bodies(weights.facts, config.body)
        crop_size = config.model.crop_size
        self.reader = Reader(config.read, host_bodies, crop_size, crops=config.crop, close_up=model.close_up)
        self.detector = PersonDetector(config.detector, config.detection, self.device)

    @classmethod
    def load(
        cls, checkpoint: Path | str, device: Device = None, mixed_precision: str | None = None, **options: Any
    ) -> Self:
        """From a run folder, a checkpoint folder or a weights file. `options` are fields of `PredictConfig`."""
        weights = open_weights(checkpoint, "hmr")
        config = predict_config(PredictConfig, weights, options, data_options=("read", "guide"))
        config.model.validate()
        body = trained_bodies(weights.facts, config.body).of()
        build = partial(network_from_facts, config.model, body, weights.facts)
        return cls(restore(build, weights, device, mixed_precision), config, weights)

    def __call__(
        self,
        photos: Photo | Sequence[str | os.PathLike[str]],
        boxes: ArrayLike | None = None,
        keypoints: ArrayLike | None = None,
        focal_length: float | None = None,
    ) -> Prediction:
        """The people in `photos`: a path or a list of them, as --data takes, or an RGB image (H, W, 3).

        With one photo, `boxes` (N, 4) of x, y, width, height and `keypoints` (N, K, 2 or 3) say whom to reconstruct,
        in pixels. Without either, the detector finds them. `focal_length` is in pixels too.
        """
        focal = self.config.read.focal_length if focal_length is None else focal_length
        if focal is not None and not 0 < focal < np.inf:
            raise UserError(f"The focal length is in pixels and above 0, not {focal}.")
        reader = replace(self.reader, options=replace(self.config.read, focal_length=focal, min_keypoints=0))
        paths, body = as_paths(photos), self.bodies.of()
        videos: list[Path] = []
        found: Found = {}
        if boxes is not None or keypoints is not None:
            data = given_people(photos, paths, boxes, keypoints, reader)
        elif paths is None:
            found = {Path(): self.detector.in_photo(as_pixels(photos))}
            boxes = [person.box for person in found[Path()] if person.box is not None]
            data = given_people(photos, None, boxes, None, reader) if boxes else Photos([], reader.crop_size)
        else:
            videos, others = split_videos(paths)
            data, found = self._people_in(others, reader)
        records = dict(self._with_scores(data, found))
        in_videos = [video_records(footage, body) for _, footage in self._follow(videos, focal, bool(data or found))]
        return gather([*records.values(), *chain(*in_videos)], body)

    def write(self, inputs: Sequence[Path], folder: Path) -> None:
        """--mode predict. Files are written as their people are done, so memory does not grow with the results."""
        videos, others = split_videos(inputs)
        body, (data, found) = self.bodies.of(), self._people_in(others, self.reader, folder)
        sources = [*dict.fromkeys([*found, *(person.image for person in data.people)]), *videos]
        stems = dict(zip(sources, output_stems(sources, folder), strict=True))
        if found and self.detector.network is not None:
            export.write_detections(folder / "detections.json", found)
            log.info(f"The detector's boxes, which you can correct and add to --data: {folder / 'detections.json'}")

        def records() -> Iterator[Record]:
            yield from export.with_photo_files(folder, self._with_scores(data, found), data, body, stems)
            empty = [photo for photo, people in found.items() if not people]
            for photo in progress(empty, "pictures", len(empty)):
                export.write_empty_picture(folder / f"{stems[photo]}.png", photo)
            for video, footage in self._follow(videos, self.config.read.focal_length, bool(data or found)):
                write_video(folder, stems[video], footage, body)
                yield from video_records(footage, body, stems[video])

        count = export.write_list(folder / "people.json", records())
        log.info(f"people.json with {count} people, and the meshes and a picture of each input: {folder}")

    def records(self, data: Photos) -> dict[int, Record]:
        """The entries of people.json, by each person's index in `data`."""
        return dict(self._each_record(data))

    def detect(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The boxes (N, 4) and scores (N,) of the people in a uint8 RGB frame."""
        return self.detector.boxes(pixels, self.config.detection.video_side)

    def reconstruct(self, people: list[Person]) -> list[Record]:
        """An entry of people.json for each. They need their pixels, size, box and intrinsics."""
        data = Photos(people, self.reader.crop_size, crops=self.config.crop, close_up=self.model.close_up)
        return list(self.records(data).values())

    @torch.no_grad()
    def _each_record(self, data: Photos) -> Iterator[tuple[int, Record]]:
        for batch in export.readable_batches(data, BATCH_SIZE):
            batch = prepare(send_to_device(batch, self.device), self.bodies, self.config.guide or "labels")
            outputs = refine(self.model, self.model(batch), batch, self.config.refine_steps)
            yield from export.to_records(outputs, batch, data, self.bodies.of()).items()

    def _with_scores(self, data: Photos, found: Found) -> Iterator[tuple[int, Record]]:
        """Each person's index and record, with the detector's score if it found them."""
        for index, record in progress(self._each_record(data), "people", len(data)):
            person = data.people[index]
            if person.image in found and self.detector.network is not None:
                record["score"] = round(found[person.image][int(person.id)].score, 5)
            yield index, record

    def _people_in(self, inputs: Sequence[Path], reader: Reader, folder: Path | None = None) -> tuple[Photos, Found]:
        """Whom to predict in inputs that are not videos. `folder` is for the outputs."""
        found: Found = {}

        def find(photos: Sequence[Path], unreadable: Skipped) -> Found:
            output_stems(photos, folder)  # a folder among the inputs is refused before the search, which is slow
            found.update(self.detector.in_files(photos, unreadable))
            return found

        return people_to_predict(inputs, reader, folder and folder / "rendered", find), found

    def _follow(self, videos: Sequence[Path], focal: float | None, has_photos: bool) -> Iterator[tuple[Path, Footage]]:
        """The people's tracks in each video. One that cannot be read is an error only if nothing else is left."""
        body, unreadable = self.bodies.of(), 0
        for video in videos:
            try:
                yield video, follow_people(video, self.detect, self.reconstruct, body, self.config.video, focal)
            except VideoError as error:
                unreadable += 1
                if unreadable == len(videos) and not has_photos:
                    raise
                log.warning(f"{error} It is skipped.")
