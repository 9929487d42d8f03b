"""Reading several georeferenced files into one window.

Files that share a pixel grid are pasted together first and resampled once, so that their seams leave no trace.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from tasks.polygons.data.formats.bands import CUBIC_REACH
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.geometry.shapes import Box, Shape

GRID_SLACK = 0.1  # px: a file whose corners are this near to another's pixel corners is on its grid
MIN_WEIGHT = 0.3  # a resampled pixel needs this share of data. Under a half, so that two grids leave no gap.
SUBPIXELS = 1024  # boxes are rounded to this part of a pixel, which removes the noise of the map's large numbers

Pixels = tuple[np.ndarray, np.ndarray]  # the values (bands, H, W), and which of them hold data (H, W)
ReadFile = Callable[[Raster, Box, Shape], Pixels]


class Layer(NamedTuple):
    """Files on the pixel grid of the first, each with the (x, y) of its top-left corner on that grid."""

    files: list[Raster]
    offsets: list[np.ndarray]


def layers_of(files: Sequence[Raster]) -> Iterator[Layer]:
    """Runs of files that share a grid. The order is kept, as it says which file lies on top."""
    layer = None
    for file in files:
        if layer and (offset := _offset(file, layer.files[0])) is not None:
            layer.files.append(file)
            layer.offsets.append(offset)
            continue
        if layer:
            yield layer
        layer = Layer([file], [np.zeros(2)])
    if layer:
        yield layer


def read_layer(layer: Layer, corners: np.ndarray, shape: Shape, bands: int, read: ReadFile) -> Pixels:
    """A window as float32. `corners` (3, 2) are its top-left, top-right and bottom-left on the layer's grid."""
    corners = np.rint(corners * SUBPIXELS) / SUBPIXELS
    sides = corners[1:] - corners[0]
    step = np.hypot(*sides.T) / shape[::-1]  # the layer's pixels to one of the window's, across and down
    # Very fine files are read at a fraction of their size, which their overviews serve.
    shrink = 2 ** max(0, int(np.log2(step.min())) - 1)
    corners, sides, step = corners / shrink, sides / shrink, step / shrink

    is_upright = sides[0, 1] == sides[1, 0] == 0 and (sides.diagonal() > 0).all()
    outline = np.vstack([corners, corners[0] + sides.sum(axis=0)])
    low, high = outline.min(axis=0), outline.max(axis=0)
    if is_upright and (step == 1).all() and (low % 1 == 0).all():
        return _pasted(layer, low.astype(int), high.astype(int), shrink, bands, read)

    margin = CUBIC_REACH * max(1, step.max())
    low, high = np.floor(low - margin).astype(int), np.ceil(high + margin).astype(int)
    pixels, valid = _pasted(layer, low, high, shrink, bands, read)
    corners = corners - low

    def resampled(band: np.ndarray) -> np.ndarray:
        image = Image.fromarray(band)
        return np.asarray(_resized(image, corners, shape) if is_upright else _turned(image, corners, shape, step.min()))

    pixels = np.stack([resampled(band) for band in pixels])
    if valid.all():
        return pixels, np.ones(shape, bool)
    weight = resampled(valid.astype(np.float32))  # nodata is 0, and must not darken the pixels beside it
    return pixels / np.maximum(weight, MIN_WEIGHT), weight > MIN_WEIGHT


def same_crs(one: Raster, other: Raster) -> bool:
    return one.crs.wkt == other.crs.wkt or one.crs == other.crs  # comparing the text is far faster


def _offset(file: Raster, first: Raster) -> np.ndarray | None:
    """Where a file's top-left corner lies on the grid of `first`, or None if it is not on that grid."""
    if not same_crs(file, first):
        return None
    shifts = first.to_pixels(file.to_world(file.corners())) - file.corners()
    offset = np.rint(shifts[0])
    return offset if np.abs(shifts - offset).max() <= GRID_SLACK else None


def _pasted(layer: Layer, low: np.ndarray, high: np.ndarray, shrink: int, bands: int, read: ReadFile) -> Pixels:
    """The box from `low` to `high`, each an (x, y) in units of `shrink` pixels. It is 0 where no file has data."""
    width, height = high - low
    pixels, valid = np.zeros((bands, height, width), np.float32), np.zeros((height, width), bool)
    for file, offset in zip(*layer, strict=True):
        size = np.array(file.shape[::-1])
        ends = np.floor(np.array([offset, offset + size]) / shrink + 0.5).clip(low, high)
        (left, top), (right, bottom) = (ends - low).astype(int).tolist()
        is_free = ~valid[top:bottom, left:right]
        if is_free.any():
            x0, y0, x1, y1 = (ends * shrink - offset).clip(0, size).astype(int).ravel().tolist()
            if x0 < x1 and y0 < y1:
                values, has_data = read(file, (x0, y0, x1, y1), (bottom - top, right - left))
                np.copyto(pixels[:, top:bottom, left:right], values, where=is_free & has_data)
                valid[top:bottom, left:right] |= has_data
    return pixels, valid


def _resized(image: Image.Image, corners: np.ndarray, shape: Shape) -> Image.Image:
    (left, top), (right, _), (_, bottom) = corners.tolist()
    return image.resize(shape[::-1], Image.Resampling.BICUBIC, (left, top, right, bottom))


def _turned(image: Image.Image, corners: np.ndarray, shape: Shape, step: float) -> Image.Image:
    if step > 1:  # an affine transform does not average, and would turn fine detail into noise
        size = np.ceil(np.divide(image.size, step)).astype(int)
        corners = corners * size / image.size
        image = image.resize(tuple(size.tolist()), Image.Resampling.BICUBIC)
    across, down = (corners[1:] - corners[0]) / np.array(shape[::-1])[:, None]
    matrix = np.column_stack([across, down, corners[0]]).ravel().tolist()
    return image.transform(shape[::-1], Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC)
