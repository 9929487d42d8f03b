"""Which file goes with which frame, and which frames train and validate."""

import json
import shutil
import struct

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from common import UserError, config_from
from tasks.reconstruction.data.dataset import ClipConfig, all_frames, load_crop
from tasks.reconstruction.data.formats.arrays import read_input
from tasks.reconstruction.data.formats.bounds import read_bounds
from tasks.reconstruction.data.formats.flow import read_flow
from tasks.reconstruction.data.formats.keypoints import read_annotations, video_name
from tasks.reconstruction.data.formats.layouts import find_clips
from tasks.reconstruction.data.records import read_mask
from tasks.reconstruction.data.splits import Reader
from tasks.vision import images
from tests.reconstruction.test_data import MASK, grey, read, write_png16
from tests.reconstruction.tiny import cartoon, write_video

BAND = ndimage.binary_dilation(MASK, iterations=2) & ~MASK
PET_TRIMAP = np.select([MASK, BAND], [1, 3], 2)


def write(folder, frames, masks):
    """Frame i and its mask show the animal i pixels further right."""
    for names, picture in ((frames, np.array(cartoon()[0])), (masks, 255 * MASK)):
        for shift, name in enumerate(names):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            grey(np.roll(picture, shift, 1)).save(folder / name)
    return folder


def write_flo(path, x):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"PIEH" + struct.pack("<ii", 64, 48) + np.tile(np.float32([x, 0]), 48 * 64).tobytes())


def test_a_trimaps_animal_is_value_1_and_its_band_counts_in_nothing(tmp_path):
    grey(PET_TRIMAP).save(write_video(tmp_path, 1) / "masks/0.png")
    (frame,) = read(tmp_path)[0].frames
    mask, known, others = read_mask(frame)
    assert np.array_equal(mask, MASK) and np.array_equal(known, ~BAND) and not others
    crop = load_crop(frame, None, 8, frame.box.side)
    assert np.array_equal(crop["valid"], frame.box.cut(np.float32(~BAND), frame.box.side))


@pytest.mark.parametrize(
    ("values", "words"),
    [(255 * ~MASK, "invert the mask"), (np.where(MASK, 1, 2 + (np.arange(48) > 24)[:, None]), "clearly the backg")],
)
def test_a_background_is_never_taken_for_the_animal(tmp_path, values, words):
    grey(values).save(write_video(tmp_path, 1) / "masks/0.png")
    with pytest.raises(UserError, match=words):
        read(tmp_path)


def test_a_video_follows_its_grey_when_the_other_object_comes_and_goes(tmp_path):
    other = np.zeros_like(MASK)
    other[:8, :20] = True
    write_video(tmp_path, 3)
    for i in range(3):
        grey(100 * MASK + 200 * other * (i == 1)).save(tmp_path / f"masks/{i}.png")
    assert [np.array_equal(read_mask(frame)[0], MASK) for frame in read(tmp_path)[0].frames] == [True] * 3


@pytest.mark.parametrize(("suffix", "greys", "second"), [("png", (200, 230, 255), 0), ("jpg", (200, 202, 199), 100)])
def test_a_video_follows_an_animal_whose_grey_drifts(tmp_path, suffix, greys, second):
    write(tmp_path, [f"frames/{i}.png" for i in range(3)], [f"masks/{i}.{suffix}" for i in range(3)])
    animal, other = np.zeros((2, 48, 64), bool)
    animal[16:40, 24:56], other[:8, :16] = True, True
    for i, value in enumerate(greys):
        grey(value * animal + second * other).save(tmp_path / f"masks/{i}.{suffix}")
    assert [np.array_equal(read_mask(frame)[0], animal) for frame in read(tmp_path)[0].frames] == [True] * 3


@pytest.mark.parametrize("masks", [[], ["0_mask.png"], ["1_mask.png"]])
def test_a_photo_that_is_too_large_is_told_the_limit(tmp_path, monkeypatch, masks):
    write(tmp_path, ["0.jpg", "1.jpg"], masks)
    monkeypatch.setattr(images, "MAX_PIXELS", 3000)
    with pytest.raises(UserError, match=r"0\.jpg has more than 3,000 pixels"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("frame", "mask", "numbers"),
    [
        ("frames/{}.jpg", "masks/{:05d}.png", (8, 9, 10)),
        ("frames/frame_{}.jpg", "masks/mask_{:03d}.png", (8, 9, 10)),
        ("frames/{}.JPG", "masks/{}.JPG.png", (8, 9, 10)),
        ("frames/{}.jpg", "masks/{}_mask.png", (1.05, 1.25, 1.3)),
        ("frames/{}_rgb.jpg", "masks/{}_rgb.png", (8, 9, 10)),
        ("images/{}.jpg", "annotations/trimaps/{}.png", (8, 9, 10)),
        ("frame_{}.jpg", "mask_{}.png", (8, 9, 10)),
        ("{}.jpg", "{}-mask.png", (8, 9, 10)),
        ("{}.jpg", "{}.mask.png", (8, 9, 10)),
    ],
)
def test_frames_are_in_order_and_have_their_own_masks(tmp_path, frame, mask, numbers):
    write(tmp_path, map(frame.format, numbers), map(mask.format, numbers))
    (clip,) = read(tmp_path)
    assert [found.image for found in clip.frames] == [tmp_path / frame.format(n) for n in numbers]
    assert all(np.array_equal(read_mask(found)[0], np.roll(MASK, i, 1)) for i, found in enumerate(clip.frames))


@pytest.mark.parametrize(("frames", "masks"), [(range(1, 6), range(5)), (range(5), range(1, 6))])
def test_masks_counted_from_another_number_are_refused(tmp_path, frames, masks):
    write(tmp_path, [f"frames/{i}.jpg" for i in frames], [f"masks/{i}.png" for i in masks])
    with pytest.raises(UserError, match="Name each file after its own frame"):
        read(tmp_path)


def test_other_files_beside_the_frames_do_not_displace_the_right_ones(tmp_path):
    write(tmp_path, ["0_rgb.jpg", "0_depth.png", "0_flow.png", "0_mask.jpg"], ["0_mask.png"])
    (tmp_path / "0_mask.txt").write_text("notes")
    write_flo(tmp_path / "0_flow.flo", 1)
    (frame,) = find_clips(tmp_path)[0].frames
    assert [path.name for path in frame.files] == ["0_rgb.jpg", "0_mask.png", "0_flow.flo"]


def test_a_photo_is_not_lost_for_a_word_in_its_name_and_the_richest_features_are_used(tmp_path):
    pictures = ["cat-box.jpg", "dog.jpg", "dog_box.jpg", "dog_feat16.png", "dog_feat64.png"]
    cat, dog = read(write(tmp_path, pictures, ["cat-box_mask.png", "dog_mask.png"]), stills=True)[0].frames
    assert (cat.mask.name, dog.features.name) == ("cat-box_mask.png", "dog_feat64.png")


def test_a_folder_of_other_annotations_does_not_hide_the_masks(tmp_path):
    (write_video(tmp_path, 2) / "annotations").mkdir()
    assert len(read(tmp_path)[0].frames) == 2


@pytest.fixture
def moving(tmp_path):
    return write(tmp_path, [f"frames/{i}.png" for i in range(4)], [f"masks/{i}.png" for i in range(4)])


@pytest.mark.parametrize("name", ["{0}.flo", "flow_{0:04d}.flo", "{0:03d}_{1:03d}.flo", "{0}_to_{1}.flo"])
def test_flow_belongs_to_the_frame_that_it_starts_from(moving, name):
    for i in range(3):
        write_flo(moving / "flow" / name.format(i, i + 1), 1)
    names = [frame.flow and frame.flow.name for frame in read(moving)[0].frames]
    assert names == [*(name.format(i, i + 1) for i in range(3)), None]


@pytest.mark.parametrize(("first", "x", "words"), [(0, -1, "reversed they carry 100%"), (1, 1, "its own frame")])
def test_flow_that_points_backwards_or_is_named_after_its_end_is_refused(moving, first, x, words):
    for i in range(3):
        write_flo(moving / f"flow/{first + i}.flo", x)
    with pytest.raises(UserError, match=words):
        read(moving)


def test_youtube_vos_counts_its_frames_in_fives(tmp_path):
    write(tmp_path, *([f"{top}/0a1b/{5 * i:05d}.png" for i in range(3)] for top in ("JPEGImages", "Annotations")))
    (tmp_path / "flow").mkdir()
    for name in ("00000_00005", "00005_00010"):
        write_flo(tmp_path / f"flow/0a1b/{name}.flo", 1)
    assert [frame.flow and frame.flow.stem for frame in read(tmp_path)[0].frames] == [
        "00000_00005",
        "00005_00010",
        None,
    ]
    write_flo(tmp_path / "flow/0a1b/00000_00010.flo", 2)
    with pytest.raises(UserError, match="from one frame to the next"):
        read(tmp_path)


def test_flow_that_is_unknown_on_the_animal_is_named(moving, caplog):
    write_flo(moving / "flow/0.flo", 1e10)
    read(moving)
    assert "0.flo is unknown on part of the animal" in caplog.text


def test_flow_into_a_removed_frame_is_not_used(moving):
    for i in range(3):
        write_flo(moving / f"flow/{i}.flo", 1)
    (moving / "frames/2.png").unlink()
    assert [bool(frame.flow) for frame in read(moving)[0].frames] == [True, False, False]


def test_kitti_flow_and_unknown_pixels(tmp_path):
    write_png16(tmp_path / "a.png", np.array([[[2**15 + 64, 2**15 - 32, 1], [0, 0, 0]]]))
    np.testing.assert_allclose(read_flow(tmp_path / "a.png")[:, 0], [[1 / 2, np.nan], [-0.5, np.nan]])
    write_png16(tmp_path / "a.png", np.array([[[1, 2**15, 2**15]]]))
    with pytest.raises(UserError, match="in reverse"):
        read_flow(tmp_path / "a.png")
    write_flo(tmp_path / "a.flo", 1e10)
    assert np.isnan(read_flow(tmp_path / "a.flo")).all()


def parts(root, cfg=None):
    train, val_sets = Reader(cfg or ClipConfig()).split([root], {})
    return [[(clip.name, len(clip.frames)) for clip in clips] for clips in (train, val_sets["val"].clips)]


@pytest.mark.parametrize(
    ("folder", "line"),
    [
        ("ImageSets/2017", "{0}\r\n"),
        ("ImageSets/1080p", "/JPEGImages/1080p/{0}/{1}.jpg /Annotations/1080p/{0}/{1}.png \n"),
        ("", "JPEGImages\\480p\\{0}\\{1}.png\n"),
    ],
)
def test_davis_split_lists(tmp_path, caplog, folder, line):
    for name in ("bear", "dog", "goat"):
        frames, masks = ([f"{top}/480p/{name}/{i}.png" for i in range(5)] for top in ("JPEGImages", "Annotations"))
        write(tmp_path, frames, masks)
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for split, name in (("train", "goat"), ("val", "bear")):
        (tmp_path / folder / f"{split}.txt").write_text("".join(line.format(name, i) for i in range(5)))
    assert parts(tmp_path) == [[("goat", 5)], [("bear", 5)]]
    assert "5 frames are in no split list" in caplog.text
    assert parts(tmp_path / "JPEGImages/480p/bear") == [[("bear", 4)], [("bear", 1)]]


def write_davis(root, lists, inside="480p/"):
    for name in ("bear", "goat"):
        write(root, *([f"{top}/{inside}{name}/{i}.png" for i in range(5)] for top in ("JPEGImages", "Annotations")))
    for path, names in lists.items():
        (root / "ImageSets" / path).parent.mkdir(parents=True, exist_ok=True)
        (root / "ImageSets" / path).write_text(names)
    return root


def test_a_run_stored_before_split_lists_keeps_its_training_set(tmp_path):
    stored = config_from(ClipConfig, {"window": 2})
    davis = write_davis(tmp_path / "davis", {"2017/train.txt": "goat", "2017/val.txt": "bear"})
    assert parts(davis) == [[("goat", 5)], [("bear", 5)]]
    assert parts(davis, stored) == [[("bear", 4), ("goat", 4)], [("bear", 1), ("goat", 1)]]
    write_video(tmp_path / "own/training/a", 5), write_video(tmp_path / "own/testing/b", 5)
    assert parts(tmp_path / "own") == [[("a", 5)], [("b", 5)]]
    assert parts(tmp_path / "own", stored) == [[("b", 4), ("a", 4)], [("b", 1), ("a", 1)]]


@pytest.mark.parametrize("inside", ["480p/", ""])
def test_one_davis_sequence_trains_though_it_is_listed_for_validation(tmp_path, inside):
    write_davis(tmp_path, {"2017/train.txt": "goat", "2017/val.txt": "bear"}, inside)
    assert parts(tmp_path / f"JPEGImages/{inside}bear") == [[("bear", 4)], [("bear", 1)]]


def test_davis_2019s_test_lists_do_not_hide_the_others(tmp_path):
    write_davis(tmp_path, {"2017/train.txt": "goat", "2017/val.txt": "bear", "2019/test-dev.txt": "baseball"})
    assert parts(tmp_path) == [[("goat", 5)], [("bear", 5)]]


def test_lists_that_leave_nothing_to_train_on_name_the_way_out(tmp_path):
    write_davis(tmp_path, {"2017/train.txt": "dog", "2017/val.txt": "bear\ngoat"})
    with pytest.raises(UserError, match="no_split_lists"):
        parts(tmp_path)


def test_prediction_takes_a_video_whole_whatever_its_lists_say(tmp_path):
    (write_video(tmp_path, 4) / "val.txt").write_text("2.png\n3.png\n")
    assert parts(tmp_path) == [[(tmp_path.name, 2)], [(tmp_path.name, 2)]]
    assert [frame.stem for frame in read_input(tmp_path, None).frames] == ["0", "1", "2", "3"]


def test_a_list_of_validation_videos_alone_and_lists_that_cannot_be_right(tmp_path):
    for name in ("0", "1", "my video"):
        write_video(tmp_path / name, 2)
    (tmp_path / "val.txt").write_text("\ufeffmy video\n1/\n")
    assert parts(tmp_path) == [[("0", 2)], [("1", 2), ("my video", 2)]]
    (tmp_path / "train.txt").write_text("0\n1\n")
    with pytest.raises(UserError, match="also listed for train"):
        parts(tmp_path)
    (tmp_path / "train.txt").unlink()
    (tmp_path / "val.txt").write_text("elsewhere\n")
    with pytest.raises(UserError, match="name none"):
        parts(tmp_path)


def test_oxford_pets(tmp_path):
    names = ["Bengal_1", "Bengal_10", "Bengal_2", "pug_1", "pug_2"]
    write(tmp_path, [f"images/{name}.jpg" for name in names], [])
    (tmp_path / "annotations/trimaps").mkdir(parents=True)
    for name in names:
        grey(PET_TRIMAP).save(tmp_path / f"annotations/trimaps/{name}.png")
    (tmp_path / "annotations/trainval.txt").write_text("#Image CLASS-ID\nBengal_1 6 1 2\nBengal_10 6 1 2\npug_2 9 2 3")
    (tmp_path / "annotations/test.txt").write_text("Bengal_2 6 1 2\npug_1 9 2 3\n")
    assert parts(tmp_path) == [[("cat", 2), ("dog", 1)], [("Bengal_2", 1), ("pug_1", 1)]]
    assert all(clip.stills for clip in read(tmp_path))
    assert all(np.array_equal(read_mask(frame)[0], MASK) for frame in all_frames(read(tmp_path)))


def test_pets_trimaps_are_read_by_value_when_one_is_absent(tmp_path):
    write(tmp_path, ["images/pug_1.jpg", "images/pug_2.jpg"], [])
    (tmp_path / "annotations/trimaps").mkdir(parents=True)
    (tmp_path / "annotations/list.txt").write_text("pug_1 9 2 3\npug_2 9 2 3\n")
    grey(np.where(MASK, 3, 1)).save(tmp_path / "annotations/trimaps/pug_1.png")  # a close-up
    grey(np.where(MASK, 3, 2)).save(tmp_path / "annotations/trimaps/pug_2.png")  # no animal
    (frame,) = all_frames(read(tmp_path))
    mask, known, _ = read_mask(frame)
    assert frame.stem == "pug_1" and np.array_equal(known, ~MASK) and mask[0].all() and not mask[MASK].any()


def test_cub_images_without_a_split_are_refused(tmp_path):
    (tmp_path / "images.txt").write_text("1 a.jpg\n2 b.jpg\n")
    (tmp_path / "train_test_split.txt").write_text("01 1\n")
    with pytest.raises(UserError, match="lacks 1 of the images"):
        find_clips(tmp_path)


def test_keypoints_go_to_their_own_video_when_names_repeat(tmp_path):
    def entry(video, row):
        return {"image_path": f"{video}/frames/0000.png", "joints": [[row, 0]], "visibility": [True]}

    write_video(tmp_path / "data/cat/walk", 1)
    for name in ("dog/walk", "dog/run"):
        shutil.copytree(tmp_path / "data/cat/walk", tmp_path / "data" / name)
    (tmp_path / "run.json").write_text(json.dumps([entry("cat/walk", 1), entry("dog/run", 2), entry("dog/walk", 3)]))
    annotations = read_annotations(tmp_path / "run.json")
    rows = [annotations[video_name(clip, annotations)]["0"][0][0, 1] for clip in find_clips(tmp_path / "data")]
    assert rows == [1, 2, 3]
    (tmp_path / "run.json").write_text(json.dumps([entry("dog/run", 1), entry("dog/run", 2)]))
    with pytest.raises(UserError, match="twice"):
        read_annotations(tmp_path / "run.json")


def test_a_box_with_decimal_commas_or_shifted_columns(tmp_path):
    (tmp_path / "a.txt").write_text("0;149,5;19,5;484,5;484,5;854;480;0,0")
    assert read_bounds(tmp_path / "a.txt") == [149.5, 19.5, 484.5, 484.5, 854, 480]
    (tmp_path / "a.txt").write_text("149 19 484 484 854 480 0.7")
    with pytest.raises(UserError, match="id, left, top"):
        read_bounds(tmp_path / "a.txt")


def test_a_cut_out_serves_as_a_mask(tmp_path):
    Image.fromarray(np.dstack(cartoon())).save(write_video(tmp_path, 1) / "masks/0.png")
    assert np.array_equal(read_mask(read(tmp_path)[0].frames[0])[0], MASK)
