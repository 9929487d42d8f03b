"""Text, image and file-name handling that all readers share."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.errors import Skipped, UserError
from tasks.vision.files import list_files, output_stems
from tasks.vision.images import image_size, read_image
from tasks.vision.text import read_json, read_rows


@pytest.mark.parametrize("seed", range(40))
def test_numbers_survive_any_way_of_saving_them(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = (rng.normal(size=(4, 3)) * 10.0 ** rng.integers(-6, 6)).tolist()
    separator, newline = rng.choice([" ", "\t", ",", ", ", ";", "   "]), rng.choice(["\n", "\r\n", "\r"])
    lines = []
    for row in rows:
        lines += rng.choice(["", "  ", "# a remark, 1 2 3", ",,"], rng.integers(3)).tolist()
        numbers = (format(x, rng.choice([".17e", ".17E", "+.17g"])) for x in row)
        lines.append(separator.join(numbers) + rng.choice(["", " ", " # é"]))
    (tmp_path / "f.txt").write_bytes(newline.join(lines).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    assert read_rows(tmp_path / "f.txt") == rows


@pytest.mark.parametrize("seed", range(40))
def test_random_bytes_give_a_result_or_a_message(tmp_path, seed):
    rng = np.random.default_rng(seed)
    (tmp_path / "f").write_bytes(bytes(rng.choice(list(b'[]{}",:\\/*# \n01e-\xff\xfe'), rng.integers(30)).tolist()))
    for reader in (read_rows, read_json, read_image):
        try:
            reader(tmp_path / "f")
        except UserError as error:
            assert str(tmp_path / "f") in str(error)


def test_json_with_comments_keeps_its_strings(tmp_path):
    value = {"url": 'http://a/*b*/,]\\"' + "[" * 200, "x": [1e-4, 2]}
    text = json.dumps(value, indent=1).replace("2\n", "2, // two\n /* more\n */")
    (tmp_path / "f.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_json(tmp_path / "f.json") == value


def test_deep_json_and_huge_images_are_refused(tmp_path):
    (tmp_path / "deep.json").write_text("[" * 100000)
    with pytest.raises(UserError, match="100 levels"):
        read_json(tmp_path / "deep.json")
    Image.new("L", (1, 1)).save(tmp_path / "huge.png")
    content = bytearray((tmp_path / "huge.png").read_bytes())
    for side in (12500, 100000):
        content[16:24] = struct.pack(">II", side, side)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        (tmp_path / "huge.png").write_bytes(content)
        with pytest.raises(UserError, match="more than 150,000,000 pixels"):
            read_image(tmp_path / "huge.png")


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "I;16"])
def test_any_photo_becomes_rgb(tmp_path, mode):
    grey = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
    (Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)).save(
        tmp_path / "a.png"
    )
    assert np.array_equal(read_image(tmp_path / "a.png"), np.dstack([grey] * 3))


def test_exif_turns_a_photo_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert image_size(tmp_path / "a.jpg") == read_image(tmp_path / "a.jpg").shape[:2] == (8, 4)
    assert image_size(tmp_path / "a.jpg", upright=False) == (4, 8)


def test_listing_is_in_natural_order_without_hidden_files(tmp_path):
    for name in ("10.jpg", "9.JPG", "._9.JPG", ".DS_Store", "notes.txt", "100.png"):
        (tmp_path / name).touch()
    assert [path.name for path in list_files(tmp_path)] == ["9.JPG", "10.jpg", "100.png"]


def test_outputs_go_into_folders_only_where_stems_clash():
    assert output_stems([Path("/a/1.5.jpg"), Path("/b/2.jpg")]) == [Path("1.5"), Path("2")]
    assert output_stems([Path("/d/a/1.jpg"), Path("/d/b/1.jpg"), Path("/d/b/1.png")]) == [
        Path("a/1"),
        Path("b/jpg/1"),
        Path("b/png/1"),
    ]
    with pytest.raises(UserError, match="among the inputs"):
        output_stems([Path("/d/a/1.png"), Path("/d/b/1.png")], Path("/d"))


def test_a_few_bad_samples_pass_and_many_do_not():
    skipped = Skipped("set")
    for name in "abc":
        skipped.add(name, "no pose")
    skipped.report(kept=10)
    with pytest.raises(UserError, match=r"3 of 5 samples are unusable: 3 x no pose \(a, b, c\)"):
        skipped.report(kept=2)
