"""Cutting outlines into the straight stretches that explain them best.

A stretch costs its squared distances from a line, in units of the outline's uncertainty, plus a price for its vertex.
The line follows the frame field, or pays extra to run free. Dynamic programming finds the cheapest cuts of each path.
"""

from typing import NamedTuple

import numpy as np

from tasks.polygons.geometry.frame_field import angle_between, coefficients_at, directions
from tasks.polygons.geometry.segments import ranges
from tasks.polygons.geometry.walls import Walls

VERTEX_PRICE = 1.4  # px of wall that stray by the uncertainty
LONGEST = 48  # edges. A longer wall is cut here and joined later, which keeps the work linear.
BATCH = 5000  # edges, about, that are cut at once: this bounds the memory
STRAIGHTNESS = 4  # an edge counts by this power of the cosine of its angle to its stretch
JUNCTION_REACH, JUNCTION_WEIGHT = 3.0, 0.05  # px, and how much an edge within it counts
GRAIN = 2.0**-20  # sums of multiples of this are exact, so no path's cuts depend on the paths before it


class Stretches(NamedTuple):
    """Each (stretches,), but for `ends`. Points and directions are complex."""

    ends: np.ndarray  # (stretches, 2) vertices
    weight: np.ndarray  # the length over the squared uncertainty
    centre: np.ndarray
    spread: np.ndarray  # the weighted sum of (z - centre)²: its angle is twice that of the best line
    field: np.ndarray  # the weighted sum of the fourth powers of the field's direction
    doubt: np.ndarray  # the mean uncertainty, in px
    slant_price: np.ndarray  # of leaving the field


def cut_into_stretches(walls: Walls, maps: np.ndarray, doubt: np.ndarray, slant_price: np.ndarray) -> Stretches:
    """The last two are given for each entry of `walls.vertex`. `doubt` is the uncertainty, in pixels."""
    entry = np.flatnonzero(walls.path[1:] == walls.path[:-1])  # of each edge's tail
    tail, head, path = walls.vertex[entry], walls.vertex[entry + 1], walls.path[entry]
    edges, middles = walls.points[head] - walls.points[tail], (walls.points[head] + walls.points[tail]) / 2
    doubt, slant_price = ((values[entry] + values[entry + 1]) / 2 for values in (doubt, slant_price))
    weights = np.abs(edges) / doubt**2 + GRAIN
    u, v = directions(*coefficients_at(maps, middles))
    field = np.where(angle_between(u, edges) < angle_between(v, edges), u, v) ** 4

    first = np.flatnonzero(np.diff(path, prepend=-1))
    z = middles - middles[first][path]
    terms = [np.ones_like(z), z, z**2 + edges**2 / 12, np.abs(z) ** 2 + np.abs(edges) ** 2 / 12, field, slant_price]
    starts = _cuts_in_batches(np.round(weights * np.array(terms) / GRAIN) * GRAIN, first)

    # The edges that already bend into a corner must not pull the line inwards.
    stretch = np.searchsorted(starts, np.arange(len(edges)), side="right") - 1
    chords = np.add.reduceat(edges, starts)
    weights = weights * np.cos(np.angle(edges * chords[stretch].conj())) ** STRAIGHTNESS + GRAIN
    weight = np.add.reduceat(weights, starts)
    # Where walls meet, their edges run together and say little of either.
    path_ends = np.stack([tail[first], head[np.append(first[1:], len(edges)) - 1]])[:, path]
    at_junction = (walls.degrees()[path_ends] > 2) & (np.abs(walls.points[path_ends] - middles) < JUNCTION_REACH)
    weights[at_junction.any(axis=0)] *= JUNCTION_WEIGHT
    weights *= (weight / np.add.reduceat(weights, starts))[stretch]
    centre = np.add.reduceat(weights * middles, starts) / weight
    return Stretches(
        ends=np.column_stack([tail[starts], head[np.append(starts[1:], len(edges)) - 1]]),
        weight=weight,
        centre=centre,
        spread=np.add.reduceat(weights * ((middles - centre[stretch]) ** 2 + edges**2 / 12), starts),
        field=np.add.reduceat(weights * field, starts),
        doubt=np.add.reduceat(weights * doubt, starts) / weight,
        slant_price=np.add.reduceat(weights * slant_price, starts) / weight,
    )


def _cuts_in_batches(terms: np.ndarray, first: np.ndarray) -> np.ndarray:
    batches = np.split(first, np.flatnonzero(np.diff(first // BATCH)) + 1)
    stops = [*(batch[0] for batch in batches[1:]), terms.shape[1]]
    cuts = [
        batch[0] + _cheapest_cuts(terms[:, batch[0] : stop], batch - batch[0])
        for batch, stop in zip(batches, stops, strict=True)
    ]
    return np.concatenate(cuts)


def _cheapest_cuts(terms: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The first edge of each stretch, in order. `terms` is (6, edges), and `first` has each path's first edge."""
    count = terms.shape[1]
    lengths = np.diff(first, append=count)
    path, place = ranges(np.zeros_like(lengths), lengths)
    sums = np.pad(terms, ((0, 0), (1, 0))).cumsum(axis=1)

    # All paths advance together, an edge a turn. The longest come first, so those that are left are always a slice.
    in_turn = np.lexsort((-lengths[path], place))
    row, back = ranges(np.zeros_like(place), np.minimum(place[in_turn] + 1, LONGEST))
    last = in_turn[row]
    price = np.full((count, LONGEST), np.inf)  # [r, k]: of the stretch of k + 1 edges that ends with edge in_turn[r]
    price[row, back] = _price(sums.take(last + 1, axis=1) - sums.take(last - back, axis=1))

    best = np.zeros((len(first), LONGEST))  # [p, k]: of the path up to k edges before this turn's
    for turn in np.split(price, np.bincount(place).cumsum()[:-1]):
        best = best[: len(turn)]
        turn += best
        best = np.column_stack([turn.min(axis=1), best[:, :-1]])
    start = np.empty(count, np.intp)  # of the best stretch that ends with each edge
    start[in_turn] = in_turn - price.argmin(axis=1)

    starts, edge = [], first + lengths - 1
    while len(edge):
        starts.append(start[edge])
        edge = start[edge][place[start[edge]] > 0] - 1
    return np.sort(np.concatenate(starts))


def _price(sums: np.ndarray) -> np.ndarray:
    """From the weighted sums of 1, z, z², |z|², the field's fourth power and the slant price along each stretch."""
    weight, total, squares, norms, field, slant_price = sums
    centre = total / weight.real
    spread, scatter = squares - total * centre, (norms - total * centre.conj()).real
    # A line at the angle t leaves (scatter - Re(spread / exp(2it))) / 2.
    free = np.abs(spread)
    cosine = (spread**2 * field.conj()).real / (np.abs(field) + GRAIN)  # free² cos(4 x the angle to the field)
    along_field = np.sqrt(np.maximum(free**2 + cosine, 0) / 2)
    return VERTEX_PRICE + np.minimum((scatter - along_field) / 2, (scatter - free) / 2 + slant_price.real / weight.real)
