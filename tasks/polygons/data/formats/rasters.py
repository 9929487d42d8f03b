"""Image files of any size, depth and band count, read by window. Pillow reads photos and GDAL all else."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from common import UserError
from tasks.polygons.data.formats.bands import RGB, read_bands, sample_windows, sort_bands, undeclared_fill
from tasks.polygons.data.formats.crs import LON_LAT, crs_beside, describe_crs, reproject
from tasks.polygons.geometry.shapes import Box, Shape
from tasks.vision.files import IMAGE_SUFFIXES
from tasks.vision.images import ImageError, image_size, open_image

GDAL_SUFFIXES = (".tif", ".tiff", ".jp2", ".img", ".vrt")
RASTER_SUFFIXES = IMAGE_SUFFIXES + GDAL_SUFFIXES
METRES_PER_DEGREE = 111_195  # on a sphere of the Earth's mean radius
GDAL_CACHE_BYTES = 128 * 2**20  # GDAL would otherwise take up to 5% of the machine's memory
CONTROL_POINT_SLACK = 1.0  # px: control points that an affine map fits this well stand for that map


@dataclass(frozen=True)
class Raster:
    """What a file's header says. Bands are counted from 1."""

    path: Path
    shape: Shape
    dtype: str = "uint8"
    band_count: int = 3
    colour_bands: tuple[int, ...] = (1, 2, 3)  # all but alpha; red, green and blue first if the file names them
    is_photo: bool = True  # decoded whole, by Pillow
    transform: Any = None  # an Affine from pixels to `crs`
    crs: Any = None
    pixel_size: tuple[float, float] | None = None  # metres on the ground per row, per column
    band_names: tuple[str, ...] = RGB  # for each band, "red", "green", "blue" or ""
    alpha_bands: tuple[int, ...] = ()
    colour_space: str = ""  # what the file holds, if it is converted to RGB as it is read
    doubts: tuple[str, ...] = ()  # each completes "These images have ..."

    @property
    def box(self) -> Box:
        return (0, 0, self.shape[1], self.shape[0])

    def to_world(self, xy: np.ndarray) -> np.ndarray:
        """Pixel coordinates (N, 2) in the raster's CRS."""
        return _apply(self.transform, xy)

    def to_pixels(self, xy: np.ndarray) -> np.ndarray:
        return _apply(~self.transform, xy)

    def to_lon_lat(self, xy: np.ndarray) -> np.ndarray:
        return reproject(self.to_world(xy), self.crs, LON_LAT)

    def corners(self) -> np.ndarray:
        height, width = self.shape
        return np.array([(0, 0), (width, 0), (width, height), (0, height)], float)

    def transform_of(self, corner: tuple[float, float] = (0, 0), step: tuple[float, float] = (1, 1)) -> Any:
        """The Affine of a grid that starts at `corner` and has pixels of size `step`, both (x, y) in these pixels."""
        from rasterio import Affine

        a, b, _, d, e, _ = self.transform[:6]
        x, y = self.to_world(np.array([corner]))[0].tolist()
        return Affine(a * step[0], b * step[1], x, d * step[0], e * step[1], y)

    def sample_windows(self, side: int) -> list[tuple[int, int, int, int]]:
        """(left, top, right, bottom) of up to 16 windows, spread over the image."""
        return sample_windows(self.shape, side)

    def assuming(self, crs: Any = None, pixel_size: float | None = None) -> "Raster":
        """With this CRS and these metres per pixel, unless the file states its own."""
        from_world_file = crs is not None and self.crs is None and self.transform is not None
        if from_world_file:
            from rasterio.crs import CRS

            placed = replace(self, crs=CRS.from_epsg(4326) if isinstance(crs, str) else crs)
            return replace(placed, pixel_size=_ground_size(placed))
        if pixel_size and self.pixel_size is None:
            return replace(self, pixel_size=(pixel_size, pixel_size))
        return self

    def read(self, box: Box, shape: Shape, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The part `box`, resampled to `shape`: its pixels (bands, H, W), and which of them hold data (H, W)."""
        if self.is_photo:
            pixels, valid = self._read_photo(box, shape, bands)
        else:
            from rasterio.windows import Window

            left, top, right, bottom = box
            window = Window(left, top, right - left, bottom - top)
            with open_dataset(self.path) as dataset:
                pixels, valid = read_bands(dataset, window, shape, bands, self.alpha_bands, self.colour_space)
        if pixels.dtype.kind == "f":
            valid = valid & np.isfinite(pixels).all(axis=0)
        return pixels, valid & ~undeclared_fill(pixels)

    def _read_photo(self, box: Box, shape: Shape, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        with open_image(self.path) as photo:
            # The header of a photo in a large COCO set may not have been read before.
            if _is_deep(photo):
                fault = "has more than 8 bits, unlike the rest of its set"
                raise ImageError(f"{self.path} {fault}. --check_images reads such a mix.", f"image {fault}")
            ImageOps.exif_transpose(photo, in_place=True)
            if photo.size != self.shape[::-1]:
                stated = f"{self.shape[1]}x{self.shape[0]}"
                message = f"{self.path} has {photo.width}x{photo.height} pixels, but is listed with {stated}."
                raise ImageError(message, "image's size differs from its record")
            mode = "RGBA" if photo.has_transparency_data else "RGB"
            if photo.mode != mode:
                photo = photo.convert(mode)
            if (box, shape) != (self.box, self.shape):
                photo = photo.resize(shape[::-1], Image.Resampling.BICUBIC, box)
            channels = [np.asarray(channel) for channel in photo.split()]
        valid = channels[3] > 0 if mode == "RGBA" else np.ones(shape, bool)
        return np.stack([channels[band - 1] for band in bands]), valid


def open_raster(path: Path) -> Raster:
    if not _needs_gdal(path):
        return Raster(path, image_size(path))
    with open_dataset(path) as dataset:
        if dataset.count == 0 or dataset.dtypes[0].startswith("complex"):
            raise UserError(f"{path} has no band of real numbers.")
        bands = sort_bands(dataset)
        dtypes = {dataset.dtypes[band - 1] for band in dataset.indexes if band not in bands.alpha}
        if len(dtypes) != 1:
            raise UserError(f"{path} has bands of several types. Convert it with gdal_translate -ot Float32.")
        transform, crs = _georeference(dataset)
        doubts = bands.doubts
        if bands.space != "palette" and int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8)) < 8:
            doubts += ("fewer than 8 bits, so the network sees them nearly black. gdal_translate -scale mends that",)
        if transform is None and (dataset.gcps[0] or dataset.rpcs):
            doubts += ("control points or a sensor model in place of a map grid. gdalwarp georeferences them",)
        elif transform is None and _has_world_file(path):
            doubts += ("a world file that is not six numbers, one to a line, and so no georeference",)
        elif transform is not None and crs is None:
            try:
                crs = crs_beside(path)
            except UserError:  # the image is still of use, with --image_crs or with labels on its own grid
                doubts += ("a .prj file that holds no known CRS",)
        raster = Raster(
            path,
            dataset.shape,
            dtype="uint8" if bands.space == "palette" else dtypes.pop(),
            band_count=len(bands.names),
            colour_bands=bands.colours,
            is_photo=False,
            transform=transform,
            band_names=bands.names,
            alpha_bands=bands.alpha,
            colour_space=bands.space,
            doubts=doubts,
        )
    return raster.assuming(crs)


@contextmanager
def array_as_raster(image: np.ndarray) -> Iterator[Raster]:
    """An array (H, W), (H, W, bands) or (bands, H, W) as a file in memory, so that it is read as any file is.

    Three bands or more start with red, green and blue. What a masked array hides is nodata.
    """
    from rasterio.errors import NotGeoreferencedWarning
    from rasterio.io import MemoryFile

    if image.ndim not in (2, 3) or image.size == 0 or image.dtype.kind not in "uif":
        raise UserError(f"An image is an array of numbers (H, W) or (H, W, bands), not {image.dtype} {image.shape}.")
    if image.ndim == 2:
        image = image[None]
    elif image.shape[2] <= image.shape[0]:  # an image has fewer bands than rows or columns
        image = image.transpose(2, 0, 1)
    if image.dtype.kind == "f":
        image = image.astype(np.float32)
    count, height, width = image.shape
    hidden = np.ma.getmaskarray(image).all(axis=0)
    with MemoryFile() as file:
        with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
            profile = {"width": width, "height": height, "count": count, "dtype": image.dtype.name}
            with file.open(driver="GTiff", photometric="MINISBLACK", **profile) as dataset:
                dataset.write(np.ma.getdata(image))
                if hidden.any():
                    dataset.write_mask(~hidden)
                if count >= len(RGB):
                    dataset.descriptions = RGB + ("",) * (count - len(RGB))
        yield open_raster(Path(file.name))


@contextmanager
def open_dataset(path: Path) -> Iterator[Any]:
    """The file as a rasterio data set. A failure to open or decode it becomes a UserError."""
    import rasterio

    in_memory = path.parts[1:2] == ("vsimem",)
    try:
        with warnings.catch_warnings(), rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            warnings.simplefilter("ignore", rasterio.errors.NodataShadowWarning)  # `read_bands` heeds both
            with rasterio.open(path.as_posix() if in_memory else path.absolute()) as dataset:
                yield dataset
    except rasterio.errors.RasterioError as error:
        raise UserError(f"Cannot read the image {path}: {error.__cause__ or error}") from None


def _apply(transform: Any, xy: np.ndarray) -> np.ndarray:
    a, b, c, d, e, f = transform[:6]
    return np.column_stack([a * xy[:, 0] + b * xy[:, 1] + c, d * xy[:, 0] + e * xy[:, 1] + f])


def _needs_gdal(path: Path) -> bool:
    """True for formats and bit depths that Pillow mangles, and for photos with a georeference or mask beside them."""
    if path.suffix.lower() in GDAL_SUFFIXES:
        return True
    if _has_world_file(path) or any(os.access(f"{path}{end}", os.F_OK) for end in (".aux.xml", ".msk")):
        return True
    if path.suffix.lower() in (".jpg", ".jpeg") and _starts_as_jpeg(path):  # 8 bits, and slow to open twice
        return False
    with open_image(path) as image:
        return _is_deep(image)


def _starts_as_jpeg(path: Path) -> bool:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return file.read(2) == b"\xff\xd8"
    return False


def _is_deep(image: Image.Image) -> bool:
    stored_as = str([tile[3] for tile in getattr(image, "tile", [])])  # 16-bit colour opens as mode RGB too
    return image.mode.startswith(("I", "F")) or ";16" in stored_as


def seem_plain_photos(paths: Sequence[Path]) -> list[bool]:
    """Which files are photos with some content and no other file named after them. None is opened."""

    @cache
    def with_sidecars(folder: str) -> set[str]:
        with os.scandir(folder or ".") as entries:
            return {
                entry.name.partition(".")[0] for entry in entries if not entry.name.lower().endswith(IMAGE_SUFFIXES)
            }

    def seems_plain(path: Path) -> bool:
        folder, name = os.path.split(path)
        try:
            is_photo = not name.lower().endswith(GDAL_SUFFIXES) and name.partition(".")[0] not in with_sidecars(folder)
            return is_photo and path.stat().st_size > 0
        except OSError:
            return False

    return list(map(seems_plain, paths))


def _has_world_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    endings = (".wld", f"{suffix}w", f"{suffix[:2]}{suffix[-1:]}w")  # for a.png: a.wld, a.pngw and a.pgw
    stem = str(path)[: len(str(path)) - len(suffix)]
    return any(os.access(stem + name, os.F_OK) for ending in endings for name in (ending, ending.upper()))


def _georeference(dataset: Any) -> tuple[Any, Any]:
    """The affine map from pixels to the world, and the world's CRS. Either is None if the file does not give it."""
    transform, crs = dataset.transform, dataset.crs
    if transform.is_identity or transform.is_degenerate:
        points, crs = dataset.gcps
        transform = _fit_control_points(points)
    on_earth = transform and crs and (crs.is_geographic or crs.is_projected)
    return transform, crs if on_earth else None


def _fit_control_points(points: Sequence[Any]) -> Any:
    """The affine map that passes through the ground control points, or None if there is no such map."""
    from rasterio.transform import from_gcps

    if len(points) < 3 or (transform := from_gcps(points)).is_degenerate:
        return None
    fitted = _apply(~transform, np.array([(point.x, point.y) for point in points]))
    error = np.abs(fitted - [(point.col, point.row) for point in points]).max()
    return transform if error <= CONTROL_POINT_SLACK else None


def _ground_size(raster: Raster) -> tuple[float, float]:
    """Measured at the centre: pixels in degrees are not square, and Web Mercator's metres are not true ones."""
    x, y = raster.shape[1] / 2, raster.shape[0] / 2
    lon_lat = raster.to_lon_lat(np.array([(x, y), (x, y + 1), (x + 1, y)]))
    if not np.isfinite(lon_lat).all() or abs(lon_lat[0, 1]) > 90:
        raise UserError(
            f"{raster.path} lies off the Earth in its own CRS, {describe_crs(raster.crs)}. Assign it the right CRS."
        )
    east, north = ((lon_lat[1:] - lon_lat[0] + 180) % 360 - 180).T
    down, across = METRES_PER_DEGREE * np.hypot(east * math.cos(math.radians(lon_lat[0, 1])), north)
    return float(down), float(across)
