"""The mesh, the cloud and the 16-bit images, from depth maps of scenes whose surfaces are known."""

import json
import tracemalloc
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pytest
import torch
import trimesh

from common import UserError
from tasks.depth.data.dataset import DepthRange, DepthSet, ViewConfig
from tasks.depth.data.formats.plain import read_intrinsics
from tasks.depth.data.records import DepthMap, Frame, Scene
from tasks.depth.data.views import rays
from tasks.depth.geometry.cameras import pinhole, rigid
from tasks.depth.predict import depth_views, volume
from tasks.depth.predict.depth_images import depth_scale, write_depth
from tasks.depth.predict.export import ExportConfig, write_predictions
from tasks.depth.predict.predictor import FrameResult
from tasks.vision.images import read_image, read_values, write_image

SIZE = (80, 60)
CAMERA = pinhole(80, 80, 29.5, 39.5)
RADIUS, FLOOR, FAR = 0.5, 0.9, 12  # a ball hangs at the origin, over a floor at this y, which points down
BALL, GROUND, SKY = (200, 40, 40), (40, 160, 40), (150, 190, 250)
SURFACE_ONLY = ExportConfig(arrays=False, pictures=False, depth_images=False, confidence=False)


def look(centre, target=(0, 0, 0)):
    forward = np.subtract(target, centre) / np.linalg.norm(np.subtract(target, centre))
    right = np.cross((0, 1, 0), forward)
    right /= np.linalg.norm(right)
    return rigid(np.column_stack([right, np.cross(forward, right), forward]), centre)


def orbit(count, degrees=360, heights=(-1.0,)):
    angles = np.radians(np.arange(count) * degrees / count)
    return [look((2 * np.sin(a), heights[i % len(heights)], -2 * np.cos(a))) for i, a in enumerate(angles)]


@dataclass
class Tracer:
    """Stands in for a predictor. It traces the true depth, spoils it, and gives the sky one made-up depth."""

    spoil: object = None
    floor: tuple = (1.2, 1.5)  # half its width and length
    scale: float = 1.0
    shift: tuple = (0, 0, 0)

    def scene(self, poses, name="ball", **facts):
        placed = [rigid(pose[:3, :3], pose[:3, 3] * self.scale + self.shift) for pose in poses]
        frames = [Frame(Path(f"/input/{name}/{i:03d}.png"), CAMERA, pose, size=SIZE) for i, pose in enumerate(placed)]
        return Scene(name, frames, **facts)

    def prepare(self, scene):
        return DepthSet([scene], ViewConfig(), DepthRange(*self.scale * np.array([0.3, 2, FAR])), labelled=False)

    def trace(self, frame):
        centre = (frame.world_from_camera[:3, 3] - self.shift) / self.scale
        directions = np.dstack([rays(CAMERA, SIZE), np.ones(SIZE)]) @ frame.world_from_camera[:3, :3].T
        square, along = (directions**2).sum(-1), -directions @ centre
        with np.errstate(invalid="ignore", divide="ignore"):
            ball = (along - np.sqrt(along**2 - square * (centre @ centre - RADIUS**2))) / square
            floor = (FLOOR - centre[1]) / directions[..., 1]
        x, _, z = np.moveaxis(centre + floor[..., None] * directions, -1, 0)
        hits = [ball > 0, (floor > 0) & (np.abs(x) < self.floor[0]) & (np.abs(z) < self.floor[1])]
        colour = np.select([hit[..., None] for hit in hits], [BALL, GROUND], SKY)
        grain = 20 * (np.indices(SIZE).sum(0) // 3 % 2 - 0.5) * np.any(hits, 0)
        return np.select(hits, [ball, floor], 4).clip(max=FAR), (colour + grain[..., None]) / 255

    def each_frame(self, data, skipped):
        rng = np.random.default_rng(0)
        for frame in data.scenes[0].frames:
            depth, image = self.trace(frame)
            depth = self.scale * (self.spoil(depth, rng) if self.spoil else depth)
            batch = {
                "images": image.transpose(2, 0, 1)[None],
                "intrinsics": CAMERA[None],
                "source_from_reference": rigid(np.eye(3), [0.4 * self.scale, 0, 0])[None],
                "depth_range": np.array([data.span.near, data.span.far]),
            }
            outputs = dict.fromkeys(("fused", "single", "multi"), depth)
            outputs |= dict.fromkeys(("single_confidence", "multi_confidence", "gate"), np.full(SIZE, 0.9))
            tensors = ({key: torch.tensor(x)[None].float() for key, x in part.items()} for part in (batch, outputs))
            yield FrameResult(frame, depth.astype(np.float32), np.full(SIZE, 0.9, np.float32), *tensors)


def surface_of(folder, tracer, poses, options=SURFACE_ONLY, **facts):
    write_predictions(tracer, [tracer.scene(poses, **facts)], folder, options)
    return trimesh.load(folder / "ball_mesh.ply", process=False), json.loads((folder / "ball_info.json").read_text())


def off_ball(points):
    return np.abs(np.linalg.norm(points, axis=1) - RADIUS)


def off_scene(points):
    return np.minimum(off_ball(points), np.abs(points[:, 1] - FLOOR))


def test_a_ball_seen_from_all_sides_is_closed_and_faces_out_and_the_sky_is_left_out(tmp_path):
    mesh, info = surface_of(tmp_path, Tracer(floor=(0, 0)), orbit(24, heights=(-1.6, 0, 1.6)))
    assert off_ball(mesh.vertices).mean() < 0.2 * info["voxel"]
    assert off_ball(mesh.vertices).max() < info["voxel"]
    assert mesh.is_watertight
    assert mesh.is_winding_consistent
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * RADIUS**3, rel=0.03)  # it is negative if the faces look in
    assert np.abs(mesh.visual.vertex_colors[:, :3] - np.array(BALL)).max() <= 10

    cloud = trimesh.load(tmp_path / "ball.ply")
    assert np.array_equal(cloud.vertices, mesh.vertices)
    stored = cloud.metadata["_ply_raw"]["vertex"]["data"]
    normals = np.column_stack([stored[name] for name in ("nx", "ny", "nz")])
    assert (normals * cloud.vertices / RADIUS).sum(1).mean() > 0.98


def test_a_surface_ends_where_the_views_do_and_the_turntable_is_upright(tmp_path):
    mesh, info = surface_of(tmp_path, Tracer(), orbit(8, degrees=40))
    assert off_scene(mesh.vertices).max() < 0.5 * info["voxel"]  # no skirt hangs from the ball's outline
    assert mesh.vertices[off_ball(mesh.vertices) < 0.1, 2].max() < 0.6 * RADIUS  # its back was never seen
    on_floor = np.abs(mesh.triangles_center[:, 1] - FLOOR) < 0.05
    assert np.average(mesh.face_normals[on_floor, 1], weights=mesh.area_faces[on_floor]) < -0.98

    picture = read_image(tmp_path / "ball_turntable.png").astype(int)
    first = picture[: len(picture) // 2, : picture.shape[1] // 4]
    ball, ground = (np.nonzero(np.abs(first - colour).max(-1) < 20)[0] for colour in (BALL, GROUND))
    assert len(ground) > len(ball) > 100  # from below, the floor would be culled
    close_ups = read_image(tmp_path / "ball_close_ups.png").astype(int)
    for tile in np.array_split(close_ups[: len(close_ups) // 2], 4, axis=1):
        assert (np.abs(tile - BALL).max(-1) < 20).mean() > 0.05


def test_noise_outliers_and_fat_edges_do_not_reach_the_mesh(tmp_path):
    def spoil(depth, rng):
        beside = np.roll(depth, rng.integers(-2, 3, 2), (0, 1))
        depth = np.where(beside < 0.8 * depth, beside, depth)
        for top, left in rng.integers(50, size=(3, 2)):
            depth[top : top + 12, left : left + 12] *= rng.choice([0.6, 0.8, 1.3])
        return depth * rng.normal(1, 0.005, SIZE) * rng.normal(1, 0.005)

    poses = orbit(16, degrees=180)
    mesh, info = surface_of(tmp_path, Tracer(spoil), poses)
    assert np.mean(off_scene(mesh.vertices) < info["voxel"]) > 0.99
    assert off_scene(mesh.vertices).max() < 3 * info["voxel"]
    # The outliers leave no holes: each spot of the ball that faces a camera to within 35 degrees is there.
    spots = trimesh.creation.icosphere(3).vertices
    sights = np.array(poses)[:, :3, 2]
    spots = RADIUS * spots[(spots @ -sights.T).max(1) > np.cos(np.radians(35))]
    assert np.linalg.norm(spots[:, None] - mesh.vertices, axis=-1).min(1).max() < 1.5 * info["voxel"]


def test_a_road_is_whole_though_it_is_seen_at_a_grazing_angle(tmp_path):
    mesh, info = surface_of(
        tmp_path, Tracer(floor=(0.6, 99)), [look((0, 0.4, z), (0, 0.4, 99)) for z in np.arange(1, 5, 0.4)]
    )
    x, y, z = mesh.triangles_center.T
    lane = (np.abs(x) < 0.3) & (z > 3) & (z < 6)
    assert mesh.area_faces[lane].sum() == pytest.approx(0.6 * 3, rel=0.1)
    assert np.abs(y - FLOOR).max() < 1.5 * info["voxel"]


def test_units_and_map_coordinates_change_nothing_and_found_cameras_fit_the_mesh(tmp_path):
    poses = orbit(4, degrees=30)
    plain, _ = surface_of(tmp_path / "plain", Tracer(), poses)
    assert not (tmp_path / "plain" / "ball_poses.txt").exists()
    for scale, shift in ((1e-3, (0, 0, 0)), (300, (0, 0, 0)), (1, (5e5, 80, 4e6))):
        mesh, info = surface_of(tmp_path, Tracer(scale=scale, shift=shift), poses, found_poses=True)
        origin = (np.array(info["origin"]) - shift) / scale
        points = mesh.vertices / scale + origin
        assert mesh.area / scale**2 == pytest.approx(plain.area, rel=0.03)
        assert np.median(off_scene(points)) < 0.005
        written = np.loadtxt(tmp_path / "ball_poses.txt").reshape(-1, 4, 4)
        assert written[:, :3, 3] / scale + origin == pytest.approx(np.array(poses)[:, :3, 3], abs=1e-6)
        assert written[:, :3, :3] == pytest.approx(np.array(poses)[:, :3, :3])
        assert read_intrinsics(tmp_path / "ball_K.txt", len(poses))[0] == pytest.approx(CAMERA)


def test_masks_and_the_made_up_corners_of_a_lens_are_left_out(tmp_path):
    tracer = Tracer(floor=(2, 2))
    scene = tracer.scene(orbit(6, degrees=40))
    for frame in scene.frames:
        frame.mask = tmp_path / "masks" / frame.image.name
        write_image(frame.mask, (255 * (tracer.trace(frame)[1][..., 0] < 0.5)).astype(np.uint8))
    write_predictions(tracer, [scene], tmp_path / "out", SURFACE_ONLY)
    assert off_ball(trimesh.load(tmp_path / "out" / "ball.ply").vertices).min() > 0.3

    result = next(tracer.each_frame(tracer.prepare(scene), None))
    for distortion, kept in (((), True), ((0.8,), False)):
        frame = replace(result.frame, mask=None, distortion=distortion)
        view = depth_views.make_view(frame, result.batch, result.outputs, max_pixels=1200)
        assert view.size == (40, 30)
        assert bool(view.depth[-1, 0].isfinite()) == kept
        assert np.median(off_scene(view.world_points(view.usable()))) < 0.002


def test_voxels_are_as_asked_for_and_grow_to_keep_the_budget(tmp_path, monkeypatch, said):
    poses = orbit(6, degrees=40)
    assert surface_of(tmp_path, Tracer(), poses, replace(SURFACE_ONLY, voxel=0.06))[1]["voxel"] == 0.06
    sizes = []
    monkeypatch.setattr(volume, "MAX_BLOCKS", 100)
    monkeypatch.setattr(
        volume.Volume, "add", lambda self, view, add=volume.Volume.add: (sizes.append(len(self.keys)), add(self, view))
    )
    mesh, info = surface_of(tmp_path, Tracer(), poses, replace(SURFACE_ONLY, voxel=1e-9))
    assert 25 < max(sizes) <= 100
    assert np.median(off_scene(mesh.vertices)) < 0.2 * info["voxel"]
    assert "would be too many" in said.text
    with pytest.raises(UserError, match=r"--export\.voxel"):
        ExportConfig(voxel=0)


def test_views_wait_on_disk():
    maps = torch.rand(2, 100, 100)
    view = depth_views.DepthView(*maps, torch.ones(100, 100, 3, dtype=torch.uint8), CAMERA, np.eye(4), 0.1)
    with TemporaryFile() as file:
        tracemalloc.start()
        views = depth_views.ViewSpool(file)
        for number in range(200):
            views.append(replace(view, depth=view.depth + number))
        assert all(torch.equal(views[number].depth, view.depth + number) for number in range(200))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 0.2 * file.seek(0, 2)


@pytest.mark.parametrize(
    ("poses", "spoil", "words"),
    [
        (orbit(1), None, "seen from one place only"),
        (orbit(1) * 4, None, "seen from one place only"),
        (orbit(4, degrees=40), lambda depth, rng: depth * rng.uniform(0.3, 2), "the cloud is unchecked"),
    ],
)
def test_depth_that_cannot_be_checked_still_gives_the_released_files(tmp_path, said, poses, spoil, words):
    tracer = Tracer(spoil)
    write_predictions(tracer, [tracer.scene(poses)], tmp_path)
    assert words in said.text
    assert len(trimesh.load(tmp_path / "ball.ply").vertices) > 1000
    assert len(list(tmp_path.glob("00?.npy"))) == len(list(tmp_path.glob("00?.png"))) == len(poses)


def test_a_scene_without_a_surface_says_so_and_leaves_no_older_mesh(tmp_path, said):
    surface_of(tmp_path, Tracer(), orbit(1))
    tracer = Tracer(lambda depth, rng: depth * np.nan)
    write_predictions(tracer, [tracer.scene(orbit(3))], tmp_path, SURFACE_ONLY)
    assert "has no mesh" in said.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ball.ply", "ball_info.json"]


def test_each_frames_images_hold_its_values_and_no_file_replaces_another(tmp_path):
    tracer = Tracer()
    scenes = [tracer.scene(orbit(2, degrees=10), name) for name in ("a", "a_mesh")]
    images = ["a_turntable.png", "b.png", "Depth/b.png", "Depth/c.png"]
    frames = [frame for scene in scenes for frame in scene.frames]
    for frame, image in zip(frames, images, strict=True):
        frame.image = Path("/input", image)
    frames[0].depth = DepthMap(tmp_path / "confidence" / "b.png", 1000)
    write_predictions(tracer, scenes, tmp_path)
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 4 * len(frames) + 5 * len(scenes)
    for frame, image in zip(frames, images, strict=True):
        assert read_values(tmp_path / "depth_" / image) == pytest.approx(1000 * tracer.trace(frame)[0], abs=0.51)
        assert read_values(tmp_path / "confidence_" / image) / 65535 == pytest.approx(0.9, abs=1e-4)


@pytest.mark.parametrize(
    ("option", "files"),
    [
        ("arrays", {"000.npy"}),
        ("pictures", {"000.png"}),
        ("depth_images", {"depth"}),
        ("confidence", {"confidence"}),
        ("mesh", {"ball_mesh.ply", "ball_turntable.png", "ball_close_ups.png"}),
        ("cloud", {"ball.ply"}),
    ],
)
def test_each_kind_of_file_has_its_switch(tmp_path, option, files):
    options = replace(SURFACE_ONLY, **{"mesh": False, "cloud": False, option: True})
    write_predictions(Tracer(), [Tracer().scene(orbit(1))], tmp_path, options)
    assert {path.name for path in tmp_path.iterdir()} == files | {"ball_info.json"}


def test_sixteen_bits_hold_millimetres_where_they_can_and_never_a_wrong_depth(tmp_path):
    assert depth_scale(DepthRange(0.05, 0.2, 1), metric=True) == depth_scale(DepthRange(1, 2, 65), False) == 1000
    assert depth_scale(DepthRange(2, 15, 80), metric=True) == 100
    assert depth_scale(DepthRange(0.001, 0.002, 0.01), metric=False) == 1e6
    assert write_depth(tmp_path / "a.png", np.array([[1.2344, 65.534, 65.535, 70, np.nan]]), 1000) == 3
    assert read_values(tmp_path / "a.png").tolist() == [[1234, 65534, 0, 0, 0]]
