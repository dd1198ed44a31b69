"""A table of numbers from CSV text, as loggers and spreadsheets write it. What could mean two things is refused."""

import re
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from statistics import mode
from typing import NamedTuple

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.files.cells import NUMBER, SUMMARY_NAME, TIME, TIME_NAME, are_dashes, are_names, is_value
from qlstm.files.columns import check_count, either, find_column, find_header, listed, names_in
from qlstm.files.rows import Row, find_separator, split_rows, usual_width
from qlstm.model import Array

_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_PICK = "Pick the model's inputs with --columns"


class Table(NamedTuple):
    values: Array
    notes: list[str]  # on what was left out unasked


class _Body(NamedTuple):
    """The rows that are steps, and the names above them, if any."""

    rows: list[Row]
    names: list[str]

    def label(self, column: int) -> str:
        name = self.names[column] if column < len(self.names) else ""
        return f"column {column + 1} ({name[:40]!r})" if name else f"column {column + 1}"


def read_table(text: str, widths: set[int], columns: Sequence[str] = ()) -> Table:
    """Float32 [rows, columns], where the number of columns is one of `widths`. `columns` picks and orders them."""
    if "\0" in text:
        raise InvalidInput("the file holds zero bytes; expected text in UTF-8, Windows-1252, or UTF-16 with a BOM")
    separator = find_separator(text)
    rows = list(split_rows(text, separator))
    if not any(NUMBER.search(cell) for row in rows for cell in row.cells):
        raise _no_numbers()
    notes: list[str] = []
    if columns:
        check_count(columns, widths)
        body, kept = _picked_columns(rows, columns, separator)
    else:
        body, kept, notes = _all_but_times(rows, widths, separator)
    steps = [_numbers_in(row, kept) for row in body.rows]
    single = all(len(row.cells) == 1 for row in body.rows)
    if single:
        _check_no_gaps(steps, text)
    _check_decimal_mark(steps, "," if single else separator)
    _check_numbered_header(body.rows[0], steps[1:])
    with np.errstate(over="ignore"):
        values = np.array([[float(cell.replace(",", ".")) for cell in row.cells] for row in steps], np.float32)
    return Table(values, notes)


def _no_numbers() -> InvalidInput:
    return InvalidInput("the file has no row of numbers; expected one for each step")


def _below_header(rows: list[Row], is_step: Callable[[Row], bool]) -> _Body:
    """Drop everything down to the last row of names above the first step."""
    first = next((index for index, row in enumerate(rows) if is_step(row)), None)
    if first is None:  # The error should then be about the first row that comes close.
        width = usual_width(rows)
        data = [index for index, row in enumerate(rows) if not are_names(row.cells)]
        if not data:
            raise _no_numbers()
        first = next((index for index in data if len(rows[index].cells) == width), data[0])
    timed = any(map(TIME.fullmatch, rows[first].cells))  # Dashes with no time are then units, not missing values.
    above = enumerate(rows[:first])
    headers = [index for index, row in above if are_names(row.cells) or (timed and are_dashes(row.cells))]
    fitting = (names_in(rows[index]) for index in headers if len(rows[index].cells) == len(rows[first].cells))
    return _Body(rows[headers[-1] + 1 if headers else 0 :], next(fitting, []))


def _picked_columns(rows: list[Row], columns: Sequence[str], separator: str) -> tuple[_Body, list[int]]:
    data = [row for row in rows if any(map(NUMBER.fullmatch, row.cells))] or rows
    width, written = usual_width(data), mode(row.written for row in reversed(data))
    header = find_header(rows, columns, width)
    names = names_in(header) if header else []
    if header:
        rows = [row for row in rows if row.line > header.line]
        names = names[1:] if separator == " " and names[0] == "#" else names
    widest = max((len(row.cells) for row in rows), default=0)
    kept = [find_column(column, names, max(widest, len(names))) for column in columns]
    body = _below_header(
        rows, lambda row: row.written >= written and all(NUMBER.fullmatch(row.cell(column)) for column in kept)
    )
    # A cell too many or too few would shift the picked columns.
    most = len(names) or max(len(body.names), body.rows[0].written, width)
    least = most if header and separator == " " else width
    for row in body.rows:
        if len(row.cells) > most or row.written < least:
            expected = f"{most}, as line {header.line} has names" if header else f"{width}, as in the other rows"
            raise InvalidInput(f"line {row.line} has {len(row.cells)} values; expected {expected}", code="wrong_shape")
    _check_no_totals(body, [column for column, cell in enumerate(body.rows[0].cells) if TIME.fullmatch(cell)])
    return body, kept


def _all_but_times(rows: list[Row], widths: set[int], separator: str) -> tuple[_Body, list[int], list[str]]:
    body = _below_header(rows, lambda row: all(map(is_value, row.cells)) and any(map(NUMBER.fullmatch, row.cells)))
    width = len(body.rows[0].cells)
    times = [column for column, cell in enumerate(body.rows[0].cells) if TIME.fullmatch(cell)]
    if width - len(times) not in widths:
        counters = [column for column in range(width) if _counts_time(body, column)]
        times = sorted(times + counters) if width - len(times) - len(counters) in widths else times
    kept = sorted(set(range(width)).difference(times))
    if len(kept) not in widths:
        if len(kept) < min(widths):
            named = max((len(row.cells) for row in rows if row.line < body.rows[0].line), default=0)
            _numbers_in(body.rows[0], [*kept, *range(width, min(named, body.rows[0].written))])
        raise _wrong_width(body, times, widths, separator)
    for row in body.rows:
        _numbers_in(row, kept)
        if len(row.cells) > width:
            raise InvalidInput(f"line {row.line} has {len(row.cells)} values; expected {width}", code="wrong_shape")
    _check_no_totals(body, times)
    return body, kept, [f"left out {body.label(column)}, which holds dates or times" for column in times]


def _check_no_totals(body: _Body, times: list[int]) -> None:
    """A row of totals has numbers where steps do, so only its label in another column gives it away."""
    for row in body.rows:
        for column in times:
            if (cell := row.cell(column)) and not is_value(cell):
                raise InvalidInput(f"line {row.line}, column {column + 1} holds {cell[:40]!r}; expected a date or time")
    first, last = (next(filter(None, row.cells)) for row in (body.rows[0], body.rows[-1]))
    if SUMMARY_NAME.fullmatch(last) and not SUMMARY_NAME.fullmatch(first):
        raise InvalidInput(f"line {body.rows[-1].line} starts with {last!r}, so it seems to be no step; delete it")


def _counts_time(body: _Body, column: int) -> bool:
    """Plain numbers, such as Unix times, are times if their header says so and they never fall."""
    if column >= len(body.names) or not TIME_NAME.fullmatch(body.names[column]):
        return False
    cells = [row.cell(column) for row in body.rows]
    if not all(map(NUMBER.fullmatch, cells)):
        return False
    return all(earlier <= later for earlier, later in pairwise(float(cell.replace(",", ".")) for cell in cells))


def _wrong_width(body: _Body, times: list[int], widths: set[int], separator: str) -> InvalidInput:
    first = body.rows[0]
    count = len(first.cells) - len(times)
    besides = " besides its date or time" if times else ""
    message = f"line {first.line} has {count} values{besides}; expected {either(widths)}"
    if count > min(widths):
        message += f". {_PICK}" + (f", from {listed(body.names)}" if body.names else ", by their numbers from 1")
        if count - 1 in widths and not times:
            message += ", leaving out any column of times or row numbers"
        whole = all(cell.lstrip("+-").isdecimal() or TIME.fullmatch(cell) for row in body.rows for cell in row.cells)
        if separator == "," and whole and not body.names and any(width < count <= 2 * width for width in widths):
            message += ". If commas mark decimals, write points instead"
    return InvalidInput(message, code="wrong_shape")


def _numbers_in(row: Row, columns: list[int]) -> Row:
    cells = [row.cell(column) for column in columns]
    for column, cell in zip(columns, cells, strict=True):
        if column >= row.written:
            message = f"line {row.line} has {len(row.cells)} values; expected {max(columns) + 1}"
            raise InvalidInput(message, code="wrong_shape")
        if not NUMBER.fullmatch(cell):
            found = f"holds {cell[:40]!r}" if cell else "is empty"
            raise InvalidInput(f"line {row.line}, column {column + 1} {found}; expected a plain number such as -1234.5")
    return row._replace(cells=cells)


def _check_no_gaps(rows: list[Row], text: str) -> None:
    """In a single column, spreadsheets write a missing value as a blank line, and pandas as two quotes."""
    gaps = [above.line + 1 for above, below in pairwise(rows) if below.line > above.line + 1]
    if len(gaps) == len(rows) - 1 > 1:  # double spacing
        gaps = []
    above_the_values = rows[0].line - 1
    gaps += [line for line, raw in enumerate(text.splitlines(), start=1) if raw == '""' and line >= above_the_values]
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


def _check_numbered_header(first: Row, below: list[Row]) -> None:
    """pandas names columns 0, 1, 2... by default, and writes every float with a point or an exponent."""
    numbers = list(filter(NUMBER.fullmatch, first.cells))
    if not below or any(map(TIME.fullmatch, first.cells)) or numbers != list(map(str, range(len(numbers)))):
        return
    if not any(cell.lstrip("+-").isdecimal() for cell in chain.from_iterable(row.cells for row in below)):
        raise InvalidInput(
            f"line {first.line} counts the columns from 0, so it may be a header or a step; "
            "delete it if it is a header, or write its first value as 0.0"
        )
