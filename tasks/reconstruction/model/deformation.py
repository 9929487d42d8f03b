"""How a frame departs from its species' rest shape. Either way, it ends as a mixture of offset fields [K, V, 3]."""

import torch
from torch import Tensor, nn

OFFSET_SCALE = 0.1  # with Adam, this sets how fast the offsets move
LEAN_SCALE = 0.6  # a hump must lean faster than the distance field can widen it
MIRROR_BLEND = 0.2  # sideways offsets fade to zero within about this distance of the mirror plane
RIDGE = 1e-6  # as a share of the fields' mean square; neighbouring frames' fields are nearly the same


def mixture_fields(field: nn.Module, vertices: Tensor, species: Tensor) -> Tensor:
    """The species' own offset fields, which every frame mixes."""
    offsets = OFFSET_SCALE * field(vertices.detach(), species).unflatten(1, (-1, 3))
    sideways = (vertices.detach()[:, None, :1] / MIRROR_BLEND).tanh()  # odd in x, which keeps the mirror symmetry
    return torch.cat([offsets[..., :1] * sideways, offsets[..., 1:]], -1).transpose(0, 1)


def lean_offsets(field: nn.Module, vertices: Tensor, species: Tensor) -> Tensor:
    """One animal's offsets [V, 3] from mirror symmetry. They hold nothing that the symmetric shape could do itself."""
    offsets = LEAN_SCALE * field(vertices.detach(), species)
    side = (vertices.detach()[:, :1] / MIRROR_BLEND).tanh()
    return torch.cat([offsets[:, :1], offsets[:, 1:] * side], 1)


def per_frame_fields(field: nn.Module, vertices: Tensor, codes: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The offsets of frames with `codes` [N, D], as fields and their weights [N, K] in each frame.

    Up to `most` frames, each has its own field. Of more, an even choice do, and the others take the nearest mixture
    of those, without gradients.
    """
    if len(codes) <= most:
        fields = torch.stack([OFFSET_SCALE * field(vertices, code) for code in codes])
        return fields, torch.eye(len(codes), device=codes.device)
    chosen = torch.linspace(0, len(codes) - 1, most).round().long().tolist()
    fields, _ = per_frame_fields(field, vertices, codes[chosen], most)
    basis = fields.detach().flatten(1).cpu().double()
    products = basis @ basis.T
    products += (RIDGE * products.trace() / most + 1e-30) * torch.eye(most)
    overlaps = [basis @ (OFFSET_SCALE * field(vertices, code)).detach().flatten().cpu().double() for code in codes]
    return fields, torch.linalg.solve(products, torch.stack(overlaps, 1)).T.float().to(codes.device)
