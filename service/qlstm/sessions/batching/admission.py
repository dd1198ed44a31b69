"""What the queue may hold, in all and of each owner."""

from collections.abc import Collection
from typing import NamedTuple

from qlstm.sessions.errors import OverLimit, Overloaded
from qlstm.sessions.limits import Limits
from qlstm.sessions.shares import Shares


class Cost(NamedTuple):
    """What one request takes until it is answered."""

    owner: str
    bytes: int = 0
    ids: int = 0  # Each may take a slot of the table


class Admission:
    def __init__(self, limits: Limits, owners: Collection[str]) -> None:
        self.requests = Shares(limits.max_queue, owners)
        self.bytes = Shares(limits.max_queue_bytes, owners)
        self._ids = Shares(limits.queued_ids, owners)

    def check_size(self, owner: str, size: int) -> None:
        """Refuses what no wait would make room for."""
        if size > (most := self.bytes.most(owner)):
            limit = "the limit" if most == self.bytes.limit else "your share of the limit"
            message = f"input and output take {size} bytes and {limit} is {most}"
            raise OverLimit(f"{message} (--max-queue-bytes); send the input in parts")

    def admit(self, cost: Cost) -> None:
        owner, size, ids = cost
        self.check_size(owner, size)
        if not self.requests.room(owner) or size > self.bytes.room(owner) or ids > self._ids.room(owner):
            raise Overloaded(
                f"the queue is full, with {self.requests.used_by(owner)} requests of yours, of "
                f"{self.bytes.used_by(owner)} bytes; nothing was applied, so try again shortly"
            )
        self._add(cost, 1)

    def release(self, cost: Cost) -> None:
        self._add(cost, -1)

    def _add(self, cost: Cost, sign: int) -> None:
        self.requests.add(cost.owner, sign)
        self.bytes.add(cost.owner, sign * cost.bytes)
        self._ids.add(cost.owner, sign * cost.ids)
