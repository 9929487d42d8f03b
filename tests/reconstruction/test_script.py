import re
import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common import UserError
from common.checkpoints import list_checkpoints
from tasks.reconstruction.data.demo import write_demo
from tasks.reconstruction.data.records import Box
from tasks.reconstruction.geometry.rendering import to_screen
from tasks.reconstruction.predict.predictor import Predictor
from tasks.vision.raster import project, rasterize
from tests.cli import ROOT, metric_rows, results, run
from tests.glb import Player, validate
from tests.reconstruction.tiny import TINY_MODEL, write_data, write_video

SCRIPT = "train_reconstruction.py"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a video in walk/, a model trained on it in run/, another in new/, and its prediction in out/."""
    home = tmp_path_factory.mktemp("vidéo à moi")
    before = contents(write_video(home / "walk", 10, neck=15))
    sizes = ("--model.render_size", 32, "--model.width", 16, "--model.coarse_cell", 0.24, "--model.fine_cell", 0.2)
    recipe = ("--max_steps", 100, "--batch_size", 2, "--learning_rate", 3e-3)
    run(SCRIPT, "--data", home / "walk", "--output_dir", home / "run", *TINY_MODEL, *sizes, *recipe)
    predict(home, "--data", write_video(home / "new", 10, neck=11), "--output_dir", home / "out", "--refine_steps", 15)
    assert contents(home / "walk") == before
    return home


def predict(home, *args, **options):
    return run(SCRIPT, "--mode", "predict", "--checkpoint", home / "run", *args, **options)


def test_it_learns_a_video(home):
    scores = results(home / "run")["val"]
    assert scores["count"] == 2 and "last 20%" in scores["protocol"] and "sees the mask" in scores["protocol"]
    assert min(scores["mask_iou"], scores["train/mask_iou"]) > max(0.72, scores["baseline/mask_iou"] + 0.1)


def test_every_part_that_starts_at_zero_has_learned_from_the_video(home):
    weights = load_file(home / "run/model.safetensors")
    for part in ("fields.lean.output", "corrector.shift", "starting_shape.proportions"):
        assert weights[f"{part}.bias"].abs().max() > 1e-3


def test_predict_writes_masks_and_scores_refinement_apart(home):
    scores = results(home / "out")["predict"]
    assert scores["count"] == 10 and scores["refined/mask_iou"] > scores["mask_iou"] + 0.01
    ours, truth = (np.array(Image.open(home / path)) > 0 for path in ("out/3_mask.png", "new/masks/3.png"))
    assert (ours & truth).sum() / (ours | truth).sum() > 0.72
    assert Image.open(home / "out/new_turntable.gif").n_frames == 24 and (home / "out/3.png").exists()
    assert Player(home / "out/new_textured.glb").gltf["images"]


def play_glb(path, frame):
    """The file's vertices and faces at a key frame, and its vertex colours."""
    player = Player(path)
    (primitive,) = player.gltf["meshes"][0]["primitives"]
    faces = player.read(primitive["indices"]).reshape(-1, 3).astype(int)
    posed = player.vertices_at(frame / 24)[path.stem]
    return torch.tensor(posed).float(), torch.tensor(faces), player.read(primitive["attributes"]["COLOR_0"])


@pytest.mark.parametrize("frame", [0, 8])
def test_the_exported_file_plays_back_the_predicted_masks(home, frame):
    vertices, faces, colors = play_glb(home / "out/new.glb", frame)
    box = Box.around(np.array(Image.open(home / f"new/masks/{frame}.png")) > 0)
    screen = to_screen(vertices[None], box.side) + torch.tensor([box.left, box.top, 0])
    played = rasterize(screen, faces, (48, 64)).mask[0].numpy()
    assert (played != (np.array(Image.open(home / f"out/{frame}_mask.png")) > 0)).sum() <= 1
    assert np.median(colors[:, 0]) > 2 * np.median(colors[:, 2])  # a tan coat


def test_the_khronos_validator_accepts_the_file(home):
    for name in ("new.glb", "new_textured.glb"):
        info = validate(home / "out" / name)
        assert info["hasSkins"] and info["hasMorphTargets"] and info["animationCount"] == 1


def test_predict_can_guess_a_missing_mask_from_its_own_features(home, tmp_path):
    shutil.copy(home / "walk/frames/9.png", tmp_path)
    flags = ("--data", tmp_path / "9.png", "--masks.guess", "--output_dir", tmp_path / "out")
    assert "no mask" in predict(home, *flags).output
    ours, truth = (np.array(Image.open(path)) > 0 for path in (tmp_path / "out/9_mask.png", home / "walk/masks/9.png"))
    assert (ours & truth).sum() / (ours | truth).sum() > 0.6 and (tmp_path / "out/9.glb").exists()


def test_mistakes_get_a_message(home, tmp_path):
    assert "does not fit" in predict(home, "--model.legs", 0, "--output_dir", tmp_path, code=2).output
    assert "holds inputs" in predict(home, "--data", home / "walk", home / "new", "--output_dir", home, code=2).output
    (tmp_path / "other.json").write_text("[]")
    flags = ("--data", home / "walk", "--keypoints", tmp_path / "other.json")
    assert "annotates no two frames" in run(SCRIPT, *flags, *TINY_MODEL, code=2).output


def test_each_optimizer_moves_its_own_network_in_its_own_steps_on_two_ranks(tmp_path):
    flags = write_data(tmp_path, 2)
    flags += ["--aux_data", write_video(tmp_path / "birds", 3), "--aux_batch_size", 2, "--stages.aux_from", 0.5]
    flags += ["--max_steps", 4, "--save_every", 1, "--keep_checkpoints", 0, "--log_every", 1]
    flags += ["--stages.adversarial", 0.25, 0.75, "--real_masks", "input_view", "true"]
    run(SCRIPT, *flags, "--output_dir", tmp_path / "run", ranks=2)

    def moved(file):
        states = [load_file(checkpoint / file) for checkpoint in list_checkpoints(tmp_path / "run")]
        return [
            {name for name in a if not torch.equal(a[name], states[i + 1][name])} for i, a in enumerate(states[:-1])
        ]

    assert [len(names) for names in moved("model_1.safetensors")] == [4, 4, 0]
    parts = [{name.split(".")[0] for name in names} for names in moved("model.safetensors")]
    assert all({"backbone", "bank", "fields", "view_head", "articulator"} <= names for names in parts)
    assert ["fields.offsets.output.weight" in names for names in moved("model.safetensors")] == [False, False, True]
    rows = metric_rows(tmp_path / "run")
    assert ["aux/mask" in row for row in rows] == [False, False, True, True]
    assert ["discriminator/penalty" in row for row in rows] == [False, True, True, False]
    histograms = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Tags()["histograms"]
    assert set(histograms) == {f"discriminator_logits/{kind}" for kind in ("input_view", "true", "random_view")}


@pytest.mark.parametrize("legs", [4, 0])
def test_one_video_with_flow_and_a_background_trains_alike_on_one_and_two_ranks(tmp_path, legs):
    video = write_video(tmp_path / "video", 8)
    Image.new("RGB", (64, 48), (30, 110, 60)).save(video / "frames/background_frame.jpg")
    (video / "flow").mkdir()
    for i in range(8):
        (video / f"flow/{i}.flo").write_bytes(b"PIEH" + struct.pack("<ii2f", 1, 1, 0.02, 0))
    flags = ("--data", video, *TINY_MODEL, "--model.legs", legs, "--clips.window", 3, "--max_steps", 3)
    rows = []
    for ranks in (1, 2):
        run(SCRIPT, *flags, "--log_every", 1, "--output_dir", tmp_path / str(ranks), ranks=ranks)
        rows.append({key: value for key, value in metric_rows(tmp_path / str(ranks))[-1].items() if "loss/" in key})
    assert rows[0]["loss/flow"] > 0 and rows[0]["loss/rehearsed_view"] > 0
    assert rows[1] == pytest.approx(rows[0], rel=0.01, abs=1e-6)


def test_a_wild_learning_rate_and_no_legs_still_end_in_a_model(tmp_path):
    flags = (*write_data(tmp_path, 2), "--learning_rate", 3, "--max_steps", 8, "--model.legs", 0)
    run(SCRIPT, *flags, "--output_dir", tmp_path / "run")
    assert 0 <= results(tmp_path / "run")["val"]["mask_iou"] <= 1


def test_demo_data_is_checked_and_scored_on_all_three_metrics(home, tmp_path):
    write_demo(tmp_path / "demo", train_videos=0, frames=3, size=48, cell=0.1)
    output = run(SCRIPT, "--mode", "check", "--data", tmp_path / "demo", "--output_dir", tmp_path / "check").output
    assert "longneck: 3 frames of 1 video, 1 with mesh, 3 with keypoints" in output
    run(
        SCRIPT,
        "--mode",
        "eval",
        "--checkpoint",
        home / "run",
        "--data",
        tmp_path / "demo",
        "--output_dir",
        tmp_path / "e",
    )
    scores = results(tmp_path / "e")["val"]
    assert all(0 < scores[prefix + name] < 1 for prefix in ("", "baseline/") for name in ("mask_iou", "pck", "chamfer"))


def test_the_manuals_snippet_and_arrays_agree_with_predict(home, tmp_path, monkeypatch):
    manual = (ROOT / "docs/reconstruction.md").read_text()
    snippet = re.search(r"## From Python.*?```python\n(.*?)```", manual, re.S)[1]
    predict(home, "--data", home / "new", "--output_dir", tmp_path / "out")
    shutil.copytree(home / "new", tmp_path / "my_input")
    (tmp_path / "runs/reconstruction").mkdir(parents=True)
    shutil.copy(home / "run/model.safetensors", tmp_path / "runs/reconstruction")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path / "cache"))
    before, names = contents(tmp_path), {}
    exec(snippet, names)

    def arrays(pattern):
        return np.stack([Image.open(tmp_path / pattern.format(i)) for i in range(10)])

    predictor = Predictor.load("runs/reconstruction", "cpu", masks={"guess": True})
    for result in (names["result"], predictor(arrays("my_input/frames/{}.png"), arrays("my_input/masks/{}.png"))):
        assert np.array_equal(result.masks, arrays("out/{}_mask.png") > 0) and not result.guessed.any()
    screen = project(torch.tensor(result.vertices[8:9]), torch.tensor(result.intrinsics[8]))
    assert (rasterize(screen, torch.tensor(result.faces), (48, 64)).mask[0].numpy() != result.masks[8]).sum() <= 1
    refined = Predictor.load("runs/reconstruction", refine_steps=15)("my_input")
    assert np.array_equal(refined.masks, arrays(str(home / "out/{}_mask.png")) > 0)

    truth = arrays("my_input/masks/{}.png")[0] > 0
    guess = predictor(arrays("my_input/frames/{}.png")[0] / 255)
    assert guess.guessed.all() and (guess.masks[0] & truth).sum() / (guess.masks[0] | truth).sum() > 0.6
    assert contents(tmp_path) == before


def test_the_predictor_refuses_what_it_cannot_read(home):
    predictor, frame = Predictor.load(home / "run"), np.zeros((48, 64, 3), np.uint8)
    for arguments, words in (
        ((frame.transpose(2, 0, 1),), r"\[height, width, 3\]"),
        ((frame + 2.0,), "floats in 0..1"),
        (([frame, frame], [frame]), "2 frames and 1 masks"),
        ((frame, frame[..., 0]), "empty mask"),
        ((home,), "2 videos"),
        (("nowhere",), "does not exist"),
    ):
        with pytest.raises(UserError, match=words):
            predictor(*arguments)
    with pytest.raises(UserError, match="Did you mean refine_steps"):
        Predictor.load(home / "run", refine_step=3)


def test_the_validation_loss_has_the_training_terms_and_is_the_same_in_eval_on_two_ranks(home, tmp_path):
    scores, last = results(home / "run")["val"], metric_rows(home / "run")[-1]
    losses = {key: value for key, value in scores.items() if key.startswith("loss/")}
    assert set(losses) == {key for key in last if key.startswith("loss/")}
    assert 0.5 < scores["loss/total"] / last["loss/total"] < 2
    run(SCRIPT, "--mode", "eval", "--checkpoint", home / "run", "--output_dir", tmp_path, ranks=2)
    assert {key: results(tmp_path)["val"][key] for key in losses} == pytest.approx(losses, rel=1e-4)


def test_overfit_scores_the_frames_that_it_trains_on_and_adds_nothing(tmp_path):
    flags = (*write_data(tmp_path, 2), "--aux_data", write_video(tmp_path / "birds", 3), "--log_every", 1)
    run(SCRIPT, *flags, "--overfit", 2, "--max_steps", 6, "--learning_rate", 1e-12, "--output_dir", tmp_path / "run")
    (name, scores), rows = *results(tmp_path / "run").items(), metric_rows(tmp_path / "run")
    assert (name, scores["count"]) == ("overfit", 4)
    assert not any(key.startswith(("aux/", "discriminator/")) for row in rows for key in row)
    assert scores["loss/mask"] == pytest.approx((rows[-1]["loss/mask"] + rows[-2]["loss/mask"]) / 2, rel=0.1)


def test_a_run_outlives_the_moving_of_its_files_and_weights_outlive_their_backbone(tmp_path):
    transformers = pytest.importorskip("transformers")
    tiny = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic")
    transformers.ResNetModel(tiny).save_pretrained(tmp_path / "encoder")
    write_video(tmp_path / "tan", 5)
    write_video(tmp_path / "birds", 3, color=(90, 120, 220))
    flags = [*TINY_MODEL, "--model.backbone", tmp_path / "encoder", "--backbone_weights", "auto", "--max_steps", 4]
    flags += ["--model.freeze_backbone", "--output_dir", tmp_path / "run"]
    output = run(SCRIPT, *flags, "--data", tmp_path / "tan", "--aux_data", tmp_path / "birds", "--stop_after", 2).output
    assert "Feature targets: backbone" in output
    moved = [(tmp_path / name).rename(tmp_path / f"{name}_moved") for name in ("tan", "birds")]
    assert "step_00000002" in run(SCRIPT, *flags, "--data", moved[0], "--aux_data", moved[1]).output

    pretrained, trained = (load_file(tmp_path / name / "model.safetensors") for name in ("encoder", "run"))
    name = "encoder.stages.0.layers.0.layer.0.convolution.weight"
    assert all(torch.equal(trained[f"{part}.net.{name}"], pretrained[name]) for part in ("backbone", "feature_network"))
    shutil.rmtree(tmp_path / "encoder")
    assert Predictor.load(tmp_path / "run/model.safetensors")(moved[0]).vertices.shape[0] == 5
