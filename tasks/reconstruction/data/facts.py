"""What training settles by looking at the data. The weights file keeps it, and a resume takes it from there."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from common import BaseConfig, UserError
from common.weights import read_header
from tasks.reconstruction.data.clip_sets import ClipSet
from tasks.reconstruction.data.dataset import all_frames, by_species
from tasks.reconstruction.data.extractors import Extractor, FeatureNetwork, choose_kind
from tasks.reconstruction.data.facing import SIDES
from tasks.reconstruction.data.features import FeatureSpace
from tasks.reconstruction.data.records import Clip
from tasks.reconstruction.data.sequences import having
from tasks.vision.backbones import backbone_facts
from tasks.vision.dino import FROZEN_DINOS

log = logging.getLogger("quartet")

# species            their names, one for each shape in the bank
# continuous         whether the viewpoint is one azimuth, rather than four hypotheses
# features           a `FeatureSpace`
# feature_network    whether the weights hold the network that gives the features; only if true
# backbone           the architecture of a backbone from the hub or a folder; only if it is one
# anatomy            for each species, its legs, its front and its mean descriptor; only if an option asks for them
Facts = dict[str, Any]


def settle_facts(cfg: Any, clips: list[Clip], photos: list[Clip], device: str) -> tuple[Facts, FeatureSpace]:
    """The facts of a run on these training clips and auxiliary photos, and its feature space. `cfg` is the script's."""
    resumed = resumed_facts(cfg)
    earlier = resumed or _stored_facts(cfg, [cfg.continue_from])
    facts = {} if cfg.model.backbone in FROZEN_DINOS else backbone_facts(cfg.model.backbone, cfg)

    species = [*by_species(clips), *by_species(photos)]
    if len(resumed.get("species", ())) == len(species) and not cfg.continue_from:
        species = resumed["species"]  # a name may be that of a folder which has since been renamed
    one_video = len(clips) == 1 and not clips[0].stills and not photos
    continuous = cfg.model.viewpoint == "continuous" or (cfg.model.viewpoint == "auto" and one_video)
    space = _feature_space(cfg, clips + photos, earlier, facts, device)
    viewpoint = "one continuous azimuth" if continuous else "four hypotheses"
    log.info(f"Feature targets: {space.extractor.kind}. Viewpoint: {viewpoint}.")

    facts |= {"species": species, "continuous": continuous, "features": space.to_json()}
    # A model of several species cannot predict without features, so its weights take their network along.
    needs_network = len(species) > 1 and _bank_takes_features(cfg) and space.extractor.uses_network
    if needs_network and (not earlier or earlier.get("feature_network")):  # a checkpoint without it cannot gain it
        facts["feature_network"] = True
    return facts, space


def _feature_space(cfg: Any, clips: list[Clip], earlier: Facts, facts: Facts, device: str) -> FeatureSpace:
    """A model that goes on learning keeps its targets, whatever has been installed or removed since it began."""
    if earlier:
        space = stored_space(earlier, cfg, device)
        if cfg.features in ("auto", space.extractor.kind) and cfg.feature_size == space.extractor.size:
            return space
    frames = all_frames(clips)
    kind = choose_kind(frames, cfg.backbone_weights, cfg.model.backbone) if cfg.features == "auto" else cfg.features
    if cfg.features == "auto" and kind != "files" and (has_file := having(frames, "features")).any():
        lacking = frames[int(has_file.argmin())].image
        log.warning(f"The data's feature files are not used, since some frames have none, such as {lacking}.")
    extractor = Extractor.of(kind, cfg.model.backbone, cfg.backbone_weights, cfg.feature_size, device)
    if kind == "backbone":
        extractor.architecture = facts.get("backbone")
    return FeatureSpace.fit(extractor, frames)


def stored_space(facts: Facts, cfg: Any, device: str, network: FeatureNetwork | None = None) -> FeatureSpace:
    """A trained model's feature space, with the `network` that its weights carry, if they do.

    Otherwise, if the features are the pretrained backbone's, --backbone_weights says where that file is now.
    """
    space = FeatureSpace.from_json(facts["features"], device)
    extractor = space.extractor
    extractor.network = network
    own = extractor.uses_network and extractor.backbone == cfg.model.backbone
    if own and cfg.backbone_weights not in ("auto", "none"):
        extractor.weights = cfg.backbone_weights
    return space


def load_feature_network(network: FeatureNetwork | None, facts: Facts) -> None:
    """Give the copy that a model carries, if it has one, the pretrained weights."""
    if network is not None:
        Extractor(**facts["features"]["extractor"]).load_weights(network)


def prepare_validation(sets: dict[str, ClipSet], cfg: Any, facts: Facts, space: FeatureSpace) -> None:
    """Choose the windows for the validation loss and the frames that --val_samples allows, with their features."""
    if cfg.mode == "train" and "anatomy" not in facts and (cfg.model.has_body_plan or cfg.clips.facing in SIDES):
        raise UserError("Call settle_anatomy(cfg, facts, train_sets + aux_sets) before prepare_validation.")
    anatomies = list(zip(facts["species"], facts.get("anatomy", ()), strict=False))
    fronts = {name: anatomy["front"] for name, anatomy in reversed(anatomies)}  # its videos' before its photos'
    for data in sets.values():
        data.choose_loss_samples(space, cfg.clips, (cfg.model.input_size, cfg.model.render_size))
        for samples in data.loss_samples:
            samples.source.front = fronts.get(samples.source.clips[0].species, ())
        data.keep(cfg.val_indices(data.frame_count), cfg.val_note(data.frame_count))
    if _bank_takes_features(cfg):
        add_features(sets, facts, space.extractor.device, space)


def add_features(sets: dict[str, ClipSet], facts: Facts, device: str, space: FeatureSpace | None = None) -> None:
    """Beyond training, only a model of several species needs features: it asks its bank with them."""
    if len(facts["species"]) > 1:
        space = space or FeatureSpace.from_json(facts["features"], device)
        for data in sets.values():
            data.store = space.cache(all_frames(data.groups))


def _bank_takes_features(cfg: Any) -> bool:
    """The papers' bank is asked with the encoder's class token instead."""
    return cfg.model.bank != "class_token"


def resumed_facts(cfg: BaseConfig) -> Facts:
    """Those of the run that this command resumes, if it does."""
    return _stored_facts(cfg, [None if cfg.overwrite else cfg.folder, cfg.checkpoint])


def _stored_facts(cfg: BaseConfig, paths: Sequence[Any]) -> Facts:
    for path in filter(None, paths):
        with suppress(UserError):  # nothing is saved there yet, or it is a fault that Run reports
            return read_header(path, cfg.task)["facts"]
    return {}
