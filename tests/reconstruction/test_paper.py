"""The `paper` preset, and the published choices that it makes."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file

from common import UserError
from common.options import parse_config
from tasks.reconstruction import losses
from tasks.reconstruction.geometry.published_skeleton import fit_published_skeleton
from tasks.reconstruction.geometry.rendering import to_camera
from tasks.reconstruction.geometry.skeleton import Skeleton, bone_names, rotation_matrices
from tasks.reconstruction.model.deformation import OFFSET_SCALE, per_frame_fields
from tasks.reconstruction.model.discriminator import make_discriminator
from tasks.reconstruction.model.fields import StickFigure
from tasks.reconstruction.model.network import AnimalModel
from tasks.reconstruction.model.published import JoinedField
from tasks.reconstruction.model.stages import Stage, stage_at
from tasks.reconstruction.model.viewpoint import choose_by_score, free_views
from tasks.reconstruction.options import require_weights
from tasks.reconstruction.predict.export import write_predictions
from tasks.reconstruction.predict.predictor import Predictor
from tests.cli import metric_rows, results, run
from tests.reconstruction.test_geometry import bare, mesh_of
from tests.reconstruction.test_script import play_glb
from tests.reconstruction.tiny import TINY_MODEL, write_video
from train_reconstruction import PRESETS, Config, compute_losses

SHRUNK = [
    *("--model.backbone_stages", "1", "--model.input_size", "32", "--model.render_size", "32", "--model.width", "16"),
    *("--model.layers", "1", "--model.code_size", "16", "--model.octaves", "4", "--model.deformations", "3"),
    *("--model.coarse_cell", "0.3", "--model.fine_cell", "0.25", "--model.probe_points", "64"),
    *("--feature_size", "32", "--batch_size", "2", "--val_samples", "2", "--backbone_weights", "none"),
]
MAX_WAITS = 15


def paper(*flags):
    return parse_config(Config, PRESETS, ["--preset", "paper", *map(str, flags)])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a video in walk/, and the preset overfitted to it in run/."""
    home = tmp_path_factory.mktemp("paper")
    flags = ["--data", write_video(home / "walk", 5), "--output_dir", home / "run", "--report_to", "none"]
    run(
        "train_reconstruction.py",
        "--preset",
        "paper",
        *SHRUNK,
        *flags,
        "--overfit",
        2,
        "--max_steps",
        50,
        "--log_every",
        1,
    )
    return home


def test_it_learns_when_shrunk_only_in_size(home):
    first, scores = metric_rows(home / "run")[0], results(home / "run")["overfit"]
    assert scores["loss/total"] < 0.6 * first["loss/total"] and scores["loss/mask"] < 0.6 * first["loss/mask"]


def test_the_exported_file_plays_the_predicted_mesh_and_the_weights_remember_the_stage(home, monkeypatch):
    predictor = Predictor.load(home / "run", "cpu")
    assert predictor.model.legs_follow and (predictor.model.articulator.limits[9, 1:] == 0).all()
    torch.manual_seed(0)
    torch.nn.init.normal_(predictor.model.articulator.output.weight, std=1)
    torch.nn.init.normal_(predictor.model.fields["offsets"].output.weight, std=3)
    predictor.config.clips.max_frames = 1
    write_predictions(predictor, [home / "walk"], home / "out")
    played = to_camera(play_glb(home / "out/walk.glb", 0)[0])
    result = predictor(home / "walk")
    assert np.abs(result.joints).max() > 0.2
    assert np.array_equal(result.masks[0], np.array(Image.open(home / "out/0_mask.png")) > 0)

    def with_four_bones(skeleton, *pose, skin=Skeleton.skin):
        """As the file does, which keeps only a vertex's strongest."""
        strongest, bones = F.pad(skeleton.weights, (1, 0)).topk(4)  # with its root, so that ties fall the same way
        weights = torch.zeros_like(skeleton.weights).scatter_add(1, (bones - 1).clamp(0), F.normalize(strongest, p=1))
        return skin(replace(skeleton, weights=weights), *pose)

    monkeypatch.setattr(Skeleton, "skin", with_four_bones)
    assert (played - torch.from_numpy(predictor(home / "walk").vertices[0])).abs().max() < 1e-3


def test_the_networks_have_the_published_sizes():
    with torch.device("meta"):
        model = AnimalModel(paper().model, 16, 1, continuous=False)
    hidden_layers = {name: len(model.fields[name].hidden) + 2 for name in ("features", "offsets", "albedo")}
    assert hidden_layers == {"features": 5, "offsets": 5, "albedo": 8} and len(model.fields["distance"].weights) == 5
    assert model.bank.keys.shape == (60, 384) and model.bank.values.shape == (60, 128)
    assert sum(parameter.numel() for parameter in model.backbone.parameters()) == 21_670_272


CHOICES = [
    *("--model.hypotheses scored", "--model.heads separate", "--model.fields published", "--model.bank class_token"),
    *("--model.deformation per_frame", "--model.skeleton published", "--model.skeleton published --model.legs 0"),
    *("--model.articulator shared", "--model.discriminator stacked", "--model.unit_features", "--published_losses"),
    *("--model.shading_gradients", "--model.exact_slope"),
]


def gradients(flags):
    """Of one step with every part at work, from weights that are nowhere zero."""
    cfg = parse_config(Config, {}, [*TINY_MODEL, "--model.no_asymmetry", *flags.split()])  # of no use to two species
    torch.manual_seed(0)
    mask = F.pad(torch.ones(2, 8, 12), (2, 2, 4, 4))
    batch = {"input": torch.rand(2, 4, 16, 16), "image": torch.rand(2, 3, 16, 16), "mask": mask, "distance": mask / 9}
    batch |= {"valid": torch.ones_like(mask), "features": torch.randn(2, 3, 16, 16), "noise": torch.rand(2, 16)}
    batch["descriptors"] = torch.randn(2, 4, 6)
    model = AnimalModel(cfg.model, 3, 2, continuous=False)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    stage, judge = (
        replace(stage_at(2000, cfg, False), random_view=True),
        make_discriminator(cfg.model, model.species_size),
    )
    compute_losses(model(batch, stage), batch, 1, cfg, judge, stage)["total"].backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("flags", CHOICES)
def test_each_published_choice_works_alone_and_matters(flags):
    chosen, default = gradients(flags), gradients("")
    assert all(gradient is not None and gradient.isfinite().all() for gradient in chosen.values())
    assert chosen.keys() != default.keys() or any(not torch.equal(chosen[name], default[name]) for name in default)


@pytest.mark.parametrize("pitch", [False, True])
def test_a_scored_hypothesis_points_the_body_into_its_quadrant_without_a_lean(pitch):
    outputs = torch.zeros(1, 19)
    outputs[:, 4:8] = 0.5
    turns = rotation_matrices(free_views(outputs, pitch)[0][0])
    forward = torch.tensor([[1.0, pitch, 1], [1, pitch, -1], [-1, pitch, -1], [-1, pitch, 1]])
    torch.testing.assert_close(turns[:, :, 2], F.normalize(forward, dim=1))
    torch.testing.assert_close(turns[:, 1, 0], torch.zeros(4))  # the body's x stays level


@pytest.mark.parametrize(
    ("step", "share", "weight"),
    [
        (1000, 0.25, 1),
        (3000, 0.25, 0.5 + 2 / (1 + 3 * math.exp(-0.3))),
        (7000, 0.625, 4 / (1 + 3 * math.exp(-0.7))),
        (500_000, 0.85, 4 / (1 + 3 * math.exp(-1))),
    ],
)
def test_hypotheses_are_chosen_and_weighted_on_the_published_schedule(step, share, weight):
    torch.manual_seed(0)
    scores, noise = torch.tensor([1.1, 1.1, 1.0, 1.1]).expand(8000, 4), torch.rand(8000, 16)
    choice, weights = choose_by_score(scores, noise, stage_at(step, paper(), False))
    assert (choice == 2).float().mean() == pytest.approx(share, abs=0.02) and len(choice.unique()) == 4
    assert weights[choice == 2].mean() == pytest.approx(weight, rel=1e-4)
    assert (choose_by_score(scores, noise, Stage())[0] == 2).all()


def test_a_score_learns_its_own_frames_published_loss():
    """Both masks are a 4 x 4 square in 8 x 8 pixels. The second frame is drawn one column short."""
    mask = F.pad(torch.ones(2, 4, 4), (2, 2, 2, 2))
    alpha = mask.clone()
    alpha[1, :, 5] = 0
    pixel = alpha.flatten().nonzero()[:, 0]
    out = {"alpha": alpha, "pixel": pixel, "colors": torch.ones(len(pixel), 3), "features": torch.ones(len(pixel), 1)}
    batch = {"mask": 0.95 * mask + 0.01, "valid": torch.ones_like(mask), "distance": 1 - mask}
    batch |= {"image": torch.zeros(2, 3, 8, 8), "features": torch.full((2, 1, 8, 8), -7.0)}
    batch = losses.targets(out, batch, published=True, unit_features=True)
    # The eroded overlaps have 4 and 2 pixels, and the 4 missed pixels are an eighth of the side from the background.
    expected = torch.tensor([501 * 4, 501 * 2 + 5 * 4 + 50 * 4 / 8]) / 64
    chosen = {"chosen_score": expected + torch.tensor([0, 2]), "chosen_weight": torch.tensor([1.0, 3])}
    terms = losses.scored_terms(out | chosen, batch, unit_features=True)
    assert terms["hypothesis"].item() == pytest.approx(2, rel=1e-4)
    assert (terms["mask"].item(), terms["color"].item()) == pytest.approx((3 * 4 / 128, (4 + 3 * 2) / 128))


@pytest.mark.parametrize("follow", [False, True])
def test_the_published_legs_find_the_feet_and_follow_the_spine_once_told_to(follow):
    vertices, _ = mesh_of(bare(StickFigure(4, 1)))
    skeleton, names = fit_published_skeleton(vertices, 4, torch.tensor(follow)), bone_names(4)
    feet = skeleton.ends[[names.index(f"leg_{leg}_2") for leg in ("front_left", "back_right")]]
    torch.testing.assert_close(feet, torch.tensor([[0.32, -1.42, 0.6], [-0.32, -1.42, -0.95]]), atol=0.1, rtol=0)

    angles = torch.zeros(2, 20, 3)
    angles[0, 0, 0] = angles[1, 8, 2] = 0.5  # a bend of the spine, and a twist of a thigh
    bent, twisted = skeleton.transforms(angles)
    assert torch.allclose(bent[10], torch.eye(3, 4), atol=1e-5) != follow
    torch.testing.assert_close(twisted[8] @ F.pad(skeleton.ends[8], (0, 1), value=1), skeleton.ends[8])


@torch.no_grad()
def test_a_long_clips_deformations_become_a_few_morph_targets():
    torch.manual_seed(0)
    field, vertices = JoinedField(3, 4, 16, 3, 3, mirror=True), torch.randn(200, 3)
    codes = torch.lerp(*torch.randn(2, 1, 4), torch.linspace(0, 1, 30)[:, None])
    truth = torch.stack([OFFSET_SCALE * field(vertices, code) for code in codes]).flatten(1)
    fields, weights = per_frame_fields(field, vertices, codes, most=6)
    assert len(fields) == 6 and (weights @ fields.flatten(1) - truth).norm() < 0.1 * (truth - truth.mean(0)).norm()
    assert per_frame_fields(lambda points, code: 0 * points, vertices, codes, most=6)[1].abs().max() == 0


def test_the_exact_slope_agrees_with_differences_and_trains_the_field():
    torch.manual_seed(0)
    model = AnimalModel(paper(*SHRUNK, "--model.backbone", "tiny").model, 3, 1, continuous=False)
    shape = model.rest_shape(torch.randn(1, model.backbone.channels[-1]), Stage())
    exact = model.probe_distance(shape, (0, 0), 50)["slope"][50:]  # the points near the surface differ
    model.cfg.exact_slope, model.cfg.fine_cell = False, 1e-3
    torch.testing.assert_close(exact, model.probe_distance(shape, (0, 0), 50)["slope"][50:], atol=0.02, rtol=0)
    (exact - 1).square().mean().backward()
    assert model.fields["distance"].first.weight.grad.abs().sum() > 0


def test_missing_weights_are_refused_before_the_data_is_read(tmp_path, monkeypatch):
    def offline(repository, name):
        raise OSError

    monkeypatch.setattr("tasks.vision.pretrained._download", offline)
    save_file({"x": torch.zeros(1)}, tmp_path / "own.safetensors")
    flags = ("--output_dir", tmp_path / "run", "--data", tmp_path)
    require_weights(paper(*flags, "--backbone_weights", tmp_path / "own.safetensors"))
    with pytest.raises(UserError, match=r"vit_small_patch8_224\.dino"):
        require_weights(paper(*flags))
    with pytest.raises(UserError, match="dinov2-small"):
        require_weights(paper(*flags, "--backbone_weights", "none", "--features", "dinov2"))


def test_automatic_features_need_their_network_early_unless_the_data_has_files(tmp_path, monkeypatch):
    monkeypatch.setattr("tasks.vision.pretrained._download", lambda repository, name: tmp_path / "absent")
    monkeypatch.setattr("tasks.reconstruction.options.GLANCED_FILES", 1)
    data = write_video(tmp_path / "walk", 2)
    (data / "loop").symlink_to(data)
    cfg = parse_config(Config, {}, ["--data", str(data), "--output_dir", str(tmp_path / "run"), *TINY_MODEL])
    cfg.backbone_weights = "auto"
    for start in (None, tmp_path):
        with pytest.raises(UserError, match="features need their network's weights"):
            require_weights(replace(cfg, init_from=start))
    (data / "0.txt").touch()
    (data / "frames/0_feat16.png").touch()
    require_weights(cfg)
