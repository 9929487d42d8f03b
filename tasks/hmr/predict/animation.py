"""The people of a video as files for 3D programs: one skinned glTF scene of all, and a BVH clip of each.

Both have y up, and the camera at the origin, looking along -z.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tasks.hmr.data.formats.bvh import write_bvh
from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.joints import PARENTS, SKELETON
from tasks.hmr.predict.pictures import PALETTE
from tasks.hmr.predict.smoothing import Poses, resample
from tasks.hmr.predict.video import Followed, Footage
from tasks.vision.gltf import Gltf
from tasks.vision.video import USUAL_RATE

UPRIGHT = torch.tensor([1.0, -1, -1])  # from a camera's axes


def write_scene(path: Path, footage: Footage, body: Body) -> None:
    """glTF's skinning has no pose correctives, so SMPL's are left out."""
    file = Gltf()
    for number, person in enumerate(footage.people):
        vertices, joints = _at_rest(person.poses, body)
        skin, bones = file.skin(SKELETON, PARENTS, joints)
        colours = torch.tensor(PALETTE[number % len(PALETTE)]).expand_as(vertices)
        surface = file.surface(vertices, body.faces.cpu(), colours, body.weights[: body.vertex_count].cpu())
        file.mesh(f"person_{number}", skin, surface)

        rotations, pelvis = _upright(person.poses)
        times = file.add(torch.from_numpy(person.poses.seconds))
        file.turn(bones, times, rotations)
        file.animate(bones[0], "translation", times, pelvis)
        _hide_when_absent(file, bones[0], person, footage.seconds)
        # Without the animation each stands in a T-pose where they first appear. The parent names the skeleton.
        file.lists["nodes"][bones[0]]["translation"] = pelvis[0].tolist()
        file.append("nodes", {"name": f"skeleton_{number}", "children": bones[:1]})
    height, width = footage.size
    file.camera(2 * np.arctan(height / 2 / footage.intrinsics[1, 1]), width / height)
    file.write(path)


def _hide_when_absent(file: Gltf, pelvis: int, person: Followed, seconds: np.ndarray) -> None:
    """glTF cannot animate visibility, so the skeleton is scaled to nothing."""
    frames = sorted({0, person.frames.start, person.frames.stop} - {len(seconds)})
    if len(frames) > 1:
        scales = torch.tensor([[float(frame in person.frames)] * 3 for frame in frames])
        file.animate(pelvis, "scale", file.add(torch.from_numpy(seconds[frames])), scales, "STEP")


def write_clip(path: Path, poses: Poses, body: Body) -> None:
    """BVH has one frame time, so uneven frames are spread evenly from the first to the last."""
    first, last, count = poses.seconds[0], poses.seconds[-1], len(poses.seconds)
    rotations, pelvis = _upright(resample(poses, np.linspace(first, last, count)))
    rate = (count - 1) / (last - first) if count > 1 else USUAL_RATE
    write_bvh(path, rotations.numpy(), _at_rest(poses, body)[1].numpy(), pelvis.numpy(), rate)


def _at_rest(poses: Poses, body: Body) -> tuple[Tensor, Tensor]:
    """The person's vertices and skeleton in a T-pose, from the pelvis."""
    unturned = torch.eye(3).expand(1, len(SKELETON), 3, 3)
    vertices, joints = body(unturned.to(body.template.device), poses.betas[:1].to(body.template.device))
    return vertices[0].cpu(), joints[0, : len(SKELETON)].cpu()


def _upright(poses: Poses) -> tuple[Tensor, Tensor]:
    rotations = torch.cat([UPRIGHT[:, None] * poses.rotations[:, :1], poses.rotations[:, 1:]], 1)
    return rotations, UPRIGHT * poses.pelvis
