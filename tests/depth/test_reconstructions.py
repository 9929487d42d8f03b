"""Whole COLMAP, nerfstudio and NeRF projects. test_formats.py holds COLMAP's lenses against pycolmap."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from common import UserError, config_from
from tasks.depth.data.formats import read_scenes
from tasks.depth.data.records import ReadOptions
from tasks.depth.data.splits import hold_out
from tasks.depth.data.views import load_depth
from tasks.depth.geometry.cameras import from_euler, invert, rigid
from tasks.depth.geometry.lenses import distort
from tasks.vision.images import write_image
from tests.depth.scenes import SIZE, assert_same, copy, read, write


def write_model(folder, frames, images):
    """A text model in which each frame sees one point, at pixel (40, 10) and depth 2.5."""
    (fx, _, cx), (_, fy, cy), _ = frames[0].intrinsics
    photos, points = [], []
    for i, frame in enumerate(frames, start=1):
        copy(frame.image, images / frame.image.name)
        pose = invert(frame.world_from_camera)
        numbers = [*np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1), *pose[:3, 3]]
        photos += [f"{i} {' '.join(map(str, numbers))} 1 {frame.image.name}", f"40.5 10.5 {i} 3 3 -1"]
        x, y, z, _ = frame.world_from_camera @ [*2.5 * np.linalg.inv(frame.intrinsics) @ [40, 10, 1], 1]
        points.append(f"{i} {x} {y} {z} 9 9 9 0.1 {i} 0")
    write(folder / "cameras.txt", f"1 PINHOLE 64 48 {fx} {fy} {cx + 0.5} {cy + 0.5}")
    write(folder / "images.txt", "\n".join(photos))
    write(folder / "points3D.txt", "\n".join(points))


def write_transforms(file, frames, labelled=True, world=None, scale=1.0, **keys):
    """A key that is None is left out."""
    (fx, _, cx), (_, fy, cy), _ = frames[0].intrinsics
    record = {"fl_x": fx, "fl_y": fy, "cx": cx + 0.5, "cy": cy + 0.5, "w": 64, "h": 48, "frames": [], **keys}
    for frame in reversed(frames):
        pose = frame.world_from_camera if world is None else world @ frame.world_from_camera
        right, down, forward, position = pose.T
        matrix = np.stack([right, -down, -forward, position * [scale, scale, scale, 1]], 1).tolist()
        record["frames"].append({"file_path": f"./images/{frame.image.name}", "transform_matrix": matrix})
        if labelled:
            record["frames"][-1]["depth_file_path"] = f"depth/{frame.image.name}"
    file.write_text(json.dumps({key: value for key, value in record.items() if value is not None}))
    return file


def point_depths(scene):
    return [load_depth(replace(frame, depth=frame.points), SIZE)[10, 40] for frame in scene.frames]


def names(frames):
    return [f"images/{frame.image.name}" for frame in frames]


@pytest.mark.parametrize("inner", [".", "sparse"])
def test_colmap_reads_its_largest_model_and_names_the_rest(frames, tmp_path, inner):
    write_model(tmp_path / "sparse" / "0", frames[:2], tmp_path / "images")
    write_model(tmp_path / "sparse" / "1", frames[2:], tmp_path / "images")
    (scene,) = read(tmp_path / inner)
    assert_same(scene.frames, frames[2:], depth=False)
    assert f"{tmp_path / 'sparse' / '0'}, with 2 other images, is not" in scene.notes[1]
    assert scene.notes[2].startswith("2 of the 12 images")
    assert_same(read(tmp_path / "sparse" / "0")[0].frames, frames[:2], depth=False)


def test_a_project_called_colmap_does_not_hide_its_neighbours(plain, frames, tmp_path, said):
    write_model(tmp_path / "colmap" / "sparse" / "0", frames[:3], tmp_path / "colmap" / "images")
    assert [len(scene.frames) for scene in read(tmp_path)] == [3, 12]
    plain.rename(tmp_path / "colmap" / "other")
    assert [len(scene.frames) for scene in read(tmp_path / "colmap")] == [3]
    assert "the data set in other/ is not read" in said.text


@pytest.mark.parametrize("workspace", ["dense", "dense/0", "dense/fine", "undistorted"])
def test_colmap_finds_its_dense_maps(frames, tmp_path, workspace):
    dense = tmp_path / workspace
    write_model(tmp_path / "sparse" / "0", frames, tmp_path / "images")
    write_model(dense / "sparse", frames, dense / "images")
    (dense / "stereo" / "depth_maps").mkdir(parents=True)
    for frame in frames:
        content = b"64&48&1&" + load_depth(frame, SIZE).tobytes()
        (dense / "stereo" / "depth_maps" / f"{frame.image.name}.geometric.bin").write_bytes(content)
    (scene,) = read(tmp_path)
    assert_same(scene.frames, frames)
    assert (scene.frames[0].image.parent, scene.labels) == (dense / "images", "COLMAP's dense depth maps")
    assert not (scene.sparse or scene.ordered or scene.found_poses)
    assert point_depths(scene) == pytest.approx([2.5] * 12)


@pytest.mark.parametrize(
    ("camera", "message"),
    [
        ("OPENCV_FISHEYE 64 48 50 50 32 24 0 0 0 0", "OPENCV_FISHEYE is not supported"),
        ("PINHOLE 64 48 50 32 24", "PINHOLE has 4 parameters, not 3"),
        ("PINHOLE 48 64 50 50 24 32", "image is 64x48 but its intrinsics are for 48x64"),
    ],
)
def test_colmap_refuses_cameras_that_do_not_fit(frames, tmp_path, camera, message):
    write_model(tmp_path / "sparse", frames, tmp_path / "images")
    write(tmp_path / "sparse" / "cameras.txt", f"1 {camera}")
    with pytest.raises(UserError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("name", ["transforms.json", "cameras of mine.json"])
def test_nerfstudio_under_any_name(plain, frames, name):
    (scene,) = read(write_transforms(plain / name, frames))
    assert_same(scene.frames, frames)
    assert scene.metric


@pytest.mark.parametrize(
    ("keys", "distortion"),
    [
        ({"camera_model": "SIMPLE_RADIAL", "k1": 0.01}, (0.01, 0, 0, 0, 0)),
        ({"camera_model": "RADIAL", "k1": 0.01, "k2": 0.02}, (0.01, 0.02, 0, 0, 0)),
        ({"distortion_params": [-0.25, 0.05, 0.01, 0, 0.002, 0.003]}, (-0.25, 0.05, 0.002, 0.003, 0.01)),
    ],
)
def test_nerfstudio_lenses(plain, frames, keys, distortion):
    assert read(write_transforms(plain / "transforms.json", frames, **keys))[0].frames[0].distortion == distortion


@pytest.mark.parametrize(("model", "factor"), [("OPENCV", 1 + 2 / 256), ("FULL_OPENCV", 1 / (1 + 2 / 4))])
def test_k4_multiplies_in_nerfstudio_and_divides_in_opencv(plain, frames, model, factor):
    frame = read(write_transforms(plain / "transforms.json", frames, camera_model=model, k4=2))[0].frames[0]
    assert distort(np.array([0.3, 0.4]), frame.distortion, frame.lens) == pytest.approx([0.3 * factor, 0.4 * factor])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"camera_model": "OPENCV_FISHEYE"}, "OPENCV_FISHEYE"),
        ({"is_fisheye": True}, "is_fisheye"),
        ({"equirectangular": True}, "equirectangular"),
        ({"orthographic": True}, "orthographic"),
        ({"ftheta_p0": 0, "ftheta_p1": 0.002}, "ftheta"),
        ({"fl_x": None, "fl_y": None}, "no focal length"),
        ({"w": 96}, "intrinsics are for 96x48"),
    ],
)
def test_nerfstudio_refusals(plain, frames, keys, message):
    with pytest.raises(UserError, match=message):
        read(write_transforms(plain / "transforms.json", frames, **keys))


def test_instant_ngps_degrees_come_before_its_radians(plain, frames):
    keys = {"fl_x": None, "fl_y": None, "x_fov": 90, "camera_angle_x": 0.5}
    frame = read(write_transforms(plain / "transforms.json", frames, **keys))[0].frames[0]
    assert frame.intrinsics.diagonal()[:2] == pytest.approx([frame.size[1] / 2] * 2)


def test_nerfstudio_split_lists(plain, frames):
    lists = {"train_filenames": names(frames[1:11]), "val_filenames": names(frames[:2])}
    file = write_transforms(plain / "transforms.json", frames, **lists, test_filenames=names(frames[:2]))
    (train,), (val,), how = hold_out(read(file))
    assert how == "the data's own split"
    assert_same(val.frames, frames[:2])
    assert_same([frame for frame in train.frames if frame.listed], frames[2:11])
    write_transforms(file, frames, train_filenames=names(frames), val_filenames=names(frames))
    assert [(scene.split, len(scene.frames)) for scene in read(file)] == [(None, 12)]


@pytest.mark.parametrize("white", [1, 255])
def test_nerfstudio_masks_take_labels_away(plain, frames, white):
    mask = np.full(SIZE, white, np.uint8)
    mask[:, :20] = 0
    write_image(plain / "mask.png", mask)
    record = json.loads(write_transforms(plain / "transforms.json", frames).read_text())
    record["frames"][-1]["mask_path"] = "mask.png"
    write(plain / "transforms.json", json.dumps(record))
    masked, *others = read(plain / "transforms.json")[0].frames
    assert np.array_equal(load_depth(masked, SIZE), load_depth(frames[0], SIZE) * (mask > 0))
    assert_same(others, frames[1:])


def test_depth_from_structure_from_motion_is_not_metric(plain, frames):
    file = write_transforms(plain / "transforms.json", frames, applied_transform=np.eye(4)[:3].tolist())
    assert (read(file)[0].metric, read(file, pose_scale=2)[0].metric) == (False, True)


def test_nerfstudio_takes_the_points_of_its_colmap_model(frames, tmp_path):
    model = tmp_path / "colmap" / "sparse" / "0"
    write_model(model, frames, tmp_path / "images")
    world = rigid(from_euler(1, 2, 3), [4, 5, 6])
    write_transforms(tmp_path / "transforms.json", frames, labelled=False, world=world, scale=3)
    for path, depth in ((tmp_path, 7.5), (tmp_path / "colmap", 2.5), (model, 2.5)):
        (scene,) = read(path)
        assert [load_depth(frame, SIZE)[10, 40] for frame in scene.frames] == pytest.approx([depth] * 12)
        assert scene.sparse and not scene.metric
    for frame in frames:
        copy(frame.depth.path, tmp_path / "depth" / frame.image.name)
    write_transforms(tmp_path / "transforms.json", frames, world=world, scale=3)
    (scene,) = read(tmp_path)
    assert (scene.labels, scene.sparse) == ("depth maps", False)
    assert point_depths(scene) == pytest.approx([7.5] * 12)
    frames[3].world_from_camera = frames[9].world_from_camera
    write_transforms(tmp_path / "transforms.json", frames, labelled=False)
    (scene,) = read(tmp_path)
    assert not any(frame.depth for frame in scene.frames)
    assert "is not the source of these poses" in scene.notes[0]


def test_the_blender_layout(frames, tmp_path):
    parts = {"train": frames[:8], "val": frames[8:10], "test": frames[10:]}
    for split, part in parts.items():
        record = {"camera_angle_x": 2 * np.arctan(32 / part[0].intrinsics[0, 0]), "frames": []}
        for i, frame in enumerate(part):
            copy(frame.image, tmp_path / split / f"r_{i}.png")
            matrix = frame.world_from_camera * [1, -1, -1, 1]
            record["frames"].append({"file_path": f"./{split}/r_{i}", "transform_matrix": matrix.tolist()})
        write(tmp_path / f"transforms_{split}.json", json.dumps(record))
    found = {scene.split: scene.frames for scene in read(tmp_path)}
    for split, part in parts.items():
        assert_same(found[split], part, depth=False)
    assert_same(read(tmp_path / "transforms_val.json")[0].frames, parts["val"], depth=False)


def change_frames(file, change):
    record = json.loads(file.read_text())
    record["frames"] = change(record["frames"])
    file.write_text(json.dumps(record))
    return file


def test_colmap_models_under_other_names_and_broken_ones(frames, tmp_path):
    for name, part in (("a", frames[:3]), ("merged", frames)):
        write_model(tmp_path / "sparse" / name, part, tmp_path / "images")
    assert [len(scene.frames) for scene in read(tmp_path)] == [3, 12]
    write_model(tmp_path / "sparse" / "0", frames[:2], tmp_path / "images")
    write(tmp_path / "sparse" / "1" / "cameras.bin", "")
    (scene,) = read(tmp_path)
    assert_same(scene.frames, frames, depth=False)
    assert f"{tmp_path / 'sparse' / '1'} is incomplete" in scene.notes[-1]


def test_a_frames_own_angle_replaces_the_files_focal_lengths(plain, frames):
    file = write_transforms(plain / "transforms.json", frames)
    change_frames(file, lambda entries: [*entries[:-1], entries[-1] | {"camera_angle_x": np.pi / 2}])
    first, *others = read(file)[0].frames
    assert np.diag(first.intrinsics) == pytest.approx([32, 32, 1])
    assert_same(others, frames[1:])


def test_instant_ngp_depth_needs_its_unit(plain, frames):
    def write_ngp(**keys):
        file = write_transforms(plain / "transforms.json", frames, **keys)
        file.write_text(file.read_text().replace("depth_file_path", "depth_path"))
        return file

    frame = read(write_ngp(integer_depth_scale=0.004))[0].frames[0]
    assert load_depth(frame, SIZE) == pytest.approx(4 * load_depth(frames[0], SIZE))
    (scene,) = read(write_ngp())
    assert not any(frame.depth for frame in scene.frames)
    assert scene.notes[0].startswith("12 depth_path files are not used")
    assert_same(read(write_ngp(), depth_scale=1000)[0].frames, frames)


def test_instant_ngp_masks_hide_what_is_white(plain, frames):
    mask = np.zeros(SIZE, np.uint8)
    mask[:, :20] = 255
    write_image(plain / "images" / "dynamic_mask_00000.png", mask)
    masked, *others = read(write_transforms(plain / "transforms.json", frames))[0].frames
    assert np.array_equal(load_depth(masked, SIZE), load_depth(frames[0], SIZE) * (mask == 0))
    assert_same(others, frames[1:])


def test_masks_that_are_not_there_are_named(plain, frames):
    (scene,) = read(write_transforms(plain / "transforms.json", frames, mask_path="gone.png"))
    assert_same(scene.frames, frames)
    assert scene.notes == ["12 of the masks that it lists are not there, such as gone.png."]


def test_instant_ngp_takes_its_colmap_points_and_outlives_a_bad_model(frames, tmp_path):
    write_model(tmp_path / "colmap_text", frames, tmp_path / "images")
    write_transforms(tmp_path / "transforms.json", frames, labelled=False, scale=2)
    assert [load_depth(frame, SIZE)[10, 40] for frame in read(tmp_path)[0].frames] == pytest.approx([5] * 12)
    write(tmp_path / "colmap_text" / "cameras.txt", "1 OPENCV_FISHEYE 64 48 50 50 32 24 0 0 0 0")
    (scene,) = read(tmp_path)
    assert [frame.depth for frame in scene.frames] == [None] * 12
    assert "OPENCV_FISHEYE is not supported" in scene.notes[0]


def test_an_image_may_be_listed_twice_but_has_one_pose(frames, tmp_path):
    for frame in frames:
        copy(frame.image, tmp_path / "images" / frame.image.name)
    train = write_transforms(tmp_path / "transforms_train.json", frames, labelled=False)
    change_frames(train, lambda entries: entries + entries[:2])
    test = write_transforms(tmp_path / "transforms_test.json", frames[:3], labelled=False, scale=2)
    with pytest.raises(UserError, match="a second pose"):
        read(tmp_path)
    change_frames(test, lambda entries: [entry | {"file_path": f"test/{i}"} for i, entry in enumerate(entries)])
    (scene,) = read(tmp_path)
    assert_same(scene.frames, frames, depth=False)
    assert scene.notes[0] == "transforms_test.json has no images, and is left out."


def test_a_run_stored_without_the_newer_options_keeps_its_samples(plain, frames, tmp_path):
    options = config_from(ReadOptions, {"pose_scale": 1.0})
    write_image(plain / "mask.png", np.zeros(SIZE, np.uint8))
    file = write_transforms(plain / "transforms.json", frames, val_filenames=names(frames[:2]), mask_path="mask.png")
    (scene,) = read_scenes(file, options)
    assert scene.split is None
    assert_same(scene.frames, frames)

    project = tmp_path / "sets" / "house" / "val"
    write_model(project / "sparse" / "0", frames[:2], project / "images")
    write_model(project / "sparse" / "1", frames[2:], project / "images")
    (then,), (now,) = read_scenes(tmp_path / "sets", options), read(tmp_path / "sets")
    assert [(scene.split, len(scene.frames)) for scene in (then, now)] == [(None, 2), ("val", 10)]
