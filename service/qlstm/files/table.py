"""A table of numbers from CSV text, as spreadsheets and people write it. What could mean two things is refused."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.model import Array

# The comma is last so that it loses a tie: "1,5;2,5" has two numbers either way.
_SEPARATORS = ";\t| ,"
_SAMPLE_ROWS = 50

_NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# A damaged or missing value, which must not pass for a column's name.
_VALUE_LIKE = re.compile(
    r"""[^\w#]*\d               # 5%, $5
    | \D+\s-?\d+[.,]\d+$        # about 0.5
    | \#\S+[!?]$                # a spreadsheet's error
    | \W*(nan|inf|infinity|n/?a|null|none|true|false)?$""",
    re.IGNORECASE | re.VERBOSE,
)


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(text: str, widths: set[int]) -> Array:
    """Float32 [rows, columns], where the number of columns is one of `widths`."""
    if "\0" in text:
        raise InvalidInput("the file holds zero bytes, as UTF-16 does; expected a file saved as CSV UTF-8")
    separator = max(_SEPARATORS, key=lambda candidate: _numbers_found(text, candidate))
    rows = _below_header(list(_rows(text, separator)))
    width = len(rows[0].cells)
    for row in rows:
        _check_row(row, {width} & widths or widths)
    if width == 1:
        _check_no_gaps(rows, text)
    _check_decimal_mark(rows, separator if width > 1 else ",")
    _check_numbered_header(rows)
    with np.errstate(over="ignore"):
        return np.array([[float(cell.replace(",", ".")) for cell in row.cells] for row in rows], np.float32)


def _rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that hold anything, without their empty cells at the end."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise InvalidInput(f"line {reader.line_num}: {error}; expected rows of numbers") from error


def _numbers_found(text: str, separator: str) -> int:
    """How well a separator fits. Rows with words do not count, or a title could decide."""
    try:
        rows = list(islice(_rows(text, separator), _SAMPLE_ROWS))
    except InvalidInput:
        return -1
    data = [row for row in rows if _VALUE_LIKE.match(row.cells[0])]
    return sum(bool(_NUMBER.fullmatch(cell)) for row in data for cell in row.cells)


def _below_header(rows: list[Row]) -> list[Row]:
    """Drop everything down to the last row of names above the first row of numbers."""
    start = 0
    for index, row in enumerate(rows):
        if all(map(_NUMBER.fullmatch, row.cells)):
            break
        if not any(map(_VALUE_LIKE.match, filter(None, row.cells))):
            start = index + 1
    else:
        # No row is sound, so the error should be about the first that has a value.
        start = next((i for i, row in enumerate(rows) if any(map(_VALUE_LIKE.match, filter(None, row.cells)))), start)
    if start == len(rows):
        raise InvalidInput("the file has no row of numbers; expected one for each step")
    return rows[start:]


def _check_row(row: Row, widths: set[int]) -> None:
    for column, cell in enumerate(row.cells, start=1):
        if not _NUMBER.fullmatch(cell):
            found = f"holds {cell[:40]!r}" if cell else "is empty"
            raise InvalidInput(f"line {row.line}, column {column} {found}; expected a plain number such as -1234.5")
    count = len(row.cells)
    if count not in widths:
        advice = ""
        if count - 1 in widths:
            advice += ". Remove any column of times or row numbers"
        if any(width < count <= 2 * width for width in widths):
            advice += ". If commas mark decimals, write points instead"
        expected = " or ".join(map(str, sorted(widths)))
        raise InvalidInput(f"line {row.line} has {count} values; expected {expected}{advice}", code="wrong_shape")


def _check_no_gaps(rows: list[Row], text: str) -> None:
    """In a single column, spreadsheets write a missing value as a blank line, and pandas as two quotes."""
    gaps = [above.line + 1 for above, below in pairwise(rows) if below.line > above.line + 1]
    if len(gaps) == len(rows) - 1 > 1:  # double spacing
        gaps = []
    above_the_values = rows[0].line - 1
    gaps += [line for line, raw in enumerate(text.split("\n"), start=1) if raw == '""' and line >= above_the_values]
    if gaps:
        raise InvalidInput(
            f"line {min(gaps)} is empty, which in a single column may be a missing value; fill it in or delete it"
        )


def _check_decimal_mark(rows: list[Row], separator: str) -> None:
    points, commas = ([(row.line, cell) for row in rows for cell in row.cells if mark in cell] for mark in ".,")
    if points and commas:
        raise InvalidInput(
            f"line {points[0][0]} holds {points[0][1]!r} and line {commas[0][0]} holds {commas[0][1]!r}; "
            "expected one decimal mark throughout, and no thousands separators"
        )
    # Semicolons go with decimal commas, and every other separator with points.
    unusual = points if separator == ";" else commas
    if unusual and all(_THOUSANDS.fullmatch(cell) for _, cell in unusual):
        line, cell = unusual[0]
        raise InvalidInput(
            f"line {line} holds {cell!r}, whose mark may be for decimals or for thousands; "
            "expected commas between values, decimal points and no thousands separators"
        )


def _check_numbered_header(rows: list[Row]) -> None:
    """pandas names columns 0, 1, 2... by default, and writes every float with a point or an exponent."""
    first = rows[0]
    if len(rows) == 1 or first.cells != [str(column) for column in range(len(first.cells))]:
        return
    if not any(cell.lstrip("+-").isdecimal() for cell in chain.from_iterable(row.cells for row in rows[1:])):
        raise InvalidInput(
            f"line {first.line} counts the columns from 0, so it may be a header or a step; "
            "delete it if it is a header, or write its first value as 0.0"
        )
