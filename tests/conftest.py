import gc
import os
from pathlib import Path

import pytest

# Set before torch loads. One thread keeps parallel tests from fighting over the cores.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # where a test does use more, threads that spin would take seconds a step
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("QUARTET_TEST_GPUS", "")
if Path("/sys/class/net/lo").exists():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
gc.set_threshold(50_000)  # by default, the collector goes through torch's many objects again and again


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests leave the user's cache alone. Parallel test processes share one."""
    base = tmp_path_factory.getbasetemp()
    os.environ["QUARTET_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(scope="session")
def samples():
    """The folder of real sample data, with depth/, polygons/, hmr/ and reconstruction/ in it."""
    if not os.environ.get("QUARTET_SAMPLES"):
        pytest.skip("QUARTET_SAMPLES is not set")
    return Path(os.environ["QUARTET_SAMPLES"]).resolve()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share a trained run in one process: those of a module, or of a module and a script."""
    for item in items:
        script = getattr(item, "callspec", None) and item.callspec.params.get("script")
        item.add_marker(pytest.mark.xdist_group(f"{item.module.__name__}.{script or 'all'}"))
    # The groups of a script take minutes each. They go first, so that no process is left to finish one alone.
    items.sort(key=lambda item: "script" not in item.fixturenames)
