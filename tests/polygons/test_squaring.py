"""The default polygoniser: square corners, shared walls, and shapes that are not square."""

import numpy as np
import pytest
import shapely
from scipy.ndimage import gaussian_filter
from shapely import affinity, box

from benchmarks.polygons_odd_shapes import ious_without_and_with_squaring
from tasks.polygons.data.targets import ideal_maps
from tasks.polygons.geometry.frame_field import EDGE, INTERIOR, right_angled
from tasks.polygons.metrics import count_vertices, square_corners
from tasks.polygons.predict import stretches
from tasks.polygons.predict.polygonize import PolygonizeConfig, polygonize
from tests.polygons.shapes import HOUSE, TERRACE, array, assert_clean, best_ious, iou

SHAPE = (96, 96)
FRONTS = (30, 30, 38, 26)
ROW = [affinity.rotate(box(12 + 18 * i, y, 30 + 18 * i, 68), 20, origin=(48, 48)) for i, y in enumerate(FRONTS)]


def hazy_maps(polygons, degrees, seed=0):
    """Maps as a network gives them: blurred, with faint and wavering edges, and a field that is a little off."""
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(3, *SHAPE)), (0, 3, 3))
    noise /= noise.std()
    masks = gaussian_filter(ideal_maps(array(*polygons), SHAPE)[:2], (0, 1, 1))
    masks[INTERIOR] = gaussian_filter(masks[INTERIOR], 1.5) + 0.08 * noise[0]
    masks[EDGE] *= 0.95 + 0.05 * noise[1]
    return np.concatenate([masks.clip(0, 1), right_angled(np.radians(degrees + 2 * noise[2]))])


def found_in(maps, **options):
    return polygonize(maps, PolygonizeConfig(**options)).polygons


@pytest.mark.parametrize("seed", range(3))
def test_a_stepped_row_gets_square_corners_and_shared_walls(seed):
    found = found_in(hazy_maps(ROW, 20, seed))
    assert len(found) == 4
    assert best_ious(ROW, found).min() > 0.88
    assert square_corners(found, SHAPE) == (16, 16)
    assert shapely.area(shapely.oriented_envelope(found)) == pytest.approx(shapely.area(found), rel=1e-3)
    assert shapely.coverage_is_valid(found)
    block = shapely.union_all(found)
    assert (block.geom_type, len(block.interiors)) == ("Polygon", 0)


def test_slanted_and_round_buildings_keep_their_shapes():
    without, squared = ious_without_and_with_squaring(range(3))
    assert len(squared) > 30
    assert (squared - without).min() > -0.02


def test_a_slanted_wall_makes_no_stairs_where_the_field_misses_it():
    wedge = shapely.Polygon([(15, 20), (80, 20), (80, 45), (15, 75)])
    (found,) = found_in(hazy_maps([wedge], 0))
    assert count_vertices(array(found)) == 4
    assert square_corners(array(found), SHAPE) == (2, 4)
    assert iou(found, wedge) > 0.95


def test_a_gap_in_a_wall_does_not_join_two_houses():
    maps = ideal_maps(array(box(10, 20, 48, 70), box(48, 20, 86, 70)), SHAPE)
    maps[EDGE, 40:48, 42:54] = 0
    assert len(found_in(maps, method="asm")) == 1
    assert shapely.area(found_in(maps)) == pytest.approx([1900, 1900], rel=0.02)


def test_a_hole_with_no_walls_is_roof_unless_it_is_nodata():
    maps = ideal_maps(array(box(10, 10, 86, 86)), SHAPE)
    maps[INTERIOR, 35:60, 35:60] = 0.2
    assert shapely.get_num_interior_rings(found_in(maps)).tolist() == [0]
    maps[:, 35:60, 35:60] = 0
    assert shapely.get_num_interior_rings(found_in(maps)).tolist() == [1]


def test_a_clear_outline_scores_above_a_faint_one_and_above_a_merged_pair():
    def score(maps):
        (only,) = polygonize(maps, PolygonizeConfig()).scores
        return only

    clear, faint, pair = (ideal_maps(array(box(10, 20, 86, 70)), SHAPE) for _ in range(3))
    faint[EDGE] *= 0.3
    pair[EDGE, 23:67, 46:50] = 0.4
    assert score(faint) < score(clear) > score(pair)


def test_a_block_does_not_depend_on_its_place_or_on_other_blocks(monkeypatch):
    monkeypatch.setattr(stretches, "BATCH", 100)
    alone = np.pad(hazy_maps(ROW, 20), ((0, 0), (8, 8), (8, 8)))
    others = [np.pad(hazy_maps(*town), ((0, 0), (8, 8), (5, 8))) for town in (([HOUSE], 25), (TERRACE, 15))]
    expected, found = found_in(alone), found_in(np.concatenate([*others, alone], axis=2))
    found = shapely.transform(found, lambda xy: xy - (2 * 109, 0))
    assert len(found) == 8
    assert best_ious(expected, found).min() > 1 - 1e-6


@pytest.mark.parametrize(
    "options", [{}, {"tolerance": 0, "min_wall": 0, "min_area": 0}, {"tolerance": 9, "min_wall": 20}]
)
def test_white_noise_gives_valid_polygons(options):
    rng = np.random.default_rng(0)
    for _ in range(6):
        assert_clean(found_in(rng.random((6, *rng.integers(1, 40, 2)), np.float32), **options))
