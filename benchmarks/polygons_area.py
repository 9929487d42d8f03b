"""What half of the labels cost, if --area says which half is mapped.

python -m benchmarks.polygons_area DATA [--runs full half] [OPTIONS OF train_polygons.py]

DATA has train/images, train/labels.geojson in WGS 84, and val/. The `half` run gets all the training images, but only
the buildings of their western half. Both runs are scored on all of val/. The same command again resumes them.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import shapely

from tasks.polygons.data.formats.rasters import open_raster

ROOT = Path(__file__).resolve().parents[1]
SCORES = ("iou", "polygon_iou", "ap50")


def halve(train: Path, folder: Path) -> tuple[Path, Path]:
    """Write the labels of the western half of the ground, and its outline."""
    rasters = [open_raster(path) for path in sorted((train / "images").glob("*.tif"))]
    corners = np.concatenate([raster.to_lon_lat(raster.corners()) for raster in rasters])
    (west, south), (east, north) = corners.min(axis=0), corners.max(axis=0)
    mapped = shapely.box(west, south, (west + east) / 2, north)

    document = json.loads((train / "labels.geojson").read_text())
    kept = [
        feature for feature in document["features"] if mapped.intersects(shapely.geometry.shape(feature["geometry"]))
    ]
    print(f"The western half has {len(kept)} of {len(document['features'])} buildings.", flush=True)
    labels, area = folder / "labels.geojson", folder / "area.geojson"
    folder.mkdir(parents=True, exist_ok=True)
    labels.write_text(json.dumps(document | {"features": kept}))
    area.write_text(shapely.to_geojson(mapped))
    return labels, area


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", nargs="+", choices=("full", "half"), default=("full", "half"), help="which to train")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/polygons_area"))
    args, options = parser.parse_known_args()

    train = args.data / "train"
    labels, area = halve(train, args.output_dir / "west")
    data = {"full": [train], "half": [train / "images", labels, "--area", area]}
    for name in args.runs:
        flags = ["--data", *data[name], "--val_data", args.data / "val", "--output_dir", args.output_dir / name]
        subprocess.run([sys.executable, ROOT / "train_polygons.py", *flags, *options], check=True)

    for name in data:
        if (path := args.output_dir / name / "results.json").exists():
            results = json.loads(path.read_text())
            scores = ", ".join(f"{score} {results['sets']['val'][score]:.3f}" for score in SCORES)
            print(f"{name}, at step {results['step']}: {scores}")


if __name__ == "__main__":
    main()
