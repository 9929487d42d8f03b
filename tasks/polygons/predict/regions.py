"""Which pixels make up each building.

A threshold on the edge map joins two houses at the first gap in the wall between them. Here the roofs are first cut
along every ridge of that map, and a cut then stays or goes as a whole.
"""

import heapq
from collections import defaultdict

import numpy as np

from tasks.polygons.geometry.frame_field import EDGE, INTERIOR
from tasks.polygons.geometry.walls import PINHOLE_AREA

SMOOTHING = 1.0  # px, of the edge map
NOISE = 0.15  # lower ridges of the edge map cut nothing
SEED_WINDOW = 7  # px: a part grows from each pixel that is the lowest in such a square
SILL, SILL_REACH = 0.05, 4.0  # the height, and the spread in px, of a low ridge that bridges the gaps in walls
CRACK = 3  # px: a narrower gap along an edge is a shared wall
SCRAP_AREA = 25  # px² of plain roof: a smaller part joins a neighbour
HOUSE_AREA = 200  # the same: a much smaller part is cut off only by a very clear wall
SPECK_AREA = 700  # px²: a building whose peak probability is p needs 1 - p of this
RIM_SHARE = 0.5  # of `edge_level`: a hole with a fainter rim is no courtyard

Border = complex  # the sum of the doubt along it + i * its length, so that borders add up


def find_regions(maps: np.ndarray, level: float, edge_level: float) -> np.ndarray:
    """An image (H, W) with a number of its own for each building, and 0 for the ground."""
    from scipy import ndimage
    from skimage.segmentation import watershed

    roofs = _roofs(maps, level, edge_level)
    relief = ndimage.gaussian_filter(maps[EDGE], SMOOTHING).clip(NOISE)
    relief += SILL * ndimage.gaussian_filter(maps[EDGE] > edge_level, SILL_REACH, output=np.float32, truncate=2)
    relief[~roofs] = np.inf
    seeds, _ = ndimage.label(roofs & (relief == ndimage.minimum_filter(relief, SEED_WINDOW)))
    parts = watershed(relief, seeds, mask=roofs)
    plain_roof = maps[INTERIOR] * (1 - maps[EDGE])
    areas = np.bincount(parts.ravel(), plain_roof.ravel()).astype(float)
    areas[np.append(parts[[0, -1]], parts[:, [0, -1]])] += SCRAP_AREA  # what the frame cuts is larger than it looks
    regions = _owners(_borders(parts, plain_roof), areas.tolist(), 1 - edge_level)[parts]
    return regions * ~_is_speck(regions, maps)[regions]


def _is_speck(regions: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """For each region, whether it is too small for how faint it is."""
    areas = np.bincount(regions.ravel())
    peaks = np.zeros(len(areas), maps.dtype)
    np.maximum.at(peaks, regions.ravel(), maps[INTERIOR].ravel())
    return areas < SPECK_AREA * (1 - peaks)


def _roofs(maps: np.ndarray, level: float, edge_level: float) -> np.ndarray:
    """The interior, with the cracks along shared walls closed, and with no courtyard that lacks walls."""
    from scipy import ndimage

    roofs = maps[INTERIOR] > level
    roofs |= ndimage.grey_closing(roofs, CRACK) & (maps[EDGE] > edge_level)
    ground, count = ndimage.label(~roofs)
    rim = ndimage.maximum_filter(roofs, 3) & ~roofs
    lacks_walls = np.bincount(ground[rim], maps[EDGE][rim] - RIM_SHARE * edge_level, count + 1) < 0
    is_roof = lacks_walls | (np.bincount(ground.ravel()) < PINHOLE_AREA)
    is_roof[ground[[0, -1]]] = is_roof[ground[:, [0, -1]]] = False  # open ground
    is_roof[ground[~maps[:2].any(axis=0) & rim]] = False  # nodata
    return roofs | is_roof[ground]


def _borders(parts: np.ndarray, doubt: np.ndarray) -> dict[int, dict[int, Border]]:
    """For each part, its neighbours and the border with each."""
    borders: dict[int, dict[int, Border]] = defaultdict(dict)
    for part, value in ((parts, doubt), (parts.T, doubt.T)):
        meet = (part[1:] != part[:-1]) & (part[1:] > 0) & (part[:-1] > 0)
        lower = np.minimum(value[1:][meet], value[:-1][meet])
        for a, b, amount in zip(part[1:][meet].tolist(), part[:-1][meet].tolist(), lower.tolist(), strict=True):
            borders[a][b] = borders[b][a] = borders[a].get(b, 0) + complex(amount, 1)
    return borders


def _owners(borders: dict[int, dict[int, Border]], areas: list[float], most_doubt: float) -> np.ndarray:
    """The building of each part. Parts join across the most doubtful border first, until only walls are left.

    Terraces, tanks and stair heads have edges too, so the smaller a part, the clearer its wall must be.
    """

    def doubt(a: int, b: int) -> float:
        return borders[a][b].real / borders[a][b].imag

    queue = sorted((-doubt(a, b), a, b) for a in borders for b in borders[a] if a < b)
    joins = []
    while queue:
        rank, a, b = heapq.heappop(queue)
        if b not in borders[a] or rank != -doubt(a, b):
            continue  # an earlier join has changed this border
        area = min(areas[a], areas[b])
        if area < SCRAP_AREA or doubt(a, b) > most_doubt * area / (area + HOUSE_AREA):
            joins.append((a, b))
            areas[a] += areas[b]
            for other, border in borders.pop(b).items():
                del borders[other][b]
                if other != a:
                    borders[a][other] = borders[other][a] = borders[a].get(other, 0) + border
                    heapq.heappush(queue, (-doubt(a, other), a, other))
    owner = np.arange(len(areas))
    for a, b in reversed(joins):
        owner[b] = owner[a]
    return owner
