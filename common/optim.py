"""The optimizer: its parameter groups, the schedules, the guarded step and the moving average."""

import copy
import math

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import AdamW, Optimizer

from common.config import BaseConfig


def make_optimizer(model: nn.Module, cfg: BaseConfig, lr_scales: dict[str, float] | None = None) -> AdamW:
    """AdamW. `lr_scales` maps a sub-module's name to a factor on its rate; `backbone` has backbone_lr_scale."""
    scales = {"backbone": cfg.backbone_lr_scale, **(lr_scales or {})}
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            scale = next((scale for part, scale in scales.items() if f".{part}." in f".{name}."), 1.0)
            groups.setdefault((scale, parameter.ndim > 1), []).append(parameter)
    options = [
        {"params": parameters, "lr_scale": scale, "weight_decay": cfg.weight_decay if decays else 0.0}
        for (scale, decays), parameters in groups.items()
    ]
    return AdamW(options, lr=cfg.learning_rate, fused=True)


def learning_rate(step: int, cfg: BaseConfig) -> float:
    """The rate of the update that follows `step` finished ones."""
    progress = step / cfg.max_steps
    if progress < cfg.warmup:
        return cfg.learning_rate * (1 + 24 * progress / cfg.warmup) / 25
    since_warmup = (progress - cfg.warmup) / (1 - cfg.warmup)
    factors = {
        "one_cycle": 1 - since_warmup,
        "cosine": (1 + math.cos(math.pi * since_warmup)) / 2,
        "step": cfg.lr_decay ** sum(progress >= milestone for milestone in cfg.lr_milestones),
        "exponential": cfg.lr_decay**since_warmup,
        "constant": 1.0,
    }
    return cfg.learning_rate * factors[cfg.schedule]


def apply_schedule(optimizer: Optimizer, step: int, cfg: BaseConfig) -> None:
    """Set this step's rates, and clear the optimizer's moments if that is due."""
    rate = learning_rate(step, cfg)
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("lr_scale", 1.0)
    until = cfg.max_steps if cfg.reset_optimizer_until is None else cfg.reset_optimizer_until
    if cfg.reset_optimizer_every and step % cfg.reset_optimizer_every == 0 and step <= until:
        optimizer.state.clear()


def step_if_finite(accelerator: Accelerator, optimizer: Optimizer, max_grad_norm: float) -> float:
    """Unscale, clip and update, unless the gradient is not finite. Gives the gradient's norm before clipping.

    DDP has averaged the gradients by now, so all ranks see the same norm and skip together. With two optimizers,
    finish the backward pass and this call for one before the backward pass of the other.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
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
        for wrapper in ("forward", "_original_forward"):  # Accelerate's autocast, which `prepare_model` adds again
            vars(twin).pop(wrapper, None)
        self.model = accelerator.prepare_model(twin, evaluation_mode=True)  # so that save_state includes it
        self.trained, self.decay = trained, decay
        self.own, self.theirs = list(twin.parameters()), list(trained.parameters())

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self.decay, (1 + step) / (10 + step))  # forget the random start quickly
        torch._foreach_lerp_(list(self.own), list(self.theirs), 1 - decay)

    @torch.no_grad()
    def copy_buffers(self) -> None:
        for own, theirs in zip(self.model.buffers(), self.trained.buffers(), strict=True):
            own.copy_(theirs)
