"""Whether built-up ground lacks labels, told with no network from a sample of the training set.

A square with no label looks built-up if it has as many roof colours and right angles as the labelled ones tend to.
Fields and water have few of the angles, woods none, and what has them anyway seldom has the colours too.
"""

import logging
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from common import UserError, heartbeat, spread
from tasks.polygons.data.ground import Ground, Place
from tasks.polygons.data.imagery import Window, to_picture
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.segments import Segments, coverage

log = logging.getLogger("quartet")

SIDE, SQUARES = 128, 160  # px, and the size of the sample
LEAST_LABELLED = 8  # squares to compare with
LABELLED_SHARE = 0.05  # of a square: with this much under roofs, it shows what buildings look like
COLOUR_LEVELS, DIRECTIONS = 8, 12
STRAIGHT, SHARP = 0.85, 0.015  # a wall's coherence, and its slope in brightness (0..1) per pixel
LIKENESS = 0.5  # of the labelled squares' median, in both colours and angles
CHANCE_ANGLES = 0.015  # of the pixels: the crowns of trees come near to this
WARNING_SHARE, WARNING_SQUARES = 0.15, 3  # of the built-up squares


class Square(NamedTuple):
    place: Place
    picture: np.ndarray  # (H, W, 3) in 0..1
    valid: np.ndarray  # (H, W)
    roofs: np.ndarray  # (H, W): labelled as a building


def warn_of_unmapped(ground: Ground, name: str = "train") -> None:
    """It takes about a second, whatever the size of the set."""
    bare, built = find_unmapped(ground)
    if len(bare) >= max(WARNING_SQUARES, WARNING_SHARE * built):
        log.warning(
            f"{name}: about {len(bare) / built:.0%} of the ground that looks built-up has no label, such as "
            f"{_whereabouts(bare[len(bare) // 2])}. Buildings there would count as background. "
            "Say where the labels are complete with --area FILE."
        )


def find_unmapped(ground: Ground) -> tuple[list[Place], int]:
    """The sampled squares that look built-up and have no label, and how many are built-up with or without labels."""
    squares = _read(_even_places(ground))
    labelled = [square for square in squares if square.roofs.mean() >= LABELLED_SHARE]
    bare = [square for square in squares if not square.roofs.any()]
    if len(bare) < WARNING_SQUARES:
        return [], len(labelled)
    examples = labelled if len(labelled) >= LEAST_LABELLED else labelled + _read(_places_of_buildings(ground))
    if not (examples := [square for square in spread(examples, 4 * LEAST_LABELLED) if square.roofs.any()]):
        return [], 0

    is_roof_colour = _roof_colours(examples)

    def roof_share(square: Square) -> float:
        return float(is_roof_colour[_colours(square)[square.valid]].mean())

    least_roofs = LIKENESS * np.median(list(map(roof_share, examples)))
    least_angles = max(LIKENESS * np.median(list(map(_right_angles, examples))), CHANCE_ANGLES)
    bare = [square for square in bare if roof_share(square) >= least_roofs and _right_angles(square) >= least_angles]
    return [square.place for square in bare], len(bare) + sum(bool(square.roofs.any()) for square in squares)


def _even_places(ground: Ground) -> list[Place]:
    ends = ground.areas.cumsum()
    count = min(SQUARES, int(np.ceil(ground.areas / SIDE**2).sum()))
    cells: dict[tuple[int, Window], None] = {}
    for position in (np.arange(count) + 0.5) / count * ends[-1]:  # in px², along all the scenes in a row
        number = int(np.searchsorted(ends, position, side="right"))
        share = 1 - (ends[number] - position) / ground.areas[number]
        cells[number, ground.cell(number, tuple(ground.regions[number].tolist()), SIDE, share)] = None
    return [Place(*ground.at(number), window) for number, window in cells]


def _places_of_buildings(ground: Ground) -> list[Place]:
    """For a set in which an even sample meets few."""
    places: list[Place] = []
    for number in spread(range(len(ground.scenes)), SQUARES):
        scene, view = ground.at(number)
        assert scene.labels is not None
        low, high = ground.regions[number].reshape(2, 2)
        with suppress(UserError):
            centres = shapely.get_coordinates(shapely.centroid(scene.labels.near(scene.raster.box))) * view.scale
            for centre in spread(list(centres), LEAST_LABELLED):
                corner = np.maximum(np.minimum(centre.astype(int) - SIDE // 2, high - SIDE), low)
                places.append(Place(scene, view, (*corner.tolist(), *np.minimum(corner + SIDE, high).tolist())))
        if len(places) >= LEAST_LABELLED:
            break
    return places


def _read(places: list[Place]) -> list[Square]:
    """Those that are mostly in use. An unreadable image is left to the loader to report."""
    squares = []
    for place in places:
        heartbeat()
        scene, view, window = place
        assert scene.labels is not None
        box = tuple(np.divide(window, np.tile(view.scale, 2)).tolist())
        with suppress(UserError):
            image, valid = view.read(window)
            valid = valid & ~_drawn(scene.unlabelled(box), place, valid.shape)
            if valid.mean() > 0.5:
                squares.append(
                    Square(place, to_picture(image), valid, _drawn(scene.labels.near(box), place, valid.shape))
                )
    return squares


def _drawn(polygons: np.ndarray, place: Place, shape: tuple[int, int]) -> np.ndarray:
    if not len(polygons):
        return np.zeros(shape, bool)
    moved = shapely.transform(polygons, lambda xy: xy * place.view.scale - place.window[:2])
    return coverage(Segments.of(moved), shape, scanlines=1) > 0.5


def _colours(square: Square) -> np.ndarray:
    """A number (H, W) for each pixel's colour."""
    levels = np.minimum(square.picture * COLOUR_LEVELS, COLOUR_LEVELS - 1).astype(int)
    return levels @ COLOUR_LEVELS ** np.arange(3)


def _roof_colours(examples: list[Square]) -> np.ndarray:
    """For each colour, whether it is more common on the labelled roofs than round them."""
    on_roofs, around = np.zeros((2, COLOUR_LEVELS**3))
    for square in examples:
        colours = _colours(square)
        on_roofs += np.bincount(colours[square.valid & square.roofs], minlength=len(on_roofs))
        around += np.bincount(colours[square.valid & ~square.roofs], minlength=len(around))
    return on_roofs * max(around.sum(), 1) > around * on_roofs.sum()


def _right_angles(square: Square) -> float:
    """The share of pixels on sharp, straight edges that run in two directions at a right angle, less the diagonals'."""
    from scipy.ndimage import gaussian_filter, minimum_filter

    down, across = np.gradient(gaussian_filter(square.picture, (1, 1, 0)), axis=(0, 1))
    # Squared, a slope points the same way on both sides of a ridge, so those along a wall add up.
    squared = ((across + 1j * down) ** 2).mean(axis=2)
    aligned, energy = gaussian_filter(squared, 2), gaussian_filter((across**2 + down**2).mean(axis=2), 2)
    is_wall = (np.abs(aligned) > STRAIGHT * energy) & (energy > SHARP**2) & minimum_filter(square.valid, 13)
    counts = np.histogram(np.angle(aligned[is_wall]), DIRECTIONS, (-np.pi, np.pi))[0]
    counts = counts + np.roll(counts, 1)  # a wall may lie between two bins
    crossing = np.minimum(counts, np.roll(counts, DIRECTIONS // 2))
    best = crossing.argmax()
    diagonal = counts[(best + np.array([1, 3]) * DIRECTIONS // 4) % DIRECTIONS].mean()
    return float((crossing[best] - diagonal) / square.valid.sum())


def _whereabouts(place: Place) -> str:
    raster = place.scene.raster
    centre = np.reshape(place.window, (2, 2)).mean(axis=0, keepdims=True) / place.view.scale
    if raster.crs is None:
        return f"round the pixel ({centre[0, 0]:.0f}, {centre[0, 1]:.0f}) of {raster.path.name}"
    longitude, latitude = raster.to_lon_lat(centre)[0]
    return f"at latitude {latitude:.5f}, longitude {longitude:.5f}"
