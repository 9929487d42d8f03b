"""Demo data: ray-traced rooms with textured boxes and balls, exact depth and poses, in the plain scene layout."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import cached_folder
from tasks.depth.geometry.cameras import from_euler, pinhole, resize_intrinsics, rigid
from tasks.depth.geometry.warping import pixel_rays
from tasks.vision.images import write_image


def demo_data() -> Path:
    """A folder with train/ and val/, which hold different rooms."""

    def write(folder: Path) -> None:
        for number in range(28):
            write_scene(folder / ("train" if number < 24 else "val") / f"room_{number:02d}", number)

    return cached_folder("depth-demo-1", write)


class Room:
    """A box of random size with things in it. The camera starts at the origin, and y points down."""

    boxes = 4  # so many of the things come first and are boxes; the others are balls

    def __init__(self, rng: np.random.Generator) -> None:
        def uniform(low: list[float], high: list[float], count: int = 1) -> Tensor:
            return torch.from_numpy(rng.uniform(low, high, (count, len(low)))).float()

        size = rng.uniform(0.7, 1.5)
        self.walls = size * torch.cat([uniform([-3, -1.6, -2], [-1.6, -1, -1.5]), uniform([1.6, 0.8, 3], [3, 1.3, 5])])
        self.centres = size * uniform([-1.5, -0.5, 1.4], [1.5, 0.9, 3.2], 8)
        self.extents = size * uniform([0.12] * 3, [0.4] * 3, 8)
        self.colours = uniform([0.25] * 3, [1.0] * 3, 6 + 8)
        self.grain = uniform([0.6], [1.6], 6 + 8) / size
        self.noise = torch.from_numpy(rng.random((1, 3, 24, 24, 24))).float()

    def trace(self, origin: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """The colour [N, 3] and ray parameter [N] of the nearest surface along each ray."""
        inverse = 1 / torch.where(directions == 0, 1e-9, directions)
        distance, axis = torch.maximum(*((wall - origin) * inverse for wall in self.walls)).min(1)
        surface, normal = 2 * axis + (directions.gather(1, axis[:, None])[:, 0] > 0), F.one_hot(axis, 3).float()
        for number, (centre, extent) in enumerate(zip(self.centres - origin, self.extents, strict=True)):
            if number < self.boxes:
                enter, axis = (centre * inverse - extent * inverse.abs()).max(1)
                hit = enter < (centre * inverse + extent * inverse.abs()).amin(1)
                facing = F.one_hot(axis, 3).float()
            else:
                square, along = directions.square().sum(1), directions @ centre
                discriminant = along**2 - square * (centre @ centre - extent[0] ** 2)
                hit, enter = discriminant > 0, (along - discriminant.clamp(min=0).sqrt()) / square
                facing = (directions * enter[:, None] - centre) / extent[0]
            hit &= (enter > 0) & (enter < distance)
            distance, surface = torch.where(hit, enter, distance), torch.where(hit, 6 + number, surface)
            normal = torch.where(hit[:, None], facing, normal)
        points = (origin + directions * distance[:, None]) * self.grain[surface]
        blotches, speckles = (
            F.grid_sample(self.noise, points[None, None, None] * scale, padding_mode="reflection", align_corners=True)
            for scale in (0.2, 0.7)
        )
        pattern = 0.6 * blotches + 0.7 * speckles
        light = 0.6 + 0.4 * (normal @ torch.tensor([0.3, 0.8, 0.5])).abs()
        return (self.colours[surface] * pattern[0, :, 0, 0].T * light[:, None] * 1.4).clamp(0, 1), distance


def write_scene(folder: Path, seed: int, frames: int = 10, size: tuple[int, int] = (64, 96)) -> None:
    rng = np.random.default_rng(seed)
    room, (height, width) = Room(rng), size
    focal = width * rng.uniform(0.75, 0.95)
    intrinsics = pinhole(focal, focal, (width - 1) / 2, (height - 1) / 2)
    # Colour is the mean of four rays per pixel. Depth is that of one ray through its centre.
    cameras = ((resize_intrinsics(intrinsics, size, (2 * height, 2 * width)), 2), (intrinsics, 1))
    fine, central = (pixel_rays(torch.from_numpy(k)[None], (n * height, n * width))[0].flatten(1).T for k, n in cameras)
    velocity, phase = rng.uniform([0.08, -0.03, -0.04], [0.14, 0.03, 0.04]) * rng.choice([-1, 1]), rng.uniform(0, 6, 3)
    poses = []
    for number in range(frames):
        time = (number - frames / 2) * min(1.0, 10 / frames)
        poses.append(rigid(from_euler(*np.sin(0.35 * time + phase) * (0.08, 0.2, 0.05)), velocity * time))
        rotation, origin = torch.from_numpy(poses[-1][:3]).float().split([3, 1], 1)
        colour, distance = room.trace(origin[:, 0], torch.cat([fine, central]) @ rotation.T)
        image = colour[: len(fine)].reshape(height, 2, width, 2, 3).mean((1, 3))
        write_image(folder / "images" / f"{number:05d}.png", (255 * image).round().byte().numpy())
        millimetres = (1000 * distance[len(fine) :]).round().reshape(size).numpy()
        write_image(folder / "depth" / f"{number:05d}.png", millimetres.astype(np.uint16))
    np.savetxt(folder / "K.txt", intrinsics, fmt="%.6f")
    np.savetxt(folder / "poses.txt", np.reshape(poses, (frames, 16)), fmt="%.8f")
