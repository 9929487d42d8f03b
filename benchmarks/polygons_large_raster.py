"""Time and peak memory of `--mode predict` as a raster grows.

python -m benchmarks.polygons_large_raster CHECKPOINT [--data IMAGES] [--sides 8000 32000 --height 1400]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rasterio import Affine

from common import Weights
from tasks.polygons.data.demo import ORIGIN, PIXEL_SIZE, demo_folder, write_geotiff
from tasks.polygons.data.formats.layouts import find_scenes

START_UP_SIDE = 64  # px: a run on so little measures the imports and the loading of the model


def mosaic(tiles: list[np.ndarray], side: int, height: int | None = None) -> np.ndarray:
    height = height or side
    down, across = -(-height // tiles[0].shape[1]), -(-side // tiles[0].shape[2])
    rows = [[tiles[(row * across + col) % len(tiles)] for col in range(across)] for row in range(down)]
    return np.block(rows)[:, :height, :side]


def predict(checkpoint: Path, raster: Path, views: int) -> tuple[float, float, int]:
    """Seconds, peak resident megabytes and buildings found, in a process of its own."""
    output = raster.with_suffix("")
    flags = ["--mode", "predict", "--checkpoint", str(checkpoint), "--data", str(raster), "--output_dir", str(output)]
    flags += ["--tiles.views", str(views)]
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "train_polygons", *flags], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit("The prediction failed.")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return seconds, megabytes, len(json.loads((output / "predictions.json").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--data", type=Path, help="images of one size to tile the raster with; default: the demo's")
    parser.add_argument("--sides", type=int, nargs="+", default=[1500, 3000, 5000])
    parser.add_argument("--height", type=int, help="of every raster, so that the sides are widths; default: square")
    parser.add_argument("--views", type=int, default=1, help="flips and turns to average")
    args = parser.parse_args()

    rasters = [scene.raster for scene in find_scenes([args.data or demo_folder() / "val"], need_labels=False)]
    tiles = [raster.read(raster.box, raster.shape, raster.colour_bands)[0] for raster in rasters]
    metres = Weights(args.checkpoint).facts["pixel_size"] or PIXEL_SIZE  # so that nothing is resampled
    transform = Affine(metres, 0, ORIGIN[0], 0, -metres, ORIGIN[1])

    with tempfile.TemporaryDirectory() as folder:

        def measure(side: int, height: int | None = None) -> tuple[float, float, int]:
            path = Path(folder) / f"{side}.tif"
            write_geotiff(path, mosaic(tiles, side, height), transform=transform, tiled=True)
            return predict(args.checkpoint, path, args.views)

        start_up, _, _ = measure(START_UP_SIDE)
        print(f"start-up: {start_up:.1f} s\n side  buildings  seconds  s per megapixel, less start-up  peak MB")
        for side in args.sides:
            seconds, megabytes, buildings = measure(side, args.height)
            rate = (seconds - start_up) / (side * (args.height or side)) * 1e6
            print(f"{side:5} {buildings:10} {seconds:8.1f} {rate:31.2f} {megabytes:8.0f}", flush=True)


if __name__ == "__main__":
    main()
