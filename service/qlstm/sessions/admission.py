"""What the queue may hold, in all and of each owner, and the line of streams' requests that wait for room in it."""

from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from qlstm.sessions.errors import OverLimit, Overloaded
from qlstm.sessions.limits import Limits
from qlstm.sessions.shares import Shares


class Cost(NamedTuple):
    """What requests take until they are answered."""

    owner: str
    bytes: int = 0
    ids: int = 0  # Each may take a slot of the table
    requests: int = 1


class Admission:
    def __init__(self, limits: Limits, owners: Collection[str]) -> None:
        self.requests = Shares(limits.max_queue, owners)
        self.bytes = Shares(limits.max_queue_bytes, owners)
        self._ids = Shares(limits.queued_ids, owners)
        self._lines: dict[str, deque[tuple[Cost, Callable[[], None]]]] = {}  # By owner

    def check_size(self, owner: str, size: int) -> None:
        """Refuses what no wait would make room for."""
        if size > (most := self.bytes.most(owner)):
            limit = "the limit" if most == self.bytes.limit else "your share of the limit"
            message = f"input and output take {size} bytes and {limit} is {most}"
            raise OverLimit(f"{message} (--max-queue-bytes); send the input in parts")

    def admit(self, cost: Cost) -> None:
        owner = cost.owner
        if not self._fits(cost):
            self.check_size(owner, cost.bytes)
            raise Overloaded(
                f"the queue is full, with {self.requests.used_by(owner)} requests of yours, of "
                f"{self.bytes.used_by(owner)} bytes; nothing was applied, so try again shortly"
            )
        self._add(cost, 1)

    def admit_in_order(self, cost: Cost, then: Callable[[], None]) -> None:
        """Waits for room, since a refusal would make every numbered frame behind this one fail too."""
        if cost.owner not in self._lines and self._fits(cost):
            self._add(cost, 1)
            return then()
        self.check_size(cost.owner, cost.bytes)
        self._lines.setdefault(cost.owner, deque()).append((cost, then))

    def after_waiting(self, then: Callable[[], None]) -> None:
        """Calls `then` once all that waits now has been admitted."""
        left = len(self._lines)

        def passed() -> None:
            nonlocal left
            left -= 1
            if not left:
                then()

        if not left:
            then()
        for owner, line in self._lines.items():
            line.append((Cost(owner, requests=0), passed))

    def release(self, cost: Cost) -> None:
        self._add(cost, -1)

    def admit_waiting(self, *, past_limits: bool = False) -> None:
        for owner, line in list(self._lines.items()):
            while line and (past_limits or self._fits(line[0][0])):
                cost, then = line.popleft()
                self._add(cost, 1)
                then()
            if not line:
                del self._lines[owner]

    def _fits(self, cost: Cost) -> bool:
        owner, size, ids, requests = cost
        has_room = requests <= self.requests.room(owner) and size <= self.bytes.room(owner)
        return has_room and (not ids or ids <= self._ids.room(owner))

    def _add(self, cost: Cost, sign: int) -> None:
        self.requests.add(cost.owner, sign * cost.requests)
        self.bytes.add(cost.owner, sign * cost.bytes)
        if cost.ids:
            self._ids.add(cost.owner, sign * cost.ids)
