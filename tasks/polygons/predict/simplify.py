"""Corner-aware simplification: from walls with a vertex every few pixels to one straight line per wall.

It works on the graph of walls and not polygon by polygon, so neighbours keep sharing theirs.
"""

from dataclasses import dataclass

import numpy as np

from tasks.polygons.geometry.frame_field import EDGE, coefficients_at, directions, values_at
from tasks.polygons.geometry.shapes import Shape
from tasks.polygons.geometry.walls import Walls, clamp, on_frame, to_segments

DOUBT_SLACK = 4.0  # the limits on a wall of edge probability p are 1 + DOUBT_SLACK * (1 - p) times as wide
STRAIGHTNESS = 8  # a bit of outline counts by this power of the cosine of its angle to the wall
STAY_PUT = 0.03  # a vertex's pull to its present place, against the square root of a wall's length in px
PINNED = 1e9  # the same across the image's frame


def simplify_at_corners(walls: Walls, maps: np.ndarray, tolerance: float, min_wall: float) -> np.ndarray:
    """Line segments that meet at sharp corners.

    Paths are cut where they turn from one of the field's directions to the other, and the pieces are simplified. That
    leaves clusters of vertices at rounded corners and junctions, which are merged. Last, each vertex goes to where
    the lines that best fit its walls cross.
    """
    shape = maps.shape[1:]
    graph = _Graph.of(walls, _douglas_peucker(walls, _corners(walls, maps), tolerance), shape)
    # Where the network hardly sees a wall, the outline's wiggles are noise. Such walls get fewer vertices.
    slack = 1 + DOUBT_SLACK * (1 - values_at(maps[EDGE], walls.points)) * ~on_frame(walls.points, shape)
    graph.thin_out(tolerance * slack, min_wall * slack)
    graph.sharpen()
    graph.thin_out(tolerance * slack, min_wall * slack)
    return to_segments(graph.points[graph.ends])


def simplify_between_corners(walls: Walls, maps: np.ndarray, tolerance: float, first_pass: float = 0) -> np.ndarray:
    """The published way: line segments that keep every corner and junction, and so their clusters too.

    With `first_pass`, whole paths are simplified at that tolerance before their corners are looked for.
    """
    if first_pass:
        kept = _douglas_peucker(walls, _path_ends(walls), first_pass)
        walls = Walls(walls.points, walls.vertex[kept], walls.path[kept])
    kept = _douglas_peucker(walls, _corners(walls, maps), tolerance)
    tail, head = Walls(walls.points, walls.vertex[kept], walls.path[kept]).edges()
    ends = walls.points[np.column_stack([tail, head])]
    return to_segments(ends[ends[:, 0] != ends[:, 1]])


def _path_ends(walls: Walls) -> np.ndarray:
    return (np.diff(walls.path, prepend=-1) != 0) | (np.diff(walls.path, append=-1) != 0)


def _corners(walls: Walls, maps: np.ndarray) -> np.ndarray:
    """For each entry of `walls.vertex`: does the path end here, or do its two edges follow different directions?"""
    points = walls.points[walls.vertex]
    u, v = directions(*coefficients_at(maps, points))
    edges = np.stack([points - np.roll(points, 1), np.roll(points, -1) - points])
    follows_u = np.abs((edges * u.conj()).real) > np.abs((edges * v.conj()).real)
    return _path_ends(walls) | (follows_u[0] != follows_u[1])


def _douglas_peucker(walls: Walls, corners: np.ndarray, tolerance: float) -> np.ndarray:
    """The corners, and the entries between them that it takes to stay within `tolerance`."""
    points, kept = walls.points[walls.vertex], corners.copy()
    while True:
        anchors, piece = np.flatnonzero(kept), kept.cumsum() - 1
        error = _distance_to_segment(points, points[anchors[piece]], points[np.roll(anchors, -1)[piece]])
        farthest = (error > tolerance) & (error == np.maximum.reduceat(error, anchors)[piece])
        if not farthest.any():
            return kept
        kept |= farthest


def _distance_to_segment(points: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    span, offset = end - start, points - start
    along = (offset * span.conj()).real / np.maximum(np.abs(span) ** 2, 1e-12)
    return np.abs(offset - span * along.clip(0, 1))


@dataclass
class _Graph:
    """Straight walls between vertices. Each remembers the stretch of outline it stands for, to fit a line to."""

    points: np.ndarray  # (vertices,) complex
    ends: np.ndarray  # (walls, 2) vertices
    moments: np.ndarray  # (walls, 3): the weighted sums of 1, z and z² along the stretch
    shape: Shape

    @classmethod
    def of(cls, walls: Walls, kept: np.ndarray, shape: Shape) -> "_Graph":
        points, anchors = walls.points[walls.vertex], np.flatnonzero(kept)
        edges, middles = np.diff(points), (points[:-1] + points[1:]) / 2
        chords = np.diff(points[anchors])[kept.cumsum()[:-1] - 1]
        # The bits that already bend into a corner must not tilt the line.
        weights = np.abs(edges) * np.cos(np.angle(edges * chords.conj())) ** STRAIGHTNESS + 1e-9
        terms = np.column_stack([weights, weights * middles, weights * (middles**2 + edges**2 / 12)])
        in_path = walls.path[anchors[:-1]] == walls.path[anchors[1:]]
        ends = walls.vertex[np.column_stack([anchors[:-1], anchors[1:]])]
        return cls(walls.points.copy(), ends[in_path], np.add.reduceat(terms, anchors[:-1])[in_path], shape)

    def thin_out(self, tolerance: np.ndarray, min_wall: np.ndarray) -> None:
        """Remove vertices until none can go. Both limits are per vertex."""
        while self.drop_flat_vertices(tolerance) or self.collapse_short_walls(min_wall):
            pass

    def drop_flat_vertices(self, tolerance: np.ndarray) -> bool:
        """Join pairs of walls that are one straight line to within `tolerance`. True if there were any."""
        vertex = self.ends.ravel()
        order = np.argsort(vertex, kind="stable")
        is_bend = (np.bincount(vertex, minlength=len(self.points)) == 2) & ~on_frame(self.points, self.shape)
        slots = order[is_bend[vertex[order]]].reshape(-1, 2)  # where each bend stands in `vertex`
        bends, pairs, neighbours = vertex[slots[:, 0]], slots // 2, vertex[slots ^ 1]
        error = _distance_to_segment(self.points[bends], *self.points[neighbours].T)
        chosen = cheapest_apart(error, pairs, (error < tolerance[bends]) & (neighbours[:, 0] != neighbours[:, 1]))
        first, second = pairs[chosen].T
        self.ends[first] = neighbours[chosen]
        self.moments[first] += self.moments[second]
        self.ends, self.moments = np.delete(self.ends, second, axis=0), np.delete(self.moments, second, axis=0)
        return len(chosen) > 0

    def collapse_short_walls(self, min_wall: np.ndarray) -> bool:
        """Merge the two ends of short walls. True if there were any."""
        ends = self.points[self.ends]
        lengths, framed = np.abs(ends[:, 1] - ends[:, 0]), on_frame(ends, self.shape)
        is_short = lengths < min_wall[self.ends].mean(axis=1)
        chosen = cheapest_apart(lengths, self.ends, is_short & ~framed.all(axis=1))
        first, second = self.ends[chosen].T
        share = 0.5 + 0.5 * framed[chosen, 1] - 0.5 * framed[chosen, 0]  # an end on the frame stays there
        self.points[first] = ends[chosen, 0] * (1 - share) + ends[chosen, 1] * share
        renamed = np.arange(len(self.points))
        renamed[second] = first
        ends = renamed[self.ends]
        is_wall = ends[:, 0] != ends[:, 1]
        self.ends, self.moments = ends[is_wall], self.moments[is_wall]
        return len(chosen) > 0

    def sharpen(self) -> None:
        """Move each vertex to the point nearest to its walls' fitted lines, by least squares."""
        weight, total, total_squares = self.moments.T
        centre = total / weight
        normal = 1j * np.exp(0.5j * np.angle(total_squares / weight - centre**2))
        normals = np.stack([normal.real, normal.imag], axis=1)
        trust = np.sqrt(weight.real)

        # The weak pull to the present place settles vertices whose lines are nearly parallel.
        height, width = self.shape
        xy = np.stack([self.points.real, self.points.imag], axis=1)
        is_free = (xy > 0) & (xy < (width, height))
        matrix = np.where(is_free, STAY_PUT, PINNED)[:, :, None] * np.eye(2)
        pull = np.zeros_like(xy)
        for vertex in self.ends.T:
            offset = ((centre - self.points[vertex]) * normal.conj()).real
            np.add.at(matrix, vertex, trust[:, None, None] * normals[:, :, None] * normals[:, None, :])
            np.add.at(pull, vertex, (trust * offset)[:, None] * normals)
        move = np.linalg.solve(matrix, pull[:, :, None])[:, :, 0] * is_free
        self.points = clamp(self.points + move[:, 0] + 1j * move[:, 1], self.shape)


def cheapest_apart(cost: np.ndarray, touched: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The allowed edits that are the cheapest at both things they touch (N, 2), and so can all be made at once."""
    order = np.flatnonzero(allowed)[np.argsort(cost[allowed], kind="stable")]
    rank = np.arange(len(order))[:, None]
    best = np.full(touched.max(initial=0) + 1, len(order))
    np.minimum.at(best, touched[order], rank)
    return order[(best[touched[order]] == rank).all(axis=1)]
