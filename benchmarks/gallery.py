"""Make the README's picture: train the demos that are not in runs/ yet, and show a piece of each one's output.

python -m benchmarks.gallery
"""

import subprocess
import sys
from pathlib import Path

import tyro
from PIL import Image, ImageDraw, ImageFont

ROOT = Path(__file__).resolve().parent.parent
WIDTH = 900
# Per task: a caption, and the part of its validation picture to show (left, top, right, bottom).
PANELS = {
    "depth": ("depth from posed video", (0, 0, 880, 144)),
    "polygons": ("buildings from aerial images", (0, 0, 2054, 400)),
    "hmr": ("human meshes under occlusion", (0, 0, 1456, 174)),
    "reconstruction": ("articulated animals from video", (0, 0, 1294, 174)),
}


def main(runs: Path = Path("runs"), output: Path = ROOT / "docs" / "gallery.png") -> None:
    panels = []
    for task, (caption, box) in PANELS.items():
        if not (runs / task / "results.json").exists():
            subprocess.run([sys.executable, ROOT / f"train_{task}.py", "--output_dir", runs / task], check=True)
        with Image.open(max((runs / task / "pictures").glob("val_step_*.png"))) as picture:
            part = picture.crop(box).resize(
                (WIDTH, round(WIDTH * (box[3] - box[1]) / (box[2] - box[0]))), Image.Resampling.LANCZOS
            )
        panel = Image.new("RGB", (WIDTH, part.height + 30), "white")
        panel.paste(part, (0, 24))
        ImageDraw.Draw(panel).text((0, 3), f"train_{task}.py: {caption}", "black", ImageFont.load_default(15))
        panels.append(panel)
    sheet = Image.new("RGB", (WIDTH, sum(panel.height for panel in panels)))
    for number, panel in enumerate(panels):
        sheet.paste(panel, (0, sum(above.height for above in panels[:number])))
    sheet.save(output, optimize=True)
    print(f"Wrote {output}")


if __name__ == "__main__":
    tyro.cli(main)
