"""Depth from posed video, after AFNet (Cheng et al., CVPR 2024).

One branch guesses depth from the reference image alone. Another matches it against nearby frames, which is far more
exact but fails when the poses are wrong or the camera stands still. A learned gate blends the two at each pixel.

    accelerate launch train_depth.py                                   # generated demo data
    accelerate launch train_depth.py --data walk.mp4                   # no poses and no depth sensor
    accelerate launch train_depth.py --data scenes/train --val_data scenes/val
    python train_depth.py --mode check --data scenes/train
    python train_depth.py --mode eval --checkpoint runs/depth --pose_noise 0 0.01 0.025 0.05 identity
    python train_depth.py --mode predict --checkpoint runs/depth --data walk.mp4     # depth maps and a mesh

docs/depth.md has the method, docs/depth_data.md the formats, and tasks/depth/batch.py every tensor's shape and unit.
"""

import logging
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from common import (
    BaseConfig,
    Run,
    Sampler,
    Totals,
    UserError,
    Weights,
    added,
    apply_schedule,
    eval_batches,
    fixed_samples,
    global_counts,
    launch,
    make_optimizer,
    ranks,
    save_pictures,
    set_up,
    step_if_finite,
    write_results,
)
from tasks.depth import losses
from tasks.depth.batch import CELL, Batch, Outputs
from tasks.depth.data.checks import read_through
from tasks.depth.data.dataset import DepthRange, DepthSet, Selection, ViewConfig
from tasks.depth.data.demo import demo_data
from tasks.depth.data.records import ReadOptions
from tasks.depth.data.splits import SetMaker
from tasks.depth.evaluation import score_sets
from tasks.depth.geometry.warping import resize
from tasks.depth.losses import count_pixels, loss_masks
from tasks.depth.metrics import depth_metrics
from tasks.depth.model.network import FusionDepth, ModelConfig
from tasks.depth.options import encoder_facts, for_training, require_encoder, validate_scoring, validate_shared
from tasks.depth.predict import pictures
from tasks.depth.predict.export import ExportConfig, write_predictions
from tasks.depth.predict.predictor import PredictConfig, Predictor
from tasks.moved import renamed
from tasks.vision.card import write_model_card

log = logging.getLogger("quartet")

# ---- Options ----
# Each field is a flag and a YAML key, and its docstring is its help. BaseConfig has those that all scripts share.


@dataclass
class LossConfig:
    """The weight of each term of `compute_losses`."""

    fused: float = 1.0
    """L1 on the blended depth."""
    single: float = 1.0
    """L1 on the single-view depth."""
    multi: float = 1.0
    """L1 on the multi-view depth."""
    coarse: float = 1.0
    """L1 on the depth read straight from the cost volume."""
    planes: float = 0.1
    """Cross-entropy on the cost volume."""
    confidence: float = 1.0
    """L1 between each branch's confidence and how right it was."""
    gate: float = 1.0
    """Cross-entropy on which branch is better."""
    swept: float = added(1.0, before=0.0)
    """With --model.refine: L1 on the multi-view depth before it is refined."""
    photo: float = added(2.0, before=0.0)
    """Where the labels are only sparse points: photometric error between the views."""
    smooth: float = added(2.0, before=0.0)
    """There too: bending of the surface where the image is plain."""
    points: float = added(0.3, before=0.0)
    """There too: L1 on the multi-view depth at the points, which are too few to count in `multi`."""


@renamed({"plane_weight": "loss.planes", "confidence_weight": "loss.confidence"})
@dataclass
class Config(BaseConfig):
    task = "depth"
    # These do not change the trained weights, so a resume may change them.
    free_options = (*BaseConfig.free_options, "trust_data", "score_range", "export")
    free_options += ("views.eval_sources", "views.eval_pixels", "model.eval_zoom", "model.eval_near_bias")
    free_options += ("model.eval_rounds",)
    # These describe the training files, so `eval` and `predict` on other files do not inherit them.
    data_options = ("read", "depth_range", "score_range", "trust_data")
    input_options = (*BaseConfig.input_options, "read.train_list", "read.val_list")

    max_steps: int = 500
    batch_size: int = 4
    optimizer: Literal["adamw", "adam", "sgd", "muon"] = added("muon", before="adamw")
    learning_rate: float = 3e-3
    backbone_lr_scale: float = 0.3
    eval_every: int = 250
    val_samples: int = added(50, before=0)
    save_every: int = 125
    best_metric: tuple[str, ...] = ("abs_rel:min",)

    model: ModelConfig = field(default_factory=lambda: ModelConfig(refine=True))
    views: ViewConfig = field(
        default_factory=lambda: ViewConfig(eval_sources=8, eval_pixels=720 * 1280, unlabelled_scenes=True)
    )
    read: ReadOptions = field(default_factory=ReadOptions)
    loss: LossConfig = field(default_factory=LossConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    loss_in_metres: bool = False
    """L1 on depth in metres, as published, in place of L1 relative to the true depth."""
    data_weights: tuple[float, ...] = ()
    """Share of the steps for each --data path. Default: by size. A batch comes from one path."""
    depth_range: tuple[float, float] | None = None
    """Nearest and farthest depth, in metres. Default: from the training labels of each --data path."""
    score_range: tuple[float, float] | None = None
    """True depths that are scored. Default: the benchmark's own, or 0.3-10 m indoors and 0.3-80 m outdoors."""
    trust_data: bool = False
    """Go on even if the intrinsics, the poses or the depth units look wrong."""
    pose_noise: tuple[str, ...] = ()
    """In `eval`: score under each of these relative pose errors, such as 0 0.01 0.025 0.05 identity."""

    def resolve(self) -> None:
        super().resolve()
        if self.mode == "train":
            self.model, self.views = for_training(self.model, self.views, overfit=bool(self.overfit))

    def validate(self) -> None:
        super().validate()
        self.require_at_least(0, *(f"loss.{term}" for term in asdict(self.loss)))
        validate_shared(self)
        validate_scoring(self)


# ---- Presets ----
# The defaults above are `quick`. `demo` applies on top of them when there is no --data. `paper` is AFNet as published.

PRESETS: dict[str, dict[str, Any]] = {
    "demo": {"model.backbone": "tiny", "backbone_lr_scale": 1.0, "model.planes": 32, "model.shrink": 1},
    "paper": {
        "model": {
            "backbone": "convnext_tiny_22k",
            "stages": 4,
            "shrink": 1,
            "contrast": False,
            "match_stages": 4,
            "match_channels": 32,
            "cost": "variance",
            "planes": 96,
            "plane_power": 0,
            "heads": "published",
            "surface_pooling": False,
            "bins": 512,
            "widths": (64, 128, 256, 512),
            "head_width": 256,
            "exchange": True,
            "exchange_back": True,
            "batch_norm": True,
            "fusion": "plain",
            "eval_zoom": 1,
            "refine": False,
        },
        "views": {"published": True, "published_protocol": True, "all_labels": True},
        "views.unlabelled_scenes": False,
        "views.eval_pixels": 0,
        "views.eval_sources": 2,
        "views.pixels": 480 * 640,
        "views.augment": {
            "images": False,
            "gamma_share": 0.5,
            "occluder_share": 0,
            "sweep_jitter": 0,
            "noise_share": 0,
            "single_error": 0,
        },
        "loss": {"planes": 0, "gate": 0},
        "epochs": 30,
        "batch_size": 12,
        "gradient_accumulation_steps": 4,  # three KITTI samples at a time fit 22 GiB
        "optimizer": "adamw",
        "learning_rate": 1e-4,
        "backbone_lr_scale": 1.0,
        "weight_decay": 1e-5,
        "loss_in_metres": True,
        "eval_every": 2000,
        "val_samples": 1000,  # KITTI's validation and test lists stay whole
        "save_every": 2000,
    },
}

# ---- Data ----
# A sample is a reference frame with a few source views of the same scene, their cameras, and the reference's depth.


def set_maker(cfg: Config, facts: dict[str, Any] | None = None) -> SetMaker:
    """What turns paths into data sets. A trained model's `facts` hold the depth ranges that it knows."""
    ranges = [DepthRange(**span) for span in (facts or {}).get("ranges", [])]
    refuse_faults = not cfg.trust_data and cfg.mode in ("train", "eval")
    views = replace(cfg.views, eval_pixels=0) if cfg.mode == "train" else cfg.views  # scores must not slow training
    return SetMaker(cfg.read, views, ranges, cfg.depth_range, cfg.score_range, refuse_faults, cfg.mode == "check")


def load_data(cfg: Config) -> tuple[list[DepthSet], dict[str, Any], dict[str, Any]]:
    """The training sets, the validation sets by name, and the facts to store with the weights."""
    maker = set_maker(cfg)
    train_sets, val_sets = maker.training(cfg.data or [demo_data()], cfg.val_paths)
    ranks.wait_for_all()  # another machine may still be indexing
    return train_sets, val_sets, {"ranges": [asdict(span) for span in maker.ranges]}


# ---- Losses ----


def compute_losses(outputs: Outputs, batch: Batch, counts: dict[str, Tensor], cfg: Config) -> dict[str, Tensor]:
    """Each term is a sum over a mask's pixels, divided by their count. `total` weighs them by `cfg.loss`."""
    masks, truth = loss_masks(batch), batch["depth"]
    volume, cell_truth = (outputs["plane_log_probability"], outputs["planes"]), truth[:, ::CELL, ::CELL]
    branches = outputs["multi"], outputs["fallback"]
    if "sparse" in batch and cfg.loss.photo:  # the bare pixels count too, or the cut-outs would outweigh the scene
        counts = counts | {"posed": counts["matched"]}

    def depth_loss(depth: Tensor, truth: Tensor, where: str) -> Tensor:
        return losses.depth_error(depth, truth, masks[where], cfg.loss_in_metres) / counts[where]

    def confidence_loss(confidence: Tensor, depth: Tensor) -> Tensor:
        return losses.confidence_error(confidence, depth, truth, masks["labelled"]) / counts["labelled"]

    terms = {
        "fused": depth_loss(outputs["fused"], truth, "labelled"),
        "single": depth_loss(outputs["single"], truth, "real"),
        "multi": depth_loss(outputs["multi"], truth, "posed"),
        # These two reach the matching features directly, so that matching works before the U-Net has learned to.
        "coarse": depth_loss(losses.coarse_depth(*volume), cell_truth, "cells"),
        "planes": losses.plane_error(*volume, cell_truth, masks["cells"]) / counts["cells"],
        # These two teach the model when to believe which branch.
        "confidence": confidence_loss(outputs["single_confidence"], outputs["single"])
        + confidence_loss(outputs["multi_confidence"], outputs["swept"]),
        "gate": losses.gate_error(outputs["gate_odds"], *branches, truth, masks["labelled"]) / counts["labelled"],
    }
    if cfg.model.refine:
        terms["swept"] = depth_loss(outputs["swept"], truth, "posed")
    if "sparse" in batch:  # with a few points for labels, the views' agreement teaches the rest
        depths = [outputs["multi"], outputs["swept"]] if cfg.model.refine else [outputs["multi"]]
        terms["photo"] = sum(losses.photometric_error(d, batch, masks["bare"]) for d in depths) / counts["matched"]
        terms["smooth"] = sum(losses.roughness(d, batch, masks["bare"]) for d in depths) / counts["matched"]
        terms["points"] = torch.stack([depth_loss(d, truth, "points") for d in depths]).sum()
    weighted = [getattr(cfg.loss, name) * term for name, term in terms.items()]
    return {"total": torch.stack(weighted).sum(), **terms}


# ---- Evaluation ----

LOSS_SAMPLES = 16  # the validation loss is taken on so many, spread evenly over the set


@torch.no_grad()
def evaluate(model: FusionDepth, data: DepthSet | Selection, cfg: Config, accelerator: Accelerator) -> dict[str, Any]:
    """Each branch's scores, and the validation loss. Ranks share the samples, and `Totals` adds up their parts."""
    scores, loss = Totals(), Totals()
    for batch in eval_batches(data, cfg, accelerator):
        outputs, truth = model(batch), batch["depth"]
        # The baseline answers with the training median everywhere. A model that has learned anything beats it.
        baseline = batch["typical_depth"].expand_as(truth)
        for prefix, branch in (("", "fused"), ("single/", "single"), ("multi/", "multi")):
            scores.add(depth_metrics(resize(outputs[branch], truth.shape[-2:]), truth, truth > 0, prefix))
        scores.add(depth_metrics(baseline, truth, truth > 0, "baseline/"))
    # The loss takes samples as training does, less the augmentation, so that the two curves can be compared.
    for batch in eval_batches(fixed_samples([data], LOSS_SAMPLES)[0], cfg, accelerator):
        counts = {name: count.clamp(min=1) for name, count in count_pixels(batch).items()}
        loss.add(compute_losses(model(batch, for_losses=True), batch, counts, cfg), prefix="loss/")
    return scores.result(data.describe_protocol() + cfg.val_note(len(data))) | loss.means()


def draw(model: FusionDepth, sets: dict[str, Any], accelerator: Accelerator) -> dict[str, np.ndarray]:
    """A sheet for each set, of the same samples every time. Only the first rank saves pictures."""
    return pictures.prediction_sheets(model, sets, accelerator.device) if accelerator.is_main_process else {}


def review(run: Run, train_set: Any, val_sets: dict[str, Any], cfg: Config) -> None:
    """Score and draw, whichever is due."""
    if run.scores_due:
        with run.evaluating() as model:
            run.report({name: evaluate(model, data, cfg, run.accelerator) for name, data in val_sets.items()})
    if run.pictures_due:
        with run.evaluating() as model:
            run.pictures(draw(model, val_sets if cfg.overfit else {"train": train_set, **val_sets}, run.accelerator))


# ---- Training ----


def train(cfg: Config, accelerator: Accelerator) -> None:
    set_up(cfg, accelerator)
    require_encoder(cfg)  # missing weights are refused before the data is read, which can take minutes
    train_sets, val_sets, facts = load_data(cfg)
    # A step's batch depends only on the seed and the step, which is what makes a resume exact. Sets take turns, as
    # each has its own image size.
    sampler = Sampler(train_sets, cfg, weights=cfg.data_weights or [len(data) for data in train_sets], in_turn=True)
    if cfg.overfit:
        val_sets = {"overfit": Selection(sampler.sources)}

    facts |= encoder_facts(cfg.model, cfg)  # so that the weights load without the hub
    model = FusionDepth(cfg.model, architecture=facts.get("backbone"))
    optimizer = make_optimizer(model, cfg)
    model, optimizer = accelerator.prepare(model, optimizer)

    # Run resumes from the newest checkpoint, if there is one, and exports the weights at the end.
    with Run(cfg, accelerator, model, optimizer, sampler, facts) as run:
        if run.from_scratch:
            run.model.backbone.load_pretrained(cfg.backbone_weights)
        # Due before the first step with --init_from, for a "before", and to make up an interrupted evaluation.
        review(run, train_sets[0], val_sets, cfg)
        for step, micro_batches in run.steps():  # after each step, this logs, and saves if that is due
            apply_schedule(optimizer, step, cfg)
            # Dividing by the whole batch's pixel counts gives the same gradient however the batch is split.
            counts = global_counts([count_pixels(batch) for batch in micro_batches], accelerator)
            for batch in micro_batches:
                with accelerator.accumulate(model):  # ranks exchange gradients only after the last micro-batch
                    with run.timed("forward"):
                        terms = compute_losses(model(batch), batch, counts, cfg)
                    with run.timed("backward"):
                        accelerator.backward(terms["total"])
                run.record(terms)
            with run.timed("optimizer"):
                # This clips the gradient and updates the weights. If it is not finite, all ranks skip the update.
                grad_norm = step_if_finite(accelerator, optimizer, cfg.max_grad_norm)
                run.record_update(grad_norm)
                optimizer.zero_grad()
            review(run, train_sets[0], val_sets, cfg)
    write_model_card(cfg)


# ---- Other modes ----
# With --checkpoint, `cfg` starts from the options that the run was trained with.


def load_model(cfg: Config, accelerator: Accelerator) -> tuple[FusionDepth, Weights]:
    weights = Weights(cfg.checkpoint)
    model = FusionDepth(cfg.model, architecture=weights.facts.get("backbone"))
    weights.load_into(model)
    return accelerator.prepare_model(model, evaluation_mode=True).eval(), weights


def evaluate_checkpoint(cfg: Config, accelerator: Accelerator) -> None:
    model, weights = load_model(cfg, accelerator)
    val_sets = set_maker(cfg, weights.facts).validation(cfg.val_paths) if cfg.val_data else load_data(cfg)[1]
    ranks.wait_for_all()
    if not val_sets:
        raise UserError("This run has no validation set. Give --data or --val_data.")
    plots = cfg.folder / "pictures" if accelerator.is_main_process else None
    results = score_sets(lambda data: evaluate(model, data, cfg, accelerator), val_sets, cfg.pose_noise, plots)
    save_pictures(cfg.folder, draw(model, val_sets, accelerator))
    write_results(cfg, weights.step, results)


def predict(cfg: Config, accelerator: Accelerator) -> None:
    model, weights = load_model(cfg, accelerator)
    predictor = Predictor(model, PredictConfig(cfg.model, cfg.views, cfg.read, cfg.depth_range), weights)
    scenes = [scene for path in cfg.data or [demo_data() / "val"] for scene in predictor.read(path)]
    write_predictions(predictor, scenes, cfg.folder, cfg.export)


def check(cfg: Config, accelerator: Accelerator) -> None:
    """Read the data as training would, and draw it. Faults are raised last, so that their pictures can be seen."""
    maker = set_maker(cfg)
    paths = {f"data_{number}": path for number, path in enumerate(cfg.data or [demo_data()], start=1)}
    for name, path in (paths | cfg.val_paths).items():
        data = maker.as_found(path)
        save_pictures(cfg.folder, {name: pictures.label_sheet(data, read_through(data, path))})
    log.info(f"Pictures: {cfg.folder / 'pictures'}")
    if maker.faults and not cfg.trust_data:
        raise UserError(maker.faults[0])


if __name__ == "__main__":
    launch(Config, PRESETS, train=train, eval=evaluate_checkpoint, predict=predict, check=check)
