"""The video figures of docs/hmr_predict.md: tracking and depth in a real clip, and smoothing in a rendered one.

    python benchmarks/hmr_video.py runs/hmr dance-twirl.mp4 dance-twirl_masks mocap/val/02_01.bvh runs/hmr_video

The masks are of one person, a file for each frame, and are used only for scoring.
"""

import time
from pathlib import Path

import numpy as np
import torch
import tyro
from torch import Tensor

from tasks.hmr.data.formats.bvh import read_bvh
from tasks.hmr.data.records import Person
from tasks.hmr.geometry.body import BETAS, Body
from tasks.hmr.geometry.camera import pinhole
from tasks.hmr.geometry.joints import SCORED, SKELETON
from tasks.hmr.predict.export import Record, meshes_of
from tasks.hmr.predict.predictor import Predictor
from tasks.hmr.predict.video import Footage, follow_people
from tasks.hmr.predict.video_export import video_records, write_video
from tasks.vision.detection import box_iou
from tasks.vision.files import list_files
from tasks.vision.images import read_values, to_rgb
from tasks.vision.raster import coverage, project, render_shaded
from tasks.vision.rotations import euler_to_matrix
from tasks.vision.video import encode_video

RATE, SIZE = 30, (480, 854)  # of the rendered clip
HEADING = np.radians(50)  # of the rendered person's path, from straight at the camera
START, SPEED = (-1.3, 0.0, 6.5), 1.1  # of the pelvis, in metres and in metres a second
SKIN, SHIRT, TROUSERS, HAIR = (0.85, 0.62, 0.5), (0.7, 0.15, 0.15), (0.15, 0.2, 0.4), (0.15, 0.1, 0.08)

ByFrame = dict[int, Record]


def follow(predictor: Predictor, path: Path, folder: Path) -> tuple[Footage, list[dict[str, ByFrame]]]:
    """Each track's entries, as estimated frame by frame and as smoothed. The output files go into `folder`."""
    body, began = predictor.bodies.of(), time.process_time()
    estimates: list[tuple[int, int, Record]] = []  # with their track and frame

    def reconstruct(people: list[Person]) -> list[Record]:
        records = predictor.reconstruct(people)
        estimates.extend(
            (int(person.id), int(person.file_name), row) for person, row in zip(people, records, strict=True)
        )
        return records

    footage = follow_people(path, predictor.detect, reconstruct, body, predictor.config.video)
    write_video(folder, Path(path.stem), footage, body)
    print(
        f"{path.name}: {len(footage.people)} tracks, {len(estimates)} bodies, {time.process_time() - began:.0f} CPU s"
    )
    tracks: list[dict[str, ByFrame]] = [{"each frame": {}, "smoothed": {}} for _ in footage.people]
    for track, frame, record in estimates:
        tracks[track]["each frame"][frame] = record
    for record in video_records(footage, body):
        tracks[record["track"]]["smoothed"][record["frame"]] = record
    return footage, tracks


def score_real(predictor: Predictor, video: Path, mask_folder: Path, folder: Path) -> None:
    footage, tracks = follow(predictor, video, folder)
    body, camera = predictor.bodies.of(), torch.from_numpy(footage.intrinsics)
    masks = [read_values(path) > 0 for path in list_files(mask_folder)]

    def frames_on_person(records: ByFrame) -> int:
        ious = [box_iou(np.array([record["bbox"]]), box_of(masks[frame])) for frame, record in records.items()]
        return int(np.sum(np.array(ious) >= 0.5))

    track = max(tracks, key=lambda track: frames_on_person(track["smoothed"]))
    print(
        f"  one track's box has an IoU of 0.5 with the mask's in {frames_on_person(track['smoothed'])} of {len(masks)}"
    )
    for name, records in track.items():
        steps = np.abs(np.diff([record["joints"][0][2] for record in records.values()]))
        drawn = coverage(project(meshes_of(list(records.values()), body).cpu(), camera), body.faces.cpu(), footage.size)
        ours, truth = drawn.numpy(), np.array([masks[frame] for frame in records])
        iou = np.mean((ours & truth).sum((1, 2)) / (ours | truth).sum((1, 2)))
        print(f"  {name:12}depth step: mean {steps.mean():.3f} m, largest {steps.max():.3f} m; mask IoU {iou:.3f}")


def box_of(mask: np.ndarray) -> np.ndarray:
    rows, columns = mask.nonzero()
    return np.array([[columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]])


def render_clip(path: Path, poses: Tensor, body: Body) -> Tensor:
    """Film a dressed body that takes these poses along a straight path. Gives its joints (T, 30, 3) in the camera."""
    left = poses[0, 0, :, 0]
    view = euler_to_matrix(torch.tensor([torch.pi, HEADING - torch.atan2(-left[2], left[0])]).float(), "xy")
    rotations = torch.cat([view @ poses[:, :1], poses[:, 1:]], 1)
    seconds = torch.arange(len(poses)) / RATE
    pelvis = (
        torch.tensor(START) + SPEED * seconds[:, None] * torch.tensor([np.sin(HEADING), 0, -np.cos(HEADING)]).float()
    )
    vertices, joints = (points + pelvis[:, None] for points in body(rotations, torch.zeros(len(poses), BETAS)))

    (across, height, forward), at = (
        body.template[: body.vertex_count].T,
        dict(zip(SKELETON, body.rest_joints, strict=True)),
    )
    colours = torch.tensor(SKIN).repeat(body.vertex_count, 1)
    colours[(height < at["neck"][1]) & (across.abs() < at["left_elbow"][0])] = torch.tensor(SHIRT)
    colours[height < at["pelvis"][1] + 0.05] = torch.tensor(TROUSERS)
    colours[height > at["head"][1] + forward - at["head"][2]] = torch.tensor(HAIR)
    patches = torch.rand(1, 3, 6, 10, generator=torch.Generator().manual_seed(0))
    backdrop = 0.45 + 0.3 * torch.nn.functional.interpolate(patches, SIZE, mode="bicubic")

    def picture(mesh: Tensor) -> np.ndarray:
        person, mask, _ = render_shaded(mesh[None], body.faces, torch.from_numpy(pinhole(*SIZE)), SIZE, colours)
        return to_rgb(torch.where(mask, person, backdrop)[0].permute(1, 2, 0).numpy())

    encode_video(path, zip(seconds.tolist(), map(picture, vertices), strict=True), RATE)
    return joints


def score_rendered(predictor: Predictor, video: Path, truth: Tensor, folder: Path) -> None:
    """The errors are of the 14 scored joints, from the pelvis, but for the last, which is of the pelvis itself."""
    track = max(follow(predictor, video, folder)[1], key=lambda track: len(track["each frame"]))
    frames = list(track["each frame"])
    print(f"  over {len(frames)} of {len(truth)} frames")
    for name, records in track.items():
        errors = torch.full_like(truth, torch.nan)
        errors[frames] = torch.tensor([records[frame]["joints"] for frame in frames]) - truth[frames]
        relative = 1000 * (errors[:, SCORED] - errors[:, :1])
        mpjpe, acceleration = (values.norm(dim=-1).nanmean() for values in (relative, relative.diff(2, dim=0)))
        pelvis = 1000 * errors[:, 0].diff(2, dim=0).norm(dim=-1).nanmean()
        print(f"  {name:12}MPJPE {mpjpe:.1f} mm; acceleration error {acceleration:.1f} mm/frame², pelvis {pelvis:.1f}")


def main(checkpoint: Path, video: Path, masks: Path, clip: Path, output_dir: Path, /) -> None:
    """Predict with the default options, and print the scores.

    Args:
        checkpoint: A run of train_hmr.py.
        video: Real footage.
        masks: The folder of its main person's masks.
        clip: A BVH file of a walk, at a multiple of 30 frames a second.
        output_dir: Where the rendered clip and the predictions go.
    """
    output_dir.mkdir(parents=True, exist_ok=True)
    predictor, body = Predictor.load(checkpoint), Body()
    score_real(predictor, video, masks, output_dir)
    poses = torch.from_numpy(read_bvh(clip, body.rest_joints.numpy(), RATE))
    rendered = output_dir / "rendered.mp4"
    score_rendered(predictor, rendered, render_clip(rendered, poses, body), output_dir)


if __name__ == "__main__":
    tyro.cli(main)
