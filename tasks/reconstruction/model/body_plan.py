"""The starting shape of the default model: a body plan whose proportions are learned for each species.

Each part is a capsule. The parts have names, so the bones that run through them do too.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.reconstruction.geometry.skeleton import Landmarks, segment_distance
from tasks.reconstruction.model.fields import mirrored, zero_linear
from tasks.vision.devices import constant

# Each place is x, y and z from another one, with how far that may change. x is to the animal's left.
PLACES = {
    "middle": (None, (0, 0.25, -0.1), (0, 1.0, 1.0)),
    "chest": ("middle", (0, 0, 0.7), (0, 0.3, 0.6)),
    "pelvis": ("middle", (0, 0, -0.7), (0, 0.3, 0.6)),
    "neck_base": ("chest", (0, 0.1, 0.3), (0, 0.2, 0.2)),
    "skull": (None, (0, 0.7, 1.4), (0, 1.4, 1.2)),
    "neck_bend": (None, (0, 0, 0), (0, 0.7, 0.7)),  # from half way up the neck
    "muzzle": ("skull", (0, -0.1, 0.35), (0, 0.4, 0.3)),
    "ear": ("skull", (0.15, 0.2, -0.08), (0.12, 0.25, 0.15)),
    "tail_base": ("pelvis", (0, 0.25, -0.42), (0, 0.25, 0.3)),
    "tail_tip": ("tail_base", (0, -0.5, -0.25), (0, 1.0, 0.9)),
    "front_foot": (None, (0.32, -1.3, 0), (0.12, 0.6, 0.4)),  # z is from the chest
    "hind_foot": (None, (0.32, -1.3, -0.15), (0.12, 0.6, 0.6)),  # and from the pelvis
}


class Part(NamedTuple):
    """A capsule between two places."""

    start: str
    end: str
    radius: float  # at first
    change: float  # the most, either way
    # Sculpting cannot wear it below this radius, which would be the quickest way to mend a part in the wrong place.
    thinnest: float = -10.0


PARTS = (
    Part("pelvis", "chest", 0.55, 0.35),
    Part("neck_base", "neck_bend", 0.28, 0.16),
    Part("neck_bend", "skull", 0.24, 0.13, 0.09),
    Part("skull", "skull", 0.24, 0.1, 0.1),
    Part("skull", "muzzle", 0.16, 0.05, 0.08),
    Part("skull", "ear", 0.07, 0.01, 0.05),
    Part("tail_base", "tail_tip", 0.1, 0.02, 0.06),
    Part("front_hip", "front_foot", 0.14, 0, 0.08),
    Part("hind_hip", "hind_foot", 0.14, 0, 0.08),
)
ABSENT = -10.0  # the distance to a pair of legs that the species does not have


class BodyPlan(nn.Module):
    """Trunk, neck, head, ears, tail and legs. `legs` [2] says whether there is a front pair and a hind pair."""

    def __init__(self, species_size: int) -> None:
        super().__init__()
        self.proportions = zero_linear(species_size, 3 * len(PLACES) + len(PARTS))

    def measure(self, species: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The places [3] by name, and the parts' radii."""
        moves, growth = self.proportions(species / 8).tanh().split([3 * len(PLACES), len(PARTS)])
        origins, starts, ranges = zip(*PLACES.values(), strict=True)
        offsets = constant(starts, moves) + moves.view(-1, 3) * constant(ranges, moves)
        places: dict[str, Tensor] = {}
        for name, origin, offset in zip(PLACES, origins, offsets, strict=True):
            places[name] = offset + places[origin] if origin else offset
        places["neck_bend"] = places["neck_bend"] + (places["neck_base"] + places["skull"]) / 2
        along, up = constant([0.0, 0.0, 1.0], moves), constant([0.0, 1.0, 0.0], moves)
        for end, above in (("front", places["chest"]), ("hind", places["pelvis"])):
            places[f"{end}_foot"] = foot = places[f"{end}_foot"] + along * above
            places[f"{end}_hip"] = foot.lerp(above, up)
        radii, reach = constant([(part.radius, part.change) for part in PARTS], moves).T
        return places, radii + reach * growth

    @torch.no_grad()
    def landmarks(self, species: Tensor) -> Landmarks:
        places, _ = self.measure(species)
        return Landmarks(*(places[name] for name in Landmarks._fields))

    def forward(self, points: Tensor, species: Tensor, detail: Tensor, legs: Tensor) -> Tensor:
        """Signed distance [P], positive inside, with the learned `detail` [P] added."""
        places, radii = self.measure(species)
        starts = torch.stack([places[part.start] for part in PARTS])
        ends = torch.stack([places[part.end] for part in PARTS])
        parts = radii - segment_distance(mirrored(points), starts, ends)
        parts = parts.masked_fill(~F.pad(legs, (len(PARTS) - 2, 0), value=True), ABSENT)
        wear = radii.detach() - constant([part.thinnest for part in PARTS], radii)
        return (parts + wear * F.elu(detail[:, None] / wear)).amax(1)
