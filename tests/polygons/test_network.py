"""The `quick` network, and what its defaults mean for other encoders and for earlier weights."""

import numpy as np
import pytest
import torch

from common import UserError, Weights
from common.options import parse_config
from tasks.polygons.model.network import FrameFieldNet, ModelConfig
from tasks.polygons.predict.inference import predict_maps
from tests.polygons.test_polygonize import Echo
from tests.test_released import unpack
from train_polygons import PRESETS, Config


def parse(*flags):
    return parse_config(Config, PRESETS, list(map(str, flags)))


@pytest.mark.parametrize("widths", [(8, 8), (16, 8, 8, 4)])
@pytest.mark.parametrize("size", [(1, 1), (19, 50)])
def test_quarter_heads_take_any_size_and_use_every_weight(widths, size):
    model = FrameFieldNet(ModelConfig("tiny", widths, quarter_heads=True), bands=5)
    outputs = model(torch.randn(1, 5, *size))
    assert [maps.shape[1:] for maps in outputs] == [(2, *size), (4, *size)]
    torch.cat(outputs, dim=1).sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(
    ("flags", "bands", "frozen"),
    [
        ("", 3, True),
        ("", 1, True),
        ("", 4, False),
        ("--backbone_weights none", 3, False),
        ("--model.backbone tiny", 3, False),
        ("--model.frozen_stages 0", 3, False),
        ("--preset paper --model.backbone resnet18", 3, False),
    ],
)
def test_the_first_stage_is_frozen_only_where_its_pretraining_suits(tmp_path, flags, bands, frozen):
    cfg = parse("--data", tmp_path, *flags.split())
    with torch.device("meta"):
        backbone = FrameFieldNet(cfg.model, bands).backbone
    kept = {name.split(".")[0] for name, parameter in backbone.named_parameters() if not parameter.requires_grad}
    assert kept == ({"conv1", "bn1", "layer1"} if frozen else set())


def test_fine_tuning_keeps_the_decoder_that_the_weights_have(tmp_path):
    unpack("polygons", tmp_path)
    path = tmp_path / "finished/model.safetensors"
    flags = ["--init_from", path, "--model.backbone", "tiny"]
    assert Weights(path).load_into(FrameFieldNet(parse(*flags).model, bands=3)) == []
    assert parse(*flags, "--model.widths", 8, 8).model.widths == (8, 8)
    assert parse(*flags, "--model.quarter_heads").model.quarter_heads


def test_zoomed_views_land_where_the_plain_one_does():
    rows, cols = np.indices((41, 70), np.float32)
    image, valid = np.stack([np.sin(cols / 7), np.cos(rows / 7), 0 * rows]), np.ones((41, 70), bool)
    model, sizes = Echo(), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[2:]))
    zoomed, plain = predict_maps(model, image, valid, 2, (0.75, 1.5)), predict_maps(model, image, valid, 1, (2,))
    assert sizes == [(41, 70), (41, 70), (31, 52), (62, 105), (41, 70)]
    assert np.abs(zoomed - plain)[:2, 2:-2, 2:-2].max() < 0.002
    with pytest.raises(UserError, match="zooms takes factors"):
        parse("--tiles.zooms", 0)
