"""Moving a pose so that its joints reach given places in the picture, by damped least squares.

Places are x (right) and y (up) on the plane through the origin that faces the camera, in the model's units.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.reconstruction.geometry.rendering import CAMERA_DISTANCE, Pose
from tasks.reconstruction.geometry.skeleton import LEG_BONES, SPINE_BONES, Skeleton, rotation_matrices
from tasks.vision.devices import constant

BODY_POINTS = ((0, 0, 0), (0, 0.7, 0), (0, -0.4, 0), (0.5, 0, 0), (-0.5, 0, 0))  # from the root: they show its turn
PLACE_ERROR = 0.05  # how far a wanted place is thought to be off
BODY_ERROR = (0.1, 0.1, 0.3, 0.06, 0.1, 0.06)  # and the position and view
JOINT_ERROR = 0.5  # and each joint, as a share of its limit


def handles(skeleton: Skeleton, pose: Pose) -> Tensor:
    """The points [N, M, 3] by which a pose is moved, in the view frame: each bone's end, and then BODY_POINTS."""
    return _handles(skeleton, pose, skeleton.transforms(pose.joints))


def _handles(skeleton: Skeleton, pose: Pose, transforms: Tensor) -> Tensor:
    body = skeleton.starts[0] + constant(BODY_POINTS, transforms)
    return pose.to_view(torch.cat([_carried(skeleton.ends, transforms), body.expand(len(pose), -1, -1)], 1))


def _carried(points: Tensor, transforms: Tensor) -> Tensor:
    return (transforms @ F.pad(points, (0, 1), value=1)[..., None])[..., 0]


def places(points: Tensor) -> Tensor:
    """Where points [..., 3] of the view frame appear [..., 2]."""
    return points[..., :2] * CAMERA_DISTANCE / (CAMERA_DISTANCE - points[..., 2:])


def twins(bones: int) -> list[int]:
    """For each handle, that of the leg on the other side. One that is on no leg has itself."""
    legs = range(2 * SPINE_BONES, bones)
    sides = [bone + (-LEG_BONES if (bone - legs.start) // LEG_BONES % 2 else LEG_BONES) for bone in legs]
    return [*range(legs.start), *sides, *range(bones, bones + len(BODY_POINTS))]


def nudged(skeleton: Skeleton, pose: Pose, shifts: Tensor, limits: Tensor, legs_only: bool = False) -> Pose:
    """The nearest pose whose handles have moved by about `shifts` [N, M, 2]. It is linear in them."""
    with torch.no_grad():
        doubt = torch.cat([constant(BODY_ERROR, shifts), JOINT_ERROR * limits.flatten()])
        if legs_only:
            doubt[: len(BODY_ERROR) + 6 * SPINE_BONES] = 0
        slopes = jacobian(skeleton, pose) * doubt
        noise = PLACE_ERROR**2 * torch.eye(slopes.shape[1], device=slopes.device)
        gains = doubt[:, None] * torch.linalg.solve_ex(slopes @ slopes.mT + noise, slopes)[0].mT
    change = (gains @ shifts.flatten(1)[..., None]).view(len(pose), -1, 3)
    joints = (pose.joints + change[:, 2:]).clamp(-limits, limits)
    return replace(pose, position=pose.position + change[:, 0], view=pose.view + change[:, 1], joints=joints)


def jacobian(skeleton: Skeleton, pose: Pose) -> Tensor:
    """[N, 2M, 6 + 3J]: how the handles' places change with the position, the view and the joints."""
    transforms, view = skeleton.transforms(pose.joints), rotation_matrices(pose.view)[:, None]
    points = _handles(skeleton, pose, transforms)
    # The whole body turns as one more bone does, which comes before the others.
    angles = torch.cat([pose.view[:, None], pose.joints], 1)
    turned = torch.cat([view, view @ transforms[..., :3]], 1)
    pivots = torch.cat([pose.position[:, None], pose.to_view(_carried(skeleton.starts, transforms))], 1)
    parents = turned @ rotation_matrices(angles).mT
    about_x = parents[..., 0] * angles[..., 2:].cos() + parents[..., 1] * angles[..., 2:].sin()
    axes = torch.stack([about_x, turned[..., 1], parents[..., 2]], 2)  # [N, 1 + J, 3, xyz]

    levers = (points[:, :, None] - pivots[:, None]) * _moved_by(skeleton.parents)[..., None]
    moves = torch.linalg.cross(axes[:, None], levers[:, :, :, None]).flatten(2, 3)
    moves = torch.cat([torch.eye(3, device=moves.device).expand(*points.shape[:2], 3, 3), moves], 2)
    depth = (CAMERA_DISTANCE - points[..., 2:])[:, :, None]
    on_plane = (moves[..., :2] + points[:, :, None, :2] * moves[..., 2:] / depth) * CAMERA_DISTANCE / depth
    return on_plane.mT.flatten(1, 2)


def _moved_by(parents: Tensor) -> Tensor:
    """[M, 1 + J]: 1 where a handle moves with the body, or with a bone."""
    bones = torch.arange(len(parents), device=parents.device)
    steps = ((parents[:, None] == bones) | (bones[:, None] == bones)).float()
    chains = torch.linalg.matrix_power(steps, SPINE_BONES + LEG_BONES).clamp(max=1)
    return F.pad(F.pad(chains, (0, 0, 0, len(BODY_POINTS))), (1, 0), value=1)
