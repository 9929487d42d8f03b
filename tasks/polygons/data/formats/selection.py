"""Which features of a vector file count: those that pass the user's filter, and that their tags call buildings."""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from common import UserError
from tasks.polygons.data.formats.tags import TELLING_KEYS, attributes_of, has_value, other_kinds, tags_from
from tasks.polygons.data.records import Notes

FILTER_EXAMPLE = "\"building IN ('house', 'school') AND height > 3\""
SHOWN_FIELDS, SHOWN_VALUES = 12, 4


@dataclass
class LabelConfig:
    layer: tuple[str, ...] = ()
    """The layers of a GeoPackage, an archive or a folder that hold the buildings; * is any text. Default: by name."""
    where: str | None = None
    """A condition in SQL on the attributes of vector labels, such as "status = 'built' AND height > 3"."""


@dataclass
class Selection:
    """What to read of some files. It remembers what the filter has met, to explain one that leaves nothing."""

    layers: Sequence[str] = ()  # names, or patterns with *
    where: str | None = None  # a condition in SQL
    buildings: bool = True  # False takes polygons of any kind
    passed: int = field(default=0, init=False)
    values: dict[str, list[Any]] = field(default_factory=dict, init=False)  # the first few of each field

    def needs(self, name: str) -> bool:
        """Whether a field has to be read."""
        return bool(self.where) or (self.buildings and name.lower() in TELLING_KEYS)

    def objections(self, features: Sequence[Any], notes: Notes) -> list[str | None]:
        """For each GeoJSON feature of one layer, why it is left out, or None. Only its properties are looked at."""
        rows = [attributes_of(feature) for feature in features]
        passing = self._passing(rows, notes) if self.where and rows else range(len(rows))
        objections: list[str | None] = ["features left out by --labels.where"] * len(rows)
        has_field = any("building" in row for row in rows)
        kinds = other_kinds([tags_from(rows[number]) for number in passing], has_field)
        for number, kind in zip(passing, kinds, strict=True):
            objections[number] = f"features that are no buildings skipped ({kind})" if kind and self.buildings else None
        return objections

    def require_some(self, source: object) -> None:
        if self.values and not self.passed:
            names = sorted(self.values, key=lambda name: name not in str(self.where).lower())[:SHOWN_FIELDS]
            fields = "; ".join(f"{name} ({', '.join(map(repr, self.values[name]))})" for name in names if name)
            raise UserError(
                f"No feature of {source} passes --labels.where {self.where}. Text goes in single quotes, and its case "
                f"counts. A shapefile needs a .cpg file that names its encoding. The fields, with some values, "
                f"are: {fields or 'none'}."
            )

    def _passing(self, rows: list[dict[str, Any]], notes: Notes) -> list[int]:
        for row in rows:
            for name, value in (row or {"": None}).items():
                known = self.values.setdefault(name, [])
                if len(known) < SHOWN_VALUES and has_value(value) and value not in known:
                    known.append(value)
        passing, names = _query(str(self.where), rows)
        for name in names:
            notes[f"layers without the field {name} of --labels.where"] += not any(name in row for row in rows)
        self.passed += len(passing)
        return passing


def _query(where: str, rows: list[dict[str, Any]]) -> tuple[list[int], list[str]]:
    """The numbers of the rows that meet a condition, and the fields that it names. One that a row lacks is NULL.

    SQLite decides in place of GDAL, so that a filter means the same in every format, and sees nested tags too.
    """
    # SQLite would take a mistyped "field" for text, but never a `field`.
    condition = re.sub(r"""'[^']*'|"([^"]*)\"""", lambda found: f"`{found[1]}`" if found[1] else found[0], where)
    query = f"SELECT rowid - 1 FROM features WHERE ({condition}\n) ORDER BY rowid"
    names: list[str] = []
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE features (` `)")
        try:
            while name := _missing_field(database, query):
                database.execute(f"ALTER TABLE features ADD `{name}` NUMERIC")  # so the text '3' equals the number 3
                names.append(name.lower())
            cells = ([_as_cell(row.get(name)) for name in names] for row in rows)
            database.executemany(f"INSERT INTO features VALUES (NULL{', ?' * len(names)})", cells)
            return [number for (number,) in database.execute(query)], names
        except sqlite3.Error as error:
            raise UserError(
                f"--labels.where {where} is no condition in SQL: {error}. An example is {FILTER_EXAMPLE}. "
                'A field such as "building:levels" needs double quotes.'
            ) from None


def _missing_field(database: sqlite3.Connection, query: str) -> str | None:
    try:
        database.execute(query)
    except sqlite3.OperationalError as error:
        if not str(error).startswith("no such column: "):
            raise
        return str(error).removeprefix("no such column: ")
    return None


def _as_cell(value: Any) -> Any:
    if not has_value(value):
        return None
    return int(value) if isinstance(value, bool) else str(value)
