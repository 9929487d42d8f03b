"""Finding objects in a picture with a `transformers` detector, from the hub or a folder.

    detector = Detector("facebook/detr-resnet-50")
    found = detector(read_image(path), classes=["person"], min_score=0.8)

Any of DETR's descendants will do, as all answer with a list of boxes and class logits. Only JSON and safetensors are
read, and only classes that ship with `transformers` are built. Neither timm nor torchvision is needed.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import UserError, heartbeat
from tasks.vision.adapter import quiet_transformers
from tasks.vision.predicting import Device, choose_device
from tasks.vision.pretrained import IMAGENET_MEAN, IMAGENET_STD, WEIGHTS_FILE, read_pretrained, read_settings

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe")  # COCO's
DUPLICATE_IOU = 0.6
STRIDE = 32  # the input's sides are multiples of this, so that no backbone drops a strip at the edge
DETR_SIDES = {"shortest_edge": 800, "longest_edge": 1333}
# What these families were trained on, for a folder that has no preprocessor_config.json.
REAL_TIME_FAMILIES = ("rt_detr", "rt_detr_v2", "d_fine")
REAL_TIME_INPUT = {"size": {"height": 640, "width": 640}, "do_normalize": False}
_BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
TIMM_RESNETS: dict[str, dict[str, Any]] = {  # as arguments of transformers' ResNetConfig
    "resnet18": _BASIC | {"depths": [2, 2, 2, 2]},
    "resnet34": _BASIC | {"depths": [3, 4, 6, 3]},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
}


class DetectorUnavailable(UserError):
    """The detector cannot be had here: `transformers` is missing, or the hub does not give it."""


@dataclass
class Detections:
    """N objects, the surest first."""

    boxes: np.ndarray  # (N, 4) x, y, width, height in the picture's pixels, within it
    scores: np.ndarray  # (N,) from 0 to 1
    names: list[str]  # of their classes, in lower case

    def __len__(self) -> int:
        return len(self.names)

    @property
    def corners(self) -> np.ndarray:
        """(N, 4) left, top, right, bottom."""
        return np.hstack([self.boxes[:, :2], self.boxes[:, :2] + self.boxes[:, 2:]])


class Detector:
    """`name` is a hub name or a folder. Without a `device` it takes a GPU if there is one.

    Pictures are resized so that their shorter side is `side`, by default the one that the model was trained on.
    Smaller is faster, and misses small objects. A model with a fixed input size keeps it.
    """

    def __init__(self, name: str = DEFAULT_DETECTOR, device: Device = None, side: int | None = None) -> None:
        self.name, self.device, self.side = name, choose_device(device), side
        model, self.preprocessing = _load(name)
        self.model = model.to(self.device, memory_format=torch.channels_last).eval()
        labels = model.config.id2label
        self.classes = [str(labels.get(number, number)).lower() for number in range(model.config.num_labels)]

    def __call__(
        self, image: np.ndarray, classes: Collection[str] | None = None, min_score: float = 0.5, side: int | None = None
    ) -> Detections:
        """The objects in uint8 RGB [H, W, 3], each of them once.

        With `classes`, a score is the chance of being any of them, so an animal that the detector does not know, and
        takes half for a horse and half for a cow, is still found. `side` replaces the detector's for this call.
        """
        wanted = [number for number, name in enumerate(self.classes) if classes is None or name in classes]
        if not wanted:
            raise UserError(
                f"The detector {self.name} knows no {' or '.join(classes or ())}, only {', '.join(self.classes[:8])}"
                f"{', ...' * (len(self.classes) > 8)}. Name one that was trained on COCO, such as {DEFAULT_DETECTOR}."
            )
        logits, shares = self._guesses(image, side or self.side)
        has_no_object_class = logits.shape[1] > len(self.classes)  # later families score each class by itself
        chances = (logits.softmax(1) if has_no_object_class else logits.sigmoid()).numpy()[:, wanted]
        scores = chances.sum(1) if has_no_object_class and classes is not None else chances.max(1)
        kinds = np.take(wanted, chances.argmax(1))
        boxes = _in_pixels(shares.numpy(), *image.shape[:2])

        rows = np.flatnonzero((scores >= min_score) & (boxes[:, 2:] > 0).all(1))
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        rows = rows[without_duplicates(boxes[rows], kinds[rows] if classes is None else None)]
        return Detections(boxes[rows], scores[rows], [self.classes[kind] for kind in kinds[rows]])

    @torch.no_grad()
    def _guesses(self, image: np.ndarray, side: int | None) -> tuple[Tensor, Tensor]:
        """Each query's logits [Q, classes], and its box [Q, 4]: the centre and the size, as shares of the picture's."""
        height, width = self.input_size(image.shape[0], image.shape[1], side)
        resized = np.array(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
        pixels = torch.from_numpy(resized) / 255
        if self.preprocessing.get("do_normalize", True):
            mean = self.preprocessing.get("image_mean") or IMAGENET_MEAN
            std = self.preprocessing.get("image_std") or IMAGENET_STD
            pixels = (pixels - torch.tensor(mean)) / torch.tensor(std)
        output = self.model(pixel_values=pixels[None].permute(0, 3, 1, 2).to(self.device))
        heartbeat()
        return output.logits[0].float().cpu(), output.pred_boxes[0].float().cpu()

    def input_size(self, height: int, width: int, side: int | None) -> tuple[int, int]:
        """The size at which the model sees such a picture."""
        size = self.preprocessing.get("size") or DETR_SIDES
        if isinstance(size, int):  # as transformers 4 first wrote it
            size = {"shortest_edge": size, "longest_edge": self.preprocessing.get("max_size")}
        if size.get("height"):
            return size["height"], size["width"]
        if size.get("max_height"):
            zoom = min(size["max_height"] / height, size["max_width"] / width)
        else:
            longest = size.get("longest_edge") or DETR_SIDES["longest_edge"]
            shortest = side or size.get("shortest_edge") or longest
            zoom = min(shortest / min(height, width), max(longest, 2 * (side or 0)) / max(height, width))
        return STRIDE * max(1, round(height * zoom / STRIDE)), STRIDE * max(1, round(width * zoom / STRIDE))


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(N, M) of boxes (N, 4) and (M, 4), each x, y, width, height."""
    a, b = first[:, None], second[None]
    low, high = np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:])
    shared = (high - low).clip(0).prod(-1)
    return shared / (a[..., 2:].prod(-1) + b[..., 2:].prod(-1) - shared).clip(1e-9)


def without_duplicates(boxes: np.ndarray, kinds: np.ndarray | None = None) -> list[int]:
    """The rows to keep of boxes that come surest first. Boxes of different `kinds` are not each other's duplicates."""
    same = box_iou(boxes, boxes) > DUPLICATE_IOU
    if kinds is not None:
        same &= kinds[:, None] == kinds
    kept: list[int] = []
    for row in range(len(boxes)):
        if not same[row, kept].any():
            kept.append(row)
    return kept


def _in_pixels(shares: np.ndarray, height: int, width: int) -> np.ndarray:
    centres, sizes = shares[:, :2], shares[:, 2:]
    low, high = (centres - sizes / 2).clip(0, 1), (centres + sizes / 2).clip(0, 1)
    return np.hstack([low, high - low]) * np.array([width, height, width, height], np.float32)


def _load(name: str) -> tuple[Any, dict[str, Any]]:
    """The model, and the settings of its preprocessing."""
    try:
        import transformers
    except ImportError:
        raise DetectorUnavailable("The detector needs transformers: pip install 'quartet[transformers]'.") from None
    settings, preprocessing, weights = _read(name)
    kind, known = settings.pop("model_type", None), transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING
    if kind not in transformers.CONFIG_MAPPING or transformers.CONFIG_MAPPING[kind] not in known:
        raise UserError(f"{name} is a {kind!r} model, and not an object detector such as {DEFAULT_DETECTOR}.")
    with quiet_transformers(), torch.random.fork_rng(devices=[]):  # building must not move the caller's seed
        try:
            config = transformers.AutoConfig.for_model(kind, **settings)
            if resnet := _resnet_in_place_of_timm(config):
                config.backbone_config = transformers.ResNetConfig(**resnet)
                weights = {_resnet_key(key): tensor for key, tensor in weights.items()}
            model, report = known[type(config)].from_pretrained(
                None, config=config, state_dict=weights, output_loading_info=True, ignore_mismatched_sizes=True
            )
        except Exception as error:  # each model checks its settings and its packages in its own way
            raise UserError(f"Cannot build the detector {name}: {' '.join(str(error).split())}") from None
    wrong = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if wrong := sorted(key for key in wrong if not key.endswith("num_batches_tracked")):
        raise UserError(
            f"The weights of the detector {name} do not fit its config.json: {len(wrong)} tensors differ, such as "
            f"{wrong[0]}. Save the model again with save_pretrained."
        )
    return model.float(), (REAL_TIME_INPUT if kind in REAL_TIME_FAMILIES else {}) | preprocessing


def _read(name: str) -> tuple[dict[str, Any], dict[str, Any], dict[str, Tensor]]:
    """config.json, preprocessor_config.json and the weights."""
    folder = Path(name).expanduser()
    is_folder = bool(name) and folder.is_dir()
    if not is_folder and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(f"The detector {name!r} is neither a folder nor a hub name such as {DEFAULT_DETECTOR}.")
    try:
        settings = read_settings(name, "config.json")
        if settings:
            return settings, read_settings(name, "preprocessor_config.json"), read_pretrained(name)
    except UserError:  # its message is about backbones
        if not is_folder:
            raise DetectorUnavailable(
                f"The detector {name} is not a folder, and the hub did not give its config.json and {WEIGHTS_FILE}. "
                "Check the name and the connection, or give a folder that holds the model."
            ) from None
    raise UserError(
        f"The detector {name} lacks a readable config.json or {WEIGHTS_FILE}, or has a damaged "
        "preprocessor_config.json. Save the model with save_pretrained."
    )


def _resnet_in_place_of_timm(config: Any) -> dict[str, Any] | None:
    """Most DETRs on the hub name a ResNet of timm's. transformers has the same network, but for dilation."""
    backbone: Any = getattr(config, "backbone_config", None)
    if getattr(backbone, "model_type", None) != "timm_backbone" or getattr(config, "dilation", False):
        return None
    resnet = TIMM_RESNETS.get(backbone.backbone)
    return resnet and resnet | {"out_indices": list(backbone.out_indices)}


def _resnet_key(key: str) -> str:
    """The name in transformers' ResNet of a tensor of timm's. Other names stay as they are."""
    pattern = r"(.*backbone.*?\.)(?:layer(\d)\.(\d+)\.)?(conv\d|bn\d|downsample\.[01])\.(\w+)"
    if not (match := re.fullmatch(pattern, key)):
        return key
    start, stage, block, part, tensor = match.groups()
    layer = "convolution" if part.startswith("conv") or part == "downsample.0" else "normalization"
    if stage is None:
        return f"{start}embedder.embedder.{layer}.{tensor}"
    place = "shortcut" if part.startswith("downsample") else f"layer.{int(part[-1]) - 1}"
    return f"{start}encoder.stages.{int(stage) - 1}.layers.{block}.{place}.{layer}.{tensor}"
