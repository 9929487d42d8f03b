from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from common import UserError
from tasks.hmr import evaluation, metrics
from tasks.hmr.data.formats.detections import people_to_predict
from tasks.hmr.data.mocap import Mocap
from tasks.hmr.data.prepare import prepare
from tasks.hmr.data.samples import collate
from tasks.hmr.geometry.activities import varied_poses
from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.camera import fit_camera, project
from tasks.hmr.geometry.joints import COCO, GUIDE, JOINTS, MIRRORED_GUIDE, SKELETON
from tasks.hmr.geometry.limits import excess
from tasks.hmr.geometry.poses import PosePrior
from tasks.hmr.refinement import REFINE_STEPS, evidence, refine
from tasks.vision.rotations import axis_angle_to_matrix, matrix_to_axis_angle
from tests.hmr.tiny import keypoints_in, write_json, write_photo

PEOPLE = 12
WRIST = COCO.index("left_wrist")


@pytest.fixture(scope="module")
def model(bodies):
    prior = PosePrior()
    prior.fit(varied_poses())
    return SimpleNamespace(body=bodies.of(), prior=prior, mean_keypoints=torch.zeros(17, 2))


@pytest.fixture(scope="module")
def batch(bodies):
    """Rendered people, with all of their true keypoints as the guide."""
    data = Mocap([varied_poses()[:PEOPLE]], 16)
    batch = prepare(collate([data.sample(index, None) for index in range(PEOPLE)]), bodies, "labels")
    return guided(batch, batch["keypoints"][:, GUIDE, :2], 1.0)


@pytest.fixture(scope="module")
def out(model, batch):
    """A network's answer: the truth, with every joint and the camera somewhat off."""
    generator = torch.Generator().manual_seed(0)
    turns = 0.12 * torch.randn(PEOPLE, 24, 3, generator=generator)
    camera = fit_camera(batch["fitted_joints"], batch["keypoints"], batch["focal"])
    camera = camera + 0.04 * torch.randn(PEOPLE, 3, generator=generator)
    return outputs(model, batch, batch["rotations"] @ axis_angle_to_matrix(turns), batch["betas"], camera)


def outputs(model, batch, rotations, betas, camera):
    joints = model.body.joints(rotations, betas)
    keypoints = project(joints, camera, batch["focal"])
    return {"rotations": rotations, "betas": betas, "camera": camera, "joints": joints, "keypoints": keypoints}


def guided(batch, points, confidence):
    confidence = torch.as_tensor(confidence).expand(points.shape[:2])
    return batch | {"guide": F.pad(points, (0, 1), value=1) * (confidence > 0)[..., None], "confidence": confidence}


def errors(out, batch):
    """(B, 17) distances from the true keypoints, over the box's longer side."""
    return (out["keypoints"] - batch["keypoints"][..., :2])[:, GUIDE].norm(dim=-1) / batch["box"].amax(1, keepdim=True)


def test_the_varied_poses_hold_people_who_squat_kneel_lie_and_reach_up(bodies, model):
    poses = torch.from_numpy(varied_poses()[:2000])
    height = dict(zip(JOINTS, bodies.of().joints(poses, torch.zeros(len(poses), 10))[..., 1].T, strict=True))
    is_upright = height["neck"] > 0.3
    kinds = {
        "squat": is_upright & (height["left_ankle"] > -0.35) & (height["left_knee"] > height["left_ankle"] + 0.2),
        "kneel": is_upright & (height["left_knee"] < -0.3) & (height["left_ankle"] < height["left_knee"] + 0.1),
        "lie": (height["neck"].abs() < 0.2) & (height["left_ankle"].abs() < 0.25),
        "climb": (height["left_wrist"] > height["head_top"]) & (height["right_knee"] > -0.15),
        "upside down": height["neck"] < -0.3,
    }
    assert [kind for kind, found in kinds.items() if found.sum() < 5] == []
    assert excess(matrix_to_axis_angle(poses[:, 1:])).abs().amax((1, 2)).rad2deg().quantile(0.99) < 1
    assert model.prior(poses).quantile(0.99) < 2


def test_a_fit_reaches_the_keypoints_and_comes_nearer_in_3d(model, out, batch):
    fitted = refine(model, out, batch, REFINE_STEPS)
    assert errors(out, batch).mean() > 0.05
    assert errors(fitted, batch).mean() < 0.015 and errors(fitted, batch).max() < 0.1
    before, after = ((one["joints"] - batch["fitted_joints"]).norm(dim=-1).mean() for one in (out, fitted))
    assert after < 0.75 * before
    assert (fitted["betas"] - out["betas"]).abs().max() < 0.5
    assert_close(fitted["rotations"].mT @ fitted["rotations"], torch.eye(3).expand(PEOPLE, 24, 3, 3))
    assert_close(refine(model, out, batch, 4 * REFINE_STEPS)["joints"], fitted["joints"], atol=0.05, rtol=0)


def test_a_body_with_correctives_and_its_pelvis_off_the_origin_is_fitted(model, out, batch, smpl_folder):
    smpl = SimpleNamespace(body=Body(smpl_folder / "SMPL_NEUTRAL.npz"), prior=model.prior)
    assert errors(refine(smpl, out, batch, REFINE_STEPS), batch).mean() < 0.02


def test_a_keypoint_pulls_by_its_confidence(model, out, batch):
    wrist_errors = []
    for confidence in (0.0, 0.3, 0.7, 1.0):
        confidences = torch.ones(17).index_fill(0, torch.tensor(WRIST), confidence)
        fitted = refine(model, out, guided(batch, batch["guide"][..., :2], confidences), REFINE_STEPS)
        wrist_errors.append(errors(fitted, batch)[:, WRIST].mean())
    assert wrist_errors == sorted(wrist_errors, reverse=True) and wrist_errors[0] > 2 * wrist_errors[-1]


def test_a_stray_keypoint_is_passed_over(model, out, batch):
    points = batch["guide"][..., :2].clone()
    points[:, WRIST] -= 1.2 * points[:, WRIST].sign()
    fitted = refine(model, out, guided(batch, points, 0.8), REFINE_STEPS)
    assert errors(fitted, batch)[:, WRIST].mean() < errors(out, batch)[:, WRIST].mean()


def test_legs_that_a_detector_swapped_are_not_crossed(model, out, batch):
    legs = slice(COCO.index("left_knee"), None)
    points = batch["guide"][..., :2].clone()
    points[:, legs] = points[:, MIRRORED_GUIDE[legs]]
    apart = (points - batch["guide"][..., :2])[:, legs].norm(dim=-1) > 0.4
    fitted = refine(model, out, guided(batch, points, 0.8), REFINE_STEPS)
    assert apart.sum() >= 10
    assert errors(fitted, batch)[:, legs][apart].mean() < 0.75 * errors(out, batch)[:, legs][apart].mean()


def test_no_keypoint_bends_a_knee_forwards(model, out, batch):
    broken, knee = batch["rotations"].clone(), SKELETON.index("left_knee")
    broken[:, knee] = axis_angle_to_matrix(torch.tensor([-1.0, 0, 0]))
    start = outputs(model, batch, broken, out["betas"], out["camera"])
    fitted = refine(model, start, guided(batch, start["keypoints"][:, GUIDE], 1.0), REFINE_STEPS)
    assert matrix_to_axis_angle(fitted["rotations"])[:, knee, 0].rad2deg().min() > -25


def test_a_person_is_fitted_alike_in_any_batch_and_precision(model, out, batch):
    def rows(values):
        return {key: value[3:5] for key, value in values.items() if key != "targets"}

    with torch.autocast("cpu", torch.bfloat16):
        apart = refine(model, rows(out), rows(batch), REFINE_STEPS)
    assert_close(apart, rows(refine(model, out, batch, REFINE_STEPS)), atol=1e-4, rtol=0)


def test_the_evidence_is_the_guide_or_else_the_finders_and_never_the_labels(model, out, batch):
    confidence = torch.ones(PEOPLE, 17).index_fill(0, torch.tensor([0, 1]), 0)
    partly = guided(batch, batch["guide"][..., :2], confidence)
    found = batch["guide"] * torch.tensor([1, 1, 0.8])
    found[0] = 0
    assert_close(evidence(out | {"found": found}, partly), torch.cat([found[:2], batch["guide"][2:]]))
    unlabelled = {key: partly[key] for key in ("guide", "confidence", "focal", "box")}
    fitted = refine(model, out | {"found": found}, unlabelled, REFINE_STEPS)
    assert all(torch.equal(fitted[key][0], out[key][0]) for key in ("rotations", "betas", "camera"))
    assert errors(fitted, batch)[1].mean() < errors(out, batch)[1].mean()
    assert refine(model, out, batch, 0) is out
    with pytest.raises(UserError, match="refine_steps"):
        refine(model, out, batch, -1)


@pytest.mark.parametrize("count", [1, 17])
def test_keypoints_that_fit_no_body_leave_a_human_one(count, model, out, batch):
    scattered = torch.rand(PEOPLE, 17, 2, generator=torch.Generator().manual_seed(0)) * 2 - 1
    for points in (scattered, torch.zeros_like(scattered)):
        fitted = refine(model, out, guided(batch, points, (torch.arange(17) < count).float()), REFINE_STEPS)
        assert excess(matrix_to_axis_angle(fitted["rotations"][:, 1:])).abs().max().rad2deg() < 15
        assert (fitted["camera"] - out["camera"]).abs().max() < 1.5


def test_refined_scores_stand_apart_and_the_protocol_says_what_was_fitted(model, out, batch, bodies):
    network = SimpleNamespace(**vars(model), mean_pose=lambda: torch.eye(3)[:2].flatten().expand(24, 6))
    plain, both = (metrics.score(network, out, batch, bodies, steps) for steps in (0, REFINE_STEPS))
    assert_close({name: both[name] for name in plain}, plain)
    assert both.keys() - plain.keys() == {f"refined/{name}" for name in plain if "/" not in name}
    assert both["refined/pa_mpjpe"].mean() < both["pa_mpjpe"].mean()

    data = Mocap([varied_poses()[:1]], 16)
    assert "refined" not in evaluation.protocol(data, bodies, "labels")
    assert "whose labels PCK is scored on" in evaluation.protocol(data, bodies, "labels", 5)
    assert "5 steps of fitting to the pose finder's" in evaluation.protocol(data, bodies, "none", 5, finds_poses=True)
    assert "no keypoints to fit to" in evaluation.protocol(data, bodies, "none", 5)


def test_a_detectors_scores_reach_the_fit_but_not_the_network(reader, bodies, tmp_path):
    write_photo(tmp_path / "a.jpg")
    keypoints = keypoints_in([50, 5, 20, 45], 0.9)
    keypoints[:3, 2] = 0.4, 2.5, 0.01
    write_json(tmp_path / "results.json", [{"file_name": "a.jpg", "keypoints": keypoints.ravel(), "score": 0.8}])
    data = people_to_predict([tmp_path / "a.jpg", tmp_path / "results.json"], reader, None)
    batch = prepare(collate([data.sample(0, None)]), bodies, "labels")
    np.testing.assert_allclose(batch["confidence"][0, :4], [0.4, 1, 0, 0.9])
    assert batch["guide"][0, :4, 2].tolist() == [1, 1, 0, 1]
