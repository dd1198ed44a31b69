"""The answers that ended sessions, kept so that a repeat of such a request still gets its output."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Ending(NamedTuple):
    request: tuple[int, int, int]  # Its operation, named step and fingerprint
    output: NDArray[Any]  # [T,O]
    step: int


class Endings:
    """Holds no slot and no row. Past either limit, the oldest go."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._max_count, self._max_bytes = max_count, max_bytes
        self._kept: OrderedDict[Hashable, Ending] = OrderedDict()
        self.bytes = 0

    def get(self, key: Hashable) -> Ending | None:
        return self._kept.get(key)

    def keep(self, key: Hashable, ending: Ending) -> None:
        self.forget([key])
        if ending.output.nbytes > self._max_bytes:
            return
        self._kept[key] = ending
        self.bytes += ending.output.nbytes
        while len(self._kept) > self._max_count or self.bytes > self._max_bytes:
            self.bytes -= self._kept.popitem(last=False)[1].output.nbytes

    def forget(self, keys: Iterable[Hashable]) -> None:
        if self._kept:
            for key in keys:
                if ending := self._kept.pop(key, None):
                    self.bytes -= ending.output.nbytes
