"""HTTP, simple and packed load that writes every request and acknowledgement in a ledger.

It speaks the protocols itself and replays nothing, so that no client can make up for what a server lost.
"""

from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Event

import httpx
import numpy as np
from websockets.exceptions import WebSocketException

from ledger import NAME, SIZE, open_stream, receive
from qlstm import wire
from serving import wait_until

FRAMES_AHEAD = 3


def _length(rng, chunks):
    return int(rng.integers(1, 2 * SIZE) if chunks else SIZE * rng.choice([1, 1, 1, 3]))


def over_http(server, ledger, name, rng):
    """Like every driver, it yields what has just been acknowledged."""

    def run(session, offset, values):
        route, shape = ("step", SIZE) if len(values) == SIZE else ("sequence", (-1, SIZE))
        reply = server.call(
            "POST", f"/v1/sessions/{session.id}/{route}", input=values.reshape(shape), step=offset // SIZE
        )
        session.check_output(offset, len(values), reply["output"])
        assert reply["step"] * SIZE == offset + len(values)
        session.sent = session.answered = session.saved = offset + len(values)

    # Whether or not it had applied, a request that is sent again applies once.
    for session in ledger.of(name):
        if session.last_request:
            offset, values = session.last_request
            session.sent = offset + len(values)
            run(session, offset, values)
            yield {"retries": 1}
    while True:
        if len(sessions := ledger.of(name)) < 4:
            session = ledger.new(name)
            server.call("PUT", f"/v1/sessions/{session.id}", model=NAME)
            session.opened = True
            yield {"opens": 1}
            continue
        session, luck = rng.choice(sessions), rng.random()
        if luck < 0.05:
            session.closing = True
            server.call("DELETE", f"/v1/sessions/{session.id}")
            ledger.closed(session)
            yield {"closes": 1}
        elif luck < 0.1 or session.near_end:
            session.last_request = None
            server.call("POST", f"/v1/sessions/{session.id}/reset", step=session.reset())
            session.answered = session.saved = session.sent
        else:
            session.last_request = session.take(_length(rng, False))
            run(session, *session.last_request)
            yield {"http_steps": len(session.last_request[1]) // SIZE}


class Link:
    """A stream's connection. It notes how far each frame takes its sessions, until a reply calls that frame durable."""

    def __init__(self, socket, acknowledges):
        self._socket, self._acknowledges = socket, acknowledges
        self._sent, self._received, self._awaited, self._provisional = 0, 0, deque(), deque()
        self._saved_steps = 0

    def send(self, op, sessions=(), check=None, **fields):
        if self._acknowledges:
            fields["ack"] = max(self._received - 1, 0)
        self._awaited.append((self._sent, [(session, session.sent) for session in sessions], check))
        self._sent += 1
        self._socket.send(wire.encode_body({"op": op, **fields}, wire.MSGPACK))
        self.drain(FRAMES_AHEAD)

    def call(self, op, **fields):
        self.drain()
        self.send(op, **fields)
        return self.drain()

    def drain(self, ahead=0):
        reply = None
        while len(self._awaited) > ahead:
            reply, (number, ends, check) = receive(self._socket), self._awaited.popleft()
            self._received += 1
            assert np.all(reply.get("status", 0) <= 1), reply
            if check:
                check(reply)
            resume_points = np.ravel(reply.get("durable_steps", reply.get("durable_step", [])))
            for (session, end), step in zip(ends, resume_points.tolist(), strict=True):
                session.answered = end
                self._save(session, step * SIZE)
            self._provisional.append((number, ends))
            while self._provisional and self._provisional[0][0] <= reply["durable"]:
                for session, end in self._provisional.popleft()[1]:
                    self._save(session, end)
        return reply

    def _save(self, session, offset):
        self._saved_steps += max(offset // SIZE - session.saved // SIZE, 0)
        session.save(offset)

    def newly_saved(self):
        steps, self._saved_steps = self._saved_steps, 0
        return steps


def _check_simple(session, offset, count, reply):
    session.check_output(offset, count, reply.get("output", []))


def simple(server, ledger, name, rng, chunks, acknowledges):
    while True:
        (session,) = ledger.of(name) or [ledger.new(name)]
        with open_stream(server) as socket:
            link = Link(socket, acknowledges)
            assert link.call("attach", id=session.id, model=NAME)["offset"] == session.sent
            session.opened = True
            while (luck := rng.random()) > 0.01:
                if luck < 0.05:
                    link.call("sync")
                elif luck < 0.07 or session.near_end:
                    link.send("reset", [session], step=session.reset())
                else:
                    offset, values = session.take(count := _length(rng, chunks))
                    check = partial(_check_simple, session, offset, count)
                    if chunks:
                        link.send("chunk", [session], check, input=values, offset=offset)
                    else:
                        link.send("step", [session], check, input=values.reshape(-1, SIZE), step=offset // SIZE)
                yield {"simple_steps": link.newly_saved()}
            link.drain()
            session.closing = True
            link.call("close")
            ledger.closed(session)
        yield {"opens": 1, "closes": 1}


def _check_packed(sessions, offsets, count, reply):
    for row, (session, offset) in enumerate(zip(sessions, offsets, strict=True)):
        session.check_output(offset, count, reply["output"][row, : reply["counts"][row] if "counts" in reply else None])


def packed(server, ledger, name, rng, chunks, acknowledges, syncs):
    """Without `syncs`, only the server's own checkpoints save its steps."""
    with open_stream(server) as socket:
        link, handles = Link(socket, acknowledges), {}
        link.call("hello", model=NAME)

        def attach(sessions):
            reply = link.call("open", ids=[session.id for session in sessions])
            assert reply["offsets"].tolist() == [session.sent for session in sessions]
            for session, handle in zip(sessions, reply["handles"], strict=True):
                session.opened, handles[session] = True, handle

        def handles_of(sessions):
            return np.array([handles[session] for session in sessions])

        known = ledger.of(name)
        attach(known + [ledger.new(name) for _ in range(24 - len(known))])
        while True:
            chosen, luck = list(rng.choice(list(handles), rng.integers(1, 16), replace=False)), rng.random()
            if worn := [session for session in chosen if session.near_end or luck < 0.02]:
                steps = np.array([session.reset() for session in worn])
                link.send("reset", worn, handles=handles_of(worn), steps=steps)
            elif luck < 0.05:
                link.drain()
                for session in (few := chosen[:3]):
                    session.closing = True
                link.call("close", handles=handles_of(few))
                for session in few:
                    ledger.closed(session)
                    del handles[session]
                attach([ledger.new(name) for _ in few])
                yield {"opens": len(few), "closes": len(few)}
            elif luck < 0.1 and syncs:
                link.call("sync")
            else:
                count = _length(rng, chunks)
                offsets, values = map(np.array, zip(*(session.take(count) for session in chosen), strict=True))
                frame = {"handles": handles_of(chosen), "check": partial(_check_packed, chosen, offsets, count)}
                if chunks:
                    link.send("chunk", chosen, input=values, offsets=offsets, **frame)
                else:
                    link.send(
                        "step", chosen, input=values.reshape(len(chosen), -1, SIZE), steps=offsets // SIZE, **frame
                    )
            yield {"packed_steps": link.newly_saved()}


DRIVERS = {
    **{f"http-{number}": over_http for number in range(3)},
    "simple-steps": partial(simple, chunks=False, acknowledges=False),
    "simple-chunks": partial(simple, chunks=True, acknowledges=True),
    "packed-steps": partial(packed, chunks=False, acknowledges=True, syncs=False),
    "packed-chunks": partial(packed, chunks=True, acknowledges=False, syncs=True),
}


@contextmanager
def load_until_killed(server, ledger, seed):
    """Every driver is at work within the block. At its end the server is killed under them."""
    killed, counts = Event(), {name: Counter() for name in DRIVERS}

    def drive(number, name):
        try:
            for acknowledged in DRIVERS[name](server, ledger, name, np.random.default_rng([seed, number])):
                counts[name].update(acknowledged)
        except (httpx.TransportError, WebSocketException, OSError):
            if not killed.is_set():
                raise

    def wait_for(*kinds):
        def acknowledged():
            total = sum((Counter(dict(each)) for each in counts.values()), Counter())
            return all(counts.values()) and all(total[kind] for kind in kinds)

        wait_until(lambda: acknowledged() or any(driver.done() for driver in running), 120)

    with ThreadPoolExecutor(len(DRIVERS)) as threads:
        running = [threads.submit(drive, number, name) for number, name in enumerate(DRIVERS)]
        try:
            wait_for("http_steps", "simple_steps", "packed_steps")
            yield
        finally:
            killed.set()
            server.process.kill()
            server.process.wait()
    for driver, name in zip(running, DRIVERS, strict=True):
        driver.result()
        ledger.counts.update(counts[name])
