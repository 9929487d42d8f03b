"""Image encoders that give a feature pyramid: our ResNet, or any supported `transformers` model by name.

Whatever `make_backbone` gives has the same interface:

    backbone.channels                    the width of each map
    backbone(x, stages, guides)          maps at strides 2, 4, 8, ..., each of ceil(size / stride) cells
    backbone.load_pretrained(source)     `auto`, `none`, a hub name, a folder or a safetensors file
    backbone.freeze(stages)              in the model's constructor, or at least before make_optimizer

None uses dropout, and only our ResNet can use batch statistics. A script stores the architecture with its weights, and
so needs neither the hub nor the folder again:

    facts |= backbone_facts(cfg.model.backbone, cfg)     in training; otherwise take `weights.facts`
    make_backbone(cfg.backbone, stages, bands, facts.get("backbone"))
"""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.config import BaseConfig
from common.errors import UserError
from common.weights import read_header
from tasks.vision.adapter import BRANCH_SCALE, Adapter, Architecture, make_adapter, read_architecture
from tasks.vision.norms import FrozenNorm as FrozenNorm
from tasks.vision.norms import Statistics, make_norm
from tasks.vision.pretrained import IMAGENET_MEAN, IMAGENET_STD, read_pretrained, spread_over_bands

HUB_WEIGHTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "timm/resnet34.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet101": "timm/resnet101.a1_in1k",
}
# torchvision's first ImageNet weights, which most papers started from. Those above come from a later, better recipe.
TORCHVISION_WEIGHTS = {name: f"timm/{name}.tv_in1k" for name in HUB_WEIGHTS}
# `tiny` has a quarter of the width and no pretrained weights. It is for demos and tests.
_BLOCKS = {
    "tiny": (1, 1, 1, 1),
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
}
BUILT_IN = tuple(_BLOCKS)
MAX_STAGES = 4
BOTTLENECK_EXPANSION = 4
SHORTCUT_SCALE = 0.7  # about sqrt(1 / 2): no ReLU follows a shortcut's convolution to halve its variance


def imagenet_normalise(images: Tensor) -> Tensor:
    """RGB in 0..1, [..., 3, H, W], to the scale that the pretrained encoders expect."""
    colours = zip(images.unbind(-3), IMAGENET_MEAN, IMAGENET_STD, strict=True)
    return torch.stack([(colour - mean) / std for colour, mean, std in colours], -3)


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv


class _Block(nn.Module):
    """A basic or bottleneck residual block, under the usual parameter names."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool, statistics: Statistics) -> None:
        super().__init__()
        outputs = BOTTLENECK_EXPANSION * width if bottleneck else width
        shapes = [(inputs, width, 3, stride), (width, outputs, 3, 1)]  # inputs, outputs, size and stride of each
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        self.depth = len(shapes)
        for i, shape in enumerate(shapes, start=1):
            self.add_module(f"conv{i}", _conv(*shape))
            # A faint branch keeps activations in range from random weights, also if no statistics are measured.
            self.add_module(f"bn{i}", make_norm(shape[1], statistics, BRANCH_SCALE if i == self.depth else 1.0))
        self.downsample = None
        if stride != 1 or inputs != outputs:
            norm = make_norm(outputs, statistics, SHORTCUT_SCALE)
            self.downsample = nn.ModuleList([_conv(inputs, outputs, 1, stride), norm])

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.downsample is not None:
            conv, norm = self.downsample
            shortcut = norm(conv, x)
        for i in range(1, self.depth + 1):
            conv, norm = getattr(self, f"conv{i}"), getattr(self, f"bn{i}")
            x = norm(conv, x)
            if i == self.depth:
                x = x + shortcut
            x = F.relu(x, inplace=True)
        return x


class ResNet(nn.Module):
    """The stem and first `stages` stages of a ResNet. Outputs have strides 2, 4, 8, ... and widths `channels`."""

    def __init__(
        self, name: str = "resnet18", stages: int = 4, in_channels: int = 3, statistics: Statistics = "frozen"
    ) -> None:
        super().__init__()
        if name not in _BLOCKS or not 1 <= stages <= MAX_STAGES:
            raise UserError(f"No backbone {name!r} with {stages} stages: use one of {', '.join(_BLOCKS)} with 1 to 4.")
        bottleneck = name in ("resnet50", "resnet101")
        self.name = name
        self.pool = nn.MaxPool2d(kernel_size=3, stride=2, padding=1)
        base = 16 if name == "tiny" else 64
        self.conv1, self.bn1 = _conv(in_channels, base, 7, 2), make_norm(base, statistics)
        self.channels = [base]
        for stage, count in enumerate(_BLOCKS[name][:stages]):
            width = base << stage
            outputs = BOTTLENECK_EXPANSION * width if bottleneck else width
            blocks = [_Block(self.channels[-1], width, 2 if stage else 1, bottleneck, statistics)]
            blocks += [_Block(outputs, width, 1, bottleneck, statistics) for _ in range(count - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            self.channels.append(outputs)

    def stem(self, x: Tensor) -> Tensor:
        """Normalised images to `channels[0]` features at stride 2."""
        x = x.contiguous(memory_format=torch.channels_last)  # convolutions are faster in this layout
        return F.relu(self.bn1(self.conv1, x), inplace=True)

    def stage(self, number: int, x: Tensor) -> Tensor:
        """Stage 1 to 4. The first takes the stem's output after `pool`, a 3x3 max-pool of stride 2."""
        return getattr(self, f"layer{number}")(x)

    def forward(self, x: Tensor, stages: int | None = None, guides: Mapping[int, Tensor] | None = None) -> list[Tensor]:
        """Normalised images [B, bands, H, W] of any size to the stem's map and those of the first `stages` stages.

        `guides[n]` is added to what stage n hands on to the next, and has the shape of map n. `guides[0]` has
        `channels[0]` channels too, but is at stride 4. Map n itself comes back without its guide, so a caller adds
        the last stage's itself:

            seen = backbone(images, guides={stage: guide})[-1]
            guided = seen + guide if stage == len(backbone.channels) - 1 else seen
        """
        stages = len(self.channels) - 1 if stages is None else stages
        maps = [self.stem(x)]
        for done in range(stages):
            x = maps[-1] if done else self.pool(maps[0])
            if guides and done in guides:
                x = x + guides[done]
            maps.append(self.stage(done + 1, x))
        return maps

    def freeze(self, stages: int | None = None) -> None:
        """Keep the weights of the stem and the first `stages` stages, or of all. With 0, everything learns."""
        self.requires_grad_(stages == 0)
        for number in range(1, len(self.channels)):
            getattr(self, f"layer{number}").requires_grad_(stages is not None and number > stages)

    def load_pretrained(self, source: str = "auto") -> None:
        """Load `auto` (this network's ImageNet weights), a hub name or a local file. `none` does nothing."""
        if source == "none" or (source == "auto" and self.name not in HUB_WEIGHTS):
            return
        weights = read_pretrained(HUB_WEIGHTS[self.name] if source == "auto" else source)
        if "conv1.weight" in weights:
            weights["conv1.weight"] = spread_over_bands(weights["conv1.weight"], self.conv1.in_channels)
        own = self.state_dict()
        wrong = [key for key, value in own.items() if key not in weights or weights[key].shape != value.shape]
        if wrong:
            raise UserError(
                f"{source} does not hold {self.name} weights: {len(wrong)} tensors differ, such as {wrong[0]}."
            )
        self.load_state_dict({key: weights[key] for key in own})


Backbone = ResNet | Adapter


def make_backbone(
    name: str,
    stages: int,
    in_channels: int = 3,
    architecture: Architecture | None = None,
    statistics: Statistics = "frozen",
) -> Backbone:
    """Our ResNet for a name in BUILT_IN, or else an adapter for a `transformers` hub name or folder.

    The weights are random until `load_pretrained`. With `architecture`, which is `facts.get("backbone")`, nothing
    is read or downloaded. Without it, an adapter fetches the model's settings. An adapter keeps its pretrained
    statistics, whatever `statistics` says.

    Every map but the first depends on pretrained weights alone, so `backbone(x)[-2:]` can serve as feature targets.
    A ViT always uses all its layers: `stages` only says how many maps it gives, and 3 ends near its own stride.
    """
    if name in BUILT_IN:
        return ResNet(name, stages, in_channels, statistics)
    if not 1 <= stages <= MAX_STAGES:
        raise UserError(f"A backbone has 1 to {MAX_STAGES} stages, not {stages}.")
    return make_adapter(name, architecture or _look_up(name), stages, in_channels)


def backbone_facts(name: str, cfg: BaseConfig | None = None) -> dict[str, Any]:
    """What trained weights must carry to build this backbone again: `{"backbone": architecture}`, or `{}` if built in.

    If `cfg` resumes or starts from weights with the same --model.backbone, the architecture is theirs.
    """
    if name in BUILT_IN:
        return {}
    stored = _stored_architecture(name, cfg) if cfg is not None else None
    return {"backbone": stored or _look_up(name)}


def stored_headers(cfg: BaseConfig) -> Iterator[dict[str, Any]]:
    """The headers of the trained weights that a run may start from, with those that it will start from first."""
    own_run = None if cfg.overwrite else cfg.folder
    for path in filter(None, (own_run, cfg.checkpoint, getattr(cfg, "continue_from", None), cfg.init_from)):
        try:
            yield read_header(path, cfg.task)
        except UserError:  # nothing is saved there yet, or it is a fault that Run reports
            continue


def _stored_architecture(name: str, cfg: BaseConfig) -> Architecture | None:
    for header in stored_headers(cfg):
        if header["config"].get("model", {}).get("backbone") == name and "backbone" in header["facts"]:
            return header["facts"]["backbone"]
    return None


def _look_up(name: str) -> Architecture:
    """A name that is neither a folder nor of the hub's form `owner/model` is refused without asking the network."""
    parts = name.split("/")
    on_hub = len(parts) == 2 and all(parts) and not name.startswith((".", "~"))
    is_folder = bool(name) and Path(name).expanduser().is_dir()
    if not on_hub and not is_folder:
        guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name.lower(), BUILT_IN, n=1))
        raise UserError(
            f"No backbone {name!r}.{guess} Give one of {', '.join(BUILT_IN)}, a hub name such as "
            "microsoft/resnet-50 or facebook/dinov2-small, or a folder that holds a transformers model."
        )
    return read_architecture(name)
