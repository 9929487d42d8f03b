"""A trained model for use from Python: the frames of one animal go in, and a posed mesh for each comes out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from common import UserError, Weights, apply_options
from tasks.reconstruction import losses
from tasks.reconstruction.batch import Batch, Rendering
from tasks.reconstruction.data.dataset import ClipConfig, all_frames, trim
from tasks.reconstruction.data.extractors import FROM_FILES
from tasks.reconstruction.data.facts import Facts, stored_space
from tasks.reconstruction.data.features import FeatureSpace, LiveFeatures
from tasks.reconstruction.data.footage.finder import MaskFinder
from tasks.reconstruction.data.footage.options import MaskConfig
from tasks.reconstruction.data.formats.arrays import Images, read_input
from tasks.reconstruction.data.formats.layouts import with_masks
from tasks.reconstruction.data.records import Clip, Frame
from tasks.reconstruction.geometry.rendering import crop_intrinsics, to_camera
from tasks.reconstruction.model.fields import SemanticBank
from tasks.reconstruction.model.network import AnimalModel, ModelConfig
from tasks.reconstruction.predict.inference import Reconstruction, Reconstructor, Refiner
from tasks.reconstruction.predict.novelty import UNLIKE, novelty
from tasks.reconstruction.predict.pictures import vertex_colors
from tasks.vision.masks import interpret_mask
from tasks.vision.predicting import Device, open_weights, predict_config, restore

log = logging.getLogger("quartet")


@dataclass
class PredictConfig:
    """The options that prediction needs. The script's `Config` describes them."""

    model: ModelConfig = field(default_factory=ModelConfig)
    clips: ClipConfig = field(default_factory=ClipConfig)
    backbone_weights: str = "auto"
    refine_steps: int = 0
    fps: float = 24.0
    masks: MaskConfig = field(default_factory=MaskConfig)
    warn_unlike: bool = True


@dataclass
class Prediction:
    """One animal in N frames, as a mesh of V vertices and F faces, with J bones.

    The unit of length is the model's own, in which a crop is about 4.4 wide. The animal's true size is not known.
    """

    names: list[str]  # the frames' stems; arrays are named 00000, 00001, ... Unusable frames are left out
    masks: list[np.ndarray]  # bool [H, W] the mesh's silhouette, at each frame's size
    vertices: np.ndarray  # [N, V, 3] posed, in each frame's camera: x right, y down, z forward
    intrinsics: np.ndarray  # [N, 3, 3] from those points to the frame's pixels
    faces: np.ndarray  # [F, 3]
    colors: np.ndarray  # [V, 3] sRGB in 0..1
    rest_vertices: np.ndarray  # [V, 3] in the body's frame: y up, z along the body
    skin_weights: np.ndarray  # [V, J] in the order of `bones`
    joints: np.ndarray  # [N, J, 3] radians about x, y and z
    view: np.ndarray  # [N, 3] elevation, azimuth and roll, in radians
    guessed: np.ndarray  # bool [N] the frame came without a mask, so one was found for it
    novelty: float | None = None  # above 1, the animal is unlike those trained on; None if that was not measured
    bones: list[str] = field(default_factory=list)  # the J names. Those of legs that the species lacks hold no skin


class HasModel(Protocol):
    model: ModelConfig


def make_model(cfg: HasModel, facts: Facts) -> AnimalModel:
    """The model that these options and facts describe, with random weights."""
    space = FeatureSpace.from_json(facts["features"], "cpu")
    sizes = (len(space), len(facts["species"]))
    model = AnimalModel(cfg.model, *sizes, facts["continuous"], facts.get("backbone"), facts.get("anatomy", ()))
    if facts.get("feature_network"):
        model.feature_network = space.extractor.make_network()
    return model


def will_guess(frames: Sequence[Frame], space: FeatureSpace) -> bool:
    """Whether some frames still lack a mask that the model's features can stand in for. If so, it warns of that."""
    missing = sum(not frame.has_mask for frame in frames)
    if not missing or space.extractor.kind in FROM_FILES:
        return False
    log.warning(f"{missing} frames have no mask, so theirs is guessed from the model's features, which is rough.")
    return True


class Predictor:
    """Reconstructs one animal at a call. It reads only the run's weights, and writes only masks, to the cache."""

    def __init__(self, model: AnimalModel, config: PredictConfig, weights: Weights) -> None:
        self.model, self.config, self.step = model.eval(), config, weights.step
        device = str(next(model.parameters()).device)
        self.space = stored_space(weights.facts, config, device, model.feature_network)
        self.finder = MaskFinder(config.masks, device, predicting=True)
        self.measures_novelty = config.warn_unlike
        self.reconstructor = Reconstructor(
            model, LiveFeatures(self.space) if isinstance(model.bank, SemanticBank) else None
        )
        self.loss_weights = weights.options.get("loss") or weights.options["weights"]  # its name in release 1.0.0
        self.published_losses = weights.options.get("published_losses", False)
        self.refiner: Refiner | None = None  # in place of descending the terms of every stage, weighted as in training

    @classmethod
    def load(
        cls, checkpoint: Path | str, device: Device = None, mixed_precision: str | None = None, **options: Any
    ) -> Self:
        """From a run folder, a checkpoint folder or a weights file. `options` are fields of `PredictConfig`."""
        weights = open_weights(checkpoint, "reconstruction")
        config = predict_config(PredictConfig, weights, options, data_options=("clips",))
        build = partial(make_model, config, weights.facts)
        return cls(restore(build, weights, device, mixed_precision), config, weights)

    def __call__(self, frames: Images, masks: Images | None = None, **clips: Any) -> Prediction:
        """`frames` is a video file or folder, a photo, RGB arrays [(N,) H, W, 3], or a list of files or arrays.

        `masks` has one file or array for each frame. Without it, files take the masks that lie with them, and the
        others' are found. `clips` are fields of `ClipConfig` for this call, such as click=(x, y).
        """
        options = apply_options(self.config.clips, clips, "The predictor")
        shots = self.finder(trim([read_input(frames, masks)], options), options)
        clip = replace(shots[0], frames=self._with_guesses(all_frames(shots)))
        (clip,) = with_masks([clip], Path(clip.name), options.object_id, self.config.model.crop)
        prediction = self._as_arrays(self.refine(self.reconstructor(clip.frames, video=not clip.stills)))
        return replace(prediction, novelty=self.warn_if_unlike([clip]))

    def warn_if_unlike(self, clips: Sequence[Clip]) -> float | None:
        """Name the animals that are unlike those trained on. Gives the greatest novelty, if it can be measured."""
        extractor = self.space.extractor
        clips = [clip for clip in clips if self.measures_novelty and all(map(extractor.available, clip.frames))]
        try:
            values = [novelty(self.space, clip.frames) for clip in clips]
        except UserError as error:  # the prediction itself needs no features
            log.warning(f"Cannot tell whether the animal is like those that the model was trained on. {error}")
            self.measures_novelty = False
            return None
        if unlike := [clip.name for clip, value in zip(clips, values, strict=True) if value > UNLIKE]:
            names = ", ".join(unlike[:3]) + (f" and {len(unlike) - 3} more" if len(unlike) > 3 else "")
            log.warning(
                f"The animal in {names} is unlike those that the model was trained on (novelty {max(values):.1f}, "
                f"over {UNLIKE:g}). It will be given their shape, whatever its IoU. Train on it instead."
            )
        return max(values, default=None)

    def refine(self, result: Reconstruction) -> Reconstruction:
        """The poses after --refine_steps steps of fitting them to the masks."""
        if self.config.refine_steps <= 0:
            return result
        if self.refiner is not None:
            return self.refiner(result)
        return self.reconstructor.refine(result, self._trained_loss, self.config.refine_steps)

    def _trained_loss(self, rendering: Rendering, batch: Batch, window: int) -> Tensor:
        batch = losses.targets(rendering, batch, self.published_losses, self.model.cfg.unit_features)
        return losses.weighted_sum(losses.frame_terms(rendering, batch, window), self.loss_weights)

    def _with_guesses(self, frames: Sequence[Frame]) -> Sequence[Frame]:
        def guessed(frame: Frame) -> Frame:
            return replace(frame, labels=interpret_mask(self.space.guess_mask(frame)), object_id=1, guessed=True)

        if not will_guess(frames, self.space):
            return frames
        return [frame if frame.has_mask else guessed(frame) for frame in frames]

    @torch.no_grad()
    def _as_arrays(self, result: Reconstruction) -> Prediction:
        shape, pose = result.shape, result.pose
        intrinsics = []
        for frame in result.frames:
            intrinsics.append(crop_intrinsics(frame.box.side, torch.device("cpu")).numpy())
            intrinsics[-1][:2, 2] += (frame.box.left, frame.box.top)
        posed = [to_camera(shape.posed(pose[[index]]))[0].cpu().numpy() for index in range(len(pose))]
        return Prediction(
            names=[frame.stem for frame in result.frames],
            masks=[result.frame_mask(index) for index in range(len(pose))],
            vertices=np.stack(posed),
            intrinsics=np.stack(intrinsics),
            faces=shape.faces.cpu().numpy(),
            colors=vertex_colors(self.model, result).cpu().numpy(),
            rest_vertices=shape.vertices.cpu().numpy(),
            skin_weights=shape.skeleton.weights.cpu().numpy(),
            joints=pose.joints.cpu().numpy(),
            view=pose.view.cpu().numpy(),
            guessed=np.array([frame.guessed for frame in result.frames]),
            bones=shape.skeleton.names,
        )
