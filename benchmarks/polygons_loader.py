"""The CPU time of one training crop of the `paper` preset, here and in another checkout.

python -m benchmarks.polygons_loader [DATA] [--release DIR] [--crops released]

By default every crop decodes its image again, as on a set too large for the cache. The two checkouts take turns.
Each uses its own `paper` preset. With `--crops released` both use that of release 1.0.0.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# It runs in either checkout, so it uses the names of release 1.0.0. Each line of its input asks for one round.
WORKER = """
import ctypes, sys, time
from pathlib import Path
import numpy as np
from common.options import parse_config
from tasks.polygons import imagery
from tasks.polygons.data import CropConfig, Crops
from tasks.polygons.demo import demo_folder
from tasks.polygons.scenes import find_scenes
from train_polygons import PRESETS, Config

if sys.platform == "linux":  # keep freed memory, as a run does
    ctypes.CDLL(None).mallopt(-1, 1 << 30)
    ctypes.CDLL(None).mallopt(-3, 32 << 20)
count, data, kind, cache = sys.argv[1:]
cfg = parse_config(Config, PRESETS, ["--preset", "paper"])
options = [cfg.crops, True]
if kind == "released":
    options[0] = CropConfig(size=320, zoom=1.4, seek_buildings=0)
elif getattr(cfg.loss, "pixel_weights", "even") != "even":
    options.append(True)
scenes = find_scenes([Path(data) if data else demo_folder() / "train"])
rasters = [scene.raster for scene in scenes]
crops = Crops(scenes, imagery.Imagery.measure(rasters, (), imagery.typical_pixel_size(rasters, 0)), *options)
for _ in sys.stdin:
    seconds = 0
    for seed in range(int(count)):
        if cache == "cold":
            imagery._decoded.clear()
        rng = np.random.default_rng(seed)
        start = time.process_time()
        crops.sample(seed * 7919 % len(crops), rng)
        seconds += time.process_time() - start
    print(1000 * seconds / int(count), flush=True)
"""


def start(checkout: Path, args: argparse.Namespace) -> subprocess.Popen[str]:
    data = str(args.data.absolute()) if args.data else ""
    command = [sys.executable, "-c", WORKER, str(args.samples), data, args.crops, args.cache]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": "1"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=checkout, env=environment, stdin=pipe, stdout=pipe, text=True)


def one_round(worker: subprocess.Popen[str]) -> float:
    """The milliseconds per crop."""
    assert worker.stdin
    assert worker.stdout
    print(file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        sys.exit("A checkout could not read the data: see its error above.")
    return float(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="labelled images; default: the demo's training set")
    parser.add_argument("--release", type=Path, help="a checkout to compare with")
    parser.add_argument("--crops", choices=("paper", "released"), default="paper")
    parser.add_argument("--cache", choices=("cold", "warm"), default="cold", help="warm: decode each image once")
    parser.add_argument("--samples", type=int, default=24, help="crops in a round")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    checkouts = {"present": ROOT} | ({"release": args.release.absolute()} if args.release else {})
    workers = {name: start(checkout, args) for name, checkout in checkouts.items()}
    for worker in workers.values():
        one_round(worker)  # to warm up
    rounds = [{name: one_round(worker) for name, worker in workers.items()} for _ in range(args.rounds)]
    for worker in workers.values():
        worker.communicate()

    medians = {name: statistics.median(times[name] for times in rounds) for name in workers}
    for name, milliseconds in medians.items():
        print(f"{name}: {milliseconds:.1f} CPU ms a crop")
    if args.release:
        print(f"present / release: {medians['present'] / medians['release']:.2f}")


if __name__ == "__main__":
    main()
