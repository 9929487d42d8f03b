"""What can be refused before the data is read: options that cannot work, and weights that cannot be had."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from common import UserError, divisible_batch
from tasks.reconstruction.data.anatomy import given_legs
from tasks.reconstruction.data.extractors import Extractor, kind_without_files
from tasks.reconstruction.data.footage.options import choice_of
from tasks.vision.dino import DINO_WEIGHTS, V1_WEIGHTS
from tasks.vision.pretrained import require_backbone

DINOS = {"dino": V1_WEIGHTS, "dinov2": DINO_WEIGHTS}
FEATURE_FILE = re.compile(r"[_.-]feat\d+\.", re.IGNORECASE)
GLANCED_FILES = 2000
MAX_GAP = 0.4  # half of what is not held out


def validate_options(cfg: Any) -> None:
    """Refuse the values of the script's Config that cannot work."""
    cfg.model.validate()
    cfg.masks.validate()
    choice_of(cfg.clips)
    given_legs(cfg.clips.legs)
    if cfg.clips.legs and not (cfg.model.has_body_plan and cfg.model.legs):
        raise UserError("--clips.legs needs a body plan with legs. Without one, --model.legs 0 or 4 holds for all.")
    if not 0 <= cfg.clips.held_out_gap <= MAX_GAP:
        raise UserError(f"--clips.held_out_gap is a share of each video, from 0 to {MAX_GAP}.")
    for minimum, group, names in (
        (0, "loss.", vars(cfg.loss)),
        (0, "stages.", vars(cfg.stages)),
        (0, "clips.", ("skip_first", "skip_last", "held_out_stills", "color_jitter")),
        (1, "clips.", ("window", "stride", "min_frames", "max_frames", "object_id")),
        (1, "model.", ("layers", "deformations", "bank_size", "bank_top", "extent", "grid_stride", "probe_points")),
        (0, "model.", ("corrections",)),
        (3, "model.", ("octaves",)),
        (8, "model.", ("input_size", "render_size", "width", "code_size")),
        (0, "", ("field_lr_scale", "refine_steps")),
        (1, "", ("aux_batch_size", "fps")),
        (32, "", ("feature_size",)),
    ):
        cfg.require_at_least(minimum, *(group + name for name in names))
    photos = cfg.aux_batch_size if cfg.aux_data and cfg.mode == "train" and not cfg.overfit else None
    if photos and (shareable := divisible_batch(photos, cfg)) != photos:
        raise UserError(f"The processes and micro-batches cannot share --aux_batch_size {photos}. Use {shareable}.")
    if not cfg.real_masks:
        raise UserError("--real_masks needs a value.")
    if cfg.keypoints and not cfg.keypoints.exists():
        raise UserError(f"--keypoints {cfg.keypoints} does not exist. Check the path.")


def require_weights(cfg: Any) -> None:
    """Fetch a new run's pretrained encoder, and the network of its --features."""
    _require_network(cfg, cfg.model.backbone, cfg.backbone_weights)
    if cfg.features != "auto":
        _require_features(cfg, cfg.features)
        return
    # `auto` needs no network if the data brings feature files. All names are looked at only before a refusal.
    seen: set[Path] = set()
    names = (name for path in cfg.data for name in _file_names(path.parent if path.is_file() else path, seen))
    if any(map(FEATURE_FILE.search, islice(names, GLANCED_FILES))):
        return
    try:
        _require_features(cfg, kind_without_files(cfg.backbone_weights, cfg.model.backbone))
    except UserError:
        if not any(map(FEATURE_FILE.search, names)):
            raise


def _require_features(cfg: Any, kind: str) -> None:
    extractor = Extractor.of(kind, cfg.model.backbone, cfg.backbone_weights, cfg.feature_size, "cpu")
    fetched = (extractor.backbone, extractor.weights) == (cfg.model.backbone, cfg.backbone_weights)
    if not extractor.uses_network or (fetched and not cfg.init_from):
        return
    try:  # --init_from brings an encoder, but the targets are made anew
        _require_network(replace(cfg, init_from=None), extractor.backbone, extractor.weights)
    except UserError as error:
        raise UserError(f"The {kind} features need their network's weights. {error}") from None


def _require_network(cfg: Any, name: str, weights: str) -> None:
    if name in DINOS:  # their architecture is built in, as that of `tiny` is, so only the file is looked for
        name, weights = "tiny", DINOS[name] if weights == "auto" else weights
    require_backbone(replace(cfg, model=replace(cfg.model, backbone=name), backbone_weights=weights))


def _file_names(top: Path, seen: set[Path]) -> Iterator[str]:
    for folder, inner, names in os.walk(top, followlinks=True):
        if (real := Path(folder).resolve()) in seen:  # a loop of links
            inner.clear()
        else:
            seen.add(real)
            yield from names
