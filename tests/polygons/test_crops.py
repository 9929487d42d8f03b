"""A crop's warp, colours and weight maps, against plain ways to work them out."""

import numpy as np
import pytest
import shapely
import torch
import torch.nn.functional as F
from shapely import affinity, box

from tasks.polygons.data import ground, imagery
from tasks.polygons.data.augment import published_jitter, warp
from tasks.polygons.data.dataset import CropConfig, Crops
from tasks.polygons.data.formats.layouts import find_scenes
from tasks.polygons.data.imagery import MEAN, STD, Imagery
from tasks.polygons.data.targets import draw_published_weights
from tasks.polygons.geometry.segments import Segments
from tests.polygons.files import flat, write_coco
from tests.polygons.shapes import HOUSE, array


@pytest.mark.parametrize(("height", "share_valid", "shift"), [(30, 1, 0), (30, 0.8, 0), (1, 1, 0), (30, 1, 500)])
def test_the_warp_interpolates_the_colours_and_where_there_is_data(height, share_valid, shift):
    rng = np.random.default_rng(0)
    pixels, valid = rng.random((2, height, 40), np.float32), rng.random((height, 40)) < share_valid
    down, across = rng.uniform(0, 30, (2, 50, 2)) @ [1, 1j] + shift
    points = down[:, None] + across
    grid = np.stack([(points.real - 7) / 40, (points.imag - 9) / height], axis=-1).astype(np.float32) * 2 - 1
    source = torch.from_numpy(np.concatenate([pixels, valid[None]]))
    expected = F.grid_sample(source[None], torch.from_numpy(grid)[None], align_corners=False)[0].numpy()
    colours, on_data = warp(pixels, valid, (7, 9, 47, 9 + height), down, across)
    assert on_data[expected[2] > 0.5].all()
    assert not on_data[expected[2] < (0.25 if valid.all() else 0.5)].any()  # a pixel at the window's corner has 1/4
    assert colours == pytest.approx(expected[:2], abs=1e-4)


class Extreme:
    """A generator that draws the top of every range."""

    def uniform(self, low, high, size):
        return np.full(size, high, float)


@pytest.mark.parametrize(
    ("strengths", "expected"),
    [
        ((0.1, 0, 0, 0), (0.7, 0.4, 0.4)),
        ((0, 0.5, 0, 0), (0.9, 0.45, 0.45)),
        ((0, 0, 0.5, 0), (0.7, 0.25, 0.25)),
        ((0, 0, 0, 1 / 3), (0.3, 0.6, 0.3)),
    ],
)
def test_each_part_of_the_published_jitter(strengths, expected):
    red = (np.array([[0.6], [0.3], [0.3]], np.float32) - MEAN) / STD
    assert published_jitter(red, strengths, Extreme())[:, 0] * STD + MEAN == pytest.approx(expected, abs=1e-6)


def test_the_published_weights_follow_the_distances_to_buildings():
    court = box(70, 5, 140, 75) - box(92, 27, 118, 53)
    houses = array(box(5, 10, 30, 40), box(30, 10, 45, 40), affinity.rotate(box(25, 52, 60, 70), 20), court)
    weights = draw_published_weights(Segments.of(houses), (90, 150))
    rows, cols = np.indices((90, 150)) + 0.5
    distances = shapely.distance(shapely.points(cols, rows), houses[:, None, None])
    nearest, second = np.maximum(np.sort(distances, axis=0)[:2] - 2, 0)
    error = np.abs(weights["gap"] - np.exp(-((nearest + second) ** 2) / 100))
    assert error.max() < 0.15
    assert error.mean() < 0.005

    slack = 3  # px, to the nearest pixel at which the area is worked out
    alone = (nearest == 0) & (second > 2 * slack)
    assert weights["area"][alone] == pytest.approx(shapely.area(houses)[distances.argmin(axis=0)][alone])
    assert not weights["area"][distances.min(axis=0) > 6 + slack].any()
    assert not any(map(np.any, draw_published_weights(Segments.of(array()), (9, 9)).values()))


def test_zoom_range_counts_image_pixels_to_a_crops_pixel(tmp_path):
    write_coco(tmp_path, [[flat(HOUSE)]])
    scenes = find_scenes([tmp_path])
    crops = Crops(scenes, Imagery.measure([scenes[0].raster]), CropConfig(96, zoom_range=(2, 2)), False, True)
    sample = crops.sample(0, np.random.default_rng(0))
    assert (sample["interior"].sum(), sample["area"].max()) == pytest.approx((HOUSE.area / 4,) * 2, rel=0.01)
    assert "gap" not in sample


@pytest.mark.parametrize(("worth_caching", "kept"), [(1, 3), (0, 1)])
def test_a_set_far_larger_than_the_cache_is_not_cached(tmp_path, monkeypatch, worth_caching, kept):
    write_coco(tmp_path, [[flat(HOUSE)]])
    scenes = find_scenes([tmp_path]) * 3
    monkeypatch.setattr(ground, "WORTH_CACHING", worth_caching)
    crops = Crops(scenes, Imagery.measure([scenes[0].raster]), CropConfig(96))
    imagery._decoded.clear()
    for number in range(3):
        crops.sample(number, None)
    assert (len(imagery._decoded.images), imagery._decoded.size) == (kept, kept * 96 * 96 * 4)
