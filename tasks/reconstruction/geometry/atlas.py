"""Texture coordinates for a mesh: its surface is cut into nearly flat charts, which are packed into a square."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tasks.vision.raster import vertex_normals

# The six directions that charts face, each with the two axes that span it, seen from outside and with y up.
SIDES = np.array([(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)], float)
DOWNS = np.array([(0, -1, 0), (0, -1, 0), (0, 0, 1), (0, 0, 1), (0, -1, 0), (0, -1, 0)], float)
RIGHTS = np.cross(SIDES, DOWNS)
LEAST_FACING = 0.15  # the cosine of a face with its chart; below it, the face would be squashed or folded over
SMOOTHING_ROUNDS = 6  # of the normals, so that bumps do not become charts of their own
GUTTER = 2  # texels round each chart
SHELF_SLACK = 1.05  # the square grows by this factor until the charts fit


@dataclass
class Atlas:
    """A mesh that is cut along its charts' seams, where W vertices stand for its V."""

    origins: Tensor  # [W] the vertex that each was cut from
    faces: Tensor  # [F, 3] in the mesh's order
    texels: Tensor  # [W, 2] x and y in the texture
    size: int  # the texture's side


def unwrap(vertices: Tensor, faces: Tensor, density: float) -> Atlas:
    """`density` is in texels per unit of length. The tensors are on the CPU."""
    side, chart = _charts(vertices, faces)
    keys, cut_faces = np.unique(chart[:, None] * len(vertices) + faces.numpy(), return_inverse=True)
    charts, origins = np.divmod(keys, len(vertices))
    sides = np.zeros(chart.max() + 1, int)
    sides[chart] = side
    points = density * vertices.numpy()[origins]
    flat = np.stack([(points * axes[sides[charts]]).sum(1) for axes in (RIGHTS, DOWNS)], 1)

    firsts = np.searchsorted(charts, np.arange(len(sides)))
    low, high = np.minimum.reduceat(flat, firsts), np.maximum.reduceat(flat, firsts)
    corners, size = _pack(np.ceil(high - low).astype(int) + 2 * GUTTER)
    texels = flat + (corners + GUTTER - low)[charts]
    return Atlas(torch.from_numpy(origins), torch.from_numpy(cut_faces).view(-1, 3), torch.tensor(texels).float(), size)


def _charts(vertices: Tensor, faces: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For each face, which of the SIDES it is laid flat on, and its chart: the connected faces of that side."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    smooth = vertex_normals(vertices[None], faces)[0]
    for _ in range(SMOOTHING_ROUNDS):
        around = smooth[faces].sum(1).repeat_interleave(3, 0)
        smooth = torch.nn.functional.normalize(torch.zeros_like(smooth).index_add(0, faces.flatten(), around))
    a, b, c = vertices[faces].double().numpy().transpose(1, 0, 2)
    own = np.cross(b - a, c - a) @ SIDES.T
    allowed = own >= LEAST_FACING * np.linalg.norm(own, axis=1, keepdims=True) / 2**0.5
    side = np.where(allowed, smooth[faces].sum(1).numpy() @ SIDES.T, -np.inf).argmax(1)

    ends = np.sort(np.stack([faces.numpy(), faces.roll(1, 1).numpy()], -1), -1)
    edges = (ends[..., 0] * len(vertices) + ends[..., 1]) * len(SIDES) + side[:, None]
    order = np.argsort(edges, axis=None)
    shared = np.diff(edges.flatten()[order]) == 0
    pairs = order[:-1][shared] // 3, order[1:][shared] // 3
    links = coo_array((np.ones(shared.sum()), pairs), shape=(len(faces), len(faces)))
    return side, connected_components(links, directed=False)[1].astype(int)


def _pack(sizes: np.ndarray) -> tuple[np.ndarray, int]:
    """Boxes [C, 2] on shelves, the tallest first. Gives their corners [C, 2], and the side of the square."""
    side = max(int(np.sqrt(sizes.prod(1).sum())), sizes.max())
    corners = np.zeros_like(sizes)
    while True:
        left = top = bottom = 0
        for box in np.argsort(-sizes[:, 1], kind="stable"):
            if left + sizes[box, 0] > side:
                left, top = 0, bottom
            corners[box] = left, top
            left, bottom = left + sizes[box, 0], max(bottom, top + sizes[box, 1])
        if bottom <= side:
            return corners, int(side)
        side = int(SHELF_SLACK * side) + 1
