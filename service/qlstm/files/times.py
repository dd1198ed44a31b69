"""The cells of a column of times to seconds."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache

import numpy as np

from qlstm.files.cells import NUMBER
from qlstm.model import Array

_DAY = 86_400
_UNIX_SECONDS = (9e8, 4.2e9)  # These are the years 1998 to 2103.
_CLOCK = re.compile(
    r"""(?P<hour>\d+):(?P<minute>\d\d)(:(?P<second>\d\d))?([.,:](?P<fraction>\d+))?
    (\ ?(?P<half>[AP])\.?M\b\.?)? (\ ?[A-Z]{1,4})? (\ ?(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?""",
    re.IGNORECASE | re.VERBOSE,
)
_CLOCK_WITHOUT_COLONS = re.compile(r"(?<=\d)[T_ ](\d\d)[-.]?(\d\d)[-.]?(\d\d)(?![\d:])")
_DIGITS_ONLY = re.compile(r"((?:19|20)\d\d[01]\d[0-3]\d)(?:([0-2]\d)([0-5]\d)([0-5]\d)?)?")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


def are_unix_times(cells: Sequence[str]) -> bool:
    """Whether all are numbers of seconds, or of milli-, micro- or nanoseconds, from 1970 to a year near ours."""
    return all(map(NUMBER.fullmatch, cells)) and _unix_unit(_numbers(cells)) is not None


def has_clock(cell: str) -> bool:
    return bool(_CLOCK.search(cell))


def is_clock(cell: str) -> bool:
    return bool(_CLOCK.fullmatch(cell))


def readings(cells: Sequence[str]) -> Iterator[Array]:
    """Seconds, with NaN for an empty cell, for each order of day, month and year that fits all the cells."""
    filled = [cell for cell in cells if cell]
    for values in _readings(filled):
        seconds = np.full(len(cells), np.nan)
        seconds[[bool(cell) for cell in cells]] = values
        yield seconds


def _readings(cells: Sequence[str]) -> Iterator[Array]:
    if all(compact := [_DIGITS_ONLY.fullmatch(cell) for cell in cells]):
        cells = ["{} {}:{}:{}".format(*match.groups("00")) for match in compact if match]
    elif all(map(NUMBER.fullmatch, cells)):
        yield (values := _numbers(cells)) / (_unix_unit(values) or 1)
        return
    dates, seconds = zip(*map(_split, cells), strict=True)
    clocks = np.array(seconds)
    if not any(dates):  # A clock with no date starts again at midnight.
        yield np.unwrap(clocks, period=_DAY) if clocks.max() < _DAY else clocks
        return
    for order in ("dmy", "ymd") if "." in dates[0] else ("dmy", "mdy", "ymd"):
        with suppress(ValueError, OverflowError):
            yield np.array([_day(each, order) for each in dates], np.float64) * _DAY + clocks


def _numbers(cells: Sequence[str]) -> Array:
    return np.array([float(cell.replace(",", ".")) for cell in cells])


def _unix_unit(values: Array) -> float | None:
    least, most = _UNIX_SECONDS
    return next(
        (unit for unit in (1, 1e3, 1e6, 1e9) if least < values.min() / unit <= values.max() / unit < most), None
    )


def _split(cell: str) -> tuple[str, float]:
    """The text of the date, and the seconds from its midnight in UTC."""
    cell = cell if ":" in cell else _CLOCK_WITHOUT_COLONS.sub(r" \1:\2:\3", cell)
    if not (clock := _CLOCK.search(cell)):
        return cell, 0
    hour, minute, second = (float(clock[part] or 0) for part in ("hour", "minute", "second"))
    if clock["fraction"] and not clock["second"]:  # A stopwatch writes minutes and seconds.
        hour, minute, second = 0, hour, minute
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] in "Pp")
    zone = (60 * int(clock["hours"] or 0) + int(clock["minutes"] or 0)) * (-1 if clock["sign"] == "-" else 1)
    seconds = 3600 * hour + 60 * (minute - zone) + second + float(f"0.{clock['fraction'] or 0}")
    return f"{cell[: clock.start()]} {cell[clock.end() :]}".strip(), seconds


@lru_cache(1024)
def _day(text: str, order: str) -> int:
    """The day's number. `order` decides only what the text leaves open."""
    numbers = re.findall(r"\d+", text)
    if len(numbers) == 1 and "day" in text.lower().split()[-1]:
        return int(numbers[0])
    if len(numbers) == 1 and len(digits := numbers[0]) == 8:
        numbers = [digits[:4], digits[4:6], digits[6:]]
    words = [word[:3] for word in re.findall(r"[^\W\d_]+", text.lower())]
    months = [_MONTHS.index(word) + 1 for word in words if word in _MONTHS]
    parts = {"m": months[-1]} if months else {}
    if not parts and len(numbers) < 3 and any(len(word) == 3 for word in words):
        raise ValueError(f"{text!r} has no English month")
    if years := [number for number in numbers if len(number) == 4]:
        order = "ymd" if numbers[0] == years[0] else order.replace("ymd", "dmy")
        parts["y"] = int(years[0])
        numbers.remove(years[0])
    if len(numbers) == 1:
        order = "d" if "m" in parts else "m"
    parts |= zip([part for part in order if part not in parts], map(int, numbers), strict=False)
    year = parts.get("y", 2000)
    return date(year + 2000 * (year < 100), parts.get("m", 0), parts.get("d", 1)).toordinal()
