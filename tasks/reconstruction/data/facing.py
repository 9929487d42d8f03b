"""Which way an animal faces in a picture. A silhouette does not tell a neck from a tail, but motion does.

Animals mostly go forwards. So where one moves over its background, the leading side of its mask is the front. A linear
fit learns which features lie there, and then finds the front in any frame of the species, also where it stands still.
Without clear motion, the front is taken to be the end that reaches out over the feet.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from common import UserError, heartbeat, spread
from tasks.reconstruction.data.features import FeatureStore
from tasks.reconstruction.data.records import Box, Clip, Frame, read_mask
from tasks.reconstruction.data.sequences import joined

SIZE = 96  # of the pictures in which motion is measured
SURROUNDINGS = 1.3  # their side over the crop's
FRAMES_APART = 2
MIN_PEAK = 0.25  # the least correlation at which the background counts as found again
BRISK = 0.004  # crop sides a frame; faster motion says no more
FEET_SHARE = 0.25  # of the mask's height
TAIL_SHARE = 0.03  # of its area
CLEAR_OVERHANG = 0.05  # crop sides
RIDGE = 0.05
MIN_PAIRS = 4
SIDES = {"left": -1.0, "right": 1.0}
MIN_AGREEMENT = 0.3  # the mean product of the fit's answers with the cue; below it, the cue is weak or at odds


def motion(frame: Frame, later: Frame) -> np.ndarray:
    """How far the animal moves over its background, as x and y in crop sides a frame. 0 if that cannot be told."""
    from scipy import ndimage

    side = round(SURROUNDINGS * frame.box.side)
    pictures, weights, centres = [], [], []
    margin = (side - frame.box.side) // 2
    box = Box(frame.box.left - margin, frame.box.top - margin, side)
    for each in (frame, later):
        mask, known, _ = read_mask(each)
        grey = box.cut(each.read_image(), SIZE).mean(2)
        background = ndimage.binary_erosion(box.cut((known & ~mask).astype(np.float32), SIZE) > 0.99, iterations=3)
        texture = grey - ndimage.gaussian_filter(grey, 1.5)
        pictures.append(np.tanh(texture / 4) * background)
        weights.append(background.astype(float))
        centres.append(np.array(ndimage.center_of_mass(mask))[::-1] * SIZE / side)
    shift = _best_shift(pictures, weights)
    if shift is None:
        return np.zeros(2)
    return (centres[1] - centres[0] - shift) * SURROUNDINGS / SIZE / (later.number - frame.number)


def _best_shift(pictures: Sequence[np.ndarray], weights: Sequence[np.ndarray]) -> np.ndarray | None:
    """The x and y by which the first picture has moved in the second, to a fraction of a pixel."""
    from scipy.signal import correlate

    reach = SIZE // 4
    near = (slice(SIZE - 1 - reach, SIZE + reach),) * 2
    (first, second), (first_known, second_known) = pictures, weights
    energies = correlate(second**2, first_known)[near] * correlate(second_known, first**2)[near]
    scores = correlate(second, first)[near] / np.sqrt(energies.clip(min=1))
    row, column = np.unravel_index(scores.argmax(), scores.shape)
    if scores[row, column] < MIN_PEAK or not (0 < row < 2 * reach and 0 < column < 2 * reach):
        return None
    lines = scores[row, column - 1 : column + 2], scores[row - 1 : row + 2, column]
    fractions = [(before - after) / (2 * (before - 2 * peak + after) - 1e-9) for before, peak, after in lines]
    return np.array([column, row]) - reach + fractions


def profile(features: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """[C]: how much each of the features [C, h, w] rises from the left of the animal [H, W] to its right."""
    weights = np.array(Image.fromarray(mask).resize(features.shape[1:], Image.Resampling.BOX))
    weights = weights / max(weights.sum(), 1e-6)
    x = np.linspace(0, 1, weights.shape[1])
    x = x - (weights * x).sum()
    return (features * weights * x).sum((1, 2)) / np.sqrt((weights * x**2).sum() + 1e-6)


def facing(front: Sequence[float], features: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """From -1 for an animal that surely faces left, to 1 for right. `front` [C] is what `fit_front` gave."""
    return np.array(np.clip(profile(features, mask) @ front, -1, 1), np.float32)


def overhang(mask: np.ndarray) -> float:
    """To which side the body reaches out over its feet, from -1 for left to 1. A tail weighs too little to count."""
    rows, columns = np.nonzero(mask > 0.5)
    if not len(rows):
        return 0.0
    low = rows >= rows.max() - FEET_SHARE * np.ptp(rows)
    reach = np.quantile(columns, [TAIL_SHARE, 1 - TAIL_SHARE]).mean() - columns[low].mean()
    return float(np.clip(reach / (CLEAR_OVERHANG * len(mask)), -1, 1))


def fit_front(clips: Sequence[Clip], store: FeatureStore, how: str, count: int) -> tuple[list[float], str]:
    """Weights [C] of the features that lie at the front, from about `count` frames, and what told of it.

    `how` is --clips.facing, whose left and right apply to videos alone. There are no weights if nothing tells.
    """
    if how in SIDES and (firsts := spread([clip.frames[0] for clip in clips if not clip.stills], count)):
        if front := _fit([(frame, frame) for frame in firsts], store, lambda frame, later: SIDES[how], least=1):
            return front, "--clips.facing"
        raise UserError(
            f"--clips.facing {how} does not hold: the videos of {clips[0].species} do not all begin with the same end "
            f"on the {how}, or their features do not show it. Leave the option out, or mirror or trim some videos."
        )
    videos = spread([clip.frames for clip in clips if not clip.stills and len(clip.frames) > FRAMES_APART], count)
    pairs = [
        (frames[first], frames[first + FRAMES_APART])
        for frames in videos
        for first in spread(range(len(frames) - FRAMES_APART), count // len(videos))
    ]
    if front := _fit(pairs, store, lambda frame, later: np.clip(motion(frame, later)[0] / BRISK, -1, 1)):
        return front, "motion"
    alone = [(frame, frame) for frame in spread(joined(clip.frames for clip in clips), count)]
    front = _fit(alone, store, lambda frame, later: overhang(_mask(frame)))
    return front, "outline" if front else "nothing"


def _fit(
    pairs: Sequence[tuple[Frame, Frame]],
    store: FeatureStore,
    side: Callable[[Frame, Frame], float],
    least: int = MIN_PAIRS,
) -> list[float]:
    profiles, sides = [], []
    for frame, later in pairs:
        heartbeat()
        with suppress(UserError):  # a damaged frame is named when it is drawn
            row, wanted = profile(store.map(frame), _mask(frame)), side(frame, later)
            profiles.append(row)
            sides.append(wanted)
    if len(sides) < least:
        return []
    rows = np.array(profiles)
    products = rows.T @ rows
    front = np.linalg.solve(products + (RIDGE * products.trace() + 1e-9) * np.eye(len(products)), rows.T @ sides)
    return front.round(5).tolist() if np.mean(rows @ front * sides) >= MIN_AGREEMENT else []


def _mask(frame: Frame) -> np.ndarray:
    return frame.box.cut(read_mask(frame)[0].astype(np.float32), SIZE)
