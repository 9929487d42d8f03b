"""A single-view branch, a plane-sweep branch, and the gate that fuses them. Inside, depths are logarithms."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.depth.convnext import ConvNeXt
from tasks.depth.geometry import colour_errors, pixel_rays
from tasks.depth.layers import Decoder, Upsampler, conv_block, join, resize_like
from tasks.depth.sweep import Matcher, MultiView
from tasks.vision.backbones import ResNet, imagenet_normalise


@dataclass
class ModelConfig:
    backbone: Literal["tiny", "resnet18", "resnet34", "resnet50", "resnet101", "convnext_tiny"] = "resnet18"
    """The encoder that both branches share."""
    stages: int = 3
    """Encoder stages that the reference view passes."""
    match_stages: int = 0
    """Encoder stages after the stem that the source views pass, to give matching features."""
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
    exchange: bool = False
    """Let the multi-view branch read the single view's features and vote on planes. It pays with much data."""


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


class FusionDepth(nn.Module):
    """A batch has `images` [B, V, 3, H, W] in 0..1 with the reference first, `intrinsics` [B, V, 3, 3],
    `source_from_reference` [B, V - 1, 4, 4] and `depth_range` [B, 2]. Any V from 2 and any H and W will do.
    """

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.backbone = ConvNeXt(cfg.stages) if cfg.backbone == "convnext_tiny" else ResNet(cfg.backbone, cfg.stages)
        channels = self.backbone.channels
        self.single = SingleView(cfg, channels)
        self.matcher = Matcher(channels[: cfg.match_stages + 1], cfg.match_channels)
        context, planes = (cfg.widths[0], cfg.planes) if cfg.exchange else (3, 0)
        self.multi = MultiView(context, channels[0], cfg.widths, cfg.convs, cfg.head_width, planes)
        self.gate = Gate()

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        images = batch["images"]
        views, size = images.shape[1], images.shape[-2:]
        # The source views need only the shallow stages, which give the matching features.
        normalised = imagenet_normalise(images)
        shallow = self.backbone(normalised.flatten(0, 1), self.cfg.match_stages)
        pyramid = [level[::views].contiguous(memory_format=torch.channels_last) for level in shallow]
        pyramid = self.backbone.extend(pyramid)
        rays = pixel_rays(batch["intrinsics"][:, 0], *pyramid[1].shape[-2:], stride=4)

        single, context = self.single(pyramid, rays, batch["depth_range"], size)
        planes = log_depths(batch.get("sweep_range", batch["depth_range"]), self.cfg.planes)
        similarity, seen = self.matcher(shallow, rays, planes, batch)
        if not self.cfg.exchange:
            context = F.avg_pool2d(normalised[:, 0], 3, 4, 1, count_include_pad=False)
        multi, coarse = self.multi(similarity, seen, planes, rays, context, pyramid[0], size)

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
