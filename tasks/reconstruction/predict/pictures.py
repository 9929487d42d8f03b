"""Pictures of the data and of reconstructions. A good IoU can hide a wrong shape, so most show other sides too."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.reconstruction.data.checks import SIZE
from tasks.reconstruction.data.checks import labelled_row as labelled_row
from tasks.reconstruction.data.dataset import load_crop
from tasks.reconstruction.geometry.rendering import (
    CAMERA_DISTANCE,
    FIELD_OF_VIEW,
    Pose,
    RestShape,
    crop_intrinsics,
    to_camera,
)
from tasks.reconstruction.geometry.skeleton import LEG_BONES, SPINE_BONES
from tasks.reconstruction.model.network import AnimalModel
from tasks.reconstruction.predict.inference import Reconstruction
from tasks.reconstruction.predict.texture import Texture
from tasks.vision.images import picture_grid, to_rgb
from tasks.vision.raster import project, rasterize, render_shaded

TITLES = ("input", "overlay", "coloured", "turned 90", "turned 180", "rest: side", "rest: front", "rest: top")
LEG_COLORS = [(0.9, 0.35, 0.3), (0.35, 0.75, 0.4), (0.35, 0.5, 0.9), (0.95, 0.8, 0.3)]
GREY = 0.85
TYPICAL_FACING = 0.7  # the mean cosine between the visible surface and the lamp
OVERLAY_OPACITY = 0.75
TURNTABLE_MARGIN = 1.08
TEXTURE_AMBIENT = 0.8  # a texture has the frames' own shading in it


def vertex_colors(model: AnimalModel, result: Reconstruction) -> Tensor:
    """The animal's mean colours [V, 3], as bright as its frames are: albedo alone is known only up to the light."""
    ambient, diffuse, _ = result.pose.lamp()
    owner = result.shape.faces.new_zeros(len(result.shape.vertices))
    albedo = model.albedo(result.shape.symmetric, result.shape, result.pose.appearance.mean(0, keepdim=True), owner)
    return (albedo * (ambient + TYPICAL_FACING * diffuse).mean()).clamp(0, 1)


def limb_colors(shape: RestShape) -> Tensor:
    """Grey [V, 3], with a colour for each leg."""
    palette = [(GREY, GREY, GREY)] * 2 * SPINE_BONES + [color for color in LEG_COLORS for _ in range(LEG_BONES)]
    return shape.skeleton.weights @ shape.vertices.new_tensor(palette[: len(shape.skeleton.starts)])


def shaded(shape: RestShape, pose: Pose, colors: Tensor | Texture, size: int = SIZE) -> list[np.ndarray]:
    """The posed mesh on white, antialiased."""
    vertices, sides = to_camera(shape.posed(pose)), (2 * size, 2 * size)
    intrinsics = crop_intrinsics(2 * size, vertices.device)
    if isinstance(colors, Texture):
        white = vertices.new_ones(3)
        images, masks, _ = render_shaded(vertices, shape.faces, intrinsics, sides, white, ambient=TEXTURE_AMBIENT)
        fragments = rasterize(project(vertices, intrinsics), shape.faces, sides)
        images = images * fragments.to_image(colors.colors(fragments))
    else:
        images, masks, _ = render_shaded(vertices, shape.faces, intrinsics, sides, colors)
    return [to_rgb(image) for image in F.avg_pool2d(images + ~masks[:, None], 2).permute(0, 2, 3, 1).cpu().numpy()]


def seen_from(pose: Pose, degrees: Sequence[tuple[float, float]]) -> Pose:
    """The first frame's pose from each (elevation, azimuth), centred and a little farther away."""
    pose = pose[[0] * len(degrees)]
    view = F.pad(pose.view.new_tensor(degrees).deg2rad(), (0, 1))
    return replace(pose, view=view, position=pose.position.new_tensor([0, 0, -1]).expand_as(pose.position))


def at_rest(pose: Pose) -> Pose:
    return replace(pose, joints=0 * pose.joints, deformation=0 * pose.deformation)


def turntable(shape: RestShape, pose: Pose, colors: Tensor | Texture, views: int, size: int = SIZE) -> list[np.ndarray]:
    """The first frame's pose from all round, as large as fits."""
    around = seen_from(pose, [(10, 90 + 360 * i / views) for i in range(views)])
    points = shape.markers(replace(around, position=0 * around.position))
    low, high = points[..., 1].aminmax()
    points[..., 1] -= (low + high) / 2
    distance = (TURNTABLE_MARGIN * points[..., :2].abs().amax(2) / math.tan(FIELD_OF_VIEW / 2) + points[..., 2]).max()
    around.position = torch.stack([0 * low, -(low + high) / 2, CAMERA_DISTANCE - distance]).expand(views, -1)
    return [shaded(shape, around[[i]], colors, size)[0] for i in range(views)]


def frame_row(result: Reconstruction, index: int, colors: Tensor) -> list[np.ndarray]:
    """The first five of TITLES, for one frame."""
    shape, pose = result.shape, result.pose[[index] * 3]
    pose.view[:, 1] += torch.arange(3, device=pose.view.device) * math.pi / 2
    image = to_rgb(load_crop(result.frames[index], None, SIZE, SIZE)["image"].transpose(1, 2, 0))
    same_view, *turned = shaded(shape, pose, limb_colors(shape))
    covered = result.masks(slice(index, index + 1), SIZE)[0, ..., None].cpu().numpy()
    overlay = np.where(covered, (1 - OVERLAY_OPACITY) * image + OVERLAY_OPACITY * same_view, image).astype(np.uint8)
    return [image, overlay, *shaded(shape, pose[:1], colors), *turned]


def sheet(model: AnimalModel, results: Sequence[Reconstruction]) -> np.ndarray:
    """A row for each frame, which ends with the species' base shape."""
    rows = []
    for result in results:
        rest = at_rest(seen_from(result.pose, [(0, 90), (0, 0), (89, 90)]))
        base, colors = shaded(result.shape, rest, rest.view.new_tensor(GREY)), vertex_colors(model, result)
        rows += [frame_row(result, index, colors) + base for index in range(len(result.frames))]
    return picture_grid(rows, TITLES)
