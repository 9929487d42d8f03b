"""Showing how far a long job outside the training loop has come."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from common import heartbeat
from tasks.vision.scan import LINE_EVERY

log = logging.getLogger("quartet")
T = TypeVar("T")


def progress(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """A bar, or else a line now and then, from whichever rank does the work."""
    said = time.monotonic()
    with tqdm(items, label, total or None, leave=False, disable=None) as bar:
        for done, item in enumerate(bar, start=1):
            heartbeat()
            if bar.disable and (done == 1 or time.monotonic() > said + LINE_EVERY):
                line = f"{label}: {done} of {total or '?'}"
                log.handle(log.makeRecord(log.name, logging.INFO, __file__, 0, line, (), None))
                said = time.monotonic()
            yield item
