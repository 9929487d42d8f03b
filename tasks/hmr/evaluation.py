"""Looking at a whole set: its loss, protocol and pictures, the set of --overfit, and --mode check."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from accelerate.utils import send_to_device
from torch import Tensor

from common import Fixed, Skipped, readable_samples
from tasks.hmr import metrics
from tasks.hmr.batch import Batch
from tasks.hmr.data.prepare import Guide, prepare
from tasks.hmr.data.samples import Sample, collate, spaced_indices
from tasks.hmr.data.splits import DataSet
from tasks.hmr.geometry.body import Bodies
from tasks.hmr.losses import labelled_people
from tasks.hmr.model.base import Network
from tasks.hmr.predict.pictures import sheet

log = logging.getLogger("quartet")

CHECKED_SAMPLES, DRAWN_SAMPLES = 2000, 16


class Selection:
    """The fixed samples of several training sets, as one set."""

    def __init__(self, parts: Sequence[Fixed]) -> None:
        self.parts = parts
        self.places = [(part, index) for part in parts for index in range(len(part))]

    def __len__(self) -> int:
        return len(self.places)

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        part, place = self.places[index]
        return part.sample(place, None)


def protocol(
    data: DataSet | Selection, bodies: Bodies, guide: str, refine_steps: int = 0, finds_poses: bool = False
) -> str:
    """What a set's scores mean. `finds_poses` says whether the model has a pose finder."""
    refined = f"; refined/: {_fitted_to(guide, finds_poses, refine_steps)}" if refine_steps else ""
    if not isinstance(data, Selection):
        return metrics.protocol(data, bodies, guide) + refined
    own = dict.fromkeys(metrics.protocol(part.source, bodies, guide) for part in data.parts)
    return f"training samples; {' | '.join(own)}{refined}"


def _fitted_to(guide: str, finds_poses: bool, steps: int) -> str:
    found = "the pose finder's keypoints"
    if guide == "none":
        return f"{steps} steps of fitting to {found}" if finds_poses else "unchanged, with no keypoints to fit to"
    given = "that guide" + ", whose labels PCK is scored on" * (guide == "labels")
    return f"{steps} steps of fitting to {given}" + f", or to {found} for people without one" * finds_poses


def for_each_person(terms: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    """A batch's mean terms, repeated for each person that they are the mean of, so that `Totals` gives the set's."""
    labelled = labelled_people(batch)
    everyone = len(batch["index"])
    return {name: term.expand(int(labelled.get(name, everyone))) for name, term in terms.items()}


def sheets(
    model: Network, sets: Mapping[str, DataSet | Selection], bodies: Bodies, guide: Guide, people: int
) -> dict[str, np.ndarray]:
    """For each set, a picture of the meshes that the model gives so many of its people."""
    pictures = {}
    for name, data in sets.items():
        if samples := list(readable_samples(data, spaced_indices(len(data), people))):
            batch = prepare(send_to_device(collate(samples), bodies.of().template.device), bodies, guide)
            pictures[name] = sheet(batch, bodies, model(batch))
    return pictures


def inspect(data: DataSet, source: object, bodies: Bodies) -> np.ndarray:
    """Load an even sample of the set, and log how that went. Returns a picture of some people's labels."""
    skipped = Skipped(source)
    tried = spaced_indices(len(data), CHECKED_SAMPLES)
    readable = [sample["index"] for sample in readable_samples(data, tried, skipped)]
    skipped.report(len(readable))
    log.info(f"{source}: read {len(readable)} of {len(data)} samples; {protocol(data, bodies, 'noisy')}")
    samples = [data.sample(readable[place], None) for place in spaced_indices(len(readable), DRAWN_SAMPLES)]
    return sheet(prepare(collate(samples), bodies, "labels"), bodies)
