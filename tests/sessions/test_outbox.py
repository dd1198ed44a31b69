"""When a worker sends the rows that it has collected, and which frames it joins. The test calls the timers itself."""

import asyncio
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from qlstm.api.outbox import TICK_SECONDS, Lane, Outbox
from qlstm.api.stream.simple import Simple, _Form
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


@pytest.mark.parametrize(
    ("frames", "joined"),
    [
        ([("a", 6 * n) for n in range(20)], [8, 8, 4]),
        ([("a", UNNUMBERED)] * 5, [5]),
        ([("a", 0), ("a", 6), ("a", 6)], [2, 1]),
        ([("a", 0), ("a", 6), ("a", 18), ("a", 24)], [2, 2]),
        ([("a", 0), ("a", 6), ("b", 12), ("a", 18)], [2, 1, 1]),
        ([("a", 0), ("a", UNNUMBERED), ("a", 12)], [1, 1, 1]),
        ([("reset", UNNUMBERED)] * 3, [1, 1, 1]),
    ],
)
def test_a_streams_waiting_frames_join_only_if_they_are_alike_and_each_goes_on_from_the_last(frames, joined):
    sent = []
    lane = SimpleNamespace(add=lambda ticket, numbers, data: sent.append(numbers[-1]))
    forms = {name: _Form(lane, Operation.CHUNK, length=6, advance=6, most_joined=8) for name in "ab"}
    forms["reset"] = _Form(lane, Operation.RESET)
    line = deque((None, forms[name], position, b"") for name, position in frames)
    while line:
        Simple._send_next(SimpleNamespace(_line=line, _retries=0, _handle=0))
    assert sent == joined
