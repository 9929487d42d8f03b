"""How far a human's joints turn."""

import numpy as np
from torch import Tensor

from tasks.hmr.geometry.joints import SKELETON, side_and_words
from tasks.vision.devices import constant

# Degrees, of the x, y and z of an axis-angle, on the left side. They are wide enough for dancers.
RANGES = {
    "hip": ((-150, 50), (-70, 110), (-50, 110)),
    "knee": ((-8, 160), (-35, 35), (-35, 35)),
    "spine": ((-35, 55), (-30, 30), (-25, 25)),
    "neck": ((-45, 45), (-50, 50), (-30, 30)),
    "head": ((-45, 45), (-45, 45), (-30, 30)),
    "collar": ((-35, 35), (-40, 30), (-30, 45)),
    "shoulder": ((-150, 100), (-140, 75), (-110, 100)),
    "elbow": ((-90, 90), (-160, 5), (-60, 60)),
}
FREE = ((-180, 180),) * 3  # of the wrists, hands, ankles and feet, which move none of COCO's keypoints


def _radians(joint: str) -> np.ndarray:
    """(3, 2): the least and the most about each axis. A mirror reverses the turns about y and z."""
    side, words = side_and_words(joint)
    ranges = np.radians(RANGES.get(words[0], FREE))
    return np.sort(ranges * [[1], [-1], [-1]]) if side == "right" else ranges


LIMITS = np.array([_radians(joint) for joint in SKELETON[1:]])


def excess(axis_angles: Tensor) -> Tensor:
    """The radians by which the 23 body joints (B, 23, 3) are past their limits: 0 within them, negative below."""
    low, high = constant(LIMITS, axis_angles).unbind(-1)
    return axis_angles - axis_angles.clamp(low, high)
