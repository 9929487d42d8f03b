"""What the pose finder learns from: a fixed, bounded number of close-ups, of photos and of rendered people."""

import copy
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from common import UserError, spread
from tasks.hmr.data.dataset import AugmentConfig, Photos
from tasks.hmr.data.mocap import Mocap
from tasks.hmr.data.prepare import prepare
from tasks.hmr.data.samples import Sample, collate
from tasks.hmr.geometry.body import Bodies
from tasks.hmr.geometry.joints import COCO, GUIDE

PHOTO_SHARE = 0.6  # of the close-ups, at most, if there are people to render
CROPS_OF_A_PERSON = 12  # more teach nothing new
AUGMENT = AugmentConfig(scale=0.12, rotation=18.0, box_noise=0.04)
TURNED = 0.08  # share of the photos' close-ups that are put on their side or head
HELD_OUT = 4  # every so many photos are kept from the head on which the confidences are calibrated
SURVEYED = 2000  # people of a set who show which keypoints it labels
AT_ONCE, PROBED = 16, 64
SEED = 2024  # not the run's, so that runs of any seed share the features


class CloseUps:
    """The photos' people come first, and rendered ones fill up to `count`."""

    def __init__(self, sets: Sequence[Photos | Mocap], count: int, size: int, bodies: Bodies) -> None:
        self.bodies = bodies
        photos = [_resized(data, size) for data in sets if isinstance(data, Photos) and data.has("keypoints")]
        motion = [_resized(data, size) for data in sets if isinstance(data, Mocap)]
        self.picks = _even_picks(photos, round(PHOTO_SHARE * count) if motion else count)
        self.photo_count = len(self.picks)
        self.picks += _even_picks(motion, count - self.photo_count)
        self._labelled = {id(data): _ever_labelled(data) for data in (*photos, *motion)}

    def __len__(self) -> int:
        return len(self.picks)

    def identity(self) -> list[Any]:
        """What tells these close-ups from others, short of cutting them all out."""
        checksum, files = 0, set()
        for data, index in self.picks:
            if isinstance(data, Photos):
                person = data.records[index]
                arrays = [person.box, person.keypoints, person.intrinsics]
                files.add(person.image)
            else:
                arrays = [data.poses[index]]
                files.update(data.backdrops)
            checksum = zlib.crc32(b"".join(array.tobytes() for array in arrays if array is not None), checksum)
        stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files) if file.exists()]
        # Some samples of either kind stand for the options. They are not rendered: a GPU's last bits vary.
        for number in spread(range(len(self)), PROBED):
            with suppress(UserError):
                sample = self._sample(number)
                for array in (sample["image"], sample["keypoints"], *sample.get("scene", {}).values()):
                    checksum = zlib.crc32(np.asarray(array).tobytes(), checksum)
        return [len(self), checksum, stamps, self.bodies.of().fingerprint]

    def batches(self) -> Iterator[dict[str, Tensor]]:
        """A few at a time, less those of damaged photos, which the run names when it draws them.

        image       (B, 3, S, S) in 0..1
        box         (B, 2) in crop units
        keypoints   (B, 17, 3): x, y, 1 if labelled
        counts      (B, 17): whether the keypoint is labelled, or would be if it were in view
        is_photo, held_out   (B,)
        """
        batches = (self._batch(range(len(self))[start : start + AT_ONCE]) for start in range(0, len(self), AT_ONCE))
        return filter(None, batches)

    def _batch(self, numbers: range) -> dict[str, Tensor]:
        samples = []
        for number in numbers:
            with suppress(UserError):
                samples.append(self._sample(number))
        if not samples:
            return {}
        loaded = send_to_device(collate(samples), self.bodies.of().template.device)
        batch = prepare(loaded, self.bodies, "labels")
        image, box, keypoints = batch["image"], batch["box"], batch["guide"]
        for row, sample in enumerate(samples):
            for _ in range(sample["quarter_turns"]):
                x, y, labelled = keypoints[row].unbind(-1)
                keypoints[row] = torch.stack([y, -x, labelled], -1)
                image[row], box[row] = image[row].rot90(1, (1, 2)), box[row].flip(0)
        own = {key: loaded[key] for key in ("counts", "is_photo", "held_out")}
        return {"image": image, "box": box, "keypoints": keypoints, **own}

    def _sample(self, number: int) -> Sample:
        (data, index), rng = self.picks[number], np.random.default_rng([SEED, number])
        sample, is_photo = data.sample(index, rng), isinstance(data, Photos)
        sample["detected"][:] = 0  # or it would stand in for missing labels
        group = number
        if isinstance(data, Photos):  # a video's frames are so alike that they are held out together
            sequence = data.records[index].group
            group = zlib.crc32(sequence.encode()) if sequence else data.census.photo_of[index]
        return sample | {
            "counts": self._labelled[id(data)] & (not is_photo or bool(sample["guide"].any())),
            "is_photo": is_photo,
            "held_out": group % HELD_OUT == HELD_OUT - 1,
            "quarter_turns": rng.integers(1, 4) if is_photo and rng.random() < TURNED else 0,
        }


def _resized(data: Any, size: int) -> Any:
    data = copy.copy(data)
    data.size = size
    if isinstance(data, Photos):
        data.augment = AUGMENT
    return data


def _even_picks(sets: Sequence[Any], count: int) -> list[tuple[Any, int]]:
    """Up to `count` (set, index) pairs. The sets share them equally, as far as the small ones reach."""
    picks: list[tuple[Any, int]] = []
    for done, data in enumerate(sorted(sets, key=len)):
        places = spread(range(CROPS_OF_A_PERSON * len(data)), (count - len(picks)) // (len(sets) - done))
        picks += [(data, place // CROPS_OF_A_PERSON) for place in places]
    return picks


def _ever_labelled(data: Photos | Mocap) -> np.ndarray:
    """(17,). CrowdPose labels no faces, which does not mean that its people have none."""
    if isinstance(data, Mocap):
        return np.ones(len(COCO), bool)
    keypoints, _ = data.column("keypoints", 1 + len(data) // SURVEYED)
    return keypoints[:, GUIDE, 2].max(0) > 0
