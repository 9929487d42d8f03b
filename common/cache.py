"""Folders that are made once and used by every later run: demo data and precomputed features."""

import fcntl
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger("quartet")


def cached_folder(name: str, write: Callable[[Path], object]) -> Path:
    """The cache folder `name`, filled by `write(empty_folder)` if it is not there yet.

    Any number of processes may call this at once: one writes, the others wait, and none sees half a folder.
    Put all that the content depends on into the name.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quartet"
    folder = Path(os.environ.get("QUARTET_CACHE") or default).absolute() / name
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            log.info(f"Writing {folder} (once)")
            staging = folder.with_name(f".{folder.name}.tmp")
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            write(staging)
            staging.rename(folder)
    return folder
