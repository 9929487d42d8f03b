"""The optimizer: its parameter groups, the schedules, the guarded step and the moving average."""

import copy
import inspect
import math
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import extract_model_from_parallel
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from common import internals
from common.config import BaseConfig
from common.muon import Muon

WARMUP_START = 25  # the warm-up begins at the peak rate divided by this
BRIDGE = 1 / 3  # share of a continued run's new steps over which the rate eases into the new schedule


def make_optimizer(model: nn.Module, cfg: BaseConfig, lr_scales: dict[str, float] | None = None) -> Optimizer:
    """--optimizer. `lr_scales` maps a sub-module's name to a factor on its rate; `backbone` has backbone_lr_scale."""
    scales = {"backbone": cfg.backbone_lr_scale, **(lr_scales or {})}
    parameters: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            scale = next((scale for part, scale in scales.items() if f".{part}." in f".{name}."), 1.0)
            parameters.setdefault((scale, parameter.ndim > 1), []).append(parameter)
    groups = [
        {"params": own, "lr": scale * cfg.learning_rate, "lr_scale": scale, "weight_decay": cfg.weight_decay * decays}
        for (scale, decays), own in parameters.items()
    ]
    if cfg.optimizer == "muon":
        return Muon(groups, lr=cfg.learning_rate)
    if cfg.optimizer == "sgd":
        return SGD(groups, lr=cfg.learning_rate, momentum=0.9)
    return (Adam if cfg.optimizer == "adam" else AdamW)(groups, lr=cfg.learning_rate, fused=True)


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def learning_rate(step: int, cfg: BaseConfig) -> float:
    """The rate of the update that follows `step` finished ones."""
    start = cfg.continuation.rate_from  # 0, unless --continue_from was given a new rate
    progress, warmup = (step - start) / (cfg.max_steps - start), 0 if start else cfg.warmup
    since_warmup = (progress - warmup) / (1 - warmup)
    factors = {
        "one_cycle": 1 - since_warmup,
        "cosine": (1 + math.cos(math.pi * since_warmup)) / 2,
        "step": cfg.lr_decay ** sum(progress >= milestone for milestone in cfg.lr_milestones),
        "exponential": cfg.lr_decay**since_warmup,
        "constant": 1.0,
    }
    rate = cfg.learning_rate * factors[cfg.schedule]
    if progress < warmup:
        rate = cfg.learning_rate * (1 + (WARMUP_START - 1) * progress / warmup) / WARMUP_START
    if cfg.continuation.bridge is not None:
        joined, earlier_rate = cfg.continuation.bridge
        remaining = max(0, 1 - (step - joined) / (BRIDGE * (cfg.max_steps - joined)))
        rate += remaining * (earlier_rate - rate)
    return rate


def note_own_rates(optimizer: Optimizer) -> None:
    """A group that was given a rate of its own keeps it as its peak. An optimizer with none follows learning_rate."""
    default = inspect.signature(type(getattr(optimizer, "optimizer", optimizer))).parameters.get("lr")
    groups = [group for group in optimizer.param_groups if not {"lr_scale", "peak_lr", "scheduled"} & group.keys()]
    if default is None or any(group["lr"] != default.default for group in groups):
        for group in groups:
            group["peak_lr"] = group["lr"]


def apply_schedule(optimizer: Optimizer, step: int, cfg: BaseConfig) -> None:
    """Set this step's rates, and clear the optimizer's moments if that is due."""
    if "scheduled" not in optimizer.param_groups[0]:
        note_own_rates(optimizer)
    rate = learning_rate(step, cfg)
    for group in optimizer.param_groups:
        scale = group["peak_lr"] / cfg.learning_rate if "peak_lr" in group else group.get("lr_scale", 1.0)
        group.update(lr=rate * scale, scheduled=True)
    until = cfg.max_steps if cfg.reset_optimizer_until is None else cfg.reset_optimizer_until
    if cfg.reset_optimizer_every and step % cfg.reset_optimizer_every == 0 and step <= until:
        optimizer.state.clear()


def step_if_finite(accelerator: Accelerator, optimizer: Optimizer, max_grad_norm: float) -> float:
    """Unscale, clip and update, unless the gradient is not finite. Gives the gradient's norm before clipping.

    DDP has averaged the gradients by now, so all ranks see the same norm and skip together. With two optimizers,
    finish the backward pass and this call for one before the backward pass of the other.
    """
    parameters = [p for p in parameters_of(optimizer) if p.grad is not None]
    if not parameters:
        return 0.0
    accelerator.unscale_gradients(optimizer)
    norm = nn.utils.get_total_norm([p.grad for p in parameters], foreach=not parameters[0].is_mps)
    value = norm.item()  # the one wait for the device in an ordinary step
    if 0 < max_grad_norm < value < math.inf:
        nn.utils.clip_grads_with_norm_(parameters, max_grad_norm, norm)
    if math.isfinite(value) or accelerator.scaler is not None:  # a scaler skips by itself, and lowers its scale
        optimizer.step()
    return value


class MovingAverage:
    """A copy of a model whose parameters trail the trained ones."""

    def __init__(self, trained: nn.Module, decay: float, accelerator: Accelerator) -> None:
        twin = copy.deepcopy(trained).requires_grad_(False).eval()
        twin = extract_model_from_parallel(twin, keep_fp32_wrapper=False)  # `prepare_model` adds the autocast again
        internals.forget_preparation(twin)
        self.model = accelerator.prepare_model(twin, evaluation_mode=True)  # so that save_state includes it
        self.trained, self.decay = trained, decay
        self.own, self.theirs = list(twin.parameters()), list(trained.parameters())

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self.decay, (1 + step) / (10 + step))  # forget the random start quickly
        get_ema_multi_avg_fn(decay)(self.own, self.theirs, step)

    @torch.no_grad()
    def copy_buffers(self) -> None:
        for own, theirs in zip(self.model.buffers(), self.trained.buffers(), strict=True):
            own.copy_(theirs)
