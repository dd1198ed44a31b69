"""How long a state store takes to commit and to claim sessions: python -m benchmarks.store [URL]

Without a URL it uses a temporary SQLite file. Give it an empty database of its own.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from qlstm.sessions.store import Store, Write, open_store

# Sessions in a call, and the bytes of each one's record
CASES = ((1, 1500), (100, 1500), (10_000, 1500), (1, 72_000), (1000, 72_000))
REPEATS = 11


def seconds(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def measure(store: Store, sessions: int, record_bytes: int) -> tuple[float, float]:
    keys = [f"benchmark/{os.urandom(16).hex()}" for _ in range(sessions)]
    commits, claims = [], []
    for _ in range(REPEATS):
        claims.append(seconds(store.claim, keys))
        held = [(key, claim.epoch) for key, claim in zip(keys, store.claim(keys), strict=True)]
        writes = [Write(*pair, "benchmark", time.time() + 600, os.urandom(record_bytes)) for pair in held]
        commits.append(seconds(store.commit, writes))
    store.commit(deletes=held)
    return statistics.median(commits), statistics.median(claims)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?")
    url = parser.parse_args().url
    with tempfile.TemporaryDirectory() as folder, open_store(url or Path(folder, "state.db")) as store:
        store.put_bundle("benchmark", b"")
        print("| Sessions | Bytes each | Commit, ms | Claim, ms |\n|--:|--:|--:|--:|")
        for sessions, record_bytes in CASES:
            commit, claim = measure(store, sessions, record_bytes)
            print(f"| {sessions} | {record_bytes} | {commit * 1e3:.2f} | {claim * 1e3:.2f} |")


if __name__ == "__main__":
    main()
