"""Where a stream's sessions are, as arrays, so that numbering a frame needs no loop over its rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qlstm.client.calls import Array

NO_HANDLE = -1


class Numbered(NamedTuple):
    """A frame's rows at the time of sending."""

    handles: Array
    remote: Array
    offsets: Array
    epochs: Array


class Positions:
    """Users hold handles of the client's own, which are never reused. The server's last only for one connection.

    Frames are numbered ahead of their replies. When a row is refused, so are its rows in the frames behind, and its
    numbering goes back to the last confirmed offset. Its epoch then rises, so that those later refusals do not rewind
    it again.
    """

    def __init__(self) -> None:
        # Sorted by handle. The first row is a blank, which stands in for unknown handles.
        self._handles, self._remote = np.array([NO_HANDLE]), np.array([NO_HANDLE])
        self._next, self._confirmed, self._epochs, self._resumed = (np.zeros(1, np.int64) for _ in range(4))
        self._ids: dict[int, str] = {}
        self._tokens: dict[int, int] = {}  # 0 where the server gave none
        self._by_id: dict[str, int] = {}
        self._issued = 0

    @property
    def handles(self) -> Array:
        return self._handles[1:].copy()

    @property
    def live(self) -> Array:
        """The handles of sessions that the server had when last asked."""
        live: Array = self._handles[self._remote != NO_HANDLE]
        return live

    def ids(self, handles: Array) -> list[str]:
        return [self._ids[handle] for handle in handles.tolist()]

    def tokens(self, handles: Array) -> Array:
        return np.array([self._tokens.get(handle, 0) for handle in handles.tolist()], np.int64)

    def handles_of(self, ids: Sequence[str]) -> Array:
        return np.array([self._by_id.get(each, NO_HANDLE) for each in ids], np.int64)

    def offsets(self, handles: Array) -> Array:
        offsets: Array = self._next[self._rows(handles)]
        return offsets

    def confirmed(self, handles: Array) -> Array:
        offsets: Array = self._confirmed[self._rows(handles)]
        return offsets

    def add(self, ids: Sequence[str], remote: Array, offsets: Array, tokens: Array) -> Array:
        """The handles of sessions that were just opened, or attached to at these offsets."""
        handles = np.where(remote == NO_HANDLE, NO_HANDLE, self.handles_of(ids))
        new = np.flatnonzero(remote != self._remote[self._rows(handles)])
        self.remove(handles[new])  # Earlier sessions of these ids, which ended without this stream's knowing
        handles[new] = np.arange(self._issued, self._issued + len(new))
        self._issued += len(new)
        for row, handle in zip(new.tolist(), handles[new].tolist(), strict=True):
            self._ids[handle], self._by_id[ids[row]] = ids[row], handle
            self._tokens[handle] = tokens.item(row)
        self._handles, self._remote = np.append(self._handles, handles[new]), np.append(self._remote, remote[new])
        self._next, self._confirmed, self._epochs, self._resumed = (
            np.pad(column, (0, len(new))) for column in (self._next, self._confirmed, self._epochs, self._resumed)
        )
        rows = self._rows(handles)
        self._next[rows] = self._confirmed[rows] = np.where(rows, offsets, 0)
        self._epochs[rows] += 1
        return handles

    def remove(self, handles: Array) -> None:
        kept = ~np.isin(self._handles, handles)
        kept[0] = True
        for handle in self._handles[~kept].tolist():
            del self._by_id[self._ids.pop(handle)], self._tokens[handle]
        columns = self._handles, self._remote, self._next, self._confirmed, self._epochs, self._resumed
        self._handles, self._remote, self._next, self._confirmed, self._epochs, self._resumed = (
            column[kept] for column in columns
        )

    def resume(self, handles: Array, remote: Array, offsets: Array) -> None:
        """Notes the sessions' handles on a new connection, and their resume points. Numbering goes on as it was."""
        rows = self._rows(handles)
        self._remote[rows], self._resumed[rows] = remote, offsets

    def lacking(self, handles: Array, reached: Array) -> Array:
        """Which rows of an answered frame, which took them to these offsets, the resume points do not hold."""
        rows = self._rows(handles)
        lacking: Array = (reached > self._resumed[rows]) & (self._remote[rows] != NO_HANDLE)
        return lacking

    def look_up(self, handles: Array) -> Numbered:
        rows = self._rows(handles)
        return Numbered(handles, self._remote[rows], self._next[rows], self._epochs[rows])

    def expect(self, frame: Numbered, offsets: Array) -> None:
        rows = self._rows(frame.handles)
        self._next[rows] = np.where(rows, offsets, 0)

    def settle(self, frame: Numbered, applied: Array, offsets: Array) -> None:
        rows = self._rows(frame.handles)
        self._confirmed[rows[applied]] = offsets[applied]
        current = self._epochs[rows] == frame.epochs
        rewound = rows[applied != current]
        self._next[rewound] = self._confirmed[rewound]
        self._epochs[rewound] += 1

    def _rows(self, handles: Array) -> Array:
        rows = np.searchsorted(self._handles, handles).clip(max=len(self._handles) - 1)
        return np.where(self._handles[rows] == handles, rows, 0)
