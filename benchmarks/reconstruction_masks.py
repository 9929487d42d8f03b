"""The masks that are found in footage, against true ones of the same names.

python -m benchmarks.reconstruction_masks --data camel.mp4 --truth DAVIS/Annotations/480p/camel

The time counts only with an empty QUARTET_CACHE.
"""

import time
from pathlib import Path

import numpy as np
import tyro
from PIL import Image

from tasks.reconstruction.data.dataset import ClipConfig, all_frames
from tasks.reconstruction.data.footage.finder import MaskFinder
from tasks.reconstruction.data.footage.options import MaskConfig
from tasks.reconstruction.data.records import Frame, read_mask
from tasks.reconstruction.data.splits import Reader
from tasks.vision.masks import read_mask_file


def iou(frame: Frame, truth: Path) -> float:
    """At the true mask's size."""
    theirs = read_mask_file(truth / f"{frame.stem}.png").ids > 0
    found = Image.fromarray(read_mask(frame)[0].astype(np.float32))
    ours = np.asarray(found.resize(theirs.shape[::-1], Image.Resampling.BOX)) > 0.5
    return float((ours & theirs).sum() / (ours | theirs).sum())


def main(data: Path, truth: Path, clips: ClipConfig, masks: MaskConfig, device: str = "cpu") -> None:
    start = time.process_time()
    frames = all_frames(Reader(clips, finder=MaskFinder(masks, device)).clips([data]))
    seconds, scores = time.process_time() - start, [iou(frame, truth) for frame in frames]
    print(f"{len(frames)} frames in {seconds:.0f} CPU s: mean IoU {np.mean(scores):.3f}, least {min(scores):.3f}")


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
