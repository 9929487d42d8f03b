"""From paths to data sets: reading, checking, holding a part out, and settling each set's depth range."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np

from common import Skipped, UserError, readable_samples, spread
from tasks.depth.data.checks import estimate_depth, find_faults, mark_still_scenes, measure_range
from tasks.depth.data.corners import with_corners
from tasks.depth.data.dataset import DepthRange, DepthSet, ViewConfig
from tasks.depth.data.formats import read_scenes
from tasks.depth.data.index import indexed_scenes
from tasks.depth.data.places import Places, every_frame, has_depth, is_reference
from tasks.depth.data.records import ReadOptions, Scene

log = logging.getLogger("quartet")

HELD_EVERY = 8  # without a split, one place in so many is held out
TAIL_SHARE, GAP_SHARE = 0.15, 0.05  # with too few places, the end of each scene is, after a gap
LEAST_FRAMES = 12  # a shorter scene keeps its end
CHECKED_SCENES = 200  # at most, by `--mode check`
LEAST_POINTS = 30  # in eight frames, to set a depth range
SANE_MEDIANS = (0.05, 300)  # metres
DEFAULT_DEPTH, DEFAULT_SPAN = 2.0, (0.2, 1, 5)  # with no training range: near, typical and far as multiples of a depth


def _any_labels(scenes: list[Scene]) -> bool:
    return any(has_depth(scene).any() for scene in scenes)


def _label_by_corners(scenes: list[Scene], path: Path) -> list[Scene]:
    """Those scenes that have no labels get triangulated corners, if their cameras move enough for that."""
    bare = [scene for scene in scenes if not has_depth(scene).any()]
    if not bare or (depth := estimate_depth(bare)) is None:
        return scenes
    frames = sum(len(scene.frames) for scene in bare)
    log.info(f"{path}: {frames} frames have no depth labels. Their corners are triangulated, and serve as such.")
    return [scene if has_depth(scene).any() else with_corners(scene, depth) for scene in scenes]


def _no_labels(path: Path, use: str) -> UserError:
    return UserError(
        f"{path} has no depth labels to {use}, and too little parallax or texture to triangulate any. "
        "Check the poses, or film again with the camera moving sideways. --mode predict needs no labels."
    )


def _with_points_as_labels(scenes: list[Scene]) -> list[Scene]:
    return [replace(scene, frames=[replace(frame, depth=frame.points) for frame in scene.frames]) for scene in scenes]


def hold_out(scenes: list[Scene]) -> tuple[list[Scene], list[Scene], str]:
    """Training scenes, validation scenes, and how they were told apart. No place or moment is in both."""
    train = [scene for scene in scenes if scene.split in ("train", None)]
    val = [scene for scene in scenes if scene.split == "val"]
    if train and val:
        return train, val, "the data's own split"
    scenes = train or scenes
    can_be_scored = has_depth if _any_labels(scenes) else every_frame  # corners will stand in for labels
    labels: Counter[str] = Counter()
    for scene in scenes:
        labels[scene.place] += int(can_be_scored(scene).sum())
    held = set([place for place, count in labels.items() if count][::HELD_EVERY])
    if 0 < sum(labels[place] for place in held) <= labels.total() / 2:
        train = [scene for scene in scenes if scene.place not in held]
        val = [scene for scene in scenes if scene.place in held]
        return train, val, f"{len(held)} of {len(labels)} scenes, held out whole"
    train, val = [], []
    for scene in scenes:
        count = len(scene.frames)
        size, gap = max(3, round(TAIL_SHARE * count)), max(2, round(GAP_SHARE * count))
        tail = replace(scene, frames=scene.frames[-size:])
        if count >= LEAST_FRAMES and can_be_scored(tail).any():
            train.append(replace(scene, frames=scene.frames[: -size - gap]))
            val.append(tail)
        else:
            train.append(scene)
    return train, val, f"the last {TAIL_SHARE:.0%} of each scene, after a gap of {GAP_SHARE:.0%}"


def _name_unused(path: Path, scenes: list[Scene], used: list[Scene]) -> None:
    splits = {scene.split for scene in used}
    if unused := Counter(scene.split or "unnamed" for scene in scenes if scene.split not in splits):
        parts = " and ".join(f"{count} of the {split} split" for split, count in unused.items())
        log.info(f"{path}: of its {len(scenes)} scenes, {parts} are not used here")


def _images_near(scenes: list[Scene], others: list[Scene]) -> list[Path]:
    """The references of those `scenes` whose folder is, holds or lies in that of one of the `others`."""
    folders = {other.folder for other in others if other.folder}
    above = {parent for folder in folders for parent in folder.parents}
    near = [s for s in scenes if s.folder and (s.folder in above or folders & {s.folder, *s.folder.parents})]
    return [near[scene].frames[frame].image for scene, frame in Places(near, is_reference)]


def _warn_of_leaks(train_sets: list[DepthSet], val_sets: Mapping[str, DepthSet]) -> None:
    trained = [scene for data in train_sets for scene in data.scenes]
    for name, data in val_sets.items():
        seen = set(_images_near(trained, data.scenes))
        if shared := sum(image in seen for image in _images_near(data.scenes, trained)):
            log.warning(f"{shared} frames of the validation set {name} are trained on, so its scores flatter.")


@dataclass
class SetMaker:
    """Makes data sets. `ranges` collects the training sets' depth ranges, and new scenes get the closest."""

    read: ReadOptions
    views: ViewConfig
    ranges: list[DepthRange]
    fixed_range: tuple[float, float] | None = None
    score_range: tuple[float, float] | None = None
    refuse_faults: bool = True
    thorough: bool = False  # check each scene on its own, not a sample of them all

    def __post_init__(self) -> None:
        self.faults: list[str] = []

    def scenes(self, path: Path) -> list[Scene]:
        """The scenes at a path, read anew and into memory, with every image opened."""
        return self._checked(read_scenes(path, self.read), path)

    def _indexed(self, path: Path) -> list[Scene]:
        return self._checked(indexed_scenes(path, self.read), path)

    def _checked(self, scenes: list[Scene], path: Path) -> list[Scene]:
        if self.thorough and len(scenes) > 1:
            faults = [fault for scene in spread(scenes, CHECKED_SCENES) for fault in find_faults([scene], scene.name)]
        else:
            faults = find_faults(scenes, path)
        for fault in faults:
            if self.refuse_faults:
                raise UserError(f"{fault} If the data is right as it is, add --trust_data.")
            log.warning(fault)
            self.faults.append(fault)
        return scenes

    def training(
        self, paths: Sequence[Path], val_paths: Mapping[str, Path]
    ) -> tuple[list[DepthSet], dict[str, DepthSet]]:
        train_sets, val_sets = [], {}
        for number, path in enumerate(paths, start=1):
            scenes = found = self._indexed(path)
            held: list[Scene] = []
            if val_paths:
                scenes = [scene for scene in scenes if scene.split in ("train", None)] or scenes
            else:
                scenes, held, how = hold_out(scenes)
                if held:
                    log.info(f"{path}: validating on {how}")
                else:
                    log.warning(f"{path} is too small to hold a part out. For scores, give --val_data.")
            _name_unused(path, found, scenes + held)
            # After the split, so that no corner is matched across it.
            if self.views.unlabelled_scenes or not _any_labels(scenes):
                scenes = _label_by_corners(scenes, path)
            held = held if _any_labels(held) else _label_by_corners(held, path)
            span = self._measure(scenes, path)
            if span is None:
                raise _no_labels(path, "train on")
            train_sets.append(self._make(scenes, span, labelled=True))
            self.ranges.append(train_sets[-1].span)
            if _any_labels(held):
                val_sets["val" if len(paths) == 1 else f"val_{number}"] = self._make(held, span, labelled=True)
            elif held:
                log.warning(f"{path}: the held-out part has nothing to be scored against. Give --val_data.")
        if val_paths:
            val_sets = self.validation(val_paths)
            _warn_of_leaks(train_sets, val_sets)
        for name, data in val_sets.items():  # better now than at the first evaluation
            skipped = Skipped(f"validation set {name}")
            if not any(readable_samples(data, spread(range(len(data)), 8), skipped)):
                skipped.report(kept=0)
        return train_sets, val_sets

    def validation(self, paths: Mapping[str, Path]) -> dict[str, DepthSet]:
        val_sets = {}
        for name, path in paths.items():
            found = self._indexed(path)
            scenes = [scene for scene in found if scene.split == "val"] or found
            _name_unused(path, found, scenes)
            scenes = scenes if _any_labels(scenes) else _label_by_corners(scenes, path)
            if not any(is_reference(scene).any() for scene in scenes):
                raise _no_labels(path, "score against")
            val_sets[name] = self.unseen(scenes, labelled=True)
        return val_sets

    def as_found(self, path: Path) -> DepthSet:
        """All that is at `path`, with or without labels."""
        scenes = self.scenes(path)
        span = self._measure(scenes, path)
        return self.unseen(scenes, labelled=False) if span is None else self._make(scenes, span, labelled=True)

    def _measure(self, scenes: list[Scene], path: Path) -> DepthRange | None:
        span = measure_range(scenes)
        if span is not None:
            log.info(f"{path}: depth range {span.near:.3g} to {span.far:.3g}, median {span.typical:.3g}")
            if not SANE_MEDIANS[0] < span.typical < SANE_MEDIANS[1] and all(scene.metric for scene in scenes):
                log.warning(f"{path}: a median depth of {span.typical:.3g} m is odd. Are the depth units right?")
        return span

    def for_prediction(self, scene: Scene) -> DepthSet:
        """The range of its sparse points, if it has enough. Those come from its images, unlike a sensor's labels."""
        if sum(len(frame.points.load()) for frame in spread(scene.frames, 8) if frame.points) < LEAST_POINTS:
            return self.unseen([scene], labelled=False)
        span = measure_range(_with_points_as_labels([scene]))
        if span is None:
            return self.unseen([scene], labelled=False)
        log.info(f"{scene.name}: its sparse points give a depth range of {span.near:.3g} to {span.far:.3g}")
        return self._make([scene], span, labelled=False)

    def unseen(self, scenes: list[Scene], labelled: bool) -> DepthSet:
        """A set whose range comes from the training ranges and its own images and poses, never from its labels."""
        depth = estimate_depth(scenes)
        if not self.ranges:
            span = DepthRange(*((depth or DEFAULT_DEPTH) * factor for factor in DEFAULT_SPAN))
        elif depth is None:  # all that is left to go by is whether this is a driving benchmark
            choose = max if any(scene.protocol for scene in scenes) else min
            span = choose(self.ranges, key=lambda known: known.typical)
        else:
            span = min(self.ranges, key=lambda known: abs(np.log(known.typical / depth)))
            # It fits if it is well inside the range, or near the range's median.
            fits = min(1.5 * span.near, span.typical / 2.5) < depth < max(span.far / 1.5, 2.5 * span.typical)
            if not self._set_range(scenes) and not (fits and all(scene.metric for scene in scenes)):
                log.warning(
                    f"{scenes[0].name} is about {depth:.3g} deep by its poses, the training data {span.typical:.3g}. "
                    "The depth range is scaled to match; --depth_range sets it by hand."
                )
                span = DepthRange(*(value * depth / span.typical for value in astuple(span)))
        return self._make(scenes, span, labelled)

    def _set_range(self, scenes: list[Scene]) -> tuple[float, float] | None:
        """The depth range that the user has given, or else the one that was published for all these scenes."""
        ways = [self.views.published_way(scene) for scene in scenes]
        ranges = {(way.low, way.high) if way else None for way in ways}
        return self.fixed_range or (ranges.pop() if len(ranges) == 1 else None)

    def _make(self, scenes: list[Scene], span: DepthRange, labelled: bool) -> DepthSet:
        if set_range := self._set_range(scenes):
            near, far = set_range
            if self.fixed_range and (near > 2 * span.near or far < span.far / 2):
                log.warning(
                    f"--depth_range {near:g} {far:g} misses part of the data: {span.near:.3g} to {span.far:.3g} m."
                )
            span = DepthRange(near, span.typical if near < span.typical < far else (near * far) ** 0.5, far)
        mark_still_scenes(scenes, span.typical)
        data = DepthSet(scenes, self.views, span, labelled)
        data.score_range = self.score_range
        if labelled and (labels := measure_range(scenes)):
            data.label_median = labels.typical
        return data
