"""Samples: a reference frame with its source views, sized, augmented and posed."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import Fixed, UserError, added
from tasks.depth.data.augment import AugmentConfig, augment, gamma_tables
from tasks.depth.data.crops import Box, cut_depth, cut_image, stack_views
from tasks.depth.data.photos import optional_pyav
from tasks.depth.data.places import Places, every_frame, is_reference
from tasks.depth.data.records import Frame, Protocol, Published, Scene
from tasks.depth.data.source_views import SourcePicker, perturb
from tasks.depth.data.views import Size, intrinsics_at, load_depth, load_image, load_mask, load_whole_image
from tasks.depth.geometry.cameras import pinhole, resize_intrinsics, shrunk

CACHE_BYTES = 256 << 20  # of decoded frames, per data set and process
KEPT_FRAMES = 32  # records: a sample asks for each of its own several times, and the index makes them anew
GARG_CROP = (0.40810811, 0.99189189, 0.03594771, 0.96405229)  # top, bottom, left, right
PIXEL_BYTES = 7  # three of colour and four of depth
LEAST_SIDE = 16  # pixels
INDOOR_MEDIANS, OUTDOOR_MEDIANS = (0.7, 6), (6, 40)  # metres; labels with such a median get that usual protocol
UNZOOMED_SHARE = 0.3  # of the training samples
LEAST_KEPT = 0.8  # of each side, in a zoom
CROP_HEIGHT_SPREAD = 0.12  # the deviation of a random crop's place from mid-height, as a share of the spare rows

Sample = dict[str, Any]  # the keys of a Batch, without its first dimension


@dataclass
class ViewConfig:
    sources: int = 2
    """Source views per training sample."""
    eval_sources: int = 4
    """Source views in evaluation and prediction, where more are cheap and see round more corners."""
    pixels: int = 128 * 192
    """Images are shrunk, keeping their shape, to at most about this many pixels. See also `eval_pixels`."""
    size: tuple[int, int] | None = None
    """An exact height and width, in place of `pixels`."""
    published: bool = False
    """On KITTI and DDAD, use the paper's full-resolution crops and its fixed source frames."""
    angle: float = 2.5
    """The angle between the views, seen from the scene, that source frames are chosen for (degrees)."""
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    published_protocol: bool = False
    """Sweep and score as AFNet does: KITTI at 1-60 m with no Garg crop, and DDAD at 1-80, at one focal length."""
    all_labels: bool = False
    """Train every branch on every label, as published: also outside the depth range, and where the camera stands."""
    eval_pixels: int = added(0, before=0)
    """In evaluation and prediction, images keep up to this many pixels. Training without --model.refine sets 0."""
    unlabelled_scenes: bool = added(False, before=False)
    """Also train on the scenes without labels in a data set that has some with. One with none always trains."""

    def published_way(self, scene: Scene) -> Published | None:
        return scene.protocol.published if self.published_protocol and scene.protocol else None


@dataclass
class DepthRange:
    near: float
    typical: float
    far: float


class DepthSet:
    """Scenes that share a depth range. With `labelled`, only the frames that have depth are references."""

    def __init__(self, scenes: list[Scene], cfg: ViewConfig, span: DepthRange, labelled: bool = True) -> None:
        self.scenes, self.cfg, self.span, self.labelled = scenes, cfg, span, labelled
        self.pose_noise: float | None = 0.0  # in evaluation; None makes every relative pose the identity
        self.score_range: tuple[float, float] | None = None
        self.label_median = span.typical  # decides between the indoor and the outdoor protocol
        self.pickers = [SourcePicker(scene, span.typical) for scene in scenes]
        self.references = Places(scenes, is_reference if labelled else every_frame)
        self.rescaled = any(way and way.focal for way in map(cfg.published_way, scenes))
        self.has_sparse = any(scene.sparse for scene in scenes)
        self.train_sizes = self.sizes(scenes[0], scenes[0].frames[0])
        frame_bytes = PIXEL_BYTES * int(np.prod(self.train_sizes[0]))
        self._small_view = lru_cache(max(8, CACHE_BYTES // frame_bytes))(self._load_view)
        self._large_view = lru_cache(KEPT_FRAMES)(self._load_view)
        self._frame = lru_cache(KEPT_FRAMES)(lambda scene, frame: self.scenes[scene].frames[frame])
        if cfg.published:
            optional_pyav()  # once, before the loader's workers are forked

    def __len__(self) -> int:
        return len(self.references)

    def with_pose_noise(self, setting: str) -> "DepthSet":
        noisy = copy.copy(self)
        noisy.pose_noise = None if setting == "identity" else float(setting)
        return noisy

    def frame(self, index: int) -> Frame:
        return self._frame(*self.references[index])

    def files(self, index: int) -> list[Path]:
        """The reference's image, then its labels and mask."""
        frame = self.frame(index)
        return [path for path in (frame.image, frame.depth.path if frame.depth else None, frame.mask) if path]

    def protocol(self, scene: Scene) -> Protocol:
        """The benchmark's own, or else the usual one for indoor or outdoor depth."""
        if scene.protocol is not None:
            if way := self.cfg.published_way(scene):
                return replace(scene.protocol, low=way.low, high=way.high, garg_crop=False)
            return scene.protocol
        if scene.metric and INDOOR_MEDIANS[0] < self.label_median < INDOOR_MEDIANS[1]:
            return Protocol(0.3, 10.0)
        if scene.metric and OUTDOOR_MEDIANS[0] <= self.label_median < OUTDOOR_MEDIANS[1]:
            return Protocol(0.3, 80.0)
        return Protocol(0.0, np.inf)

    def describe_protocol(self) -> str:
        def describe(scene: Scene) -> str:
            protocol = self.protocol(scene)
            low, high = self.score_range or (protocol.low, protocol.high)
            parts = [f"{low:g}-{high:g} {'m' if scene.metric else 'pose units'}"]
            if protocol.garg_crop:
                parts.append("Garg crop")
            if self.cfg.published and protocol.crop:
                parts.append("published crop")
            if way := self.cfg.published_way(scene):
                parts.append(f"rescaled to a focal length of {way.focal:g}" if way.focal else "no Garg crop")
            return ", ".join([*parts, f"against {scene.labels}"])

        poses = "identity poses" if self.pose_noise is None else f"pose noise {self.pose_noise:g}"
        scored = " / ".join(dict.fromkeys(map(describe, self.scenes)))
        height, width = self.sizes(self.scenes[0], self.scenes[0].frames[0], for_scores=True)[1]
        given = f"{self.cfg.eval_sources} source views, given at {width}x{height}"
        return f"{scored}; per image at full size, no scaling; {given}; {poses}"

    def sizes(self, scene: Scene, frame: Frame, for_scores: bool = False) -> tuple[Size, Size]:
        """The size that a frame is read at, and that of the crop which the model sees."""
        height, width = frame.size
        if self.cfg.published and scene.protocol and scene.protocol.crop:
            crop = (min(height, scene.protocol.crop[0]), min(width, scene.protocol.crop[1]))
            return frame.size, crop if self.labelled else frame.size
        height, width = shrunk(frame.size, max(self.cfg.pixels, self.cfg.eval_pixels if for_scores else 0))
        size = self.cfg.size or (max(LEAST_SIDE, height), max(LEAST_SIDE, width))
        return size, size

    def _scale(self, scene: Scene, frame: Frame) -> float:
        """The factor on a sample's depths and translations."""
        way = self.cfg.published_way(scene)
        return way.focal / float(frame.intrinsics[0, 0]) if way and way.focal else 1.0

    def _view(self, scene: int, frame: int, size: Size, depth: bool) -> np.ndarray:
        """Frames are scored in order, so a few of those that are larger than in training are enough to keep."""
        is_large = np.prod(size) > 2 * np.prod(self.train_sizes[0])
        return (self._large_view if is_large else self._small_view)(scene, frame, size, depth)

    def _load_view(self, scene: int, frame: int, size: Size, depth: bool) -> np.ndarray:
        record = self._frame(scene, frame)
        if depth:
            return load_depth(record, size)
        return load_whole_image(record) if self.cfg.published and size == record.size else load_image(record, size)

    def _readable(self, scene: int, frame: int, size: Size) -> bool:
        """A broken image is counted once, as a reference. Its neighbours make do with their other sources."""
        try:
            self._view(scene, frame, size, False)
        except UserError:
            return False
        return True

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        """With `rng`, an augmented sample for the losses. Without, one for scores or prediction."""
        if rng is None:
            return _as_tensors(self._for_scores(index))
        sample = self._for_losses(index, rng)
        augment(sample, self.cfg.augment, rng)
        return _as_tensors(sample)

    def plain_sample(self, index: int) -> Sample:
        """A sample for the losses that is always the same: for the validation loss, and for --overfit."""
        return _as_tensors(self._for_losses(index, None))

    def _for_losses(self, index: int, rng: np.random.Generator | None) -> Sample:
        """All have one shape, so that they stack, and labels at that shape."""
        s, reference = self.references[index]
        scene, frame = self.scenes[s], self.frame(index)
        size, crop = self.sizes(scene, frame)[0], self.train_sizes[1]
        protocol = self.protocol(scene)
        can_be_cut = self.cfg.published and protocol.crop and size[0] >= crop[0] and size[1] >= crop[1]
        size = size if can_be_cut else crop

        sources = self._sources(index, self.cfg.sources, size, rng)
        box = self._box(size, crop, protocol, rng)
        way = self.cfg.published_way(scene)
        tables = gamma_tables(self.cfg.augment, rng) if rng is not None and (way is None or way.recolour) else None
        sample = self._inputs(index, sources, size, box, crop, tables)

        depth = self._view(s, reference, size, True)
        if not depth.any() and not scene.sparse:
            raise UserError(f"{frame.image} has no valid depth.")
        depth = cut_depth(depth, box, crop) * self._scale(scene, frame)
        if not self.cfg.all_labels:
            depth *= (depth >= self.span.near) & (depth <= self.span.far)
        sample["depth"] = depth
        sample["true_poses"] = self.cfg.all_labels or (scene.moves and sources[0] != reference)
        sample["occluder"] = np.zeros(crop, np.float32)
        if self.has_sparse:
            sample["sparse"] = scene.sparse
            sample["unmasked"] = cut_depth(load_mask(frame, size), box, crop)
        return sample

    def _for_scores(self, index: int) -> Sample:
        """Each keeps its own shape, and has its labels at the image's full size."""
        scene, frame = self.scenes[self.references[index][0]], self.frame(index)
        size, crop = self.sizes(scene, frame, for_scores=True)
        protocol = self.protocol(scene)

        sources = self._sources(index, self.cfg.eval_sources, size, None)
        left, top, right, bottom = box = self._box(size, crop, protocol, None)
        sample = self._inputs(index, sources, size, box, crop)
        sample["typical_depth"] = np.array(self.span.typical * self._scale(scene, frame))
        if self.labelled:
            truth = self._scored_depth(scene, frame)
            sample["depth"] = truth if size == crop else truth[int(top) : int(bottom), int(left) : int(right)]
            if not sample["depth"].any():
                raise UserError(f"{frame.image} has no valid depth in the scored range.")
        elif frame.points:  # never beside labels, which may be these very points
            sample["anchors"] = load_depth(replace(frame, depth=frame.points), size) * self._scale(scene, frame)
        return sample

    def _sources(self, index: int, count: int, size: Size, rng: np.random.Generator | None) -> list[int]:
        """`count` readable frames of the scene. If there are too few, they repeat; if none, the reference stands in."""
        s, reference = self.references[index]
        gap = self.protocol(self.scenes[s]).frame_gap if self.cfg.published else None
        picked = self.pickers[s].pick(reference, count, np.radians(self.cfg.angle), gap, rng)
        readable = [number for number in picked if self._readable(s, number, size)] or [reference]
        return (readable * count)[:count]

    def _inputs(
        self, index: int, sources: list[int], size: Size, box: Box, crop: Size, tables: np.ndarray | None = None
    ) -> Sample:
        """What the model is given: each view is read at `size`, and its `box` is resized to `crop`."""
        s, reference = self.references[index]
        scene, numbers = self.scenes[s], [reference, *sources]
        images = [cut_image(self._view(s, number, size, False), box, crop) for number in numbers]
        left, top, right, bottom = box
        frames = [self._frame(s, number) for number in numbers]
        shifted = pinhole(1, 1, -left, -top) @ np.stack([intrinsics_at(frame, size) for frame in frames])
        poses, scale = self.pickers[s].relative_poses(reference, sources), self._scale(scene, frames[0])
        poses[:, :3, 3] *= scale
        if not scene.moves:
            poses[:, :3, 3] = 0  # what is left is tracking noise; without it the gate is shut
        if self.pose_noise is None:
            poses[:] = np.eye(4)
        elif self.pose_noise:
            poses[:] = [perturb(pose, self.pose_noise * (-1) ** index) for pose in poses]
        sample = {
            "images": stack_views(images, tables),
            "intrinsics": resize_intrinsics(shifted, (bottom - top, right - left), crop),
            "source_from_reference": poses,
            "depth_range": np.array([self.span.near, self.span.far]),
            "index": index,
        }
        return sample | {"depth_scale": np.array(scale)} if self.rescaled else sample

    def _box(self, size: Size, crop: Size, protocol: Protocol, rng: np.random.Generator | None) -> Box:
        """The part of the image to keep: a benchmark's crop, a random zoom, or all of it."""
        if size != crop:
            spare = np.subtract(size, crop)
            share = (1.0, 0.5) if protocol.crop_at_bottom else (0.5, 0.5)
            if rng is not None and not protocol.crop_at_bottom:
                share = (float(np.clip(rng.normal(0.5, CROP_HEIGHT_SPREAD), 0, 1)), rng.random())
            top, left = (spare * share).astype(int).tolist()
            return left, top, left + crop[1], top + crop[0]
        if rng is None or not self.cfg.augment.images or rng.random() < UNZOOMED_SHARE:
            return 0, 0, size[1], size[0]
        kept = rng.uniform(LEAST_KEPT, 1.0)
        top, left = (rng.random(2) * (1 - kept) * size).tolist()
        return left, top, left + kept * size[1], top + kept * size[0]

    def _scored_depth(self, scene: Scene, frame: Frame) -> np.ndarray:
        """The truth at full size, 0 wherever it is not scored."""
        depth, protocol = load_depth(frame, frame.size) * self._scale(scene, frame), self.protocol(scene)
        low, high = self.score_range or (protocol.low, protocol.high)
        scored = (depth > low) & (depth < high)
        if protocol.garg_crop:
            top, bottom, left, right = (np.array(GARG_CROP) * np.repeat(frame.size, 2)).astype(int)
            scored[:top] = scored[bottom:] = scored[:, :left] = scored[:, right:] = False
        return depth * scored


def _as_tensors(sample: Sample) -> Sample:
    return {
        key: torch.from_numpy(np.asarray(value, np.float32, order="C")) if isinstance(value, np.ndarray) else value
        for key, value in sample.items()
    }


class Selection:
    """Some samples of one or more sets, as one set to score and draw."""

    def __init__(self, parts: Sequence[Fixed]) -> None:
        self.members = [(part.source, index) for part in parts for index in part.indices]

    def __len__(self) -> int:
        return len(self.members)

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        data, own_index = self.members[index]
        return data.sample(own_index, rng)

    def plain_sample(self, index: int) -> Sample:
        data, own_index = self.members[index]
        return data.plain_sample(own_index)

    def describe_protocol(self) -> str:
        return " | ".join(dict.fromkeys(data.describe_protocol() for data, _ in self.members))
