"""How unlike an animal is to those that a model was trained on. IoU does not tell: the mesh bends to any outline."""

from collections.abc import Sequence

import torch

from common import spread
from tasks.reconstruction.data.features import FeatureSpace, mean_on_animal
from tasks.reconstruction.data.records import Frame

UNLIKE = 1.0  # the novelty above which an animal is called unlike
FRAMES = 4  # that are looked at
MARGIN = 1.1  # beyond the training frames' own distance


def novelty(space: FeatureSpace, frames: Sequence[Frame]) -> float:
    """The distance of the animal's mean feature, over that of the training frames where those are very varied."""
    means = [mean_on_animal(space.extractor(frame), frame) for frame in spread(frames, FRAMES)]
    return space.distance(torch.stack(means).mean(0)) / max(1.0, MARGIN * space.reach)
