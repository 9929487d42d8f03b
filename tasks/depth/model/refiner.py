"""Matching from coarse to fine: the sweep's depth is refined, level by level, up to the size of the images.

At each level, a pixel chooses among a few candidate depths. Some lie round its own, a pixel of parallax apart, which
makes surfaces exact. The others are its neighbours', which moves edges to where they belong. All that the choice is
based on is measured in the level's own pixels, so one small network serves every level, also those finer than any
that it was trained on.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.depth.batch import Batch
from tasks.depth.geometry.warping import first_sources, pixel_rays, project, resized, sample
from tasks.depth.model.layers import join
from tasks.depth.model.scanlines import settle
from tasks.depth.model.sweep import DARK, local_contrast
from tasks.vision.devices import on_cpu

STEPS = (0, -0.75, 0.75, -1.75, 1.75)  # candidates round a pixel's depth, in pixels of parallax
NEIGHBOURS = (
    *((0, 2), (0, -2), (2, 0), (-2, 0)),
    *((4, 4), (4, -4), (-4, 4), (-4, -4)),
    *((0, 10), (0, -10), (10, 0), (-10, 0)),
)
REACH = 10  # of those
LARGEST_STEP = 0.1  # in log depth, where there is next to no parallax
FIRST_LEVEL = 0.2  # it has at least this share of the sweep's pixels
NEAR_SOURCES = 4  # farther ones see round near things, and would outvote them
SETTLED_PIXELS = 130_000  # the largest level up to this size is also matched along its rows and columns
SETTLED_STEP = 0.7  # between the planes of that matching, in pixels of parallax
CUES, WIDTH = 12, 24
WIDE_WINDOW = 5  # among the `differences`, that of all sources over 9 x 9 pixels
LARGEST_DIFFERENCE = 1.5  # between two views; beyond it, they are just different
LOGIT_GAIN = 4
CPU_CHUNK, GPU_CHUNK = 1 << 20, 1 << 27  # hidden values at a time: what stays in a cache, and half a gigabyte


def level_sizes(size: Sequence[int], swept: Sequence[int]) -> list[tuple[int, int]]:
    """From about half the sweep's size up to `size`, each twice the one before."""
    sizes = [(size[0], size[1])]
    while sizes[0][0] * sizes[0][1] / 4 >= FIRST_LEVEL * swept[0] * swept[1]:
        sizes.insert(0, ((sizes[0][0] + 1) // 2, (sizes[0][1] + 1) // 2))
    return sizes


def describe(images: Tensor) -> Tensor:
    """[B, V, 4, H, W]: texture, and log colour with each view's exposure left in."""
    flat = images.flatten(0, 1)
    texture = local_contrast(flat, sliding=True)[:, 3:]
    return torch.cat([texture, (flat + 2 * DARK).log()], 1).unflatten(0, images.shape[:2])


def neighbours(x: Tensor) -> list[Tensor]:
    """Maps [B, C, H, W], shifted so that each pixel holds the value of each of its NEIGHBOURS."""
    height, width = x.shape[-2:]
    padded = F.pad(x.contiguous(), (REACH,) * 4, mode="replicate")
    return [padded[..., REACH + y : REACH + y + height, REACH + x : REACH + x + width] for y, x in NEIGHBOURS]


def box(x: Tensor, spacing: int) -> Tensor:
    """The mean of 3 x 3 pixels that lie `spacing` apart."""
    x, reach = F.pad(x, (spacing,) * 4, mode="replicate"), 2 * spacing
    x = x[..., :-reach] + x[..., spacing:-spacing] + x[..., reach:]
    return (x[..., :-reach, :] + x[..., spacing:-spacing, :] + x[..., reach:, :]) / 9


def step_size(log_depth: Tensor, rays: Tensor, batch: Batch) -> Tensor:
    """[B, 1, H, W]: the change of log depth that moves a point by about one pixel in the sources."""
    shift = batch["source_from_reference"][:, :, :3, 3, None, None]
    across = (shift[:, :, :2] - shift[:, :, 2:] * rays[:, None, :2]).square().sum(2).mean(1, keepdim=True).sqrt()
    parallax = batch["intrinsics"][:, 0, 0, 0, None, None, None] * across / log_depth.exp()
    return 1 / parallax.clamp(min=1 / LARGEST_STEP)


def differences(candidates: Tensor, reference: Tensor, sources: Tensor, rays: Tensor, batch: Batch) -> list[Tensor]:
    """Cues [B, K, H, W] of how unlike the reference the sources look at each candidate depth.

    Beside an edge, the sources on one side cannot see the background, so the better side's difference is given too.
    """
    poses, depths = batch["source_from_reference"], candidates.exp()
    with_first = ((poses[:, :, :3, 3] * poses[:, :1, :3, 3]).sum(2) >= 0).float()[..., None, None, None, None]
    sums, first_sums = torch.zeros((), device=rays.device), torch.zeros((), device=rays.device)
    for view, source in enumerate(sources.unbind(1)):
        grid, visible = project(depths, rays, batch["intrinsics"][:, view + 1], poses[:, view], source.shape[-2:])
        difference, seen = sample(source, grid) - reference[:, :, None], visible[:, None].float()
        here = seen[:, :, :1]
        exposure = (difference[:, :, :1] * here).sum((3, 4), keepdim=True) / (here.sum((3, 4), keepdim=True) + 1)
        difference = difference.sub_(exposure).abs_().clamp_(max=LARGEST_DIFFERENCE)
        parts = torch.stack([difference[:, 0], difference[:, 1:].sum(1), torch.ones_like(depths)], 1) * seen
        sums, first_sums = sums + parts, torch.addcmul(first_sums, parts, with_first[:, view])

    def mean(sums: Tensor, unseen: Tensor | float) -> Tensor:
        return (sums[:, :2] + 1e-3 * unseen) / (sums[:, 2:] + 1e-3)

    overall = mean(sums, 0.5)
    sides = [mean(side, overall) for side in (first_sums, sums - first_sums)]
    texture, colour = overall.unbind(1)
    near = [box(side[:, 0], 1) for side in sides]
    far = [box(side, 3) for side in near]
    return [
        *(texture, colour, torch.minimum(sides[0][:, 1], sides[1][:, 1])),
        *(near[0] + near[1], 2 * torch.minimum(*near), far[0] + far[1], 2 * torch.minimum(*far)),
        (sums[:, 2] == 0).float(),
    ]


def settled(maps: Tensor, rays: Tensor, batch: Batch) -> Tensor:
    """`maps` after semi-global matching with all the sources."""
    log_depth, confidence = maps.split(1, 1)
    spacing = SETTLED_STEP * (step_size(log_depth, rays, batch) / log_depth.exp()).mean((2, 3), keepdim=True)
    return torch.cat([settle(log_depth, spacing, rays, batch), confidence], 1)


class Refiner(nn.Module):
    """Scores each candidate from its own cues and those of the pixel, with the same weights for all of them."""

    def __init__(self) -> None:
        super().__init__()
        self.context = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(16, WIDTH, 1))
        self.hidden = nn.Linear(CUES, WIDTH, bias=False)
        self.kinds = nn.Parameter(torch.zeros((len(STEPS) + len(NEIGHBOURS)) * WIDTH))  # a bias for each candidate
        self.score = nn.Linear(WIDTH, 1, bias=False)

    def forward(self, maps: Tensor, batch: Batch, swept: Sequence[int], rounds: int) -> Tensor:
        """Log depth [B, H, W] at the images' size, from `maps` [B, 2, h, w] of log depth and confidence.

        `swept` is the size that the branches saw. The finest level is passed once, and each coarser one once more, up
        to `rounds` times. 0 is for training: each is passed once, but for the first only in its middle quarter, and
        none is settled.
        """
        near = first_sources(batch, NEAR_SOURCES) if rounds else batch
        sizes = level_sizes(batch["images"].shape[-2:], swept)
        settled_size = max((size for size in sizes if size[0] * size[1] <= SETTLED_PIXELS), default=sizes[0])
        for number, size in enumerate(sizes):
            level = resized(near, size)
            features, rays = describe(level["images"]), pixel_rays(level["intrinsics"][:, 0], size)
            maps, reference, sources = F.interpolate(maps, size, mode="bilinear"), features[:, 0], features[:, 1:]
            if number and not rounds:
                rows, columns = (slice(side // 4, side - side // 4) for side in size)
                middle = (slice(None), slice(None), rows, columns)
                chosen = self.choose(maps[middle], reference[middle], sources, rays[middle], level)
                maps = maps.clone()
                maps[middle] = chosen
            else:
                for _ in range(min(rounds or 1, len(sizes) - number)):
                    maps = self.choose(maps, reference, sources, rays, level)
            if rounds and size == settled_size:
                maps = settled(maps, rays, resized(batch, size))
        return maps[:, 0]

    def choose(self, maps: Tensor, reference: Tensor, sources: Tensor, rays: Tensor, batch: Batch) -> Tensor:
        """One round: `maps` anew, as each pixel's weighted mean of its candidates."""
        log_depth, confidence = maps.detach().split(1, 1)
        step = step_size(log_depth, rays, batch)
        candidates = torch.cat([log_depth + k * step for k in STEPS] + neighbours(log_depth), 1)
        confidences = torch.cat([confidence] * len(STEPS) + neighbours(confidence), 1)
        colour = reference[:, 1:]
        contrasts = [(other - colour).abs().sum(1) for other in neighbours(colour)]
        contrast = torch.stack([torch.zeros_like(contrasts[0])] * len(STEPS) + contrasts, 1).log1p()
        offset = (candidates - log_depth) / step
        distance = offset.abs().log1p()
        *unlike, unseen = differences(candidates, reference, sources, rays, batch)

        # The first candidate is the pixel's own depth, and the others are judged against it.
        gains = [2 * (cue - cue[:, :1]) for cue in unlike]
        cues = [*gains, unseen, contrast, 5 * (confidences - confidence), distance, distance * offset.sign()]
        of_pixel = [
            *(cue[:, :1] for cue in (*unlike, unseen)),
            *(cue.mean(1, keepdim=True) for cue in (contrast, distance, cues[-1])),
            *(5 * (1 - confidence), reference[:, :1].abs(), colour.mean(1, keepdim=True) / 2 + 0.5),
            *(step / LARGEST_STEP, unlike[WIDE_WINDOW].amin(1, keepdim=True)),
        ]
        scores = self._scores(torch.stack(cues, -1), self.context(join(*of_pixel) - 0.5))
        # Untrained, it prefers near candidates that match well.
        probability = (LOGIT_GAIN * (scores - gains[WIDE_WINDOW]) - distance).softmax(1)
        return torch.stack([(probability * candidates).sum(1), (probability.detach() * confidences).sum(1)], 1)

    def _scores(self, cues: Tensor, context: Tensor) -> Tensor:
        """[B, K, H, W], of cues [B, K, H, W, CUES] and context [B, WIDTH, H, W]."""
        context, kinds = context.permute(0, 2, 3, 1)[:, None], self.kinds.view(-1, 1, 1, WIDTH)
        at_once = max(1, (CPU_CHUNK if on_cpu(cues) else GPU_CHUNK) // context.numel())
        scores = []
        for part, kind in zip(cues.split(at_once, 1), kinds.split(at_once), strict=True):
            hidden = self.hidden(part).add_(context).add_(kind).relu_()
            scores.append(self.score(hidden)[..., 0])
        return torch.cat(scores, 1).float()
