"""Scoring and drawing a validation set."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from common import Totals, heartbeat, stop_wanted
from tasks.reconstruction import metrics
from tasks.reconstruction.batch import Batch
from tasks.reconstruction.data.clip_sets import ClipSet, mask_caveat
from tasks.reconstruction.data.dataset import as_batch
from tasks.reconstruction.data.formats.keypoints import crop_keypoints, video_name
from tasks.reconstruction.data.records import Clip, Frame
from tasks.reconstruction.geometry.rendering import to_camera
from tasks.reconstruction.metrics import SCORE_SIZE
from tasks.reconstruction.model.network import AnimalModel
from tasks.reconstruction.predict import pictures
from tasks.reconstruction.predict.inference import Reconstruction, Reconstructor, Refiner

SHEET_SPECIES, SHEET_ROWS = 8, 4  # at most so many species, which share the rows if they are fewer
Scores = Mapping[str, Tensor | float]  # a value per frame, or per transferred keypoint


def loss_batches(data: ClipSet, accelerator: Accelerator) -> Iterator[Batch]:
    """This rank's share of the set's loss samples. Each window is a batch, so the mean is the same on any ranks.

    It ends early at a stop signal, so call `leave_if_stopped` before the losses are used.
    """
    samples = [(fixed, index) for fixed in data.loss_samples for index in range(len(fixed))]
    for fixed, index in samples[accelerator.process_index :: accelerator.num_processes]:
        if stop_wanted():
            return
        yield as_batch(fixed.sample(index, None), accelerator.device)


@torch.no_grad()
def draw(model: AnimalModel, sets: dict[str, ClipSet], accelerator: Accelerator) -> dict[str, np.ndarray]:
    """A sheet per set, of the same frames every time, with a clip of each species. Only rank 0 draws."""
    if not accelerator.is_main_process:
        return {}
    sheets = {}
    for name, data in sets.items():
        clips = data.examples()[:SHEET_SPECIES]
        rows_each = max(1, SHEET_ROWS // len(clips))
        shown = [data.readable(clip.frames[:: math.ceil(len(clip.frames) / rows_each)]) for clip in clips]
        reconstructor = Reconstructor(model, data.store)
        if results := [reconstructor(frames) for frames in shown if frames]:
            sheets[name] = pictures.sheet(model, results)
    return sheets


def result_of(totals: Totals, data: ClipSet, sees_mask: bool) -> dict[str, Any]:
    """A set's entry in results.json. Its `caveat` is printed beside the scores. Every rank must call it."""
    return totals.result(data.describe_protocol(sees_mask)) | {"caveat": mask_caveat(sees_mask)}


def score_clip(reconstructor: Reconstructor, data: ClipSet, clip: Clip, refine: Refiner | None) -> Iterator[Scores]:
    """Every score that the clip has labels for. Those after refinement, and on its training frames, have a prefix."""
    if not (readable := data.readable(clip.frames)):
        return
    result = reconstructor(readable)
    results = {"": result, "refined/": refine(result)} if refine else {"": result}
    yield from mask_scores(reconstructor, results)
    yield from _chamfer_scores(results)
    if earlier := data.readable(data.earlier.get(clip.frames[0], [])):
        yield from mask_scores(reconstructor, {"train/": reconstructor(earlier, result.shape)})

    if len(frames := data.readable(data.keypoint_frames(clip))) > 1:
        keypoints = crop_keypoints(video_name(clip, data.annotations), frames, data.annotations, SCORE_SIZE)
        video = frames
        if reconstructor.model.cfg.steadies_legs:  # the frames in between tell which leg is which
            video = data.readable(data.whole(clip), features=False)
        place = {frame: index for index, frame in enumerate(video)}
        screen = reconstructor(video, result.shape).screen([place[frame] for frame in frames], SCORE_SIZE)
        guesses = keypoints.carried(screen.cpu(), result.shape.faces.cpu(), SCORE_SIZE)
        for name, pairs in pck_pairs(data, clip, frames).items():
            chosen = replace(keypoints, pairs=pairs)
            yield {name: chosen.score(guesses), f"baseline/{name}": chosen.stay_put()}


def pck_pairs(data: ClipSet, clip: Clip, frames: list[Frame]) -> dict[str, Tensor | None]:
    """For each kind of PCK, the pairs [source, target] of the annotated frames that it counts."""
    if not data.earlier:  # no video of the set was trained on in part
        return {"pck": None}
    last_trained, first_held_out = data.parting(clip)
    numbers = torch.tensor([frame.number for frame in frames])
    trained, held_out = numbers <= last_trained, numbers >= first_held_out
    return {"pck": None, "pck_held_out": held_out[:, None] & held_out, "pck_to_held_out": trained[:, None] & held_out}


def mask_scores(reconstructor: Reconstructor, results: dict[str, Reconstruction]) -> Iterator[dict[str, Tensor]]:
    """The IoU of some reconstructions of the same frames, by prefix."""
    for part, batch in reconstructor.batches(next(iter(results.values())).frames, SCORE_SIZE):
        mask, valid = batch["mask"] > 0.5, batch["valid"] > 0
        guesses = {prefix: result.masks(part, SCORE_SIZE) for prefix, result in results.items()}
        if "" in guesses:
            guesses["baseline/"] = metrics.moment_ellipse(mask)
        yield {f"{prefix}mask_iou": metrics.mask_iou(guess, mask, valid) for prefix, guess in guesses.items()}


@torch.no_grad()
def _chamfer_scores(results: dict[str, Reconstruction]) -> Iterator[Scores]:
    for i, frame in enumerate(results[""].frames):
        if frame.mesh is None:
            continue
        heartbeat()
        truth = metrics.sample_surface(*metrics.read_mesh(frame.mesh))
        for prefix, result in results.items():
            vertices = to_camera(result.shape.posed(result.pose[[i]]))[0]
            points = metrics.sample_surface(vertices.cpu().numpy(), result.shape.faces.cpu().numpy())
            yield {f"{prefix}chamfer": metrics.chamfer(metrics.align(points, truth), truth)}
        yield {"baseline/chamfer": metrics.ellipsoid_chamfer(frame.mesh)}
