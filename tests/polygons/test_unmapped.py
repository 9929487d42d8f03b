"""A town with no labels draws a warning, and open country does not."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from tasks.polygons.data.demo import draw_town
from tasks.polygons.data.formats.layouts import find_scenes
from tasks.polygons.data.formats.rasters import open_raster
from tasks.polygons.data.ground import Ground
from tasks.polygons.data.imagery import Imagery
from tasks.polygons.data.records import Notes, Outlines, Scene
from tasks.polygons.data.unmapped import warn_of_unmapped
from tests.polygons.files import write_photo

SIDE = 256


@pytest.fixture(scope="module")
def town():
    image, buildings = draw_town(np.random.default_rng(0), SIDE)
    return image.transpose(1, 2, 0), buildings


def country(kind):
    rng = np.random.default_rng(0)
    rows, cols = np.mgrid[:SIDE, :SIDE]
    shade, colour = {
        "forest": (1 + 2 * gaussian_filter(rng.normal(size=(SIDE, SIDE)), 2.5), (60, 90, 50)),
        "bare woods": (1 + 2 * gaussian_filter(rng.normal(size=(SIDE, SIDE)), 2.5), (170, 170, 170)),
        "fields": (rng.uniform(0.7, 1.3, (9, 9))[rows // 30, cols // 50], (85, 120, 55)),
        "furrows": (1 + 0.2 * np.sin(rows / 2 + cols / 5), (180, 110, 75)),
        "water": (np.ones((SIDE, SIDE)), (65, 105, 170)),
    }[kind]
    return (shade[..., None] * colour + rng.normal(0, 3, (SIDE, SIDE, 3))).clip(1, 255).astype(np.uint8)


def warn(scenes, pixel_size=None):
    warn_of_unmapped(Ground(scenes, Imagery.measure([scene.raster for scene in scenes], (), pixel_size)))


@pytest.mark.parametrize("kind", ["town", "forest", "bare woods", "fields", "furrows", "water"])
def test_only_built_up_ground_needs_labels(tmp_path, warnings, town, kind):
    scenes = []
    for name, image, buildings in (("a", *town), ("b", town[0][::-1] if kind == "town" else country(kind), [])):
        write_photo(tmp_path / f"{name}.png", image)
        raster = open_raster(tmp_path / f"{name}.png")
        scenes.append(Scene(raster, Outlines(buildings, raster, Notes())))
    warn([scenes[0], scenes[1], scenes[1]])
    assert ("of b.png" in warnings.text and "--area" in warnings.text) if kind == "town" else not warnings.text


def test_real_towns(samples, warnings):
    atlanta = samples / "polygons/formats/spacenet_atlanta"  # houses in woods
    warn(find_scenes([atlanta / "pan.tif", atlanta / "labels_utm.geojson"]), 0.5)
    banepa = find_scenes([samples / "polygons/banepa_coco/train"])
    warn(banepa)
    assert "--area" not in warnings.text
    warn(banepa[:24] + [replace(scene, labels=Outlines([], scene.raster, Notes())) for scene in banepa[24:]])
    assert "--area" in warnings.text
