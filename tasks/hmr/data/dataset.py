"""People in photos as a data set: each sample is a crop around one of them, with their labels carried along."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from common import UserError
from tasks.hmr.data.boxes import in_photo_of_size
from tasks.hmr.data.census import TRAITS, Census, census_columns, take_census
from tasks.hmr.data.columns import values_of
from tasks.hmr.data.random_draws import evaluation_rng
from tasks.hmr.data.records import Person
from tasks.hmr.data.samples import Sample, blank_sample
from tasks.hmr.geometry.body import GENDERS
from tasks.hmr.geometry.camera import CropConfig, warp
from tasks.hmr.geometry.joints import GUIDE, JOINTS, MIRRORED, SKELETON
from tasks.hmr.geometry.poses import mirror_rotations
from tasks.vision.images import image_size, read_image
from tasks.vision.rotations import axis_angle_to_matrix

# A fit to keypoints cannot know how hands and feet are turned.
WELL_FITTED = np.array([not name.endswith(("ankle", "foot", "wrist", "hand")) for name in SKELETON], np.float32)
CACHED_PIXELS = 600_000  # photos up to this size stay decoded, 256 at most
ROTATED = 0.6  # share of the training crops
MAX_BOX_NOISE = 0.3  # as a share of the box's size
MIN_OVERLAP = 0.1  # the IoU from which a detector may confuse two people
COLUMN_SHAPES = {"pose": (len(SKELETON), 3), "keypoints": (len(JOINTS), 3), "box": (4,)}


@dataclass
class AugmentConfig:
    """Changes to the crops of training photos."""

    scale: float = 0.08
    """Deviation of the zoom, which is cut off at one deviation."""
    rotation: float = 12.0
    """Deviation of the in-plane rotation in degrees, for 60% of the crops."""
    box_noise: float = 0.03
    """Deviation of each edge of the box, as a share of its size."""
    mirror: float = 0.5
    """Share of the crops that are mirrored."""
    colour: float = 0.25
    """Each colour channel is scaled by up to this much."""

    def validate(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < np.inf:
                raise UserError(f"--augment.{name} must be at least 0 and finite, not {value}.")
        if self.scale >= 1:
            raise UserError("--augment.scale must be below 1.")


class Photos:
    """Crops of checked people (see `checks.check_people`), with their labels carried along."""

    def __init__(
        self,
        people: Sequence[Person],
        size: int,
        augment: AugmentConfig | None = None,
        crops: CropConfig | None = None,
        census: Census | None = None,
        close_up: int = 0,
    ) -> None:
        """People from an index come with their `census`, and each is read only when it is asked for."""
        self.close_up = close_up  # the side of the pose finder's crops, which plain samples then have too
        self._counted = people  # whom the census is of
        if census is None:
            self._counted, self.people = list(people), list(people)
        self.size, self.augment, self.crops = size, augment or AugmentConfig(), crops or CropConfig()
        self.census = census or take_census(census_columns(people))
        self.has_fits, self.has_3d, self.genders = self.census.has_fits, self.census.has_3d, self.census.genders

    @cached_property
    def people(self) -> list[Person]:
        """A list that may be changed, and that the samples then come from. It reads all of an index into memory."""
        return list(self._counted)

    @property
    def records(self) -> Sequence[Person]:
        """The same people, to look at. They stay in their index unless `people` has been asked for."""
        return vars(self).get("people", self._counted)

    def __len__(self) -> int:
        return len(self.records)

    def files(self, index: int) -> list[Path]:
        return [self.records[index].image]

    def has(self, label: str) -> bool:
        """Whether anyone has `keypoints`, `detected`, `joints`, a `pose` or `betas`."""
        return label in self.census.counts or (label == "detected" and "missed" in self.census.counts)

    def column(self, label: str, stride: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The `pose`, `keypoints` or `box` of every so many people, with zeros for none, and who has one."""
        values, blank = values_of(self.records[::stride], label), np.zeros(COLUMN_SHAPES[label], np.float32)
        present = np.array([value is not None for value in values], bool)
        return np.array([blank if value is None else value for value in values]), present

    def photo(self, number: int) -> Path:
        """One of the `census.photos` photos, which are numbered as they first appear."""
        return self._counted[self.census.in_photo(number)[0]].image

    @cached_property
    def in_image(self) -> dict[Path, list[Person]]:
        """Each photo's people. This reads all of them into memory, which `photo` and `census` do not."""
        found = defaultdict(list)
        for person in self.people:
            found[person.image].append(person)
        return found

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        """An augmented crop, or without `rng` a plain one that is always the same."""
        person = self.records[index]
        if person.presumed:
            person = in_photo_of_size(person, image_size(person.image))
        if person.box is None:
            raise UserError(f"The box of person {person.id} lies outside {person.image}. Was the photo resized?")
        assert person.intrinsics is not None
        generator = rng or evaluation_rng(index)
        sample = blank_sample(index, self.size, generator)
        box, zoom, roll, mirror = person.box, 1.0, 0.0, False
        if rng is not None:
            augment = self.augment
            start, end = rng.normal(0, augment.box_noise, (2, 2)).clip(-MAX_BOX_NOISE, MAX_BOX_NOISE) * box[2:]
            box = box + np.concatenate([start, end - start])
            zoom = 1 / (1 + augment.scale * np.clip(rng.normal(), -1, 1))
            roll = np.radians(augment.rotation) * np.clip(rng.normal(), -2, 2) * (rng.random() < ROTATED)
            mirror = rng.random() < augment.mirror
            sample["gain"][:] = rng.uniform(1 - augment.colour, 1 + augment.colour, 3)
        crop = self.crops.around(box, person.intrinsics, zoom, roll, mirror, person.detected, person.size, rng)

        def in_crop(keypoints: np.ndarray) -> np.ndarray:
            moved = np.column_stack([warp(crop.crop_from_image, keypoints[:, :2]), keypoints[:, 2]])
            moved = np.where(keypoints[:, 2:] > 0, moved, 0).astype(np.float32)
            return moved[MIRRORED] if mirror else moved

        sample["image_from_crop"][:] = np.linalg.inv(crop.crop_from_image)
        sample["camera_from_crop"][:] = crop.crop_from_camera.T
        sample["image_box"][:] = person.box
        sample["box"][:] = crop.box
        sample["focal"] = np.float32(crop.focal)
        sample["lens"][:] = crop.lens
        sample["image"] = _cut_out(person, sample["image_from_crop"], self.size)
        if self.close_up and rng is None:
            sample["close_up"] = _cut_out(person, sample["image_from_crop"], self.close_up)
        if person.keypoints is not None:
            sample["keypoints"] = in_crop(person.keypoints)
            sample["guide"] = sample["keypoints"][GUIDE]
        if person.detected is not None:
            sample["detected"], sample["has_detector"] = in_crop(person.detected)[GUIDE], True
            if person.scores is not None:
                sample["detected"][:, 2] *= (person.scores[MIRRORED] if mirror else person.scores)[GUIDE]
        if neighbours := self._neighbours(index, person):
            sample["neighbour"] = in_crop(neighbours[generator.integers(len(neighbours))])[GUIDE]
        if person.joints is not None:
            sample["joints"][:] = person.joints[MIRRORED] if mirror else person.joints
            sample["joints"][:, :3] @= crop.crop_from_camera.T.astype(np.float32)
        if person.pose is not None:
            rotations = axis_angle_to_matrix(torch.from_numpy(person.pose)).numpy()
            turn = crop.crop_from_camera * ([-1, 1, 1] if mirror else 1)  # the reflection goes into the pose
            sample["rotations"][:] = mirror_rotations(rotations) if mirror else rotations
            sample["rotations"][0] = turn @ sample["rotations"][0]
            sample["pose_mask"][:] = 1 if person.pose_is_truth else WELL_FITTED
            sample["pose_is_truth"], sample["gender"] = person.pose_is_truth, GENDERS.index(person.gender)
        if person.betas is not None:
            sample["betas"][:], sample["has_shape"] = person.betas, person.gender == "neutral"
        return sample

    def _neighbours(self, index: int, person: Person) -> list[np.ndarray]:
        """The keypoints of those whose boxes overlap this person's enough to confuse a detector."""
        if self.records is self._counted:
            mates = [self.records[mate] for mate in self.census.in_photo(self.census.photo_of[index]) if mate != index]
        else:  # the list may have changed since the census
            mates = [mate for mate in self.in_image[person.image] if mate is not self.people[index]]
        others = (in_photo_of_size(mate, person.size) for mate in mates)
        return [
            other.keypoints for other in others if other.keypoints is not None and _iou(person, other) >= MIN_OVERLAP
        ]

    def describe(self) -> str:
        found = "".join(f", {count} {TRAITS[trait]}" for trait, count in self.census.counts.items())
        return f"{len(self)} people in {self.census.photos} photos{found}"


def _iou(first: Person, second: Person) -> float:
    if first.box is None or second.box is None:
        return 0
    (x1, y1, w1, h1), (x2, y2, w2, h2) = first.box.tolist(), second.box.tolist()
    shared = max(0, min(x1 + w1, x2 + w2) - max(x1, x2)) * max(0, min(y1 + h1, y2 + h2) - max(y1, y2))
    return shared / (w1 * h1 + w2 * h2 - shared)


@lru_cache(256)
def reduced_photo(path: Path, factor: int) -> Image.Image:
    """The photo, averaged over blocks of `factor` pixels."""
    return Image.fromarray(read_image(path)).reduce(factor)


def _cut_out(person: Person, image_from_crop: np.ndarray, size: int) -> np.ndarray:
    """uint8 (size, size, 3), black beyond the photo's edge."""
    assert person.box is not None
    factor = max(1, round(person.box[2:].max() / size))  # sampling a far larger photo directly would alias
    if person.pixels is not None:
        photo = Image.fromarray(person.pixels).reduce(factor)
    elif np.prod(person.size) <= CACHED_PIXELS * factor**2:
        photo = reduced_photo(person.image, factor)
    else:
        photo = reduced_photo.__wrapped__(person.image, factor)  # past the cache
    crop_from_pixels = np.array([[2 / size, 0, -1], [0, 2 / size, -1], [0, 0, 1]])
    homography = np.diag([1, 1, factor]) @ image_from_crop @ crop_from_pixels
    coefficients = (homography / homography[2, 2]).ravel()[:8].tolist()
    return np.asarray(
        photo.transform((size, size), Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR)
    )
