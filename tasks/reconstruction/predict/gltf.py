"""An animal as a skinned, animated binary glTF file. At rest it faces +z and stands on y = 0."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from common import heartbeat
from tasks.reconstruction.geometry.rendering import CAMERA_DISTANCE, FIELD_OF_VIEW, Pose, RestShape
from tasks.reconstruction.geometry.skeleton import rotation_matrices
from tasks.reconstruction.predict.texture import Texture
from tasks.vision.gltf import Gltf


def write_glb(path: Path, shape: RestShape, pose: Pose, colors: Tensor, seconds: Tensor) -> None:
    """The rest mesh with sRGB vertex `colors`, its bones, its offset fields as morph targets, and a key per frame.

    The animation's scene is the view frame, and its camera shows the crop.
    """
    file = Gltf()
    times, body = _add_animal(file, path.stem, shape, pose, seconds, colors)
    file.camera(FIELD_OF_VIEW, position=(0, 0, CAMERA_DISTANCE))
    file.animate(body, "translation", times, pose.position)
    file.turn([body], times, rotation_matrices(pose.view)[:, None])
    file.write(path)


def write_textured_glb(path: Path, shape: RestShape, pose: Pose, texture: Texture, seconds: Tensor) -> None:
    """The same with a texture. The animal moves on the spot, with its lowest point on y = 0, and the camera moves."""
    file = Gltf()
    times, body = _add_animal(file, path.stem, shape, pose, seconds, texture)
    unturn = rotation_matrices(pose.view).mT
    lowest = []
    for frame in range(len(pose)):
        heartbeat()
        lowest.append(((shape.posed(pose[[frame]])[0] - pose.position[frame]) @ unturn[frame, 1]).min())
    places = F.pad(-torch.stack(lowest)[:, None], (1, 1))
    file.animate(body, "translation", times, places)

    eyes = places + (unturn @ (pose.position.new_tensor([0, 0, CAMERA_DISTANCE]) - pose.position)[..., None])[..., 0]
    camera = file.camera(FIELD_OF_VIEW, position=(0, float(places[0, 1]), CAMERA_DISTANCE))
    file.animate(camera, "translation", times, eyes)
    file.turn([camera], times, unturn[:, None])
    file.write(path)


def _add_animal(
    file: Gltf, name: str, shape: RestShape, pose: Pose, seconds: Tensor, look: Tensor | Texture
) -> tuple[int, int]:
    """The mesh and the motion of its bones. Gives the accessor of the keys' times, and the body's node."""
    assert shape.offsets is not None
    skeleton, kept = shape.skeleton, shape.skeleton.present
    lift = F.pad(-shape.vertices[:, 1].min()[None], (1, 1))
    # A root that stands for the whole body goes before the bones. It holds no vertex itself.
    names = ["body", *(skeleton.names[bone] for bone in kept)]
    parents = [-1, *([-1, *kept].index(parent) for parent in skeleton.parents[kept].tolist())]
    skin, (body, *bones) = file.skin(names, parents, F.pad(skeleton.starts[kept], (0, 0, 1, 0)) + lift)

    vertices, weights = shape.vertices + lift, F.pad(skeleton.weights[:, kept], (1, 0))
    if isinstance(look, Texture):
        cut = (look.atlas.origins.to(vertices.device), look.atlas.faces, look.uvs)
        surface = file.textured_surface(vertices, shape.faces, cut, look.image, weights, shape.offsets)
    else:
        surface = file.surface(vertices, shape.faces, look, weights, shape.offsets)
    mesh, times = file.mesh(name, skin, surface), file.add(seconds)
    file.animate(mesh, "weights", times, pose.deformation.flatten())
    file.turn(bones, times, skeleton.rotations(pose.joints)[:, kept])
    return times, body
