"""Linking the boxes that a detector finds in a video's frames into a track for each person.

A box joins the track that explains it best: by where the person was heading, by their size, and by their colours.
Distances are in units of the person's own size and times in seconds, so neither resolution nor frame rate matters.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from tasks.hmr.predict.optional import scipy_module

# Each is a deviation: how far a person's next box may be expected to lie from its forecast.
PLACE_NOISE = 0.08  # sizes
SWERVE, UNKNOWN_SPEED = 0.5, 1.5  # sizes a second, for a person whose velocity is known, and for a new one
STAYING = 2.5  # deviations that it counts to stay put in the picture instead, as one does whom the camera follows
SIZE_NOISE, GROWTH = 0.15, 0.3  # of the size's logarithm, and of its change in a second
LOOK_NOISE, SHARED_NOISE = 0.15, 0.15  # of the distance between two looks, and more for a box within another
NO_MATCH = 11.0  # the cost above which a box is someone else

VELOCITY_SECONDS, LOOK_SECONDS = 0.4, 1.5  # how long a track remembers
LEVELS = 5  # of each colour channel in a look
SHARED = 0.4  # the share of a box that a neighbour's must cover to hide the person, or to taint their look
MIN_SIGHTINGS = 3  # a track with fewer is a flicker of the detector
BRIEF_MISS = 0.5  # seconds between two sightings. A shorter miss with nobody in front is the detector's fault.


@dataclass(eq=False)
class Track:
    """The frames in which a detector found one person."""

    look: np.ndarray
    frames: list[int] = field(default_factory=list)
    boxes: list[np.ndarray] = field(default_factory=list)  # x, y, width, height
    scores: list[float] = field(default_factory=list)
    occlusions: list[range] = field(default_factory=list)  # the frames between two sightings, where they were hidden
    missed: bool = False  # since the last box
    covered: bool = False  # whether someone else has been in their place since then
    time: float = 0.0  # of the last box
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(2))  # pixels a second
    drift: np.ndarray = field(default_factory=lambda: np.zeros(2))  # pixels of the camera's pan since the last box

    @property
    def size(self) -> float:
        """The usual longer side of the box."""
        return float(np.median([box[2:].max() for box in self.boxes]))

    def forecast(self, time: float) -> np.ndarray:
        return self.boxes[-1] + np.append(self.drift + self.velocity * (time - self.time), [0, 0])

    def costs(self, time: float, boxes: np.ndarray, looks: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """The negative log-likelihood of each box being this person. `shared` is how much of it lies in another."""
        waited, expected = time - self.time, self.forecast(time)
        size, sizes = expected[2:].max(), boxes[:, 2:].max(1)
        spread = PLACE_NOISE + waited * (SWERVE if len(self.frames) > 1 else UNKNOWN_SPEED)
        places = _centre(np.array([expected, self.boxes[-1]]))[:, None]
        moved_on, stayed = np.linalg.norm(_centre(boxes) - places, axis=-1) / np.maximum(size, sizes) / spread
        errors = (
            np.minimum(moved_on, np.hypot(stayed, STAYING)),
            np.log(sizes / size) / (SIZE_NOISE + waited * GROWTH),
            np.linalg.norm(looks - self.look, axis=1) / (LOOK_NOISE + shared * SHARED_NOISE),
        )
        # The logarithm makes a vague forecast lose to a sharp one that fits as well.
        return np.square(errors).sum(0) / 2 + np.log(spread / PLACE_NOISE)

    def extend(self, frame: int, time: float, box: np.ndarray, score: float, look: np.ndarray | None) -> None:
        if self.frames:
            waited = time - self.time
            if self.covered or (self.missed and waited > BRIEF_MISS):
                self.occlusions.append(range(self.frames[-1] + 1, frame))
            velocity = (_centre(box) - _centre(self.boxes[-1]) - self.drift) / waited
            share = max(1 - np.exp(-waited / VELOCITY_SECONDS), 1 / len(self.frames))
            self.velocity = self.velocity + share * (velocity - self.velocity)
            if look is not None:
                share = max(1 - np.exp(-waited / LOOK_SECONDS), 1 / (len(self.frames) + 1))
                self.look = self.look + share * (look - self.look)
        self.frames.append(frame)
        self.boxes.append(box)
        self.scores.append(score)
        self.time, self.drift, self.missed, self.covered = time, np.zeros(2), False, False


class Tracker:
    """The tracks of one shot. Give `update` its frames in order; they need not be neighbours."""

    def __init__(self, max_gap: float) -> None:
        """A person who is missed for more than `max_gap` seconds comes back as someone new."""
        self.assign = scipy_module("optimize").linear_sum_assignment
        self.max_gap = max_gap
        self.tracks: list[Track] = []
        self.live: list[Track] = []
        self.updates, self.time = 0, 0.0

    def update(self, frame: int, time: float, pixels: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> None:
        boxes = np.asarray(boxes, float).reshape(-1, 4)
        self.live = [track for track in self.live if self.time - track.time <= self.max_gap]
        for track in self.live:
            track.missed = track.time < self.time
        self.updates, self.time = self.updates + 1, time
        if not len(boxes):
            return
        looks = looks_of(pixels, boxes)
        shared = np.array([np.delete(covered_shares(box, boxes), own).max(initial=0) for own, box in enumerate(boxes)])
        pan = self._pan(boxes, looks, shared)
        for track in self.live:
            track.drift += pan
        costs = np.array([track.costs(time, boxes, looks, shared) for track in self.live]).reshape(-1, len(boxes))
        pairs = zip(*self.assign(costs.clip(max=NO_MATCH)), strict=True)
        owners = {column: self.live[row] for row, column in pairs if costs[row, column] < NO_MATCH}
        for track in set(self.live) - set(owners.values()):
            track.covered |= covered_shares(track.forecast(time), boxes).max() > SHARED
        for column, box in enumerate(boxes):
            if column not in owners:
                owners[column] = Track(looks[column])
                self.tracks.append(owners[column])
                self.live.append(owners[column])
            look = looks[column] if shared[column] <= SHARED else None
            owners[column].extend(frame, time, box, float(scores[column]), look)

    def _pan(self, boxes: np.ndarray, looks: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """The shift in pixels that several people have in common. Each proposes the way to the box most like them."""
        voters = [track for track in self.live if not track.missed]
        shifts = [np.zeros(2)]
        for track in voters:
            shifts.append(_centre(boxes[np.argmax(looks @ track.look)]) - _centre(track.forecast(self.time)))
        totals = np.full(len(shifts), NO_MATCH)  # a pan must explain more than one person
        totals[0] = 0
        for number, shift in enumerate(shifts):
            steadied = boxes - np.append(shift, [0, 0])
            totals[number] += sum(
                track.costs(self.time, steadied, looks, shared).min(initial=NO_MATCH) for track in voters
            )
        return shifts[totals.argmin()]

    def lasting(self) -> list[Track]:
        """The tracks less the flickers, in the order in which they begin."""
        return [track for track in self.tracks if len(track.frames) >= min(MIN_SIGHTINGS, self.updates)]


def looks_of(pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Unit vectors of the colours of each person's trunk and legs: the roots of two soft histograms."""
    image, levels = Image.fromarray(pixels), np.linspace(0, 1, LEVELS)
    looks = []
    for x, y, width, height in boxes:
        middle = (x + 0.25 * width, y + 0.1 * height, x + 0.75 * width, y + 0.9 * height)  # the sides are background
        samples = np.asarray(image.transform((12, 32), Image.Transform.EXTENT, middle)).reshape(2, -1, 3) / 255
        nearness = (1 - np.abs(samples[..., None] - levels) * (LEVELS - 1)).clip(0)  # (half, sample, channel, level)
        counts = np.einsum("hsr,hsg,hsb->hrgb", *nearness.transpose(2, 0, 1, 3)).ravel()
        looks.append(np.sqrt(counts / counts.sum()))
    return np.array(looks)


def covered_shares(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The share of `box` that lies within each of `others` (N, 4)."""
    low, high = np.maximum(box[:2], others[:, :2]), np.minimum(box[:2] + box[2:], others[:, :2] + others[:, 2:])
    return (high - low).clip(0).prod(1) / box[2:].prod()


def _centre(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., :2] + boxes[..., 2:] / 2


def main_tracks(tracks: Sequence[Track], max_people: int, min_size: float) -> list[Track]:
    """Leave out those who, for most of their time, have `max_people` larger ones beside them, or one far larger.

    `min_size` is a share of the largest person's size. Either limit is lifted by 0.
    """
    crowd: Counter[int] = Counter()
    largest: dict[int, float] = defaultdict(float)
    kept = set()
    for size, track in sorted(((track.size, track) for track in tracks), key=lambda pair: -pair[0]):
        span = range(track.frames[0], track.frames[-1] + 1)
        has_room = [not 0 < max_people <= crowd[frame] and size >= min_size * largest[frame] for frame in span]
        if np.mean(has_room) >= 0.5:
            kept.add(track)
            crowd.update(span)
            largest.update({frame: max(largest[frame], size) for frame in span})
    return [track for track in tracks if track in kept]
