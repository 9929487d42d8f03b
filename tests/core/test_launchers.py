"""The real launchers, in fresh interpreters."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from common import Weights
from common.checkpoints import list_checkpoints, verify
from tests.cli import ROOT, free_port, metric_rows, results, run, wait_until
from tests.core.forks import EXAMPLE, Fork
from tests.depth.tiny import write_data

ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master_addr", "127.0.0.1"]


@contextmanager
def launched(launcher, folder, *args, script=(EXAMPLE,)):
    command = [*launcher, *script, "--output_dir", folder / "run", "--log_every", 1, *args]
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    with (folder / "output.txt").open("a") as output:
        process = psutil.Popen(
            list(map(str, command)), env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                member.kill()
        print((folder / "output.txt").read_text())


@pytest.fixture(scope="module")
def depth(tmp_path_factory):
    return [ROOT / "train_depth.py", *write_data(tmp_path_factory.mktemp("data"), 3)]


def record(folder):
    return json.loads((folder / "run" / "run.json").read_text())


@pytest.mark.parametrize(
    ("launcher", "ranks", "number"),
    [
        (ACCELERATE, 1, signal.SIGTERM),
        (ACCELERATE, 1, signal.SIGINT),
        ([*ACCELERATE, "--multi_gpu", "--num_processes", 2, "--main_process_port"], 2, signal.SIGTERM),
        ([*TORCHRUN, "--nproc_per_node", 2, "--master_port"], 2, signal.SIGINT),
    ],
    ids=["accelerate-term", "accelerate-ctrl-c", "multi_gpu-term", "torchrun-ctrl-c"],
)
def test_a_signal_to_the_launcher_saves_and_leaves_no_process(depth, tmp_path, launcher, ranks, number):
    launcher = [*launcher, free_port()] if ranks > 1 else launcher
    metrics = tmp_path / "run" / "metrics.jsonl"
    flags = ("--max_steps", 100000, "--save_every", 0, "--eval_every", 0, "--num_workers", 2)
    with launched(launcher, tmp_path, *flags, script=depth) as process:
        wait_until(lambda: metrics.exists() and metrics.stat().st_size > 0)
        family = process.children(recursive=True)
        assert len(family) >= 3 * ranks
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # a terminal signals the whole group
        process.wait(60)
        wait_until(lambda: not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE], 10)
    assert [verify(path)["step"] for path in list_checkpoints(tmp_path / "run")] == [
        metric_rows(tmp_path / "run")[-1]["step"]
    ]
    cores = min(len(os.sched_getaffinity(0)), max(2, psutil.cpu_count(logical=False)))
    assert (record(tmp_path)["num_processes"], record(tmp_path)["threads"]) == (ranks, max(1, cores // ranks))


def test_two_nodes_on_loopback_train_and_exit(depth, tmp_path):
    node = [*ACCELERATE, "--multi_gpu", "--num_processes", 2, "--num_machines", 2, "--num_cpu_threads_per_process", 1]
    node += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port(), "--machine_rank"]
    with (
        launched([*node, 0], tmp_path, "--max_steps", 3, script=depth) as first,
        launched([*node, 1], tmp_path, "--max_steps", 3, script=depth) as second,
    ):
        assert (first.wait(120), second.wait(120)) == (0, 0)
    assert (record(tmp_path)["num_processes"], record(tmp_path)["threads"]) == (2, 1)
    assert results(tmp_path / "run")["val"]["count"] == 3


def test_the_launchers_own_flags_are_honoured(tmp_path):
    asked = ["--dynamo_backend", "eager", "--gradient-accumulation-steps", 2, "--gradient_clipping", 0.5]
    with launched([*ACCELERATE, *asked], tmp_path, "--max_steps", 2, "--batch_size", 2) as process:
        assert process.wait(240) == 0
    weights = Weights(tmp_path / "run")
    assert [weights.options[name] for name in ("compile", "gradient_accumulation_steps", "max_grad_norm")] == [
        1,
        2,
        0.5,
    ]
    assert "0.weight" in weights.tensors
    assert metric_rows(tmp_path / "run")[-1]["skipped_steps"] == 0


def test_processes_that_the_launcher_did_not_start_are_refused(tmp_path):
    with launched([*ACCELERATE, "--num_processes", 2], tmp_path) as process:
        assert process.wait(120) != 0
    assert "Give it --multi_gpu" in (tmp_path / "output.txt").read_text()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("USE_FSDP", "true", "FSDP"), ("USE_DEEPSPEED", "true", "DeepSpeed"), ("MIXED_PRECISION", "fp8", "fp8")],
)
def test_what_cannot_be_honoured_is_refused(variable, value, message):
    assert message in run(EXAMPLE, env={f"ACCELERATE_{variable}": value}, code=2).output


def test_accelerate_config_steers_a_new_run_and_not_a_stored_one(tmp_path):
    config = {"ACCELERATE_MIXED_PRECISION": "bf16", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "2"}
    fork = Fork(tmp_path)
    fork.run("new", env=config)
    fork.run("old", "--stop_after", 1)
    assert "keeps --mixed_precision no" in fork.run("old", env=config)
    assert [Weights(tmp_path / name).options["mixed_precision"] for name in ("new", "old")] == ["bf16", "no"]
    assert Weights(tmp_path / "new").options["gradient_accumulation_steps"] == 2
    assert [row["skipped_steps"] for row in metric_rows(tmp_path / "new")] == [0] * 6
