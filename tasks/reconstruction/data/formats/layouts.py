"""Finding clips in the folders that people have, and the animal in each of their masks."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from common import Skipped, UserError
from tasks.reconstruction.data.formats.folders import FRAME_FOLDERS, LOSSY_SUFFIXES, TWIN_FOLDERS, frames_in
from tasks.reconstruction.data.formats.folders import MASK_FOLDERS as MASK_FOLDERS
from tasks.reconstruction.data.formats.folders import SIDE_FILE as SIDE_FILE
from tasks.reconstruction.data.formats.meshes import MESH_SUFFIXES as MESH_SUFFIXES
from tasks.reconstruction.data.formats.photo_sets import cub_clips, is_pet_folder, pet_clips
from tasks.reconstruction.data.formats.split_lists import LONG_SPLITS, SPLITS, apply_split_lists
from tasks.reconstruction.data.records import Box, Clip, Crop, Frame, read_mask
from tasks.vision.files import list_files, list_folders, natural_key, require_path
from tasks.vision.masks import CLEAR_MAJORITY, MAX_GREY_ID, border_share
from tasks.vision.video import VIDEO_SUFFIXES, is_video

log = logging.getLogger("quartet")

MIN_MASK_PIXELS = 16
GREY_DRIFT = 4  # how far JPEG moves a flat grey from one frame to the next
MAX_STRAY_PICTURES = 2  # such as a preview, in a folder of videos
FILE_ENDS = {".jpg": b"\xff\xd9", ".jpeg": b"\xff\xd9", ".png": b"IEND\xaeB`\x82"}
EXPECTED = "a folder with frames/ and masks/, <name>.jpg beside <name>_mask.png, DAVIS, CUB-200-2011 or Oxford-IIIT Pet"


class NoMasks(UserError):
    """A path with no masked frames, though it may hold footage in which masks can be found."""


def find_clips(path: Path, split_lists: bool = False) -> list[Clip]:
    """Every clip at or under `path`, by file names alone. `split_lists` is as in `ClipConfig`, and may part a video."""
    root = require_path(path).absolute()
    if root.is_file():
        frames = [frame for frame in frames_in(root.parent) if frame.image == root]
        clips = [Clip(root.stem, root.parent.name, frames, stills=True)] if frames else []
    elif cub := next((folder for folder in (root, root / "CUB_200_2011") if (folder / "images.txt").is_file()), None):
        clips = cub_clips(cub)
    else:
        clips = pet_clips(root) if is_pet_folder(root) else _clips_under(root, LONG_SPLITS if split_lists else SPLITS)
        if clips and split_lists:
            clips = apply_split_lists(clips, root)
    if not clips:
        raise NoMasks(f"Found no frames in {path}. Expected a video file, a folder of frames, {EXPECTED}.")
    return clips


def find_footage(path: Path, split_lists: bool = False) -> list[Clip]:
    """`find_clips`, and unless some of those have masks, a clip without frames for each video file."""
    root = require_path(path).absolute()
    if is_video(root):
        return [Clip(root.stem, root.stem, [], video=root)]
    splits, videos = LONG_SPLITS if split_lists else SPLITS, list(_videos_under(root, set()))
    try:
        clips = find_clips(path, split_lists)
    except NoMasks:
        if not videos:
            raise
        clips = []
    if not videos:
        return clips
    if any(frame.has_mask for clip in clips for frame in clip.frames):
        log.warning(f"{path} has masked frames, so video files such as {videos[0]} are not used. Name them in --data.")
        return clips
    covers = {video.with_suffix("") for video in videos}
    clips = [c for c in clips if sum(f.image.with_suffix("") not in covers for f in c.frames) > MAX_STRAY_PICTURES]
    return clips + [replace(_describe(video, [], root, splits), name=video.stem, video=video) for video in videos]


def _videos_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() not in seen and not _is_output(folder):
        seen.add(folder.resolve())
        yield from list_files(folder, VIDEO_SUFFIXES)
        for child in list_folders(folder):
            yield from _videos_under(child, seen)


def _is_output(folder: Path) -> bool:
    """Whether the pictures in it are a run's or predict's."""
    return (folder / "run.json").exists() or any(folder.glob("*_turntable.gif"))


@dataclass
class Crops:
    """What `place_crops` makes of a clip."""

    frames: list[Frame] = field(default_factory=list)  # the usable ones, each with its object and its box
    faults: list[tuple[str, str]] = field(default_factory=list)  # the name of each other one, and what is wrong
    crowded: int = 0  # masks with several objects


def with_masks(clips: list[Clip], source: Path, object_id: int | None, crop: Crop = "box") -> list[Clip]:
    """Read each mask once, to choose the animal and place the crop. Frames without a usable mask are left out."""
    require_masks(clips, source)
    placed = [place_crops(clip, object_id, crop) for clip in clips]
    kept, crowded = sum(len(crops.frames) for crops in placed), sum(crops.crowded for crops in placed)
    report_crops(source, object_id, kept, (fault for crops in placed for fault in crops.faults), crowded)
    return [replace(clip, frames=crops.frames) for clip, crops in zip(clips, placed, strict=True) if crops.frames]


def require_masks(clips: list[Clip], source: Path) -> None:
    if not any(frame.has_mask for clip in clips for frame in clip.frames):
        for frame in (frame for clip in clips[:1] for frame in clip.frames[:1]):
            frame.size()  # no mask would help an image that is too large, so that is said first
        raise NoMasks(f"{source} has frames but no masks. Expected {EXPECTED}. Any segmenter's masks will do.")


def place_crops(clip: Clip, object_id: int | None, crop: Crop, decode: bool = True) -> Crops:
    """Without `decode`, only the images that seem to be cut off are decoded to see whether they can be used."""
    crops, followed = Crops(), object_id
    for frame in clip.frames:
        try:
            if decode or _seems_cut_off(frame.image):
                frame.require_image()
            frame, others = _place_crop(frame, followed, object_id is not None, crop, alone=not crops.crowded)
        except UserError as error:
            crops.faults.append((f"{clip.name}/{frame.image.name}", str(error)))
            continue
        if not clip.stills and not frame.guessed:  # a video follows one object throughout; each photo has its own
            followed = frame.object_id
        crops.crowded += others
        crops.frames.append(frame)
    return crops


def report_crops(
    source: Path, object_id: int | None, kept: int, faults: Iterable[tuple[str, str]], crowded: int
) -> None:
    skipped = Skipped(source)
    for name, reason in faults:
        skipped.add(name, reason)
    skipped.report(kept)
    if crowded and not object_id:
        log.warning(f"{source}: {crowded} masks hold several objects. Using the largest; see --clips.object_id.")


def _place_crop(frame: Frame, object_id: int | None, asked: bool, crop: Crop, alone: bool) -> tuple[Frame, bool]:
    """The frame with its object and its box, and whether the mask holds other objects.

    `alone` says that the video's earlier masks held no others.
    """
    if not frame.has_mask:
        raise UserError("no mask")
    if frame.object_id is None:
        frame = replace(frame, object_id=object_id or _largest_object(frame))
    mask, _, others = read_mask(frame)
    if others and not (mask.any() or asked) and (same := _same_object(frame, alone)):
        frame = replace(frame, object_id=same)
        mask, _, others = read_mask(frame)
    if np.count_nonzero(mask) < MIN_MASK_PIXELS:
        raise UserError(f"no object {object_id} in the mask" if object_id and (asked or others) else "empty mask")
    if border_share(mask) > CLEAR_MAJORITY and not (asked or frame.guessed or frame.pet_trimap):
        raise UserError("the object fills the border like a background; invert the mask or give --clips.object_id")
    return replace(frame, box=_box(frame, mask, crop)), others


def _box(frame: Frame, mask: np.ndarray, crop: Crop) -> Box:
    if crop == "box":
        return Box.around(mask)
    height, width = mask.shape
    ready_made = height == width and (frame.bounds is not None or frame.image.stem.endswith("_rgb"))
    return Box(0, 0, width) if ready_made else Box.by_area(mask)


def _same_object(frame: Frame, alone: bool) -> int | None:
    """The followed object's id where its grey has changed, as JPEG or a segmenter's confidence makes it do."""
    labels = frame.read_labels()
    ids = np.unique(labels.ids[labels.ids > 0]).tolist()
    followed = frame.object_id or 0
    if alone and labels.kind != "ids" and (followed == 1 or followed > MAX_GREY_ID):
        return ids[0]
    if frame.mask is None or frame.mask.suffix.lower() not in LOSSY_SUFFIXES:
        return None

    def grey(object_id: int) -> int:
        return 255 if object_id == 1 else object_id

    return next((other for other in ids if abs(grey(other) - grey(followed)) <= GREY_DRIFT), None)


def _seems_cut_off(path: Path) -> bool:
    """Whether the file lacks the last bytes of its format, as it does after an interrupted copy."""
    end = FILE_ENDS.get(path.suffix.lower(), b"")
    with suppress(OSError), path.open("rb", buffering=0) as file:
        file.seek(-len(end), os.SEEK_END)
        return file.read() != end
    return True


def _largest_object(frame: Frame) -> int | None:
    labels = frame.read_labels()
    ids, areas = np.unique(labels.ids[labels.ids > 0], return_counts=True)
    if len(ids) > 1 and areas.sum() == labels.known.sum():
        raise UserError("no value of the mask is clearly the background; give the animal's as --clips.object_id")
    return int(ids[areas.argmax()]) if len(ids) else None


def _clips_under(root: Path, splits: dict[str, str]) -> list[Clip]:
    found = list(_walk(root, set()))
    # DAVIS at several resolutions holds the same videos again.
    copies: dict[tuple[Path, str], list[Path]] = {}
    for folder, _ in found:
        if folder.parent.parent.name == "JPEGImages" and folder.parent.name.lower() not in LONG_SPLITS:
            copies.setdefault((folder.parent.parent, folder.name), []).append(folder)
    masked = {folder for folder, frames in found if any(frame.mask for frame in frames)}
    spare = set()
    for folders in copies.values():
        spare.update(sorted(folders, key=lambda folder: (folder not in masked, natural_key(folder)))[1:])
    if spare:
        sizes = sorted({folder.parent.name for folder in spare})
        log.info(f"{root}: leaving out the other resolutions ({', '.join(sizes)}).")
    return [_describe(folder, frames, root, splits) for folder, frames in found if folder not in spare]


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, list[Frame]]]:
    if folder.resolve() in seen or _is_output(folder):  # the first is a loop of links
        return
    seen.add(folder.resolve())
    children = [child for child in list_folders(folder) if child.name.lower() not in TWIN_FOLDERS]
    frames = frames_in(folder)
    below = [found for child in children for found in _walk(child, seen)]
    if frames and (not below or any(frame.mask for frame in frames)):
        yield folder, frames
    elif len(frames) > MAX_STRAY_PICTURES:
        log.warning(f"Left out the {len(frames)} pictures directly in {folder}: they have no masks. Using its folders.")
    yield from below


def _describe(folder: Path, frames: list[Frame], root: Path, splits: dict[str, str]) -> Clip:
    """Read the species and the split from a clip's path: [split/][species/]clip, in any order of split and species."""
    below = folder.relative_to(root).parts
    split = next((splits[part.lower()] for part in below if part.lower() in splits), None)
    few_shot = next((part for part in folder.parts[-4:] if part.startswith("few_shot")), "")
    names = partial(_names, splits=splits, few_shot=few_shot)
    stills = bool(few_shot) or folder.name.lower() == "photos"
    name = (names(folder.parts) or ["clip"])[-1]
    alone = bool(few_shot) or (stills and len(names(below)) < 2)  # the folder of photos is itself the species
    if alone or "JPEGImages" in folder.parts[-3:-1]:  # each DAVIS sequence shows another animal
        species = name
    elif len(names(below)) > 1:
        species = names(below)[-2]
    else:
        species = (names(root.parts) or [name])[-1]
    return Clip(name, species, frames, split, stills, back_views=few_shot.endswith("_back"))


def _names(parts: tuple[str, ...], splits: dict[str, str], few_shot: str) -> list[str]:
    """The parts of a path that may name a clip or a species."""
    return [part for part in parts if part.lower() not in (*splits, *FRAME_FOLDERS, "large_scale", few_shot)]


def name_of(root: Path, split_lists: bool) -> str:
    """The name of a clip or species under `root` that has no folder of its own there."""
    few_shot = next((part for part in root.parts[-4:] if part.startswith("few_shot")), "")
    return (_names(root.parts, LONG_SPLITS if split_lists else SPLITS, few_shot) or ["clip"])[-1]


def marks_above(root: Path) -> list[tuple[int, str]]:
    """The last folders of the path whose names decide how it is read, each with its height above `root`."""
    parts = enumerate(root.parts[:-5:-1])
    return [(up, part) for up, part in parts if part.startswith("few_shot") or part.lower() in FRAME_FOLDERS]
