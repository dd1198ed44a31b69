"""Commits in groups, the store's health and the stop, with a real store whose calls the test holds or refuses."""
# ruff: noqa: F811

import asyncio
import random
import threading
import time
from contextlib import closing, suppress

import numpy as np
import pytest

from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.durability import store_thread
from qlstm.sessions.errors import SessionExpired, Unavailable
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import Key, Status
from qlstm.sessions.store import StoreUnavailable
from session_bench import NO_HANDLES, Gate, bundle, catalog, key, play, serve_once, store, stored_steps, until  # noqa: F401

same = np.testing.assert_array_equal
FULL = StoreUnavailable("the disk is full")


@pytest.fixture(autouse=True)
def quick_tidying(monkeypatch):
    monkeypatch.setattr("qlstm.sessions.tidying.TIDY_SECONDS", 0.02)


def is_ready(sessions):
    try:
        sessions.check_ready().send(None)  # It never waits.
    except StoreUnavailable:
        return False
    except StopIteration:
        return True


def is_failing(sessions):
    sessions.update_metrics()
    return sessions.metrics.registry.get_sample_value("qlstm_store_failing")


async def reach_the_committer(bench):
    """Single steps run in order, so those sent before this one have then left the device."""
    await bench.infer(bench.codes(1, 1))
    await bench.infer(bench.codes(1, 1))


@pytest.mark.parametrize("method", ["commit", "claim", "sweep", "probe"])
def test_streams_and_other_sessions_go_on_while_the_store_keeps_a_call_waiting(play, store, method):
    gate = Gate(store, method)

    async def scenario(bench):
        await bench.create("other")
        _, opened = await bench.stream("streamed")
        inputs = bench.codes(1, 6)
        async with gate.holding():
            created = bench.create("new")
            await until(lambda: gate.calls)
            for step in range(6):
                outcome = await bench.many(opened.handles, step, inputs[:, step : step + 1])
                same(outcome.output[:, 0], bench.expected(inputs)[:, step])
            same(await bench.infer(inputs), bench.expected(inputs))
            assert (await bench.sessions.describe(key("other"))).step == 0
            assert method in ("sweep", "probe") or not created.done()
        await created

    play(scenario)


def test_all_that_gathers_during_a_commit_shares_the_next_and_waits_for_it(play, store):
    gate = Gate(store, "commit")

    async def scenario(bench):
        sessions, inputs = bench.sessions, bench.codes(20, 2)
        await bench.handles(20)
        _, opened = await bench.stream("streamed")
        await bench.many(opened.handles, 0, inputs[:1])
        async with gate.holding():
            calls = [bench.advance(0, inputs[0, :1], 0)]
            await until(lambda: gate.calls)
            behind = sessions.describe(key(0))
            for name in range(1, 20):
                calls.append(bench.advance(name, inputs[name, :1], 0))
                await reach_the_committer(bench)
            saving = bench.save(await bench.copy(opened.handles))
            await reach_the_committer(bench)
            assert not any(call.done() for call in [*calls, behind, saving])
        same([output for output, _ in await asyncio.gather(*calls)], bench.expected(inputs[:, :1]))
        await saving
        assert (await behind).step == 1
        assert [len(writes) for writes, *_ in gate.calls] == [1, 20]
        assert await stored_steps(sessions) == dict.fromkeys(map(str, range(20)), 1) | {"streamed": 2}

    play(scenario)


@pytest.mark.parametrize("request_is", ["in an earlier group", "in the same group", "refused"])
def test_a_checkpoint_never_lands_on_a_newer_write_and_is_not_lost_with_a_refused_one(play, store, request_is):
    gate = Gate(store, "commit")

    async def scenario(bench):
        sessions, inputs = bench.sessions, bench.codes(1, 2)
        await bench.create("other")
        _, opened = await bench.stream("a")
        await bench.many(opened.handles, 0, inputs[:, :1])
        older = await bench.copy(opened.handles)
        async with gate.holding():
            if request_is == "refused":
                gate.refuses = lambda *_: FULL if len(gate.calls) == 1 else None
            calls = [sessions.reset(key("other"))] if request_is == "in the same group" else []
            await until(lambda: len(gate.calls) == len(calls))
            calls.append(bench.advance("a", inputs[0, 1:], 1))
            await reach_the_committer(bench)
            saving = bench.save(older)
            await reach_the_committer(bench)
        await asyncio.gather(*calls, return_exceptions=True)
        await saving
        step = 1 if request_is == "refused" else 2
        durable = (await bench.many(opened.handles, 99, inputs)).results.durable_step
        assert (await stored_steps(sessions))["a"] == durable == step

    play(scenario)


def test_of_two_checkpoints_in_a_group_the_newer_stays(play):
    async def scenario(bench):
        copies = []
        _, opened = await bench.stream("a")
        for step in range(2):
            await bench.many(opened.handles, step, bench.codes(1, 1))
            copies.append(await bench.copy(opened.handles))
        await asyncio.gather(*(bench.save(copy) for copy in copies[::-1]))
        assert await stored_steps(bench.sessions) == {"a": 2}

    play(scenario)


def test_a_long_answer_reaches_the_store_uncopied_and_on_another_thread(play, store):
    gate, threads = Gate(store, "commit"), set()
    gate.refuses = lambda *_: threads.add(threading.current_thread().name)

    async def scenario(bench):
        await bench.create("a")
        output, _ = await bench.advance("a", bench.codes(500), 0)
        (write,), *_ = gate.calls[-1]
        assert np.shares_memory(np.frombuffer(write[-1], np.uint8), output) and len(write[-2]) < 500
        assert all(name.startswith("qlstm-store") for name in threads)

    play(scenario)


def test_a_session_that_is_used_while_its_expiry_commits_says_that_it_expired(play, store):
    gate = Gate(store, "commit")

    async def scenario(bench):
        await bench.sessions.create(key("brief"), "small", ttl=1000)
        _, opened = await bench.stream("streamed")
        async with gate.holding():
            bench.sessions.table.last_use[bench.sessions.table.slots[key("brief")]] -= 1001
            await until(lambda: gate.calls)
            late = bench.advance("brief", bench.codes(1))
            assert (await bench.many(opened.handles, 0, bench.codes(1, 1))).results.status == Status.OK
        with pytest.raises(SessionExpired):
            await late

    play(scenario)


def test_sessions_that_the_store_expires_first_are_gone_from_the_table_too(play):
    """A session's time may come between the table's tidying and the store's."""

    async def scenario(bench):
        sessions = bench.sessions
        for name in ("read", "opened"):
            await sessions.create(key(name), "small", ttl=1)
            sessions.table.last_use[sessions.table.slots[key(name)]] += 1000
        await until(lambda: sessions.metrics.registry.get_sample_value("qlstm_sessions_expired_total") == 2)
        _, opened = await bench.stream("opened", "new")
        assert (opened.status.tolist(), opened.steps_lost.tolist()) == ([Status.OK, Status.OK], [True, False])
        with pytest.raises(SessionExpired):
            await sessions.describe(key("read"))

    play(scenario)


def test_readiness_follows_the_store_without_any_traffic(play, store):
    gate = Gate(store, "probe")

    async def scenario(bench):
        assert is_ready(bench.sessions)
        gate.refuses = lambda: FULL
        await until(lambda: not is_ready(bench.sessions))
        gate.refuses = lambda: None
        await until(lambda: is_ready(bench.sessions))

    play(scenario)


def test_a_probe_that_fits_does_not_make_a_store_ready_that_refuses_sessions(play, store):
    commits, probes = Gate(store, "commit"), Gate(store, "probe")

    async def scenario(bench):
        await bench.create("a")
        commits.refuses = lambda writes, *_: FULL if any(len(write[4]) > 50 for write in writes) else None
        with pytest.raises(StoreUnavailable):
            await bench.advance("a", bench.codes(1))
        probes.calls.clear()
        while len(probes.calls) < 4:
            assert not is_ready(bench.sessions)
            await asyncio.sleep(0.002)
        commits.refuses = lambda *_: None
        await until(lambda: is_ready(bench.sessions))
        assert store.counts().sessions == 1

    play(scenario)


def test_a_store_that_never_answers_is_not_ready(play, store, monkeypatch):
    gate = Gate(store, "probe")
    monkeypatch.setattr(store_thread, "STUCK_SECONDS", 0.05)

    async def scenario(bench):
        async with gate.holding():
            await until(lambda: not is_ready(bench.sessions) and is_failing(bench.sessions))
        await until(lambda: is_ready(bench.sessions) and not is_failing(bench.sessions))

    play(scenario)


@pytest.mark.parametrize(("steps", "fails", "lost"), [(1, True, True), (1, False, False), (0, True, False)])
def test_a_stop_tells_whether_it_lost_answered_steps(serve_once, store, steps, fails, lost):
    gate = Gate(store, "commit")

    async def scenario(bench):
        stream, opened = await bench.stream("a")
        if steps:
            await bench.many(opened.handles, 0, bench.codes(1, steps))
        gate.refuses = lambda *_: FULL if fails else None
        bench.sessions.end_stream(stream.number, NO_HANDLES)

    loss = serve_once(scenario).checkpoints.loss
    assert ("the disk is full" in str(loss)) == (loss is not None) == lost


def test_past_the_deadline_a_stop_drops_unfinished_work_and_still_saves(serve_once):
    async def scenario(bench):
        sessions = bench.sessions
        await bench.create("long")
        stream, opened = await bench.stream("streamed")
        await bench.many(opened.handles, 0, bench.codes(1, 3))
        endless = np.broadcast_to(bench.codes(1), (10**6, 12))
        calls = [
            bench.advance("long", endless),
            sessions.reset(key("long")),
            bench.many(opened.handles, 3, endless[None]),
        ]
        await reach_the_committer(bench)
        sessions.stop_deadline = time.monotonic()
        sessions.end_stream(stream.number, NO_HANDLES)
        assert [type(error) for error in await asyncio.gather(*calls, return_exceptions=True)] == [Unavailable] * 3
        assert bench.served.rows_used == 1

    async def afterwards(bench):
        infos = [await bench.sessions.describe(Key("", name)) for name in ("long", "streamed")]
        assert [(info.step, info.steps_lost) for info in infos] == [(0, False), (3, False)]

    assert serve_once(scenario).checkpoints.loss is None
    serve_once(afterwards)


def test_stateless_work_ends_when_its_caller_has_gone(play):
    async def scenario(bench):
        sessions, endless = bench.sessions, np.broadcast_to(bench.codes(1), (1, 10**6, 12))
        running = asyncio.create_task(bench.infer(endless))
        await until(lambda: bench.served.rows_used)
        queued = asyncio.create_task(bench.infer(endless))
        await asyncio.sleep(0)
        running.cancel(), queued.cancel()
        await until(lambda: not sessions.queue.requests.used)
        assert sessions.metrics.registry.get_sample_value("qlstm_steps_total", {"model": "small"}) < 10**6

    play(scenario)


@pytest.mark.parametrize("seed", range(4))
def test_random_requests_frames_and_checkpoints_on_a_flaky_store_lose_nothing_that_was_saved(
    serve_once, store, device, bundle, seed
):
    chance, gate, limits = random.Random(seed), Gate(store, "commit"), {"max_sessions": 50, "max_resident": 4}
    inputs, promised = np.random.default_rng(seed).integers(-128, 128, (12, 200, 12), np.int8), [0] * 12

    async def use(bench, name, handle):
        step, expected, savings = 0, bench.expected(inputs[name]), []

        async def save(copies, step):
            await asyncio.sleep(chance.random() / 100)
            with suppress(StoreUnavailable):
                await bench.save(copies)
                promised[name] = max(promised[name], step)

        while step < 60:
            span = slice(step, step + chance.choice([1, 1, 3]))
            try:
                if chance.random() < 0.4:
                    output, promised[name] = await bench.advance(name, inputs[name, span], step)
                else:
                    (output,) = (await bench.many(handle, step, inputs[None, name, span])).output
                    copy = await bench.copy(handle)
                    savings.append(asyncio.create_task(save(copy, span.stop)))
            except StoreUnavailable:
                continue
            same(output, expected[span])
            step = span.stop
            least = promised[name]
            assert (await stored_steps(bench.sessions))[str(name)] >= least
        await asyncio.gather(*savings)

    async def scenario(bench):
        handles = [(await bench.stream(name))[1].handles for name in range(12)]
        gate.refuses = lambda *_: FULL if chance.random() < 0.2 else None
        await asyncio.gather(*(use(bench, name, handle) for name, handle in enumerate(handles)))
        gate.refuses = lambda *_: None

    async def afterwards(bench):
        for name in range(12):
            step = (await bench.sessions.describe(key(name))).step
            assert step >= promised[name] > 0
            same((await bench.advance(name, inputs[name, step:], step))[0], bench.expected(inputs[name])[step:])

    with closing(Catalog(device, Limits(**limits))) as small:
        small.load(bundle)
        serve_once(scenario, catalog=small, **limits)
        serve_once(afterwards, catalog=small, **limits)
        assert small.find("small").rows_used == 0
