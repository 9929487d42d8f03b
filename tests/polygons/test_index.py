"""The index gives what the readers give, follows the data, and spares later starts the work."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import shapely
from rasterio import Affine
from shapely import box

from common import UserError
from tasks.polygons.data import index, records, splits
from tasks.polygons.data.dataset import CropConfig, Crops, Tiles
from tasks.polygons.data.demo import ORIGIN, PIXEL_SIZE, write_geotiff
from tasks.polygons.data.formats import coco, pairing, placement
from tasks.polygons.data.splits import hold_out, load_data, measure_imagery, read_scenes
from tests.polygons.files import areas, flat, on_the_ground, outlines, painted, write_labels, write_photo
from tests.polygons.shapes import COURTYARD, HOUSE
from train_polygons import Config

BOW_TIE = [5, 70, 25, 90, 25, 70, 5, 90]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path / "cache"))


def write_coco_set(folder, count=5):
    """Image n has a house of 100 + 10n px², and the first also has outlines that need care."""
    images = [{"id": n or "first", "file_name": f"{n}.png", "width": 96, "height": 96} for n in range(count)]
    rings = [(image["id"], [flat(box(50, 50, 60, 60 + n))]) for n, image in enumerate(images)]
    rings += [("first", ring) for ring in ([BOW_TIE], [flat(box(90, 0, 110, 9))], rings[0][1], [["x"] * 8])]
    for image in images:
        write_photo(folder / "images" / image["file_name"], painted(HOUSE)[0])
    annotations = [{"image_id": number, "category_id": 100, "segmentation": ring} for number, ring in rings]
    (folder / "annotation.json").write_text(json.dumps({"images": images, "annotations": annotations}))


def write_geojson_set(folder, norths=(0, 20, 100, 200)):
    for number, north in enumerate(norths):
        transform = Affine(PIXEL_SIZE, 0, ORIGIN[0], 0, -PIXEL_SIZE, ORIGIN[1] - north)
        write_geotiff(folder / f"{number}.tif", painted(HOUSE).astype(np.uint16), transform=transform)
    write_labels(folder / "labels.geojson", [on_the_ground(COURTYARD), on_the_ground(box(9, 340, 40, 380))])


def write_mask_set(folder):
    for number, house in enumerate((HOUSE, COURTYARD, HOUSE)):
        write_photo(folder / f"chip_{number}/image.png", painted(house)[0])
        write_photo(folder / f"chip_{number}/mask.png", (painted(house)[0] > 140) * np.uint8(255))


def described(scene):
    return replace(scene, labels=None), scene.labels.files, shapely.to_wkb(outlines(scene)).tolist()


def samples_of(train, val, cfg):
    imagery = measure_imagery(train, cfg)
    crops, tiles = Crops(train, imagery, CropConfig(32), with_gaps=True), Tiles(val, imagery, 64)
    drawn = [crops.sample(number, np.random.default_rng(number)) for number in range(0, len(crops), 5)]
    drawn += [{"image": tiles.sample(number).image} for number in range(len(tiles))]
    return imagery, len(crops), [array.tobytes() for sample in drawn for array in sample.values()]


@pytest.mark.parametrize(
    "write", [write_coco_set, write_geojson_set, write_mask_set, lambda folder: write_geojson_set(folder, [0])]
)
def test_the_index_gives_the_readers_scenes_samples_and_warnings(tmp_path, monkeypatch, warnings, write):
    write(tmp_path / "data")
    monkeypatch.setattr(index, "PART", 2)
    cfg = Config(data=(tmp_path / "data",), pixel_size=0.4)
    train, val, _ = hold_out(read_scenes(cfg.data, cfg))
    expected = samples_of(train, val, cfg)
    said = [message for message in warnings.messages if str(tmp_path) in message]
    for _ in ("built", "mapped"):
        warnings.clear()
        stored, val_sets = load_data(cfg, lazy=True)
        assert list(map(described, stored)) == list(map(described, train))
        assert list(map(described, val_sets["val"])) == list(map(described, val))
        assert samples_of(stored, val_sets["val"], cfg) == expected
        assert set(said) <= set(warnings.messages)


def test_outlines_are_cleaned_image_by_image(tmp_path, warnings):
    write_coco_set(tmp_path / "data")
    train, _ = load_data(Config(data=(tmp_path / "data",)))
    assert list(map(areas, train)) == [[54, 100, 100, 100], [110], [120], [130]]  # the houses would be duplicates
    for note in ("1 invalid outlines", "1 duplicates", "1 malformed"):
        assert note in warnings.text


def test_a_changed_label_is_noticed_and_a_move_is_survived(tmp_path, monkeypatch):
    write_coco_set(tmp_path / "here")
    assert areas(load_data(Config(data=(tmp_path / "here",)))[0][1]) == [110]
    labels = tmp_path / "here/annotation.json"
    labels.write_text(labels.read_text().replace("61.0", "75.0"))
    assert areas(load_data(Config(data=(tmp_path / "here",)))[0][1]) == [250]

    (tmp_path / "here").rename(tmp_path / "there")
    monkeypatch.setattr(index, "find_scenes", None)
    scene = load_data(Config(data=(tmp_path / "there",)))[0][1]
    assert (scene.raster.path, areas(scene)) == (tmp_path / "there/images/1.png", [250])
    assert scene.labels.files == (tmp_path / "there/annotation.json",)


def test_labels_that_lie_elsewhere_are_watched(tmp_path):
    write_geojson_set(tmp_path / "images", [0])
    (tmp_path / "far").mkdir()
    labels = (tmp_path / "images/labels.geojson").rename(tmp_path / "far/labels.geojson")
    cfg = Config(data=(tmp_path / "images/0.tif", labels))
    assert areas(load_data(cfg)[0][0]) == [3600]
    write_labels(labels, [on_the_ground(HOUSE)])
    assert areas(load_data(cfg)[0][0]) == [1500]


def test_validation_images_are_left_out_of_training(tmp_path, warnings):
    write_mask_set(tmp_path / "data")
    shutil.copytree(tmp_path / "data/chip_1", tmp_path / "val", copy_function=os.symlink)
    train, val_sets = load_data(Config(data=(tmp_path / "data",), val_data=(str(tmp_path / "val"),)))
    assert [scene.raster.path.parent.name for scene in train] == ["chip_0", "chip_2"]
    assert len(val_sets["val"]) == 1
    assert "1 images are validation images too" in warnings.text


def test_a_second_start_makes_no_object_for_each_scene(tmp_path, monkeypatch):
    write_coco_set(tmp_path / "data", 40)
    cfg = Config(data=(tmp_path / "data",))
    load_data(cfg, lazy=True)
    made = []
    monkeypatch.setattr(index, "Scene", lambda *parts: made.append(parts) or records.Scene(*parts))
    monkeypatch.setattr(splits, "MEASURED_IMAGES", 2)
    train, val_sets = load_data(cfg, lazy=True)
    imagery = measure_imagery(train, cfg)
    assert (len(Crops(train, imagery, CropConfig(48))), len(Tiles(val_sets["val"], imagery, 48))) == (34 * 4, 6 * 4)
    assert len(made) <= 5


def test_scenes_come_as_lists_and_crops_have_a_view_of_each(tmp_path, caplog):
    write_coco_set(tmp_path / "data")
    cfg = Config(data=(tmp_path / "data",))
    with caplog.at_level("INFO", "quartet"):
        train, val_sets = load_data(cfg)
    assert [line.split()[1] for line in caplog.messages if line.startswith("Indexing")] == [str(cfg.data[0])] * 2
    scenes = train + val_sets["val"]
    views = Crops(scenes, measure_imagery(scenes, cfg), CropConfig(32)).views
    assert [view.raster for view in views] == [scene.raster for scene in scenes]
    assert views[-1] is views[3:][1]


def test_label_files_with_other_names_are_laid_only_over_the_images_near_them(tmp_path, monkeypatch):
    write_geojson_set(tmp_path, [200 * PIXEL_SIZE * number for number in range(12)])
    (tmp_path / "labels.geojson").unlink()
    for number, letter in enumerate("kjihgfedcba"):  # the last image has none
        house = box(10, 200 * number + 10, 30 + number, 200 * number + 20)
        write_labels(tmp_path / f"{letter}.geojson", [on_the_ground(house)])
    laid, over = [], placement.MapFile.over
    monkeypatch.setattr(placement.MapFile, "over", lambda self, raster: laid.append(raster) or over(self, raster))
    scenes = read_scenes([tmp_path], Config())
    assert list(map(areas, scenes)) == [[200 + 10 * number] for number in range(11)] + [[]]
    assert len(laid) == 2 * 11


def test_a_large_coco_set_is_sampled_and_its_faults_show_when_drawn(tmp_path, monkeypatch):
    images = tmp_path / "data/images"
    write_coco_set(tmp_path / "data", 10)
    monkeypatch.setattr(coco, "ALWAYS_OPENED", 4)
    monkeypatch.setattr(coco, "SAMPLED_IMAGES", 1)
    (images / "0.png").write_bytes(b"")
    (images / "1.png").write_bytes(b"not an image")
    write_photo(images / "2.png", np.zeros((96, 90), np.uint8))
    write_photo(images / "3.png", np.full((96, 96), 999, np.uint16))
    (images / "4.pgw").write_text("1\n0\n0\n-1\n500\n500\n")

    def found(**options):
        stored = index.index_scenes([tmp_path / "data"], index.ReadOptions(**options))
        return {int(scene.raster.path.stem): scene.raster for scene in index.scenes_in(stored)}

    rasters = found()
    assert list(rasters) == list(range(1, 10))
    assert rasters[4].transform is not None
    for number, fault in {1: "Cannot read", 2: "90x96 pixels", 3: "more than 8 bits"}.items():
        with pytest.raises(UserError, match=fault):
            rasters[number].read(rasters[number].box, (96, 96), [1])
    rasters = found(opens_all=True)
    assert (list(rasters), rasters[3].dtype) == (list(range(3, 10)), "uint16")

    write_photo(images / "6.png", np.full((96, 96), 999, np.uint16))  # the one that is sampled
    assert list(found()) == list(range(3, 10))


def test_pairing_namesakes_is_not_quadratic(tmp_path, monkeypatch):
    images = [tmp_path / f"chip_{number}/image.tif" for number in range(1000, 1300)]
    masks = [image.with_name("mask.tif") for image in images[::2]]
    looked_up, marks = [], pairing._marks
    monkeypatch.setattr(pairing, "_marks", lambda folder: looked_up.append(folder) or marks(folder))
    assert pairing.pair_by_name(images, masks) == {image: number for number, image in enumerate(images[::2])}
    assert len(looked_up) < 30 * len(images)
