"""Bare videos and photos as --data: the frames that are kept, the poses that are found, and the refusals."""

import json
import shutil
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter

from common import UserError
from tasks.depth.data.demo import write_scene
from tasks.depth.data.footage import frames as choosing
from tasks.depth.data.footage import projects
from tasks.depth.data.footage.clips import find_clips
from tasks.depth.data.formats import read_scenes
from tasks.depth.data.places import poses_of
from tasks.depth.data.records import ReadOptions
from tasks.depth.data.views import load_depth, load_image
from tasks.depth.geometry.cameras import from_euler, invert
from tests.depth.scenes import copy, read, write

pytest.importorskip("av")
from tests.videos import write_video

pytestmark = pytest.mark.skipif(not find_spec("pycolmap"), reason="needs pycolmap")  # its import takes over signals
SIZE = (120, 160)
WALL = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 200), np.uint8)).resize((1200, 120), 3)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUARTET_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    folder = tmp_path_factory.mktemp("truth")
    write_scene(folder, seed=5, frames=7, size=SIZE)
    return read_scenes(folder, ReadOptions())[0]


def assert_agrees(scene, truth):
    """Poses and points must be the true ones but for one scale."""
    ours, true = (invert(poses_of(one)[0]) @ poses_of(one) for one in (scene, truth))
    scale = np.linalg.norm(true[:, :3, 3]) / np.linalg.norm(ours[:, :3, 3])
    assert scale * ours[:, :3, 3] == pytest.approx(true[:, :3, 3], abs=0.05)
    assert ours[:, :3, :3] == pytest.approx(true[:, :3, :3], abs=0.04)
    found, real = (np.stack([load_depth(frame, SIZE) for frame in one.frames]) for one in (scene, truth))
    assert np.median(found[found > 0]) == pytest.approx(2, rel=0.05)
    assert np.median(np.abs(scale * found / real - 1)[found > 0]) < 0.1
    assert poses_of(scene)[:, 1, 1].mean() < -0.95  # a camera's y points down, and the world's up


def test_a_video_is_posed_once_and_alike_after_a_purge(truth, tmp_path, said, capfd):
    sideways = [np.rot90(load_image(frame, SIZE)) for frame in truth.frames]
    video = write_video(tmp_path / "my walk.MOV", sideways, turn=(-90,))
    [scene] = read(video)
    assert (scene.name, scene.ordered, scene.metric) == ("my walk", True, False)
    assert scene.sparse and scene.found_poses
    assert [frame.image.stem for frame in scene.frames] == [f"0000{i}" for i in range(7)]
    assert_agrees(scene, truth)
    project = scene.frames[0].image.parents[1]
    for words in ("placed 7 of them", "not metric", f"project is {project}"):
        assert words in said.text
    assert said.text.count("finding features: 1 of") == 1
    assert capfd.readouterr().err == ""

    [again] = read(shutil.copytree(project, tmp_path / "corrected"))
    assert again.ordered and np.array_equal(poses_of(again), poses_of(scene))
    shutil.rmtree(tmp_path / "cache" / "footage")
    assert np.array_equal(poses_of(read(video)[0]), poses_of(scene))


def test_photos_are_turned_upright_and_keep_their_own_cameras(truth, tmp_path, said):
    images = tmp_path / "statue" / "images"
    images.mkdir(parents=True)
    for number, frame in enumerate(truth.frames):
        photo, tags = Image.fromarray(load_image(frame, SIZE)), Image.Exif()
        details = tags.get_ifd(ExifTags.IFD.Exif)
        details[ExifTags.Base.FocalLengthIn35mmFilm] = round(43.27 * frame.intrinsics[0, 0] / np.hypot(*SIZE))
        if number % 2:
            photo, tags[ExifTags.Base.Orientation] = photo.resize((240, 180)).rotate(90, expand=True), 6
        photo.save(images / f"photo {number}.JPG", exif=tags, quality=95)
    write(images / "photo 9.jpg", "no photo")
    [scene] = read(images.parent, frame_size=200)
    assert (scene.name, scene.ordered, scene.found_poses) == ("statue", False, True)
    assert [frame.size for frame in scene.frames[:2]] == [SIZE, (150, 200)]
    assert "photo 9.jpg" in said.text
    assert_agrees(scene, truth)


def pan(offsets, blurred=lambda number: False):
    for number, offset in enumerate(offsets):
        view = WALL.crop((offset, 0, offset + 192, 108))
        yield np.array(view.filter(ImageFilter.GaussianBlur(1.5)) if blurred(number) else view)


def test_kept_frames_are_sharp_and_spaced_by_motion():
    offsets = np.cumsum([1] * 120 + [0] * 60 + [2] * 60)  # slow, a pause, and faster
    travel, sharpness = choosing.survey(pan(offsets, blurred=lambda number: number % 3))
    assert travel[-1] == pytest.approx(239 / 192, rel=0.1)
    chosen = choosing.choose(travel, sharpness, spacing=0.05, most=150)
    assert all(number % 3 == 0 for number in chosen)
    assert 3 <= np.diff(offsets[chosen]).min() <= np.diff(offsets[chosen]).max() <= 14  # about 8 pixels
    assert len(choosing.choose(travel, sharpness, spacing=0.05, most=10)) == 10


def test_frames_that_are_far_apart_are_all_kept():
    travel, sharpness = choosing.survey(pan(np.cumsum([30, 0, 5, 15] * 20)))
    assert choosing.choose(travel, sharpness, spacing=0.03, most=150) == list(range(80))


def test_lookalikes_join_photos_in_any_order():
    from tasks.depth.data.footage import mapper

    rng = np.random.default_rng(0)
    features, places = rng.integers(0, 256, (1300, 128), np.uint8), rng.permutation(60)
    pairs = mapper.choose_pairs([features[20 * place : 20 * place + 100] for place in places], "photos")
    assert len(pairs) < 60 * 14
    assert {(place, place + 1) for place in range(59)} <= {tuple(sorted(places[list(pair)])) for pair in pairs}


def test_footage_that_cannot_be_posed_says_how_to_film(tmp_path, said):
    [still] = (np.dstack([grey] * 3) for grey in pan([0]))
    turns = [np.array(Image.fromarray(still).rotate(4 * number))[14:-14, 36:-36] for number in range(6)]
    causes = {"does not move": [still] * 9, "blank": [0 * still] * 9, "at least 3": turns[:2], "only turn": turns}
    for cause, images in causes.items():
        with pytest.raises(UserError, match=f"{cause}.*Walk slowly"):
            read(write_video(tmp_path / "clip.mp4", images))
    assert said.text.count("finding features: 1 of") == 1  # a failure is remembered too


def test_a_model_without_relief_is_refused():
    """COLMAP can take a pan for a walk along a wall, and place every frame."""
    from tasks.depth.data.footage.mapper import off_plane

    points = np.random.default_rng(0).uniform([-1, -1, 2], [1, 1, 4], (200, 3))
    for shift, refused in ((0, True), (0.3, False)):
        moved = points @ from_euler(0.05, 0.2, 0).T + [shift, 0, 0]
        relief = off_plane(points[:, :2] / points[:, 2:], moved[:, :2] / moved[:, 2:])
        assert bool(projects._fault({"kept": 30, "placed": 30, "relief": relief})) == refused


def test_a_folder_of_videos_outlives_a_bad_one_but_not_an_interruption(frames, tmp_path, monkeypatch, said):
    def posed(folder, job):
        """Stands in for pycolmap."""
        write(folder / "sparse/0/cameras.txt", "1 PINHOLE 64 48 50 50 32 24")
        lines = [f"{i + 1} 1 0 0 0 {i} 0 0 1 {name}\n\n" for i, name in enumerate(job["names"])]
        write(folder / "sparse/0/images.txt", "".join(lines))
        return {"placed": len(lines), "points": 0, "error": 0, "relief": 0.1}

    def interrupted(folder, job):
        posed(folder, job)
        raise KeyboardInterrupt

    video = write_video(tmp_path / "a.mp4", [load_image(frame, frame.size) for frame in frames])
    for name in ("train/a.mp4", "val/a.mp4", "val/b.mp4"):
        copy(video, tmp_path / "clips" / name)
    (tmp_path / "clips" / "val" / "b.mp4").write_bytes(b"")
    monkeypatch.setattr(projects, "_map", interrupted)
    with pytest.raises(KeyboardInterrupt):
        read_scenes(tmp_path / "clips", ReadOptions(max_frames=5))
    assert not list((tmp_path / "cache" / "footage").glob("[!.]*"))
    monkeypatch.setattr(projects, "_map", posed)
    scenes = read(tmp_path / "clips", max_frames=5)
    assert [(s.name, s.split, len(s.frames)) for s in scenes] == [("train/a", "train", 5), ("val/a", "val", 5)]
    assert "left out" in said.text and "b.mp4" in said.text
    assert json.loads((scenes[0].frames[0].image.parents[1] / "footage.json").read_text())["frames"] == 12


def test_what_counts_as_footage(plain, tmp_path, monkeypatch):
    def found(folder, *names):
        for name in names:
            write(tmp_path / folder / name, "")
        return [(clip.name, len(clip.files)) for clip in find_clips(tmp_path / folder, 3)]

    assert found("a", "1.jpg", "2.png", "3.jpeg", "notes.txt") == [("a", 3)]
    assert found("b", "x.mp4", "x.mov", "y.mkv", "cover.jpg", "._y.mkv") == [("x.mov", 1), ("x.mp4", 1), ("y", 1)]
    assert found("c", "one/images/1.jpg", "one/depth/1.png", "two/images/1.jpg") == [("one", 1), ("two", 1)]
    (tmp_path / "live").mkdir()
    write_video(tmp_path / "live" / "1.mov", np.zeros((2, 16, 16, 3), np.uint8))
    assert found("live", "1.jpg", "2.jpg", "3.jpg") == [("live", 3)]
    with pytest.raises(UserError, match="Export them as JPEG"):
        found("d", "IMG_1.HEIC")
    write(plain / "source.mp4", "")
    assert [scene.found_poses for scene in read(plain)] == [False]
    with pytest.raises(UserError, match="max_frames must be"):
        read(tmp_path / "a", max_frames=0)
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    with pytest.raises(UserError, match="pip install"):
        read(tmp_path / "a")
