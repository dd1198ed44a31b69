"""The parts of the transport that need no socket."""

import asyncio
import tracemalloc
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from websockets.frames import Frame, Opcode

from qlstm.api.stream.progress import Progress
from qlstm.api.transport.frame_meter import FrameMeter
from qlstm.api.transport.memory import SMALL_BYTES, Account, Budget
from qlstm.sessions.bulk import NO_HANDLE
from qlstm.sessions.limits import Limits


@pytest.mark.parametrize("seed", range(10))
def test_the_meter_follows_frames_under_any_cuts(seed):
    rng, meter = np.random.default_rng(seed), FrameMeter()

    def feed(data):
        cuts = [0, *sorted(rng.integers(0, min(len(data), 16) + 1, 3)), len(data)]
        for start, end in pairwise(cuts):
            meter.feed(data[start:end])

    for count in range(30):
        sizes = rng.choice([64, 125, 126, 65535, 65536], rng.integers(1, 4)).tolist()
        for index, size in enumerate(sizes):
            last = index == len(sizes) - 1
            data = Frame(Opcode.CONT if index else Opcode.BINARY, bytes(size), fin=last).serialize(mask=True)
            feed(Frame(Opcode.PING, bytes(rng.integers(3))).serialize(mask=True) + data[:-1])
            assert (meter.messages, meter.size, meter.is_exact) == (count, sum(sizes[: index + 1]), last)
            feed(data[-1:])
        assert meter.is_between_messages and not meter.saw_close


@pytest.mark.parametrize("seed", range(5))
def test_a_budget_is_never_passed_and_every_wait_ends(seed):
    rng, budget, finished = np.random.default_rng(seed), Budget(32 * SMALL_BYTES, ["ann", "bob"]), []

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
    limits = Limits()
    checkpoints, store = SimpleNamespace(unsaved_since={}), SimpleNamespace(shared=False)

    async def check():
        progress = Progress(
            SimpleNamespace(checkpoints=checkpoints, store=store, limits=limits), None, True, single=False
        )
        progress.grant(np.array([7]))
        tracemalloc.start()
        progress.grant(np.array([130_000, 5]))
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert grown < 20_000
        progress.taken = 1
        handles = np.array([130_000, 6, 7 + limits.slots, NO_HANDLE, 5, 140_000, 0])
        assert progress.advance(handles).tolist() == [130_000, *[NO_HANDLE] * 3, 5, NO_HANDLE, NO_HANDLE]
        progress.grant(np.array([1, 5 + limits.slots]))
        closable, early = progress.closable(np.array([130_000, 7, 5, 5 + limits.slots]))
        assert closable.tolist() == [NO_HANDLE, 7, NO_HANDLE, 5 + limits.slots] and early.tolist() == [1, 0, 0, 0]

    asyncio.run(check())
