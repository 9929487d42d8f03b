"""Kill one run again and again at random moments, and compare its end with that of an unbroken run.

    python -m benchmarks.kills [--kills 50] [--ranks 2] [--task depth]

It uses the tests' tiny model and saves every third step, so that many of the kills fall inside a save.
"""

import importlib
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro

from tests.cli import Job, metric_rows, run, wait_until


def contents(path: Path) -> tuple[dict[str, Any], bytes]:
    """A weights file's header and its tensors' bytes. The header names the loader workers, which the kills vary."""
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    layout = json.loads(raw[8:end])
    layout["__metadata__"] = header = json.loads(layout["__metadata__"]["quartet"])
    del header["config"]["num_workers"]
    return layout, raw[end:]


def main(kills: int = 50, ranks: int = 2, task: str = "depth", seed: int = 0) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    rng, script, steps = random.Random(seed), f"train_{task}.py", 12 * kills
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch) / "whole", Path(scratch) / "broken"
        flags = importlib.import_module(f"tests.{task}.tiny").write_data(Path(scratch) / "data", 3)
        flags += [
            "--max_steps",
            steps,
            "--batch_size",
            2 * ranks,
            "--gradient_accumulation_steps",
            2,
            "--ema_decay",
            0.99,
        ]
        flags += ["--save_every", 3, "--keep_checkpoints", 1, "--log_every", 1, "--eval_every", 40]
        run(script, *flags, "--output_dir", whole, ranks=ranks)
        step_time = sorted(row["time/step"] for row in metric_rows(whole))[steps // 2]

        in_a_save, record = 0, broken / "run.json"
        for _ in range(kills):
            before = record.read_bytes() if record.exists() else b""
            job = Job(script, *flags, "--output_dir", broken, "--num_workers", rng.randrange(2), ranks=ranks)
            wait_until(lambda before=before: record.exists() and record.read_bytes() != before)
            time.sleep(rng.uniform(0, 20 * step_time))
            job.kill()
            if -9 not in (result := job.wait()).codes:
                sys.exit(f"The run ended before it was killed:\n{result.output}")
            in_a_save += any(broken.glob("checkpoints/.tmp_*"))
        reached = len(metric_rows(broken))
        run(script, *flags, "--output_dir", broken, ranks=ranks)

        files = [path.relative_to(whole) for path in (*whole.glob("best/*/*"), whole / "model.safetensors")]
        identical = all(contents(whole / file) == contents(broken / file) for file in files)
        losses = [[(row["step"], row["loss/total"]) for row in metric_rows(folder)] for folder in (whole, broken)]
        print(f"{kills} kills on {ranks} ranks, {in_a_save} inside a save, over the first {reached} of {steps} steps")
        print(f"final and best weights bit-identical: {identical}; metrics.jsonl the same: {losses[0] == losses[1]}")
        sys.exit(not identical or losses[0] != losses[1])


if __name__ == "__main__":
    tyro.cli(main)
