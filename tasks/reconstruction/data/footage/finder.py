"""A bare clip's masks in the cache: frames/ and masks/ for each shot, and a record of how they were found."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from common import UserError, cached_folder, write_json
from tasks.reconstruction.data.dataset import ClipConfig, trim
from tasks.reconstruction.data.footage.following import Follower, in_sight
from tasks.reconstruction.data.footage.options import TRAINING_FRAMES, Choice, MaskConfig, choice_of
from tasks.reconstruction.data.footage.shots import Shot, Survey, choose_frames, survey_frames, survey_video
from tasks.reconstruction.data.formats.layouts import place_crops
from tasks.reconstruction.data.records import Clip, Frame, read_mask
from tasks.vision.digests import sampled_digest
from tasks.vision.images import ImageError, write_image
from tasks.vision.masks import Mask
from tasks.vision.progress import progress
from tasks.vision.segmentation import Prompt, box_of
from tasks.vision.text import read_json
from tasks.vision.video import Video, VideoError

log = logging.getLogger("quartet")

VERSION = 1  # of the way in which masks are found; a change finds them anew
RECORD = "masks.json"
Keep = Callable[[Frame, np.ndarray], Frame]  # stores a frame's mask, and gives the frame with it


class NoAnimal(UserError):
    """A clip in which the networks ran, and found nothing."""


class MaskFinder:
    """Gives bare clips their masks. Those of files are cached, and those of arrays stay in memory."""

    def __init__(self, cfg: MaskConfig | None = None, device: str = "cpu", predicting: bool = False) -> None:
        self.cfg = cfg or MaskConfig()
        self.cfg.validate()
        self.predicting = predicting
        self.marked: set[Path] = set()  # the clips of a run that its click or box has been used on
        self.most = self.cfg.max_frames or (None if predicting else TRAINING_FRAMES)
        way_out = "Any other segmenter's masks will do"
        way_out += ", and --masks.guess makes rough ones for pictures." if predicting else " too."
        self.follower = Follower(self.cfg, device, way_out)

    def __call__(self, clips: list[Clip], cfg: ClipConfig) -> list[Clip]:
        """Trimmed clips with masks. A bare one becomes a clip for each shot, of the frames that show its animal.

        In prediction, pictures in which the detector sees no animal stay, without a mask.
        """
        choice, ready = choice_of(cfg), []
        faults: list[UserError] = []
        if choice:
            self._require_one(clips)
        for clip in clips:
            given = sum(frame.has_mask for frame in clip.frames)
            may_guess = self.predicting and clip.video is None and not choice
            try:
                if (given and given == len(clip.frames)) or (may_guess and self.cfg.guess):
                    ready.append(clip)
                elif given or (may_guess and clip.stills):
                    ready.append(self._completed(clip, cfg.object_id))
                else:
                    ready += self._clips(clip, cfg, choice)
            except NoAnimal as error:
                faults.append(error)
                ready += [clip] if may_guess else []
            except VideoError as error:
                faults.append(error)
        if not ready:
            raise faults[0]
        for fault in faults:
            log.warning(str(fault))
        return trim(ready, ClipConfig(min_frames=cfg.min_frames, stills=cfg.stills))

    def _require_one(self, clips: list[Clip]) -> None:
        bare = [clip for clip in clips if not any(frame.has_mask for frame in clip.frames)]
        if not self.predicting:  # a predictor takes another clip, and another mark, at each call
            self.marked |= {clip.video or clip.frames[0].image for clip in bare}
        if not bare:
            log.warning(f"{clips[0].name} has masks, so the click or box is not used. See --clips.object_id.")
        if max(len(bare), len(self.marked)) > 1:
            raise UserError(
                "A click or a box marks the animal of one clip, but several have no masks. Run --mode check on each "
                "with its own mark, and give the folders that it names as the data."
            )

    def _completed(self, clip: Clip, object_id: int | None) -> Clip:
        """The clip with masks for the frames that lack one. A video's are followed from the nearest that is given."""
        bare = [frame for frame in clip.frames if not frame.has_mask]
        found: dict[int, Frame] = {}
        for frames, choice in [(bare, None)] if clip.stills else _gaps(clip, object_id):
            try:
                parts = self._clips(replace(clip, frames=frames), ClipConfig(), choice)
                found |= {frame.number: frame for part in parts for frame in part.frames}
            except ImageError as error:  # most of these few frames are unreadable, but the clip has others
                log.warning(str(error))
        frames = [frame if frame.has_mask else found.get(frame.number, frame) for frame in clip.frames]
        return replace(clip, frames=[frame for frame in frames if frame.has_mask or clip.stills], found=True)

    def _clips(self, clip: Clip, cfg: ClipConfig, choice: Choice | None) -> list[Clip]:
        in_memory = any(frame.pixels is not None for frame in clip.frames)
        survey = survey_frames(clip.frames, clip.stills) if in_memory else _cached_survey(clip, cfg)
        choice = choice and _placed(choice, clip, survey)
        marked = choice.number if choice else None
        shots = survey.shots if clip.stills else choose_frames(survey, self.cfg.rate, self.most, marked)
        _report_choice(clip, survey, shots, marked)
        if in_memory:
            by_number = {frame.number: frame for frame in clip.frames}
            shown = [[by_number[number] for number in shot] for shot in shots]
            parts, notes, _ = self._find(clip, shown, choice, _in_memory)
        else:
            parts, notes = self._cached(clip, shots, choice)
        for note in notes:
            log.warning(f"{clip.name}: {note}")
        if not parts:
            cause = "Nothing was found at the mark in" if choice else "The detector sees no animal in"
            raise NoAnimal(
                f"{cause} {clip.video or clip.name}. Mark the animal with --clips.click X Y or --clips.box LEFT TOP "
                "RIGHT BOTTOM, in the frame that --clips.prompt_frame names."
            )
        return [replace(clip, frames=frames, found=True, rate=survey.rate) for frames in parts]

    def _find(
        self, clip: Clip, shots: list[list[Frame]], choice: Choice | None, keep: Keep
    ) -> tuple[list[list[Frame]], list[str], list[str]]:
        """The frames of each shot that has any with the animal in sight; warnings; what the detector called it."""
        groups = [[frame] for frame in shots[0]] if clip.stills else shots
        names, empty = [], []

        def masks() -> Iterator[tuple[int, Frame, np.ndarray]]:
            for number, frames in enumerate(groups):
                if sighting := (choice, "") if choice else self.follower.main_animal(frames):
                    names.append(sighting[1])
                    yield from ((number, *pair) for pair in self.follower.masks(frames, sighting[0]))
                else:
                    empty.append(frames)

        parts, lost = [], []
        shown = progress(masks(), f"finding the masks of {clip.name}", sum(map(len, groups)))
        for _, results in groupby(shown, key=lambda result: result[0]):
            sized = [(keep(frame, mask), int(mask.sum())) for _, frame, mask in results]
            frames, areas = zip(*sorted(sized, key=lambda pair: pair[0].number), strict=True)
            seen = in_sight(areas)
            parts.append([frame for frame, kept in zip(frames, seen, strict=True) if kept])
            lost += [frame.stem for frame, kept in zip(frames, seen, strict=True) if not kept]
        parts = [[frame for part in parts for frame in part]] if clip.stills else parts
        parts, kinds, notes = [part for part in parts if part], sorted(set(names) - {""}), []
        if empty and parts:
            what = "photos" if clip.stills else "shots"
            notes.append(f"the detector sees no animal in {len(empty)} of its {what}, as at {empty[0][0].stem}.")
        if lost and parts:
            hint = "" if clip.video or clip.stills else " If they are unrelated photos, add --clips.stills."
            notes.append(f"dropped {len(lost)} frames in which the animal is lost or hidden, such as {lost[0]}.{hint}")
        if len(kinds) > 1 and not clip.stills:
            notes.append(f"its shots may show different animals ({', '.join(kinds)}). A --clips.click keeps one shot.")
        return parts, notes, kinds

    def _cached(self, clip: Clip, shots: list[Shot], choice: Choice | None) -> tuple[list[list[Frame]], list[str]]:
        networks = [self.cfg.segmenter] if choice else [self.cfg.segmenter, self.cfg.detector]
        settings = [shots, choice and asdict(choice), self.cfg.size, [*map(_network_stamp, networks)]]
        folder = cached_folder(f"masks/{_key(clip, settings)}", partial(self._write, clip, shots, choice))
        record, by_number = read_json(folder / RECORD), {frame.number: frame for frame in clip.frames}

        def frame(number: int, image: str, mask: str) -> Frame:
            return _with_mask(by_number.get(number) or Frame(folder / image, number), mask=folder / mask)

        parts = [[frame(*row) for row in part] for part in record["parts"]]
        if parts:
            animal = "the marked animal" if choice else f"what the detector calls a {' or '.join(record['names'])}"
            place = folder if len(parts) > 1 else folder / Path(record["parts"][0][0][2]).parts[0]
            log.info(f"{clip.name}: found {animal} in {sum(map(len, parts))} frames that had no masks.")
            log.info(f"Its frames and masks are in {place}. To correct them, copy it and give the copy as --data.")
        return parts, record["notes"]

    def _write(self, clip: Clip, shots: list[Shot], choice: Choice | None, folder: Path) -> None:
        """That there is no animal is recorded too, so that no other process or later run looks again."""

        def keep(frame: Frame, mask: np.ndarray) -> Frame:
            path = frame.image.parent.with_name("masks") / f"{frame.stem}.png"
            write_image(path, mask.astype(np.uint8) * 255)
            return _with_mask(frame, mask=path)

        _ = (
            self.follower.segmenter,
            choice or self.follower.detector,
        )  # their lack is told before the frames are written
        parts, notes, names = self._find(clip, _write_frames(clip, shots, folder), choice, keep)
        kept = {path for part in parts for frame in part for path in (frame.image, frame.mask)}
        for path in set(folder.glob("*/*/*")) - kept:
            path.unlink()

        def row(frame: Frame) -> list[Any]:
            return [frame.number, *(str(path.relative_to(folder)) for path in frame.files)]

        write_json(folder / RECORD, {"parts": [[*map(row, part)] for part in parts], "notes": notes, "names": names})


def _with_mask(frame: Frame, **mask: Any) -> Frame:
    return replace(frame, object_id=1, guessed=True, pet_trimap=False, **mask)


def _in_memory(frame: Frame, mask: np.ndarray) -> Frame:
    return _with_mask(frame, labels=Mask(mask.astype(np.uint8), np.broadcast_to(True, mask.shape), "binary"))


def _gaps(clip: Clip, object_id: int | None) -> Iterator[tuple[list[Frame], Choice]]:
    """Each run of frames without masks, joined by the nearest frame that has a usable one, and that mask's box."""
    usable = place_crops(clip, object_id, "box").frames
    for has_mask, run in groupby(clip.frames, key=lambda frame: frame.has_mask):
        if usable and not has_mask:
            frames = list(run)
            before = [frame for frame in usable if frame.number < frames[0].number]
            guide = before[-1] if before else usable[0]
            choice = Choice(Prompt(box_of(read_mask(guide)[0])), guide.number)
            yield [guide, *frames] if before else [*frames, guide], choice


def _placed(choice: Choice, clip: Clip, survey: Survey) -> Choice:
    """The choice with the number of its frame, which must be there."""
    first, last = survey.shots[0][0], survey.shots[-1][-1]
    if clip.stills and first != last:
        raise UserError(f"A click or a box marks one animal, but {clip.name} holds several photos. Give one photo.")
    if choice.number is None:
        return replace(choice, number=first)
    if not any(choice.number in shot for shot in survey.shots):
        raise UserError(f"--clips.prompt_frame {choice.number} is none of {clip.name}'s frames, {first} to {last}.")
    return choice


def _report_choice(clip: Clip, survey: Survey, shots: list[Shot], marked: int | None) -> None:
    for note in survey.notes:
        log.warning(f"{clip.name}: {note}")
    if len(survey.shots) > 1:
        only = "" if marked is None else " Only the marked shot is used."
        starts = ", ".join(str(shot[0]) for shot in survey.shots[1:6]) + ", ..." * (len(survey.shots) > 6)
        log.info(f"{clip.name} has {len(survey.shots)} shots, with cuts before frames {starts}.{only}")
    lone = sum(len(shot) == 1 for shot in survey.shots)
    if clip.video is None and not clip.stills and lone > max(1, len(survey.shots) / 2):
        log.warning(f"{clip.name}: most frames are unlike their neighbours. If they are photos, add --clips.stills.")
    if (used := sum(map(len, shots))) < (total := sum(map(len, survey.shots))):
        log.info(
            f"{clip.name}: using {used} of {total} frames, from {shots[0][0]} to {shots[-1][-1]}. --masks.max_frames "
            "and --masks.rate keep more, and --clips.skip_first and --clips.max_frames choose a part."
        )


def _key(clip: Clip, settings: Any) -> str:
    """A folder's name, from the clip's content, so that it holds when the files move."""
    files = [clip.video] if clip.video else [frame.image for frame in clip.frames]
    content = [sampled_digest(files, 64 if clip.video else 1), [frame.number for frame in clip.frames], clip.stills]
    return f"{clip.name[:40]}-{hashlib.sha256(json.dumps([VERSION, content, settings]).encode()).hexdigest()[:12]}"


def _network_stamp(name: str) -> str:
    folder = Path(name).expanduser()
    return sampled_digest(sorted(folder.glob("*.safetensors")), 4) if folder.is_dir() else name


def _cached_survey(clip: Clip, cfg: ClipConfig) -> Survey:
    def write(folder: Path) -> None:
        survey = survey_video(clip.video, cfg) if clip.video else survey_frames(clip.frames, clip.stills)
        write_json(folder / "shots.json", asdict(survey))

    part = [cfg.skip_first, cfg.skip_last, cfg.max_frames] if clip.video else []
    return Survey(**read_json(cached_folder(f"shots/{_key(clip, part)}", write) / "shots.json"))


def _write_frames(clip: Clip, shots: list[Shot], folder: Path) -> list[list[Frame]]:
    """Decode or copy the shots' frames, each shot into a folder of its own."""
    homes: dict[int, Path] = {}
    for shot in shots:
        name = clip.name if len(shots) == 1 else f"{clip.name}_{shot[0]:05d}"
        homes |= dict.fromkeys(shot, folder / name / ("photos" if clip.stills else "frames"))
        homes[shot[0]].mkdir(parents=True)
    paths = dict(_decoded(clip.video, homes) if clip.video else _copied(clip.frames, homes))
    return [[Frame(paths[number], number) for number in shot] for shot in shots]


def _decoded(video: Path, homes: dict[int, Path]) -> Iterator[tuple[int, Path]]:
    count = max(homes) + 1
    for frame in progress(islice(Video(video), count), "writing the frames", count):
        if frame.index in homes:
            path = homes[frame.index] / f"{frame.name}.jpg"
            write_image(path, frame.rgb())
            yield frame.index, path


def _copied(frames: Sequence[Frame], homes: dict[int, Path]) -> Iterator[tuple[int, Path]]:
    distinct = len({frame.stem.lower() for frame in frames}) == len(frames)  # or two would share a mask's name
    for frame in frames:
        if frame.number in homes:
            name = frame.image.name if distinct else f"{frame.number:05d}{frame.image.suffix}"
            yield frame.number, shutil.copyfile(frame.image, homes[frame.number] / name)
