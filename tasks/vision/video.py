"""Reading a video file a frame at a time, as a player would show it, and writing one.

    for frame in Video(path):
        write_image(folder / f"{frame.name}.jpg", frame.rgb(longest=1280))

A frame is converted only when its pixels are asked for, so passing over one costs no more than decoding it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from common import UserError, heartbeat
from tasks.vision.files import require_path

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts"),
    *(".mpg", ".mpeg", ".3gp", ".wmv", ".flv", ".ogv", ".mxf"),
)
USUAL_RATE = 25.0  # frames a second, where a file does not say
END_MARGIN = 1.0  # seconds by which sound or rounding may outlast the last frame of a whole file
PQ, HLG, BT2020, FULL_RANGE = 16, 18, 9, 2  # FFmpeg's codes for two HDR curves, the wide gamut and levels of 0..255
SDR_WHITE, HLG_PEAK = 203, 1000  # cd/m², by ITU-R BT.2408
KNEE = 0.6  # of SDR's white; brighter light is squeezed into what is left
BT709_FROM_BT2020 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
BT601 = 6  # FFmpeg's code for the matrix by which PyAV converts RGB; without it, players guess by the size
TICKS = 90_000  # a second, in the time stamps of a written file
ENCODING = {"crf": "20", "preset": "veryfast"}


class VideoError(UserError):
    """A file that gives no frames."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and path.is_file()


def fitted(size: tuple[int, int], longest: int | None) -> tuple[int, int]:
    """The size, shrunk if need be so that neither side exceeds `longest`."""
    shrink = min(1.0, longest / max(size)) if longest else 1.0
    return max(1, round(size[0] * shrink)), max(1, round(size[1] * shrink))


@dataclass(frozen=True)
class Display:
    """How the stored pixels are shown: transposed first, and then flipped."""

    size: tuple[int, int]  # (height, width) as shown, in square pixels
    transposed: bool = False
    flipped: tuple[int, ...] = ()  # axes


@dataclass
class VideoFrame:
    index: int  # among the frames that decode, in the order in which they are shown
    time: float  # seconds after the first frame; the gaps may be uneven
    display: Display
    decoded: Any
    converter: Any

    @property
    def name(self) -> str:
        return f"{self.index:05d}"

    def rgb(self, longest: int | None = None) -> np.ndarray:
        """uint8 [H, W, 3], upright, with neither side over `longest`. HDR is mapped to the usual range."""
        if self.decoded.color_trc not in (PQ, HLG):
            return self._converted("rgb24", longest)
        return _from_hdr(self._converted("rgb48le", longest), self.decoded.color_trc, self.decoded.color_primaries)

    def grey(self, longest: int | None = None) -> np.ndarray:
        """uint8 [H, W] of the stored brightness, which is much cheaper than `rgb`."""
        return self._converted("gray", longest)

    def _converted(self, form: str, longest: int | None) -> np.ndarray:
        display, size = self.display, fitted(self.display.size, longest)
        height, width = size[::-1] if display.transposed else size
        ranges = {"src_color_range": self.decoded.color_range, "dst_color_range": FULL_RANGE}
        frame = self.converter.reformat(self.decoded, width, height, form, interpolation="BICUBIC", **ranges)
        pixels = frame.to_ndarray()
        return np.flip(pixels.swapaxes(0, 1) if display.transposed else pixels, display.flipped).copy()


class Video:
    """A video file. Each loop over it decodes it anew, and gives all frames at the size of the first.

    A cut-off or damaged file gives the frames that decode. After a whole loop, `damage` then says what was wrong, for
    the caller to pass on. A file that gives no frame is a VideoError.
    """

    def __init__(self, path: Path) -> None:
        self.path = require_path(path)
        self.damage: str | None = None
        with self._opened() as (container, stream):
            self.rate = float(stream.average_rate or stream.guessed_rate or USUAL_RATE)  # the mean, if it varies
            self.seconds = _stated_seconds(container, stream)
            self.stated_frames: int = stream.frames or round(self.seconds * self.rate)  # 0 if unknown; may be off

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        av = _pyav()
        try:
            # A playlist under a video's name could otherwise make FFmpeg fetch addresses.
            local = {"protocol_whitelist": "file"}
            container = av.open(str(self.path.absolute()), container_options=local, metadata_errors="ignore")
        except av.FFmpegError as error:
            raise VideoError(
                f"Cannot open the video {self.path}: {error.strerror}. An MP4 or MOV file that was cut off may have "
                "lost its index: copy or export it again."
            ) from None
        with container:
            covers = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & covers]
            if not streams:
                raise VideoError(f"{self.path} has no video stream. Is it only sound?")
            streams = [stream for stream in streams if stream.codec_context is not None]
            if not streams:
                raise VideoError(f"PyAV cannot decode the codec of {self.path}. Export it as H.264.")
            stream = max(streams, key=lambda stream: stream.width * stream.height)  # the others are previews
            stream.thread_type = "AUTO"
            yield container, stream

    def __iter__(self) -> Iterator[VideoFrame]:
        converter = _pyav().video.reformatter.VideoReformatter()
        faults: list[str] = []
        display, start, time, count = None, 0.0, -1 / self.rate, 0
        with self._opened() as (container, stream):
            for decoded in _decode(container, stream, faults):
                if display is None:
                    display, start = _display(decoded, stream), decoded.time or 0.0
                stated = None if decoded.time is None else decoded.time - start
                time = stated if stated is not None and stated > time else time + 1 / self.rate
                heartbeat()
                yield VideoFrame(count, time, display, decoded, converter)
                count, shown_for = count + 1, float((decoded.duration or 0) * (decoded.time_base or 0))
        if not count:
            raise VideoError(f"No frame of {self.path} can be decoded. Copy or export it again.")
        if time + shown_for < self.seconds - END_MARGIN:
            faults.insert(0, f"it ends after {time:.1f} of its {self.seconds:.1f} s")
        if faults:
            self.damage = f"the video is cut off or damaged ({faults[0]}). The {count} frames that decode are used."


def encode_video(path: Path, frames: Iterable[tuple[float, np.ndarray]], rate: float) -> None:
    """Write pairs of seconds and a uint8 RGB picture as H.264, which every player shows. `rate` is their mean."""
    av, tick = _pyav(), Fraction(1, TICKS)
    with av.open(str(path.absolute()), "w", format="mp4") as container:
        stream = container.add_stream("h264", Fraction(rate).limit_denominator(1001), options=ENCODING)
        stream.pix_fmt, stream.codec_context.time_base, stream.codec_context.colorspace = "yuv420p", tick, BT601
        stamp = -1
        for seconds, picture in frames:
            even = np.pad(picture, ((0, len(picture) % 2), (0, picture.shape[1] % 2), (0, 0)), "edge")
            if stamp < 0:
                stream.height, stream.width = even.shape[:2]
            stamp = max(stamp + 1, round(seconds * TICKS))
            frame = av.VideoFrame.from_ndarray(even, "rgb24")
            frame.pts, frame.time_base = stamp, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _pyav() -> ModuleType:
    try:
        import av
    except ImportError:
        raise UserError("Reading a video needs PyAV: pip install 'quartet[footage]'") from None
    return av


def _stated_seconds(container: Any, stream: Any) -> float:
    """The length of the pictures, or 0 if unknown. A container's own length may be that of its sound."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if tag := stream.metadata.get("DURATION"):  # Matroska's, as 00:01:02.500
        parts = tag.split(":")
        if len(parts) == 3 and all(part.replace(".", "", 1).isdigit() for part in parts):
            start = float((stream.start_time or 0) * stream.time_base)
            return 3600 * float(parts[0]) + 60 * float(parts[1]) + float(parts[2]) - start
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0


def _decode(container: Any, stream: Any, faults: list[str]) -> Iterator[Any]:
    """PyAV's frames, going on after each packet that cannot be decoded."""
    failure = _pyav().FFmpegError

    def frames_of(packet: Any) -> list[Any]:
        try:
            frames = stream.decode(packet)
        except failure:
            faults.append("some frames cannot be decoded")
            return []
        if (packet is not None and packet.is_corrupt) or any(frame.is_corrupt for frame in frames):
            faults.append("some frames are incomplete")
        return frames

    try:
        for packet in container.demux(stream):
            yield from frames_of(packet)
    except failure:
        faults.append("its end cannot be read")
        yield from frames_of(None)  # those that the decoder still holds


def _display(frame: Any, stream: Any) -> Display:
    """From the shape of the pixels, and from the matrix that phones store in place of turning them."""
    aspect = float(stream.sample_aspect_ratio or 1)
    size = round(frame.height / min(aspect, 1)), round(frame.width * max(aspect, 1))  # stretched, so nothing is lost
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Display(size)
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) is shown at (ax + cy, bx + dy)
    transposed = abs(b) > abs(a)
    down, right = (b, c) if transposed else (d, a)
    flipped = tuple(axis for axis, sign in enumerate((down, right)) if sign < 0)
    return Display(size[::-1] if transposed else size, transposed, flipped)


@cache
def _light(curve: int) -> np.ndarray:
    """The light of each 16-bit code, with SDR's white at 1, by the curves of ITU-R BT.2100."""
    signal = np.linspace(0, 1, 1 << 16)
    if curve == PQ:
        power = signal ** (32 / 2523)
        nits = 10000 * ((power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = HLG_PEAK * scene**1.2
    return (nits / SDR_WHITE).astype(np.float32)


def _from_hdr(codes: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """uint8 from uint16 RGB. The mapping is the same for every frame, so that a surface keeps its colour."""
    light = _light(curve)[codes]
    if primaries == BT2020:
        light = (light @ BT709_FROM_BT2020.T.astype(np.float32)).clip(0)
    excess = (light - KNEE).clip(0)
    light = light.clip(max=KNEE) + (1 - KNEE) * excess / (excess + 1 - KNEE)
    return (255 * light ** (1 / 2.2)).round().astype(np.uint8)
