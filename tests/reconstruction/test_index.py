"""The index gives what the readers do, and it and the feature targets can be trusted when files change."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from common import UserError
from tasks.reconstruction.data import anatomy, dataset, features, index
from tasks.reconstruction.data.dataset import ClipConfig, Windows, all_frames
from tasks.reconstruction.data.extractors import Extractor, choose_kind
from tasks.reconstruction.data.facts import prepare_validation
from tasks.reconstruction.data.features import FeatureSpace, FeatureStore, LiveFeatures
from tasks.reconstruction.data.formats import layouts
from tasks.reconstruction.data.records import Box, Frame
from tasks.reconstruction.data.splits import ClipSet, Reader
from tasks.vision.backbones import imagenet_normalise, make_backbone
from tasks.vision.dino import DinoV1
from tests.reconstruction.test_data import MASK, grey, read, write_beside
from tests.reconstruction.test_pairing import PET_TRIMAP, write, write_davis, write_flo
from tests.reconstruction.tiny import write_video
from train_reconstruction import Config


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path_factory.mktemp("cache")))


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: calls.append(args) or function(*args, **named))
    return calls


def color_space(frames):
    return FeatureSpace.fit(Extractor.of("color", "tiny", "none", 32, "cpu"), frames)


def video(root):
    write_video(root, 5)
    (root / "masks/1.png").unlink()
    write_flo(root / "flow/2.flo", 0)
    return root


def fauna(root):
    for folder in ("large_scale/horse/train/0", "large_scale/horse/test/1", "few_shot_web_back/yak/train"):
        (write_beside(root / folder, 3) / "0000001_box.txt").write_text("1 -16 0 64 48 200 48")
    return root


def davis(root):
    return write_davis(root, {"2017/train.txt": "goat", "2017/val.txt": "bear"})


def one_davis_sequence(root):
    return davis(root) / "JPEGImages/480p/bear"


def cub(root):
    write(root, [f"CUB/images/a/{i}.jpg" for i in range(5)], [f"segmentations/a/{i}.png" for i in range(5)])
    (root / "CUB/images.txt").write_text("".join(f"{i} a/{i}.jpg\n" for i in range(5)))
    (root / "CUB/train_test_split.txt").write_text("".join(f"{i} {i % 2}\n" for i in range(5)))
    return root / "CUB"


def pets(root):
    write(root, ["images/Bengal_1.jpg", "images/pug_1.jpg"], [])
    (root / "annotations/trimaps").mkdir(parents=True)
    for name in ("Bengal_1", "pug_1"):
        grey(PET_TRIMAP).save(root / f"annotations/trimaps/{name}.png")
    (root / "annotations/list.txt").write_text("pug_1 9 2 3\n")
    return root


@pytest.mark.parametrize("layout", [video, fauna, davis, one_davis_sequence, cub, pets])
def test_the_index_gives_the_readers_clips_also_after_a_move(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(index, "JOB_FRAMES", 2)
    path = layout(tmp_path / "here")
    assert read(path) == index.read_clips(path, ClipConfig(), "box")
    moved = (tmp_path / "here").rename(tmp_path / "there") / path.relative_to(tmp_path / "here")
    expected, scans = index.read_clips(moved, ClipConfig(), "box"), count_calls(monkeypatch, layouts, "find_clips")
    assert read(moved) == expected and not scans


def test_changed_masks_lists_and_twin_folders_are_noticed_also_outside_the_root(tmp_path):
    root = davis(tmp_path / "davis") / "JPEGImages/480p"
    before = read(root)[0].frames[0].box
    grey(255 * np.roll(MASK, 3, 0)).save(tmp_path / "davis/Annotations/480p/bear/0.png")
    assert read(root)[0].frames[0].box == replace(before, top=before.top + 3)
    (tmp_path / "davis/ImageSets/2017/val.txt").write_text("elsewhere")
    assert [clip.split for clip in read(root)] == ["unlisted", "train"]

    frames = write_video(tmp_path / "walk", 2) / "frames"
    assert read(frames)[0].frames[0].flow is None
    write_flo(tmp_path / "walk/flow/0.flo", 0)
    assert read(frames)[0].frames[0].flow == tmp_path / "walk/flow/0.flo"


def test_frames_of_several_indexes_behave_like_a_list(tmp_path):
    first, second = (read(write_video(tmp_path / name, 3))[0].frames for name in "ab")
    frames, plain = first[1:] + second + first[:1], [*list(first)[1:], *second, first[0]]
    for part in (slice(None), slice(1, 4), slice(None, None, -2), slice(4, 2), slice(-2, None)):
        assert list(frames[part]) == plain[part]
    assert frames[-1] == plain[-1] and plain[:1] + frames == plain[:1] + plain and frames != plain[::-1]
    with pytest.raises(IndexError):
        frames[6]


def test_a_second_start_makes_as_many_frames_whatever_the_sets_size(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "FEW_FRAMES", 0)
    for name in ("PCA_FRAMES", "PROBED_FRAMES"):
        monkeypatch.setattr(features, name, 2)
    monkeypatch.setattr("tasks.reconstruction.data.clip_sets.LOSS_WINDOWS", 2)
    monkeypatch.setattr(FeatureStore.descriptors, "__defaults__", (2,))
    for name in ("SPECIES_FRAMES", "FEWEST_FRAMES"):
        monkeypatch.setattr(anatomy, name, 2)
    cfg, made, counts = Config(val_samples=3, overwrite=True), count_calls(monkeypatch, index, "_frame"), []
    for size in (4, 12):
        for folder in ("train/cow/a", "val/cow/b", "few_shot_web/yak/train", "few_shot_web/yak/val"):
            write_beside(tmp_path / str(size) / folder, size)
        read(tmp_path / str(size))
        made.clear()
        clips, val_sets = Reader(cfg.clips, lazy=True).split([tmp_path / str(size)], {})
        space = color_space(all_frames(clips))
        sets = dataset.species_windows(clips, space.cache(all_frames(clips)), cfg.clips, (8, 8), 2)
        facts = {"species": ["yak", "cow"]}
        anatomy.settle_anatomy(cfg, facts, sets)
        prepare_validation(val_sets, cfg, facts, space)
        assert val_sets["val"].describe_protocol(True).endswith(f"; an even sample of 3 of {2 * size}")
        assert [clip.species for clip in ClipSet.trained_on(sets).examples()] == ["yak", "cow"]
        counts.append(len(made))
    assert counts[0] == counts[1]


def test_validation_frames_inside_the_training_data_are_counted(tmp_path, caplog):
    write_video(tmp_path / "a", 3), write_video(tmp_path / "b", 2)
    Reader(ClipConfig(), lazy=True).split([tmp_path], {"val": tmp_path / "b"})
    assert "2 validation frames are also training frames" in caplog.text


def test_a_sample_of_a_tail_keeps_its_keypoints_and_as_many_earlier_frames(tmp_path):
    (clip,) = read(write_video(tmp_path / "walk", 10))
    annotations = {"walk": dict.fromkeys(("0", "6", "9"))}
    data = ClipSet([replace(clip, frames=clip.frames[6:])], "tail", annotations, {clip.frames[6]: clip.frames[:6]})
    data.keep([1, 3], "; a note")
    (kept,) = data.clips
    parts = kept.frames, data.earlier[kept.frames[0]], data.keypoint_frames(kept)
    assert [[frame.number for frame in frames] for frames in parts] == [[7, 9], [1, 4], [0, 6, 9]]


def test_a_large_set_decodes_only_cut_off_images_and_leaves_others_out_when_they_are_used(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(index, "SMALL_SET", 4)
    frames = write_video(tmp_path, 5) / "frames"
    content = (frames / "1.png").read_bytes()
    (frames / "1.png").write_bytes(content[:-40])
    (frames / "3.png").write_bytes(content[:60] + bytes(100) + content[160:])
    decoded = count_calls(monkeypatch, Frame, "require_image")
    (clip,) = read(tmp_path)
    assert [frame.number for frame in clip.frames] == [0, 2, 3, 4] and len(decoded) == 1
    assert [frame.number for frame in read(tmp_path, check_images=True)[0].frames] == [0, 2, 4]

    space, data = color_space(clip.frames), ClipSet([clip], "all")
    windows = Windows([clip], space.cache(clip.frames), ClipConfig(window=1), (8, 8))
    assert len(windows.sample(0, None)["descriptors"][0]) == 3
    with pytest.raises(UserError, match=r"3\.png"):
        windows.sample(2, None)
    data.choose_loss_samples(space, ClipConfig(), (8, 8))
    assert len(data.loss_samples[0]) == 1 and [frame.number for frame in data.readable(clip.frames)] == [0, 2, 4]
    assert caplog.text.count("Left a frame out") == 1


def test_targets_go_on_after_an_interruption_survive_a_move_and_are_mended(tmp_path, monkeypatch):
    frames = read(write_video(tmp_path / "here", 6))[0].frames
    space, describe = color_space(frames), FeatureSpace.describe
    expected = [LiveFeatures(space).map(frame) for frame in frames]

    def interrupted(self, frame):
        if frame.number == 4:
            raise KeyboardInterrupt
        return describe(self, frame)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FeatureSpace, "describe", interrupted)
        space.cache(frames)
    calls = count_calls(monkeypatch, FeatureSpace, "describe")

    def computed(folder):
        calls.clear()
        frames = read(folder)[0].frames
        store = space.cache(frames)
        np.testing.assert_array_equal([store.map(frame) for frame in frames], expected)
        return [frame.number for _, frame in calls]

    assert computed(tmp_path / "here") == [4, 5]
    copy = shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    assert computed(copy) == []
    (file,) = space.cache(frames).folder.glob("*.targets")
    content = file.read_bytes()
    file.write_bytes(content[:100] + b"damage" + content[106:-10])
    assert computed(copy) == [0, 5]
    shutil.copyfile(copy / "frames/3.png", copy / "frames/2.png")
    expected[2] = LiveFeatures(space).map(read(copy)[0].frames[2])
    assert computed(copy) == [2]

    store = FeatureStore(file.parent, {})
    shutil.rmtree(file.parent)
    assert np.array_equal(store.map(frames[1]), expected[1]) and file.exists()


def test_a_large_sets_targets_wait_until_they_are_drawn_and_its_crops_are_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "FEW_FRAMES", 4)
    clips = read(write_video(tmp_path, 8))
    space, calls = color_space(all_frames(clips)), count_calls(monkeypatch, FeatureSpace, "describe")
    store = space.cache(all_frames(clips))
    roomy, cramped = (Windows(clips, store, ClipConfig(), (8, 8), share) for share in (1, 3e-5))
    assert not calls
    for windows in (roomy, cramped):
        windows.sample(0, None)
    assert len(calls) == 8 and (len(roomy.cache), len(cramped.cache)) == (2, 0)  # all 8 describe the species


def test_the_papers_crop_lies_on_the_centroid_unless_it_is_ready_made(tmp_path):
    mask = np.zeros((40, 40))
    mask[10:14, 8:24] = 255
    for name in ("a/0", "b/0_rgb"):
        (tmp_path / name).parent.mkdir()
        grey(mask).save(tmp_path / f"{name}.png")
        grey(mask).save((tmp_path / name).with_name("0_mask.png"))
    boxes = [frame.box for frame in all_frames(Reader(ClipConfig(), crop="area").clips([tmp_path]))]
    assert boxes == [Box(8, 4, 16), Box(0, 0, 40)]
    assert read(tmp_path)[0].frames[0].box.side == 19


def test_the_first_dino_gives_its_keys_as_features(tmp_path, monkeypatch):
    monkeypatch.setattr("tasks.vision.dino.V1_STAGE_BLOCKS", 1)
    network, (frame,) = DinoV1(), read(write_video(tmp_path / "walk", 1))[0].frames
    save_file(network.state_dict(), tmp_path / "dino.safetensors")
    assert choose_kind([frame], "auto", "dino") == "dino"
    assert Extractor.of("dino", "resnet18", "mine.safetensors", 36, "cpu") == Extractor("dino", "auto", "dino", 36)
    maps = Extractor.of("dino", "dino", str(tmp_path / "dino.safetensors"), 36, "cpu")(frame)
    keys = network.keys(
        imagenet_normalise(torch.tensor(frame.box.cut(frame.read_image(), 36)).movedim(2, 0)[None] / 255)
    )
    torch.testing.assert_close(maps[:, ::4, ::4], keys[0] / keys[0].norm(dim=0))


def test_a_network_whose_file_is_written_over_gets_new_targets(tmp_path):
    frames, file, maps = read(write_video(tmp_path / "walk", 1))[0].frames, tmp_path / "own.safetensors", []
    for seed in (0, 1):
        torch.manual_seed(seed)
        save_file(make_backbone("resnet18", 3).state_dict(), file)
        space = FeatureSpace.fit(Extractor.of("resnet", "resnet18", str(file), 32, "cpu"), frames)
        maps.append(space.cache(frames).map(frames[0]))
    assert not np.allclose(*maps)


@pytest.mark.parametrize("sampling", ["dense", "random", "sweep"])
def test_the_lists_of_the_release_can_still_be_read_and_changed(tmp_path, sampling):
    write_video(tmp_path / "long", 4), write_video(tmp_path / "short", 1), write_beside(tmp_path / "photos", 2)
    cfg = ClipConfig(sampling=sampling)
    clips = Reader(cfg).clips([tmp_path])
    assert all(type(clip.frames) is list for clip in clips) and type(ClipSet(clips, "all").clips) is list
    windows = Windows(clips, None, cfg, (8, 8))

    def drawn():
        return [windows.frames(i, np.random.default_rng(i)) for i in range(len(windows))]

    before = drawn()
    assert len(windows.samples) == len(before) and drawn() == before
    windows.samples = windows.samples[:1]
    assert drawn() == before[:1]
