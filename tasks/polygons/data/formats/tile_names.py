"""Web map tiles, georeferenced from their names: `z/x/y.png`, `OAM-x-y-z.png`, `z_x_y.png`, `x5_y7_z19.png`."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from tasks.polygons.data.formats.rasters import Raster

log = logging.getLogger("quartet")

TileScheme = Literal["xyz", "tms", "off"]  # TMS counts rows from the south

EQUATOR = 2 * math.pi * 6_378_137  # metres of Web Mercator
MAX_ZOOM = 24
# Other files have three numbers in their names too. Those of a tile can be told from them if the zoom shows
# buildings and the tile is not at the edge of the map, where its x or y would be small.
SURE_ZOOM, SURE_X, SURE_Y = 15, 0.004, 0.1
PYRAMID_DEPTH = 3  # zoom levels: a tile this much coarser than one inside it is only an overview

DENSITY = r"(?:@\dx)?"  # a tile of twice the pixels is named y@2x.png
THREE_NUMBERS = re.compile(rf"(.*?)(?<!\d)(\d+)[-_. ,]+(\d+)[-_. ,]+(\d+){DENSITY}(\D*)")
LETTERED = re.compile(r"(?<![a-z])([xyz])[-_=]?(\d+)")
ROW = re.compile(rf"(\d+){DENSITY}")


class Address(NamedTuple):
    zoom: int
    x: int
    y: int  # from the north


def place_tiles(rasters: Sequence[Raster], scheme: TileScheme = "xyz") -> list[Raster]:
    """The rasters, with a georeference for those that have none, are square and are named as tiles."""
    unplaced = [raster.path for raster in rasters if raster.transform is None and raster.shape[0] == raster.shape[1]]
    if not (addresses := tile_addresses(unplaced, scheme)):
        return list(rasters)
    from rasterio import Affine
    from rasterio.crs import CRS

    mercator = CRS.from_epsg(3857)

    def placed(raster: Raster) -> Raster:
        zoom, x, y = addresses[raster.path]
        side = EQUATOR / 2**zoom
        step, west, north = side / raster.shape[0], x * side - EQUATOR / 2, EQUATOR / 2 - y * side
        metres = step / math.cosh(2 * math.pi * (north - side / 2) / EQUATOR)  # the cosine of the centre's latitude
        transform = Affine(step, 0, west, 0, -step, north)
        return replace(raster, transform=transform, crs=mercator, pixel_size=(metres, metres))

    result = [placed(raster) if raster.path in addresses else raster for raster in rasters]
    example = next(raster for raster in result if raster.path in addresses)
    longitude, latitude = example.to_lon_lat(example.corners())[0]
    log.info(
        f"{len(addresses)} images are placed as map tiles by their names: {example.path} at latitude {latitude:.4f}, "
        f"longitude {longitude:.4f}. If that is wrong, give --tile_names tms or off."
    )
    return result


def without_covered_tiles(paths: Sequence[Path], scheme: TileScheme = "xyz") -> list[Path]:
    """The files less the coarse levels of a pyramid: tiles that finer ones cover, or that are far coarser."""
    addresses = tile_addresses(paths, scheme)
    levels = defaultdict(set)
    for address in addresses.values():
        levels[address.zoom].add(address)
    hidden: set[Address] = set()
    covered: set[Address] = set()  # at the zoom in hand
    for zoom in range(max(levels, default=0), 0, -1):
        quarters: dict[Address, int] = defaultdict(int)
        for _, x, y in covered | levels[zoom]:
            quarters[Address(zoom - 1, x // 2, y // 2)] += 1
        covered = {parent for parent, count in quarters.items() if count == 4}
        hidden |= covered
        above = {(x, y) for _, x, y in levels[zoom]}
        for up in range(1, zoom + 1):
            above = {(x // 2, y // 2) for x, y in above}
            if up >= PYRAMID_DEPTH:
                hidden |= {Address(zoom - up, x, y) for x, y in above}
    kept = [path for path in paths if addresses.get(path) not in hidden]
    if len(kept) < len(paths):
        log.info(f"{len(paths) - len(kept)} map tiles are not used, as those of a finer zoom show their ground.")
    return kept


def tile_addresses(paths: Sequence[Path], scheme: TileScheme = "xyz") -> dict[Path, Address]:
    """The files that are tiles. Names of one pattern count if one of them is surely a tile's, and all can be."""
    if scheme == "off":
        return {}
    is_tms = cache(lambda root: scheme == "tms" or (root / "tilemapresource.xml").exists())  # gdal2tiles writes it
    patterns: dict[tuple[Path, str], dict[Path, Address]] = defaultdict(dict)
    for path in paths:
        for root, pattern, (zoom, x, y) in _readings(path.absolute()):
            patterns[root, pattern][path] = Address(zoom, x, y)
    found: dict[Path, Address] = {}
    for (root, _), tiles in patterns.items():
        if all(map(_is_possible, tiles.values())) and any(map(_is_sure, tiles.values())):
            for path, (zoom, x, y) in tiles.items():
                found.setdefault(path, Address(zoom, x, 2**zoom - 1 - y if is_tms(root) else y))
    return found


def _readings(path: Path) -> Iterator[tuple[Path, str, tuple[int, int, int]]]:
    """Each way to find (zoom, x, y) in a path, with the folder and the pattern that like names share."""
    folder, stem = path.parent, path.stem.lower()
    if (row := ROW.fullmatch(stem)) and folder.name.isdecimal() and folder.parent.name.isdecimal():
        yield folder.parent.parent, "z/x/y", (int(folder.parent.name), int(folder.name), int(row[1]))
    elif len(named := dict(LETTERED.findall(stem))) == 3:
        yield folder, "lettered", (int(named["z"]), int(named["x"]), int(named["y"]))
    elif match := THREE_NUMBERS.fullmatch(stem):
        first, second, third = map(int, match.group(2, 3, 4))
        yield folder, f"{match[1]}x-y-z", (third, first, second)
        yield folder, f"{match[1]}z-x-y", (first, second, third)


def _is_possible(address: Address) -> bool:
    return address.zoom <= MAX_ZOOM and max(address.x, address.y) < 2**address.zoom


def _is_sure(address: Address) -> bool:
    count = 2**address.zoom
    return address.zoom >= SURE_ZOOM and address.x > SURE_X * count and SURE_Y < address.y / count < 1 - SURE_Y
