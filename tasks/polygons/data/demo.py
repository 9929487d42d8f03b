"""Generated towns, saved as a mapper would have them: GeoTIFFs and one GeoJSON file per split."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from common import cached_folder, write_json
from tasks.polygons.data.formats.rasters import open_raster
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.segments import Segments, coverage

PIXEL_SIZE = 0.3  # m
CRS, ORIGIN = "EPSG:32631", (200_000, 100_000)  # UTM, out at sea in the Gulf of Guinea
LOT, STREET = 56, 10  # px
ROOFS = [
    (0.66, 0.3, 0.22),
    (0.75, 0.45, 0.3),
    (0.72, 0.72, 0.7),
    (0.5, 0.52, 0.56),
    (0.25, 0.42, 0.68),
    (0.85, 0.8, 0.7),
]
GRASS, EARTH, ASPHALT = (0.3, 0.42, 0.22), (0.55, 0.48, 0.36), (0.38, 0.38, 0.4)
LEAVES, SHADE = (0.16, 0.33, 0.14), (0.05, 0.06, 0.1)
GROUND_PER_TREE = 1500  # px²


def demo_folder() -> Path:
    def write(folder: Path) -> None:
        write_towns(folder / "train", range(24))
        write_towns(folder / "val", range(24, 30))

    return cached_folder("polygons-demo-1", write)


def write_towns(folder: Path, seeds: range, size: int = 256, odd: bool = False) -> None:
    """`images/town_<seed>.tif` and `labels.geojson`. Each seed has its own patch of ground."""
    features = []
    for seed in seeds:
        image, buildings = draw_town(np.random.default_rng(seed), size, odd)
        path = folder / "images" / f"town_{seed}.tif"
        write_geotiff(path, image, west=ORIGIN[0] + seed * (size + 4 * LOT) * PIXEL_SIZE)
        for polygon in shapely.orient_polygons(shapely.transform(buildings, open_raster(path).to_lon_lat)):
            features.append({"type": "Feature", "properties": {}, "geometry": shapely.geometry.mapping(polygon)})
    write_json(folder / "labels.geojson", {"type": "FeatureCollection", "features": features})


def write_geotiff(path: Path, image: np.ndarray, west: float = ORIGIN[0], **profile: object) -> None:
    """Save pixels (bands, H, W) on the demo's ground, unless `profile` has another `crs` and `transform`."""
    import rasterio

    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = image.shape
    profile = {"crs": CRS, "transform": rasterio.Affine(PIXEL_SIZE, 0, west, 0, -PIXEL_SIZE, ORIGIN[1]), **profile}
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=image.dtype, **profile) as dataset:
        dataset.write(image)


def draw_town(rng: np.random.Generator, size: int, odd: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """An aerial view (3, size, size) in uint8 of a turned grid of streets, and its buildings, uncut.

    With `odd`, the buildings are slanted or round. Otherwise all their corners are square.
    """
    from shapely import affinity

    angle, origin = rng.uniform(0, 90), size / 2 + rng.uniform(-LOT / 2, LOT / 2, 2)
    reach, frame = size // LOT, shapely.box(0, 0, size, size)

    def place(shape: "shapely.Polygon", x: float, y: float) -> "shapely.Polygon":
        return affinity.translate(affinity.rotate(affinity.translate(shape, x, y), angle, origin=(0, 0)), *origin)

    grass, earth = np.array([GRASS, EARTH]) * rng.uniform(0.85, 1.15, (2, 3))
    image = grass + (earth - grass) * _noise(rng, size, 48)[..., None]
    pitch, buildings = LOT + STREET, []
    for row in range(-reach, reach + 1):
        street = shapely.box(-size, -STREET / 2, size, STREET / 2)
        _paint(image, place(street, 0, (row + 0.5) * pitch), ASPHALT)
        for col in range(-reach, reach + 1):
            if place(shapely.Point(0, 0), col * pitch, row * pitch).distance(frame) > LOT:
                continue
            car = place(shapely.box(0, -2.5, 11, 2.5), (col + rng.random()) * pitch, (row + 0.5) * pitch)
            _paint(image, car, rng.random(3))
            buildings += [place(shape, col * pitch, row * pitch) for shape in (_odd_lot if odd else _lot)(rng)]

    sun = np.exp(2j * np.pi * rng.random())
    built = shapely.STRtree(buildings)
    for x, y, radius in rng.uniform((0, 0, 3), (size, size, 8), (size * size // GROUND_PER_TREE, 3)):
        if len(built.query(tree := shapely.Point(x, y).buffer(radius, 4), "intersects")) == 0:
            _paint(image, affinity.translate(tree, 3 * sun.real, 3 * sun.imag), SHADE, opacity=0.5)
            _paint(image, tree, np.multiply(LEAVES, rng.uniform(0.8, 1.4)))
    for building in buildings:
        shift = sun * rng.uniform(2, 6)
        shadow = building | affinity.translate(building, shift.real, shift.imag)
        _paint(image, shadow, SHADE, opacity=0.55)
    for building in buildings:
        _paint_roof(image, building, rng)

    image *= 0.85 + 0.3 * _noise(rng, size, 6)[..., None]
    image += rng.normal(0, 0.015, image.shape)
    visible = np.array([building for building in buildings if building.intersects(frame)], object)
    return (image.transpose(2, 0, 1) * 255).clip(1, 255).astype(np.uint8), visible


def _lot(rng: np.random.Generator) -> list["shapely.Polygon"]:
    """The buildings of one lot, around (0, 0)."""
    from shapely import affinity

    kind = rng.choice(["empty", "turned", "L", "terrace", "courtyard"], p=[0.1, 0.2, 0.2, 0.35, 0.15])
    x, y = rng.uniform(0.32, 0.48, 2) * LOT
    if kind == "turned":
        return [affinity.rotate(shapely.box(-0.8 * x, -0.55 * y, 0.8 * x, 0.55 * y), rng.uniform(0, 180))]
    if kind == "L":
        cut = shapely.box(*rng.uniform(-4, 4, 2), LOT, LOT)
        return [affinity.rotate(shapely.box(-x, -y, x, y) - cut, 90 * rng.integers(4), origin=(0, 0))]
    if kind == "courtyard":
        return [shapely.box(-x, -y, x, y) - shapely.box(11 - x, 11 - y, x - 11, y - 11)]
    if kind == "terrace":
        walls = np.linspace(-0.55 * LOT, 0.55 * LOT, rng.integers(3, 6))
        return [shapely.box(a, -y + rng.choice([0, 0, 10]), b, y) for a, b in pairwise(walls)]
    return []


def _odd_lot(rng: np.random.Generator) -> list["shapely.Polygon"]:
    """Buildings around (0, 0) that squaring must leave as they are."""
    from shapely import affinity

    kind = rng.choice(["round", "oval", "apse", "regular", "leaning", "tapering", "cut corner", "terrace"])
    x, y = rng.uniform(0.16, 0.36, 2) * LOT
    slant = rng.choice([-1, 1]) * rng.uniform(6, 30)  # degrees
    house, disc = shapely.box(-x, -y, x, y), shapely.Point(0, 0).buffer(x, 8)
    if kind == "round":
        return [disc]
    if kind == "oval":
        return [affinity.scale(disc, 1.2, y / x)]
    if kind == "apse":
        return [disc | shapely.box(-x, 0, x, y)]
    if kind == "regular":
        corners = 1.2 * x * np.exp(2j * np.pi * np.linspace(0, 1, rng.choice([3, 5, 6, 8]), endpoint=False))
        return [shapely.Polygon(np.column_stack([corners.real, corners.imag]))]
    if kind == "leaning":
        return [affinity.skew(house, slant)]
    if kind == "tapering":
        return [shapely.Polygon([(-x, -y), (x, -y), (x * (1 - abs(slant) / 30), y), (-x, y)])]
    if kind == "cut corner":
        return [shapely.Polygon([(-x, -y), (x, -y), (x, 0), (0, y), (-x, y)])]
    walls = np.linspace(-0.36 * LOT, 0.36 * LOT, 4)
    return [affinity.skew(shapely.box(a, -y, b, y), slant, origin=(0, 0)) for a, b in pairwise(walls)]


def _paint_roof(image: np.ndarray, building: "shapely.Polygon", rng: np.random.Generator) -> None:
    from shapely import affinity

    colour = np.multiply(ROOFS[rng.integers(len(ROOFS))], rng.uniform(0.85, 1.15))
    roof = building.buffer(-1, join_style="mitre")
    _paint(image, building, 0.7 * colour)  # the gutter
    _paint(image, roof, colour)
    chimney = affinity.translate(building.centroid, *rng.uniform(-8, 8, 2)).buffer(2, cap_style="square")
    _paint(image, chimney & roof, rng.uniform(0.5, 1.3) * colour)


def _paint(image: np.ndarray, shape: "shapely.Geometry", colour: object, opacity: float = 1.0) -> None:
    if shape.is_empty:
        return
    left, top, right, bottom = np.add(shape.bounds, (0, 0, 1, 1)).clip(0, len(image)).astype(int)
    patch = image[top:bottom, left:right]
    sides, corner = Segments.of(np.array([shape])), complex(left, top)
    alpha = opacity * coverage(Segments(sides.start - corner, sides.end - corner, sides.owner), patch.shape[:2])
    patch += alpha[..., None] * (np.asarray(colour) - patch)


def _noise(rng: np.random.Generator, size: int, grain: int) -> np.ndarray:
    """Smooth noise in 0..1 with blobs about `grain` pixels wide."""
    coarse = rng.random((size // grain + 2,) * 2, np.float32)
    return np.asarray(Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC)).clip(0, 1)
