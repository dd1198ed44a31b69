"""The parts of the transport that need no socket."""

import asyncio
import tracemalloc

import numpy as np
import pytest

from qlstm.api.stream.packed import GrantedHandles
from qlstm.api.transport.board import Board, Counted
from qlstm.api.transport.memory import SMALL_BYTES, Account, Budget
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import NO_HANDLE


@pytest.mark.parametrize("seed", range(5))
def test_a_budget_is_never_passed_and_every_wait_ends(seed):
    rng, finished = np.random.default_rng(seed), []
    budget = Budget(32 * SMALL_BYTES, Board(["ann", "bob"]), Counted.BODIES, Counted.BODY_WAITS)

    async def use(owner):
        account = Account(budget, owner)
        for size in rng.integers(1, 12 * SMALL_BYTES, 10).tolist():
            if (wait := account.take(size)) is not None:
                if rng.random() < 0.1:
                    wait.cancel()
                    break
                await wait
            assert account.held == size and budget.shares.used <= budget.shares.limit
            await asyncio.sleep(0)
            account.add(-size)
        account.close()
        finished.append(owner)

    async def crowd():
        await asyncio.wait_for(asyncio.gather(*(use(owner) for owner in ["ann", "bob"] * 10)), 60)

    asyncio.run(crowd())
    assert (len(finished), budget.held, budget.shares.used, budget.waits) == (20, 0, 0, {})


def test_a_streams_records_follow_its_own_sessions():
    slots = Limits().slots
    granted = GrantedHandles(slots)
    granted.grant(np.array([7]))
    tracemalloc.start()
    granted.grant(np.array([130_000, 5]))
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 20_000
    handles = np.array([130_000, 6, 7 + slots, NO_HANDLE, 5, 140_000, 0])
    assert granted.advance(handles, 1).tolist() == [130_000, *[NO_HANDLE] * 3, 5, NO_HANDLE, NO_HANDLE]
    granted.grant(np.array([1, 5 + slots]))
    closable, early = granted.closable(np.array([130_000, 7, 5, 5 + slots]), 0)
    assert closable.tolist() == [NO_HANDLE, 7, NO_HANDLE, 5 + slots] and early.tolist() == [1, 0, 0, 0]
