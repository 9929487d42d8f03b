"""Adjoining files as one raster, their labels as one set, and map tiles placed by their names."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from rasterio.warp import Resampling, calculate_default_transform, reproject

from common import UserError
from tasks.polygons.data import imagery, towns
from tasks.polygons.data.cleaning import Notes
from tasks.polygons.data.dataset import CropConfig, Crops
from tasks.polygons.data.demo import PIXEL_SIZE, write_geotiff
from tasks.polygons.data.formats.layouts import find_scenes
from tasks.polygons.data.formats.mosaic import groups_of, join_rasters, mosaic_of, move_pixels, repeats
from tasks.polygons.data.formats.rasters import Raster, open_raster
from tasks.polygons.data.formats.tile_names import place_tiles, tile_addresses, without_covered_tiles
from tasks.polygons.data.imagery import Imagery
from tasks.polygons.data.records import Outlines, Scene
from tasks.polygons.geometry.segments import Segments, coverage
from tests.polygons.files import write_photo
from tests.polygons.shapes import best_ious
from tests.polygons.towns import picture_of, street, write_grid, write_piece

RGB = (1, 2, 3)


def waves(height=120, width=150, zoom=1):
    y, x = (np.mgrid[: height * zoom, : width * zoom] + 0.5) / zoom
    return np.rint(128 + 100 * np.stack([np.sin(x / 9), np.sin(y / 7), np.sin((x + y) / 11)])).astype(np.uint8)


def whole(raster, shape=None):
    return raster.read(raster.box, shape or raster.shape, RGB)


@pytest.mark.parametrize("overlap", [0, 9])
def test_a_grid_of_files_reads_as_the_whole_at_any_scale(tmp_path, overlap):
    image = np.random.default_rng(0).integers(1, 256, (3, 120, 150), np.uint8)
    one = mosaic_of([write_piece(tmp_path / "whole.tif", image)])
    (town,) = join_rasters(write_grid(tmp_path, image, 47, overlap)[::-1])
    assert (town.shape, town.ground.area) == ((120, 150), 120 * 150)
    assert np.array_equal(whole(town)[0], image)
    for box, shape in [(town.box, (71, 89)), ((20.3, 31.7, 99.1, 80.2), (90, 140))]:
        pixels, valid = town.read(box, shape, RGB)
        assert valid.all()
        assert np.array_equal(pixels, one.read(box, shape, RGB)[0])


def test_much_finer_files_are_read_at_a_fraction_of_their_size(tmp_path):
    town = mosaic_of(write_grid(tmp_path, waves(40, 50, zoom=9), 133, zoom=9))
    pixels, valid = whole(town, (40, 50))
    assert valid.all()
    assert np.abs(pixels - waves(40, 50).astype(int)).max() <= 5


def test_files_of_another_resolution_and_crs_leave_no_seam(tmp_path):
    left = write_piece(tmp_path / "left.tif", waves(), (0, 0, 60, 120))
    middle = write_piece(tmp_path / "middle.tif", waves(zoom=2), (120, 0, 200, 240), zoom=2)
    write_piece(tmp_path / "source.tif", waves(zoom=2), (190, 0, 300, 240), zoom=2)
    with rasterio.open(tmp_path / "source.tif") as source:  # to the next UTM zone but four, whose grid is turned
        transform, width, height = calculate_default_transform(source.crs, 32626, 110, 240, *source.bounds)
        warped = np.zeros((3, height, width), np.uint8)
        grid = {"dst_transform": transform, "dst_crs": "EPSG:32626", "resampling": Resampling.bilinear}
        reproject(rasterio.band(source, RGB), warped, dst_nodata=0, **grid)
    write_geotiff(tmp_path / "right.tif", warped, transform=transform, crs="EPSG:32626", nodata=0)
    (town,) = join_rasters([left, middle, open_raster(tmp_path / "right.tif")])
    box = move_pixels(np.array([(2.0, 2), (148, 118)]), left, town).ravel()
    pixels, valid = town.read(tuple(box), (116, 146), RGB)
    assert valid.all()
    assert np.abs(pixels - waves()[:, 2:-2, 2:-2].astype(int)).max() <= 4


def test_the_finest_file_wins_and_its_nodata_shows_the_next(tmp_path):
    coarse = write_piece(tmp_path / "a.tif", np.full((3, 40, 40), 50, np.uint8))
    patch = np.full((3, 40, 40), 200, np.uint8)
    patch[:, 20:] = 255
    fine = write_piece(tmp_path / "b.tif", patch, zoom=2, nodata=255)
    pixels, valid = whole(mosaic_of([coarse, fine]), (40, 40))
    assert valid.all()
    assert (pixels[:, :10, :20] == 200).all()
    assert (pixels == 50).sum() == 3 * (1600 - 200)


def test_each_file_keeps_its_colours_where_it_likes(tmp_path):
    left = write_piece(tmp_path / "a.tif", waves(), (0, 0, 70, 120))
    write_piece(tmp_path / "b.tif", waves()[::-1], (70, 0, 150, 120))
    with rasterio.open(tmp_path / "b.tif", "r+") as dataset:
        dataset.descriptions = ("blue", "green", "red")
    assert np.array_equal(whole(mosaic_of([left, open_raster(tmp_path / "b.tif")]))[0], waves())


def test_towns_that_lie_apart_stay_apart_and_gaps_are_nodata(tmp_path):
    files = write_grid(tmp_path, waves(120, 160), 40)  # 3 rows of 4
    chosen = [files[0], files[3], files[1], files[4], Raster(Path("photo.png"), (9, 9)), files[7], files[0]]
    assert groups_of(chosen) == [[0, 2, 3, 6], [1, 5], [4]]
    assert groups_of(chosen, overlapping_only=True) == [[0, 6], [1], [2], [3], [4], [5]]
    assert repeats(chosen) == [False] * 6 + [True]
    town = join_rasters(chosen)[0]
    assert town.ground.area == whole(town)[1].sum() == 3 * 1600
    assert not whole(town)[1][40:, 40:].any()


def test_the_value_range_of_a_sparse_town_is_measured_on_its_files(tmp_path):
    image = np.random.default_rng(0).integers(1000, 2000, (3, 1200, 1200), np.uint16)
    boxes = [(0, 200, 1200, 210), (200, 0, 210, 1200)]  # a cross, between the windows of an even grid
    town = mosaic_of([write_piece(tmp_path / f"{n}.tif", image, box) for n, box in enumerate(boxes)])
    assert Imagery.measure([town]).high == pytest.approx((1980,) * 3, abs=20)


def test_one_damaged_file_is_a_gap_and_many_are_an_error(tmp_path, warnings):
    files = write_grid(tmp_path, waves(40, 120), 40)
    files[1].path.write_bytes(b"broken")
    assert whole(mosaic_of(files))[1].sum() == 2 * 1600
    assert "part_1.tif" in warnings.text
    files[2].path.unlink()
    with pytest.raises(UserError, match=r"part_2\.tif"):
        whole(mosaic_of(files))


def labelled(files, houses, frame):
    moved = [shapely.transform(houses, lambda xy, file=file: move_pixels(xy, frame, file)) for file in files]
    return [Scene(file, Outlines(own, file, Notes())) for file, own in zip(files, moved, strict=True)]


@pytest.mark.parametrize(("overlap", "kept_pixels"), [(0, 0), (0, 1e9), (21, 0), (21, 1e9)])
def test_labels_that_the_seams_cut_are_whole_and_there_once(tmp_path, monkeypatch, overlap, kept_pixels):
    monkeypatch.setattr(towns, "KEPT_PIXELS", kept_pixels)
    houses, files = street(220, 180), write_grid(tmp_path, waves(180, 220), 50, overlap)
    (town,) = towns.join_scenes(labelled(files, houses, files[0]))
    found = town.labels.near(town.raster.box)
    assert len(found) == len(houses)
    assert best_ious(houses, found).min() > 0.995  # a corner's tip beyond a seam is a speck, which the reader drops
    corners = shapely.multipoints(shapely.get_coordinates(houses))
    assert shapely.dwithin(shapely.points(shapely.get_coordinates(found)), corners, 4).all()
    assert town.area.area == 220 * 180
    window = shapely.box(40, 40, 120, 110)
    near = shapely.intersection(town.labels.near(window.bounds), window)
    assert shapely.length(near).sum() == pytest.approx(
        shapely.length(shapely.intersection(houses, window)).sum(), abs=3
    )


def test_a_damaged_mask_is_unlabelled_ground_in_its_town(tmp_path, warnings):
    image = picture_of(street(220, 180), (180, 220))
    write_grid(tmp_path / "images", image, 110)
    masks = write_grid(tmp_path / "masks", (255 * (image[:1] > 127)).astype(np.uint8), 110)
    (town,) = towns.join_scenes(find_scenes([tmp_path]))
    masks[0].path.write_bytes(masks[0].path.read_bytes()[:400])
    assert len(town.labels.near(town.raster.box)) > 0
    assert shapely.union_all(town.unlabelled(town.raster.box)).equals(shapely.box(0, 0, 110, 110))
    assert "part_0.tif" in warnings.text


@pytest.mark.parametrize("by_block", [False, True])
def test_crops_run_across_seams_and_show_no_wall_there(tmp_path, monkeypatch, by_block):
    if by_block:
        monkeypatch.setattr(imagery, "BLOCK", 48)
        monkeypatch.setattr(imagery, "SMALL_PIXELS", 0)
        monkeypatch.setattr("tasks.polygons.data.ground.fit_the_cache", lambda _: False)
    houses = street(220, 180)
    image = picture_of(houses, (180, 220))
    files, one = write_grid(tmp_path, image, 40), write_piece(tmp_path / "whole.tif", image)
    (town,) = towns.join_scenes(labelled(files, houses, one))
    uncut = replace(labelled([one], houses, one)[0], area=town.area)
    crops, expected = (
        Crops([scene], Imagery.measure(files, (), PIXEL_SIZE), CropConfig(64)) for scene in (town, uncut)
    )
    assert (crops.views[0].read_blocks and not crops.views[0].read_whole) == by_block
    for seed in range(10):
        crop, same = (source.sample(0, np.random.default_rng(seed)) for source in (crops, expected))
        assert np.array_equal(crop["image"], same["image"])
        assert np.abs(crop["edge"] - same["edge"]).mean() < 0.002


def test_buildings_that_are_traced_from_masks_are_mended_too(tmp_path):
    houses = street(400, 180)
    ids = sum(
        (number + 1) * (coverage(Segments.of(houses[[number]]), (180, 400)) > 0.5) for number in range(len(houses))
    )
    write_grid(tmp_path / "images", waves(180, 400), 77)
    write_grid(tmp_path / "gt", ids[None].astype(np.uint8), 77)
    (town,) = towns.join_scenes(find_scenes([tmp_path]))
    found = town.labels.near(town.raster.box)
    assert len(found) == len(houses)
    assert best_ious(houses, found).min() > 0.9


def test_the_cut_where_the_imagery_ends_is_no_wall(tmp_path):
    files = write_grid(tmp_path, waves(80, 80), 40)[:3]
    (town,) = towns.join_scenes(labelled(files, np.array([shapely.box(50, 20, 70, 60)]), files[0]))
    (house,) = town.labels.near(town.raster.box)
    assert (house & town.area).area == pytest.approx(20 * 20)
    assert house.bounds[3] >= 44


def test_labels_come_from_the_file_that_is_shown(tmp_path):
    image = waves(40, 100)
    collared = np.where(np.arange(100) < 40, image, 0).astype(np.uint8)
    files = [write_piece(tmp_path / "a.tif", collared, (0, 0, 70, 40))]
    files.append(write_piece(tmp_path / "b.tif", image, (20, 0, 100, 40)))
    hidden, shown = shapely.box(25, 10, 35, 30), shapely.box(50, 10, 60, 30)
    scenes = labelled(files[:1], np.empty(0, object), files[0]) + labelled(
        files[1:], np.array([hidden, shown]), files[0]
    )
    (town,) = towns.join_scenes(scenes)
    assert shapely.bounds(town.labels.near(town.raster.box)) == pytest.approx(np.array([shown.bounds]))


@pytest.mark.parametrize(
    "name",
    [
        "19/386690/220241.png",
        "tiles/19/386690/220241@2x.jpg",
        "OAM-386690-220241-19.png",
        "town2_19_386690_220241.png",
        "386690_220241_19_rgb.png",
        "z19_y220241_x386690.png",
    ],
)
def test_a_tile_lies_where_its_name_says(name):
    (tile,) = place_tiles([Raster(Path(name), (512, 512))])
    west, east = (360 * x / 2**19 - 180 for x in (386690, 386691))
    north, south = (np.degrees(np.arctan(np.sinh(np.pi * (1 - y / 2**18)))) for y in (220241, 220242))
    assert tile.to_lon_lat(tile.corners()[::2]).ravel() == pytest.approx([west, north, east, south], abs=1e-9)
    assert tile.pixel_size == pytest.approx((0.1323, 0.1323), abs=1e-4)  # and not Web Mercator's 0.149


@pytest.mark.parametrize(
    "name", ["2021/05/17.png", "20/11/05.png", "austin_1024_512_18.png", "DJI_20230412_123456_19.png", "a_3_4_5.png"]
)
def test_other_numbers_are_no_tile(name):
    assert tile_addresses([Path(name)]) == {}


def test_tms_counts_rows_from_the_south(tmp_path):
    path = tmp_path / f"19/386690/{2**19 - 1 - 220241}.png"
    assert tile_addresses([path], "off") == {}
    assert tile_addresses([path], "tms")[path] == (19, 386690, 220241)
    (tmp_path / "tilemapresource.xml").touch()
    assert tile_addresses([path])[path] == (19, 386690, 220241)


def test_of_mixed_zooms_the_finest_wins(tmp_path):
    fine = [(19, 386690 + x, 220240 + y) for x, y in [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)]]
    coarse = [(18, 193346, 110120), (18, 193345, 110120), (16, 48336, 27530), (0, 0, 0)]
    paths = [tmp_path / "{}/{}/{}.png".format(*address) for address in fine + coarse]
    assert without_covered_tiles(paths) == paths[:6]
    for path, (zoom, _, _) in zip(paths[:6], fine + coarse, strict=False):
        write_photo(path, np.full((32, 32, 3), 10 * zoom, np.uint8))
    (town,) = join_rasters(place_tiles([open_raster(path) for path in paths[5::-1]]))
    pixels, valid = whole(town)
    expected = np.kron([[190, 190, 190, 180], [190, 190, 180, 180]], np.ones((32, 32)))
    assert valid.all()
    assert np.array_equal(pixels[0], expected)
