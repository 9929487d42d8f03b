"""The guarantees of docs/checkpoints.md, for every script, with real processes on loopback."""

import hashlib
import importlib
import json
import os
import pickle
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common import Weights
from common.checkpoints import _seal, list_checkpoints, step_of, verify
from tests import faults
from tests.cli import ROOT, Job, metric_rows, results, run, wait_until

TASKS = ["depth", "polygons", "hmr", "reconstruction"]


class Script:
    """One script with its tiny data. Every job asserts its world size."""

    def __init__(self, task, folder):
        self.task, self.name, self.folder = task, f"train_{task}.py", folder
        self.write_data = importlib.import_module(f"tests.{task}.tiny").write_data
        self.flags = [*self.write_data(folder / "data", 2), "--batch_size", 6, "--log_every", 1, "--eval_every", 0]

    def start(self, output, *args, ranks=1, hooks=()):
        hooks = (partial(faults.expect_world, ranks), *hooks)
        return Job(self.name, *self.flags, "--output_dir", output, *args, ranks=ranks, hooks=hooks)

    def run(self, output, *args, ranks=1, hooks=(), code=0):
        hooks = (partial(faults.expect_world, ranks), *hooks)
        return run(self.name, *self.flags, "--output_dir", output, *args, ranks=ranks, hooks=hooks, code=code)


@pytest.fixture(scope="module", params=TASKS)
def script(request, tmp_path_factory):
    return Script(request.param, tmp_path_factory.mktemp(request.param))


SHORT = ("--max_steps", 4, "--save_every", 1, "--keep_checkpoints", 0)


@pytest.fixture(scope="module")
def unbroken(script):
    """A finished 4-step run on one rank, with all its checkpoints."""
    folder = script.folder / "unbroken"
    script.run(folder, *SHORT, hooks=[partial(faults.record, script.folder / "record")])
    return folder


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def scores(folder):
    """metrics.jsonl less the timings."""
    timing = ("time/", "samples_per_second")
    return [{k: v for k, v in row.items() if not k.startswith(timing)} for row in metric_rows(folder)]


def numbers(result):
    return {key: value for key, value in result.items() if isinstance(value, int | float)}


def saved_steps(folder):
    return [verify(checkpoint)["step"] for checkpoint in list_checkpoints(folder)]


def drawn(folder):
    return sorted(json.loads(line) for file in folder.glob("samples_*") for line in file.read_text().splitlines())


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def logged_a_step(folder):
    return (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size > 0


@pytest.mark.parametrize(("ranks", "workers", "accumulation"), [(1, 2, 2), (2, 1, 1), (3, 0, 2)])
def test_a_run_killed_anywhere_ends_bit_identical(script, tmp_path, ranks, workers, accumulation):
    flags = ["--max_steps", 9, "--save_every", 2, "--keep_checkpoints", 1, "--log_every", 3, "--eval_every", 5]
    flags += ["--ema_decay", 0.9, "--gradient_accumulation_steps", accumulation]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    script.run(whole, *flags, ranks=ranks)
    flags += ["--num_workers", workers]
    for kill in (
        partial(faults.kill_in_step, 4, rank=ranks - 1),
        partial(faults.kill_in_save, 6),
        partial(faults.kill_at_rename, 6, after=False),
        partial(faults.kill_at_rename, 8, after=True),
    ):
        assert -signal.SIGKILL in script.run(broken, *flags, ranks=ranks, hooks=[kill], code=None).codes
    assert "step_00000008" in script.run(broken, *flags, ranks=ranks).output

    assert_identical(weights(whole), weights(broken))
    assert results(whole) == results(broken)
    assert [row["step"] for row in metric_rows(broken)] == [3, 5, 6, 9]
    for ours, theirs in zip(scores(broken), scores(whole), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-12)  # a resume regroups the sums behind a mean
    for best in whole.glob("best/*"):
        assert_identical(weights(best), weights(broken / "best" / best.name))
    events = EventAccumulator(str(broken / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss/total")] == [3, 6, 9]
    assert [path.name for path in (broken / "checkpoints").iterdir()] == ["step_00000009"]


@pytest.mark.parametrize(("ranks", "accumulation"), [(2, 1), (1, 2)])
def test_any_split_of_the_batch_gives_the_same_samples_and_gradient(script, unbroken, tmp_path, ranks, accumulation):
    hooks = [partial(faults.record, tmp_path / "record"), partial(faults.slow_save, 1)]
    script.run(tmp_path / "run", *SHORT, "--gradient_accumulation_steps", accumulation, ranks=ranks, hooks=hooks)
    assert len(list(tmp_path.glob("record/samples_*"))) == ranks
    assert drawn(tmp_path / "record") == drawn(script.folder / "record")
    ours, theirs = (load_file(folder / "record" / "gradient.safetensors") for folder in (tmp_path, script.folder))
    ours, theirs = (torch.cat([g[name].flatten() for name in sorted(theirs)]).double() for g in (ours, theirs))
    assert (ours - theirs).norm() <= 1e-5 * theirs.norm()
    assert theirs.norm() > 0
    for key in ("learning_rate", "epoch"):
        assert [row[key] for row in metric_rows(tmp_path / "run")] == [row[key] for row in metric_rows(unbroken)]
    assert metric_rows(tmp_path / "run")[0]["loss/total"] == pytest.approx(metric_rows(unbroken)[0]["loss/total"], 1e-5)
    assert saved_steps(tmp_path / "run") == [1, 2, 3, 4]  # with one rank late for every save


def test_a_run_moves_between_process_counts(script, unbroken, tmp_path):
    hooks = [partial(faults.record, tmp_path / "record")]
    for ranks in (2, 1):
        script.run(tmp_path / "run", *SHORT, "--stop_after", 1, ranks=ranks, hooks=hooks)
    script.run(tmp_path / "run", *SHORT, ranks=2, hooks=hooks)
    starts = json.loads((tmp_path / "run" / "run.json").read_text())["starts"]
    assert [(start["step"], start["num_processes"]) for start in starts] == [(0, 2), (1, 1), (2, 2)]
    assert drawn(tmp_path / "record") == drawn(script.folder / "record")
    ours, theirs = ([row["loss/total"] for row in metric_rows(folder)[:3]] for folder in (tmp_path / "run", unbroken))
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_evaluation_is_exact_on_any_number_of_ranks(script, unbroken, tmp_path):
    counts = {"one": 1, "few": 5, "many": 22}
    for name, count in counts.items():
        flags = script.write_data(tmp_path / name, count)
    flags += ["--val_data", *(f"{name}={tmp_path / name / 'val'}" for name in counts)]
    found = []
    for ranks in (1, 2, 3):
        arguments = ("--mode", "eval", "--checkpoint", unbroken, "--output_dir", tmp_path / str(ranks))
        run(script.name, *flags, *arguments, ranks=ranks, hooks=[partial(faults.expect_world, ranks)])
        found.append(results(tmp_path / str(ranks)))
        assert found[-1].keys() == counts.keys()
    for name, count in counts.items():
        on_one, on_two, on_three = (numbers(sets[name]) for sets in found)
        assert on_one["count"] == count
        assert any(key.startswith("baseline/") for key in on_one)
        assert on_two == pytest.approx(on_one, rel=1e-9)
        assert on_three == pytest.approx(on_one, rel=1e-9)


def test_eval_alone_repeats_the_runs_own_scores(script, unbroken, tmp_path):
    run(script.name, "--mode", "eval", "--checkpoint", unbroken, "--output_dir", tmp_path)
    for name, result in results(unbroken).items():
        again = results(tmp_path)[name]
        assert again["protocol"] == result["protocol"]
        assert {key: again[key] for key in numbers(result)} == pytest.approx(numbers(result), rel=1e-6)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_signal_to_one_rank_saves_and_stops_all(script, tmp_path, number):
    job = script.start(tmp_path, "--max_steps", 100000, "--save_every", 0, "--num_workers", 1, ranks=2)
    try:
        wait_until(lambda: logged_a_step(tmp_path))
        workers = [child for pid in job.pids for child in psutil.Process(pid).children()]
        assert len(workers) >= 2
        os.killpg(job.pids[1], number)  # the rank and its worker, as a terminal or a launcher does it
        result = job.wait(60)
    finally:
        job.kill()
    assert result.codes == [0, 0], result.output
    assert saved_steps(tmp_path) == [metric_rows(tmp_path)[-1]["step"]]
    assert {path.name for path in tmp_path.glob("checkpoints/*/random_states_*")} == {
        f"random_states_{r}.pkl" for r in "01"
    }
    assert not alive(workers)


def truncate(checkpoint):
    os.truncate(checkpoint / "optimizer.bin", 100)


def flip_a_byte(checkpoint):
    content = bytearray((checkpoint / "model.safetensors").read_bytes())
    content[-5] ^= 1
    (checkpoint / "model.safetensors").write_bytes(content)


def remove_a_file(checkpoint):
    (checkpoint / "random_states_0.pkl").unlink()


def test_damaged_checkpoints_are_passed_over(script, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    (folder / "model.safetensors").unlink()
    for damage, checkpoint in zip((truncate, flip_a_byte, remove_a_file), list_checkpoints(folder)[1:], strict=True):
        damage(checkpoint)
    output = script.run(folder, *SHORT).output
    assert output.count("is damaged") == 3
    assert "step_00000001" in output
    assert_identical(weights(folder), weights(unbroken))
    assert scores(folder) == scores(unbroken)
    assert len(list(folder.glob("checkpoints/set_aside_*"))) == 3


@pytest.mark.parametrize(
    "fault", [partial(faults.limit_file_size, 3, 20000), partial(faults.fail_commit, 3)], ids=["write", "fsync"]
)
def test_a_full_disk_is_a_clear_error_and_loses_nothing(script, tmp_path, fault):
    flags = (*SHORT, "--keep_checkpoints", 1, "--report_to", "none")
    result = script.run(tmp_path, *flags, ranks=2, hooks=[fault], code=2)
    assert all("Is the disk full?" in output for output in result.outputs)
    assert saved_steps(tmp_path) == [2]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1


def test_a_second_job_in_the_folder_is_refused(script, tmp_path):
    job = script.start(tmp_path, "--max_steps", 100000)
    try:
        wait_until(lambda: logged_a_step(tmp_path))
        assert "Another job" in script.run(tmp_path, "--max_steps", 100000, "--overwrite", code=2).output
        os.kill(job.pids[0], signal.SIGTERM)
        assert job.wait().codes == [0]
    finally:
        job.kill()
    assert [row["step"] for row in metric_rows(tmp_path)] == list(range(1, saved_steps(tmp_path)[-1] + 1))


def test_nan_on_one_rank_is_skipped_on_all_and_a_streak_stops_the_run(script, tmp_path):
    flags = ("--max_steps", 20, "--save_every", 1, "--keep_checkpoints", 0, "--max_bad_steps", 3, "--ema_decay", 0.9)
    result = script.run(tmp_path, *flags, ranks=2, hooks=[partial(faults.nan_at, {2, 4, 5, 6}, 1)], code=2)
    assert all("3 non-finite steps in a row" in output for output in result.outputs)
    assert re.search(r"Samples: .*/data/", result.outputs[0])
    first, second, third = list_checkpoints(tmp_path)[:3]
    for file in first.glob("*.safetensors"):
        assert_identical(load_file(file), load_file(second / file.name))
    states = [torch.load(checkpoint / "optimizer.bin", weights_only=True)["state"] for checkpoint in (first, second)]
    torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)
    assert any(not torch.equal(value, weights(third)[name]) for name, value in weights(second).items())
    assert all(value.isfinite().all() for value in weights(list_checkpoints(tmp_path)[-1]).values())
    assert [row["skipped_steps"] for row in metric_rows(tmp_path)] == [0, 1, 1, 2, 3]


def test_an_exception_on_one_rank_ends_the_job(script, tmp_path):
    result = script.run(tmp_path, *SHORT, "--num_workers", 1, ranks=2, hooks=[partial(faults.raise_at, 3, 1)], code=1)
    assert "ZeroDivisionError" in result.outputs[1]
    assert "the job ends" in result.outputs[0]
    assert saved_steps(tmp_path) == [1, 2]


def test_a_hang_on_one_rank_ends_the_job(script, tmp_path):
    job = script.start(tmp_path, *SHORT, "--timeout_minutes", 0.08, ranks=2, hooks=[partial(faults.hang_at, 2, 1)])
    result = job.wait(60)
    assert result.codes == [1, 1]
    assert "rank 1 made no progress for 4.8 s" in result.outputs[1]
    assert "faults.py" in result.outputs[1]  # it shows where


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_a_pickle_with_a_payload_is_refused(script, unbroken, tmp_path):
    marker, folder = tmp_path / "ran", shutil.copytree(unbroken, tmp_path / "run")
    checkpoint = list_checkpoints(folder)[-1]
    torch.save(Payload(marker), checkpoint / "optimizer.bin")
    state = json.loads((checkpoint / "state.json").read_text())  # whoever plants it can also mend the checksums
    state["checksums"]["optimizer.bin"] = hashlib.sha256((checkpoint / "optimizer.bin").read_bytes()).hexdigest()
    (checkpoint / "state.json").write_text(json.dumps({**state, "seal": _seal(state)}))
    assert "could run code" in script.run(folder, *SHORT, code=2).output
    for name in ("weights.pkl", "data.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(Payload(marker)))
    assert (
        "Pickles are never loaded"
        in script.run(tmp_path / "new", "--init_from", tmp_path / "weights.pkl", code=2).output
    )
    for name in ("weights.pkl", "data.npz"):
        run(script.name, "--mode", "check", "--data", tmp_path / name, code=2)
    assert not marker.exists()


@pytest.mark.parametrize("precision", ["bf16", "scaled"])
def test_mixed_precision_follows_float32(script, unbroken, tmp_path, precision):
    """`scaled` is fp16's loss scaling, with clipping after unscaling and over micro-batches."""
    flags = ("--gradient_accumulation_steps", 2) if precision == "scaled" else ("--mixed_precision", "bf16")
    script.run(tmp_path, *SHORT, *flags, hooks=[faults.cpu_grad_scaler] if precision == "scaled" else [])
    ours, theirs = metric_rows(tmp_path), metric_rows(unbroken)
    assert ours[-1]["skipped_steps"] == 0
    assert ours[0]["loss/total"] == pytest.approx(theirs[0]["loss/total"], rel=0.05 if precision == "bf16" else 1e-5)
    if precision == "scaled":
        assert ours[0]["grad_norm"] == pytest.approx(theirs[0]["grad_norm"], rel=1e-4)
        assert (list_checkpoints(tmp_path)[-1] / "scaler.pt").exists()


def test_fine_tuning_has_a_before_a_validation_loss_and_pictures_at_their_own_pace(script, unbroken, tmp_path):
    flags = ("--max_steps", 3, "--picture_every", 2, "--best_metric", "loss/total:min")
    script.run(tmp_path, "--init_from", unbroken, *flags)
    rows = [row for row in metric_rows(tmp_path) if "val/loss/total" in row]
    assert [row["step"] for row in rows] == [0, 3]
    assert rows[0]["val/loss/total"] == pytest.approx(results(unbroken)["val"]["loss/total"], rel=1e-5)
    assert len([name for name in rows[1] if name.startswith("val/loss/") and name[4:] in rows[1]]) > 3  # by term
    assert Weights(tmp_path / "best" / "val").step == min(rows, key=lambda row: row["val/loss/total"])["step"]
    assert sorted(path.stem[-1] for path in tmp_path.glob("pictures/val_*")) == ["0", "2", "3"]
    assert "library_name: quartet" in (tmp_path / "README.md").read_text()


def test_a_finished_run_continues_with_its_stages_begun(script, unbroken, tmp_path):
    run(script.name, "--continue_from", unbroken, "--max_steps", 400, "--stop_after", 1, "--output_dir", tmp_path)
    last, first_new = metric_rows(tmp_path)[3:]
    assert first_new["learning_rate"] == pytest.approx(last["learning_rate"])
    assert {name for name in last if name.startswith("loss/")} <= first_new.keys()


def test_overfitting_under_debug_scores_its_own_samples(script, tmp_path):
    script.run(tmp_path, "--overfit", 2, "--debug", "--max_steps", 2)
    assert list(results(tmp_path)) == ["overfit"]
    assert verify(list_checkpoints(tmp_path)[-1])["data_sizes"] in ([2], [1, 1])


def test_a_resume_accepts_moved_data_and_names_a_replaced_picture(script, tmp_path):
    def flags(folder):
        return [str(flag).replace(str(script.folder / "data"), str(folder)) for flag in script.flags]

    options = ("--output_dir", tmp_path / "run", "--max_steps", 4, "--stop_after", 1)
    run(script.name, *flags(shutil.copytree(script.folder / "data", tmp_path / "here")), *options)
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert "Resuming" in run(script.name, *flags(there), *options).output
    pictures = [path for path in sorted(there.rglob("*")) if path.suffix in (".png", ".jpg", ".tif")]
    first, second = [path for path in pictures if path.parent == pictures[0].parent][:2]
    shutil.copy(second, first)
    assert "has changed" in run(script.name, *flags(there), *options, code=2).output


def test_a_compiled_run_has_the_same_losses_and_weights_that_load(script, unbroken, tmp_path):
    # Depth is traced for a batch of 1 here, and for a larger one in tests/core/test_run.py.
    flags = (*SHORT, "--compile", "--gradient_accumulation_steps", 6 if script.task == "depth" else 1)
    assert "traced a graph" in script.run(tmp_path, *flags, hooks=[faults.compile_without_cpp]).output
    ours, theirs = ([row["loss/total"] for row in metric_rows(folder)] for folder in (tmp_path, unbroken))
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert weights(tmp_path).keys() == weights(unbroken).keys()


def test_a_copy_of_the_script_runs_under_its_new_name(script, tmp_path):
    copy = shutil.copy(ROOT / script.name, tmp_path / "train_mine.py")
    run(copy, *script.flags, "--max_steps", 1, cwd=tmp_path, in_full=True)
    assert (tmp_path / "runs" / "mine" / "curves.png").stat().st_size > 0
    assert step_of(list_checkpoints(tmp_path / "runs" / "mine")[-1]) == 1
    assert results(tmp_path / "runs" / "mine")


def test_an_ordinary_step_reads_from_the_device_once(script, tmp_path):
    hooks = [partial(faults.count_device_reads, tmp_path / "reads")]
    script.run(tmp_path / "run", "--max_steps", 40, "--stop_after", 3, "--log_every", 0, hooks=hooks)
    reads = [json.loads(line) for line in (tmp_path / "reads").read_text().splitlines()]
    assert [name for step, name in reads if step == 2] == ["step_if_finite"]
