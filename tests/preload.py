"""What the fork server of tests/cli.py does once, so that hundreds of jobs need not."""

import gc
import importlib
from contextlib import suppress

import torch
import tyro

SCRIPTS = ("train_depth", "train_polygons", "train_hmr", "train_reconstruction")
IMPORTED_LATE = (
    *("tests.faults", "torch._dynamo", "torch.utils.tensorboard"),
    *("torch.distributed.tensor", "torch.distributed.checkpoint"),
    *("matplotlib.figure", "matplotlib.backends.backend_agg", "matplotlib.backends.backend_pdf"),
    *("PIL.JpegImagePlugin", "rasterio.features", "rasterio.warp", "shapely", "trimesh"),
    *("scipy.ndimage", "scipy.sparse.linalg", "scipy.spatial", "pycocotools.coco", "pycocotools.cocoeval"),
    *("skimage.measure", "skimage.morphology", "skimage.segmentation._watershed"),
    *("transformers.modeling_utils", "transformers.models.auto.modeling_auto"),
)

gc.set_threshold(50_000)
# Failures are passed over, as a test that needs the module will show why it fails.
for name in IMPORTED_LATE:
    with suppress(Exception):
        importlib.import_module(name)
for name in SCRIPTS:
    with suppress(Exception):
        tyro.cli(importlib.import_module(name).Config, args=[])  # tyro keeps the help texts that it has read
if torch.get_num_threads() == 1:  # OpenMP hangs in a fork of a process that has used its threads
    with suppress(Exception):
        from tasks.hmr.data import mocap

        mocap.everyday_poses()
        mocap.varied_poses()
gc.freeze()
