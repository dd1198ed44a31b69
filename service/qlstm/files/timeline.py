"""The order in which a table's rows run: a stream for each device, oldest first."""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.files.cells import NUMBER, TIME, TIME_NAME
from qlstm.files.rows import Body, Row, name_lines
from qlstm.files.times import are_unix_times, has_clock, is_clock, readings
from qlstm.model import Array

_GAP = 1.5  # times the usual interval
_HOUR = 3600
_DEVICE_NAME = re.compile(r"(.*[ _])?(id|device|sensor|station|node|unit|machine|serial)(id)?", re.IGNORECASE)
_USE_BY = "give each a stream with `qlstm run --by COLUMN`"


class Timeline(NamedTuple):
    streams: list[Array]  # Each holds the indices of its rows, oldest first.
    headings: list[str]  # of the device's and the time's columns, where the rows are split by device
    labels: list[list[str]]  # Each row's cells in those columns

    @property
    def order(self) -> Array:
        return np.concatenate(self.streams)

    def in_file_order(self, steps: Array) -> Array:
        """From the streams' steps, one stream after another, to the file's rows."""
        return steps[np.argsort(self.order)]


def counts_time(body: Body, column: int, by_device: bool) -> bool:
    """Whether a column of plain numbers holds times. It takes two of three signs: its name, its size and its order."""
    named = bool(TIME_NAME.fullmatch(body.name(column)))
    if not (named or are_unix_times([body.rows[0].cell(column)])):  # This spares most columns a pass over all rows.
        return False
    cells = [row.cell(column) for row in body.rows]
    if not all(map(NUMBER.fullmatch, cells)) or not ((unix := are_unix_times(cells)) or named):
        return False
    steps = np.diff([float(cell.replace(",", ".")) for cell in cells])
    ordered = by_device or bool((steps >= 0).all() or (steps <= 0).all())
    return (named and unix) or (ordered and (named or bool(steps.any())))


def read_timeline(body: Body, others: Sequence[int], device: int | None) -> tuple[Timeline, list[str]]:
    """`others` are the columns that are neither the model's inputs nor the device. It gives notes too."""
    groups = _by_device(body, device)
    columns = _time_columns(body, others, device is not None)
    notes: list[str] = []
    if columns:
        cells = [" ".join(row.cell(column) for column in columns) for row in body.rows]
        cells = [cell if all(map(row.cell, columns)) else "" for cell, row in zip(cells, body.rows, strict=True)]
        if (seconds := _best_reading(body, cells, groups)) is None:
            notes = [f"cannot read the times in {body.label(columns[0])}, so the rows run in the file's order"]
        else:
            if device is None:
                _check_one_device(body, [column for column in others if column not in columns], cells)
            groups, notes = _oldest_first(body.rows, cells, seconds, groups)
    shown = [] if device is None else [device, *columns]
    headings = [body.name(column) or ("device" if column == device else "time") for column in shown]
    return Timeline(groups, headings, [list(map(row.cell, shown)) for row in body.rows if shown]), notes


def _by_device(body: Body, device: int | None) -> list[Array]:
    if device is None:
        return [np.arange(len(body.rows))]
    groups: dict[str, list[int]] = {}
    for index, row in enumerate(body.rows):
        if not row.cell(device):
            raise InvalidInput(f"line {row.line}, {body.label(device)} is empty; expected the device's name")
        groups.setdefault(row.cell(device), []).append(index)
    return [np.array(group) for group in groups.values()]


def _time_columns(body: Body, others: Sequence[int], by_device: bool) -> list[int]:
    """The column that tells the most rows apart, or a date's and a clock's."""
    first = {column: next(filter(None, (row.cell(column) for row in body.rows)), "") for column in others}
    written = [column for column in others if TIME.fullmatch(first[column])]
    counted = [column for column in others if counts_time(body, column, by_device)]
    dates = [column for column in written if not has_clock(first[column])]
    dates += [column for column in counted if len(first[column]) == len("20240131")]
    choices = [[day, clock] for day in dates[:1] for clock in written if is_clock(first[clock])]
    choices += [[column] for column in written + counted]
    return max(choices, key=lambda choice: len({tuple(map(row.cell, choice)) for row in body.rows}), default=[])


def _intervals(seconds: Array) -> tuple[Array, float, bool]:
    """The intervals in the direction that most of them take, the usual one, and whether that is newest first."""
    steps = np.diff(seconds[np.isfinite(seconds)])
    backwards = bool(np.sign(steps).sum() < 0)
    steps = -steps if backwards else steps
    forward = np.sort(steps[steps > 0])
    return steps, float(forward[(len(forward) - 1) // 2]) if len(forward) else 0, backwards


def _best_reading(body: Body, cells: list[str], groups: list[Array]) -> Array | None:
    """A date such as 01/02/24 is read in the way that makes the times most regular."""
    best: dict[tuple[int, int], list[tuple[Array, list[bool]]]] = {}
    for seconds in readings(cells) if any(cells) else ():
        found = [_intervals(seconds[group]) for group in groups]
        reversals = sum(int((steps < 0).sum()) for steps, _, _ in found)
        gaps = sum(int((steps > _GAP * usual).sum()) for steps, usual, _ in found)
        best.setdefault((reversals, gaps), []).append((seconds, [backwards for _, _, backwards in found]))
    if not best:
        return None
    (seconds, directions), *rivals = best[min(best)]
    if not min(best)[0] and any(other != directions for _, other in rivals):
        raise InvalidInput(
            f"line {body.rows[0].line} holds {cells[0][:40]!r}, and the order of the rows depends on which number is "
            "the day; expected dates such as 2024-01-31"
        )
    return seconds


def _check_one_device(body: Body, others: Sequence[int], times: list[str]) -> None:
    """Times that repeat throughout, but never for one value of another column, are those of several devices."""
    if len(set(times)) > 0.75 * len(times):
        return
    for column in others:
        cells = [row.cell(column) for row in body.rows]
        named = _DEVICE_NAME.fullmatch(body.name(column)) or not any(map(NUMBER.fullmatch, cells))
        if named and 2 * len(set(cells)) <= len(cells) == len(set(zip(cells, times, strict=True))):
            raise InvalidInput(
                f"the times repeat for each value of {body.label(column)}. If those are devices, {_USE_BY}"
            )


def _oldest_first(
    rows: list[Row], cells: list[str], seconds: Array, groups: list[Array]
) -> tuple[list[Array], list[str]]:
    streams, turned = [], False
    gaps: dict[int, str] = {}
    repeats: list[int] = []
    clock_changes: list[int] = []
    for group in groups:
        steps, usual, backwards = _intervals(seconds[group])
        streams.append(group[::-1] if backwards else group)
        turned |= backwards
        timed = group[np.isfinite(seconds[group])]
        for place in np.flatnonzero((steps <= 0) | (steps > _GAP * usual)):
            above, index, step = timed[place], timed[place + 1], steps[place]
            line = rows[index].line
            if step > 0:
                gaps[line] = f"{_duration(step, cells[index])} where {_duration(usual, cells[index])} is usual"
            elif step == 0:
                repeats.append(line)
            elif _ends_summer_time(cells[index], seconds[index], step, usual):
                clock_changes.append(line)
            else:
                raise InvalidInput(
                    f"line {line} holds the time {cells[index][:40]!r}, which is out of order after "
                    f"{cells[above][:40]!r} on line {rows[above].line}. "
                    f"Sort the rows or, for several devices, {_USE_BY}"
                )
    notes = ["the newest row comes first, so the rows run from the last one up"] * turned
    if gaps:
        notes.append(
            f"the times have a gap before {name_lines(list(gaps))} (the first is {gaps[min(gaps)]}). "
            "The model takes the rows as evenly spaced, so its output after a gap may be wrong"
        )
    if repeats:
        notes.append(f"the time is repeated on {name_lines(repeats)}; each row still runs as a step")
    if clock_changes:
        notes.append(f"the clock goes back an hour on {name_lines(clock_changes)}, as when summer time ends")
    if untimed := [row.line for row, cell in zip(rows, cells, strict=True) if not cell]:
        notes.append(f"there is no time on {name_lines(untimed)}; each row still runs in its place")
    return streams, notes


def _ends_summer_time(cell: str, seconds: float, step: float, usual: float) -> bool:
    at_night = not 4 * _HOUR < seconds % (24 * _HOUR) < 23 * _HOUR
    return has_clock(cell) and at_night and abs(step + _HOUR - usual) < usual / 2


def _duration(seconds: float, cell: str) -> str:
    """Plain numbers other than Unix times have no known unit."""
    if seconds > 1e12 or (NUMBER.fullmatch(cell) and not are_unix_times([cell])):
        return f"{seconds:g}"
    return str(timedelta(seconds=round(seconds, 3)))
