"""People from bare photos: how many of the labelled ones get a mesh, and how well it lies on them.

    python train_hmr.py --mode predict --checkpoint RUN --data coco/val2017 --output_dir OUT
    python -m benchmarks.hmr_detection OUT/people.json coco/annotations/person_keypoints_val2017.json

Meshes and annotated people are paired one to one by their boxes alone, the best overlap first. Those with at least 6
keypoints are scored, as in `--mode eval`, and every keypoint of a person without a mesh is wrong.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tasks.vision.detection import box_iou

MIN_IOU = 0.5
MIN_KEYPOINTS = 6
Entry = dict[str, Any]


def boxes_of(entries: list[Entry]) -> np.ndarray:
    return np.array([entry["bbox"] for entry in entries], float).reshape(-1, 4)


def pair(people: list[Entry], meshes: list[Entry]) -> dict[int, int]:
    """The mesh of each person who has one, by their places in the lists."""
    overlaps, pairs = box_iou(boxes_of(people), boxes_of(meshes)), {}
    while overlaps.size and overlaps.max() >= MIN_IOU:
        person, mesh = divmod(int(overlaps.argmax()), len(meshes))
        pairs[person] = mesh
        overlaps[person] = overlaps[:, mesh] = 0
    return pairs


def keypoints_of(person: Entry) -> tuple[np.ndarray, np.ndarray]:
    """The places (17, 2), and which are labelled."""
    points = np.reshape(person["keypoints"], (-1, 3))
    return points[:, :2], points[:, 2] > 0


def in_a_crowd(mesh: Entry, crowds: list[Entry]) -> bool:
    """Whether the box's centre is in a region whose people COCO did not annotate one by one."""
    x, y, width, height = mesh["bbox"]
    offsets = np.array([x + width / 2, y + height / 2]) - boxes_of(crowds)[:, :2]
    return bool(((offsets >= 0) & (offsets <= boxes_of(crowds)[:, 2:])).all(1).any())


def score(records: list[Entry], labels: Entry) -> dict[str, float]:
    """Of the entries of people.json against a COCO keypoint file."""
    meshes_in, annotations_in = defaultdict(list), defaultdict(list)
    for record in records:
        meshes_in[record["file_name"]].append(record)
    for annotation in labels["annotations"]:
        annotations_in[annotation["image_id"]].append(annotation)

    counts: Counter[str] = Counter()
    for image in labels["images"]:
        meshes, annotations = meshes_in[Path(image["file_name"]).name], annotations_in[image["id"]]
        people = [annotation for annotation in annotations if not annotation.get("iscrowd")]
        crowds = [annotation for annotation in annotations if annotation.get("iscrowd")]
        pairs = pair(people, meshes)
        for number, person in enumerate(people):
            places, labelled = keypoints_of(person)
            if labelled.sum() < MIN_KEYPOINTS:
                continue
            counts.update(people=1, keypoints=int(labelled.sum()))
            if number in pairs:
                distances = np.linalg.norm(meshes[pairs[number]]["keypoints"] - places, axis=1)
                errors = distances[labelled] / max(person["bbox"][2:])
                counts.update(found=1, pck10=int((errors <= 0.1).sum()), pck20=int((errors <= 0.2).sum()))
        unpaired = [mesh for number, mesh in enumerate(meshes) if number not in pairs.values()]
        in_crowds = sum(in_a_crowd(mesh, crowds) for mesh in unpaired)
        counts.update(meshes=len(meshes), in_crowds=in_crowds, of_nobody=len(unpaired) - in_crowds)
    shares = {name: counts[name] / counts["keypoints"] for name in ("pck10", "pck20")}
    totals = {name: counts[name] for name in ("people", "meshes", "in_crowds", "of_nobody")}
    return {"with_mesh": counts["found"] / counts["people"], **shares, **totals}


def with_mean_pose(records: list[Entry], labels: Entry) -> list[Entry]:
    """The baseline: the labels' own mean pose, stretched over each box."""
    people = [person for person in labels["annotations"] if keypoints_of(person)[1].sum() >= MIN_KEYPOINTS]
    places, labelled = map(np.array, zip(*map(keypoints_of, people), strict=True))
    boxes = boxes_of(people)[:, None]
    shares = (places - boxes[..., :2]) / boxes[..., 2:]
    mean = (shares * labelled[..., None]).sum(0) / labelled.sum(0).clip(1)[:, None]
    return [record | {"keypoints": record["bbox"][:2] + mean * record["bbox"][2:]} for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("people", type=Path, help="people.json of --mode predict")
    parser.add_argument("labels", type=Path, help="the COCO keypoint file of the same photos")
    args = parser.parse_args()
    records, labels = json.loads(args.people.read_bytes()), json.loads(args.labels.read_bytes())
    whole_photos = [
        {"file_name": Path(image["file_name"]).name, "bbox": [0, 0, image["width"], image["height"]]}
        for image in labels["images"]
    ]
    rows = {
        "the model": records,
        "the mean pose in the same boxes": with_mean_pose(records, labels),
        "the mean pose over each whole photo": with_mean_pose(whole_photos, labels),
    }
    print("| | People with a mesh | PCK@0.1 | PCK@0.2 | Meshes | In crowd regions | Of nobody annotated |")
    print("|---|---|---|---|---|---|---|")
    for name, row in rows.items():
        scores = score(row, labels)
        cells = [f"{scores['with_mesh']:.1%} of {scores['people']}", f"{scores['pck10']:.3f}", f"{scores['pck20']:.3f}"]
        cells += [str(scores[count]) for count in ("meshes", "in_crowds", "of_nobody")]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
