"""Whom to predict: people from a detector's keypoints, from boxes, from any label file, or found in bare photos."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import Skipped, UserError
from tasks.hmr.data.dataset import Photos
from tasks.hmr.data.demo import write_photos
from tasks.hmr.data.formats.detectors import Detection, read_detections
from tasks.hmr.data.formats.fields import with_keypoints
from tasks.hmr.data.formats.keypoint_order import own_names
from tasks.hmr.data.formats.photo_paths import PhotoIndex
from tasks.hmr.data.formats.yolo import CLASS_LIST, read_lines_of_people
from tasks.hmr.data.label_files import label_files, split_subset
from tasks.hmr.data.mocap import Mocap
from tasks.hmr.data.records import Person
from tasks.hmr.data.splits import Reader
from tasks.vision.files import IMAGE_SUFFIXES, list_files, list_folders, require_path
from tasks.vision.images import ImageError, image_size
from tasks.vision.video import VIDEO_SUFFIXES, is_video

log = logging.getLogger("quartet")

# The people in each of some photos. A photo that cannot be read is left out, and added to the skipped ones.
FindPeople = Callable[[Sequence[Path], Skipped], dict[Path, list[Detection]]]
ONE_PERSON = "Each picture without boxes is taken to be one person who fills it, which is right only for tight crops."


def split_videos(inputs: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The videos among the inputs, and the inputs that are for `people_to_predict`.

    Labels and detections say whom to predict, so with them a video counts only if it is named itself.
    """
    named, in_folders, others, unread, has_labels = [], [], [], [], False
    for path in inputs:
        videos = _files_under(path, VIDEO_SUFFIXES)
        if is_video(path):
            named.append(path)
        elif videos and not _files_under(path, (*IMAGE_SUFFIXES, ".bvh")):  # any .json here is a video's side file
            in_folders += videos
            unread += _files_under(path, (".heic", ".heif"))
        elif videos and not _has_labels(path):
            in_folders += videos
            others.append(path)
        else:
            others.append(path)
            unread += videos
            has_labels |= path.suffix.lower() not in IMAGE_SUFFIXES and not _photos_in(path)
    if has_labels:
        unread, in_folders = unread + in_folders, []
    if unread := [path for path in unread if path not in named]:
        log.warning(f"Did not read {len(unread)} files, such as {unread[0]}. Name videos in --data; save HEIC as JPEG.")
    return list(dict.fromkeys(named + in_folders)), others


def people_to_predict(
    inputs: Sequence[Path], reader: Reader, renders: Path | None, find: FindPeople | None = None
) -> Photos:
    """`inputs` are photos, label or detection files, and folders of either. Given both, only those photos count.

    BVH clips have no photos, so a few of their poses are rendered into the folder `renders`. Photos that come
    with no file go to `find`. The set is empty if it finds nobody.
    """
    photos, files = _sort_inputs(inputs, reader, renders)
    skipped = Skipped(" ".join(map(str, inputs[:3])))
    detections = _Detections(PhotoIndex(photos, reader.options.image_dirs), reader.options.min_score, skipped)
    folders = (*reader.options.image_dirs, *dict.fromkeys(photo.parent for photo in photos))
    reader = replace(reader, options=replace(reader.options, image_dirs=folders, min_keypoints=0))

    labelled: list[Person] = []
    only_photo = photos[0] if len(photos) == len(files) == 1 else None
    for file, subset in files:
        if not detections.add(file, only_photo):
            labelled += reader.people_in(file, skipped, subset == "crowd")
    if not files:
        bare = _add_files_beside(photos, detections, whole_folders=any(path.is_dir() for path in inputs))
        if bare:
            unreadable = Skipped(skipped.source)
            detections.add_found((find or _whole_photos)(bare, unreadable), photos)
            unreadable.report(len(photos) - len(unreadable))
    people = labelled + detections.people(reader.options.keypoint_names)

    if files and photos:
        wanted = {photo.resolve() for photo in photos}
        people = [person for person in people if person.image.resolve() in wanted]
        without = wanted - {person.image.resolve() for person in people}
        if without == wanted and not len(skipped):
            raise UserError(
                f"{files[0][0]} lists nobody in {min(wanted)} or the other photos given. A detector's file must name "
                "its photos, or be named after its photo; and see --read.min_score."
            )
        if without:
            log.warning(f"Nobody is listed in {len(without)} of the {len(wanted)} photos, such as {min(without)}.")
    if not (people or files or len(skipped)):
        return Photos([], reader.crop_size)
    return reader.photos(people, skipped)


def _sort_inputs(
    inputs: Sequence[Path], reader: Reader, renders: Path | None
) -> tuple[list[Path], list[tuple[Path, str]]]:
    """The photos, and the other files, each with the subset that was asked of it."""
    photos: list[Path] = []
    files: list[tuple[Path, str]] = []
    for number, source in enumerate(inputs, start=1):
        path, subset = split_subset(source)
        is_photo = require_path(path).is_file() and path.suffix.lower() in IMAGE_SUFFIXES
        if found := [path] if is_photo else _photos_in(path):
            photos += found
            continue
        found = _detector_files(path) or label_files(path, subset)
        if found and found[0].suffix.lower() == ".bvh":
            if renders is None:
                raise UserError(f"{source} holds motion and no photos. --mode predict renders some of its poses.")
            clips = reader.read(source)
            assert isinstance(clips, Mocap)
            found, subset = [write_photos(clips, reader.bodies, renders / f"clips_{number}")], ""
        files += [(file, subset) for file in found]
    return list(dict.fromkeys(photos)), list(dict.fromkeys(files))


def _detector_files(folder: Path) -> list[Path]:
    """A folder's result lists or else its .txt files, unless they belong to a data set that has other labels."""
    if _has_labels(folder):
        return []
    text_files = [file for file in list_files(folder, (".txt",)) if file.name != CLASS_LIST]
    return list_files(folder, ("results.json",)) or text_files


def _has_labels(folder: Path) -> bool:
    """Text files beside their photos do not count: each photo finds its own."""
    try:
        return any(file.suffix.lower() != ".txt" or "labels" in file.parts for file in label_files(folder))
    except UserError:
        return False


def _photos_in(folder: Path) -> list[Path]:
    """The photos of a folder or, unless it holds labels or results, of its sub-folders."""
    if (photos := list_files(folder)) or _has_labels(folder) or list_files(folder, ("results.json",)):
        return photos
    return [photo for child in list_folders(folder) for photo in _photos_in(child)]


def _files_under(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Such files in a folder and its sub-folders, less those that an earlier prediction wrote."""
    files = list_files(folder, suffixes)
    for child in list_folders(folder):
        is_output = any(child.glob("people.json*")) and any(child.rglob("*.glb"))
        if not is_output and not child.is_symlink():  # a link may lead in a circle
            files += _files_under(child, suffixes)
    return files


def _whole_photos(photos: Sequence[Path], unreadable: Skipped) -> dict[Path, list[Detection]]:
    log.warning(f"{len(photos)} photos, such as {photos[0]}, have no detections. {ONE_PERSON}")
    found = {}
    for photo in photos:
        try:
            height, width = image_size(photo)
            found[photo] = [Detection(0, np.array([0, 0, width, height], np.float32))]
        except ImageError as error:
            unreadable.add(photo, error.reason)
    return found


class _Detections:
    """Collects the people of detectors' files, and finds the photo that each is in."""

    def __init__(self, index: PhotoIndex, min_score: float, skipped: Skipped) -> None:
        self.index, self.min_score, self.skipped = index, min_score, skipped
        self.found: list[tuple[Person, Detection]] = []
        self.unsure = 0

    def read(self, file: Path, photo: Path) -> list[Detection] | None:
        """The file's people, or None if it is not a detector's."""
        if file.suffix.lower() == ".txt":
            return read_lines_of_people(file, photo)
        return read_detections(file, self.skipped) if file.suffix.lower() == ".json" else None

    def add(self, file: Path, default_photo: Path | None) -> bool:
        """Take the file's people, or return False if it is not a detector's.

        A person who names no photo is in the one that the file is named after, or else in `default_photo`.
        """
        own_photo = self.index.of_file(file) or default_photo
        detections = self.read(file, own_photo or file)
        for detection in detections or ():
            self.take(
                detection, own_photo if detection.photo is None else self.index.named(detection.photo, file), file
            )
        return detections is not None

    def add_beside(self, file: Path, photo: Path) -> bool:
        """The same for a file that was only found beside its photo, and may be a caption or the like."""
        try:
            detections = self.read(file, photo)
        except UserError:
            if file.stem.removesuffix("_keypoints") == photo.stem:
                raise
            return False
        for detection in detections or ():
            self.take(detection, photo, file)
        return detections is not None

    def take(self, detection: Detection, photo: Path | None, file: Path) -> None:
        if detection.score < self.min_score:
            self.unsure += 1
        elif photo is not None:
            self.found.append((Person(photo, detection.id, photo.name, box=detection.box), detection))
        else:  # the checks count it as a missing photo, unless it is of none of the photos that were asked for
            self.take(detection, file.parent / str(file.stem if detection.photo is None else detection.photo), file)

    def add_found(self, found: dict[Path, list[Detection]], photos: Sequence[Path]) -> None:
        """Take these whatever they score, and put all people in the order of the photos."""
        for photo, own in found.items():
            self.found += [(Person(photo, detection.id, photo.name, box=detection.box), detection) for detection in own]
        places = {photo: place for place, photo in enumerate(photos)}
        self.found.sort(key=lambda pair: places[pair[0].image])

    def people(self, keypoint_names: Sequence[str]) -> list[Person]:
        if self.unsure:
            log.info(f"Left out {self.unsure} detections that score under --read.min_score")
        kept: set[int] = set()
        for names in dict.fromkeys(detection.names for _, detection in self.found):
            group = [(person, detection.points) for person, detection in self.found if detection.names == names]
            named = own_names(names, self.skipped.source, keypoint_names)
            kept.update(map(id, with_keypoints(group, self.skipped, named, keypoint_names, "detected")))
        return [person for person, _ in self.found if id(person) in kept]


def _add_files_beside(photos: Sequence[Path], detections: _Detections, whole_folders: bool) -> list[Path]:
    """Give each photo the people of a file that is named after it. Returns the photos that have none."""
    files_of: dict[Path | None, list[Path]] = defaultdict(list)
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for photo in photos:
        by_folder[photo.parent].append(photo)
    for folder, own_photos in by_folder.items():
        own = PhotoIndex(own_photos, ())
        # Keypoints come before boxes, and YOLO writes into labels/.
        files = [*list_files(folder, (".json",)), *list_files(folder, (".txt",))]
        for file in [*files, *list_files(folder / "labels", (".txt",))]:
            if file.name != CLASS_LIST:
                files_of[own.of_file(file)].append(file)

    unused = list_files(photos[0].parent, (".xml",)) + files_of[None] if whole_folders else []
    bare = []
    for photo in photos:
        files = sorted(files_of[photo], key=lambda file: not file.stem.endswith("_keypoints"))
        used = next((file for file in files if detections.add_beside(file, photo)), None)
        unused += [file for file in files if file != used]
        if used is None:
            bare.append(photo)
    if unused:
        log.warning(
            f"Did not read {len(unused)} files beside the photos, such as {unused[0]}. "
            "If they hold labels or detections, name them in --data too."
        )
    return bare
