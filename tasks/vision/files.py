"""Finding input files in the order people expect, and naming the outputs that belong to them."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from common.errors import UserError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def natural_key(name: object) -> list[str | int]:
    """A sort key under which frame_2 comes before frame_10."""
    return [int(part) if i % 2 else part.lower() for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    if not os.access(folder, os.R_OK | os.X_OK) or not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(kept, key=lambda entry: (natural_key(entry.name), entry.name))


def list_files(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The folder's files with these lower-case suffixes, in natural order, less hidden ones. No folder, no files."""
    endings = tuple(suffixes)
    return [folder / e.name for e in _visible(folder) if e.name.lower().endswith(endings) and not e.is_dir()]


def list_folders(folder: Path) -> list[Path]:
    """The folder's sub-folders in natural order, less hidden ones."""
    return [folder / entry.name for entry in _visible(folder) if entry.is_dir()]


def by_stem(folder: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """`list_files`, keyed by the name without its suffix."""
    return {path.stem: path for path in list_files(folder, suffixes)}


def require_path(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    return path


def output_stems(inputs: Sequence[Path], output_dir: Path | None = None) -> list[Path]:
    """A relative path without a suffix for each input: its stem, under the folders it takes to keep all apart.

    Add a suffix with `f"{stem}.png"`; `with_suffix` would cut a stem such as 1305031230.46 short. Given
    `output_dir`, it refuses stems that would put an output beside an input, which it might replace.
    """
    stems = _distinct_stems([path.absolute() for path in inputs])
    if output_dir is not None:
        taken = {folder.resolve() for folder in {path.parent for path in inputs}}
        if clashes := taken & {(output_dir / folder).resolve() for folder in {stem.parent for stem in stems}}:
            raise UserError(f"Outputs would land among the inputs in {min(clashes)}. Choose another --output_dir.")
    return stems


def _distinct_stems(paths: list[Path]) -> list[Path]:
    unique = set(paths)
    if len({path.stem.lower() for path in unique}) == len(unique):
        return [Path(path.stem) for path in paths]
    root = os.path.commonpath([path.parent for path in unique])
    twins = Counter((path.parent, path.stem.lower()) for path in unique)  # a.jpg beside a.png
    return [
        path.parent.relative_to(root)
        / (path.suffix[1:] if twins[path.parent, path.stem.lower()] > 1 else "")
        / path.stem
        for path in paths
    ]
