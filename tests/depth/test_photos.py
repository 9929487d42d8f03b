"""The short way to a photo's pixels gives what the general reader does, with PyAV and without."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from common import UserError
from tasks.depth.data import photos
from tasks.depth.data.photos import read_plain_photo
from tasks.vision.images import read_image

SIZE = (37, 53)
PIXELS = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8).cumsum(1, dtype=np.uint8)


@pytest.fixture(params=["pyav", "pillow"])
def path(request, tmp_path, monkeypatch):
    if request.param == "pyav":
        pytest.importorskip("av")
    else:
        monkeypatch.setattr(photos, "optional_pyav", lambda: None)
    return tmp_path / "photo.png"


def test_pyav_decodes_an_ordinary_png(tmp_path):
    pytest.importorskip("av")
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")
    assert np.array_equal(photos._decode_png(tmp_path / "photo.png"), PIXELS)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compress_level": 0},
        {"transparency": tuple(PIXELS[0, 0].tolist())},
        {"save_all": True, "append_images": [Image.fromarray(255 - PIXELS)]},
    ],
    ids=["plain", "stored", "a transparent colour", "animated"],
)
def test_a_png_gives_its_own_bytes(path, options):
    Image.fromarray(PIXELS).save(path, **options)
    assert np.array_equal(read_plain_photo(path, SIZE), PIXELS)


def test_another_size_is_left_to_the_general_reader(path):
    Image.fromarray(PIXELS).save(path)
    assert read_plain_photo(path, SIZE[::-1]) is None


def outcome(read, path):
    try:
        return read(path, SIZE).tobytes()
    except UserError as error:
        return str(error)


def test_a_damaged_png_fares_as_in_the_general_reader(path, capfd):
    Image.fromarray(PIXELS).save(path)
    whole, errors = path.read_bytes(), 0
    for place in [*range(40, len(whole), 211), *range(len(whole) - 24, len(whole))]:
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            expected = outcome(read_image, path)
            assert outcome(read_plain_photo, path) == expected, place
            errors += isinstance(expected, str)
    assert errors > 40
    assert capfd.readouterr().err == ""


def write_png(path, stream):
    """Whatever the stream of pixels holds, each chunk's checksum is right."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", *SIZE[::-1], 8, 2, 0, 0, 0)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", stream) + chunk(b"IEND", b""))


def test_a_stream_that_is_short_or_wrong_inside_whole_chunks_is_refused(path):
    rows = np.insert(PIXELS.reshape(SIZE[0], -1), 0, 0, axis=1)  # each starts with its filter, here none
    whole = zlib.compress(rows.tobytes())
    write_png(path, whole)
    assert np.array_equal(read_plain_photo(path, SIZE), PIXELS)
    rows[20, 0] = 7  # there is no such filter
    for stream in (whole[:3000], whole[:2000] + whole[3000:], zlib.compress(rows.tobytes())):
        write_png(path, stream)
        with pytest.raises(UserError, match="Cannot read the image"):
            read_plain_photo(path, SIZE)
