"""Doubts about the data, and what `--mode check` reports and draws."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from common import Skipped, UserError, spread
from tasks.reconstruction.data.dataset import all_frames, by_species, flow_in_pixels, load_crop
from tasks.reconstruction.data.extractors import FILE_FIELD, read_feature_file
from tasks.reconstruction.data.features import evenly
from tasks.reconstruction.data.formats.flow import read_flow
from tasks.reconstruction.data.formats.keypoints import Annotations, annotated_frames, crop_keypoints, video_name
from tasks.reconstruction.data.formats.meshes import read_mesh
from tasks.reconstruction.data.records import Clip, Frame, read_mask
from tasks.reconstruction.data.sequences import having
from tasks.reconstruction.metrics import Keypoints
from tasks.vision.images import picture_grid
from tasks.vision.video import fitted

log = logging.getLogger("quartet")

SIZE = 160  # of each crop in a picture
SHOWN_CLIPS, SHOWN_FRAMES = 12, 8
MIN_CROP = 48  # pixels; a leg is then about two wide
FLOW_PAIRS = 8  # of frames, on which the flow's direction is tested
FLOW_MARGIN = 0.05  # a share of the animal's pixels
BACKGROUND_BRIGHTNESS, UNKNOWN_COLOR, KEYPOINT_COLOR = 0.35, (0.2, 0.3, 0.6), (0, 1, 0)
OUTLINED_FRAMES, OUTLINED_COLUMNS, OUTLINED_SIZE, OUTLINE_COLOR = 20, 4, 400, (255, 0, 255)


def describe(clips: list[Clip]) -> str:
    videos = [clip for clip in clips if not clip.stills]
    video_frames = sum(len(clip.frames) for clip in videos)
    photos, species = sum(len(clip.frames) for clip in clips if clip.stills), len(by_species(clips))
    parts = [f"{video_frames} frames of {_counted(len(videos), 'video')}"] if videos else []
    parts += [_counted(photos, "photo")] if photos else []
    return " and ".join(parts) + (f" ({species} species)" if species > 1 else "")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count > 1 else ''}"


def check_videos(clips: list[Clip]) -> None:
    """Test what a video's files are taken to be: one run of frames, with flow that leads from each to the next."""
    videos = [clip for clip in clips if not clip.stills]
    for clip in videos:
        patterns = sorted({re.sub(r"\d+(\.\d+)?", "#", frame.stem) for frame in clip.frames})
        if len(patterns) > 1:
            log.warning(
                f"{clip.name} is read as one video, but its frames have several kinds of name ({patterns[0]}, "
                f"{patterns[1]}). Give each video a folder of its own, or add --clips.stills for photos."
            )
            break
    flowing = [clip.frames for clip in videos if having(clip.frames, "flow").any()]
    pairs = [(a, b) for frames in flowing for a, b in pairwise(frames) if a.flow and b.number == a.number + 1]
    if sparse := [first.flow for first, _ in spread(pairs, FLOW_PAIRS) if _has_holes(first)]:
        log.warning(f"Flow such as {sparse[0]} is unknown on part of the animal. Such files are not trained on.")
    shares = [found for pair in spread(pairs, FLOW_PAIRS) if (found := _landing_shares(*pair))]
    if shares:
        forward, backward = np.mean(shares, 0)
        if backward > forward + FLOW_MARGIN:
            raise UserError(
                f"Flow files such as {pairs[0][0].flow} carry {forward:.0%} of the animal onto the next mask, and "
                f"reversed they carry {backward:.0%}. Give the motion to the next frame, with x right and y down."
            )


def _has_holes(frame: Frame) -> bool:
    try:
        return bool(np.isnan(flow_in_pixels(frame)[:, read_mask(frame)[0]]).any())
    except UserError:  # it is counted as a bad sample where it is used
        return False


def _landing_shares(frame: Frame, following: Frame) -> tuple[float, float] | None:
    """How much of the animal lands on the next frame's mask when it follows the flow, and when it goes against it."""
    try:
        motion = np.nan_to_num(flow_in_pixels(frame))
    except UserError:  # it is counted as a bad sample where it is used
        return None
    mask, target = read_mask(frame)[0], read_mask(following)[0]
    if mask.shape != target.shape:
        return None
    rows, columns = mask.nonzero()

    def share(sign: int) -> float:
        across, down = (sign * motion[:, rows, columns]).round().astype(int)
        return target[(rows + down).clip(0, len(mask) - 1), (columns + across).clip(0, mask.shape[1] - 1)].mean()

    return share(1), share(-1)


def inspect_clips(clips: list[Clip], annotations: Annotations, source: Path) -> np.ndarray:
    """Read every file, log what there is and what is doubtful, and draw some of it."""
    skipped = Skipped(source)
    for species, group in by_species(clips).items():
        _report_species(species, group, annotations, skipped)
    skipped.report(len(all_frames(clips)) - len(skipped))

    unreadable, rows = {name for names in skipped.names.values() for name in names}, []
    for clip in clips[:: math.ceil(len(clips) / SHOWN_CLIPS)]:
        clip = replace(clip, frames=[frame for frame in clip.frames if frame.image.name not in unreadable])
        if annotated := evenly(annotated_frames(clip, annotations), SHOWN_FRAMES):
            keypoints = crop_keypoints(video_name(clip, annotations), annotated, annotations, SIZE)
            rows.append(labelled_row(annotated, keypoints))
        else:
            rows.append(labelled_row(evenly(clip.frames, SHOWN_FRAMES)))
    return picture_grid(rows)


def outlined_frames(clips: list[Clip]) -> np.ndarray:
    """Whole frames with their names and their masks' outlines, which show whether the right animal is followed."""
    from scipy import ndimage

    tiles = []
    for frame in evenly(all_frames(clips), OUTLINED_FRAMES):
        height, width = fitted(frame.size(), OUTLINED_SIZE)
        pixels = np.array(Image.fromarray(frame.read_image()).resize((width, height)))
        mask = np.asarray(Image.fromarray(read_mask(frame)[0]).resize((width, height)))
        pixels[ndimage.binary_dilation(mask) & ~mask] = OUTLINE_COLOR
        tile = Image.fromarray(pixels)
        ImageDraw.Draw(tile).text((3, 1), frame.stem, "white", stroke_width=1, stroke_fill="black")
        tiles.append(np.asarray(tile))
    return picture_grid([tiles[first : first + OUTLINED_COLUMNS] for first in range(0, len(tiles), OUTLINED_COLUMNS)])


def _report_species(species: str, clips: list[Clip], annotations: Annotations, skipped: Skipped) -> None:
    frames, cut_off, kinds = all_frames(clips), 0, set()
    for frame in frames:
        try:
            mask = read_mask(frame)[0]
            cut_off += bool(mask[[0, -1]].any() or mask[:, [0, -1]].any())
            kinds.add(frame.read_labels().kind)
            frame.read_image()
            if frame.flow:
                read_flow(frame.flow)
            if frame.mesh:
                read_mesh(frame.mesh)
            for kind, field in FILE_FIELD.items():
                if getattr(frame, field):
                    read_feature_file(frame, kind)
        except UserError as error:
            skipped.add(frame.image.name, str(error))
    counts = {kind: sum(bool(getattr(frame, kind)) for frame in frames) for kind in ("features", "flow", "mesh")}
    counts["keypoints"] = sum(len(annotated_frames(clip, annotations)) for clip in clips)
    extras = "".join(f", {count} with {kind}" for kind, count in counts.items() if count)
    log.info(f"{species}: {describe(clips)}{extras}; masks: {', '.join(sorted(kinds))}")
    if cut_off:
        log.warning(f"{species}: the animal touches the border in {cut_off} frames; beyond it nothing is scored.")
    if (side := np.median([frame.box.side for frame in frames])) < MIN_CROP:
        log.warning(f"{species}: a typical crop is only {side:.0f} px wide, too few to show legs.")


def labelled_row(frames: Sequence[Frame], keypoints: Keypoints | None = None) -> list[np.ndarray]:
    """Crops with the background dimmed, unknown pixels in blue, and keypoints (in crops of SIZE) in green."""
    tiles = []
    for i, frame in enumerate(frames):
        crop = load_crop(frame, None, SIZE, SIZE)
        tile = (crop["image"] * np.maximum(crop["mask"], BACKGROUND_BRIGHTNESS)).transpose(1, 2, 0)
        tile[crop["valid"] == 0] = UNKNOWN_COLOR
        if keypoints is not None:
            for x, y in keypoints.points[i, keypoints.visible[i]].long().clamp(min=1).tolist():
                tile[y - 1 : y + 2, x - 1 : x + 2] = KEYPOINT_COLOR
        tiles.append(tile)
    return tiles
