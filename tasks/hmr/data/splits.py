"""From paths to data sets: telling the formats apart, and finding or holding out validation data."""

import logging
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from common import Skipped, UserError, added
from tasks.hmr.data import indexing
from tasks.hmr.data.checks import usable_people
from tasks.hmr.data.dataset import AugmentConfig, Photos
from tasks.hmr.data.findings import Findings
from tasks.hmr.data.formats import coco
from tasks.hmr.data.formats.archives import read_3dpw_sequence, read_archive
from tasks.hmr.data.formats.labelling_tools import is_label_studio, read_cvat, read_label_studio
from tasks.hmr.data.formats.yolo import described_above, read_yolo_labels
from tasks.hmr.data.hold_out import HELD_OUT as HELD_OUT
from tasks.hmr.data.label_files import H36M_SUBJECTS, LABEL_SUFFIXES, label_files, own_split, place_of, split_subset
from tasks.hmr.data.label_files import NOT_ANNOTATIONS as NOT_ANNOTATIONS
from tasks.hmr.data.label_files import SUBSETS as SUBSETS
from tasks.hmr.data.mocap import Mocap, stock_poses
from tasks.hmr.data.records import Person
from tasks.hmr.geometry.activities import Stock
from tasks.hmr.geometry.body import Bodies
from tasks.hmr.geometry.camera import CropConfig
from tasks.vision.files import require_path
from tasks.vision.index import Index, Scan, indexed, watch
from tasks.vision.text import read_json

log = logging.getLogger("quartet")

DataSet = Mocap | Photos
MAX_BACKDROPS = 64  # they stay decoded in each loader process
SMALL_SET = 4000  # photos, up to which all are opened in any case


@dataclass
class ReadOptions:
    """How label files are read."""

    image_dirs: tuple[Path, ...] = ()
    """Folders to look for photos in, before the usual places near each label file."""
    min_keypoints: int = 6
    """People with fewer labelled keypoints, and no 3D labels, are left out of training and scores."""
    focal_length: float | None = None
    """In pixels, for photos whose labels have no camera. Default: the photo's diagonal."""
    frame_stride: int = 1
    """Take every so many frames of Human3.6M's JSON files."""
    max_fit_error: float = 5.0
    """SMPL fits with a larger `fit_err` are ignored."""
    min_score: float = 0.3
    """In `predict`: detections that score less are left out."""
    keypoint_names: tuple[str, ...] = ()
    """The keypoints' names in the files' order, or a known order such as `coco`. Default: found from the data."""
    check_images: bool = added(False, before=True)
    """Open every photo of a large set to index it. By default a sample is, and a bad one is replaced when drawn."""
    wild_shapes: Literal["mask", "zero"] = "mask"
    """What becomes of a fitted shape with a value beyond 3. `zero` is JOTR's: the mean shape is the label."""

    def validate(self) -> None:
        for name, least in (("min_keypoints", 0), ("focal_length", 1), ("frame_stride", 1)):
            if (value := getattr(self, name)) is not None and not least <= value < math.inf:
                raise UserError(f"--read.{name} must be at least {least} and finite, not {value}.")


@dataclass
class Reader:
    """Reads data sets under one set of options."""

    options: ReadOptions
    bodies: Bodies
    crop_size: int
    augment: AugmentConfig | None = None
    crops: CropConfig | None = None
    afresh: bool = False  # trust no stored index: in a large set it can miss a file that was written over
    close_up: int = 0  # the side of the pose finder's crops: a model's `close_up`

    def read(self, source: Path, fits: Path | None = None) -> DataSet:
        """The data set at PATH or PATH:SUBSET."""
        return self._parts(source, fits)["all"]

    def _parts(self, source: Path, fits: Path | None, hold_out: bool = False) -> dict[str, DataSet]:
        """The set under "all", from its index. With `hold_out` also "train" and "val", if it can spare some."""
        path, subset = split_subset(source)
        fits_used = "none" if fits and fits.name == "none" else fits
        surroundings = place_of(require_path(path)), described_above(path)
        settings = [subset, fits_used, hold_out, self.options, _identity(self.bodies), surroundings]
        with indexing.index_name(self.afresh) as name:
            index = indexed(name, path, settings, lambda scan: self._build(scan, source, fits, hold_out))
            parts = {part: self._stored(index, part, subset == "occluded") for part in index.facts["parts"]}
        log.info(f"{source}: {parts['all'].describe()}{index.facts['chosen']}")
        if parts.get("val"):
            log.info(f"{source}: holding out {index.facts['held_out']} for validation")
        elif hold_out:
            log.info(f"{source} is too small to hold any out")
        return parts

    def _stored(self, index: Index, part: str, occluded: bool) -> DataSet:
        if index.facts["is_motion"]:
            clips = indexing.stored_clips(index, part, self.crop_size, occluded)
            clips.close_up = self.close_up
            return clips
        people, census = indexing.stored_people(index, part, self.options.focal_length)
        return Photos(people, self.crop_size, self.augment, self.crops, census, self.close_up)

    def _build(self, scan: Scan, source: Path, fits: Path | None, hold_out: bool) -> indexing.Facts:
        path, subset = split_subset(source)
        files, kind = _files_of(source, fits)
        facts = {"chosen": f", from {files[0].name}{' and others' * (len(files) > 1)}" if path.is_dir() else ""}
        if kind == ".bvh":
            return facts | indexing.index_clips(scan, files, self.bodies.of(), source, hold_out)
        options, lengths = self.options, {file: 1 + file.stat().st_size for file in files if file.exists()}
        opened_per_byte = math.inf if options.check_images else SMALL_SET / max(1, sum(lengths.values()))

        def read(job: list[Path], findings: Findings) -> list[Person]:
            if kind == ".txt":
                people = read_yolo_labels(job, options.image_dirs, findings.skipped, options.keypoint_names)
            else:
                people = self.people_in(job[0], findings.skipped, subset == "crowd", fits)
            return self._usable(people, findings, opened_per_byte * sum(lengths.get(file, 1) for file in job))

        # YOLO has a file for each photo, and only together do they show the order of the keypoints.
        jobs = [files] if kind == ".txt" else [[file] for file in files]
        return facts | indexing.index_people(scan, read, jobs, source, options.min_keypoints, hold_out)

    def _usable(self, people: Sequence[Person], findings: Findings, max_opened: float = math.inf) -> list[Person]:
        fewest, focal, zero = self.options.min_keypoints, self.options.focal_length, self.options.wild_shapes == "zero"
        return usable_people(people, self.bodies, findings, fewest, focal, max_opened, zero_wild_shapes=zero)

    def photos(self, people: Sequence[Person], skipped: Skipped) -> Photos:
        """A set of these people in memory, after checking them and opening each photo."""
        findings = Findings(skipped)
        checked = self._usable(people, findings)
        findings.report(len(checked), self.options.min_keypoints)
        return Photos(checked, self.crop_size, self.augment, self.crops, close_up=self.close_up)

    def people_in(self, file: Path, skipped: Skipped, crowd: bool = False, fits: Path | None = None) -> list[Person]:
        """The people of one label file, not yet checked."""
        find, suffix = coco.ImageFinder(file, self.options.image_dirs), file.suffix.lower()
        names = self.options.keypoint_names
        try:
            if suffix == ".npz":
                return read_archive(file, find, skipped, names)
            if suffix == ".pkl":
                wanted = not crowd or file.stem in coco.CROWD_SEQUENCES
                return read_3dpw_sequence(file, find, self.bodies.of().is_smpl) if wanted else []
            if suffix == ".xml":
                return read_cvat(file, find, skipped, names)
            if suffix != ".json":
                raise UserError(
                    f"{file} is not a label file ({', '.join(LABEL_SUFFIXES)}). For a YOLO data set give its folder. "
                    "Photos suit --mode predict."
                )
            if coco.h36m_subject(file):
                return coco.read_h36m(file, find, skipped, self.options.frame_stride)
            content = read_json(file, shrink=coco.without_outline)
            if is_label_studio(content):
                return read_label_studio(content, find, skipped, names)
            if not isinstance(content, dict) or not {"images", "annotations"} <= set(content):
                raise UserError(f"{file} has no `images` and `annotations`. A detector's output suits --mode predict.")
            people = coco.read_coco(file, content, find, skipped, crowd, names)
            if crowd:
                coco.attach_crowd_detections(people, file)
            if not fits and not any(person.pose_is_truth for person in people):  # a stray fit must not replace truth
                fits = coco.find_fits(file)
            if fits and fits.name != "none":
                coco.attach_fits(people, watch(fits), self.options.max_fit_error)
            return people
        except coco.MALFORMED as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{file} does not have a layout listed in docs/hmr.md: {fault}.") from None

    def read_all(
        self, sources: Sequence[Path], val_paths: Mapping[str, Path], fits: Sequence[Path] = ()
    ) -> tuple[list[DataSet], dict[str, DataSet]]:
        """The training sets, and the validation sets by name: those given, or else one from each source."""
        train_sets, val_sets = [], {name: self.read(own_split(path, "val")) for name, path in val_paths.items()}
        for number, (source, fit) in enumerate(zip_longest(sources, fits), start=1):
            if val_paths:
                train, val = self.read(own_split(source, "train"), fit), None
            else:
                train, val = self.read_with_validation(source, fit)
            train_sets.append(train)
            if val is not None:
                name = "val" if len(sources) == 1 else re.sub(r"\W", "_", source.stem)
                val_sets[f"{name}_{number}" if name in val_sets else name] = val
        return train_sets, val_sets

    def read_with_validation(self, source: Path, fits: Path | None = None) -> tuple[DataSet, DataSet | None]:
        """Training data, and its own validation split or else a part of it that is held out, if it can spare one."""
        if own_split(source, "val") != source:
            log.info(f"{source}: validating on its own split")
            return self.read(Path(f"{source}:train"), fits), self.read(Path(f"{source}:val"))
        parts = self._parts(source, fits, hold_out=True)
        return parts.get("train", parts["all"]), parts.get("val")


def _files_of(source: Path, fits: Path | None) -> tuple[list[Path], str]:
    """The label files of PATH or PATH:SUBSET, and their kind. Refuses a subset or fits that the kind does not have."""
    path, subset = split_subset(source)
    files = label_files(path, subset)
    if not files or (path.is_file() and subset in H36M_SUBJECTS):
        raise UserError(f"{path} has no {subset} split. Leave out :{subset}, or name the files themselves.")
    kind = "Human3.6M" if coco.h36m_subject(files[0]) else files[0].suffix.lower()
    if subset == "crowd" and kind in (".bvh", ".npz", "Human3.6M"):
        raise UserError(f"{source}: only 3DPW's JSON and sequence files have a :crowd part.")
    if fits and fits.name != "none" and kind != ".json":
        raise UserError(f"--fits only adds to COCO-style JSON, not to {kind} files. Give `none` for {source}.")
    if subset == "occluded" and kind != ".bvh":
        raise UserError(f"{source}: only BVH clips can be rendered :occluded. For 3DPW give 3DPW_oc.json.")
    return files, kind


def _identity(bodies: Bodies) -> list[Any]:
    """What tells these bodies from others, under which the labels would be read or checked differently."""
    checksums = {name: zlib.crc32(array.cpu().numpy().tobytes()) for name, array in bodies.named_buffers()}
    return [checksums, bodies.of().name, bodies.of().is_smpl]


def mix_weights(sources: Sequence[DataSet], share_2d: float) -> list[float]:
    """The sets with only 2D labels get `share_2d` of the samples, and the others the rest, each by its size."""
    sizes = {kind: sum(len(data) for data in sources if data.has_3d == kind) for kind in (False, True)}
    shares = {False: share_2d, True: 1 - share_2d} if all(sizes.values()) else dict.fromkeys(sizes, 1.0)
    return [shares[data.has_3d] * len(data) / sizes[data.has_3d] for data in sources]


def with_depth(
    sources: list[DataSet], weights: list[float], share_2d: float, stock: Stock
) -> tuple[list[DataSet], list[float]]:
    """The sets and their shares, with rendered poses if none has 3D labels: 2D ones alone teach flat bodies."""
    if not sources or any(data.has_3d or data.has_fits for data in sources):
        return sources, weights
    log.info("The data has no 3D labels, so rendered poses join it. --generated_poses 0 trains without them.")
    shares = [share_2d * weight / (sum(weights) or 1) for weight in weights]
    return [*sources, Mocap([stock_poses(stock)], sources[0].size)], [*shares, 1 - share_2d]


def vary_scenes(train_sets: Sequence[DataSet], generated_share: float, stock: Stock = "everyday") -> None:
    """Let the rendered sets mix in generated poses, and cut their backdrops from some of the training photos."""
    sets = [data for data in train_sets if isinstance(data, Photos)]
    stride = 1 + sum(data.census.photos for data in sets) // MAX_BACKDROPS
    backdrops, earlier = [], 0
    for photos in sets:  # every so many photos, counted on from one set to the next
        backdrops += [photos.photo(number) for number in range(-earlier % stride, photos.census.photos, stride)]
        earlier += photos.census.photos
    for data in train_sets:
        if isinstance(data, Mocap):
            data.generated_share, data.backdrops, data.stock = generated_share, backdrops, stock
