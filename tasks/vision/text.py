"""Text files as people save them: any byte-order mark and line ending, comments, tabs or commas."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError

MAX_JSON_DEPTH = 100
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'


def read_text(path: Path) -> str:
    """The file's text with plain newlines. UTF-8, UTF-16 with a byte-order mark, or else Windows-1252."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UserError(f"{path} is not a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """(line number, text) of each line that is not blank or a comment. `#` starts one at the start of a word."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if line.strip(",;"):
            yield number, line


def split_fields(line: str) -> list[str]:
    """The fields of a line, between spaces, tabs, commas or semicolons, without quotes or brackets round them."""
    return [field for part in re.split(r"[\s,;]+", line) if (field := part.strip("\"'[]"))]


def parse_numbers(fields: list[str], where: object) -> list[float]:
    """The fields as numbers; `where` (a file and line) goes into the error. inf and nan are numbers too."""
    numbers = []
    for field in fields:
        try:
            numbers.append(float(field.replace("\N{MINUS SIGN}", "-")))
        except ValueError:
            raise UserError(f"{where}: {field[:40]!r} is not a number. Start comments with #.") from None
    return numbers


def read_rows(path: Path) -> list[list[float]]:
    """The numbers of a file, line by line."""
    return [parse_numbers(split_fields(line), f"{path}, line {number}") for number, line in read_lines(path)]


def read_numbers(path: Path) -> np.ndarray:
    """All numbers of a file as one float64 vector, however they are spread over lines."""
    return np.array([number for row in read_rows(path) for number in row], dtype=np.float64)


def read_json(path: Path) -> Any:
    """Parse a JSON file. Comments (// and /* */) and trailing commas are tolerated."""
    text = read_text(path)
    if _nesting(text) > MAX_JSON_DEPTH:
        raise UserError(f"{path} nests more than {MAX_JSON_DEPTH} levels deep, which no supported format does.")
    try:
        return json.loads(text)
    except ValueError:
        # Strings are matched first and put back, so that nothing inside one is touched. Line numbers are kept.
        for extra in (r"//[^\n]*|/\*.*?\*/", r",(?=\s*[\]}])"):
            text = re.sub(f"({_JSON_STRING})|{extra}", lambda m: m[1] or "\n" * m[0].count("\n"), text, flags=re.S)
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def _nesting(text: str) -> int:
    """The deepest nesting of brackets outside strings."""
    plain = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(plain.translate(None, bytes(set(range(256)) - set(b'"[]{}'))), np.uint8)
    outside = ~np.logical_xor.accumulate(marks == ord('"'))
    change = np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}"))
    return int(np.cumsum(change * outside, dtype=np.int32).max(initial=0))
