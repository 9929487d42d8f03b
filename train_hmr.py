"""Human meshes from photos, under occlusion, after JOTR (Li et al., ICCV 2023).

A crop and a 2D pose, the guide, go in; a pose finder guides people who have none. Image features are lifted to a
volume, a transformer fuses the two, and a body's pose, shape and place come out. --body takes your own SMPL files.

    accelerate launch train_hmr.py                                     # generated demo data
    accelerate launch train_hmr.py --data clips/ coco/annotations/person_keypoints_train2017.json
    python train_hmr.py --mode check --data clips/
    python train_hmr.py --mode eval --checkpoint runs/hmr --guide none
    python train_hmr.py --mode predict --checkpoint runs/hmr --data photos/ clip.mp4

docs/hmr.md has the data layouts and the method. tasks/hmr/batch.py has every tensor's shape and unit.
"""

import logging
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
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
    config_from,
    eval_batches,
    global_counts,
    launch,
    make_optimizer,
    ranks,
    save_pictures,
    set_up,
    step_if_finite,
    stored_options,
    write_results,
)
from tasks.hmr import evaluation, losses, metrics
from tasks.hmr.batch import Batch, Outputs
from tasks.hmr.data.dataset import AugmentConfig
from tasks.hmr.data.demo import demo_data
from tasks.hmr.data.mocap import stock_poses
from tasks.hmr.data.prepare import Guide, prepare
from tasks.hmr.data.samples import collate
from tasks.hmr.data.splits import DataSet, Reader, ReadOptions, mix_weights, vary_scenes, with_depth
from tasks.hmr.geometry.body import Bodies, trained_bodies
from tasks.hmr.geometry.camera import CropConfig
from tasks.hmr.geometry.guide import GuideNoise
from tasks.hmr.model import contrast
from tasks.hmr.model.network import SUPERVISED_TERMS, MeshNet, ModelConfig, Network, network_from_facts
from tasks.hmr.paper import PAPER
from tasks.hmr.predict import export
from tasks.hmr.predict.detecting import DEFAULT_DETECTOR, DetectionConfig
from tasks.hmr.predict.predictor import PREDICT_OPTIONS, PredictConfig, Predictor
from tasks.hmr.predict.video import VideoOptions
from tasks.hmr.pretraining import FinderConfig, finder_facts, pretrain
from tasks.hmr.refinement import REFINE_STEPS
from tasks.moved import renamed
from tasks.vision.backbones import backbone_facts
from tasks.vision.card import write_model_card
from tasks.vision.pretrained import require_backbone

log = logging.getLogger("quartet")
EVAL_BATCH = 32

# ---- Options ----
# Each field is a flag and a YAML key, and its docstring is its help. BaseConfig has those that all scripts share.


@dataclass
class LossConfig:
    """The weight of each term. The first six are L1 errors, and are scaled again by weights that the model learns."""

    located: float = 0.5
    """The decoder's own joints in the volume, against the labelled ones."""
    located_fit: float = 0.5
    """The same, against the joints of the labelled body."""
    pose: float = 6.0
    """The joints' rotation matrices."""
    shape: float = 0.2
    """The body's betas."""
    keypoints: float = 6.0
    """The posed body's joints, projected into the crop."""
    joints: float = 12.0
    """The posed body's joints in 3D."""
    spotter: float = 0.3
    """The cross-entropy of the 2D pose that the model finds by itself."""
    prior: float = 0.1
    """The priors on poses and shapes that have no labels."""
    joint_contrast: float = 0.01
    """The contrast between joints of different kinds."""
    background_contrast: float = 0.01
    """The contrast between joints and the rest of the volume."""


@renamed(losses.RELEASED_WEIGHTS)
@dataclass
class Config(BaseConfig):
    task = "hmr"
    data_options = ("read", "fits", "data_weights", "guide")
    free_options = (*BaseConfig.free_options, "refine_steps", *PREDICT_OPTIONS)
    input_options = (*BaseConfig.input_options, "body", "joint_regressor", "fits", "read.image_dirs")

    max_steps: int = 600
    batch_size: int = 32
    optimizer: Literal["adamw", "adam", "sgd", "muon"] = added("muon", before="adamw")
    learning_rate: float = 1e-3
    backbone_lr_scale: float = 0.2
    warmup: float = 0.03
    max_grad_norm: float = 1.0
    best_metric: tuple[str, ...] = ("mpjpe:min", "pck10:max")
    val_samples: int = added(2000, before=0)

    model: ModelConfig = field(default_factory=ModelConfig)
    finder: FinderConfig = field(default_factory=FinderConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    objective: losses.Objective = field(default_factory=losses.Objective)
    crop: CropConfig = field(default_factory=CropConfig)
    guide_noise: GuideNoise = field(default_factory=GuideNoise)
    read: ReadOptions = field(default_factory=ReadOptions)
    body: tuple[Path, ...] = ()
    """Your SMPL .pkl or .npz files (neutral, and male and female if you have them), or their folder."""
    joint_regressor: Path | None = None
    """The 17 x 6890 Human3.6M regressor (.npy), to score the joints that published figures use."""
    guide: Guide | None = None
    """The 2D pose that the model is given. Default: `noisy` in evaluation, and `labels` in prediction."""
    fits: tuple[Path, ...] = ()
    """A file of SMPL fits, or `none`, for each --data path. Default: a file of fits beside the annotations."""
    share_2d: float = 0.2
    """Share of the samples that come from data sets without true 3D labels."""
    data_weights: tuple[float, ...] = ()
    """Share of the samples for each --data path, in place of share_2d."""
    generated_poses: float = 0.35
    """Share of rendered people given a generated pose. Above 0, they also join data that has no 3D labels at all."""
    stock: Literal["everyday", "varied"] = added("varied", before="everyday")
    """The generated poses. `varied` adds squatting, kneeling, lying, climbing, jumping and sport."""
    blank_guides: float = 0.15
    """Share of training samples that have only a box. With a pose finder, its errors are imitated for them."""
    contrast_start: float = 0.8
    """Share of the run after which the contrastive terms count: 0 to fine-tune with --init_from, 1 for never."""
    contrast_restart: bool = False
    """Clear the optimizer's moments at that point, as a separate stage would."""

    refine_steps: int = added(REFINE_STEPS, before=0)
    """Fit each body to its guide, or else to the finder's keypoints, in `predict` and for the scores in refined/."""
    detector: str = DEFAULT_DETECTOR
    """In `predict`: finds the people in photos and video without boxes. A hub name, a folder, or `none`."""
    detection: DetectionConfig = field(default_factory=DetectionConfig)
    video: VideoOptions = field(default_factory=VideoOptions)

    def validate(self) -> None:
        super().validate()
        for group in (self.model, self.finder, self.augment, self.guide_noise, self.read):
            group.validate()
        self.require_at_least(0, *(f"loss.{term}" for term in asdict(self.loss)), "refine_steps")
        for name in ("share_2d", "generated_poses", "blank_guides", "contrast_start"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"--{name} is a share, from 0 to 1.")
        if self.mode in ("train", "check") and len(self.fits) not in (0, len(self.data)):
            raise UserError("--fits takes one file, or `none`, for each --data path.")


# ---- Presets ----
# The defaults above are `quick`. `demo` applies on top of them when there is no --data.

PRESETS: dict[str, dict[str, Any]] = {
    "demo": {
        "max_steps": 900,
        "optimizer": "adamw",
        "learning_rate": 2e-3,
        "eval_every": 300,
        "model": {"backbone": "tiny", "crop_size": 64},
        "finder": {"model": "none"},
        "backbone_lr_scale": 1.0,
        "stock": "everyday",
        "generated_poses": 0.8,
    },
    "paper": PAPER,  # the published network, crops, losses and schedule
}


# ---- Data ----
# A sample is one person: a crop of a photo, or a captured pose that `prepare` renders on the device, inside the step.


def reader(cfg: Config, close_up: int = 0) -> Reader:
    bodies = Bodies(cfg.body, cfg.joint_regressor)
    return Reader(cfg.read, bodies, cfg.model.crop_size, cfg.augment, cfg.crop, close_up=close_up)


def load_data(cfg: Config, close_up: int = 0) -> tuple[list[DataSet], list[float], dict[str, DataSet]]:
    """The training sets, their shares of the samples, and the validation sets by name."""
    val_paths = cfg.val_paths
    if not cfg.data and not val_paths:
        val_paths = {"val": demo_data() / "val", "occluded": demo_data() / "val:occluded"}
    train_sets, val_sets = reader(cfg, close_up).read_all(cfg.data or [demo_data()], val_paths, cfg.fits)
    ranks.wait_for_all()  # another machine may still be indexing
    weights = list(cfg.data_weights) or mix_weights(train_sets, cfg.share_2d)
    if cfg.generated_poses and not cfg.overfit:  # rendered poses join data that has no 3D labels
        train_sets, weights = with_depth(train_sets, weights, cfg.share_2d, cfg.stock)
    vary_scenes(train_sets, cfg.generated_poses, cfg.stock)
    return train_sets, weights, val_sets


# ---- Losses ----


def compute_losses(
    model: Network, outputs: Outputs, batch: Batch, counts: dict[str, Tensor], cfg: Config
) -> dict[str, Tensor]:
    """Each term unweighted, and their weighted total. `counts` has the number of people with each kind of label."""
    terms = {}
    if isinstance(model, MeshNet):  # the published network has no spotter
        terms["spotter"] = losses.spotter_loss(outputs["spots"], model.spotter.cells, batch).mean()
    oddness = model.prior(outputs["rotations"])
    terms["prior"] = losses.implausibility(outputs, batch, oddness, cfg.objective.priors).mean()
    total = cfg.loss.spotter * terms.get("spotter", 0) + cfg.loss.prior * terms["prior"]
    labelled = losses.labelled_people(batch)
    # Each L1 term has a learned variance, which gives more weight to the terms that the model fits well.
    for name, variance in zip(SUPERVISED_TERMS, outputs["loss_variances"], strict=True):
        terms[name] = losses.supervised_error(name, outputs, batch).sum() / counts[name]
        if weight := getattr(cfg.loss, name):
            total = total + losses.learned_weighting(weight * terms[name], variance, labelled[name] / counts[name])
    return {"total": total, **terms}


def add_contrast(terms: dict[str, Tensor], features: Tensor, cfg: Config, pairs: str = "all") -> dict[str, Tensor]:
    """The last stage: features at a joint should be like those at the same joint of other people, and no others."""
    joint, background = contrast.contrastive_terms(features, pairs)
    total = terms["total"] + cfg.loss.joint_contrast * joint + cfg.loss.background_contrast * background
    return terms | {"total": total, "joint_contrast": joint, "background_contrast": background}


# ---- Evaluation ----


@torch.no_grad()
def evaluate(model: Network, data: Any, bodies: Bodies, cfg: Config, accelerator: Accelerator) -> dict[str, Any]:
    """The baseline answers with the mean pose. The guide is scored too, since it may give the 2D answer away."""
    totals, guide = Totals(), cfg.guide or "noisy"
    for batch in eval_batches(data, cfg, accelerator, EVAL_BATCH, collate):
        batch = prepare(batch, bodies, guide, objective=cfg.objective)
        outputs = model(batch)
        totals.add({"people": batch["index"], **metrics.score(model, outputs, batch, bodies, cfg.refine_steps)})
        terms = compute_losses(model, outputs, batch, losses.labelled_people(batch), cfg)
        terms = add_contrast(terms, contrast.volume_features(model.volume, outputs, batch), cfg)
        totals.add(evaluation.for_each_person(terms, batch), prefix="loss/")
    protocol = evaluation.protocol(data, bodies, guide, cfg.refine_steps, finds_poses=model.close_up > 0)
    result = totals.result(protocol + cfg.val_note(len(data)))
    result.pop("people", None)  # it only gave the count
    # Without the learned weights, which change as the run goes on, the totals of all steps can be compared.
    result["loss/total"] = sum(weight * result.get(f"loss/{term}", 0) for term, weight in asdict(cfg.loss).items())
    return result


@torch.no_grad()
def draw(
    model: Network, sets: dict[str, Any], bodies: Bodies, cfg: Config, accelerator: Accelerator
) -> dict[str, np.ndarray]:
    """A sheet per set, of the same people every time."""
    own_sets = sets if accelerator.is_main_process else {}
    return evaluation.sheets(model, own_sets, bodies, cfg.guide or "noisy", people=4 if cfg.dry_run else 16)


def review(run: Run, train_set: DataSet, val_sets: dict[str, Any], bodies: Bodies, cfg: Config) -> None:
    """Score and draw, whichever is due."""
    if run.scores_due:
        with run.evaluating() as model:
            run.report({name: evaluate(model, data, bodies, cfg, run.accelerator) for name, data in val_sets.items()})
    if run.pictures_due:
        with run.evaluating() as model:
            sets = val_sets if cfg.overfit else {"train": train_set, **val_sets}
            run.pictures(draw(model, sets, bodies, cfg, run.accelerator))


# ---- Training ----


def train(cfg: Config, accelerator: Accelerator) -> None:
    set_up(cfg, accelerator)
    # Missing files are refused before the data is read, which can take minutes.
    require_backbone(cfg)
    bodies = Bodies(cfg.body, cfg.joint_regressor)
    if cfg.init_from and (fault := bodies.mismatch(Weights(cfg.init_from).facts)):
        log.warning(f"{fault} The shapes will have to be learned again.")
    facts = bodies.facts() | backbone_facts(cfg.model.backbone, cfg) | finder_facts(cfg)  # stored with the weights
    model = network_from_facts(cfg.model, bodies.of(), facts)

    train_sets, weights, val_sets = load_data(cfg, model.close_up)
    # A step's batch depends only on the seed and the step, which is what makes a resume exact.
    sampler = Sampler(train_sets, cfg, weights=weights, collate=collate)
    # Training mixes clean, noisy and blank guides. --overfit keeps each sample's guide as it is scored.
    guide: Any = (cfg.guide or "noisy") if cfg.overfit else "training"
    options = guide, cfg.blank_guides, cfg.guide_noise, cfg.objective, "finder" in facts
    scored_sets = {"overfit": evaluation.Selection(sampler.sources)} if cfg.overfit else val_sets

    metrics.fit_means(model, train_sets, stock_poses(cfg.stock))  # the model starts at the data's mean pose
    pretrain(model, train_sets, bodies, cfg, accelerator.device)  # a new run's pose finder and lifter, then frozen
    if cfg.backbone_weights != "none":
        model.freeze_early_stages()
    optimizer = make_optimizer(model, cfg)
    model, optimizer = accelerator.prepare(model, optimizer)
    bodies.to(accelerator.device)

    # Run resumes from the newest checkpoint, if there is one, and exports the weights at the end.
    with Run(cfg, accelerator, model, optimizer, sampler, facts) as run:
        if run.from_scratch:
            run.model.backbone.load_pretrained(cfg.backbone_weights)
        # Due before the first step with --init_from, for a "before", and to make up an interrupted evaluation.
        review(run, train_sets[0], scored_sets, bodies, cfg)
        for step, micro_batches in run.steps():  # after each step, this logs, and saves if that is due
            apply_schedule(optimizer, step, cfg)
            with run.timed("render"):
                batches = [prepare(batch, bodies, *options) for batch in micro_batches]
            # Dividing by the whole batch's counts gives the same gradient however the batch is split.
            counts = global_counts([losses.labelled_people(batch) for batch in batches], accelerator)
            # The contrast compares people across the whole batch, so their features are pooled over ranks.
            contrasting = cfg.progress(step, done=True) > cfg.contrast_start
            pool = contrast.Pool(run.model, batches, accelerator) if contrasting else None
            if contrasting and cfg.contrast_restart and cfg.progress(step) <= cfg.contrast_start:
                optimizer.state.clear()
            for number, batch in enumerate(batches):
                with accelerator.accumulate(model):  # ranks exchange gradients only after the last micro-batch
                    with run.timed("forward"):
                        outputs = model(batch)
                        terms = compute_losses(run.model, outputs, batch, counts, cfg)
                        if pool is not None:
                            terms = add_contrast(terms, pool.gather(number, outputs), cfg, cfg.objective.pairs)
                    with run.timed("backward"):
                        accelerator.backward(terms["total"])
                run.record(terms)
            with run.timed("optimizer"):
                # This clips the gradient and updates the weights. If it is not finite, all ranks skip the update.
                grad_norm = step_if_finite(accelerator, optimizer, cfg.max_grad_norm)
                run.record_update(grad_norm)
                optimizer.zero_grad()
            review(run, train_sets[0], scored_sets, bodies, cfg)
    write_model_card(cfg)


# ---- Other modes ----
# With --checkpoint, `cfg` starts from the options that the run was trained with.


def load_model(cfg: Config, accelerator: Accelerator) -> tuple[Network, Bodies, Weights]:
    weights = Weights(cfg.checkpoint)
    bodies = trained_bodies(weights.facts, cfg.body, cfg.joint_regressor)
    model = network_from_facts(cfg.model, bodies.of(), weights.facts)
    weights.load_into(model)
    return accelerator.prepare_model(model, evaluation_mode=True).eval(), bodies.to(accelerator.device), weights


def evaluate_checkpoint(cfg: Config, accelerator: Accelerator) -> None:
    model, bodies, weights = load_model(cfg, accelerator)
    val_sets = reader(cfg, model.close_up).read_all((), cfg.val_paths)[1] or load_data(cfg, model.close_up)[2]
    ranks.wait_for_all()
    if not val_sets:
        raise UserError("This run has no validation set. Give --data or --val_data.")
    results = {name: evaluate(model, data, bodies, cfg, accelerator) for name, data in val_sets.items()}
    save_pictures(cfg.folder, draw(model, val_sets, bodies, cfg, accelerator))
    write_results(cfg, weights.step, results)


def predict(cfg: Config, accelerator: Accelerator) -> None:
    export.refuse_to_replace(cfg.data, cfg.folder)
    model, _, weights = load_model(cfg, accelerator)
    predictor = Predictor(model, config_from(PredictConfig, stored_options(cfg)), weights)
    predictor.write(cfg.data or [demo_data() / "val"], cfg.folder)


def check(cfg: Config, accelerator: Accelerator) -> None:
    paths = {f"data_{number}": path for number, path in enumerate(cfg.data or [demo_data()], start=1)}
    fits = dict(zip(paths, cfg.fits, strict=False))
    cfg.read.check_images = True  # training looks at every photo only in a small set
    data_reader = replace(reader(cfg), afresh=True)
    for name, path in (paths | cfg.val_paths).items():
        data = data_reader.read(path, fits.get(name))
        save_pictures(cfg.folder, {name: evaluation.inspect(data, path, data_reader.bodies)})
    log.info(f"Pictures: {cfg.folder / 'pictures'}")


if __name__ == "__main__":
    launch(Config, PRESETS, train=train, eval=evaluate_checkpoint, predict=predict, check=check)
