"""A clip's COLMAP project in the cache: images/, sparse/0/, and a record of how it was made."""

import hashlib
import importlib.util
import json
import logging
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import ExifTags

from common import Skipped, UserError, cached_folder, spread
from common.launcher import usable_cores
from tasks.depth.data.footage import frames
from tasks.depth.data.footage.clips import LEAST_FRAMES, Clip
from tasks.depth.data.records import FOOTAGE_RECORD, ReadOptions
from tasks.vision.files import natural_order
from tasks.vision.images import ImageError, image_size, open_image, read_image, write_image
from tasks.vision.progress import progress
from tasks.vision.text import read_json
from tasks.vision.video import Video, fitted

log = logging.getLogger("quartet")
Record = dict[str, Any]

VERSION = 1  # of the way in which projects are made; a change makes them anew
LEAST_SIZE = 64  # pixels
LEAST_TRAVEL = 0.02  # of the longer side, over a whole video
WIDE_SPACING = 0.15  # of the longer side; frames further apart share little
LEAST_PLACED, MOST_PLACED = 0.2, 0.8  # shares of the frames: fewer are a failure, and a warning
LEAST_RELIEF = 0.005  # of the longer side; a pan past a walking animal had 0.003, and a walk in a room 0.018
FEW_FEATURES = 100  # in the median frame
LENS_TAGS = (ExifTags.Base.FocalLength, ExifTags.Base.FocalLengthIn35mmFilm, ExifTags.Base.DigitalZoomRatio)
HOW_TO_FILM = (
    "Walk slowly sideways or round the subject, and do not just turn on the spot. Keep textured things that stand "
    "still in view, in good light and without zooming. Take 20 or more photos that overlap by two thirds, or 10 s "
    "or more of video."
)


class FootageError(UserError):
    """Footage in which no poses can be found, however often it is tried."""


def posed_project(clip: Clip, options: ReadOptions) -> Path:
    """The folder of the clip's project, which is made if need be."""
    if options.max_frames < LEAST_FRAMES or options.frame_size < LEAST_SIZE or not 0 <= options.frame_spacing < 1:
        raise UserError(
            f"--read.max_frames must be at least {LEAST_FRAMES}, --read.frame_size at least {LEAST_SIZE}, and "
            "--read.frame_spacing from 0 to under 1."
        )
    settings = [VERSION, clip.digest(), clip.name, options.max_frames, options.frame_spacing, options.frame_size]
    key = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]
    folder = cached_folder(f"footage/{clip.name[:40]}-{key}", partial(_write, clip, options))
    record = read_json(folder / FOOTAGE_RECORD)
    for note in record["notes"]:
        log.warning(f"{clip.source}: {note}")
    if record["fault"]:
        doubtful = f" To use what was found anyway, give --data {folder}." if (folder / "sparse").is_dir() else ""
        raise FootageError(f"Cannot find the poses of {clip.source}: {record['fault']}. {HOW_TO_FILM}{doubtful}")
    kept, placed, (height, width) = record["kept"], record["placed"], record["size"]
    log.info(
        f"{clip.source}: kept {kept} of {record['frames']} frames at {width}x{height}, and placed {placed} of them, "
        f"with {record['points']} points and an error of {record['error']:.2f} px. The scale is not metric."
    )
    log.info(f"Its COLMAP project is {folder}. To correct it, copy it and give the copy as --data.")
    if placed < MOST_PLACED * kept:
        log.warning(f"{clip.source}: {kept - placed} frames could not be joined to the others. {HOW_TO_FILM}")
    return folder


def _write(clip: Clip, options: ReadOptions, folder: Path) -> None:
    """A fault of the footage is recorded too, so that no other process or later run tries again."""
    if importlib.util.find_spec("pycolmap") is None:
        raise UserError(f"{clip.source} has no poses, and finding them needs pycolmap: pip install 'quartet[footage]'")
    record: Record = {"name": clip.name, "video": clip.is_video, "notes": [], "fault": None}
    cameras = (_write_frames if clip.is_video else _write_photos)(clip, options, folder / "images", record)
    record["kept"] = sum(len(camera["names"]) for camera in cameras)
    if record["kept"] < LEAST_FRAMES and not record["fault"]:
        record["fault"] = f"that takes at least {LEAST_FRAMES} frames, and it gives {record['kept']}"
    if not record["fault"]:
        record["size"] = image_size(folder / "images" / cameras[0]["names"][0])
        names = natural_order(name for camera in cameras for name in camera["names"])
        record |= _map(folder, {"names": names, "cameras": cameras, "video": clip.is_video, "threads": usable_cores()})
        record["fault"] = _fault(record)
    (folder / FOOTAGE_RECORD).write_text(json.dumps(record, indent=1))


def _write_frames(clip: Clip, options: ReadOptions, images: Path, record: Record) -> list[Record]:
    """Gives the video's one camera, as mapper.py takes it. It is decoded twice, so no frame is held in memory."""
    video = Video(clip.source)
    shown = progress(video, "measuring motion", video.stated_frames)
    travel, sharpness = frames.survey(frame.grey(frames.SHARPNESS_SIZE) for frame in shown)
    record["frames"] = len(travel)
    record["notes"] += [video.damage] if video.damage else []
    if len(travel) >= LEAST_FRAMES and travel[-1] < LEAST_TRAVEL:
        record["fault"] = "the camera does not move, or sees nothing but blank surfaces"
        return []
    chosen, names = set(frames.choose(travel, sharpness, options.frame_spacing, options.max_frames)), []
    if len(travel) > options.max_frames and travel[-1] / options.max_frames > WIDE_SPACING:
        record["notes"].append(f"{len(chosen)} frames are few for so long a path. --read.max_frames keeps more.")
    for frame in progress(video, "saving frames", len(travel)):
        if frame.index in chosen:
            names.append(f"{frame.name}.jpg")
            write_image(images / names[-1], frame.rgb(options.frame_size))
    return [{"names": names, "original": None}]


def _write_photos(clip: Clip, options: ReadOptions, images: Path, record: Record) -> list[Record]:
    """Upright copies, since COLMAP takes pixels as they are stored. Gives those that share a camera, for each one."""
    photos, skipped = spread(clip.files, options.max_frames), Skipped(clip.source)
    record["frames"] = len(clip.files)
    if len(photos) < len(clip.files):
        record["notes"].append(f"{len(photos)} of its {len(clip.files)} photos are used. --read.max_frames keeps more.")
    cameras: dict[str, Record] = {}
    stems: set[str] = set()
    for photo in progress(photos, "reading photos", len(photos)):
        try:
            size, lens = image_size(photo), _lens(photo)
            pixels = read_image(photo, fitted(size, options.frame_size))
        except ImageError as error:
            skipped.add(photo.name, error.reason)
            continue
        stem = photo.name if photo.stem.lower() in stems else photo.stem  # a.jpg beside a.png
        stem = stem.encode(errors="replace").decode()  # a model holds its names as UTF-8
        stems.add(stem.lower())
        write_image(images / f"{stem}.jpg", pixels)
        camera = cameras.setdefault(f"{size} {lens}", {"names": [], "original": str(photo.absolute())})
        camera["names"].append(f"{stem}.jpg")
    if 2 * len(skipped) > len(photos):
        skipped.report(len(stems))
    for reason, names in skipped.names.items():
        record["notes"].append(f"skipped {len(names)} photos, such as {names[0]}: {reason}.")
    return list(cameras.values())


def _lens(photo: Path) -> list[Any]:
    """What a photo's tags say of the camera and its zoom."""
    with open_image(photo) as image:
        tags = image.getexif()
        details = tags.get_ifd(ExifTags.IFD.Exif)
        return [tags.get(ExifTags.Base.Make), tags.get(ExifTags.Base.Model), *map(details.get, LENS_TAGS)]


def _map(folder: Path, job: Record) -> Record:
    """Run mapper.py on the folder's images, and move its model in. Gives its figures."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        work = Path(scratch)
        (work / "job.json").write_text(json.dumps(job | {"images": str(folder / "images")}))
        command = [sys.executable, "-P", str(Path(__file__).with_name("mapper.py")), str(work)]
        pipe = subprocess.PIPE
        with (
            (work / "log.txt").open("wb") as chatter,
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=chatter, text=True) as mapper,
        ):
            try:
                steps = (line.rstrip().split("\t") for line in mapper.stdout or () if line.count("\t") == 1)
                for (label, total), stage in groupby(steps):
                    for _ in progress(stage, label, int(total)):
                        pass
                mapper.wait()
            finally:
                mapper.kill()
        if mapper.returncode:
            last = (work / "log.txt").read_text(errors="replace").strip().rpartition("\n")[2]
            raise UserError(
                f"pycolmap stopped with code {mapper.returncode} ({last[-200:] or 'no message'}). If memory ran out, "
                "lower --read.max_frames. Else try: pip install --upgrade pycolmap"
            )
        if (work / "sparse").is_dir():
            shutil.move(work / "sparse", folder)
        return read_json(work / "result.json")


def _fault(record: Record) -> str | None:
    kept, placed = record["kept"], record["placed"]
    if placed >= max(LEAST_FRAMES, LEAST_PLACED * kept):
        return None if record["relief"] >= LEAST_RELIEF else "it shows no depth: the camera only turns, or all is flat"
    if record["features"] < FEW_FEATURES:
        cause = "they are too blank, dark or blurred"
    elif record["linked"] < MOST_PLACED * kept:
        cause = "they overlap too little, or are blurred"
    else:
        cause = "the camera seems to stand or only turn, or the scene moves"
    return f"{placed} of {kept} frames could be placed, as {cause}"
