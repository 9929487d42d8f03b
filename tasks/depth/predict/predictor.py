"""Depth from a trained model, for `--mode predict` and for Python. Nothing here writes a file."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from accelerate.utils import send_to_device
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import default_collate

from common import Skipped, UserError, Weights
from tasks.depth.batch import Batch, Outputs
from tasks.depth.data.checks import find_faults
from tasks.depth.data.dataset import DepthRange, DepthSet, ViewConfig
from tasks.depth.data.formats.arrays import Image, scene_from_arrays
from tasks.depth.data.records import Frame, ReadOptions, Scene
from tasks.depth.data.splits import SetMaker
from tasks.depth.data.views import to_input_grid
from tasks.depth.geometry.warping import resize
from tasks.depth.model.network import FusionDepth, ModelConfig, fused_confidence
from tasks.depth.options import validate_shared
from tasks.vision.files import natural_order
from tasks.vision.predicting import Device, open_weights, predict_config, restore

log = logging.getLogger("quartet")

DATA_OPTIONS = ("read", "depth_range")  # they describe the training files, so new input does not inherit them


@dataclass
class PredictConfig:
    """The options of train_depth.py that prediction uses."""

    model: ModelConfig = field(default_factory=ModelConfig)
    views: ViewConfig = field(default_factory=ViewConfig)
    read: ReadOptions = field(default_factory=ReadOptions)
    depth_range: tuple[float, float] | None = None


@dataclass
class Prediction:
    """N frames, in order. Each map lies on the pixels of its own image, so their sizes may differ."""

    depth: list[np.ndarray]  # float32 [H, W]: z in metres, or in the poses' units where those are not metric
    confidence: list[np.ndarray]  # float32 [H, W] in 0..1: the model's estimate of 1 - its relative error
    files: list[Path | None]  # the images; None for one that was given as an array
    intrinsics: np.ndarray  # [N, 3, 3], in pixels; the first pixel's centre is (0, 0)
    world_from_camera: np.ndarray  # [N, 4, 4]; camera axes are x right, y down, z forward


@dataclass
class FrameResult:
    """One frame's depth and confidence, as in `Prediction`, with the batch of one that they came from."""

    frame: Frame
    depth: np.ndarray
    confidence: np.ndarray
    batch: Batch
    outputs: Outputs


class Predictor:
    """A trained model, with the depth ranges that it was trained on, which are among its run's `facts`."""

    def __init__(self, model: FusionDepth, config: PredictConfig, weights: Weights) -> None:
        self.model, self.config = model.eval(), config
        self.ranges = [DepthRange(**span) for span in weights.facts.get("ranges", [])]

    @classmethod
    def load(
        cls, checkpoint: Path | str, device: Device = None, mixed_precision: str | None = None, **options: Any
    ) -> Self:
        """From a run folder, a checkpoint folder or a weights file. `options` are fields of `PredictConfig`."""
        weights = open_weights(checkpoint, "depth")
        config = predict_config(PredictConfig, weights, options, DATA_OPTIONS)
        validate_shared(config)
        build = partial(FusionDepth, config.model, architecture=weights.facts.get("backbone"))
        return cls(restore(build, weights, device, mixed_precision), config, weights)

    def __call__(
        self,
        images: Path | str | np.ndarray | Sequence[Image],
        intrinsics: ArrayLike | None = None,
        world_from_camera: ArrayLike | None = None,
    ) -> Prediction:
        """The depth of every frame at a path that --data would take, or of the N frames of one scene in time order.

        images: RGB [N, H, W, 3], uint8 or in 0..1; or a list of such images, or of their files
        intrinsics: [3, 3] or [N, 3, 3], in pixels
        world_from_camera: [N, 4, 4], in metres
        """
        if not isinstance(images, str | Path):
            scenes = [scene_from_arrays(images, intrinsics, world_from_camera, self.config.read)]
            for fault in find_faults(scenes, "the frames given"):
                log.warning(fault)
        elif intrinsics is None and world_from_camera is None:
            scenes = self.read(Path(images).expanduser())
        else:
            raise UserError("A scene's folder holds its own cameras. With cameras as arrays, give a list of images.")
        frames, depths, confidences, skipped = [], [], [], Skipped("predict")
        for scene in scenes:
            for result in self.each_frame(self.prepare(scene), skipped):
                frames.append(result.frame)
                depths.append(result.depth)
                confidences.append(result.confidence)
        # A caller with a list counts on one result for each entry.
        skipped.report(len(frames), max_share=0.5 if isinstance(images, str | Path) else 0)
        return Prediction(
            depths,
            confidences,
            files=[frame.image if frame.pixels is None else None for frame in frames],
            intrinsics=np.stack([frame.intrinsics for frame in frames]),
            world_from_camera=np.stack([frame.world_from_camera for frame in frames]),
        )

    def read(self, path: Path) -> list[Scene]:
        """The scenes at a path. A set of photos that its files split for training and validation is one again."""
        scenes: dict[object, Scene] = {}
        for scene in self._maker().scenes(path):
            key = id(scene) if scene.ordered else (scene.place, scene.name)
            if key in scenes:
                frames = natural_order(scenes[key].frames + scene.frames, lambda frame: str(frame.image))
                scene = replace(scene, frames=frames, split=None)
            scenes[key] = scene
        return list(scenes.values())

    def prepare(self, scene: Scene) -> DepthSet:
        """A scene with its source views, and the depth range that its sparse points, or else its images, suggest."""
        return self._maker().for_prediction(scene)

    @torch.no_grad()
    def each_frame(self, data: DepthSet, skipped: Skipped) -> Iterator[FrameResult]:
        """One frame at a time, so that a long video needs no more memory. Unreadable ones go into `skipped`."""
        device = next(self.model.parameters()).device
        for index in range(len(data)):
            frame = data.frame(index)
            try:
                batch = send_to_device(default_collate([data.sample(index, None)]), device)
            except UserError as error:
                skipped.add(frame.image.name, str(error))
                continue
            batch, outputs = _in_metres(batch, self.model(batch))
            depth, confidence = _on_image(outputs["fused"], frame), _on_image(fused_confidence(outputs), frame)
            yield FrameResult(frame, depth, confidence, batch, outputs)

    def _maker(self) -> SetMaker:
        config = self.config
        return SetMaker(config.read, config.views, self.ranges, config.depth_range, refuse_faults=False)


def _in_metres(batch: Batch, outputs: Outputs) -> tuple[Batch, Outputs]:
    """Undo the `depth_scale` of a batch of one."""
    if "depth_scale" not in batch:
        return batch, outputs
    scale = batch.pop("depth_scale")
    batch["depth_range"] = batch["depth_range"] / scale
    batch["source_from_reference"][..., :3, 3] /= scale
    for name in ("fused", "single", "multi", "swept", "fallback"):
        outputs[name] = outputs[name] / scale
    outputs["planes"] = outputs["planes"] - scale.log()
    return batch, outputs


def _on_image(values: Tensor, frame: Frame) -> np.ndarray:
    """A map [1, h, w] of the model's, at the size of the frame's image and with its lens's distortion."""
    return to_input_grid(resize(values, frame.size)[0].cpu().numpy(), frame).astype(np.float32)
