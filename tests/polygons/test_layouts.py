"""Images pair with their own labels under any usual naming, and nothing in --data is passed over."""

import json

import numpy as np
import pytest
import shapely
from pycocotools.mask import encode
from shapely import box

from common import UserError
from tasks.polygons.data.demo import ORIGIN, write_geotiff
from tasks.polygons.data.formats.labels import Notes, coco_polygons, trace_mask
from tasks.polygons.data.formats.layouts import find_scenes
from tests.polygons.files import areas, flat, on_the_ground, painted, write_coco, write_labels, write_photo
from tests.polygons.shapes import HOUSE

NUMBERS = (1, 2, 10, 11)


def write_pair(folder, number, image=None, mask=None):
    """The image's brightness is its number, and its building's area is 100 more than ten times that."""
    if image:
        write_photo(folder / image, np.full((40, 40), number, np.uint8))
    if mask:
        write_photo(folder / mask, np.pad(np.full((10, 10 + number), 255, np.uint8), ((5, 25), (5, 25 - number))))


def found_pairs(paths):
    scenes = find_scenes(paths)
    return {int(s.raster.read(s.raster.box, (1, 1), [1])[0].item()): areas(s)[0] / 10 - 10 for s in scenes}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{n}.png", "masks/{n:04}.png"),
        ("images/img{n}.png", "masks/mask{n}.png"),
        ("images/Tile_{n}.PNG", "GT/tile-{n}.png"),
        ("images/{n}.png", "labels/{n}.png.png"),
        ("image_{n}.png", "mask_{n}.png"),
        ("{n}_sat.png", "{n}_mask.png"),
        ("train_images/{n}.png", "train_masks/{n}.png"),
        ("chip_{n}/image.png", "chip_{n}/mask.png"),
        ("town{n}/images/0.png", "town{n}/gt/0.png"),
        ("images/town{n}/0.png", "gt/town{n}/0.png"),
        ("images/top_area{n}.png", "ground_truth/top_area{n}_noBoundary.png"),
    ],
)
def test_each_image_gets_its_own_mask_and_no_other(tmp_path, warnings, image, mask):
    for n in NUMBERS:
        write_pair(tmp_path, n, image.format(n=n), mask.format(n=n))
    write_pair(tmp_path, 3, image=image.format(n=3))
    write_pair(tmp_path, 4, mask=mask.format(n=4))
    assert found_pairs([tmp_path]) == {n: n for n in NUMBERS}
    assert "1 x no mask" in warnings.text
    assert "1 masks belong to no image" in warnings.text


def test_a_folder_of_masks_named_beside_the_images(tmp_path):
    for n in NUMBERS:
        write_pair(tmp_path, n, f"one/photos/{n}.png", f"two/masks/{n}.png")
    assert found_pairs([tmp_path / "two/masks", tmp_path / "one/photos"]) == {n: n for n in NUMBERS}


def test_json_labels_named_beside_the_images(tmp_path):
    write_coco(tmp_path / "coco", [[flat(HOUSE)]])
    (tmp_path / "far/away").mkdir(parents=True)
    labels = (tmp_path / "coco/annotation.json").rename(tmp_path / "far/away/labels.json")
    assert areas(*find_scenes([tmp_path / "coco/images", labels])) == [1500]
    write_geotiff(tmp_path / "geo/a.tif", painted(HOUSE))
    write_labels(labels, [on_the_ground(HOUSE)])
    assert areas(*find_scenes([tmp_path / "geo/a.tif", labels])) == [1500]


def test_a_data_set_keeps_its_labels_beside_an_image_with_named_ones(tmp_path):
    write_coco(tmp_path / "coco", [[flat(box(0, 0, 10, 10))]])
    write_geotiff(tmp_path / "a.tif", painted(HOUSE))
    write_labels(tmp_path / "far/b.geojson", [on_the_ground(HOUSE)])
    for coco in (tmp_path / "coco", tmp_path / "coco/annotation.json"):
        scenes = find_scenes([coco, tmp_path / "a.tif", tmp_path / "far/b.geojson"])
        assert sorted(map(areas, scenes)) == [[100], [1500]]


def test_one_town_with_geojson_and_one_with_masks(tmp_path):
    write_geotiff(tmp_path / "one/a.tif", painted(HOUSE))
    write_labels(tmp_path / "one/labels.geojson", [on_the_ground(HOUSE)])
    write_geotiff(tmp_path / "two/images/b.tif", np.ones((1, 40, 40), np.uint8), west=ORIGIN[0] + 500)
    write_pair(tmp_path, 0, mask="two/gt/b.png")
    assert list(map(areas, find_scenes([tmp_path]))) == [[1500], [100]]


def test_unused_labels_and_unlabelled_images_are_named(tmp_path, warnings):
    write_geotiff(tmp_path / "a.tif", painted(HOUSE))
    write_geotiff(tmp_path / "b.tif", painted(HOUSE), west=ORIGIN[0] + 500)
    write_labels(tmp_path / "here.geojson", [on_the_ground(HOUSE)])
    write_labels(tmp_path / "there.geojson", [on_the_ground(box(-900, 0, -890, 10))])
    (tmp_path / "more.gpkg").touch()
    assert list(map(areas, find_scenes([tmp_path]))) == [[1500], []]
    for words in ("are not used: there.geojson", "1 images with no outline", "more.gpkg is not read"):
        assert words in warnings.text


@pytest.mark.parametrize("name", ["b.gml", "b.DXF", "b.parquet", "esri.json"])
def test_other_vector_formats_are_refused_with_the_command_that_converts_them(tmp_path, name):
    write_geotiff(tmp_path / "a.tif", painted(HOUSE))
    (tmp_path / name).write_text('{"spatialReference": {"wkid": 3857}, "features": []}')
    for paths in ([tmp_path], [tmp_path / "a.tif", tmp_path / name], [tmp_path / name]):
        with pytest.raises(UserError, match=f'ogr2ogr -f GeoJSON -t_srs EPSG:4326 ".*geojson" ".*{name}"'):
            find_scenes(paths)


def rewritten_coco(folder, change):
    write_coco(folder, [[flat(HOUSE)]])
    document = json.loads((folder / "annotation.json").read_text())
    change(document)
    (folder / "annotation.json").write_text(json.dumps(document))
    return find_scenes([folder])


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda d: d["categories"][1].update(name="non-building"), "other categories skipped (non-building)"),
        (lambda d: d["categories"][0].update(name="Gebäude"), "other categories skipped (road)"),
        (lambda d: d["annotations"][0].update(category_id="100", image_id="7"), "other categories skipped (road)"),
        (lambda d: d["annotations"].append(d["annotations"][0] | {"image_id": 8}), "1 annotations of unlisted images"),
        (
            lambda d: d["annotations"][1].update(category_id=100, segmentation={"size": [8, 8], "counts": [8, 56]}),
            "RLE masks of another size",
        ),
        (
            lambda d: d["annotations"][1].update(category_id=100, segmentation=[flat(box(200, 0, 220, 20))]),
            "1 outlines that lie off their image",
        ),
    ],
)
def test_coco_annotations_that_are_left_out_are_counted(tmp_path, warnings, change, note):
    assert areas(*rewritten_coco(tmp_path, change)) == [1500]
    assert note in warnings.text


def test_compressed_runs_are_read_as_pycocotools_writes_them():
    mask = np.random.default_rng(0).random((12, 9)).repeat(7, axis=0).repeat(11, axis=1) > 0.8
    rle = encode(np.asfortranarray(mask, np.uint8))
    found = coco_polygons({"segmentation": rle | {"counts": rle["counts"].decode()}}, Notes())
    assert shapely.equals(found, trace_mask(mask)).tolist() == [True] * len(trace_mask(mask))

    notes = Notes()
    assert coco_polygons({"segmentation": rle | {"counts": rle["counts"][:-9].decode()}}, notes) == []
    assert notes == {"malformed outlines skipped": 1}


def test_an_unused_building_category_hides_no_houses(tmp_path):
    def renamed(name):
        categories = [{"id": 1, "name": "building"}, {"id": 2, "name": "road"}, {"id": 100, "name": name}]
        return rewritten_coco(tmp_path, lambda document: document.update(categories=categories))

    assert areas(*renamed("Roof")) == [1500]
    with pytest.raises(UserError, match="is of the category building"):
        renamed("parking")


def test_two_coco_images_with_one_id_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"id 7 to a\.png and b\.png"):
        rewritten_coco(tmp_path, lambda d: d["images"].append({"id": 7, "file_name": "b.png"}))
