"""From squared walls to scored polygons."""

import numpy as np

from tasks.polygons.geometry.frame_field import EDGE, INTERIOR, values_at
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.segments import Segments, mean_inside, ranges
from tasks.polygons.geometry.walls import building_faces

SLIVER_WIDTH = 1.5  # px, as twice the area over the perimeter
OUTSIDE = 3.0  # px from a wall: just beyond the band of the edge map
DOUBTFUL_AREA = 60  # px²: the outline of so small a building is as often wrong as right


def faces_of(lines: np.ndarray, regions: np.ndarray, min_area: float) -> np.ndarray:
    """The buildings that the lines enclose. Where walls have crossed, the scrap between them joins a neighbour."""
    faces, built_share = building_faces(lines, regions > 0, level=-1, min_area=0)
    areas, perimeters = shapely.area(faces), shapely.length(faces)
    is_inland = shapely.contains_properly(shapely.box(0, 0, regions.shape[1], regions.shape[0]), faces)
    is_scrap = is_inland & ((areas <= min_area) | (2 * areas < SLIVER_WIDTH * perimeters))
    buildings, scraps = faces[~is_scrap & (built_share > 0.5) & (areas > min_area)], faces[is_scrap]

    scrap, building = shapely.STRtree(buildings).query(scraps, "touches")
    shared = shapely.length(shapely.intersection(scraps[scrap], buildings[building])).round(3)
    nested = np.flatnonzero(shared > perimeters[is_scrap][scrap] / 4)  # any other would stick out as a spike
    longest_first = nested[np.argsort(-shared[nested], kind="stable")]
    for pair in longest_first[np.unique(scrap[longest_first], return_index=True)[1]]:
        buildings[building[pair]] |= scraps[scrap[pair]]
    return buildings


def outline_scores(polygons: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """How far to trust that each polygon is one whole building, from 0 to 1.

    Plain roof, which is interior and no edge, should fill it, stop at its walls, and not go on beyond them. The score
    is the root of the product of these shares, and is less for a very small polygon.
    """
    plain_roof = maps[INTERIOR] * (1 - maps[EDGE])
    sides = Segments.of(polygons)
    walls = sides.select(~sides.along_border(maps.shape[1:]))
    spans = walls.end - walls.start
    counts = np.ceil(np.abs(spans).round(3))
    wall, step = ranges(np.zeros_like(counts), counts)
    points = walls.start[wall] + spans[wall] * (step + 0.5) / counts[wall]
    outwards = -1j * spans[wall] / np.abs(spans[wall])

    def along_walls(distance: float) -> np.ndarray:
        total = np.bincount(walls.owner[wall], values_at(plain_roof, points + distance * outwards), len(polygons))
        return total / np.maximum(np.bincount(walls.owner[wall], minlength=len(polygons)), 1)

    areas = shapely.area(polygons)
    shares = mean_inside(polygons, plain_roof) * (1 - along_walls(0)) ** 2 * (1 - along_walls(OUTSIDE))
    return np.sqrt(shares * areas / (areas + DOUBTFUL_AREA))
