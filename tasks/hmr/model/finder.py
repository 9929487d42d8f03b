"""The pose finder: a frozen vision transformer and a small head, which give a 2D pose to people who come without one.

    close-up -> encoder -> features of its patches -> head -> a map for each keypoint -> its place and confidence

It is trained before the mesh network, by tasks/hmr/pretraining.py, and is frozen from then on.
"""

from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import UserError
from tasks.hmr.geometry.guide import FOUND_WITHIN, without_doubtful
from tasks.hmr.geometry.joints import COCO, MIRRORED_GUIDE, pick
from tasks.hmr.model.layers import PositionCode, cell_centres, encoder
from tasks.vision.adapter import FAMILIES, Architecture, VitAdapter
from tasks.vision.backbones import imagenet_normalise
from tasks.vision.devices import on_cpu

SHARES, READ_SHARES = 3, 2  # the head reads the encoder after two thirds of its layers, and after all
WIDTH = 96
CHANNEL_DROPOUT = 0.2
PEAK_RADIUS = 0.18  # in crop units: the deviation of the window within which a peak's centre is taken
CPU_PEOPLE, GPU_PEOPLE = 8, 64  # at a time: what stays in a cache, and a bound on memory


class FinderFacts(TypedDict):
    """What trained weights carry, so that their finder can be built without its files."""

    name: str
    architecture: Architecture
    patches: int  # along a side of the close-up


def close_up_size(facts: FinderFacts | None) -> int:
    """The side in pixels of the crops that this finder looks at; 0 for no finder."""
    if facts is None:
        return 0
    patch = facts["architecture"]["config"]["patch_size"]
    return facts["patches"] * (patch if isinstance(patch, int) else patch[0])


def require_transformer(name: str, architecture: Architecture) -> None:
    if FAMILIES[architecture["model_type"]] is not VitAdapter or "patch_size" not in architecture["config"]:
        raise UserError(f"--finder.model {name} is not a vision transformer. Give one such as facebook/dinov2-small.")


class Head(nn.Module):
    """Features (B, cells, C) and boxes (B, 2) -> (B, 17, cells + 1): log-probabilities of each cell, and of none."""

    cells: Tensor

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.register_buffer("cells", cell_centres(side, side), persistent=False)
        # Fitted apart: weights and a bias, from a `summary` to 1 for a person's front and -1 for their back.
        self.facing = nn.Parameter(torch.zeros(channels + 1))
        self.features = nn.Linear(channels, WIDTH)
        self.sides = nn.Linear(2, WIDTH, bias=False)
        self.position = PositionCode(4, WIDTH, octaves=2)
        self.local = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.context = encoder(1, WIDTH, 2, 2, 0.0)
        self.maps = nn.Linear(WIDTH, len(COCO))

    def summary(self, features: Tensor, box: Tensor) -> Tensor:
        """(B, C): the mean of the features down the middle of each box."""
        reach = (box[:, None] / 2).clamp(min=1 / self.side)
        weights = (-(1.5 * self.cells / reach)[..., 0].square() / 2).exp() * (self.cells.abs() <= reach + 0.03).all(-1)
        return (F.normalize(weights, p=1)[:, None] @ features)[:, 0]

    def forward(self, features: Tensor, box: Tensor) -> Tensor:
        # Most people face the camera, so a head that is left to itself takes the picture's right for everyone's left.
        facing = (self.summary(features, box) @ self.facing[:-1] + self.facing[-1]).detach().clamp(-1, 1)[:, None]
        features = features * F.dropout(torch.ones_like(features[:, :1]), CHANNEL_DROPOUT, self.training)
        # A cell's place in the box tells the person who is meant from the others.
        in_box = (self.cells / (box[:, None] / 2).clamp(min=0.1)).clamp(-2, 2) / 2
        tokens = self.features(features) + self.position(torch.cat([self.cells.expand_as(in_box), in_box], -1))
        leftwards = facing * (4 * in_box[..., 0]).tanh()
        tokens = tokens + self.sides(torch.stack([leftwards, facing.expand_as(leftwards)], -1))
        tokens = tokens + self.local(F.gelu(tokens).mT.unflatten(2, (self.side, self.side))).flatten(2).mT
        return F.pad(self.maps(self.context(tokens)).mT.float(), (0, 1)).log_softmax(-1)


def read_peaks(maps: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities (B, 17, cells) -> each map's strongest peak (B, 17, 2), and the log-odds of being near it (B, 17).

    The mean of a whole map would fall between the two wrists, or between two people.
    """

    def window(points: Tensor, deviation: float) -> Tensor:
        return (-0.5 * (points[..., None, :] - cells).square().sum(-1) / deviation**2).clamp(min=-20).exp()

    with torch.autocast(maps.device.type, enabled=False):
        points = cells[(maps @ window(cells, PEAK_RADIUS)).argmax(-1)]
        for _ in range(3):  # mean shift, to a fraction of a cell
            points = F.normalize(maps * window(points, PEAK_RADIUS), p=1, dim=-1, eps=1e-30) @ cells
        return points, (maps * window(points, FOUND_WITHIN)).sum(-1).logit(1e-4)


class Finder(nn.Module):
    def __init__(self, facts: FinderFacts) -> None:
        super().__init__()
        self.encoder = VitAdapter(facts["name"], facts["architecture"], SHARES, in_channels=3)
        del self.encoder.detail  # only a feature pyramid needs it
        self.head = Head(READ_SHARES * self.encoder.channels[-1], facts["patches"])
        self.calibration = nn.Parameter(torch.tensor([1.0, 0.0]))  # the slope and offset of the log-odds
        self.requires_grad_(False)

    def describe(self, images: Tensor) -> Tensor:
        """Close-ups (B, 3, S, S) in 0..1 -> features (B, cells, C)."""
        grids = self.encoder.patch_grids(imagenet_normalise(images))
        return torch.cat(grids[-READ_SHARES:], 1).flatten(2).mT

    def maps(self, images: Tensor, box: Tensor) -> Tensor:
        """Probabilities (B, 17, side, side). What they lack of 1 is the chance that the keypoint is not in view."""
        return self.head(self.describe(images), box)[..., :-1].exp().unflatten(2, (self.head.side, -1))

    def forward(self, images: Tensor, box: Tensor) -> Tensor:
        """(B, 17, 3): x and y in the crop, and the chance of being in view and within FOUND_WITHIN of there."""
        poses, at_once = [], CPU_PEOPLE if on_cpu(images) else GPU_PEOPLE
        for some, boxes in zip(images.split(at_once), box.split(at_once), strict=True):
            mirrored = pick(self.maps(some.flip(-1), boxes), MIRRORED_GUIDE).flip(-1)
            points, odds = read_peaks((self.maps(some, boxes) + mirrored).flatten(2) / 2, self.head.cells)
            slope, offset = self.calibration
            poses.append(torch.cat([points, (slope * odds + offset).sigmoid()[..., None]], -1))
        return without_doubtful(torch.cat(poses))
