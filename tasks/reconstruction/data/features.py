"""Feature targets: frozen descriptions of each pixel that tell a head from a tail, reduced by PCA and cached."""

import hashlib
import json
import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import get_worker_info
from tqdm import tqdm

from common import UserError, cached_folder, heartbeat
from common.cache import writing
from tasks.reconstruction.data.extractors import FROM_FILES as FROM_FILES
from tasks.reconstruction.data.extractors import MAP_SIZE, Extractor
from tasks.reconstruction.data.extractors import choose_kind as choose_kind
from tasks.reconstruction.data.records import Box, Frame, main_object, read_mask
from tasks.reconstruction.data.sequences import Frames
from tasks.reconstruction.data.slots import read_slot, write_slot

log = logging.getLogger("quartet")

CACHE_VERSION = 3  # raise it when a reader gives other values for the same files
CHANNELS = 16  # at most
PCA_FRAMES = 48
DESCRIBED_FRAMES = 16  # that the bank is asked with
FILLED = 0.9  # the share of a cell from which its features are the animal's alone
RIDGE = 1e-4  # of the guess at the mask
GUESS_ROUNDS = 3  # each looks more closely
FEW_FRAMES = 512  # whose targets take seconds without a network, so that a fault in them is found before step 1
PROBED_FRAMES = 64  # by which a start tells that the targets are there
ALONG, ACROSS, ACROSS_RESNET = 3.0, 0.3, 0.15  # the mean squares that make a `distance` of 1
REACHED = 0.9  # the share of the training frames that lie within a space's `reach`


@dataclass
class FeatureSpace:
    """An extractor with the PCA of its features on the training animals. It is saved with the model."""

    extractor: Extractor
    mean: Tensor  # [C]
    basis: Tensor  # [channels, C], scaled so that the targets' mean square is 1
    foreground: Tensor  # [C + 1], a linear guess at the mask, for frames that have none
    reach: float = 0.0  # the `distance` of most training frames; 0 in weights that do not have it

    @classmethod
    def fit(cls, extractor: Extractor, frames: Sequence[Frame]) -> "FeatureSpace":
        frames = [frame for frame in evenly(frames, PCA_FRAMES) if _decodes(frame)] or frames[:1]

        def write(folder: Path) -> None:
            maps = [extractor(frame) for frame in _progress(frames)]
            points = torch.cat([raw.flatten(1).T for raw in maps])
            inside, known = torch.cat([_small_masks(frame) for frame in frames], 1)
            animal = points[inside >= FILLED * inside.max()].double()
            variances, axes = torch.linalg.eigh(animal.T.cov(correction=0))
            basis = axes.flip(1)[:, :CHANNELS].T / (variances[-CHANNELS:].mean() + 1e-8).sqrt()
            rows = (F.pad(points, (0, 1), value=1) * known[:, None]).double()
            ridge = RIDGE * len(rows) * torch.eye(rows.shape[1])
            foreground = torch.linalg.solve(rows.T @ rows + ridge, rows.T @ inside.double())
            space = cls(extractor, animal.mean(0).float(), basis.float(), foreground.float())
            distances = [space.distance(mean_on_animal(*pair)) for pair in zip(maps, frames, strict=True)]
            space.reach = round(float(np.quantile(distances, REACHED, method="higher")), 4)
            (folder / "space.json").write_text(json.dumps(space.to_json()))

        stamps = [(_inputs_checksum(frame), frame.image.stat().st_mtime_ns) for frame in frames]
        name = _digest(extractor.settings, extractor.weights_stamp(), stamps, REACHED)
        folder = cached_folder(f"reconstruction/pca-{name}", write)
        saved = json.loads((folder / "space.json").read_text())
        return replace(cls.from_json(saved, extractor.device), extractor=extractor)  # which may hold its network by now

    def to_json(self) -> dict[str, Any]:
        tensors = {name: getattr(self, name).tolist() for name in ("mean", "basis", "foreground")}
        return {"extractor": self.extractor.settings, **tensors} | ({"reach": self.reach} if self.reach else {})

    @classmethod
    def from_json(cls, saved: dict[str, Any], device: str) -> "FeatureSpace":
        mean, basis, foreground = (torch.tensor(saved[name]) for name in ("mean", "basis", "foreground"))
        return cls(Extractor(**saved["extractor"], device=device), mean, basis, foreground, saved.get("reach", 0.0))

    def __len__(self) -> int:
        return len(self.basis)

    def distance(self, feature: Tensor) -> float:
        """How far an animal's mean raw feature [C] is from the training animals'. Theirs is usually below 1.

        The PCA's axes hold the differences among those animals and their parts. So their means lie near its centre
        along the axes, and hardly away from it across them.
        """
        offset = feature - self.mean
        along = (self.basis @ offset).square().mean()
        across = (offset * self.basis[0].norm()).square().sum() / len(self) - along  # all axes have the same length
        limit = ACROSS_RESNET if self.extractor.kind == "resnet" else ACROSS
        return float(torch.maximum(along / ALONG, across / limit).sqrt())

    def describe(self, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        """The frame's targets, float16 [channels, MAP_SIZE, MAP_SIZE], and their mean and spread on the animal."""
        raw = self.extractor(frame)
        if len(raw) != len(self.mean):
            raise UserError(f"{frame.features} has {len(raw)} channels, but others have {len(self.mean)}.")
        target = (raw.flatten(1).T - self.mean) @ self.basis.T
        weights = _cell_weights(frame)
        mean = weights @ target
        descriptor = torch.cat([mean, (weights @ (target - mean).square()).sqrt() / 2])
        return target.T.view(-1, MAP_SIZE, MAP_SIZE).numpy().astype(np.float16), descriptor.numpy()

    def guess_mask(self, frame: Frame) -> np.ndarray:
        """The pixels [H, W] whose features are most like the training animals'."""
        height, width = frame.size()
        mask = np.ones((height, width), bool)
        for _ in range(GUESS_ROUNDS):
            box = Box.around(mask)
            features = self.extractor(replace(frame, box=box)).permute(1, 2, 0)
            scores = features @ self.foreground[:-1] + self.foreground[-1]
            in_box = Image.fromarray(scores.numpy()).resize((box.side, box.side), Image.Resampling.BILINEAR)
            in_frame = np.array(in_box.crop((-box.left, -box.top, width - box.left, height - box.top)))
            if in_frame.max() <= 0:
                break
            mask = main_object(in_frame > min(0.5, in_frame.max() / 2))
        return mask

    def cache(self, frames: Sequence[Frame]) -> "FeatureStore":
        """The frames' targets. The cache's name covers the PCA, so two are never mixed.

        A network's are computed now, on its device, which loader workers cannot use. Others can wait until they are
        drawn.
        """
        self.extractor.require_files(frames)
        loose = [] if isinstance(frames, Frames) else [frame for frame in frames if frame.slot is None]
        name = _digest(self.to_json(), [str(frame.image) for frame in loose])

        def write(folder: Path) -> None:
            (folder / "space.json").write_text(json.dumps(self.to_json()))

        folder = cached_folder(f"reconstruction/features-{name}", write)
        store = FeatureStore(folder, {frame.image: row for row, frame in enumerate(loose)}, self)
        # Torch's resizing of three channels rounds by the number of threads, which is another in a worker.
        by_threads = self.extractor.kind in FROM_FILES and len(self.mean) == 3
        if self.extractor.uses_network or by_threads or len(frames) <= FEW_FRAMES:
            store.fill(frames)
        return store


class FeatureStore:
    """Cached targets. One that is missing, damaged or of files that have since changed is computed when it is needed.

    The frames of an index have a file of their own in `folder`. `rows` numbers the others, by their images.
    """

    def __init__(self, folder: Path, rows: dict[Path, int], space: FeatureSpace | None = None) -> None:
        self.folder, self.rows = folder, rows
        self.space = space or FeatureSpace.from_json(json.loads((folder / "space.json").read_text()), "cpu")
        channels = len(self.space)
        self.record = np.dtype([("map", "f2", (channels, MAP_SIZE, MAP_SIZE)), ("descriptor", "f4", (2 * channels,))])

    def map(self, frame: Frame) -> np.ndarray:
        """float32 [channels, MAP_SIZE, MAP_SIZE]."""
        return self._targets(frame)["map"].astype(np.float32)

    def descriptors(self, frames: Sequence[Frame], count: int = DESCRIBED_FRAMES) -> np.ndarray:
        """What the bank is asked with: the mean and spread of the animal's features in `count` of the frames."""
        found, faults = [], []
        for frame in evenly(frames, count):
            try:
                found.append(self._targets(frame)["descriptor"])
            except UserError as error:  # it is named when it is drawn
                faults.append(error)
        if faults and not found:
            raise faults[0]
        return np.stack(found)

    def fill(self, frames: Sequence[Frame]) -> None:
        """Compute what is missing, in one process. It goes in order, so the last frame tells if it was interrupted."""

        def lacks(frame: Frame) -> bool:
            return self._stored(frame) is None and _decodes(frame)

        probed = evenly(frames, PROBED_FRAMES)
        if not any(map(lacks, probed)):
            return
        with writing(self.folder):
            if any(map(lacks, probed)):
                log.info(f"Computing the feature targets of {len(frames)} frames into {self.folder} (once)")
                for frame in filter(lacks, _progress(frames)):
                    self._keep(frame, self._computed(frame))

    def _targets(self, frame: Frame) -> Any:
        content = self._stored(frame)
        if content is None:
            content = self._computed(frame)
            with suppress(OSError):  # a full cache only costs time
                self._keep(frame, content)
        return np.frombuffer(content, self.record)[0]

    def _place(self, frame: Frame) -> tuple[Path, int]:
        name, slot = frame.slot or ("frames", self.rows[frame.image])
        return self.folder / f"{name}.targets", slot

    def _stored(self, frame: Frame) -> bytes | None:
        return read_slot(*self._place(frame), self.record.itemsize, _inputs_checksum(frame))

    def _keep(self, frame: Frame, content: bytes) -> None:
        write_slot(*self._place(frame), content, _inputs_checksum(frame))

    def _computed(self, frame: Frame) -> bytes:
        in_worker = get_worker_info() is not None and self.space.extractor.device != "cpu"
        space = self._space_on_cpu if in_worker else self.space
        return b"".join(array.tobytes() for array in space.describe(frame))

    @cached_property
    def _space_on_cpu(self) -> FeatureSpace:
        return replace(self.space, extractor=replace(self.space.extractor, device="cpu", network=None))


@dataclass
class LiveFeatures:
    """What a `FeatureStore` gives, computed each time, for prediction: it sees a frame once and writes no cache."""

    space: FeatureSpace

    def map(self, frame: Frame) -> np.ndarray:
        return self.space.describe(frame)[0].astype(np.float32)

    def descriptors(self, frames: Sequence[Frame], count: int = DESCRIBED_FRAMES) -> np.ndarray:
        return np.stack([self.space.describe(frame)[1] for frame in evenly(frames, count)])


def evenly(frames: Sequence[Frame], count: int) -> list[Frame]:
    """At most `count` frames, from the sequence's first to its last."""
    return [frames[i] for i in np.linspace(0, len(frames) - 1, min(count, len(frames))).round().astype(int)]


def _decodes(frame: Frame) -> bool:
    """The index of a large set may hold a damaged image. It is named when it is drawn."""
    with suppress(UserError):
        frame.require_image()
        return True
    return False


def mean_on_animal(raw: Tensor, frame: Frame) -> Tensor:
    """[C] of a frame's raw features [C, MAP_SIZE, MAP_SIZE]."""
    return raw.flatten(1) @ _cell_weights(frame)


def _cell_weights(frame: Frame) -> Tensor:
    return F.normalize(_small_masks(frame)[0] ** 4, p=1, dim=0)  # so that cells on the outline hardly count


def _small_masks(frame: Frame) -> Tensor:
    """[2, MAP_SIZE^2]: the share of each cell that is the animal, and that is labelled."""
    return torch.from_numpy(frame.box.cut_channels(np.stack(read_mask(frame)[:2]), MAP_SIZE)).flatten(1)


def _inputs_checksum(frame: Frame) -> int:
    """Of all that the frame's targets are made from, by content, so that the files may move or be copied."""
    checksum = zlib.crc32(repr((frame.object_id, frame.box, frame.pet_trimap)).encode())
    for path in filter(None, (frame.image, frame.mask, frame.bounds, frame.features, frame.clusters)):
        with suppress(OSError):  # its reader says what is wrong
            checksum = zlib.crc32(path.read_bytes(), checksum)
    return checksum


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps([CACHE_VERSION, *values]).encode()).hexdigest()[:20]


def _progress(frames: Sequence[Frame]) -> Iterator[Frame]:
    for frame in tqdm(frames, "features", leave=False, disable=None, delay=2):
        heartbeat()
        yield frame
