"""Lists that say which videos or frames to train and validate on: train.txt, val.txt, and DAVIS's ImageSets."""

import logging
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from common import UserError
from tasks.reconstruction.data.records import Clip, Frame
from tasks.vision.files import IMAGE_SUFFIXES, list_files, list_folders
from tasks.vision.index import watch
from tasks.vision.text import read_lines

log = logging.getLogger("quartet")

SPLITS = {"train": "train", "val": "val", "test": "test", "valid": "val", "validation": "val"}
LONG_SPLITS = SPLITS | {"training": "train", "testing": "test"}  # release 1.0.0 took these two for species
LIST_NAMES = LONG_SPLITS | {"test-dev": "test", "test-challenge": "test"}
LIST_FOLDERS = ("imagesets", "splits", "annotations")
UNLISTED = "unlisted"  # the split of what neither trains nor validates
Name = tuple[str, ...]  # the last parts of a path, without an image's suffix


def apply_split_lists(clips: list[Clip], root: Path) -> list[Clip]:
    """The clips with the splits that the lists under `root` give them. A clip whose frames differ is parted."""
    one_sequence = len(clips) == 1 and clips[0].frames[0].image.parent == root
    lists = _find_lists(root if one_sequence else _data_set_root(root))
    if not lists:
        return clips
    split_of: dict[Name, str] = {}
    for path, split in lists.items():
        for name in _read_list(path):
            if split_of.setdefault(name, split) != split:
                raise UserError(f"{path} lists {'/'.join(name)}, which is also listed for {split_of[name]}.")

    rest = UNLISTED if "train" in lists.values() else "train"
    videos = {clip.name for clip in clips if not clip.stills}
    parts, matched = [], set()
    for clip in clips:
        groups = defaultdict(list)
        for frame in clip.frames:
            names = [name for name in _names_of(frame, clip, videos) if name in split_of]
            matched.update(names)
            groups[split_of[names[0]] if names else clip.split or rest].append(frame)
        parts += [replace(clip, frames=frames, split=split, listed=True) for split, frames in groups.items()]

    where = next(iter(lists)).parent
    if not matched:
        raise UserError(
            f"The split lists in {where} name none of the videos or frames. "
            "Correct them, or ignore them with --clips.no_split_lists."
        )
    if absent := [name for name in split_of if name not in matched]:
        log.warning(f"{len(absent)} names in the split lists of {where} match nothing, such as {'/'.join(absent[0])}.")
    if unlisted := [frame for clip in parts if clip.split == UNLISTED for frame in clip.frames]:
        log.warning(f"{len(unlisted)} frames are in no split list, so training leaves them out: {unlisted[0].image}.")
    return parts


def _data_set_root(folder: Path) -> Path:
    """DAVIS/JPEGImages and DAVIS/JPEGImages/480p also stand for the whole set."""
    for inside in (folder, folder.parent):
        if inside.name == "JPEGImages" and (inside.parent / "ImageSets").is_dir():
            return inside.parent
    return folder


def _find_lists(root: Path) -> dict[Path, str]:
    """The lists of one folder, with the split that each stands for."""
    places = [root]
    for folder in list_folders(root):
        if folder.name.lower() in LIST_FOLDERS:
            places += [folder, *reversed(list_folders(folder))]  # so DAVIS 2017's come before those of 2016
    tests_only: dict[Path, str] = {}  # as in DAVIS's ImageSets/2019, whose training videos are listed under 2017
    for place in places:
        files = {path.stem.lower(): path for path in list_files(watch(place), (".txt",))}
        lists = {path: LIST_NAMES[stem] for stem, path in files.items() if stem in LIST_NAMES}
        if "trainval" in files and not {"train", "val"} & set(lists.values()):
            lists[files["trainval"]] = "train"
        if set(lists.values()) - {"test"}:
            return lists
        tests_only = tests_only or lists
    return tests_only


def _read_list(path: Path) -> list[Name]:
    """Each line's first field: a video, a frame, or a path to either. Labels and masks' paths may follow it."""
    names = []
    for _, line in read_lines(path):
        line = line.replace("\\", "/").lstrip(",; \t")
        quoted = re.match(r"""["']([^"']+)["']""", line)
        with_suffix = re.match(rf"(.+?)(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", line, re.IGNORECASE)
        columns = re.sub(r"(\s+\d+){3}$", "", re.split(r"[\t,;]", line)[0])  # Oxford-IIIT Pet adds three numbers
        text = quoted[1] if quoted else with_suffix[1] if with_suffix else columns
        text = text.rpartition(".")[0] if text.lower().endswith(IMAGE_SUFFIXES) else text
        parts = [part.strip() for part in text.split("/") if part.strip(". ")]
        if "JPEGImages" in parts:  # the resolution that is named may not be the one at hand
            parts = parts[parts.index("JPEGImages") + 1 :][-2:]
        names.append(tuple(parts))
    return names


def _names_of(frame: Frame, clip: Clip, videos: set[str]) -> list[Name]:
    """What a list may call this frame or its video, with the most exact name first."""
    folder = frame.image.parent.parts
    video = folder[: len(folder) - folder[::-1].index(clip.name)] if clip.name in folder else folder
    names = [(*path[start:], frame.image.stem) for path in (folder, video) for start in range(1, len(path))]
    names += [path[start:] for path in (folder, video) for start in range(1, len(path))]
    return names + [(stem,) for stem in (frame.image.stem, frame.stem) if stem not in videos]  # 7 may name either
