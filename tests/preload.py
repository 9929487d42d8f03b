"""What the fork server of tests/cli.py imports, once."""

import gc
import importlib
from contextlib import suppress

for name in (
    *("train_depth", "train_polygons", "train_hmr", "train_reconstruction"),
    *("torch._dynamo", "torch.utils.tensorboard", "torch.distributed.tensor", "torch.distributed.checkpoint"),
    *("matplotlib.figure", "matplotlib.backends.backend_agg", "matplotlib.backends.backend_pdf"),
    *("scipy.ndimage", "scipy.spatial", "skimage.measure", "skimage.morphology", "pycocotools.cocoeval"),
):
    with suppress(Exception):  # a test that needs the module will show why it fails
        importlib.import_module(name)
gc.freeze()
