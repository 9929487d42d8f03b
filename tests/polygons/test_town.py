"""Predicting a town of many files, and the files that come of it."""

import json
import shutil
import subprocess

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from shapely import affinity

from common import UserError
from tasks.polygons.data.demo import PIXEL_SIZE
from tasks.polygons.data.formats.crs import LON_LAT, reproject
from tasks.polygons.data.formats.layouts import find_scenes
from tasks.polygons.predict import inference, sweep
from tasks.polygons.predict.export import write_predictions
from tasks.polygons.predict.selection import OutputConfig
from tests.polygons.files import on_the_ground, write_labels, write_photo
from tests.polygons.shapes import assert_clean, best_ious
from tests.polygons.towns import TURN, picture_of, predictor, street, write_grid, write_piece

SHAPE = (180, 220)
HOUSES = street(*SHAPE[::-1])
IMAGE = picture_of(HOUSES, SHAPE)


def predict(data, output, area=None, **options):
    model = predictor(area=area, output=OutputConfig(**options))
    write_predictions(output, find_scenes([data], need_labels=False), model)
    return model


def read(path, raster):
    """The polygons of a GeoJSON file, in a raster's pixels."""
    polygons = shapely.get_parts(shapely.from_geojson(path.read_text()))
    return shapely.transform(polygons, lambda xy: raster.to_pixels(reproject(xy, LON_LAT, raster.crs)))


def assert_found(found, houses=HOUSES):
    assert len(found) == len(houses)
    assert best_ious(houses, found).min() > 0.9


@pytest.mark.parametrize(("zoom", "overlap"), [(1.7, 0), (1, 15)])
def test_a_raster_cut_into_a_grid_of_files_gives_the_same_buildings(tmp_path, zoom, overlap):
    image = picture_of(HOUSES, SHAPE, zoom)
    raster = write_piece(tmp_path / "one/whole.tif", image, zoom=zoom)
    files = write_grid(tmp_path / "grid", image, round(77 * zoom), overlap, zoom)
    predict(tmp_path / "one", tmp_path / "of_one")
    predict(tmp_path / "grid", tmp_path / "of_grid")
    assert (tmp_path / "of_grid/buildings.geojson").read_text() == (tmp_path / "of_one/whole.geojson").read_text()
    found = read(tmp_path / "of_grid/buildings.geojson", raster)
    assert_found(shapely.transform(found, lambda xy: xy / zoom))

    results = json.loads((tmp_path / "of_grid/predictions.json").read_text())
    assert len(results) > len(found)
    for file in files:
        pieces = read(tmp_path / f"of_grid/{file.path.stem}.geojson", file)
        on_it = shapely.union_all(read(tmp_path / "of_grid/buildings.geojson", file)) & shapely.box(*file.box)
        assert shapely.area(pieces).sum() == pytest.approx(on_it.area, abs=30 * zoom**2)  # specks are dropped
        own = [result["bbox"][:2] for result in results if result["file_name"] == file.path.name]
        assert np.reshape(own, (-1, 2)) == pytest.approx(shapely.bounds(pieces)[:, :2], abs=0.01)
        assert (tmp_path / f"of_grid/{file.path.stem}_polygons.png").exists()


def test_the_predictor_takes_a_folder_or_a_list_of_one_town(tmp_path):
    files = write_grid(tmp_path, IMAGE, 77)
    for result in (predictor()(tmp_path), predictor()([str(file.path) for file in files])):
        assert result.raster.shape == SHAPE
        assert_found(result.polygons)
    with pytest.raises(UserError, match="lie apart"):
        predictor()([files[0].path, files[-1].path])


def test_a_folder_of_map_tiles_is_a_town(tmp_path):
    image = picture_of(HOUSES, (256, 256))
    for x, y in np.ndindex(2, 2):
        tile = image[:, 128 * y : 128 * (y + 1), 128 * x : 128 * (x + 1)]
        write_photo(tmp_path / f"20/{773380 + x}/{440482 + y}.png", tile.transpose(1, 2, 0))
    result = predictor(pixel_size=0.265)(tmp_path)
    assert_found(result.polygons)
    assert shapely.bounds(result.lon_lat)[0, :2] == pytest.approx((85.519, 27.634), abs=0.001)

    scenes = find_scenes([tmp_path], need_labels=False, tile_names="xyz")
    write_predictions(tmp_path / "out", scenes, predictor(pixel_size=0.265))
    stems = {result["stem"] for result in json.loads((tmp_path / "out/predictions.json").read_text())}
    assert stems == {f"{773380 + x}/{440482 + y}" for x, y in np.ndindex(2, 2)}


def test_a_wide_town_goes_through_in_swaths_and_stays_whole(tmp_path, monkeypatch):
    houses = street(1100, 130)
    raster = write_piece(tmp_path / "in/wide.tif", picture_of(houses, (130, 1100)))
    widths, polygonize = [], inference.polygonize
    monkeypatch.setattr(sweep, "SWATH", 256)
    monkeypatch.setattr(
        inference, "polygonize", lambda maps, cfg: widths.append(maps.shape[2]) or polygonize(maps, cfg)
    )
    predict(tmp_path / "in", tmp_path / "out", probability=True)
    found = read(tmp_path / "out/buildings.geojson", raster)
    assert_found(found, houses)
    assert shapely.coverage_is_valid(found)
    assert len(shapely.coverage_union_all(found).geoms) == len(houses) / 2
    assert max(widths) < 500
    with rasterio.open(tmp_path / "out/probability.tif") as dataset:
        assert np.array_equal(dataset.read(1) > 0.5, picture_of(houses, (130, 1100))[0] > 127)
        assert dataset.read_masks(1).all()


def test_the_gaps_of_a_town_and_ground_outside_the_area_skip_the_network(tmp_path):
    for step in range(8):  # a diagonal, whose box has 8 times its ground
        image = np.pad(IMAGE[:, :64, :64], ((0, 0), (64 * step, 0), (64 * step, 0)))
        write_piece(tmp_path / f"road/{step}.tif", image, (64 * step, 64 * step, 64 * step + 64, 64 * step + 64))
    assert predict(tmp_path / "road", tmp_path / "of_road").model.pixels == 10 * 152**2  # of 16 tiles

    houses = street(1100, 130)
    raster = write_grid(tmp_path / "in", picture_of(houses, (130, 1100)), 400)[0]
    area = shapely.box(0, 0, 100, 130)
    write_labels(tmp_path / "area.geojson", [on_the_ground(area)])
    model = predict(tmp_path / "in", tmp_path / "out", tmp_path / "area.geojson")
    inside = houses[shapely.within(shapely.centroid(houses), area)]
    assert not shapely.within(inside, area).all()
    assert_found(read(tmp_path / "out/buildings.geojson", raster), inside)
    assert model.model.pixels < 130 * 400
    assert {path.stem for path in (tmp_path / "out").glob("*.geojson")} == {"buildings", "part_0"}


def test_a_second_date_gets_its_own_files_and_adds_no_building(tmp_path):
    raster = write_piece(tmp_path / "in/2020.tif", IMAGE)
    write_piece(tmp_path / "in/2024.tif", picture_of(HOUSES[:4], SHAPE))
    write_piece(tmp_path / "in/deep.tif", IMAGE.astype(np.uint16) * 9)
    predict(tmp_path / "in", tmp_path / "out")
    for name, houses in {"buildings": HOUSES, "2020": HOUSES, "2024": HOUSES[:4]}.items():
        assert_found(read(tmp_path / f"out/{name}.geojson", raster), houses)
    assert len(read(tmp_path / "out/deep.geojson", raster)) > 0


def test_a_damaged_file_is_skipped_and_its_town_is_not(tmp_path, warnings):
    files = write_grid(tmp_path / "in", IMAGE, 77)
    scenes = find_scenes([tmp_path / "in"], need_labels=False)
    files[-1].path.write_bytes(files[-1].path.read_bytes()[:600])
    write_predictions(tmp_path / "out", scenes, predictor())
    assert "skipped 1 of 9" in warnings.text
    assert len(list((tmp_path / "out").glob("part_*.geojson"))) == 8
    assert len(read(tmp_path / "out/buildings.geojson", files[0])) == len(HOUSES)


def test_a_prediction_that_fails_keeps_the_earlier_one(tmp_path):
    raster = write_piece(tmp_path / "in/a.tif", IMAGE)
    scenes = find_scenes([tmp_path / "in"], need_labels=False)
    write_predictions(tmp_path / "out", scenes, predictor())
    raster.path.write_bytes(raster.path.read_bytes()[:600])
    with pytest.raises(UserError, match="unusable"):
        write_predictions(tmp_path / "out", scenes, predictor())
    assert_found(read(tmp_path / "out/buildings.geojson", raster))


def test_small_unsure_and_mapped_buildings_are_left_out(tmp_path):
    shed, faint = affinity.rotate(shapely.box(225, 140, 238, 153), TURN), HOUSES[4:6]
    image = picture_of(np.append(HOUSES, shed), (180, 250))
    image[0] -= (0.4 * picture_of(faint, (180, 250))[0]).astype(np.uint8)
    raster = write_piece(tmp_path / "a.tif", image)
    mapped = [on_the_ground(shapely.transform(HOUSES[0], lambda xy: xy + 2)), on_the_ground(HOUSES[2])]
    write_labels(tmp_path / "osm.geojson", mapped, [{"building": "yes"}, {"landuse": "grass"}])

    everything = predictor()(raster)
    assert len(everything.polygons) == len(HOUSES) + 1
    is_faint = shapely.intersects(shapely.centroid(everything.polygons), shapely.union_all(faint))
    score = (everything.scores[is_faint].max() + everything.scores[~is_faint].min()) / 2
    assert_found(predictor(output=OutputConfig(min_area=200 * PIXEL_SIZE**2))(raster).polygons)
    options = OutputConfig(min_score=score, mapped=tmp_path / "osm.geojson")
    assert_found(predictor(output=options)(raster).polygons, np.delete(np.append(HOUSES, shed), [0, 4, 5]))
    with pytest.raises(UserError, match="no georeference"):
        predictor(output=options)(image)
    with pytest.raises(UserError, match="image_pixel_size"):
        predictor(None, output=OutputConfig(min_area=5))(image)


def test_gdal_reads_every_output(tmp_path):
    files = write_grid(tmp_path / "in", picture_of(HOUSES, SHAPE, 2), 200, zoom=2)
    write_piece(tmp_path / "in/z_empty.tif", np.full((3, 40, 40), 9, np.uint8), crs="EPSG:32633")
    write_piece(tmp_path / "in/z_far.tif", IMAGE[:, :60, :70], crs="EPSG:32632")
    for _ in range(2):  # an earlier prediction is replaced
        predict(tmp_path / "in", out := tmp_path / "out", geopackage=True, probability=True)

    assert pyogrio.list_layers(out / "buildings.gpkg").tolist() == [
        ["buildings", "Polygon"],
        ["buildings_2", "Polygon"],
    ]
    meta, _, outlines, (_, scores, areas) = pyogrio.raw.read(out / "buildings.gpkg", layer="buildings")
    polygons = shapely.from_wkb(outlines)
    assert meta["crs"] == "EPSG:32631"
    assert_clean(polygons)
    assert_found(shapely.transform(polygons, lambda xy: files[0].to_pixels(xy) / 2))
    assert areas == pytest.approx(shapely.area(polygons), rel=0.01)
    assert np.array_equal(scores, pyogrio.raw.read(out / "buildings.geojson")[3][-2][: len(HOUSES)])
    with rasterio.open(out / "probability/part_0.tif") as dataset:
        assert dataset.crs == files[0].crs
        assert dataset.res == pytest.approx((PIXEL_SIZE, PIXEL_SIZE), rel=0.01)
        assert min(value for (value,) in dataset.sample(shapely.get_coordinates(shapely.centroid(polygons)))) > 0.9

    assert not list(out.rglob(".*"))
    for path in [*out.glob("*.geojson"), out / "buildings.gpkg"]:
        count = sum(pyogrio.read_info(path, layer=name)["features"] for name, _ in pyogrio.list_layers(path))
        if shutil.which("ogrinfo"):
            done = subprocess.run(["ogrinfo", "-ro", "-al", path], capture_output=True, text=True, check=True)
            assert (done.stdout.count("POLYGON (("), done.stderr) == (count, "")


def test_labels_and_inputs_are_never_replaced(tmp_path):
    write_piece(tmp_path / "in/buildings.tif", IMAGE)
    predict(tmp_path / "in", out := tmp_path / "out")
    assert (out / "buildings/buildings.geojson").read_text() == (out / "buildings.geojson").read_text()
    with pytest.raises(UserError, match="is an input"):
        predict(tmp_path / "in", out, mapped=out / "buildings.geojson")
    for name in ("buildings.gpkg", "buildings.geojson"):
        (out / name).write_text("precious")
        with pytest.raises(UserError, match=f"{name} is no earlier prediction"):
            predict(tmp_path / "in", out, geopackage=True)
        assert (out / name).read_text() == "precious"
