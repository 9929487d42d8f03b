"""An articulated 3D animal from video or photos, after MagicPony (CVPR 2023) and 3D-Fauna (CVPR 2024).

One frame gives a posed, coloured mesh. Training renders it and compares it with the frame's mask, colours and frozen
features. No keypoints, cameras or 3D shapes are given, and missing masks are found. See docs/reconstruction.md.

    accelerate launch train_reconstruction.py                          # generated demo data
    accelerate launch train_reconstruction.py --data clip.mp4          # or bare frames
    accelerate launch train_reconstruction.py --data DAVIS/JPEGImages/480p/camel --keypoints BADJA/joint_annotations
    python train_reconstruction.py --mode check --data clip.mp4 --clips.click 410 220    # another animal
    python train_reconstruction.py --mode eval --checkpoint runs/reconstruction --refine_steps 40
    python train_reconstruction.py --mode predict --checkpoint runs/reconstruction --data other.mp4
"""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from common import (
    BaseConfig,
    Run,
    Sampler,
    Totals,
    Weights,
    added,
    apply_schedule,
    config_from,
    launch,
    leave_if_stopped,
    make_optimizer,
    ranks,
    save_pictures,
    set_up,
    step_if_finite,
    stop_wanted,
    stored_options,
    write_results,
)
from tasks.moved import renamed
from tasks.reconstruction import losses
from tasks.reconstruction.batch import Batch, Outputs
from tasks.reconstruction.data.anatomy import settle_anatomy
from tasks.reconstruction.data.dataset import ClipConfig, Windows, all_frames, flatten_windows, species_windows
from tasks.reconstruction.data.demo import demo_data
from tasks.reconstruction.data.facts import Facts, load_feature_network, prepare_validation, settle_facts, stored_space
from tasks.reconstruction.data.facts import add_features as add_features
from tasks.reconstruction.data.footage.options import MaskConfig
from tasks.reconstruction.data.splits import ClipSet, Reader
from tasks.reconstruction.evaluation import Refiner, draw, loss_batches, result_of, score_clip
from tasks.reconstruction.model.config import ModelConfig
from tasks.reconstruction.model.discriminator import MaskDiscriminator, make_discriminator, real_and_fake
from tasks.reconstruction.model.network import AnimalModel
from tasks.reconstruction.model.stages import Stage, Stages, aux_steps, stage_at, validation_stage
from tasks.reconstruction.options import require_weights, validate_options
from tasks.reconstruction.paper import PAPER
from tasks.reconstruction.predict.export import write_predictions
from tasks.reconstruction.predict.inference import Reconstructor
from tasks.reconstruction.predict.predictor import PredictConfig, Predictor, make_model
from tasks.vision.card import write_model_card

log = logging.getLogger("quartet")

# ---- Options ----
# Each field is a flag and a YAML key, and its docstring is its help. BaseConfig has those that all scripts share.


@dataclass
class LossConfig:
    mask: float = 10.0
    """Squared error of the silhouette."""
    distance: float = 100.0
    """Wrong pixels, by their distance from the true outline."""
    coverage: float = 500.0
    """Squared distance from uncovered pixels to the body. It draws legs apart."""
    color: float = 3.0
    """Absolute colour error."""
    features: float = 6.0
    """Squared error of the feature field."""
    flow: float = 100.0
    """Squared error of the motion between frames, where there are flow files."""
    smoothness: float = 0.5
    """Change of viewpoint and joints within a window."""
    hypothesis: float = 0.1
    """Error of the hypotheses' scores."""
    rehearsed_view: float = 6.0
    """Squared error of the viewpoint on the model's own pictures."""
    rehearsed_legs: float = 70.0
    """Squared error of the legs' places in those pictures."""
    adversarial: float = 0.02
    """Silhouettes from random azimuths should pass for real."""
    eikonal: float = 0.01
    """The distance field should have slope 1."""
    curvature: float = 1e-4
    """The surface should be smooth."""
    joints: float = 0.1
    """Squared joint angles."""
    tilt: float = 0.05
    """Squared elevation and roll, which keeps y up."""
    zoom: float = 0.01
    """Squared approach to the camera. Without it the shape shrinks to a few grid cells as it comes closer."""
    deformation: float = 10.0
    """Squared offsets from the rest shape."""
    revival: float = 1.0
    """Pulls a vanished surface back to the starting shape."""
    penalty: float = 10.0
    """In the discriminator's own loss: its squared slope at real masks."""
    late_features: float = 1.0
    """In place of `features`, from --stages.late_features_from."""
    facing: float = 1.0
    """The head should be at the end that leads when the animal moves."""
    crossing: float = added(15.0, before=0.0)
    """Legs should hardly swing sideways, and not pass through each other."""
    correction: float = 5.0
    """The encoder's first look should need no correction."""
    rehearsed_shifts: float = 5.0
    """The corrector's error on the model's own pictures."""


LossWeights = LossConfig  # its name in release 1.0.0


@renamed({"weights": "loss", "gradient_penalty": "loss.penalty"})
@dataclass
class Config(BaseConfig):
    task = "reconstruction"
    free_options = (*BaseConfig.free_options, "keypoints", "refine_steps", "fps", "warn_unlike")
    data_options = ("clips", "keypoints", "aux_data")
    input_options = (*BaseConfig.input_options, "aux_data")

    max_steps: int = 1600
    eval_every: int = 400
    save_every: int = 400
    val_samples: int = added(2100, before=0)  # frames; DAVIS 2017's stay whole
    batch_size: int = 4
    backbone_lr_scale: float = 0.3
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    best_metric: tuple[str, ...] = ("mask_iou:max",)

    model: ModelConfig = field(default_factory=lambda: ModelConfig(body_plan=True, asymmetry=True))
    clips: ClipConfig = field(default_factory=ClipConfig)
    masks: MaskConfig = field(default_factory=MaskConfig)
    stages: Stages = field(default_factory=Stages)
    loss: LossConfig = field(default_factory=LossConfig)
    published_losses: bool = False
    """3D-Fauna's image terms: a hard mask, distances inside it only, and colours and features off the outline."""
    field_lr_scale: float = 3.0
    """The rate of the fields and the bank, as a multiple of learning_rate."""
    features: Literal["auto", "files", "backbone", "dino", "dinov2", "resnet", "color", "clusters"] = "auto"
    """Feature targets. `auto` takes the first of these that is at hand; `color` needs no pretrained network."""
    feature_size: int = 224
    """Side of the crop that feature targets are computed from, in pixels."""
    aux_data: tuple[Path, ...] = ()
    """Still photos. Their losses are added to each step's, and logged under aux/."""
    aux_batch_size: int | None = None
    """Photos per update. Default: batch_size."""
    real_masks: tuple[Literal["input_view", "true"], ...] = ("input_view",)
    """What the discriminator takes as real: the rendered input view, the true mask, or both."""
    keypoints: Path | None = None
    """A BADJA file or a folder of them, to score PCK. Default: the data's keypoints folder, if it has one."""
    refine_steps: int = 0
    """In `eval` and `predict`: also fit each frame's pose to its mask for so many steps, scored as refined/."""
    fps: float = 24.0
    """Frames per second of the exported animation. A video file keeps its own."""
    warn_unlike: bool = True
    """In `predict`, warn of an animal whose features are unlike those trained on. That loads their network."""

    def validate(self) -> None:
        super().validate()
        validate_options(self)


# ---- Presets ----
# The defaults above are `quick`. `demo` applies on top of them when there is no --data.

PRESETS: dict[str, dict[str, Any]] = {
    "demo": {"model": {"backbone": "tiny", "backbone_stages": 2}, "backbone_lr_scale": 1.0},
    "paper": PAPER,  # 3D-Fauna's networks, losses and schedule
}

# ---- Data ----
# A sample is a window of consecutive frames, cropped round the animal, with its masks and feature targets.


def load_data(cfg: Config, device: str) -> tuple[list[Windows], list[Windows], dict[str, ClipSet], Facts]:
    """A training set per species, the same for --aux_data, the validation sets, and the facts for the weights file."""
    reader = Reader.of(cfg, device)  # footage without masks gets them here, once
    clips, val_sets = reader.split(cfg.data or [demo_data()], cfg.val_paths)
    photos = [] if cfg.overfit else reader.photos(cfg.aux_data)
    facts, space = settle_facts(cfg, clips, photos, device)  # the species, the kind of viewpoint and the features' PCA
    store = space.cache(all_frames(clips + photos))  # the feature targets are frozen, so they are computed once

    # A continuous azimuth would have to jump between a frame and its mirror image.
    options = replace(cfg.clips, flip=cfg.clips.flip and not facts["continuous"])
    sizes, species = (cfg.model.input_size, cfg.model.render_size), len(facts["species"])
    train_sets = species_windows(clips, store, options, sizes, species)
    aux_sets = species_windows(photos, store, replace(options, window=1), sizes, species)
    settle_anatomy(cfg, facts, train_sets + aux_sets)  # each species' number of legs, and which end is its front
    prepare_validation(val_sets, cfg, facts, space)
    return train_sets, aux_sets, val_sets, facts


# ---- Losses ----


def compute_losses(
    outputs: Outputs,
    batch: Batch,
    window: int,
    cfg: Config,
    discriminator: MaskDiscriminator | None = None,
    stage: Stage | None = None,
) -> dict[str, Tensor]:
    """The terms of this stage, and their total, weighted by `cfg.loss`. Refinement uses it too."""
    stage = stage or losses.stage_behind(outputs)
    batch = losses.targets(outputs, batch, cfg.published_losses, cfg.model.unit_features)
    terms = losses.frame_terms(outputs, batch, window, cfg.loss.coverage > 0)  # the fit, and the pose's priors
    if stage.scored:  # a frame counts by its hypothesis's probability, whose score learns to predict the loss
        terms |= losses.scored_terms(outputs, batch, cfg.model.unit_features)
    elif stage.estimate:
        terms["hypothesis"] = losses.hypothesis_loss(outputs, stage)
    if stage.estimate and cfg.clips.facing != "unknown":
        terms["facing"] = losses.facing_loss(outputs, batch)
    if stage.keep_apart:
        terms["crossing"] = losses.crossing_loss(outputs)
    if stage.probe:  # once the distance field learns, these keep it a smooth distance
        terms["eikonal"] = (outputs["slope"] - 1).square().mean()
        terms["curvature"] = outputs["curvature"].square().mean()
        terms["revival"] = outputs["lost_shape"].abs().mean()
    terms |= losses.practice_terms(outputs, stage)  # on the model's own pictures, whose poses are known
    if stage.random_view and discriminator is not None:
        terms["adversarial"] = discriminator.fooling_loss(outputs["random_alpha"], outputs["species"])
    return {"total": losses.weighted_sum(terms, losses.weights_at(stage, vars(cfg.loss))), **terms}


# ---- Evaluation ----


def refiner(reconstructor: Reconstructor, cfg: Config) -> Refiner | None:
    """What --refine_steps does to a reconstruction: it descends the training loss on the poses alone."""

    def loss(outputs: Any, batch: Batch, window: int) -> Tensor:
        return compute_losses(outputs, batch, window, cfg, stage=Stage(estimate=False))["total"]

    wanted = cfg.refine_steps and cfg.mode != "train"
    return partial(reconstructor.refine, loss=loss, steps=cfg.refine_steps) if wanted else None


@torch.no_grad()
def evaluate(model: AnimalModel, data: ClipSet, cfg: Config, accelerator: Accelerator) -> dict[str, Any]:
    totals, reconstructor = Totals(), Reconstructor(model, data.store)
    clips = data.clips[:1] if cfg.dry_run else data.clips
    stage, window = validation_stage(cfg, model.continuous), cfg.clips.window

    def score_own_share() -> None:
        # Keypoints move between the frames of a clip, so ranks share out whole clips.
        for clip in clips[accelerator.process_index :: accelerator.num_processes]:
            for scores in score_clip(reconstructor, data, clip, refiner(reconstructor, cfg)):
                totals.add(scores)
                if stop_wanted():  # a signal or the time limit; the resume scores this step again
                    return
        for batch in loss_batches(data, accelerator):
            totals.add(compute_losses(model(batch, stage, window), batch, window, cfg, stage=stage), prefix="loss/")

    ranks.on_all(score_own_share)  # a bad file on one rank stops them all
    leave_if_stopped()
    return result_of(totals, data, cfg.model.sees_mask)


def review(run: Run, val_sets: dict[str, ClipSet], cfg: Config) -> None:
    """Score and draw, whichever is due."""
    if run.scores_due:
        with run.evaluating() as model:
            run.report({name: evaluate(model, data, cfg, run.accelerator) for name, data in val_sets.items()})
    if run.pictures_due:
        with run.evaluating() as model:
            run.pictures(draw(model, {"train": ClipSet.trained_on(run.sampler.sources), **val_sets}, run.accelerator))


# ---- Training ----


def train_discriminator(judge: nn.Module, optimizer: Optimizer, micro_batches: list, run: Run, cfg: Config) -> None:
    """One update of the discriminator (`judge`), on the silhouettes of each of the model's micro-batches."""
    for real, fake, species in micro_batches:
        with run.accelerator.accumulate(judge):
            terms, logits = judge({kind: real[kind] for kind in cfg.real_masks}, fake, species)
            run.accelerator.backward(terms["real"] + terms["random_view"] + cfg.loss.penalty * terms["penalty"])
        run.record(terms, "discriminator")
    step_if_finite(run.accelerator, optimizer, cfg.max_grad_norm)
    optimizer.zero_grad()
    if run.due(cfg.log_every) or cfg.dry_run:
        run.histograms({f"discriminator_logits/{kind}": values for kind, values in logits.items()})


def train(cfg: Config, accelerator: Accelerator) -> None:
    set_up(cfg, accelerator)
    require_weights(cfg)
    train_sets, aux_sets, val_sets, facts = load_data(cfg, str(accelerator.device))
    ranks.wait_for_all()
    # One mesh serves a whole batch, so a batch holds one species, and the species take turns.
    sampler = Sampler(train_sets, cfg, in_turn=True, shuffle=cfg.clips.sampling != "sweep")
    if cfg.overfit:
        val_sets = {"overfit": ClipSet.trained_on(sampler.sources)}
    model = make_model(cfg, facts)
    discriminator = make_discriminator(cfg.model, model.species_size)
    optimizer = make_optimizer(model, cfg, dict.fromkeys(model.prior_parts, cfg.field_lr_scale))
    d_optimizer = make_optimizer(discriminator, cfg)
    model, d_model, optimizer, d_optimizer = accelerator.prepare(model, discriminator, optimizer, d_optimizer)

    def learn_from(windows: Any, stage: Stage, logged_as: str) -> Any:
        """Add one micro-batch's gradient. Gives its silhouettes, if the discriminator is to learn from them."""
        batch, window = flatten_windows(windows), windows["mask"].shape[1]
        with accelerator.accumulate(model):  # ranks exchange gradients only after the last micro-batch
            with run.timed("forward"):
                outputs = model(batch, stage, window)
                terms = compute_losses(outputs, batch, window, cfg, discriminator, stage)
            with run.timed("backward"):
                accelerator.backward(terms["total"])
        run.record(terms, logged_as)
        return real_and_fake(outputs, batch) if stage.random_view else None

    # Run resumes from the newest checkpoint, if there is one, and exports the weights at the end.
    with Run(cfg, accelerator, model, optimizer, sampler, facts) as run:
        if run.from_scratch:
            run.model.backbone.load_pretrained(cfg.backbone_weights)
            run.model.seed_bank([torch.from_numpy(data.descriptors) for data in train_sets + aux_sets])
        if run.step == 0:  # a model of several species saves it too, so that prediction needs no other file
            load_feature_network(run.model.feature_network, facts)
        with_photos = aux_steps(cfg, run.step) if aux_sets else range(0)
        if with_photos:
            photo_sampler = Sampler(aux_sets, cfg, in_turn=True, batch_size=cfg.aux_batch_size, stream=1)
            photos = run.batches(photo_sampler, with_photos)
        # Due before the first step with --init_from, for a "before", and to make up an interrupted evaluation.
        review(run, val_sets, cfg)
        for step, micro_batches in run.steps():  # after each step, this logs, and saves if that is due
            apply_schedule(optimizer, step, cfg)
            apply_schedule(d_optimizer, step, cfg)
            stage = stage_at(step, cfg, facts["continuous"])  # which parts of the model have joined in
            silhouettes = [learn_from(windows, stage, "loss") for windows in micro_batches]
            if step in with_photos:  # their gradients join the same update
                for windows in next(photos):
                    learn_from(windows, stage, "aux")
            with run.timed("optimizer"):
                # This clips the gradient and updates the weights. If it is not finite, all ranks skip the update.
                grad_norm = step_if_finite(accelerator, optimizer, cfg.max_grad_norm)
                run.record_update(grad_norm)
                optimizer.zero_grad()
            if stage.random_view and math.isfinite(grad_norm):  # it learns from the views that just tried to fool it
                with run.timed("discriminator"):
                    train_discriminator(d_model, d_optimizer, silhouettes, run, cfg)
            review(run, val_sets, cfg)
    write_model_card(cfg)


# ---- Other modes ----


def load_model(cfg: Config, accelerator: Accelerator) -> tuple[AnimalModel, Weights]:
    weights = Weights(cfg.checkpoint)
    model = make_model(cfg, weights.facts)
    weights.load_into(model)
    return accelerator.prepare_model(model, evaluation_mode=True).eval(), weights


def evaluate_checkpoint(cfg: Config, accelerator: Accelerator) -> None:
    model, weights = load_model(cfg, accelerator)
    reader = Reader.of(cfg, accelerator.device)
    val_sets = reader.validation(cfg.val_paths) if cfg.val_data else reader.split(cfg.data or [demo_data()], {})[1]
    space = stored_space(weights.facts, cfg, str(accelerator.device), model.feature_network)
    prepare_validation(val_sets, cfg, weights.facts, space)
    ranks.wait_for_all()
    results = {name: evaluate(model, data, cfg, accelerator) for name, data in val_sets.items()}
    save_pictures(cfg.folder, draw(model, val_sets, accelerator))
    write_results(cfg, weights.step, results)


def predict(cfg: Config, accelerator: Accelerator) -> None:
    model, weights = load_model(cfg, accelerator)
    predictor = Predictor(model, config_from(PredictConfig, stored_options(cfg)), weights)
    predictor.refiner = refiner(predictor.reconstructor, cfg)  # so that a change to the losses here applies to it
    write_predictions(predictor, cfg.data or [demo_data() / "val"], cfg.folder)


def check(cfg: Config, accelerator: Accelerator) -> None:
    reader = Reader.of(cfg, accelerator.device)
    for name, sheet in reader.sheets(cfg.data or [demo_data()], cfg.aux_data, cfg.val_paths):
        save_pictures(cfg.folder, {name: sheet})
    log.info(f"Pictures: {cfg.folder / 'pictures'}")


if __name__ == "__main__":
    launch(Config, PRESETS, train=train, eval=evaluate_checkpoint, predict=predict, check=check)
