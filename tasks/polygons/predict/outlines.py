"""From an image of numbered buildings to the graph of their walls."""

import numpy as np

from tasks.polygons.geometry.frame_field import EDGE, INTERIOR, values_at
from tasks.polygons.geometry.walls import Walls, first_and_last, merge_segments

SIDES_PER_EDGE = 2  # pixel sides from one vertex to the next
PROBES = np.arange(-3.5, 4)[:, None]  # px across a shared wall


def trace_regions(regions: np.ndarray, maps: np.ndarray, level: float) -> tuple[Walls, np.ndarray]:
    """The borders between regions, and for each path the width in pixels of the narrower building beside it."""
    rows, cols = np.nonzero(regions[1:] != regions[:-1])
    level_sides = (cols + 1j * (rows + 1))[:, None] + [0, 1]
    rows, cols = np.nonzero(regions[:, 1:] != regions[:, :-1])
    upright_sides = (cols + 1 + 1j * rows)[:, None] + [0, 1j]
    stairs = _opened_at_corners(Walls.as_traced(merge_segments(np.concatenate([level_sides, upright_sides]))))

    first, _ = first_and_last(stairs.path)
    start, second = stairs.points[stairs.vertex[np.stack([first, first + 1])]]
    beside = values_at(regions, start + (second - start) * np.array([[0.5 + 0.5j], [0.5 - 0.5j]]))  # (2, paths)
    walls = _smoothed(stairs, maps, level, is_outer=beside.min(axis=0) == 0)

    tail, head = walls.edges()
    lengths = np.bincount(walls.path[1:][np.diff(walls.path) == 0], np.abs(walls.points[head] - walls.points[tail]))
    areas = np.bincount(regions.ravel())
    perimeters = np.bincount(beside.ravel(), np.tile(lengths, 2), len(areas))
    widths = 2 * areas / np.maximum(perimeters, 1)
    widths[0] = np.inf  # the ground
    return walls, widths[beside].min(axis=0)


def _smoothed(stairs: Walls, maps: np.ndarray, level: float, is_outer: np.ndarray) -> Walls:
    """Paths along the pixels' sides, with fewer vertices and no stairs. Each side moves by up to a pixel."""
    points = stairs.points[stairs.vertex]
    middles, across = (points[:-1] + points[1:]) / 2, 1j * np.diff(points)
    # An outer wall lies where the interior crosses the level, and a shared one in the middle of its edge.
    one, other = (values_at(maps[INTERIOR], middles + side * across) - level for side in (0.5, -0.5))
    to_level = np.divide(one + other, 2 * (other - one), out=np.zeros(len(one)), where=one * other < 0)
    profile = values_at(maps[EDGE], middles + PROBES * across) ** 2
    to_middle = (PROBES * profile).sum(axis=0) / np.maximum(profile.sum(axis=0), 1e-6)
    middles += across * np.where(is_outer[stairs.path[1:]], to_level, to_middle.clip(-1, 1))

    first, last = first_and_last(stairs.path)
    inner = np.delete(np.arange(len(points)), np.append(first, last))
    inner = inner[(inner - first[stairs.path[inner]]) % SIDES_PER_EDGE == 0]
    moved = stairs.points.copy()
    moved[stairs.vertex[inner]] = (middles[inner - 1] + middles[inner]) / 2
    kept = np.sort(np.concatenate([first, inner, last]))
    return Walls(moved, stairs.vertex[kept], stairs.path[kept])


def _opened_at_corners(walls: Walls) -> Walls:
    """A path must be cut where it starts. So a closed one with no junction starts farthest from its middle."""
    vertex, degrees = walls.vertex.copy(), walls.degrees()
    for start, last in zip(*first_and_last(walls.path), strict=True):
        if vertex[start] == vertex[last] and degrees[vertex[start]] == 2:
            ring = vertex[start:last]
            corner = np.abs(walls.points[ring] - walls.points[ring].mean()).round(6).argmax()
            vertex[start : last + 1] = ring[(corner + np.arange(len(ring) + 1)) % len(ring)]
    return Walls(walls.points, vertex, walls.path)
