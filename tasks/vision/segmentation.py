"""Following one object's mask from picture to picture with SAM 2.1 (Ravi et al., 2024), from the hub or a folder.

    for mask in Segmenter().follow(pictures, Prompt(box=(left, top, right, bottom))):
        ...

The network sees a window round the object, so that a small one still has legs. It remembers the first picture and the
last few, so its memory does not grow with their number. Only JSON and safetensors are read.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from common import UserError, heartbeat
from tasks.vision.adapter import quiet_transformers
from tasks.vision.backbones import imagenet_normalise
from tasks.vision.predicting import Device, choose_device
from tasks.vision.pretrained import WEIGHTS_FILE, read_pretrained, read_settings

DEFAULT_SEGMENTER = "facebook/sam2.1-hiera-tiny"
SIZE_STEP = 32  # the network's input is a multiple of this
CLICK, FIRST_CORNER, SECOND_CORNER = 1, 2, 3  # SAM's labels for the points of a prompt
WINDOW_ZOOM = 1.8  # the window's side over the object's longer one
LEAST_WINDOW = 160  # pixels
SHRINKING, WIDENING = 0.85, 1.5  # of the window, per picture: at most, and while the object is lost

Corners = tuple[float, float, float, float]  # left, top, right, bottom, in pixels


@dataclass(frozen=True)
class Prompt:
    """What marks the object in a picture: a box round it, points (x, y) on it, or both."""

    box: Corners | None = None
    clicks: tuple[tuple[float, float], ...] = ()


def box_of(mask: np.ndarray) -> Corners:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


@dataclass(frozen=True)
class Window:
    """The square that the network is to see, by its centre."""

    x: float = 0
    y: float = 0
    side: float = float("inf")

    @classmethod
    def around(cls, box: Corners, least: float = 0) -> "Window":
        left, top, right, bottom = box
        side = max(WINDOW_ZOOM * max(right - left, bottom - top), LEAST_WINDOW, least)
        return cls((left + right) / 2, (top + bottom) / 2, side)

    def widened(self, factor: float, limit: int) -> "Window":
        return replace(self, side=min(factor * self.side, limit))

    def within(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Its corners once it is moved into the picture, and cut to it."""
        across, down = round(min(self.side, width)), round(min(self.side, height))
        left = min(max(0, round(self.x - across / 2)), width - across)
        top = min(max(0, round(self.y - down / 2)), height - down)
        return left, top, left + across, top + down

    def cuts_off(self, mask: np.ndarray) -> bool:
        """Whether the mask reaches an edge of the window that is not the picture's."""
        if not mask.any():
            return False
        height, width = mask.shape
        edges = zip(box_of(mask), self.within(height, width), (0, 0, width, height), strict=True)
        return any(reached == edge != border for reached, edge, border in edges)


class Segmenter:
    """`name` is a hub name or a folder. `size` is the side at which it sees a window; SAM was trained at 1024."""

    def __init__(self, name: str = DEFAULT_SEGMENTER, device: Device = None, size: int = 512) -> None:
        self.device, self.size = choose_device(device), size
        self.model = _load(name, size).to(self.device).eval()

    def follow(self, pictures: Iterable[np.ndarray], prompt: Prompt) -> Iterator[np.ndarray]:
        """A mask [H, W] for each uint8 RGB picture, empty where the object is lost. `prompt` is for the first."""
        from transformers import Sam2VideoInferenceSession

        places = dict.fromkeys(("inference_device", "inference_state_device", "video_storage_device"), self.device)
        session = Sam2VideoInferenceSession(dtype=torch.float32, **places)
        window = Window()
        for number, picture in enumerate(pictures):
            if number == 0 and prompt.box is None:  # clicks do not say how large the object is
                rough = self._segment(session, 0, picture, window, prompt)
                prompt = replace(prompt, box=box_of(rough) if rough.any() else None)
            if number == 0 and prompt.box is not None:
                window = Window.around(prompt.box)
            marks, longest = prompt if number == 0 else None, max(picture.shape[:2])
            while window.cuts_off(mask := self._segment(session, number, picture, window, marks)):
                window = window.widened(2, longest)
            if mask.any():
                window = Window.around(box_of(mask), SHRINKING * min(window.side, longest))
            else:
                window = window.widened(WIDENING, longest)
            self._forget(session, number)
            yield mask

    @torch.inference_mode()
    def _segment(
        self, session: Any, number: int, picture: np.ndarray, window: Window, prompt: Prompt | None
    ) -> np.ndarray:
        """The mask of picture `number`. A second call for that number replaces what the session has of the first."""
        left, top, right, bottom = window.within(*picture.shape[:2])
        seen = Image.fromarray(picture[top:bottom, left:right]).resize((self.size,) * 2, Image.Resampling.BILINEAR)
        pixels = imagenet_normalise(torch.from_numpy(np.array(seen)).permute(2, 0, 1)[None].to(self.device) / 255)
        if prompt is not None:
            corners = [prompt.box[:2], prompt.box[2:]] if prompt.box else []
            labels = [FIRST_CORNER, SECOND_CORNER][: len(corners)] + [CLICK] * len(prompt.clicks)
            points = (np.array([*corners, *prompt.clicks]) - (left, top)) * self.size / (right - left, bottom - top)
            inputs = {"point_coords": torch.from_numpy(points).float(), "point_labels": torch.tensor(labels).int()}
            session.add_point_inputs(session.obj_id_to_idx(1), number, {k: v[None, None] for k, v in inputs.items()})
            session.obj_with_new_inputs = [1]
        session.cache.clear_all()
        logits = self.model(inference_session=session, frame_idx=number, frame=pixels).pred_masks
        inside = F.interpolate(logits.float(), (bottom - top, right - left), mode="bilinear")[0, 0] > 0
        mask = np.zeros(picture.shape[:2], bool)
        mask[top:bottom, left:right] = inside.cpu().numpy()
        heartbeat()
        return mask

    def _forget(self, session: Any, number: int) -> None:
        """A session keeps every picture and result, though the network looks back only so far."""
        config = self.model.config
        stale = number - max(config.num_maskmem, config.max_object_pointers_in_encoder)
        session.processed_frames.clear()
        session.output_dict_per_obj[0]["non_cond_frame_outputs"].pop(stale, None)
        session.frames_tracked_per_obj[0].pop(stale, None)


def _load(name: str, size: int) -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError("SAM 2.1 needs transformers: pip install 'quartet[reconstruction]'.") from None
    try:
        settings, weights = read_settings(name, "config.json"), read_pretrained(name)
    except UserError:  # its message is about backbones
        raise UserError(
            f"Cannot read or download the config.json and {WEIGHTS_FILE} of the segmenter {name}. Check the name and "
            "the connection, or give a folder that holds the model."
        ) from None
    if (kind := settings.get("model_type")) != "sam2_video":
        raise UserError(f"{name} is a {kind!r} model, and not a SAM 2 for video such as {DEFAULT_SEGMENTER}.")
    with quiet_transformers(), torch.random.fork_rng(devices=[]):  # building must not move the caller's seed
        try:
            config: Any = transformers.Sam2VideoConfig.from_dict(settings)
            config.image_size = config.prompt_encoder_config.image_size = size
            config.vision_config.backbone_feature_sizes = [[size // stride] * 2 for stride in (4, 8, 16)]
            config.memory_attention_rope_feat_sizes = [size // 16] * 2
            model, report = transformers.Sam2VideoModel.from_pretrained(
                None, config=config, state_dict=weights, output_loading_info=True, ignore_mismatched_sizes=True
            )
        except Exception as error:  # transformers checks the settings in many ways
            raise UserError(f"Cannot build the segmenter {name}: {' '.join(str(error).split())}.") from None
    if wrong := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise UserError(f"The weights of the segmenter {name} do not fit its config.json, such as {wrong[0]}.")
    return model.float()
