"""CPU time per training sample of the `paper` preset's KITTI loader, beside that of another checkout.

    python -m benchmarks.depth_loader --release DIR [--data KITTI] [--images png] [--photo FILE]

Without --data it makes a drive of KITTI's size from one picture, as JPEG unless told otherwise. The picture is a
rendered room or --photo, and what a PNG shows decides how long it takes to decode. Both checkouts draw the same samples
in turn, on one thread. No two samples share a frame, as in a shuffled set, so no cache of frames can help.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from tasks.depth.data.demo import write_scene
from tasks.vision.images import read_image, read_values, write_image

ROOT = Path(__file__).resolve().parents[1]
HEIGHT, WIDTH = 375, 1242
STRIDE = 5  # frames between references; a sample reads its own and those two before and after
WARM_UP = 25  # samples, until the cache of frames has all its memory

# Runs in either checkout, with that checkout's own preset. For each index on its input it answers with the CPU seconds.
LOADER = """
import logging, sys, time
import numpy as np
from common.options import parse_config
from train_depth import PRESETS, Config, load_data

logging.disable()  # the checks rightly doubt a drive whose pictures repeat
flags = ["--preset", "paper", "--data", sys.argv[1], "--trust_data"]
data = load_data(parse_config(Config, PRESETS, flags))[0][0]
for line in sys.stdin:
    index = int(line) % len(data)
    rng, start = np.random.default_rng(index), time.process_time()
    sample = data.sample(index, rng)
    print(time.process_time() - start, flush=True)
"""


def write_drives(folder: Path, frames: int, suffix: str, photo: Path | None = None) -> Path:
    """A training drive and a short validation drive of one view, with a camera's grain and sparse labels."""
    rng = np.random.default_rng(0)
    write_scene(folder / "room", seed=0, frames=1, size=(HEIGHT // 3, WIDTH // 3))
    view = read_image(photo or folder / "room/images/00000.png", (HEIGHT, WIDTH))
    image = view + rng.normal(0, 4, view.shape)
    Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(folder / f"image.{suffix}", quality=90)
    depth = read_values(folder / "room/depth/00000.png").repeat(3, 0).repeat(3, 1)
    write_image(folder / "depth.png", depth * (rng.random(depth.shape) < 0.16))  # as dense as KITTI's annotations

    date = folder / "kitti" / "2011_09_26"
    date.mkdir(parents=True)
    identity = "1 0 0 0 1 0 0 0 1"
    (date / "calib_cam_to_cam.txt").write_text(f"P_rect_02: 721 0 610 0 0 721 173 0 0 0 1 0\nR_rect_00: {identity}")
    (date / "calib_velo_to_cam.txt").write_text("R: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 0")
    (date / "calib_imu_to_velo.txt").write_text(f"R: {identity}\nT: 0 0 0")
    for number, (split, count) in enumerate((("train", frames), ("val", 3))):
        drive = date / f"{date.name}_drive_{number:04d}_sync"
        labels = date.parent / split / drive.name / "proj_depth/groundtruth/image_02"
        for part in (drive / "image_02/data", drive / "oxts/data", labels):
            part.mkdir(parents=True)
        for frame in range(count):
            os.link(folder / f"image.{suffix}", drive / f"image_02/data/{frame:010d}.{suffix}")
            os.link(folder / "depth.png", labels / f"{frame:010d}.png")
            (drive / f"oxts/data/{frame:010d}.txt").write_text(f"49 {8 + 1.4e-6 * frame} 100 0 0 0 0 1")
    return date.parent


def measure(checkouts: dict[str, Path], data: Path, samples: int, cache: Path) -> dict[str, float]:
    """Mean CPU seconds a sample. The checkouts take turns, so that a busy machine slows both alike."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "QUARTET_CACHE": str(cache)}
    seconds: dict[str, list[float]] = {name: [] for name in checkouts}
    with ExitStack() as stack:
        loaders = {}
        for name, checkout in checkouts.items():
            command, pipe = [sys.executable, "-c", LOADER, str(data)], subprocess.PIPE
            loader = subprocess.Popen(command, cwd=checkout, env=environment, stdin=pipe, stdout=pipe, text=True)
            loaders[name] = stack.enter_context(loader)
        for sample in range(WARM_UP + samples):
            for name, loader in loaders.items():
                assert loader.stdout is not None
                print(2 + STRIDE * sample, file=loader.stdin, flush=True)
                seconds[name].append(float(loader.stdout.readline()))
    return {name: float(np.mean(times[WARM_UP:])) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", type=Path, help="another checkout, to compare with")
    parser.add_argument("--data", type=Path, help="KITTI raw, in place of the rendered drive")
    parser.add_argument("--images", choices=("jpg", "png"), default="jpg", help="the rendered drive's image format")
    parser.add_argument("--photo", type=Path, help="what the drive shows, such as a frame of KITTI")
    parser.add_argument("--samples", type=int, default=80)
    args = parser.parse_args()
    checkouts = {"present": ROOT} | ({"release": args.release} if args.release else {})
    with tempfile.TemporaryDirectory() as folder:
        data = args.data or write_drives(Path(folder), STRIDE * (WARM_UP + args.samples), args.images, args.photo)
        seconds = measure(checkouts, data.absolute(), args.samples, Path(folder) / "cache")
    for name, mean in seconds.items():
        print(f"{name}: {1000 * mean:.1f} CPU ms a sample")
    if args.release:
        print(f"present / release: {seconds['present'] / seconds['release']:.2f}")


if __name__ == "__main__":
    main()
