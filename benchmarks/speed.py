"""The speed figures of docs/benchmarks.md, as ratios from one run. It uses a GPU if there is one.

    QUARTET_SAMPLES=path/to/samples python -m benchmarks.speed [--tasks depth hmr] [--parts overhead options]

Each script runs its quick preset on its real sample data, or on its demo without QUARTET_SAMPLES. Run nothing else
meanwhile. `compile` takes some minutes per script and needs a C++ compiler.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Literal, get_args

import torch
import tyro

from benchmarks import hooks
from tests.cli import ROOT, Job, metric_rows

Task = Literal["depth", "polygons", "hmr", "reconstruction"]
Part = Literal["overhead", "options", "compile", "ranks", "start", "growth"]

# Per task: the training paths and a validation path, under its folder of samples.
SAMPLES = {
    "depth": (["hololens/train"], "hololens/val"),
    "polygons": (["banepa_coco/train"], "banepa_coco/val"),
    "hmr": (["mocap/train", "coco/annotations/person_keypoints_train2017.json"], "mocap/val"),
    "reconstruction": (["DAVIS/JPEGImages/270p/camel"], None),
}
WARM_UP = 6  # steps


def data_flags(task: Task, roots: Sequence[Path] = ()) -> list[Any]:
    if "QUARTET_SAMPLES" not in os.environ:
        return []
    roots, (train, val) = roots or [Path(os.environ["QUARTET_SAMPLES"]).resolve() / task], SAMPLES[task]
    return [
        "--data",
        *(root / path for root in roots for path in train),
        *(("--val_data", roots[0] / val) if val else ()),
    ]


def measure(
    task: Task, steps: int, *flags: Any, ranks: int = 1, hook: Callable[[], None] | None = None
) -> dict[str, float]:
    """Median figures of a run's first steps, and whatever its hooks report."""
    with tempfile.TemporaryDirectory() as folder:
        data = () if "--data" in flags else data_flags(task)
        arguments = [*data, "--output_dir", folder, "--stop_after", WARM_UP + steps, "--log_every", 1, *flags]
        job = Job(
            f"train_{task}.py", *arguments, ranks=ranks, hooks=[hooks.report_start_and_memory, *filter(None, [hook])]
        )
        result = job.wait(timeout=3600)
        if any(result.codes):
            sys.exit(result.output)
        rows = metric_rows(folder)[WARM_UP:]
    reported = [
        json.loads(line[len(hooks.MARK) :]) for line in result.outputs[0].splitlines() if line.startswith(hooks.MARK)
    ]
    figures = {key: median(row[key] for row in rows) for key in ("time/step", "samples_per_second") if rows}
    figures["waiting"] = sum(row["time/data"] for row in rows) / max(sum(row["time/step"] for row in rows), 1e-9)
    return figures | {key: value for part in reported for key, value in part.items()}


def seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True, cwd=ROOT)
    return time.perf_counter() - start


def main(tasks: tuple[Task, ...] = get_args(Task), parts: tuple[Part, ...] = get_args(Part), steps: int = 12) -> None:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__} on {device}")
    for task in tasks:

        def show(text: str, task: Task = task) -> None:
            print(f"{task}: {text}", flush=True)

        base = measure(task, 2 * steps)
        show(f"{1000 * base['time/step']:.0f} ms per step, {base['waiting']:.1%} of it waiting for data")
        if "overhead" in parts:
            found = measure(task, 46, "--log_every", 25, hook=partial(hooks.race_a_bare_loop, WARM_UP, task == "depth"))
            show(
                ", ".join(
                    f"{name} {found[name]:.3f} x a bare loop" for name in ("script", "lightning") if name in found
                )
            )
        if "options" in parts:
            halved = measure(task, steps, "--mixed_precision", "bf16")
            show(f"gain from bf16 {base['time/step'] / halved['time/step']:.2f} x")
            for name, hook in (
                ("channels_last", hooks.without_channels_last),
                ("fused AdamW", hooks.without_fused_adamw),
            ):
                show(f"gain from {name} {measure(task, steps, hook=hook)['time/step'] / base['time/step']:.2f} x")
        if "compile" in parts:
            start, compiled = time.perf_counter(), measure(task, steps, "--compile")
            spent = time.perf_counter() - start - (WARM_UP + steps) * compiled["time/step"] - compiled["start"]
            gain = base["time/step"] / compiled["time/step"]
            show(f"gain from --compile {gain:.2f} x, after {spent:.0f} s of compiling")
        if "ranks" in parts and torch.cuda.device_count() != 1:
            one, two = (
                measure(
                    task, steps, "--batch_size", ranks * int(base["batch_size"]), ranks=ranks, hook=hooks.one_thread
                )
                for ranks in (1, 2)
            )
            gain = two["samples_per_second"] / one["samples_per_second"]
            show(f"two processes give {gain:.2f} x the samples per second")
        if "start" in parts:
            helping, importing = (
                min(seconds(*c) for _ in range(3)) for c in ((f"train_{task}.py", "--help"), ("-c", "import torch"))
            )
            dry_run = seconds(f"train_{task}.py", "--dry_run")
            show(f"--help {helping / importing:.2f} x importing torch, --dry_run {dry_run:.1f} s")
        if "growth" in parts and "QUARTET_SAMPLES" in os.environ:
            with tempfile.TemporaryDirectory() as folder:
                source = Path(os.environ["QUARTET_SAMPLES"]) / task
                copies = [shutil.copytree(source, Path(folder) / str(number)) for number in range(10)]
                large = measure(task, steps, *data_flags(task, copies))
            ratios = (
                f"{key.removeprefix('time/')} {large[key] / base[key]:.2f} x"
                for key in ("time/step", "start", "memory")
            )
            show(f"with 10 x the data: {', '.join(ratios)}")


if __name__ == "__main__":
    tyro.cli(main)
