"""Scores against hand-worked cases, and the output formats."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from pycocotools import mask as coco_mask
from rasterio import Affine
from shapely import box

from common import UserError
from tasks.polygons.data.dataset import Tile
from tasks.polygons.data.demo import write_geotiff
from tasks.polygons.data.formats.labels import Notes, coco_polygons
from tasks.polygons.data.formats.layouts import Scene
from tasks.polygons.data.formats.rasters import Raster, open_raster
from tasks.polygons.data.targets import ideal_maps
from tasks.polygons.geometry.frame_field import right_angled
from tasks.polygons.metrics import max_tangent_angles, polis, score_baseline, score_tile, summarise
from tasks.polygons.predict.export import coco_results, encode_rle, image_ids, refuse_to_replace_labels, write_geojson
from tasks.polygons.predict.polygonize import Buildings
from tests.polygons.shapes import COURTYARD, HOUSE, TERRACE, array, iou


def tile_of(truth, index=0, side=96):
    return Tile(index, np.zeros((3, side, side)), np.ones((side, side), bool), array(*truth))


def buildings(*polygons):
    return Buildings(array(*polygons), np.full(len(polygons), 0.9))


def score(truth, found, index=0, side=96):
    return score_tile(tile_of(truth, index, side), ideal_maps(array(*found), (side, side)), buildings(*found))


def test_a_perfect_answer_scores_perfectly():
    scores = summarise([score(TERRACE, TERRACE), score([COURTYARD], [COURTYARD], 1), score([], [], 2)])
    for name in ("iou", "iou10", "iou90", "edge_iou", "polygon_iou", "ap", "ap50", "ar", "c_iou", "vertex_ratio"):
        assert scores[name] == pytest.approx(1), name
    for name in ("polis", "mta", "field_error"):
        assert scores[name] == pytest.approx(0, abs=1e-3), name


def test_a_shifted_box_with_a_needless_vertex():
    found = shapely.Polygon([(14, 10), (30, 10), (54, 10), (54, 50), (14, 50)])
    scores = summarise([score([box(10, 10, 50, 50)], [found])])
    assert scores["iou"] == scores["polygon_iou"] == pytest.approx(36 / 44)
    assert scores["vertex_ratio"] == 5 / 4
    assert scores["c_iou"] == pytest.approx(36 / 44 * (1 - 1 / 9))
    assert scores["polis"] == pytest.approx((8 / 5 + 8 / 4) / 2)
    assert scores["ap"] == pytest.approx(0.7)  # a match at 0.50 to 0.80


def test_angles_are_measured_in_degrees():
    gabled = shapely.Polygon([(10, 10), (30, 5), (50, 10), (50, 50), (10, 50)])
    assert max_tangent_angles(array(gabled), array(box(10, 10, 50, 50))) == pytest.approx(
        [np.degrees(np.arctan(1 / 4))]
    )
    maps = np.concatenate([np.zeros((2, 96, 96)), right_angled(np.full((96, 96), np.radians(32)))])
    assert summarise([score_tile(tile_of([HOUSE]), maps, buildings())])["field_error"] == pytest.approx(7, abs=0.01)
    baseline = summarise([score_baseline(tile_of([HOUSE]))])
    assert (baseline["field_error"], baseline["iou"]) == pytest.approx((25, HOUSE.area / 96**2), abs=0.01)


def test_square_corners_are_pooled_over_tiles_less_cuts_and_flat_vertices():
    gabled = shapely.Polygon([(10, 20), (30, 5), (50, 20), (50, 50), (30, 51), (10, 50)])  # 2 of 5
    cut = shapely.Polygon([(0, 60), (30, 60), (30, 80), (0.5, 81)])  # 2 of 2
    scores = summarise([score([HOUSE], [gabled, cut]), score([COURTYARD], [COURTYARD], 1)])
    assert scores["square_share"] == (2 + 2 + 8) / (5 + 2 + 8)
    assert scores["label_square_share"] == 1


def test_overlapping_pairs_are_counted_and_shared_walls_are_not():
    pile = [box(10, 10, 40, 40), box(30, 30, 60, 60), box(12, 12, 20, 20), box(60, 30, 80, 60)]
    assert summarise([score(TERRACE, TERRACE), score([], pile, 1), score([], pile[:2], 2)])["overlaps"] == 3


def test_finding_nothing_scores_zero_and_leaves_distances_undefined():
    scores = summarise([score([HOUSE], [])])
    assert scores["iou"] == scores["ap"] == scores["vertex_ratio"] == 0
    assert not {"polis", "mta"} & set(scores)
    assert len(polis(array(box(0, 0, 5, 5)), array(HOUSE))) == 0


def test_more_than_100_buildings_count_unless_there_is_a_cap():
    grid = [box(x, y, x + 8, y + 8) for x in range(0, 144, 12) for y in range(0, 144, 12)]
    assert summarise([score(grid, grid, side=144)])["ar"] == 1
    assert summarise([score(grid, grid, side=144)], max_detections=100)["ar"] == pytest.approx(100 / 144)


def test_the_order_of_tiles_does_not_matter_even_with_tied_scores():
    tiles = [score([HOUSE], [HOUSE], 0), score([HOUSE], [box(0, 0, 9, 9)], 1), score(TERRACE, TERRACE[:2], 2)]
    assert summarise(tiles) == summarise(tiles[::-1])


def test_a_courtyard_survives_coco():
    scene = Scene(Raster(Path("a.png"), (96, 96)), image_id=7, category_id=100)
    holed, plain = json.loads(json.dumps(coco_results(buildings(COURTYARD, HOUSE), scene, 7)))
    outer, hole = (encode_rle(shapely.Polygon(ring), (96, 96)) for ring in shapely.get_rings(COURTYARD))
    assert np.array_equal(coco_mask.decode(holed["segmentation"]), coco_mask.decode(outer) - coco_mask.decode(hole))
    for segmentation in (holed["segmentation"], holed["rings"]):
        (back,) = coco_polygons({"segmentation": segmentation}, Notes())
        assert iou(back, COURTYARD) > 0.97
    assert iou(coco_polygons(plain, Notes())[0], HOUSE) > 0.999
    assert (plain["image_id"], plain["category_id"]) == (7, 100)


def test_image_ids():
    def ids(*names):
        return image_ids([Scene(Raster(Path(name), (1, 1))) for name in names])

    assert ids("0012.jpg", "7.jpg") == [12, 7]
    assert ids("a/7.jpg", "b/7.jpg") == ids("x.jpg", "1.jpg") == [1, 2]


def exported(folder, found, **profile):
    write_geotiff(folder / "a.tif", np.ones((1, 96, 96), np.uint8), **profile)
    write_geojson(folder / "a.geojson", found, open_raster(folder / "a.tif"))
    return json.loads((folder / "a.geojson").read_text())


def test_geojson_follows_rfc_7946(tmp_path):
    on_the_central_meridian = Affine(0.5, 0, 500_000 - 24, 0, -0.5, 24)
    document = exported(tmp_path, buildings(COURTYARD), transform=on_the_central_meridian)
    assert set(document) == {"type", "features"}
    (feature,) = document["features"]
    polygon = shapely.geometry.shape(feature["geometry"])
    assert polygon.centroid.coords[0] == pytest.approx((3, 0), abs=1e-5)
    assert polygon.exterior.is_ccw
    assert not polygon.interiors[0].is_ccw
    assert feature["properties"]["area_m2"] == pytest.approx(COURTYARD.area / 4, rel=0.01)


def test_geojson_is_split_at_the_antimeridian(tmp_path):
    document = exported(tmp_path, buildings(HOUSE), crs="EPSG:4326", transform=Affine(1e-5, 0, 179.9995, 0, -1e-5, -16))
    geometry = shapely.geometry.shape(document["features"][0]["geometry"])
    assert len(geometry.geoms) == 2
    assert geometry.bounds[::2] == (-180, 180)
    assert geometry.area == pytest.approx(HOUSE.area * 1e-10, rel=1e-3)


def test_nothing_found_is_a_valid_file(tmp_path):
    assert exported(tmp_path, buildings()) == {"type": "FeatureCollection", "features": []}


def test_predictions_replace_only_predictions(tmp_path):
    for found in (buildings(HOUSE), buildings()):
        exported(tmp_path, found)
        refuse_to_replace_labels(tmp_path / "a.geojson")
    feature = {"type": "Feature", "properties": {"building": "yes"}, "geometry": shapely.geometry.mapping(HOUSE)}
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    with pytest.raises(UserError, match="would be replaced"):
        refuse_to_replace_labels(tmp_path / "a.geojson")
