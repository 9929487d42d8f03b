"""Scores, with those of the mean pose and of the guide beside them, and the words that say how they were taken."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tasks.hmr.batch import Batch, Outputs
from tasks.hmr.data.dataset import Photos
from tasks.hmr.data.mocap import Mocap, everyday_poses
from tasks.hmr.geometry.body import BETAS, Bodies
from tasks.hmr.geometry.joints import GUIDE, SCORED
from tasks.hmr.model.base import Network
from tasks.hmr.refinement import refine
from tasks.vision.rotations import axis_angle_to_matrix, matrix_from_6d, procrustes_align

MAX_STATISTICS = 10_000  # samples of each data set that the means are taken over
MIN_SCORED_JOINTS = 3  # fewer cannot be aligned


def fit_means(model: Network, sources: Sequence[Mocap | Photos], stock: np.ndarray | None = None) -> None:
    """Fit the pose prior, and each keypoint's mean place in the box, to the data and the `stock` of generated poses."""
    poses, keypoints = [everyday_poses() if stock is None else stock], [np.zeros((0, len(GUIDE), 2))]
    for data in sources:
        stride = 1 + len(data) // MAX_STATISTICS
        if isinstance(data, Mocap):
            poses.append(data.poses[::stride])
            continue
        angles, has_pose = data.column("pose", stride)
        poses.append(axis_angle_to_matrix(torch.from_numpy(angles[has_pose])).numpy())
        (points, has_points), (boxes, has_box) = data.column("keypoints", stride), data.column("box", stride)
        points, boxes = points[has_points & has_box][:, GUIDE], boxes[has_points & has_box, None]
        keypoints.append(np.where(points[..., 2:], (points[..., :2] - boxes[..., :2]) / boxes[..., 2:], np.nan))
    model.prior.fit(np.concatenate(poses))

    # Where no photo labels a keypoint, the mean pose seen from the front says where it is.
    vertices, joints = model.body(matrix_from_6d(model.mean_pose())[None], torch.zeros(1, BETAS))
    low, high = vertices[0, :, :2].aminmax(dim=0)
    frontal = (joints[0, GUIDE, :2] - low) / (high - low)
    labelled_mean = torch.from_numpy(np.concatenate(keypoints, dtype=np.float32)).nanmean(0)
    model.mean_keypoints.copy_(torch.where(labelled_mean.isnan(), frontal, labelled_mean))


def to_image(points: Tensor, batch: Batch) -> Tensor:
    """Crop coordinates (B, N, 2) -> pixels of the photo."""
    homography = batch["image_from_crop"]
    moved = points @ homography[..., :2].mT + homography[:, None, :, 2]
    return moved[..., :2] / moved[..., 2:].clamp(min=1e-3 * homography[:, 2:, 2:])


def scores_3d(rotations: Tensor, betas: Tensor, batch: Batch, bodies: Bodies) -> dict[str, Tensor]:
    """Errors in millimetres, a value for each person who has the labels."""
    prediction = rotations, betas, torch.zeros_like(batch["gender"])
    labels = batch["rotations"], batch["betas"], batch["gender"]
    has_pose, known = batch["pose_mask"][:, 0] > 0, batch["joints"][:, SCORED, 3] > 0
    # Measured joints come before those of a labelled body, unless a regressor is to be applied to the true mesh.
    from_body = has_pose & (~known.any(1) | (batch["pose_is_truth"] & (bodies.regressor is not None)))
    true = torch.where(from_body[:, None, None], bodies.scored_joints(*labels), batch["joints"][..., :3])[:, SCORED]
    known = known | from_body[:, None]
    predicted = bodies.scored_joints(*prediction)[:, SCORED]

    def joint_error(joints: Tensor) -> Tensor:
        millimetres = 1000 * ((joints - true).norm(dim=-1) * known).sum(1) / known.sum(1)
        return millimetres[known.sum(1) >= MIN_SCORED_JOINTS]

    # The SVD refuses NaN. A diverged model still scores NaN, through the added zeros.
    aligned = procrustes_align(predicted.nan_to_num(0, 0, 0), true, known) + 0 * predicted
    vertex_errors = (bodies.pose(*prediction, mesh=True) - bodies.pose(*labels, mesh=True)).norm(dim=-1)
    return {
        "mpjpe": joint_error(predicted),
        "pa_mpjpe": joint_error(aligned),
        "mpvpe": 1000 * vertex_errors.mean(1)[has_pose],
    }


def scores_2d(pixels: Tensor, batch: Batch, given: Tensor | None = None) -> dict[str, Tensor]:
    """1 or 0 for each labelled keypoint: whether `pixels` (B, 17, 2) is near it. One that is not `given` is wrong."""
    labels = batch["keypoints"][:, GUIDE]
    errors = (pixels - to_image(labels[..., :2], batch)).norm(dim=-1) / batch["image_box"][:, 2:].amax(1, keepdim=True)
    errors = errors if given is None else torch.where(given > 0, errors, torch.inf)
    return {f"pck{percent}": (errors[labels[..., 2] > 0] <= percent / 100).float() for percent in (10, 20)}


def score(model: Network, out: Outputs, batch: Batch, bodies: Bodies, refine_steps: int = 0) -> dict[str, Tensor]:
    """The model's scores, and under a prefix those of the mean pose, the guide, the pose finder and the refined fit."""

    def body_scores(out: Outputs) -> dict[str, Tensor]:
        pixels = to_image(out["keypoints"][:, GUIDE], batch)
        return scores_3d(out["rotations"], out["betas"], batch, bodies) | scores_2d(pixels, batch)

    mean_pose = matrix_from_6d(model.mean_pose()).expand_as(out["rotations"])
    corner, size = batch["image_box"][:, None].split(2, -1)
    columns = {
        "": body_scores(out),
        "baseline/": scores_3d(mean_pose, torch.zeros_like(out["betas"]), batch, bodies)
        | scores_2d(corner + size * model.mean_keypoints, batch),
        "guide/": scores_2d(to_image(batch["guide"][..., :2], batch), batch, batch["guide"][..., 2]),
    }
    if "found" in out:  # the finder only looks at people who have no guide
        found, unguided = out["found"], batch.copy()
        unguided["keypoints"] = batch["keypoints"] * (batch["guide"][..., 2:] == 0).all(1, keepdim=True)
        columns["finder/"] = scores_2d(to_image(found[..., :2], batch), unguided, found[..., 2])
    if refine_steps:
        columns["refined/"] = body_scores(refine(model, out, batch, refine_steps))
    return {prefix + name: values for prefix, scores in columns.items() for name, values in scores.items()}


def protocol(data: Mocap | Photos, bodies: Bodies, guide: str) -> str:
    """What a set's scores mean. Figures under another protocol cannot be compared with them."""

    def has(label: str) -> bool:
        return isinstance(data, Photos) and data.has(label)

    body = bodies.of()
    if isinstance(data, Photos) and not has("keypoints") and not has("detected"):
        guide = "none, as the data has no 2D poses"
    parts = [f"guide: {guide}" + " (the data's own detections)" * (guide == "noisy" and has("detected"))]
    if isinstance(data, Photos) and has("detected") and data.crops.follows == "detections":
        parts.append("crops: around the detections")
    if isinstance(data, Mocap) or has("pose") or has("joints"):
        source = f"the skeleton of {body.name}" if bodies.regressor is None else "the Human3.6M regressor"
        truth = "measured joints" if has("joints") else "labelled bodies"
        truth = "rendered bodies" if isinstance(data, Mocap) else truth
        parts.append(f"MPJPE: the labelled ones of 14 LSP joints of {source}, root pelvis, mm, against {truth}")
    if isinstance(data, Mocap) or has("pose"):
        parts.append(f"MPVPE: {body.vertex_count} vertices, root the body's pelvis")
    if isinstance(data, Photos) and has("pose"):
        genders = {gender if gender in bodies else "neutral" for gender in data.genders}
        parts.append(f"true bodies: {'/'.join(sorted(genders))}" + ", at the mean shape" * (not has("betas")))
    if isinstance(data, Mocap) or has("keypoints"):
        parts.append("PCK: the labelled ones of COCO's 17 keypoints, no root alignment, over the box's longer side")
    return "; ".join(parts)
