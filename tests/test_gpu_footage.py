"""What footage without labels adds to a run, on the simulated GPU: the pose finder, detection, masks and corners."""

import json
import math
import shutil

import pytest

from tests.cli import ROOT, metric_rows, results
from tests.depth import tiny as tiny_depth
from tests.hmr.test_finder import command  # noqa: F401 (a fixture)
from tests.reconstruction.test_footage import film
from tests.test_gpu_rules import RULES, simulate
from tests.vision.tiny_detectors import save_tiny_detector
from tests.vision.tiny_segmenter import save_tiny_segmenter

ANIMAL_WEIGHTS = ROOT / "tests/format_1/half_finished/reconstruction/finished"


@pytest.fixture(params=RULES)
def on_device(request, tmp_path, monkeypatch):
    """Runs a script under one set of rules, and gives its output folder."""
    like, precision = RULES[request.param]
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path / "cache"))  # or what one device found would serve the next

    def run_there(script, output, *flags):
        given = ("--mixed_precision", precision, "--fp16_initial_scale", 16, "--report_to", "none")
        simulate(script, tmp_path / output, *flags, *given, like=like)
        return tmp_path / output

    return run_there


def test_people_are_found_and_followed_in_a_video(on_device, command, tmp_path):  # noqa: F811
    trained = on_device("train_hmr.py", "run", *command, "--guide", "none")
    assert math.isfinite(results(trained)["val"]["finder/pck20"])
    save_tiny_detector(tmp_path / "detector", always="person")
    flags = ("--mode", "predict", "--checkpoint", trained, "--data", film(tmp_path / "walk.mp4", 6))
    out = on_device("train_hmr.py", "out", *flags, "--detector", tmp_path / "detector", "--detection.video_side", 64)
    people = json.loads((out / "people.json").read_text())
    assert sorted(person["frame"] for person in people) == list(range(6))
    assert (out / "walk.glb").exists()


def test_an_animal_is_found_and_cut_out_of_a_video(on_device, tmp_path):
    save_tiny_detector(tmp_path / "detector", always="cow")
    networks = ("--masks.detector", tmp_path / "detector", "--masks.segmenter", save_tiny_segmenter(tmp_path / "sam"))
    flags = ("--mode", "predict", "--checkpoint", ANIMAL_WEIGHTS, "--data", film(tmp_path / "cow.mp4", 3))
    out = on_device("train_reconstruction.py", "out", *flags, *networks, "--masks.size", 64)
    assert any(out.rglob("*_mask.png"))
    assert any(out.rglob("cow.glb"))


def test_depth_learns_from_corners_and_the_views_agreement(on_device, tmp_path):
    tiny_depth.write_scene(tmp_path / "bare", seed=0, frames=14, size=(64, 96))
    shutil.rmtree(tmp_path / "bare" / "depth")
    flags = ("--data", tmp_path / "bare", *tiny_depth.TINY_MODEL, "--views.size", 64, 96, "--val_samples", 1)
    trained = on_device("train_depth.py", "run", *flags, "--max_steps", 2, "--batch_size", 2, "--log_every", 1)
    assert [0 < row["loss/photo"] < math.inf for row in metric_rows(trained)] == [True, True]
