"""Replicas behind HAProxy, on one Redis, are killed, added and frozen, and no output changes.

QLSTM_FULL_CRASH_TESTS=1 asks for 20 kills, 20 new replicas, 5 freezes, and Silero too.
"""
# ruff: noqa: F811

import shutil
import signal
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from haproxy_server import haproxy
from redis_server import RedisServer
from serving import reserved_port, serve, wait_until
from traffic import FULL, Traffic, subject  # noqa: F401

pytestmark = pytest.mark.skipif(
    not (shutil.which("haproxy") and shutil.which("redis-server")), reason="haproxy or redis-server is absent"
)
CLIENT_TIMEOUT = 4


@contextmanager
def frozen(server):
    processes = [server.process, *server.workers]
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("subject", ["integer", "silero"] if FULL else ["integer"], indirect=True)
@pytest.mark.slow
def test_a_killed_an_added_and_a_frozen_replica_change_no_output(subject, tmp_path):
    kills, rng = 20 if FULL else 1, np.random.default_rng(6)
    with ExitStack() as stack:
        store = stack.enter_context(RedisServer(tmp_path))
        ports = [stack.enter_context(reserved_port()) for _ in range(3)]
        spare, started = ports[2], []

        def start(port):
            options = ("--state", store.url, "--workers", 2 - len(started) % 2)  # Both kinds of server
            started.append(stack.enter_context(serve(subject.folder, *options, port=port)))
            return started[-1]

        def busiest():
            """Waits for a random moment, and names the replica that has the most streams."""
            traffic.wait_for_progress()
            victim = max(replicas, key=lambda replica: replica.metric("qlstm_stream_connections"))
            time.sleep(rng.uniform(0, 2))
            return victim

        def serves(replica):
            before = replica.metric("qlstm_steps_total")
            wait_until(lambda: time.sleep(0.1) or replica.metric("qlstm_steps_total") > before)

        replicas = [start(port) for port in ports[:2]]
        url = stack.enter_context(haproxy(tmp_path, ports))
        with Traffic(url, subject, timeout=CLIENT_TIMEOUT) as traffic:
            for kill in range(kills):
                victim, reconnects = busiest(), traffic.count("reconnects")
                victim.process.kill()
                victim.process.wait()
                replicas.remove(victim)
                replicas.append(start(spare))
                spare = victim.address[1]
                serves(replicas[-1])
                traffic.wait_for_progress()
                assert traffic.count("reconnects") > reconnects
                if kill % 4 == 0:
                    victim, reconnects, retried = busiest(), traffic.count("reconnects"), traffic.count("retried")
                    with frozen(victim):
                        # The other replica takes over, and this one wakes with old state and old requests.
                        wait_until(lambda before=retried: traffic.count("retried") > before)
                        traffic.wait_for_progress()
                    assert traffic.count("reconnects") > reconnects
                    serves(victim)
            traffic.wait_for_progress(50)
        assert not any("Traceback" in server.log for server in started)
    retried, reconnects, replayed = map(traffic.count, ("retried", "reconnects", "replayed"))
    steps, difference = traffic.check()
    print(f"{kills=} {subject.sessions=} {steps=} {difference=:g} {retried=} {reconnects=} {replayed=}")
    assert replayed >= kills
