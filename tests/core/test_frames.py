from collections import Counter

import numpy as np
import pytest

from common.errors import UserError
from common.frames import centred_window, cut_window, random_window, sweep_window


def test_three_windows_sweep_forward_and_back():
    assert [sweep_window(5, 3, step).start for step in range(8)] == [0, 1, 2, 2, 1, 0, 0, 1]
    assert [sweep_window(6, 2, step, stride=3).start for step in range(5)] == [0, 3, 3, 0, 2]
    assert sweep_window(3, 3, 7) == range(3)


@pytest.mark.parametrize("count", range(1, 8))
@pytest.mark.parametrize("stride", range(1, 16))
def test_any_stride_visits_every_window_twice_per_period(count, stride):
    starts = Counter(sweep_window(count + 3, 4, step, stride).start for step in range(2 * count))
    assert starts == dict.fromkeys(range(count), 2)


def test_a_short_clip_is_a_clear_error():
    for call in (lambda: sweep_window(2, 3, 0), lambda: random_window(2, 3, np.random.default_rng(0))):
        with pytest.raises(UserError, match="2 frames is too short for windows of 3"):
            call()


def test_random_windows_cover_the_clip():
    rng = np.random.default_rng(0)
    assert {random_window(6, 3, rng) for _ in range(100)} == {range(start, start + 3) for start in range(4)}


def test_centred_windows_lean_inwards_at_the_ends():
    assert centred_window(10, 3, 5) == [5, 4, 6]
    assert centred_window(10, 5, 5, gap=2) == [5, 3, 7, 1, 9]
    assert centred_window(10, 3, 0) == [0, 1, 2]
    assert centred_window(10, 3, 9, gap=2) == [9, 7, 5]
    assert centred_window(3, 3, 1, gap=2) == [1, 0, 2]


def test_a_window_has_n_frames_one_flow_less_and_whole_items():
    clip = {"images": [0, 1, 2, 3, 4], "flow": [0, 1, 2, 3], "background": [7, 8], "features": None}
    cut = cut_window(clip, range(2, 5), whole=["background"])
    assert cut == {"images": [2, 3, 4], "flow": [2, 3], "background": [7, 8], "features": None}
