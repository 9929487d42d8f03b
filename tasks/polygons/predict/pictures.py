"""Pictures of masks, frame fields and polygons."""

from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw
from torch import nn

from common import readable_samples, spread
from tasks.polygons.data.dataset import Tile, Tiles
from tasks.polygons.data.imagery import View, to_picture
from tasks.polygons.geometry.frame_field import EDGE, INTERIOR, coefficients_at, directions, right_angled
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.predict.inference import TileConfig, predict_maps
from tasks.polygons.predict.polygonize import PolygonizeConfig, polygonize
from tasks.vision.images import picture_grid, to_rgb

TRUE_COLOUR, FOUND_COLOUR = "#ffe14d", "#19f0ff"
MAX_OVERVIEW = 2048  # px


def prediction_sheet(
    model: nn.Module, tiles: Tiles, count: int, tiling: TileConfig, polygonizing: PolygonizeConfig
) -> np.ndarray | None:
    """What a model finds on `count` tiles, the same ones every time. None if none of them can be read."""
    rows = []
    for tile in readable_samples(tiles, spread(range(len(tiles)), count)):
        maps = predict_maps(model, tile.image, tile.valid, tiling.views, tiling.zooms)
        rows.append(tile_panels(tile, maps, polygonize(maps, polygonizing).polygons))
    return tile_sheet(rows) if rows else None


def tile_panels(tile: Tile, maps: np.ndarray, found: np.ndarray) -> list[np.ndarray]:
    """The labels, the predicted masks, the field and the predicted polygons, for a row of `tile_sheet`."""
    photo, zoom = to_picture(tile.image), _zoom(tile)
    return [
        draw_labels(tile),
        np.asarray(_canvas(_masks(maps[INTERIOR], maps[EDGE]), zoom)),
        draw_field(0.6 * photo, maps, zoom),
        draw_polygons(photo, found, FOUND_COLOUR, zoom),
    ]


def tile_sheet(rows: list[list[np.ndarray]]) -> np.ndarray:
    return picture_grid(rows, ["labels", "interior and edges", "frame field", "polygons"])


def crop_sheet(samples: list[dict[str, np.ndarray]]) -> np.ndarray:
    """Training crops as the network gets them, over their targets. Grey is ignored."""
    columns = []
    for sample in samples:
        photo, masks = to_picture(sample["image"]), _masks(sample["interior"], sample["edge"])
        masks[sample["valid"] == 0] = 0.5
        maps = np.stack([sample["interior"], sample["edge"], *right_angled(sample["angle"]) * (sample["edge"] > 0)])
        columns.append([np.asarray(_canvas(photo, 2)), np.asarray(_canvas(masks, 2)), draw_field(photo, maps, 2, 4)])
    return picture_grid(list(zip(*columns, strict=True)))


def overview(view: View, polygons: np.ndarray) -> np.ndarray:
    """A whole raster of any size under polygons in the file's pixels."""
    return overview_of_batches(view, [polygons])


def overview_of_batches(view: View, batches: Iterable[np.ndarray]) -> np.ndarray:
    zoom = min(2.0, MAX_OVERVIEW / max(view.shape))
    shrink = min(zoom, 1.0)
    height, width = (max(1, round(side * shrink)) for side in view.shape)
    photo = to_picture(view.normalise(*view.raster.read(view.raster.box, (height, width), view.bands)))
    canvas = _canvas(photo, zoom / shrink)
    for polygons in batches:
        _outline(canvas, shapely.transform(polygons, lambda xy: xy * view.scale * shrink), FOUND_COLOUR, zoom / shrink)
    return np.asarray(canvas)


def draw_labels(tile: Tile) -> np.ndarray:
    return draw_polygons(to_picture(tile.image), tile.polygons, TRUE_COLOUR, _zoom(tile))


def draw_polygons(photo: np.ndarray, polygons: np.ndarray, colour: str, zoom: float) -> np.ndarray:
    canvas = _canvas(photo, zoom)
    _outline(canvas, polygons, colour, zoom)
    return np.asarray(canvas)


def _outline(canvas: Image.Image, polygons: np.ndarray, colour: str, zoom: float) -> None:
    pen = ImageDraw.Draw(canvas)
    for ring in shapely.get_rings(polygons):
        pen.line((shapely.get_coordinates(ring) * zoom).ravel().tolist(), colour, width=max(1, round(zoom)))
    if zoom > 1:
        for x, y in (shapely.get_coordinates(polygons) * zoom).tolist():
            pen.ellipse((x - 2, y - 2, x + 2, y + 2), "white")


def draw_field(photo: np.ndarray, maps: np.ndarray, zoom: float, spacing: int = 10) -> np.ndarray:
    """A cross for the two directions, every `spacing` pixels, wherever the field has any."""
    canvas = _canvas(photo, zoom)
    pen = ImageDraw.Draw(canvas)
    rows, cols = np.mgrid[spacing / 2 : maps.shape[1] : spacing, spacing / 2 : maps.shape[2] : spacing]
    points = (cols + 1j * rows).ravel()
    c0, c2 = coefficients_at(maps, points)
    reach = 0.4 * spacing * np.minimum(np.abs(c0), 1)
    for direction in directions(c0, c2):
        for start, end in (zoom * np.column_stack([points - reach * direction, points + reach * direction]))[reach > 0]:
            pen.line((start.real, start.imag, end.real, end.imag), FOUND_COLOUR)
    return np.asarray(canvas)


def _zoom(tile: Tile) -> float:
    return min(2.0, 640 / max(tile.valid.shape))


def _masks(interior: np.ndarray, edge: np.ndarray) -> np.ndarray:
    return np.maximum(interior[..., None] * np.array([0.15, 0.4, 0.8]), edge[..., None] * np.array([1, 0.9, 0.3]))


def _canvas(photo: np.ndarray, zoom: float) -> Image.Image:
    height, width = (max(1, round(side * zoom)) for side in photo.shape[:2])
    return Image.fromarray(to_rgb(photo)).resize((width, height), Image.Resampling.BILINEAR)
