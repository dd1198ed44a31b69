"""How long rows are gathered. The timers are noted and not waited for."""

import asyncio
from types import SimpleNamespace

import numpy as np

from qlstm.sessions.batching.gatherer import Gatherer
from qlstm.sessions.errors import Unavailable
from qlstm.sessions.interface import UNNUMBERED, Operation, Outcome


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
