from dataclasses import replace

import numpy as np
import pytest
import torch

from tasks.hmr.geometry.joints import MIRRORED
from tasks.hmr.predict.smoothing import Curves, Poses, flipped, smooth_motion
from tasks.vision.rotations import axis_angle_to_matrix
from tests.hmr.motions import twirl


def smoothed(estimates, body, seconds=None):
    seconds = estimates.seconds if seconds is None else seconds
    return smooth_motion(estimates, np.ones(len(estimates.seconds)), seconds, body, 0.3, 1.5)


def errors(poses, truth, body):
    return poses.joints(body) - truth.joints(body)


@pytest.mark.parametrize("rate", [24, 60, 240])
def test_a_swing_of_the_stated_period_is_halved_at_any_rate(rate):
    seconds = np.cumsum(np.random.default_rng(0).uniform(0.9, 1.1, 6 * rate)) / rate
    for period, share in ((1, 0.5), (3, 1), (0.3, 0)):
        swing = torch.from_numpy(np.sin(2 * np.pi * seconds / period))[:, None]
        curve = Curves(seconds, seconds, np.ones(len(seconds))).through(swing, 1)
        assert curve[2 * rate : -2 * rate].abs().max() == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize("rate", [15, 30, 60])
def test_jitter_goes_and_the_motion_stays(bodies, rate):
    body, truth, generator = bodies.of(), twirl(np.arange(2 * rate) / rate), torch.Generator().manual_seed(0)
    turns, betas, zoom = (torch.randn(2 * rate, *shape, generator=generator) for shape in ((24, 3), (10,), (1,)))
    rotations = truth.rotations @ axis_angle_to_matrix(0.08 * turns)
    noisy = Poses(truth.seconds, rotations, truth.betas + 0.3 * betas, truth.pelvis * (1 + 0.06 * zoom))
    result = smoothed(noisy, body)
    before, after = errors(noisy, truth, body), errors(result, truth, body)
    assert after.norm(dim=-1).mean() < 0.8 * before.norm(dim=-1).mean()
    assert after.diff(2, dim=0).norm(dim=-1).mean() < 0.5 * before.diff(2, dim=0).norm(dim=-1).mean()
    assert result.pelvis[:, 2].diff().abs().max() < 0.1 < noisy.pelvis[:, 2].diff().abs().mean()
    assert (result.pelvis - truth.pelvis).norm(dim=-1).mean() < 0.12
    assert (result.betas == result.betas[0]).all()


def test_a_flipped_body_has_the_same_outline(bodies):
    poses = twirl(np.array([0.0, 0.4]))
    poses.pelvis[:] = torch.tensor([20.0, 5, 40])  # far, and off the axis
    both = [poses, replace(poses, rotations=flipped(poses.rotations, poses.pelvis))]
    ours, other = (each.joints(bodies.of()) + poses.pelvis[:, None] for each in both)
    assert (ours[..., :2] / ours[..., 2:] - (other[..., :2] / other[..., 2:])[:, MIRRORED]).abs().max() < 0.02 / 40
    assert (ours - other).norm(dim=-1).mean() > 0.15


def test_flips_and_glitches_leave_no_trace(bodies):
    body, truth = bodies.of(), twirl(np.arange(60) / 30)
    rotations, wrong = truth.rotations.clone(), [0, 7, 28, 29, 30, 31, 32, 59]
    rotations[wrong] = flipped(rotations[wrong], truth.pelvis[wrong])
    rotations[20, 0] = axis_angle_to_matrix(torch.tensor([0, 0, torch.pi])) @ rotations[20, 0]  # on its head
    rotations[45, 16] = axis_angle_to_matrix(torch.tensor([0, 0, 1.5]))  # one arm thrown up
    assert errors(smoothed(replace(truth, rotations=rotations), body), smoothed(truth, body), body).abs().max() < 0.03


def test_a_gap_is_filled_and_a_track_of_one_frame_stays(bodies):
    body, seconds = bodies.of(), np.arange(60) / 30
    result = smoothed(twirl(np.delete(seconds, range(25, 33))), body, seconds)
    assert errors(result, twirl(seconds), body)[25:33].norm(dim=-1).mean() < 0.04
    single = twirl(seconds[:1])
    assert torch.allclose(smoothed(single, body).pelvis, single.pelvis, atol=1e-5)
    assert errors(smoothed(single, body), single, body).abs().max() < 1e-5


def test_a_larger_shape_stands_further_away(bodies):
    body, poses = bodies.of(), twirl(np.arange(2.0))
    poses.betas, poses.pelvis = torch.zeros(2, 10), torch.tensor([[0.0, 0, 5]] * 2)
    poses.betas[:, 0] = torch.tensor([-2.0, 2])
    result = smoothed(poses, body)
    before, after = (each.joints(body) + each.pelvis[:, None] for each in (poses, result))
    assert (result.pelvis[:, 2] - 5).abs().min() > 0.2
    assert (before[..., :2] / before[..., 2:] - after[..., :2] / after[..., 2:]).norm(dim=-1).mean() < 0.02 / 5
