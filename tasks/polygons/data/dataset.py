"""Data sets over scenes: random crops to train on, and a fixed grid of tiles to score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from common import added
from tasks.polygons.data.augment import jitter, published_jitter, warp
from tasks.polygons.data.ground import Ground, Place, Places, Views, window_areas
from tasks.polygons.data.imagery import Imagery, View, Window
from tasks.polygons.data.records import Scene
from tasks.polygons.data.targets import draw_gaps, draw_published_weights, draw_targets
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.segments import Segments, coverage, mean_inside
from tasks.polygons.geometry.shapes import Box, clip

SEEK_TRIES = 8
SEEK_REACH = 1 / 3  # of a crop's side: a building this near to its middle ends the search
INSET = 0.35  # of a crop's side, from its centre to the image's border. At 0.5, borders would seldom be seen.
WALL_REACH = 3  # px: a wall this far outside a crop still shows in the edge target

Sample = dict[str, np.ndarray]  # one crop, with the keys of `Batch`


@dataclass
class CropConfig:
    size: int = 96
    """Side of a training crop, in pixels."""
    zoom: float = 1.25
    """Crops are enlarged or shrunk by up to this factor. They are also turned by any angle and mirrored."""
    jitter: float = 0.2
    """Strength of random changes to brightness, contrast, saturation and tint."""
    seek_buildings: float = 0.5
    """Share of crops that are drawn again if no building is near their middle. It helps in open country."""
    zoom_range: tuple[float, float] | None = None
    """In place of `zoom`: the least and the most image pixels to a crop's pixel, drawn uniformly."""
    colour_jitter: tuple[float, float, float, float] | None = None
    """In place of `jitter`, for RGB: the most change in brightness, contrast, saturation and hue (of a full turn)."""
    interpolation: Literal["bilinear", "bicubic"] = added("bilinear", before="bilinear")
    """How a turned crop is sampled. `bicubic` keeps it nearly as sharp as the images that are predicted."""


class Crops:
    """Augmented crops and their targets. Each scene gets samples by its area, so an epoch covers the ground once."""

    def __init__(
        self,
        scenes: Sequence[Scene],
        imagery: Imagery,
        cfg: CropConfig,
        with_gaps: bool = False,
        published_weights: bool = False,
    ) -> None:
        self.scenes, self.cfg, self.with_gaps, self.published_weights = scenes, cfg, with_gaps, published_weights
        self.ground = Ground(scenes, imagery, whole_if_they_fit=True)
        self.regions, self.views = self.ground.regions, Views(self.ground)
        self.counts = np.ceil(self.ground.areas / cfg.size**2).clip(min=1).astype(int)  # samples of each scene
        self.ends = self.counts.cumsum()

    def __len__(self) -> int:
        return int(self.ends[-1])

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        """A crop from anywhere in the scene that `index` belongs to, turned, zoomed, mirrored and tinted."""
        rng = rng or np.random.default_rng(index)
        number = self._scene_number(index)
        (scene, view), size = self.ground.at(number), self.cfg.size

        # The crop's pixel at offset z from its centre shows the image at centre + turn * z.
        zooms = self.cfg.zoom_range
        zoom = rng.uniform(min(zooms), max(zooms)) if zooms else self.cfg.zoom ** rng.uniform(-1, 1)
        turn = zoom * np.exp(2j * np.pi * rng.random())
        tries = SEEK_TRIES if rng.random() < self.cfg.seek_buildings else 1
        for _ in range(tries):
            centre, window = _place(self.ground, number, turn * size, rng)
            polygons = _buildings(scene, view, window)
            if (
                tries == 1
                or shapely.dwithin(polygons, shapely.Point(centre.real, centre.imag), size * SEEK_REACH).any()
            ):
                break
        pixels, has_data = _read(Place(scene, view, window))

        sides = Segments.of(polygons)
        is_wall = ~sides.along_border(view.shape)
        start, end = ((points - centre) / turn + size * (0.5 + 0.5j) for points in (sides.start, sides.end))
        steps = np.arange(size) + 0.5 - size / 2  # of a crop's rows and columns from its centre
        down, across = centre + turn * 1j * steps, turn * steps
        if rng.random() < 0.5:  # mirror
            across, start, end = -across, size - start.conj(), size - end.conj()
        image, on_data = warp(pixels, has_data, window, down, across, self.cfg.interpolation)
        colours, valid = image.reshape(len(image), -1), on_data.astype(np.float32)
        if self.cfg.colour_jitter:
            image = published_jitter(colours, self.cfg.colour_jitter, rng).reshape(image.shape)
        else:
            image = jitter(colours, self.cfg.jitter, rng).reshape(image.shape)
        image *= valid
        targets = _targets(Segments(start, end, sides.owner), is_wall, size, self.with_gaps, self.published_weights)
        return targets | {"image": image, "valid": valid}

    def plain_sample(self, index: int) -> Sample:
        """The crop at `place(index)`, as it is."""
        return _plain_crop(self.place(index), self.cfg.size, self.with_gaps, self.published_weights)

    def place(self, index: int) -> Place:
        number, window = self.cell(index)
        return Place(*self.ground.at(number), window)

    def cell(self, index: int) -> tuple[int, Window]:
        """A scene's number and a window on it. A scene's indices are spread over a grid of crops."""
        number = self._scene_number(index)
        share = (index - self.ends[number] + self.counts[number]) / self.counts[number]
        return number, self.ground.cell(number, tuple(self.regions[number].tolist()), self.cfg.size, share)

    def files(self, index: int) -> list[Path]:
        """The image that a sample is cut from, and then its label files."""
        scene = self.scenes[self._scene_number(index)]
        return [scene.raster.path, *(scene.labels.files if scene.labels else ())]

    def _scene_number(self, index: int) -> int:
        return int(np.searchsorted(self.ends, index, side="right"))


class PlainCrops:
    """Unaugmented crops at given places, with the targets of training: what the validation loss is taken on."""

    def __init__(self, places: Sequence[Place], size: int, with_gaps: bool, published_weights: bool = False) -> None:
        self.places, self.size, self.with_gaps, self.published_weights = places, size, with_gaps, published_weights

    def __len__(self) -> int:
        return len(self.places)

    def sample(self, index: int, rng: np.random.Generator | None = None) -> Sample:
        return _plain_crop(self.places[index], self.size, self.with_gaps, self.published_weights)


@dataclass
class Tile:
    """A piece of a scene in the network's pixels, with the true buildings cut to it, less those hidden by nodata."""

    index: int
    image: np.ndarray  # (bands, H, W)
    valid: np.ndarray  # (H, W)
    polygons: np.ndarray  # (N,) shapely polygons, in the tile's pixels


class Tiles:
    """Scenes cut into equal tiles of at most `size` pixels a side, so that scoring never holds a large raster.

    If they hold more than `megapixels`, an evenly spread part of them is kept.
    """

    def __init__(self, scenes: Sequence[Scene], imagery: Imagery, size: int, megapixels: float = 0) -> None:
        ground = Ground(scenes, imagery)
        self.windows = self.all_windows = ground.tiles(size)
        if megapixels:
            self.windows = self.all_windows[:: math.ceil(window_areas(self.windows.windows).sum() / (megapixels * 1e6))]

    @classmethod
    def of(cls, crops: Crops, indices: Sequence[int]) -> "Tiles":
        """The ground of these plain samples, as a tile each."""
        tiles = cls.__new__(cls)
        tiles.windows = tiles.all_windows = Places.listed(crops.ground, [crops.cell(index) for index in indices])
        return tiles

    @property
    def total(self) -> int:
        return len(self.all_windows)

    def crops(self, size: int, count: int, with_gaps: bool = False, published_weights: bool = False) -> PlainCrops:
        """Up to `count` crops, spread evenly over the ground of all tiles, whatever `megapixels` has left out."""
        tiles = self.all_windows
        areas = window_areas(tiles.windows)
        ends = areas.cumsum()
        count = min(count, int(np.ceil(areas / size**2).sum()))
        cells = []
        for position in (np.arange(count) + 0.5) / count * ends[-1]:  # in px², along all the tiles in a row
            tile = int(np.searchsorted(ends, position, side="right"))
            share = 1 - (ends[tile] - position) / areas[tile]
            number = int(tiles.numbers[tile])
            cells.append((number, tiles.ground.cell(number, tuple(tiles.windows[tile].tolist()), size, share)))
        return PlainCrops(Places.listed(tiles.ground, list(dict.fromkeys(cells))), size, with_gaps, published_weights)

    def __len__(self) -> int:
        return len(self.windows)

    def sample(self, index: int, rng: np.random.Generator | None = None) -> Tile:
        scene, view, window = self.windows[index]
        polygons = _buildings(scene, view, window)
        if patch := self.windows.ground.patches.get(int(self.windows.numbers[index])):
            polygons = shapely.get_parts(shapely.intersection(polygons, patch.ground))  # as the predictions are cut
        polygons = shapely.transform(clip(polygons, window), lambda xy: xy - window[:2])
        image, valid = _read(self.windows[index])
        if not valid.all():
            polygons = polygons[mean_inside(polygons, valid) > 0.5]
        return Tile(index, image, valid, polygons)


def _plain_crop(place: Place, size: int, with_gaps: bool, published_weights: bool) -> Sample:
    """A window of up to `size` pixels a side, padded to that size."""
    scene, view, window = place
    left, top, right, bottom = window
    image, valid = _read(place)
    padding = ((0, size - (bottom - top)), (0, size - (right - left)))
    sides = Segments.of(_buildings(scene, view, np.add(window, np.multiply((-1, -1, 1, 1), WALL_REACH)).tolist()))
    corner = complex(left, top)
    moved = Segments(sides.start - corner, sides.end - corner, sides.owner)
    targets = _targets(moved, ~sides.along_border(view.shape), size, with_gaps, published_weights)
    return targets | {"image": np.pad(image, ((0, 0), *padding)), "valid": np.pad(valid, padding).astype(np.float32)}


def _targets(sides: Segments, is_wall: np.ndarray, size: int, with_gaps: bool, published_weights: bool) -> Sample:
    walls = sides.select(is_wall)
    targets = draw_targets(sides, walls, (size, size))
    if published_weights:
        targets |= draw_published_weights(sides, (size, size))
        if not with_gaps:
            del targets["gap"]
    elif with_gaps:
        targets["gap"] = draw_gaps(walls, (size, size))
    return targets


def _file_box(view: View, window: Window) -> Box:
    (left, top, right, bottom), (x, y) = window, view.scale.tolist()
    return left / x, top / y, right / x, bottom / y


def _read(place: Place) -> tuple[np.ndarray, np.ndarray]:
    """As `View.read`, with the ground that the labels leave out as nodata too."""
    scene, view, window = place
    image, valid = view.read(window)
    if len(unlabelled := scene.unlabelled(_file_box(view, window))):
        unlabelled = shapely.transform(unlabelled, lambda xy: xy * view.scale - window[:2])
        valid = valid & (coverage(Segments.of(unlabelled), valid.shape) < 0.5)
        image = image * valid
    return image, valid


def _buildings(scene: Scene, view: View, window: Window) -> np.ndarray:
    assert scene.labels is not None
    polygons = scene.labels.near(_file_box(view, window))
    return polygons if view.shape == scene.raster.shape else shapely.transform(polygons, lambda xy: xy * view.scale)


def _place(ground: Ground, number: int, side: complex, rng: np.random.Generator) -> tuple[complex, Window]:
    """A random centre for a square with this side vector, and the part of the scene that the square can touch."""
    low, high = ground.regions[number].reshape(2, 2)
    centre = ground.centre(number, INSET * abs(side), rng)
    reach = (abs(side.real) + abs(side.imag)) / 2 + WALL_REACH
    left, top = np.maximum(centre - reach, low).astype(int).tolist()
    right, bottom = np.minimum(centre + reach + 1, high).astype(int).tolist()
    return complex(*centre), (left, top, right, bottom)
