"""The speed figures of docs/benchmarks.md, as ratios from one run. It uses a GPU if there is one.

    QUARTET_SAMPLES=path/to/samples python -m benchmarks.speed [--tasks depth hmr] [--parts overhead options]

Each script runs its quick preset on its real sample data, or on its demo without QUARTET_SAMPLES. Run nothing else
meanwhile. `compile` takes some minutes per script and needs a C++ compiler, and `paper` needs a GPU.
"""

import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import tyro

from benchmarks import hooks
from tests.cli import ROOT, Job

Task = Literal["depth", "polygons", "hmr", "reconstruction"]
Part = Literal["overhead", "options", "compile", "ranks", "start", "paper"]
USUAL: tuple[Part, ...] = ("overhead", "options", "ranks", "start")

# Per task: the training paths and a validation path, under its folder of samples.
SAMPLES = {
    "depth": (["hololens/train"], "hololens/val"),
    "polygons": (["banepa_coco/train"], "banepa_coco/val"),
    "hmr": (["mocap/train", "coco/annotations/person_keypoints_train2017.json"], "mocap/val"),
    "reconstruction": (["DAVIS/JPEGImages/270p/camel"], None),
}
WARM_UP = 6  # steps
# The animals' parts join in one by one. Their first steps are the cheapest, so housekeeping weighs most there.
JOINING = ("articulation", "sculpting", "continuous", "rehearsal", "collection_rehearsal", "correction")
ANIMAL_STAGES: dict[str, list[Any]] = {
    "first steps": ["--stages.articulation_from", 0.15],
    "middle of the run": [word for part in JOINING for word in (f"--stages.{part}_from", 0)],
}


def data_flags(task: Task) -> list[Any]:
    if "QUARTET_SAMPLES" not in os.environ:
        return []
    root, (train, val) = Path(os.environ["QUARTET_SAMPLES"]).resolve() / task, SAMPLES[task]
    flags = ["--data", *(root / path for path in train), *(("--val_data", root / val) if val else ())]
    # What is learned before the first step does not change a step's cost.
    unlearned = ["--finder.crops", 32, "--finder.steps", 1, "--finder.lifter_steps", 1]
    return flags + unlearned if task == "hmr" else flags


@dataclass
class Variant:
    flags: Sequence[Any] = ()
    hooks: Sequence[Callable[[], None]] = ()
    ranks: int = 1


def measure(task: Task, steps: int, stage: Sequence[Any] = (), **variants: Variant) -> dict[str, dict[str, float]]:
    """Run the variants' first steps in turn, one step each, so that a machine's slow spells touch all alike."""
    turns = [multiprocessing.get_context("forkserver").Semaphore(number == 0) for number in range(len(variants))]
    with tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for number, (name, variant) in enumerate(variants.items()):
            short = ("--output_dir", Path(folder) / name, "--stop_after", WARM_UP + steps + 1)
            flags = [*data_flags(task), *short, *stage, *variant.flags]
            timer = partial(hooks.time_steps, turns[number], turns[(number + 1) % len(turns)], WARM_UP)
            jobs[name] = Job(f"train_{task}.py", *flags, ranks=variant.ranks, hooks=[timer, *variant.hooks])
        while any(process.is_alive() for job in jobs.values() for process in job.processes):
            time.sleep(0.5)
            if failed := [job for job in jobs.values() if any(process.exitcode for process in job.processes)]:
                for job in jobs.values():
                    job.kill()
                sys.exit(failed[0].wait().output)
    figures: dict[str, dict[str, float]] = {name: {} for name in jobs}
    for name, job in jobs.items():
        for line in job.wait().outputs[0].splitlines():
            figures[name] |= json.loads(line.removeprefix(hooks.MARK)) if line.startswith(hooks.MARK) else {}
    return figures


def seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True, cwd=ROOT)
    return time.perf_counter() - start


def main(
    tasks: tuple[Task, ...] = get_args(Task), parts: tuple[Part, ...] = USUAL, steps: int = 12, close_steps: int = 100
) -> None:
    """Print a line for each task and part.

    Args:
        tasks: The scripts to time.
        parts: What to measure.
        steps: Timed steps of each variant.
        close_steps: The same for `overhead` and `ranks`, where a few per cent matter.
    """
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__} on {device}")
    for task, part in product(tasks, parts):
        count = close_steps if part in ("overhead", "ranks") else steps
        if task == "reconstruction" and part in ("overhead", "options", "ranks"):
            for name, stage in ANIMAL_STAGES.items():
                print(f"{task}, {name}: {run_part(task, part, count, stage)}", flush=True)
        else:
            print(f"{task}: {run_part(task, part, count)}", flush=True)


def run_part(task: Task, part: Part, steps: int, stage: Sequence[Any] = ()) -> str:
    if part == "overhead":
        race = Variant(hooks=[partial(hooks.race_a_bare_loop, WARM_UP, task == "depth")])
        found = measure(task, steps, stage, race=race)["race"]
        return ", ".join(f"{name} {found[name]:.3f} x a bare loop" for name in ("script", "lightning") if name in found)
    if part == "options":
        variants = {
            "base": Variant(),
            "channels_last": Variant(hooks=[hooks.without_channels_last]),
            "fused AdamW": Variant(hooks=[hooks.without_fused_adamw]),
        }
        if torch.cuda.is_available() or torch.ops.mkldnn._is_mkldnn_bf16_supported():  # else it is emulated, slowly
            variants["bf16"] = Variant(["--mixed_precision", "bf16"])
        runs = measure(task, steps, stage, **variants)
        base = runs["base"]["step"]
        ratios = {name: run["step"] / base for name, run in runs.items() if name != "base"}
        gains = ", ".join(f"{name} {1 / ratio if name == 'bf16' else ratio:.2f} x" for name, ratio in ratios.items())
        return f"{1000 * base:.0f} ms per step, {runs['base']['waiting']:.1%} of it waiting for data; gains: {gains}"
    if part == "compile":
        plain, compiled = measure(task, steps, plain=Variant(), compiled=Variant(["--compile"])).values()
        gain = plain["step"] / compiled["step"]
        return f"gain from --compile {gain:.2f} x, after {compiled['warm_up']:.0f} s of warm-up"
    if part == "ranks":
        size = importlib.import_module(f"train_{task}").Config.batch_size
        both = {f"on_{n}": Variant(["--batch_size", n * size], [hooks.one_thread], ranks=n) for n in (1, 2)}
        if torch.cuda.device_count() == 1:
            return "two processes need two GPUs"
        apart = Variant(["--batch_size", 2 * size], [hooks.one_thread, hooks.without_exchange], ranks=2)
        one, *others = (found["step"] for found in measure(task, steps, stage, **both, apart=apart).values())
        gain, ceiling = (2 * one / step for step in others)
        return f"two processes give {gain:.2f} x the samples per second, and {ceiling:.2f} x if they exchange nothing"
    if part == "paper":
        (found,) = measure(task, steps, paper=Variant(["--preset", "paper", "--backbone_weights", "none"])).values()
        rate, memory = found["batch"] / found["step"], found["device"] / 2**30
        return f"paper: {rate:.1f} samples per second, {found['waiting']:.0%} waiting for data, {memory:.1f} GiB"
    pairs = [(seconds(f"train_{task}.py", "--help"), seconds("-c", "import torch")) for _ in range(3)]
    helping, importing = map(min, zip(*pairs, strict=True))
    dry_run = seconds(f"train_{task}.py", "--dry_run")
    return f"--help {helping / importing:.2f} x importing torch, --dry_run {dry_run:.1f} s"


if __name__ == "__main__":
    tyro.cli(main)
