"""From rasters as they are to the input of the network: the same bands, value range and pixel size for all."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from common import UserError
from tasks.polygons.data.formats.bands import RGB
from tasks.polygons.data.formats.rasters import Raster
from tasks.polygons.geometry.lazy import shapely
from tasks.polygons.geometry.shapes import Shape

log = logging.getLogger("quartet")

MEAN, STD = 0.45, 0.225  # of ImageNet, for values in 0..1
SAME_SIZE = 0.05  # pixel sizes this close are left alone
MAX_ENLARGEMENT = 8
SMALL_PIXELS = 1024 * 1024  # images up to this size are decoded whole and cached
CACHE_BYTES = 512 * 2**20
BLOCK = 256  # px: the side of the pieces in which a mosaic is cached, if it is too large to decode whole
MEASURED_IMAGES = 32  # about so many of the training images decide the bands and their range
STRETCH = (2, 98)  # the percentiles that become 0 and 1, for all but 8-bit values
INPUT_RANGE = (-4, 6)  # in standard deviations: a glint or a radar spike must not swamp the network

Window = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class Imagery:
    """What a model was trained on. It is stored in the weights file."""

    bands: tuple[int, ...]  # counted from 1
    dtype: str
    low: tuple[float, ...]  # per band, the values that become 0 and 1
    high: tuple[float, ...]
    pixel_size: float | None  # metres; None if the training images did not say
    rgb_first: bool = False  # the first three bands are red, green and blue, wherever an image keeps them

    @classmethod
    def measure(
        cls, rasters: Sequence[Raster], bands: Sequence[int] = (), pixel_size: float | None = None
    ) -> "Imagery":
        """8-bit values keep their range; others, which fill little of theirs, are stretched between percentiles."""
        sample = rasters[:: max(1, len(rasters) // MEASURED_IMAGES)]
        dtype = Counter(raster.dtype for raster in sample).most_common(1)[0][0]
        sample = [raster for raster in sample if raster.dtype == dtype]
        rgb_first = False
        if not bands:
            bands = Counter(raster.colour_bands for raster in sample).most_common(1)[0][0]
            rgb_first = any(_starts_with_rgb(raster) for raster in sample if raster.colour_bands == bands)
        imagery = cls(tuple(bands), dtype, (0.0,) * len(bands), (255.0,) * len(bands), pixel_size, rgb_first)
        if dtype == "uint8":
            return imagery
        values = np.concatenate([_some_values(raster, imagery.bands_of(raster)) for raster in sample], axis=1)
        low, high = np.percentile(values, STRETCH, axis=1) if values.size else np.zeros((2, len(bands)))
        high = np.where(high > low, high, low + 1)
        return replace(imagery, low=tuple(low.tolist()), high=tuple(high.tolist()))

    def adapted(self, bands: tuple[int, ...], pixel_size: float | None) -> "Imagery":
        """For images that keep the same bands in other places, or for running the model at another pixel size."""
        if bands and len(bands) != len(self.bands):
            raise UserError(f"The model takes {len(self.bands)} bands, but --bands names {len(bands)}.")
        imagery = replace(self, bands=bands, rgb_first=False) if bands else self
        return replace(imagery, pixel_size=pixel_size or self.pixel_size)

    def bands_of(self, raster: Raster) -> tuple[int, ...]:
        """Where this image keeps the bands that the model takes."""
        count, own = len(self.bands), raster.colour_bands
        if len(own) == 1 and count == 3:
            warn_once("The model takes three bands: images with one are read as grey.")
            return own * 3
        bands = self.bands
        if self.rgb_first and _starts_with_rgb(raster):
            spare = [band for band in range(1, raster.band_count + 1) if band not in own + raster.alpha_bands]
            bands = (*own, *spare)[:count]  # a spare band is tagged as alpha, but is none
        elif _starts_with_rgb(raster) and bands[:3] == (1, 2, 3) != own[:3]:
            warn_once(f"The model reads bands 1 2 3, but some images have RGB in {list(own[:3])}. See --bands.")
        if len(bands) < count or min(bands) < 1 or max(bands) > raster.band_count:
            raise UserError(
                f"{raster.path} has {raster.band_count} bands, with the image in {list(own)}, but the model reads "
                f"{list(self.bands)}. Choose {count} of the file's with --bands."
            )
        return bands

    @classmethod
    def from_json(cls, facts: dict) -> "Imagery":
        bands, low, high = (tuple(facts[key]) for key in ("bands", "low", "high"))
        return cls(bands, facts["dtype"], low, high, facts["pixel_size"], facts.get("rgb_first", False))

    def __str__(self) -> str:
        size = f"{self.pixel_size:.3g} m per pixel" if self.pixel_size else "pixel size unknown"
        ranges = ", ".join(f"{b} ({lo:g} to {hi:g})" for b, lo, hi in zip(self.bands, self.low, self.high, strict=True))
        return f"{self.dtype} bands {ranges}; {size}"


def typical_pixel_size(rasters: Sequence[Raster], finest: float) -> float | None:
    """The median, in metres, but no finer than `finest`. None if no raster has one."""
    return median_pixel_size(np.array([raster.pixel_size for raster in rasters if raster.pixel_size]), finest)


def median_pixel_size(sizes: np.ndarray, finest: float) -> float | None:
    """As `typical_pixel_size`, from sizes (N, 2) that are NaN where they are not known."""
    means = np.sqrt(sizes.reshape(-1, 2).prod(axis=1))
    means = means[~np.isnan(means)]
    return max(float(f"{np.median(means):.3g}"), finest) if len(means) else None


class View:
    """A raster as the network sees it. Windows are in the network's pixels: `scale` of them to one of the file's."""

    def __init__(self, raster: Raster, imagery: Imagery) -> None:
        self.raster = raster
        self.bands = imagery.bands_of(raster)
        self.shape = resampled_shape(raster, imagery.pixel_size)
        self.read_whole = raster.is_photo or self.shape[0] * self.shape[1] <= SMALL_PIXELS
        self.read_blocks = False
        self.scale = np.divide(self.shape, raster.shape)[::-1]  # x, y
        if (raster.dtype == "uint8") != (imagery.dtype == "uint8") or raster.dtype[0] != imagery.dtype[0]:
            warn_once(f"The model knows {imagery.dtype} values: each {raster.dtype} image is scaled by its own range.")
            imagery = Imagery.measure([raster], self.bands)
        low, high = np.array([imagery.low, imagery.high], np.float32)[..., None, None]
        self._centre, self._gain = low + MEAN * (high - low), 1 / (STD * (high - low))

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """A window inside the image: normalised pixels (bands, H, W), 0 where not `valid` (H, W)."""
        left, top, right, bottom = window
        if self.read_whole:
            pixels, valid = (whole[..., top:bottom, left:right] for whole in _decoded.whole(self))
        elif self.read_blocks:
            rows, cols = range(top - top % BLOCK, bottom, BLOCK), range(left - left % BLOCK, right, BLOCK)
            blocks = [[_decoded.block(self, x, y) for x in cols] for y in rows]
            cut = np.s_[..., top - rows[0] : bottom - rows[0], left - cols[0] : right - cols[0]]
            pixels, valid = (np.block([[block[n] for block in row] for row in blocks])[cut] for n in range(2))
        else:
            pixels, valid = self.decode(window)
        return self.normalise(pixels, valid), valid

    def decode(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """A window's values as the file has them, and which of them are valid."""
        left, top, right, bottom = window
        x0, y0, x1, y1 = np.minimum(np.divide(window, np.tile(self.scale, 2)), np.tile(self.raster.box[2:], 2))
        return self.raster.read((x0, y0, x1, y1), (bottom - top, right - left), self.bands)

    def normalise(self, pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
        image = (pixels if valid.all() else np.where(valid, pixels, self._centre)).astype(np.float32)
        image -= self._centre
        image *= self._gain
        return image.clip(*INPUT_RANGE, out=image)

    def to_file_pixels(self, polygons: np.ndarray) -> np.ndarray:
        return shapely.transform(polygons, lambda xy: xy / self.scale)

    def forget(self) -> None:
        """Free the decoded pixels."""
        _decoded.drop(self)

    @property
    def bytes_per_pixel(self) -> int:
        return len(self.bands) * np.dtype(self.raster.dtype).itemsize + 1  # the last says whether it is valid


class _Decoded:
    """Images or their blocks, with the valid pixels, up to CACHE_BYTES. What was used longest ago goes first."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.images: OrderedDict[Hashable, tuple[np.ndarray, np.ndarray]] = OrderedDict()
        self.size = 0

    def whole(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        return self._kept(view, lambda: view.raster.read(view.raster.box, view.shape, view.bands))

    def block(self, view: View, left: int, top: int) -> tuple[np.ndarray, np.ndarray]:
        window = (left, top, min(left + BLOCK, view.shape[1]), min(top + BLOCK, view.shape[0]))
        return self._kept((view, window), lambda: view.decode(window))

    def _kept(
        self, key: Hashable, decode: Callable[[], tuple[np.ndarray, np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        if key not in self.images:
            self.images[key] = decode()
            self.size += sum(array.nbytes for array in self.images[key])
            while len(self.images) > 1 and self.size > CACHE_BYTES:
                self.drop(next(iter(self.images)))
        self.images.move_to_end(key)
        return self.images[key]

    def drop(self, key: Hashable) -> None:
        self.size -= sum(array.nbytes for array in self.images.pop(key, ()))


_decoded = _Decoded()


def fit_the_cache(decoded_bytes: int) -> bool:
    """Whether even large rasters are decoded only once: all images together must fill no more than half the cache."""
    return decoded_bytes <= CACHE_BYTES / 2


def cache_if_they_fit(views: Sequence[View]) -> None:
    if fit_the_cache(sum(view.shape[0] * view.shape[1] * view.bytes_per_pixel for view in views)):
        for view in views:
            view.read_whole = True


def to_picture(image: np.ndarray) -> np.ndarray:
    """The network's input (bands, H, W) as RGB (H, W, 3) in 0..1: its first three bands, or its first in grey."""
    return (image[[0, 1, 2] if len(image) >= 3 else [0, 0, 0]].transpose(1, 2, 0) * STD + MEAN).clip(0, 1)


@cache
def warn_once(message: str) -> None:
    log.warning(message)


def _starts_with_rgb(raster: Raster) -> bool:
    return set(RGB) <= set(raster.band_names)


def resampled_shape(raster: Raster, pixel_size: float | None) -> Shape:
    if raster.pixel_size is None:
        if pixel_size:
            warn_once(
                f"Images with no georeference are taken to have the model's {pixel_size:g} m per pixel. "
                "If they do not, give theirs with --image_pixel_size."
            )
        return raster.shape
    if pixel_size is None:
        warn_once(
            "The model's training images had no pixel size, so these images cannot be resampled to match. "
            "Results are poor if the sizes differ: give the training images' metres per pixel with --pixel_size."
        )
        return raster.shape
    scale = np.divide(raster.pixel_size, pixel_size)
    if scale.max() > MAX_ENLARGEMENT:
        raise UserError(
            f"{raster.path} has {max(raster.pixel_size):.3g} m per pixel, over {MAX_ENLARGEMENT} times the model's "
            f"{pixel_size:g} m. Check its georeference, or set --pixel_size."
        )
    height, width = resampled_shapes(np.array(raster.shape), scale).tolist()
    return height, width


def resampled_shapes(shapes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Shapes (..., 2) in the network's pixels. One stays as it is if its scales (..., 2) are near 1, or NaN."""
    differs = (np.abs(scales - 1) > SAME_SIZE).any(axis=-1, keepdims=True)
    return np.where(differs, np.maximum(np.rint(scales * shapes), 1), shapes).astype(np.int64)


def _some_values(raster: Raster, bands: tuple[int, ...], side: int = 128) -> np.ndarray:
    """Valid pixels (bands, N) from a grid of up to 16 windows. An unreadable file is left to the loader to report."""
    values = [np.empty((len(bands), 0))]
    for left, top, right, bottom in raster.sample_windows(side):
        try:
            pixels, valid = raster.read((left, top, right, bottom), (bottom - top, right - left), bands)
        except UserError:
            continue
        values.append(pixels[:, valid][:, ::3])  # a third of them is plenty
    return np.concatenate(values, axis=1)
