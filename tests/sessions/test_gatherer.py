"""How long rows are gathered, and which run as one. The timers are noted and not waited for."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from qlstm.api import outbox as gathering
from qlstm.api.outbox import Gatherer
from qlstm.sessions.backlog import joinable
from qlstm.sessions.errors import Unavailable
from qlstm.sessions.messages import UNNUMBERED, Operation, Outcome


class Model:
    max_rows = 10_000


def test_rows_wait_longer_while_many_are_unanswered_and_no_longer_afterwards(monkeypatch):
    async def scenario():
        loop, submitted, waits, model = asyncio.get_running_loop(), [], [], Model()
        monkeypatch.setattr(loop, "call_later", lambda wait, call: waits.append(wait) or loop.call_soon(call))
        sessions = SimpleNamespace(submit=lambda *job: submitted.append(job), buffer=lambda n: np.empty(n, np.uint8))
        gatherer = Gatherer(sessions, lambda outcome, tickets: None)

        def send(count):
            for row in range(count):
                gatherer.add(model, "", str(row), Operation.STEP, UNNUMBERED, b"x", np.dtype("int8"), row)
            gatherer.flush()

        for count in (1, 5000, 1):
            send(count)
        submitted[1][1](Outcome.failed(np.arange(5000), Unavailable("no")))
        send(1)
        assert waits == [0.002, 0.02, 0.002]

    asyncio.run(scenario())


@pytest.mark.parametrize(("delay", "wait"), [(0.0001, 0.002), (0.006, 0.012), (5, 0.02)])
def test_streams_rows_wait_longer_while_the_engine_is_slow(monkeypatch, delay, wait):
    async def scenario():
        loop, submitted, waits, model, now = asyncio.get_running_loop(), [], [], Model(), [0.0]
        monkeypatch.setattr(loop, "call_later", lambda wait, call: waits.append(wait) or loop.call_soon(call))
        monkeypatch.setattr(gathering, "time", SimpleNamespace(monotonic=lambda: now[0]))
        gatherer = Gatherer(SimpleNamespace(submit=lambda *job: submitted.append(job)), lambda outcome, tickets: None)

        def send(handle):
            gatherer.add(model, "", handle, Operation.STEP, UNNUMBERED, b"x", np.dtype("int8"), handle)
            gatherer.flush()

        send(1)
        now[0] += delay
        submitted[0][1](Outcome.failed(np.arange(1), Unavailable("no")))
        send(2)
        send(3)
        assert waits == [wait]

    asyncio.run(scenario())


CHUNKS = [(Operation.CHUNK, 6 * n, 6) for n in range(20)]
STEPS = [(Operation.STEP, n, 8) for n in range(20)]


@pytest.mark.parametrize(
    ("frames", "count"),
    [
        (CHUNKS[:2], 1),
        (CHUNKS[:3], 2),
        (CHUNKS[:4], 2),
        (CHUNKS[:5], 4),
        (CHUNKS, 8),
        (STEPS, 8),
        ([(Operation.SEQUENCE, 3 * n, 24) for n in range(9)], 2),
        ([(Operation.STEP, UNNUMBERED, 8)] * 5, 4),
        ([*CHUNKS[:2], CHUNKS[1]], 1),
        ([*CHUNKS[:2], *CHUNKS[3:]], 1),
        ([*STEPS[:2], (Operation.RESET, 2, 0), *STEPS[3:]], 1),
        ([*STEPS[:2], (Operation.CHUNK, 2, 8)], 1),
        ([(Operation.RESET, UNNUMBERED, 0)] * 5, 1),
    ],
)
def test_frames_run_as_one_only_if_short_and_another_goes_on_from_them(frames, count):
    assert joinable(frames, 8) == count
