"""What a server was sent and what it acknowledged, session by session, and an audit of a restarted server against that.

Places in a session are offsets, as in docs/stream.md. All is exact: the model is an integer one.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import msgpack
import numpy as np
from websockets.sync.client import connect

from client_models import LSTM, MODEL
from qlstm import reference, wire
from random_models import random_codes

NAME = "small"
SIZE = MODEL.input.size
TAPES, TAPE_STEPS = 32, 120
OPEN, UNKNOWN = 1, 2  # Statuses of a packed `open`
_RECENT_CLOSES = 500


@cache
def tapes():
    """Inputs `[tape, value]`, their outputs `[tape, step, O]`, and the cells `[tape, step]` before each step."""
    codes = random_codes(np.random.default_rng(7), (TAPES, TAPE_STEPS, SIZE))
    state, cells = None, [np.zeros((TAPES, LSTM.cells))]
    for step in range(TAPE_STEPS):
        state = reference.run_layer(LSTM, codes[:, step : step + 1], state)[1]
        cells.append(state["cell_state"] * LSTM.cell_scale)
    return codes.reshape(TAPES, -1), reference.run(MODEL, codes), np.stack(cells, axis=1)


@dataclass(eq=False)
class Session:
    """It reads one tape, from the start again after each reset."""

    id: str
    tape: int
    driver: str
    opened: bool = False  # acknowledged
    closing: bool = False  # sent
    sent: int = 0
    answered: int = 0
    saved: int = 0  # acknowledged as durable
    resets: list = field(default_factory=lambda: [0])
    last_request: tuple | None = None  # over HTTP: its offset and input

    def place(self, offset):
        return offset - max(reset for reset in self.resets if reset <= offset)

    @property
    def near_end(self):
        return self.place(self.sent) > (TAPE_STEPS - 5) * SIZE

    def take(self, count):
        """The offset and the values of the next request."""
        offset, place = self.sent, self.place(self.sent)
        self.sent += count
        return offset, tapes()[0][self.tape, place : place + count]

    def reset(self):
        """The step of the request that resets it."""
        step = self.sent // SIZE
        self.sent = (step + 1) * SIZE
        self.resets.append(self.sent)
        return step

    def check_output(self, offset, count, output):
        place = self.place(offset)
        expected = tapes()[1][self.tape, place // SIZE : (place + count) // SIZE]
        assert np.array_equal(np.ravel(output), expected.ravel()), f"a wrong output at {offset} for {self}"

    def save(self, offset):
        self.saved = max(self.saved, offset)


def open_stream(server):
    return connect(server.url.replace("http", "ws") + "/v1/stream", compression=None, proxy=None, open_timeout=120)


def receive(socket):
    reply = msgpack.unpackb(socket.recv(120))
    assert "error" not in reply, reply
    return {name: wire.unpack_tensor(value) if isinstance(value, dict) else value for name, value in reply.items()}


class Ledger:
    def __init__(self):
        self._live, self._closed, self._numbers = {}, [], itertools.count()
        self.counts = Counter()

    def of(self, driver):
        return [session for session in self._live.copy().values() if session.driver == driver]

    def new(self, driver):
        number = next(self._numbers)
        self._live[f"s{number}"] = session = Session(f"s{number}", number % TAPES, driver)
        return session

    def closed(self, session):
        self._closed.append(self._live.pop(session.id).id)

    def audit(self, server):
        """Holds the server to all that was acknowledged. What it has beyond that is binding from now on."""
        live, closed = list(self._live.values()), self._closed[-_RECENT_CLOSES:]
        ids = [*(session.id for session in live), *closed]
        if not ids:
            return
        with open_stream(server) as socket:
            for frame in ({"op": "hello", "model": NAME}, {"op": "open", "ids": ids, "create": False}):
                socket.send(wire.encode_body(frame, wire.MSGPACK))
                found = receive(socket)
        assert (found["status"][len(live) :] == UNKNOWN).all(), "a closed session is back"
        for session, *row in zip(live, found["status"], found["offsets"].tolist(), found["steps_lost"], strict=False):
            self._audit_session(server, session, *row)

    def _audit_session(self, server, session, status, offset, marked):
        if status == UNKNOWN:
            assert session.closing or not session.opened, f"an acknowledged open is lost: {session}"
            self.closed(session)
            return
        assert status == OPEN, f"status {status} for {session}"
        assert offset >= session.saved, f"acknowledged steps are lost: {session} is at {offset}"
        assert offset <= session.sent, f"steps are doubled: {session} is at {offset}"
        assert marked or offset >= session.answered, f"rewound without a mark: {session} is at {offset}"
        cells = server.call("GET", f"/v1/sessions/{session.id}/cells")["layers"][0]["cell_state"]
        expected = tapes()[2][session.tape, session.place(offset) // SIZE]
        assert np.array_equal(cells, expected), f"the state is not that of offset {offset}: {session}"
        self.counts.update(audited=1, rewound=offset < session.answered, applied_unanswered=offset > session.answered)
        session.opened, session.closing = True, False
        session.sent = session.answered = session.saved = offset
        session.resets = [max(reset for reset in session.resets if reset <= offset)]
