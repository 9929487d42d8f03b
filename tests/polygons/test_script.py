"""train_polygons.py through its command line."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import shapely
from PIL import Image
from pycocotools.coco import COCO
from rasterio import Affine
from safetensors.torch import load_file

import quartet
from common import UserError
from tasks.polygons.data.demo import ORIGIN, PIXEL_SIZE, draw_town, write_geotiff, write_towns
from tasks.polygons.data.formats.labels import clip
from tasks.polygons.data.formats.rasters import open_raster
from tasks.polygons.losses import TERMS
from tests.cli import ROOT, metric_rows, results, run
from tests.polygons.shapes import assert_clean, iou
from tests.polygons.tiny import TINY_MODEL, write_data
from tests.vision.tiny import save_tiny_encoder
from train_polygons import LossConfig

SCRIPT = "train_polygons.py"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("towns")
    write_towns(folder / "data/train", range(6), size=192)
    write_towns(folder / "data/val", range(6, 8), size=128)
    options = ["--model.backbone", "tiny", "--model.widths", 32, 24, 16, "--backbone_weights", "none"]
    options += ["--crops.size", 40, "--max_steps", 400, "--learning_rate", 5e-3, "--backbone_lr_scale", 1]
    run(SCRIPT, "--data", folder / "data", "--output_dir", folder / "run", *options)
    return folder / "run"


def predict(trained, data, output, *options, code=0):
    weights = trained / "model.safetensors"
    flags = ["--mode", "predict", "--checkpoint", weights, "--data", data, "--output_dir", output]
    return run(SCRIPT, *flags, *options, code=code)


def test_it_learns(trained):
    scores = results(trained)["val"]
    assert scores["iou"] > 0.8 > 0.5 > scores["baseline/iou"]
    assert scores["ap50"] > 0.4
    assert scores["field_error"] < scores["baseline/field_error"] / 2


def test_all_seven_losses_are_calibrated_and_logged(trained):
    scales = load_file(trained / "model.safetensors")["loss_scales"]
    assert len(scales) == 7
    assert ((scales > 0) & (scales != 1)).all()
    assert all(metric_rows(trained)[0][f"loss/{name}"] > 0 for name in TERMS)


def test_a_larger_finer_raster_is_resampled_and_its_geojson_lands_on_the_buildings(trained, tmp_path):
    image, buildings = draw_town(np.random.default_rng(99), 256)
    finer = image[:, :, :200].repeat(2, axis=1).repeat(2, axis=2)
    write_geotiff(
        tmp_path / "in/city.tif", finer, transform=Affine(PIXEL_SIZE / 2, 0, ORIGIN[0], 0, -PIXEL_SIZE / 2, ORIGIN[1])
    )
    write_geotiff(tmp_path / "in/void.tif", np.zeros((3, 40, 40), np.uint8))
    predict(trained, tmp_path / "in", tmp_path / "out", "--tiles.size", 112, "--tiles.overlap", 48)

    found = shapely.get_parts(shapely.from_geojson((tmp_path / "out/city.geojson").read_text()))
    raster = open_raster(tmp_path / "in/city.tif")
    truth = shapely.transform(clip(buildings, (0, 0, 200, 256)), lambda xy: raster.to_lon_lat(2 * xy))
    assert iou(shapely.union_all(found), shapely.union_all(truth)) > 0.75
    assert_clean(shapely.transform(found, lambda xy: (xy - xy[0]) * 1e3))
    assert len(json.loads((tmp_path / "out/predictions.json").read_text())) == len(found)
    assert json.loads((tmp_path / "out/void.geojson").read_text())["features"] == []
    assert (tmp_path / "out/city_polygons.png").exists()


def test_coco_input_keeps_its_ids_and_pycocotools_reads_the_results(trained, tmp_path):
    (tmp_path / "in").mkdir()
    Image.fromarray(draw_town(np.random.default_rng(5), 128)[0].transpose(1, 2, 0)).save(tmp_path / "in/a.png")
    images = [{"id": 41, "file_name": "a.png", "width": 128, "height": 128}]
    document = {"info": {}, "images": images, "categories": [{"id": 100, "name": "building"}], "annotations": []}
    (tmp_path / "in/annotation.json").write_text(json.dumps(document))
    assert "no GeoJSON" in predict(trained, tmp_path / "in", tmp_path / "out").output
    found = COCO(tmp_path / "in/annotation.json").loadRes(str(tmp_path / "out/predictions.json"))
    assert {(result["image_id"], result["category_id"]) for result in found.anns.values()} == {(41, 100)}


def test_predict_does_not_overwrite_labels_beside_its_input(trained, tmp_path):
    shutil.copy(trained.parent / "data/val/images/town_6.tif", tmp_path)
    (tmp_path / "town_6.geojson").write_text("precious")
    predict(trained, tmp_path / "town_6.tif", tmp_path, code=2)
    assert (tmp_path / "town_6.geojson").read_text() == "precious"


def test_eval_takes_another_polygoniser(trained, tmp_path):
    run(SCRIPT, "--mode", "eval", "--checkpoint", trained, "--output_dir", tmp_path, "--polygonize.method", "simple")
    simple, asm = results(tmp_path)["val"], results(trained)["val"]
    assert simple["iou"] == asm["iou"]
    assert simple["vertex_ratio"] != asm["vertex_ratio"]
    assert simple["loss/total"] == asm["loss/total"]


def test_the_validation_loss_is_weighted_as_in_training_and_is_near_it(trained):
    scores, weights = results(trained)["val"], vars(LossConfig())
    assert scores["loss/total"] == pytest.approx(sum(weights[name] * scores[f"loss/{name}"] for name in TERMS))
    assert scores["loss/total"] == pytest.approx(metric_rows(trained)[-1]["loss/total"], rel=0.35)


def test_the_manuals_snippet_and_arrays_agree_with_predict_mode(trained, tmp_path, monkeypatch):
    (tmp_path / "runs/polygons").mkdir(parents=True)
    shutil.copy(trained / "model.safetensors", tmp_path / "runs/polygons")
    image, _ = draw_town(np.random.default_rng(7), 128)
    write_geotiff(tmp_path / "my_input.tif", image[:, :100])
    predict(trained, tmp_path / "my_input.tif", tmp_path / "out")
    written = json.loads((tmp_path / "out/predictions.json").read_text())
    on_the_map = shapely.get_parts(shapely.from_geojson((tmp_path / "out/my_input.geojson").read_text()))

    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    section = (ROOT / "docs/polygons.md").read_text().partition("## From Python")[2]
    names = {}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    predictor = quartet.load("runs/polygons")
    assert len(written) > 1
    for result in (names["result"], predictor(image[:, :100]), predictor(image[:, :100].transpose(1, 2, 0))):
        assert result.scores == pytest.approx([building["score"] for building in written], abs=1e-6)
        for polygon, building in zip(result.polygons, written, strict=True):
            ring = building.get("rings", building["segmentation"])[0]
            assert shapely.get_coordinates(polygon.exterior)[:-1].ravel() == pytest.approx(ring, abs=1e-3)
    assert shapely.bounds(names["result"].lon_lat) == pytest.approx(shapely.bounds(on_the_map), abs=1e-8)
    assert set(tmp_path.rglob("*")) == before


def test_the_predictor_takes_options_and_resamples_arrays(trained):
    image, _ = draw_town(np.random.default_rng(7), 96)
    plain = quartet.load(trained)(image)
    predictor = quartet.load(trained, "cpu", image_pixel_size=PIXEL_SIZE / 2, tiles={"size": 112, "overlap": 48})
    assert (predictor.config.tiles.size, predictor.config.tiles.views) == (112, 4)
    finer = predictor(image.repeat(2, axis=1).repeat(2, axis=2))
    halved = shapely.transform(finer.polygons, lambda xy: xy / 2)
    assert iou(shapely.union_all(halved), shapely.union_all(plain.polygons)) > 0.9
    with pytest.raises(UserError, match="no georeference"):
        plain.lon_lat  # noqa: B018
    with pytest.raises(UserError, match="at most half"):
        quartet.load(trained, tiles={"size": 112})(image)
    with pytest.raises(UserError, match="Did you mean bands"):
        quartet.load(trained, band=(1, 2, 3))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("nowhere.tif", "does not exist"),
        (ROOT / "examples", "holds no images"),
        (np.zeros((1, 3, 32, 32)), "array of numbers"),
        (np.ones((32, 32, 2), np.uint8), "has 2 bands"),
        ([np.ones((32, 32, 3), np.uint8)] * 2, "one image"),
    ],
)
def test_the_predictor_says_what_is_wrong_with_its_input(trained, image, message):
    with pytest.raises(UserError, match=message):
        quartet.load(trained)(image)


def test_overfitting_scores_the_very_crops_that_it_trains_on(tmp_path):
    options = [*write_data(tmp_path, 1), "--overfit", 4, "--batch_size", 4, "--loss.ramp", 0, 0, "--log_every", 1]
    run(SCRIPT, *options, "--max_steps", 3, "--eval_every", 1, "--output_dir", tmp_path / "run")
    rows = metric_rows(tmp_path / "run")
    assert list(results(tmp_path / "run")) == ["overfit"]
    assert results(tmp_path / "run")["overfit"]["count"] == 4
    assert rows[1]["overfit/loss/total"] == pytest.approx(rows[2]["loss/total"], rel=1e-5)
    assert rows[2]["loss/total"] < rows[1]["loss/total"]


@pytest.mark.parametrize("family", ["resnet", "dinov2"])
def test_a_frozen_backbone_from_a_folder_that_is_gone_by_prediction(tmp_path, family):
    pretrained = save_tiny_encoder(tmp_path / "encoder", family).state_dict()
    options = [*write_data(tmp_path, 1), "--model.backbone", tmp_path / "encoder", "--backbone_weights", "auto"]
    run(SCRIPT, *options, "--model.freeze_backbone", "--max_steps", 2, "--output_dir", tmp_path / "run")
    shutil.rmtree(tmp_path / "encoder")
    predictor = quartet.load(tmp_path / "run")
    kept = predictor.model.backbone.net.state_dict()
    assert kept
    assert all(tensor.equal(pretrained[name]) for name, tensor in kept.items())
    assert predictor(tmp_path / "val/images/town_3.tif").raster.shape == (64, 64)


def test_the_script_imports_none_of_its_extra():
    code = "import sys, train_polygons; print({'shapely', 'rasterio', 'skimage', 'pycocotools'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "set()\n"


def test_a_lone_16_bit_image_and_mask_train_with_the_paper_recipe(tmp_path):
    image, _ = draw_town(np.random.default_rng(0), 128)
    write_geotiff(tmp_path / "data/images/a.tif", np.vstack([image, image[:2]]).astype(np.uint16) * 5)
    write_geotiff(tmp_path / "data/gt/a.tif", (image[:1] > 150).astype(np.uint8))
    options = ["--preset", "paper", "--max_steps", 2, "--batch_size", 2, "--num_workers", 0, *TINY_MODEL]
    output = run(SCRIPT, "--data", tmp_path / "data", "--output_dir", tmp_path / "run", *options).output
    assert "Holding out the top 15%" in output
    assert load_file(tmp_path / "run/model.safetensors")["backbone.conv1.weight"].shape[1] == 5


def test_check_describes_the_data_and_draws_it(trained, tmp_path):
    output = run(SCRIPT, "--mode", "check", "--data", trained.parent / "data", "--output_dir", tmp_path).output
    assert "6 of 192x192, 3 x uint8, EPSG:32631, 0.3 m" in output
    assert {path.name for path in (tmp_path / "pictures").iterdir()} == {"train.png", "val.png", "crops.png"}
