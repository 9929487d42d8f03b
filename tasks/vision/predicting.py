"""What every task's `Predictor.load` does alike."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import nn

from common import UserError, Weights, apply_options, config_from

Config = TypeVar("Config")
Model = TypeVar("Model", bound=nn.Module)
Device = torch.device | str | None


def open_weights(checkpoint: Path | str, task: str) -> Weights:
    weights = Weights(checkpoint)
    if weights.task != task:
        raise UserError(f"{checkpoint} is not a model of train_{task}.py. quartet.load takes those of every task.")
    return weights


def predict_config(
    config_class: type[Config], weights: Weights, options: Mapping[str, Any], data_options: Collection[str]
) -> Config:
    """The stored options with the caller's on top. `data_options` describe the training files, and are left out."""
    stored = {name: value for name, value in weights.options.items() if name not in data_options}
    return apply_options(config_from(config_class, stored), options, "Predictor.load")


def choose_device(device: Device) -> torch.device:
    """The given device, or else a GPU if there is one."""
    return torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")


def restore(build: Callable[[], Model], weights: Weights, device: Device, precision: str | None = None) -> Model:
    """The trained model on `device`, or on a GPU if there is one. By default it computes in the run's precision."""
    place = choose_device(device)
    with torch.random.fork_rng(devices=[]):  # building a model draws weights, which must not move the caller's seed
        model = build()
    weights.load_into(model)
    precision = precision or weights.options["mixed_precision"]
    if precision not in ("no", "bf16", "fp16"):
        raise UserError(f"mixed_precision takes no, bf16 or fp16, not {precision!r}.")
    if precision == "bf16" or (precision == "fp16" and place.type != "cpu"):  # as Accelerate does in the scripts
        autocast = torch.autocast(place.type, torch.bfloat16 if precision == "bf16" else torch.float16)
        model.forward = convert_outputs_to_fp32(autocast(model.forward))
    return model.to(place).eval()
