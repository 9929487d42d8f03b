"""An animal as a coloured, skinned, animated binary glTF file."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.reconstruction.geometry.rendering import CAMERA_DISTANCE, FIELD_OF_VIEW, Pose, RestShape
from tasks.reconstruction.geometry.skeleton import bone_names, rotation_matrices
from tasks.vision.gltf import Gltf


def write_glb(path: Path, shape: RestShape, pose: Pose, colors: Tensor, seconds: Tensor) -> None:
    """The rest mesh with sRGB vertex `colors`, its bones, its offset fields as morph targets, and a key per frame.

    The scene is the view frame, and its camera shows the crop.
    """
    assert shape.offsets is not None
    file, skeleton = Gltf(), shape.skeleton
    # A root that stands for the whole body goes before the bones. It holds no vertex itself.
    names = ["body", *bone_names(4)[: len(skeleton.parents)]]
    skin, bones = file.skin(names, [-1, *(skeleton.parents + 1).tolist()], F.pad(skeleton.starts, (0, 0, 1, 0)))
    surface = file.surface(shape.vertices, shape.faces, colors, F.pad(skeleton.weights, (1, 0)), shape.offsets)
    mesh = file.mesh(path.stem, skin, surface)
    file.camera(FIELD_OF_VIEW, position=(0, 0, CAMERA_DISTANCE))

    times = file.add(seconds)
    file.animate(bones[0], "translation", times, pose.position)
    file.animate(mesh, "weights", times, pose.deformation.flatten())
    file.turn(bones, times, torch.cat([rotation_matrices(pose.view)[:, None], skeleton.rotations(pose.joints)], 1))
    file.write(path)
