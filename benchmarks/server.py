"""A server on loopback for a benchmark, with default settings and its state beside its models."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx

QLSTM = [sys.executable, "-m", "qlstm"]
START_SECONDS = 600


@contextmanager
def running_server(
    folder: Path, options: Sequence[str] = (), python: str = sys.executable
) -> Iterator[tuple[str, int]]:
    """As `listening_server`, once all kernels are built. Until then a server is slower, and compilers take cores."""
    started = time.monotonic()
    with listening_server(folder, options, python) as (url, pid):
        ready = time.monotonic() - started
        wait_for_kernels(url)
        print(f"Ready after {ready:.1f} s, all kernels built after {time.monotonic() - started:.1f} s", file=sys.stderr)
        yield url, pid


def wait_for_kernels(url: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        while re.search(r"(?m)^qlstm_kernels_building [1-9]", http.get("/metrics").raise_for_status().text):
            if time.monotonic() > deadline:
                raise RuntimeError("the server did not finish building its kernels")
            time.sleep(0.2)


@contextmanager
def listening_server(
    folder: Path, options: Sequence[str] = (), python: str = sys.executable
) -> Iterator[tuple[str, int]]:
    """Gives its URL and its process id. `python` may have another installation of qlstm."""
    log = folder / "server.log"
    with log.open("w") as output:
        command = [python, *QLSTM[1:], "serve", str(folder), "--host", "127.0.0.1", "--port", "0", *options]
        env = os.environ | {"QLSTM_STATE": str(folder / "state" / "state.db")}
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not (listening := re.search(r"Listening on (http://\S+:\d+)\D", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("the server did not start")
            time.sleep(0.05)
        yield listening[1], process.pid
    finally:
        process.kill()  # It holds nothing to keep, and a server that hangs must not hold up the results.
        process.wait()
        print(log.read_text()[-2000:], file=sys.stderr)
