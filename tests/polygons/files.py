"""Writing small images and label files."""

import json

import numpy as np
import shapely
from PIL import Image
from shapely import box
from shapely.geometry import mapping, shape

from tasks.polygons.data.demo import CRS, ORIGIN, PIXEL_SIZE
from tasks.polygons.data.formats.crs import reproject
from tasks.polygons.geometry.segments import Segments, coverage
from tests.polygons.shapes import HOUSE, array


def painted(*polygons, side=96):
    """(1, side, side): bright buildings on dark ground."""
    return (40 + 200 * coverage(Segments.of(array(*polygons)), (side, side)))[None].astype(np.uint8)


def write_photo(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_labels(path, geometries, properties=None, **members):
    pairs = zip(geometries, properties or [{}] * len(geometries), strict=True)
    features = [{"type": "Feature", "properties": tags, "geometry": geometry} for geometry, tags in pairs]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features, **members}))


def on_the_ground(polygon, crs="OGC:CRS84"):
    """A polygon in the pixels of `write_geotiff`'s default raster, as a GeoJSON geometry."""
    return mapping(shapely.transform(polygon, lambda xy: reproject(xy * (PIXEL_SIZE, -PIXEL_SIZE) + ORIGIN, CRS, crs)))


def write_coco(folder, segmentations, name="annotation.json", **record):
    write_photo(folder / "images/a.png", painted(HOUSE)[0])
    document = {
        "images": [{"id": 7, "file_name": "a.png", "width": 96, "height": 96, **record}],
        "categories": [{"id": 100, "name": "building"}, {"id": 2, "name": "road"}],
        "annotations": [{"image_id": 7, "category_id": 100, "segmentation": s} for s in segmentations],
    }
    document["annotations"].append({"image_id": 7, "category_id": 2, "segmentation": [flat(box(0, 80, 96, 90))]})
    (folder / name).write_text(json.dumps(document))


def flat(polygon):
    return shapely.get_coordinates(polygon).ravel().tolist()


def outlines(scene):
    return scene.labels.near(scene.raster.box)


def areas(scene):
    return sorted(shapely.area(outlines(scene)).round().tolist())


def write_layer(path, polygons, crs=CRS, layer=None, geometry="Polygon", driver=None, encoding=None, **fields):
    """Polygons in the pixels of `write_geotiff`'s default raster as a file of a GIS, with a list for each field."""
    import pyogrio

    path.parent.mkdir(parents=True, exist_ok=True)
    stored = np.array([shape(on_the_ground(polygon, crs)).wkb for polygon in polygons], object)
    columns = [np.array(values, object) for values in fields.values()]
    options = {"layer": layer, "driver": driver, "geometry_type": geometry, "crs": crs, "encoding": encoding}
    pyogrio.raw.write(path, stored, columns, list(fields), **options)
