"""Reading and writing image files, and laying pictures out."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageOps

from common.errors import UserError

MAX_PIXELS = 150_000_000  # 450 MB as RGB, in each loader worker
JPEG_QUALITY = 95
TITLE_HEIGHT = 14  # pixels, for Pillow's default font
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width


class ImageError(UserError):
    """An image that cannot be used. `reason` says why without the path, so that `Skipped` can count by it."""

    def __init__(self, message: str, reason: str = "image is missing or unreadable") -> None:
        super().__init__(message)
        self.reason = reason


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """The file as a Pillow image, not yet decoded. A failure to open or decode it becomes an ImageError."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise _too_large(path)
            yield image
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ImageError(f"Cannot read the image {path}: {getattr(error, 'strerror', None) or error}.") from None


def _too_large(path: Path) -> ImageError:
    fault = f"has more than {MAX_PIXELS:,} pixels, the limit of {MAX_PIXELS // 10**6} megapixels"
    return ImageError(f"{path} {fault}. Shrink it or cut it into tiles.", f"image {fault}")


def image_size(path: Path, upright: bool = True) -> tuple[int, int]:
    """(height, width) from the header alone; `upright` as in `read_image`."""
    with open_image(path) as image:
        if upright and orientation(image) in _QUARTER_TURNS:
            return image.width, image.height
        return image.height, image.width


def orientation(image: Image.Image) -> int | None:
    """The EXIF orientation that is still to be applied to an image which is not yet decoded."""
    if image.format == "TIFF":  # Pillow turns these itself, and reports the turned size
        return None
    # A PNG's own getexif would decode it, to look for tags behind the pixels. Browsers ignore those too.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation)


def read_image(path: Path, size: tuple[int, int] | None = None, upright: bool = True) -> np.ndarray:
    """uint8 RGB [H, W, 3] of any photo, turned `upright` by its EXIF tag and resized to `size` (height, width)."""
    with open_image(path) as image:
        if upright and orientation(image):
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # deep grey, which Pillow would clip at 255
            image = Image.fromarray(_grey_bytes(np.asarray(image), path))
        if "transparency" in image.info:  # Pillow warns unless such an image goes through RGBA
            image = image.convert("RGBA")
        image = image.convert("RGB")
        if size is not None and size != (image.height, image.width):
            image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
        return np.array(image)


def _grey_bytes(values: np.ndarray, path: Path) -> np.ndarray:
    """uint8 from integers of up to 16 bits, or from floats in 0..1 or 0..255. The largest value tells the scale."""
    low, high, is_float = values.min(), values.max(), values.dtype.kind == "f"
    if not 0 <= low <= high <= np.iinfo(np.uint8 if is_float else np.uint16).max:
        raise ImageError(
            f"{path} holds values from {low} to {high}, which are not a photo's. Save it with 8 or 16 bits.",
            "image holds values that are not a photo's",
        )
    if is_float:
        return (values * 255 if high <= 1 else values).round().astype(np.uint8)
    return (values >> 8 if high > 255 else values).astype(np.uint8)


def read_values(path: Path) -> np.ndarray:
    """The stored numbers of a mask or depth image, [H, W] or [H, W, C]. A palette image gives its indices."""
    with open_image(path) as image:
        return np.array(image)


def write_image(path: Path, image: np.ndarray) -> None:
    """Save uint8 (grey, RGB) or uint16 (grey) pixels, making the folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, quality=JPEG_QUALITY)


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
    top = TITLE_HEIGHT if titles else 0
    columns = max(map(len, rows))
    sheet = Image.new("RGB", (width * columns - gap, top + height * len(rows) - gap), "white")
    for y, row in enumerate(rows):
        for x, tile in enumerate(row):
            sheet.paste(Image.fromarray(to_rgb(tile)), (x * width, top + y * height))
    for x, title in enumerate(titles):
        ImageDraw.Draw(sheet).text((x * width + 2, 1), title, fill="black")
    return np.array(sheet)
