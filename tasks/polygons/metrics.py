"""Scores of masks, fields and polygons. Vertices are counted once each, with no repeated closing point."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tasks.polygons.batch import Batch
from tasks.polygons.data.dataset import Tile
from tasks.polygons.data.targets import ideal_maps
from tasks.polygons.geometry.frame_field import EDGE, INTERIOR, angle_between, coefficients_at, directions, right_angled
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.segments import Segments, count_vertices, coverage, ranges
from tasks.polygons.geometry.shapes import Shape, encode_rle
from tasks.polygons.geometry.walls import to_segments
from tasks.polygons.predict.polygonize import Buildings

HEADLINE = ("iou", "ap50", "field_error", "vertex_ratio", "ap", "ar", "square_share")
COUNTS = ("overlaps",)  # summed over the tiles, and not divided
IOU_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9)
MAX_STRETCH = 2.0  # in `mta`, a step whose projection is this many times longer or shorter has jumped a corner
LEAST_TURN, SQUARE_WITHIN = 10.0, 5.0  # degrees: a vertex that turns less is no corner; a corner this near 90 is square
LEAST_OVERLAP = 1e-3  # px²: less is rounding

Ratios = dict[str, tuple[float, float]]  # each score as a numerator and a denominator, to be summed over tiles


class TileScores(NamedTuple):
    """Plain data, small enough to gather from all ranks: AP is no sum over tiles."""

    number: int
    ratios: Ratios
    truth: list[dict]  # as COCO masks
    found: list[dict]
    scores: list[float]


def crop_iou(logits: Tensor, batch: Batch) -> Tensor:
    """The interior's IoU in each training crop (B,); 1 where both are empty."""
    found, truth, valid = logits[:, INTERIOR] > 0, batch["interior"] > 0.5, batch["valid"] > 0
    intersection, union = (found & truth & valid).sum((1, 2)), ((found | truth) & valid).sum((1, 2))
    return (intersection + (union == 0)) / union.clamp(min=1)


def score_tile(tile: Tile, maps: np.ndarray, found: Buildings) -> TileScores:
    ratios = score_maps(maps, tile.polygons, tile.valid) | score_polygons(found.polygons, tile.polygons, tile.valid)
    masks = [[encode_rle(polygon, maps.shape[1:]) for polygon in side] for side in (tile.polygons, found.polygons)]
    return TileScores(tile.index, ratios, masks[0], masks[1], found.scores.tolist())


def score_baseline(tile: Tile) -> TileScores:
    """The trivial answer: the whole tile is one building, and every wall runs along an axis."""
    height, width = tile.valid.shape
    zero = np.zeros((height, width), np.float32)
    whole = Buildings(np.array([shapely.box(0, 0, width, height)]), np.ones(1))
    return score_tile(tile, np.stack([zero + 1, zero, *right_angled(zero)]), whole)


def summarise(tiles: Sequence[TileScores], max_detections: int = 0) -> dict[str, float]:
    """A set's scores, less undefined ones. They are the same to the last bit in whatever order the tiles come."""
    tiles = sorted(tiles, key=lambda tile: tile.number)
    sums = {name: np.sum([tile.ratios[name] for tile in tiles], axis=0) for name in tiles[0].ratios}
    scores = {name: float(top / bottom) for name, (top, bottom) in sums.items() if bottom}
    scores |= {name: float(sums[name][0]) for name in COUNTS if name in sums}
    scores |= coco_scores(tiles, max_detections)
    return {name: scores[name] for name in HEADLINE if name in scores} | scores


def summarise_with_baseline(
    pairs: Sequence[tuple[TileScores, TileScores]], max_detections: int = 0
) -> dict[str, float]:
    """From each tile's `score_tile` and `score_baseline`. Of the baseline, only the HEADLINE scores are given."""
    scores = summarise([model for model, _ in pairs], max_detections)
    baseline = summarise([trivial for _, trivial in pairs])
    return scores | {f"baseline/{name}": score for name, score in baseline.items() if name in HEADLINE}


def score_maps(maps: np.ndarray, truth: np.ndarray, valid: np.ndarray) -> Ratios:
    """`iou` pools all pixels. `iou10` to `iou90` are means over tiles, with both maps cut at that level."""
    ideal = ideal_maps(truth, valid.shape)
    ratios = {"iou": _overlap(maps[INTERIOR] > 0.5, ideal[INTERIOR] > 0.5, valid)}
    for level in IOU_LEVELS:
        ratios[f"iou{level * 100:.0f}"] = (_iou(maps[INTERIOR] > level, ideal[INTERIOR] > level, valid), 1)
    ratios["edge_iou"] = _overlap(maps[EDGE] > 0.5, ideal[EDGE] > 0.5, valid)
    p, y = maps[:2, valid].clip(1e-6, 1 - 1e-6), ideal[:2, valid]
    ratios["cross_entropy"] = (-float((y * np.log(p) + (1 - y) * np.log1p(-p)).sum(dtype=float)), y.size)

    rows, cols = np.nonzero((ideal[EDGE] > 0.5) & valid)
    wall, _ = directions(*coefficients_at(ideal, cols + 1j * rows))
    u, v = directions(*coefficients_at(maps, cols + 1j * rows))
    errors = np.minimum(angle_between(u, wall), angle_between(v, wall))
    return ratios | {"field_error": (float(np.degrees(errors).sum(dtype=float)), len(errors))}


def score_polygons(found: np.ndarray, truth: np.ndarray, valid: np.ndarray) -> Ratios:
    masks = [coverage(Segments.of(polygons), valid.shape) > 0.5 for polygons in (found, truth)]
    n, m = count_vertices(found), count_vertices(truth)
    distances, angles = polis(found, truth), max_tangent_angles(found, truth)
    return {
        "polygon_iou": _overlap(masks[0], masks[1], valid),
        "c_iou": (_iou(masks[0], masks[1], valid) * (1 - abs(n - m) / max(n + m, 1)), 1),
        "vertex_ratio": (n, m),
        "polis": (float(distances.mean()), 1) if len(distances) else (0, 0),
        "mta": (float(angles.sum()), len(angles)),
        "square_share": square_corners(found, valid.shape),
        "label_square_share": square_corners(truth, valid.shape),
        "overlaps": (count_overlaps(found), 1),
    }


def square_corners(polygons: np.ndarray, shape: Shape) -> tuple[int, int]:
    """How many corners are square, and how many there are, less those where the border cuts a building."""
    rings = shapely.get_rings(shapely.get_parts(polygons))
    sides = Segments.of(shapely.polygons(rings) if len(rings) else rings)
    spans, previous = sides.end - sides.start, np.arange(len(sides.owner)) - 1
    previous[np.diff(sides.owner, prepend=-1) != 0] = np.flatnonzero(np.diff(sides.owner, append=-1))
    turns = np.abs(np.angle(spans / spans[previous], deg=True))
    x, y = sides.start.real, sides.start.imag
    corners = turns[(turns > LEAST_TURN) & (np.minimum(x, y) >= 1) & (x <= shape[1] - 1) & (y <= shape[0] - 1)]
    return int((np.abs(corners - 90) < SQUARE_WITHIN).sum()), len(corners)


def count_overlaps(polygons: np.ndarray) -> int:
    """The pairs of polygons that share more than a wall."""
    i, j = shapely.STRtree(polygons).query(polygons, "intersects")
    shared = shapely.intersection(polygons[i[i < j]], polygons[j[i < j]])
    return int((shapely.area(shared) > LEAST_OVERLAP).sum())


def polis(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """In pixels, for each true building whose box a prediction's box matches with an IoU over 0.5. Outer rings only."""
    true_boxes, boxes = shapely.envelope(truth), shapely.envelope(found)
    i, j = shapely.STRtree(boxes).query(true_boxes)
    shared = shapely.area(shapely.intersection(true_boxes[i], boxes[j]))
    iou = shared / (shapely.area(true_boxes[i]) + shapely.area(boxes[j]) - shared)
    best_first = np.argsort(-iou, kind="stable")[: int((iou > 0.5).sum())]
    pairs = best_first[np.unique(i[best_first], return_index=True)[1]]
    a, b = (shapely.polygons(shapely.get_exterior_ring(side)) for side in (truth[i[pairs]], found[j[pairs]]))
    return (_vertices_to_outline(a, b) + _vertices_to_outline(b, a)) / 2 if len(pairs) else np.empty(0)


def max_tangent_angles(found: np.ndarray, truth: np.ndarray, spacing: float = 2.0) -> np.ndarray:
    """In degrees, the worst angle between each predicted block's outline and its projection on the true outlines.

    Neighbours are dissolved into blocks first, and blocks that are not mostly inside the truth are left out.
    """
    true_ground, blocks = shapely.union_all(truth), shapely.get_parts(shapely.union_all(found))
    blocks = blocks[shapely.area(shapely.intersection(blocks, true_ground)) > shapely.area(blocks) / 2]
    if len(blocks) == 0:
        return np.empty(0)
    sides = Segments.of(blocks)
    steps = np.maximum(np.rint(np.abs(sides.end - sides.start) / spacing), 1)
    side, number = ranges(np.zeros_like(steps), steps)
    step = ((sides.end - sides.start) / steps)[side]
    start = sides.start[side] + number * step
    tail, head = _project(np.stack([start, start + step]), Segments.of(shapely.get_parts(true_ground)))
    stretch = np.abs((head - tail) / step)
    kept = (stretch > 1 / MAX_STRETCH) & (stretch < MAX_STRETCH)
    worst = np.full(len(blocks), -1.0)
    np.maximum.at(worst, sides.owner[side][kept], np.degrees(angle_between(step, head - tail))[kept])
    return worst[worst >= 0]


def coco_scores(tiles: Sequence[TileScores], max_detections: int = 0) -> dict[str, float]:
    """Mask AP and AR by pycocotools. By default it has no cap on a tile's detections, as a dense one exceeds 100."""
    from pycocotools.cocoeval import COCOeval

    truth = [[(rle, 1.0) for rle in tile.truth] for tile in tiles]
    found = [list(zip(tile.found, tile.scores, strict=True)) for tile in tiles]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_as_coco(truth), _as_coco(found), "segm")
        evaluation.params.maxDets = [max_detections or max(1, *map(len, found))]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][:, :, 0, :, 0]  # (IoU threshold, recall level, size class)
    recall = evaluation.eval["recall"][:, 0, :, 0]
    at_50, at_75 = 0, 5  # the thresholds run from 0.5 in steps of 0.05
    any_size = precision[..., 0]
    tables = {"ap": any_size, "ap50": any_size[at_50], "ap75": any_size[at_75], "ar": recall[:, 0]}
    tables |= {f"ap_{size}": precision[..., i] for i, size in enumerate(("small", "medium", "large"), start=1)}
    return {name: float(table.mean()) for name, table in tables.items() if table.min() >= 0}  # -1: no true building


def _as_coco(images: list[list[tuple[dict, float]]]) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.mask import area

    annotations = [
        {"image_id": image, "segmentation": rle, "area": area(rle), "score": score}
        for image, masks in enumerate(images)
        for rle, score in masks
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image, "height": 0, "width": 0} for image in range(len(images))],
        "categories": [{"id": 1}],
        "annotations": [a | {"id": n, "category_id": 1, "iscrowd": 0} for n, a in enumerate(annotations, start=1)],
    }
    coco.createIndex()
    return coco


def _overlap(a: np.ndarray, b: np.ndarray, valid: np.ndarray) -> tuple[float, float]:
    return int((a & b & valid).sum()), int(((a | b) & valid).sum())


def _iou(a: np.ndarray, b: np.ndarray, valid: np.ndarray) -> float:
    intersection, union = _overlap(a, b, valid)
    return intersection / union if union else 1.0


def _vertices_to_outline(polygons: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The mean distance from each polygon's vertices to the outline of its partner."""
    vertices, _, owner = Segments.of(polygons)
    distances = shapely.distance(shapely.points(vertices.real, vertices.imag), shapely.boundary(others)[owner])
    return np.bincount(owner, distances) / np.bincount(owner)


def _project(points: np.ndarray, sides: Segments) -> np.ndarray:
    """The nearest point on any of the sides, for each complex point."""
    tree = shapely.STRtree(to_segments(np.column_stack([sides.start, sides.end])))
    nearest = tree.nearest(shapely.points(points.real.ravel(), points.imag.ravel())).reshape(points.shape)
    start, span = sides.start[nearest], (sides.end - sides.start)[nearest]
    return start + span * np.clip(((points - start) / span).real, 0, 1)
