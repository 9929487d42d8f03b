"""From the paths on the command line to training clips and validation sets."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from common import UserError
from tasks.reconstruction.data.checks import SIZE, check_videos, describe, inspect_clips, outlined_frames
from tasks.reconstruction.data.clip_sets import ClipSet as ClipSet
from tasks.reconstruction.data.dataset import (
    ClipConfig,
    all_frames,
    hold_out,
    own_validation,
    trim,
)
from tasks.reconstruction.data.footage.finder import MaskFinder
from tasks.reconstruction.data.footage.options import choice_of
from tasks.reconstruction.data.formats.keypoints import (
    Annotations,
    annotated_frames,
    crop_keypoints,
    read_annotations,
    video_name,
)
from tasks.reconstruction.data.formats.layouts import NoMasks, find_footage, with_masks
from tasks.reconstruction.data.index import indexed_clips, read_clips
from tasks.reconstruction.data.records import Clip, Crop
from tasks.reconstruction.data.sequences import among, joined

log = logging.getLogger("quartet")


@dataclass
class Reader:
    cfg: ClipConfig
    keypoints: Path | None = None
    annotations: Annotations = field(default_factory=dict)
    crop: Crop = "box"
    lazy: bool = False  # a clip's frames are a read-only view of the index, whose length costs nothing, and not a list
    finder: MaskFinder = field(default_factory=MaskFinder)

    @classmethod
    def of(cls, cfg: Any, device: object) -> "Reader":
        """The lazy reader of a script's options. Missing masks are found on `device`."""
        return cls(cfg.clips, cfg.keypoints, crop=cfg.model.crop, lazy=True, finder=MaskFinder(cfg.masks, str(device)))

    def for_photos(self) -> "Reader":
        """The reader of --aux_data, in which each photo shows its own largest object."""
        cfg = replace(self.cfg, stills=True, object_id=None, click=(), box=None, prompt_frame=None)
        return replace(self, cfg=cfg, keypoints=None, annotations={})

    def clips(self, paths: Iterable[Path], stills: bool = False) -> list[Clip]:
        """The usable frames under `paths`. A keypoints folder among them is read too, unless --keypoints is given."""
        clips = []
        for path in paths:
            found = self._read(indexed_clips, path, replace(self.cfg, stills=stills or self.cfg.stills))
            self._read_keypoints(path, found)
            clips += found if self.lazy else [replace(clip, frames=list(clip.frames)) for clip in found]
        return clips

    def _read(self, read: Callable[[Path, ClipConfig, Crop], list[Clip]], path: Path, cfg: ClipConfig) -> list[Clip]:
        """What `read` gives, or if nothing at `path` has a mask, its footage with the masks that are found in it."""
        with suppress(NoMasks):
            clips = read(path, cfg, self.crop)
            if choice_of(cfg):
                log.warning(f"{path} has masks, so the click or box is not used on it. See --clips.object_id.")
            return clips
        clips = self.finder(trim(find_footage(path, cfg.split_lists), cfg), cfg)
        clips = with_masks(clips, path, None, self.crop)
        check_videos(clips)
        return clips

    def _read_keypoints(self, path: Path, clips: list[Clip]) -> None:
        if (labels := self.keypoints or path / "keypoints").exists():
            self.annotations |= read_annotations(labels)
            if not self.keypoints and not any(annotated_frames(clip, self.annotations) for clip in clips):
                log.warning(f"{labels} annotates none of the frames. Name each file after its video.")

    def photos(self, paths: Iterable[Path]) -> list[Clip]:
        """The training part of --aux_data."""
        return [clip for clip in self.for_photos().clips(paths) if clip.split in (None, "train")]

    def split(self, paths: Iterable[Path], val_paths: Mapping[str, Path]) -> tuple[list[Clip], dict[str, ClipSet]]:
        """Training clips and validation sets: the given ones, or else a held-out part."""
        clips = self.clips(paths)
        if val_paths:
            train = [clip for clip in clips if clip.split in (None, "train")] or clips
            val_sets = self.validation(val_paths)
            held = all_frames(clip for data in val_sets.values() for clip in data.groups)
            if shared := among(all_frames(train), held).sum():
                log.warning(f"{shared} validation frames are also training frames, so their scores are flattered.")
        else:
            train, val, earlier, rule = hold_out(clips, self.cfg.held_out_stills, self.cfg.held_out_gap)
            log.info(f"Training on {describe(train)}. Validating on {rule}: {describe(val)}.")
            wholes = {clip.frames[-1]: clip.frames for clip in clips if self.annotations and not clip.stills}
            val_sets = self._checked({"val": ClipSet(val, rule, self.annotations, earlier, wholes=wholes)})
        used = all_frames([*train, *(clip for data in val_sets.values() for clip in data.groups)])
        others = [clip for clip in clips if clip.split not in (None, "train")]
        is_used = among(joined(clip.frames[:1] for clip in others), used) if others else np.empty(0)
        if unused := [clip for clip, found in zip(others, is_used, strict=True) if not found]:
            names = " and ".join(sorted({str(clip.split) for clip in unused}))
            log.info(f"Not used: {describe(unused)} of the data's {names} part.")
        return train, val_sets

    def validation(self, paths: Mapping[str, Path]) -> dict[str, ClipSet]:
        """Each path's own validation split if it has one, or else all of it."""
        sets = {}
        for name, path in paths.items():
            clips = self.clips([path])
            own = own_validation(clips)
            sets[name] = ClipSet(own or clips, "the data's own split" if own else "all frames", self.annotations)
        return self._checked(sets)

    def _checked(self, sets: dict[str, ClipSet]) -> dict[str, ClipSet]:
        """Refuse keypoints that do not fit now, rather than at the first evaluation."""
        annotated = [(clip, data.keypoint_frames(clip)) for data in sets.values() for clip in data.videos]
        for clip, frames in annotated:
            if frames:
                crop_keypoints(video_name(clip, self.annotations), frames, self.annotations, SIZE)
        if self.keypoints and not any(len(frames) > 1 for _, frames in annotated):
            example = next(iter(sets.values())).clips[0]
            raise UserError(
                f"{self.keypoints} annotates no two frames of a validation video, such as {example.name}. "
                "Name each file after its video, and each image_path after its frame."
            )
        return sets

    def inspect(self, path: Path) -> np.ndarray:
        """Read every file under `path`, log what there is and what is doubtful, and draw some of it."""
        return inspect_clips(self._read_anew(path), self.annotations, path)

    def _read_anew(self, path: Path) -> list[Clip]:
        clips = self._read(read_clips, path, self.cfg)  # not the index, which may miss a file that was written over
        self._read_keypoints(path, clips)
        return clips

    def sheets(
        self, data: Sequence[Path], aux_data: Sequence[Path], val_paths: Mapping[str, Path]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """`inspect` each path, for the pictures of `--mode check` with their names. Found masks get a second one."""
        paths = {f"data_{i}": path for i, path in enumerate([*data, *aux_data], start=1)}
        for name, path in {**paths, **val_paths}.items():
            reader = self.for_photos() if path in aux_data else replace(self, annotations={})
            clips = reader._read_anew(path)
            yield name, inspect_clips(clips, reader.annotations, path)
            if found := [clip for clip in clips if clip.found]:
                yield f"{name}_masks", outlined_frames(found)
