"""Walls as a graph: tracing them in the maps, and turning them into faces and back."""

from dataclasses import dataclass

import numpy as np

from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.segments import mean_inside, ranges
from tasks.polygons.geometry.shapes import Shape

PINHOLE_AREA = 40  # px²: a smaller gap in a thick wall is noise, and would become a sliver between two buildings
MARGIN = 4  # px: thinning shortens lines, so they are first continued past the frame


@dataclass
class Walls:
    """Paths between junctions. A junction is one vertex of all its paths, so neighbours keep one wall as it moves."""

    points: np.ndarray  # (vertices,) complex
    vertex: np.ndarray  # the paths' vertices, path after path; a closed path repeats its first
    path: np.ndarray  # which path each entry of `vertex` belongs to

    @classmethod
    def of(cls, lines: np.ndarray, spacing: float) -> "Walls":
        """Lines that meet only at their ends, with a vertex about every `spacing` pixels."""
        xy, line = shapely.get_coordinates(lines, return_index=True)
        points = xy[:, 0] + 1j * xy[:, 1]
        travelled = np.concatenate([[0], np.abs(np.diff(points)).cumsum()])
        first, last = first_and_last(line)
        length = travelled[last] - travelled[first]
        steps = np.maximum(np.rint(length / spacing), np.where(points[first] == points[last], 4, 2))
        path, step = ranges(np.zeros_like(steps), steps + 1)
        sampled = np.interp(travelled[first][path] + length[path] * step / steps[path], travelled, points)
        starts, ends = first_and_last(path)
        sampled[starts], sampled[ends] = points[first], points[last]
        return cls(*np.unique(sampled, return_inverse=True), path)

    @classmethod
    def as_traced(cls, lines: np.ndarray) -> "Walls":
        """Lines that meet only at their ends, with the vertices that they have."""
        xy, line = shapely.get_coordinates(lines, return_index=True)
        return cls(*np.unique(xy[:, 0] + 1j * xy[:, 1], return_inverse=True), line)

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The vertex at the tail and at the head of each edge."""
        linked = self.path[1:] == self.path[:-1]
        return self.vertex[:-1][linked], self.vertex[1:][linked]

    def degrees(self) -> np.ndarray:
        return np.bincount(np.concatenate(self.edges()), minlength=len(self.points))


def to_segments(ends: np.ndarray) -> np.ndarray:
    """Pairs of complex points (N, 2) as shapely lines."""
    return shapely.linestrings(ends.real, ends.imag)


def on_frame(points: np.ndarray, shape: Shape) -> np.ndarray:
    return (points.real <= 0) | (points.imag <= 0) | (points.real >= shape[1]) | (points.imag >= shape[0])


def clamp(points: np.ndarray, shape: Shape) -> np.ndarray:
    return np.clip(points.real, 0, shape[1]) + 1j * np.clip(points.imag, 0, shape[0])


def trace_contours(interior: np.ndarray, level: float) -> np.ndarray:
    """Marching squares. Contours that leave the image end on its frame."""
    from skimage.measure import find_contours

    contours = find_contours(np.pad(interior, 1, mode="edge"), level)
    outlines = [np.clip(row_col - 0.5, 0, interior.shape)[:, ::-1] for row_col in contours]
    return np.array([shapely.LineString(xy) for xy in outlines], object)


def trace_skeleton(interior: np.ndarray, edge: np.ndarray, level: float, edge_level: float) -> np.ndarray:
    """The centre lines of the walls, outer and shared, as paths between junctions."""
    from scipy.ndimage import label

    inside = np.pad(interior > level, MARGIN + 1, mode="edge")
    centre = inside[1:-1, 1:-1]
    edge = np.pad(edge, MARGIN, mode="edge")
    wall = edge > edge_level
    for neighbour in (inside[:-2, 1:-1], inside[2:, 1:-1], inside[1:-1, :-2], inside[1:-1, 2:]):
        wall |= centre != neighbour
    regions, _ = label(~wall)
    is_pinhole = np.bincount(regions.ravel()) < PINHOLE_AREA
    is_pinhole[regions[[0, -1]]] = is_pinhole[regions[:, [0, -1]]] = False
    is_pinhole[regions[centre & (edge < edge_level / 2)]] = False  # clearly a roof, however small
    return centre_lines(wall | is_pinhole[regions], interior.shape)


def centre_lines(wall: np.ndarray, shape: Shape) -> np.ndarray:
    """A mask that reaches MARGIN pixels beyond each side of the image, thinned to paths between junctions."""
    from skimage.morphology import skeletonize

    thin = np.pad(skeletonize(wall)[MARGIN - 1 : 1 - MARGIN, MARGIN - 1 : 1 - MARGIN], 1)
    rows, cols = np.nonzero(thin)
    right, below, left = thin[rows, cols + 1], thin[rows + 1, cols], thin[rows, cols - 1]
    links = {  # a diagonal counts only where no two straight links join the same pixels
        1: right,
        1j: below,
        1 + 1j: thin[rows + 1, cols + 1] & ~right & ~below,
        -1 + 1j: thin[rows + 1, cols - 1] & ~left & ~below,
    }
    points = cols + 1j * rows - (1.5 + 1.5j)
    ends = np.concatenate([points[linked, None] + [0, step] for step, linked in links.items()])
    ends = clamp(ends[~on_frame(ends, shape).all(axis=1)], shape)
    return merge_segments(ends)


def building_faces(
    lines: np.ndarray, interior: np.ndarray, level: float, min_area: float
) -> tuple[np.ndarray, np.ndarray]:
    """The faces that the lines and the image's frame enclose, if they are buildings, and their mean probabilities.

    Faces of one arrangement are valid and cannot overlap. A courtyard is a face too: it fails, and stays as a hole.
    """
    frame = shapely.box(0, 0, interior.shape[1], interior.shape[0]).exterior
    noded = shapely.union_all(np.append(lines, frame))  # cuts lines where they cross
    faces = shapely.get_parts(shapely.polygonize([noded]))
    scores = mean_inside(faces, interior)
    kept = (scores > level) & (shapely.area(faces) > min_area)
    return faces[kept], scores[kept]


def walls_around(faces: np.ndarray, shape: Shape) -> np.ndarray:
    """The faces' outlines, each wall once, as paths between junctions. The frame is left out: it is no wall."""
    xy, ring = shapely.get_coordinates(shapely.get_rings(faces), return_index=True)
    points = xy[:, 0] + 1j * xy[:, 1]
    ends = np.sort(np.column_stack([points[:-1], points[1:]])[ring[1:] == ring[:-1]], axis=1)
    ends = ends[np.lexsort(ends.T)]
    is_first = np.append(True, (ends[1:] != ends[:-1]).any(axis=1))[: len(ends)]
    ends = ends[is_first & ~on_frame(ends.mean(axis=1), shape)]
    return merge_segments(ends)


def merge_segments(ends: np.ndarray) -> np.ndarray:
    """Segments (N, 2) joined into the longest paths that pass no junction."""
    segments = to_segments(ends)
    return shapely.get_parts(shapely.line_merge(shapely.multilinestrings(segments))) if len(ends) else segments


def first_and_last(line: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and last position of each run of equal numbers."""
    return np.flatnonzero(np.diff(line, prepend=-1)), np.flatnonzero(np.diff(line, append=-1))
