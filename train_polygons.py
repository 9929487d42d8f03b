"""Building polygons from aerial images, after Frame Field Learning (Girard et al., CVPR 2021).

A U-Net predicts building interiors, their edges, and a frame field: the two directions that walls take at each pixel.
The polygoniser cuts the roofs along the edges, and fits their walls to the field, so that corners come out square.

    accelerate launch train_polygons.py                                # generated demo data
    accelerate launch train_polygons.py --data my_town                 # GeoTIFFs + a vector file, COCO JSON, or masks
    python train_polygons.py --mode check --data my_town
    python train_polygons.py --mode eval --checkpoint runs/polygons --polygonize.method acm
    python train_polygons.py --mode predict --checkpoint runs/polygons --data city.tif

docs/polygons.md has the method, and docs/polygons_data.md the data layouts. tasks/polygons/batch.py has every
tensor's shape and unit.
"""

import logging
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from common import (
    Run,
    Sampler,
    Totals,
    UserError,
    Weights,
    added,
    apply_schedule,
    eval_batches,
    launch,
    make_optimizer,
    ranks,
    save_pictures,
    set_up,
    step_if_finite,
    write_results,
)
from tasks.polygons.batch import Batch, Outputs
from tasks.polygons.data.checks import check_set, sample_crops
from tasks.polygons.data.dataset import CropConfig, Crops, Tiles
from tasks.polygons.data.demo import demo_folder
from tasks.polygons.data.imagery import Imagery
from tasks.polygons.data.splits import load_data, load_val_scenes, measure_imagery, read_scenes
from tasks.polygons.data.unmapped import warn_of_unmapped
from tasks.polygons.losses import COUPLING_TERMS, TERMS, coupling_losses, field_losses, mask_loss
from tasks.polygons.metrics import crop_iou, score_baseline, score_tile, summarise_with_baseline
from tasks.polygons.model.network import FrameFieldNet, ModelConfig
from tasks.polygons.options import TaskConfig, with_trained_decoder
from tasks.polygons.pixel_weights import Shares, measure_class_shares, pixel_weights
from tasks.polygons.predict.export import write_predictions
from tasks.polygons.predict.inference import predict_maps
from tasks.polygons.predict.pictures import prediction_sheet
from tasks.polygons.predict.polygonize import polygonize
from tasks.polygons.predict.predictor import PredictConfig, Predictor, trained_imagery
from tasks.vision.backbones import TORCHVISION_WEIGHTS, backbone_facts
from tasks.vision.card import write_model_card
from tasks.vision.pretrained import require_backbone

log = logging.getLogger("quartet")

# ---- Options ----
# Each field is a flag and a YAML key, and its docstring is its help. These are the recipe. TaskConfig adds those for
# reading, predicting and scoring, and its BaseConfig those that all scripts share.


@dataclass
class LossConfig:
    mask: float = 10.0
    """Cross-entropy and Dice on the interior and edge maps. Each weight applies to a term that starts near 1."""
    align: float = 1.5
    """One of the field's directions follows the wall."""
    align90: float = 0.3
    """The other crosses it, so that the two do not merge."""
    smooth: float = 0.005
    """The field varies slowly away from walls."""
    interior_field: float = 0.2
    """The predicted outline follows the predicted field."""
    edge_field: float = 0.2
    """The predicted edges follow the predicted field."""
    edge_interior: float = 0.2
    """The predicted edges lie on the predicted outline, shared walls aside."""
    ramp: tuple[float, float] = (5 / 47, 10 / 47)
    """Shares of the run between which the last three terms fade in."""
    dice: float = 0.5
    """Dice's weight against cross-entropy in the mask term."""
    edge_boost: float = 1.0
    """Extra cross-entropy weight of edge pixels in the edge map."""
    gap_boost: float = 0.0
    """Extra cross-entropy weight of pixels between close buildings."""
    calibration_batches: int = 4
    """Batches on which each term's scale is measured before the first step; 0 leaves the terms unscaled."""
    pixel_weights: Literal["even", "class", "class_and_size"] = "even"
    """Published: a pixel counts by one over its class's share of the data, and then more on a small building."""


@dataclass
class Config(TaskConfig):
    max_steps: int = 1400
    batch_size: int = 4
    optimizer: Literal["adamw", "adam", "sgd", "muon"] = added("muon", before="adamw")
    learning_rate: float = 2e-3
    backbone_lr_scale: float = 0.3
    warmup: float = 0.03
    max_grad_norm: float = 5.0
    eval_every: int = 700
    save_every: int = 350
    best_metric: tuple[str, ...] = ("ap:max", "iou:max")

    model: ModelConfig = field(
        default_factory=lambda: ModelConfig(widths=(128, 96, 64, 32), quarter_heads=True, frozen_stages=1)
    )
    crops: CropConfig = field(default_factory=lambda: CropConfig(size=128, zoom=1.4, interpolation="bicubic"))
    loss: LossConfig = field(default_factory=LossConfig)

    def resolve(self) -> None:
        super().resolve()
        if self.model.unet == "published" and self.backbone_weights == "auto":
            self.backbone_weights = TORCHVISION_WEIGHTS.get(self.model.backbone, "auto")
        if self.backbone_weights == "none" or self.model.backbone == "tiny":
            self.model.frozen_stages = 0  # random weights are not worth keeping

    def validate(self) -> None:
        super().validate()
        self.model = with_trained_decoder(self.model, self)
        self.require_at_least(1e-3, "crops.zoom_range")
        self.require_at_least(0, *(f"loss.{name}" for name in asdict(self.loss) if name != "pixel_weights"))
        self.require_at_least(0, "crops.jitter", "crops.colour_jitter", "crops.seek_buildings")
        self.require_at_least(1, "crops.zoom")
        self.require_at_least(16, "crops.size")
        if not 0 <= self.loss.ramp[0] <= self.loss.ramp[1] <= 1:
            raise UserError(f"--loss.ramp takes two rising shares of the run, from 0 to 1, not {self.loss.ramp}.")


# ---- Presets ----
# The defaults above are `quick`. `demo` applies on top of them when there is no --data.

PRESETS: dict[str, dict[str, Any]] = {
    "demo": {
        "model": {"backbone": "tiny", "widths": (96, 64, 48, 24)},
        "crops.size": 64,
        "tiles.views": 1,
        "batch_size": 8,
        "max_steps": 700,
        "eval_every": 350,
        "backbone_lr_scale": 1.0,
    },
    "paper": {  # the authors' recipe for CrowdAI
        "model": {"backbone": "resnet101", "unet": "published", "statistics": "synced", "dropout": 0.2},
        "model.widths": (256, 256, 256, 64, 128),
        "model.full_width": 32,
        "model.quarter_heads": False,
        "model.frozen_stages": 0,
        "crops": {"size": 300, "zoom_range": (0.75, 1.5), "colour_jitter": (0.05, 0.05, 0.5, 0.1), "seek_buildings": 0},
        "crops.interpolation": "bilinear",
        "loss": {"align": 1.0, "align90": 0.2, "dice": 0.2, "edge_boost": 0.0, "gap_boost": 50.0},
        "loss.pixel_weights": "class_and_size",
        "loss.calibration_batches": 25,
        "tiles": {"size": 1024, "overlap": 200, "views": 1, "zooms": ()},
        "polygonize": {"method": "asm", "fit": "published", "simplify": "published", "tolerance": 1.0},
        "finest_pixel_size": 0.0,
        "mosaic": False,
        "val_samples": 1000,
        "max_detections": 100,
        "epochs": 47,
        "batch_size": 40,
        "gradient_accumulation_steps": 2,  # to fit 22 GiB on one GPU
        "optimizer": "adam",
        "learning_rate": 0.04,  # 0.001 for each crop of the batch
        "backbone_lr_scale": 1.0,
        "weight_decay": 0.0,
        "max_grad_norm": 0.0,
        "warmup": 0.0,
        "schedule": "step",
        "lr_decay": 0.95,
        "lr_milestones": tuple(epoch / 47 for epoch in range(1, 47)),
        "eval_every": 20_000,
        "save_every": 5_000,
    },
}


# ---- Data ----
# A scene is an image with its buildings as polygons. Training takes random crops, and scoring a fixed grid of tiles.


def make_sets(cfg: Config) -> tuple[Sampler, dict[str, Tiles], Imagery]:
    """What to train on, what to score, and the bands, value range and pixel size that the network takes."""
    scenes, val_scenes = load_data(cfg, lazy=True)
    imagery = measure_imagery(scenes, cfg)
    crops = Crops(scenes, imagery, cfg.crops, cfg.loss.gap_boost > 0, cfg.loss.pixel_weights != "even")
    if cfg.data and not cfg.area:
        warn_of_unmapped(crops.ground)
    # A step's batch depends only on the seed and the step, which is what makes a resume exact.
    sampler = Sampler([crops], cfg)
    if cfg.overfit:
        return sampler, {"overfit": Tiles.of(crops, sampler.sources[0].indices)}, imagery
    val_sets = {name: Tiles(part, imagery, cfg.tiles.size, cfg.val_megapixels) for name, part in val_scenes.items()}
    return sampler, val_sets, imagery


# ---- Losses ----

MIN_LOSS_SCALE = 0.01  # crops with no wall give terms of 0, which nothing can be divided by


def loss_terms(outputs: Outputs, batch: Batch, cfg: LossConfig, shares: Shares = None) -> dict[str, Tensor]:
    """The seven terms, before scaling and weighting."""
    logits, frame_field = outputs
    truth = torch.stack([batch["interior"], batch["edge"]], dim=1)
    weight = pixel_weights(batch, cfg.pixel_weights, shares, cfg.edge_boost, cfg.gap_boost)
    return {
        "mask": mask_loss(logits, truth, batch["valid"], weight, cfg.dice),
        **field_losses(frame_field, batch),
        **coupling_losses(logits.sigmoid(), frame_field, batch["valid"]),
    }


def compute_losses(
    outputs: Outputs, batch: Batch, scales: Tensor, progress: float, cfg: LossConfig, shares: Shares = None
) -> dict[str, Tensor]:
    """Each term over its scale, and their weighted `total`, at this share of the run."""
    terms = loss_terms(outputs, batch, cfg, shares)
    losses = {name: terms[name] / scale for name, scale in zip(TERMS, scales, strict=True)}
    ramp = float(np.interp(progress, cfg.ramp, (0, 1)))  # the outputs are coupled only once each means something
    weights = {name: getattr(cfg, name) * (ramp if name in COUPLING_TERMS else 1) for name in TERMS}
    return {"total": torch.stack([weights[name] * losses[name] for name in TERMS]).sum(), **losses}


@torch.no_grad()
def calibrate(run: Run, cfg: LossConfig) -> None:
    """Set each term's scale to its mean on the untrained network, so that the weights mean the same on any data."""
    totals = Totals()
    for micro_batches in run.batches(run.sampler, range(cfg.calibration_batches)):
        for batch in micro_batches:
            totals.add(loss_terms(run.model(batch["image"]), batch, cfg, run.model.class_shares))
    means = totals.means()  # over all ranks
    run.model.loss_scales.copy_(torch.tensor([max(means.get(name, 1.0), MIN_LOSS_SCALE) for name in TERMS]))


# ---- Evaluation ----

LOSS_CROPS = 64  # of each validation set, for its loss
DRAWN_TILES = 4


@torch.no_grad()
def evaluate(model: FrameFieldNet, tiles: Tiles, cfg: Config, accelerator: Accelerator) -> dict[str, Any]:
    """Scores of the maps and the polygons. The baseline calls each tile one building, with walls along the axes."""
    scored = []
    for (tile,) in eval_batches(tiles, cfg, accelerator, collate=list):  # this rank's share
        maps = predict_maps(model, tile.image, tile.valid, cfg.tiles.views, cfg.tiles.zooms)
        scored.append((score_tile(tile, maps, polygonize(maps, cfg.polygonize)), score_baseline(tile)))
    everyone = [pair for part in ranks.gather(scored) for pair in part]  # AP is no sum, so it needs all tiles at once
    scores = summarise_with_baseline(everyone, cfg.max_detections)

    # The loss is taken on crops, as in training. Every term has its full weight, so that any two steps compare.
    losses = Totals()
    crops = tiles.crops(cfg.crops.size, LOSS_CROPS, cfg.loss.gap_boost > 0, cfg.loss.pixel_weights != "even")
    for batch in eval_batches(crops, cfg, accelerator):
        terms = compute_losses(model(batch["image"]), batch, model.loss_scales, 1.0, cfg.loss, model.class_shares)
        losses.add(terms, prefix="loss/")

    protocol = (
        f"{len(everyone)} of {tiles.total} tiles of up to {cfg.tiles.size} px, {cfg.tiles.description}, "
        f"{cfg.polygonize.description}, AP on {cfg.max_detections or 'all'} detections{cfg.val_note(len(tiles))}"
    )
    return {"count": len(everyone), "protocol": protocol, **scores, **losses.means()}


@torch.no_grad()
def draw(model: FrameFieldNet, sets: dict[str, Tiles], cfg: Config, accelerator: Accelerator) -> dict[str, np.ndarray]:
    """A sheet per set, of the same tiles every time."""
    if not accelerator.is_main_process:
        return {}
    count = 1 if cfg.dry_run else DRAWN_TILES
    sheets = {name: prediction_sheet(model, tiles, count, cfg.tiles, cfg.polygonize) for name, tiles in sets.items()}
    return {name: sheet for name, sheet in sheets.items() if sheet is not None}


def review(run: Run, val_sets: dict[str, Tiles], cfg: Config) -> None:
    """Score and draw, whichever is due."""
    if run.scores_due:
        with run.evaluating() as model:
            run.report({name: evaluate(model, data, cfg, run.accelerator) for name, data in val_sets.items()})
    if run.pictures_due:
        with run.evaluating() as model:
            run.pictures(draw(model, val_sets, cfg, run.accelerator))


# ---- Training ----


def train(cfg: Config, accelerator: Accelerator) -> None:
    set_up(cfg, accelerator)
    require_backbone(cfg)
    sampler, val_sets, imagery = make_sets(cfg)
    ranks.wait_for_all()
    facts = asdict(imagery) | backbone_facts(cfg.model.backbone, cfg)  # what prediction needs besides the options
    model = FrameFieldNet(cfg.model, len(imagery.bands), facts.get("backbone"))
    if cfg.loss.pixel_weights != "even":
        facts["class_shares"] = model.class_shares = measure_class_shares(sampler.sources[0])
    optimizer = make_optimizer(model, cfg)
    model, optimizer = accelerator.prepare(model, optimizer)

    # Run resumes from the newest checkpoint, if there is one, and exports the weights at the end.
    with Run(cfg, accelerator, model, optimizer, sampler, facts) as run:
        if run.from_scratch:
            run.model.backbone.load_pretrained(cfg.backbone_weights)
        scales, shares = run.model.loss_scales, run.model.class_shares
        if (scales == 1).all():  # weights that were trained before bring their own
            calibrate(run, cfg.loss)
        review(run, val_sets, cfg)  # due here with --init_from, or to make up an interrupted evaluation
        for step, micro_batches in run.steps():  # after each step, this logs, and saves if that is due
            apply_schedule(optimizer, step, cfg)
            for batch in micro_batches:
                with accelerator.accumulate(model):  # ranks exchange gradients only after the last micro-batch
                    with run.timed("forward"):
                        outputs = model(batch["image"])
                        terms = compute_losses(outputs, batch, scales, cfg.progress(step), cfg.loss, shares)
                    with run.timed("backward"):
                        accelerator.backward(terms["total"])
                run.record(terms)
                run.record({"iou": crop_iou(outputs.logits, batch)}, prefix="train")
            with run.timed("optimizer"):
                # This clips the gradient and updates the weights. If it is not finite, all ranks skip the update.
                grad_norm = step_if_finite(accelerator, optimizer, cfg.max_grad_norm)
                run.record_update(grad_norm)
                optimizer.zero_grad()
            review(run, val_sets, cfg)
    write_model_card(cfg)


# ---- Other modes ----
# With --checkpoint, `cfg` starts from the options that the run was trained with.


def load_model(cfg: Config, accelerator: Accelerator) -> tuple[FrameFieldNet, Imagery, Weights]:
    weights = Weights(cfg.checkpoint)
    imagery = trained_imagery(weights, PredictConfig.of(cfg))
    model = FrameFieldNet(cfg.model, len(imagery.bands), weights.facts.get("backbone"))
    weights.load_into(model)
    model.class_shares = weights.facts.get("class_shares")
    return accelerator.prepare_model(model, evaluation_mode=True).eval(), imagery, weights


def evaluate_checkpoint(cfg: Config, accelerator: Accelerator) -> None:
    model, imagery, weights = load_model(cfg, accelerator)
    val_scenes = load_val_scenes(cfg, lazy=True) or load_data(cfg, lazy=True)[1]
    val_sets = {name: Tiles(part, imagery, cfg.tiles.size) for name, part in val_scenes.items()}
    ranks.wait_for_all()
    results = {name: evaluate(model, tiles, cfg, accelerator) for name, tiles in val_sets.items()}
    save_pictures(cfg.folder, draw(model, val_sets, cfg, accelerator))
    write_results(cfg, weights.step, results)


def predict(cfg: Config, accelerator: Accelerator) -> None:
    model, _, weights = load_model(cfg, accelerator)
    scenes = read_scenes(cfg.data or [demo_folder() / "val"], cfg, need_labels=False)
    write_predictions(cfg.folder, scenes, Predictor(model, PredictConfig.of(cfg), weights))


def check(cfg: Config, accelerator: Accelerator) -> None:
    scenes, val_scenes = load_data(cfg, lazy=True)
    imagery = measure_imagery(scenes, cfg)
    for name, part in {"train": scenes, **val_scenes}.items():
        save_pictures(cfg.folder, {name: check_set(name, part, Tiles(part, imagery, cfg.tiles.size), cfg.crops.size)})
    save_pictures(cfg.folder, {"crops": sample_crops(Crops(scenes, imagery, cfg.crops), cfg.seed)})
    log.info(f"Pictures: {cfg.folder / 'pictures'}")


if __name__ == "__main__":
    launch(Config, PRESETS, train=train, eval=evaluate_checkpoint, predict=predict, check=check)
