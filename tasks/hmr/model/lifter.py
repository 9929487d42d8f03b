"""The lifter: a body from a 2D pose alone.

It sees no pixels, so tasks/hmr/pretraining.py can show it ten times more people in a minute than a whole run renders.
The mesh network then starts from its estimate, and learns what the image adds.
"""

import torch
from torch import Tensor, nn

from tasks.hmr.geometry.joints import COCO
from tasks.hmr.model.base import PARTS, quiet
from tasks.hmr.model.layers import FeedForward

CLUES = 6 * len(COCO) + 3
LAYERS = 4


class Lifter(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = (FeedForward(width, 2) for _ in range(LAYERS))
        self.encoder = nn.Sequential(nn.Linear(CLUES, width), *layers, nn.LayerNorm(width))
        self.estimate = quiet(nn.Linear(width, sum(PARTS[:3])))
        self.requires_grad_(False)

    def forward(self, guide: Tensor, box: Tensor, focal: Tensor) -> tuple[Tensor, Tensor]:
        """The estimate's rotations, betas and camera in one vector, and the features (B, width) that gave it."""
        points, confidence = guide[..., :2], guide[..., 2:]
        is_given = (confidence > 0).float()
        doubt = is_given - confidence
        clues = [4 * points, 4 * doubt * points, is_given - 0.5, 2 * doubt, box - 1, 1 / focal[:, None]]
        features = self.encoder(torch.cat([clue.flatten(1) for clue in clues], 1))
        return self.estimate(features).float(), features
