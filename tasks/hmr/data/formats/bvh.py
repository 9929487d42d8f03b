"""BVH motion capture: reading a clip as poses of the body, and writing one."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from common import UserError
from tasks.hmr.data.formats.rigs import match_bones
from tasks.hmr.geometry.joints import PARENTS, SKELETON
from tasks.hmr.geometry.retarget import Motion, retarget
from tasks.vision.rotations import euler_to_matrix, matrix_to_euler_zyx
from tasks.vision.text import parse_numbers, read_lines, split_fields

log = logging.getLogger("quartet")

FRAMES_PER_SECOND = 10  # faster clips are thinned out: their neighbouring frames are near copies
UPRIGHT = 0.5  # the cosine of the most that a pelvis can tilt and not be lying down
CHANNELS = {axis + kind for axis in "xyz" for kind in ("position", "rotation", "scale")}


@dataclass
class Bone:
    name: str
    parent: int
    offset: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    axes: str = ""  # of its rotation channels, in their order
    columns: list[int] = field(default_factory=list)  # where a frame holds their angles
    position_columns: dict[int, int] = field(default_factory=dict)  # the same for its position, by axis


def read_bvh(path: Path, rest_joints: np.ndarray, rate: float = FRAMES_PER_SECOND) -> np.ndarray:
    """The clip as rotations (frames, 24, 3, 3) of a body with these rest joints, y up. NaN values stay NaN.

    A faster clip is thinned out to about `rate` frames a second.
    """
    lines = read_lines(path)
    bones, width = _read_hierarchy(path, lines)
    frames = _read_motion(path, lines, width, [column for bone in bones for column in bone.columns], rate)
    try:
        matches = match_bones([bone.name for bone in bones], [bone.parent for bone in bones])
        poses = retarget(_play(bones, frames, matches), rest_joints)
    except (LookupError, ValueError) as error:
        raise UserError(
            f"{path} is not a human skeleton that can be matched: {error}. "
            "Export it on a common rig, such as Mixamo's, with a T-pose as the rest pose."
        ) from None
    if sum(bone.parent < 0 for bone in bones) > 1:
        log.warning(f"{path} has several ROOTs, and only one person is read. Export a clip for each.")
    if len(poses) > FRAMES_PER_SECOND and np.nanmax(poses[:, 0, 1, 1]) < UPRIGHT:
        log.warning(f"{path}: the person lies down in every frame. If that is wrong, export the clip with y up.")
    return poses.astype(np.float32)


def _play(bones: list[Bone], frames: np.ndarray, matches: list[int]) -> Motion:
    """Forward kinematics: how the matched bones are turned, and where they are, in each frame."""
    # One more slot at the end is the world, which a root's parent of -1 points to.
    turns = np.tile(np.eye(3), (len(frames), len(bones) + 1, 1, 1))
    joints = np.zeros((len(frames), len(bones) + 1, 3))
    rest = np.zeros((len(bones) + 1, 3))
    for index, bone in enumerate(bones):
        local = euler_to_matrix(torch.from_numpy(np.radians(frames[:, bone.columns])), bone.axes).numpy()
        offsets = _offsets(bone, frames)
        turns[:, index] = turns[:, bone.parent] @ local if bone.parent >= 0 else local
        joints[:, index] = joints[:, bone.parent] + (turns[:, bone.parent] @ offsets[..., None])[..., 0]
        is_moved = bone.parent >= 0 and bone.position_columns
        rest[index] = rest[bone.parent] + (np.median(np.nan_to_num(offsets), 0) if is_moved else bone.offset)

    children = [[child for child, bone in enumerate(bones) if bone.parent == match] for match in matches]
    ends = [own[0] if len(own) == 1 else match for match, own in zip(matches, children, strict=True)]
    return Motion(matches, turns[:, matches], joints[:, matches], joints[:, ends], rest[matches])


def _offsets(bone: Bone, frames: np.ndarray) -> np.ndarray:
    """(N, 3) from the parent. Position channels take the OFFSET's place, or in some exporters add to it."""
    offsets = np.tile(bone.offset, (len(frames), 1))
    if bone.position_columns:
        axes = list(bone.position_columns)
        positions = frames[:, list(bone.position_columns.values())]
        usual = np.linalg.norm(np.median(np.nan_to_num(positions), 0))
        adds = usual < 0.5 * np.linalg.norm(offsets[0, axes])
        offsets[:, axes] = positions + adds * offsets[:, axes]
    return offsets


def _read_hierarchy(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[list[Bone], int]:
    """Read up to MOTION. Returns the bones, parents first, and the number of values in a frame."""
    bones: list[Bone] = []
    open_bones, width = [-1], 0
    for number, line in lines:
        where = f"{path}, line {number}"
        for keyword, *values in filter(None, map(split_fields, re.split(r"([{}])", line))):
            keyword = keyword.upper()
            if keyword == "MOTION" and bones and len(open_bones) == 1:
                return bones, width
            if keyword in ("ROOT", "JOINT", "END"):
                bones.append(Bone(" ".join(values), open_bones[-1]))
            elif keyword == "{" and bones:
                open_bones.append(len(bones) - 1)
            elif keyword == "}" and len(open_bones) > 1:
                open_bones.pop()
            elif keyword == "OFFSET" and bones and len(values) == 3:
                bones[-1].offset = parse_numbers(values, where)
            elif keyword == "CHANNELS" and bones and CHANNELS.issuperset(map(str.lower, values[1:])):
                for channel in map(str.lower, values[1:]):
                    if channel.endswith("rotation"):
                        bones[-1].axes += channel[0]
                        bones[-1].columns.append(width)
                    elif channel.endswith("position"):
                        bones[-1].position_columns["xyz".index(channel[0])] = width
                    width += 1
            elif keyword != "HIERARCHY":
                raise UserError(f"{where}: {line[:40]!r} does not fit here in a BVH hierarchy. Check the braces too.")
    raise UserError(f"{path} has no MOTION section: it is cut short or not a BVH file.")


def _read_motion(
    path: Path, lines: Iterator[tuple[int, str]], width: int, angle_columns: list[int], rate: float
) -> np.ndarray:
    """The frames (N, width), at about `rate` a second."""
    header: dict[str, float] = {}
    rows = []
    for number, line in lines:
        where = f"{path}, line {number}"
        if match := re.fullmatch(r"(frames|frame\W*time)\s*:?(.*)", line, re.IGNORECASE):
            values = parse_numbers(split_fields(match[2]), where)
            if len(values) != 1 or not 0 <= values[0] < np.inf:
                raise UserError(f"{where}: {match[1]} must be one number, with a point for decimals.")
            header["count" if match[1].lower() == "frames" else "seconds"] = values[0]
        else:
            rows.append(parse_numbers(split_fields(line), where))
            if len(rows[-1]) != width:
                raise UserError(f"{where}: {len(rows[-1])} values, but the hierarchy has {width} channels.")
    if not rows or len(rows) < header.get("count", 0):
        raise UserError(f"{path} is cut short: it holds {len(rows)} of {header.get('count', 0):.0f} frames.")
    frames = np.array(rows)
    zero_shares = np.mean(frames[:2, angle_columns] == 0, 1) if angle_columns else [0]
    if len(zero_shares) > 1 and zero_shares[0] > max(0.75, zero_shares[1] + 0.1):
        frames = frames[1:]  # the rest pose, which a converter put in front
    stride = round(1 / rate / (header.get("seconds") or 1))
    return frames[:: max(1, stride)]


def write_bvh(
    path: Path,
    rotations: np.ndarray,
    rest_joints: np.ndarray,
    positions: np.ndarray | None = None,
    rate: float = FRAMES_PER_SECOND,
) -> None:
    """Write poses (frames, 24, 3, 3) as a clip on the body's own skeleton, in centimetres.

    `positions` (frames, 3) are those of the pelvis, in metres, and `rate` is in frames a second.
    """
    order: list[int] = []

    def describe(joint: int) -> list[str]:
        order.append(joint)
        offset = 100 * (rest_joints[joint] - rest_joints[max(PARENTS[joint], 0)])
        channels = "3" if joint else "6 Xposition Yposition Zposition"
        inside = ["OFFSET {:.4f} {:.4f} {:.4f}".format(*offset), f"CHANNELS {channels} Zrotation Yrotation Xrotation"]
        children = [line for child, parent in enumerate(PARENTS) if parent == joint for line in describe(child)]
        inside += children or ["End Site", "{", "\tOFFSET 0 0 0", "}"]
        return [f"{'JOINT' if joint else 'ROOT'} {SKELETON[joint]}", "{", *(f"\t{line}" for line in inside), "}"]

    header = ["HIERARCHY", *describe(0), "MOTION", f"Frames: {len(rotations)}", f"Frame Time: {1 / rate:.8g}"]
    angles = matrix_to_euler_zyx(torch.from_numpy(rotations[:, order])).rad2deg().flatten(1).numpy()
    path.parent.mkdir(parents=True, exist_ok=True)
    places = np.zeros((len(angles), 3)) if positions is None else 100 * positions
    np.savetxt(path, np.hstack([places, angles]), "%.2f", header="\n".join(header), comments="")
