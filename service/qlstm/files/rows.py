"""CSV text to rows of cells, with the separator that fits it."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from statistics import mode
from typing import NamedTuple

from qlstm.errors import InvalidInput
from qlstm.files.cells import GROUPED_NUMBER, NUMBER, is_value

# The comma is last so that it loses a tie.
_SEPARATORS = ";\t| ,"
SAMPLE_ROWS = 200
_LINES_SHOWN = 10


class Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at the end
    written: int  # cells, with those

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Body(NamedTuple):
    """The rows that are steps, and the names above them, if any."""

    rows: list[Row]
    names: list[str]

    def name(self, column: int) -> str:
        return self.names[column] if column < len(self.names) else ""

    def label(self, column: int) -> str:
        name = self.name(column)
        return f"column {column + 1} ({name[:40]!r})" if name else f"column {column + 1}"


def name_lines(lines: list[int]) -> str:
    more = len(lines) - _LINES_SHOWN
    return ", ".join(f"line {line}" for line in sorted(lines)[:_LINES_SHOWN]) + (
        f" and {more:,} more" if more > 0 else ""
    )


def find_separator(text: str) -> str:
    return max(_SEPARATORS, key=lambda candidate: _fit(text, candidate))


def split_rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that hold anything."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(reader.line_num, cells, len(raw))
    except csv.Error as error:
        raise InvalidInput(f"line {reader.line_num}: {error}; expected rows of numbers") from error


def usual_width(rows: list[Row]) -> int:
    """The commonest number of cells. Later rows win a tie, since titles come first."""
    return mode(len(row.cells) for row in reversed(rows)) if rows else 0


def _fit(text: str, separator: str) -> tuple[int, int]:
    """The digits that end up in whole values, and then the count of numbers."""
    try:
        rows = list(islice(split_rows(text, separator), SAMPLE_ROWS))
    except InvalidInput:
        return -1, 0
    width = usual_width(rows)
    # Words count against a row of another width, or a title could decide.
    data = [row for row in rows if len(row.cells) == width or all(map(is_value, row.cells))]
    values = [cell for row in data for cell in row.cells if is_value(cell) or GROUPED_NUMBER.fullmatch(cell)]
    return sum(map(str.isdigit, "".join(values))), sum(bool(NUMBER.fullmatch(cell)) for cell in values)
