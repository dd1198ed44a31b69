"""Sessions on a real device, without HTTP."""
# ruff: noqa: F811

import asyncio
from contextlib import closing

import numpy as np
import pytest

from qlstm.errors import DeviceError, InvalidInput, QlstmError
from qlstm.model import Model, bundle_bytes, parse_bundle
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.errors import Conflict, Overloaded, StepConflict, UnknownSession
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import UNNUMBERED, Key, Status
from qlstm.sessions.service import Sessions
from qlstm.sessions.store import StoreUnavailable
from random_models import random_integer_lstm
from session_bench import INPUTS, Bench, bundle, catalog, key, play, store  # noqa: F401


@pytest.mark.exactness
def test_queued_requests_apply_in_order_under_any_chunking(play):
    async def scenario(bench):
        inputs = bench.codes(30, 700)
        futures = []
        for name, sequence in enumerate(inputs):
            bench.create(name)
            cuts = np.unique([1, 2, 3, *bench.rng.integers(1, 700, name)])
            futures.append([bench.advance(name, chunk) for chunk in np.split(sequence, cuts)])
        outputs = [np.concatenate([output for output, _ in await asyncio.gather(*each)]) for each in futures]
        np.testing.assert_array_equal(outputs, bench.expected(inputs))

    play(scenario)


@pytest.mark.exactness
def test_frames_of_thousands_in_flight_together(play):
    async def scenario(bench):
        handles, inputs = await bench.handles(6000), bench.codes(6000, 7)
        spans = [(0, 1), (1, 2), (2, 5), (5, 6), (6, 7)]
        orders = [bench.rng.permutation(6000) for _ in spans]
        frames = [bench.many(handles[o], a, inputs[o, a:b]) for (a, b), o in zip(spans, orders, strict=True)]
        expected = bench.expected(inputs)
        for (start, stop), order, outcome in zip(spans, orders, await asyncio.gather(*frames), strict=True):
            assert set(outcome.results.status) == {Status.OK} and set(outcome.results.step) == {stop}
            np.testing.assert_array_equal(outcome.output, expected[order, start:stop])

    play(scenario)


@pytest.mark.parametrize("length", [1, 3])
def test_a_bad_row_gets_its_own_status_and_the_others_go_on(play, length):
    async def scenario(bench):
        handles, inputs = await bench.handles(7), bench.codes(7, length)
        await bench.many(handles[[1, 2]], 0, inputs[[1, 2]])
        await bench.sessions.delete(key(4))
        heir = await bench.create("heir")
        assert bench.handle("heir") % bench.sessions.table.size == handles[4]

        rows = [0, 1, 2, 3, 4, 5, 5, 6, 0]
        sent, named = inputs[rows], handles[rows]
        sent[2, -1, -1] ^= 1
        named[-1] = -7
        outcome = await bench.many(named, [0, 0, 0, 9, 0, 0, 0, UNNUMBERED, 0], sent)
        names = "OK REPEATED STEP_MISMATCH STEP_MISMATCH UNKNOWN_SESSION DUPLICATE DUPLICATE OK UNKNOWN_SESSION"
        assert [Status(status).name for status in outcome.results.status] == names.split()
        assert outcome.results.step[[0, 1, 2, 3, 7]].tolist() == [length, length, length, 0, length]
        answered = outcome.results.status <= Status.REPEATED
        np.testing.assert_array_equal(outcome.output, bench.expected(sent) * answered[:, None, None])
        assert (await bench.sessions.describe(heir.key)).step == 0

    play(scenario)


def test_single_steps_are_batched_and_pass_a_long_sequence(play):
    async def scenario(bench):
        await bench.handles(101)
        long = bench.advance(100, bench.codes(50_000))
        await asyncio.gather(*(bench.advance(name, bench.codes(1)) for name in range(100)))
        assert not long.done()
        (batches,) = bench.sessions.metrics.batch_sessions.collect()  # Once, because the sequence is still running
        up_to = {sample.labels.get("le"): sample.value for sample in batches.samples}
        assert up_to["128.0"] > up_to["64.0"]
        assert (await long)[1] == 50_000

    play(scenario)


def test_lifecycle_operations_keep_their_place_in_the_order(play):
    async def scenario(bench):
        sessions, inputs = bench.sessions, bench.codes(600)
        calls = [
            bench.create("a"),
            bench.advance("a", inputs[:599]),
            sessions.fork(key("a"), key("b")),
            sessions.delete(key("a")),
            bench.advance("a", inputs[:1]),
            bench.create("a"),
            bench.advance("a", inputs[:1]),
            bench.advance("b", inputs[599:]),
        ]
        results = await asyncio.gather(*calls, return_exceptions=True)
        expected = bench.expected(inputs)
        assert isinstance(results[4], UnknownSession)
        np.testing.assert_array_equal(results[6][0], expected[:1])
        np.testing.assert_array_equal(results[7][0], expected[599:])

    play(scenario)


def test_owners_do_not_share_ids(play):
    async def scenario(bench):
        await bench.sessions.create(Key("ann", "call"), "small")
        with pytest.raises(UnknownSession):
            await bench.sessions.describe(Key("bob", "call"))

    play(scenario)


def test_a_cancelled_request_still_applies_whole_and_can_be_repeated(play):
    async def scenario(bench):
        await bench.create("a")
        inputs = bench.codes(500)
        bench.advance("a", inputs, 0).cancel()
        output, step = await bench.advance("a", inputs, 0)
        assert step == 500
        np.testing.assert_array_equal(output, bench.expected(inputs))

    play(scenario)


def test_past_their_limit_the_oldest_answers_go_but_never_that_of_a_step(play):
    async def scenario(bench):
        await bench.handles(4)
        inputs = bench.codes(40)
        first, _ = await bench.advance(3, inputs[:1], 0)
        for name in range(3):
            await bench.advance(name, inputs, 0)
        with pytest.raises(StepConflict) as refusal:
            await bench.advance(0, inputs, 0)
        assert (refusal.value.code, refusal.value.step) == ("answer_dropped", 40)
        np.testing.assert_array_equal((await bench.advance(1, inputs, 0))[0], bench.expected(inputs))
        np.testing.assert_array_equal((await bench.advance(3, inputs[:1], 0))[0], first)

    play(scenario, max_answer_bytes=1000)


def test_a_full_queue_refuses_at_once(play):
    async def scenario(bench):
        await bench.create("a")
        accepted = [bench.advance("a", bench.codes(1)) for _ in range(4)]
        with pytest.raises(Overloaded):
            await bench.advance("a", bench.codes(1))
        await asyncio.gather(*accepted)
        accepted = bench.advance("a", bench.codes(30))
        with pytest.raises(Overloaded):
            await bench.advance("a", bench.codes(30))
        assert (await accepted)[1] == 34

    play(scenario, max_queue=4, max_queue_bytes=1000)


def test_work_waits_for_spare_rows_in_a_small_pool(play, device, bundle):
    async def scenario(bench):
        await bench.handles(8)
        inputs = bench.codes(100, 20)
        calls = [bench.infer(inputs) for _ in range(6)]
        results = await asyncio.gather(*calls, *(bench.advance(name, inputs[name]) for name in range(8)))
        expected = bench.expected(inputs)
        np.testing.assert_array_equal(results[:6], [expected] * 6)
        np.testing.assert_array_equal([output for output, _ in results[6:]], expected[:8])
        with pytest.raises(Overloaded, match="limit of 8 sessions"):
            await bench.create("ninth")

    with closing(Catalog(device, Limits(max_sessions=8))) as small:
        small.load(bundle)
        play(scenario, catalog=small, max_sessions=8)


def test_nothing_applies_when_the_store_refuses(play, store, monkeypatch):
    failures = []

    def commit(*changes, real=store.commit):
        if failures:
            raise failures[0]
        return real(*changes)

    async def scenario(bench):
        sessions, inputs = bench.sessions, bench.codes(9)
        await bench.create("a")
        await bench.advance("a", inputs[:4], 0)
        snapshot = await sessions.export_state(key("a"))
        failures.append(StoreUnavailable("the disk is full"))
        calls = [
            bench.advance("a", inputs[4:5], 4),
            bench.advance("a", inputs[4:], 4),
            sessions.reset(key("a")),
            sessions.fork(key("a"), key("b")),
            sessions.import_state(key("c"), snapshot),
            sessions.delete(key("a")),
            bench.create("d"),
        ]
        assert await asyncio.gather(*calls, return_exceptions=True) == failures * 7
        failures.clear()
        np.testing.assert_array_equal((await bench.advance("a", inputs[4:], 4))[0], bench.expected(inputs)[4:])
        assert list(sessions.table.slots) == [key("a")]

    monkeypatch.setattr(store, "commit", commit)
    play(scenario)


def test_a_row_that_is_not_finite_commits_nothing(play, catalog, monkeypatch):
    """An integer model cannot overflow, so the test flips the device's verdict."""
    pipeline = catalog.find("small").pipeline
    real_batch = pipeline.batch

    class FirstRowOverflows:
        def __init__(self, sessions, *others):
            self._batch, self.finite = real_batch(sessions, *others), np.arange(sessions) > 0

        def __getattr__(self, name):
            return getattr(self._batch, name)

    async def scenario(bench):
        handles, inputs = await bench.handles(2), bench.codes(2, 3)
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "batch", FirstRowOverflows)
            outcome = await bench.many(handles, 0, inputs)
            with pytest.raises(InvalidInput, match="NaN or infinite"):
                await bench.advance(0, inputs[0])
        assert (outcome.results.status.tolist(), outcome.results.step.tolist()) == (
            [Status.NOT_FINITE, Status.OK],
            [0, 3],
        )
        outcome = await bench.many(handles, 0, inputs)
        assert outcome.results.status.tolist() == [Status.OK, Status.REPEATED]
        np.testing.assert_array_equal(outcome.output, bench.expected(inputs))

    play(scenario)


def test_sessions_stay_on_their_version_and_a_fault_stops_all_answers(device, bundle, store):
    newer = parse_bundle("small", bundle_bytes(Model([random_integer_lstm(np.random.default_rng(3), INPUTS, 10)])))

    def fault(table, slots):
        raise DeviceError("the device was lost")

    async def main(catalog):
        async with Sessions(catalog, limits, store) as sessions:
            bench = Bench(sessions)
            await bench.create("old")
            catalog.load(newer)
            assert (await bench.create("new")).version == newer.version
            inputs = bench.codes(5)
            np.testing.assert_array_equal((await bench.advance("old", inputs))[0], bench.expected(inputs))
            with pytest.raises(Conflict, match="the snapshot is of model"):
                await sessions.import_state(key("new"), await sessions.export_state(key("old")))

            calls = [sessions.control([], fault), bench.advance("old", inputs)]
            assert [type(error) for error in await asyncio.gather(*calls, return_exceptions=True)] == [DeviceError] * 2
            with pytest.raises(QlstmError, match="must be restarted"):
                sessions.describe(key("old"))

    limits = Limits(max_sessions=8)
    with closing(Catalog(device, limits)) as catalog:
        catalog.load(bundle)
        asyncio.run(main(catalog))
