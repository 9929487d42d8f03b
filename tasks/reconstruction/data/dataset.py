"""From clips to batches: the held-out split, windows of cropped frames, and their augmentation."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import UserError, added, random_window, sweep_window, window_count
from tasks.reconstruction.batch import NOISE_SIZE, Batch
from tasks.reconstruction.data.facing import facing
from tasks.reconstruction.data.features import FeatureStore, LiveFeatures
from tasks.reconstruction.data.formats.flow import read_flow
from tasks.reconstruction.data.records import Clip, Frame, read_background, read_mask
from tasks.reconstruction.data.sequences import having, joined, locate

log = logging.getLogger("quartet")
Arrays = dict[str, np.ndarray]
Earlier = dict[Frame, Sequence[Frame]]  # a held-out tail's first frame -> the training frames before it

HELD_OUT_SHARE = 0.2
MIN_VIDEOS = 5  # with fewer, a fifth is no whole video, so each gives its end instead
BACK_VIEW_SHARE = 0.8  # of a species' other samples
CACHE_BYTES = 512 << 20  # for decoded crops, over all species
MIN_CACHED_SHARE = 0.25  # of a species' crops; a cache that holds fewer would cost every worker memory for little
KNOWN_SHARE = 0.99  # of a crop's pixel that must be labelled for it to count
MAX_FLOW = 0.5  # where the crop spans 2; more is a cut, or a failed estimate
MAX_NOISE = 0.999  # stays below 1 in float32


@dataclass
class ClipConfig:
    window: int = 2
    """Consecutive frames in one sample. A batch holds batch_size x window frames."""
    sampling: Literal["dense", "random", "sweep"] = "dense"
    """Every window is a sample; or each clip is one, with a random window; or windows go forward and back in order."""
    stride: int = 1
    """Frames that a sweep moves on by."""
    skip_first: int = 0
    """Frames to drop from the start of each video."""
    skip_last: int = 0
    """Frames to drop from the end of each video."""
    min_frames: int = 1
    """Leave out shorter videos."""
    max_frames: int | None = None
    """Cut videos to this length."""
    object_id: int | None = None
    """Which object of a mask with several ids to follow. Default: the largest in the video's first frame."""
    stills: bool = False
    """The folders hold unrelated photos, not videos."""
    held_out_stills: int = 5
    """Photos of each species to validate on, if the data has no split; at most a fifth of them."""
    flip: bool = True
    """Mirror half the samples. It is off for a continuous azimuth, which would have to jump."""
    color_jitter: float = 0.1
    """Largest relative change of brightness, contrast and saturation in the encoder's input."""
    split_lists: bool = added(True, before=False)
    """Take the split from lists such as val.txt or DAVIS's ImageSets, and from folders named training and testing."""
    check_images: bool = added(False, before=True)
    """Decode every image for the index, also in a set of over 2,000 frames, and leave the damaged ones out."""
    held_out_gap: float = added(0.05, before=0.0)
    """Share of a video that is not trained on, just before its held-out end, whose frames are near copies of those."""
    click: tuple[float, ...] = ()
    """X Y of one or more points on the animal, in a clip without masks. Default: the detector's largest animal."""
    box: tuple[float, float, float, float] | None = None
    """LEFT TOP RIGHT BOTTOM of the animal in pixels, in place of a click or with it."""
    prompt_frame: int | None = None
    """The frame that the click or the box is in, counted from 0. Default: the first."""
    facing: Literal["auto", "left", "right", "unknown"] = added("auto", before="unknown")
    """Which end is the head: as motion or else the outline shows, or this one in the first frame of each video."""
    legs: tuple[str, ...] = ()
    """0, 2 or 4, or SPECIES=N for some species. Default: 4, or 0 for a species whose masks show none."""


def trim(clips: list[Clip], cfg: ClipConfig) -> list[Clip]:
    """Apply the options that shorten videos or leave them out. A video file is trimmed when it is decoded."""
    kept = []
    for clip in clips:
        frames = clip.frames[cfg.skip_first : max(0, len(clip.frames) - cfg.skip_last)][: cfg.max_frames]
        if clip.video and not clip.frames:
            kept.append(clip)
        elif clip.stills or cfg.stills:
            kept.append(replace(clip, stills=True))
        elif len(frames) >= cfg.min_frames:
            kept.append(replace(clip, frames=frames))
        else:
            log.warning(f"Left out {clip.name}: {len(frames)} frames are fewer than --clips.min_frames.")
    if not kept:
        raise UserError("No video is long enough. Lower --clips.min_frames, skip_first or skip_last.")
    return kept


def by_species(clips: Iterable[Clip]) -> dict[str, list[Clip]]:
    groups = defaultdict(list)
    for clip in clips:
        groups[clip.species].append(clip)
    return dict(groups)


def all_frames(clips: Iterable[Clip]) -> Sequence[Frame]:
    return joined(clip.frames for clip in clips)


def hold_out(clips: list[Clip], held_out_stills: int, gap: float = 0) -> tuple[list[Clip], list[Clip], Earlier, str]:
    """Training clips, validation clips, each held-out tail's training frames (by its first), and the rule in words.

    Neighbouring frames are near copies of each other, so whole videos or their ends are held out. Before an end, the
    share `gap` of the video is in neither part.
    """
    train: list[Clip] = []
    val: list[Clip] = []
    earlier: Earlier = {}
    rules = set()
    listed = [clip for clip in clips if clip.listed]
    if own_validation(listed):  # a list may keep whole species for validation, as DAVIS's do
        groups = [listed, *by_species(clip for clip in clips if not clip.listed).values()]
    else:
        groups = list(by_species(clips).values())
    for group in groups:
        own = own_validation(group)
        group = [clip for clip in group if clip.split in (None, "train")]
        videos = [clip for clip in group if not clip.stills]
        if own:
            train += group
            val += own
            rules.add("the data's own split")
        elif len(videos) >= MIN_VIDEOS:
            last = videos[-round(HELD_OUT_SHARE * len(videos)) :]
            held = set(map(id, last))
            train += [clip for clip in group if id(clip) not in held]
            val += last
            rules.add("the last 20% of each species' videos")
        else:
            for clip in group:
                count = round(HELD_OUT_SHARE * len(clip.frames))
                if clip.stills:
                    count = 0 if clip.back_views else min(count, held_out_stills)
                before = len(clip.frames) - count
                unused = 0 if clip.stills or not count else min(int(gap * len(clip.frames) + 0.5), before // 2)
                train.append(replace(clip, frames=clip.frames[: before - unused]))
                if not count:
                    continue
                val.append(replace(clip, frames=clip.frames[-count:]))
                if clip.stills:
                    rules.add("each species' last photos")
                else:
                    earlier[clip.frames[-count]] = train[-1].frames
                    between = f"a gap of {100 * gap:g}%" if unused else "no gap"
                    rules.add(f"the last 20% of each video, with {between} before it")
    if not train and listed:
        raise UserError(
            "The split lists leave none of the data to train on. Add some that they list for training, "
            "or ignore them with --clips.no_split_lists."
        )
    if not train:
        raise UserError("All of the data lies in val or test folders. Give --data some frames to train on.")
    if not val:
        raise UserError("There are too few frames to hold any out. Add some, or give --val_data.")
    return train, val, earlier, " and ".join(sorted(rules))


def own_validation(clips: list[Clip]) -> list[Clip]:
    return [clip for clip in clips if clip.split == "val"] or [clip for clip in clips if clip.split == "test"]


def flow_in_pixels(frame: Frame) -> np.ndarray:
    """The frame's motion [2, H, W] at its image's size."""
    assert frame.flow is not None
    height, width = frame.size()
    shares = F.interpolate(torch.from_numpy(read_flow(frame.flow))[None], (height, width), mode="bilinear")[0]
    return shares.numpy() * np.array([width, height])[:, None, None]


def load_crop(frame: Frame, store: FeatureStore | LiveFeatures | None, input_size: int, size: int) -> Arrays:
    """One frame's input to the encoder, and its targets at `size`."""
    from scipy import ndimage

    image = frame.read_image()
    mask, known, _ = read_mask(frame)
    mask, box = mask.astype(np.float32), frame.box
    target, valid = box.cut(mask, size), box.cut(known.astype(np.float32), size) > KNOWN_SHARE
    inside = target > 0.5
    distance = ndimage.distance_transform_edt(inside) + ndimage.distance_transform_edt(~inside)
    crop = {
        "input": np.dstack([box.cut(image, input_size) / 255, box.cut(mask, input_size)]).transpose(2, 0, 1),
        "image": box.cut(image, size).transpose(2, 0, 1) / 255,
        "mask": target,
        "valid": valid,
        "distance": (distance - 1) / size,
    }
    if store is not None:
        crop["features"] = store.map(frame)
    return {key: np.ascontiguousarray(value, np.float32) for key, value in crop.items()}


def stack(crops: Sequence[Arrays]) -> Arrays:
    return {key: np.stack([crop[key] for crop in crops]) for key in crops[0]}


class Windows:
    """One species' training samples: windows of consecutive frames. A photo, or a short clip's last frame, repeats."""

    def __init__(
        self, clips: list[Clip], store: FeatureStore, cfg: ClipConfig, sizes: tuple[int, int], cache_share: float = 1
    ) -> None:
        self.clips, self.store, self.cfg, self.sizes = clips, store, cfg, sizes
        self.all_frames = all_frames(clips)
        self.has_flow = cfg.window > 1 and bool(having(self.all_frames, "flow").any())
        self.has_background = bool(having(self.all_frames, "background").any())
        self.front: Sequence[float] = ()  # which features lie at the animal's front; see `settle_anatomy`
        self.cache: dict[Frame, Arrays] = {}
        self.cache_bytes = cache_share * CACHE_BYTES
        if short := [clip.name for clip in clips if not clip.stills and len(clip.frames) < cfg.window]:
            log.warning(f"{len(short)} clips ({short[0]}) are shorter than --clips.window; their last frames repeat.")

        self.order = sorted(range(len(clips)), key=lambda number: clips[number].back_views)
        self.starts = [0, *accumulate(self._count(clips[number]) for number in self.order)]
        self.front_count = self.starts[sum(not clip.back_views for clip in clips)]
        self.back_count = self.starts[-1] - self.front_count

    def _count(self, clip: Clip) -> int:
        if clip.stills:
            return len(clip.frames)
        windows = window_count(max(len(clip.frames), self.cfg.window), self.cfg.window)
        return {"dense": windows, "random": 1, "sweep": 2 * windows}[self.cfg.sampling]

    def __len__(self) -> int:
        if "samples" in vars(self):
            return len(self.samples)
        if not self.back_count:
            return self.front_count
        # Photos from behind are rare, so they repeat.
        return self.front_count + max(self.back_count, round(BACK_VIEW_SHARE * self.front_count))

    @cached_property
    def samples(self) -> list[tuple[list[Frame], int | None]]:
        """Release 1.0.0's (frames, start of the window or None for a random one). Once made, they are what is drawn."""
        size = self.cfg.window
        samples: list[tuple[list[Frame], int | None]] = []
        padded = [[*clip.frames, *[clip.frames[-1]] * (size - len(clip.frames))] for clip in self.clips]
        for number, places in (self.window(index, None) for index in range(len(self))):
            if self.clips[number].stills:
                samples.append(([padded[number][places[0]]] * size, 0))
            else:
                samples.append((padded[number], None if self.cfg.sampling == "random" else places[0]))
        return samples

    @cached_property
    def descriptors(self) -> np.ndarray:
        return self.store.descriptors(self.all_frames)

    def window(self, index: int, rng: np.random.Generator | None) -> tuple[int, list[int]]:
        """Which of `clips` a sample is from, and which of its frames."""
        index = range(len(self))[index]
        if index >= self.front_count:
            index = self.front_count + (index - self.front_count) % self.back_count
        part, start = locate(self.starts, index)
        number, size = self.order[part], self.cfg.window
        if self.clips[number].stills:
            return number, [start] * size
        length = len(self.clips[number].frames)
        if self.cfg.sampling == "sweep":
            start = sweep_window(max(length, size), size, start, self.cfg.stride).start
        elif self.cfg.sampling == "random" and rng:
            start = random_window(max(length, size), size, rng).start
        return number, [min(place, length - 1) for place in range(start, start + size)]

    def frames(self, index: int, rng: np.random.Generator | None) -> list[Frame]:
        if "samples" in vars(self):
            frames, start = self.samples[index]
            if start is None:
                start = random_window(len(frames), self.cfg.window, rng).start if rng else 0
            return frames[start : start + self.cfg.window]
        number, places = self.window(index, rng)
        return [self.clips[number].frames[place] for place in places]

    def files(self, index: int) -> list[Path]:
        """Of a sample with a random window, those of its clip's first window."""
        return list(dict.fromkeys(path for frame in self.frames(index, None) for path in frame.files))

    def sample(self, index: int, rng: np.random.Generator | None) -> Arrays:
        """A window's part of a `Batch`, before `flatten_windows`."""
        frames = self.frames(index, rng)
        crops = {frame: self._crop(frame) for frame in dict.fromkeys(frames)}
        window = stack([crops[frame] for frame in frames])
        if self.has_flow:
            pairs = zip(frames, frames[1:] + frames[-1:], strict=True)
            window |= stack([self._flow(frame, after, crops[frame]["mask"]) for frame, after in pairs])
        jitter, noise = np.ones(3), np.zeros(NOISE_SIZE)
        if rng:
            if self.cfg.flip and rng.random() < 0.5:
                window = _mirrored(window)
            jitter = 1 + self.cfg.color_jitter * rng.uniform(-1, 1, 3)
            noise = rng.random(NOISE_SIZE).clip(max=MAX_NOISE)
        shared = {"jitter": jitter, "noise": noise, "descriptors": self.descriptors}
        return window | {
            key: np.repeat(value[None], len(frames), 0).astype(np.float32) for key, value in shared.items()
        }

    def plain_sample(self, index: int) -> Arrays:
        """The sample without augmentation. Its noise is as in training, but the same every time."""
        window = self.sample(index, None)
        window["noise"][:] = np.random.default_rng(index).random(NOISE_SIZE).clip(max=MAX_NOISE)
        return window

    def _crop(self, frame: Frame) -> Arrays:
        if frame in self.cache:
            return self.cache[frame]
        crop = load_crop(frame, self.store, *self.sizes)
        if self.front:
            crop["facing"] = facing(self.front, crop["features"], crop["mask"])
        if self.has_background:
            crop["has_background"] = np.array(frame.background is not None, np.float32)
            crop["background"] = crop["image"]
            if frame.background:
                scene = frame.box.cut(read_background(frame), self.sizes[1])
                crop["background"] = scene.transpose(2, 0, 1) / np.float32(255)
        room = self.cache_bytes / sum(value.nbytes for value in crop.values())
        if len(self.cache) < room and room >= MIN_CACHED_SHARE * len(self.all_frames):
            self.cache[frame] = crop
        return crop

    def _flow(self, frame: Frame, after: Frame, mask: np.ndarray) -> Arrays:
        """Motion from one crop to the next, in units where a crop spans 2. The crops move too."""
        size = self.sizes[1]
        if frame.flow is None or after.number != frame.number + 1:
            return {"flow": np.zeros((2, size, size), np.float32), "has_flow": np.array(0, np.float32)}
        motion = frame.box.cut_channels(flow_in_pixels(frame), size)
        here = (np.mgrid[:size, :size][::-1] + 0.5) / size
        corners = np.array([frame.box.left - after.box.left, frame.box.top - after.box.top])[:, None, None]
        flow = 2 * ((here * frame.box.side + corners + motion) / after.box.side - here)
        plausible = (np.abs(flow * mask)[:, mask > 0] < MAX_FLOW).all()  # false where it is unknown, too
        return {"flow": np.nan_to_num(flow).clip(-1, 1).astype(np.float32), "has_flow": np.array(plausible, np.float32)}


def _mirrored(window: Arrays) -> Arrays:
    window = {key: value[..., ::-1].copy() if value.ndim > 2 else value for key, value in window.items()}
    if "flow" in window:
        window["flow"][:, 0] *= -1
    if "facing" in window:
        window["facing"] = -window["facing"]
    return window


def species_windows(
    clips: list[Clip], store: FeatureStore, cfg: ClipConfig, sizes: tuple[int, int], species_count: int
) -> list[Windows]:
    """A training set for each species among the clips. All `species_count` of the run share the crop cache."""
    return [Windows(group, store, cfg, sizes, 1 / species_count) for group in by_species(clips).values()]


def as_batch(crops: Arrays, device: torch.device) -> Batch:
    """Stacked crops as a batch of one window."""
    return flatten_windows({key: torch.from_numpy(value)[None].to(device) for key, value in crops.items()})


def flatten_windows(batch: dict[str, Tensor]) -> Batch:
    """Windows [B, window, ...] as frames [N, ...], with their colour jitter applied and features at full size."""
    frames = {key: value.flatten(0, 1) for key, value in batch.items()}
    if "features" in frames:
        features = frames["features"].contiguous(memory_format=torch.channels_last)  # the losses read whole pixels
        frames["features"] = F.interpolate(features, frames["mask"].shape[-2:], mode="bilinear")
    if "jitter" in frames:
        brightness, contrast, saturation = frames["jitter"].T[..., None, None, None]
        colors, mask = frames["input"].split(3, 1)
        colors = colors.mean(1, keepdim=True).lerp(colors, saturation)
        colors = colors.mean((1, 2, 3), keepdim=True).lerp(colors, contrast)
        frames["input"] = torch.cat([(brightness * colors).clamp(0, 1), mask], 1)
    return cast(Batch, frames)
