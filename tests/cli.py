"""Runs a script through its command line, as real processes.

They are forked from a server that has already imported torch, which saves some seconds each time.

    result = run("train_depth.py", "--max_steps", 4, "--output_dir", folder)      # fails unless all exit with 0
    result = run("train_depth.py", "--data", "nowhere", ranks=2, code=2)
    assert "does not exist" in result.output
"""

import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# A process that is forked after an import has looked for a GPU may be unable to use one.
_context = multiprocessing.get_context("spawn" if os.environ.get("QUARTET_TEST_GPUS") else "forkserver")
_context.set_forkserver_preload(["tests.preload"])


@dataclass
class Result:
    codes: list[int]
    outputs: list[str]  # each rank's stdout and stderr

    @property
    def output(self):
        return "\n".join(self.outputs)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _abridge(scratch):
    """Spare the job its curves, most rows of its pictures and most of code.zip, which are half of a short run."""
    import common.folder
    import common.logs
    import tasks.depth.predict.pictures
    import tasks.hmr.evaluation
    import tasks.reconstruction.evaluation

    common.logs.Logs.plot = lambda *_, **__: None
    common.folder.SOURCE_ROOT = scratch
    tasks.depth.predict.pictures.PREDICTION_ROWS = 1
    tasks.reconstruction.evaluation.SHEET_ROWS = 1
    sheets = tasks.hmr.evaluation.sheets
    tasks.hmr.evaluation.sheets = lambda *args, **options: sheets(*args, **options | {"people": 2})


def _child(argv, environment, folder, log, hooks, in_full):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = argv
    if not in_full:
        _abridge(log.parent)
    for hook in hooks:
        hook()
    runpy.run_path(argv[0], run_name="__main__")


class Job:
    """`ranks` processes on loopback. Each calls the `hooks` (see tests/faults.py), then runs the script.

    Without `in_full`, there is no curves.png, pictures have a row or two, and code.zip holds only the script.
    """

    def __init__(self, script, *args, ranks=1, hooks=(), env=None, cwd=None, in_full=False):
        self.scratch = tempfile.TemporaryDirectory()
        self.logs = [Path(self.scratch.name) / f"{rank}.log" for rank in range(ranks)]
        self.processes = []
        os.environ["PYTHONPATH"] = str(ROOT)
        group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        for rank, log in enumerate(self.logs):
            log.touch()
            place = {**group, "RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks)}
            environment = {**os.environ, **(place if ranks > 1 else {}), **(env or {})}
            argv = [str(ROOT / script), *map(str, args)]
            arguments = (argv, environment, cwd or self.scratch.name, log, hooks, in_full)
            self.processes.append(_context.Process(target=_child, args=arguments))
            self.processes[-1].start()
        self.pids = [process.pid for process in self.processes]

    def wait(self, timeout=300):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        result = Result([p.exitcode for p in self.processes], [log.read_text(errors="replace") for log in self.logs])
        if None in result.codes:
            self.kill()
            raise AssertionError(f"still running after {timeout} s:\n{result.output}")
        return result

    def kill(self):
        for process in self.processes:
            if process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def run(script, *args, code=0, **options):
    """Run to the end. Every rank must exit with `code`, unless that is None. Code 2 must come without a traceback."""
    result = Job(script, *args, **options).wait()
    assert code is None or set(result.codes) == {code}, f"exit codes {result.codes}:\n{result.output}"
    assert code != 2 or "Traceback" not in result.output, result.output
    return result


def results(folder):
    """The `sets` of a folder's results.json."""
    return json.loads((Path(folder) / "results.json").read_text())["sets"]


def metric_rows(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
