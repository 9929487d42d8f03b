"""The building blocks that both branches use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.vision.devices import on_cpu


class _BatchNorm(nn.BatchNorm2d):
    """A lone cell, as at the bottom of a small image's pyramid, has no statistics. It takes the stored ones."""

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() > self.num_features:
            return super().forward(x)
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


@dataclass(frozen=True)
class Normalised:
    """Makes 3x3 convolutions with a ReLU, normalised over the batch, or else over groups of a sample's channels."""

    batch_norm: bool = False

    def conv(self, inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
        return self._block(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), outputs)

    def up(self, inputs: int, outputs: int) -> nn.Sequential:
        """It doubles the map's size."""
        return self._block(nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, output_padding=1, bias=False), outputs)

    def _block(self, conv: nn.Module, width: int) -> nn.Sequential:
        norm = _BatchNorm(width) if self.batch_norm else nn.GroupNorm(1 if width % 8 else width // 8, width)
        return nn.Sequential(conv, norm, nn.ReLU(inplace=True))


def conv_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return Normalised().conv(inputs, outputs, stride)


def conv_stack(inputs: int, outputs: int, count: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv_block(inputs, outputs, stride), *(conv_block(outputs, outputs) for _ in range(count - 1)))


def resize_like(x: Tensor, like: Tensor) -> Tensor:
    """Resizing to the other's size, not by a factor, lets any image size through."""
    return F.interpolate(x, like.shape[-2:], mode="bilinear")


def join(*maps: Tensor) -> Tensor:
    """Concatenate channels, in the memory layout that convolutions are fastest in."""
    return torch.cat([x.to(maps[0].dtype) for x in maps], 1).contiguous(memory_format=torch.channels_last)


class _Planar(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.contiguous(memory_format=torch.channels_last)


def to_planar(x: Tensor) -> Tensor:
    """A convolution's output with each channel in one piece. On a CPU, its gradient goes back in the old layout."""
    return _Planar.apply(x) if x.requires_grad and on_cpu(x) else x.contiguous()


def repeat_edge(x: Tensor) -> Tensor:
    """Repeat the last row and column. F.pad could, but its backward pass fails under torch.compile in channels_last."""
    x = torch.cat([x, x[..., -1:]], -1)
    return torch.cat([x, x[..., -1:, :]], -2)


class Decoder(nn.Module):
    """From the coarsest map of a pyramid up to the finest, with a skip from each."""

    def __init__(self, channels: Sequence[int], widths: Sequence[int], convs: int) -> None:
        super().__init__()
        widths = widths[: len(channels)]
        self.skips = nn.ModuleList(nn.Conv2d(c, w, 1) for c, w in zip(channels, widths, strict=True))
        self.ups = nn.ModuleList(nn.Conv2d(c, w, 1, bias=False) for c, w in zip(widths[1:], widths, strict=False))
        self.blocks = nn.ModuleList(conv_stack(width, width, convs) for width in widths)

    def forward(self, pyramid: Sequence[Tensor]) -> Tensor:
        x = self.blocks[-1](self.skips[-1](pyramid[-1]))
        for level in reversed(range(len(pyramid) - 1)):
            x = self.blocks[level](self.skips[level](pyramid[level]) + resize_like(self.ups[level](x), pyramid[level]))
        return x


class Upsampler(nn.Module):
    """Stride 4 to full size. Each pixel is a learned mix of the four coarse values round it, so edges stay sharp."""

    bilinear: Tensor

    def __init__(self, features: int, detail: int, gain: float = 1.0) -> None:
        super().__init__()
        self.gain = gain  # low for a map without sharp edges, where noise in the weights would only draw a grid
        self.coarse = nn.Conv2d(features, 4 * 16, 2)  # four corners for each of a cell's 4 x 4 pixels
        self.fine = nn.Conv2d(detail, 4 * 4, 3, padding=1, bias=False)  # and for each of 2 x 2 pixels
        # The learned logits start faint, on top of those of bilinear weights. The 0.02 keeps their logarithm finite.
        for parameter in self.parameters():
            parameter.data *= 0.1
        share = torch.stack([1 - torch.arange(4) / 4, torch.arange(4) / 4]) + 0.02
        self.register_buffer("bilinear", torch.einsum("ai,bj->abij", share, share).log().reshape(64, 1, 1))

    def forward(self, maps: Tensor, features: Tensor, detail: Tensor, size: Sequence[int]) -> Tensor:
        """maps [B, C, h, w] and features at stride 4, detail at stride 2 -> [B, C, H, W]."""
        height, width = size
        logits = F.pixel_shuffle(self.gain * self.coarse(F.pad(features, (0, 1, 0, 1))).float() + self.bilinear, 4)
        logits = logits[..., :height, :width] + F.pixel_shuffle(self.gain * self.fine(detail), 2)[..., :height, :width]
        weights = logits.contiguous().softmax(1)
        padded = F.interpolate(repeat_edge(maps.contiguous()), scale_factor=4.0)
        corners = [padded[..., y : y + height, x : x + width] for y in (0, 4) for x in (0, 4)]
        weighted = [corner * weight[:, None] for corner, weight in zip(corners, weights.unbind(1), strict=True)]
        return torch.stack(weighted).sum(0)
