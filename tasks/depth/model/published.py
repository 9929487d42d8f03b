"""AFNet's published parts: top-down matching features, the variance volume, and the two branches' heads."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.depth.batch import CELL, Batch
from tasks.depth.geometry.warping import project, sample
from tasks.depth.model.config import ModelConfig
from tasks.depth.model.layers import Normalised, join, to_planar
from tasks.depth.model.sweep import channel_groups
from tasks.vision.devices import on_cpu

COST_CHANNELS = 8  # between the two 3D convolutions
PLANES_AT_ONCE = 4  # on a CPU, so much of the variance volume stays in the cache until it is convolved
OUTSIDE = -3.0  # a place on a sampling grid that is off the map, whatever its size
HEAD_LEVELS = 3  # times that a head's U-Net halves its map, and its width
DETAIL_CHANNELS, DETAIL_GAIN = 16, 0.1  # of the residual that sharpens the upsampled depth
LEAST_DEPTH = 0.1  # as a share of the nearest bin: that residual could make a depth negative


class TopDown(nn.Module):
    """Matching features at stride 4, from all of the encoder's maps that it is given."""

    def __init__(self, channels: Sequence[int], length: int, batch_norm: bool) -> None:
        super().__init__()
        layers = Normalised(batch_norm)
        self.ups = nn.ModuleList(layers.up(coarse, fine) for fine, coarse in pairwise(channels))
        self.merges = nn.ModuleList(layers.conv(2 * fine, fine) for fine in channels[:-1])
        self.describe = nn.Sequential(
            layers.conv(channels[0], 2 * length), nn.Conv2d(2 * length, length, 1, bias=False)
        )

    def forward(self, pyramid: Sequence[Tensor]) -> Tensor:
        x = pyramid[len(self.ups)]
        for level in reversed(range(len(self.ups))):
            skip = pyramid[level]
            x = skip + self.merges[level](join(_fit(self.ups[level](x), skip), skip))
        return to_planar(self.describe(x).float())


def _fit(x: Tensor, like: Tensor) -> Tensor:
    """Cut or pad a doubled map to the size of one with an odd side."""
    rows, columns = like.shape[2] - x.shape[2], like.shape[3] - x.shape[3]
    return F.pad(x, (0, columns, 0, rows)) if rows or columns else x


def variance_volume(
    reference: Tensor, sources: Tensor, rays: Tensor, planes: Tensor, batch: Batch, stride: int
) -> tuple[Tensor, Tensor]:
    """Each channel's variance over all views [B, C, D, h, w], and the share of sources in sight [B, D, h, w].

    reference: [B, C, h, w]. sources: [B, V - 1, C, H, W], at `stride`. A source that does not see a point counts as 0.
    """
    grids, seen = [], []
    for view in range(sources.shape[1]):
        camera, pose = batch["intrinsics"][:, view + 1], batch["source_from_reference"][:, view]
        grid, visible = project(planes.exp(), rays, camera, pose, sources.shape[-2:], stride)
        grids.append(torch.where(visible[..., None], grid, OUTSIDE))
        seen.append(visible)
    parts = []
    for own, others in zip(channel_groups(reference, 1), channel_groups(sources, 2), strict=True):
        warped = [sample(source, grid, padding="zeros") for source, grid in zip(others.unbind(1), grids, strict=True)]
        parts.append(_variance([own[:, :, None].expand_as(warped[0]), *warped]))
    variance = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    return variance, torch.stack(seen).float().mean(0)


def _variance(views: list[Tensor]) -> Tensor:
    """The mean needs no gradient, as the deviations from it add up to 0. That spares copies of the largest tensors."""
    with torch.no_grad():
        mean = reduce(torch.add, views) / len(views)
    return reduce(torch.add, [F.mse_loss(view, mean, reduction="none") for view in views]) / len(views)


class PlaneScores(nn.Module):
    """Two 3D convolutions turn the variance over the views into a logit for each plane."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = nn.Conv3d(channels, COST_CHANNELS, 3, padding=1, bias=False)
        self.score = nn.Conv3d(COST_CHANNELS, 1, 3, padding=1, bias=False)

    def forward(
        self, reference: Tensor, sources: Tensor, rays: Tensor, planes: Tensor, batch: Batch, stride: int
    ) -> tuple[Tensor, Tensor]:
        """The logits and the share of sources in sight, each [B, D, h, w]. It takes what `variance_volume` does."""
        if not on_cpu(reference):
            variance, seen = variance_volume(reference, sources, rays, planes, batch, stride)
            return self.score(self.reduce(variance))[:, 0].float().contiguous(), seen
        reduced, shares = [], []
        for some in planes.split(PLANES_AT_ONCE, 1):
            variance, seen = variance_volume(reference, sources, rays, some, batch, stride)
            reduced.append(_plane_terms(self.reduce, variance))
            shares.append(seen)
        scores = _add_neighbours(_plane_terms(self.score, _add_neighbours(torch.cat(reduced, 2))))
        return scores[:, 0].float().contiguous(), torch.cat(shares, 1)


def _plane_terms(conv: nn.Conv3d, volume: Tensor) -> Tensor:
    """[B, 3 * outputs, D, h, w]: what each plane gives the next, itself and the one before, by 2D convolutions."""
    filters = conv.weight.movedim(2, 0).flatten(0, 1)
    terms = F.conv2d(volume.transpose(1, 2).flatten(0, 1), filters, padding=1)
    return terms.unflatten(0, (len(volume), -1)).transpose(1, 2)


def _add_neighbours(terms: Tensor) -> Tensor:
    """The 3D convolution's result, from the `_plane_terms` of all planes."""
    to_next, to_itself, to_previous = terms.chunk(3, 1)
    return to_itself + F.pad(to_next, (0, 0, 0, 0, 1, -1)) + F.pad(to_previous, (0, 0, 0, 0, -1, 1))


class SkipDecoder(nn.Module):
    """From the coarsest map up to stride 4. The first level has 1x1 filters, as its maps are the widest."""

    def __init__(self, channels: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.narrows, self.merges = nn.ModuleList(), nn.ModuleList()
        inputs = channels[-1]
        for level in reversed(range(len(channels) - 1)):
            width, size = widths[level], 3 if self.narrows else 1
            self.narrows.append(nn.Sequential(nn.Conv2d(inputs, width, size, padding=size // 2), nn.ELU()))
            merge = nn.Conv2d(width + channels[level], width, size, padding=size // 2)
            self.merges.append(nn.Sequential(merge, nn.Conv2d(width, width, 1), nn.ELU()))
            inputs = width

    def forward(self, pyramid: Sequence[Tensor]) -> Tensor:
        x = pyramid[-1]
        for narrow, merge, skip in zip(self.narrows, self.merges, reversed(pyramid[:-1]), strict=True):
            x = merge(join(F.interpolate(narrow(x), skip.shape[-2:]), skip))
        return x


class DepthHead(nn.Module):
    """A small U-Net, a distribution over depth bins at stride 4, and a residual at full size."""

    def __init__(self, inputs: int, width: int, bins: int, batch_norm: bool) -> None:
        super().__init__()
        layers = Normalised(batch_norm)
        widths = [max(2, width >> level) for level in range(1, HEAD_LEVELS + 2)]
        steps = list(pairwise(widths))
        self.entry = layers.conv(inputs, widths[0])
        self.downs = nn.ModuleList(nn.Sequential(layers.conv(a, b, stride=2), layers.conv(b, b)) for a, b in steps)
        self.ups = nn.ModuleList(layers.up(b, a) for a, b in steps)
        self.features, self.confidence = nn.Conv2d(widths[0], width, 1), nn.Conv2d(widths[0], 1, 1)
        self.logits = nn.Sequential(layers.conv(width, bins), nn.Conv2d(bins, bins, 1))
        self.detail = nn.Sequential(
            layers.conv(width + 3, DETAIL_CHANNELS),  # the features, the depth and the cell's place
            nn.Conv2d(DETAIL_CHANNELS, DETAIL_CHANNELS, 3, padding=1),
            nn.Upsample(scale_factor=CELL),
            nn.Conv2d(DETAIL_CHANNELS, DETAIL_CHANNELS, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(DETAIL_CHANNELS, 1, 1),
        )

    def forward(self, x: Tensor, bins: Tensor, size: Sequence[int]) -> Tensor:
        """[B, 2, H, W] of log depth and confidence. `bins` are depths, [B, bins, 1, 1]."""
        skips = [self.entry(x)]
        for down in self.downs:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up, skip in zip(reversed(self.ups), reversed(skips), strict=True):
            x = skip + _fit(up(x), skip)

        logits = _after_widening(self.features, self.logits, x)
        probability = logits.float().movedim(1, -1).softmax(-1)  # the bins lie last in memory too
        depth = (probability * bins.movedim(1, -1)).sum(-1)[:, None]
        residual = _after_widening(self.features, self.detail, x, depth, _places(depth)).float()
        sharp = (F.interpolate(depth, scale_factor=CELL) + DETAIL_GAIN * residual).clamp(min=LEAST_DEPTH * bins[:, :1])
        confidence = F.interpolate(self.confidence(x).float().sigmoid(), scale_factor=CELL)
        return torch.cat([sharp.log(), confidence], 1)[..., : size[0], : size[1]]


def _after_widening(widen: nn.Conv2d, layers: nn.Sequential, x: Tensor, *others: Tensor) -> Tensor:
    """`layers(join(widen(x), *others))`, in half the arithmetic for their first convolution.

    Nothing bends the features between the two, so their filters multiply into one that reads the narrow `x`.
    A channel of ones carries the bias, and is padded with zeros as the widened map would be.
    """
    (conv, norm, relu), *later = cast(Any, layers)
    mix = torch.cat([widen.weight.flatten(1), cast(Tensor, widen.bias)[:, None]], 1)
    filters = conv.weight.movedim(1, -1)
    filters = torch.cat([filters[..., : len(mix)] @ mix, filters[..., len(mix) :]], -1).movedim(-1, 1)
    x = relu(norm(F.conv2d(join(x, torch.ones_like(x[:, :1]), *others), filters, padding=1)))
    for layer in later:
        x = layer(x)
    return x


def _places(like: Tensor) -> Tensor:
    """[B, 2, h, w]: each cell's row and column, from 0 to 1."""
    rows, columns = (torch.linspace(0, 1, side, device=like.device) for side in like.shape[2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")).expand(len(like), -1, -1, -1)


class Exchange(nn.Module):
    """Adds to one branch's features what it learns from both branches' and the encoder's."""

    def __init__(self, width: int, encoded: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            nn.Conv2d(2 * width + encoded, 2 * width, 3, padding=1), nn.Conv2d(2 * width, width, 1)
        )

    def forward(self, own: Tensor, other: Tensor, encoded: Tensor) -> Tensor:
        return own + self.residual(join(own, other, encoded))


class CostEncoder(nn.Module):
    """A pyramid as wide as the image encoder's, from the reference's features with the planes as channels."""

    def __init__(self, inputs: int, channels: Sequence[int], batch_norm: bool) -> None:
        super().__init__()
        layers = Normalised(batch_norm)
        entry = nn.Sequential(layers.conv(inputs, channels[0]), layers.conv(channels[0], channels[0]))
        downs = [layers.conv(fine, coarse, stride=2) for fine, coarse in pairwise(channels)]
        self.levels = nn.ModuleList([entry, *downs])

    def forward(self, features: Tensor, scores: Tensor) -> list[Tensor]:
        x, pyramid = join(features, scores), []
        for level in self.levels:
            x = level(x)
            pyramid.append(x)
        return pyramid


class PublishedHeads(nn.Module):
    """Both branches from their pyramids on, as AFNet's code has them. They may read each other's features."""

    def __init__(self, cfg: ModelConfig, channels: Sequence[int]) -> None:
        super().__init__()
        width = cfg.widths[0]
        self.costs = CostEncoder(cfg.match_channels + cfg.planes, channels, cfg.batch_norm)
        self.single_decoder, self.multi_decoder = (SkipDecoder(channels, cfg.widths) for _ in range(2))
        self.to_single = Exchange(width, channels[0]) if cfg.exchange_back else None
        self.to_multi = Exchange(width, channels[0]) if cfg.exchange else None
        self.single, self.multi = (DepthHead(width, cfg.head_width, cfg.bins, cfg.batch_norm) for _ in range(2))

    def forward(
        self, pyramid: list[Tensor], features: Tensor, scores: Tensor, bins: Tensor, size: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """Each branch's [B, 2, H, W] of log depth and confidence. All inputs start at stride 4."""
        single, multi = self.single_decoder(pyramid), self.multi_decoder(self.costs(features, scores))
        informed_single = single if self.to_single is None else self.to_single(single, multi, pyramid[0])
        informed_multi = multi if self.to_multi is None else self.to_multi(multi, single, pyramid[0])
        return self.single(informed_single, bins, size), self.multi(informed_multi, bins, size)
