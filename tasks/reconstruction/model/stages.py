"""The curriculum. The model's parts join in one by one: a free part would explain away the errors of the others."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from common import added


@dataclass
class Stages:
    """When each part joins in or stops, as shares of the run. 1 is never."""

    explore_until: float = 0.002
    """Until then a random viewpoint hypothesis is rendered; after it, the best."""
    continuous_from: float = 0.2
    """A continuous azimuth follows the best hypothesis until then, and then takes over."""
    articulation_from: float = 0.03
    """The bones begin to move."""
    sculpting_from: float = 0.15
    """The distance field begins to reshape the starting shape, whose legs have found their places by then."""
    rehearsal_from: float = 0.2
    """With a continuous azimuth, the encoder also learns from the model's own pictures of unseen views."""
    deformation_from: float = 0.75
    """Each frame may deform the rest shape."""
    fine_grid_from: float = 0.75
    """The mesh comes from the fine grid."""
    adversarial: tuple[float, float] = (0.5, 0.6)
    """The mask discriminator's window. One video has too few views for it, so a continuous azimuth goes without."""
    aux_from: float = 0.25
    """Each step adds a batch of --aux_data."""
    pitch_from: float = 0.0
    """Scored hypotheses may point up or down."""
    joint_prior_from: float = 0.0
    """The joint angles' loss counts."""
    legs_follow_from: float = 0.0
    """The published skeleton's legs move with the spine's bones."""
    hinges_from: float = 1.0
    """The published skeleton's legs become almost pure hinges."""
    late_features_from: float = 1.0
    """The feature loss takes the weight --loss.late_features."""
    collection_rehearsal_from: float = added(0.2, before=1.0)
    """As rehearsal_from, with four drawn hypotheses."""
    correction_from: float = 0.2
    """The corrector begins to move the joints."""


# 3D-Fauna's, for --preset paper, in thousands of its 900,000 steps.
PAPER_STAGES = {
    "explore_until": 6 / 900,
    "sculpting_from": 0.0,
    "articulation_from": 20 / 900,
    "pitch_from": 20 / 900,
    "joint_prior_from": 60 / 900,
    "legs_follow_from": 60 / 900,
    "adversarial": (80 / 900, 300 / 900),
    "hinges_from": 300 / 900,
    "late_features_from": 300 / 900,
    "fine_grid_from": 500 / 900,
    "deformation_from": 800 / 900,
}


@dataclass
class Stage:
    """What is switched on. The defaults are for inference at any step, since a part that has not begun outputs zero."""

    search: bool = False  # try all four hypotheses against the targets, rather than trust the encoder's choice
    explore: bool = False  # render a random hypothesis
    articulate: bool = True
    sculpt: bool = True  # add the learned distance field to the starting shape
    deform: bool = True
    fine: bool = True
    rehearse: bool = False  # also test the encoder on the model's own picture of a new view
    random_view: bool = False  # also render the silhouette from a random azimuth, for the discriminator
    seed: tuple[int, int] | None = None  # (seed, step) for the grid's jitter and the regularisers' points
    estimate: bool = True  # the poses are the encoder's; refinement renders its own
    scored: bool = False  # the hypotheses' scores learn the loss that each would have
    explored: float | None = None  # how many times `explore_until` has passed; without it, the best score is taken
    pitch: bool = True
    joint_prior: bool = True
    late_features: bool = False
    # Only training reads the next two. The weights remember them for inference.
    legs_follow: bool = True
    hinges: bool = False
    correct: bool = True  # the corrector takes its looks, if the model has one
    keep_apart: bool = False  # measure the gaps between left and right legs

    @property
    def probe(self) -> bool:
        """Whether the distance field's slope and curvature are measured, for their losses."""
        return self.sculpt and self.seed is not None


def stage_at(step: int, cfg: Any, continuous: bool) -> Stage:
    """What is switched on in a training step, under the script's `cfg`."""
    progress, stages = cfg.progress(step), cfg.stages
    new_views = not cfg.overfit  # rehearsal and the discriminator add views that the fixed samples do not hold
    scored = cfg.model.is_scored(continuous)
    return Stage(
        search=progress < stages.continuous_from if continuous else not scored,
        explore=progress < stages.explore_until,
        articulate=progress >= stages.articulation_from,
        sculpt=progress >= stages.sculpting_from,
        deform=progress >= stages.deformation_from,
        fine=progress >= stages.fine_grid_from,
        rehearse=new_views and progress >= _rehearsal_from(cfg, continuous),
        random_view=new_views and not continuous and stages.adversarial[0] <= progress < stages.adversarial[1],
        seed=(cfg.seed, step),
        scored=scored,
        explored=progress / stages.explore_until if stages.explore_until else math.inf,
        pitch=progress >= stages.pitch_from,
        joint_prior=progress >= stages.joint_prior_from,
        late_features=progress >= stages.late_features_from,
        legs_follow=progress >= stages.legs_follow_from,
        hinges=progress >= stages.hinges_from,
        correct=progress >= stages.correction_from,
        keep_apart=_keeps_legs_apart(cfg),
    )


def _rehearsal_from(cfg: Any, continuous: bool) -> float:
    if continuous:
        return cfg.stages.rehearsal_from
    return math.inf if cfg.model.hypotheses == "scored" else cfg.stages.collection_rehearsal_from


def _keeps_legs_apart(cfg: Any) -> bool:
    return cfg.model.legs > 0 and getattr(cfg.loss, "crossing", 0) > 0


def validation_stage(cfg: Any, continuous: bool) -> Stage:
    """The stage of a run's end, without the discriminator. The validation loss then has the same terms at any step."""
    scored = cfg.model.is_scored(continuous)
    return Stage(
        search=not continuous and not scored,
        rehearse=not cfg.overfit and (continuous or _rehearsal_from(cfg, continuous) < 1),
        seed=(cfg.seed, 0),
        scored=scored,
        late_features=cfg.stages.late_features_from < 1,
        keep_apart=_keeps_legs_apart(cfg),
    )


def aux_steps(cfg: Any, start: int) -> range:
    """The steps from `start` on that add a batch of --aux_data."""
    first = bisect_left(range(cfg.max_steps), cfg.stages.aux_from, key=cfg.progress)
    return range(max(start, first), cfg.max_steps)
