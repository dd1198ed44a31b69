"""Memory for bytes in transit, divided among the owners."""

import asyncio
from bisect import insort
from typing import NamedTuple

from qlstm.api.transport.board import Board, Counted, Tally

SMALL_BYTES = 1 << 16  # Each account may always hold this much, so large transfers cannot block small ones.
_RETRY_SECONDS = 0.005  # A wait polls, since another worker does not announce that it has freed memory.


class _Wait(NamedTuple):
    size: int
    account: "Account"
    granted: asyncio.Future[None]


class Budget:
    """Limits what its accounts hold together, leaving out those that hold no more than SMALL_BYTES."""

    def __init__(self, limit: int, board: Board, held: Counted, waits: Counted) -> None:
        self.shares, self.waiting = Tally(board, held, limit), Tally(board, waits)
        self.held = 0  # In this worker
        self._retry: asyncio.TimerHandle | None = None
        self.waits: dict[str, list[_Wait]] = {}  # By owner, the smallest first

    def grant_waits(self) -> None:
        for waits in list(self.waits.values()):
            while waits and waits[0].account.grant_wait():
                pass

    def keep_trying(self) -> None:
        if self.waits and self._retry is None and len(self.waiting.table) > 1:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._try_again)

    def _try_again(self) -> None:
        self._retry = None
        self.grant_waits()
        self.keep_trying()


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
        """Adds `size` bytes without checking the limit. A negative size frees them."""
        budget, before = self._budget, self.held
        self.held = after = before + size
        budget.held += size
        if before <= SMALL_BYTES >= after and self._wait is None:  # As for every small frame
            return
        charge = _charged(after) - _charged(before)
        if charge:
            budget.shares.add(self._owner, charge)
        if charge < 0:
            budget.grant_waits()
        if size < 0:
            self.grant_wait()

    def take(self, size: int) -> asyncio.Future[None] | None:
        """Reserves the bytes and returns None, or returns a future that waits for them. Only one call may wait."""
        if self._try_take(size):
            return None
        self._wait = _Wait(size, self, asyncio.get_running_loop().create_future())
        insort(self._budget.waits.setdefault(self._owner, []), self._wait, key=lambda wait: wait.size)
        self._budget.waiting.add(self._owner, 1)
        self._budget.keep_trying()
        return self._wait.granted

    def grant_wait(self) -> bool:
        """Ends this account's wait, if it can."""
        wait = self._wait
        if wait is None or not (wait.granted.cancelled() or self._try_take(wait.size)):
            return False
        self._end_wait(wait)
        if not wait.granted.cancelled():
            wait.granted.set_result(None)
        return True

    @property
    def holds_others_up(self) -> bool:
        """Whether this account holds memory that its own owner, or an owner who holds less, is waiting for."""
        if self.held <= SMALL_BYTES:
            return False
        used, waiting = self._budget.shares.by_owner(), self._budget.waiting
        return bool(waiting.by_owner()[used <= used[waiting.column(self._owner)]].any())

    def close(self) -> None:
        if (wait := self._wait) is not None:
            self._end_wait(wait)
            wait.granted.cancel()
        if self.held:
            self.add(-self.held)

    def _try_take(self, size: int) -> bool:
        if self.held + size > SMALL_BYTES:
            shares, owner, charge = self._budget.shares, self._owner, self._charge(size)
            shares.add(owner, charge)
            room = shares.room(owner, counted=charge)
            # A very large transfer might never find enough room, so it may start once half of the budget is free.
            if charge > room and 2 * room <= shares.most(owner):
                shares.add(owner, -charge)
                return False
        self.held += size
        self._budget.held += size
        return True

    def _charge(self, size: int) -> int:
        """What `size` more bytes add to the owner's share."""
        return _charged(self.held + size) - _charged(self.held)

    def _end_wait(self, wait: _Wait) -> None:
        self._wait, waits = None, self._budget.waits[self._owner]
        waits.remove(wait)
        self._budget.waiting.add(self._owner, -1)
        if not waits:
            del self._budget.waits[self._owner]


def _charged(held: int) -> int:
    return held if held > SMALL_BYTES else 0
