"""Intrinsics and rigid poses, in float64. Camera axes are x right, y down, z forward."""

import numpy as np

SHAPE_TOLERANCE = 0.01  # ScanNet's 1296x968 and its usual 640x480 differ in shape by 0.4%


def pinhole(fx: float, fy: float, cx: float, cy: float, skew: float = 0.0) -> np.ndarray:
    return np.array([[fx, skew, cx], [0, fy, cy], [0, 0, 1]], dtype=np.float64)


def resize_intrinsics(intrinsics: np.ndarray, before: tuple[float, float], after: tuple[float, float]) -> np.ndarray:
    """Intrinsics after resizing between two (height, width): c' = s (c + 0.5) - 0.5."""
    sy, sx = after[0] / before[0], after[1] / before[1]
    return pinhole(sx, sy, (sx - 1) / 2, (sy - 1) / 2) @ intrinsics


def shrunk(size: tuple[int, int], pixels: int) -> tuple[int, int]:
    """The (height, width) of the same shape that has at most about so many pixels."""
    factor = min(1.0, (pixels / (size[0] * size[1])) ** 0.5)
    return round(size[0] * factor), round(size[1] * factor)


def same_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Whether one (height, width) is the other, resized evenly and rounded. If not, it may be a crop."""
    small, large = sorted((first, second), key=sum)
    ratio = (small[0] / small[1]) / (large[0] / large[1])
    return abs(ratio - 1) <= max(SHAPE_TOLERANCE, 1 / min(small))


def rigid(rotation: np.ndarray, translation: np.ndarray | list[float]) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = rotation, translation
    return matrix


def invert(pose: np.ndarray) -> np.ndarray:
    """The inverse of rigid transforms [..., 4, 4]. Unlike a general inverse, it passes NaN through quietly."""
    inverse = pose.copy()
    inverse[..., :3, :3] = pose[..., :3, :3].swapaxes(-1, -2)
    with np.errstate(invalid="ignore"):
        inverse[..., :3, 3:] = -inverse[..., :3, :3] @ pose[..., :3, 3:]
    return inverse


def from_quaternion(w: float, x: float, y: float, z: float) -> np.ndarray:
    """The rotation matrix of a quaternion. That of a zero quaternion is NaN, so that its frame is skipped."""
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]], dtype=np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.eye(3) + 2 * (w * cross + cross @ cross) / (w * w + x * x + y * y + z * z)


def from_euler(x: float, y: float, z: float) -> np.ndarray:
    """Rz Ry Rx, in radians."""
    (cx, cy, cz), (sx, sy, sz) = np.cos([x, y, z]), np.sin([x, y, z])
    about_x, about_y = [[1, 0, 0], [0, cx, -sx], [0, sx, cx]], [[cy, 0, sy], [0, 1, 0], [-sy, 0, cy]]
    return np.array([[cz, -sz, 0], [sz, cz, 0], [0, 0, 1]]) @ about_y @ about_x
