"""Where a stream's sessions are, as arrays, so that numbering a frame needs no loop over its rows."""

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
        self._next, self._confirmed, self._epochs = (np.zeros(1, np.int64) for _ in range(3))
        self._by_remote = {NO_HANDLE: NO_HANDLE}
        self._issued = 0

    @property
    def handles(self) -> Array:
        return self._handles[1:].copy()

    def offsets(self, handles: Array) -> Array:
        offsets: Array = self._next[self._rows(handles)]
        return offsets

    def add(self, remote: Array, offsets: Array) -> Array:
        """The handles of sessions that were just opened, or attached to at these offsets."""
        new = [number for number in dict.fromkeys(remote.tolist()) if number not in self._by_remote]
        issued = np.arange(self._issued, self._issued + len(new))
        self._issued += len(new)
        self._by_remote.update(zip(new, issued.tolist(), strict=True))
        self._handles = np.append(self._handles, issued)
        self._remote = np.append(self._remote, np.array(new, np.int64))
        self._next, self._confirmed, self._epochs = (
            np.pad(column, (0, len(new))) for column in (self._next, self._confirmed, self._epochs)
        )
        handles = np.array([self._by_remote[number] for number in remote.tolist()], np.int64)
        rows = self._rows(handles)
        self._next[rows] = self._confirmed[rows] = offsets
        self._epochs[rows] += 1
        return handles

    def remove(self, handles: Array) -> None:
        kept = ~np.isin(self._handles, handles)
        kept[0] = True
        for number in self._remote[~kept].tolist():
            del self._by_remote[number]
        self._handles, self._remote, self._next, self._confirmed, self._epochs = (
            column[kept] for column in (self._handles, self._remote, self._next, self._confirmed, self._epochs)
        )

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
