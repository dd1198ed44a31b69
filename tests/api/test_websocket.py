"""The WebSocket protocol (RFC 6455), with frames that another library makes and reads."""

import asyncio
import socket
from contextlib import asynccontextmanager
from itertools import pairwise

import numpy as np
import pytest
from websockets.frames import Close, Frame, Opcode
from websockets.protocol import Protocol, Side

from qlstm.api.transport.board import Board, Counted
from qlstm.api.transport.memory import SMALL_BYTES, Account, Budget
from qlstm.api.transport.peers import Peer
from qlstm.api.transport.websocket import FRAMES_PER_TURN, PING_SECONDS, WebSocket

LARGEST = 4 * SMALL_BYTES


def new_budget(size):
    return Budget(size, Board([]), Counted.FRAMES, Counted.FRAME_WAITS)


class Echo:
    def __init__(self):
        self.messages, self.ends = [], 0

    def on_message(self, message, size):
        self.messages.append(message if isinstance(message, str) else bytes(message))
        self.socket.frames.add(-size)

    def on_end(self):
        self.ends += 1

    def on_writable(self):
        pass

    async def feed(self, data):
        self.socket.data_received(data)
        await asyncio.sleep(0)

    async def answers(self, count):
        frames = []
        while len(frames) < count:
            self.client.receive_data(await asyncio.wait_for(self.reader.read(1 << 20), 30))
            frames += self.client.events_received()
        return frames


@asynccontextmanager
async def connected(budget=None):
    ours, theirs = socket.socketpair()
    echo = Echo()
    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(asyncio.Protocol, ours)
    echo.socket = WebSocket(Peer(transport, None), LARGEST, 60, lost=lambda _: None)
    echo.socket.admit(budget or new_budget(4 * LARGEST), new_budget(LARGEST), "", echo)
    transport.set_protocol(echo.socket)
    echo.client = Protocol(Side.CLIENT, max_size=None)
    echo.reader, writer = await asyncio.open_connection(sock=theirs)
    yield echo
    transport.abort()
    writer.close()


def masked(opcode, data=b"", fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


@pytest.mark.parametrize("seed", range(10))
def test_messages_arrive_whole_under_any_fragments_pings_and_cuts(seed):
    rng, sent, pings, data = np.random.default_rng(seed), [], [], b""
    for _ in range(20):
        parts = [rng.bytes(size) for size in rng.choice([0, 1, 125, 126, 65535, 65536, 70001], rng.integers(1, 4))]
        sent.append(b"".join(parts))
        for index, part in enumerate(parts):
            pings.append(rng.bytes(rng.integers(126)))
            data += masked(Opcode.PING, pings[-1]) + masked(Opcode.PONG)
            data += masked(Opcode.CONT if index else Opcode.BINARY, part, index == len(parts) - 1)
    cuts = np.cumsum(rng.choice([1, 2, 3, 7, 130, 20_000], len(data)))

    async def check():
        async with connected() as echo:
            for start, end in pairwise([0, *cuts[cuts < len(data)], len(data)]):
                await echo.feed(data[start:end])
            assert [bytes(pong.data) for pong in await echo.answers(len(pings))] == pings
            assert echo.messages == sent and echo.socket.frames.held == 0

    asyncio.run(check())


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (Frame(Opcode.BINARY, b"unmasked").serialize(mask=False), 1002),
        (b"\xc2\x80" + bytes(4), 1002),
        (b"\x83\x80" + bytes(4), 1002),
        (b"\x8b\x80" + bytes(4), 1002),
        (b"\x09\x80" + bytes(4), 1002),
        (b"\x89\xfe\x00\x7e" + bytes(4), 1002),
        (masked(Opcode.CONT), 1002),
        (masked(Opcode.BINARY, fin=False) + masked(Opcode.BINARY), 1002),
        (masked(Opcode.CLOSE, b"\x03"), 1002),
        (masked(Opcode.CLOSE, (1005).to_bytes(2)), 1002),
        (masked(Opcode.CLOSE, b"\x03\xe8\xff"), 1007),
        (masked(Opcode.BINARY, bytes(LARGEST), fin=False) + masked(Opcode.CONT, b"1"), 1009),
        (masked(Opcode.CLOSE, Close(1001, "bye").serialize()), 1001),
    ],
    ids=lambda value: value if isinstance(value, int) else value[:2].hex(),
)
def test_a_close_or_a_broken_rule_ends_the_connection_with_its_code(data, code):
    async def check():
        async with connected() as echo:
            await echo.feed(data + masked(Opcode.BINARY, b"too late"))
            (close,) = await echo.answers(1)
            assert (Close.parse(close.data).code, echo.messages, echo.ends) == (code, [], 1)
            assert await echo.reader.read() == b""

    asyncio.run(check())


def test_a_large_message_waits_for_memory_and_a_burst_for_its_turns():
    async def check():
        other = Account(budget := new_budget(LARGEST), "")
        other.add(LARGEST)
        async with connected(budget) as echo:
            await echo.feed(masked(Opcode.BINARY, bytes(LARGEST)) + masked(Opcode.TEXT, b"a") * 3 * FRAMES_PER_TURN)
            assert echo.messages == []
            other.close()
            await asyncio.sleep(0)
            assert echo.messages == [bytes(LARGEST), *["a"] * (FRAMES_PER_TURN - 1)]
            for _ in range(3):
                await asyncio.sleep(0)
            assert len(echo.messages) == 1 + 3 * FRAMES_PER_TURN

    asyncio.run(check())


def test_replies_of_every_length_and_the_pings_of_a_quiet_connection_are_readable():
    async def check():
        async with connected() as echo:
            sizes = [0, 125, 126, 65535, 65536]
            await echo.feed(masked(Opcode.BINARY))
            for now in (0, PING_SECONDS):
                echo.socket.check_progress(now)
            for size in sizes:
                echo.socket.send(bytes(size))
            echo.socket.send(b"head", memoryview(b"tail"))
            ping, *replies = await echo.answers(len(sizes) + 2)
            assert ping.opcode is Opcode.PING
            assert [bytes(each.data) for each in replies] == [*map(bytes, sizes), b"headtail"]

    asyncio.run(check())
