"""From a rest shape and a pose to vertices on the screen, and the comparison of viewpoint hypotheses."""

import math
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.reconstruction.batch import Rendering
from tasks.reconstruction.geometry.skeleton import LEG_BONES, SPINE_BONES, Skeleton, rotation_matrices
from tasks.vision.devices import constant
from tasks.vision.raster import project, rasterize

CAMERA_DISTANCE = 10.0
FIELD_OF_VIEW = math.radians(25)  # across the crop
CROP_MARGIN = 1.2  # the crop's side over the longer side of the mask's box
SEARCH_SIZE = 32  # pixels
SEARCH_CELL = 0.22  # the search draws the mesh with its vertices merged in cells of this size
MAX_VARIED_SWING = 0.5  # radians; the range over which a varied pose swings each leg bone
MAX_VARIED_TILT = (0.12, 0.0, 0.08)  # radians either way, in a bent pose
DIGIT = 61  # a uniform number's later digits, in this base, are further uniform numbers
MAX_VARIED_STRIDE = 0.3  # radians either way, at the hips
MAX_VARIED_BEND = 0.3  # of a joint's limit


@dataclass
class Pose:
    """All that differs between N frames."""

    view: Tensor  # [N, 3] elevation, azimuth and roll, in radians
    position: Tensor  # [N, 3] of the body's origin in the view frame
    joints: Tensor  # [N, J, 3] radians
    deformation: Tensor  # [N, K] weights of the offset fields
    appearance: Tensor  # [N, D]
    light: Tensor  # [N, 4], see `lamp`

    def __len__(self) -> int:
        return len(self.view)

    def __getitem__(self, frames: slice | list[int]) -> Self:
        return type(self)(*(getattr(self, item.name)[frames] for item in fields(self)))

    @classmethod
    def cat(cls, poses: list[Self]) -> Self:
        return cls(*(torch.cat([getattr(pose, item.name) for pose in poses]) for item in fields(cls)))

    def put(self, frames: list[int], other: Self) -> None:
        """Replace the poses of some frames by those of `other`."""
        for item in fields(self):
            getattr(self, item.name)[frames] = getattr(other, item.name)

    def to_view(self, points: Tensor) -> Tensor:
        """Points [(N,) P, 3] of the body's frame, in each view frame [N, P, 3]."""
        return points @ rotation_matrices(self.view).mT + self.position[:, None]

    def varied(self, noise: Tensor) -> Self:
        """Other plausible poses, from uniform noise [N, 15]: turned by up to 60 degrees, and with another stride."""
        turn, trade, swing = noise.split([1, 2, 12], 1)
        view, joints = self.view + F.pad((2 * turn - 1) * math.pi / 3, (1, 1)), self.joints.clone()
        if joints.shape[1] > 2 * SPINE_BONES:
            legs = joints[:, 2 * SPINE_BONES :].unflatten(1, (2, 2, -1))  # [N, front or back, side, bone, axis]
            # Half a stride later, left and right have traded places.
            legs.lerp_(legs.flip(2) * constant([1.0, -1.0, -1.0], legs), trade[..., None, None, None])
            legs[..., 0] += MAX_VARIED_SWING * (swing.view(legs.shape[:-1]) - 0.5)
        return replace(self, view=view, joints=joints)

    def bent(self, noise: Tensor, limits: Tensor) -> Self:
        """Also from another height, in a longer stride, and with neck, head and tail turned within `limits` [J, 3]."""
        spare = 2 * (torch.cat([DIGIT * noise, DIGIT**2 * noise], 1) % 1) - 1
        view = self.view + spare[:, :3] * constant(MAX_VARIED_TILT, noise)
        bends = MAX_VARIED_BEND * spare[:, 3 : 3 + 6 * SPINE_BONES].unflatten(1, (-1, 3))
        joints = self.joints + F.pad(bends, (0, 0, 0, len(limits) - 2 * SPINE_BONES)) * limits
        if len(limits) > 2 * SPINE_BONES:  # the hips of a pair swing apart, or an encoder that merges legs never learns
            strides = MAX_VARIED_STRIDE * spare[:, -2:, None] * constant([1.0, -1.0], noise)
            joints[:, 2 * SPINE_BONES :: LEG_BONES, 0] += strides.flatten(1)
        return replace(self, view=view, joints=joints.clamp(-limits, limits))

    def lamp(self) -> tuple[Tensor, Tensor, Tensor]:
        """Ambient [N, 1] and diffuse [N, 1] strength, and the direction [N, 3] to a lamp that is always above."""
        ambient, diffuse, right, near = self.light.split(1, 1)
        direction = torch.cat([right.tanh(), torch.full_like(near, 0.5), (near + 0.5).tanh()], 1)
        return ambient.sigmoid(), 0.5 + 0.5 * diffuse.sigmoid(), F.normalize(direction, dim=1)


@dataclass
class RestShape:
    """A species' mesh. It is rebuilt at every training step, so vertex numbers mean nothing across steps."""

    vertices: Tensor  # [V, 3]
    faces: Tensor  # [F, 3]
    offsets: Tensor | None  # [K, V, 3] the offset fields, once deformation has begun; see `AnimalModel.deformed`
    skeleton: Skeleton
    species: Tensor  # the bank's code
    vanished: bool  # the learned surface is gone, and this is the starting shape
    lean: Tensor | None = None  # [V, 3] the part of `vertices` by which one animal departs from mirror symmetry

    @property
    def symmetric(self) -> Tensor:
        """The vertices [V, 3] without that part. The fields are functions of these."""
        return self.vertices if self.lean is None else self.vertices - self.lean

    def deformation(self, pose: Pose) -> Tensor:
        """Each frame's offsets [N, V, 3] from the rest vertices."""
        if self.offsets is None:
            return self.vertices.new_zeros(len(pose), 1, 3)
        return (pose.deformation @ self.offsets.flatten(1)).unflatten(1, (-1, 3))

    def posed(self, pose: Pose) -> Tensor:
        """Vertices [N, V, 3] in the view frame: deformed, skinned, then turned and placed."""
        bones = rotation_matrices(pose.view)[:, None] @ self.skeleton.transforms(pose.joints)
        bones = bones + F.pad(pose.position[:, None, :, None], (3, 0))
        return self.skeleton.skin(self.vertices + self.deformation(pose), bones)

    def markers(self, pose: Pose, count: int = 300) -> Tensor:
        """About `count` of the `posed` vertices, with gradients to the leg joints and nothing else."""
        some = slice(None, None, max(1, len(self.vertices) // count))
        skeleton = replace(self.skeleton, weights=self.skeleton.weights[some])
        joints = torch.cat([pose.joints[:, : 2 * SPINE_BONES].detach(), pose.joints[:, 2 * SPINE_BONES :]], 1)
        pose = replace(pose, view=pose.view.detach(), position=pose.position.detach(), joints=joints)
        return replace(self, vertices=self.vertices.detach()[some], offsets=None, skeleton=skeleton).posed(pose)


def to_camera(points: Tensor) -> Tensor:
    """From the view frame to the rasteriser's camera frame, where y is down and z is forward."""
    return points * constant([1.0, -1.0, -1.0], points) + constant([0.0, 0.0, CAMERA_DISTANCE], points)


def crop_intrinsics(size: float, device: torch.device) -> Tensor:
    return torch.tensor(_intrinsics(size), device=device)


def _intrinsics(size: float) -> list[list[float]]:
    focal = size / 2 / math.tan(FIELD_OF_VIEW / 2)
    return [[focal, 0, size / 2], [0, focal, size / 2], [0, 0, 1]]


def to_screen(points: Tensor, size: int) -> Tensor:
    """Points [N, P, 3] of the view frame as x, y and depth in a crop of `size` pixels."""
    return project(to_camera(points), constant(_intrinsics(size), points, torch.float32))


def fill_crop(points: Tensor, pose: Pose) -> Pose:
    """Move each pose so that its view-frame points [N, P, 3] fill the crop as a real animal's mask does."""
    position = pose.position
    for _ in range(2):  # perspective makes one correction inexact
        low, high = (to_screen(points + (position - pose.position)[:, None], 2)[..., :2] - 1).aminmax(dim=1)
        distance = CAMERA_DISTANCE - position[:, 2:]
        shift = (low + high) / 2 * distance * math.tan(FIELD_OF_VIEW / 2) * constant([-1.0, 1.0], points)
        distance = distance * (high - low).amax(1, keepdim=True) * CROP_MARGIN / 2
        position = torch.cat([position[:, :2] + shift, CAMERA_DISTANCE - distance], 1)
    return replace(pose, position=position)


def hypothesis_costs(
    shape: RestShape, vertex_features: Tensor, views: Tensor, position: Tensor, mask: Tensor, features: Tensor
) -> Tensor:
    """How badly the unposed shape explains each frame's mask and features from each of its views [N, H, 3]: [N, H]."""
    frames, count, _ = views.shape
    vertices, faces, vertex_features = _decimate(shape.vertices, shape.faces, vertex_features, SEARCH_CELL)
    placed = vertices @ rotation_matrices(views).mT + position[:, None, None]
    fragments = rasterize(to_screen(placed.flatten(0, 1), SEARCH_SIZE), faces, (SEARCH_SIZE, SEARCH_SIZE))
    drawn = fragments.to_image(fragments.interpolate(vertex_features)).unflatten(0, (frames, count))
    covered = fragments.mask.unflatten(0, (frames, count))

    mask = F.adaptive_avg_pool2d(mask[:, None], SEARCH_SIZE)
    error = (drawn - F.adaptive_avg_pool2d(features, SEARCH_SIZE)[:, None]).square().mean(2)
    overlap = covered * mask
    area = overlap.sum((2, 3)).clamp(min=1)
    iou = area / (covered + mask - overlap).sum((2, 3)).clamp(min=1)
    return 1 - iou + (error * overlap).sum((2, 3)) / area


def _decimate(vertices: Tensor, faces: Tensor, values: Tensor, cell: float) -> tuple[Tensor, Tensor, Tensor]:
    """Merge the vertices in each cell of a grid, with their values: a tenth of the faces, for small pictures."""
    x, y, z = ((vertices / cell).floor().long() + 512).T  # 10 bits each, so that a cell has one number
    cells, merged, counts = (x << 20 | y << 10 | z).unique(return_inverse=True, return_counts=True)
    both = torch.cat([vertices, values], 1)
    means = both.new_zeros(len(cells), both.shape[1]).index_add(0, merged, both) / counts[:, None]
    faces = merged[faces]
    return means[:, :3], faces[(faces != faces.roll(1, 1)).all(1)], means[:, 3:]


def paint(drawn: Rendering) -> Tensor:
    """The colour images [N, 3, H, W] of `AnimalModel.render`'s result, on black."""
    colors = drawn["colors"].new_zeros(drawn["alpha"].numel(), 3).index_copy(0, drawn["pixel"], drawn["colors"])
    return colors.unflatten(0, drawn["alpha"].shape).permute(0, 3, 1, 2)
