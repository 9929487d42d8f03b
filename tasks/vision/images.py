"""Reading and writing image files, and laying pictures out."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageOps

from common.errors import UserError

MAX_PIXELS = 150_000_000


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """The file as a Pillow image, not yet decoded. A failure to open or decode it becomes a UserError."""
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it or cut it into tiles."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"Cannot read the image {path}: {getattr(error, 'strerror', None) or error}.") from None


def image_size(path: Path, upright: bool = True) -> tuple[int, int]:
    """(height, width) from the header alone; `upright` as in `read_image`."""
    with open_image(path) as image:
        # Asking a PNG for tags that it has not shown before its pixels would decode it.
        tagged = upright and (image.format != "PNG" or "exif" in image.info)
        turned = tagged and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def read_image(path: Path, size: tuple[int, int] | None = None, upright: bool = True) -> np.ndarray:
    """uint8 RGB [H, W, 3] of any photo, turned `upright` by its EXIF tag and resized to `size` (height, width)."""
    with open_image(path) as image:
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGBA" if "transparency" in image.info else "RGB").convert("RGB")
        if size is not None and size != (image.height, image.width):
            image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
        return np.array(image)


def read_values(path: Path) -> np.ndarray:
    """The stored numbers of a mask or depth image, [H, W] or [H, W, C]. A palette image gives its indices."""
    with open_image(path) as image:
        return np.array(image)


def write_image(path: Path, image: np.ndarray) -> None:
    """Save uint8 (grey, RGB) or uint16 (grey) pixels, making the folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, quality=95)


def to_rgb(image: np.ndarray) -> np.ndarray:
    """uint8 [H, W, 3] from a grey or colour picture that is uint8, or float or bool in 0..1."""
    if image.dtype != np.uint8:
        image = (np.nan_to_num(image.astype(np.float32)).clip(0, 1) * 255).round().astype(np.uint8)
    return np.repeat(image[..., None], 3, axis=-1) if image.ndim == 2 else image


def colourise(values: np.ndarray, low: float, high: float, colour_map: str = "turbo") -> np.ndarray:
    """uint8 RGB of a map of numbers through a matplotlib colour map. NaN is black."""
    from matplotlib import colormaps

    return colormaps[colour_map]((values - low) / max(high - low, 1e-12), bytes=True)[..., :3]


def picture_grid(rows: Sequence[Sequence[np.ndarray]], titles: Sequence[str] = (), gap: int = 2) -> np.ndarray:
    """Pictures (see `to_rgb`) side by side and row under row, with a title over each column."""
    height = max(tile.shape[0] for row in rows for tile in row) + gap
    width = max(tile.shape[1] for row in rows for tile in row) + gap
    top = 14 if titles else 0
    sheet = Image.new("RGB", (width * max(map(len, rows)) - gap, top + height * len(rows) - gap), "white")
    for y, row in enumerate(rows):
        for x, tile in enumerate(row):
            sheet.paste(Image.fromarray(to_rgb(tile)), (x * width, top + y * height))
    for x, title in enumerate(titles):
        ImageDraw.Draw(sheet).text((x * width + 2, 1), title, fill="black")
    return np.array(sheet)
