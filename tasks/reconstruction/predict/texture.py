"""A texture for the animal, painted from its frames at their own resolution.

The mesh never fits exactly, so a mean of all frames would be a blur. A few frames are chosen that together see the
most, and each paints only what it sees clearly better than those before it. The other side of the body fills in what
none saw, and the nearest colours fill the rest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import heartbeat, spread
from tasks.reconstruction.data.records import Frame, read_mask
from tasks.reconstruction.geometry.atlas import Atlas, unwrap
from tasks.reconstruction.geometry.rendering import CAMERA_DISTANCE, FIELD_OF_VIEW, to_camera, to_screen
from tasks.reconstruction.predict.inference import Reconstruction
from tasks.vision.raster import Fragments, rasterize, vertex_normals

CANDIDATES, KEY_FRAMES = 48, 8
OVERSAMPLING = 1.5  # texels to a pixel
MAX_DENSITY = 250  # texels per unit, which makes a texture of about 2000 x 2000
DEPTH_SIZE, DEPTH_SLACK = 256, 0.1  # of the depth map that says what is hidden; the slack is in the model's units
RIM = 0.012  # of the crop's side: pixels this near to the mask's outline may be mixed with the background
SHARPNESS = 4  # a frame's weight is its quality to this power
LATER_WEIGHT = 0.25  # of each key frame, against the one before
MIRROR_WEIGHT = 1e-3  # so a frame's own pixels lose only if their quality is under a fifth of the other side's
LEAST_QUALITY = 0.1
FILL_NEIGHBOURS = 24


@dataclass
class Texture:
    atlas: Atlas
    image: Tensor  # [3, size, size] sRGB in 0..1, on the CPU
    seen: float  # the share of the texels that some frame shows

    @property
    def uvs(self) -> Tensor:
        """[W, 2] in 0..1, from the image's top left corner."""
        return self.atlas.texels / self.atlas.size

    def colors(self, fragments: Fragments) -> Tensor:
        """[P, 3] under the pixels of a picture of the mesh."""
        corners = self.uvs[self.atlas.faces[fragments.face.cpu()]]
        uvs = (corners * fragments.weights.cpu()[..., None]).sum(1)
        return _sample(self.image, 2 * uvs - 1).to(fragments.weights.device)


@torch.no_grad()
def bake_texture(result: Reconstruction) -> Texture:
    """It is worked out on the CPU, where the frames are."""
    vertices, faces = result.shape.vertices.cpu(), result.shape.faces.cpu()
    keys = _key_frames(result)
    distances = CAMERA_DISTANCE - result.pose.position[keys, 2].cpu()
    sides = torch.tensor([result.frames[index].box.side for index in keys])
    pixels_per_unit = float((sides / (2 * distances * math.tan(FIELD_OF_VIEW / 2))).max())
    atlas = unwrap(vertices, faces, min(OVERSAMPLING * pixels_per_unit, MAX_DENSITY))
    flat = F.pad(atlas.texels, (0, 1), value=1)[None]
    texels = rasterize(flat, atlas.faces, (atlas.size, atlas.size), cull_back_faces=False)

    def at_texels(values: Tensor) -> Tensor:
        return texels.interpolate(values[atlas.origins])

    sums, best = torch.zeros(len(texels.pixel), 4), torch.zeros(len(texels.pixel))
    for rank, index in enumerate(keys):
        colors, quality = _look(result, index, at_texels)
        weights = LATER_WEIGHT**rank * quality**SHARPNESS * (quality > LEAST_QUALITY)
        sums, best = sums + F.pad(colors, (0, 1), value=1) * weights[:, None], best.maximum(quality)
    colors = _completed(sums, at_texels(result.shape.symmetric.cpu()).numpy())
    return Texture(atlas, _with_gutters(texels, colors), float((best > LEAST_QUALITY).float().mean()))


def _key_frames(result: Reconstruction) -> list[int]:
    """The frames that add most to what is seen of either side, in that order."""
    from scipy.spatial import KDTree

    candidates = spread(range(len(result.frames)), CANDIDATES)
    qualities = torch.stack([_look(result, index, lambda values: values)[1] for index in candidates]) ** 2
    points = result.shape.symmetric.cpu().numpy()
    twins = KDTree(points).query(points * [-1, 1, 1])[1]
    keys: list[int] = []
    covered = torch.zeros(len(points))
    for _ in range(min(KEY_FRAMES, len(candidates))):
        gains = (qualities - covered).clamp(min=0).sum(1)
        if keys and gains.max() <= 0:
            break
        keys.append(candidates[best := int(gains.argmax())])
        covered = covered.maximum(qualities[best]).maximum(qualities[best, twins] / 2)
    return keys


def _look(result: Reconstruction, index: int, at_points: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The colours [P, 3] that a frame gives some points of the surface, and how well [P] it sees them, in 0..1.

    `at_points` takes values [V, C] of the vertices to those points.
    """
    heartbeat()
    faces, posed = result.shape.faces.cpu(), result.shape.posed(result.pose[[index]]).cpu()
    fragments = rasterize(to_screen(posed, DEPTH_SIZE), faces, (DEPTH_SIZE, DEPTH_SIZE))
    nearest = fragments.to_image(fragments.depth[:, None])[0].masked_fill(~fragments.mask, 2 * CAMERA_DISTANCE)
    nearest = -F.max_pool2d(-nearest, 3, 1, 1)  # a near limb may be a little wider in the frame than in the mesh

    points, normals = at_points(posed[0]), at_points(vertex_normals(to_camera(posed), faces)[0])
    places, depth = to_screen(points[None], 2)[0].split(2, 1)
    facing = -(F.normalize(normals) * F.normalize(to_camera(points))).sum(1).clamp(max=0)
    visible = (2 - (depth - _sample(nearest, places - 1))[:, 0] / DEPTH_SLACK).clamp(0, 1)
    colors, trust = _sample(_animal_pixels(result.frames[index]), places - 1).split(3, 1)
    return colors, facing * visible * trust[:, 0]


def _animal_pixels(frame: Frame) -> Tensor:
    """The crop [4, S, S] at its own size: RGB, in which the coat runs on past the outline, and how far to trust it."""
    from scipy import ndimage

    side = min(frame.box.side, round(MAX_DENSITY * 2 * CAMERA_DISTANCE * math.tan(FIELD_OF_VIEW / 2)))
    mask = frame.box.cut(read_mask(frame)[0].astype(np.float32), side) > 0.5
    depth = ndimage.distance_transform_edt(mask)
    inner = depth >= min(RIM * side + 1, depth.max())
    away, (rows, columns) = ndimage.distance_transform_edt(~inner, return_indices=True)
    image = frame.box.cut(frame.read_image(), side)[rows, columns] / 255
    return torch.from_numpy(np.dstack([image, np.exp(-away / (2 * RIM * side))])).float().permute(2, 0, 1)


def _completed(sums: Tensor, points: np.ndarray) -> Tensor:
    """Colours [P, 3] for all texels, from their weighted sums [P, 4] and their places [P, 3] on the symmetric body."""
    from scipy.spatial import KDTree

    heartbeat()
    sums = sums + MIRROR_WEIGHT * sums[KDTree(points).query(points * [-1, 1, 1])[1]]
    known = (sums[:, 3] > 0).numpy()
    colors = torch.where(sums[:, 3:] > 0, sums[:, :3] / sums[:, 3:], 0.5)
    if known.any() and not known.all():
        some = np.flatnonzero(known)[:: max(1, known.sum() // 20_000)]
        nearest = KDTree(points[some]).query(points[~known], range(1, min(FILL_NEIGHBOURS, len(some)) + 1))[1]
        colors[~known] = colors[some][nearest].mean(1)
    return colors


def _with_gutters(texels: Fragments, colors: Tensor) -> Tensor:
    """The image [3, size, size], in which each chart's colours run on, so that no seam shows when it is filtered."""
    from scipy import ndimage

    _, (rows, columns) = ndimage.distance_transform_edt(~texels.mask[0].numpy(), return_indices=True)
    return texels.to_image(colors)[0][:, rows, columns]


def _sample(image: Tensor, places: Tensor) -> Tensor:
    """[P, C] of an image [C, H, W], at places [P, 2] in -1..1."""
    return F.grid_sample(image[None], places[None, None], padding_mode="border", align_corners=False)[0, :, 0].T
