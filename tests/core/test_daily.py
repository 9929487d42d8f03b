"""Continuing, overfitting, debugging, notebooks and comparing, on the example task."""

import json
import os
import shutil
import signal
import time
from itertools import pairwise

import pytest

from common import BaseConfig, Weights
from common.checkpoints import list_checkpoints, verify
from common.config import History
from common.weights import read_header
from tests.cli import Job, metric_rows, results, run, wait_until
from tests.core.forks import IN_LOOP, LOSS, REVIEW, SCHEDULE, Fork, same_weights


def rates(folder):
    return [row["learning_rate"] for row in metric_rows(folder)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    fork = Fork(tmp_path_factory.mktemp("finished"))
    fork.run("run", "--max_steps", 20, "--noise", 0.4, "--learning_rate", 1e-3)
    return fork.folder / "run"


def test_a_longer_run_has_no_jump_in_its_rate_and_resumes_exactly(finished, tmp_path):
    fork, longer = Fork(tmp_path), ("--continue_from", finished, "--max_steps", 50)
    assert fork.resumes_exactly(*longer)
    found = rates(tmp_path / "whole")
    assert len(found) == 50  # the first 20 came along
    assert found[20] == pytest.approx(found[19])
    assert max(abs(b - a) for a, b in pairwise(found[1:])) < 0.06e-3  # a step of the first 20 is 0.05e-3
    assert max(found[20:]) > 0.35e-3 > 0.03e-3 > found[-1]  # it rises enough to learn, and comes down again
    assert Weights(tmp_path / "whole").options["noise"] == 0.4
    best = min(row["val/error"] for row in metric_rows(tmp_path / "whole") if "val/error" in row)
    assert read_header(tmp_path / "whole" / "best" / "val", "circles")["best"]["score"] == best
    assert "finished at step 50" in fork.run("whole", *longer)
    assert "--noise was 0.4, is now 0.1" in fork.run("whole", *longer, "--noise", 0.1, code=2)


def test_continuing_in_place_takes_a_new_rate_batch_and_average_and_loses_nothing(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    changes = ("--learning_rate", 0.002, "--batch_size", 32, "--ema_decay", 0.99, "--log_every", 1)
    run(Fork(tmp_path).path, "--continue_from", folder, "--max_steps", 24, *changes)
    assert rates(folder)[20:] == pytest.approx([0.002, 0.0015, 0.001, 0.0005])
    (old,) = folder.glob("checkpoints/set_aside_final_*")
    assert same_weights(old, finished)
    assert results(folder)["val"]["error"] < 1.5 * results(finished)["val"]["error"]  # the average began trained
    assert verify(list_checkpoints(folder)[-1])["history"]["batch_shift"] == 8 - 20  # 20 x 12 samples are 7.5 x 32


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "larger number"),
        (("--max_steps", 9), "larger number"),
        (("--max_steps", 30, "--optimizer", "sgd"), "--init_from"),
    ],
)
def test_a_continuation_that_cannot_work_is_refused(finished, tmp_path, flags, message):
    assert message in run(Fork(tmp_path).path, "--continue_from", finished, *flags, code=2).output


def test_a_continuation_keeps_the_best_weights_that_it_cannot_beat(finished, tmp_path):
    Fork(tmp_path).run("run", "--continue_from", finished, "--max_steps", 22, "--learning_rate", 10)
    assert same_weights(tmp_path / "run" / "best" / "val", finished)


def test_a_stage_that_has_begun_stays_begun():
    cfg = BaseConfig(max_steps=100)
    cfg.continuation = History(ends=[(9, 10)])
    assert [cfg.progress(step) for step in (10, 90, 99)] == [0.9, 0.9, 0.99]
    assert cfg.progress(10, done=True) == 1


def test_a_changed_default_does_not_stop_a_resume_but_a_dropped_flag_does(tmp_path):
    Fork(tmp_path).run("whole", "--seed", 3)
    Fork(tmp_path).run("parts", "--seed", 3, "--stop_after", 3)
    later = Fork(
        tmp_path,
        {
            "noise: float = 0.5": "scale: float = common.added(9.0, before=1.0)\n    noise: float = 0.1",
            LOSS: LOSS.replace("images", "cfg.scale * images"),
        },
    )
    assert "--seed was 3, is now 0" in later.run("parts", code=2)
    assert "keeps --scale 1.0, --noise 0.5" in later.run("parts", "--seed", 3)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")


def test_overfitting_fits_and_scores_the_same_few_samples(tmp_path):
    Fork(tmp_path).run("run", "--overfit", 4, "--max_steps", 200, "--learning_rate", 0.01, "--log_every", 10)
    result = results(tmp_path / "run")["overfit"]
    assert result["count"] == 4
    assert result["error"] < 0.01 * result["baseline/error"]


def test_fine_tuning_scores_step_0_and_the_validation_loss_chooses_the_best(finished, tmp_path):
    flags = ("--init_from", finished, "--noise", 0.4, "--ema_decay", 0.5, "--best_metric", "loss/total:min")
    Fork(tmp_path).run("run", *flags, "--eval_every", 2)
    rows = [row for row in metric_rows(tmp_path / "run") if "val/error" in row]
    assert [row["step"] for row in rows] == [0, 2, 4, 6]
    assert rows[0]["val/error"] == results(finished)["val"]["error"]
    assert Weights(tmp_path / "run" / "best" / "val").step == min(rows, key=lambda row: row["val/loss/total"])["step"]


FILES = "    def files(self, index):\n        return [f'disc_{index}.png']\n\n    def __len__"
BAD_PICTURE = {"return inside +": "return (torch.nan if index == 5 else 1) * inside +", "2000": "12"}


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (BAD_PICTURE, ("loss/total", "the model's input, which reaches the layer 0", "disc_5.png")),
        ({SCHEDULE: f"{SCHEDULE}{IN_LOOP}run.model[3].bias.data[0] = torch.inf\n"}, ("at fault: the layer 3",)),
        ({LOSS: LOSS.replace("square()", "sqrt()")}, ("loss/total", "the loss itself")),
        (
            {LOSS: LOSS.replace("square()", "mul(0).sqrt()")},
            ("fault: none", "backward pass, in or just after the layer 3"),
        ),
    ],
    ids=["input", "layer", "loss", "backward"],
)
def test_a_non_finite_step_is_explained(tmp_path, edits, expected):
    output = Fork(tmp_path, {**edits, "    def __len__": FILES}).run("run", "--max_bad_steps", 1, ranks=2, code=2)
    assert [words for words in (*expected, "No checkpoint has been saved") if words not in output] == []


def test_debug_has_no_workers_or_handlers_and_detects_anomalies(tmp_path):
    probe = "__import__('multiprocessing').active_children(), __import__('signal').getsignal(15)"
    probe += ", torch.is_anomaly_enabled()"
    output = Fork(tmp_path, {REVIEW: f"{IN_LOOP}print({probe})\n"}).run("run", "--debug", "--num_workers", 2)
    assert "[] 0 True" in output


def test_profiling_writes_a_table_and_a_trace_and_changes_no_weight(tmp_path):
    fork = Fork(tmp_path)
    assert fork.resumes_exactly("--profile")
    assert "aten::" in (tmp_path / "whole" / "profile" / "profile_0.txt").read_text()
    assert json.loads((tmp_path / "whole" / "profile" / "profile_0.json").read_text())["traceEvents"]
    fork.run("plain")
    assert same_weights(tmp_path / "plain", tmp_path / "whole")


def test_a_breakpoint_outlasts_the_watchdog_on_all_ranks(tmp_path):
    typed = "__import__('sys').stdin = __import__('io').StringIO('!__import__(\"time\").sleep(5)\\ncontinue\\n')"
    pause = f"{IN_LOOP}if step == 2 and accelerator.process_index:\n{IN_LOOP}    {typed}\n{IN_LOOP}    breakpoint()\n"
    fork = Fork(tmp_path, {SCHEDULE: pause + SCHEDULE})
    assert "(Pdb)" in fork.run("run", "--timeout_minutes", 0.05, ranks=2)
    assert Weights(tmp_path / "run").step == 6


def test_a_second_ctrl_c_ends_a_step_that_is_stuck_in_native_code(tmp_path):
    stuck = "__import__('hashlib').pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)"
    fork = Fork(tmp_path, {SCHEDULE: f"{IN_LOOP}Path('{tmp_path}/stuck').touch()\n{IN_LOOP}{stuck}\n"})
    job = Job(fork.path, *fork.flags("run"))
    try:
        wait_until((tmp_path / "stuck").exists)
        os.kill(job.pids[0], signal.SIGINT)
        wait_until(lambda: "Ctrl-C again" in job.logs[0].read_text())
        time.sleep(0.3)
        os.kill(job.pids[0], signal.SIGINT)
        result = job.wait(20)
    finally:
        job.kill()
    assert result.codes == [130]
    assert "train_fork.py" in result.output  # it shows where


NOTEBOOK = """
    sys.modules["ipykernel"], sys.argv = sys, ["ipykernel_launcher.py", "-f", "kernel.json"]
    accelerator = Accelerator()
    for name in "ab":
        train(Config(output_dir=name, max_steps=3), accelerator)
    common.launch(Config, train=train, args=["--output_dir", "c", "--max_steps", "3"])
    common.launch(Config, train=train, args=["--output_dir", "d", "--max_steps", "3", "--mixed_precision", "bf16"])
    common.launch(Config, {"quick": {"max_steps": 3}}, train=train)
    try:
        common.launch(Config, train=train, args=["--batch_size", "0", "--output_dir", "e"])
    except common.UserError as error:
        print("raised:", error)
"""


def test_a_notebook_trains_again_and_again_with_the_seed(tmp_path):
    output = run(Fork(tmp_path, {"    common.launch(Config, train=train)\n": NOTEBOOK}).path, cwd=tmp_path).output
    assert [same_weights(tmp_path / "a", tmp_path / name) for name in ("b", "c", "runs/fork", "d")] == [1, 1, 1, 0]
    assert not list(tmp_path.glob("*/checkpoints/*/model_1.safetensors"))
    assert "raised: --batch_size must be" in output
    assert "warning" not in output


def test_changed_files_and_facts_are_named_and_moved_files_are_not(tmp_path):
    facts = {"optimizer, sampler)": "optimizer, sampler, {'unit': __import__('os').getenv('UNIT')})"}
    fork, data, moved = Fork(tmp_path, facts), tmp_path / "data", tmp_path / "moved"
    (data / "frames").mkdir(parents=True)
    for name in ("a.png", "b.png"):
        (data / "frames" / name).write_text("first")
    fork.run("run", "--data", data, "--stop_after", 1)
    shutil.copytree(data, moved)
    (moved / "notes.md").write_text("not data")
    assert "Resuming" in fork.run("run", "--data", moved, "--stop_after", 1)
    assert "facts.unit was None, is now mm" in fork.run("run", "--data", moved, env={"UNIT": "mm"}, code=2)
    (moved / "frames" / "a.png").write_text("other")
    (moved / "frames" / "b.png").unlink()
    refusal = fork.run("run", "--data", moved, code=2)
    assert f"{moved}/frames/a.png has changed; {moved}/frames/b.png is gone" in refusal
    assert "a.png has changed" in fork.run("run", "--data", moved, "--continue_from", tmp_path / "run")


def test_runs_are_compared_in_a_table_and_a_picture(tmp_path):
    for name, rate, seed, errors in (("a", 0.1, 0, [3, 1, 2]), ("b", 0.1, 1, [5, 4, 4]), ("c", 0.5, 0, [9, None])):
        folder = tmp_path / "sweep" / name
        folder.mkdir(parents=True)
        options = {"learning_rate": rate, "seed": seed, "max_steps": 3, "note": name, "best_metric": ["error:min"]}
        rows = [{"step": i + 1, "loss/total": 1, "val/error": e, "val/baseline/error": 7} for i, e in enumerate(errors)]
        (folder / "run.json").write_text("{}")
        (folder / "config.yaml").write_text(json.dumps(options))
        (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    output = run("compare_runs.py", "sweep", cwd=tmp_path).output
    assert [" ".join(line.split()) for line in output.splitlines()[:6]] == [
        "run learning_rate seed step val/error best",
        "sweep/a 0.1 0 3/3 2 1",
        "sweep/b 0.1 1 3/3 4 4",
        "mean of 2 3 ± 1.4 2.5 ± 2.1",
        "sweep/c 0.5 0 2/3 nan 9",
        "trivial baseline 7",
    ]
    assert (tmp_path / "runs" / "comparison.png").stat().st_size > 0
    assert "holds none" in run("compare_runs.py", "nowhere", cwd=tmp_path, code=2).output
