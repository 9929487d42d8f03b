"""Muon (Jordan et al., 2024): momentum that moves a layer's filters about equally far in all their directions.

A gradient is mostly a few strong directions, the more so with no batch statistics to centre the activations. Adam
follows those, and learns the others slowly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

MOMENTUM = 0.9
SQUARES_MEMORY, EPSILON = 0.999, 1e-8  # Adam's
# A step changes a matrix by this many times the rate, as a share of its size. The same rates then suit Adam.
GAIN = 5.0
NARROWEST = 8  # a layer with fewer inputs or outputs has too few directions to even out
BLOCK = 64  # rows that are evened out together; the cost grows with it
# s -> a s + b s³ + c s⁵ lifts small singular values quickly, and keeps the others near 1.
QUINTIC, ROUNDS = (3.4445, -4.775, 2.0315), 4


class Muon(Optimizer):
    """Muon for filters and matrices, and AdamW for the other parameters.

    A matrix's steps are in proportion to its size at the first one. Pretrained filters differ tenfold in that.
    """

    def __init__(self, parameters: Any, lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                is_matrix = parameter.ndim > 1 and min(parameter.shape[:2]) >= NARROWEST
                update = (_muon_update if is_matrix else _adam_update)(parameter, self.state[parameter])
                if group["weight_decay"]:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(update, alpha=group["lr"])
        return loss


def _muon_update(parameter: Any, state: dict[str, Any]) -> Tensor:
    if not state:
        usual = (3 * parameter[0].numel()) ** -0.5  # torch's first size, so that a layer of zeros can learn
        state.update(momentum=torch.zeros_like(parameter), size=parameter.square().mean().sqrt().clamp(min=usual))
    momentum = state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM)
    ahead = parameter.grad.lerp(momentum, MOMENTUM).movedim(1, -1)  # Nesterov's. Channels-last filters need no copy.
    matrix = ahead.flatten(1)
    update = orthogonalised(matrix).mul_(GAIN * max(matrix.shape) ** 0.5 * state["size"])
    return update.reshape(ahead.shape).movedim(-1, 1)


def _adam_update(parameter: Any, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(count=0, momentum=torch.zeros_like(parameter), squares=torch.zeros_like(parameter))
    state["count"] += 1
    momentum = state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM) / (1 - MOMENTUM ** state["count"])
    squares = state["squares"].lerp_(parameter.grad.square(), 1 - SQUARES_MEMORY)
    return momentum / ((squares / (1 - SQUARES_MEMORY ** state["count"])).sqrt() + EPSILON)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with the singular values of each block of rows moved near to 1, but for the faintest."""
    rows, cols = matrix.shape
    if rows > cols:
        return orthogonalised(matrix.T).T
    blocks = matrix.reshape(-1, rows if rows % BLOCK else BLOCK, cols)

    # The rounds work on the small square product, so that the wide matrix is multiplied only twice.
    gram = blocks @ blocks.mT
    trace = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30
    gram = gram / trace  # or the squares of a faint gradient's would round to 0
    bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp(min=1e-3)  # no eigenvalue is larger
    gram = gram / bound
    a, b, c = QUINTIC
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    product = identity * trace.rsqrt() * bound.rsqrt()
    for _ in range(ROUNDS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c) + a * identity
        product, gram = factor @ product, factor @ gram @ factor
    return (product @ blocks).reshape(rows, cols)
