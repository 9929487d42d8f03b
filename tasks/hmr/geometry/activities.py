"""Generated poses beyond the everyday ones: sitting, squatting, kneeling, lying, climbing, jumping and sport.

An activity is a way to hold the trunk, a shape for each leg, and some gestures. All ranges are in degrees, and
`Angles` in poses.py says what each angle turns.
"""

import math
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from tasks.hmr.geometry.poses import GESTURES, Angles, Ranges, articulate, draw_angles, generate_poses, mirror_rotations

Stock = Literal["everyday", "varied"]
VARIED_POSES = 8192
ACTIVE = 0.5  # share of the varied poses that are of an activity; the others are everyday ones
SAME_GESTURE = 0.5  # share of the poses whose arms are made to do the same

LEGS: dict[str, Ranges] = {
    #            hip, spread, turn_out, knee, toes
    "straight": [(-8, 18), (-3, 15), (-10, 10), (0, 22), (-5, 15)],
    "trailing": [(-25, 10), (0, 18), (-10, 10), (5, 100), (0, 40)],
    "leading": [(40, 95), (0, 28), (-10, 10), (25, 100), (-10, 15)],
    "kicking": [(45, 110), (0, 35), (-10, 15), (0, 40), (10, 45)],
    "sideways": [(0, 45), (25, 65), (-20, 10), (0, 55), (0, 30)],
    "braced": [(25, 75), (10, 35), (-10, 10), (20, 70), (-12, 0)],
    "squatting": [(100, 132), (8, 42), (-15, 5), (120, 150), (-18, 0)],
    "tucked": [(85, 128), (0, 25), (-10, 10), (80, 140), (5, 35)],
    "seated": [(58, 90), (-4, 26), (-15, 10), (55, 110), (0, 22)],
    "over_knee": [(85, 100), (-24, -10), (10, 30), (55, 95), (10, 30)],
    "folded": [(80, 100), (35, 52), (35, 55), (115, 145), (20, 45)],
    "stretched": [(62, 80), (0, 28), (-10, 10), (0, 28), (5, 35)],
    "kneeling": [(0, 28), (0, 15), (-10, 5), (88, 112), (35, 70)],
    "on_heel": [(60, 82), (0, 20), (-10, 0), (142, 155), (65, 85)],
    "square": [(78, 105), (0, 20), (-10, 5), (80, 110), (5, 35)],
    "astride": [(45, 95), (8, 35), (-15, 5), (40, 115), (0, 25)],
    "stepping_up": [(60, 115), (15, 55), (-10, 15), (75, 130), (0, 25)],
    "relaxed": [(0, 50), (-3, 20), (-10, 20), (0, 85), (15, 45)],
    "curled": [(20, 90), (-6, 8), (-10, 5), (20, 115), (15, 45)],
}
ARMS: dict[str, Ranges] = {name: ranges for name, (_, ranges) in GESTURES.items()} | {
    #            flexion, lift, twist, elbow
    "overhead": [(130, 172), (5, 40), (-60, 0), (0, 65)],
    "propped": [(-55, -20), (10, 35), (-30, 30), (0, 40)],
    "pushing": [(55, 100), (0, 22), (-45, 0), (0, 45)],
    "throwing": [(-20, 20), (70, 112), (45, 95), (55, 115)],
    "across": [(40, 95), (-28, 0), (-70, -20), (15, 100)],
    "on_head": [(115, 150), (25, 55), (-60, -25), (112, 142)],
}
TRUNKS: dict[str, Ranges] = {
    #           tilt, roll, spin, bend, lean, wring
    "upright": [(-5, 12), (-4, 4), (0, 0), (-8, 25), (-10, 10), (-20, 20)],
    "slumped": [(-28, -5), (-4, 4), (0, 0), (0, 50), (-12, 12), (-22, 22)],
    "forwards": [(8, 35), (-6, 6), (0, 0), (0, 40), (-12, 12), (-25, 25)],
    "doubled": [(45, 75), (-5, 5), (0, 0), (15, 50), (-10, 10), (-20, 20)],
    "athletic": [(-10, 30), (-20, 20), (0, 0), (-18, 30), (-25, 25), (-45, 45)],
    "airborne": [(-30, 45), (-35, 35), (0, 0), (-20, 45), (-22, 22), (-35, 35)],
    "vaulting": [(5, 60), (25, 75), (-25, 25), (5, 45), (-25, 10), (-35, 35)],
    "reclined": [(-65, -35), (-6, 6), (-15, 15), (10, 45), (-10, 10), (-15, 15)],
    "on_back": [(-95, -80), (-5, 5), (-20, 20), (-5, 20), (-12, 12), (-12, 12)],
    "on_side": [(-92, -75), (-4, 4), (65, 110), (0, 30), (-15, 15), (-20, 20)],
    "level": [(70, 92), (-5, 5), (-12, 12), (-30, 10), (-10, 10), (-15, 15)],
    "inverted": [(150, 195), (-40, 40), (0, 0), (-25, 10), (-12, 12), (-15, 15)],
}


class Activity(NamedTuple):
    weight: float  # how common it is
    trunk: str
    legs: str  # the left one's shape and the right one's; half of the poses are mirrored
    arms: str  # each arm takes one of these


ACTIVITIES = {
    "sit": Activity(9, "slumped", "seated seated", "hang hold hold reach on_head"),
    "sit forwards": Activity(4, "forwards", "square square", "hold reach"),
    "cross the legs": Activity(3, "slumped", "over_knee seated", "hang hold"),
    "sit cross-legged": Activity(3, "slumped", "folded folded", "hang hold reach"),
    "sit on the ground": Activity(2, "slumped", "stretched stretched", "propped hold reach"),
    "sit with a knee up": Activity(2, "slumped", "tucked stretched", "propped hold reach"),
    "hug the knees": Activity(2, "slumped", "tucked tucked", "propped reach across"),
    "ride": Activity(5, "forwards", "astride astride", "pushing reach hold"),
    "squat": Activity(8, "forwards", "squatting squatting", "hang hold reach reach pushing"),
    "kneel": Activity(2, "upright", "kneeling kneeling", "hang hold reach"),
    "kneel on one knee": Activity(3, "upright", "square kneeling", "hang hold reach"),
    "sit on the heels": Activity(2, "upright", "on_heel on_heel", "hang hold reach"),
    "crawl": Activity(2, "level", "square square", "pushing"),
    "pick up": Activity(3, "doubled", "astride astride", "pushing reach hold"),
    "recline": Activity(2, "reclined", "relaxed relaxed", "hang hold propped on_head"),
    "lie on the back": Activity(3, "on_back", "relaxed relaxed", "hang hold spread on_head"),
    "lie on the side": Activity(3, "on_side", "curled curled", "hold reach raise"),
    "lie on the front, swim or dive": Activity(3, "level", "straight trailing", "hang pushing overhead on_head"),
    "climb": Activity(3, "upright", "stepping_up straight", "overhead raise throwing reach"),
    "scramble": Activity(2, "forwards", "stepping_up astride", "overhead raise pushing"),
    "jump": Activity(3, "airborne", "tucked tucked", "spread raise reach hang"),
    "leap": Activity(3, "airborne", "leading trailing", "spread overhead reach propped"),
    "vault": Activity(3, "vaulting", "tucked kicking", "spread pushing reach"),
    "stand on the hands": Activity(1, "inverted", "relaxed sideways", "overhead"),
    "run or lunge": Activity(6, "athletic", "leading trailing", "hold hold propped reach spread throwing"),
    "kick": Activity(2, "athletic", "kicking straight", "spread hold propped"),
    "step aside": Activity(3, "athletic", "sideways braced", "spread reach hold across"),
    "ski, surf or stand ready": Activity(6, "forwards", "braced braced", "hang hold spread reach"),
    "throw or serve": Activity(4, "athletic", "straight trailing", "throwing overhead spread reach"),
    "swing a bat": Activity(4, "athletic", "braced straight", "across reach hold throwing"),
}


def activity_poses(names: list[str], rng: np.random.Generator) -> np.ndarray:
    """Rotations (len(names), 24, 3, 3) with y up: a pose of each of these activities."""
    trunks, legs, arms = [], [], []
    for name in names:
        activity = ACTIVITIES[name]
        left, right = rng.choice(activity.arms.split(), 2)
        trunks.append([TRUNKS[activity.trunk]] * 2)
        legs.append([LEGS[shape] for shape in activity.legs.split()])
        arms.append([ARMS[left], ARMS[left if rng.random() < SAME_GESTURE else right]])

    def draw(ranges: list[list[Ranges]]) -> np.ndarray:
        return draw_angles(np.array(ranges).swapaxes(0, 1), rng)

    tilt, roll, spin, bend, lean, wring = draw(trunks)[:, 0]
    hip, spread, turn_out, knee, toes = draw(legs)
    flexion, lift, twist, elbow = draw(arms)
    angles = Angles(tilt, bend, hip, spread, knee, flexion, lift, twist, elbow)
    poses = articulate(angles._replace(turn_out=turn_out, toes=toes, roll=roll, spin=spin, lean=lean, wring=wring), rng)
    return np.where(rng.random((len(names), 1, 1, 1)) < 0.5, mirror_rotations(poses), poses)


def generate_varied_poses(count: int, rng: np.random.Generator) -> np.ndarray:
    """Rotations (count, 24, 3, 3) in random order: everyday poses, and those of the activities."""
    weights = np.array([activity.weight for activity in ACTIVITIES.values()])
    names = rng.choice(list(ACTIVITIES), math.ceil(ACTIVE * count), p=weights / weights.sum()).tolist()
    return rng.permutation(np.concatenate([generate_poses(count - len(names), rng), activity_poses(names, rng)]))


@cache
def varied_poses() -> np.ndarray:
    """A fixed stock of them."""
    return generate_varied_poses(VARIED_POSES, np.random.default_rng(1))
