"""ImageNet encoders that give a feature pyramid, and their pretrained weights."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from common.errors import UserError

HUB_WEIGHTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "timm/resnet34.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet101": "timm/resnet101.a1_in1k",
}
# `tiny` has a quarter of the width and no pretrained weights. It is for demos and tests.
_BLOCKS = {
    "tiny": (1, 1, 1, 1),
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
}


def imagenet_normalise(images: Tensor) -> Tensor:
    """RGB in 0..1, [..., 3, H, W], to the scale that the pretrained encoders expect."""
    statistics = ((0.485, 0.229), (0.456, 0.224), (0.406, 0.225))
    return torch.stack([(c - mean) / std for c, (mean, std) in zip(images.unbind(-3), statistics, strict=True)], -3)


def read_pretrained(source: str) -> dict[str, Tensor]:
    """The tensors of a local safetensors file, of a folder's model.safetensors, or of a hub repository's."""
    way_out = "Give --backbone_weights a local .safetensors file, or `none` to start from random weights."
    path = Path(source).expanduser()
    if path.is_dir():
        path = path / "model.safetensors"
    elif not path.exists() and path.suffix not in (".safetensors", ".pth", ".pt", ".bin"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(source, "model.safetensors")
            path = Path(cached if isinstance(cached, str) else hf_hub_download(source, "model.safetensors"))
        except Exception as error:  # the hub client raises many unrelated types, its HTTP library's among them
            raise UserError(f"Cannot download the weights {source} ({type(error).__name__}). {way_out}") from None
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path} as safetensors ({error}). {way_out}") from None


class FrozenNorm(nn.Module):
    """Batch normalisation with fixed statistics and a trainable scale and shift.

    A sample's output then does not depend on its batch, so any number of processes computes the same gradient.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels,), scale))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, conv: nn.Conv2d, x: Tensor) -> Tensor:
        """norm(conv(x)). The scale goes onto the filters or onto the result, whichever is smaller."""
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        shift = self.bias - self.running_mean * scale
        if conv.weight[0].numel() * conv.stride[0] ** 2 > 4 * x.shape[2] * x.shape[3]:  # in a batch of about 4
            y = conv(x)
            return torch.addcmul(shift[:, None, None].to(y.dtype), y, scale[:, None, None].to(y.dtype))
        return F.conv2d(x, conv.weight * scale[:, None, None, None], shift, conv.stride, conv.padding)


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv


class _Block(nn.Module):
    """A basic or bottleneck residual block, under the usual parameter names."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        outputs = 4 * width if bottleneck else width
        shapes = [(inputs, width, 3, stride), (width, outputs, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        self.depth = len(shapes)
        for i, shape in enumerate(shapes, start=1):
            self.add_module(f"conv{i}", _conv(*shape))
            # A faint branch keeps activations in range from random weights, as no statistics are measured.
            self.add_module(f"bn{i}", FrozenNorm(shape[1], 0.2 if i == self.depth else 1.0))
        self.downsample = None
        if stride != 1 or inputs != outputs:
            self.downsample = nn.ModuleList([_conv(inputs, outputs, 1, stride), FrozenNorm(outputs, 0.7)])

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample[1](self.downsample[0], x)
        for i in range(1, self.depth + 1):
            x = getattr(self, f"bn{i}")(getattr(self, f"conv{i}"), x)
            x = F.relu(x + shortcut if i == self.depth else x, inplace=True)
        return x


class ResNet(nn.Module):
    """The stem and first `stages` stages of a ResNet. Outputs have strides 2, 4, 8, ... and widths `channels`."""

    def __init__(self, name: str = "resnet18", stages: int = 4, in_channels: int = 3) -> None:
        super().__init__()
        if name not in _BLOCKS or not 1 <= stages <= 4:
            raise UserError(f"No backbone {name!r} with {stages} stages: use one of {', '.join(_BLOCKS)} with 1 to 4.")
        bottleneck = name in ("resnet50", "resnet101")
        self.name = name
        base = 16 if name == "tiny" else 64
        self.conv1, self.bn1 = _conv(in_channels, base, 7, 2), FrozenNorm(base)
        self.channels = [base]
        for stage, count in enumerate(_BLOCKS[name][:stages]):
            width = base << stage
            outputs = 4 * width if bottleneck else width
            blocks = [_Block(self.channels[-1], width, 2 if stage else 1, bottleneck)]
            blocks += [_Block(outputs, width, 1, bottleneck) for _ in range(count - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            self.channels.append(outputs)

    def stem(self, x: Tensor) -> Tensor:
        """Normalised images to `channels[0]` features at stride 2."""
        return F.relu(self.bn1(self.conv1, x.contiguous(memory_format=torch.channels_last)), inplace=True)

    def stage(self, number: int, x: Tensor) -> Tensor:
        """Stage 1 to 4. The first takes the stem's output after a 3x3 max-pool of stride 2."""
        return getattr(self, f"layer{number}")(x)

    def forward(self, x: Tensor, stages: int | None = None) -> list[Tensor]:
        features = [self.stem(x)]
        for number in range(1, len(self.channels) if stages is None else stages + 1):
            features.append(self.stage(number, F.max_pool2d(features[0], 3, 2, 1) if number == 1 else features[-1]))
        return features

    def load_pretrained(self, source: str = "auto") -> None:
        """Load `auto` (this network's ImageNet weights), a hub name or a local file. `none` does nothing."""
        if source == "none" or (source == "auto" and self.name not in HUB_WEIGHTS):
            return
        weights = read_pretrained(HUB_WEIGHTS[self.name] if source == "auto" else source)
        bands = self.conv1.in_channels
        if bands != 3 and "conv1.weight" in weights and weights["conv1.weight"].shape[1] == 3:
            # The colour filters repeat over the bands, scaled so that a grey image gives about the same response.
            rgb = weights["conv1.weight"]
            weights["conv1.weight"] = (
                rgb.sum(1, keepdim=True) if bands == 1 else rgb[:, torch.arange(bands) % 3] * 3 / bands
            )
        own = self.state_dict()
        wrong = [key for key, value in own.items() if key not in weights or weights[key].shape != value.shape]
        if wrong:
            raise UserError(
                f"{source} does not hold {self.name} weights: {len(wrong)} tensors differ, such as {wrong[0]}."
            )
        self.load_state_dict({key: weights[key] for key in own})
