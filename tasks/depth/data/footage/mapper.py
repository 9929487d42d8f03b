"""Structure from motion with pycolmap: `python mapper.py FOLDER` reads job.json, and writes sparse/0 and result.json.

It is a program of its own, and imports nothing of the project, because pycolmap takes over signals, writes past
Python's streams and ends the process on some faults. Each line that it prints, `label<tab>total`, is a step.
The same images give the same model, with any number of threads.
"""

import json
import os
import sys
import threading
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap

CPU = pycolmap.Device.cpu  # a GPU build would give other features, and take the trainer's memory
FEATURE_SIZE = 1024  # pixels on the longer side; SIFT doubles that
FEATURES, PEAK_THRESHOLD = 3000, 0.004  # the threshold is below COLMAP's, for dim rooms
USUAL_FOCAL = 0.9  # of the longer side, to start from where no tag says; phones have 0.7 to 1
MOST_THREADS = 8  # each holds a pyramid of some hundred MB
NEIGHBOURS = {"video": (1, 2, 3, 5, 8, 13), "photos": (1, 2)}  # places ahead in name order that are matched
LOOKALIKES = {"video": 2, "photos": 12}  # and so many other images, which close loops and join unordered photos
ALL_PAIRS = 25  # up to so many photos, each is matched with each
WORDS, WORD_SAMPLE = 32, 200  # for finding lookalikes: clusters of descriptors, and each image's share in making them
PAIRS_AT_ONCE = 100
ENOUGH_PLACED = 0.9  # of the images; with fewer, the mapper tries again with `LENIENT`
LENIENT = {"init_min_tri_angle": 4.0, "init_min_num_inliers": 40, "init_max_forward_motion": 1.0}
LENIENT |= {"abs_pose_min_num_inliers": 15, "abs_pose_min_inlier_ratio": 0.15}
SETTLED = 1e-4  # an adjustment ends once a step takes less than this share off the squared error
MOST_ERROR, LEAST_ANGLE, LEAST_VIEWS = 2.0, 2.0, 3  # of a point that is kept: pixels at FEATURE_SIZE, degrees, images
LEAST_POINTS = 12  # of an image that counts as placed
RELIEF_IMAGES = 12  # about so many are compared with the farthest image that overlaps them well
CENTRE_VIEWS = 15  # for each camera; fewer cannot tell where its principal point is
CENTRE_GAIN, CENTRE_SHIFT = 0.005, 0.06  # moving it must take this share off the error, within this share of the side
MEDIAN_DEPTH = 2.0  # about that of a room in metres, which suits weights that were trained on one


def step(label: str, total: int) -> None:
    print(f"{label}\t{total}", flush=True)


class Mapper:
    def __init__(self, work: Path) -> None:
        self.work, self.job = work, json.loads((work / "job.json").read_text())
        self.database, self.images = work / "database.db", work / "images"
        self.threads = min(self.job["threads"], MOST_THREADS)
        self.kind = "video" if self.job["video"] else "photos"
        # COLMAP's lists cannot hold every file name, so it is given numbered links.
        self.names: list[str] = self.job["names"]
        self.links = [f"{number:06d}.jpg" for number in range(len(self.names))]
        self.images.mkdir()
        for link, name in zip(self.links, self.names, strict=True):
            (self.images / link).symlink_to(Path(self.job["images"]) / name)

    def add_cameras(self) -> None:
        """Before the features, whose threads would number the images in the order in which they finish."""
        pycolmap.Database.open(self.database).close()
        link_of = dict(zip(self.names, self.links, strict=True))
        for shared in self.job["cameras"]:
            links = [link_of[name] for name in shared["names"]]
            options = pycolmap.ImageReaderOptions(camera_model="SIMPLE_RADIAL", default_focal_length_factor=USUAL_FOCAL)
            if focal := tagged_focal(shared["original"]):
                copy = pycolmap.infer_camera_from_image(self.images / links[0])
                options.camera_params = f"{focal * max(copy.width, copy.height)},{copy.width / 2},{copy.height / 2},0"
            pycolmap.import_images(self.database, self.images, pycolmap.CameraMode.SINGLE, links, options)

    def extract(self) -> None:
        options = pycolmap.FeatureExtractionOptions()
        options.max_image_size, options.num_threads = FEATURE_SIZE, self.threads
        options.sift.max_num_features, options.sift.peak_threshold = FEATURES, PEAK_THRESHOLD
        for start in range(0, len(self.links), 4 * self.threads):
            links = self.links[start : start + 4 * self.threads]
            pycolmap.extract_features(self.database, self.images, links, extraction_options=options, device=CPU)
            for _ in links:
                step("finding features", len(self.links))

    def descriptors(self) -> list[np.ndarray]:
        with pycolmap.Database.open(self.database) as database:
            ids = {image.name: image.image_id for image in database.read_all_images()}
            return [np.array(database.read_descriptors(ids[link]).data).reshape(-1, 128) for link in self.links]

    def match(self, pairs: list[tuple[int, int]]) -> None:
        matching, verifying = pycolmap.FeatureMatchingOptions(), pycolmap.TwoViewGeometryOptions()
        matching.num_threads, verifying.ransac.random_seed = self.threads, 0
        listing = pycolmap.ImportedPairingOptions(match_list_path=self.work / "pairs.txt")
        for start in range(0, len(pairs), PAIRS_AT_ONCE):
            some = pairs[start : start + PAIRS_AT_ONCE]
            listing.match_list_path.write_text("".join(f"{self.links[i]} {self.links[j]}\n" for i, j in some))
            pycolmap.match_image_pairs(self.database, matching, listing, verifying, device=CPU)
            for _ in some:
                step("matching pairs", len(pairs))

    def linked(self) -> int:
        """How many images have matches with another."""
        with pycolmap.Database.open(self.database) as database:
            pairs, _ = database.read_two_view_geometry_num_inliers()
        return len({image for pair in pairs for image in pycolmap.pair_id_to_image_pair(pair)})

    def reconstruct(self, label: str, settings: dict[str, Any]) -> list[pycolmap.Reconstruction]:
        """The models that the images fall into, with their doubtful points and images removed."""
        # With several threads, sums are taken in no fixed order, and a resumed run would find other poses.
        options = pycolmap.IncrementalPipelineOptions(num_threads=1, random_seed=0, min_model_size=3)
        options.image_path = self.images
        # Adjustments on the way are fewer and rougher than COLMAP's own, since `polished` follows.
        options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.4
        options.ba_global_max_refinements, options.ba_local_max_refinements = 2, 1
        options.ba_global_max_num_iterations, options.ba_local_max_num_iterations = 25, 10
        options.ba_global_function_tolerance = options.ba_local_function_tolerance = SETTLED
        options.mapper.mergedict(settings)
        pycolmap.set_random_seed(0)
        models = pycolmap.incremental_mapping(
            self.database,
            self.images,
            self.work / "models",
            options,
            next_image_callback=lambda: step(label, len(self.links)),
        )
        return [cleaned(model) for model in models.values()]

    def run(self) -> dict[str, Any]:
        self.add_cameras()
        self.extract()
        descriptors = self.descriptors()
        self.match(choose_pairs(descriptors, self.kind))
        result = {"placed": 0, "features": np.median([len(found) for found in descriptors]), "linked": self.linked()}
        models = self.reconstruct("placing frames", {})
        if all(model.num_reg_images() < ENOUGH_PLACED * len(self.links) for model in models):
            models += self.reconstruct("placing frames, second try", LENIENT)
        model = max(models, key=lambda model: model.num_reg_images(), default=None)
        if model is None or not model.num_reg_images():
            return result
        model = polished(model)
        normalise(model)
        for image in model.images.values():
            image.name = self.names[self.links.index(image.name)]
        (self.work / "sparse" / "0").mkdir(parents=True)
        model.write(self.work / "sparse" / "0")
        result |= {"placed": model.num_reg_images(), "points": model.num_points3D()}
        return result | {"error": model.compute_mean_reprojection_error(), "relief": relief(model)}


def tagged_focal(photo: str | None) -> float | None:
    """The focal length that a photo's tags give, in lengths of its longer side."""
    if photo is None:
        return None
    try:
        camera = pycolmap.infer_camera_from_image(photo)
    except (ValueError, RuntimeError):  # a format that only Pillow reads
        return None
    return camera.mean_focal_length() / max(camera.width, camera.height) if camera.has_prior_focal_length else None


def choose_pairs(descriptors: list[np.ndarray], kind: str) -> list[tuple[int, int]]:
    """The images to match: a number that grows with the images, and not with their square."""
    count = len(descriptors)
    if kind == "photos" and count <= ALL_PAIRS:
        return list(combinations(range(count), 2))
    pairs = {(i, i + ahead) for ahead in NEIGHBOURS[kind] for i in range(count - ahead)}
    summaries = summarise(descriptors)
    for i, likeness in enumerate(summaries @ summaries.T):
        far = [j for j in np.argsort(-likeness, kind="stable").tolist() if abs(j - i) > max(NEIGHBOURS[kind])]
        pairs |= {(min(i, j), max(i, j)) for j in far[: LOOKALIKES[kind]]}
    return sorted(pairs)


def summarise(descriptors: list[np.ndarray]) -> np.ndarray:
    """A unit vector for each image, which is close to those of images of the same things (VLAD)."""
    rng = np.random.default_rng(0)
    sample = np.concatenate([rng.permutation(found)[:WORD_SAMPLE] for found in descriptors]).astype(np.float32)
    if len(sample) < WORDS:
        return np.zeros((len(descriptors), 1))

    def pulls(values: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each word, the sum of the offsets of the values nearest to it, and their number."""
        members = np.eye(WORDS, dtype=np.float32)[(values @ words.T - np.square(words).sum(1) / 2).argmax(1)]
        counts = members.sum(0)[:, None]
        return members.T @ values - counts * words, counts

    words = rng.permutation(sample)[:WORDS]
    for _ in range(10):
        offsets, counts = pulls(sample, words)
        words = words + offsets / counts.clip(1)
    summaries = np.stack([pulls(found.astype(np.float32), words)[0] for found in descriptors])
    summaries /= np.linalg.norm(summaries, axis=2, keepdims=True) + 1e-9
    return summaries.reshape(len(descriptors), -1) / WORDS**0.5


def cleaned(model: pycolmap.Reconstruction) -> pycolmap.Reconstruction:
    """The points become depth labels, so those with an uncertain depth go, and then the images that are left bare."""
    longest = max(max(camera.width, camera.height) for camera in model.cameras.values())
    observations = pycolmap.ObservationManager(model)
    observations.filter_all_points3D(MOST_ERROR * max(1, longest / FEATURE_SIZE), LEAST_ANGLE)
    observations.filter_points3D_with_short_tracks(LEAST_VIEWS)
    while bare := [i for i in model.reg_image_ids() if model.image(i).num_points3D < LEAST_POINTS]:
        model.deregister_frame(model.image(bare[0]).frame_id)
    model.update_point_3d_errors()
    return model


def relief(model: pycolmap.Reconstruction) -> float:
    """How far points stray from a flat warp between two overlapping images, in lengths of the longer side.

    A camera that only turns has none. COLMAP may still place it, with a wrong focal length and a made-up surface.
    """
    images = sorted(map(model.image, model.reg_image_ids()), key=lambda image: image.name)
    seen = [{point.point3D_id: point.xy for point in image.get_observation_points2D()} for image in images]
    cameras: list[Any] = [image.camera for image in images]
    centres, strays = np.array([image.projection_center() for image in images]), []
    for i in range(0, len(images), max(1, len(images) // RELIEF_IMAGES)):
        shared = {j: sorted(seen[i].keys() & seen[j].keys()) for j in range(len(images)) if j != i}
        least = max(LEAST_POINTS, max(map(len, shared.values()), default=0) / 3)
        overlapping = [j for j in shared if len(shared[j]) >= least]
        if not overlapping:
            continue
        j = overlapping[np.linalg.norm(centres[overlapping] - centres[i], axis=1).argmax()]
        here, there = (cameras[k].cam_from_img(np.array([seen[k][n] for n in shared[j]])) for k in (i, j))
        camera = cameras[j]
        strays.append(off_plane(here, there) * camera.mean_focal_length() / max(camera.width, camera.height))
    return float(np.median(strays)) if strays else 0.0


def off_plane(here: np.ndarray, there: np.ndarray) -> float:
    """The distance within which the best homography carries nine in ten of the points [N, 2] to their matches."""
    here = np.column_stack([here, np.ones(len(here))])
    rows = np.block([[here, 0 * here, -there[:, :1] * here], [0 * here, here, -there[:, 1:] * here]])
    carried = here @ np.linalg.eigh(rows.T @ rows)[1][:, 0].reshape(3, 3).T
    return float(np.percentile(np.linalg.norm(carried[:, :2] / carried[:, 2:] - there, axis=1), 90))


def polished(model: pycolmap.Reconstruction) -> pycolmap.Reconstruction:
    """Adjusted to the points that are left, with the principal point freed if the images clearly tell where it is.

    One that is wrongly held in the middle tilts all depths. A free one drifts on some paths, such as a level circle.
    """
    options = pycolmap.BundleAdjustmentOptions(print_summary=False)
    options.ceres.solver_options.num_threads, options.ceres.solver_options.max_num_iterations = 1, 20
    options.ceres.solver_options.function_tolerance = SETTLED / 10
    pycolmap.bundle_adjustment(model, options)
    model.update_point_3d_errors()
    if model.num_reg_images() < CENTRE_VIEWS * model.num_cameras():
        return model
    freed, options.refine_principal_point = pycolmap.Reconstruction(model), True
    pycolmap.bundle_adjustment(freed, options)
    freed.update_point_3d_errors()
    gain = 1 - freed.compute_mean_reprojection_error() / model.compute_mean_reprojection_error()
    shift = max(
        np.hypot(c.principal_point_x - c.width / 2, c.principal_point_y - c.height / 2) / max(c.width, c.height)
        for c in freed.cameras.values()
    )
    return freed if gain > CENTRE_GAIN and shift < CENTRE_SHIFT else model


def normalise(model: pycolmap.Reconstruction) -> None:
    """Put the origin amid the points, +y up and -z ahead of the first camera, and the median depth at MEDIAN_DEPTH."""
    images = sorted(map(model.image, model.reg_image_ids()), key=lambda image: image.name)
    positions = {number: point.xyz for number, point in model.points3D.items()}
    poses, depths = np.stack([image.cam_from_world().matrix() for image in images]), []
    for image, pose in zip(images, poses, strict=True):
        seen = np.array([positions[point.point3D_id] for point in image.get_observation_points2D()])
        depths.append(seen @ pose[2, :3] + pose[2, 3])
    # People tilt a camera far more than they roll it, so up is square to the cameras' x axes. Their mean up decides
    # what that leaves open.
    rights, mean_up = poses[:, 0, :3], -poses[:, 1, :3].mean(0)
    up = np.linalg.eigh(rights.T @ rights / len(rights) - 0.02 * np.outer(mean_up, mean_up))[1][:, 0]
    up *= np.copysign(1, up @ mean_up)
    right = rights[0] - up * (up @ rights[0])
    right /= np.linalg.norm(right)
    turn = MEDIAN_DEPTH / np.median(np.concatenate(depths)) * np.stack([right, up, np.cross(right, up)])
    centre = np.median(list(positions.values()), axis=0)
    model.transform(pycolmap.Sim3d(np.column_stack([turn, -turn @ centre])))


def leave_with_parent() -> None:
    """The parent never writes to this pipe, so it ends only when the parent does."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=leave_with_parent, daemon=True).start()
    pycolmap.logging.logtostderr = True  # and not into files in the temporary folder
    pycolmap.logging.minloglevel = int(pycolmap.logging.ERROR)
    folder = Path(sys.argv[1])
    (folder / "result.json").write_text(json.dumps(Mapper(folder).run()))
