"""Learning with no depth sensor."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from common import UserError
from tasks.depth import losses
from tasks.depth.data.augment import AugmentConfig
from tasks.depth.data.corners import with_corners
from tasks.depth.data.dataset import DepthRange, DepthSet, ViewConfig
from tasks.depth.data.demo import write_scene
from tasks.depth.data.formats import read_scenes
from tasks.depth.data.records import DepthPoints, ReadOptions, Scene
from tasks.depth.data.splits import SetMaker
from tasks.depth.data.views import load_depth
from tests.cli import metric_rows, results, run
from tests.depth.tiny import TINY_MODEL


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    """One room, with its depth and without."""
    folder = tmp_path_factory.mktemp("rooms")
    write_scene(folder / "labelled", seed=2, frames=14, size=(64, 96))
    shutil.copytree(folder / "labelled", folder / "bare", ignore=shutil.ignore_patterns("depth"))
    return folder


def test_corners_lie_on_the_true_surface(rooms):
    (scene,) = read_scenes(rooms / "labelled", ReadOptions())
    found, truth = (load_depth(own.frames[6], (64, 96)) for own in (with_corners(scene, 3), scene))
    errors = np.abs(found / truth - 1)[found > 0]
    assert len(errors) > 30
    assert np.median(errors) < 0.04


def test_the_photometric_error_is_least_at_the_true_depth_and_spares_what_one_source_hides(frames):
    batch = default_collate([DepthSet([Scene("room", frames)], ViewConfig(), DepthRange(0.1, 3, 20)).plain_sample(5)])
    truth, everywhere = batch["depth"], batch["depth"] > 0
    near, true, far = (losses.photometric_error(truth * factor, batch, everywhere) for factor in (0.6, 1, 2))
    assert true < 0.6 * min(near, far)
    batch["images"][:, 1] = torch.rand_like(batch["images"][:, 1])
    one_hidden = losses.photometric_error(truth, batch, everywhere)
    batch["images"][:, 2] = torch.rand_like(batch["images"][:, 2])
    assert one_hidden < 0.3 * losses.photometric_error(truth, batch, everywhere)


def test_a_slope_is_not_rough_and_a_bend_is_free_at_an_edge():
    columns = torch.arange(8.0).expand(1, 8, 8)
    plain, valid = {"images": torch.zeros(1, 1, 3, 8, 8)}, columns >= 0
    edged = {"images": (columns >= 4).float().expand(1, 1, 3, 8, 8)}
    slope, step = (0.1 * columns).exp(), 1 + (columns >= 4).float()
    assert losses.roughness(slope, plain, valid) < 1e-4
    assert losses.roughness(step, edged, valid) < 1e-3 * losses.roughness(step, plain, valid)


def test_no_corner_is_matched_across_the_split(rooms):
    (train,), val = SetMaker(ReadOptions(), ViewConfig(), []).training([rooms / "bare"], {})
    used = [
        {frame.image for frame in data.frame(0).depth.load.func.__wrapped__.args[0].scene.frames}
        for data in (train, val["val"])
    ]
    assert [len(images) for images in used] == [9, 3]
    assert not used[0] & used[1]


def test_scenes_without_labels_join_those_with_only_if_asked(rooms):
    for wanted, count in ((False, 14), (True, 28)):
        maker = SetMaker(ReadOptions(), ViewConfig(unlabelled_scenes=wanted), [])
        (train,), _ = maker.training([rooms], {"val": rooms / "labelled"})
        assert len(train) == count
    assert {train.plain_sample(index)["sparse"] for index in (0, 27)} == {True, False}


def test_a_standing_camera_without_labels_is_refused(rooms, tmp_path):
    scene = shutil.copytree(rooms / "bare", tmp_path / "still")
    np.savetxt(scene / "poses.txt", np.tile(np.eye(4).ravel(), (14, 1)))
    with pytest.raises(UserError, match="too little parallax"):
        SetMaker(ReadOptions(), ViewConfig(), []).training([scene], {})


def test_a_frame_with_no_point_still_trains(frames):
    frames[0] = replace(frames[0], depth=DepthPoints(np.zeros((0, 3)).copy, np.eye(4)))
    sample = DepthSet([Scene("room", frames, sparse=True)], ViewConfig(), DepthRange(0.5, 3, 10)).plain_sample(0)
    assert losses.loss_masks(default_collate([sample]))["bare"].all()


def test_masked_pixels_stay_out_of_the_photometric_loss_also_when_zoomed_and_mirrored(frames, tmp_path):
    mask = np.full(frames[5].size, 255, np.uint8)
    mask[:, : mask.shape[1] // 3] = 0
    Image.fromarray(mask).save(tmp_path / "mask.png")
    frames[5] = replace(frames[5], mask=tmp_path / "mask.png")
    views = ViewConfig(augment=AugmentConfig(occluder_share=0, noise_share=0))
    data = DepthSet([Scene("room", frames, sparse=True)], views, DepthRange(0.01, 3, 100))
    batch = default_collate([data.sample(5, np.random.default_rng(seed)) for seed in range(8)])
    bare = losses.loss_masks(batch)["bare"]
    assert torch.equal(bare, batch["depth"] > 0)  # the labels are dense, so they are 0 just where it is masked
    assert set(bare[:, 0, 0].tolist()) == {True, False}


def test_it_learns_true_depth_from_images_and_poses_alone(rooms, tmp_path):
    flags = (*TINY_MODEL, "--model.planes", 24, "--views.pixels", 32 * 48, "--max_steps", 40, "--log_every", 20)
    run("train_depth.py", "--data", rooms / "bare", *flags, "--batch_size", 2, "--output_dir", tmp_path / "run")
    assert "against triangulated corners" in results(tmp_path / "run")["val"]["protocol"]
    rows = metric_rows(tmp_path / "run")
    assert rows[-1]["loss/photo"] < rows[0]["loss/photo"]
    truth = ("--data", rooms / "labelled", "--val_data", rooms / "labelled")
    run("train_depth.py", "--mode", "eval", "--checkpoint", tmp_path / "run", *truth, "--output_dir", tmp_path / "eval")
    scores = results(tmp_path / "eval")["val"]
    assert scores["abs_rel"] < 0.5 * scores["baseline/abs_rel"]
