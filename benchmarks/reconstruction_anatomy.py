"""Whether a trained animal faces forwards and keeps left from right, by keypoints that it was never given.

    python -m benchmarks.reconstruction_anatomy --checkpoint runs/reconstruction        # the demo's validation videos
    python -m benchmarks.reconstruction_anatomy --checkpoint RUN --videos DAVIS/JPEGImages/480p/dog --keypoints BADJA

A frame faces forwards if the model's nose and tail lie nearer to the true ones than they would the other way round.
Its legs are swapped if, at the front or at the back, the model's left and right knee and foot lie nearer to the true
right and left ones. A pair counts only where the true legs are more than a tenth of the crop apart.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

from tasks.reconstruction.data.demo import demo_data
from tasks.reconstruction.data.formats.keypoints import annotated_frames, crop_keypoints, video_name
from tasks.reconstruction.data.splits import Reader
from tasks.reconstruction.geometry.rendering import to_screen
from tasks.reconstruction.geometry.skeleton import LEG_BONES, SPINE_BONES
from tasks.reconstruction.predict.inference import Reconstruction
from tasks.reconstruction.predict.predictor import Predictor

# By the number of keypoints: the nose and the tail, and [front or back][left or right][knee or foot].
# BADJA's left and right were read off the DAVIS camel.
ENDS = {12: [0, 1], 37: [33, 25]}
LEGS = {12: [[[4, 5], [8, 9]], [[6, 7], [10, 11]]], 37: [[[13, 14], [9, 10]], [[23, 24], [19, 20]]]}
APART = 0.1


def joints_on_screen(result: Reconstruction) -> tuple[Tensor, Tensor]:
    """In crop sides: the nose and the rump [N, 2, 2], and the legs [N, 2, 2, 2, 2] in the order of LEGS."""
    skeleton, pose = result.shape.skeleton, result.pose
    ends = skeleton.transforms(pose.joints) @ F.pad(skeleton.ends, (0, 1), value=1)[..., None]
    ends = to_screen(pose.to_view(ends[..., 0]), 1)[..., :2]
    rump = ends[:, SPINE_BONES if skeleton.legs is not None else 2 * SPINE_BONES - 1]
    legs = ends[:, 2 * SPINE_BONES :].unflatten(1, (2, 2, LEG_BONES))
    knees = (legs[:, :, :, 0] + 2 * legs[:, :, :, 1]) / 3
    return torch.stack([ends[:, SPINE_BONES - 1], rump], 1), torch.stack([knees, legs[:, :, :, -1]], 3)


@torch.no_grad()
def main(checkpoint: Path, videos: tuple[Path, ...] = (), keypoints: Path | None = None) -> None:
    predictor = Predictor.load(checkpoint, "cpu")
    reader = Reader(predictor.config.clips, keypoints if videos else demo_data() / "keypoints")
    for clip in reader.clips(videos or [demo_data() / "val"]):
        result, frames = predictor.reconstructor(clip.frames), annotated_frames(clip, reader.annotations)
        legs = (len(result.shape.skeleton.present) - 2 * SPINE_BONES) // LEG_BONES
        if not frames or legs < 4:
            print(f"{clip.name}: {legs} legs")
            continue
        truth = crop_keypoints(video_name(clip, reader.annotations), frames, reader.annotations, 1)
        chosen, kind = [clip.frames.index(frame) for frame in frames], truth.points.shape[1]
        ends, limbs = (points[chosen] for points in joints_on_screen(result))
        shown = truth.visible if kind == 37 else torch.ones_like(truth.visible)  # the demo's hidden points are true too

        true_ends, known = truth.points[:, ENDS[kind]], shown[:, ENDS[kind]]
        right, wrong = (((guess - true_ends).norm(dim=-1) * known).sum(1) for guess in (ends, ends.flip(1)))
        forwards = (right < wrong)[known.any(1)]

        places = torch.tensor(LEGS[kind])
        true_limbs, known = truth.points[:, places], shown[:, places].all(2, keepdim=True)
        right, wrong = (((guess - true_limbs).norm(dim=-1) * known).sum((2, 3)) for guess in (limbs, limbs.flip(2)))
        apart = (true_limbs.diff(dim=2).norm(dim=-1) * known).amax((2, 3)) > APART
        swapped = ((wrong < right) & apart).any(1)
        print(
            f"{clip.name}: {legs} legs; faces forwards in {int(forwards.sum())} of {len(forwards)} frames; "
            f"legs swapped in {int(swapped.sum())} of {len(swapped)} ({np.mean(swapped.numpy()):.1%})"
        )


if __name__ == "__main__":
    tyro.cli(main)
