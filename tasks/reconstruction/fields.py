"""Functions of a point in the rest pose, and the bank that tells them which species is meant."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.reconstruction.skeleton import segment_distance
from tasks.vision.raster import take

BASE_FREQUENCY = 0.9 * 2 * math.pi / 7  # the longest wave spans a little more than the 7 units that shapes live in


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """An output layer that starts at zero, so that a part has no effect until its stage has begun."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Field(nn.Module):
    """An MLP on a point's sines and cosines, the same on both sides of x = 0. A code scales its hidden units."""

    frequencies: Tensor

    def __init__(self, outputs: int, code_size: int, width: int, layers: int, octaves: int) -> None:
        super().__init__()
        octave = 2.0 ** torch.arange(octaves)
        self.register_buffer("frequencies", torch.kron(BASE_FREQUENCY * octave, torch.eye(3)), persistent=False)
        self.hidden = nn.ModuleList(nn.Linear(width if i else 3 + 6 * octaves, width) for i in range(layers))
        self.gains = nn.Linear(code_size, layers * width)
        self.output = zero_linear(width, outputs)

    def forward(self, points: Tensor, code: Tensor, owner: Tensor | None = None) -> Tensor:
        """Values [P, outputs] at points [P, 3], for one code [D], or for codes [N, D] that `owner` [P] indexes."""
        points = torch.cat([points[:, :1].abs(), points[:, 1:]], 1)
        phases = points @ self.frequencies
        x = torch.cat([points, phases.sin(), phases.cos()], 1)
        for layer, gain in zip(self.hidden, (1 + self.gains(code)).chunk(len(self.hidden), -1), strict=True):
            x = F.silu(layer(x)) * (gain if owner is None else take(gain, owner))
        return self.output(x)


class StartingShape(nn.Module):
    """The signed distance, positive inside, that the learned shape adds to.

    Either an ellipsoid twice as long as it is wide, or a `stick_figure`: a trunk with a stub of a neck and the legs.
    Growing four separate legs out of an ellipsoid takes tens of thousands of steps; reshaping four takes hundreds.
    """

    capsules: Tensor

    def __init__(self, stick_figure: bool, legs: int) -> None:
        super().__init__()
        self.stick_figure = stick_figure
        #          start           end             radius
        trunk = [0, 0.25, -0.8, 0, 0.25, 0.6, 0.55]
        neck = [0, 0.35, 0.9, 0, 0.7, 1.5, 0.28]
        left_legs = [[0.3, 0.1, z, 0.3, -1.25, z, 0.15] for z in (0.6, -0.95)] if legs else []
        self.register_buffer("capsules", torch.tensor([trunk, neck, *left_legs]), persistent=False)

    def forward(self, points: Tensor) -> Tensor:
        if not self.stick_figure:
            return 1.05 - (points[:, :2].square().sum(1) + points[:, 2].square() / 4).sqrt()
        starts, ends, radii = self.capsules.split(3, 1)
        points = torch.cat([points[:, :1].abs(), points[:, 1:]], 1)
        return (radii.T - segment_distance(points, starts, ends)).amax(1)


class SemanticBank(nn.Module):
    """Learned keys and values. What some frames look like picks the nearest keys, and their values give the shape code.

    No species label goes in, so a new video gets the shape of the species that it resembles, or a blend of several.
    """

    def __init__(self, size: int, top: int, descriptor_size: int, code_size: int) -> None:
        super().__init__()
        self.top = min(top, size)
        self.keys = nn.Parameter(torch.randn(size, descriptor_size))
        self.values = nn.Parameter(torch.randn(size, code_size))

    @torch.no_grad()
    def seed(self, descriptors: list[Tensor]) -> None:
        """Deal the keys out to the species, starting each at a frame of its own, with one value per species."""
        for slot in range(len(self.keys)):
            turn, species = divmod(slot, len(descriptors))
            frames, turns = descriptors[species], math.ceil(len(self.keys) / len(descriptors))
            self.keys[slot] = frames[turn * len(frames) // turns]
            self.values[slot] = self.values[species]

    def forward(self, descriptors: Tensor) -> Tensor:
        """The mean code [code_size] of frames [K, descriptor_size]."""
        cosines = F.normalize(descriptors, dim=1) @ F.normalize(self.keys, dim=1).T
        nearest, slots = cosines.topk(self.top)
        return torch.zeros_like(cosines).scatter(1, slots, (10 * nearest).softmax(1)).mean(0) @ self.values
