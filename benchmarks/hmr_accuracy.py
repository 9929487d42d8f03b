"""The figures of docs/hmr.md: the quick preset on BVH clips and COCO photos, under each kind of guide.

    python benchmarks/hmr_accuracy.py DATA runs/hmr_accuracy

DATA holds mocap/train, mocap/val and coco/ (annotations, train2017, val2017). Finished runs are not repeated.
"""

import json
import subprocess
import sys
from pathlib import Path

import tyro

SCRIPT = Path(__file__).parents[1] / "train_hmr.py"
METRICS = ("mpjpe", "pa_mpjpe", "mpvpe", "pck10", "pck20")
COLUMNS = ("", "refined/", "finder/", "guide/", "baseline/")
BEFORE_CONTRAST, WITH_CONTRAST = 480, 120  # the quick preset's steps without the contrastive terms, and with them


def run(folder: Path, *flags: object) -> None:
    """Run the script, unless it has left results in `folder` already, and print them."""
    if not (folder / "results.json").exists():
        command = [sys.executable, SCRIPT, "--output_dir", folder, *flags]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    for name, scores in json.loads((folder / "results.json").read_text())["sets"].items():
        for column in COLUMNS:
            if cells := [f"{key} {scores[column + key]:.3f}" for key in METRICS if column + key in scores]:
                print(f"{folder.name:18}{name:10}{column:11}{'  '.join(cells)}")


def main(data: Path, output_dir: Path, /, contrast_weights: tuple[float, ...] = ()) -> None:
    """The network's scores are followed by the refined fit's, the pose finder's, the guide's and the mean pose's.

    Args:
        data: The folder with mocap/ and coco/.
        output_dir: Where the runs go.
        contrast_weights: Also fine-tune once with each of these on both contrastive terms, such as 0 0.01 0.1.
    """
    annotations = data / "coco" / "annotations"
    train = ("--data", data / "mocap/train", annotations / "person_keypoints_train2017.json")
    val = ("--val_data", f"mocap={data / 'mocap/val'}", f"coco={annotations / 'person_keypoints_val2017.json'}")
    occluded = f"occluded={data / 'mocap/val'}:occluded"
    trained = output_dir / "real"
    run(trained, *train, *val, "--save_every", BEFORE_CONTRAST)
    for guide in ("labels", "noisy", "none"):
        run(output_dir / f"guide_{guide}", "--mode", "eval", "--checkpoint", trained, *val, occluded, "--guide", guide)

    first_stage = trained / "checkpoints" / f"step_{BEFORE_CONTRAST:08d}"
    fine_tune = ("--init_from", first_stage, "--max_steps", WITH_CONTRAST, "--learning_rate", 2e-4, "--seed", 1)
    for weight in contrast_weights:
        contrast = ("--contrast_start", 0, "--loss.joint_contrast", weight, "--loss.background_contrast", weight)
        run(output_dir / f"contrast_{weight:g}", *train, *val, occluded, *fine_tune, *contrast)


if __name__ == "__main__":
    tyro.cli(main)
