import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from common import ranks
from common.metrics import Totals, global_counts


@pytest.mark.parametrize("seed", range(20))
def test_a_mean_does_not_depend_on_how_values_are_shared_out(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    values, world = rng.normal(1e6, 1, rng.integers(1, 30)), rng.integers(1, 6)
    shards = [Totals() for _ in range(world)]
    for chunk in np.split(values, np.sort(rng.integers(0, len(values), 4))):
        shards[rng.integers(world)].add({"error": torch.from_numpy(chunk), "odd": chunk[chunk % 2 > 1]})
    sent = []
    monkeypatch.setattr(ranks, "gather", lambda part: sent.append(part) or [part])
    for shard in shards:
        shard.collect()
    monkeypatch.setattr(ranks, "gather", lambda _: sent)
    result = shards[0].result("protocol")
    assert result["count"] == len(values)
    assert result["error"] == pytest.approx(values.mean(), rel=1e-14)
    assert ("odd" in result) == bool((values % 2 > 1).any())


def test_nan_is_not_hidden():
    totals = Totals()
    totals.add({"error": [1.0, math.nan]})
    assert math.isnan(totals.means()["error"])


def test_unequal_masks_give_the_global_mean():
    errors = [torch.tensor([1.0]), torch.tensor([2.0, 3.0, 4.0, 5.0]), torch.zeros(0)]
    alone = SimpleNamespace(num_processes=1, reduce=lambda tensor, _: tensor)
    counts = global_counts([{"pixels": torch.tensor(len(e)), "none": torch.tensor(0)} for e in errors], alone)
    assert sum(e.sum() / counts["pixels"] for e in errors) / 3 == pytest.approx(3.0)
    assert counts["none"] > 0
