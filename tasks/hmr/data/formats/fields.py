"""The values that label files share, however they are written: numbers, ids and lists of keypoints."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from common import Skipped
from tasks.hmr.data.formats.keypoint_order import MIN_CONFIDENCE, ORDERS, Layout, establish_orders
from tasks.hmr.data.records import Person
from tasks.hmr.geometry.joints import COCO, rearrange

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
LAYOUT_OF_LENGTH = {len(order): order for order in reversed(ORDERS.values())}  # the commonest of each length


@contextmanager
def skip_if_malformed(skipped: Skipped, name: object) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        skipped.add(name, f"missing {error}" if isinstance(error, KeyError) else f"malformed: {error}")


def numbers(values: Any, *shape: int) -> np.ndarray:
    """float32 of that shape. JSON's null becomes NaN."""
    return np.array(values, np.float64).astype(np.float32).reshape(shape)


def id_of(value: Any) -> Any:
    """The same for 7, 7.0 and "7". Other ids stay as they are."""
    if isinstance(value, str):
        whole = value.strip().removesuffix(".0")
        return int(whole) if whole.isdecimal() and whole == str(int(whole)) else value.strip()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def is_set(flag: Any) -> bool:
    """Whether a flag is on: true, 1, or either as text."""
    return str(id_of(flag)).lower() in ("1", "true")


def point_rows(values: Any) -> np.ndarray | None:
    """(K, 3) of x, y and visibility or confidence, from a flat or nested list, with or without that third value."""
    if values is None:
        return None
    points = np.array(values, np.float64).astype(np.float32)
    if not points.size:
        return None
    is_pairs = points.shape[-1] == 2 if points.ndim > 1 else points.size == 2 * len(COCO)
    if points.ndim > 1 and points.shape[-1] not in (2, 3, points.size):
        raise ValueError(f"keypoints of {points.shape[-1]} values each")
    points = points.reshape(-1, 2 if is_pairs else 3)
    return np.pad(points, ((0, 0), (0, 1)), constant_values=1) if is_pairs else points


def keypoints_of(values: Any, layout: Sequence[str] | None = None) -> np.ndarray | None:
    """(30, 3) from x, y, visibility or confidence in `layout`, by default the commonest of their number."""
    points = point_rows(values)
    return None if points is None else _in_our_order(points, layout)


def _in_our_order(points: np.ndarray, layout: Sequence[str] | None) -> np.ndarray:
    """(..., 30, 3) from (..., K, 3), which is overwritten."""
    # Detectors put a joint that they did not find at 0, 0, and some still give it a confidence.
    points[..., 2] = (points[..., 2] > MIN_CONFIDENCE) & points[..., :2].any(-1)
    return rearrange(points, layout or LAYOUT_OF_LENGTH.get(points.shape[-2], COCO))


def with_keypoints(
    found: Sequence[tuple[Person, np.ndarray | None]],
    skipped: Skipped,
    named: Layout | None = None,
    forced: Sequence[str] = (),
    attribute: str = "keypoints",
) -> list[Person]:
    """Give each person their points (K, 3), in the order that all of them together show (see `establish_orders`)."""
    labelled = [(person, points) for person, points in found if points is not None and np.count_nonzero(points[:, 2])]
    orders = establish_orders([points for _, points in labelled], skipped.source, named, forced)
    by_count: dict[int, list[tuple[Person, np.ndarray]]] = defaultdict(list)
    for person, points in labelled:
        by_count[len(points)].append((person, points))
    refused = set()
    for count, group in by_count.items():
        try:
            rows = _in_our_order(np.array([points for _, points in group], np.float32), orders.get(count))
        except ValueError as error:  # no order has so many keypoints
            for person, _ in group:
                skipped.add(person.id, f"malformed: {error}")
                refused.add(id(person))
            continue
        for (person, points), row in zip(group, rows, strict=True):
            setattr(person, attribute, row)
            if attribute == "detected":  # some detectors' scores go past 1
                scores = np.nan_to_num(points[:, 2:]).clip(0, 1)
                person.scores = rearrange(scores, orders.get(count) or LAYOUT_OF_LENGTH[count])[:, 0]
    return [person for person, _ in found if id(person) not in refused]
