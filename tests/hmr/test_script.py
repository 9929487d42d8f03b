"""train_hmr.py through its command line."""

import json
import re
import shutil
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import torch
import trimesh
from safetensors.torch import load_file

import quartet
import train_hmr
from common import UserError
from tasks.hmr.data.demo import write_demo
from tasks.vision.images import read_image
from tests import faults
from tests.cli import ROOT, metric_rows, results, run
from tests.hmr.tiny import TINY_MODEL, coco_content, keypoints_in, write_data, write_json

SCRIPT = "train_hmr.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A small model, trained from random weights on generated poses and a few photos."""
    folder = tmp_path_factory.mktemp("hmr")
    write_demo(folder / "clips", train_clips=2, frames=64)
    photos = write_json(folder / "photos/people.json", coco_content(folder / "photos", 4))
    data = ("--data", folder / "clips", photos, "--val_data", f"mocap={folder}/clips:val", f"photos={photos}")
    options = ("--max_steps", 200, "--batch_size", 12, "--learning_rate", 4e-3, "--model.guide_width", 96)
    run(SCRIPT, *data, *TINY_MODEL, *options, "--output_dir", folder / "run")
    return folder


def test_it_learns_and_keeps_each_sets_best_weights(trained):
    scores = results(trained / "run")["mocap"]
    assert scores["count"] == 64
    assert scores["mpjpe"] < 0.85 * scores["baseline/mpjpe"]
    assert scores["pck20"] > scores["baseline/pck20"] + 0.1
    assert "mpjpe" not in results(trained / "run")["photos"]
    assert {path.parent.name for path in trained.glob("run/best/*/model.safetensors")} == {"mocap", "photos"}
    assert [row["step"] for row in metric_rows(trained / "run") if "loss/joint_contrast" in row] == [175, 200]


def test_a_new_process_gives_the_same_scores_and_the_guide_is_scored_too(trained, tmp_path):
    evaluate = ("--mode", "eval", "--checkpoint", trained / "run/model.safetensors", "--output_dir", tmp_path)
    run(SCRIPT, *evaluate, "--seed", 5)
    assert results(tmp_path) == results(trained / "run")
    assert 0.5 < results(tmp_path)["mocap"]["guide/pck10"] < 0.9
    for guide, expected in (("labels", 1), ("none", 0)):
        run(SCRIPT, *evaluate, "--guide", guide)
        assert results(tmp_path)["photos"]["guide/pck10"] == expected
        assert f"guide: {guide}" in results(tmp_path)["photos"]["protocol"]
        assert "refined/pck10" in results(tmp_path)["photos"]


def test_another_body_is_refused_for_scores_and_noted_for_fine_tuning(trained, smpl_folder, tmp_path):
    refused = run(SCRIPT, "--mode", "eval", "--checkpoint", trained / "run", "--body", smpl_folder, code=2)
    assert "trained with the body anny_small.npz" in refused.output
    fine_tune = ("--init_from", trained / "run", "--contrast_start", 0, "--max_steps", 1, "--model.guide_width", 96)
    tuned = run(SCRIPT, *write_data(tmp_path, 2), *fine_tune, "--body", smpl_folder, "--output_dir", tmp_path / "run")
    assert "not with SMPL_NEUTRAL.npz" in tuned.output
    before, first_step = metric_rows(tmp_path / "run")
    assert before["step"] == 0 and before["val/mpjpe"] > 0
    assert first_step["loss/background_contrast"] > 0


def test_predict_from_keypoints_and_from_a_bare_photo(trained, tmp_path):
    for data, ids in (("people.json", [100, 101, 102, 103]), ("000000000001.jpg", [0])):
        predict = ("--mode", "predict", "--checkpoint", trained / "run", "--output_dir", tmp_path)
        run(SCRIPT, *predict, "--data", trained / "photos" / data, "--detector", "none")
        people = json.loads((tmp_path / "people.json").read_text())
        assert [person["annotation_id"] for person in people] == ids
        assert torch.tensor(people[0]["keypoints"]).shape == (17, 2)
    assert len(list(tmp_path.glob("*.glb"))) == len(list(tmp_path.glob("*.png"))) == 4


def test_the_contrastive_gradient_is_the_same_on_one_rank_and_two(tmp_path):
    only_contrast = ("--loss_factors", *[0] * 6, "--spotter_weight", 0, "--prior_weight", 0, "--contrast_start", 0)
    flags, gradients = (*write_data(tmp_path, 1), *only_contrast, "--max_steps", 1, "--batch_size", 8), []
    for ranks in (1, 2):
        record = tmp_path / f"record_{ranks}"
        options = ("--gradient_accumulation_steps", ranks, "--output_dir", tmp_path / f"run_{ranks}")
        run(SCRIPT, *flags, *options, ranks=ranks, hooks=[partial(faults.record, record)])
        gradient = load_file(record / "gradient.safetensors")
        gradients.append(torch.cat([gradient[name].flatten() for name in sorted(gradient)]))
    assert gradients[0].norm() > 0
    assert (gradients[0] - gradients[1]).norm() < 1e-5 * gradients[0].norm()


@pytest.mark.parametrize(("generated", "preset"), [(0.5, "quick"), (0, "paper")])
def test_a_plain_keypoint_file_is_enough(generated, preset, tmp_path):
    photos = write_json(tmp_path / "photos/people.json", coco_content(tmp_path / "photos", 4))
    options = ("--preset", preset, "--generated_poses", generated, "--batch_size", 4, "--num_workers", 0)
    output = run(SCRIPT, "--data", photos, *TINY_MODEL, *options, "--dry_run").output
    assert "holding out 1 of 4 photos" in output and "non-finite" not in output
    assert ("rendered poses join it" in output) == bool(generated)


def test_check_draws_the_labels(tmp_path):
    output = run(SCRIPT, *write_data(tmp_path, 2), "--mode", "check", "--output_dir", tmp_path / "check").output
    assert "16 poses in 1 clips" in output and "4 people in 4 photos" in output
    assert len(list(tmp_path.glob("check/pictures/*"))) == 3


def test_the_validation_loss_is_the_weighted_sum_of_its_terms(trained):
    scores, weights = results(trained / "run")["mocap"], asdict(train_hmr.LossConfig())
    assert scores["loss/total"] == pytest.approx(
        sum(weight * scores[f"loss/{term}"] for term, weight in weights.items())
    )
    in_training = metric_rows(trained / "run")[-1]
    for term in ("pose", "joints", "keypoints", "spotter", "joint_contrast"):
        assert scores[f"loss/{term}"] == pytest.approx(in_training[f"loss/{term}"], rel=0.5)
    assert "loss/joints" not in results(trained / "run")["photos"]  # they have no such labels


def test_overfit_learns_the_very_samples_that_it_scores(tmp_path):
    options = ("--overfit", 4, "--max_steps", 60, "--batch_size", 4, "--learning_rate", 4e-3, "--contrast_start", 1)
    run(SCRIPT, *write_data(tmp_path, 2), *options, "--output_dir", tmp_path / "run")
    ((name, scores),) = results(tmp_path / "run").items()
    assert (name, scores["count"]) == ("overfit", 4)
    assert scores["mpjpe"] < 0.25 * scores["baseline/mpjpe"]
    assert [path.name.startswith("overfit") for path in tmp_path.glob("run/pictures/**/*.png")] == [True]


def test_the_manuals_python_agrees_with_predict(trained, tmp_path, monkeypatch):
    (tmp_path / "runs/hmr").mkdir(parents=True)
    shutil.copy(trained / "run/model.safetensors", tmp_path / "runs/hmr")
    shutil.copy(trained / "photos/000000000001.jpg", tmp_path / "my_input.jpg")
    box = [13, 5, 20, 45]
    write_json(tmp_path / "my_input.json", [{"bbox": box, "keypoints": keypoints_in(box)}])
    run(SCRIPT, "--mode", "predict", "--checkpoint", "runs/hmr", "--data", "my_input.jpg", cwd=tmp_path)
    (record,) = json.loads((tmp_path / "runs/hmr/predict/people.json").read_text())

    monkeypatch.chdir(tmp_path)
    files, names = set(tmp_path.rglob("*")), {}
    section = (ROOT / "docs/hmr.md").read_text().split("## From Python")[1]
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], names)
    predictor, pixels = quartet.load("runs/hmr", detector="none"), read_image(tmp_path / "my_input.jpg")
    from_arrays = predictor(pixels, boxes=[box], keypoints=[keypoints_in(box)])
    for result in (names["result"], from_arrays, predictor(pixels / 255, box, keypoints_in(box)[:, :2])):
        for key in ("keypoints", "joints", "pose", "shape"):
            np.testing.assert_allclose(getattr(result, key).ravel(), np.ravel(record[key]), atol=1e-4)
        np.testing.assert_allclose(result.translation[0], record["camera"]["translation"], atol=1e-4)
    assert set(tmp_path.rglob("*")) == files

    (mesh,) = trimesh.load(tmp_path / "runs/hmr/predict/my_input.glb").geometry.values()
    np.testing.assert_allclose(from_arrays.vertices[0], mesh.vertices, atol=1e-4)
    assert predictor(pixels).boxes.tolist() == [[0, 0, 80, 60]]
    assert predictor("my_input.jpg", focal_length=50).intrinsics[0, 0, 0] == 50
    for arguments, message in (
        ((pixels.transpose(2, 0, 1),), r"\(H, W, 3\)"),
        ((pixels * 1.0,), "floats in 0..1"),
        ((pixels, [1, 2, 3]), r"\(N, 4\)"),
        ((pixels, [box, box], keypoints_in(box)), "2 boxes"),
        ((pixels, [box, box, [0, 0, 0, 0]]), "faulty box"),
        (("nowhere.jpg",), "does not exist"),
    ):
        with pytest.raises(UserError, match=message):
            predictor(*arguments)
    with pytest.raises(UserError, match="unknown option gide"):
        quartet.load("runs/hmr", gide="none")


def test_a_run_outlives_the_place_of_its_body_and_backbone(smpl_folder, tmp_path):
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16, 16], depths=[1, 1, 1, 1], layer_type="basic")
    ResNetModel(config).save_pretrained(tmp_path / "encoder")
    first, moved = shutil.copy(smpl_folder / "SMPL_NEUTRAL.npz", tmp_path / "smpl.npz"), tmp_path / "renamed.npz"
    backbone = ("--model.backbone", tmp_path / "encoder", "--backbone_weights", "auto", "--model.freeze_backbone")
    backbone += ("--finder.model", "none")
    command = (
        *write_data(tmp_path, 1),
        *backbone,
        "--max_steps",
        2,
        "--batch_size",
        2,
        "--output_dir",
        tmp_path / "run",
    )
    run(SCRIPT, *command, "--body", first, "--stop_after", 1)
    pretrained = load_file(tmp_path / "encoder/model.safetensors")
    shutil.rmtree(tmp_path / "encoder")
    first.rename(moved)
    assert "step_00000001" in run(SCRIPT, *command, "--body", moved).output
    final, name = load_file(tmp_path / "run/model.safetensors"), "embedder.embedder.convolution.weight"
    assert torch.equal(final[f"backbone.net.{name}"], pretrained[name])

    person = tmp_path / "photos/000000000000.jpg", [10, 5, 20, 45]
    expected = quartet.load(tmp_path / "run")(*person)
    moved.rename(first)
    with pytest.raises(UserError, match=r"renamed\.npz does not exist.*licence.*body=PATH"):
        quartet.load(tmp_path / "run")
    with pytest.raises(UserError, match=r"not with SMPL_FEMALE\.npz"):
        quartet.load(tmp_path / "run", body=smpl_folder / "SMPL_FEMALE.npz")
    np.testing.assert_array_equal(quartet.load(tmp_path / "run", body=first)(*person).vertices, expected.vertices)
