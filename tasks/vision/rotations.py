"""Rotations in 3D. Matrices act on column vectors; any leading dimensions are batch dimensions."""

import torch
import torch.nn.functional as F
from torch import Tensor

PARALLEL_SINE = 1e-6  # below this, the cross product of two unit vectors is rounding noise
MIN_VARIANCE = 1e-12  # keeps the scale finite when all points coincide


def axis_angle_to_matrix(axis_angle: Tensor) -> Tensor:
    """(..., 3) radians -> (..., 3, 3), with a finite gradient at zero."""
    x, y, z = axis_angle.unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    turns = axis_angle.norm(dim=-1)[..., None, None] / torch.pi
    identity = torch.eye(3, dtype=x.dtype, device=x.device)
    # Rodrigues' formula, with sin(a) / a and (1 - cos a) / a^2 written through sinc.
    return identity + turns.sinc() * cross + 0.5 * (turns / 2).sinc().square() * (cross @ cross)


def matrix_to_quaternion(matrix: Tensor) -> Tensor:
    """(..., 3, 3) -> unit (x, y, z, w) with w >= 0, the order that glTF uses."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = matrix.flatten(-2).unbind(-1)
    # Each row is the quaternion times one of its components. The largest is the most accurate.
    rows = [
        [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
        [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
        [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
        [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
    ]
    candidates = torch.stack([torch.stack(row, -1) for row in rows], -2)
    best = candidates.diagonal(dim1=-2, dim2=-1).argmax(-1)
    quaternion = F.normalize(candidates.take_along_dim(best[..., None, None], -2)[..., 0, :], dim=-1)
    return torch.where(quaternion[..., 3:] < 0, -quaternion, quaternion)


def continuous(quaternions: Tensor) -> Tensor:
    """Of q and -q in a sequence (T, ..., 4), take the one nearer the previous, so that blends go the short way."""
    flips = ((quaternions[1:] * quaternions[:-1]).sum(-1, keepdim=True) < 0).cumsum(0) % 2
    return torch.cat([quaternions[:1], quaternions[1:] * (1 - 2 * flips)])


def quaternion_to_matrix(quaternion: Tensor) -> Tensor:
    """(x, y, z, w) of any length above zero -> (..., 3, 3)."""
    vector, scalar = quaternion.split([3, 1], -1)
    return axis_angle_to_matrix(
        2 * torch.atan2(vector.norm(dim=-1, keepdim=True), scalar) * F.normalize(vector, dim=-1)
    )


def matrix_to_axis_angle(matrix: Tensor) -> Tensor:
    """(..., 3, 3) -> (..., 3), with an angle of at most pi."""
    vector, scalar = matrix_to_quaternion(matrix).split([3, 1], -1)
    half_angle = torch.atan2(vector.norm(dim=-1, keepdim=True), scalar)
    return 2 * vector / (half_angle / torch.pi).sinc()


def matrix_to_6d(matrix: Tensor) -> Tensor:
    """The first two columns, one after the other: a form without jumps, for networks to predict."""
    return matrix[..., :2].mT.flatten(-2)


def matrix_from_6d(columns: Tensor) -> Tensor:
    """(..., 6) -> (..., 3, 3), by Gram-Schmidt."""
    first, second = columns.split(3, -1)
    x = F.normalize(first, dim=-1)
    y = F.normalize(second - (x * second).sum(-1, keepdim=True) * x, dim=-1)
    return torch.stack([x, y, torch.linalg.cross(x, y)], -1)


def euler_to_matrix(angles: Tensor, order: str) -> Tensor:
    """Radians (..., len(order)) -> (..., 3, 3). Order "zyx" gives Rz @ Ry @ Rx."""
    axes = torch.eye(3, dtype=angles.dtype, device=angles.device)
    matrix = axes.expand(*angles.shape[:-1], 3, 3)
    for angle, name in zip(angles.unbind(-1), order, strict=True):
        matrix = matrix @ axis_angle_to_matrix(angle[..., None] * axes["xyz".index(name)])
    return matrix


def matrix_to_euler_zyx(matrix: Tensor) -> Tensor:
    """The inverse of `euler_to_matrix(angles, "zyx")`, also in gimbal lock."""
    z = torch.atan2(matrix[..., 1, 0], matrix[..., 0, 0])
    rest = euler_to_matrix(-z[..., None], "z") @ matrix  # Ry @ Rx
    y = torch.atan2(-rest[..., 2, 0], rest[..., 0, 0])
    x = torch.atan2(-rest[..., 1, 2], rest[..., 1, 1])
    return torch.stack([z, y, x], -1)


def rotation_between(source: Tensor, target: Tensor) -> Tensor:
    """The shortest rotation that turns direction `source` (..., 3) into direction `target`."""
    source, target = torch.broadcast_tensors(F.normalize(source, dim=-1), F.normalize(target, dim=-1))
    axis = torch.linalg.cross(source, target)
    sine = axis.norm(dim=-1, keepdim=True)
    angle = torch.atan2(sine, (source * target).sum(-1, keepdim=True))
    # Between opposite directions, any perpendicular axis will do.
    least_aligned = F.one_hot(source.abs().argmin(-1), 3).to(source.dtype)
    axis = torch.where(sine > PARALLEL_SINE, axis, torch.linalg.cross(source, least_aligned))
    return axis_angle_to_matrix(F.normalize(axis, dim=-1) * angle)


def procrustes_align(points: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """Rotate, scale and move `points` (..., N, 3) onto `target` by least squares, never mirroring.

    `weights` (..., N) says how much each point counts.
    """
    weights = torch.ones_like(points[..., 0]) if weights is None else weights.to(points.dtype)
    weights = F.normalize(weights, p=1, dim=-1)[..., None]
    centred = points - (weights * points).sum(-2, keepdim=True)
    target_centre = (weights * target).sum(-2, keepdim=True)
    u, singular, vh = torch.linalg.svd((weights * centred).mT @ (target - target_centre))
    signs = torch.ones_like(singular)
    signs[..., 2] = torch.linalg.det(u @ vh).sign()  # a mirror image is undone along the least certain axis
    variance = (weights * centred.square()).sum((-2, -1)).clamp(min=MIN_VARIANCE)
    scale = (singular * signs).sum(-1) / variance
    scaled = scale[..., None, None] * centred
    return scaled @ (u * signs[..., None, :]) @ vh + target_centre
