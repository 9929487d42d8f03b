"""Matching from coarse to fine, and the use of sparse points in prediction."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from common import parse_config
from tasks.depth.data.dataset import DepthRange, DepthSet, ViewConfig
from tasks.depth.data.records import DepthPoints, Scene
from tasks.depth.data.views import load_depth, rays
from tasks.depth.geometry.warping import pixel_rays, project
from tasks.depth.model.network import FusionDepth, ModelConfig
from tasks.depth.model.refiner import Refiner, level_sizes, step_size
from tasks.depth.model.scanlines import settle
from tasks.depth.predict.predictor import PredictConfig, Predictor
from train_depth import PRESETS, Config

SMALL = ModelConfig(backbone="tiny", planes=12, bins=8, widths=(16, 16, 16, 16), head_width=16, refine=True)


def batch_of(frames, **views):
    data = DepthSet([Scene("room", frames)], ViewConfig(**views), DepthRange(0.5, 3, 10))
    return default_collate([data.sample(5, None)])


def test_the_levels_double_up_to_the_images_size():
    assert level_sizes((360, 540), (128, 192)) == [(90, 135), (180, 270), (360, 540)]
    assert level_sizes((128, 192), (128, 192)) == [(64, 96), (128, 192)]


def test_a_step_is_a_pixel_of_parallax():
    camera = torch.tensor([[500.0, 0, 15], [0, 500, 10], [0, 0, 1]])
    pose = torch.eye(4)
    pose[:3, 3] = torch.tensor([0.3, 0.1, 0.02])
    batch = {"intrinsics": camera.expand(1, 2, 3, 3), "source_from_reference": pose[None, None]}
    directions, log_depth = pixel_rays(camera[None], (20, 30)), torch.linspace(0, 1, 30).expand(1, 1, 20, 30)
    depths = torch.cat([log_depth, log_depth + step_size(log_depth, directions, batch)], 1).exp()
    grid, _ = project(depths, directions, camera[None], pose[None], (1000, 1000))
    assert (500 * grid.diff(dim=1).norm(dim=-1)).numpy() == pytest.approx(1, rel=0.06)


def test_even_untrained_it_moves_a_wrong_depth_towards_the_truth(frames):
    torch.manual_seed(0)
    batch = batch_of(frames, angle=10)
    truth = batch["depth"].log()
    maps = torch.stack([truth + 0.15, torch.ones_like(truth)], 1)
    refined = Refiner()(maps, batch, truth.shape[-2:], rounds=3)
    assert abs((refined - truth).median()) < 0.1


def test_the_branches_see_the_size_that_they_learned_and_the_rest_is_as_large_as_the_input(frames):
    model, seen = FusionDepth(replace(SMALL, branch_pixels=24 * 32, shrink=1)).eval(), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[-2:]))
    outputs = model(batch_of(frames, pixels=24 * 32, eval_pixels=10**6))
    assert seen == [(24, 32)]
    assert {outputs[name].shape[1:] for name in outputs if "plane" not in name} == {frames[0].size}


@pytest.mark.parametrize("flag", ["--model.no_refine", "--views.published"])
def test_branches_that_nothing_shrinks_images_for_are_given_the_training_size(flag):
    cfg = parse_config(Config, PRESETS, [flag])
    assert (cfg.model.branch_pixels, cfg.views.eval_pixels) == (0, 0)


def test_training_stores_that_size_and_has_no_lean():
    cfg = parse_config(Config, PRESETS, ["--views.pixels", "5000"])
    assert (cfg.model.branch_pixels, cfg.model.eval_near_bias) == (5000, 0)


def with_points(frames, scale):
    """Every 37th pixel as a sparse point, in a world that is larger by `scale`."""
    for frame in frames:
        depth, pose = scale * load_depth(frame, frame.size), frame.world_from_camera.copy()
        points = (np.dstack([rays(frame.intrinsics, frame.size), np.ones(frame.size)]) * depth[..., None]).reshape(
            -1, 3
        )
        pose[:3, 3] *= scale
        label = DepthPoints(points[::37].copy, np.eye(4))
        yield replace(frame, world_from_camera=pose, depth=label, points=label)


def test_sparse_points_set_the_range_and_the_single_views_scale(frames):
    facts = {"ranges": [{"near": 0.5, "typical": 2, "far": 8}]}
    predictor = Predictor(FusionDepth(SMALL), PredictConfig(SMALL), SimpleNamespace(facts=facts))
    data = predictor.prepare(Scene("statue", list(with_points(frames, 40)), sparse=True, metric=False))
    truth = 40 * np.stack([load_depth(frame, frame.size) for frame in frames])
    assert 0.5 * truth.min() < data.span.near < truth.min() < truth.max() < data.span.far < 1.3 * truth.max()
    batch = default_collate([data.sample(3, None)])
    known = batch["anchors"] > 0
    assert (predictor.model(batch)["single"] / batch["anchors"])[known].median().item() == pytest.approx(1, abs=0.02)


def test_scores_never_see_the_points_that_they_are_taken_on(frames):
    assert "anchors" not in batch_of(list(with_points(frames, 1)))


def test_a_sensors_depth_plays_no_part_in_prediction(frames):
    predictor = Predictor(FusionDepth(SMALL), PredictConfig(SMALL), SimpleNamespace(facts={}))
    sets = [predictor.prepare(Scene("room", own)) for own in (frames, [replace(f, depth=None) for f in frames])]
    assert sets[0].span == sets[1].span
    assert "anchors" not in sets[0].sample(0, None)


def rectified_pair(reference, source):
    """Rays and a batch in which a depth of 100 / n shifts a point by n pixels."""
    camera, pose = torch.tensor([[100.0, 0, 32], [0, 100, 16], [0, 0, 1]]), torch.eye(4)
    pose[0, 3] = -1
    batch = {"intrinsics": camera.expand(1, 2, 3, 3), "source_from_reference": pose[None, None]}
    batch |= {"depth_range": torch.tensor([[1.0, 100]]), "images": torch.stack([reference, source])[None]}
    return pixel_rays(camera[None], (32, 64)), batch


def test_settling_finds_a_blank_post_before_a_wall_when_both_start_at_one_wrong_depth():
    torch.manual_seed(0)
    wall = 0.4 + 0.6 * torch.rand(3, 32, 80)
    reference, source = wall[..., :64].clone(), wall[..., 4:68].clone()
    reference[..., 36:44] = source[..., 27:35] = 0.05
    start = torch.full((1, 1, 32, 64), 100 / 6).log()
    shifts = 100 / settle(start, torch.full((1, 1, 1, 1), 0.01), *rectified_pair(reference, source))[0, 0].exp()
    assert shifts[:, 37:43].numpy() == pytest.approx(9, abs=1)  # the start still pulls a little
    assert shifts[:, 8:18].numpy() == pytest.approx(4, abs=0.5)


def test_settling_without_a_baseline_leaves_the_depth_alone():
    directions, batch = rectified_pair(*torch.rand(2, 3, 32, 64))
    batch["source_from_reference"] = torch.eye(4)[None, None]
    start = torch.full((1, 1, 32, 64), 10.0).log()
    settled = settle(start, torch.full((1, 1, 1, 1), 0.007), directions, batch)
    assert settled.exp().numpy() == pytest.approx(10, rel=0.04)


def test_settling_keeps_what_is_too_far_for_any_parallax():
    wall, start = torch.rand(3, 32, 64), torch.full((1, 1, 32, 64), 90.0).log()
    settled = settle(start, torch.full((1, 1, 1, 1), 0.05), *rectified_pair(wall, wall.roll(-1, 2)))
    assert settled.exp().numpy() == pytest.approx(90, rel=1e-3)
