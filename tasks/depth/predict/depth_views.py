"""Predicted depth maps, made ready for fusing and kept on disk until their scene is complete."""

from dataclasses import dataclass
from functools import lru_cache
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.depth.batch import Batch, Outputs
from tasks.depth.data.records import Frame
from tasks.depth.data.views import Size, load_mask, rays
from tasks.depth.geometry.cameras import resize_intrinsics
from tasks.depth.geometry.lenses import distort
from tasks.depth.geometry.warping import pixel_rays
from tasks.depth.model.network import fused_confidence

CACHED_VIEWS = 24
# Cosines of the steepest slope that is kept: 73 degrees near a step in depth, 81 elsewhere, and 87 on a wide plane.
LEAST_RIM_FACING, LEAST_FACING, LEAST_PLANE_FACING = 0.3, 0.15, 0.05
RIM_REACH = 2  # pixels from a step
PLANE_WINDOW, PLANE_DOUBT = 0.08, 0.3  # over this share of the shorter side, a plane's slope varies by less than this
SLOPE_REACH = 0.005  # slopes are averaged over this share of the shorter side each way, as single pixels are noisy
MAX_BEND = 0.05  # of a pixel's inverse depth: its second difference, which is 0 on any plane
RANGE_MARGIN = 1.02  # a depth this close to the end of the model's range only says "at least that far"
BLANK_WINDOW = 0.04  # of the image's shorter side
BLANK_CONTRAST, SKY_CONTRAST = 1, 4  # grey levels within the window
SKY_BLUE = 160  # of 255; a sky is at least this bright in blue, and no brighter in red


@dataclass
class DepthView:
    """One frame's depth as a pinhole camera sees it, on the CPU."""

    depth: Tensor  # [H, W], NaN where it is not to be used
    confidence: Tensor  # [H, W] in 0..1, an estimate of 1 - the relative error
    colour: Tensor  # uint8 [H, W, 3]
    intrinsics: np.ndarray  # [3, 3]
    world_from_camera: np.ndarray  # [4, 4]
    baseline: float  # the distance to the farthest view that the depth was matched with

    @property
    def size(self) -> Size:
        return self.depth.shape[0], self.depth.shape[1]

    @property
    def focal(self) -> float:
        return float(self.intrinsics.diagonal()[:2].mean())

    def rays(self) -> Tensor:
        """[3, H, W], with z = 1."""
        return pixel_rays(torch.from_numpy(self.intrinsics)[None], self.size)[0]

    def usable(self) -> np.ndarray:
        """The numbers [N] of the pixels that have depth, counted row by row."""
        return np.flatnonzero(np.isfinite(self.depth.numpy()))

    def points(self, pixels: np.ndarray) -> np.ndarray:
        """[3, N]: the points at these pixels, in the camera's frame."""
        return (self.rays() * self.depth).flatten(1).numpy().take(pixels, axis=1)

    def world_points(self, pixels: np.ndarray) -> np.ndarray:
        """The same in the world, as float64 [N, 3]."""
        return (self.world_from_camera[:3, :3] @ self.points(pixels) + self.world_from_camera[:3, 3:]).T

    def slopes(self, window: int = 1) -> Tensor:
        """[2, H, W]: the change of inverse depth per pixel, along x and y. On a plane it is constant.

        It is averaged over `window` pixels. With a window of 1, it is NaN beside unused pixels.
        """
        slopes = torch.stack(torch.gradient(1 / self.depth, dim=(1, 0)))
        if window == 1:
            return slopes
        parts = torch.cat([slopes.nan_to_num(), slopes.isfinite().float()])
        sums = F.conv2d(parts[None], torch.ones(4, 1, window, window), padding="same", groups=4)[0]
        return sums[:2] / sums[2:].clamp(min=1)

    def facing(self, slopes: Tensor) -> Tensor:
        """[H, W]: how far the surface moves along its normal per unit of depth, which is about their cosine."""
        # On a plane, inverse depth is a x + b y + c, where (a, b, c) is its normal over its distance.
        inverse, (x, y, _) = 1 / self.depth, self.rays()
        a, b = slopes[0] * self.intrinsics[0, 0], slopes[1] * self.intrinsics[1, 1]
        c = inverse - a * x - b * y
        return inverse / (a * a + b * b + c * c).sqrt()


def make_view(frame: Frame, batch: Batch, outputs: Outputs, max_pixels: float) -> DepthView:
    """A batch of one at no more than `max_pixels`, without the pixels that show no surface."""
    maps = torch.stack([outputs["fused"][0], fused_confidence(outputs)[0]]).float().cpu()
    image, intrinsics = batch["images"][0, 0].float().cpu(), batch["intrinsics"][0, 0].cpu().double().numpy()
    height, width = maps.shape[1:]
    shrink = min(1.0, (max_pixels / (height * width)) ** 0.5)
    size = (round(height * shrink), round(width * shrink))
    if size != (height, width):
        maps = F.interpolate(maps[None], size, mode="bilinear")[0]  # what this blurs at an edge is dropped below
        image = F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
        intrinsics = resize_intrinsics(intrinsics, (height, width), size)
    colour = (255 * image).round().clamp(0, 255).byte().permute(1, 2, 0).contiguous()
    baseline = float(batch["source_from_reference"][0, :, :3, 3].cpu().norm(dim=1).max())
    view = DepthView(maps[0], maps[1], colour, intrinsics, frame.world_from_camera, baseline)

    in_range = (view.depth > 0) & (view.depth * RANGE_MARGIN < float(batch["depth_range"][0, 1]))
    shown = torch.from_numpy(load_mask(frame, size) & _inside_photo(frame, intrinsics, size))
    usable = in_range & shown & ~_edges(view) & ~_backdrop(colour)
    view.depth = view.depth.masked_fill(~usable, torch.nan)
    return view


def _edges(view: DepthView) -> Tensor:
    """[H, W]: the pixels beside a sharp step in depth, and those on a smeared one."""
    inverse, slopes = 1 / view.depth, view.slopes(1 + 2 * round(SLOPE_REACH * min(view.size)))
    # A road is as steep as a smeared step, but it keeps its slope.
    window = max(2, round(PLANE_WINDOW * min(view.size)))
    around = F.interpolate(F.avg_pool2d(slopes[None], window, ceil_mode=True), view.size, mode="bilinear")[0]
    on_plane = torch.hypot(*(slopes - around)) < PLANE_DOUBT * torch.hypot(*slopes)
    smooth = torch.ones_like(on_plane)
    smooth[1:-1] &= inverse.diff(2, dim=0).abs() < MAX_BEND * inverse[1:-1]
    smooth[:, 1:-1] &= inverse.diff(2, dim=1).abs() < MAX_BEND * inverse[:, 1:-1]
    least = torch.where(_largest_near((~smooth).float(), RIM_REACH) > 0, LEAST_RIM_FACING, LEAST_FACING)
    return ~(smooth & (view.facing(slopes) > least.masked_fill(on_plane, LEAST_PLANE_FACING)))


def _inside_photo(frame: Frame, intrinsics: np.ndarray, size: Size) -> np.ndarray:
    """[H, W]: False where removing the lens's distortion had to make pixels up."""
    if not frame.distortion:
        return np.ones(size, bool)
    directions = distort(rays(intrinsics, size), frame.distortion, frame.lens)
    pixels = directions @ intrinsics[:2, :2].T + intrinsics[:2, 2]
    return (np.abs(2 * pixels + 1 - size[::-1]) <= size[::-1]).all(-1)


def _backdrop(colour: Tensor) -> Tensor:
    """[H, W]: sky, and a rendering's plain background. Nothing there can be matched, so its depth is made up."""
    reach = max(2, round(BLANK_WINDOW * min(colour.shape[:2]) / 2))
    grey = colour.float().mean(-1)
    contrast = _largest_near(grey, reach) + _largest_near(-grey, reach)
    red, _, blue = colour.int().unbind(-1)
    like_sky = (blue > SKY_BLUE) & (blue >= red)
    blank = contrast <= torch.where(like_sky, SKY_CONTRAST, BLANK_CONTRAST)
    # A backdrop runs out of the picture. A blank patch with texture all round it is part of a surface.
    to_border = torch.zeros_like(blank)
    for axis in (0, 1):
        to_border |= blank.cummin(axis).values | blank.flip(axis).cummin(axis).values.flip(axis)
    return _largest_near(to_border.float(), reach) > 0


def _largest_near(values: Tensor, reach: int) -> Tensor:
    """The maximum of [H, W] within `reach` pixels along both axes."""
    for _ in range(2):
        values = F.max_pool1d(values[None], 2 * reach + 1, 1, reach)[0].T
    return values


class ViewSpool:
    """A list of views whose maps lie in a file, so that a long video needs no more memory than a short one."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.offsets: list[int] = []
        self.intrinsics: list[np.ndarray] = []
        self.world_from_cameras: list[np.ndarray] = []
        self.baselines: list[float] = []
        self._cached = lru_cache(CACHED_VIEWS)(self._read)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, number: int) -> DepthView:
        """The view is shared with other callers, and must not be changed."""
        return self._cached(number)

    def append(self, view: DepthView) -> None:
        self.offsets.append(self.file.seek(0, 2))
        self.intrinsics.append(view.intrinsics)
        self.world_from_cameras.append(view.world_from_camera)
        self.baselines.append(view.baseline)
        for values in (view.depth, view.confidence.half(), view.colour):
            np.save(self.file, values.numpy())

    def _read(self, number: int) -> DepthView:
        self.file.seek(self.offsets[number])
        depth, confidence, colour = (torch.from_numpy(np.load(self.file)) for _ in range(3))
        camera = self.intrinsics[number], self.world_from_cameras[number]
        return DepthView(depth, confidence.float(), colour, *camera, self.baselines[number])
