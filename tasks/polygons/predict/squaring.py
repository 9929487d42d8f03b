"""Square corners with shared walls.

1. The outlines are cut into straight stretches (stretches.py).
2. Stretches that meet take one pair of perpendicular directions, if each can bear the turn.
3. The vertices go where the walls, held to those directions, best fit the outlines. Walls that come out short go.

All of it works on the graph of walls, so neighbours keep sharing theirs, and no block affects another.
"""

from dataclasses import dataclass

import numpy as np

from tasks.polygons.geometry.frame_field import EDGE, angle_between, values_at
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import Shape
from tasks.polygons.geometry.walls import Walls, on_frame, to_segments
from tasks.polygons.predict.simplify import cheapest_apart
from tasks.polygons.predict.stretches import Stretches, cut_into_stretches

# A wall's slack is how many times more uncertain it is than a clear one, whose uncertainty is the tolerance.
DOUBT_SLACK, MOST_SLACK = 8.0, 4.0  # at edge probability p, it is 1 + DOUBT_SLACK * (1 - p), up to MOST_SLACK
WIDTH_SHARE = 0.4  # nor is it more than this share of the width in px of a building, which would otherwise vanish
SLANT_PRICE = 0.8  # of a clear wall that leaves the field. It grows with slack³: only a clear slant is believed.
STAIR_PRICE = 8.0  # but only to the price of a few vertices, or a faint slanted wall would become a stair
FIELD_DOUBT = np.radians(2.5)  # how far the field may be off, for each px of uncertainty
STEP_PRICE = 40.0  # a step stays if flattening it costs more, in px of wall x squared px of shift / uncertainty
STEP_RANGE = (2 / 3, 2.5)  # in `min_wall`: a shorter step always goes, and a longer one never does
PARALLEL = np.radians(20)  # walls that meet at less than this have no crossing to rely on
STRAIGHT = np.radians(0.5)  # a vertex that turns less is needless
MOST_UNFOLDS = 3  # of one wall: two walls can trade places for ever
STAY_PUT, RIGID, PINNED = 0.1, 1e5, 1e9  # weights of a vertex's traced place, a wall's direction, and the frame
LEAST_TOLERANCE = 0.1  # px
QUARTER = np.pi / 2


def square_walls(walls: Walls, widths: np.ndarray, maps: np.ndarray, tolerance: float, min_wall: float) -> np.ndarray:
    """Line segments that meet at right angles wherever the maps allow.

    `widths` has, for each path, the width of the narrower building beside it.
    """
    height, width = maps.shape[1:]
    tolerance = max(tolerance, LEAST_TOLERANCE)
    slack = (1 + DOUBT_SLACK * (1 - values_at(maps[EDGE], walls.points[walls.vertex]))).clip(1, MOST_SLACK)
    doubt = tolerance * np.minimum(slack, np.maximum(WIDTH_SHARE * widths[walls.path], 1))
    slant_price = np.minimum(SLANT_PRICE * slack**3, STAIR_PRICE)
    stretches = cut_into_stretches(walls, maps, doubt, slant_price)

    used, ends = np.unique(stretches.ends, return_inverse=True)
    plan = _Plan(
        traced=walls.points[used],
        ends=ends,
        direction=_directions(stretches),
        centre=stretches.centre,
        weight=stretches.weight * stretches.doubt,  # by the squared uncertainty, clear walls would drag faint ones far
        safe_length=min_wall * (stretches.doubt / tolerance).clip(1, STEP_RANGE[1]),
        unfolds=np.zeros(len(ends), int),
        shape=(height, width),
    )
    plan.add_steps()
    points = plan.solve()
    while plan.collapse_short_walls(points, STEP_RANGE[0] * min_wall) or plan.unfold(points):
        plan.drop_loose_ends()
        points = plan.solve()
    while plan.join_straight_walls(points):
        pass
    return shapely.clip_by_rect(to_segments(points[plan.ends]), 0, 0, width, height)


def _directions(stretches: Stretches) -> np.ndarray:
    """A unit direction for each stretch. Those of one group are parallel or perpendicular."""
    own = np.angle(stretches.spread) / 2
    stiffness = np.abs(stretches.spread)  # a turn by t costs stiffness * sin²t
    play = np.arcsin(np.sqrt(np.minimum(stretches.slant_price / np.maximum(stiffness, 1e-9), 0.5)))
    to_field = _wrapped(np.angle(stretches.field) / 4 - own)
    follows = np.abs(to_field) <= play

    # Each stretch wishes for an angle, and accepts those from `low` to `high`.
    wish = own + to_field * follows
    field_play = np.where(follows, FIELD_DOUBT * stretches.doubt, np.inf)
    low, high = np.maximum(own - play, wish - field_play), np.minimum(own + play, wish + field_play)
    angle = _grouped(_meetings(stretches.ends) // 2, wish, low, high, stretches.weight)
    return np.exp(1j * (wish + _wrapped(angle - wish)))


def _grouped(pairs: np.ndarray, wish: np.ndarray, low: np.ndarray, high: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The angle of each stretch's group. The most alike of the `pairs` join first, while some angle suits all."""
    parent = list(range(len(wish)))
    groups = np.column_stack([wish, low, high, weight]).tolist()

    def root(stretch: int) -> int:
        while parent[stretch] != stretch:
            parent[stretch] = parent[parent[stretch]]
            stretch = parent[stretch]
        return stretch

    unlikeness = np.abs(_wrapped(wish[pairs[:, 0]] - wish[pairs[:, 1]])).round(6)
    for one, other in pairs[np.argsort(unlikeness, kind="stable")].tolist():
        a, b = root(one), root(other)
        (mean_a, low_a, high_a, weight_a), (mean_b, low_b, high_b, weight_b) = groups[a], groups[b]
        turn = QUARTER * round((mean_a - mean_b) / QUARTER)
        lowest, highest = max(low_a, low_b + turn), min(high_a, high_b + turn)
        if a != b and lowest <= highest:
            mean = (weight_a * mean_a + weight_b * (mean_b + turn)) / (weight_a + weight_b)
            parent[b], groups[a] = a, [mean, lowest, highest, weight_a + weight_b]
    mean, lowest, highest, _ = np.array([groups[root(stretch)] for stretch in range(len(wish))]).T
    return np.clip(mean, lowest, highest)


def _wrapped(angle: np.ndarray) -> np.ndarray:
    """Less whole quarter turns, from -45 to 45 degrees."""
    return (angle + QUARTER / 2) % QUARTER - QUARTER / 2


def _meetings(ends: np.ndarray) -> np.ndarray:
    """Every pair (N, 2) of places in `ends.ravel()` that hold the same vertex. Place // 2 is the wall."""
    vertex = ends.ravel()
    order = np.argsort(vertex, kind="stable")
    gaps = range(1, max(np.bincount(vertex, minlength=1).max(), 2))
    pairs = np.concatenate([np.column_stack([order[:-gap], order[gap:]]) for gap in gaps])
    return pairs[vertex[pairs[:, 0]] == vertex[pairs[:, 1]]]


@dataclass
class _Plan:
    """Walls of fixed direction between vertices that are yet to be placed."""

    traced: np.ndarray  # (vertices,) complex: where the outlines have them
    ends: np.ndarray  # (walls, 2) vertices
    direction: np.ndarray  # (walls,) complex, up to its sign
    centre: np.ndarray  # (walls,) complex: a point that the wall should pass through
    weight: np.ndarray  # (walls,): how much that counts
    safe_length: np.ndarray  # (walls,) px: a longer wall is never collapsed
    unfolds: np.ndarray  # (walls,): how often each was unfolded
    shape: Shape

    def keep(self, walls: np.ndarray) -> None:
        self.ends, self.direction, self.centre = self.ends[walls], self.direction[walls], self.centre[walls]
        self.weight, self.safe_length, self.unfolds = self.weight[walls], self.safe_length[walls], self.unfolds[walls]

    def add_steps(self) -> None:
        """Put a crosswise wall between parallel ones that meet, as they need not lie on one line."""
        pairs = _meetings(self.ends)
        is_parallel = angle_between(*self.direction[pairs // 2].T) < PARALLEL
        is_inland = ~on_frame(self.traced[self.ends.flat[pairs[:, 0]]], self.shape)
        pairs = pairs[is_parallel & is_inland]
        places, chosen = np.unique(pairs[:, 1], return_index=True)
        old, new = self.ends.flat[places], len(self.traced) + np.arange(len(places))
        self.ends.flat[places] = new
        self.traced = np.append(self.traced, self.traced[old])
        self.ends = np.concatenate([self.ends, np.column_stack([old, new])])
        self.direction = np.append(self.direction, 1j * self.direction[places // 2])
        self.centre = np.append(self.centre, self.traced[old])
        self.weight = np.append(self.weight, np.zeros(len(places)))
        self.safe_length = np.append(self.safe_length, self.safe_length[pairs[chosen] // 2].min(axis=1))
        self.unfolds = np.append(self.unfolds, np.zeros(len(places), int))

    def solve(self) -> np.ndarray:
        """The vertices, by least squares. Those on the image's frame only slide along it."""
        from scipy.sparse import csc_array
        from scipy.sparse.linalg import spsolve

        xy = np.column_stack([self.traced.real, self.traced.imag])
        is_free = ((xy > 0) & (xy < self.shape[::-1])).ravel()
        normal = 1j * self.direction
        tail, head = ((self.centre - self.traced[self.ends].T) * normal.conj()).real  # how far each end is off

        # A wall's four unknowns are the moves of its ends. They set its shift and its tilt.
        unknowns = (2 * self.ends[:, :, None] + [0, 1]).reshape(-1, 4)
        shift = np.column_stack([normal.real, normal.imag] * 2) / 2
        tilt = 2 * shift * [-1, -1, 1, 1]
        blocks = self.weight[:, None, None] * shift[:, :, None] * shift[:, None]
        blocks += RIGID * tilt[:, :, None] * tilt[:, None]
        pulls = (self.weight * (head + tail) / 2)[:, None] * shift + RIGID * (head - tail)[:, None] * tilt

        each = np.arange(xy.size)
        rows, cols = np.append(unknowns.repeat(4, axis=1), each), np.append(np.tile(unknowns, 4), each)
        matrix = csc_array((np.append(blocks, np.where(is_free, STAY_PUT, PINNED)), (rows, cols)))
        move = spsolve(matrix, np.bincount(unknowns.ravel(), pulls.ravel(), xy.size).astype(float)) * is_free
        return self.traced + move[0::2] + 1j * move[1::2]

    def collapse_short_walls(self, points: np.ndarray, least_length: float) -> bool:
        """Merge the two ends of the walls that are not worth their vertices. True if there were any."""
        lengths = np.abs(points[self.ends[:, 1]] - points[self.ends[:, 0]])
        framed = on_frame(self.traced[self.ends], self.shape)

        # Each end is held by the walls that cross there. To merge the ends, those must shift.
        pairs = _meetings(self.ends)
        place, other = np.concatenate([pairs, pairs[:, ::-1]]).T
        sine = (self.direction[place // 2] * self.direction[other // 2].conj()).imag
        hold = np.bincount(place, self.weight[other // 2] * sine**2, self.ends.size).reshape(-1, 2) + PINNED * framed
        cost = lengths**2 * hold.prod(axis=1) / np.maximum(hold.sum(axis=1), 1e-9)

        worth = np.minimum(cost / STEP_PRICE, lengths / max(least_length, 1e-3))
        is_short = (worth < 1) & (lengths <= self.safe_length) & ~framed.all(axis=1)
        chosen = cheapest_apart(worth.round(4), self.ends, is_short)
        first, second = self.ends[chosen].T
        mix = 0.5 + 0.5 * framed[chosen, 1] - 0.5 * framed[chosen, 0]  # an end on the frame stays there
        self.traced[first] = self.traced[first] * (1 - mix) + self.traced[second] * mix
        renamed = np.arange(len(self.traced))
        renamed[second] = first
        self.ends = renamed[self.ends]
        return len(chosen) > 0

    def unfold(self, points: np.ndarray) -> bool:
        """Where two walls leave a vertex the same way, the longer starts where the shorter ends. True if any did."""
        pairs = _meetings(self.ends)
        spans = points[self.ends.flat[pairs ^ 1]] - points[self.ends.flat[pairs]]
        is_fold = np.abs(np.angle(spans[:, 0] * spans[:, 1].conj())) < PARALLEL / 2
        is_fold &= (np.abs(spans).min(axis=1) > 0) & (self.unfolds[pairs // 2] < MOST_UNFOLDS).all(axis=1)
        chosen = cheapest_apart(np.abs(spans).min(axis=1).round(4), pairs // 2, is_fold)
        shorter, longer = np.take_along_axis(pairs, np.abs(spans).argsort(axis=1), axis=1)[chosen].T
        self.ends.flat[longer] = self.ends.flat[shorter ^ 1]
        self.unfolds[longer // 2] += 1
        return len(chosen) > 0

    def drop_loose_ends(self) -> None:
        """Remove the walls that have shrunk to a point or lead nowhere."""
        self.keep(self.ends[:, 0] != self.ends[:, 1])
        is_held = on_frame(self.traced, self.shape)
        while True:
            is_loose = (np.bincount(self.ends.ravel(), minlength=len(self.traced)) == 1) & ~is_held
            if not is_loose.any():
                return
            self.keep(~is_loose[self.ends].any(axis=1))

    def join_straight_walls(self, points: np.ndarray) -> bool:
        """Remove the vertices at which one wall merely goes on. True if there were any."""
        pairs = _meetings(self.ends)
        vertex, beyond = self.ends.flat[pairs[:, 0]], self.ends.flat[pairs ^ 1]
        is_bend = (np.bincount(self.ends.ravel())[vertex] == 2) & ~on_frame(self.traced[vertex], self.shape)
        before, after = (points[beyond] - points[vertex, None]).T
        bend = np.abs(np.angle(-before * after.conj()))
        chosen = cheapest_apart(bend, pairs // 2, is_bend & (bend < STRAIGHT))
        self.ends.flat[pairs[chosen, 0]] = beyond[chosen, 1]
        self.keep(np.delete(np.arange(len(self.ends)), pairs[chosen, 1] // 2))
        return len(chosen) > 0
