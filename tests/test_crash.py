"""`kill -9` under load changes no output. QLSTM_FULL_CRASH_TESTS=1 asks for 20 kills and 1,000 Silero sessions."""
# ruff: noqa: F811

import time
from contextlib import ExitStack

import numpy as np

from serving import reserved_port, serve
from traffic import FULL, Traffic, subject  # noqa: F401

STREAMS = 4


def test_kills_at_random_moments_change_no_output(subject, tmp_path):
    kills = 20 if FULL else 1 if subject.tolerance else 3
    rng = np.random.default_rng(5)
    with reserved_port() as port, ExitStack() as servers:

        def start():
            return servers.enter_context(serve(subject.folder, "--state", tmp_path / "state.db", port=port))

        server = start()
        with Traffic(server.url, subject, timeout=60) as traffic:
            for kill in range(kills):
                # Every fifth kill does not wait for the clients, so that it may land in their replay.
                if kill % 5 != 4:
                    traffic.wait_for_progress()
                time.sleep(rng.uniform(0, 2))
                server.process.kill()
                server.process.wait()
                assert "Traceback" not in server.log
                server = start()
            traffic.wait_for_progress()
        assert "Traceback" not in server.log
    retried, reconnects, replayed = map(traffic.count, ("retried", "reconnects", "replayed"))
    steps, difference = traffic.check()
    print(f"{kills=} {subject.sessions=} {steps=} {difference=:g} {retried=} {reconnects=} {replayed=}")
    assert retried >= kills
    assert reconnects >= STREAMS * (kills - kills // 5)
    assert replayed >= reconnects
