from collections import Counter

import numpy as np
import pytest

from common.config import BaseConfig
from common.errors import UserError
from common.sampling import Sampler, permuted


class Numbers:
    def __init__(self, size, name=0, bad=()):
        self.size, self.name, self.bad = size, name, bad

    def __len__(self):
        return self.size

    def sample(self, index, rng):
        if index in self.bad:
            raise UserError(f"sample {index} is broken")
        return self.name, index, rng.random()


def sampler(sizes, batch_size=4, seed=0, **options):
    sources = [Numbers(size, name) for name, size in enumerate(sizes)]
    return Sampler(sources, BaseConfig(batch_size=batch_size, seed=seed), collate=list, **options)


def stream(sampler, steps):
    return [sample for step in range(steps) for sample in sampler.load(step)[0][0]]


@pytest.mark.parametrize("seed", range(30))
def test_each_epoch_shows_every_sample_once(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 40, rng.integers(1, 4)).tolist()
    everything = [(source, index) for source, size in enumerate(sizes) for index in range(size)]
    drawn = [sampler(sizes, seed=seed).locate(position) for position in range(2 * len(everything))]
    assert sorted(drawn[: len(everything)]) == sorted(drawn[len(everything) :]) == everything


@pytest.mark.parametrize("seed", range(20))
def test_ranks_and_micro_batches_only_divide_the_batch(seed):
    rng = np.random.default_rng(seed)
    world, parts, size, step = rng.integers(1, [4, 4, 4, 10**9]).tolist()
    drawing = sampler([7, 19], world * parts * size, seed, weights=[1, 2], in_turn=bool(seed % 2))
    pieces = [part for rank in range(world) for part in drawing.load(step, rank, world, parts)[0]]
    assert [len(part) for part in pieces] == [size] * (world * parts)
    assert [sample for part in pieces for sample in part] == drawing.load(step)[0][0]


def test_order_and_augmentation_change_with_epoch_seed_and_stream():
    first, second = np.array(stream(sampler([20]), 10)).reshape(2, 20, 3)
    assert first[:, 1].tolist() != second[:, 1].tolist()
    assert len({*first[:, 2], *second[:, 2]}) == 40
    assert stream(sampler([20]), 2) == stream(sampler([20]), 2)
    assert stream(sampler([20]), 2) != stream(sampler([20], seed=1), 2)
    assert stream(sampler([20]), 2) != stream(sampler([20], stream=1), 2)


def test_the_shuffle_is_unbiased():
    counts = np.zeros((10, 10))
    for key in range(3000):
        counts[range(10), [permuted(index, 10, key * 1000) for index in range(10)]] += 1
    assert np.abs(counts - 300).max() < 75  # 4.5 standard deviations


def test_a_huge_data_set_needs_no_table():
    places = [sampler([10**15]).locate(10**17 + position)[1] for position in range(100)]
    assert len(set(places)) == 100
    assert max(places) > 10**14


def test_sources_take_equal_turns_and_short_ones_repeat():
    drawing = sampler([2, 40, 9], in_turn=True)
    assert [{source for source, _, _ in drawing.load(step)[0][0]} for step in range(6)] == [{0}, {1}, {2}] * 2
    assert drawing.steps_per_epoch == 30
    assert sorted(index for source, index, _ in stream(drawing, 30) if source == 1) == list(range(40))


def test_weights_set_the_shares_even_over_a_short_stretch():
    shares = Counter(source for source, _, _ in stream(sampler([1000, 5, 50], weights=[1, 3, 0]), 10))
    assert shares == {0: 10, 1: 30}


def test_without_shuffling_a_source_is_read_in_order():
    assert [index for _, index, _ in stream(sampler([3], shuffle=False), 2)] == [0, 1, 2, 0, 1, 2, 0, 1]


def test_a_bad_sample_is_replaced_and_named():
    (batch,), faults = Sampler([Numbers(4, bad={2})], BaseConfig(batch_size=4), collate=list).load(0)
    assert len(batch) == 4
    assert 2 not in [index for _, index, _ in batch]
    assert set(faults) == {"sample 2 is broken"}
    with pytest.raises(UserError, match="in a row"):
        Sampler([Numbers(2, bad={0, 1})], BaseConfig()).load(0)


@pytest.mark.parametrize(("sizes", "weights"), [([], None), ([3, 0], None), ([3, 3], [1]), ([3, 3], [1, -1])])
def test_empty_sources_and_wrong_weights_are_refused(sizes, weights):
    with pytest.raises(UserError):
        sampler(sizes, weights=weights)
