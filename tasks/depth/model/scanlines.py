"""Semi-global matching (Hirschmüller, 2008) round a depth map that is nearly right. It has no weights.

The networks choose each pixel's depth by itself. This finds the cheapest run of depths along every row and column, so
faint evidence adds up, and a match at the rim of a narrow, plain thing decides for all of it.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.depth.batch import Batch
from tasks.depth.geometry.warping import project, sample
from tasks.depth.model.sweep import DARK

PLANES = 24  # round each pixel's own depth
WINDOW, FAINTEST = 5, 0.01  # texture is the contrast within so many pixels; below this it is not amplified
TEXTURE_SCALE, COLOUR_SCALE = 0.6, 0.1  # differences far beyond these cost no more
HIDDEN_COST = 0.1  # a source whose best match nearby costs this much more than another's counts e times less
PULL, PULL_REACH = 0.08, 0.4  # the most that leaving the given depth costs, and the change of log depth that does
SLANT_COST, JUMP_COST = 0.3, 3.0  # between neighbours that are one plane apart, and more
EDGE_COLOUR = 0.08  # a jump is e times cheaper where the log colour changes by this much
STAIR_REACH, HIGHEST_STAIR = 2, 1.3  # in pixels, and in planes
SOFTNESS, SAME_DIP = 0.6, 3  # the answer is a mean over so many planes either side of the best, at this temperature


def settle(log_depth: Tensor, spacing: Tensor, rays: Tensor, batch: Batch) -> Tensor:
    """Log depth [B, 1, H, W] anew, from planes that lie `spacing` [B, 1, 1, 1] apart in inverse depth."""
    features = _describe(batch["images"])
    farthest = (1 / batch["depth_range"][:, 1, None, None, None] / spacing).ceil()
    given = (-log_depth).exp() / spacing  # the number of its plane, counted from infinity
    first = (given.round() - PLANES // 2).maximum(farthest)
    offsets = torch.arange(PLANES, device=first.device)[:, None, None]
    depths = 1 / ((first + offsets) * spacing)
    pull = PULL * ((depths.log() - log_depth).abs() / PULL_REACH).clamp(max=1)
    costs, colour = _costs(depths, features, rays, batch) + pull, features[:, 0, 1:]
    totals = _along_columns(costs, first, colour) + _along_columns(costs.mT, first.mT, colour.mT).mT - 3 * costs

    in_dip = (offsets - totals.argmin(1, keepdim=True)).abs() <= SAME_DIP
    weights = (-totals / SOFTNESS).masked_fill(~in_dip, -torch.inf).softmax(1)
    found = _without_stairs((weights * (first + offsets)).sum(1, keepdim=True))
    # The last few planes before infinity are too far apart to tell anything, and would draw the distance near.
    return -(given.lerp(found, (given / SAME_DIP - 1).clamp(0, 1)) * spacing).log()


def _describe(images: Tensor) -> Tensor:
    """[B, V, 4, H, W]: texture and log colour. The window slides, so a point looks the same wherever it falls."""
    colour = (images + 2 * DARK).log()
    around = partial(F.avg_pool2d, kernel_size=WINDOW, stride=1, padding=WINDOW // 2, count_include_pad=False)
    contrast = colour.mean(2) - around(colour.mean(2))
    return torch.cat([(contrast / (around(contrast.abs()) + FAINTEST))[:, :, None], colour], 2)


def _without_stairs(planes: Tensor) -> Tensor:
    """A slope comes out as stairs, one plane high. This smooths them, and leaves higher steps alone."""
    for _ in range(4):
        around = F.pad(planes, (STAIR_REACH, STAIR_REACH, 0, 0), mode="replicate").unfold(3, 2 * STAIR_REACH + 1, 1)
        weights = (1 - ((around - planes[..., None]) / HIGHEST_STAIR).square()).clamp(min=0)
        planes = ((weights * around).sum(-1) / weights.sum(-1)).mT  # rows and columns take turns
    return planes


def _costs(depths: Tensor, features: Tensor, rays: Tensor, batch: Batch) -> Tensor:
    """[B, PLANES, H, W]: how unlike the reference the sources look at each depth, less their mean over the depths."""
    poses, total, weights = batch["source_from_reference"], torch.zeros_like(depths), torch.zeros_like(depths)
    for view, source in enumerate(features[:, 1:].unbind(1)):
        grid, visible = project(depths, rays, batch["intrinsics"][:, view + 1], poses[:, view], source.shape[-2:])
        difference, seen = sample(source, grid) - features[:, 0, :, None], visible.float()
        here = seen[:, None, None, PLANES // 2]
        exposure = (difference[:, :, None, PLANES // 2] * here).sum((3, 4), True) / (here.sum((3, 4), True) + 1)
        difference = difference.sub_(exposure).abs_()
        cost = 1 - ((difference[:, 0] / -TEXTURE_SCALE).exp() + (difference[:, 1:].mean(1) / -COLOUR_SCALE).exp()) / 2
        # A source that matches at no depth cannot see the point. One from further away tells the depths apart better.
        best = F.avg_pool2d(cost.masked_fill(~visible, 1), 5, 2, 2, count_include_pad=False).amin(1, keepdim=True)
        trust = F.interpolate((-best / HIDDEN_COST).exp(), cost.shape[-2:], mode="bilinear")
        weight = trust * poses[:, view, :3, 3, None, None].norm(dim=1, keepdim=True).sqrt()
        mean = (cost * seen).sum(1, keepdim=True) / seen.sum(1, keepdim=True).clamp(min=1)
        total, weights = total + (cost - mean) * seen * weight, weights + weight
    return total / weights.clamp(min=1e-30)


def _along_columns(costs: Tensor, first: Tensor, colour: Tensor) -> Tensor:
    """For each plane of each pixel, the costs of the cheapest ways to it from the top and from the bottom, added."""
    costs, first, colour = (torch.cat([x, x.flip(2)]).movedim(2, 0).contiguous() for x in (costs, first, colour))
    jumps = 1.5 * SLANT_COST + JUMP_COST * (colour.diff(dim=0).abs().mean(2, keepdim=True) / -EDGE_COLOUR).exp()
    # Where each plane lies among those of the pixel before, once two places are added at either end of them.
    places = (first.diff(dim=0).long() + torch.arange(2, PLANES + 2, device=first.device)[:, None]).clamp(0, PLANES + 3)
    paths = [costs[0]]
    for cost, jump, place in zip(costs[1:], jumps, places, strict=True):
        before = F.pad(paths[-1] - paths[-1].amin(1, keepdim=True), (0, 0, 3, 3), value=torch.inf)
        cheapest = before[:, 1:-1].minimum(before[:, :-2].minimum(before[:, 2:]) + SLANT_COST)
        paths.append(cost + cheapest.gather(1, place).minimum(jump))
    down, up = torch.stack(paths, 2).chunk(2)
    return down + up.flip(2)
