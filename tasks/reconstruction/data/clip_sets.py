"""A set of clips to score: which of its frames count, for what, and how that is described."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from common import Fixed, UserError, fixed_samples, heartbeat, spread
from tasks.reconstruction.data.dataset import (
    ClipConfig,
    Earlier,
    Windows,
    all_frames,
    by_species,
)
from tasks.reconstruction.data.features import FeatureSpace, FeatureStore
from tasks.reconstruction.data.formats.keypoints import (
    Annotations,
    annotated_frames,
    video_name,
)
from tasks.reconstruction.data.records import Clip, Frame, read_mask
from tasks.reconstruction.data.sequences import ClipParts, having, joined, taken
from tasks.reconstruction.metrics import PCK_THRESHOLD, SCORE_SIZE

log = logging.getLogger("quartet")
LOSS_WINDOWS = 16  # of each validation set


@dataclass
class ClipSet:
    """Clips to score. Each photo is a clip of its own, so no score depends on which others are there."""

    clips: Sequence[Clip]
    rule: str  # how they were chosen
    annotations: Annotations = field(default_factory=dict)
    earlier: Earlier = field(default_factory=dict)
    store: FeatureStore | None = None
    loss_samples: Sequence[Fixed] = ()  # the windows that the validation loss is taken on
    wholes: dict[Frame, Sequence[Frame]] = field(default_factory=dict)  # a tail's last frame -> its video, gap and all

    def __post_init__(self) -> None:
        self.groups = list(self.clips)  # as they were given: a folder's photos are still together
        self.clips = _animals(self.groups)
        self.annotated: dict[Frame, list[Frame]] = {}  # after `keep`: a video's first frame -> those with keypoints
        self.parted: dict[Frame, tuple[int, int]] = {}  # after `keep`: its first frame -> its `parting`
        self.note = ""
        self.faults: set[str] = set()

    @classmethod
    def trained_on(cls, sources: Sequence[Any]) -> "ClipSet":
        """The frames that a sampler's `sources` hold: all training frames, or those of --overfit's fixed windows."""
        if not isinstance(sources[0], Fixed):
            return cls([clip for data in sources for clip in data.clips], "training frames", store=sources[0].store)
        clips = []
        for fixed in sources:
            drawn = defaultdict(set)
            for number, places in (fixed.source.window(index, None) for index in fixed.indices):
                drawn[number].update(places)
            for number in sorted(drawn):
                clip = fixed.source.clips[number]
                clips.append(replace(clip, frames=[clip.frames[place] for place in sorted(drawn[number])]))
        return cls(clips, "the frames that are trained on", store=sources[0].source.store, loss_samples=sources)

    @property
    def frame_count(self) -> int:
        return sum(len(clip.frames) for clip in self.groups)

    @property
    def videos(self) -> list[Clip]:
        return [clip for clip in self.groups if not clip.stills]

    def examples(self) -> list[Clip]:
        """The first clip of each species."""
        return [_animal(group[0], 0) for group in by_species(self.groups).values()]

    def keypoint_frames(self, clip: Clip) -> list[Frame]:
        """The annotated frames of the clip's whole video. Keypoints are never trained on."""
        if video_name(clip, self.annotations) not in self.annotations:
            return []
        if clip.frames[0] in self.annotated:
            return self.annotated[clip.frames[0]]
        return annotated_frames(replace(clip, frames=self.whole(clip)), self.annotations)

    def whole(self, clip: Clip) -> Sequence[Frame]:
        """All frames of the clip's video. After `keep`, only an annotated video is still known whole."""
        return self.wholes.get(clip.frames[-1]) or joined([self.earlier.get(clip.frames[0], []), clip.frames])

    def parting(self, clip: Clip) -> tuple[int, int]:
        """The numbers of the video's last training frame, or -1, and of its first held-out one."""
        first = clip.frames[0]
        before = self.earlier.get(first)
        return self.parted.get(first) or (before[-1].number if before else -1, first.number)

    def keep(self, indices: Sequence[int], note: str) -> None:
        """Score only the frames at these rising places in the set, and as many before each tail. Keypoints all stay."""
        if len(indices) == self.frame_count:
            return
        chosen, starts = np.array(indices), np.cumsum([0, *(len(clip.frames) for clip in self.groups)])
        bounds = np.searchsorted(chosen, starts)
        groups, earlier, annotated, parted, wholes = [], {}, {}, {}, {}
        for number in np.flatnonzero(np.diff(bounds)):
            clip = self.groups[number]
            frames = taken(clip.frames, chosen[bounds[number] : bounds[number + 1]] - starts[number])
            groups.append(replace(clip, frames=frames))
            if not clip.stills and (with_keypoints := self.keypoint_frames(clip)):
                annotated[frames[0]], parted[frames[0]] = with_keypoints, self.parting(clip)
                wholes[frames[-1]] = self.whole(clip)
            if self.earlier and (before := self.earlier.get(clip.frames[0])):
                earlier[frames[0]] = taken(before, np.array(spread(range(len(before)), len(frames))))
        self.groups, self.clips, self.wholes = groups, _animals(groups), wholes
        self.earlier, self.annotated, self.parted, self.note = earlier, annotated, parted, note

    def readable(
        self, frames: Sequence[Frame], store: FeatureStore | None = None, features: bool = True
    ) -> list[Frame]:
        """The frames less those with a damaged file, which the index of a large set does not know of."""
        store, usable = store or self.store, []
        for frame in frames:
            heartbeat()
            try:
                frame.require_image()
                read_mask(frame)
                if store is not None and features:
                    store.map(frame)
                usable.append(frame)
            except UserError as error:
                if str(error) not in self.faults:
                    log.warning(f"Left a frame out of the scores and pictures: {error}")
                self.faults.add(str(error))
        return usable

    def choose_loss_samples(self, space: FeatureSpace, cfg: ClipConfig, sizes: tuple[int, int]) -> None:
        """Take a few windows from all over the set, and compute the feature targets of those alone."""

        def count(clip: Clip) -> int:
            return len(clip.frames) if clip.stills else max(1, len(clip.frames) - cfg.window + 1)

        species = [ClipParts(group, count, partial(_window, cfg.window)) for group in by_species(self.groups).values()]
        chosen = [[fixed.source[i] for i in fixed.indices] for fixed in fixed_samples(species, LOSS_WINDOWS)]
        try:
            store = self.store or space.cache(all_frames(clip for windows in chosen for clip in windows))
        except UserError as error:  # the scores need no features, so they can still be given
            log.warning(f"No validation loss, since its feature targets cannot be had: {error}")
            return
        chosen = [[clip for clip in clips if self.readable(clip.frames, store) == clip.frames] for clips in chosen]
        sources = [Windows(windows, store, replace(cfg, sampling="dense"), sizes) for windows in chosen if windows]
        self.loss_samples = [Fixed(source, range(len(source.clips))) for source in sources]

    def describe_protocol(self, sees_mask: bool) -> str:
        parts = [self.rule, "feed-forward", mask_caveat(sees_mask)]
        if any(clip.found for clip in self.groups):
            parts.append("the masks were found by a segmenter")
        parts.append(f"IoU in {SCORE_SIZE} px crops (baseline: the mask's own ellipse)")
        if any(len(self.keypoint_frames(clip)) > 1 for clip in self.videos):
            frames = "all annotated frames, training ones included" if self.earlier else "annotated frames"
            parts.append(
                f"PCK at {PCK_THRESHOLD} x root area over pairs of {frames} (baseline: same place in the crop)"
            )
            if self.earlier:
                parts.append(
                    "pck_held_out within the held-out frames, and pck_to_held_out from training frames to them"
                )
        if having(all_frames(self.groups), "mesh").any():
            parts.append("unsquared Chamfer in the true meshes' units after similarity ICP (baseline: best ellipsoid)")
        return "; ".join(parts) + self.note


def mask_caveat(sees_mask: bool) -> str:
    """What is said beside every score."""
    return "the encoder sees the mask" if sees_mask else "the encoder does not see the mask, which only places the crop"


def _animals(clips: list[Clip]) -> Sequence[Clip]:
    if not any(clip.stills for clip in clips):
        return clips
    parts = ClipParts(clips, lambda clip: len(clip.frames) if clip.stills else 1, _animal)
    return list(parts) if all(isinstance(clip.frames, list) for clip in clips) else parts


def _animal(clip: Clip, place: int) -> Clip:
    """The video, or one of the photos."""
    if not clip.stills:
        return clip
    photo = clip.frames[place]
    return replace(clip, name=photo.stem, frames=[photo])


def _window(size: int, clip: Clip, start: int) -> Clip:
    """One of the photos, or `size` frames of the video, whose last one repeats if there are too few."""
    if clip.stills:
        return _animal(clip, start)
    return replace(clip, frames=[clip.frames[min(i, len(clip.frames) - 1)] for i in range(start, start + size)])
