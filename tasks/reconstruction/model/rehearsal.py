"""Practice on the model's own pictures, in which the true pose is known.

One video shows each view with one position of the legs. This teaches the encoder the other combinations.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tasks.reconstruction.batch import Extras
from tasks.reconstruction.geometry.kinematics import handles, places
from tasks.reconstruction.geometry.rendering import Pose, RestShape, fill_crop, paint
from tasks.reconstruction.model.corrector import nearer_way_round
from tasks.reconstruction.model.stages import Stage
from tasks.reconstruction.model.viewpoint import HYPOTHESES

if TYPE_CHECKING:
    from tasks.reconstruction.model.network import AnimalModel

# Finding both legs counts for more than telling left from right, which a side view hardly shows.
PLACE_WEIGHT, SIDE_WEIGHT = 0.8, 0.4


def rehearse(model: "AnimalModel", shape: RestShape, pose: Pose, noise: Tensor, stage: Stage) -> Extras:
    """The encoder's errors on a picture of each pose from a new side, and in another stride."""
    with torch.no_grad():
        truth = pose.varied(noise)
        if model.cfg.has_body_plan:
            truth = truth.bent(noise, model.articulator.limits)
        truth = fill_crop(shape.markers(truth), truth)
        drawn = model.render(shape, truth, model.cfg.input_size)
        picture = torch.cat([paint(drawn), drawn["alpha"][:, None]], 1)
    azimuth = truth.view[:, 1:2]
    quadrant = None if model.continuous else (azimuth[:, 0] // (math.pi / 2)).long() % HYPOTHESES
    guess, outputs = model.estimate_pose(model.see(picture), shape, None, Stage(articulate=stage.articulate), quadrant)

    errors = [(guess.view - truth.view)[:, ::2], (guess.position - truth.position) / 4]
    if quadrant is None:
        errors.insert(0, outputs["heading"] - torch.cat([azimuth.sin(), azimuth.cos()], 1))
    else:
        wanted = torch.zeros_like(outputs["scores"]).scatter(1, quadrant[:, None], 1)
        errors += [(guess.view[:, 1:2] - azimuth).sin(), (outputs["scores"].softmax(1) - wanted) / 2]
    extras: Extras = {"rehearsed_view": torch.cat(errors, 1)}
    posed = replace(truth, joints=guess.joints)
    if not model.cfg.has_body_plan:
        extras["rehearsed_legs"] = (shape.markers(posed) - shape.markers(truth).detach())[..., :2]
        return extras

    true_places, guessed = (places(handles(shape.skeleton, each)) for each in (truth, posed))
    misses = (SIDE_WEIGHT * (guessed - true_places), PLACE_WEIGHT * (guessed - nearer_way_round(true_places, guessed)))
    extras["rehearsed_legs"] = torch.cat(misses, 1)
    if model.corrector is not None and stage.correct:
        _, aims = model.corrected(shape, guess, drawn["alpha"])
        extras["rehearsed_shifts"] = torch.cat([aim - nearer_way_round(true_places, aim) for aim in aims], 1)
    return extras
