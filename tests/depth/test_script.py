import re
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import trimesh

import quartet
from tasks.depth.data.demo import write_scene
from tasks.vision.images import read_values, write_image
from tests.cli import ROOT, metric_rows, results, run
from tests.depth.tiny import TINY_MODEL
from train_depth import LossConfig


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """data/train and data/val with different rooms, and a short run on them."""
    folder = tmp_path_factory.mktemp("depth")
    for seed in range(6):
        write_scene(folder / "data" / ("train" if seed else "val") / f"room{seed}", seed, frames=6, size=(40, 60))
    model = (*TINY_MODEL, "--model.planes", 24, "--model.match_channels", 8, "--backbone_lr_scale", 1)
    run(
        "train_depth.py",
        "--data",
        folder / "data",
        *model,
        "--model.shrink",
        1,
        "--max_steps",
        150,
        "--output_dir",
        folder / "run",
    )
    return folder


def test_it_learns_to_use_the_poses(folder):
    val = results(folder / "run")["val"]
    assert val["count"] == 6
    assert val["abs_rel"] < 0.5 * val["baseline/abs_rel"]
    assert val["multi/abs_rel"] < 0.5 * val["single/abs_rel"]


def test_the_validation_loss_is_on_the_scale_of_the_training_loss(folder):
    val, last = results(folder / "run")["val"], metric_rows(folder / "run")[-1]
    terms = [name for name in val if name.startswith("loss/")]
    with_dense_labels = [term for term in asdict(LossConfig()) if term not in ("photo", "smooth", "points")]
    assert terms == [f"loss/{term}" for term in ("total", *with_dense_labels)]
    assert 0.5 < val["loss/total"] / last["loss/total"] < 2
    assert val["loss/single"] == pytest.approx(val["single/abs_rel"], rel=0.1)  # at this size, both are the same L1


def test_overfit_scores_the_samples_that_it_trains_on(folder, tmp_path):
    flags = ("--overfit", 2, "--batch_size", 2, "--max_steps", 60, "--learning_rate", 0.02, "--output_dir", tmp_path)
    run("train_depth.py", "--data", folder / "data", *TINY_MODEL, *flags)
    (name, scores), *others = results(tmp_path).items()
    assert (name, scores["count"], others) == ("overfit", 2, [])
    assert scores["abs_rel"] == pytest.approx(scores["loss/fused"], rel=0.02)  # the same views, seen in the same way
    assert scores["single/abs_rel"] < 0.5 * results(folder / "run")["val"]["single/abs_rel"]


def test_the_manuals_snippet_and_arrays_agree_with_the_script(folder, tmp_path, monkeypatch):
    (tmp_path / "runs" / "depth").mkdir(parents=True)
    shutil.copy(folder / "run" / "model.safetensors", tmp_path / "runs" / "depth")
    scene = shutil.copytree(folder / "data/val/room0", tmp_path / "my_input", ignore=shutil.ignore_patterns("depth"))
    flags = ("--checkpoint", "runs/depth", "--data", "my_input", "--output_dir", "out")
    run("train_depth.py", "--mode", "predict", *flags, cwd=tmp_path)
    written = np.stack([np.load(file) for file in sorted((tmp_path / "out").glob("*.npy"))])
    before = sorted(tmp_path.rglob("*"))

    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"## From Python.*?```python\n(.*?)```", (ROOT / "docs/depth.md").read_text(), re.S)[1], names)
    files = sorted((scene / "images").iterdir())
    assert [file.resolve() for file in names["result"].files] == [file.resolve() for file in files]
    assert np.array_equal(names["result"].depth, written)

    predictor, images = quartet.load("runs/depth"), np.stack([read_values(file) for file in files])
    cameras = np.loadtxt(scene / "K.txt"), np.loadtxt(scene / "poses.txt").reshape(-1, 4, 4)
    for given in (images, list(images / 255), files):
        result = predictor(given, *cameras)
        assert np.array_equal(result.depth, written)
    assert 0 < np.min(result.confidence) < np.max(result.confidence) < 1
    assert sorted(tmp_path.rglob("*")) == before


def test_pose_noise_gives_a_set_per_setting(folder, tmp_path):
    run(
        "train_depth.py",
        "--mode",
        "eval",
        "--checkpoint",
        folder / "run",
        "--pose_noise",
        0,
        0.5,
        "identity",
        "--output_dir",
        tmp_path,
    )
    sets = results(tmp_path)
    clean, noisy, identity = (sets[f"val_noise_{setting}"] for setting in (0, 0.5, "identity"))
    assert clean["abs_rel"] == sets["val"]["abs_rel"] == results(folder / "run")["val"]["abs_rel"]
    assert noisy["multi/abs_rel"] > 1.5 * clean["multi/abs_rel"]
    assert identity["abs_rel"] == identity["single/abs_rel"] == clean["single/abs_rel"]
    assert clean["loss/total"] == results(folder / "run")["val"]["loss/total"] < identity["loss/total"]
    # Poses do not matter to the single view, so its spread over the settings is nothing.
    assert sets["val"]["single/r_rel"] == pytest.approx(clean["single/abs_rel"])
    assert clean["abs_rel"] < sets["val"]["r_rel"]
    assert (tmp_path / "pictures" / "val_pose_noise.png").exists()


def test_predict_needs_no_labels_and_covers_every_frame(folder, tmp_path):
    room = folder / "data" / "val" / "room0"
    for name, scale in (("metres", 1), ("decimetres", 10)):
        scene = shutil.copytree(room, tmp_path / "in" / name, ignore=shutil.ignore_patterns("depth"))
        poses = np.loadtxt(scene / "poses.txt")
        poses[:, [3, 7, 11]] *= scale
        np.savetxt(scene / "poses.txt", poses)
    before = sorted((tmp_path / "in").rglob("*"))
    weights = folder / "run" / "model.safetensors"
    output = run(
        "train_depth.py",
        "--mode",
        "predict",
        "--checkpoint",
        weights,
        "--data",
        tmp_path / "in",
        "--output_dir",
        tmp_path / "out",
    ).output
    assert "The depth range is scaled" in output
    for place in ("in", "in/metres/images"):
        command = ("--mode", "predict", "--checkpoint", weights, "--data", tmp_path / "in")
        assert "holds input" in run("train_depth.py", *command, "--output_dir", tmp_path / place, code=2).output
    assert sorted((tmp_path / "in").rglob("*")) == before
    for name, scale in (("metres", 1), ("decimetres", 10)):
        for number in range(6):
            (file,) = (tmp_path / "out" / name).rglob(f"{number:05d}.npy")
            depth, truth = np.load(file), read_values(room / "depth" / f"{number:05d}.png") / 1000 * scale
            assert (depth.dtype, depth.shape) == (np.float32, (40, 60))
            assert np.median(np.abs(depth / truth - 1)) < 0.25
            assert file.with_suffix(".png").exists()
    small, large = (trimesh.load(tmp_path / "out" / f"{name}.ply") for name in ("metres", "decimetres"))
    assert len(small.vertices) > 1000
    assert np.median(large.vertices[:, 2]) == pytest.approx(10 * np.median(small.vertices[:, 2]), rel=0.25)


def test_sets_of_different_size_and_range_train_together(folder, tmp_path):
    write_scene(tmp_path / "far", seed=9, frames=12, size=(30, 80))
    poses = np.loadtxt(tmp_path / "far" / "poses.txt")
    poses[:, [3, 7, 11]] *= 8
    np.savetxt(tmp_path / "far" / "poses.txt", poses)
    for path in (tmp_path / "far" / "depth").iterdir():
        write_image(path, read_values(path) * 8)
    write_image(tmp_path / "far" / "depth" / "00002.png", np.zeros((30, 80), np.uint16))
    output = run(
        "train_depth.py",
        "--data",
        folder / "data",
        tmp_path / "far",
        "--data_weights",
        1,
        1,
        *TINY_MODEL,
        "--max_steps",
        4,
        "--output_dir",
        tmp_path / "run",
    ).output
    assert "00002.png has no valid depth" in output
    near, far = results(tmp_path / "run").values()
    assert far["abs_diff"] > 3 * near["abs_diff"]
    assert far["abs_rel"] < 1


def test_inverted_poses_stop_training_and_check(folder, tmp_path):
    flags = ("--data", folder / "data" / "val", "--read.invert_poses", *TINY_MODEL)
    assert "look inverted" in run("train_depth.py", *flags, code=2).output
    assert "look inverted" in run("train_depth.py", *flags, "--mode", "check", "--output_dir", tmp_path, code=2).output
    assert list(tmp_path.glob("pictures/*.png"))
    output = run("train_depth.py", *flags, "--trust_data", "--max_steps", 1, "--depth_range", 20, 80, code=None).output
    assert "misses part of the data" in output


def test_check_passes_on_the_real_samples(samples, tmp_path):
    paths = [path for path in sorted((samples / "depth").iterdir()) if path.is_dir()]
    output = run("train_depth.py", "--mode", "check", "--data", *paths, "--output_dir", tmp_path).output
    assert len(list(tmp_path.glob("pictures/*.png"))) == len(paths)
    assert output.count("single-view depth") == 2  # the parked car and the turning camera


def test_the_published_crops_on_the_real_samples(samples, tmp_path):
    data = [samples / "depth" / name for name in ("kitti", "ddad")]
    flags = ("--views.published", "--loss_in_metres", "--batch_size", 1, "--max_steps", 2, "--data_weights", 1, 1)
    flags += ("--model.no_refine",)  # as published; on pictures this large, the refiner would take most of the time
    run(
        "train_depth.py",
        "--data",
        *data,
        "--val_data",
        samples / "depth" / "kitti_odometry",
        *TINY_MODEL,
        *flags,
        "--output_dir",
        tmp_path,
    )
    assert "0.001-80 m, Garg crop, published crop" in results(tmp_path)["val"]["protocol"]
