import numpy as np
import pytest
import torch

from tasks.reconstruction import losses
from tasks.reconstruction.geometry.kinematics import handles, places
from tasks.reconstruction.predict.gait import likely_trades, swapped_legs, traded
from tests.reconstruction.test_kinematics import posed_model


@pytest.mark.parametrize("frames_a_stride", [9, 50])
@pytest.mark.parametrize("hips", [0.15, -0.15])
def test_feet_that_bounce_apart_are_made_to_pass_each_other(frames_a_stride, hips):
    phase = 2 * np.pi * np.arange(3 * frames_a_stride) / frames_a_stride + 1
    true = hips + 0.8 * np.sin(phase)
    seen = np.sign(hips) * np.abs(true)
    trades = likely_trades(seen, np.full(len(true), hips), np.ones(len(true)))
    clear = np.abs(true) > 0.3
    assert np.array_equal(np.where(trades, -seen, seen)[clear], true[clear])
    assert not likely_trades(true, np.full(len(true), hips), np.ones(len(true)))[clear].any()


def test_feet_that_only_come_near_are_left_alone():
    gaps = 0.55 + 0.25 * np.sin(np.arange(100) / 5)  # from behind, where a stride hardly shows
    assert not likely_trades(gaps, np.full(100, 0.55), np.full(100, 0.3)).any()


def test_feet_that_stay_together_for_long_say_nothing_of_what_follows():
    def trades(together):
        gaps = np.r_[np.linspace(0.8, 0.1, 8), np.linspace(0, 0.02, together), np.linspace(0.1, 0.8, 8)]
        return likely_trades(gaps, np.zeros(len(gaps)), np.ones(len(gaps)))

    assert trades(1).sum() >= 8 and not trades(20).any()


def walking(frames):
    model, shape, pose = posed_model(frames)
    pose.view[:] = torch.tensor([0, 1.75, 0])
    swing = 0.45 * (torch.arange(frames) / 3 + 0.5).sin()
    pose.joints[:, 8::3, 0] = torch.stack([swing, -swing, -swing, swing], 1)
    return shape.skeleton, pose, model.articulator.limits


def test_a_video_with_one_leg_always_ahead_becomes_a_walk_again():
    skeleton, truth, limits = walking(40)
    feet = places(handles(skeleton, truth))[:, 10:20:3, 0]
    bouncing = traded(skeleton, truth, feet[:, ::2] > feet[:, 1::2], limits)
    assert (bouncing.joints[:, 8::6, 0] > -0.25).all() and truth.joints[:, 8::6, 0].min() < -0.4
    steady = traded(skeleton, bouncing, swapped_legs(skeleton, bouncing, range(40)), limits)
    clear = truth.joints[:, 8, 0].abs() > 0.25
    assert torch.equal(steady.joints[clear, 8::3, 0].sign(), truth.joints[clear, 8::3, 0].sign())
    # The picture stays the same: the feet cover the same places, in another order.
    before, after = (places(handles(skeleton, pose))[:, 10:20:3, 0].sort().values for pose in (bouncing, steady))
    assert (before - after).abs().max() < 0.05
    assert torch.equal(steady.joints[:, :8], truth.joints[:, :8]) and torch.equal(steady.view, truth.view)
    assert not swapped_legs(skeleton, bouncing, range(0, 200, 5)).any()


def test_a_leg_pays_for_crossing_to_its_twins_side_but_not_for_striding():
    skeleton, pose, _ = walking(5)

    def loss(inwards):
        joints = pose.joints.clone()
        joints[:, 8, 2], joints[:, 11, 2] = -inwards, inwards
        left, right = skeleton.leg_joints(joints)[..., 0].unbind(2)
        return losses.crossing_loss({"joints": joints, "leg_gaps": left - right})

    assert loss(0.0) == 0 and loss(0.26) > 3 * loss(-0.26)
