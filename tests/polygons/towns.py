"""Towns cut into files, and a model that needs no training to read them."""

from types import SimpleNamespace

import numpy as np
import shapely
import torch
from rasterio import Affine
from shapely import affinity

from tasks.polygons.data.demo import ORIGIN, PIXEL_SIZE, write_geotiff
from tasks.polygons.data.formats.rasters import open_raster
from tasks.polygons.data.imagery import MEAN, STD
from tasks.polygons.geometry.segments import Segments, coverage
from tasks.polygons.predict.inference import TileConfig
from tasks.polygons.predict.predictor import PredictConfig, Predictor

TURN = 20  # degrees, of all walls


def street(width, height):
    """Pairs of attached houses, some of them on any line that one might cut along."""
    houses = [
        affinity.rotate(shapely.box(x + 24 * i, y, x + 24 * (i + 1), y + 26), TURN, origin=(x + 24, y + 13))
        for y in range(16, height - 44, 58)
        for x in range(10, width - 58, 70)
        for i in range(2)
    ]
    return np.array(houses, object)


def picture_of(houses, shape, zoom=1):
    """Roofs in red and walls in green."""
    shape = (round(shape[0] * zoom), round(shape[1] * zoom))
    walls = shapely.union_all(shapely.buffer(shapely.boundary(houses), 1.2, join_style="mitre"))
    layers = [shapely.transform(layer, lambda xy: xy * zoom) for layer in (houses, np.array([walls]))]
    roof, wall = (coverage(Segments.of(layer), shape) for layer in layers)
    return np.rint(255 * np.stack([roof, wall, np.full(shape, 0.5)])).astype(np.uint8)


def write_piece(path, image, box=None, zoom=1, **profile):
    """The part `box` of an image that has `zoom` pixels to one of the demo's."""
    left, top, right, bottom = box or (0, 0, image.shape[2], image.shape[1])
    step = PIXEL_SIZE / zoom
    transform = Affine(step, 0, ORIGIN[0] + left * step, 0, -step, ORIGIN[1] - top * step)
    write_geotiff(path, image[:, top:bottom, left:right], transform=transform, **profile)
    return open_raster(path)


def write_grid(folder, image, size, overlap=0, zoom=1):
    _, height, width = image.shape
    corners = [(x, y) for y in range(0, height, size) for x in range(0, width, size)]
    boxes = [(x, y, min(x + size + overlap, width), min(y + size + overlap, height)) for x, y in corners]
    return [write_piece(folder / f"part_{number}.tif", image, box, zoom) for number, box in enumerate(boxes)]


class Reads(torch.nn.Module):
    """Finds what `picture_of` painted, and notes how many pixels it was shown."""

    def __init__(self):
        super().__init__()
        self.unused, self.pixels = torch.nn.Parameter(torch.zeros(1)), 0

    def forward(self, image):
        self.pixels += image[:, 0].numel()
        field = torch.tensor([-np.cos(np.radians(4 * TURN)), -np.sin(np.radians(4 * TURN)), 0, 0]).float()
        return 8 * (image[:, :2] * STD + MEAN - 0.5), field[None, :, None, None].expand(1, 4, *image.shape[2:])


def predictor(pixel_size=PIXEL_SIZE, **options):
    facts = {"bands": (1, 2, 3), "dtype": "uint8", "low": (0,) * 3, "high": (255,) * 3, "pixel_size": pixel_size}
    config = PredictConfig(**{"tiles": TileConfig(160, 32, 1), **options})
    return Predictor(Reads(), config, SimpleNamespace(facts=facts))
