"""Pictures of a mesh from all sides, in colour and as geometry that is tinted by height, and from close by."""

import numpy as np
import torch

from common import heartbeat, spread
from tasks.depth.predict.meshing import Mesh
from tasks.vision.images import colourise, picture_grid
from tasks.vision.raster import Fragments, project, rasterize

TURNS = (0, 90, 180, 270)  # degrees; the first looks the way that the cameras do
ELEVATION = np.radians(40)
TILE = (400, 520)  # height and width, at most
LEAST_SCALE, TILE_FACES = 0.4, 50_000  # a mesh with fewer faces gets smaller tiles
DISTANCE = 3  # of the eye, in radii of the mesh
FRAMED = (0.5, 99.5)  # percentiles of the vertices, so that a few far ones do not shrink the rest
FILL = 0.92  # of a tile
LEVEL_DOUBT = 0.02  # how far the cameras' x axes are expected to be off level, as a mean square
LIGHT = np.array([-0.4, -0.25, -0.88])  # towards the lamp, in the eye's axes
TINT = 0.45  # the share of the colour that shows height
AMBIENT = 0.2
STEP_ASIDE = np.array([0.06, -0.06, -0.06])  # of a close-up from its camera, as shares of the median depth
BACKGROUND = (0.68, 0.73, 0.8)  # both black and white things show against it


def turntable(mesh: Mesh, world_from_cameras: np.ndarray) -> np.ndarray:
    """uint8 RGB. Faces are drawn from the front only, so a room's near walls and its ceiling do not hide it."""
    down = _down(world_from_cameras)
    ahead = _level_heading(world_from_cameras, down)
    low, high = np.percentile(mesh.vertices, FRAMED, axis=0)
    points = (mesh.vertices - (low + high) / 2) / (np.linalg.norm(high - low) / 2)
    scale = np.clip((len(mesh.faces) / TILE_FACES) ** 0.5, LEAST_SCALE, 1)
    size = (round(TILE[0] * scale), round(TILE[1] * scale))
    normals, faces = mesh.normals(), torch.from_numpy(mesh.faces).long()
    # Light alone would give a table and the floor under it one shade.
    heights = -points @ down
    lowest, highest = np.percentile(heights, FRAMED)
    tint = colourise(heights, lowest, highest) / 255 * TINT + 1 - TINT
    coloured, shaded = [], []
    for turn in np.radians(TURNS):
        heartbeat()
        heading = np.cos(turn) * ahead + np.sin(turn) * np.cross(down, ahead)
        forward, right = np.cos(ELEVATION) * heading + np.sin(ELEVATION) * down, np.cross(down, heading)
        eye_from_world = np.stack([right, np.cross(forward, right), forward])
        fragments = rasterize(_framed(points @ eye_from_world.T + (0, 0, DISTANCE), size), faces, size)
        light = AMBIENT + (1 - AMBIENT) * (normals @ (LIGHT @ eye_from_world)).clip(0)
        coloured.append(_painted(fragments, mesh.colours / 255, BACKGROUND))
        shaded.append(_painted(fragments, light[:, None] * tint, (1, 1, 1)))
    return picture_grid([coloured, shaded], [f"{turn} degrees" for turn in TURNS])


def close_ups(mesh: Mesh, world_from_cameras: np.ndarray, intrinsics: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """uint8 RGB: the mesh from beside and above some of the cameras, which are in its coordinates."""
    normals, faces = mesh.normals(), torch.from_numpy(mesh.faces).long()
    shrink = min(1.0, max(TILE) / max(size))
    size, lens = (round(shrink * size[0]), round(shrink * size[1])), np.diag([shrink, shrink, 1]) @ intrinsics
    coloured, shaded = [], []
    for pose in spread(list(world_from_cameras), len(TURNS)):
        heartbeat()
        points = (mesh.vertices - pose[:3, 3]) @ pose[:3, :3]
        points = points - np.median(np.abs(points[:, 2])) * STEP_ASIDE
        fragments = rasterize(project(torch.from_numpy(points)[None], torch.from_numpy(lens)), faces, size)
        light = AMBIENT + (1 - AMBIENT) * (normals @ (pose[:3, :3] @ LIGHT)).clip(0)
        coloured.append(_painted(fragments, mesh.colours / 255, BACKGROUND))
        shaded.append(_painted(fragments, np.repeat(light[:, None], 3, 1), BACKGROUND))
    return picture_grid([coloured, shaded])


def _painted(fragments: Fragments, colours: np.ndarray, background: tuple[float, ...]) -> np.ndarray:
    picture = fragments.to_image(fragments.interpolate(torch.from_numpy(colours).float()))[0].permute(1, 2, 0)
    return np.where(fragments.mask[0, ..., None].numpy(), picture.numpy(), background)


def _down(world_from_cameras: np.ndarray) -> np.ndarray:
    """People tilt a camera but seldom roll it: down is near the mean y axis, and square to all the x axes."""
    rights, downs = world_from_cameras[:, :3, 0], world_from_cameras[:, :3, 1]
    mean = downs.mean(0) if np.linalg.norm(downs.mean(0)) > 0.1 else downs[0]
    down = np.linalg.solve(rights.T @ rights / len(rights) + LEVEL_DOUBT * np.eye(3), mean)
    return down / np.linalg.norm(down)


def _level_heading(world_from_cameras: np.ndarray, down: np.ndarray) -> np.ndarray:
    """Where the cameras look on average. If they look all round, where the first one does."""
    headings = np.cross(world_from_cameras[:, :3, 0], down)
    heading = headings.mean(0)
    if np.linalg.norm(heading) < 0.1:
        heading = headings[np.argmax(np.linalg.norm(headings, axis=1) > 0.1)]
    return heading / np.linalg.norm(heading)


def _framed(points: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
    """[1, V, 3]: the pixels and depths of points in the eye's axes, zoomed to fill a tile."""
    directions, extent = points[:, :2] / points[:, 2:].clip(1e-3), np.array(size[::-1])
    low, high = np.percentile(directions, FRAMED, axis=0)
    focal = FILL * (extent / (high - low).clip(1e-6)).min()
    pixels = (directions - (low + high) / 2) * focal + extent / 2
    return torch.from_numpy(np.column_stack([pixels, points[:, 2]])).float()[None]
