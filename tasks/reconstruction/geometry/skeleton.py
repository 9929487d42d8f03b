"""A skeleton fitted to a rest mesh, and linear blend skinning. y is up, z runs along the body, x = 0 mirrors it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.vision.devices import constant, on_cpu

SPINE_BONES = 4  # from the root to each end of the body
LEG_BONES = 3
SPINE_RADIUS = 0.25  # skin this near the spine is the trunk's, even where a thigh bone passes closer
SKIN_SOFTNESS = 0.07
BONES_PER_VERTEX = 4  # what glTF viewers support
EXTREME_SOFTNESS = 0.08  # vertices this near to the farthest one share in its place
WIDEST_SOFTNESS = 0.15  # the same for the widest part of the body
TRUNK_DEPTH = 0.5  # below the root; lower vertices are on a leg, and cannot be the head or the tail
LEG_HEIGHT = 0.6  # the share of the way from the ground to the root in which there are only legs
FOOT_CLEARANCE = (0.1, 0.2)  # a foot's least distance from the mirror plane, and from the middle of all legs

# A body plan's two chains from the root, each bone with the distance within which it holds the skin.
PLAN_BONES = {"chest": 0.25, "neck_0": 0.15, "neck_1": 0.1, "head": 0.15, "pelvis": 0.25}
PLAN_BONES |= {f"tail_{i}": 0.0 for i in range(SPINE_BONES - 1)}
FAR = 100.0  # from all skin, as the bones of absent legs are


class Landmarks(NamedTuple):
    """Places [3] in a body plan. Those of the legs are on the side x > 0."""

    middle: Tensor
    neck_base: Tensor
    neck_bend: Tensor
    skull: Tensor
    muzzle: Tensor
    tail_base: Tensor
    tail_tip: Tensor
    front_hip: Tensor
    front_foot: Tensor
    hind_hip: Tensor
    hind_foot: Tensor


def bone_names(legs: int, body_plan: bool = False) -> list[str]:
    """The bones in order: each chain runs outwards from the trunk."""
    spine = [f"spine_{end}_{i}" for end in ("front", "back") for i in range(SPINE_BONES)]
    spine = list(PLAN_BONES) if body_plan else spine
    limbs = [
        f"leg_{end}_{side}_{i}" for end in ("front", "back") for side in ("left", "right") for i in range(LEG_BONES)
    ]
    return spine + limbs[: legs * LEG_BONES]


def rotation_matrices(angles: Tensor) -> Tensor:
    """[..., 3] radians to [..., 3, 3]: a turn about y, then about x, then about z."""
    (cx, cy, cz), (sx, sy, sz) = angles.cos().unbind(-1), angles.sin().unbind(-1)
    rows = [
        [cz * cy - sz * sx * sy, -sz * cx, cz * sy + sz * sx * cy],
        [sz * cy + cz * sx * sy, cz * cx, sz * sy - cz * sx * cy],
        [-cx * sy, sx, cx * cy],
    ]
    return torch.stack([entry for row in rows for entry in row], -1).unflatten(-1, (3, 3))


def segment_distance(points: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Distances [P, S] from points to segments."""
    run = ends - starts
    length = run.square().sum(1).clamp(min=1e-8)
    if not on_cpu(points):  # the products below are quick on a CPU, but cancel badly in a GPU's 10 bits (--tf32)
        offsets = points[:, None] - starts
        share = ((offsets * run).sum(2) / length).clamp(0, 1)
        return (offsets - share[..., None] * run).square().sum(2).clamp(min=1e-8).sqrt()
    along = points @ run.T - (starts * run).sum(1)
    share = (along / length).clamp(0, 1)
    to_start = points.square().sum(1, keepdim=True) - 2 * points @ starts.T + starts.square().sum(1)
    return (to_start - share * (2 * along - share * length)).clamp(min=1e-8).sqrt()


@dataclass
class Skeleton:
    """J bones in the rest pose. Each turns about its start, in the body's axes."""

    starts: Tensor  # [J, 3]
    ends: Tensor  # [J, 3]
    parents: Tensor  # [J]; -1 for the root
    weights: Tensor  # [V, J]
    # bool [2], in a body plan: whether the species has its front pair of legs, and its hind pair
    legs: Tensor | None = field(default=None, kw_only=True)

    @property
    def names(self) -> list[str]:
        return bone_names(4, body_plan=self.legs is not None)[: len(self.parents)]

    @property
    def present(self) -> list[int]:
        """The bones that the species has. Those of absent legs hold no skin."""
        pairs = [True, True] if self.legs is None else self.legs.tolist()
        has = [True] * 2 * SPINE_BONES + [pair for pair in pairs for _ in range(2 * LEG_BONES)]
        return [bone for bone in range(len(self.parents)) if has[bone]]

    def leg_joints(self, angles: Tensor) -> Tensor:
        """The ends [N, front or back, left or right, LEG_BONES, 3] of the leg bones, on a trunk at rest."""
        rotation, pivot = self.rotations(angles)[:, 2 * SPINE_BONES :], self.starts[2 * SPINE_BONES :, :, None]
        posed = _compose_chains(torch.cat([rotation, pivot - rotation @ pivot], -1), LEG_BONES)
        ends = posed @ F.pad(self.ends[2 * SPINE_BONES :], (0, 1), value=1)[..., None]
        return ends.view(len(angles), 2, 2, LEG_BONES, 3)

    def rotations(self, angles: Tensor) -> Tensor:
        """Joint angles [N, J, 3] to each bone's turn [N, J, 3, 3] against its parent, in the body's axes."""
        return rotation_matrices(angles)

    def carriers(self, spine: Tensor, hips: Tensor) -> Tensor:
        """Of the spine's transforms [N, S, 3, 4], those of the bones `hips`, which the legs move with."""
        return spine.index_select(1, hips)

    def transforms(self, angles: Tensor) -> Tensor:
        """Joint angles [N, J, 3] to each bone's posed-from-rest transform [N, J, 3, 4]."""
        rotation = self.rotations(angles)
        pivot = self.starts[..., None]
        local = torch.cat([rotation, pivot - rotation @ pivot], -1)
        posed = _compose_chains(local[:, : 2 * SPINE_BONES], SPINE_BONES)
        if len(self.parents) == 2 * SPINE_BONES:
            return posed
        legs = _compose_chains(local[:, 2 * SPINE_BONES :], LEG_BONES)
        hips = self.parents[2 * SPINE_BONES :: LEG_BONES].repeat_interleave(LEG_BONES)
        return torch.cat([posed, _compose(self.carriers(posed, hips), legs)], 1)

    def skin(self, vertices: Tensor, transforms: Tensor) -> Tensor:
        """Move rest vertices [N, V, 3] by the blend of their bones' transforms [N, J, 3, 4]."""
        blended = (transforms.flatten(2).mT @ self.weights.T).unflatten(1, (3, 4))  # vertices last: long rows are fast
        return (blended * F.pad(vertices.mT, (0, 0, 0, 1), value=1)[:, None]).sum(2).mT


@torch.no_grad()
def fit_skeleton(vertices: Tensor, legs: int, feet: Tensor | None = None) -> Skeleton:
    """Place the bones in a mirror-symmetric mesh. `feet` [2, 3] are the front and back one at x > 0, if known.

    Extremes are taken softly, so the bones hold still while the mesh is rebuilt, and a missing leg is no error.
    """
    x, y, z = vertices.T
    on_plane = constant([0.0, 1.0, 1.0], vertices)

    def extreme(score: Tensor) -> Tensor:
        return (score / EXTREME_SOFTNESS).softmax(0) @ vertices

    root = (x.abs() / WIDEST_SOFTNESS).softmax(0) @ vertices * on_plane  # the trunk is where the body is widest
    below_trunk = (root[1] - TRUNK_DEPTH - y).clamp(min=0)
    chains = [chain(root, extreme(end * z - 3 * below_trunk) * on_plane, SPINE_BONES) for end in (1, -1)]
    parents = torch.arange(-1, len(bone_names(legs)) - 1, device=vertices.device)
    parents[SPINE_BONES].fill_(-1)

    if legs:
        if feet is None:
            low = (y < torch.lerp(y.min(), root[1], LEG_HEIGHT)) + 1e-6
            ahead = z - (low * z).sum() / low.sum()
            off_centre = (FOOT_CLEARANCE[0] - x).clamp(min=0)  # a tail hangs near x = 0
            wrong_end = [(FOOT_CLEARANCE[1] - end * ahead).clamp(min=0) for end in (1, -1)]
            feet = torch.stack([extreme(-y - 5 * penalty - 5 * off_centre) for penalty in wrong_end])
        for number, foot in enumerate(feet):
            hip = torch.stack([foot[0], root[1], foot[2]])
            nearest = (chains[number][1:, 2] - foot[2]).abs().argmin()
            for side in (1, -1):
                parents[sum(len(points) - 1 for points in chains)] = number * SPINE_BONES + nearest
                chains.append(chain(hip, foot, LEG_BONES) * constant([side, 1.0, 1.0], vertices))

    starts, ends = torch.cat([points[:-1] for points in chains]), torch.cat([points[1:] for points in chains])
    distance = segment_distance(vertices, starts, ends)
    distance[:, : 2 * SPINE_BONES] -= SPINE_RADIUS
    return Skeleton(starts, ends, parents, _skin_weights(distance))


@torch.no_grad()
def plan_skeleton(vertices: Tensor, places: Landmarks, legs: Tensor, leg_chains: int) -> Skeleton:
    """The bones of a body plan, with `leg_chains` legs of which the species has the pairs `legs` [2]."""
    chains = [
        torch.stack([places.middle, places.neck_base, places.neck_bend, places.skull, places.muzzle]),
        torch.cat([places.middle[None], chain(places.tail_base, places.tail_tip, SPINE_BONES - 1)]),
    ]
    parents = [-1, *range(SPINE_BONES - 1), -1, *range(SPINE_BONES, 2 * SPINE_BONES - 1)]
    pairs = ((0, places.front_hip, places.front_foot), (SPINE_BONES, places.hind_hip, places.hind_foot))
    for carrier, hip, foot in pairs if leg_chains else ():
        for side in (1, -1):
            parents += [carrier, *range(len(parents), len(parents) + LEG_BONES - 1)]
            chains.append(chain(hip, foot, LEG_BONES) * constant([side, 1.0, 1.0], vertices))

    starts, ends = torch.cat([points[:-1] for points in chains]), torch.cat([points[1:] for points in chains])
    reach = torch.cat([constant(list(PLAN_BONES.values()), vertices), -FAR * (~legs).repeat_interleave(2 * LEG_BONES)])
    weights = _skin_weights(segment_distance(vertices, starts, ends) - reach[: len(parents)])
    return Skeleton(starts, ends, constant(parents, vertices, torch.long), weights, legs=legs)


def _skin_weights(distance: Tensor) -> Tensor:
    """Weights [V, J] from the distances [V, J] to the bones."""
    closeness, bones = (-distance / SKIN_SOFTNESS).topk(BONES_PER_VERTEX + 1)
    # Less the first weight that is left out, so that the skin stays smooth where the nearest bones change.
    weights = closeness.softmax(1)
    weights = F.normalize(weights[:, :-1] - weights[:, -1:] + 1e-6, p=1)
    return torch.zeros_like(distance).scatter(1, bones[:, :-1], weights)


def chain(start: Tensor, end: Tensor, bones: int) -> Tensor:
    """The joints [bones + 1, 3] of equal bones in a line."""
    return torch.lerp(start, end, torch.linspace(0, 1, bones + 1, device=start.device)[:, None])


def _compose(outer: Tensor, inner: Tensor) -> Tensor:
    return outer[..., :3] @ inner + F.pad(outer[..., 3:], (3, 0))


def _compose_chains(local: Tensor, length: int) -> Tensor:
    """Accumulate transforms [N, chains x length, 3, 4] along each chain."""
    links = list(local.unflatten(1, (-1, length)).unbind(2))
    for i in range(1, length):
        links[i] = _compose(links[i - 1], links[i])
    return torch.stack(links, 2).flatten(1, 2)
