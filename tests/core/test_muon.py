"""The Muon optimizer."""

import copy

import pytest
import torch
from torch import nn

from common.muon import BLOCK, GAIN, Muon, orthogonalised


def take_steps(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        model(torch.randn(2, 8, 5, 5, generator=torch.Generator().manual_seed(seed))).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("scale", [1e-12, 1, 1e6])
@pytest.mark.parametrize("shape", [(24, 200), (200, 24)])
def test_it_evens_out_singular_values_and_keeps_their_directions(shape, scale):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    evened = left.T @ orthogonalised(scale * left * torch.logspace(0, -1.7, 24) @ right) @ right.T
    assert 0.65 < evened.diag().min() < evened.diag().max() < 1.25
    assert (evened - evened.diag().diag()).abs().max() < 0.01


def test_blocks_of_rows_are_evened_out_apart_and_zeros_stay():
    rows = torch.randn(BLOCK, 3 * BLOCK)
    first, second = orthogonalised(torch.cat([rows, 0 * rows])).split(BLOCK)
    torch.testing.assert_close(first, orthogonalised(rows))
    assert not second.any()


@pytest.mark.parametrize(("size", "counts_as"), [(0.25, 0.25), (2.5, 2.5), (0, (3 * 144) ** -0.5)])
def test_a_step_is_a_share_of_the_filters_size(size, counts_as):
    torch.manual_seed(0)
    filters = nn.Parameter(torch.full((32, 16, 3, 3), float(size)))
    filters.grad = torch.randn_like(filters)
    Muon([filters], lr=0.01).step()
    assert (size - filters).square().mean().sqrt().item() == pytest.approx(0.01 * GAIN * counts_as, rel=0.25)
    assert torch.cosine_similarity((size - filters).flatten(), filters.grad.flatten(), dim=0) > 0.9


def test_narrow_layers_and_biases_follow_adamw():
    ours = nn.Conv2d(8, 2, 3)
    theirs = copy.deepcopy(ours)
    take_steps(ours, Muon(ours.parameters(), 0.01, weight_decay=0.1), range(4))
    take_steps(theirs, torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1), range(4))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_its_state_resumes_exactly_and_the_memory_layout_does_not_matter():
    model = nn.Conv2d(8, 16, 3)
    other_layout = copy.deepcopy(model).to(memory_format=torch.channels_last)
    optimizer = Muon(model.parameters())
    take_steps(model, optimizer, range(2))
    resumed = copy.deepcopy(model)
    restored = Muon(resumed.parameters())
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_steps(model, optimizer, range(2, 4))
    take_steps(resumed, restored, range(2, 4))
    take_steps(other_layout, Muon(other_layout.parameters()), range(4))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(other_layout.state_dict(), model.state_dict())


def test_a_faded_momentum_gives_no_huge_step():
    assert all(orthogonalised(torch.randn(64, 576) * 10.0**-power).norm() < 10 for power in range(32))
