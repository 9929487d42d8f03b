"""Finding the footage at a path that holds no posed data."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from common import UserError
from tasks.vision.digests import sampled_digest
from tasks.vision.files import list_files, list_folders
from tasks.vision.video import VIDEO_SUFFIXES, Video, VideoError, is_video

log = logging.getLogger("quartet")

IMAGE_FOLDERS = ("images", "color", "rgb")
UNREAD_PHOTOS = (".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw")
LEAST_FRAMES = 3
LIVE_PHOTO = 4.0  # seconds; a shorter video with a photo's name is the moment round that photo


@dataclass
class Clip:
    """The footage of one scene: a video, or a folder's photos."""

    name: str
    source: Path  # the video, or the folder
    files: list[Path]
    folders: tuple[str, ...] = ()  # those between the path that was given and the clip

    @property
    def is_video(self) -> bool:
        return self.files == [self.source]

    def digest(self) -> str:
        """Of the files' names, sizes and a sample of their bytes, so it stays the same when they move."""
        return sampled_digest(self.files, 64 if self.is_video else 1)


def find_clips(path: Path, levels: int) -> list[Clip]:
    """A video; or a folder's photos, with the videos and the images/ folders up to `levels` below it."""
    if path.is_file():
        return [Clip(path.stem, path, [path])] if is_video(path) else []
    clips = _clips_in(path, levels, ())
    photos = list_files(path)
    own = next((clip for clip in clips if clip.source.parent == path and not clip.is_video), None)
    # Beside other footage, a picture or two, or one for each video, are covers.
    covers = {clip.source.stem for clip in clips if clip.is_video and not _is_live(clip.source, photos)}
    loose = [photo for photo in photos if photo.stem not in covers]
    if own is None and (len(loose) >= LEAST_FRAMES or (loose and not clips)):
        name = path.absolute().parent.name if path.name in IMAGE_FOLDERS else path.name
        others = [clip for clip in clips if not (clip.is_video and _is_live(clip.source, photos))]
        clips = [Clip(name or path.name, path, loose), *others]
    for folder in {path, *(clip.source for clip in clips if not clip.is_video)}:
        _name_unread(folder, any_other=bool(clips))
    return clips


def _clips_in(folder: Path, levels: int, folders: tuple[str, ...]) -> list[Clip]:
    videos = list_files(folder, VIDEO_SUFFIXES)
    stems = Counter(video.stem for video in videos)
    clips = [Clip(video.name if stems[video.stem] > 1 else video.stem, video, [video], folders) for video in videos]
    inner = list_folders(folder)
    images = next((child for child in inner if child.name in IMAGE_FOLDERS and list_files(child)), None)
    if images:
        clips.append(Clip(folder.name, images, list_files(images), folders[:-1]))
    for child in inner if levels else ():
        if child != images and not (child / "run.json").exists():
            clips += _clips_in(child, levels - 1, (*folders, child.name))
    return clips


def _is_live(video: Path, photos: list[Path]) -> bool:
    if not any(photo.with_suffix("") == video.with_suffix("") for photo in photos):
        return False
    with suppress(VideoError):
        return Video(video).seconds < LIVE_PHOTO
    return False


def _name_unread(folder: Path, any_other: bool) -> None:
    if unread := list_files(folder, UNREAD_PHOTOS):
        fault = f"{folder} has {len(unread)} HEIC or raw photos, such as {unread[0].name}, which are not read."
        if not any_other:
            raise UserError(f"{fault} Export them as JPEG.")
        log.warning(f"{fault} To use them, export them as JPEG.")
