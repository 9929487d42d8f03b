import numpy as np
import pytest
from PIL import Image

from tasks.vision.cuts import find_cuts
from tasks.vision.video import Video


def pan(seed, count, step):
    """Frames 64 pixels wide that move over a landscape by `step` pixels each."""
    patches = np.random.default_rng(seed).integers(256, size=(4, 100, 3), dtype=np.uint8)
    landscape = np.array(Image.fromarray(patches).resize((1200, 48)))
    return [landscape[:, step * frame :][:, :64] for frame in range(count)]


@pytest.mark.parametrize("step", [0, 2, 5])
def test_cuts_are_found_between_moving_shots(step):
    assert find_cuts(pan(0, 12, step) + pan(1, 9, step) + pan(2, 10, step)) == [12, 21]


def test_a_fast_pan_a_flash_and_repeated_frames_are_no_cuts():
    assert find_cuts(pan(0, 30, 30)) == []
    assert find_cuts([*pan(0, 10, 0), np.full((48, 64, 3), 255, np.uint8), *pan(0, 10, 0)]) == []
    assert find_cuts(frame for frame in pan(0, 8, 20) for _ in range(5)) == []
    assert find_cuts([]) == find_cuts(pan(0, 1, 0)) == []


def test_real_clips_are_cut_only_where_they_are_joined(samples):
    clips = [
        [frame.rgb(64) for frame in Video(samples / f"video/{name}.mp4")] for name in ("camel", "dance-twirl", "lounge")
    ]
    assert find_cuts(frame for clip in clips for frame in clip) == [90, 180]
