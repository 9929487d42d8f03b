"""What `--mode check` says about a set of scenes."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from common import Skipped, UserError
from tasks.polygons.data.dataset import Crops, Tile, Tiles
from tasks.polygons.data.formats.crs import describe_crs
from tasks.polygons.data.formats.masks import MaskOutlines
from tasks.polygons.data.records import Scene
from tasks.polygons.data.towns import TownLabels
from tasks.polygons.data.unmapped import warn_of_unmapped
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.segments import count_vertices
from tasks.polygons.predict.pictures import crop_sheet, draw_labels
from tasks.vision.images import ImageError, picture_grid

log = logging.getLogger("quartet")

SMALLEST_BUILDING = 10  # px across: below it, a wall has too few pixels to show its direction
LARGEST_BUILDING = 0.7  # of a crop's side
DENSEST_TOWN = 0.75  # share of the ground under roofs


def check_set(name: str, scenes: Sequence[Scene], tiles: Tiles, crop_size: int) -> np.ndarray:
    """Read every pixel and label, log what was found and what looks doubtful, and draw the fullest tiles."""
    kinds = Counter(
        f"{r.shape[1]}x{r.shape[0]}, {r.band_count} x {r.dtype}, {describe_crs(r.crs)}"
        + (f", {np.mean(r.pixel_size):.2g} m" if r.pixel_size else "")
        for r in (scene.raster for scene in scenes)
    )
    log.info(f"{name}: {len(scenes)} images: " + "; ".join(f"{n} of {kind}" for kind, n in kinds.most_common(5)))

    skipped, areas, vertices, pixels, valid = Skipped(name), [], 0, 0, 0
    fullest: list[Tile] = []
    for index in range(len(tiles)):
        try:
            tile = tiles.sample(index)
        except UserError as error:
            skipped.add(error, error.reason if isinstance(error, ImageError) else "unreadable")
            continue
        fullest = sorted([*fullest, tile], key=lambda tile: -len(tile.polygons))[:3]
        areas.append(shapely.area(tile.polygons))
        vertices += count_vertices(tile.polygons)
        pixels, valid = pixels + tile.valid.size, valid + int(tile.valid.sum())
    skipped.report(len(areas))
    area, empty = np.concatenate(areas), sum(len(found) == 0 for found in areas)
    side = np.sqrt(np.median(area)) if len(area) else 0
    built = area.sum() / max(valid, 1)
    log.info(
        f"{name}: {len(area)} buildings on {built:.1%} of the ground, typically {side:.0f} px "
        f"across, with {vertices / max(len(area), 1):.1f} vertices each; {empty} of {len(areas)} tiles have none; "
        f"{1 - valid / pixels:.1%} of the pixels are nodata or not in use"
    )
    doubts = {
        "most tiles have no building. Unlabelled ones would be learnt as background.": empty > len(areas) / 2,
        "buildings are too small for their walls to be learnt. Try a finer --pixel_size.": 0 < side < SMALLEST_BUILDING,
        "buildings are as large as a crop. Raise --pixel_size or --crops.size.": side > LARGEST_BUILDING * crop_size,
        "the labels cover more ground than a town's roofs do. Are they all buildings?": built > DENSEST_TOWN,
        "in a mask, attached buildings come out as one unless they have different ids.": any(map(_has_masks, scenes)),
    }
    for doubt, applies in doubts.items():
        if applies:
            log.warning(f"{name}: {doubt}")
    warn_of_unmapped(tiles.all_windows.ground, name)
    return picture_grid([[draw_labels(tile) for tile in fullest]])


def _has_masks(scene: Scene) -> bool:
    parts = scene.labels.labels if isinstance(scene.labels, TownLabels) else [scene.labels]
    return any(isinstance(labels, MaskOutlines) for labels in parts)


def sample_crops(crops: Crops, seed: int, count: int = 8) -> np.ndarray:
    """A picture of some training crops and their targets."""
    rng = np.random.default_rng(seed)
    samples: list[dict[str, np.ndarray]] = []
    while len(samples) < count:
        with suppress(UserError):  # `check_set` has named the unreadable images, and made sure that most are readable
            samples.append(crops.sample(int(rng.integers(len(crops))), rng))
    return crop_sheet(samples)


survey = check_set  # its released name
