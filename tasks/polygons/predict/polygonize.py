"""From the network's maps to building polygons.

                          Douglas-Peucker only    fitted to the field, simplified at corners
    interior's contours   simple                  acm (active contours)
    skeleton of walls     skeleton                asm (active skeleton)

Of these, only the skeleton separates buildings that touch. published.py has the authors' way to trace and fit.

The default, `square`, takes four steps of its own: regions.py, outlines.py, squaring.py and faces.py.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from common import UserError
from tasks.polygons.geometry.frame_field import EDGE, INTERIOR
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.walls import Walls, building_faces, clamp, trace_contours, trace_skeleton, walls_around
from tasks.polygons.predict.energies import Energies, bilinear
from tasks.polygons.predict.faces import faces_of, outline_scores
from tasks.polygons.predict.outlines import trace_regions
from tasks.polygons.predict.published import ACM_FIRST_PASS, fit_contours, fit_skeleton, trace_walls
from tasks.polygons.predict.regions import find_regions
from tasks.polygons.predict.simplify import simplify_at_corners, simplify_between_corners
from tasks.polygons.predict.squaring import square_walls

VERTEX_SPACING = 2.0  # px
FIELD_REACH = 2.0  # the |f|² beyond which the field lets go of an edge: one that is far off would make saw teeth
FIRST_STEP, LAST_STEP = 0.25, 0.025  # px: RMSprop's rate
MEMORY, EPSILON = 0.9, 1e-3  # RMSprop's
SIDE_PROBE = 2.0  # px from a wall, where the interior map says what lies on each side
# The weights of the data, field and length energies at the start, the middle and the end of the fit.
ENERGY_WEIGHTS = ((1.0, 0.3, 0.1), (0.0, 0.1, 0.1), (0.1, 0.01, 0.005))


@dataclass
class PolygonizeConfig:
    method: Literal["asm", "acm", "simple", "skeleton", "square"] = "square"
    """square makes corners square. It, asm and acm follow the field; it, asm and skeleton separate neighbours."""
    level: float = 0.5
    """The interior probability above which there is a building."""
    edge_level: float = 0.5
    """The edge probability above which there is a wall. Lower it to split more blocks into houses."""
    tolerance: float = 1.25
    """How far simplification may move a clear wall, in pixels. square, asm and acm allow more on a faint one."""
    min_wall: float = 3.0
    """Shorter walls are merged into a corner, in pixels (square, asm, acm)."""
    min_area: float = 10.0
    """Smaller polygons are dropped, in square pixels."""
    steps: int = 30
    """Steps of fitting the outlines to the field (asm, acm)."""
    fit: Literal["fast", "published"] = "fast"
    """`published` traces and fits as the authors do: a vertex at each pixel, and 200 (asm) or 500 (acm) steps."""
    simplify: Literal["merging", "published"] = "merging"
    """`published` keeps every corner and junction, so it ignores min_wall and gives more vertices (asm, acm)."""

    def __post_init__(self) -> None:
        if not (0 < self.level < 1 and 0 < self.edge_level < 1):
            raise UserError("--polygonize.level and --polygonize.edge_level must lie between 0 and 1.")
        if min(self.tolerance, self.min_wall, self.min_area, self.steps) < 0:
            raise UserError("--polygonize.tolerance, min_wall, min_area and steps cannot be negative.")

    @property
    def description(self) -> str:
        """For the protocol of scores, such as `asm with the published fit`."""
        parts = {"fit": self.fit, "simplification": self.simplify}
        published = " and ".join(part for part, kind in parts.items() if kind == "published")
        applies = published and self.method not in ("simple", "square")
        return f"{self.method} with the published {published}" if applies else self.method


class Buildings(NamedTuple):
    polygons: np.ndarray  # valid shapely polygons that do not overlap
    scores: np.ndarray  # from 0 to 1: `outline_scores` for square, and otherwise the mean interior probability


def polygonize(maps: np.ndarray, cfg: PolygonizeConfig) -> Buildings:
    """The buildings in maps (6, H, W), in pixels from the image's top-left corner."""
    if cfg.method == "square":
        return _squared(maps, cfg)
    interior = maps[INTERIOR]
    if cfg.method in ("acm", "simple"):
        lines = trace_contours(interior, cfg.level)
    elif cfg.fit == "published":
        lines = trace_walls(maps, cfg.level, cfg.edge_level)
    else:
        lines = trace_skeleton(interior, maps[EDGE], cfg.level, cfg.edge_level)

    if cfg.method in ("simple", "skeleton"):
        lines = shapely.simplify(lines, cfg.tolerance)
    else:
        if cfg.fit == "fast":
            # Walls that bound no building go first: their junctions would stay behind as needless vertices.
            faces, _ = building_faces(lines, interior, cfg.level, cfg.min_area)
            lines = walls_around(faces, interior.shape)
        if len(lines):
            lines = _simplified(_fitted(lines, maps, cfg), maps, cfg)
    return Buildings(*building_faces(lines, interior, cfg.level, cfg.min_area))


def _squared(maps: np.ndarray, cfg: PolygonizeConfig) -> Buildings:
    regions = find_regions(maps, cfg.level, cfg.edge_level)
    lines = np.empty(0, object)
    if regions.min() < regions.max():
        walls, widths = trace_regions(regions, maps, cfg.level)
        lines = square_walls(walls, widths, maps, cfg.tolerance, cfg.min_wall)
    polygons = faces_of(lines, regions, cfg.min_area)
    return Buildings(polygons, outline_scores(polygons, maps))


def _fitted(lines: np.ndarray, maps: np.ndarray, cfg: PolygonizeConfig) -> Walls:
    if cfg.fit == "fast":
        walls = Walls.of(lines, VERTEX_SPACING)
        walls.points = fit_to_field(walls, maps, cfg.level, cfg.steps)
    else:
        walls = Walls.as_traced(lines)
        walls.points = (fit_skeleton if cfg.method == "asm" else fit_contours)(walls, maps, cfg.level)
    return walls


def _simplified(walls: Walls, maps: np.ndarray, cfg: PolygonizeConfig) -> np.ndarray:
    if cfg.simplify == "merging":
        return simplify_at_corners(walls, maps, cfg.tolerance, cfg.min_wall)
    first_pass = min(ACM_FIRST_PASS, cfg.tolerance) if cfg.method == "acm" else 0
    return simplify_between_corners(walls, maps, cfg.tolerance, first_pass)


def fit_to_field(walls: Walls, maps: np.ndarray, level: float, steps: int) -> np.ndarray:
    """Move the vertices down the three energies by RMSprop, in a few long steps."""
    interior, points = maps[INTERIOR], walls.points
    height, width = interior.shape
    energies = Energies(walls, maps, level, FIELD_REACH)
    tail, head = energies.tail, energies.head
    free_x, free_y = (points.real > 0) & (points.real < width), (points.imag > 0) & (points.imag < height)

    # A shared wall has building on both sides, so the interior map says nothing of where it is.
    across = SIDE_PROBE * 1j * np.exp(1j * np.angle(points[head] - points[tail]))
    sides, _ = bilinear(interior, (points[head] + points[tail]) / 2 + np.array([across, -across]))
    outer = (sides < level).any(axis=0)
    on_outline = np.zeros(len(points), bool)
    on_outline[head[outer]] = on_outline[tail[outer]] = True

    mean_square = np.zeros(len(points))
    for step in range(steps):
        progress = step / steps
        data_weight, field_weight, length_weight = (np.interp(progress, (0, 0.5, 1), w) for w in ENERGY_WEIGHTS)
        of_data, of_field, of_length = energies.gradients(points)
        gradient = data_weight * of_data * on_outline + field_weight * of_field + length_weight * of_length
        mean_square = MEMORY * mean_square + (1 - MEMORY) * np.abs(gradient) ** 2
        rate = FIRST_STEP * (LAST_STEP / FIRST_STEP) ** progress
        move = rate * gradient / (np.sqrt(mean_square / (1 - MEMORY ** (step + 1))) + EPSILON)
        points = points - (move.real * free_x + 1j * move.imag * free_y)
    return clamp(points, interior.shape)
