"""What squaring does to slanted and round buildings: each one's IoU with it and without, in generated towns.

python -m benchmarks.polygons_odd_shapes [--checkpoint RUN]
"""

import argparse
from pathlib import Path

import numpy as np
import shapely

from tasks.polygons.data.demo import draw_town
from tasks.polygons.data.targets import ideal_maps
from tasks.polygons.geometry.shapes import clip
from tasks.polygons.predict.polygonize import PolygonizeConfig, polygonize
from tasks.polygons.predict.predictor import Predictor

SIDE = 256  # px
ALLOWED_LOSS = 0.02


def ious_without_and_with_squaring(seeds: range, predictor: Predictor | None = None) -> np.ndarray:
    """(2, buildings), of those that the frame does not cut. With no predictor, maps are drawn from the truth."""
    frame, ious = (0, 0, SIDE, SIDE), []
    for seed in seeds:
        image, buildings = draw_town(np.random.default_rng(seed), SIDE, odd=True)
        whole = buildings[shapely.within(buildings, shapely.box(*frame))][:, None]
        maps, rows = ideal_maps(clip(buildings, frame), (SIDE, SIDE)), []
        for cfg in (PolygonizeConfig("asm"), PolygonizeConfig("square")):
            if predictor:
                predictor.config.polygonize = cfg
            found = (predictor(image) if predictor else polygonize(maps, cfg)).polygons
            shared = shapely.area(shapely.intersection(whole, found))
            rows.append((shared / (shapely.area(whole) + shapely.area(found) - shared)).max(axis=1, initial=0))
        ious.append(rows)
    return np.concatenate(ious, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="a model for the maps; default: draw them from the truth")
    parser.add_argument("--towns", type=int, default=20)
    args = parser.parse_args()

    predictor = Predictor.load(args.checkpoint) if args.checkpoint else None
    without, squared = ious_without_and_with_squaring(range(1000, 1000 + args.towns), predictor)
    loss = without - squared
    print(f"{len(loss)} buildings. Mean IoU: {without.mean():.3f} with asm, {squared.mean():.3f} with square.")
    print(f"{(loss > ALLOWED_LOSS).sum()} lose more than {ALLOWED_LOSS}, and {(loss < -ALLOWED_LOSS).sum()} gain more.")
    print(f"The largest loss is {loss.max():.3f}.")


if __name__ == "__main__":
    main()
