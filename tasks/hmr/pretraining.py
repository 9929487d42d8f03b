"""What a new run on real data trains before its first step: the pose finder, and the lifter.

Each result goes into the cache, under a name that covers its data and options. One process does the work while the
others wait. Both networks are then frozen parts of the model, so a resume and a trained model never come back here.
"""

import copy
import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

from common import UserError, added, cached_folder, heartbeat, ranks
from common.muon import Muon
from tasks.hmr.batch import Batch
from tasks.hmr.data.close_ups import CloseUps
from tasks.hmr.data.mocap import Mocap, stock_poses
from tasks.hmr.data.prepare import training_guide
from tasks.hmr.data.random_draws import GUIDE_DRAWS
from tasks.hmr.data.sketches import draw_sketches
from tasks.hmr.data.splits import DataSet
from tasks.hmr.geometry.body import Bodies
from tasks.hmr.geometry.guide import FOUND_WITHIN, GuideNoise, within_crop
from tasks.hmr.geometry.joints import COCO, indices
from tasks.hmr.losses import finder_loss, masked_l1
from tasks.hmr.model.base import PARTS, Network
from tasks.hmr.model.finder import Finder, Head, read_peaks, require_transformer
from tasks.hmr.model.network import MeshNet
from tasks.vision.adapter import read_architecture
from tasks.vision.backbones import stored_headers
from tasks.vision.pretrained import read_pretrained

log = logging.getLogger("quartet")

CACHE_VERSION = 1  # raise it after a change to this file, or the cache will answer with what the old code made
HEAD_BATCH, HEAD_RATE, HEAD_DECAY = 16, 3e-3, 0.1
SIDES = ("left", "right")
SQUARE_ON = 0.125  # crop units from a person's right to their left, from which they face the camera fully
FACING_RIDGE = 0.3
LIFTER_BATCH, LIFTER_RATE = 256, 3e-3
SKETCH_USES, MOST_SKETCHES = 6, 200_000  # each use has another guide
IMITATED = 0.25  # share of the lifter's guides that imitate the finder
WARMUP = 0.05
DRY_RUN = {"crops": 8, "steps": 2, "lifter_steps": 2}


@dataclass
class FinderConfig:
    """The pose finder, which guides people who come without a 2D pose. A new run trains it before its first step."""

    model: str = added("facebook/dinov2-small", before="none")
    """Its frozen encoder: a vision transformer's hub name or folder. `none` does without the finder and the lifter."""
    patches: int = 14
    """Side of its crops, in the encoder's patches."""
    crops: int = 1300
    """How many it learns from. Their features are cached, at 0.3 MB each. Raise it, and the steps, for a large set."""
    steps: int = 350
    """Updates of its head."""
    lifter_steps: int = 2400
    """Updates of the lifter, which learns without pictures to make the first estimate from a 2D pose."""

    def validate(self) -> None:
        if min(self.patches, self.crops, self.steps) < 1 or self.lifter_steps < 0:
            raise UserError("--finder.patches, crops and steps must be at least 1, and lifter_steps at least 0.")


def finder_facts(cfg: Any) -> dict[str, Any]:
    """`{"finder": FinderFacts}` if the run has one. A run that starts from trained weights has theirs, if any."""
    name = cfg.finder.model
    wanted = name != "none" and cfg.backbone_weights != "none" and cfg.model.network == "spotter"
    if header := next(stored_headers(cfg), None):
        keeps = name != "none" and cfg.model.network == "spotter"
        facts = {key: value for key, value in header["facts"].items() if key == "finder" and keeps}
        asked = sorted(option for option in cfg.given_options if option.startswith("finder."))
        if facts and asked and (cfg.init_from or cfg.continue_from):
            log.warning(f"--{asked[0]} has no effect: the pose finder is that of the weights that the run starts from.")
        if facts and header["config"]["model"]["guide_width"] != cfg.model.guide_width:
            raise UserError("--model.guide_width is also the trained lifter's. Keep it, or give --finder.model none.")
        if cfg.init_from and wanted and not facts:
            log.warning(f"{cfg.init_from} has no pose finder, so this run has none. Only a new run trains one.")
        return facts
    if not wanted or cfg.overfit:
        return {}
    try:
        architecture = read_architecture(name)
        read_pretrained(name)
    except UserError as error:
        cause = str(error).split(" Give --backbone_weights")[0].rstrip(".") + "."
        raise UserError(
            f"The pose finder's encoder cannot be had. {cause} Give --finder.model its folder, or `none` to do without."
        ) from None
    require_transformer(name, architecture)
    return {"finder": {"name": name, "architecture": architecture, "patches": cfg.finder.patches}}


def pretrain(model: Network, sets: Sequence[DataSet], bodies: Bodies, cfg: Any, device: torch.device) -> None:
    """Train the finder and the lifter of a new model, or fetch them from the cache. Every rank must call it."""
    if not isinstance(model, MeshNet) or model.finder is None or any(stored_headers(cfg)):
        return
    options = replace(cfg.finder, **DRY_RUN) if cfg.dry_run else cfg.finder
    # The lifter needs poses to stage, so generated ones stand in for data that has no motion capture.
    motion = [data for data in sets if isinstance(data, Mocap)] or [Mocap([stock_poses(cfg.stock)], model.close_up)]
    photos = [data for data in sets if not isinstance(data, Mocap)]
    model.to(device)
    model.finder.encoder.load_pretrained()
    close_ups = CloseUps([*photos, *motion], options.crops, model.close_up, bodies.to(device))
    _train_finder(model.finder, close_ups, options.steps, cfg.seed)
    if options.lifter_steps:
        _train_lifter(model, motion, options.lifter_steps, cfg.guide_noise, cfg.seed)
    ranks.wait_for_all()  # another machine may still be at it


# ---- The finder ----


def _train_finder(finder: Finder, close_ups: CloseUps, steps: int, seed: int) -> None:
    source = [_checksum(finder.encoder.net), finder.head.features.in_features, close_ups.identity()]
    trained = nn.ParameterDict({"head": finder.head, "calibration": finder.calibration})

    def write(folder: Path) -> None:
        features, labels = _features(finder, close_ups, source)
        held_out = labels["held_out"]
        # A head is surer and better on its own people than on new ones, so a twin that lacks some shows how far off
        # the confidences are. Photos are what it will meet.
        judged = held_out & labels["is_photo"] if (held_out & labels["is_photo"]).any() else held_out
        report = "too few people to calibrate it"
        if judged.any() and not held_out.all():
            twin = copy.deepcopy(finder.head)
            _fit_head(twin, features, labels, ~held_out, round(steps * (~held_out).float().mean().item()), seed)
            report = _calibrate(finder.calibration, twin, features, labels, judged)
        _fit_head(finder.head, features, labels, torch.ones_like(held_out), steps, seed)
        save_file(_on_host(trained), folder / "finder.safetensors")
        (folder / "report.txt").write_text(report)

    folder = cached_folder(f"hmr/finder-{_digest(source, _checksum(finder.head), steps, seed)}", write)
    trained.load_state_dict(load_file(folder / "finder.safetensors"))
    rendered, report = len(close_ups) - close_ups.photo_count, (folder / "report.txt").read_text()
    log.info(f"Pose finder: {close_ups.photo_count} crops of photos and {rendered} rendered ones; {report}")
    if not close_ups.photo_count:
        log.warning("The pose finder has seen no photo. Add some with keypoints to --data if it is to work on photos.")


def _features(finder: Finder, close_ups: CloseUps, source: object) -> tuple[np.ndarray, dict[str, Tensor]]:
    """float16 (N, cells, C), which stay on disk, and the rest of `CloseUps.batches`, on the host."""

    @torch.no_grad()
    def write(folder: Path) -> None:
        parts = []
        with (folder / "features.f16").open("wb") as file, _progress("features", total=len(close_ups)) as bar:
            for batch in close_ups.batches():
                file.write(finder.describe(batch.pop("image")).half().numpy(force=True).tobytes())
                parts.append({key: value.cpu() for key, value in batch.items()})
                bar.update(len(batch["box"]))
                heartbeat()
        if not parts:
            raise UserError("None of the training photos can be read. --mode check says why.")
        save_file({key: torch.cat([part[key] for part in parts]) for key in parts[0]}, folder / "labels.safetensors")

    folder = cached_folder(f"hmr/features-{_digest(source)}", write)
    labels = load_file(folder / "labels.safetensors")
    shape = (len(labels["box"]), len(finder.head.cells), finder.head.features.in_features)
    return np.memmap(folder / "features.f16", np.float16, "r", shape=shape), labels


def _read(head: Head, features: np.ndarray, labels: dict[str, Tensor], rows: np.ndarray) -> tuple[Tensor, ...]:
    """The head's log-probabilities for some close-ups, their keypoints, and which of those count."""
    device = head.cells.device
    box, keypoints, counts = (labels[key][rows].to(device) for key in ("box", "keypoints", "counts"))
    return head(torch.from_numpy(features[rows]).to(device).float(), box), keypoints, counts


def _fit_head(head: Head, features: np.ndarray, labels: dict[str, Tensor], used: Tensor, steps: int, seed: int) -> None:
    rows, rng = np.flatnonzero(used.numpy()), np.random.default_rng(seed)
    _fit_facing(head, features, labels, rows)

    def loss() -> Tensor:
        maps, keypoints, counts = _read(head, features, labels, rng.choice(rows, HEAD_BATCH))
        return finder_loss(maps, keypoints, counts, head.cells)

    torch.manual_seed(seed)  # for the dropout
    _minimise(loss, head, steps, HEAD_RATE, HEAD_DECAY, "finder")


def _fit_facing(head: Head, features: np.ndarray, labels: dict[str, Tensor], rows: np.ndarray) -> None:
    """A ridge regression of which way people face, which the sides of their shoulders and hips tell."""
    summaries, device = [], head.cells.device
    for some in np.array_split(rows, 1 + len(rows) // HEAD_BATCH):
        described = torch.from_numpy(features[some]).to(device).float()
        summaries.append(head.summary(described, labels["box"][some].to(device)).cpu())
    left, right = (labels["keypoints"][rows][:, indices([f"{side}_shoulder", f"{side}_hip"], COCO)] for side in SIDES)
    pairs = left[..., 2] * right[..., 2]
    across = ((left - right)[..., 0] * pairs).sum(1) / pairs.sum(1).clamp(min=1)
    facing = (across / SQUARE_ON).clamp(-1, 1)

    inputs = torch.cat(summaries)
    mean, deviation = inputs.mean(0), inputs.std(0, correction=0) + 1e-6
    inputs = (inputs - mean) / deviation
    moments = inputs.T @ inputs / len(rows) + FACING_RIDGE * torch.eye(len(mean))
    weights = torch.linalg.solve(moments, inputs.T @ facing / len(rows)) / deviation
    head.facing.copy_(torch.cat([weights, (facing.mean() - weights @ mean)[None]]))


def _calibrate(calibration: Tensor, head: Head, features: np.ndarray, labels: dict[str, Tensor], judged: Tensor) -> str:
    """Fit the log-odds' slope and offset on close-ups that `head` has not seen, and say how it does on them."""
    rows, parts = np.flatnonzero(judged.numpy()), []
    for start in range(0, len(rows), HEAD_BATCH):
        maps, keypoints, counts = _read(head, features, labels, rows[start : start + HEAD_BATCH])
        points, odds = read_peaks(maps[..., :-1].exp(), head.cells)
        labelled = keypoints[..., 2] > 0
        right = labelled & ((points - keypoints[..., :2]).norm(dim=-1) <= FOUND_WITHIN)
        parts.append(torch.stack([odds, right.float(), labelled.float()], -1)[counts].cpu())
    odds, right, labelled = torch.cat(parts).unbind(-1)
    calibration.copy_(logistic_fit(odds, right))
    kind = "photos" if labels["is_photo"][judged].any() else "renderings"
    return f"PCK@0.1 {right.sum() / labelled.sum().clamp(min=1):.2f} on augmented {kind} that were held out from a twin"


def logistic_fit(odds: Tensor, right: Tensor) -> Tensor:
    """The slope and offset with which sigmoid(slope * odds + offset) best foretells `right`, by Newton's method.

    A weak pull towards 1 and 0 keeps them finite when all are right or all are wrong.
    """
    inputs, neutral = F.pad(odds[:, None], (0, 1), value=1), torch.tensor([1.0, 0.0])
    line = torch.zeros(2)
    for _ in range(25):
        chance = (inputs @ line).sigmoid()
        gradient = inputs.T @ (chance - right) + line - neutral
        line = line - torch.linalg.solve(inputs.T * (chance * (1 - chance)) @ inputs + torch.eye(2), gradient)
    return line


# ---- The lifter ----


def _train_lifter(model: MeshNet, motion: Sequence[Mocap], steps: int, noise: GuideNoise, seed: int) -> None:
    lifter, device, rng = model.lifter, model.prior.mean.device, np.random.default_rng(seed)
    assert lifter is not None

    def write(folder: Path) -> None:
        sketches = draw_sketches(motion, min(steps * LIFTER_BATCH // SKETCH_USES, MOST_SKETCHES), model.body, rng)

        def loss() -> Tensor:
            rows = torch.from_numpy(rng.integers(len(sketches["box"]), size=LIFTER_BATCH)).to(device)
            batch = cast(Batch, {key: values[rows] for key, values in sketches.items()})
            batch["guide_dice"] = torch.from_numpy(rng.random((LIFTER_BATCH, GUIDE_DRAWS), np.float32)).to(device)
            estimate, _ = lifter(training_guide(batch, IMITATED, noise), batch["box"], batch["focal"])
            bends, betas, camera = estimate.split(PARTS[:3], 1)
            rotations, joints, keypoints = model.pose_and_project(bends, betas, camera, batch["focal"])
            in_view = within_crop(batch["keypoints"])
            in_2d = masked_l1(keypoints, in_view[..., :2], in_view[..., 2:] > 0).mean()
            in_3d = F.l1_loss(joints, batch["joints"][..., :3])
            return (
                in_2d + in_3d + 0.5 * F.l1_loss(rotations, batch["rotations"]) + F.l1_loss(betas, batch["betas"]) / 60
            )

        _minimise(loss, lifter, steps, LIFTER_RATE, 0.0, "lifter")
        save_file(_on_host(lifter), folder / "lifter.safetensors")

    # The prior is fitted to the poses, and a first few sketches show what is made of them.
    probe = zlib.crc32(draw_sketches(motion, 1, model.body, rng)["keypoints"].numpy(force=True).tobytes())
    name = _digest(_checksum(lifter), _checksum(model.prior), probe, asdict(noise), steps, seed)
    lifter.load_state_dict(load_file(cached_folder(f"hmr/lifter-{name}", write) / "lifter.safetensors"))


# ---- For both ----


def _minimise(loss: Callable[[], Tensor], part: nn.Module, steps: int, rate: float, decay: float, name: str) -> None:
    """Thaw `part`, train it with Muon under a rate that rises and then falls to zero, and freeze it again."""
    optimizer = Muon(part.requires_grad_(True).train().parameters(), weight_decay=decay)
    for step in _progress(name, range(steps)):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / (WARMUP * steps + 1), 1 - step / steps)
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        heartbeat()
    if not all(parameter.isfinite().all() for parameter in part.requires_grad_(False).eval().parameters()):
        raise UserError(f"The {name}'s training diverged. See to the data with --mode check, or give another --seed.")


def _progress(name: str, steps: Iterable[int] | None = None, total: int | None = None) -> Any:
    return tqdm(steps, name, total, leave=False, disable=None, delay=2)


def _on_host(part: nn.Module) -> dict[str, Tensor]:
    return {key: value.cpu().contiguous() for key, value in part.state_dict().items()}


def _checksum(part: nn.Module) -> int:
    checksum = 0
    for value in _on_host(part).values():
        checksum = zlib.crc32(value.numpy().tobytes(), checksum)
    return checksum


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps([CACHE_VERSION, *values]).encode()).hexdigest()[:20]
