"""How masks are found, and which animal they are to show."""

import math
from dataclasses import dataclass

from common import UserError
from tasks.reconstruction.data.dataset import ClipConfig
from tasks.vision.detection import DEFAULT_DETECTOR
from tasks.vision.segmentation import DEFAULT_SEGMENTER, SIZE_STEP, Prompt

TRAINING_FRAMES = 150  # of one clip, by default; their masks take a few minutes on a CPU


@dataclass
class MaskConfig:
    """For video files and frames that have no masks. --clips.click and --clips.box choose the animal."""

    max_frames: int | None = None
    """The most frames of one clip to find masks for. Default: 150 to train and score on, and no limit in `predict`."""
    rate: float = 30.0
    """A faster video is thinned to about so many frames a second."""
    size: int = 512
    """Side at which the segmenter sees the animal's surroundings. 1024 is finer, and several times slower."""
    detector: str = DEFAULT_DETECTOR
    """A hub name or a folder. It finds the main animal, unless a click or a box is given."""
    segmenter: str = DEFAULT_SEGMENTER
    """A hub name or a folder of any SAM 2 or 2.1."""
    guess: bool = False
    """In `predict`, guess a picture's missing mask from the model's own features. That needs neither network."""

    def validate(self) -> None:
        if self.size < 2 * SIZE_STEP or self.size % SIZE_STEP:
            raise UserError(f"--masks.size must be a multiple of {SIZE_STEP}, and at least {2 * SIZE_STEP}.")
        if not self.rate >= 1 or (self.max_frames is not None and self.max_frames < 1):
            raise UserError("--masks.rate and --masks.max_frames must be at least 1.")


@dataclass(frozen=True)
class Choice:
    """An animal that is marked in one frame."""

    prompt: Prompt
    number: int | None = None  # the frame's; None is the first


def choice_of(cfg: ClipConfig) -> Choice | None:
    """What --clips.click, --clips.box and --clips.prompt_frame say."""
    if not cfg.click and cfg.box is None:
        if cfg.prompt_frame is not None:
            raise UserError("--clips.prompt_frame is the frame of a --clips.click or --clips.box. Give one of them.")
        return None
    if len(cfg.click) % 2 or not all(map(math.isfinite, cfg.click)):
        raise UserError("--clips.click takes the x and y of one or more points, in the frame's pixels.")
    if cfg.box is not None and not (cfg.box[0] < cfg.box[2] and cfg.box[1] < cfg.box[3]):
        raise UserError("--clips.box takes the left, top, right and bottom edges, and not a width and a height.")
    return Choice(Prompt(cfg.box, tuple(zip(cfg.click[::2], cfg.click[1::2], strict=True))), cfg.prompt_frame)
