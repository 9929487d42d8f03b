"""Renders a chair on open ground, filmed in a circle with a phone held upright, to try depth from bare footage.

    python -m benchmarks.depth_object FOLDER

FOLDER/object.mp4 has 90 frames of 270x480, stored on their side with a rotation tag, as phones store them.
FOLDER/truth is the same frames in the plain layout, with exact depth and poses. The sky has no depth.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from tasks.depth.data.demo import Room
from tasks.depth.geometry.cameras import pinhole, rigid
from tasks.depth.geometry.warping import pixel_rays
from tasks.vision.images import write_image
from tests.videos import write_video

FRAMES, SIZE, FOCAL = 90, (480, 270), 400.0
GROUND_RADIUS, SKY = 3.5, (0.72, 0.82, 0.95)
# Centres and half sizes in metres. The ground is at y = 0, and y points down. The thinnest parts are 4 pixels wide.
BOXES = [
    ((0, -0.45, 0), (0.25, 0.03, 0.25)),  # the seat
    *(((x, -0.22, -0.22), (0.02, 0.22, 0.02)) for x in (-0.22, 0.22)),  # front legs
    *(((x, -0.5, 0.22), (0.02, 0.5, 0.02)) for x in (-0.22, 0.22)),  # back legs
    ((0, -0.92, 0.22), (0.22, 0.06, 0.015)),  # the top rail
    *(((x, -0.68, 0.22), (0.01, 0.2, 0.01)) for x in (-0.08, 0.08)),  # spindles
]
BALLS = [((0.02, -0.62, -0.04), (0.14, 0.14, 0.14))]


class Chair(Room):
    boxes = len(BOXES)

    def __init__(self, rng: np.random.Generator) -> None:
        things = torch.tensor([*BOXES, *BALLS])
        self.centres, self.extents = things[:, 0], things[:, 1]
        self.walls = torch.tensor([[-50.0, -50, -50], [50, 0, 50]])  # only the floor is near enough to be drawn
        self.colours = torch.tensor([[0.45, 0.55, 0.35]] * 6 + [[0.8, 0.5, 0.3]] * len(BOXES) + [[0.35, 0.5, 0.9]])
        self.grain = torch.tensor([[0.45]] * 6 + [[0.9]] * len(things))
        self.noise = torch.from_numpy(rng.random((1, 1, 128, 128, 128), np.float32)).expand(-1, 3, -1, -1, -1)

    def trace(self, origin: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        colour, distance = super().trace(origin, directions)
        sky = (origin + directions * distance[:, None]).norm(dim=1) > GROUND_RADIUS
        return torch.where(sky[:, None], torch.tensor(SKY), colour), distance * ~sky


def circle(share: float) -> np.ndarray:
    """world_from_camera, so far round the chair. The hand rises and sinks, and the distance varies."""
    angle = 2 * np.pi * share
    radius, height = 1.6 + 0.1 * np.sin(2 * angle), 1.25 + 0.1 * np.sin(3 * angle)
    position = np.array([radius * np.sin(angle), -height, -radius * np.cos(angle)])
    ahead = np.array([0.05 * np.sin(5 * angle), -0.45, 0]) - position
    right = np.cross([0.03 * np.sin(4 * angle), 1, 0], ahead)
    axes = np.column_stack([right, np.cross(ahead, right), ahead])
    return rigid(axes / np.linalg.norm(axes, axis=0), position)


def render(scene: Room, intrinsics: np.ndarray, pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """uint8 colour and uint16 millimetres. A pixel at an outline is the mean of four rays, and any other is one."""
    rays = pixel_rays(torch.from_numpy(intrinsics)[None], SIZE)[0].flatten(1).T
    rotation, origin = torch.from_numpy(pose[:3, :3]).float(), torch.from_numpy(pose[:3, 3]).float()
    colour, depth = scene.trace(origin, rays @ rotation.T)
    depth = depth.reshape(1, *SIZE)
    outline = (F.max_pool2d(depth, 3, 1, 1) + F.max_pool2d(-depth, 3, 1, 1) > 0.04 * depth).flatten()
    quarters = torch.tensor([[-1, -1, 0], [-1, 1, 0], [1, -1, 0], [1, 1, 0]]) / (4 * FOCAL)
    finer = (rays[outline, None] + quarters).flatten(0, 1)
    colour[outline] = scene.trace(origin, finer @ rotation.T)[0].reshape(-1, 4, 3).mean(1)
    return (255 * colour).round().byte().reshape(*SIZE, 3).numpy(), (1000 * depth[0]).round().numpy().astype(np.uint16)


def main(folder: Path) -> None:
    scene, truth = Chair(np.random.default_rng(0)), folder / "truth"
    intrinsics = pinhole(FOCAL, FOCAL, (SIZE[1] - 1) / 2, (SIZE[0] - 1) / 2)
    poses, images = [circle(number / FRAMES) for number in range(FRAMES)], []
    for number, pose in enumerate(tqdm(poses, "rendering", disable=None)):
        image, depth = render(scene, intrinsics, pose)
        write_image(truth / "images" / f"{number:05d}.jpg", image)
        write_image(truth / "depth" / f"{number:05d}.png", depth)
        images.append(image)
    np.savetxt(truth / "K.txt", intrinsics, fmt="%.6f")
    np.savetxt(truth / "poses.txt", np.reshape(poses, (FRAMES, 16)), fmt="%.8f")
    write_video(folder / "object.mp4", [np.rot90(image) for image in images], turn=(-90,))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
