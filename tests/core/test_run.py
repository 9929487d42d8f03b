"""The run folder and the trainer's features, through train_depth.py."""

import json
import shutil
import sys
import zipfile
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common.checkpoints import list_checkpoints, step_of
from common.weights import read_header
from tasks.depth.data.demo import write_scene
from tests import faults
from tests.cli import ROOT, metric_rows, results, run
from tests.depth.tiny import TINY_MODEL, write_data


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return [*write_data(tmp_path_factory.mktemp("données à part"), 3), "--batch_size", 2, "--log_every", 1]


@pytest.fixture(scope="module")
def train(flags):
    return lambda folder, *args, **options: run("train_depth.py", *flags, "--output_dir", folder, *args, **options)


FULL = (
    "--max_steps",
    6,
    "--save_every",
    1,
    "--keep_checkpoints",
    2,
    "--keep_every",
    2,
    "--eval_every",
    2,
    "--ema_decay",
    0.5,
)
FULL += ("--best_metric", "abs_rel:max", "rmse:min", "--histogram_every", 3, "--note", "$(touch x); 'quoted'")


@pytest.fixture(scope="module")
def finished(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "a run; $HOME"
    train(folder, *FULL, in_full=True)
    return folder


def same_weights(first, second):
    first, second = load_file(first), load_file(second)
    return all(torch.equal(value, second[name]) for name, value in first.items())


def test_the_run_folder(finished):
    for name in ("config.yaml", "log.txt", "curves.png", "curves.pdf", "pictures/val_step_00000002.png"):
        assert (finished / name).stat().st_size > 0
    record = json.loads((finished / "run.json").read_text())
    assert (record["note"], record["num_processes"], record["command"][0]) == (
        "$(touch x); 'quoted'",
        1,
        "train_depth.py",
    )
    assert zipfile.ZipFile(finished / "code.zip").read("train_depth.py") == (ROOT / "train_depth.py").read_bytes()
    assert {"time/data", "time/forward", "time/backward", "time/optimizer", "time/evaluation", "time/save"} <= set(
        metric_rows(finished)[1]
    )
    tags = EventAccumulator(str(finished / "tensorboard")).Reload().Tags()
    assert {"weights/backbone.conv1.weight", "gradients/backbone.conv1.weight"} <= set(tags["histograms"])
    assert "val" in tags["images"]


def test_pruning_keeps_the_last_k_and_every_nth(finished):
    assert [step_of(checkpoint) for checkpoint in list_checkpoints(finished)] == [2, 4, 5, 6]


def test_best_weights_follow_each_metric_and_direction(finished):
    rows = [row for row in metric_rows(finished) if "val/abs_rel" in row]
    for file, metric, choose in (("model", "abs_rel", max), ("rmse", "rmse", min)):
        row = choose(rows, key=lambda row, metric=metric: row[f"val/{metric}"])
        path = finished / "best" / "val" / f"{file}.safetensors"
        assert read_header(path, "depth")["best"] == {
            "metric": metric,
            "direction": choose.__name__,
            "score": row[f"val/{metric}"],
            "step": row["step"],
        }
        assert same_weights(path, finished / "checkpoints" / f"step_{row['step']:08d}" / "model_1.safetensors")


def test_the_moving_average_is_what_is_exported_and_evaluated(finished, tmp_path):
    last = list_checkpoints(finished)[-1]
    assert same_weights(finished / "model.safetensors", last / "model_1.safetensors")
    assert not same_weights(finished / "model.safetensors", last / "model.safetensors")
    run("train_depth.py", "--mode", "eval", "--checkpoint", last, "--output_dir", tmp_path)
    assert results(tmp_path) == results(finished)


def test_a_finished_run_says_so_and_a_changed_option_is_refused(train, finished):
    before = (finished / "model.safetensors").read_bytes()
    assert "finished at step 6" in train(finished, *FULL, in_full=True).output
    assert "--learning_rate was 0.003, is now 0.5" in train(finished, *FULL, "--learning_rate", 0.5, code=2).output
    assert "its own --output_dir" in train(finished, "--mode", "eval", "--checkpoint", finished, code=2).output
    assert (finished / "model.safetensors").read_bytes() == before


def test_config_yaml_repeats_the_run_and_best_survives_a_resume(finished, tmp_path):
    for extra in (("--stop_after", 3), ("--stop_after_minutes", 0), ()):
        run("train_depth.py", "--config", finished / "config.yaml", "--output_dir", tmp_path, *extra)
    assert [start["step"] for start in json.loads((tmp_path / "run.json").read_text())["starts"]] == [0, 3, 4]
    for name in ("model.safetensors", "best/val/model.safetensors", "best/val/rmse.safetensors"):
        assert (tmp_path / name).read_bytes() == (finished / name).read_bytes()


def test_going_back_to_an_older_checkpoint_loses_nothing(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    command = ("train_depth.py", "--checkpoint", folder / "checkpoints" / "step_00000002", "--keep_checkpoints", 1)
    run(*command, "--stop_after", 1)
    assert [step_of(checkpoint) for checkpoint in list_checkpoints(folder)] == [2, 3]
    assert len(list(folder.glob("checkpoints/set_aside_*/model.safetensors"))) == 4
    assert "step_00000003" in run(*command).output  # the same command goes on; it does not go back again
    assert same_weights(folder / "model.safetensors", finished / "model.safetensors")


def test_a_checkpoint_resumes_into_another_folder(finished, tmp_path):
    run("train_depth.py", "--checkpoint", finished / "checkpoints" / "step_00000004", "--output_dir", tmp_path)
    assert same_weights(tmp_path / "model.safetensors", finished / "model.safetensors")
    assert "Use --init_from" in run("train_depth.py", "--checkpoint", finished / "model.safetensors", code=2).output


def test_init_from_takes_what_fits_and_reports_the_rest(train, finished, tmp_path):
    output = train(
        tmp_path, "--init_from", finished, "--model.bins", 5, "--max_steps", 1, "--learning_rate", 1e-9
    ).output
    assert "2 of another shape (single.outputs.bias, single.outputs.weight)" in output
    ours, theirs = (load_file(folder / "model.safetensors")["backbone.conv1.weight"] for folder in (tmp_path, finished))
    torch.testing.assert_close(ours, theirs)
    assert [row["step"] for row in metric_rows(tmp_path)] == [0, 1]
    assert (
        "does not fit"
        in run("train_depth.py", "--mode", "eval", "--checkpoint", finished, "--model.bins", 5, code=2).output
    )


def test_20_steps_continued_to_40_are_40_steps(train, tmp_path):
    recipe = ("--schedule", "constant", "--ema_decay", 0.9, "--eval_every", 0, "--log_every", 10)
    train(tmp_path / "at_once", *recipe, "--max_steps", 40)
    train(tmp_path / "continued", *recipe, "--max_steps", 20)
    run("train_depth.py", "--continue_from", tmp_path / "continued", "--max_steps", 40)
    assert same_weights(tmp_path / "continued" / "model.safetensors", tmp_path / "at_once" / "model.safetensors")
    assert results(tmp_path / "continued") == results(tmp_path / "at_once")


def test_a_run_without_a_loss_scale_resumes_with_one(train, tmp_path):
    """As when an fp16 run that began on a CPU goes on on a GPU."""
    train(tmp_path, "--max_steps", 2, "--stop_after", 1)
    train(tmp_path, "--max_steps", 2, hooks=[faults.cpu_grad_scaler])
    assert [(path / "scaler.pt").exists() for path in list_checkpoints(tmp_path)] == [False, True]


def test_overwrite_removes_only_what_a_run_wrote(train, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    mine = [folder / name for name in ("notes.txt", "pictures/poster.png", "checkpoints/README", "best/val/why.md")]
    for path in mine:
        path.write_text("mine")
    train(folder, "--max_steps", 1, "--overwrite")
    assert [path.read_text() for path in mine] == ["mine"] * 4
    assert [step_of(checkpoint) for checkpoint in list_checkpoints(folder)] == [1]
    assert not (folder / "best" / "val" / "rmse.safetensors").exists()


def test_a_strangers_file_is_not_overwritten(train, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    assert "would be lost" in train(tmp_path, "--overwrite", code=2).output
    assert (tmp_path / "results.json").read_text() == "mine"


def test_saves_by_the_clock_and_a_kill_while_pruning(train, tmp_path):
    arguments = ("--epochs", 0.8, "--save_every", 0, "--save_minutes", 1e-9, "--keep_checkpoints", 1)
    train(tmp_path, *arguments, hooks=[faults.kill_in_prune], code=-9)
    assert [step_of(checkpoint) for checkpoint in list_checkpoints(tmp_path)] == [2]
    train(tmp_path, *arguments)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_00000004"]  # 0.8 x 10 samples / 2


def test_a_dry_run_leaves_nothing(flags, tmp_path):
    (tmp_path / "tmp").mkdir()
    output = run("train_depth.py", *flags, "--dry_run", cwd=tmp_path, env={"TMPDIR": str(tmp_path / "tmp")}).output
    assert "abs_rel" in output
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_mistake_reaches_every_rank(train, tmp_path):
    result = train(tmp_path, "--batch_size", 3, ranks=2, hooks=[partial(faults.expect_world, 2)], code=2)
    assert all("make it a multiple of 2" in output for output in result.outputs)


def test_unreadable_samples_are_skipped_until_there_are_many(tmp_path):
    flags = [*write_data(tmp_path, 3), "--max_steps", 5, "--num_workers", 1]
    (tmp_path / "val" / "depth" / "00001.png").write_bytes(b"broken")
    (tmp_path / "train" / "depth" / "00003.png").write_bytes(b"broken")
    output = run("train_depth.py", *flags, "--output_dir", tmp_path / "few", ranks=2).output
    assert "00003.png" in output
    assert "00001.png" in output
    assert results(tmp_path / "few")["val"]["count"] == 2
    for path in sorted((tmp_path / "train" / "depth").iterdir())[:6]:
        path.write_bytes(b"broken")
    assert "samples are unusable" in run("train_depth.py", *flags, ranks=2, code=2).output


def eager_compiler():
    compile_in_place = torch.nn.Module.compile
    torch.nn.Module.compile = lambda self: compile_in_place(self, backend="eager")


def test_a_compiled_checkpoint_resumes_uncompiled(train, finished, tmp_path):
    train(tmp_path, *FULL, "--compile", "--stop_after", 2, hooks=[eager_compiler])
    train(tmp_path, *FULL)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), load_file(finished / "model.safetensors"))


def add_batch_norm():
    from tasks.depth.model import layers

    layers.nn.GroupNorm = lambda _, channels: torch.nn.BatchNorm2d(channels)


def test_a_bad_step_leaves_batch_statistics_alone(train, tmp_path):
    train(tmp_path, "--max_steps", 2, "--save_every", 1, hooks=[add_batch_norm, partial(faults.nan_at, {2}, 0)])
    first, second = (checkpoint / "model.safetensors" for checkpoint in list_checkpoints(tmp_path))
    assert any("num_batches_tracked" in name for name in load_file(first))
    assert same_weights(first, second)


def hide_wandb():
    sys.modules["wandb"] = None


def test_wandb_keeps_its_run_id_and_is_missed_clearly(train, tmp_path):
    assert "pip install wandb" in train(tmp_path, "--report_to", "wandb", hooks=[hide_wandb], code=2).output
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for _ in range(2):
        train(tmp_path / "run", "--report_to", "wandb", "--max_steps", 2, "--stop_after", 1, env=offline)
    run_id = json.loads((tmp_path / "run" / "run.json").read_text())["id"]
    records = list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert {record.name for record in records} == {f"run-{run_id}.wandb"}
    assert any(b"loss/total" in record.read_bytes() for record in records)


def test_the_training_command_in_eval_mode_scores_the_held_out_part(tmp_path):
    write_scene(tmp_path / "scene", seed=0, frames=12, size=(24, 32))
    run("train_depth.py", "--data", tmp_path / "scene", *TINY_MODEL, "--max_steps", 1, "--output_dir", tmp_path / "run")
    config = ("--config", tmp_path / "run" / "config.yaml")
    run(
        "train_depth.py", *config, "--mode", "eval", "--checkpoint", tmp_path / "run", "--output_dir", tmp_path / "eval"
    )
    assert results(tmp_path / "eval") == results(tmp_path / "run")
    output = run(
        "train_depth.py", *config, "--max_steps", 2, "--stop_after", 1, "--overwrite", "--output_dir", tmp_path / "run"
    ).output
    assert "without --overwrite" in output
    assert (tmp_path / "run" / "config.yaml").exists()
