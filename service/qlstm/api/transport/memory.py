"""Memory for bytes in transit, divided among the owners."""

import asyncio
from bisect import insort
from collections.abc import Collection
from typing import NamedTuple

from qlstm.sessions.shares import Shares

SMALL_BYTES = 1 << 16  # What each account may always hold, so that stalled transfers cannot stop small ones


class _Wait(NamedTuple):
    size: int
    account: "Account"
    granted: asyncio.Future[None]


class Budget:
    """Limits what its accounts hold together, leaving out those that hold no more than SMALL_BYTES."""

    def __init__(self, limit: int, owners: Collection[str]) -> None:
        self.shares = Shares(limit, owners)
        self.held = 0
        self.waits: dict[str, list[_Wait]] = {}  # By owner, the smallest first

    def grant_waits(self) -> None:
        for waits in list(self.waits.values()):
            while waits and waits[0].account.grant_wait():
                pass


class Account:
    """What one request, or one direction of a stream, holds of a budget."""

    __slots__ = ("_budget", "_owner", "_wait", "held")

    def __init__(self, budget: Budget, owner: str) -> None:
        self._budget, self._owner = budget, owner
        self._wait: _Wait | None = None
        self.held = 0

    def has_room(self, size: int) -> bool:
        return self.held + size <= SMALL_BYTES or self._charge(size) <= self._budget.shares.room(self._owner)

    def add(self, size: int) -> None:
        """Counts bytes or, if negative, gives them back. It checks nothing."""
        budget, charge = self._budget, self._charge(size)
        self.held += size
        budget.held += size
        if charge:
            budget.shares.add(self._owner, charge)
        if charge < 0:
            budget.grant_waits()
        if size < 0:
            self.grant_wait()

    def take(self, size: int) -> asyncio.Future[None] | None:
        """Counts bytes now and gives None, or gives a future that is done once they are counted. One at a time."""
        if self._may_take(size):
            self.add(size)
            return None
        self._wait = _Wait(size, self, asyncio.get_running_loop().create_future())
        insort(self._budget.waits.setdefault(self._owner, []), self._wait, key=lambda wait: wait.size)
        return self._wait.granted

    def grant_wait(self) -> bool:
        """Ends this account's wait, if it can."""
        wait = self._wait
        if wait is None or not (wait.granted.cancelled() or self._may_take(wait.size)):
            return False
        self._end_wait(wait)
        if not wait.granted.cancelled():
            self.add(wait.size)
            wait.granted.set_result(None)
        return True

    @property
    def holds_others_up(self) -> bool:
        """Whether it holds memory while its own owner, or one who has less, waits for some."""
        used_by = self._budget.shares.used_by
        return self.held > SMALL_BYTES and any(used_by(owner) <= used_by(self._owner) for owner in self._budget.waits)

    def close(self) -> None:
        if (wait := self._wait) is not None:
            self._end_wait(wait)
            wait.granted.cancel()
        if self.held:
            self.add(-self.held)

    def _may_take(self, size: int) -> bool:
        # What needs most of a budget would wait for ever, so half is enough for it.
        shares = self._budget.shares
        return self.has_room(size) or 2 * shares.room(self._owner) > shares.most(self._owner)

    def _charge(self, size: int) -> int:
        """What `size` more bytes add to the owner's share."""
        before, after = self.held, self.held + size
        return (after if after > SMALL_BYTES else 0) - (before if before > SMALL_BYTES else 0)

    def _end_wait(self, wait: _Wait) -> None:
        self._wait, waits = None, self._budget.waits[self._owner]
        waits.remove(wait)
        if not waits:
            del self._budget.waits[self._owner]
