"""The limits on this task's options, and the facts that follow from them."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from common import BaseConfig, UserError
from tasks.depth.data.dataset import ViewConfig
from tasks.depth.model.convnext import weights_source
from tasks.depth.model.network import OWN_BACKBONES, ModelConfig
from tasks.vision.backbones import MAX_STAGES, backbone_facts
from tasks.vision.pretrained import require_backbone


def encoder_facts(model: ModelConfig, cfg: BaseConfig) -> dict[str, Any]:
    """What the weights must carry to build the encoder again. Only a hub's or a folder's needs anything."""
    return {} if model.backbone in OWN_BACKBONES else backbone_facts(model.backbone, cfg)


def require_encoder(cfg: Any) -> None:
    """`require_backbone`, for this task's own encoders too. Of a built-in one's, it only fetches the named weights."""
    if cfg.model.backbone in OWN_BACKBONES:
        source = weights_source(cfg.model.backbone, cfg.backbone_weights)
        cfg = replace(cfg, model=replace(cfg.model, backbone="tiny"), backbone_weights=source)
    require_backbone(cfg)


def for_training(model: ModelConfig, views: ViewConfig, overfit: bool) -> tuple[ModelConfig, ViewConfig]:
    """The options with what follows from the others filled in."""
    if model.refine:  # the branches must go on seeing images of the size that they have learned
        pixels = views.size[0] * views.size[1] if views.size else views.pixels
        model = replace(model, branch_pixels=0 if views.published else pixels)
    if not model.refine or views.published:  # nothing then shrinks larger images for the branches
        views = replace(views, eval_pixels=0)
    if overfit:  # score the very views that are trained on, in the same way
        model = replace(model, eval_zoom=1.0, eval_near_bias=0.0, eval_rounds=0)
        views = replace(views, eval_sources=views.sources)
    return model, views


def validate_shared(cfg: Any) -> None:
    """Refuse values of `model`, `views`, `read` and `depth_range` that cannot work, in a Config or a PredictConfig."""
    at_least = partial(BaseConfig.require_at_least, cfg)
    at_least(1, "model.stages", "model.shrink", "model.match_channels", "model.convs", "model.eval_zoom")
    at_least(2, "model.planes", "model.bins", "model.head_width")
    at_least(
        0, "model.match_stages", "model.plane_power", "model.eval_near_bias", "model.branch_pixels", "model.eval_rounds"
    )
    at_least(cfg.model.match_stages, "model.stages")
    if cfg.model.match_stages and cfg.model.eval_zoom != 1:
        raise UserError("--model.match_stages needs --model.eval_zoom 1: the encoder knows one image size.")
    _validate_parts(cfg.model)
    at_least(1, "views.sources", "views.eval_sources")
    at_least(0, "views.eval_pixels", "views.augment.gamma_share", "views.augment.sweep_jitter")
    at_least(16, "views.pixels", "views.size")
    at_least(1e-9, "views.angle", "read.depth_scale", "read.pose_scale", "depth_range")
    _require_ascending("depth_range", cfg.depth_range)


def _validate_parts(model: ModelConfig) -> None:
    """Refuse choices of the network's parts that do not fit together."""
    published = model.heads == "published"
    if model.backbone in OWN_BACKBONES and model.stages > MAX_STAGES:
        raise UserError(f"A backbone has 1 to {MAX_STAGES} stages, not {model.stages}.")
    if not model.contrast and not (model.match_stages and model.shrink == 1):
        raise UserError(
            "--model.no_contrast matches the encoder's maps. Give --model.match_stages and --model.shrink 1."
        )
    if published and not (model.stages >= 2 and model.shrink == model.eval_zoom == 1):
        raise UserError("--model.heads published needs --model.shrink 1, --model.eval_zoom 1 and 2 or more stages.")
    if model.exchange_back and not published:
        raise UserError("--model.exchange_back needs published heads. With light ones, add --model.no_exchange_back.")


def validate_scoring(cfg: Any) -> None:
    """Refuse values of `score_range` and `pose_noise` that cannot work."""
    _require_ascending("score_range", cfg.score_range)
    if cfg.pose_noise and cfg.mode == "train":
        raise UserError("--pose_noise is for --mode eval. In training, --views.augment.noise_share sets the noise.")
    for setting in cfg.pose_noise:
        if not re.fullmatch(r"identity|\d*\.?\d+(e-\d+)?", setting):
            raise UserError(f"--pose_noise takes numbers such as 0.025, and `identity`, not {setting}.")


def _require_ascending(name: str, depths: tuple[float, float] | None) -> None:
    if depths and not depths[0] < depths[1]:
        raise UserError(f"--{name} takes the nearest depth, then the farthest.")
