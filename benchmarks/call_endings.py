"""Calls that end in every way must leave memory and descriptors flat: `python -m benchmarks.call_endings`."""

import argparse
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
import psutil
from websockets.frames import Frame, Opcode

from benchmarks.server import running_server
from qlstm.model import Graph, write_bundle

QUERIES = (
    "filter=echo&sample_rate=16000",
    "filter=echo&detect=level&sample_rate=8000&encoding=mulaw",
    "detect=level&sample_rate=48000&channels=2",
    "filter=level&sample_rate=16000",  # It is refused.
)
_UPGRADE = (
    "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: " + "A" * 22 + "=="
)


def _message(opcode: Opcode, data: bytes) -> bytes:
    return Frame(opcode, data).serialize(mask=True)


AUDIO = _message(Opcode.BINARY, bytes(range(256)) * 5) * 3
# What a caller sends after the upgrade, and whether it then waits for the server's close
ENDINGS = (
    (None, False),
    (b"", False),
    (AUDIO, False),
    (AUDIO[:-99], False),
    (AUDIO + _message(Opcode.TEXT, b'{"type":"end"}'), False),
    (AUDIO + _message(Opcode.TEXT, b'{"type":"end"}'), True),
    (AUDIO + _message(Opcode.CLOSE, b"\x03\xe8"), True),
    (AUDIO + b"\x82\x00", True),
    (_message(Opcode.BINARY, b"RIFF\0\0\0\0WAVE"), True),
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.call_endings", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--serve", default="", help="more options for the server, as in --serve='--workers 2'")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        _write_models(Path(folder))
        with running_server(Path(folder), args.serve.split()) as (url, pid), ThreadPoolExecutor(16) as threads:
            print("| Calls | Memory, MiB | Descriptors | Sessions |\n|--:|--:|--:|--:|")
            for first in range(0, args.calls, part := max(args.calls // 10, 1)):
                list(threads.map(partial(_call, httpx.URL(url).port), range(first, first + part)))
                time.sleep(0.5)
                processes = [server := psutil.Process(pid), *server.children()]
                memory, files = sum(p.memory_info().rss for p in processes), sum(p.num_fds() for p in processes)
                sessions = httpx.get(f"{url}/metrics", trust_env=False).text.split("\nqlstm_sessions ")[1].split()[0]
                print(f"| {first + part:,} | {memory / 2**20:.1f} | {files} | {sessions} |", flush=True)
    return int(float(sessions) > 0)


def _write_models(folder: Path) -> None:
    echo, level = Graph(), Graph()
    echo.output("y", echo.window(echo.input("x", 128), 512)[:128] * 0.5)
    level.output("y", level.reduce("Max", level.input("x", 512)).reshape(1))
    write_bundle(echo.model(16000, 384), folder / "echo.safetensors")
    write_bundle(level.model(16000), folder / "level.safetensors")


def _call(port: int, number: int) -> None:
    (sent, waits), query = ENDINGS[number % len(ENDINGS)], QUERIES[number % 7 % len(QUERIES)]
    with socket.create_connection(("127.0.0.1", port), 30) as peer, suppress(ConnectionError):
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", number % 5 > 0, 0))  # Most reset it.
        peer.sendall(f"GET /v1/audio?{query} HTTP/1.1\r\nHost: localhost\r\n{_UPGRADE}\r\n\r\n".encode())
        if sent is not None and peer.recv(1 << 16).startswith(b"HTTP/1.1 101"):
            peer.sendall(sent)
            while waits and (data := peer.recv(1 << 16)) and not _ends_in_close(data):
                pass


def _ends_in_close(data: bytes) -> bool:
    return any(data[-size - 2 :].startswith(bytes([0x88, size])) for size in range(2, 40))


if __name__ == "__main__":
    sys.exit(main())
