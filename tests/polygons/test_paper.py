"""The `paper` preset, and the published choices that it makes."""

import numpy as np
import pytest
import shapely
import torch

import quartet
from common import UserError
from common.options import parse_config
from tasks.polygons.data.targets import ideal_maps
from tasks.polygons.geometry.frame_field import coefficients_at
from tasks.polygons.geometry.walls import Walls
from tasks.polygons.model.network import FrameFieldNet
from tasks.polygons.pixel_weights import measure_class_shares, pixel_weights
from tasks.polygons.predict.energies import Energies, bilinear
from tasks.polygons.predict.polygonize import PolygonizeConfig, polygonize
from tasks.polygons.predict.simplify import simplify_between_corners
from tests.cli import metric_rows, results, run
from tests.polygons.shapes import COURTYARD, HOUSE, TERRACE, array, assert_clean, best_ious
from tests.polygons.test_polygonize import noise_maps
from tests.test_released import unpack
from train_polygons import PRESETS, Config

SHRUNK = [
    *("--model.backbone", "tiny", "--model.widths", "16", "16", "8", "8", "--model.full_width", "8"),
    *("--crops.size", "44", "--batch_size", "4", "--loss.calibration_batches", "2", "--val_samples", "2"),
]
MAX_WAITS = 1


def paper(*flags):
    return parse_config(Config, PRESETS, ["--preset", "paper", *map(str, flags)])


def published(maps, method):
    return polygonize(maps, PolygonizeConfig(**PRESETS["paper"]["polygonize"] | {"method": method})).polygons


def test_it_learns_when_shrunk_only_in_size(tmp_path):
    flags = ["--overfit", 4, "--max_steps", 40, "--log_every", 1, "--report_to", "none", "--output_dir", tmp_path]
    run("train_polygons.py", "--preset", "paper", *SHRUNK, *flags)
    rows, scores = metric_rows(tmp_path), results(tmp_path)["overfit"]
    for name in ("loss/total", "loss/mask", "loss/align"):
        assert np.mean([row[name] for row in rows[-5:]]) < 0.7 * rows[0][name]
        assert scores[name] < 0.7 * rows[0][name]  # with the running statistics
    assert scores["protocol"].endswith(
        "published fit and simplification, AP on 100 detections; an even sample of 2 of 4"
    )

    model, image = quartet.load(tmp_path, "cpu").model, torch.randn(2, 3, 37, 50)
    assert model.backbone.bn1.running_mean.any()
    torch.testing.assert_close(model(image).logits[:1], model(image[:1]).logits, atol=1e-3, rtol=1e-3)


def test_two_ranks_compute_the_gradient_of_one(tmp_path):
    flags = ["--preset", "paper", *SHRUNK, "--model.dropout", 0, "--gradient_accumulation_steps", 1, "--overfit", 4]
    flags += ["--stop_after", 1, "--log_every", 1, "--max_steps", 9, "--report_to", "none"]
    for ranks in (1, 2):
        run("train_polygons.py", *flags, "--output_dir", tmp_path / str(ranks), ranks=ranks)
    (one,), (two,) = metric_rows(tmp_path / "1"), metric_rows(tmp_path / "2")
    assert (two["loss/total"], two["grad_norm"]) == pytest.approx((one["loss/total"], one["grad_norm"]), rel=1e-3)


def test_the_network_has_the_published_layers():
    with torch.device("meta"):
        model = FrameFieldNet(paper().model, bands=3)
    layers = [[layer.conv for layer in level] for level in model.decoder.levels]
    assert [(first.in_channels, first.out_channels, second.out_channels) for first, second in layers] == [
        (2048, 512, 256),
        (2048 + 256, 512, 256),
        (1024 + 256, 512, 256),
        (512 + 256, 256, 64),
        (256 + 64, 128, 128),
        (128, 128, 32),
    ]


@pytest.mark.parametrize("full_width", [0, 4])
@pytest.mark.parametrize("size", [(1, 1), (19, 50)])
def test_the_published_network_takes_any_size(size, full_width):
    model = FrameFieldNet(paper(*SHRUNK, "--model.full_width", full_width).model, bands=5).eval()
    assert [maps.shape[1:] for maps in model(torch.randn(1, 5, *size))] == [(2, *size), (4, *size)]


def test_the_encoder_starts_from_the_weights_that_the_authors_used(tmp_path):
    assert paper("--data", tmp_path).backbone_weights == "timm/resnet101.tv_in1k"
    assert paper("--data", tmp_path, "--model.backbone", "tiny").backbone_weights == "auto"
    assert paper().backbone_weights == "none"


def test_an_option_that_is_given_switches_off_its_rival():
    crops = paper("--crops.zoom", 1.1, "--crops.jitter", 0).crops
    assert (crops.zoom_range, crops.colour_jitter) == (None, None)
    for flags, caps in {
        "": (0, 6),
        "--preset paper": (1000, 0),
        "--val_samples 0": (0, 0),
        "--val_megapixels 5": (0, 5),
        "--val_samples 7 --val_megapixels 5": (7, 5),
    }.items():
        cfg = parse_config(Config, PRESETS, flags.split())
        assert (cfg.val_samples, cfg.val_megapixels) == caps


def test_a_released_run_keeps_its_cap_on_validation(tmp_path, monkeypatch):
    command = unpack("polygons", tmp_path)
    monkeypatch.chdir(tmp_path)
    cfg = parse_config(Config, PRESETS, command)
    assert (cfg.val_samples, cfg.val_megapixels) == (0, 20)


def test_pixel_weights_follow_the_published_formula():
    # Open ground, a roof, a wall, and a gap beside a shed. The background's share is 0.5, and the crop's radius 1.
    pixels = {"interior": [0, 1, 0.5, 0], "edge": [0, 0, 1, 0], "gap": [0, 0, 0, 0.5], "area": [0, 2, 2, 1]}
    batch = {name: torch.tensor(values).float().view(1, 2, 2) for name, values in pixels.items()}
    weights = pixel_weights(batch, "class_and_size", [0.25, 0.2, 0.05], edge_boost=0, gap_boost=50)
    expected = torch.tensor([[2, 4, 4, 27], [2, 2, 5, 27]]) * torch.tensor([2.0, 3, 3, 5])
    torch.testing.assert_close(weights.view(2, 4), expected)
    assert pixel_weights(batch, "class", [0.7, 0.4, 0.1], 0, 0).min() > 0  # a dense town
    with pytest.raises(UserError, match="without class weights"):
        pixel_weights(batch, "class", None, 0, 0)


def test_class_shares_leave_out_nodata_and_are_never_zero():
    crop = {"valid": [1, 1, 1, 1, 0], "interior": [1, 1, 0, 0, 1], "edge": [0, 1, 0, 0, 1], "corner": [0] * 5}
    assert measure_class_shares([{name: np.array(values) for name, values in crop.items()}]) == [0.5, 0.25, 0.001]


def test_the_energies_gradients_agree_with_finite_differences():
    maps, rng = noise_maps(3, (20, 20)).astype(float), np.random.default_rng(0)
    walls = Walls.as_traced(array(shapely.Point(10, 10).buffer(6, quad_segs=2).exterior))
    start, (tail, head) = walls.points + rng.normal(size=8) * (0.1 + 0.2j), walls.edges()
    direction = rng.normal(size=8) + 1j * rng.normal(size=8)

    def energies(points):
        edges = points[head] - points[tail]
        z, (c0, c2) = edges / abs(edges), coefficients_at(maps, points[tail] + edges / 2)
        errors = bilinear(maps[0], points)[0] - 0.5, z**4 + c2 * z**2 + c0, edges
        return np.array([(abs(error) ** 2).sum() for error in errors])

    slopes = [(gradient * direction.conj()).real.sum() for gradient in Energies(walls, maps, 0.5).gradients(start)]
    assert slopes == pytest.approx((energies(start + 1e-7 * direction) - energies(start)) / 1e-7, rel=1e-3)


@pytest.mark.parametrize("method", ["asm", "acm"])
def test_the_published_polygonisers_recover_buildings_and_give_clean_polygons(method):
    for truth in ([HOUSE], [COURTYARD], [shapely.box(0, 0, 30, 40)], *([TERRACE] if method == "asm" else [])):
        found = published(ideal_maps(array(*truth), (96, 96)), method)
        assert len(found) == len(truth)
        assert best_ious(truth, found).min() > 0.92
    assert_clean(published(noise_maps(0, (50, 60)), method))
    assert len(published(np.zeros((6, 2, 30), np.float32), method)) == 0


def test_the_published_simplification_keeps_a_corner_however_small():
    step = shapely.LineString([(5, 5), (10, 5), (15, 5), (15, 5.5), (20, 5.5), (25, 5.5)])
    maps = ideal_maps(array(shapely.box(5, 5, 25, 25)), (32, 32))
    segments = simplify_between_corners(Walls.as_traced(array(step)), maps, tolerance=2)
    assert shapely.length(segments).tolist() == [10, 0.5, 10]
