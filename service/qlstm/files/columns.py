"""The columns that a user picks, by name or by their place from 1, and those that a model knows by name."""

import csv
import re
from collections.abc import Sequence

from qlstm.errors import InvalidInput
from qlstm.files.cells import are_names
from qlstm.files.rows import SAMPLE_ROWS, Row

_PLACE = re.compile(r"[0-9]{1,9}")
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")
_NAMES_SHOWN = 20


def split_columns(text: str | None) -> list[str]:
    """`A,B,...` as one row of CSV, so that quotes can hold a name with a comma."""
    if text is None:
        return []
    try:
        columns = [name.strip() for name in next(csv.reader([text], skipinitialspace=True))]
    except csv.Error:
        columns = []
    if not columns or not all(columns):
        raise InvalidInput(f"the columns are {text[:80]!r}; expected names, or numbers from 1, with commas between")
    return columns


def check_count(columns: Sequence[str], widths: set[int]) -> None:
    if len(columns) not in widths:
        message = f"{len(columns)} column(s) are picked; expected {either(widths)}, as the model takes"
        raise InvalidInput(message, code="wrong_shape")


def either(widths: set[int]) -> str:
    return " or ".join(map(str, sorted(widths)))


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")


def names_in(header: Row) -> list[str]:
    """numpy.savetxt starts its header with a hash."""
    return [header.cells[0].removeprefix("#").strip() or header.cells[0], *header.cells[1:]]


def find_header(rows: list[Row], columns: Sequence[str], width: int) -> Row | None:
    """The row that has the picked names, or None where all columns are picked by place."""
    wanted = {column.casefold() for column in columns if not _PLACE.fullmatch(column)}
    if not wanted:
        return None
    candidates = [row for row in rows[:SAMPLE_ROWS] if are_names(row.cells) or wanted <= _folded(row)]
    if not candidates:
        raise InvalidInput(f"the file has no header to find {min(wanted)[:40]!r} in; expected column numbers from 1")
    return max(candidates, key=lambda row: (len(wanted & _folded(row)), min(len(row.cells), width)))


def _folded(header: Row) -> set[str]:
    return {name.casefold() for name in names_in(header)}


def find_column(column: str, names: Sequence[str], width: int) -> int:
    """A picked column's index."""
    if _PLACE.fullmatch(column):
        if not 1 <= int(column) <= width:
            raise InvalidInput(f"there is no column {column}; expected a number from 1 to {width}")
        return int(column) - 1
    found = [index for index, name in enumerate(names) if name == column]
    found = found or [index for index, name in enumerate(names) if name.casefold() == column.casefold()]
    if not found:
        expected = f"one of {listed(names)}, or " if names else ""
        raise InvalidInput(f"no column is named {column[:40]!r}; expected {expected}a number from 1 to {width}")
    if len(found) > 1:
        raise InvalidInput(f"{len(found)} columns are named {column[:40]!r}; pick one by its number from 1")
    return found[0]


def find_known(rows: list[Row], known: Sequence[str]) -> tuple[Row, list[list[int]]] | None:
    """The header with the most of a model's names, and each name's columns in it. None where no row has any."""
    headers = [row for row in rows[:SAMPLE_ROWS] if are_names(row.cells)] if known else []
    found = [(header, match_names(known, names_in(header))) for header in headers]
    best = max(found, key=lambda each: sum(map(bool, each[1])), default=None)
    return best if best and any(best[1]) else None


def match_names(known: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """Each known name's columns. Capitals, spacing and a unit that only one side states matter only as a tie-break."""
    exact: dict[str, list[int]] = {}
    plain: dict[str, list[int]] = {}
    without_unit: dict[str, list[int]] = {}
    for column, name in enumerate(names):
        for index, key in (exact, name), (plain, _plain(name)), (without_unit, _plain(_UNIT.sub("", name[:200]))):
            index.setdefault(key, []).append(column)
    return [
        exact.get(name)
        or plain.get(_plain(name))
        or without_unit.get(_plain(name))
        or plain.get(_plain(_UNIT.sub("", name)), [])
        for name in known
    ]


def _plain(name: str) -> str:
    return re.sub(r"[\s_()\[\]-]", "", name.casefold()) or name
