"""Every file that prediction writes: people.json, and a .glb and a picture for each photo, in its own camera."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import Skipped, UserError
from tasks.hmr.batch import Batch, Outputs
from tasks.hmr.data.dataset import Photos
from tasks.hmr.data.formats.detectors import Detection
from tasks.hmr.data.records import Person
from tasks.hmr.data.samples import Sample, collate
from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.camera import fit_true_camera, translation
from tasks.hmr.geometry.joints import GUIDE
from tasks.hmr.metrics import to_image
from tasks.hmr.predict.pictures import PALETTE, overlay, side_view
from tasks.vision.files import output_stems
from tasks.vision.images import image_size, picture_grid, read_image, write_image
from tasks.vision.rotations import axis_angle_to_matrix, matrix_to_axis_angle
from tasks.vision.video import fitted

PICTURE_SIDE = 960  # larger photos are reduced to this for their picture
GLTF_FROM_CAMERA = np.diag([1.0, -1, -1, 1])  # glTF has y up and looks along -z
# Without a material, glTF's default is metal. White leaves the colour to the vertices.
MATTE = {"name": "matte", "pbrMetallicRoughness": {"metallicFactor": 0.0, "roughnessFactor": 0.8}}

Record = dict[str, Any]


def readable_batches(data: Photos, batch_size: int) -> Iterator[Batch]:
    """All people in order, less those whose photo turns out to be damaged."""
    skipped, read = Skipped("prediction"), lru_cache(1)(read_image)

    def crop(index: int) -> Sample:
        """A large photo takes longer to decode than to predict, so its people share one decoding."""
        person = data.people[index]
        given = person.pixels
        try:
            person.pixels = read(person.image) if given is None else given
            return data.sample(index, None)
        finally:
            person.pixels = given

    for first in range(0, len(data), batch_size):
        samples = []
        for index in range(first, min(first + batch_size, len(data))):
            try:
                samples.append(crop(index))
            except UserError:
                skipped.add(data.people[index].image, "damaged photo")
        if samples:
            yield collate(samples)
    if len(skipped):
        skipped.report(len(data) - len(skipped))


def to_records(out: Outputs, batch: Batch, data: Photos, body: Body) -> dict[int, Record]:
    """The entries of people.json, by the person's index."""
    turn = batch["camera_from_crop"]
    rotations = torch.cat([turn[:, None] @ out["rotations"][:, :1], out["rotations"][:, 1:]], 1)
    pelvis = (turn @ _pelvis(out, batch)[..., None])[..., 0]
    columns = {
        "bbox": batch["image_box"],
        "keypoints": to_image(out["keypoints"][:, GUIDE], batch),
        "joints": out["joints"] @ turn.mT + pelvis[:, None],
        "pose": matrix_to_axis_angle(rotations).flatten(1),
        "shape": out["betas"],
        "translation": pelvis - body.shaped_joints(out["betas"])[:, 0],  # as SMPL has it: of the origin, not the pelvis
    }
    if not all(values.isfinite().all() for values in columns.values()):
        raise UserError("The model predicts NaN: its weights have diverged. Use an earlier checkpoint.")
    records = {}
    for row, index in enumerate(batch["index"].tolist()):
        person = data.people[index]
        assert person.intrinsics is not None
        values = {name: column[row].cpu().double().round(decimals=5).tolist() for name, column in columns.items()}
        camera = {
            "focal": person.intrinsics.diagonal()[:2].tolist(),
            "principal_point": person.intrinsics[:2, 2].tolist(),
            "translation": values.pop("translation"),
        }
        records[index] = {"file_name": person.file_name, "annotation_id": person.id, **values, "camera": camera}
        if "found" in out and out["found"][row].any():
            records[index]["confidences"] = out["found"][row, :, 2].cpu().double().round(decimals=3).tolist()
    return records


def _pelvis(out: Outputs, batch: Batch) -> Tensor:
    """(B, 3) in metres. A flat crop's camera is made up, so there the body goes where the true one sees it alike."""
    seen = F.pad(out["keypoints"], (0, 1), value=1)
    camera, focal, _ = fit_true_camera(out["joints"], seen, batch["focal"], batch["lens"])
    return translation(torch.where(batch["lens"][:, 2:] > 0, camera, out["camera"]), focal)


def meshes_of(records: Sequence[Record], body: Body) -> Tensor:
    """Vertices (N, V, 3) in the photo's camera, from entries of people.json."""
    poses, betas = (body.template.new_tensor([record[key] for record in records]) for key in ("pose", "shape"))
    shifts = body.template.new_tensor([record["camera"]["translation"] for record in records])
    vertices, _ = body(axis_angle_to_matrix(poses.unflatten(1, (-1, 3))), betas)
    return vertices + (body.shaped_joints(betas)[:, 0] + shifts)[:, None]


def refuse_to_replace(inputs: Sequence[Path], folder: Path) -> None:
    """A detector's file may well be called people.json."""
    if (folder / "people.json").resolve() in [path.resolve() for path in inputs]:
        raise UserError(f"The input {folder / 'people.json'} would be replaced. Choose another --output_dir.")


def write_predictions(folder: Path, records: dict[int, Record], data: Photos, body: Body) -> None:
    """All files at once, of records that are already there."""
    photos = list(dict.fromkeys(data.people[index].image for index in records))
    stems = dict(zip(photos, output_stems(photos, folder), strict=True))
    write_list(folder / "people.json", with_photo_files(folder, records.items(), data, body, stems))


def write_list(path: Path, entries: Iterable[Record]) -> int:
    """A JSON list with an entry a line, written as they come. It gets its name once it is whole. Returns its length."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished, count = path.with_name(f"{path.name}.unfinished"), 0
    with unfinished.open("w") as file:
        file.write("[")
        for count, entry in enumerate(entries, start=1):
            file.write(("\n" if count == 1 else ",\n") + json.dumps(entry))
        file.write("\n]\n")
    unfinished.replace(path)
    return count


def write_detections(path: Path, found: Mapping[Path, Sequence[Detection]]) -> None:
    """As a COCO result list, which can be corrected and given to --data."""
    entries = (
        {"file_name": str(photo.absolute()), "id": person.id, "bbox": person.box.tolist(), "score": person.score}
        for photo, people in found.items()
        for person in people
        if person.box is not None
    )
    write_list(path, entries)


def with_photo_files(
    folder: Path, records: Iterable[tuple[int, Record]], data: Photos, body: Body, stems: Mapping[Path, Path]
) -> Iterator[Record]:
    """Pass the records on, and write each photo's picture and .glb as soon as all of its people have come."""
    expected = Counter(person.image for person in data.people)
    waiting: dict[Path, dict[int, Record]] = defaultdict(dict)

    def write(photo: Path) -> None:
        own = waiting.pop(photo)
        people, meshes = [data.people[index] for index in own], meshes_of(list(own.values()), body)
        write_image(folder / f"{stems[photo]}.png", _picture(people, meshes, body.faces))
        _write_glb(folder / f"{stems[photo]}.glb", people, meshes, body.faces)

    for index, record in records:
        photo = data.people[index].image
        record |= {"mesh": f"{stems[photo].as_posix()}.glb", "body": body.name}
        waiting[photo][index] = record
        if len(waiting[photo]) == expected[photo]:
            write(photo)
        yield record
    for photo in list(waiting):  # some of its people were skipped
        write(photo)


def write_empty_picture(path: Path, photo: Path) -> None:
    """The picture of a photo in which nobody was found."""
    write_image(path, read_image(photo, fitted(image_size(photo), PICTURE_SIDE)))


def _picture(people: Sequence[Person], meshes: Tensor, faces: Tensor) -> np.ndarray:
    """The photo with all meshes over it, and beside it each mesh from the side."""
    size = np.array(people[0].size)
    height, width = (size * min(1, PICTURE_SIDE / size.max())).round().clip(8).astype(int).tolist()
    photo = read_image(people[0].image, (height, width))
    cameras = np.array([person.intrinsics for person in people]) * [[width / size[1]], [height / size[0]], [1]]
    # Fits may give each person a camera of their own; all are drawn as the first person's camera would see the same.
    in_first_camera = meshes @ meshes.new_tensor(np.linalg.solve(cameras[0], cameras)).mT
    per_side = int(np.ceil(np.sqrt(len(meshes))))
    sides = [side_view(mesh, faces, max(16, height // per_side), number) for number, mesh in enumerate(meshes)]
    grid = picture_grid([sides[start : start + per_side] for start in range(0, len(sides), per_side)], gap=0)
    parts = (overlay(photo, in_first_camera, faces, cameras[0]), grid)
    tallest = max(map(len, parts))
    return np.hstack([np.pad(part, ((0, tallest - len(part)), (0, 0), (0, 0)), constant_values=255) for part in parts])


def _write_glb(path: Path, people: Sequence[Person], meshes: Tensor, faces: Tensor) -> None:
    """A mesh per person. Vertices are in the camera's frame, under a node that stands them upright for viewers."""
    try:
        import trimesh
    except ImportError:
        raise UserError("Writing .glb files needs trimesh: pip install 'quartet[hmr]'.") from None

    scene = trimesh.Scene()
    for number, (person, vertices) in enumerate(zip(people, meshes.cpu().numpy(), strict=True)):
        colours = np.tile(np.multiply(PALETTE[number % len(PALETTE)], 255).astype(np.uint8), (len(vertices), 1))
        mesh = trimesh.Trimesh(vertices, faces.cpu().numpy(), vertex_colors=colours, process=False)
        scene.add_geometry(mesh, geom_name=f"person_{person.id}", transform=GLTF_FROM_CAMERA)
    path.write_bytes(trimesh.exchange.gltf.export_glb(scene, include_normals=True, tree_postprocessor=_make_matte))


def _make_matte(gltf: dict[str, Any]) -> None:
    gltf["materials"] = [MATTE]
    for mesh in gltf["meshes"]:
        for primitive in mesh["primitives"]:
            primitive["material"] = 0
