"""The predictor's input checks and options, and encoders from a folder. test_script.py compares it with the script."""

import shutil
from dataclasses import asdict, fields

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import quartet
from common import UserError
from tasks.depth.data.dataset import ViewConfig
from tasks.depth.model.network import FusionDepth, ModelConfig
from tasks.depth.predict.predictor import PredictConfig, Predictor
from tests.cli import ROOT, run
from tests.depth.test_reconstructions import names, write_transforms
from tests.depth.tiny import write_data
from tests.vision.tiny import save_tiny_encoder
from train_depth import Config

RELEASED_WEIGHTS = ROOT / "tests/format_1/half_finished/depth/finished/model.safetensors"
IMAGES, CAMERA, POSES = np.zeros((2, 24, 32, 3), np.uint8), [[30, 0, 16], [0, 30, 12], [0, 0, 1]], [np.eye(4)] * 2


@pytest.fixture(scope="module")
def predictor():
    return Predictor.load(str(RELEASED_WEIGHTS), "cpu")


def test_its_options_are_the_scripts():
    script = asdict(Config(model=ModelConfig(), views=ViewConfig()))
    assert asdict(PredictConfig()) == {field.name: script[field.name] for field in fields(PredictConfig)}


def test_options_replace_stored_ones_and_leave_the_rest(predictor):
    config = Predictor.load(RELEASED_WEIGHTS, model={"eval_near_bias": 0}, depth_range=(1, 5)).config
    assert asdict(config.model) == asdict(predictor.config.model) | {"eval_near_bias": 0}
    assert (config.model.planes, config.depth_range) == (8, (1, 5))
    for options, message in (
        ({"eval_zoom": 2}, "unknown option eval_zoom"),
        ({"model": {"eval_zoom": 0}}, "at least 1"),
    ):
        with pytest.raises(UserError, match=message):
            Predictor.load(RELEASED_WEIGHTS, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGES,), "need their cameras"),
        (("nowhere",), "does not exist"),
        (("folder", CAMERA, POSES), "holds its own cameras"),
        ((IMAGES[0], CAMERA, POSES), r"must be \[N, H, W, 3\]"),
        ((IMAGES.transpose(0, 3, 1, 2), CAMERA, POSES), "channels last"),
        ((IMAGES + 200.0, CAMERA, POSES), "floats in 0..1"),
        ((IMAGES, [30, 30, 16, 12], POSES), r"`intrinsics` must be \[3, 3\]"),
        ((IMAGES, np.transpose(CAMERA), POSES), "transposed"),
        ((IMAGES, CAMERA, POSES[:1]), r"must be \[2, 4, 4\]"),
        ((IMAGES, CAMERA, [np.eye(4), np.full((4, 4), np.nan)]), r"pose is not finite \(images\[1\]\)"),
        (([IMAGES[0], "absent.png"], CAMERA, POSES), "absent.png"),
    ],
)
def test_bad_input_is_refused_by_name(predictor, arguments, message):
    with pytest.raises(UserError, match=message):
        predictor(*arguments)


def test_a_lone_image_gets_depth_at_its_own_size(predictor):
    result = predictor(IMAGES[:1], CAMERA, POSES[:1])
    assert (result.depth[0].shape, result.depth[0].dtype, result.files) == ((24, 32), np.float32, [None])
    assert result.depth[0].min() > 0


def test_split_lists_do_not_part_a_scene_in_prediction(predictor, plain, frames):
    whole = predictor(write_transforms(plain / "transforms.json", frames[:4]))
    split = predictor(write_transforms(plain / "transforms.json", frames[:4], val_filenames=names(frames[1:2])))
    assert split.files == whole.files
    assert np.array_equal(split.depth, whole.depth)


def test_a_frozen_encoder_does_not_learn():
    model = FusionDepth(ModelConfig(backbone="tiny", freeze_backbone=True))
    assert all(p.requires_grad != name.startswith("backbone.") for name, p in model.named_parameters())


def test_weights_outlive_their_encoders_folder(tmp_path):
    pytest.importorskip("transformers")
    encoder, data = save_tiny_encoder(tmp_path / "encoder", "dinov2"), write_data(tmp_path, val_count=1)
    backbone = ("--model.backbone", tmp_path / "encoder", "--backbone_weights", "auto", "--model.freeze_backbone")
    command = ("train_depth.py", *data, *backbone, "--max_steps", 2, "--output_dir", tmp_path / "run")
    run(*command, "--stop_after", 1)
    shutil.rmtree(tmp_path / "encoder")
    run(*command)
    trained = load_file(tmp_path / "run" / "model.safetensors")
    assert torch.equal(trained["backbone.net.layernorm.weight"], encoder.layernorm.weight)
    assert np.shape(quartet.load(tmp_path / "run")(tmp_path / "val").depth) == (3, 24, 32)
