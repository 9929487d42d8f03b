"""What the readers give: clips of frames, each with its files and the square crop round its animal."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image

from common import UserError
from tasks.reconstruction.data.formats.bounds import read_bounds
from tasks.reconstruction.data.formats.flow import read_flow as read_flow
from tasks.reconstruction.geometry.rendering import CROP_MARGIN
from tasks.vision.images import image_size, open_image, read_image, read_values
from tasks.vision.masks import MAX_GREY_ID as MAX_GREY_ID
from tasks.vision.masks import PET_VALUES, Mask, read_mask_file
from tasks.vision.masks import VOID as VOID

PROPORTION_TOLERANCE = 0.02  # between a mask and its image, which may differ in size
PIECE_REACH = 0.15  # how far a piece may lie from the largest, over the root of that one's area
OTHER_OBJECTS_SHARE = 0.05  # of the animal's area; less is specks
PADDING_MARGIN = 0.02  # of a ready-made crop's side, where resampling has mixed the frame with the padding
EXIF_QUARTER_TURNS = {6: -1, 8: 1}  # by orientation tag, anticlockwise
AREA_CROP_SIDE = 2  # over the root of the mask's area

Crop = Literal["box", "area"]  # Quartet's square round the mask's box, or the papers' on its centroid


@dataclass(frozen=True, slots=True)
class Box:
    """A square in the frame's pixels. It may reach outside the frame."""

    left: int
    top: int
    side: int

    @classmethod
    def around(cls, mask: np.ndarray) -> "Box":
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        top, bottom, left, right = rows[0], rows[-1] + 1, columns[0], columns[-1] + 1
        side = round(CROP_MARGIN * max(bottom - top, right - left))
        return cls(int(left + right - side) // 2, int(top + bottom - side) // 2, side)

    @classmethod
    def by_area(cls, mask: np.ndarray) -> "Box":
        """3DAnimals' crop. An outstretched leg hardly moves it, but it may cut off a long neck or tail."""
        rows, columns = mask.nonzero()
        side = round(AREA_CROP_SIDE * np.sqrt(len(rows)))
        return cls(round(columns.mean() + 0.5 - side / 2), round(rows.mean() + 0.5 - side / 2), side)

    def cut(self, pixels: np.ndarray, size: int) -> np.ndarray:
        """The box's part of uint8 [H, W(, 3)] or float32 [H, W] pixels, at `size`, with zeros outside the frame."""
        part = Image.fromarray(pixels).crop((self.left, self.top, self.left + self.side, self.top + self.side))
        method = Image.Resampling.BOX if self.side > 2 * size else Image.Resampling.BILINEAR
        return np.array(part.resize((size, size), method))

    def cut_channels(self, channels: np.ndarray, size: int) -> np.ndarray:
        """`cut` for any number of channels, [C, H, W]."""
        return np.stack([self.cut(np.ascontiguousarray(channel, np.float32), size) for channel in channels])


@dataclass(frozen=True, slots=True)
class Frame:
    """An image and the files that go with it."""

    image: Path
    number: int  # its place in the video, counting frames that were later skipped
    mask: Path | None = None
    bounds: Path | None = None  # for a ready-made crop: where it lay in the video frame
    features: Path | None = None
    clusters: Path | None = None
    flow: Path | None = None
    mesh: Path | None = None
    background: Path | None = None
    object_id: int | None = None  # these two are filled in once the mask has been read
    box: Box = Box(0, 0, 0)
    guessed: bool = False  # the mask is a model's, and not the data's own
    # A frame that is given from Python holds its arrays, and `image` only names it.
    pixels: np.ndarray | None = field(default=None, compare=False, repr=False)  # uint8 [H, W, 3]
    labels: Mask | None = field(default=None, compare=False, repr=False)
    pet_trimap: bool = False  # the mask is Oxford-IIIT Pet's, so the meaning of its values is known
    slot: tuple[str, int] | None = field(default=None, compare=False, repr=False)  # its index's name, and place there

    @property
    def stem(self) -> str:
        return self.image.stem.removesuffix("_rgb")

    @property
    def has_mask(self) -> bool:
        return self.mask is not None or self.labels is not None

    @property
    def files(self) -> list[Path]:
        """All that training reads for this frame, with the image first."""
        paths = (self.image, self.mask, self.bounds, self.features, self.clusters, self.flow, self.background)
        return [path for path in paths if path is not None]

    def size(self) -> tuple[int, int]:
        """(height, width) of the upright image."""
        return image_size(self.image) if self.pixels is None else self.pixels.shape[:2]

    def read_image(self) -> np.ndarray:
        return read_image(self.image) if self.pixels is None else self.pixels

    def require_image(self) -> None:
        """Raise the error that `read_image` would, at less cost."""
        if self.pixels is None:
            with open_image(self.image) as image:
                image.draft("L", (1, 1))  # a JPEG decodes much faster at an eighth of its size
                image.load()

    def read_labels(self) -> Mask:
        if self.labels is not None:
            return self.labels
        if self.mask is None:
            raise UserError(f"{self.image} has no mask.")
        if self.pet_trimap and (trimap := read_pet_trimap(self.mask)):
            return trimap
        return read_mask_file(self.mask, self.image if self.pixels is None else None)


@dataclass
class Clip:
    """A video, or a set of unrelated photos."""

    name: str
    species: str
    frames: Sequence[Frame]
    split: str | None = None  # the data's own
    stills: bool = False
    back_views: bool = False
    listed: bool = False  # the split comes from a list, which covers all species at once
    video: Path | None = None  # the file that the frames come from; they are decoded when their masks are found
    rate: float | None = None  # frames a second, of such a file
    found: bool = False  # some masks come from the segmenter


def read_labels(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Object ids [H, W] with 0 as background, and which pixels are labelled at all, from any kind of mask file."""
    labels = read_mask_file(path)
    return labels.ids, labels.known


def read_pet_trimap(path: Path) -> Mask | None:
    """The file as Oxford-IIIT Pet defines it, even if it lacks a value. None if it has been converted to others."""
    values = read_values(path)
    if values.ndim != 2 or not np.isin(values, PET_VALUES).all():
        return None
    animal, _, band = PET_VALUES
    return Mask((values == animal).astype(np.uint8), values != band, "trimap")


def read_mask(frame: Frame) -> tuple[np.ndarray, np.ndarray, bool]:
    """At the image's size: the animal's pixels, the pixels whose label is known, and whether others were left out."""
    labels = frame.read_labels()
    chosen, anything, known = _fit_to_image([labels.select(frame.object_id), labels.ids > 0, labels.known], frame)
    mask = main_object(chosen)
    if frame.bounds is not None:
        left, top, across, down, full_width, full_height = read_bounds(frame.bounds)
        rows = _inside_video_frame(top, down, full_height, mask.shape[0])
        columns = _inside_video_frame(left, across, full_width, mask.shape[1])
        known = known & rows[:, None] & columns
    return mask, known, bool(np.count_nonzero(anything) > (1 + OTHER_OBJECTS_SHARE) * np.count_nonzero(mask))


def _fit_to_image(layers: list[np.ndarray], frame: Frame) -> list[np.ndarray]:
    """A mask's layers [h, w], turned and resized to lie on the upright image."""
    height, width = frame.size()
    if layers[0].shape == (height, width):
        return layers

    def fits(rows: int, columns: int) -> bool:
        return abs(rows * width / (columns * height) - 1) <= PROPORTION_TOLERANCE

    if not fits(*layers[0].shape) and frame.pixels is None:  # perhaps drawn by a tool that ignored the EXIF turn
        with open_image(frame.image) as image:
            turns = EXIF_QUARTER_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1), 0)
        layers = [np.rot90(layer, turns) for layer in layers]
    rows, columns = layers[0].shape
    if not fits(rows, columns):
        raise UserError(f"the mask's proportions ({columns}x{rows}) are not the image's")
    return [np.array(Image.fromarray(layer).resize((width, height), Image.Resampling.NEAREST)) for layer in layers]


def main_object(mask: np.ndarray) -> np.ndarray:
    """The largest piece of a mask, with the pieces close to it: a fence post may cut an animal in two."""
    from scipy import ndimage

    pieces, count = ndimage.label(mask)
    if count < 2:
        return mask
    largest = pieces == np.bincount(pieces[mask]).argmax()
    reach = 2 * round(PIECE_REACH * np.sqrt(largest.sum())) + 1
    return np.isin(pieces, np.unique(pieces[ndimage.maximum_filter(largest, reach) & mask]))


def _inside_video_frame(start: float, side: float, full: float, pixels: int) -> np.ndarray:
    """Along one axis, the crop's pixels that came from the video frame, less a margin where padding begins."""
    at, margin = start + (np.arange(pixels) + 0.5) * side / pixels, PADDING_MARGIN * side
    return (at > margin * (start < 0)) & (at < full - margin * (start + side > full))


def read_background(frame: Frame) -> np.ndarray:
    """The empty scene behind the frame's image, at its size."""
    assert frame.background is not None
    height, width = image_size(frame.image)
    if frame.bounds is None:
        return read_image(frame.background, (height, width))
    left, top, across, down, full_width, full_height = map(round, read_bounds(frame.bounds))
    scene = Image.fromarray(read_image(frame.background, (full_height, full_width)))
    return np.array(scene.crop((left, top, left + across, top + down)).resize((width, height)))
