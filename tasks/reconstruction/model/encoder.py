"""The networks that look at a frame: a backbone, the heads on it, and the transformer that poses the bones."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.reconstruction.geometry.skeleton import LEG_BONES, SPINE_BONES
from tasks.reconstruction.model.config import HEADS
from tasks.vision import backbones
from tasks.vision.adapter import Architecture
from tasks.vision.dino import DINO_PATCH as DINO_PATCH
from tasks.vision.dino import DINO_WEIGHTS as DINO_WEIGHTS
from tasks.vision.dino import Dino, DinoV1

# Degrees about x (the legs' swing), y and z. Legs are nearly hinges, and the spine hardly twists.
SPINE_LIMITS, LEG_LIMITS = (25, 25, 6), (60, 10, 15)
CHEST, NECK, HEAD, TAIL = (15, 25, 8), (25, 30, 10), (35, 45, 15), (35, 35, 30)  # of a body plan
JOINT_GAIN = 0.2  # slows the joints down against the rest of the model


class Encoding(NamedTuple):
    """What the backbone makes of N frames. Only `dino` has two maps and a class token."""

    keys: Tensor  # [N, C, h, w] for the pose and the shape
    tokens: Tensor  # [N, C, h, w] for the look
    summary: Tensor  # [N, C] the class token, or else the map's mean, without gradients

    @classmethod
    def of(cls, feature_map: Tensor) -> "Encoding":
        return cls(feature_map, feature_map, feature_map.detach().mean((2, 3)))


def make_backbone(
    name: str, stages: int, sees_mask: bool, architecture: Architecture | None = None
) -> backbones.Backbone | DinoV1:
    """The mask is a fourth input channel, except for the DINOs, which are frozen and see it as a blank background."""
    if name == "dino":
        return DinoV1(stages)
    return Dino() if name == "dinov2" else backbones.make_backbone(name, stages, 3 + sees_mask, architecture)


def code_head(inputs: int, width: int, code_size: int) -> nn.Sequential:
    """A feature map to one vector. It is flattened, not pooled, since a pose is about where things are."""
    return nn.Sequential(
        nn.Conv2d(inputs, width, 4, 2, 1, bias=False),
        nn.GroupNorm(HEADS, width),
        nn.LeakyReLU(0.2),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(16 * width, code_size),
        nn.LayerNorm(code_size),
        nn.SiLU(),
    )


def compact_limits(legs: int, body_plan: bool = False) -> Tensor:
    """The largest angles [J, 3], in radians."""
    spine = [CHEST, NECK, NECK, HEAD, CHEST, TAIL, TAIL, TAIL] if body_plan else [SPINE_LIMITS] * 2 * SPINE_BONES
    return torch.tensor(spine + [LEG_LIMITS] * legs * LEG_BONES) * math.pi / 180


def bone_blocks(width: int, heads: int, count: int) -> nn.ModuleList:
    return nn.ModuleList(
        nn.TransformerEncoderLayer(width, heads, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True, bias=False)
        for _ in range(count)
    )


def features_under_bones(feature_map: Tensor, midpoints: Tensor) -> Tensor:
    """[N, J, C] at midpoints [N, J, 2] in -1..1."""
    return F.grid_sample(feature_map, midpoints[:, None], align_corners=False)[:, :, 0].mT


class Articulator(nn.Module):
    """Joint angles from one token per bone: the frame's code, the features under the bone, and where the bone is."""

    limits: Tensor

    def __init__(
        self, legs: int, code_size: int, channels: int, width: int, blocks: int, body_plan: bool = False
    ) -> None:
        super().__init__()
        limits = compact_limits(legs, body_plan)
        self.register_buffer("limits", limits, persistent=False)
        self.from_code = nn.Linear(code_size, len(limits) * width)
        self.from_image = nn.Linear(channels + 6, width)
        self.blocks = bone_blocks(width, HEADS, blocks)
        # Each bone has its own output layer. With a shared one, left and right legs learn to move as one.
        self.output = nn.Parameter(torch.zeros(len(limits), width, 3))

    def forward(self, code: Tensor, feature_map: Tensor, ends: Tensor, midpoints: Tensor) -> Tensor:
        """Radians [N, J, 3], given the resting bones' ends in view space [N, J, 6] and midpoints in -1..1 [N, J, 2]."""
        under_bones = features_under_bones(feature_map, midpoints)
        under_bones = F.layer_norm(under_bones, under_bones.shape[-1:])
        tokens = self.from_code(code).unflatten(1, (len(self.limits), -1))
        tokens = tokens + self.from_image(torch.cat([under_bones, ends], -1))
        for block in self.blocks:
            tokens = block(tokens)
        return self.limits * (JOINT_GAIN * torch.einsum("njw,jwa->nja", tokens, self.output)).tanh()
