"""Tests of the data against itself. Inverted poses and wrong units would otherwise train without complaint."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import Skipped, UserError, readable_samples, spread
from tasks.depth.data.dataset import DepthRange, DepthSet
from tasks.depth.data.places import Places, every_frame, has_depth, poses_of
from tasks.depth.data.records import Frame, Scene
from tasks.depth.data.source_views import SourcePicker
from tasks.depth.data.views import Size, intrinsics_at, load_depth, load_image
from tasks.depth.geometry.cameras import invert, shrunk
from tasks.depth.geometry.warping import pixel_rays, warp

log = logging.getLogger("quartet")

LEAST_ANGLE, AMPLE_ANGLE = 0.5, 2.5  # degrees between two views, seen from the scene
# Factors on the translations to try: a fine ladder, and the ratios of common depth units.
SCALES = sorted({*np.geomspace(1 / 16, 16, 17).round(4).tolist(), 1e-3, 1 / 256, 0.01, 0.1, 0.2, 5, 10, 100, 256, 1e3})
SMALL_PIXELS = 12000  # the checks read images at about this size
RANGE_FRAMES, WARP_PAIRS, SWEEP_PAIRS, PARALLAX_FRAMES, READ_SAMPLES = 40, 8, 12, 12, 2000  # how many each looks at
NEAR_MARGIN, FAR_MARGIN = 0.6, 1.25  # factors on the nearest and the farthest labels
DISTINCT = 0.06  # two images that differ by this much in mean colour can tell poses apart
LEAST_OVERLAP = 0.25  # of the labelled pixels
INVERTED_GAIN, SCALE_GAIN = 0.7, 0.75  # a guess must cut the warp error to this share to be believed
HARMLESS_SCALES = (0.6, 1.6)  # within these, the best factor on the translations is no sign of another unit
WARP_NOISE = 0.02  # in mean colour error
OFF_CENTRE = 0.15  # of the image's side; calibrated principal points lie within a few hundredths of the middle
SWEEP_CELL = 8  # pixels
LEAST_MATCHED = 0.1  # of the cells


def _small(frame: Frame) -> Size:
    return shrunk(frame.size, SMALL_PIXELS)


def measure_range(scenes: list[Scene]) -> DepthRange | None:
    """The range that holds the labels, with a margin, from a few dozen frames. None without labels."""
    depths, faults = [np.zeros(0)], []
    for scene, number in spread(Places(scenes, has_depth), RANGE_FRAMES):
        frame = scenes[scene].frames[number]
        try:
            depth = load_depth(frame, _small(frame))
            depths.append(depth[depth > 0])
        except UserError as error:
            faults.append(error)
    values = np.concatenate(depths)
    if not values.size:
        if faults:
            raise faults[0]
        return None
    low, typical, high = np.percentile(values, [0.2, 50, 99.8]).tolist()
    cap = max(scene.protocol.high if scene.protocol else np.inf for scene in scenes)
    far = min(FAR_MARGIN * high, 1.1 * cap)  # little use in sweeping far beyond what a benchmark scores
    return DepthRange(NEAR_MARGIN * low, typical, max(far, 2 * low))


@dataclass
class _Pair:
    """Two frames, read at a small size."""

    reference: Frame
    source: Frame

    def __post_init__(self) -> None:
        size, frames = _small(self.reference), (self.reference, self.source)
        self.images = [torch.from_numpy(load_image(frame, size)).permute(2, 0, 1)[None] / 255 for frame in frames]
        self.cameras = [torch.from_numpy(intrinsics_at(frame, size))[None].float() for frame in frames]
        self.rays = pixel_rays(self.cameras[0], size)
        self.depth = torch.from_numpy(load_depth(self.reference, size))[None, None]
        self.pose = invert(self.source.world_from_camera) @ self.reference.world_from_camera
        self.inverted_pose = self.source.world_from_camera @ invert(self.reference.world_from_camera)

    def warped(self, image: Tensor, depth: Tensor, pose: np.ndarray) -> tuple[Tensor, Tensor]:
        return warp(image, depth, self.rays, self.cameras[1], torch.from_numpy(pose)[None])

    def errors(self, pose: np.ndarray, scales: Sequence[float] = (1.0,)) -> list[float]:
        """Mean colour error after warping with the true depth, for each factor on the translation.

        A pose under which little overlaps gets 1.
        """
        # A longer translation looks like a smaller scene, so one warp serves all the factors.
        seen, visible = self.warped(self.images[1], self.depth / torch.tensor(scales)[:, None, None], pose)
        valid = visible & (self.depth > 0)
        error = (seen - self.images[0][:, :, None]).abs().mean(1).where(valid, 0)
        sums, counts = error[0].sum((1, 2)), valid[0].sum((1, 2))
        return (sums / counts).where(counts > LEAST_OVERLAP * (self.depth > 0).sum(), 1).tolist()


def _pairs(scenes: list[Scene], count: int, labelled: bool) -> Iterator[_Pair]:
    """Pairs of frames that differ enough to tell poses apart. They are found without trusting the poses."""
    scenes = [scene for scene in scenes if len(scene.frames) > 1]
    for number, i in spread(Places(scenes, has_depth if labelled else every_frame), count):
        scene = scenes[number]
        frames, pair = scene.frames, None
        others = [i + step if i + step < len(frames) else i - step for step in (1, 3, 8, 20)]
        if not scene.ordered:  # the angle between two cameras is the same if their poses are inverted
            rotations = poses_of(scene)[:, :3, :3].reshape(-1, 9)
            alike = np.vecdot(rotations, rotations[i])
            others = [j for j in np.argsort(alike)[::-1][:4].tolist() if j != i]
        for j in others:
            try:
                pair = _Pair(frames[i], frames[j]) if j >= 0 else pair
            except UserError:  # counted when the samples are read
                continue
            if pair is not None and float((pair.images[0] - pair.images[1]).abs().mean()) > DISTINCT:
                break
        if pair is not None and (pair.depth.any() or not labelled):
            yield pair


def warp_errors(scenes: list[Scene]) -> dict[str | float, float]:
    """Median colour error under the `given`, `identity` and `inverted` poses, and under each of `SCALES`."""
    rows = []
    for pair in _pairs(scenes, WARP_PAIRS, labelled=True):
        poses = {"given": pair.pose, "identity": np.eye(4), "inverted": pair.inverted_pose}
        row: dict[str | float, float] = {name: pair.errors(pose)[0] for name, pose in poses.items()}
        rows.append(row | dict(zip(SCALES, pair.errors(pair.pose, SCALES), strict=True)))
    if not rows:
        return {}
    return {key: float(np.median([row[key] for row in rows])) for key in rows[0]}


def find_faults(scenes: list[Scene], name: object) -> list[str]:
    """What the images say is wrong with the intrinsics, the poses or the depth units."""
    return _intrinsics_faults(scenes) or _pose_faults(scenes, name)


def _intrinsics_faults(scenes: list[Scene]) -> list[str]:
    """Where no file states the image size, a principal point far from the middle is all that shows a resize."""
    for frame in (scene.frames[0] for scene in scenes):
        height, width = frame.size
        cx, cy = frame.intrinsics[:2, 2]
        shares = np.array([(cx + 0.5) / width, (cy + 0.5) / height])
        found = f"The principal point of {frame.image} is ({cx:.0f}, {cy:.0f}), far from the middle of {width}x{height}"
        if (shares > 0.5 + OFF_CENTRE).all() or (shares < 0.5 - OFF_CENTRE).all():
            return [f"{found}. K seems to be for {2 * cx + 1:.0f}x{2 * cy + 1:.0f} images: scale it to these."]
        if np.abs(shares - 0.5).max() > OFF_CENTRE:
            log.warning(f"{found}. That is right only if K is that of a crop.")
            break
    return []


def _pose_faults(scenes: list[Scene], name: object) -> list[str]:
    errors = warp_errors(scenes)
    if not errors:
        return [f"{name}: the poses look inverted. Add --read.invert_poses."] if _looks_inverted(scenes) else []
    given, identity, inverted = errors["given"], errors["identity"], errors["inverted"]
    log.info(f"{name}: warp error {given:.3f} with the given poses, {identity:.3f} with none, {inverted:.3f} inverted")
    scale = min(SCALES, key=lambda scale: errors[scale])
    if inverted < INVERTED_GAIN * min(given, identity) and inverted < errors[scale]:
        return [
            f"{name}: the poses look inverted (warp error {inverted:.3f}, not {given:.3f}). Add --read.invert_poses."
        ]
    if errors[scale] < SCALE_GAIN * min(given, identity) and not HARMLESS_SCALES[0] < scale < HARMLESS_SCALES[1]:
        return [
            f"{name}: depth and poses are in different units: the images agree when the translations are multiplied by "
            f"about {scale:.3g}. Set --read.depth_scale (stored depth units per metre) or --read.pose_scale."
        ]
    if given == 1:
        log.warning(f"{name}: under these poses neighbouring frames hardly overlap, so they could not be checked.")
    elif given > identity + WARP_NOISE:
        return [f"{name}: the poses align the images worse than no poses. Check their axes and order, K and the units."]
    return []


def _usable(parallax: np.ndarray | np.floating, rotation: np.ndarray) -> np.ndarray:
    """Whether an angle between two views can be trusted. A slight one is lost in the error of a large rotation."""
    turn = np.arccos(((np.trace(rotation, axis1=-2, axis2=-1) - 1) / 2).clip(-1, 1))
    return (parallax > turn / 3) | (parallax > np.radians(AMPLE_ANGLE))


def _parallax(picker: SourcePicker, reference: int) -> float:
    """The widest usable angle between a frame and another that overlaps it, in degrees."""
    others, sees, angles = picker.candidates(reference)
    rotations = picker.relative_poses(reference, others)[:, :3, :3]
    overlapping = sees.mean(1) >= min(0.7, sees.mean(1).max())
    return float(np.degrees(angles[overlapping & _usable(angles, rotations)].max(initial=0)))


def _moves(scene: Scene, typical_depth: float) -> bool:
    """A slight baseline will do if much of the scene has it, and an ample one if some of it does."""
    if len(scene.frames) < 2:
        return False
    picker, angles = SourcePicker(scene, typical_depth), []
    for frame in spread(range(len(scene.frames)), PARALLAX_FRAMES):
        angles.append(_parallax(picker, frame))
        if sum(angle > AMPLE_ANGLE for angle in angles) > 1 + 0.1 * PARALLAX_FRAMES:
            return True  # whatever the others are, the 90th percentile is ample
    return bool(np.percentile(angles, 60) > LEAST_ANGLE or np.percentile(angles, 90) > AMPLE_ANGLE)


def mark_still_scenes(scenes: list[Scene], typical_depth: float) -> None:
    """Warn of scenes in which overlapping frames offer no baseline. They get single-view depth."""
    still = []
    for scene in scenes:
        scene.moves = _moves(scene, typical_depth)
        if not scene.moves:
            still.append(scene.name)
    if still:
        names = ", ".join(still[:5]) + (f" and {len(still) - 5} more" if len(still) > 5 else "")
        log.warning(
            f"The camera does not move, or only rotates, in {names}: with no baseline, it gets single-view depth."
        )


def _sweep(pair: _Pair, pose: np.ndarray) -> tuple[Tensor, Tensor]:
    """A plain plane sweep over all depths that the baseline can resolve: depths [D], costs [D, h, w], NaN if unseen."""
    depths = float(np.linalg.norm(pose[:3, 3])) * torch.logspace(0.2, 2.5, 40)  # 1.6 to 316 baselines
    grey = [image.mean(1, keepdim=True) for image in pair.images]
    reference, source = (x - F.avg_pool2d(x, 7, 1, 3, count_include_pad=False) for x in grey)
    seen, visible = pair.warped(source, depths[None, :, None, None], pose)
    cost = F.avg_pool2d((seen[:, 0] - reference).abs(), SWEEP_CELL, ceil_mode=True)[0]
    return depths, cost.masked_fill(F.avg_pool2d(visible.float(), SWEEP_CELL, ceil_mode=True)[0] < 1, torch.nan)


def _matched(cost: Tensor) -> Tensor:
    """The cells of a sweep that have a clear best depth: cheaper than most, than infinity, and not the nearest."""
    lowest, best = cost.nan_to_num(torch.inf).min(0)
    return (lowest < 0.6 * cost.nanmedian(0).values) & (lowest < 0.7 * cost[-1]) & (best > 0)


def _looks_inverted(scenes: list[Scene]) -> bool:
    """Without labels: whether far more of the images find a match once the poses are inverted."""
    shares = [
        [float(_matched(_sweep(pair, pose)[1]).float().mean()) for pose in (pair.pose, pair.inverted_pose)]
        for pair in _pairs(scenes, WARP_PAIRS, labelled=False)
    ]
    given, inverted = np.mean(shares, 0) if shares else (0, 0)
    return bool(inverted > max(LEAST_MATCHED, 3 * given))


def estimate_depth(scenes: list[Scene]) -> float | None:
    """The scenes' typical depth from images and poses alone. None if there is too little parallax."""
    found, doubted = [], 0
    for pair in _pairs(scenes, SWEEP_PAIRS, labelled=False):
        depths, cost = _sweep(pair, pair.pose)
        if (matched := _matched(cost)).float().mean() > LEAST_MATCHED:
            depth = float(depths[cost.nan_to_num(torch.inf).argmin(0)[matched]].median())
            if _usable(np.linalg.norm(pair.pose[:3, 3]) / depth, pair.pose[:3, :3]):
                found.append(depth)
            else:
                doubted += 1
    return float(np.median(found)) if 2 * len(found) > doubted else None


def read_through(data: DepthSet, name: object) -> list[int]:
    """For `--mode check`: read an even sample of the set, say what was unusable, and give the indices of the rest."""
    skipped = Skipped(name)
    samples = readable_samples(data, spread(range(len(data)), READ_SAMPLES), skipped)
    readable = [sample["index"] for sample in samples]
    skipped.report(len(readable))
    log.info(f"{name}: read {len(readable)} of {len(data)} samples; {data.describe_protocol()}")
    return readable
