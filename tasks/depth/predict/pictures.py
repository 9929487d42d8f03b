"""Pictures of samples, predictions and the pose-noise curve."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import default_collate

from common import Source, readable_samples, spread
from tasks.depth.batch import Batch, Outputs
from tasks.depth.geometry.warping import colour_errors
from tasks.vision.images import colourise, picture_grid

PREDICTION_ROWS, LABEL_ROWS = 4, 6
TILE_PIXELS = 150_000  # a prediction's tiles are shrunk, by a whole factor, to at most this many


def _truth_at(depth: Tensor, size: torch.Size) -> Tensor:
    """The labels at the model's size, 0 where unknown. Shrinking keeps the nearest, so that lidar stays visible."""
    nearest = -F.adaptive_max_pool2d(-torch.where(depth > 0, depth, torch.inf).cpu()[None], size)[0]
    return nearest.nan_to_num(posinf=0).to(depth.device)


def _paint(depth: Tensor, depth_range: Tensor) -> np.ndarray:
    near, far = depth_range.log().tolist()
    return colourise(torch.where(depth > 0, depth, torch.nan).log().cpu().numpy(), near, far, "turbo_r")


def _views(batch: Batch, step: int = 1) -> dict[str, np.ndarray]:
    images = F.avg_pool2d(batch["images"][0, :3].cpu(), step, ceil_mode=True).permute(0, 2, 3, 1).numpy()
    return dict(zip(("reference", "source 1", "source 2"), images, strict=False))


def prediction_tiles(batch: Batch, outputs: Outputs) -> dict[str, np.ndarray]:
    """The first sample's views, depths, error and gate, by title."""
    step = math.ceil(math.sqrt(outputs["fused"][0].numel() / TILE_PIXELS))
    tiles, depth_range = _views(batch, step), batch["depth_range"][0]
    for name, depth in (("single", outputs["single"]), ("multi", outputs["multi"]), ("fused", outputs["fused"])):
        tiles[name] = _paint(depth[0, ::step, ::step], depth_range)
    if "depth" in batch:
        fused = outputs["fused"][0, ::step, ::step]
        truth = _truth_at(batch["depth"][0], fused.shape)
        error = torch.where(truth > 0, (fused / truth - 1).abs(), torch.nan)
        tiles["truth"] = _paint(truth, depth_range)
        tiles["error 0-30%"] = colourise(error.cpu().numpy(), 0, 0.3, "viridis")
    return tiles | {"gate (white: multi)": outputs["gate"][0, ::step, ::step].cpu().numpy()}


def label_tiles(batch: Batch) -> dict[str, np.ndarray]:
    """The first sample's views, its labels, and how well the labels and poses explain the source views."""
    tiles = _views(batch)
    if "depth" in batch:
        truth = _truth_at(batch["depth"][0], batch["images"].shape[-2:])
        errors = colour_errors(
            batch["images"][:1], truth[None], batch["intrinsics"][:1], batch["source_from_reference"][:1]
        )
        painted, known = _paint(truth, batch["depth_range"][0]), (truth > 0).numpy()[..., None]
        tiles["depth"] = painted
        tiles["overlay"] = np.where(known, (tiles["reference"] + painted / 255) / 2, tiles["reference"])
        warp_error = torch.where(truth > 0, errors[0].nanmean(0), torch.nan)
        tiles["warp error"] = colourise(warp_error.numpy(), 0, 0.2, "viridis")
    return tiles


def sheet(rows: list[dict[str, np.ndarray]]) -> np.ndarray:
    return picture_grid([list(row.values()) for row in rows], list(rows[0]))


@torch.no_grad()
def prediction_sheets(
    model: Callable[[Batch], Outputs], sets: Mapping[str, Source], device: torch.device
) -> dict[str, np.ndarray]:
    """A sheet for each set, with a row for each of a few evenly spread samples."""
    sheets = {}
    for name, data in sets.items():
        samples = readable_samples(data, spread(range(len(data)), PREDICTION_ROWS))
        batches = [send_to_device(default_collate([sample]), device) for sample in samples]
        if batches:
            sheets[name] = sheet([prediction_tiles(batch, model(batch)) for batch in batches])
    return sheets


def label_sheet(data: Source, indices: Sequence[int]) -> np.ndarray:
    """For `--mode check`: a row for each of a few of these samples."""
    return sheet([label_tiles(default_collate([data.sample(index, None)])) for index in spread(indices, LABEL_ROWS)])


def plot_robustness(path: Path, name: str, results: Mapping[str, Mapping[str, Any]]) -> None:
    """abs_rel of each branch against the pose-noise setting."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for prefix, style in (("single/", "o-"), ("multi/", "o-"), ("", "ko-"), ("baseline/", "--")):
        axes.plot(list(results), [r[f"{prefix}abs_rel"] for r in results.values()], style, label=prefix[:-1] or "fused")
    axes.set(title=name, xlabel="pose noise", ylabel="abs_rel", ylim=(0, None))
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
