"""The stateless sampler: the batch and its augmentation are a function of (seed, step), whatever the process count."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from torch.utils.data import default_collate

from common.config import BaseConfig
from common.errors import UserError

_MASK = (1 << 64) - 1
_ORDER, _SAMPLE, _STEP = range(3)  # kinds of random stream


class Source(Protocol):
    """A data set. `rng` is its only randomness, and None means evaluation. An unreadable sample raises UserError."""

    def __len__(self) -> int: ...
    def sample(self, index: int, rng: np.random.Generator | None) -> Any: ...


def _mix(*keys: int) -> int:
    """A 64-bit hash of some integers: SplitMix64's finaliser, chained."""
    x = 0
    for key in keys:
        x = (x + key + 0x9E3779B97F4A7C15) & _MASK
        x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
        x ^= x >> 31
    return x


def step_seed(seed: int, step: int, stream: int = 0) -> int:
    """A seed for the random choices of one step, the same on every rank."""
    return _mix(seed, _STEP, stream, step) >> 1


def permuted(index: int, size: int, key: int) -> int:
    """Element `index` of a shuffle of range(size), in constant time: a Feistel network, walked until it is in range."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        for turn in range(8):
            index = (index & low) << half | (index >> half) ^ _mix(key + turn, index & low) & low
        if index < size:
            return index


class Sampler:
    """Draws global batches from one or more sources.

    By default the sources are pooled, and each epoch shows every sample once. With `weights` each source gets that
    share of the samples. With `in_turn` a batch holds one source, and the sources share the steps, equally or by
    weight. Without `shuffle` a source is read in order. A second sampler in a run needs its own `stream`.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        cfg: BaseConfig,
        *,
        weights: Sequence[float] | None = None,
        in_turn: bool = False,
        shuffle: bool = True,
        collate: Callable[[list[Any]], Any] = default_collate,
        batch_size: int | None = None,
        stream: int = 0,
    ) -> None:
        self.sources, self.sizes = sources, [len(source) for source in sources]
        if not self.sizes or 0 in self.sizes:
            raise UserError("A training set holds no samples. Run --mode check to see what was found.")
        if weights and (len(weights) != len(sources) or min(weights) < 0 or not 0 < sum(weights) < float("inf")):
            raise UserError(f"{len(sources)} training sets need as many weights, none negative, not {list(weights)}.")
        self.seed, self.stream, self.batch_size = cfg.seed, stream, batch_size or cfg.batch_size
        self.in_turn, self.shuffle, self.collate = in_turn, shuffle, collate
        self.starts = [0, *accumulate(self.sizes)]
        self.turns, self.shares = _turns(weights or [1] * len(sources)) if weights or in_turn else ([], [])

    @property
    def steps_per_epoch(self) -> float:
        """With sources in equal turns, an epoch lasts until the longest has been seen once."""
        equal_turns = self.in_turn and len(set(self.shares)) == 1
        return (max(self.sizes) * len(self.sizes) if equal_turns else sum(self.sizes)) / self.batch_size

    def locate(self, position: int) -> tuple[int, int]:
        """(source, index) of the sample at `position` = step x batch_size + slot."""
        if not self.turns:
            index = self._shuffled(position, self.starts[-1], len(self.sizes))
            source = bisect_right(self.starts, index) - 1
            return source, index - self.starts[source]
        run = self.batch_size if self.in_turn else 1
        turn, slot = divmod(position, run)
        cycle, place = divmod(turn, len(self.turns))
        source, earlier = self.turns[place]
        return source, self._shuffled((cycle * self.shares[source] + earlier) * run + slot, self.sizes[source], source)

    def _shuffled(self, position: int, size: int, source: int) -> int:
        epoch, index = divmod(position, size)
        return permuted(index, size, _mix(self.seed, _ORDER, self.stream, source, epoch)) if self.shuffle else index

    def load(self, step: int, rank: int = 0, world: int = 1, parts: int = 1) -> tuple[list[Any], list[str]]:
        """A rank's `parts` micro-batches at `step`, and what was wrong with the samples that had to be replaced."""
        size = self.batch_size // (world * parts)
        first = step * self.batch_size + rank * parts * size
        faults: list[str] = []
        samples = [self._load(position, faults) for position in range(first, first + parts * size)]
        return [self.collate(samples[i : i + size]) for i in range(0, len(samples), size)], faults

    def _load(self, position: int, faults: list[str]) -> Any:
        source, index = self.locate(position)
        rng = np.random.default_rng(_mix(self.seed, _SAMPLE, self.stream, position))
        for _ in range(30):
            try:
                return self.sources[source].sample(index, rng)
            except UserError as error:
                faults.append(str(error))
                index = int(rng.integers(self.sizes[source]))
        raise UserError(f"30 training samples in a row are unusable. The last: {faults[-1]}")


def _turns(weights: Sequence[float]) -> tuple[list[tuple[int, int]], list[int]]:
    """One evenly interleaved cycle of (source, its earlier turns in the cycle), and each source's turns per cycle."""
    length = len(weights) if len(set(weights)) == 1 else max(840, 20 * len(weights))
    shares = [max(1, round(length * weight / sum(weights))) if weight else 0 for weight in weights]
    due = ([((turn + 0.5) / share, source, turn) for turn in range(share)] for source, share in enumerate(shares))
    return [(source, turn) for _, source, turn in heapq.merge(*due)], shares
