"""The memory and the time that reading one file may take. Both grow with the file's size."""

import time

_MEGABYTE = 1 << 20
_BYTES, _BYTES_PER_BYTE = 768 * _MEGABYTE, 24
_SECONDS, _SECONDS_PER_MEGABYTE, _MOST_SECONDS = 20, 100, 900


class OverBudget(Exception):
    """It is no `InvalidModel`, because it must end the search for a reading, or a less likely one would win."""


class Budget:
    def __init__(self, file_bytes: int) -> None:
        self._bytes = _BYTES + _BYTES_PER_BYTE * file_bytes
        self._seconds = min(_SECONDS + _SECONDS_PER_MEGABYTE * file_bytes / _MEGABYTE, _MOST_SECONDS)
        self._start = time.thread_time()

    def check(self, held_bytes: int = 0) -> None:
        """`held_bytes` is what the current trace holds. The time is that of all traces together."""
        if held_bytes > self._bytes:
            raise OverBudget(f"needs more than {self._bytes // _MEGABYTE:,} MB to trace")
        if time.thread_time() - self._start > self._seconds:
            raise OverBudget(f"needs more than {self._seconds:.0f} s of CPU time to trace")
