"""When a worker sends the rows that it has collected. The test calls the timers itself."""

import asyncio
from types import SimpleNamespace

import numpy as np

from qlstm.api.outbox import TICK_SECONDS, Lane, Outbox
from qlstm.sessions.errors import Unavailable
from qlstm.sessions.messages import UNNUMBERED, Operation, Outcome

MODEL = SimpleNamespace(id=1, max_rows=4, model=SimpleNamespace(input=SimpleNamespace(size=1)))
BYTES = np.dtype("int8")


class NotingLane(Lane):
    """Stands in for its own engine, and notes the handles of what it sends and the tickets of what it answers."""

    def __init__(self, _, *arguments):
        super().__init__(self, *arguments)
        self.sent, self.answered, self._delivers = [], [], []

    def send(self, *handles):
        for handle in handles:
            self.add(f"ticket {handle}", (Operation.STEP, UNNUMBERED, 1, handle, 1), bytes([handle]))

    def submit(self, rows, deliver):
        assert rows.values.tolist() == rows.columns.session.tolist()
        self.sent.append(rows.values.tolist())
        self._delivers.append(deliver)

    def come_back(self, number, *rows):
        self._delivers[number](Outcome.failed(np.array(rows), Unavailable("no")))

    def prepare(self, rows, tickets):
        return rows

    def answer(self, outcome, tickets):
        self.answered += tickets


def test_rows_go_after_the_turn_or_else_when_the_earlier_ones_are_back_or_a_tick_has_passed(monkeypatch):
    async def scenario():
        lane, timers, loop = NotingLane(None, MODEL, "", BYTES), [], asyncio.get_running_loop()
        monkeypatch.setattr(loop, "call_later", lambda *timer: timers.append(timer) or loop.call_soon(lambda: None))
        for handles in ((1, 2), (3,)):
            lane.send(*handles)
            await asyncio.sleep(0)
        lane.come_back(0, 1)
        assert (lane.sent, lane.answered) == ([[1, 2]], ["ticket 2"])
        lane.come_back(0, 0)
        lane.send(4)
        assert lane.sent == [[1, 2], [3]]
        seconds, call = timers[-1]
        call()
        assert (seconds, lane.sent) == (TICK_SECONDS, [[1, 2], [3], [4]])

    asyncio.run(scenario())


def test_a_full_lane_sends_at_once_and_a_flush_sends_the_rest():
    async def scenario():
        outbox = Outbox(None)
        lane = outbox.lane(NotingLane, MODEL, "ann", BYTES)
        assert lane is outbox.lane(NotingLane, MODEL, "ann", BYTES) is not outbox.lane(NotingLane, MODEL, "bob", BYTES)
        lane.send(1, 2, 3, 4, 5)
        assert lane.sent == [[1, 2, 3, 4]]
        outbox.flush(NotingLane)
        assert lane.sent == [[1, 2, 3, 4], [5]]

    asyncio.run(scenario())
