"""A table of numbers from CSV text, as loggers and spreadsheets write it. What could mean two things is refused."""

import re
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from statistics import mode
from typing import NamedTuple

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.files.cells import NUMBER, SUMMARY_NAME, TIME, TIME_NAME, are_dashes, are_names, is_value
from qlstm.files.columns import check_count, either, find_column, find_header, find_known, listed, match_names, names_in
from qlstm.files.missing import check_missing_codes
from qlstm.files.rows import Body, Row, find_separator, split_rows, usual_width
from qlstm.files.timeline import Timeline, counts_time, read_timeline
from qlstm.files.times import are_unix_times
from qlstm.model import Array, Model

_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_PICK = "Pick the model's inputs with --columns"


class Table(NamedTuple):
    values: Array  # in the order in which they run
    notes: list[str]  # on what was left out unasked, or looks wrong
    names: list[str]  # of the columns that were read, if each has a name of its own
    timeline: Timeline


class Inputs(NamedTuple):
    """What a table's reader needs to know of a model."""

    size: int
    audio: bool = False  # One column of samples will also do.
    calibrated: Sequence[str] = ()  # The names of the calibration file's columns
    ports: Sequence[str] = ()  # The ports' names, if each takes one value
    tokens: bool = False

    @classmethod
    def of(cls, model: Model) -> "Inputs":
        audio = bool(model.sample_rate) and len(model.inputs) == 1
        ports = [port.name for port in model.inputs] if len(model.inputs) == model.input.size else []
        return cls(model.input.size, audio, model.columns, ports, any(port.vocabulary for port in model.inputs))

    @property
    def widths(self) -> set[int]:
        return {1, self.size} if self.audio else {self.size}


def read_table(text: str, inputs: Inputs, columns: Sequence[str] = (), by: str | None = None) -> Table:
    """Float32 [rows, columns]. `columns` picks and orders them, and `by` is the column that names each row's device."""
    if "\0" in text:
        raise InvalidInput("the file holds zero bytes; expected text in UTF-8, Windows-1252, or UTF-16 with a BOM")
    separator = find_separator(text)
    rows = list(split_rows(text, separator))
    if not any(NUMBER.search(cell) for row in rows for cell in row.cells):
        raise _no_numbers()
    device = None if by is None else _device_column(rows, by, separator)
    notes: list[str] = []
    if columns:
        check_count(columns, inputs.widths)
        body, kept = _picked_columns(rows, find_header(rows, columns, _data_width(rows)), columns, separator)
    elif known := _known_columns(rows, inputs, separator):
        body, kept = known
        if unused := [name for column, name in enumerate(body.names) if name and column not in (*kept, device)]:
            notes = [f"read the model's columns by name, and left out {listed(unused)}"]
    else:
        body, kept, notes = _all_but_times(rows, inputs, separator, device)
        notes += _compare_names(body, kept, inputs)
    if device in kept:
        raise InvalidInput(f"{body.label(device)} is one of the model's inputs; expected --by to name another column")
    steps = [_numbers_in(row, kept) for row in body.rows]
    single = all(len(row.cells) == 1 for row in body.rows)
    if single:
        _check_no_gaps(steps, text)
    _check_decimal_mark(steps, "," if single else separator)
    _check_numbered_header(body.rows[0], steps[1:])
    with np.errstate(over="ignore"):
        values = np.array([[float(cell.replace(",", ".")) for cell in row.cells] for row in steps], np.float32)
    if not (inputs.audio or inputs.tokens):
        notes += check_missing_codes(values, body, kept)
    others = sorted(set(range(max(len(row.cells) for row in body.rows))) - {*kept, device})
    timeline, remarks = read_timeline(body, others, device)
    names = [body.name(column) for column in kept]
    named = all(names) and len(set(names)) == len(names) == inputs.size and not inputs.audio
    return Table(values[timeline.order], notes + remarks, names if named else [], timeline)


def _data_rows(rows: list[Row]) -> list[Row]:
    return [row for row in rows if any(map(NUMBER.fullmatch, row.cells))] or rows


def _data_width(rows: list[Row]) -> int:
    return usual_width(_data_rows(rows))


def _header_names(header: Row | None, separator: str) -> list[str]:
    names = names_in(header) if header else []
    return names[1:] if separator == " " and names[:1] == ["#"] else names


def _device_column(rows: list[Row], by: str, separator: str) -> int:
    width = _data_width(rows)
    return find_column(by, _header_names(find_header(rows, [by], width), separator), width)


def _known_columns(rows: list[Row], inputs: Inputs, separator: str) -> tuple[Body, list[int]] | None:
    """The model's columns, if a header above the steps has them all."""
    for known in inputs.calibrated, inputs.ports:
        if not (found := find_known(rows, known)) or not all(found[1]):
            continue
        header = found[0]
        places = match_names(known, _header_names(header, separator))
        if len({place[0] for place in places if place}) < len(known):
            continue
        for name, place in zip(known, places, strict=True):
            if len(place) > 1:
                raise InvalidInput(f"{len(place)} columns on line {header.line} are named {name[:40]!r}. {_PICK}")
        above = (row for row in rows if row.line < header.line)
        if not any(all(NUMBER.fullmatch(row.cell(place[0])) for place in places) for row in above):
            return _picked_columns(rows, header, [str(place[0] + 1) for place in places], separator)
    return None


def _compare_names(body: Body, kept: list[int], inputs: Inputs) -> list[str]:
    """Columns are taken in their order only if the header does not speak against it."""
    known, names = inputs.calibrated or inputs.ports, [body.name(column) for column in kept]
    if not any(names) or not (inputs.calibrated or len(known) > 1):
        return []
    places = match_names(known, names)
    found = f"the header has {listed(names)}, and the model's columns are {listed(known)}"
    moved = any(place and index not in place for index, place in enumerate(places))
    if moved or (inputs.calibrated and any(places) and not all(places)):
        raise InvalidInput(f"{found}. {_PICK}, in that order, or rename them")
    return [] if all(places) else [f"{found}, so they are taken in the file's order"]


def _no_numbers() -> InvalidInput:
    return InvalidInput("the file has no row of numbers; expected one for each step")


def _below_header(rows: list[Row], is_step: Callable[[Row], bool]) -> Body:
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
    return Body(rows[headers[-1] + 1 if headers else 0 :], next(fitting, []))


def _picked_columns(
    rows: list[Row], header: Row | None, columns: Sequence[str], separator: str
) -> tuple[Body, list[int]]:
    data = _data_rows(rows)
    width, written = usual_width(data), mode(row.written for row in reversed(data))
    names = _header_names(header, separator)
    if header:
        rows = [row for row in rows if row.line > header.line]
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
    return body._replace(names=names or body.names), kept


def _all_but_times(
    rows: list[Row], inputs: Inputs, separator: str, device: int | None
) -> tuple[Body, list[int], list[str]]:
    def is_step(row: Row) -> bool:
        cells = [cell for column, cell in enumerate(row.cells) if column != device]
        return all(map(is_value, cells)) and any(map(NUMBER.fullmatch, cells))

    body, widths = _below_header(rows, is_step), inputs.widths
    width = len(body.rows[0].cells)
    times = [column for column, cell in enumerate(body.rows[0].cells) if TIME.fullmatch(cell) and column != device]
    kept = [column for column in range(width) if column not in (*times, device)]
    counters = [column for column in kept if counts_time(body, column, device is not None)]
    if len(kept) in widths:  # Unix times are no input, even where they would make up for a missing column.
        timed = [column for column in counters if TIME_NAME.fullmatch(body.name(column))]
        counters = [column for column in timed if are_unix_times([body.rows[0].cell(column)])]
    elif len(kept) - len(counters) not in widths:
        counters = []
    times, kept = sorted(times + counters), [column for column in kept if column not in counters]
    if len(kept) not in widths:
        if len(kept) < min(widths):
            named = max((len(row.cells) for row in rows if row.line < body.rows[0].line), default=0)
            _numbers_in(body.rows[0], [*kept, *range(width, min(named, body.rows[0].written))])
        raise _wrong_width(body, len(kept), times, inputs, separator)
    for row in body.rows:
        if len(row.cells) > width:
            raise InvalidInput(f"line {row.line} has {len(row.cells)} values; expected {width}", code="wrong_shape")
    _check_no_totals(body, times)
    return body, kept, [f"left out {body.label(column)}, which holds dates or times" for column in times]


def _check_no_totals(body: Body, times: list[int]) -> None:
    """A row of totals has numbers where steps do, so only its label in another column gives it away."""
    for row in body.rows:
        for column in times:
            if (cell := row.cell(column)) and not is_value(cell):
                raise InvalidInput(f"line {row.line}, column {column + 1} holds {cell[:40]!r}; expected a date or time")
    first, last = (next(filter(None, row.cells)) for row in (body.rows[0], body.rows[-1]))
    if SUMMARY_NAME.fullmatch(last) and not SUMMARY_NAME.fullmatch(first):
        raise InvalidInput(f"line {body.rows[-1].line} starts with {last!r}, so it seems to be no step; delete it")


def _wrong_width(body: Body, count: int, times: list[int], inputs: Inputs, separator: str) -> InvalidInput:
    first, widths = body.rows[0], inputs.widths
    besides = " besides its date or time" if times else ""
    message = f"line {first.line} has {count} values{besides}; expected {either(widths)}"
    if any(places := match_names(known := inputs.calibrated or inputs.ports, body.names)) and not all(places):
        missing = [name for name, place in zip(known, places, strict=True) if not place]
        message += f", and the header lacks {listed(missing)}"
    if count > min(widths):
        message += f". {_PICK}" + (f", from {listed(body.names)}" if body.names else ", by their numbers from 1")
        if count - 1 in widths and not times:
            message += ", leaving out any column of times or row numbers"
        whole = all(cell.lstrip("+-").isdecimal() or TIME.fullmatch(cell) for row in body.rows for cell in row.cells)
        if separator == "," and whole and not body.names and any(width < count <= 2 * width for width in widths):
            message += ". If commas mark decimals, write points instead"
    return InvalidInput(message, code="wrong_shape")


def _numbers_in(row: Row, columns: list[int]) -> Row:
    cells = [row.cells[column] for column in columns if column < len(row.cells)]
    if len(cells) == len(columns) and all(map(NUMBER.fullmatch, cells)):
        return Row(row.line, cells, row.written)
    column = next(column for column in columns if not NUMBER.fullmatch(row.cell(column)))
    if column >= row.written:
        message = f"line {row.line} has {len(row.cells)} values; expected {max(columns) + 1}"
        raise InvalidInput(message, code="wrong_shape")
    found = f"holds {row.cell(column)[:40]!r}" if row.cell(column) else "is empty"
    raise InvalidInput(f"line {row.line}, column {column + 1} {found}; expected a plain number such as -1234.5")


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
