"""Prediction without boxes."""

import json
import shutil
import sys

import numpy as np
import pytest

from benchmarks import hmr_detection
from common import UserError
from tasks.hmr.data.formats.detections import split_videos
from tasks.hmr.predict import export
from tasks.hmr.predict.predictor import Predictor
from tasks.vision.detection import Detections
from tasks.vision.images import read_image
from tasks.vision.video import encode_video
from tests.cli import ROOT
from tests.hmr.tiny import coco_content, keypoints_in, write_json, write_photo
from tests.vision.tiny_detectors import save_tiny_detector

WEIGHTS = ROOT / "tests" / "format_1" / "half_finished" / "hmr" / "finished"
MIDDLE = [20, 15, 40, 30]  # of a test photo


@pytest.fixture(scope="module")
def detectors(tmp_path_factory):
    """Folders of detectors that see a person, and a cow, in the middle of any picture."""
    folder = tmp_path_factory.mktemp("detectors")
    for name in ("person", "cow"):
        save_tiny_detector(folder / name, always=name)
    return folder


def load(detector, **options):
    return Predictor.load(WEIGHTS, "cpu", detector=str(detector), detection={"video_side": 64}, **options)


def written(predictor, inputs, folder):
    predictor.write(inputs, folder)
    return json.loads((folder / "people.json").read_text())


def test_bare_photos_go_through_the_detector_and_others_do_not(detectors, tmp_path, messages):
    photos = [write_photo(tmp_path / "in" / name) for name in ("a.png", "b.png", "c.png")]
    (tmp_path / "in/b.txt").write_text("50 5 20 45")
    (tmp_path / "in/d.png").write_bytes(b"cut")
    predictor = load(detectors / "person")
    records = written(predictor, [tmp_path / "in"], tmp_path / "out")
    assert [record["bbox"] for record in records] == [MIDDLE, [50, 5, 20, 45], MIDDLE]
    assert [round(record.get("score", 0)) for record in records] == [1, 0, 1]
    assert all((tmp_path / "out" / record["mesh"]).exists() for record in records)
    assert "skipped 1 of 4" in messages.text and "one person" not in messages.text

    for result in (predictor(photos[0]), predictor(read_image(photos[0]))):
        np.testing.assert_allclose(result.keypoints[0], records[0]["keypoints"], atol=1e-3)
        assert (result.scores.round().tolist(), result.frames.tolist()) == ([1], [-1])
    again = predictor([tmp_path / "in", tmp_path / "out/detections.json"])
    assert again.file_names == ["a.png", "c.png"] and again.boxes.tolist() == [MIDDLE, MIDDLE]


def test_nobody_found_is_an_empty_result(detectors, tmp_path, messages):
    photo, predictor = write_photo(tmp_path / "in/a.png"), load(detectors / "cow")
    assert written(predictor, [photo], tmp_path / "out") == []
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"a.png", "people.json", "detections.json"}
    assert "Found nobody in 1 of 1 photos" in messages.text
    for result in (predictor(photo), predictor(read_image(photo))):
        assert len(result) == 0 and result.keypoints.shape == (0, 17, 2) and result.vertices.shape == (0, 1229, 3)


def test_specks_and_slivers_get_no_mesh():
    predictor, boxes = load("unused"), np.float32([[0, 0, 9, 20], [0, 0, 5, 55], [9, 9, 20, 40]])
    predictor.detector.network = lambda *_: Detections(boxes, np.array([0.99, 0.98, 0.25]), ["person"] * 3)
    result = predictor(np.zeros((60, 80, 3), np.uint8))
    assert result.boxes.tolist() == [[9, 9, 20, 40]] and result.scores.tolist() == [0.25]


def test_without_a_detector_a_photo_is_one_person_with_a_warning(tmp_path, messages, monkeypatch):
    photo = write_photo(tmp_path / "a.png")
    monkeypatch.setitem(sys.modules, "transformers", None)
    for predictor, cause in ((load("none"), "turned off"), (Predictor.load(WEIGHTS, "cpu"), "pip install")):
        messages.clear()
        assert len(predictor(photo, boxes=MIDDLE)) == 1
        assert "one person" not in messages.text  # given boxes need no detector
        for result in (predictor(photo), predictor(read_image(photo))):
            assert result.boxes.tolist() == [[0, 0, 80, 60]] and np.isnan(result.scores).all()
        assert cause in messages.text and messages.text.count("taken to be one person") == 1
    with pytest.raises(UserError, match="pip install"):
        load("someone/detector")(photo)


def test_faults_are_told_before_the_search(tmp_path):
    with pytest.raises(UserError, match="among the inputs"):
        load("never loaded").write([write_photo(tmp_path / "a.png")], tmp_path)
    with pytest.raises(UserError, match="from 0 to 1"):
        Predictor.load(WEIGHTS, "cpu", detection={"min_score": 80})


def test_each_photo_is_written_before_the_next_batch_and_decoded_once(tmp_path, monkeypatch):
    for name in "ab":
        write_photo(tmp_path / f"in/{name}.png").with_suffix(".txt").write_text("50 5 20 45\n10 5 20 45")
    events = []

    def noted(path, size=None):
        events.append((path.stem, "drawn" if size else "cropped"))
        return read_image(path, size)

    monkeypatch.setattr(export, "read_image", noted)
    monkeypatch.setattr("tasks.hmr.predict.predictor.BATCH_SIZE", 2)
    assert len(written(load("none"), [tmp_path / "in"], tmp_path / "out")) == 4
    assert events == [("a", "cropped"), ("a", "drawn"), ("b", "cropped"), ("b", "drawn")]


def test_photos_and_videos_share_a_folder(detectors, tmp_path, messages):
    photo, predictor = write_photo(tmp_path / "in/a.png"), load(detectors / "person")
    encode_video(tmp_path / "in/a.mp4", [(frame / 5, read_image(photo)) for frame in range(6)], 5)
    (tmp_path / "in/b.mp4").write_bytes(b"cut")
    records = written(predictor, [tmp_path / "in"], tmp_path / "out")
    assert [record.get("frame") for record in records] == [None, 0, 1, 2, 3, 4, 5]
    assert len({record["mesh"] for record in records}) == 2 and "b.mp4" in messages.text
    result = predictor(tmp_path / "in/a.mp4")
    assert result.frames.tolist() == list(range(6)) and set(result.tracks) == {0}
    np.testing.assert_allclose(result.joints, [record["joints"] for record in records[1:]], atol=1e-4)
    with pytest.raises(UserError, match="Cannot open the video"):
        predictor(tmp_path / "in/b.mp4")
    with pytest.raises(UserError, match="of one photo"):
        predictor(tmp_path / "in/a.mp4", boxes=MIDDLE)


def test_a_video_beside_labelled_photos_counts_only_if_it_is_named(tmp_path, messages):
    labels = write_json(tmp_path / "set/people.json", coco_content(tmp_path / "set", 1))
    photos = write_photo(tmp_path / "photos/a.png").parent
    (tmp_path / "clips/day").mkdir(parents=True)
    in_set, in_photos, alone = (
        shutil.copyfile(labels, tmp_path / f"{at}/a.MOV") for at in ("set", "photos", "clips/day")
    )
    assert split_videos([labels.parent]) == ([], [labels.parent])
    assert split_videos([photos, labels, in_set]) == ([in_set], [photos, labels])
    assert split_videos([photos, tmp_path / "clips"]) == ([in_photos, alone], [photos])
    assert f"Did not read 1 files, such as {in_set}" in messages.text


def test_side_files_and_earlier_outputs_do_not_hide_videos(tmp_path, messages):
    outputs = [f"out/{name}" for name in ("people.json", "a.glb", "a.png", "a_0.bvh", "a_overlay.mp4")]
    for name in ("a.mp4", "a.info.json", "day/b.mp4", "c.HEIC", *outputs):
        write_json(tmp_path / name, {})
    assert split_videos([tmp_path]) == ([tmp_path / "a.mp4", tmp_path / "day/b.mp4"], [])
    assert "c.HEIC" in messages.text


def test_the_benchmark_pairs_one_to_one_and_counts_missed_people_as_wrong():
    boxes = [[0, 0, 20, 50], [2, 0, 20, 50]]
    people = [{"image_id": 0, "bbox": box, "keypoints": keypoints_in(box).ravel()} for box in boxes]
    labels = {"images": [{"id": 0, "file_name": "a.jpg"}], "annotations": people}
    off = keypoints_in(boxes[0])[:, :2] + [0, 7]  # by 0.14 of the box
    meshes = [{"file_name": "a.jpg", "bbox": box, "keypoints": off} for box in (boxes[0], [60, 0, 20, 50])]
    expected = {"with_mesh": 0.5, "pck10": 0, "pck20": 0.5, "people": 2, "meshes": 2, "in_crowds": 0, "of_nobody": 1}
    assert hmr_detection.score(meshes, labels) == expected
