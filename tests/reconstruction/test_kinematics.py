from dataclasses import replace

import pytest
import torch

from tasks.reconstruction.geometry.kinematics import handles, jacobian, nudged, places, twins
from tasks.reconstruction.geometry.rendering import to_screen
from tasks.reconstruction.model.corrector import nearer_way_round
from tasks.reconstruction.model.network import AnimalModel, ModelConfig, Stage
from tasks.vision.raster import coverage


def posed_model(frames, legs=4):
    """An untrained model with a body plan, its shape, and a pose at rest in some frames."""
    torch.manual_seed(0)
    cfg = ModelConfig(legs, backbone="tiny", width=8, fine_cell=0.15, input_size=16, body_plan=True)
    model = AnimalModel(cfg, 3, 1, continuous=True)
    with torch.no_grad():
        shape = model.rest_shape(torch.empty(0), Stage())
        pose, _ = model.estimate_pose(model.encode(torch.rand(frames, 4, 16, 16)), shape, None, Stage())
    return model, shape, pose


@pytest.mark.parametrize("legs", [4, 0])
def test_the_jacobian_is_autograds(legs):
    _, shape, pose = posed_model(1, legs)
    values = torch.cat([torch.randn(3) / 2, torch.randn(3), 0.4 * torch.randn(pose.joints.numel())])

    def as_pose(values):
        return replace(pose, position=values[None, :3], view=values[None, 3:6], joints=values[6:].view(1, -1, 3))

    wanted = torch.autograd.functional.jacobian(lambda x: places(handles(shape.skeleton, as_pose(x))).flatten(), values)
    torch.testing.assert_close(jacobian(shape.skeleton, as_pose(values))[0], wanted, atol=1e-4, rtol=1e-4)


def test_nudges_reach_another_poses_places_within_the_limits():
    model, shape, pose = posed_model(3)
    limits = model.articulator.limits
    other = replace(pose, joints=limits * (torch.rand_like(pose.joints) - 0.5), position=pose.position + 0.2)
    wanted = places(handles(shape.skeleton, other))
    assert (wanted - places(handles(shape.skeleton, pose))).abs().max() > 0.5
    for _ in range(4):
        pose = nudged(shape.skeleton, pose, wanted - places(handles(shape.skeleton, pose)), limits)
    assert (wanted - places(handles(shape.skeleton, pose))).abs().max() < 0.03
    assert (nudged(shape.skeleton, pose, 5 * wanted, limits).joints.abs() <= limits).all()


def test_each_pair_of_legs_is_judged_the_nearer_way_round():
    wanted = torch.randn(1, 25, 2)
    front_traded = [twin if number < 14 else number for number, twin in enumerate(twins(20))]
    assert front_traded[8:14] == [11, 12, 13, 8, 9, 10]
    assert torch.equal(nearer_way_round(wanted, wanted[:, front_traded] + 0.01), wanted[:, front_traded])


def test_the_corrector_learns_to_lay_a_pose_on_a_mask():
    model, shape, pose = posed_model(8)
    pose.view[:] = torch.tensor([0, torch.pi / 2, 0])
    optimizer = torch.optim.Adam(model.corrector.parameters(), 5e-3)
    for _ in range(60):
        truth = replace(pose, position=pose.position + 0.5 * (torch.rand(8, 3) - 0.5) * torch.tensor([1, 1, 0]))
        mask = coverage(to_screen(shape.posed(truth), 32), shape.faces, (32, 32)).float()
        wanted = places(handles(shape.skeleton, truth))
        corrected, aims = model.corrected(shape, pose, mask)
        optimizer.zero_grad()
        sum((aim - wanted).abs().mean() for aim in aims).backward()
        optimizer.step()
    before, after = ((places(handles(shape.skeleton, each)) - wanted).abs().mean() for each in (pose, corrected))
    assert after < 0.5 * before
