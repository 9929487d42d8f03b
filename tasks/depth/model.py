"""A single-view branch, a plane-sweep branch, and the gate that fuses them. Inside, depths are logarithms."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.depth.convnext import ConvNeXt
from tasks.depth.geometry import colour_errors, pixel_rays, warp
from tasks.depth.layers import Decoder, Upsampler, conv_block, conv_stack, resize_like
from tasks.vision.backbones import ResNet, imagenet_normalise

COST_SCALES = 4  # the cost volume is also averaged over 2, 4 and 8 cells


@dataclass
class ModelConfig:
    backbone: Literal["tiny", "resnet18", "resnet34", "resnet50", "resnet101", "convnext_tiny"] = "resnet18"
    """The encoder that both branches share."""
    stages: int = 3
    """Encoder stages that the reference view passes."""
    match_stages: int = 1
    """Encoder stages that the source views pass, to give matching features."""
    match_channels: int = 16
    """Length of a matching feature."""
    planes: int = 48
    """Depth hypotheses of the sweep, evenly spaced in log depth."""
    bins: int = 64
    """Depth bins of the single-view head."""
    widths: tuple[int, int, int, int] = (32, 48, 64, 96)
    """Decoder channels at strides 4, 8, 16 and 32."""
    convs: int = 1
    """Convolutions per decoder level."""
    head_width: int = 32
    """Features from which each branch reads its depth."""


def log_depths(depth_range: Tensor, count: int) -> Tensor:
    """[B, count, 1, 1], evenly spaced over each sample's (near, far)."""
    near, far = depth_range.float().log()[..., None].unbind(1)
    return (near + (far - near) * torch.linspace(0, 1, count, device=depth_range.device))[..., None, None]


class SingleView(nn.Module):
    """Depth from the reference image and its intrinsics. It sees no pose and no other view."""

    def __init__(self, cfg: ModelConfig, channels: list[int]) -> None:
        super().__init__()
        self.decoder = Decoder([channels[1] + 2, *channels[2:]], cfg.widths, cfg.convs)
        self.head = conv_block(cfg.widths[0], cfg.head_width)
        self.outputs = nn.Conv2d(cfg.head_width, cfg.bins + 1, 1)
        self.upsample = Upsampler(cfg.widths[0], channels[0])

    def forward(
        self, pyramid: list[Tensor], rays: Tensor, depth_range: Tensor, size: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """[B, 2, H, W] of log depth and confidence, and the decoder's features."""
        features = self.decoder([join(pyramid[1], rays[:, :2]), *pyramid[2:]])
        outputs = self.outputs(self.head(features)).float().contiguous()
        log_depth = (outputs[:, 1:].softmax(1) * log_depths(depth_range, outputs.shape[1] - 1)).sum(1)
        maps = torch.stack([log_depth, outputs[:, 0].sigmoid()], 1)
        return self.upsample(maps, features, pyramid[0], size), features


class Matcher(nn.Module):
    """The plane sweep: how well the views agree at each depth of each reference cell."""

    def __init__(self, cfg: ModelConfig, channels: list[int]) -> None:
        super().__init__()
        width = 2 * cfg.match_channels
        self.levels = nn.ModuleList(nn.Conv2d(c, width, 1) for c in channels[: cfg.match_stages + 1])
        self.describe = nn.Conv2d(width, cfg.match_channels, 3, padding=1, bias=False)

    def forward(
        self, pyramid: list[Tensor], rays: Tensor, planes: Tensor, batch: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """[B, D, h, w] each: cosine similarity less its mean over the planes, and the share of sources in sight."""
        x = self.levels[-1](pyramid[-1])
        for level, finer in zip(list(self.levels)[-2::-1], pyramid[-2::-1], strict=True):
            x = level(finer) + resize_like(x, finer)
        # Sources are sampled at stride 2: a tenth of the depth can be a fifth of a stride-4 cell.
        features = self.describe(F.relu(x)).float().contiguous().unflatten(0, (len(rays), -1))
        features = features - features.mean((-2, -1), keepdim=True)
        reference, *sources = features.unbind(1)
        reference = F.normalize(reference[..., ::2, ::2], dim=1, eps=1e-4)
        total, seen = torch.zeros((), device=rays.device), torch.zeros((), device=rays.device)
        for view, source in enumerate(sources):
            camera, pose = batch["intrinsics"][:, view + 1], batch["source_from_reference"][:, view]
            warped, visible = warp(source, planes.exp(), rays, camera, pose, stride=2)
            total, seen = total + Cosine.apply(warped, reference) * visible, seen + visible
        similarity, in_sight = total / seen.clamp(min=1), seen > 0
        mean = similarity.sum(1, keepdim=True) / in_sight.sum(1, keepdim=True).clamp(min=1)
        return (similarity - mean) * in_sight, seen / len(sources)


class Cosine(torch.autograd.Function):
    """Cosine of warped features [B, C, D, h, w] with unit ones [B, C, h, w].

    It goes channel by channel. Autograd would make five temporary copies of the largest tensor in the model.
    """

    @staticmethod
    def forward(ctx: Any, warped: Tensor, unit: Tensor) -> Tensor:
        dot, square = torch.zeros_like(warped[:, 0]), torch.full_like(warped[:, 0], 1e-6)
        for channel, direction in zip(warped.unbind(1), unit[:, :, None].unbind(1), strict=True):
            dot.addcmul_(channel, direction)
            square.addcmul_(channel, channel)
        inverse_length = square.rsqrt()
        cosine = dot * inverse_length
        ctx.save_for_backward(warped, unit, inverse_length, cosine)
        return cosine

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        warped, unit, inverse_length, cosine = ctx.saved_tensors
        along = grad * inverse_length
        to_warped = (along[:, None] * unit[:, :, None]).addcmul_(
            warped, (along * cosine * inverse_length)[:, None], value=-1
        )
        return to_warped, torch.stack([(channel * along).sum(1) for channel in warped.unbind(1)], 1)


class MultiView(nn.Module):
    """Depth from the cost volume. The network chooses how widely to pool it at each cell, and corrects the result.

    The costs reach the logits directly. A small network that had to learn that path would ignore the poses.
    """

    def __init__(self, cfg: ModelConfig, channels: list[int]) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.full((COST_SCALES,), 0.15))
        inputs = [2 * cfg.planes + 4 + cfg.widths[0], *cfg.widths]
        self.entry = nn.Conv2d(inputs[0], cfg.widths[0], 1)
        self.encoder = nn.ModuleList(
            conv_stack(c, width, cfg.convs, 2 if level else 1)
            for level, (c, width) in enumerate(zip((cfg.widths[0], *cfg.widths), cfg.widths, strict=False))
        )
        self.decoder = Decoder(cfg.widths, cfg.widths, cfg.convs)
        self.head = conv_block(cfg.widths[0], cfg.head_width)
        self.outputs = nn.Conv2d(cfg.head_width, cfg.planes + COST_SCALES + 2, 1)
        self.outputs.weight.data *= 0.1
        self.upsample = Upsampler(cfg.widths[0], channels[0])

    def forward(
        self, similarity: Tensor, seen: Tensor, planes: Tensor, context: Tensor, detail: Tensor, size: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """[B, 3, H, W] of log depth, confidence and peak probability, and the raw volume's log-probabilities."""
        pooled = [similarity.contiguous(memory_format=torch.channels_last)]
        for _ in range(COST_SCALES - 1):
            pooled.append(F.avg_pool2d(pooled[-1], 3, 2, 1, count_include_pad=False))
        sharpness = (10 * self.log_sharpness).exp()
        volumes = [
            (resize_like(volume, similarity) * gain).contiguous()
            for volume, gain in zip(pooled, sharpness, strict=True)
        ]
        coarse = sum(volumes[1:], volumes[0]).log_softmax(1)

        probability = coarse.exp()
        place = torch.linspace(-1, 1, planes.shape[1], device=planes.device)[:, None, None]
        mean = (probability * place).sum(1, keepdim=True)
        spread = (probability * (place - mean).abs()).sum(1, keepdim=True)
        cues = [4 * mean, 8 * spread, 4 * probability.amax(1, keepdim=True), (probability * seen).sum(1, keepdim=True)]
        x, pyramid = self.entry(join(context, similarity, 4 * probability, *cues)), []
        for level in self.encoder:
            x = level(x)
            pyramid.append(x)
        features = self.decoder(pyramid)
        outputs = self.outputs(self.head(features)).float().contiguous()
        logits, mix, offset, confidence = outputs.split([planes.shape[1], COST_SCALES, 1, 1], 1)
        for volume, weight in zip(volumes, F.softplus(mix + 0.5).split(1, 1), strict=True):
            logits = logits + volume * weight
        probability = logits.softmax(1)
        log_depth = (probability * planes).sum(1, keepdim=True) + 0.1 * offset
        maps = torch.cat([log_depth, confidence.sigmoid(), probability.amax(1, keepdim=True).detach()], 1)
        return self.upsample(maps, features, detail, size), coarse


class Gate(nn.Module):
    """How much to trust the multi-view depth at each pixel, from 0 to 1."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(11, 16, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(16, 1, 3, padding=1)
        )

    def forward(self, single: Tensor, multi: Tensor, batch: dict[str, Any]) -> Tensor:
        poses = batch["source_from_reference"]
        errors = colour_errors(batch["images"], multi[:, 0].exp(), batch["intrinsics"], poses)
        unseen = errors.isnan().all(1)
        warp_error = errors.nan_to_num(1.0).amin(1).masked_fill(unseen, 0.1)
        # A camera that stands or only turns warps perfectly at any depth, so the gate must know the parallax too.
        baseline = poses[..., :3, 3].norm(dim=-1).amax(1)[:, None, None]
        parallax = batch["intrinsics"][:, 0, 0, 0, None, None] * baseline / multi[:, 0].exp()
        local = [(multi[:, 0] - single[:, 0]).abs(), single[:, 1], multi[:, 1], multi[:, 2], 5 * warp_error]
        cues = F.avg_pool2d(torch.stack([*local, unseen.float(), parallax.log1p() / 2], 1), 2, ceil_mode=True)
        # A wrong pose spoils a whole image, so each pixel also gets the image's means.
        overall = cues[:, [0, 2, 3, 4]].mean((-2, -1), keepdim=True).expand(-1, -1, *cues.shape[-2:])
        gate = resize_like(4 * self.layers(join(cues, overall) - 0.5).float() + 1, single)[:, 0].sigmoid()
        # Below a baseline of about 1% of the depth there is nothing to triangulate, whatever has been learned.
        typical_depth = single[:, 0].mean((-2, -1), keepdim=True).exp()
        return gate * (baseline / typical_depth / 0.005 - 1).clamp(0, 1)


def join(*maps: Tensor) -> Tensor:
    """Concatenate channels, in the memory layout that convolutions are fastest in."""
    return torch.cat([x.to(maps[0].dtype) for x in maps], 1).contiguous(memory_format=torch.channels_last)


class FusionDepth(nn.Module):
    """A batch has `images` [B, V, 3, H, W] in 0..1 with the reference first, `intrinsics` [B, V, 3, 3],
    `source_from_reference` [B, V - 1, 4, 4] and `depth_range` [B, 2]. Any V from 2 and any H and W will do.
    """

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.backbone = ConvNeXt(cfg.stages) if cfg.backbone == "convnext_tiny" else ResNet(cfg.backbone, cfg.stages)
        self.single = SingleView(cfg, self.backbone.channels)
        self.matcher = Matcher(cfg, self.backbone.channels)
        self.multi = MultiView(cfg, self.backbone.channels)
        self.gate = Gate()

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        images = batch["images"]
        views, size = images.shape[1], images.shape[-2:]
        # The source views need only the shallow stages, which give the matching features.
        shallow = self.backbone(imagenet_normalise(images.flatten(0, 1)), self.cfg.match_stages)
        pyramid = [level[::views].contiguous(memory_format=torch.channels_last) for level in shallow]
        for stage in range(self.cfg.match_stages + 1, self.cfg.stages + 1):
            pyramid.append(self.backbone.stage(stage, pyramid[-1]))
        rays = pixel_rays(batch["intrinsics"][:, 0], *pyramid[1].shape[-2:], stride=4)

        single, context = self.single(pyramid, rays, batch["depth_range"], size)
        planes = log_depths(batch.get("sweep_range", batch["depth_range"]), self.cfg.planes)
        similarity, seen = self.matcher(shallow, rays, planes, batch)
        multi, coarse = self.multi(similarity, seen, planes, context, pyramid[0], size)

        # The fused loss trains the gate alone, so that each branch learns to stand by itself.
        fallback = single.detach()
        if "single_error" in batch:
            # On images it was trained on, the single view is far better than it will ever be on new ones. Unless it is
            # spoiled here, the gate learns to trust it too much.
            error = F.interpolate(batch["single_error"][:, None], size, mode="bilinear")[:, 0]
            fallback = torch.stack([fallback[:, 0] + error, fallback[:, 1]], 1)
        gate = self.gate(fallback, multi.detach(), batch)
        return {
            "fused": torch.lerp(fallback[:, 0], multi[:, 0].detach(), gate).exp(),
            "single": single[:, 0].exp(),
            "multi": multi[:, 0].exp(),
            "single_confidence": single[:, 1],
            "multi_confidence": multi[:, 1],
            "gate": gate,
            "planes": planes,
            "plane_log_probability": coarse,
        }
