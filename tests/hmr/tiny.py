"""Tiny data for the tests that run train_hmr.py through its command line."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from tasks.hmr.data.formats.bvh import write_bvh
from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.joints import COCO
from tasks.hmr.geometry.poses import generate_poses

TINY_MODEL = [
    *("--model.backbone", "tiny", "--model.crop_size", "32", "--model.stages", "2", "--model.width", "16"),
    *("--model.guide_width", "32", "--backbone_weights", "none", "--optimizer", "adamw", "--refine_steps", "1"),
]
# A person standing in the unit box, in COCO's order.
STANDING = np.array(
    [
        [0.5, 0.55, 0.45, 0.62, 0.38, 0.8, 0.2, 0.9, 0.1, 0.92, 0.08, 0.68, 0.32, 0.7, 0.3, 0.7, 0.3],
        [0.08, 0.06, 0.06, 0.07, 0.07, 0.2, 0.2, 0.36, 0.36, 0.5, 0.5, 0.52, 0.52, 0.74, 0.74, 0.95, 0.95],
    ]
).T


def write_photo(path, height=60, width=80, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((width, height)).save(path)
    return path


def keypoints_in(box, confidence=2):
    return np.column_stack([box[:2] + STANDING * box[2:], np.full(17, confidence)])


def coco_content(folder, count):
    """The annotations of `count` photos with a person each. The photos are written to `folder`."""
    images, annotations = [], []
    for number in range(count):
        write_photo(folder / f"{number:012d}.jpg", seed=number)
        box = [10 + 3 * (number % 10), 5, 20, 45]
        images.append({"id": number, "file_name": f"{number:012d}.jpg", "width": 80, "height": 60})
        person = {"id": 100 + number, "image_id": number, "category_id": 1, "iscrowd": 0, "bbox": box}
        annotations.append(person | {"keypoints": keypoints_in(box).ravel().tolist()})
    categories = [{"id": 1, "name": "person", "keypoints": list(COCO)}]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, default=lambda array: array.tolist()))
    return path


def write_clip(path, frames, seed=0):
    poses = generate_poses(frames, np.random.default_rng(seed))
    write_bvh(path, poses, Body().rest_joints.numpy())
    return poses


def write_data(folder: Path, val_count: int) -> list[str]:
    write_clip(folder / "train" / "clip.bvh", 16)
    write_clip(folder / "val" / "clip.bvh", val_count, seed=1)
    photos = write_json(folder / "photos" / "keypoints.json", coco_content(folder / "photos", 4))
    return ["--data", str(folder / "train"), str(photos), "--val_data", str(folder / "val"), *TINY_MODEL]
