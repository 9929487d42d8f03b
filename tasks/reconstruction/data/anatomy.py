"""What the frames say of each species before training begins: how many legs it has, and which end is its front."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from common import UserError
from tasks.reconstruction.data.dataset import Windows
from tasks.reconstruction.data.facing import fit_front
from tasks.reconstruction.data.facts import Facts, resumed_facts
from tasks.reconstruction.data.features import evenly
from tasks.reconstruction.data.records import Frame, read_mask

log = logging.getLogger("quartet")

SPECIES_FRAMES, ALL_FRAMES, FEWEST_FRAMES = 32, 256, 6  # that are looked at
SIZE = 96  # of the masks in which legs are looked for
TRUNK_WIDTH = 0.55  # of the body's widest place; narrower parts are limbs, the neck and the tail
LEG_REACH = 0.2  # of that width; limbs that hang so far below the trunk are legs
LEGGY_FRAMES = 0.25  # the share of frames that must show them, since an animal may lie down or wade
NAMED = 5  # species in a line of the log
LEG_COUNTS = ("0", "2", "4")


def settle_anatomy(cfg: Any, facts: Facts, sets: Sequence[Windows]) -> None:
    """Add each species' anatomy to the `facts`, and tell its training set where its front is."""
    if not cfg.model.has_body_plan and cfg.clips.facing == "unknown":
        return
    count = max(FEWEST_FRAMES, min(SPECIES_FRAMES, ALL_FRAMES // len(sets)))
    facts["anatomy"] = resumed_facts(cfg).get("anatomy", [])
    if len(facts["anatomy"]) != len(sets) or cfg.continue_from:
        given = given_legs(cfg.clips.legs, [data.clips[0].species for data in sets])
        facts["anatomy"] = [_anatomy(cfg, data, legs, count) for data, legs in zip(sets, given, strict=True)]
    for data, anatomy in zip(sets, facts["anatomy"], strict=True):
        data.front = anatomy["front"]
    if cfg.model.has_body_plan and cfg.model.legs:
        log.info(f"Legs: {_by_value(facts, 'legs', sets)}. --clips.legs overrules that.")
    if cfg.clips.facing != "unknown":
        log.info(f"The front is told by: {_by_value(facts, 'front_from', sets)}. --clips.facing overrules that.")


def _anatomy(cfg: Any, data: Windows, legs: int | None, count: int) -> dict[str, Any]:
    if legs is None:
        legs = 0 if cfg.model.has_body_plan and not shows_legs(evenly(data.all_frames, count)) else 4
    how = cfg.clips.facing
    front, cue = ([], "nothing") if how == "unknown" else fit_front(data.clips, data.store, how, count)
    descriptor = data.descriptors.mean(0).tolist()
    return {"legs": min(legs, cfg.model.legs), "front": front, "front_from": cue, "descriptor": descriptor}


def _by_value(facts: Facts, key: str, sets: Sequence[Windows]) -> str:
    """Such as "4 for cat, dog; 0 for swan"."""
    groups: dict[Any, list[str]] = defaultdict(list)
    for anatomy, data in zip(facts["anatomy"], sets, strict=True):
        if data.clips[0].species not in groups[anatomy[key]]:  # it may have videos and photos
            groups[anatomy[key]].append(data.clips[0].species)
    return "; ".join(
        f"{value} for {', '.join(names[:NAMED])}" + f" and {len(names) - NAMED} more" * (len(names) > NAMED)
        for value, names in groups.items()
    )


def given_legs(words: Sequence[str], species: Sequence[str] | None = None) -> list[int | None]:
    """What --clips.legs says of each of the species. Without those, it only checks the words."""
    counts = {}
    for word in words:
        name, _, count = str(word).rpartition("=")
        if count not in LEG_COUNTS:
            raise UserError(f"--clips.legs takes 0, 2 or 4, alone or as SPECIES=N, and not {word}.")
        if name and species is not None and name not in species:
            raise UserError(f"--clips.legs names {name}, but the species are {', '.join(species[:20])}.")
        counts[name] = int(count)
    return [counts.get(name, counts.get("")) for name in species or ()]


def shows_legs(frames: Sequence[Frame]) -> bool:
    """Whether thin parts hang below the trunk in enough of the masks."""
    reaches = []
    for frame in frames:
        with suppress(UserError):  # a damaged frame is named when it is drawn
            reaches.append(leg_reach(frame.box.cut(read_mask(frame)[0].astype(np.float32), SIZE) > 0.5))
    return not reaches or bool(np.quantile(reaches, 1 - LEGGY_FRAMES) > LEG_REACH)


def leg_reach(mask: np.ndarray) -> float:
    """How far the mask reaches below its trunk, over the trunk's thickness."""
    from scipy import ndimage

    if not mask.any():
        return 0.0
    inside = ndimage.distance_transform_edt(np.pad(mask, 1))
    radius = TRUNK_WIDTH * inside.max()
    trunk_bottom = np.flatnonzero((inside >= radius).any(1))[-1] + radius
    return float((np.flatnonzero(inside.any(1))[-1] + 1 - trunk_bottom) / (2 * inside.max()))
