"""Run a task's "From Python" snippet as the manual has it, and hold its result against --mode predict.

benchmarks/install.py runs this file with the Python of an installed wheel. It uses a small model that the tests keep.
"""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
INPUTS = {  # the snippet's path, and what stands for it
    "depth": ("my_input", "val"),
    "polygons": ("my_input.tif", "val/images/town_3.tif"),
    "hmr": ("my_input.jpg", "photos/000000000000.jpg"),
    "reconstruction": ("my_input", "val/c0"),
}


def both_answers(task: str, result: Any, folder: Path) -> tuple[Any, Any]:
    """The same numbers from the predictor's result and from the files of --mode predict."""
    if task == "depth":
        return result.depth, [np.load(path) for path in sorted(folder.glob("*.npy"))]
    if task == "polygons":
        return result.scores, [building["score"] for building in json.loads((folder / "predictions.json").read_text())]
    if task == "hmr":
        return result.keypoints, [person["keypoints"] for person in json.loads((folder / "people.json").read_text())]
    return result.masks, [np.array(Image.open(path)) > 0 for path in sorted(folder.glob("*_mask.png"))]


def run_script(task: str, *flags: object) -> None:
    sys.argv[1:] = map(str, flags)
    runpy.run_module(f"train_{task}", run_name="__main__", alter_sys=True)


def main(task: str) -> None:
    """Works in the present folder, which should be empty."""
    stored, (name, source) = ROOT / "tests" / "format_1" / "half_finished" / task, INPUTS[task]
    if task == "polygons":  # the stored model has not learned to find a building yet
        data = ("--data", stored / "data" / "train", "--val_data", stored / "data" / "val", "--eval_every", 0)
        run_script(task, "--continue_from", stored / "run", *data, "--max_steps", 200, "--output_dir", "runs/polygons")
    else:
        shutil.copytree(stored / "finished", Path("runs") / task)
    (shutil.copy if Path(name).suffix else shutil.copytree)(stored / "data" / source, name)
    if task == "hmr":  # the stored photo is noise, in which a detector finds nobody
        Path("my_input.txt").write_text("10 5 20 45")

    names: dict[str, Any] = {}
    page = ROOT / "docs" / ("hmr_predict.md" if task == "hmr" else f"{task}.md")
    exec(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)[0], names)
    run_script(task, "--mode", "predict", "--checkpoint", f"runs/{task}", "--data", name, "--output_dir", "out")

    ours, theirs = (np.array(answer, dtype=float) for answer in both_answers(task, names["result"], Path("out")))
    if not ours.any():
        sys.exit("The prediction is empty, so there is nothing to compare.")
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=0.01)  # the JSON files are rounded


if __name__ == "__main__":
    main(sys.argv[1])
