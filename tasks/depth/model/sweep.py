"""The multi-view branch: a plane sweep, and the network that turns its cost volume into depth."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.depth.batch import Batch
from tasks.depth.geometry.warping import project, sample
from tasks.depth.model.layers import (
    Decoder,
    Upsampler,
    conv_block,
    conv_stack,
    join,
    repeat_edge,
    resize_like,
    to_planar,
)
from tasks.vision.devices import on_cpu

SCALES = 4  # the cost volume is also averaged over about 3, 7 and 15 cells
EMBEDDING = 8  # length of the vectors that say which cells lie on one surface
DARK = 0.02  # added to a colour before its logarithm, so that black is finite
SURROUNDINGS, SLIDING_WINDOW = 6, 5  # pixels along the side of the area whose mean is taken away
COLOUR_GAIN = 4  # differences of colour are fainter than those of brightness
FAINTEST_TEXTURE = 0.03  # contrast below this is noise, and is not amplified
CHANNELS_AT_ONCE = 8  # so many stay in the CPU's cache, which makes the backward pass several times faster
LEAST_SQUARE = 1e-6  # added to a feature's squared length, so that an empty one has a cosine
MAX_KEYS = 600  # about so many blocks of cells take part in the pooling along surfaces
# Gains. They set the scale at which a quantity starts, and how fast the optimizer moves it.
SHARPNESS_GAIN, OFFSET_GAIN, TRUST_GAIN, CUE_GAIN = 10, 0.1, 2, 4
RAY_GAIN = 8  # cells whose rays differ by 1 / 8 already count as somewhat apart
CUE_SHARPNESS = 20  # a fixed softmax temperature, so that the cues keep their meaning as the learned one moves
# A pooling's log weight starts at 2, and can move 2.5 either way, at twice the rate of its logit.
MIX_CENTRE, MIX_REACH = 2, 2.5


def local_contrast(images: Tensor, sliding: bool = False) -> Tensor:
    """Colour and brightness against their surroundings, so that faint texture in a shadow counts like any other."""
    brightness = (images + DARK).log()
    relative = brightness - _surroundings(brightness, sliding)
    grey = relative.mean(1, keepdim=True)
    return join(COLOUR_GAIN * (relative - grey), grey / (_surroundings(grey.abs(), sliding) + FAINTEST_TEXTURE))


def _surroundings(x: Tensor, sliding: bool) -> Tensor:
    """The local mean. Only in a window that slides does a point look the same wherever it falls in the image."""
    if not sliding:
        return resize_like(F.avg_pool2d(x, SURROUNDINGS, ceil_mode=True), x)
    x = x.contiguous(memory_format=torch.channels_last)
    return F.avg_pool2d(x, SLIDING_WINDOW, 1, SLIDING_WINDOW // 2, count_include_pad=False)


class Matcher(nn.Module):
    """How well the views agree at each depth of each reference cell."""

    def __init__(self, channels: Sequence[int], length: int, sliding: bool = False) -> None:
        super().__init__()
        self.width, self.sliding = length + 8, sliding
        self.texture = nn.Conv2d(4, self.width, 5, stride=2, padding=2)
        self.levels = nn.ModuleList(nn.Conv2d(c, self.width, 1, bias=False) for c in channels)
        self.describe = nn.Conv2d(self.width, length, 3, padding=1, bias=False)

    def features(self, images: Tensor, pyramid: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Matching features, and the layer before them. They have stride 2: a tenth of the depth can be one pixel."""
        x = self.texture(local_contrast(images, self.sliding))
        for level, encoded in zip(self.levels, pyramid, strict=False):
            x = x + resize_like(level(encoded), x)
        hidden = F.relu(x, inplace=True)
        x = self.describe(hidden).float()
        return to_planar(x - _surroundings(x, self.sliding)), hidden

    def forward(
        self, reference: Tensor, sources: Tensor, rays: Tensor, planes: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """`cosine_volume` of what `features` gives."""
        return cosine_volume(reference[..., ::2, ::2], sources, rays, planes, batch, stride=2)


def channel_groups(features: Tensor, dim: int) -> Sequence[Tensor]:
    """A CPU warps a few channels at a time, and a GPU all at once."""
    return features.split(CHANNELS_AT_ONCE, dim) if on_cpu(features) else [features]


def cosine_volume(
    reference: Tensor, sources: Tensor, rays: Tensor, planes: Tensor, batch: Batch, stride: int
) -> tuple[Tensor, Tensor]:
    """[B, D, h, w] each: cosine similarity less its mean over the planes, and the share of sources in sight.

    reference: [B, C, h, w]. sources: [B, V - 1, C, H, W], at `stride`.
    """
    reference = F.normalize(reference.contiguous(), dim=1, eps=1e-4)
    total, seen = torch.zeros((), device=rays.device), torch.zeros((), device=rays.device)
    for view, source in enumerate(sources.unbind(1)):
        camera, pose = batch["intrinsics"][:, view + 1], batch["source_from_reference"][:, view]
        grid, visible = project(planes.exp(), rays, camera, pose, source.shape[-2:], stride)
        warped = [sample(part, grid) for part in channel_groups(source, 1)]
        if not on_cpu(source):
            cosine = (warped[0] * reference[:, :, None]).sum(1) * (warped[0].square().sum(1) + LEAST_SQUARE).rsqrt()
        elif reference.requires_grad:
            cosine = Cosine.apply(reference, *warped)
        else:  # torch.compile would call the Function's `forward` itself, and miscount `*parts`
            cosine = _cosine(reference, warped)[0]
        total = total + cosine * visible
        seen = seen + visible
    similarity, in_sight = total / seen.clamp(min=1), seen > 0
    mean = similarity.sum(1, keepdim=True) / in_sight.sum(1, keepdim=True).clamp(min=1)
    return (similarity - mean) * in_sight, seen / sources.shape[1]


def _cosine(unit: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The values of `Cosine`, and the inverse lengths of the warped features."""
    channels = [channel for part in parts for channel in part.unbind(1)]
    dot, square = torch.zeros_like(channels[0]), torch.full_like(channels[0], LEAST_SQUARE)
    for channel, direction in zip(channels, unit[:, :, None].unbind(1), strict=True):
        dot.addcmul_(channel, direction)
        square.addcmul_(channel, channel)
    inverse_length = square.rsqrt_()
    return dot.mul_(inverse_length), inverse_length


class Cosine(torch.autograd.Function):
    """Cosine of unit features [B, C, h, w] with warped ones [B, C, D, h, w], which come split along C.

    It goes channel by channel, for a CPU. Autograd would make five temporary copies of the largest tensor in the model.
    """

    @staticmethod
    def forward(ctx: Any, unit: Tensor, *parts: Tensor) -> Tensor:
        cosine, inverse_length = _cosine(unit, parts)
        ctx.save_for_backward(unit, inverse_length, cosine, *parts)
        return cosine

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        unit, inverse_length, cosine, *parts = ctx.saved_tensors
        along = grad.contiguous() * inverse_length
        shrink = -(along * cosine * inverse_length)[:, None]
        directions = unit[:, :, None].split([part.shape[1] for part in parts], 1)
        to_unit = torch.stack([(channel * along).sum(1) for part in parts for channel in part.unbind(1)], 1)
        pairs = zip(parts, directions, strict=True)
        return to_unit, *((along[:, None] * direction).addcmul_(part, shrink) for part, direction in pairs)


def pool_along_surfaces(volume: Tensor, embedding: Tensor, trust: Tensor) -> Tensor:
    """A bilateral filter: the mean of `volume` over the cells with a like `embedding`, weighted by exp(`trust`)."""
    with torch.autocast(volume.device.type, enabled=False):
        block = max(2, round((volume.shape[2] * volume.shape[3] / MAX_KEYS) ** 0.5))
        values, keys, trust = (F.avg_pool2d(x, block, ceil_mode=True).flatten(2) for x in (volume, embedding, trust))
        # -|embedding - key|^2, less the term that is the same for all keys and that the softmax would cancel.
        logits = torch.baddbmm(trust - keys.square().sum(1, keepdim=True), 2 * embedding.flatten(2).mT, keys)
        return (logits.softmax(2) @ values.mT).mT.contiguous().view(volume.shape)


class MultiView(nn.Module):
    """Depth from the cost volume. A U-Net decides, cell by cell, which pooling of the costs to believe.

    The costs reach the logits directly: a small network that had to learn that path would ignore the poses. Only with
    `planes_as_channels` does the U-Net see and vote on single planes, which takes much data not to learn by heart.
    """

    def __init__(
        self,
        context: int,
        detail: int,
        widths: Sequence[int],
        convs: int,
        head_width: int,
        planes_as_channels: int,
        surface_pooling: bool = True,
    ) -> None:
        super().__init__()
        self.planes, self.surface_pooling = planes_as_channels, surface_pooling
        self.log_sharpness = nn.Parameter(torch.full((SCALES,), 0.15))
        # `_cues` gives four numbers for each scale, and two more.
        self.entry = nn.Conv2d(context + 4 * SCALES + 2 + self.planes, widths[0], 1)
        self.encoder = nn.ModuleList(
            conv_stack(inputs, width, convs, stride=2 if level else 1)
            for level, (inputs, width) in enumerate(zip((widths[0], *widths), widths, strict=False))
        )
        self.decoder = Decoder(widths, widths, convs)
        self.head = conv_block(widths[0], head_width)
        pooling = [SCALES + 1, EMBEDDING, 1] if surface_pooling else [SCALES, 0, 0]  # mix, embedding, trust
        self.parts = [*pooling, 1, 1, self.planes]  # then offset, confidence, votes
        self.outputs = nn.Conv2d(head_width, sum(self.parts), 1, bias=False)  # a softmax would cancel most of one
        self.outputs.weight.data[sum(self.parts[:3]) :] *= 0.1  # the last three start near 0
        self.upsample = Upsampler(widths[0], detail)

    def forward(
        self,
        similarity: Tensor,
        seen: Tensor,
        planes: Tensor,
        rays: Tensor,
        context: Tensor,
        detail: Tensor,
        size: torch.Size,
        near_bias: float,
    ) -> tuple[Tensor, Tensor]:
        """[B, 3, H, W] of log depth, confidence and peak probability, and the raw volume's log-probabilities."""
        volumes = _pool_over_windows(similarity)  # [B, D, h, w] each
        sharpness = (SHARPNESS_GAIN * self.log_sharpness).exp()
        sharpened = [volume * gain for volume, gain in zip(volumes, sharpness, strict=True)]
        coarse = torch.stack(sharpened).sum(0).log_softmax(1)

        # The U-Net reads a summary of the costs, and says how to pool them.
        inputs = [context, self._cues(volumes, coarse, planes, seen)]
        if self.planes:
            inputs.append(similarity)
        x, pyramid = self.entry(join(*inputs)), []
        for level in self.encoder:
            x = level(x)
            pyramid.append(x)
        features = self.decoder(pyramid)
        outputs = to_planar(self.outputs(self.head(features)).float())
        mix, embedding, trust, offset, confidence, votes = outputs.split(self.parts, 1)

        if self.surface_pooling:  # it joins cells that look alike to the U-Net and lie near each other in the image
            place = torch.cat([embedding, RAY_GAIN * rays[:, :2]], 1)
            volumes.append(pool_along_surfaces(similarity, place, TRUST_GAIN * trust))

        # Each cell's logits over the planes are a weighted sum of the poolings. The weights are positive and bounded.
        weights = (MIX_CENTRE + MIX_REACH * (mix / (MIX_REACH / 2)).tanh()).exp()
        logits = votes if self.planes else torch.zeros_like(similarity)
        for volume, weight in zip(volumes, weights.split(1, 1), strict=True):
            logits = torch.addcmul(logits, volume, weight)
        probability = (logits - near_bias * planes).softmax(1)

        log_depth = (probability * planes).sum(1, keepdim=True) + OFFSET_GAIN * offset
        peak = probability.amax(1, keepdim=True).detach()
        maps = torch.cat([log_depth, confidence.sigmoid(), peak], 1)
        return self.upsample(maps, features, detail, size), coarse

    @torch.no_grad()
    def _cues(self, volumes: list[Tensor], coarse: Tensor, planes: Tensor, seen: Tensor) -> Tensor:
        """What each scale says of a cell and how firmly, in terms that do not depend on the depth itself."""
        overall = coarse.exp()
        centre = (overall * planes).sum(1)
        cues = [(overall * seen).sum(1), seen.mean(1)]
        for volume in volumes:
            probability = (CUE_SHARPNESS * volume).softmax(1)
            mean = (probability * planes).sum(1)
            spread = (probability * (planes - mean[:, None]).abs()).sum(1)
            best, expected = volume.amax(1), (overall * volume).sum(1)
            cues += [CUE_GAIN * cue for cue in (mean - centre, spread, best, expected)]
        return torch.stack(cues, 1)


def _pool_over_windows(similarity: Tensor) -> list[Tensor]:
    """The cost volume as it is, and averaged over ever larger windows, all at its own size."""
    pooled = [similarity.contiguous(memory_format=torch.channels_last)]
    for _ in range(SCALES - 1):
        pooled.append(F.avg_pool2d(pooled[-1], 3, 2, 1, count_include_pad=False))
    return [similarity] + [enlarge(pooled[level], 2**level, similarity) for level in range(1, SCALES)]


def enlarge(volume: Tensor, factor: int, like: Tensor) -> Tensor:
    """Undo strided pooling, in which cell i lies over cell `factor` x i."""
    height, width = volume.shape[-2:]
    padded = repeat_edge(volume)
    large = F.interpolate(padded, (factor * height + 1, factor * width + 1), mode="bilinear", align_corners=True)
    return to_planar(large[..., : like.shape[2], : like.shape[3]])
