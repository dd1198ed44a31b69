"""The numbers that loggers write in place of a missing value."""

from collections.abc import Sequence

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.files.rows import Body, name_lines
from qlstm.model import Array

_NINES = [99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999]
_SURE = -np.array([*_NINES, 999.25, 6999, 7999, 8888], np.float32)
# These may also be true readings, or those of a sensor at the end of its range.
_LIKELY = np.array([*_NINES, -99, -127, -200, 6999, 7999, 32767, -32767, -32768, 65535, 3276.7, -3276.8, 6553.5], "f")
_HUGE = 1e30  # Instruments write 9.9e37, and netCDF 9.97e36.


def check_missing_codes(values: Array, body: Body, columns: Sequence[int]) -> list[str]:
    """Refuses a sure code, and gives a note for a likely one. A code counts only far from its column's other values."""
    sure = np.isin(values, _SURE)
    suspect = sure | np.isin(values, _LIKELY) | (np.isfinite(values) & (np.abs(values) > _HUGE))
    notes = []
    for index in np.flatnonzero(suspect.any(axis=0)).tolist():
        column, found = values[:, index].astype(np.float64), suspect[:, index]
        if len(rest := column[~found & np.isfinite(column)]):
            distance = np.maximum(rest.min() - column, column - rest.max())
            found = found & (distance > np.maximum(np.ptp(rest), np.abs(column) / 2))
        else:
            found = sure[:, index]
        if not found.any():
            continue
        refused = found & sure[:, index]
        rows = [body.rows[row] for row in np.flatnonzero(refused if refused.any() else found)]
        place = f"{body.label(columns[index])} holds {rows[0].cell(columns[index])[:40]}"
        place += f" on {name_lines([row.line for row in rows])}"
        if refused.any():
            raise InvalidInput(f"{place}, which is a logger's code for a missing value; fill it in or delete the row")
        notes.append(f"{place}, far from its other values. It runs as a reading, but may mark a missing one")
    return notes
