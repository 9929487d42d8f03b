"""Frame windows: which frames of a clip make up one sample."""

from collections.abc import Collection, Mapping
from math import gcd
from typing import Any

import numpy as np

from common.errors import UserError


def window_count(clip_length: int, size: int) -> int:
    """How many windows of `size` consecutive frames a clip has."""
    if size < 1:
        raise UserError(f"A frame window needs at least 1 frame, not {size}.")
    if clip_length < size:
        raise UserError(f"A clip of {clip_length} frames is too short for windows of {size}. Use a smaller window.")
    return clip_length - size + 1


def sweep_window(clip_length: int, size: int, step: int, stride: int = 1) -> range:
    """The window at `step` of a sweep forward and back through the clip: 3 windows start at 0 1 2 2 1 0 0 1 ...

    A stride that shares a factor above 2 with the period would keep to a few windows for ever, so such a sweep moves
    on by one each time it closes its cycle. Any stride thus visits every window twice per period.
    """
    if stride < 1:
        raise UserError(f"The stride of a frame sweep must be at least 1, not {stride}.")
    count = window_count(clip_length, size)
    period = 2 * count
    shared = gcd(stride, period)
    drift = step // (period // shared) % shared if shared > 2 else 0
    phase = (step * stride + drift) % period
    start = phase if phase < count else period - 1 - phase
    return range(start, start + size)


def random_window(clip_length: int, size: int, rng: np.random.Generator) -> range:
    """Any window of the clip, all equally likely."""
    start = int(rng.integers(window_count(clip_length, size)))
    return range(start, start + size)


def centred_window(clip_length: int, size: int, reference: int, gap: int = 1) -> list[int]:
    """`reference` first, then its `size - 1` nearest neighbours at multiples of `gap`, earlier before later.

    At the ends of a clip the neighbours come from one side, and the gap narrows if the clip is too short for it.
    """
    window_count(clip_length, size)
    if not 0 <= reference < clip_length:
        raise IndexError(f"frame {reference} is not in a clip of {clip_length}")
    while True:
        nearby = (reference + sign * gap * distance for distance in range(1, size) for sign in (-1, 1))
        neighbours = [frame for frame in nearby if 0 <= frame < clip_length]
        if len(neighbours) >= size - 1:
            return [reference, *neighbours[: size - 1]]
        gap -= 1


def cut_window(
    clip: Mapping[str, Any], window: range, between: Collection[str] = ("flow",), whole: Collection[str] = ()
) -> dict[str, Any]:
    """Cut a clip's items to a window: n frames of each, n - 1 of those `between` frames, all of those kept `whole`."""
    return {
        key: value if key in whole or value is None else value[window.start : window.stop - (key in between)]
        for key, value in clip.items()
    }
