"""tests/format_1 is a 4-step depth run in format 1: its data, its checkpoint at step 2, its weights and its scores.

Every release must open it. Never write it again: if the format or the model changes, add a migration.
"""

import pytest
import torch
from safetensors.torch import load_file

from tests.cli import ROOT, metric_rows, results, run

STORED = ROOT / "tests" / "format_1"


def test_the_weights_still_score_as_they_did(tmp_path):
    weights = STORED / "model.safetensors"
    run("train_depth.py", "--mode", "eval", "--checkpoint", weights, "--data", STORED / "val", "--output_dir", tmp_path)
    for metric in ("count", "abs_rel", "single/abs_rel", "multi/abs_rel"):
        assert results(tmp_path)["val"][metric] == pytest.approx(results(STORED)["val"][metric], rel=1e-3)


def test_the_checkpoint_still_resumes_to_the_same_weights(tmp_path):
    data = ("--data", STORED / "train", "--val_data", STORED / "val")
    run("train_depth.py", "--checkpoint", STORED / "step_00000002", *data, "--log_every", 1, "--output_dir", tmp_path)
    assert [row["step"] for row in metric_rows(tmp_path)] == [3, 4]
    files = (tmp_path / "model.safetensors", STORED / "model.safetensors", STORED / "step_00000002/model_1.safetensors")
    ours, final, halfway = (torch.cat([x.flatten() for _, x in sorted(load_file(file).items())]) for file in files)
    assert (ours - final).norm() < 0.02 * (halfway - final).norm()  # another CPU rounds differently
