"""The files that `--mode predict` writes for each frame and each scene. docs/depth.md lists them."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from tqdm import tqdm

from common import Skipped, UserError, heartbeat, write_json
from tasks.depth.data.dataset import DepthSet
from tasks.depth.data.records import Frame, Scene
from tasks.depth.predict import pictures, surface
from tasks.depth.predict.cloud import VOXELS_PER_DEPTH, PointCloud, local_origin
from tasks.depth.predict.depth_images import MILLIMETRES, depth_scale, write_confidence, write_depth
from tasks.depth.predict.depth_views import ViewSpool, make_view
from tasks.depth.predict.ply import write_ply
from tasks.depth.predict.predictor import FrameResult, Predictor
from tasks.depth.predict.turntable import close_ups, turntable
from tasks.vision.files import output_stems
from tasks.vision.images import write_image

log = logging.getLogger("quartet")

FUSED_PIXELS = 300_000  # of each view, unless the voxels' size is given
LEAST_CONFIRMED = 0.15  # of the depth; with less, the surface is too poor to stand for the scene


@dataclass
class ExportConfig:
    """What --mode predict writes."""

    arrays: bool = True
    """Write each frame's depth as float32, in <stem>.npy."""
    pictures: bool = True
    """Write each frame's picture, <stem>.png."""
    depth_images: bool = True
    """Write each frame's depth as a 16-bit image, depth/<stem>.png."""
    confidence: bool = True
    """Write each frame's confidence as a 16-bit image, confidence/<stem>.png."""
    mesh: bool = True
    """Write each scene's mesh, <scene>_mesh.ply, and its turntable picture."""
    cloud: bool = True
    """Write each scene's point cloud, <scene>.ply."""
    voxel: float | None = None
    """The size of the surface's voxels, in metres or the poses' units. Default: by the scene's depth and pixels."""

    def __post_init__(self) -> None:
        if self.voxel is not None and not 0 < self.voxel < np.inf:
            raise UserError(f"--export.voxel is a length above 0, such as 0.02 for 2 cm, not {self.voxel}.")


DEFAULTS = ExportConfig()


def write_frame(stem: Path, result: FrameResult, options: ExportConfig = DEFAULTS) -> None:
    """Add a file for each frame here."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    if options.pictures:
        write_image(Path(f"{stem}.png"), pictures.sheet([pictures.prediction_tiles(result.batch, result.outputs)]))
    if options.arrays:
        np.save(f"{stem}.npy", result.depth)


def write_predictions(
    predictor: Predictor, scenes: list[Scene], folder: Path, options: ExportConfig = DEFAULTS
) -> None:
    """Predict every frame, and write as it goes. Add a file for each scene here."""
    files, skipped, done = _FrameFiles(scenes, folder, options), Skipped("predict"), 0
    folder.mkdir(parents=True, exist_ok=True)
    for scene, name in zip(scenes, _file_names(scenes, list(files.stems.values())), strict=True):
        data = predictor.prepare(scene)
        origin, scale = local_origin(scene.frames[0].world_from_camera[:3, 3]), depth_scale(data.span, scene.metric)
        frames, overflows = [], 0
        with TemporaryFile(dir=folder) as spool:  # not in /tmp, which may be memory
            views = ViewSpool(spool)
            results = predictor.each_frame(data, skipped)
            for result in tqdm(results, scene.name, len(data), leave=False, disable=None, delay=2):
                heartbeat()
                frame = result.frame
                frames.append(frame)
                overflows += files.write(result, scale)
                if (options.mesh or options.cloud) and surface.is_new(
                    frame.world_from_camera, views, data.span.typical
                ):
                    pixels = np.inf if options.voxel else FUSED_PIXELS
                    views.append(make_view(frame, result.batch, result.outputs, pixels))
            facts = _write_surface(folder / name, data, views, origin, options) if len(views) else {}

        if options.depth_images and not (scene.metric and scale == MILLIMETRES):
            unit = "metre" if scene.metric else "unit of its poses, which are not metric"
            log.info(f"{scene.name}: its 16-bit depth is not in millimetres, but has {scale:g} steps per {unit}.")
        if overflows:
            log.warning(f"{scene.name}: {overflows} depths do not fit 16 bits, and are 0 in {files.depth_folder}.")
        if scene.found_poses and frames:
            _write_cameras(folder / name, frames, origin)
            facts["distortion"] = [frame.distortion for frame in frames]  # K.txt has no place for it
        facts |= {"metric": scene.metric, "depth_scale": scale, "origin": origin}
        stems = [files.stems[frame.image].as_posix() for frame in frames]
        write_json(folder / f"{name}_info.json", facts | {"frames": stems})
        done += len(frames)
    skipped.report(done)
    log.info(f"Predictions for {done} frames: {folder}")


class _FrameFiles:
    """Where each frame's files go. The 16-bit images have folders of their own, as any suffix could be a stem's."""

    def __init__(self, scenes: list[Scene], folder: Path, options: ExportConfig) -> None:
        frames = [frame for scene in scenes for frame in scene.frames]
        images = [frame.image for frame in frames]
        self.folder, self.options = folder, options
        self.stems = dict(zip(images, output_stems(images, folder), strict=True))
        labels = [path for frame in frames for path in (frame.mask, frame.depth and frame.depth.path) if path]
        parents = {path.parent for path in [*images, *labels, *(folder / stem for stem in self.stems.values())]}
        taken = {parent.resolve() for parent in parents}
        self.depth_folder = _unused(folder / "depth", taken)
        self.confidence_folder = _unused(folder / "confidence", taken)

    def write(self, result: FrameResult, scale: float) -> int:
        """Give the number of depths that did not fit 16 bits."""
        stem = self.stems[result.frame.image]
        write_frame(self.folder / stem, result, self.options)
        if self.options.confidence:
            write_confidence(self.confidence_folder / f"{stem}.png", result.confidence)
        if self.options.depth_images:
            return write_depth(self.depth_folder / f"{stem}.png", result.depth, scale)
        return 0


def _unused(folder: Path, taken: set[Path]) -> Path:
    """The folder, with underscores added to its name until none of `taken` lies in it, in any case of letters."""
    while any(f"{other}/".lower().startswith(f"{folder.resolve()}/".lower()) for other in taken):
        folder = folder.with_name(f"{folder.name}_")
    return folder


def _write_surface(
    stem: Path, data: DepthSet, views: ViewSpool, origin: np.ndarray, options: ExportConfig
) -> dict[str, Any]:
    """Write the mesh, its turntable and the cloud, and give the facts of their making."""
    name, share = data.scenes[0].name, None
    with TemporaryFile(dir=stem.parent) as spool:
        kept = views
        if data.scenes[0].moves and len(views) > 1:
            kept = ViewSpool(spool)
            share = surface.keep_confirmed(views, kept)
        mesh, voxel = surface.fuse(kept, origin, options.voxel) or (None, None)

    trusted = share is not None and share >= LEAST_CONFIRMED
    if share is None:
        log.warning(
            f"{name} is seen from one place only, so its depth is a guess that no other view can check, and its "
            "surface will be poor. Move the camera sideways as you film."
        )
    elif not trusted:
        log.warning(
            f"{name}: other views confirm only {share:.0%} of the depth, so most of the mesh is missing, and the cloud "
            "is unchecked. Look at the poses with --mode check, film with more overlap, or train on this scene."
        )
    else:
        log.info(f"{name}: other views confirm {share:.0%} of the depth.")

    ends = ("_mesh.ply", "_turntable.png", "_close_ups.png", ".ply")
    mesh_path, turntable_path, close_path, cloud_path = (Path(f"{stem}{end}") for end in ends)
    if options.mesh and mesh is None:
        log.warning(
            f"{name} has no mesh: its usable depth forms no surface{' at this --export.voxel' * bool(options.voxel)}."
        )
        for earlier in (mesh_path, turntable_path, close_path):  # of another run, which would pass for this one's
            earlier.unlink(missing_ok=True)
    elif options.mesh and mesh is not None:
        write_ply(mesh_path, origin, mesh.vertices, mesh.colours, faces=mesh.faces)
        cameras = np.stack(views.world_from_cameras)
        cameras[:, :3, 3] -= origin
        write_image(turntable_path, turntable(mesh, cameras))
        write_image(close_path, close_ups(mesh, cameras, views[0].intrinsics, views[0].size))
        log.info(f"{name}: {len(mesh.faces)} triangles, from voxels of {voxel:.3g}, in {mesh_path}")

    if options.cloud and trusted and mesh is not None:
        write_ply(cloud_path, origin, mesh.vertices, mesh.colours, mesh.normals())
        log.info(f"{name}: {len(mesh.vertices)} points in {cloud_path}")
    elif options.cloud:
        cloud = PointCloud(options.voxel or data.span.typical / VOXELS_PER_DEPTH, origin)
        for view in surface.each_view(views, "gathering points"):
            cloud.add_view(view)
        log.info(f"{name}: {cloud.write(cloud_path)} unchecked points in {cloud_path}")
    return {"confirmed": share, "voxel": voxel}


def _write_cameras(stem: Path, frames: list[Frame], origin: np.ndarray) -> None:
    """poses.txt and K.txt of the plain layout, in the coordinates of the mesh."""
    poses = np.stack([frame.world_from_camera for frame in frames])
    poses[:, :3, 3] -= origin
    np.savetxt(f"{stem}_poses.txt", poses.reshape(-1, 16), fmt="%.12g")
    cameras = np.stack([frame.intrinsics for frame in frames])
    shared = (cameras == cameras[0]).all()
    np.savetxt(f"{stem}_K.txt", cameras[0] if shared else cameras.reshape(-1, 9), fmt="%.12g")


def _file_names(scenes: list[Scene], stems: list[Path]) -> list[str]:
    """Scenes are told apart by their number if they share a name, or if one's files would replace another file."""
    names = [scene.name.replace("/", "_") for scene in scenes]
    counts, frame_names = Counter(name.lower() for name in names), {str(stem).lower() for stem in stems}
    taken: set[str] = set()
    for number, name in enumerate(names, start=1):
        if counts[name.lower()] > 1:
            name = f"{name}_{number}"
        while {name.lower(), f"{name.lower()}_mesh"} & taken or _picture_names(name) & frame_names:
            name = f"{name}_{number}"
        taken |= {name.lower(), f"{name.lower()}_mesh"}
        names[number - 1] = name
    return names


def _picture_names(scene: str) -> set[str]:
    return {f"{scene.lower()}_turntable", f"{scene.lower()}_close_ups"}
