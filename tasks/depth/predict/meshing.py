"""The surface of a volume as triangles, by surface nets (Gibson, 1998), less its small loose pieces."""

from dataclasses import dataclass

import numpy as np

from common import heartbeat
from tasks.depth.predict.volume import BLOCK, CHUNK, VOXELS, Volume, distinct, pack, voxel_numbers

MAX_JUMP = 2.5  # voxels of distance between two neighbours; more is the rim of a shadow, and no surface
LEAST_NEARNESS = 0.4  # the share of the weight that must come from views which saw a surface here
LEAST_PIECE, LEAST_SHARE = 60, 0.02  # a loose piece goes if it has fewer vertices, and less of the whole, than these

_AXES = np.eye(3, dtype=np.int64)
# For each axis, the four cells round an edge along it, counter-clockwise as seen from its far end.
_RINGS = np.array([[-u - v, -v, 0 * u, -u] for u, v in zip(_AXES[[1, 2, 0]], _AXES[[2, 0, 1]], strict=True)])


@dataclass
class Mesh:
    vertices: np.ndarray  # float32 [V, 3], from the volume's origin
    colours: np.ndarray  # uint8 [V, 3]
    faces: np.ndarray  # int32 [F, 3], counter-clockwise as seen from the side that the cameras saw

    def normals(self) -> np.ndarray:
        """[V, 3]: unit normals, in which each face counts by its area."""
        areas = _area_vectors(self.vertices, self.faces)
        sums = sum(_sums(corner, areas, len(self.vertices)) for corner in self.faces.T)
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-300)).astype(np.float32)

    def part(self, kept: np.ndarray) -> "Mesh":
        """The `kept` faces, with only the vertices that they use."""
        faces = self.faces[kept]
        used = np.bincount(faces.ravel(), minlength=len(self.vertices)) > 0
        numbers = np.cumsum(used, dtype=np.int32) - 1
        return Mesh(self.vertices[used], self.colours[used], numbers[faces])


def extract_mesh(volume: Volume) -> Mesh:
    """Each edge between voxels that the surface crosses gives a quad, which joins the four cells round that edge."""
    rings, samples = [np.zeros((0, 4), np.int64)], [np.zeros((0, 7), np.float32)]
    for first in range(0, len(volume.keys), CHUNK):
        heartbeat()
        for axis in range(3):
            ring, sample = _crossings(volume, np.arange(first, min(first + CHUNK, len(volume.keys))), axis)
            rings.append(ring)
            samples.append(sample)
    ring_keys, crossings = np.concatenate(rings), np.concatenate(samples)
    del rings, samples
    cells = distinct(ring_keys)
    quads = np.searchsorted(cells, ring_keys).astype(np.int32)

    # A cell's vertex is the mean of the crossings on its edges.
    sums = sum(_sums(corner, crossings, len(cells)) for corner in quads.T)
    means = np.asarray(sums) / np.bincount(quads.ravel(), minlength=len(cells))[:, None]
    vertices = (means[:, :3] * volume.voxel).astype(np.float32)
    colours = (means[:, 3:6] / means[:, 6:]).round().clip(0, 255).astype(np.uint8)
    mesh = Mesh(vertices, colours, np.concatenate([quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]]))
    mesh = mesh.part(np.count_nonzero(_area_vectors(vertices, mesh.faces), axis=1) > 0)  # corners may meet at a rim
    return _without_floaters(mesh)


def _crossings(volume: Volume, blocks: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The crossed edges that start in these blocks: keys [E, 4] of the cells round each, and its place and colour."""
    wanted = pack(volume.corners[blocks] // BLOCK + _AXES[axis])
    following = np.searchsorted(volume.keys, wanted).clip(max=len(volume.keys) - 1)[:, None]
    leaves = VOXELS[:, axis] == BLOCK - 1
    has_end = ~leaves | (volume.keys[following] == wanted[:, None])
    start = voxel_numbers(blocks)
    end_voxel = np.ravel_multi_index(tuple((VOXELS + _AXES[axis]).T), (BLOCK,) * 3, mode="wrap")
    end = np.where(leaves, following, blocks[:, None]) * BLOCK**3 + end_voxel

    with np.errstate(invalid="ignore"):  # a voxel that no view saw is NaN, and no surface ends on it
        here, there = (volume.distance[voxels] / volume.weight[voxels] for voxels in (start, end))
    crossed = has_end & ((here < 0) != (there < 0)) & (np.abs(here - there) < MAX_JUMP)
    start, end, here, there = start[crossed], end[crossed], here[crossed], there[crossed]

    share = (here / (here - there))[:, None]
    voxels = volume.corners[start // BLOCK**3] + VOXELS[start % BLOCK**3]
    colour = (1 - share) * volume.colour.T[start] + share * volume.colour.T[end]
    ring = pack(voxels[:, None] + _RINGS[axis])
    ring = np.where(here[:, None] < 0, ring, ring[:, ::-1])
    sample = np.column_stack([voxels + share * _AXES[axis], colour]).astype(np.float32)
    weight = (1 - share) * volume.weight[start, None] + share * volume.weight[end, None]
    seen = colour[:, 3] > LEAST_NEARNESS * weight[:, 0]
    return ring[seen], sample[seen]


def _without_floaters(mesh: Mesh) -> Mesh:
    pieces = _pieces(mesh.faces, len(mesh.vertices))
    large = np.bincount(pieces) >= min(LEAST_PIECE, LEAST_SHARE * len(pieces))
    return mesh.part(large[pieces[mesh.faces[:, 0]]])


def _pieces(faces: np.ndarray, count: int) -> np.ndarray:
    """[V]: for each vertex, the lowest one that faces connect it to."""
    roots = np.arange(count, dtype=np.int32)
    a, b = np.tile(faces[:, 0], 2), faces[:, 1:].T.ravel()
    while len(a):
        np.minimum.at(roots, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
        a, b = roots[a], roots[b]
        a, b = a[a != b], b[a != b]
    return roots


def _area_vectors(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    first = vertices[faces[:, 0]]
    return np.cross(vertices[faces[:, 1]] - first, vertices[faces[:, 2]] - first)


def _sums(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """[count, C]: the rows of `values` [N, C], added up by their `groups` [N]."""
    return np.column_stack([np.bincount(groups, column, count) for column in values.T])
