"""Every file that `--mode predict` writes. One more for each frame or clip goes into `write_clip`."""

import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from common import UserError, table, write_json
from tasks.reconstruction.data.clip_sets import ClipSet, mask_caveat
from tasks.reconstruction.data.dataset import all_frames, trim
from tasks.reconstruction.data.features import FeatureSpace
from tasks.reconstruction.data.formats.layouts import find_footage, with_masks
from tasks.reconstruction.data.records import Clip, Frame
from tasks.reconstruction.evaluation import mask_scores
from tasks.reconstruction.model.network import AnimalModel
from tasks.reconstruction.predict import pictures
from tasks.reconstruction.predict.gltf import write_glb, write_textured_glb
from tasks.reconstruction.predict.inference import Reconstruction
from tasks.reconstruction.predict.predictor import Predictor, will_guess
from tasks.reconstruction.predict.texture import bake_texture
from tasks.vision.files import output_stems
from tasks.vision.images import picture_grid, to_rgb, write_image

log = logging.getLogger("quartet")
TURNTABLE_VIEWS, TURNTABLE_SIZE = 24, 256
TURNTABLE_MILLISECONDS = 120  # for each view


def write_predictions(predictor: Predictor, paths: Sequence[Path], folder: Path) -> None:
    """Reconstruct each video and photo under `paths`, write its files, and then the scores of all."""
    cfg = predictor.config
    clips = [clip for path in paths for clip in trim(find_footage(path), cfg.clips)]
    masked = all(clip.frames and all(frame.mask for frame in clip.frames) for clip in clips)
    if any(clip.video and clip.video.parent.resolve() == folder.resolve() for clip in clips):
        raise UserError(f"Outputs would land in {folder}, which holds inputs. Choose another --output_dir.")
    if pictures_given := [clip for clip in clips if clip.frames]:
        plan_outputs(pictures_given, folder)  # so that a wrong --output_dir is told before any mask is looked for
    clips = predictor.finder(clips, cfg.clips)
    stems = plan_outputs(clips, folder)
    _copy_found_masks(clips, stems)
    clips = guess_missing_masks(clips, predictor.space, stems)
    clips = with_masks(clips, paths[0], cfg.clips.object_id, cfg.model.crop)
    data = ClipSet(clips, "all frames, against their masks" if masked else "all frames, some against guessed masks")

    scores: list[dict[str, torch.Tensor]] = []
    names = clip_names(data.clips, stems, folder)
    for clip, name, textured in zip(data.clips, names, textured_files(names), strict=True):
        results = {"": predictor.reconstructor(clip.frames)}
        final = predictor.refine(results[""])
        if cfg.refine_steps:
            results["refined/"] = final
        scores += mask_scores(predictor.reconstructor, results)
        write_clip(predictor.model, final, stems, name, clip.rate or cfg.fps, textured)
        log.info(f"{clip.name}: {textured}")
    predictor.warn_if_unlike(data.clips)

    summary: dict[str, Any] = {"count": len(all_frames(clips)), "protocol": data.describe_protocol(cfg.model.sees_mask)}
    summary |= {key: torch.cat([part[key] for part in scores]).mean().item() for key in scores[0]}
    summary["caveat"] = mask_caveat(cfg.model.sees_mask)
    write_json(folder / "results.json", {"step": predictor.step, "sets": {"predict": summary}})
    log.info(f"{table('predict', summary)}\nMasks, overlays and turntables: {folder}")


def plan_outputs(clips: Sequence[Clip], folder: Path) -> dict[Path, Path]:
    """For each image, the path without a suffix that its outputs go to. None may land among the inputs."""
    frames = [frame for clip in clips for frame in clip.frames]
    stems = output_stems([_origin(clip, frame, clips) for clip in clips for frame in clip.frames])
    inputs = {path.parent for frame in frames for path in (frame.image, frame.mask) if path}
    clashes = {parent.resolve() for parent in inputs} & {(folder / stem.parent).resolve() for stem in stems}
    if clashes:
        raise UserError(f"Outputs would land in {min(clashes)}, which holds inputs. Choose another --output_dir.")
    return {frame.image: folder / stem for frame, stem in zip(frames, stems, strict=True)}


def _origin(clip: Clip, frame: Frame, clips: Sequence[Clip]) -> Path:
    """The path that a frame's outputs are named after. Those of a video file lie in the cache, which must not show."""
    if clip.video is None:
        return frame.image
    twins = any(other.video not in (None, clip.video) and other.name == clip.name for other in clips)
    return clip.video.with_name(clip.video.name if twins else clip.name) / frame.image.name


def _copy_found_masks(clips: Sequence[Clip], stems: dict[Path, Path]) -> None:
    for frame in all_frames(clips):
        if frame.guessed and frame.mask:
            stems[frame.image].parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(frame.mask, f"{stems[frame.image]}_guessed.png")


def clip_names(clips: Sequence[Clip], stems: dict[Path, Path], folder: Path) -> list[Path]:
    """Where each clip's own files go, without a suffix: a video's under its name, and a photo's beside its mask."""
    names = Counter(clip.name for clip in clips)
    places = []
    for number, clip in enumerate(clips, start=1):
        name = clip.name if names[clip.name] == 1 else f"{clip.name}_{number}"
        places.append(stems[clip.frames[0].image] if clip.stills else folder / name)
    return places


def textured_files(names: Sequence[Path]) -> list[Path]:
    """<name>_textured.glb for each clip, with more underscores where that is another clip's plain file."""
    taken, files = {f"{name}.glb".lower() for name in names}, []
    for name in names:
        file = f"{name}_textured.glb"
        while file.lower() in taken:
            file = f"{file.removesuffix('.glb')}_.glb"
        taken.add(file.lower())
        files.append(Path(file))
    return files


def guess_missing_masks(clips: list[Clip], space: FeatureSpace, stems: dict[Path, Path]) -> list[Clip]:
    """Give frames without a mask the pixels whose features are most like the training animals'."""

    def complete(frame: Frame) -> Frame:
        path = Path(f"{stems[frame.image]}_guessed.png")
        try:
            frame.read_image()
        except UserError:  # it is counted as skipped later
            return frame
        write_image(path, to_rgb(space.guess_mask(frame))[..., 0])
        return replace(frame, mask=path, object_id=1, guessed=True)

    if not will_guess(all_frames(clips), space):
        return clips
    return [replace(clip, frames=[frame if frame.mask else complete(frame) for frame in clip.frames]) for clip in clips]


@torch.no_grad()
def write_clip(
    model: AnimalModel,
    result: Reconstruction,
    stems: dict[Path, Path],
    name: Path,
    fps: float,
    textured: Path | None = None,
) -> None:
    """A mask and a picture for each frame; two .glb files and the turntable for the clip."""
    shape, pose, colors = result.shape, result.pose, pictures.vertex_colors(model, result)
    for i, frame in enumerate(result.frames):
        write_image(Path(f"{stems[frame.image]}_mask.png"), to_rgb(result.frame_mask(i))[..., 0])
        row = pictures.frame_row(result, i, colors)
        write_image(Path(f"{stems[frame.image]}.png"), picture_grid([row], pictures.TITLES[: len(row)]))

    name.parent.mkdir(parents=True, exist_ok=True)
    numbers = torch.tensor([frame.number for frame in result.frames])
    seconds, texture = (numbers - numbers[0]) / fps, bake_texture(result)
    write_glb(Path(f"{name}.glb"), shape, pose, colors, seconds)
    write_textured_glb(textured or Path(f"{name}_textured.glb"), shape, pose, texture, seconds)
    coloured = pictures.turntable(shape, pose, texture, TURNTABLE_VIEWS, TURNTABLE_SIZE)
    rest, limbs = pictures.at_rest(pose), pictures.limb_colors(shape)
    plain = pictures.turntable(shape, rest, limbs, TURNTABLE_VIEWS, TURNTABLE_SIZE)
    write_image(Path(f"{name}_turntable.png"), picture_grid([coloured[::3], plain[::3]]))
    first, *others = (Image.fromarray(np.hstack(pair)) for pair in zip(coloured, plain, strict=True))
    first.save(f"{name}_turntable.gif", save_all=True, append_images=others, duration=TURNTABLE_MILLISECONDS, loop=0)
