"""Writing coloured clouds and meshes as binary PLY files."""

from pathlib import Path

import numpy as np

from common.disk import write_atomically


def write_ply(
    path: Path,
    origin: np.ndarray,
    points: np.ndarray,
    colours: np.ndarray,
    normals: np.ndarray | None = None,
    faces: np.ndarray | None = None,
) -> None:
    """Points [N, 3] that count from `origin`, which a comment records, with colours in 0..255 and triangles [F, 3]."""
    floats = points if normals is None else np.column_stack([points, normals])
    vertices = np.zeros(len(points), [("floats", "<f4", floats.shape[1]), ("colour", "u1", 3)])
    vertices["floats"], vertices["colour"] = floats, colours
    header = ["ply", "format binary_little_endian 1.0", "comment origin " + " ".join(map(str, origin))]
    header.append(f"element vertex {len(points)}")
    header += [f"property float {name}" for name in ("x", "y", "z", "nx", "ny", "nz")[: floats.shape[1]]]
    header += [f"property uchar {name}" for name in ("red", "green", "blue")]
    body = [vertices.tobytes()]
    if faces is not None:
        triangles = np.zeros(len(faces), [("count", "u1"), ("corners", "<i4", 3)])
        triangles["count"], triangles["corners"] = 3, faces
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        body.append(triangles.tobytes())
    write_atomically(path, b"".join(["\n".join([*header, "end_header", ""]).encode(), *body]))
