"""The shared video reader, on files that are encoded here."""

import sys
import wave
from fractions import Fraction

import numpy as np
import pytest

from common import UserError
from tasks.vision.video import Video

av = pytest.importorskip("av")
from tests.videos import write_video  # noqa: E402

QUARTERS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [220, 220, 220]]], np.uint8)
PICTURE = QUARTERS.repeat(16, 0).repeat(24, 1)
NOISE = np.random.default_rng(0).integers(0, 256, (60, 32, 48, 3), np.uint8)


def quarters(image):
    return image[image.shape[0] // 4 :: image.shape[0] // 2, image.shape[1] // 4 :: image.shape[1] // 2].astype(int)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_turned_and_mirrored_as_tagged(tmp_path, turns, mirrored):
    [frame] = Video(write_video(tmp_path / "a: é.mov", [PICTURE], turn=(90 * turns, mirrored)))
    shown = np.rot90(PICTURE, turns)[:, :: -1 if mirrored else 1]
    assert frame.rgb().shape == shown.shape
    assert quarters(frame.rgb()) == pytest.approx(quarters(shown), abs=6)
    assert frame.grey(24).shape == (shown.shape[0] // 2, shown.shape[1] // 2)


def test_wide_pixels_are_made_square_before_the_turn(tmp_path):
    path = write_video(tmp_path / "a.mp4", [PICTURE], turn=(90,), tags={"sample_aspect_ratio": Fraction(4, 3)})
    assert next(iter(Video(path))).rgb().shape == (64, 32, 3)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_an_uneven_rate_gives_each_frame_once_with_its_time(tmp_path, suffix):
    times = [0, 0.033, 0.1, 2.5, 2.52, 2.6]
    video = Video(write_video(tmp_path / f"a{suffix}", [np.full_like(PICTURE, 40 * i) for i in range(6)], times))
    found = [(frame.name, round(frame.time, 3), round(frame.rgb().mean() / 40)) for frame in video]
    assert found == [(f"0000{i}", time, i) for i, time in enumerate(times)]
    assert video.damage is None


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("space", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
def test_colour_follows_the_matrix_the_range_and_the_depth(tmp_path, bits, full, space, red, blue):
    colour = np.array([200, 120, 30])
    path = flat_video(tmp_path, colour / 255, red, blue, bits, full, colorspace=space)
    assert next(iter(Video(path))).rgb()[16, 24].tolist() == pytest.approx(colour.tolist(), abs=3)


@pytest.mark.parametrize(("curve", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_grey_and_white_land_where_sdr_has_them(tmp_path, curve, grey, white):
    """The signals are ITU-R BT.2408's for an 18% grey card and for paper, which are 26 and 203 cd/m²."""
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": curve}
    for signal, wanted in ((grey, 100), (white, 230), (1.0, 252)):
        path = flat_video(tmp_path, np.full(3, signal), 0.2627, 0.0593, 10, False, **tags)
        assert next(iter(Video(path))).rgb()[16, 24].tolist() == pytest.approx([wanted] * 3, abs=4)


def flat_video(folder, colour, red, blue, bits, full, **tags):
    """One colour, coded by the standards' formulas and not by FFmpeg."""
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (1 - blue), (colour[0] - luma) / (1 - red)]) / 2
    codes = [255 * luma, *(128 + 255 * chroma)] if full else [16 + 219 * luma, *(128 + 224 * chroma)]
    frame = av.VideoFrame(48, 32, "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, code in zip(frame.planes, codes, strict=True):
        np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)[:] = round(code * 2 ** (bits - 8))
    tags["color_range"] = 2 if full else 1
    return write_video(folder / "flat.mp4", [frame], tags=tags, form=frame.format.name)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_cut_off_file_gives_its_start_and_says_so(tmp_path, suffix):
    options = {"movflags": "faststart"} if suffix == ".mp4" else {}
    path = write_video(tmp_path / f"a{suffix}", NOISE, [i / 10 for i in range(60)], options=options)
    whole = [frame.rgb() for frame in Video(path)]
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    video = Video(path)
    start = [frame.rgb() for frame in video]
    assert 20 < len(start) < 35
    assert np.array_equal(start[:20], whole[:20])
    assert "cut off" in video.damage


def test_frames_after_a_damaged_stretch_are_read(tmp_path):
    path = write_video(tmp_path / "a.mp4", NOISE, tags={"gop_size": 10})
    last, content = list(Video(path))[-1].rgb(), bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 3000] = b"\xff" * 3000
    path.write_bytes(content)
    video = Video(path)
    frames = list(video)
    assert 45 < len(frames) < 60
    assert np.array_equal(frames[-1].rgb(), last)
    assert "damaged" in video.damage


def test_files_without_frames_are_refused(tmp_path, monkeypatch):
    whole = write_video(tmp_path / "whole.mp4", NOISE)
    (tmp_path / "cut.mp4").write_bytes(whole.read_bytes()[:5000])
    (tmp_path / "empty.mp4").touch()
    with wave.open(str(tmp_path / "sound.avi"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    faults = {"cut.mp4": "lost its index", "empty.mp4": "Cannot open", "sound.avi": "no video", "no.mp4": "not exist"}
    for name, words in faults.items():
        with pytest.raises(UserError, match=words):
            list(Video(tmp_path / name))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match="pip install"):
        Video(whole)
