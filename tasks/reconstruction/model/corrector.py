"""The encoder's second look. It sees its own silhouette beside the mask, and says where each joint should move.

One code for a whole frame must have seen a pose to give it. That a leg lies two pixels to the left looks the same in
any pose and from any side, so this part carries over to views that the video does not show.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.reconstruction.geometry.kinematics import BODY_POINTS, handles, places, twins
from tasks.reconstruction.geometry.rendering import CAMERA_DISTANCE, FIELD_OF_VIEW, Pose, RestShape, to_screen
from tasks.reconstruction.geometry.skeleton import LEG_BONES, SPINE_BONES
from tasks.reconstruction.model.config import HEADS
from tasks.reconstruction.model.encoder import bone_blocks
from tasks.reconstruction.model.fields import zero_linear
from tasks.vision.devices import constant
from tasks.vision.raster import coverage

HALF_CROP = CAMERA_DISTANCE * math.tan(FIELD_OF_VIEW / 2)
PATCH, SPACINGS = 7, (0.03, 0.08)  # samples along a patch's side, and how far apart they are, in crop sides
SHIFT_SCALE = 0.2  # with Adam, this sets how fast the shifts grow


class Corrector(nn.Module):
    def __init__(self, bones: int, width: int) -> None:
        super().__init__()
        self.twins = twins(bones)
        self.look = nn.Sequential(
            nn.Linear(2 * len(SPACINGS) * PATCH**2, 2 * width), nn.GELU(), nn.Linear(2 * width, 2 * width)
        )
        self.where = nn.Linear(9, 2 * width)
        self.which = nn.Parameter(torch.zeros((bones + len(BODY_POINTS)) * 2 * width))
        self.blocks = bone_blocks(2 * width, HEADS, 1)
        self.shift = zero_linear(2 * width, 2)

    def forward(self, shape: RestShape, pose: Pose, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The places [N, M, 2] of the pose's handles, and the shifts that would lay them on the `mask` [N, S, S]."""
        with torch.no_grad():
            points, size = handles(shape.skeleton, pose), mask.shape[-1]
            own = coverage(to_screen(shape.posed(pose), size), shape.faces, (size, size)).float()
            patches = _patches(torch.stack([mask - 0.5, 2 * (mask - own)], 1), places(points))
            to_twin = points[:, constant(self.twins, points)] - points
            along = points - points.roll(1, 1)  # the bone's own run, for all but the first of a chain
            where = torch.cat([points - pose.position[:, None], 2 * to_twin, along], -1)
        tokens = self.look(patches) + self.where(where) + self.which.view(len(self.twins), -1)
        for block in self.blocks:
            tokens = block(tokens)
        return places(points), SHIFT_SCALE * self.shift(tokens)


def _patches(maps: Tensor, centres: Tensor) -> Tensor:
    """[N, M, D]: the maps [N, C, S, S] round places [N, M, 2], finely and coarsely."""
    steps = torch.arange(PATCH, device=maps.device) - PATCH // 2
    square = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).flatten(0, 1)
    centres, patches = centres * constant([1 / HALF_CROP, -1 / HALF_CROP], centres), []
    for spacing in SPACINGS:
        reach = round(spacing * maps.shape[-1] / 2)
        blurred = F.avg_pool2d(maps, 2 * reach + 1, 1, reach, count_include_pad=False)
        grid = centres[:, :, None] + 2 * spacing * square
        patches.append(F.grid_sample(blurred, grid, padding_mode="border", align_corners=False))
    return torch.cat(patches, 1).transpose(1, 2).flatten(2)


def nearer_way_round(wanted: Tensor, guess: Tensor) -> Tensor:
    """The `wanted` places [N, M, 2] of the handles, with left and right legs traded where that is nearer to `guess`.

    From the side, either answer may be right, and their mean would lay both legs on one spot.
    """
    first, last = 2 * SPINE_BONES, wanted.shape[1] - len(BODY_POINTS)
    if first == last:
        return wanted
    legs, guessed = (x[:, first:last].unflatten(1, (2, 2, LEG_BONES)) for x in (wanted, guess.detach()))
    straight, traded = ((x - guessed).square().sum((2, 3, 4), keepdim=True) for x in (legs, legs.flip(2)))
    legs = torch.where(traded < straight, legs.flip(2), legs)
    return torch.cat([wanted[:, :first], legs.flatten(1, 3), wanted[:, last:]], 1)
