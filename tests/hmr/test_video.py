"""From a video to its files. The detector sees coloured boxes, and the network's place is taken by a known motion."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from common import UserError
from tasks.hmr.data.formats.bvh import read_bvh
from tasks.hmr.geometry.body import Body
from tasks.hmr.geometry.joints import SKELETON
from tasks.hmr.predict.export import meshes_of
from tasks.hmr.predict.video import VideoOptions, follow_people
from tasks.hmr.predict.video_export import video_records, write_video
from tasks.vision.rotations import matrix_to_axis_angle
from tasks.vision.video import Video
from tests.glb import Player, validate
from tests.hmr.motions import twirl
from tests.videos import write_video as write_film

RATE = 10
UPRIGHT = np.array([1, -1, -1])


def film(path, times=None, backdrops=(100,) * 24):
    """Red is there throughout but for frames 9 to 14, and blue from frame 6 to 18."""
    images = [np.full((54, 96, 3), grey, np.uint8) for grey in backdrops]
    for frame, image in enumerate(images):
        if not 9 <= frame <= 14:
            image[10:40, 10 + frame : 20 + frame] = (255, 0, 0)
        if 6 <= frame <= 18:
            image[10:40, 70:80] = (0, 0, 255)
    return write_film(path, images, times or [frame / RATE for frame in range(len(images))])


def detect(pixels):
    found = [np.argwhere((pixels[..., channel] > 180) & (pixels[..., 1] < 60))[:, ::-1] for channel in (0, 2)]
    boxes = np.array([[*points.min(0), *np.ptp(points, axis=0)] for points in found if len(points)])
    return boxes, np.ones(len(boxes))


def follow(path, body, asked=None, **options):
    seconds = np.array([frame.time for frame in Video(path)])

    def reconstruct(people):
        frames = [int(person.file_name) for person in people]
        if asked is not None:
            asked.extend(zip([person.id for person in people], frames, strict=True))
        poses = twirl(seconds[frames])
        shifts = poses.pelvis - body.shaped_joints(poses.betas)[:, 0]
        columns = matrix_to_axis_angle(poses.rotations).flatten(1).tolist(), poses.betas.tolist(), shifts.tolist()
        return [{"pose": a, "shape": b, "camera": {"translation": c}} for a, b, c in zip(*columns, strict=True)]

    return follow_people(path, detect, reconstruct, body, VideoOptions(**options))


@pytest.fixture(scope="module", params=["bundled", "smpl"])
def written(request, tmp_path_factory, smpl_folder):
    folder = tmp_path_factory.mktemp("video")
    body = Body() if request.param == "bundled" else Body(smpl_folder / "SMPL_NEUTRAL.npz")
    footage = follow(film(folder / "in.mp4"), body)
    write_video(folder, Path("sub/take.1"), footage, body)
    return folder, list(video_records(footage, body, Path("sub/take.1"))), body


def of_track(records, track):
    return [record for record in records if record["track"] == track]


def test_each_person_has_an_entry_in_every_frame_of_their_track(written):
    _, records, body = written
    red, blue = of_track(records, 0), of_track(records, 1)
    assert [record["frame"] for record in red] == list(range(24)) and len(records) == len(red) + len(blue)
    assert [record["frame"] for record in blue] == list(range(6, 19))
    assert [record["frame"] for record in red if not record["seen"]] == list(range(9, 16))
    truth = twirl(np.arange(6, 19) / RATE)
    joints = (truth.joints(body) + truth.pelvis[:, None]).numpy()
    assert np.abs([record["joints"] for record in blue] - joints).max() < 0.04
    nose = joints[0, 24, :2] / joints[0, 24, 2] * np.hypot(54, 96) + [48, 27]
    assert blue[0]["keypoints"][0] == pytest.approx(nose, abs=0.5)


def test_the_glb_plays_the_entries_and_hides_the_absent(written):
    folder, records, body = written
    player = Player(folder / records[0]["mesh"])
    for record in records[::5]:
        played = player.vertices_at(record["time"])[f"person_{record['track']}"] * UPRIGHT
        distances = np.linalg.norm(played - meshes_of([record], body)[0].numpy(), axis=1)
        assert distances.mean() < (0.001 if body.is_bundled else 0.01)  # SMPL has pose correctives
    sizes = [np.ptp(player.vertices_at(frame / RATE)["person_1"], axis=0).max() for frame in (0, 5, 6, 18, 19, 23)]
    assert [size > 1e-4 for size in sizes] == [False, False, True, True, False, False]


def test_the_khronos_validator_accepts_the_glb(written):
    found = validate(written[0] / written[1][0]["mesh"])
    assert found["hasSkins"] and found["animationCount"] == 1


def play_bvh(path):
    """The frame time, and the joints (T, 24, 3) in metres."""
    hierarchy, motion = path.read_text().split("MOTION\n")
    _, frame_time, *rows = motion.splitlines()
    values, words = np.loadtxt(rows), hierarchy.split()
    angles, joints = iter(values[:, 3:].reshape(len(rows), -1, 3).swapaxes(0, 1)), {}
    stack = [(Rotation.identity(), values[:, :3])]
    for at, word in enumerate(words):
        if word in ("ROOT", "JOINT"):
            turn, place = stack[-1]
            joints[words[at + 1]] = place + turn.apply(np.array(words[at + 4 : at + 7], float))
            stack.append((turn * Rotation.from_euler("ZYX", next(angles), degrees=True), joints[words[at + 1]]))
        elif word == "End":
            stack.append(None)
        elif word == "}":
            stack.pop()
    return float(frame_time.split()[-1]), np.stack([joints[name] for name in SKELETON], 1) / 100


@pytest.mark.parametrize("track", [0, 1])
def test_the_bvh_reads_back_to_the_same_joints(written, track):
    folder, records, body = written
    records = of_track(records, track)
    joints = np.array([record["joints"][:24] for record in records]) * UPRIGHT
    frame_time, played = play_bvh(folder / records[0]["bvh"])
    assert frame_time == pytest.approx(1 / RATE) and np.abs(played - joints).max() < 5e-4

    betas = torch.tensor([record["shape"] for record in records])
    as_training_data = read_bvh(folder / records[0]["bvh"], body.shaped_joints(betas)[0].numpy())
    posed = body.joints(torch.from_numpy(as_training_data), betas)[:, :24].numpy()
    assert np.abs(posed - (joints - joints[:, :1])).max() < 5e-4


def test_the_overlay_has_every_frame_with_the_mesh_on_it(written):
    folder, records, _ = written
    frames = list(Video(folder / "sub/take.1_overlay.mp4"))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(24) / RATE)
    x, y = np.mean(np.array(records[0]["keypoints"])[[5, 6, 11, 12]], 0).astype(int)
    red, _, blue = frames[0].rgb()[y, x].astype(int)
    assert blue > red + 40  # the first track's colour
    assert frames[0].rgb()[2, 90] == pytest.approx([100] * 3, abs=6) and frames[0].rgb()[:27, 96:123].min() < 200


def test_uneven_frames_keep_their_times(tmp_path, bodies):
    body, times = bodies.of(), [0, 0.04, 0.08, 0.12, 0.2, 0.25]
    footage = follow(film(tmp_path / "in.mkv", times, (100,) * 6), body, smoothing=0, depth_smoothing=0)
    write_video(tmp_path, Path("out"), footage, body)
    assert [frame.time for frame in Video(tmp_path / "out_overlay.mp4")] == pytest.approx(times)
    frame_time, played = play_bvh(tmp_path / "out_0.bvh")
    truth = twirl(frame_time * np.arange(6))
    assert frame_time == pytest.approx(0.05)
    assert np.abs(played * UPRIGHT - (truth.joints(body)[:, :24] + truth.pelvis[:, None]).numpy()).max() < 0.01


def test_no_track_goes_over_a_cut(tmp_path, bodies):
    footage = follow(film(tmp_path / "in.mp4", backdrops=(70,) * 5 + (160,) * 4), bodies.of(), detect_rate=0)
    assert [person.frames for person in footage.people] == [range(5), range(5, 9), range(6, 9)]


def test_a_fast_video_costs_no_more_than_a_usual_one(tmp_path, bodies):
    asked, times = [], [frame / 120 for frame in range(6)]
    (person,) = follow(film(tmp_path / "in.mp4", times, (100,) * 6), bodies.of(), asked).people
    assert asked == [(0, 0), (0, 4), (0, 5)] and len(person.poses.seconds) == 6
    root = person.poses.rotations[:, 0]
    assert torch.allclose(root, twirl(np.array(times)).rotations[:, 0], atol=0.02)


def test_one_frame_is_enough_and_nobody_gives_nothing(tmp_path, bodies, messages):
    body = bodies.of()
    write_video(tmp_path, Path("one"), follow(film(tmp_path / "in.mp4", backdrops=(100,)), body), body)
    assert np.ptp(Player(tmp_path / "one.glb").vertices_at(0)["person_0"][:, 1]) > 1.4
    empty = follow(write_film(tmp_path / "empty.mp4", [np.zeros((54, 96, 3), np.uint8)] * 4), body)
    write_video(tmp_path / "out", Path("empty"), empty, body)
    assert not list(video_records(empty, body)) and not (tmp_path / "out").exists() and "Nobody" in messages.text


@pytest.mark.parametrize("option", [{"smoothing": -1}, {"detect_rate": float("nan")}, {"min_size": 40}])
def test_a_bad_option_is_named(option):
    with pytest.raises(UserError, match=f"--video.{next(iter(option))}"):
        VideoOptions(**option).validate()
