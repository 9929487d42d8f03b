"""A single-view branch, a plane-sweep branch, and the gate that fuses them. Inside, depths are logarithms."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.depth.batch import CELL, Batch, Outputs
from tasks.depth.geometry.cameras import shrunk
from tasks.depth.geometry.warping import first_sources, pixel_rays, resized
from tasks.depth.model.config import ModelConfig
from tasks.depth.model.convnext import SIZES, ConvNeXt
from tasks.depth.model.gates import Gate, PlainGate
from tasks.depth.model.layers import Decoder, Upsampler, conv_block, join, resize_like, to_planar
from tasks.depth.model.published import PlaneScores, PublishedHeads, TopDown
from tasks.depth.model.refiner import NEAR_SOURCES, Refiner
from tasks.depth.model.sweep import CUE_SHARPNESS, DARK, Matcher, MultiView, cosine_volume
from tasks.vision.adapter import Architecture
from tasks.vision.backbones import imagenet_normalise, make_backbone

OWN_BACKBONES = tuple(SIZES)  # the published model's encoder, which this task builds itself
LEAST_ANCHORS = 5
SECOND_ZOOM = 1.5  # the second sweep's size and number of planes, against the first's
SAME_SURFACE = 0.2  # in log depth
MID_GREY = -1.5  # about the mean log colour of a photo


def log_depths(depth_range: Tensor, count: int, power: float = 0.0) -> Tensor:
    """[B, count, 1, 1] over each sample's (near, far), evenly spaced in depth ** -power, or with 0 in log depth."""
    near, far = depth_range.float().log()[..., None].unbind(1)
    share = torch.linspace(0, 1, count, device=depth_range.device)
    if not power:
        return (near + share * (far - near))[..., None, None]
    # The log of ((1 - share) near^-power + share far^-power)^(-1 / power), in a form that stays exact near power 0.
    above_near = -(share * (power * (near - far)).expm1()).log1p() / power
    return (near + above_near)[..., None, None]


def fused_confidence(outputs: Outputs) -> Tensor:
    """[B, H, W]: the two branches' confidences, blended as their depths are."""
    return outputs["single_confidence"].lerp(outputs["multi_confidence"], outputs["gate"])


def anchored(single: Tensor, anchors: Tensor) -> Tensor:
    """The single view's maps, with the scale at which its median ratio to the known depths [B, H, W] is 1."""
    known = anchors > 0
    ratio = torch.where(known, anchors.log() - resize_like(single[:, :1], anchors)[:, 0], torch.inf).flatten(1)
    count = known.flatten(1).sum(1, keepdim=True)
    median = ratio.sort(1).values.gather(1, count // 2)
    shift = torch.where(count >= LEAST_ANCHORS, median, 0.0)
    return torch.stack([single[:, 0] + shift[..., None], single[:, 1]], 1)


class SingleView(nn.Module):
    """Depth from the reference image and its intrinsics. It sees no pose and no other view."""

    def __init__(self, cfg: ModelConfig, channels: list[int]) -> None:
        super().__init__()
        self.decoder = Decoder([channels[1] + 2, *channels[2:]], cfg.widths, cfg.convs)
        self.head = conv_block(cfg.widths[0], cfg.head_width)
        self.outputs = nn.Conv2d(cfg.head_width, cfg.bins + 1, 1)
        self.upsample = Upsampler(cfg.widths[0], channels[0], gain=0.1)

    def forward(
        self, pyramid: list[Tensor], rays: Tensor, depth_range: Tensor, size: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """[B, 2, H, W] of log depth and confidence, and the decoder's features."""
        features = self.decoder([join(pyramid[1], rays[:, :2]), *pyramid[2:]])
        outputs = to_planar(self.outputs(self.head(features)).float())
        log_depth = (outputs[:, 1:].softmax(1) * log_depths(depth_range, outputs.shape[1] - 1)).sum(1)
        maps = torch.stack([log_depth, outputs[:, 0].sigmoid()], 1)
        return self.upsample(maps, features, pyramid[0], size), features


class Sweep(NamedTuple):
    scores: Tensor  # [B, D, h, w], high at the planes where the views agree
    seen: Tensor  # [B, D, h, w], the share of sources in sight
    rays: Tensor  # [B, 3, h, w]
    features: Tensor  # [B, C, h, w], the reference's matching features
    detail: Tensor  # a map of the reference at stride 2


class FusionDepth(nn.Module):
    """The whole model. batch.py says what it takes and gives.

    `backbone` replaces the encoder that `cfg` names. `architecture` is a hub encoder's, from the facts of its run.
    """

    def __init__(
        self, cfg: ModelConfig, backbone: nn.Module | None = None, architecture: Architecture | None = None
    ) -> None:
        super().__init__()
        if backbone is None and cfg.backbone in OWN_BACKBONES:
            backbone = ConvNeXt(cfg.stages, cfg.backbone, detail=cfg.heads == "light")
        elif backbone is None:
            backbone = make_backbone(cfg.backbone, cfg.stages, architecture=architecture)
        self.cfg = cfg
        encoder: Any = backbone
        if cfg.freeze_backbone:
            encoder.freeze()
        self.backbone, channels = encoder, encoder.channels

        if cfg.heads == "light":
            self.single = SingleView(cfg, channels)
        if cfg.contrast:
            self.matcher = Matcher(channels[1 : cfg.match_stages + 1], cfg.match_channels, cfg.sliding_contrast)
        else:
            self.top_down = TopDown(channels[1 : cfg.match_stages + 1], cfg.match_channels, cfg.batch_norm)
        if cfg.heads == "light":
            context, votes = (cfg.widths[0], cfg.planes) if cfg.exchange else (3, 0)
            detail = self.matcher.width if cfg.contrast else channels[0]
            self.multi = MultiView(context, detail, cfg.widths, cfg.convs, cfg.head_width, votes, cfg.surface_pooling)
        else:
            self.heads = PublishedHeads(cfg, channels[1:])
        self.gate = Gate() if cfg.fusion == "cues" else PlainGate()
        if cfg.refine:
            self.refiner = Refiner()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if cfg.cost == "variance":  # 3D filters cannot take that layout
            self.plane_scores = PlaneScores(cfg.match_channels)

    def _encoder_input(self, images: Tensor) -> Tensor:
        return imagenet_normalise(F.avg_pool2d(images, self.cfg.shrink, ceil_mode=True))

    def _sweep(self, batch: Batch, planes: Tensor, pyramid: list[Tensor]) -> Sweep:
        cfg, reference, sources = self.cfg, batch["images"][:, 0], batch["images"][:, 1:].flatten(0, 1)
        # The source views pass only as much of the encoder as matching needs.
        source_pyramid = self.backbone(self._encoder_input(sources), cfg.match_stages) if cfg.match_stages else []
        if cfg.contrast:
            features, detail = self.matcher.features(reference, pyramid[1:])
            features, stride = features[..., ::2, ::2], 2
            source_features = self.matcher.features(sources, source_pyramid[1:])[0]
        else:
            features, detail, stride = self.top_down(pyramid[1:]), pyramid[0], CELL
            source_features = self.top_down(source_pyramid[1:])

        rays = pixel_rays(batch["intrinsics"][:, 0], features.shape[-2:], stride=CELL)
        views = features, source_features.unflatten(0, (len(reference), -1))
        compare = cosine_volume if cfg.cost == "cosine" else self.plane_scores
        scores, seen = compare(*views, rays, planes, batch, stride)
        return Sweep(scores, seen, rays, features, detail)

    def _light_branches(
        self, batch: Batch, swept: Batch, planes: Tensor, near_bias: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The single view's maps, the multi-view branch's, and the log-probabilities of `swept`'s cost volume."""
        cfg, reference = self.cfg, batch["images"][:, 0]
        small = self._encoder_input(reference)
        pyramid = self.backbone(small)
        rays = pixel_rays(batch["intrinsics"][:, 0], pyramid[1].shape[-2:], stride=CELL * cfg.shrink)
        single, context = self.single(pyramid, rays, batch["depth_range"], small.shape[-2:])
        single = resize_like(single, reference)

        multi, coarse = self._multi_view(swept, planes, near_bias, pyramid, context if cfg.exchange else None)
        return single, resize_like(multi, reference), coarse

    def _multi_view(
        self, batch: Batch, planes: Tensor, near_bias: float, pyramid: list[Tensor], context: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The light multi-view branch. It reads the single view's `context`, or else the reference's colours."""
        sweep, image = self._sweep(batch, planes, pyramid), batch["images"][:, 0]
        colour = F.avg_pool2d((image + DARK).log() - MID_GREY, 3, CELL, 1, count_include_pad=False)
        context = colour if context is None else resize_like(context, colour)
        size = image.shape[-2:]
        return self.multi(sweep.scores, sweep.seen, planes, sweep.rays, context, sweep.detail, size, near_bias)

    def _sweep_again(self, multi: Tensor, batch: Batch, size: tuple[int, int]) -> Tensor:
        """A finer sweep over all the sources is more exact, but goes astray more often. It counts where it agrees."""
        cfg = self.cfg
        finer = resized(batch, [round(SECOND_ZOOM * cfg.eval_zoom * side) for side in size])
        planes = log_depths(batch["depth_range"], round(SECOND_ZOOM * cfg.planes), cfg.plane_power)
        second = self._multi_view(finer, planes, cfg.eval_near_bias, [], None)[0]
        first = resize_like(multi, second)
        return torch.where((second[:, :1] - first[:, :1]).abs() < SAME_SURFACE, second, first)

    def _published_branches(self, batch: Batch, planes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same three."""
        cfg, reference = self.cfg, batch["images"][:, 0]
        pyramid = self.backbone(self._encoder_input(reference))
        sweep = self._sweep(batch, planes, pyramid)
        bins = log_depths(batch["depth_range"], cfg.bins).exp()
        single, multi = self.heads(pyramid[1:], sweep.features, sweep.scores, bins, reference.shape[-2:])
        coarse = (CUE_SHARPNESS * sweep.scores if cfg.cost == "cosine" else sweep.scores).log_softmax(1)
        peak = resize_like(coarse.detach().amax(1, keepdim=True).exp(), multi)
        return single, torch.cat([multi, peak], 1), coarse

    def forward(self, batch: Batch, for_losses: bool = False) -> Outputs:
        """`for_losses` computes as in training, where the `eval_` options and `branch_pixels` do not apply."""
        cfg, for_losses, reference = self.cfg, for_losses or self.training, batch["images"][:, 0]
        whole = (reference.shape[-2], reference.shape[-1])
        size = shrunk(whole, cfg.branch_pixels) if cfg.branch_pixels and not for_losses else whole
        near = first_sources(batch, NEAR_SOURCES) if cfg.refine and not for_losses else batch
        small = resized(near, size)

        planes = log_depths(batch.get("sweep_range", batch["depth_range"]), cfg.planes, cfg.plane_power)
        if cfg.heads == "light":
            zoom, near_bias = (1.0, 0.0) if for_losses else (cfg.eval_zoom, cfg.eval_near_bias)
            zoomed = resized(near, [round(zoom * side) for side in size])
            single, multi, coarse = self._light_branches(small, zoomed, planes, near_bias)
        else:
            single, multi, coarse = self._published_branches(small, planes)
        if "anchors" in batch:
            single = anchored(single, batch["anchors"])

        # With cues, the fused loss trains the gate alone, so that each branch learns to stand by itself.
        fallback, matched = (single.detach(), multi.detach()) if cfg.fusion == "cues" else (single, multi)
        if "single_error" in batch:
            # On images it was trained on, the single view is far better than it will ever be on new ones. Unless it is
            # spoiled here, the gate learns to trust it too much.
            error = F.interpolate(batch["single_error"][:, None], single.shape[-2:], mode="bilinear")[:, 0]
            fallback = torch.stack([fallback[:, 0] + error, fallback[:, 1]], 1)
        gate, odds = self.gate(fallback, matched, small)

        def enlarged(values: Tensor) -> Tensor:
            return values if size == whole else resize_like(values[:, None], reference)[:, 0]

        swept = depth = enlarged(multi[:, 0])
        if cfg.refine:
            if size != whole and cfg.eval_zoom > 1 and not cfg.exchange:  # else the branch knows one size and planes
                multi = self._sweep_again(multi, batch, size)
            depth = self.refiner(multi[:, :2].detach(), batch, size, 0 if for_losses else cfg.eval_rounds)
        gate, unmatched = enlarged(gate), enlarged(fallback[:, 0])
        return {
            "fused": torch.lerp(unmatched, depth.detach() if cfg.fusion == "cues" else depth, gate).exp(),
            "single": enlarged(single[:, 0]).exp(),
            "multi": depth.exp(),
            "swept": swept.exp(),
            "single_confidence": enlarged(single[:, 1]),
            "multi_confidence": enlarged(multi[:, 1]),
            "gate": gate,
            "gate_odds": enlarged(odds),
            "fallback": unmatched.exp(),
            "planes": planes,
            "plane_log_probability": coarse,
        }
