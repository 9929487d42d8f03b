"""Telling footage by its content, without reading all of it."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from common import spread

BLOCK = 1 << 16  # bytes


def sampled_digest(files: Sequence[Path], blocks: int) -> str:
    """Of the files' names, sizes and a sample of their bytes, so it stays the same when they move.

    It takes so many `blocks` at each end of a file, where tags lie, and as many between.
    """
    digest = hashlib.sha256()
    for path in files:
        digest.update(os.fsencode(path.name))
        with suppress(OSError), path.open("rb") as file:  # an unreadable file is named when it is decoded
            size = file.seek(0, os.SEEK_END)
            digest.update(str(size).encode())
            starts = range(0, size, BLOCK)
            for start in sorted({*starts[:blocks], *spread(starts, blocks), *starts[-blocks:]}):
                file.seek(start)
                digest.update(file.read(BLOCK))
    return digest.hexdigest()
