"""What prediction gives for a video: its entries of people.json, the .glb and .bvh files, and the overlay video."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.camera import warp
from tasks.hmr.geometry.joints import GUIDE
from tasks.hmr.predict.animation import write_clip, write_scene
from tasks.hmr.predict.pictures import PALETTE, overlay, side_view
from tasks.hmr.predict.video import Footage
from tasks.vision.progress import progress
from tasks.vision.rotations import matrix_to_axis_angle
from tasks.vision.video import Video, encode_video

log = logging.getLogger("quartet")

OVERLAY_SIDE = 960  # larger videos are reduced to this


def video_records(footage: Footage, body: Body, stem: Path | None = None) -> Iterator[dict[str, Any]]:
    """An entry for each person in each frame, frame by frame. With `stem` they name the files of `write_video`."""
    lens = {
        "focal": footage.intrinsics.diagonal()[:2].tolist(),
        "principal_point": footage.intrinsics[:2, 2].tolist(),
    }
    for frame, present in enumerate(footage.by_frame()):
        if not present:
            continue
        rotations, betas, pelvis = _bodies(footage, present, body)
        joints = (body.joints(rotations, betas) + pelvis[:, None]).cpu().numpy()
        poses = matrix_to_axis_angle(rotations).flatten(1).cpu().numpy()
        shapes, shifts = betas.cpu().numpy(), (pelvis - body.shaped_joints(betas)[:, 0]).cpu().numpy()
        for place, (track, row) in enumerate(present):
            person, points = footage.people[track], joints[place]
            record = {
                "file_name": footage.path.name,
                "annotation_id": track,
                "frame": frame,
                "time": _rounded(footage.seconds[frame]),
                "track": track,
                "seen": bool(person.seen[row]),
                "score": _rounded(person.scores[row]),
                "bbox": _rounded(person.boxes[row]),
                "keypoints": _rounded(warp(footage.intrinsics, points[GUIDE, :2] / points[GUIDE, 2:].clip(1e-3))),
                "joints": _rounded(points),
                "pose": _rounded(poses[place]),
                "shape": _rounded(shapes[place]),
                "camera": lens | {"translation": _rounded(shifts[place])},
            }
            if stem is not None:
                record |= {"mesh": f"{stem.as_posix()}.glb", "bvh": _clip_name(stem, track), "body": body.name}
            yield record


def _rounded(values: np.ndarray) -> Any:
    return values.astype(float).round(5).tolist()


def _clip_name(stem: Path, track: int) -> str:
    return f"{stem.as_posix()}_{track}.bvh"


def _bodies(footage: Footage, present: list[tuple[int, int]], body: Body) -> list[Tensor]:
    """The rotations, betas and pelvis of those in one frame, on the body's device."""
    rows = [(footage.people[track].poses, row) for track, row in present]
    columns = zip(*((poses.rotations[row], poses.betas[row], poses.pelvis[row]) for poses, row in rows), strict=True)
    return [torch.stack(column).to(body.template.device) for column in columns]


def write_video(folder: Path, stem: Path, footage: Footage, body: Body) -> None:
    if not footage.people:
        log.warning(f"Nobody was found in {footage.path}, so it has no .glb, .bvh or overlay.")
        return
    (folder / stem).parent.mkdir(parents=True, exist_ok=True)
    write_scene(folder / f"{stem}.glb", footage, body)
    for track, person in enumerate(progress(footage.people, f"{footage.path.name}: clips", len(footage.people))):
        write_clip(folder / _clip_name(stem, track), person.poses, body)
    video = Video(footage.path)
    encode_video(folder / f"{stem}_overlay.mp4", _overlays(video, footage, body), video.rate)
    log.info(
        f"{footage.path.name}: {len(footage.people)} tracks in {len(footage.seconds)} frames, "
        f"as {stem}.glb, {stem}_<track>.bvh and {stem}_overlay.mp4"
    )


def _overlays(video: Video, footage: Footage, body: Body) -> Iterator[tuple[float, np.ndarray]]:
    """Each frame with its meshes over it, and beside it each mesh from the side, in a tile that it keeps."""
    per_side = int(np.ceil(np.sqrt(max(map(len, footage.by_frame())))))
    tiles: dict[int, int] = {}
    frames = progress(video, f"{footage.path.name}: drawing", len(footage.seconds))
    for frame, present in zip(frames, footage.by_frame(), strict=False):
        picture = frame.rgb(OVERLAY_SIDE)
        height, width = picture.shape[:2]
        camera = footage.intrinsics * [[width / footage.size[1]], [height / footage.size[0]], [1]]
        side = max(1, min(height, width) // per_side)
        panel = np.full((height, side * per_side, 3), 255, np.uint8)
        tiles = {track: tiles[track] for track, _ in present if track in tiles}
        for track, mesh in _meshes_from_afar(footage, present, body):
            picture = _numbered(overlay(picture, mesh[None], body.faces, camera, track), track, mesh, camera)
            tile = tiles.setdefault(track, min(set(range(len(tiles) + 1)) - set(tiles.values())))
            top, left = side * (tile // per_side), side * (tile % per_side)
            panel[top : top + side, left : left + side] = side_view(mesh, body.faces, side, track)
        yield frame.time, np.hstack([picture, panel])


def _meshes_from_afar(footage: Footage, present: list[tuple[int, int]], body: Body) -> list[tuple[int, Tensor]]:
    """The track and the vertices of each, the furthest first."""
    if not present:
        return []
    rotations, betas, pelvis = _bodies(footage, present, body)
    meshes = body(rotations, betas)[0] + pelvis[:, None]
    return [(present[place][0], meshes[place]) for place in pelvis[:, 2].argsort(descending=True).tolist()]


def _numbered(picture: np.ndarray, track: int, mesh: Tensor, camera: np.ndarray) -> np.ndarray:
    """The track's number, written above the mesh."""
    vertices = mesh.cpu().numpy()
    pixels = warp(camera, vertices[:, :2] / vertices[:, 2:].clip(1e-3))
    place = np.clip([pixels[:, 0].mean(), pixels[:, 1].min() - 12], 10, np.array(picture.shape[1::-1]) - 10)
    canvas, colour = Image.fromarray(picture), tuple(round(255 * level) for level in PALETTE[track % len(PALETTE)])
    pen = ImageDraw.Draw(canvas)
    pen.text(tuple(place), str(track), colour, anchor="mm", font_size=22, stroke_width=1, stroke_fill="black")
    return np.array(canvas)
