"""Through our client, `kill -9` and power loss under load change no output.

QLSTM_FULL_CRASH_TESTS=1 asks for 20 kills and 1,000 Silero sessions.
"""
# ruff: noqa: F811

import time
from contextlib import ExitStack

import numpy as np
import pytest

from power_loss import Disk
from serving import reserved_port, serve, wait_until
from traffic import FULL, Life, Traffic, subject  # noqa: F401

STREAMS = 4


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_kills_at_random_moments_change_no_output(subject, workers, tmp_path):
    kills = 20 if FULL else 1 if subject.tolerance else 4 - workers
    rng, disk = np.random.default_rng(5), Disk(tmp_path)
    with reserved_port() as port, ExitStack() as servers:

        def start():
            options = ("--state", disk.folder / "state.db", "--workers", workers)
            return servers.enter_context(serve(subject.folder, *options, env=disk.env, port=port))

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
                if kill % 2 == 0:
                    disk.lose_power()
                server = start()
            traffic.wait_for_progress()
        assert "Traceback" not in server.log
    retried, reconnects, replayed = map(traffic.count, ("retried", "reconnects", "replayed"))
    steps, difference = traffic.check()
    print(f"{kills=} {subject.sessions=} {steps=} {difference=:g} {retried=} {reconnects=} {replayed=}")
    assert retried >= kills
    assert reconnects >= STREAMS * (kills - kills // 5)
    assert replayed >= reconnects


@pytest.mark.slow
def test_killing_one_worker_or_all_changes_no_output(subject):
    kills, rng, deaths = 20 if FULL else 2, np.random.default_rng(7), 0
    with serve(subject.folder, "--workers", 2) as server:
        with Traffic(server.url, subject, timeout=60) as traffic:
            for kill in range(kills):
                traffic.wait_for_progress()
                wait_until(lambda: len(server.workers) == 2)
                time.sleep(rng.uniform(0, 2))
                workers = server.workers
                for victim in workers if kill % 2 else [workers[rng.integers(2)]]:
                    victim.kill()
                    deaths += 1
                wait_until(lambda deaths=deaths: server.log.count("worker_died") == deaths)
            traffic.wait_for_progress()
        assert "Traceback" not in server.log
    reconnects, replayed = map(traffic.count, ("reconnects", "replayed"))
    steps, difference = traffic.check()
    print(f"{deaths=} {subject.sessions=} {steps=} {difference=:g} {reconnects=} {replayed=}")
    assert reconnects >= STREAMS * (kills // 2)
    assert replayed >= STREAMS


@pytest.mark.parametrize("fault", ["dropped", "doubled"])
def test_the_check_notices_one_step_at_once(subject, fault):
    """In each of 60 trials, only the last output comes from a state that lacks a step or has one twice."""
    steps = {"dropped": [*range(10), 11], "doubled": [*range(11), 10, 11]}[fault]
    starts = np.random.default_rng(9).integers(len(subject.tape), size=60)
    inputs = np.stack([subject.read(start, 12 * subject.size).reshape(12, -1) for start in starts])
    right, wrong = subject.oracle(inputs), subject.oracle(inputs[:, steps])
    subject.check([Life(start, 12 * subject.size, [outputs]) for start, outputs in zip(starts, right, strict=True)])
    for start, outputs, last in zip(starts, right, wrong[:, -1:], strict=True):
        with pytest.raises(AssertionError, match="an output is wrong"):
            subject.check([Life(start, 12 * subject.size, [outputs[:-1], last])])
