"""The polygonisers, and prediction in tiles."""

import numpy as np
import pytest
import shapely
import torch
from scipy.ndimage import gaussian_filter
from shapely import affinity, box

from tasks.polygons.data.dataset import Tiles
from tasks.polygons.data.formats.layouts import find_scenes
from tasks.polygons.data.imagery import Imagery
from tasks.polygons.data.targets import ideal_maps
from tasks.polygons.geometry.frame_field import right_angled
from tasks.polygons.metrics import count_vertices, score_tile, summarise
from tasks.polygons.predict import inference
from tasks.polygons.predict.inference import TileConfig, polygonize_strips, predict_maps, predict_strips
from tasks.polygons.predict.polygonize import PolygonizeConfig, polygonize
from tests.polygons.shapes import COURTYARD, HOUSE, TERRACE, array, assert_clean, best_ious, iou

METHODS = ["square", "asm", "acm", "simple", "skeleton"]


def redraw(*polygons, method="square"):
    return polygonize(ideal_maps(array(*polygons), (96, 96)), PolygonizeConfig(method)).polygons


def noise_maps(seed, shape):
    maps = gaussian_filter(np.random.default_rng(seed).normal(size=(6, *shape)), (0, 2.5, 2.5)) * 8
    maps[:2] = 1 / (1 + np.exp(-3 * maps[:2] + np.array([0, 2])[:, None, None]))
    return maps.astype(np.float32)


@pytest.mark.parametrize("method", ["square", "asm", "acm"])
def test_a_house_gets_its_four_corners_with_no_half_pixel_shift(method):
    (found,) = redraw(HOUSE, method=method)
    assert count_vertices(array(found)) == 4
    assert shapely.hausdorff_distance(found, HOUSE) < 0.3


@pytest.mark.parametrize("method", METHODS)
def test_a_courtyard_stays_a_hole(method):
    (found,) = redraw(COURTYARD, method=method)
    assert len(found.interiors) == 1
    assert iou(found, COURTYARD) > 0.92


@pytest.mark.parametrize("method", ["square", "asm"])
def test_a_shed_survives_but_a_faint_gap_in_a_wall_makes_no_sliver(method):
    shed = affinity.rotate(box(40, 40, 47, 47), 20)
    assert iou(redraw(shed, method=method)[0], shed) > 0.8
    maps = ideal_maps(array(box(10, 20, 48, 70), box(48, 20, 86, 70)), (96, 96))
    maps[1, 36:54, 42:54] = 1
    maps[1, 41:49, 46:50] = 0.4
    assert len(polygonize(maps, PolygonizeConfig(method)).polygons) == 2


@pytest.mark.parametrize("method", ["square", "asm"])
def test_neighbours_share_one_wall(method):
    found = redraw(*TERRACE, method=method)
    assert count_vertices(found) == 12
    assert best_ious(TERRACE, found).min() > 0.95
    assert shapely.coverage_is_valid(found)
    block = shapely.union_all(found)
    assert (block.geom_type, len(block.interiors)) == ("Polygon", 0)
    assert len(redraw(*TERRACE, method="acm")) == 1


@pytest.mark.parametrize("method", METHODS)
def test_the_frame_closes_buildings_that_it_cuts(method):
    truth = [box(0, 0, 30, 40), box(60, 50, 96, 80)]
    found = redraw(*truth, method=method)
    assert best_ious(truth, found).min() > 0.93
    assert shapely.total_bounds(found)[:3].tolist() == [0, 0, 96]


@pytest.mark.parametrize("method", ["square", "asm", "acm"])
def test_a_field_45_degrees_off_makes_no_saw_teeth(method):
    maps = ideal_maps(array(HOUSE), (96, 96))
    maps[2:] = right_angled(np.full((96, 96), np.radians(70)))
    found = polygonize(maps, PolygonizeConfig(method)).polygons
    assert count_vertices(found) <= 8
    assert iou(found[0], HOUSE) > 0.9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(40, 50), (1, 1), (2, 30)])
def test_empty_and_full_maps(method, shape):
    maps = np.zeros((6, *shape), np.float32)
    assert len(polygonize(maps, PolygonizeConfig(method)).polygons) == 0
    maps[0] = 1
    assert polygonize(maps, PolygonizeConfig(method, min_area=0)).polygons[0].area == shape[0] * shape[1]


@pytest.mark.parametrize("method", METHODS)
def test_any_maps_give_valid_polygons_inside_the_image(method):
    for seed in range(12):
        polygons, scores = polygonize(noise_maps(seed, (70, 90)), PolygonizeConfig(method))
        assert_clean(polygons)
        assert shapely.covers(box(0, 0, 90, 70), polygons).all()
        assert ((scores > (0 if method == "square" else 0.5)) & (scores <= 1)).all()


@pytest.mark.parametrize(("method", "square_share"), [("square", 0.85), ("asm", 0.5)])
def test_real_outlines_are_recovered(samples, method, square_share):
    scenes = find_scenes([samples / "polygons/banepa_coco/val"])
    tiles, scored = Tiles(scenes, Imagery.measure([scenes[0].raster]), 768), []
    for tile in map(tiles.sample, range(len(tiles))):
        maps = ideal_maps(tile.polygons, tile.valid.shape)
        scored.append(score_tile(tile, maps, polygonize(maps, PolygonizeConfig(method))))
    scores = summarise(scored)
    assert scores["ap"] >= 0.85
    assert scores["vertex_ratio"] <= 1.2
    assert scores["square_share"] >= square_share
    assert scores["overlaps"] == 0


def in_strips(maps, rows):
    strips = (maps[:, top : top + rows] for top in range(0, maps.shape[1], rows))
    return polygonize_strips(strips, maps.shape[1:], PolygonizeConfig()).polygons


@pytest.mark.parametrize("rows", [50, 170])
def test_buildings_and_shared_walls_stay_whole_across_strips(rows):
    terrace = [affinity.rotate(box(40, 20 + 30 * i, 80, 50 + 30 * i), 3, origin=(60, 300)) for i in range(19)]
    truth = [*terrace, box(120, 30, 150, 560)]
    found = in_strips(ideal_maps(array(*truth), (620, 170)), rows)
    assert len(found) == len(truth)
    assert best_ious(truth, found).min() > 0.95
    assert shapely.coverage_is_valid(found)
    assert [len(block.interiors) for block in shapely.union_all(found).geoms] == [0, 0]


def test_strips_of_any_maps_agree_with_the_whole():
    maps = noise_maps(0, (700, 120))
    whole, found = polygonize(maps, PolygonizeConfig()).polygons, in_strips(maps, 150)
    assert_clean(found)
    assert abs(len(found) - len(whole)) <= 1
    assert iou(shapely.union_all(found), shapely.union_all(whole)) > 0.99


def test_an_endless_building_is_cut_and_nothing_is_lost(monkeypatch):
    monkeypatch.setattr(inference, "MAX_BUILDING", 200)
    found = in_strips(np.stack([np.ones((900, 30)), *np.zeros((5, 900, 30))]), 100)
    assert_clean(found)
    assert len(found) > 1
    assert shapely.area(found).sum() == 900 * 30


class Echo(torch.nn.Module):
    """Gives its first two bands as logits, and a field along the first one's gradient, as a perfect network might."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, image):
        dy, dx = torch.gradient(image[:, 0], dim=(1, 2))
        z = torch.complex(dx, dy)
        return image[:, :2], torch.stack([(z**4).real, (z**4).imag, (z**2).real, (z**2).imag], dim=1)


@pytest.mark.parametrize("shape", [(150, 333), (20, 64), (65, 17)])
def test_blended_tiles_equal_one_pass(shape):
    image, valid = noise_maps(1, shape)[:2], np.ones(shape, bool)
    valid[:10, :10] = False

    def read(window):
        left, top, right, bottom = window
        assert max(right - left, bottom - top) <= 64
        return image[:, top:bottom, left:right], valid[top:bottom, left:right]

    blended = np.concatenate(list(predict_strips(Echo(), read, shape, TileConfig(64, 24))), axis=1)
    assert np.abs(blended - predict_maps(Echo(), image, valid))[:2].max() < 1e-5
    assert not blended[:, :10, :10].any()


def test_flip_and_turn_maps_each_field_back():
    image, valid = noise_maps(2, (30, 44))[:2] * 4, np.ones((30, 44), bool)
    assert np.abs(predict_maps(Echo(), image, valid, views=8) - predict_maps(Echo(), image, valid)).max() < 1e-5
