"""Buildings and assertions that several test files share."""

import numpy as np
import shapely
from shapely import affinity, box

HOUSE = affinity.rotate(box(20, 25, 70, 55), 25)
COURTYARD = affinity.rotate(box(15, 15, 80, 80) - box(35, 35, 60, 60), 10)
TERRACE = [affinity.rotate(box(15 + 22 * i, 30, 37 + 22 * i, 65), 15, origin=(48, 48)) for i in range(3)]


def array(*polygons):
    return np.array(polygons, object)


def iou(a, b):
    return (a & b).area / (a | b).area


def best_ious(truth, found):
    return np.array([max(iou(polygon, other) for other in found) for polygon in truth])


def assert_clean(polygons):
    """Valid single polygons, none overlapping another."""
    assert shapely.is_valid(polygons).all()
    assert all(polygon.geom_type == "Polygon" for polygon in polygons)
    assert abs(shapely.area(polygons).sum() - shapely.union_all(polygons).area) < 1e-6
