import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from common import UserError
from tasks.vision import detection
from tasks.vision.backbones import ResNet, imagenet_normalise
from tasks.vision.detection import Detector, DetectorUnavailable, box_iou
from tasks.vision.images import read_image
from tests.vision.tiny_detectors import SETTINGS, save_tiny_detector

IMAGE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


@pytest.fixture
def folder(tmp_path):
    save_tiny_detector(tmp_path)
    return tmp_path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", SETTINGS)
def test_each_family_gives_the_boxes_and_scores_of_its_model(family, tmp_path):
    model, pixels = save_tiny_detector(tmp_path, family), torch.from_numpy(IMAGE).permute(2, 0, 1)[None] / 255
    output = model(pixel_values=pixels if family == "rt_detr" else imagenet_normalise(pixels))
    chances = output.logits[0].softmax(1)[:, :-1] if family in ("detr", "yolos") else output.logits[0].sigmoid()
    x, y, width, height = output.pred_boxes[0, chances[:, 1].argmax()] * 64
    corners = torch.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2]).clamp(0, 64)

    seed = torch.get_rng_state()
    found = Detector(str(tmp_path), "cpu")(IMAGE, ["person"], min_score=0)
    assert torch.equal(seed, torch.get_rng_state())
    assert found.scores[0] == pytest.approx(chances[:, 1].max().item(), abs=1e-4) and set(found.names) == {"person"}
    np.testing.assert_allclose(found.corners[0], corners, atol=0.05)


def test_classes_add_up_and_duplicates_go(folder, monkeypatch):
    chances = [[0, 0, 0.45, 0.4, 0.15], [0, 0, 0.1, 0.6, 0.3], [0, 0.9, 0, 0, 0.1], [0, 0, 0.7, 0, 0.3]]
    boxes = [[0.5, 0.5, 0.5, 0.5], [0.52, 0.5, 0.5, 0.5], [0.5, 0.5, 0.5, 0.5], [0.9, 0.5, 0.4, 0.2]]
    detector, wide = Detector(str(folder), "cpu"), np.zeros((100, 200, 3), np.uint8)
    monkeypatch.setattr(detector, "_guesses", lambda *_: (torch.tensor(chances).log(), torch.tensor(boxes)))
    animals = detector(wide, detection.ANIMALS)
    np.testing.assert_allclose(animals.scores, [0.85, 0.7], atol=1e-6)
    np.testing.assert_allclose(animals.boxes, [[50, 25, 100, 50], [140, 40, 60, 20]], atol=1e-4)
    assert detector(wide).names == ["person", "horse", "cow"]  # a rider's box may be the mount's
    assert detector(wide, ["person"], 0.95).boxes.shape == (0, 4)
    with pytest.raises(UserError, match="knows no dog, only n/a, person"):
        detector(wide, ["dog"])


def test_pictures_are_resized_as_the_model_was_trained(folder):
    detector = Detector(str(folder), "cpu")
    for size, side, picture, expected in (
        (None, None, (3000, 4000), (800, 1056)),
        (None, 480, (3000, 4000), (480, 640)),
        (None, None, (2, 9000), (32, 1344)),
        (512, None, (200, 100), (1024, 512)),
        ({"height": 640, "width": 640}, 480, (100, 300), (640, 640)),
        ({"max_height": 640, "max_width": 640}, None, (100, 200), (320, 640)),
    ):
        detector.preprocessing = {"size": size}
        assert detector.input_size(*picture, side) == expected


def test_a_timm_backbone_loads_without_timm(folder, monkeypatch):
    """Our ResNet has timm's names, and so stands for it in a file of the hub's layout."""
    tiny = {"layer_type": "basic", "embedding_size": 16, "hidden_sizes": [16, 32, 64, 128], "depths": [1, 1, 1, 1]}
    monkeypatch.setitem(detection.TIMM_RESNETS, "resnet50", tiny)
    resnet, weights = ResNet("tiny").eval(), load_file(folder / "model.safetensors")
    weights = {key: tensor for key, tensor in weights.items() if "backbone" not in key}
    weights |= {f"model.backbone.conv_encoder.model.{key}": tensor for key, tensor in resnet.state_dict().items()}
    save_file(weights | {"model.input_projection.weight": torch.zeros(32, 128, 1, 1)}, folder / "model.safetensors")
    edit_json(folder / "config.json", backbone_config=None, backbone="resnet50")
    pixels = torch.randn(1, 3, 64, 96)
    loaded = Detector(str(folder), "cpu").model.model.backbone.model(pixels).feature_maps[-1]
    torch.testing.assert_close(loaded, resnet(pixels)[-1], atol=1e-4, rtol=1e-4)


def test_a_bad_name_or_folder_is_refused(folder):
    def refused(name, message):
        with pytest.raises(UserError, match=message) as caught:
            Detector(str(name), "cpu")
        assert not isinstance(caught.value, DetectorUnavailable)

    refused("detr", "neither a folder nor a hub name")
    refused(folder / "missing", "neither a folder nor a hub name")
    edit_json(folder / "config.json", num_queries=7)
    refused(folder, "do not fit its config.json")
    edit_json(folder / "config.json", model_type="resnet")
    refused(folder, "'resnet' model, and not an object detector")
    (folder / "model.safetensors").write_bytes(b"cut")
    refused(folder, "lacks a readable config.json or model.safetensors")


def test_without_the_hub_or_the_package_it_is_unavailable(folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(DetectorUnavailable, match="Check the name and the connection"):
        Detector("someone/detector")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(DetectorUnavailable, match="pip install"):
        Detector(str(folder))


def test_the_default_detector_finds_the_people_of_a_real_photo(samples):
    labels = json.loads((samples / "hmr/coco/annotations/person_keypoints_val2017.json").read_text())
    boxes = np.array([person["bbox"] for person in labels["annotations"] if person["image_id"] == 785])
    found = Detector(device="cpu", side=320)(read_image(samples / "hmr/coco/val2017/000000000785.jpg"), ["person"], 0.9)
    assert len(found) == len(boxes) == 1 and box_iou(found.boxes, boxes)[0, 0] > 0.85
