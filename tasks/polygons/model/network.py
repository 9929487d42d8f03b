"""A U-Net on an image encoder, with heads for the interior, the edges and the frame field."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import UserError, added
from tasks.polygons.batch import Outputs
from tasks.polygons.losses import TERMS
from tasks.polygons.model.published import ConvNormElu, PublishedDecoder
from tasks.vision.adapter import Architecture
from tasks.vision.backbones import ResNet, make_backbone
from tasks.vision.norms import Statistics

COLOURS = 3
FIELD_RANGE = 2  # of the coefficients: with unit directions, |c0| is 1 and |c2| at most 2


@dataclass
class ModelConfig:
    backbone: str = "resnet18"
    """The encoder: resnet18, resnet34, resnet50 or resnet101; tiny, which has no pretrained weights; or a
    transformers hub name or folder, such as microsoft/resnet-50 or facebook/dinov2-small."""
    widths: tuple[int, ...] = (128, 96, 48, 24)
    """Channels of the decoder, from its coarsest level to half resolution. Four widths use three encoder stages."""
    full_width: int = 0
    """Channels of one more level, at full resolution. With 0 the heads run at half resolution and are upsampled."""
    freeze_backbone: bool = False
    """Keep the encoder's pretrained weights, and train only the rest."""
    unet: Literal["light", "published"] = "light"
    """`published` has the authors' decoder and heads, and a built-in encoder pools and is pretrained as theirs."""
    statistics: Statistics = "frozen"
    """What batch normalisation uses in training: stored statistics, those of a micro-batch on all ranks together
    (`synced`), or each rank's own (`local`)."""
    dropout: float = 0.0
    """Share of the feature channels that the heads do not see, in training."""
    quarter_heads: bool = added(False, before=False)
    """With a light decoder and no full_width: stop at quarter resolution, where the heads give 2 x 2 cells each.
    The last two widths are then those of the mask head and of the field head."""
    frozen_stages: int = added(0, before=0)
    """If above 0, the stem and this many stages of a pretrained encoder stay as they are, which saves time. All of it
    learns with --backbone_weights none, or with more than three bands, as it knows only colours."""

    def __post_init__(self) -> None:
        if not 2 <= len(self.widths) <= 5 or min(self.widths) < 1 or self.full_width < 0:
            raise UserError("--model.widths takes 2 to 5 positive numbers, and --model.full_width 0 or more.")
        if self.frozen_stages < 0:
            raise UserError(f"--model.frozen_stages cannot be negative, as {self.frozen_stages} is.")
        if not 0 <= self.dropout < 1:
            raise UserError(f"--model.dropout must be at least 0 and below 1, not {self.dropout}.")


class FrameFieldNet(nn.Module):
    """The light decoder has no normalisation, so its output never depends on the batch."""

    loss_scales: Tensor
    class_shares: list[float] | None = None  # of the training set, for the loss's class weights

    def __init__(self, cfg: ModelConfig, bands: int, architecture: Architecture | None = None) -> None:
        """`architecture` is the one that trained weights carry, for an encoder that is not built in."""
        super().__init__()
        self.backbone = make_backbone(cfg.backbone, len(cfg.widths) - 1, bands, architecture, cfg.statistics)
        if cfg.freeze_backbone:
            self.backbone.freeze()
        elif cfg.frozen_stages and bands <= COLOURS:
            self.backbone.freeze(cfg.frozen_stages)
        self.stride, self.full_size = 2 ** len(cfg.widths), cfg.full_width > 0
        self.at_quarter = cfg.quarter_heads and cfg.unet == "light" and not self.full_size
        self.decoder = None
        if cfg.unet == "published":
            if isinstance(self.backbone, ResNet):
                self.backbone.pool = nn.MaxPool2d(kernel_size=2, ceil_mode=True)
            self.decoder = PublishedDecoder(self.backbone.channels, cfg.widths, cfg.full_width, cfg.statistics)
        else:
            deepest, *skips = reversed(self.backbone.channels)
            shapes = [(coarse, skip, width) for skip, (coarse, width) in zip(skips, pairwise(cfg.widths), strict=True)]
            self.bottom = _conv_relu(deepest, cfg.widths[0], size=1)
            self.levels = nn.ModuleList(_Level(*shape) for shape in (shapes[:-1] if self.at_quarter else shapes))
            self.full_level = _Level(cfg.widths[-1], bands, cfg.full_width) if cfg.full_width else None

        self.dropout = nn.Dropout2d(cfg.dropout)
        if self.at_quarter:
            width, field_width = cfg.widths[-2:]
            self.from_stem = nn.Conv2d(self.backbone.channels[0], width, 2, stride=2)  # keeps the finest detail
            self.mask_head, self.field_head = _quarter_head(width, width, 2), _quarter_head(width, field_width, 4)
        else:
            width = cfg.full_width or cfg.widths[-1]
            layer = _conv_relu if self.decoder is None else partial(ConvNormElu, statistics=cfg.statistics)
            self.mask_head = nn.Sequential(layer(width, width), nn.Conv2d(width, 2, 1))
            self.field_head = nn.Sequential(layer(width + 2, width), nn.Conv2d(width, 4, 1))
        self.register_buffer("loss_scales", torch.ones(len(TERMS)))  # measured before the first step
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Outputs:
        """Normalised images (B, bands, H, W) of any size to maps of the same size."""
        height, width = image.shape[-2:]
        x = self._light_features(image) if self.decoder is None else self.decoder(self.backbone(image))
        x = self.dropout(x)

        logits = self.mask_head(x)
        if not self.at_quarter:  # the field sees the masks, but its losses do not change them this way
            x = torch.cat([x, logits.detach().sigmoid()], dim=1)
        field = FIELD_RANGE * self.field_head(x).tanh()
        maps = torch.cat([logits, field], dim=1).float().contiguous()
        if not self.full_size:
            maps = _double(maps)
        return Outputs(logits=maps[:, :2, :height, :width], field=maps[:, 2:, :height, :width])

    def _light_features(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        image = F.pad(image, (0, -width % self.stride, 0, -height % self.stride))
        maps = self.backbone(image)
        x = self.bottom(maps.pop())
        for level in self.levels:
            x = level(x, maps.pop())
        if self.at_quarter:
            return x + self.from_stem(maps.pop())
        return x if self.full_level is None else self.full_level(x, image)


class _Level(nn.Module):
    """One step up. Adding two 1x1 projections equals one over the joined features, at less cost."""

    def __init__(self, coarse: int, skip: int, width: int) -> None:
        super().__init__()
        self.from_coarse = nn.Conv2d(coarse, width, 1, bias=False)
        self.from_skip = nn.Conv2d(skip, width, 1)
        self.mix = _conv_relu(width, width)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.mix(F.relu(_double(self.from_coarse(coarse)) + self.from_skip(skip)))


def _conv_relu(inputs: int, outputs: int, size: int = 3) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return nn.Sequential(conv, nn.ReLU(inplace=True))


def _quarter_head(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """Features at quarter resolution to maps at half. It can be twice as wide as a head there, at the same cost."""
    return nn.Sequential(_conv_relu(inputs, width), nn.Conv2d(width, 4 * outputs, 1), nn.PixelShuffle(2))


def _double(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")
