"""What a cell of a table holds: a number, a date or time, a damaged value, or a name."""

import re

NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?")
GROUPED_NUMBER = re.compile(r"[+-]?\d{1,3}([.,'\s]\d{3})+([.,]\d+)?")

_WORD = r"[^\W\d_]{3,10}\.?"
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)(\w*day)?|[a-z]{2}\."
_DATE = rf"""(({_WEEKDAY}),?\ )?
    ( \d{{1,4}}(?P<mark>[-/.])\d\d?(?P=mark)(\d{{4}}|\d\d?)
    | \d{{4}}[-/]\d\d | \d\d?/\d{{4}}
    | \d{{1,4}}(st|nd|rd|th|\.)?[-/\ ]?{_WORD}[-/\ ]?\d{{2,4}}
    | {_WORD}\ +\d\d?(st|nd|rd|th)?(,?\ \d{{4}}|(?=\ \d\d:))
    | \d{{8}}(?=[T_\ ]\d) )"""
_ZONE = r"(\ ?[AP]\.?M\.?)?(\ ?[A-Z]{1,4})?(\ ?[+-]\d\d?(:?\d\d)?)?"
_CLOCK = r"\d+:\d\d(:\d\d)?([.,:]\d+)?"
TIME = re.compile(
    rf"{_DATE}((T|_|,?\ +)({_CLOCK}|\d\d[-.]?\d\d[-.]?\d\d){_ZONE}(\ \d{{4}})?)? | (\d+\ days?,?\ )?{_CLOCK}{_ZONE}",
    re.IGNORECASE | re.VERBOSE,
)
TIME_NAME = re.compile(
    r"(unix|elapsed|utc|local)?[ _]?(time[ _]?(stamp)?|date[ _]?(time)?|epoch|unix|ts)(_([mun]?s|utc)| ?[(\[].*)?",
    re.IGNORECASE,
)
SUMMARY_NAME = re.compile(r"((grand |sub)?totals?|sum(me)?|mean|average|avg|min(imum)?|max(imum)?):?", re.IGNORECASE)

_NAME_WITH_DIGITS = re.compile(
    r"""\d+\.\s*[^\W\d]{2}          # 1. Kanal
    | \d+(st|nd|rd|th)\b            # 2nd sensor
    | \d+[a-z]+[\ _][^\W\d]{3}      # 2m temperature
    | \W?(1/[^\W\d]|10\^)           # 1/min""",
    re.IGNORECASE | re.VERBOSE,
)
_DAMAGED_VALUE = re.compile(
    r"""[^\w#]*\d               # 5%, $5
    | \D+\s-?\d+[.,]\d+$        # about 0.5
    | \#\S+[!?]$                # a spreadsheet's error
    | \W*(nan|inf|infinity|n/?a|null|none|true|false)$""",
    re.IGNORECASE | re.VERBOSE,
)
_WORD_OR_UNIT = re.compile(r"[\w%‰°$€£]")  # A dash alone may stand for no unit or for no value.


def is_value(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or TIME.fullmatch(cell))


def are_dashes(cells: list[str]) -> bool:
    return not _count_words(cells)


def are_names(cells: list[str]) -> bool:
    """Whether a row is a title, a header or units. A step whose values are damaged must not pass for one."""
    if any(map(is_value, cells)):
        return False
    damaged = [cell for cell in cells if _DAMAGED_VALUE.match(cell) and not _NAME_WITH_DIGITS.match(cell)]
    return _count_words(cells) - _count_words(damaged) > len(damaged)


def _count_words(cells: list[str]) -> int:
    return sum(bool(_WORD_OR_UNIT.search(cell)) for cell in cells)
