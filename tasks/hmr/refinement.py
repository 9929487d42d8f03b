"""--refine_steps: after the network, each body is fitted to the 2D pose that is known of the person."""

import torch
from torch import Tensor

from common import UserError
from tasks.hmr.batch import Batch, Outputs
from tasks.hmr.geometry.camera import project
from tasks.hmr.geometry.fitting import Estimate, fit
from tasks.hmr.model.base import Network

REFINE_STEPS = 8


def evidence(out: Outputs, batch: Batch) -> Tensor:
    """(B, 17, 3) of x, y and confidence: the guide that the model was given, or else its pose finder's keypoints."""
    guide = torch.cat([batch["guide"][..., :2], batch["confidence"][..., None]], -1)
    is_guided = (guide[..., 2:] > 0).any(1, keepdim=True)
    return torch.where(is_guided, guide, out["found"]) if "found" in out else guide


@torch.no_grad()
def refine(model: Network, out: Outputs, batch: Batch, steps: int) -> Outputs:
    """The outputs with each body fitted to its `evidence`. A person who has none keeps the network's estimate."""
    if steps < 0:
        raise UserError(f"--refine_steps must be at least 0, not {steps}.")
    if steps == 0:
        return out
    keypoints, focal = evidence(out, batch), batch["focal"]
    start = Estimate(out["rotations"], out["betas"], out["camera"])
    fitted = fit(model.body, model.prior, start, keypoints, focal, batch["box"].amax(1), steps)
    has_evidence = (keypoints[..., 2] > 0).any(1)

    def choose(new: Tensor, old: Tensor) -> Tensor:
        return torch.where(has_evidence.view(-1, *[1] * (new.ndim - 1)), new, old)

    rotations, betas, camera = map(choose, fitted, start)
    joints = model.body.joints(rotations, betas)
    return out | {
        "rotations": rotations,
        "betas": betas,
        "camera": camera,
        "joints": joints,
        "keypoints": project(joints, camera, focal),
    }
