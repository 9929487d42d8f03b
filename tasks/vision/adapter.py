"""Encoders from `transformers`, behind the interface of our ResNet. backbones.py describes that interface.

Only classes that ship with `transformers` are built, so no code of a model's repository runs. To add a family whose
parts are laid out like those of one below, add a row to FAMILIES, and a tiny model of it to the tests.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from tasks.vision.pretrained import IMAGENET_MEAN, IMAGENET_STD, read_pretrained, read_settings, spread_over_bands

DETAIL_CHANNELS = 32  # of the new layers that give the map at stride 2, where the encoder has none
BRANCH_SCALE = 0.2  # a residual branch starts faint, as no batch statistics keep random activations in range
CONVNEXT_PATCH = 4


class Architecture(TypedDict):
    """All that is needed to build an encoder again without its files. It is plain JSON."""

    model_type: str  # a key of FAMILIES
    config: dict[str, Any]  # the arguments of its config class
    mean: list[float]  # of R, G and B in 0..1, as it was pretrained
    std: list[float]


class Adapter(nn.Module, ABC):
    """What the families share. `net` is the pretrained part, and `detail`, where there is one, is new."""

    channels: list[int]
    input_scale: Tensor
    input_shift: Tensor

    def __init__(self, name: str, architecture: Architecture, in_channels: int) -> None:
        super().__init__()
        self.name, self.architecture, self.in_channels = name, architecture, in_channels
        with quiet_transformers() as transformers:
            try:
                config = _make_config(architecture, num_channels=in_channels)
                self.net: Any = transformers.AutoModel.from_config(config, trust_remote_code=False).float().eval()
            except Exception as error:  # each model checks its settings in its own way
                raise UserError(f"Cannot build the backbone {name} from its config.json: {error}") from None
        self.net.pooler = None

        # Callers normalise as for ImageNet, and some encoders were pretrained on another scale.
        ours = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])
        theirs = torch.tensor([architecture["mean"], architecture["std"]])
        colour = torch.arange(in_channels) % 3
        scale, shift = ours[1] / theirs[1], (ours[0] - theirs[0]) / theirs[1]
        self.register_buffer("input_scale", scale[colour, None, None], persistent=False)
        self.register_buffer("input_shift", shift[colour, None, None], persistent=False)

    @abstractmethod
    def _parts(self) -> list[list[nn.Module]]:
        """The pretrained modules before the first stage, and then those of each stage."""

    @abstractmethod
    def _maps(self, x: Tensor, stages: int, guides: Mapping[int, Tensor]) -> list[Tensor]:
        """`forward`, on images at the encoder's own scale."""

    def forward(self, x: Tensor, stages: int | None = None, guides: Mapping[int, Tensor] | None = None) -> list[Tensor]:
        """As `ResNet.forward`."""
        stages = len(self.channels) - 1 if stages is None else stages
        return self._maps(x * self.input_scale + self.input_shift, stages, guides or {})

    def train(self, mode: bool = True) -> Self:
        """The pretrained part stays in evaluation mode: it learns, but without batch statistics or dropout."""
        super().train(mode)
        self.net.eval()
        return self

    def freeze(self, stages: int | None = None) -> None:
        """As `ResNet.freeze`. The new layers always learn."""
        everything = stages is None or stages >= len(self.channels) - 1
        self.net.requires_grad_(not everything)
        if stages:
            for part in self._parts()[: stages + 1]:
                for module in part:
                    module.requires_grad_(False)

    def load_pretrained(self, source: str = "auto") -> None:
        """Load `auto` (the named model's own weights), a hub name, a folder or a file. `none` does nothing."""
        if source == "none":
            return
        source = self.name if source == "auto" else source
        stored = read_pretrained(source)
        # transformers knows how the names in published files map to those of its present classes.
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            published, report = type(self.net).from_pretrained(
                None,
                config=_make_config(self.architecture),
                state_dict=stored,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # they are refused below, with a better message
            )
        own, weights = self.net.state_dict(), published.state_dict()
        absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        first = next(f"{key}.weight" for key, module in self.net.named_modules() if isinstance(module, nn.Conv2d))
        weights[first] = spread_over_bands(weights[first], self.in_channels)
        needed = [key for key in own if not key.endswith("num_batches_tracked")]
        if wrong := [key for key in needed if key in absent or weights[key].shape != own[key].shape]:
            raise UserError(
                f"{source} does not hold {self.name} weights for {self.in_channels} bands: "
                f"{len(wrong)} tensors differ, such as {wrong[0]}."
            )
        self.net.load_state_dict(own | {key: weights[key] for key in needed})

    def _keep_stages(self, stages: int) -> list[int]:
        """Drop a convolutional encoder's later stages, and give the widths of the others."""
        if stages > len(self.net.encoder.stages):
            raise UserError(f"The backbone {self.name} has {len(self.net.encoder.stages)} stages, not {stages}.")
        del self.net.encoder.stages[stages:]
        return list(self.net.config.hidden_sizes[:stages])


class ResidualAdapter(Adapter):
    """ResNet and RegNet, whose own stem gives the map at stride 2."""

    def __init__(self, name: str, architecture: Architecture, stages: int, in_channels: int) -> None:
        super().__init__(name, architecture, in_channels)
        self.pools = hasattr(self.net.embedder, "pooler")
        if self.pools == self.net.config.downsample_in_first_stage:
            raise UserError(f"The first stage of {name} is not at stride 4, so it cannot be a backbone here.")
        self.channels = [self.net.config.embedding_size, *self._keep_stages(stages)]
        for stage in self.net.encoder.stages:
            for block in stage.layers:
                norms = [module for module in block.layer.modules() if isinstance(module, nn.BatchNorm2d)]
                nn.init.constant_(norms[-1].weight, BRANCH_SCALE)

    def _parts(self) -> list[list[nn.Module]]:
        return [[self.net.embedder], *([stage] for stage in self.net.encoder.stages)]

    def _maps(self, x: Tensor, stages: int, guides: Mapping[int, Tensor]) -> list[Tensor]:
        maps = [self.net.embedder.embedder(x)]
        x = self.net.embedder.pooler(maps[0]) if self.pools else maps[0]
        for done, stage in enumerate(self.net.encoder.stages[:stages]):
            if done in guides:
                x = x + _fit(guides[done], x.shape[1], x.shape[2:])
            x = stage(x)
            maps.append(x)
        return maps


class ConvNextAdapter(Adapter):
    """ConvNeXt, which starts at stride 4 and would drop the cells that do not fill a patch."""

    def __init__(self, name: str, architecture: Architecture, stages: int, in_channels: int) -> None:
        super().__init__(name, architecture, in_channels)
        if self.net.config.patch_size != CONVNEXT_PATCH:
            raise UserError(f"The first stage of {name} is not at stride 4, so it cannot be a backbone here.")
        self.net.layernorm = None  # the classifier's
        widths = self._keep_stages(stages)
        self.channels = [min(DETAIL_CHANNELS, widths[0]), *widths]
        self.detail = _detail_layers(in_channels, self.channels[0])

    def _parts(self) -> list[list[nn.Module]]:
        return [[self.net.embeddings], *([stage] for stage in self.net.encoder.stages)]

    def _maps(self, x: Tensor, stages: int, guides: Mapping[int, Tensor]) -> list[Tensor]:
        maps = [self.detail(x)]
        x = self.net.embeddings(_pad_to_multiple(x, CONVNEXT_PATCH))
        for done, stage in enumerate(self.net.encoder.stages[:stages]):
            if done in guides:
                x = x + _fit(guides[done], x.shape[1], x.shape[2:])
            x = stage(_pad_to_multiple(x, 2) if done else x)
            maps.append(x)
        return maps


class VitAdapter(Adapter):
    """A plain vision transformer. All its layers are used, in `stages` even shares.

    After each share, the patch tokens pass the final norm and are resized to that stage's stride.
    """

    def __init__(self, name: str, architecture: Architecture, stages: int, in_channels: int) -> None:
        super().__init__(name, architecture, in_channels)
        config = self.net.config
        self.net.embeddings.mask_token = None  # only pretraining uses it
        self.patch = config.patch_size if isinstance(config.patch_size, int) else config.patch_size[0]
        self.ends = [math.ceil(config.num_hidden_layers * stage / stages) for stage in range(stages + 1)]
        # Some families adapt their position codes to the image's size only when asked.
        asks = "interpolate_pos_encoding" in inspect.signature(self.net.embeddings.forward).parameters
        self.embedding_options = {"interpolate_pos_encoding": True} if asks else {}
        # The list of layers has another name in each family, and in each version of transformers.
        self.layers_name = next(key for key, module in self.net.named_modules() if isinstance(module, nn.ModuleList))
        self.channels = [min(DETAIL_CHANNELS, config.hidden_size)] + [config.hidden_size] * stages
        self.detail = _detail_layers(in_channels, self.channels[0])

    def _parts(self) -> list[list[nn.Module]]:
        layers = list(self.net.get_submodule(self.layers_name))
        shares = [layers[self.ends[stage] : self.ends[stage + 1]] for stage in range(len(self.ends) - 1)]
        return [[self.net.embeddings], *shares]

    def patch_grids(self, x: Tensor) -> list[Tensor]:
        """Normalised images to each share's tokens [B, C, rows, columns], on the patches' own grid."""
        return self._grids(x * self.input_scale + self.input_shift, len(self.channels) - 1, {})

    def _maps(self, x: Tensor, stages: int, guides: Mapping[int, Tensor]) -> list[Tensor]:
        maps, (height, width) = [self.detail(x)], x.shape[2:]
        for done, grid in enumerate(self._grids(x, stages, guides)):
            stride = 4 << done
            maps.append(_resize(grid, (math.ceil(height / stride), math.ceil(width / stride))))
        return maps

    def _grids(self, x: Tensor, stages: int, guides: Mapping[int, Tensor]) -> list[Tensor]:
        grids, (height, width) = [], x.shape[2:]
        rows, columns = max(1, round(height / self.patch)), max(1, round(width / self.patch))
        x = _resize(x, (rows * self.patch, columns * self.patch))
        tokens = self.net.embeddings(x, **self.embedding_options)  # [B, extra + rows * columns, C]
        extra = tokens.shape[1] - rows * columns  # the class token and registers come first
        for done, layers in enumerate(self._parts()[1 : stages + 1]):
            if done in guides:
                guide = _fit(guides[done], tokens.shape[2], (rows, columns)).flatten(2).mT
                tokens = tokens + F.pad(guide, (0, 0, extra, 0))
            for layer in layers:
                tokens = layer(tokens)
            grids.append(self.net.layernorm(tokens[:, extra:]).mT.unflatten(2, (rows, columns)))
        return grids


# By the `model_type` in config.json.
FAMILIES: dict[str, type[ResidualAdapter | ConvNextAdapter | VitAdapter]] = {
    "resnet": ResidualAdapter,
    "regnet": ResidualAdapter,
    "convnext": ConvNextAdapter,
    "convnextv2": ConvNextAdapter,
    "vit": VitAdapter,
    "deit": VitAdapter,
    "dinov2": VitAdapter,
    "dinov2_with_registers": VitAdapter,
    "ijepa": VitAdapter,
}


def make_adapter(name: str, architecture: Architecture, stages: int, in_channels: int) -> Adapter:
    """The encoder with random weights. This reads no file."""
    return _family(name, architecture["model_type"])(name, architecture, stages, in_channels)


def read_architecture(name: str) -> Architecture:
    """The architecture of a hub model or folder, from its config.json and preprocessor_config.json."""
    with quiet_transformers() as transformers:  # first, so that a missing package is named before any download
        settings = read_settings(name, "config.json")
        if not settings:
            raise UserError(f"The backbone {name} has no config.json. Give a model saved by transformers.")
        model_type = settings.get("model_type")
        _family(name, model_type)
        # Only the family's own settings are kept. The general ones hold labels and paths, or can name code to fetch.
        own = set(transformers.AutoConfig.for_model(model_type).to_dict())
        own -= {*transformers.PretrainedConfig().to_dict(), "stage_names", "out_features", "out_indices"}
    config = {key: settings[key] for key in sorted(own) if key in settings and not key.startswith("_")}

    processor = read_settings(name, "preprocessor_config.json")
    mean, std = processor.get("image_mean") or IMAGENET_MEAN, processor.get("image_std") or IMAGENET_STD
    if processor.get("do_normalize") is False:
        mean, std = 0.0, 1.0
    return {"model_type": str(model_type), "config": config, "mean": _per_colour(mean), "std": _per_colour(std)}


def _per_colour(value: Any) -> list[float]:
    values = value if isinstance(value, list | tuple) else [value]
    return [float(values[colour % len(values)]) for colour in range(3)]


def _family(name: str, model_type: object) -> type[ResidualAdapter | ConvNextAdapter | VitAdapter]:
    if str(model_type) not in FAMILIES:
        found = f"is a {model_type!r} model" if model_type else "is not a transformers model"
        raise UserError(
            f"The backbone {name} {found}. The supported kinds are {', '.join(FAMILIES)}. "
            "For a timm ResNet, name the built-in one as the backbone and give the weights to --backbone_weights."
        )
    return FAMILIES[str(model_type)]


def _make_config(architecture: Architecture, **changes: Any) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(architecture["model_type"], **architecture["config"] | changes)


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The package, without its progress bars and its reports on the classifier weights that a backbone leaves out."""
    try:
        import transformers
    except ImportError:
        raise UserError("A backbone from the hub or a folder needs a package: pip install transformers") from None
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _detail_layers(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.ReLU(),
    )


def _pad_to_multiple(x: Tensor, step: int) -> Tensor:
    right, below = -x.shape[3] % step, -x.shape[2] % step
    return F.pad(x, (0, right, 0, below), mode="replicate") if right or below else x


def _resize(x: Tensor, size: tuple[int, ...]) -> Tensor:
    return x if x.shape[2:] == size else F.interpolate(x, size, mode="bilinear")


def _fit(guide: Tensor, channels: int, size: tuple[int, ...]) -> Tensor:
    """A guide in the shape of the encoder's inner state. The channels that it lacks are zero."""
    return F.pad(_resize(guide, size), (0, 0, 0, 0, 0, channels - guide.shape[1]))
