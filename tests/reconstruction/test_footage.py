"""Footage without masks. Stand-ins for the two networks tell the cartoons by their colours."""

import json
import logging
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from common import UserError
from tasks.reconstruction.data.dataset import ClipConfig
from tasks.reconstruction.data.footage import following
from tasks.reconstruction.data.footage.finder import MaskFinder
from tasks.reconstruction.data.footage.shots import Survey, choose_frames
from tasks.reconstruction.data.records import read_mask
from tasks.reconstruction.data.splits import Reader
from tasks.reconstruction.predict.export import write_predictions
from tasks.reconstruction.predict.predictor import Predictor
from tasks.vision.detection import Detections
from tasks.vision.segmentation import box_of
from tests.cli import ROOT
from tests.reconstruction.tiny import cartoon

pytest.importorskip("av")
from tests.videos import write_video

WEIGHTS = ROOT / "tests/format_1/half_finished/reconstruction/finished/model.safetensors"
GRASS, WATER = (30, 110, 60), (20, 40, 200)


def scene(time, ground=GRASS, shown=True):
    """A large animal on the left and a small one on the right, and the large one's mask."""
    picture, truth = Image.new("RGB", (192, 96), ground), Image.new("L", (192, 96))
    mask = cartoon(time)[1]
    if shown:
        truth.paste(mask.resize((128, 96), Image.Resampling.NEAREST))
        picture.paste((220, 150, 60), mask=truth)
        picture.paste((220, 150, 60), (128, 30), mask)
    return np.array(picture), np.array(truth) > 0


def animals(picture):
    pieces, count = ndimage.label(picture[..., 0] > 125, np.ones((3, 3)))
    return [mask for number in range(1, count + 1) if (mask := pieces == number).sum() > 50]


class ByColour:
    """Both networks in one. `seen` counts the pictures that the segmenter was given."""

    seen = 0

    def __init__(self, *_):
        pass

    def __call__(self, picture, classes, min_score):
        corners = np.array([box_of(mask) for mask in animals(picture)][::-1], np.float32).reshape(-1, 4)
        boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        return Detections(boxes, np.ones(len(boxes)), ["horse"] * len(boxes))

    def follow(self, pictures, prompt):
        x = prompt.clicks[0][0] if prompt.clicks else (prompt.box[0] + prompt.box[2]) / 2
        for picture in pictures:
            ByColour.seen += 1
            marked = [mask for mask in animals(picture) if box_of(mask)[0] <= x < box_of(mask)[2]]
            yield marked[0] if marked else np.zeros(picture.shape[:2], bool)


@pytest.fixture
def stand_ins(monkeypatch, tmp_path, caplog):
    for name in ("Detector", "Segmenter"):
        monkeypatch.setattr(following, name, ByColour)
    monkeypatch.setattr(ByColour, "seen", 0)
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(logging.getLogger("quartet"), "propagate", True)
    caplog.set_level(logging.INFO, "quartet")


def film(path, count=10, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_video(path, [scene(time)[0] for time in range(count)], **options)


def bare_frames(folder, count=4, **looks):
    folder.mkdir(parents=True)
    for time in range(count):
        Image.fromarray(scene(time, **looks)[0]).save(folder / f"f{time}.png")
    return folder


def read(*paths, masks=None, **options):
    return Reader(ClipConfig(**options), finder=MaskFinder(masks)).clips(paths)


def numbers(clip):
    return [frame.number for frame in clip.frames]


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def test_a_video_gets_its_masks_once_in_a_folder_that_works_as_data(stand_ins, tmp_path, caplog):
    (clip,) = read(film(tmp_path / "test.mp4"))
    assert (clip.name, clip.species, clip.split, round(clip.rate)) == ("test", "test", None, 30)
    assert [frame.stem for frame in clip.frames] == [f"{number:05d}" for number in range(10)]
    assert min(iou(read_mask(frame)[0], scene(frame.number)[1]) for frame in clip.frames) > 0.95
    seen, folder = ByColour.seen, re.search(r"masks are in (.*?)\. To correct", caplog.text)[1]
    (tmp_path / "moved").mkdir()
    assert read((tmp_path / "test.mp4").rename(tmp_path / "moved/test.mp4"))[0].frames == clip.frames
    (copy,) = read(shutil.copytree(folder, tmp_path / "mine"))
    assert [frame.box for frame in copy.frames] == [frame.box for frame in clip.frames] and ByColour.seen == seen


def test_an_interrupted_start_leaves_nothing_that_is_taken_for_whole(stand_ins, tmp_path, monkeypatch):
    video = film(tmp_path / "a.mp4")

    def interrupted(mask):
        if ByColour.seen == 5:
            raise KeyboardInterrupt
        return mask

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(following, "main_object", interrupted)
        read(video)
    assert numbers(read(video)[0]) == list(range(10))


@pytest.mark.parametrize("mark", [{"click": (160, 52)}, {"box": (138, 36, 186, 74), "prompt_frame": 6}])
def test_a_mark_chooses_another_animal_without_the_detector(stand_ins, tmp_path, monkeypatch, mark):
    monkeypatch.setattr(following, "Detector", None)
    (clip,) = read(film(tmp_path / "a.mp4"), **mark)
    assert numbers(clip) == list(range(10)) and all(box_of(read_mask(frame)[0])[0] > 128 for frame in clip.frames)


def test_shots_become_clips_and_lost_frames_are_dropped(stand_ins, tmp_path, caplog):
    pictures = [scene(time)[0] for time in range(16)] + [scene(time, WATER)[0] for time in range(10)]
    pictures += [scene(0, (0, 0, 0), shown=False)[0]] * 8
    pictures[4][:, :128], pictures[5][:, :62], pictures[5][:, 72:128] = GRASS, GRASS, GRASS  # gone, and then a sliver
    video = write_video(tmp_path / "a.mp4", pictures)
    assert list(map(numbers, read(video))) == [[0, 1, 2, 3, *range(6, 16)], list(range(16, 26))]
    assert "dropped 2 frames" in caplog.text and "no animal in 1 of its shots" in caplog.text
    assert list(map(numbers, read(video, click=(60, 46), prompt_frame=20))) == [list(range(16, 26))]


def test_the_options_that_trim_a_video_spare_the_work(stand_ins, tmp_path):
    video = film(tmp_path / "a.mp4", 12)
    assert numbers(read(video, skip_first=2, max_frames=3)[0]) == [2, 3, 4] and ByColour.seen <= 4
    assert numbers(read(video, skip_first=7, skip_last=2, max_frames=4)[0]) == [7, 8, 9]
    assert numbers(read(film(tmp_path / "fast.mp4", 12, times=[i / 120 for i in range(12)]))[0]) == [0, 4, 8]


def test_a_long_film_gives_its_longest_shots_at_a_rate_that_can_be_followed():
    assert choose_frames(Survey([list(range(600))], 30), 30, 150) == [list(range(0, 600, 4))]
    assert choose_frames(Survey([list(range(600))], 30), 30, None) == [list(range(600))]
    shots = [list(range(100)), list(range(100, 800)), list(range(800, 1400))]
    first, second = choose_frames(Survey(shots, 30), 30, 150)
    assert first == list(range(100, 800, 7)) and len(second) == 50 and abs(np.mean(second) - 1100) < 7
    (marked,) = choose_frames(Survey([list(range(100_000))], 240), 30, 150, marked=90_001)
    assert len(marked) == 150 and 90_001 in marked and set(np.diff(marked)) == {60}


def test_folders_of_frames_photos_and_videos(stand_ins, tmp_path, caplog):
    frames = bare_frames(tmp_path / "walk", 5)
    (frames / "f2.png").write_bytes(b"not a picture")
    before = sorted(frames.iterdir())
    assert [frame.image for frame in read(frames)[0].frames] == before[:2] + before[3:] and "f2.png" in caplog.text
    assert sorted(frames.iterdir()) == before
    (photos,) = read(frames, stills=True)
    assert photos.stills and numbers(photos) == [0, 1, 3, 4]

    for name in ("train/cat/a", "train/cat/b", "val/dog/c"):
        film(tmp_path / f"set/{name}.mp4", 3)
    Image.fromarray(scene(0)[0]).save(tmp_path / "set/train/cat/a.jpg")  # a cover
    found = [(clip.name, clip.species, clip.split) for clip in read(tmp_path / "set")]
    assert found == [("a", "cat", "train"), ("b", "cat", "train"), ("c", "dog", "val")]


def test_check_outlines_the_masks_on_whole_frames(stand_ins, tmp_path):
    sheets = dict(Reader(ClipConfig()).sheets([film(tmp_path / "a.mp4", 3)], [], {}))
    assert list(sheets) == ["data_1", "data_1_masks"]
    outline = (sheets["data_1_masks"][:96, :192] == (255, 0, 255)).all(-1)
    assert np.abs(np.subtract(box_of(outline), box_of(scene(0)[1]))).max() <= 2


def test_mistakes_get_a_message(stand_ins, tmp_path):
    video = film(tmp_path / "a.mp4", 3)
    for paths, options, words in (
        ([video], {"click": (500, 20)}, "outside frame 00000, which is 192x96"),
        ([video], {"click": (5, 5)}, "Nothing was found at the mark"),
        ([video], {"click": (5,)}, "x and y"),
        ([video], {"box": (100, 30, 40, 40)}, "not a width and a height"),
        ([video], {"box": (0.1, 0.1, 0.9, 0.9)}, "in pixels"),
        ([video], {"click": (60, 46), "prompt_frame": 3}, "none of a's frames, 0 to 2"),
        ([video], {"prompt_frame": 1}, "Give one of them"),
        ([video], {"skip_first": 3}, "leave no frame"),
        ([video, film(tmp_path / "b.mp4", 4)], {"click": (60, 46)}, "one clip, but several"),
        ([bare_frames(tmp_path / "empty", shown=False)], {}, "sees no animal in empty. Mark"),
    ):
        with pytest.raises(UserError, match=words):
            read(*paths, **options)


def test_without_transformers_nothing_is_guessed_unless_that_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"pip install.*other segmenter's masks"):
        read(bare_frames(tmp_path / "walk"))
    with pytest.raises(UserError, match=r"pip install.*--masks\.guess"):
        Predictor.load(WEIGHTS, "cpu")(tmp_path / "walk")
    assert Predictor.load(WEIGHTS, "cpu", masks={"guess": True})(np.array(cartoon()[0])).guessed.all()


def test_predict_names_a_videos_files_by_their_index(stand_ins, tmp_path):
    predictor = Predictor.load(WEIGHTS, "cpu", masks={"max_frames": 2})
    write_predictions(predictor, [film(tmp_path / "in/a.mp4", 4), film(tmp_path / "in/b.mp4", 1)], tmp_path / "out")
    written = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*")}
    assert {"a.glb", "b_turntable.gif", "a/00002_mask.png", "b/00000.png"} <= written and "a/00001.png" not in written
    assert iou(np.array(Image.open(tmp_path / "out/a/00002_guessed.png")) > 0, scene(2)[1]) > 0.95
    scores = json.loads((tmp_path / "out/results.json").read_text())["sets"]["predict"]
    assert scores["count"] == 3 and "found by a segmenter" in scores["protocol"] and "sees the mask" in scores["caveat"]


def test_the_predictor_finds_masks_for_arrays_and_goes_on_from_those_that_are_given(stand_ins, tmp_path, caplog):
    predictor = Predictor.load(WEIGHTS, "cpu")
    result = predictor(np.stack([scene(time)[0] for time in range(3)]), click=(160, 52))
    assert result.guessed.all() and box_of(result.masks[2])[0] > 120 and not (tmp_path / "cache").exists()

    frames = bare_frames(tmp_path / "walk", 5)
    Image.fromarray(animals(scene(1)[0])[-1]).save(frames / "f1_mask.png")  # of the small animal
    result = predictor(frames)
    assert result.guessed.tolist() == [True, False, True, True, True]
    assert all(box_of(mask)[0] > 120 for mask in result.masks)


def test_a_picture_in_which_the_detector_sees_nothing_is_still_guessed_with_a_warning(stand_ins, caplog, monkeypatch):
    monkeypatch.setattr(ByColour, "__call__", lambda *_: Detections(np.zeros((0, 4)), np.zeros(0), []))
    assert Predictor.load(WEIGHTS, "cpu")(np.array(cartoon()[0])).guessed.all()
    assert "sees no animal" in caplog.text and "guessed from the model's features" in caplog.text


def test_the_real_networks_find_the_camel(samples, tmp_path):
    pytest.importorskip("transformers")
    root = samples / "reconstruction/DAVIS"
    (tmp_path / "camel").mkdir()
    for name in ("00010.jpg", "00016.jpg"):
        shutil.copy(root / "JPEGImages/270p/camel" / name, tmp_path / "camel")
    frames = read(tmp_path / "camel")[0].frames
    truths = [np.array(Image.open(root / f"Annotations/270p/camel/{frame.stem}.png")) > 0 for frame in frames]
    assert len(frames) == 2 and all(iou(read_mask(f)[0], truth) > 0.9 for f, truth in zip(frames, truths, strict=True))


def test_a_damaged_video_among_others_is_named_and_outputs_stay_out_of_their_folder(stand_ins, tmp_path, caplog):
    predictor, clip = Predictor.load(WEIGHTS, "cpu"), film(tmp_path / "in/a.mp4", 1)
    (tmp_path / "in/b.mp4").write_bytes(b"not a video")
    with pytest.raises(UserError, match="holds inputs"):
        write_predictions(predictor, [clip], clip.parent)
    write_predictions(predictor, [clip.parent], tmp_path / "out")
    assert (tmp_path / "out/a.glb").exists() and "b.mp4" in caplog.text
