"""Only the ground inside --area is learnt, scored and held out, and adjoining files are one town."""

import numpy as np
import pytest
import shapely
from rasterio import Affine
from shapely import box
from shapely.geometry import mapping

from common import UserError
from tasks.polygons.data.dataset import CropConfig, Crops, Tiles
from tasks.polygons.data.demo import ORIGIN, PIXEL_SIZE, write_geotiff
from tasks.polygons.data.splits import load_data, load_val_scenes, measure_imagery
from tests.polygons.files import areas, on_the_ground, painted, write_labels, write_layer, write_photo
from train_polygons import Config

SIDE = 384
HOUSES = [box(x, y, x + 20, y + 20) for x in range(6, SIDE, 32) for y in range(6, SIDE, 32)]
WEDGE = shapely.Polygon([(0, 0), (SIDE, 0), (0, SIDE)])


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path / "cache"))


def write_town(folder, area=None, pieces=1, east=0):
    """A grid of files, in which only the houses that reach into the area are labelled."""
    pixels, side = painted(*HOUSES, side=SIDE), SIDE // pieces
    for top in range(0, SIDE, side):
        for left in range(0, SIDE, side):
            corner = np.add(ORIGIN, ((east + left) * PIXEL_SIZE, -top * PIXEL_SIZE))
            transform = Affine(PIXEL_SIZE, 0, corner[0], 0, -PIXEL_SIZE, corner[1])
            piece = pixels[:, top : top + side, left : left + side]
            write_geotiff(folder / f"{top}_{left}.tif", piece, transform=transform)
    mapped = shapely.transform(
        [house for house in HOUSES if not area or house.intersects(area)], lambda xy: np.add(xy, (east, 0))
    )
    write_labels(folder / "labels.geojson", list(map(on_the_ground, mapped)))
    if area:
        write_labels(folder / "done.geojson", [on_the_ground(area)])
    return {"data": (folder,), "area": folder / "done.geojson"}


def all_tiles(scenes, cfg, size=128):
    tiles = Tiles(scenes, measure_imagery(scenes, cfg), size)
    return [tiles.sample(number) for number in range(len(tiles))]


def valid_pixels(scenes, cfg):
    return sum(tile.valid.sum() for tile in all_tiles(scenes, cfg))


@pytest.mark.parametrize(
    ("area", "pieces"),
    [(WEDGE, 1), (WEDGE, 3), (box(0, 300, 90, 384) | box(290, 280, 384, 384), 3), (box(0, 124, 384, 250), 3)],
)
def test_training_and_the_hold_out_share_the_area(tmp_path, area, pieces):
    cfg = Config(**write_town(tmp_path / "town", area, pieces))
    train, val_sets = load_data(cfg, lazy=True)
    learnt, scored = valid_pixels(train, cfg), valid_pixels(val_sets["val"], cfg)
    assert learnt + scored == pytest.approx(area.area, rel=0.01)
    assert 0.075 < scored / area.area < 0.3
    for tile in all_tiles(val_sets["val"], cfg):
        assert tile.valid.any()
        assert shapely.area(tile.polygons).sum() == pytest.approx((tile.image[0][tile.valid] > 0.5).sum(), abs=60)

    crops = Crops(train, measure_imagery(train, cfg), CropConfig(48, jitter=0, seek_buildings=0))
    assert len(crops) == pytest.approx(learnt / 48**2, abs=len(train))
    samples = [crops.sample(number % len(crops), np.random.default_rng(number)) for number in range(24)]
    samples += [crops.plain_sample(number) for number in range(0, len(crops), 4)]
    valid, roof, label = (np.stack([sample[key] for sample in samples]) for key in ("valid", "image", "interior"))
    assert valid.mean() > 0.75
    assert (((roof[:, 0] > 0.5) != (label > 0.5)) * valid).sum() < 0.01 * valid.sum()  # no roof is learnt as ground


def test_the_area_is_no_label_and_a_change_to_it_is_noticed(tmp_path, warnings):
    cfg = Config(**write_town(tmp_path / "town", box(0, 0, 64, 32)), pixel_size=2 * PIXEL_SIZE)
    (scene,) = load_data(cfg)[0]
    assert (areas(scene), warnings.text) == ([400, 400], "")
    assert valid_pixels([scene], cfg) == pytest.approx(0.85 * 32 * 16, rel=0.1)
    write_labels(cfg.area, [mapping(box(-180, -90, 180, 90))])
    assert load_data(cfg)[0][0].area is None


def test_a_validation_set_elsewhere_is_scored_whole(tmp_path, warnings):
    options = write_town(tmp_path / "town", box(200, 0, SIDE + 8, SIDE))  # it grazes the next town
    write_town(tmp_path / "next", east=SIDE)
    cfg = Config(**options, val_data=(str(tmp_path / "next"),))
    assert valid_pixels(load_data(cfg)[1]["val"], cfg) == SIDE**2
    assert "is scored whole" in warnings.text

    cfg.data, cfg.given_options = (), frozenset({"area"})  # as in `eval --val_data next --area done.geojson`
    write_labels(cfg.area, [on_the_ground(box(200, 0, SIDE + 30, SIDE))])
    assert valid_pixels(load_val_scenes(cfg)["val"], cfg) == 30 * SIDE


def test_the_area_as_a_layer_beside_the_buildings(tmp_path):
    write_geotiff(tmp_path / "town/a.tif", painted(*HOUSES))
    write_layer(tmp_path / "town/project.gpkg", HOUSES[:2], layer="mine")
    write_layer(tmp_path / "town/project.gpkg", [box(0, 0, 30, 30), box(0, 30.3, 30, 60)], layer="AOI")
    (scene,) = load_data(Config(data=(tmp_path / "town",), area=tmp_path / "town/project.gpkg"))[0]
    assert (areas(scene), scene.area.area) == ([400, 400], pytest.approx(1800))


@pytest.mark.parametrize("sign", [1, -1])
def test_an_area_in_pixels(tmp_path, sign):
    write_photo(tmp_path / "town/a.png", painted(*HOUSES)[0])
    write_labels(tmp_path / "town/a.geojson", [mapping(HOUSES[0])])
    write_labels(tmp_path / "done.geojson", [mapping(box(0, 0, 30, sign * 40))])
    (scene,) = load_data(Config(data=(tmp_path / "town",), area=tmp_path / "done.geojson"))[0]
    assert scene.area.equals(box(0, 0, 30, 40))


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        (on_the_ground(box(900, 0, 990, 90)), "meets no image. The likely cause is the CRS"),
        (on_the_ground(box(200, 200, 300, 300)), "No labelled building"),
        (on_the_ground(shapely.LineString([(0, 0), (90, 90)])), "holds no polygon"),
    ],
)
def test_an_area_that_is_of_no_use_is_refused(tmp_path, geometry, message):
    cfg = Config(**write_town(tmp_path / "town", box(0, 0, 64, 64)))
    write_labels(cfg.area, [geometry])
    with pytest.raises(UserError, match=message):
        load_data(cfg)


def test_predict_takes_only_an_area_that_it_is_given(tmp_path):
    for given, expected in (({"mode"}, None), ({"mode", "area"}, tmp_path)):
        cfg = Config(mode="predict", area=tmp_path)
        cfg.given_options = frozenset(given)
        cfg.validate()
        assert cfg.area == expected


def test_adjoining_files_are_one_mosaic_without_the_held_out_ones(tmp_path):
    data = write_town(tmp_path / "town", pieces=3)["data"]
    (town,), val_sets = load_data(Config(data=data))
    (held,) = val_sets["val"]
    assert len(town.raster.parts) == 8
    assert held.raster.path not in [part.path for part in town.raster.parts]
    assert len(load_data(Config(data=data, mosaic=False))[0]) == 8


def test_ground_under_a_validation_image_is_not_trained_on(tmp_path, warnings):
    data = write_town(tmp_path / "town", pieces=3)["data"]
    write_town(tmp_path / "next", east=SIDE - 160)
    cfg = Config(data=data, val_data=(str(tmp_path / "next"),))
    assert valid_pixels(load_data(cfg)[0], cfg) == pytest.approx((SIDE - 160) * SIDE, rel=0.01)
    assert "of the training ground lies under validation images" in warnings.text


def test_a_small_tile_under_a_far_larger_validation_image_is_not_trained_on(tmp_path):
    data = write_town(tmp_path / "town", pieces=3)["data"]
    coarse = 24 * PIXEL_SIZE  # it ends where the first column of tiles does, and has 5,000 times the ground of one
    west = ORIGIN[0] + SIDE // 3 * PIXEL_SIZE - SIDE * coarse
    transform = Affine(coarse, 0, west, 0, -coarse, ORIGIN[1])
    write_geotiff(tmp_path / "wide/a.tif", painted(side=SIDE), transform=transform)
    write_labels(tmp_path / "wide/labels.geojson", [on_the_ground(box(-900, 100, -600, 400))])
    (town,), _ = load_data(Config(data=data, val_data=(str(tmp_path / "wide"),)))
    assert len(town.raster.parts) == 6
