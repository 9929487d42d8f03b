"""The polygonisers on maps made from true polygons: what each can reach, and what it costs.

python -m benchmarks.polygons_polygonizers [DATA]
"""

import argparse
import time
from pathlib import Path

from tasks.polygons.data.dataset import Tiles
from tasks.polygons.data.demo import demo_folder
from tasks.polygons.data.formats.layouts import find_scenes
from tasks.polygons.data.imagery import Imagery
from tasks.polygons.data.targets import ideal_maps
from tasks.polygons.metrics import score_tile, summarise
from tasks.polygons.predict.polygonize import PolygonizeConfig, polygonize

METHODS = {method: PolygonizeConfig(method) for method in ("skeleton", "square", "asm", "acm", "simple")}
METHODS |= {
    f"paper {method}": PolygonizeConfig(method, tolerance=1.0, fit="published", simplify="published")
    for method in ("asm", "acm")
}
SCORES = ("ap", "ap50", "polygon_iou", "vertex_ratio", "square_share", "polis", "mta")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="labelled images; default: the demo's validation set")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    scenes = find_scenes([args.data or demo_folder() / "val"])
    source = Tiles(scenes, Imagery.measure([scene.raster for scene in scenes]), size=768)
    tiles = [source.sample(index) for index in range(len(source))]
    maps = [ideal_maps(tile.polygons, tile.valid.shape) for tile in tiles]

    # The methods take turns and each keeps its best time, so that a busy moment does not count against one of them.
    found, seconds = {}, dict.fromkeys(METHODS, float("inf"))
    for method, cfg in list(METHODS.items()) * args.repeats:
        start = time.process_time()
        found[method] = [polygonize(tile_maps, cfg) for tile_maps in maps]
        seconds[method] = min(seconds[method], (time.process_time() - start) / len(tiles))

    print(*(f"{title:>12}" for title in ("method", *SCORES, "ms per tile", "x skeleton")))
    for method, buildings in found.items():
        scores = summarise(list(map(score_tile, tiles, maps, buildings)))
        row = [*(scores[name] for name in SCORES), 1000 * seconds[method], seconds[method] / seconds["skeleton"]]
        print(f"{method:>12}", *(f"{value:12.3f}" for value in row))


if __name__ == "__main__":
    main()
