import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from tasks.vision import rotations as rot

SPECIAL = Rotation.from_rotvec([[0, 0, 0], [np.pi, 0, 0], [0, np.pi, 0], [0, np.pi / 2, 0], [1e-7, 0, 0]])
ALL = Rotation.concatenate([Rotation.random(50, rng=0), SPECIAL, Rotation.from_euler("ZYX", [0.3, -np.pi / 2, 1])])
MATRICES = torch.from_numpy(ALL.as_matrix())


def test_conversions_agree_with_scipy():
    assert_close(rot.axis_angle_to_matrix(torch.from_numpy(ALL.as_rotvec())), MATRICES)
    assert_close(torch.from_numpy(Rotation.from_quat(rot.matrix_to_quaternion(MATRICES)).as_matrix()), MATRICES)
    angles = np.random.default_rng(0).normal(size=(5, 3))
    expected = torch.from_numpy(Rotation.from_euler("ZXY", angles).as_matrix())
    assert_close(rot.euler_to_matrix(torch.from_numpy(angles), "zxy"), expected)


def test_round_trips_hold_at_half_turns_and_in_gimbal_lock():
    assert_close(rot.axis_angle_to_matrix(rot.matrix_to_axis_angle(MATRICES)), MATRICES)
    assert_close(rot.euler_to_matrix(rot.matrix_to_euler_zyx(MATRICES), "zyx"), MATRICES)
    assert_close(rot.matrix_from_6d(3 * rot.matrix_to_6d(MATRICES[:3])), MATRICES[:3])  # a batch of 3 once broke cross


def test_gradient_is_finite_at_zero():
    zero = torch.zeros(3, requires_grad=True)
    rot.axis_angle_to_matrix(zero)[1, 0].backward()
    assert_close(zero.grad, torch.tensor([0.0, 0, 1]))


@pytest.mark.parametrize("target", [[0.0, 0.6, 0.8], [1.0, 0, 0], [-1.0, 0, 0]])
def test_rotation_between(target):
    source, target = torch.tensor([1.0, 0, 0]), torch.tensor(target)
    assert_close(rot.rotation_between(2 * source, target) @ source, target)


def test_procrustes_undoes_a_similarity_but_not_a_mirror():
    points = torch.randn(14, 3, generator=torch.Generator().manual_seed(0)).double()
    moved = 1.7 * points @ MATRICES[0].T + 3
    assert_close(rot.procrustes_align(moved, points), points)
    assert (rot.procrustes_align(moved * torch.tensor([-1, 1, 1]), points) - points).norm(dim=1).mean() > 0.3
    moved[0] = 100
    assert_close(rot.procrustes_align(moved, points, torch.arange(14) > 0)[1:], points[1:])
