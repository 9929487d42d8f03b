"""Decoding a plain RGB photo at its full size, which is most of the time that a KITTI sample takes to load."""

from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np

from tasks.vision.images import open_image, orientation


def read_plain_photo(path: Path, size: tuple[int, int]) -> np.ndarray | None:
    """What `read_image` gives, or None unless the file is an upright RGB JPEG or PNG of this height and width."""
    with open_image(path) as image:
        is_plain = image.mode == "RGB" and image.format in ("JPEG", "PNG") and not orientation(image)
        if not is_plain or (image.height, image.width) != size:
            return None
        if image.format == "PNG" and "interlace" not in image.info and (pixels := _decode_png(path)) is not None:
            return pixels
        channels = b"".join(image.tobytes("raw", channel) for channel in "RGB")  # one by one, as the model wants them
        return np.frombuffer(channels, np.uint8).reshape(3, *size).transpose(1, 2, 0)


@cache
def optional_pyav() -> ModuleType | None:
    """PyAV decodes a PNG to the same bytes as Pillow, only sooner, so nothing depends on its being installed."""
    try:
        import av
    except ImportError:
        return None
    return av


def _decode_png(path: Path) -> np.ndarray | None:
    """None leaves the file to Pillow, which thus has the last word on a damaged or unusual one."""
    if (av := optional_pyav()) is None:
        return None
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count, decoder.options = 1, {"err_detect": "crccheck+explode"}
    try:
        frames = decoder.decode(av.Packet(path.read_bytes()))
    except av.FFmpegError:
        return None
    if not frames or frames[0].format.name != "rgb24":
        return None
    pixels = frames[0].to_ndarray()
    return pixels if pixels.max(axis=(1, 2)).all() else None  # a row that PyAV cannot decode is left black, silently
