"""The pose finder and the lifter, with a tiny random encoder in place of DINOv2."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import quartet
import train_hmr
from common import UserError, parse_config
from tasks.hmr import pretraining
from tasks.hmr.data import close_ups
from tasks.hmr.data.close_ups import CloseUps
from tasks.hmr.data.mocap import Mocap, everyday_poses
from tasks.hmr.data.prepare import prepare
from tasks.hmr.data.samples import collate
from tasks.hmr.geometry.draws import Draws
from tasks.hmr.geometry.guide import COHERENT_ODDS, FOUND_WITHIN, imitate_finder
from tasks.hmr.geometry.joints import MIRRORED_GUIDE
from tasks.hmr.geometry.poses import mirror_rotations
from tasks.hmr.losses import finder_loss
from tasks.hmr.model.finder import Head, read_peaks
from tasks.hmr.model.layers import cell_centres
from tests.cli import results, run
from tests.hmr.tiny import STANDING, coco_content, write_data, write_json

SCRIPT = "train_hmr.py"
SMALL_FINDER = ("--finder.patches", 4, "--finder.crops", 48, "--finder.steps", 4, "--finder.lifter_steps", 3)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("finder")
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=1, patch_size=6, image_size=24)
    Dinov2Model(config).save_pretrained(folder / "encoder")
    flags = (*write_data(folder, 2), "--backbone_weights", "auto", "--finder.model", folder / "encoder", *SMALL_FINDER)
    return [*map(str, flags), "--max_steps", "2", "--batch_size", "4", "--blank_guides", "0.5"]


def configure(*flags):
    return parse_config(train_hmr.Config, train_hmr.PRESETS, list(map(str, flags)))


def pretrained(command, folder, *flags):
    cfg = configure(*command, "--output_dir", folder, *flags)
    torch.manual_seed(cfg.seed)
    bodies = train_hmr.Bodies()
    model = train_hmr.network_from_facts(cfg.model, bodies.of(), pretraining.finder_facts(cfg))
    train_sets, _, val_sets = train_hmr.load_data(cfg, model.close_up)
    pretraining.pretrain(model, train_sets, bodies, cfg, torch.device("cpu"))
    return model.eval(), [*train_sets, *val_sets.values()], bodies


def test_a_run_resumes_exactly_and_its_weights_need_nothing_else(command, tmp_path, monkeypatch):
    encoder = shutil.copytree(command[command.index("--finder.model") + 1], tmp_path / "encoder")
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path / "cache"))
    flags = (*command, "--finder.model", encoder, "--guide", "none", "--output_dir", tmp_path / "run")
    run(SCRIPT, *flags, "--save_every", 1)
    whole = load_file(tmp_path / "run/model.safetensors")
    assert {"finder/pck10", "finder/pck20"} <= results(tmp_path / "run")["val"].keys()
    assert torch.equal(
        whole["finder.encoder.net.layernorm.bias"], load_file(encoder / "model.safetensors")["layernorm.bias"]
    )

    for gone in (encoder, tmp_path / "cache", tmp_path / "run/checkpoints/step_00000002"):
        shutil.rmtree(gone)
    (tmp_path / "run/model.safetensors").unlink()
    assert "step_00000001" in run(SCRIPT, *flags).output
    resumed = load_file(tmp_path / "run/model.safetensors")
    assert all(torch.equal(resumed[key], value) for key, value in whole.items())
    assert not (tmp_path / "cache/hmr").exists()
    assert len(quartet.load(tmp_path / "run")(np.zeros((60, 80, 3), np.uint8), boxes=[[10, 5, 20, 45]])) == 1


def test_a_second_start_trains_nothing_and_a_changed_option_is_noticed(command, tmp_path, monkeypatch):
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path / "cache"))
    first = pretrained(command, tmp_path)[0].state_dict()
    trained = []
    monkeypatch.setattr(pretraining, "_minimise", lambda *arguments: trained.append(arguments[-1]))
    second = pretrained(command, tmp_path)[0].state_dict()
    assert not trained and all(torch.equal(second[key], value) for key, value in first.items())
    pretrained(command, tmp_path, "--seed", 1)
    assert trained == ["finder", "finder", "lifter"]
    assert len(list(tmp_path.glob("cache/hmr/features-*"))) == 1
    pretrained(command, tmp_path, "--read.focal_length", 50)
    assert len(list(tmp_path.glob("cache/hmr/features-*"))) == 2


def test_both_networks_are_trained_on_data_without_motion_capture(command, tmp_path, monkeypatch):
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path / "cache"))
    trained = []
    monkeypatch.setattr(pretraining, "_minimise", lambda *arguments: trained.append(arguments[-1]))
    pretrained(command, tmp_path, "--data", command[2], "--generated_poses", 0)
    assert trained == ["finder", "finder", "lifter"]


def test_it_guides_only_those_without_a_guide_and_a_mirror_mirrors_it(command, tmp_path):
    model, (motion, photos, _), bodies = pretrained(command, tmp_path)
    model.finder.calibration.copy_(torch.tensor([1.0, 5.0]))  # it has hardly learned, and would be sure of nothing
    samples = [photos.sample(0, None), photos.sample(1, None), motion.sample(0, None)]
    samples[1]["guide"] = np.zeros_like(samples[1]["guide"])
    batch = prepare(collate(samples), bodies, "labels")
    assert batch["close_up"].shape == (3, 3, 24, 24) and batch["close_up"][2].std() > 0.01
    out = model(batch)
    assert (out["found"][..., 2] > 0).any(1).tolist() == [False, True, False]
    given = model(batch | {"guide": batch["guide"] + out["found"]})
    assert not given["found"].any() and torch.equal(given["keypoints"], out["keypoints"])

    found, mirrored = (model.finder(images, batch["box"]) for images in (batch["close_up"], batch["close_up"].flip(-1)))
    torch.testing.assert_close(mirrored[:, MIRRORED_GUIDE] * torch.tensor([-1, 1, 1]), found, atol=1e-4, rtol=0)
    flip, guide = torch.tensor([-1, 1, 1]), batch["guide"] + out["found"]
    other = model(batch | {"image": batch["image"].flip(-1), "guide": guide[:, MIRRORED_GUIDE] * flip})
    np.testing.assert_allclose(
        mirror_rotations(other["rotations"].detach().numpy()), out["rotations"].detach(), atol=1e-5
    )
    torch.testing.assert_close(other["camera"] * flip, out["camera"])
    del batch["close_up"]
    with pytest.raises(UserError, match="Give the Reader close_up"):
        model(batch)


@pytest.mark.parametrize(
    "flags", [("--backbone_weights", "none"), ("--preset", "paper"), ("--overfit", 2), ("--finder.model", "none")]
)
def test_these_runs_have_no_finder(flags, tmp_path):
    assert pretraining.finder_facts(configure("--data", tmp_path, "--output_dir", tmp_path / "run", *flags)) == {}


def test_the_demo_has_none_and_a_wrong_encoder_is_refused(tmp_path):
    from transformers import ResNetConfig, ResNetModel

    assert pretraining.finder_facts(configure("--output_dir", tmp_path / "run")) == {}
    ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[4] * 4, depths=[1] * 4)).save_pretrained(
        tmp_path / "resnet"
    )
    for name, message in ((tmp_path / "resnet", "not a vision transformer"), (tmp_path, "or `none` to do without")):
        with pytest.raises(UserError, match=message):
            pretraining.finder_facts(
                configure("--data", tmp_path, "--output_dir", tmp_path / "run", "--finder.model", name)
            )


def test_close_ups_are_bounded_and_their_labels_turn_with_them(reader, bodies, tmp_path, monkeypatch):
    content = coco_content(tmp_path, 8)
    for person in content["annotations"]:
        person["keypoints"][:15] = [0] * 15  # a set without faces
    photos, motion = reader.read(write_json(tmp_path / "people.json", content)), Mocap([everyday_poses()], 32)
    for sets, count, expected in (([photos], 1000, (96, 96)), ([photos, motion], 20, (20, 12)), ([motion], 9, (9, 0))):
        chosen = CloseUps(sets, count, 24, bodies)
        assert (len(chosen), chosen.photo_count) == expected

    batches = []
    for turned in (0, 1):
        monkeypatch.setattr(close_ups, "TURNED", turned)
        batches += CloseUps([photos], 8, 24, bodies).batches()
    plain, turned = (
        torch.nn.functional.grid_sample(batch["image"], batch["keypoints"][:, None, :, :2], align_corners=False)
        for batch in batches
    )
    assert not torch.equal(batches[0]["image"], batches[1]["image"])
    torch.testing.assert_close(turned, plain, atol=1e-4, rtol=0)
    assert batches[0]["counts"].tolist() == [[False] * 5 + [True] * 12] * 8
    assert batches[0]["held_out"].sum() == 2


def test_the_maps_that_the_loss_asks_for_decode_to_their_keypoints():
    cells, keypoints = cell_centres(14, 14), torch.tensor([[[0.31, -0.52, 1], [0, 0, 0]]])
    log_probabilities = torch.zeros(1, 2, 197, requires_grad=True)
    finder_loss(log_probabilities, keypoints, torch.ones(1, 2, dtype=torch.bool), cells).backward()
    wanted = -2 * log_probabilities.grad
    assert wanted[0, :, -1].tolist() == [0, 1]
    maps = wanted[..., :-1]
    points, odds = read_peaks(0.6 * maps + 0.4 * maps.flip(-1), cells)  # with a weaker peak far away
    torch.testing.assert_close(points[0, 0], keypoints[0, 0, :2], atol=0.02, rtol=0)
    assert 0.5 < odds[0, 0].sigmoid() < 0.6 and odds[0, 1].sigmoid() < 0.01


def test_backs_are_told_from_fronts_by_what_is_in_the_box():
    torch.manual_seed(0)
    head, backs, box = Head(3, 6).requires_grad_(False), torch.arange(64) % 4 == 0, torch.full((64, 2), 1.2)
    keypoints = torch.tensor(np.column_stack([STANDING - 0.5, np.ones(17)]), dtype=torch.float32).repeat(64, 1, 1)
    keypoints[backs, :, 0] *= -1
    features, in_box = torch.randn(64, 36, 3), (head.cells.abs() < 0.6).all(-1)
    features[..., 0] = torch.where(in_box, backs[:, None] + 5.0, 20 * features[..., 0])
    pretraining._fit_facing(head, features.half().numpy(), {"box": box, "keypoints": keypoints}, np.arange(48))
    facing = head.summary(features[48:], box[48:]) @ head.facing[:-1] + head.facing[-1]
    assert torch.equal(facing < 0, backs[48:])


def test_the_imitations_errors_follow_its_confidence_and_calibration_finds_how():
    generator = torch.Generator().manual_seed(0)
    true = torch.tensor(np.column_stack([1.6 * STANDING - 0.8, np.ones(17)]), dtype=torch.float32).expand(2000, -1, -1)
    imitated = imitate_finder(true, Draws(torch.rand(2000, 80, generator=generator)))[:, 5:]  # eyes are too near
    confidence = imitated[..., 2][imitated[..., 2] > 0]
    right = ((imitated - true[:, 5:])[..., :2].norm(dim=-1) <= FOUND_WITHIN)[imitated[..., 2] > 0].float()
    slope, offset = pretraining.logistic_fit(2 * (confidence.logit() + COHERENT_ODDS) + 1, right)
    assert slope == pytest.approx(0.5, abs=0.05) and offset == pytest.approx(-0.5, abs=0.2)
    assert pretraining.logistic_fit(torch.full((50,), 9.0), torch.ones(50)).abs().max() < 2
