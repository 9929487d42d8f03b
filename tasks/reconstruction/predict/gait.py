"""Keeping left and right legs themselves through a video.

From the side, a frame fits about as well with its legs the other way round. So where two legs meet in the picture, the
encoder tends to let them bounce apart again. Their motion tells better: a leg seldom turns back just where it meets its
twin. The video is cut into stretches between such meetings, and each stretch is given the order of legs that best suits
the meetings, the legs' reach and the encoder's own choice.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.reconstruction.geometry.kinematics import handles, nudged, places, twins
from tasks.reconstruction.geometry.rendering import Pose
from tasks.reconstruction.geometry.skeleton import LEG_BONES, SPINE_BONES, Skeleton

LONGEST_GAP = 2  # frames further apart say nothing of each other
# Lengths are in leg lengths.
LEAST_STRIDE, CLEAR_STRIDE = 0.12, 0.5  # a meeting counts, and counts fully, if the feet part so far on both sides
MEETING = 0.25  # feet that come nearer than this have more likely passed each other than turned back
LINGERING = (0.3, 0.6)  # the shares of a meeting's time, with the feet together, over which it ceases to count
# Costs, against the 1 of turning back at an exact meeting.
REACH_COST = 1.5  # of needing a longer stride than any that the video shows, for each leg length
TRADE_COST = 0.15  # of overruling the encoder for a whole stretch
ROUNDS = 3  # of moving the traded legs back to their places in the picture
MIRROR = (1.0, -1.0, -1.0)  # a joint's angles, on the other side of the body


def swapped_legs(skeleton: Skeleton, pose: Pose, numbers: Sequence[int]) -> Tensor:
    """Bool [N, 2]: where the front and hind legs are the wrong way round, in frames with these rising `numbers`."""
    bones = len(skeleton.parents)
    feet = _legs(places(handles(skeleton, pose))[:, :bones])[:, :, :, -1, 0]
    hips, soles = _legs(skeleton.starts[None])[0, :, 0, 0], _legs(skeleton.ends[None])[0, :, 0, -1]
    lengths = (hips - soles).norm(dim=1)
    gaps = ((feet[:, :, 0] - feet[:, :, 1]) / lengths).cpu().numpy()
    hip_gaps = (2 * hips[:, 0] * pose.view[:, 1:2].cos() / lengths).cpu().numpy()
    side_on = pose.view[:, 1].sin().abs().cpu().numpy()

    trades = np.zeros(gaps.shape, bool)
    for run in np.split(np.arange(len(pose)), np.flatnonzero(np.diff(numbers) > LONGEST_GAP) + 1):
        for pair in range(2):
            trades[run, pair] = likely_trades(gaps[run, pair], hip_gaps[run, pair], side_on[run])
    return torch.from_numpy(trades).to(feet.device)


def likely_trades(gaps: np.ndarray, hip_gaps: np.ndarray, side_on: np.ndarray) -> np.ndarray:
    """Which of N frames in a row to trade a pair of legs in.

    `gaps` [N] run from the right foot to the left one across the picture, so a trade negates them. `hip_gaps` do
    the same for the hips. `side_on` [N] is the share of a stride that the view shows.
    """
    from scipy.signal import find_peaks, peak_widths

    apart = np.abs(gaps)
    meetings, found = find_peaks(-apart, prominence=LEAST_STRIDE)
    if not len(meetings):
        return np.zeros(len(gaps), bool)
    signs = np.array([1, -1])
    reach = max(CLEAR_STRIDE, ((apart - np.abs(hip_gaps)) / side_on.clip(min=0.5)).max())
    overreach = (np.abs(signs * apart[:, None] - hip_gaps[:, None]) - reach * side_on[:, None]).clip(min=0)
    traded_frames = signs * gaps[:, None] < 0
    stretches = [
        REACH_COST * overreach[frames].max(0) + TRADE_COST * traded_frames[frames].mean(0)
        for frames in np.split(np.arange(len(gaps)), meetings)
    ]

    # Feet that stay together for long may both be on one leg, and then it is not known how often they have passed.
    bottom, top = (peak_widths(-apart, meetings, share)[0] for share in (0.2, 0.8))
    clear = (found["prominences"] / CLEAR_STRIDE).clip(max=1) * np.interp(bottom / top, LINGERING, (1, 0))

    totals, choices = stretches[0], []
    for meeting, weight, own in zip(meetings, clear, stretches[1:], strict=True):
        # The feet may have passed between two frames.
        nearest = apart[meeting] - (apart[[meeting - 1, meeting + 1]].max() - apart[meeting]) / 2
        turning_back = weight * (1 - max(nearest, 0) / MEETING)
        steps = totals[:, None] + turning_back * np.eye(2)
        totals = steps.min(0) + own
        choices.append(steps.argmin(0))
    path = [totals.argmin()]
    for choice in reversed(choices):
        path.insert(0, choice[path[0]])
    return np.repeat(signs[path], np.diff([0, *meetings, len(gaps)])) * gaps < 0


def traded(skeleton: Skeleton, pose: Pose, trades: Tensor, limits: Tensor) -> Pose:
    """The pose in which each leg of the front and hind pairs `trades` [N, 2] covers its twin's place."""
    bones, before = len(skeleton.parents), places(handles(skeleton, pose))
    chosen = trades.repeat_interleave(2 * LEG_BONES, 1)
    chosen = F.pad(chosen, (2 * SPINE_BONES, before.shape[1] - bones))[..., None]
    others = twins(bones)
    wanted = torch.where(chosen, before[:, others], before)
    mirrored = pose.joints[:, others[:bones]] * pose.joints.new_tensor(MIRROR)
    result = pose[:]
    for _ in range(ROUNDS):
        result.joints = torch.where(chosen[:, :bones], mirrored, pose.joints)
        shifts = wanted - places(handles(skeleton, result))
        mirrored = nudged(skeleton, result, shifts, limits, legs_only=True).joints
    result.joints = torch.where(chosen[:, :bones], mirrored, pose.joints)
    return result


def _legs(values: Tensor) -> Tensor:
    """Of values [N, J, C] for all bones, those [N, front or back, left or right, LEG_BONES, C] of the legs."""
    return values[:, 2 * SPINE_BONES :].unflatten(1, (2, 2, LEG_BONES))
