"""Rows of any length and operation, as a worker joins them, on a real device."""
# ruff: noqa: F811

import asyncio
import mmap
import pickle
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyopencl as cl
import pytest

from qlstm.api.outbox import Lane
from qlstm.sessions import stepping
from qlstm.sessions.answers import KeptAnswers
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.errors import EndedOnOtherVersion, OverLimit, Overloaded, StepConflict
from qlstm.sessions.inputs import fingerprint_chunks, fingerprint_rows, fingerprint_steps
from qlstm.sessions.limits import Footprint, Limits
from qlstm.sessions.messages import ANY_TOKEN, UNNUMBERED, Operation, Status
from qlstm.sessions.scheduler import MIN_PIECE_WORK, PIECE_STEPS
from qlstm.sessions.service import Sessions
from qlstm.sessions.store import open_store
from redis_server import RedisServer
from session_bench import (  # noqa: F401
    INPUTS,
    LIMITS,
    NO_HANDLES,
    Bench,
    Gate,
    bundle,
    catalog,
    key,
    packed,
    play,
    rows_of,
    serve_once,
    store,
    until,
)

same = np.testing.assert_array_equal
NOTHING = np.empty(0, np.int8)


class Answer(NamedTuple):
    status: int
    offset: int
    output: np.ndarray
    error: Exception | None


class Caller(Lane):
    """Sends single rows, by handle or by id, and notes the `Rows` that they are joined into."""

    def __init__(self, bench):
        super().__init__(bench.sessions, bench.served.view, "", NOTHING.dtype)
        self.submitted = []

    def send(self, session, operation, values=NOTHING, position=UNNUMBERED):
        future, name = asyncio.get_running_loop().create_future(), ANY_TOKEN if isinstance(session, str) else session
        self.add((future, session), (operation, position, values.size, name, 1), values.tobytes())
        return future

    def prepare(self, rows, tickets):
        self.submitted.append(rows)
        return rows._replace(ids=[name for _, name in tickets]) if isinstance(tickets[0][1], str) else rows

    def answer(self, outcome, tickets):
        results = outcome.results
        for row, (future, _) in enumerate(tickets):
            output = outcome.output[row, : results.steps[row]]
            future.set_result(Answer(results.status[row], results.offset[row], output, outcome.error))


@pytest.mark.exactness
@pytest.mark.parametrize("flushes", [False, True], ids=["held back", "flushed"])
def test_chunks_of_any_length_with_repeats_and_resets_apply_once_and_in_order(play, flushes):
    async def scenario(bench):
        caller, rng, inputs = Caller(bench), bench.rng, bench.codes(40, 30)
        handles, expected = (await bench.handles(40)).tolist(), bench.expected(inputs)
        offsets, sent = [INPUTS] * 40, []  # The reset counts as a step.
        for handle in handles:
            caller.send(handle, Operation.CHUNK, bench.codes(2).reshape(-1)[:7])
            resets = [caller.send(handle, Operation.RESET, position=0) for _ in range(2)]
        while waiting := [name for name in range(40) if offsets[name] < 31 * INPUTS]:
            for name in rng.permutation(waiting)[:30]:
                start, length = offsets[name] - INPUTS, rng.choice([1, 5, 7, 12, 24, 30, rng.integers(1, 150)])
                values = inputs[name].reshape(-1)[start : start + length]
                row = (handles[name], Operation.CHUNK, values, offsets[name])
                if start % INPUTS == 0 and len(values) == 24:
                    row = (handles[name], Operation.SEQUENCE, values, offsets[name] // INPUTS)
                offsets[name] += len(values)
                output = expected[name, start // INPUTS : offsets[name] // INPUTS - 1]
                sent.append((caller.send(*row), Status.OK, offsets[name], output))
                if rng.random() < 0.3:
                    sent.append((caller.send(*row), Status.REPEATED, offsets[name], output))
                    for other in (values ^ 1, np.append(values, np.zeros(INPUTS if row[1] == 2 else 1, np.int8))):
                        sent.append(
                            (caller.send(*row[:2], other, row[3]), Status.STEP_MISMATCH, offsets[name], output[:0])
                        )
            if flushes:
                caller.flush()
        for future, status, offset, output in sent:
            answer = await future
            assert answer[:2] == (status, offset)
            same(answer.output, output)
        assert [each.result().status for each in resets] == [Status.OK, Status.REPEATED]
        assert len(caller.submitted) < len(sent) / 3
        assert {each.status for each in await asyncio.gather(*(caller.send(h, Operation.DELETE) for h in handles))} == {
            0
        }

    play(scenario)


@pytest.mark.exactness
@pytest.mark.parametrize("length", [700 * INPUTS, 700 * INPUTS + 7])
def test_long_chunks_are_cut_piece_by_piece_and_known_when_repeated(play, monkeypatch, length):
    joined = []

    def copy_input(target, values):
        joined.append(values.shape[1])
        target[...] = values

    async def scenario(bench):
        handles, inputs, heads = await bench.handles(3), bench.codes(3, 703), np.array([1, 5, 11])
        flat, expected, caller = inputs.reshape(3, -1), bench.expected(inputs), Caller(bench)
        for handle, row, head in zip(handles.tolist(), flat, heads, strict=True):
            await caller.send(handle, Operation.CHUNK, row[:head])
        chunks = np.array([row[head : head + length] for row, head in zip(flat, heads, strict=True)])
        for status in (Status.OK, Status.REPEATED):
            outcome = await packed(bench.sessions, bench.served, Operation.CHUNK, handles, heads, chunks)
            assert set(outcome.results.status) == {status}
            same(outcome.results.steps, (heads + length) // INPUTS)
            for row, count in enumerate(outcome.results.steps):
                same(outcome.output[row, :count], expected[row, :count])
        for row, count in enumerate(outcome.results.steps):
            rest = await caller.send(handles.item(row), Operation.CHUNK, flat[row, heads[row] + length :])
            same(rest.output, expected[row, count:])
        assert max(joined) <= PIECE_STEPS * INPUTS

    monkeypatch.setattr("qlstm.sessions.chunks.copy_input", copy_input)
    play(scenario)


@pytest.mark.exactness
@pytest.mark.parametrize("restarts", [False, True], ids=["at once", "after a restart"])
@pytest.mark.parametrize(
    ("operation", "lengths"),
    [(Operation.SEQUENCE, [INPUTS, 2 * INPUTS, 3 * INPUTS]), (Operation.CHUNK, [2, 5, 7, 12, 17, 24, 29])],
    ids=["steps", "chunks"],
)
def test_of_joined_frames_only_the_last_can_be_repeated(serve_once, operation, lengths, restarts):
    cases = [(length, frames) for length in lengths for frames in (2, 3, 4, 6)]
    inputs = np.random.default_rng(0).integers(-128, 128, (len(cases), 20, INPUTS), np.int8)
    flat, unit = inputs.reshape(len(cases), -1), 1 if operation is Operation.CHUNK else INPUTS

    def send(bench, name, start, stop, frames=1):
        kind = Operation.STEP if unit == stop - start == INPUTS else operation
        rows = rows_of(bench.served, kind, start // unit, flat[name, start:stop], bench.handle(name), frames=frames)
        answer = asyncio.Future()
        bench.sessions.submit(rows, answer.set_result)
        return answer

    async def check(bench, name, start, stop, status, frames=1):
        outcome, steps = await send(bench, name, start, stop, frames), slice(start // INPUTS, stop // INPUTS)
        assert outcome.results.status == status
        if status != Status.STEP_MISMATCH:
            same(outcome.output[0, : outcome.results.steps.item()], bench.expected(inputs[name])[steps])

    async def join(bench):
        stream, _ = await bench.stream(*range(len(cases)))
        # They arrive together, so the engine must sort rows of one width by that of their last frames.
        await asyncio.gather(*(check(bench, name, 0, n * k, Status.OK, k) for name, (n, k) in enumerate(cases)))
        await (bench.sessions.sync(stream.number) if restarts else repeat(bench))

    async def repeat(bench):
        await bench.stream(*range(len(cases)))
        for name, (length, frames) in enumerate(cases):
            end = length * frames
            await check(bench, name, end - 2 * length, end - length, Status.STEP_MISMATCH)
            await check(bench, name, 0, end, Status.STEP_MISMATCH, frames)
            await check(bench, name, end - length, end, Status.REPEATED)
            await check(bench, name, end, flat.shape[1], Status.OK)

    serve_once(join)
    if restarts:
        serve_once(repeat)


@pytest.mark.parametrize("kind", ["infer", "packed frame"])
def test_wide_work_that_is_not_live_gives_way_to_live_rows(play, monkeypatch, kind):
    monkeypatch.setattr("qlstm.sessions.batches._LIVE_SECONDS", 10**6)
    monkeypatch.setattr("qlstm.sessions.batches.PIECE_SECONDS", 0)  # Every piece is then as small as it may be.
    monkeypatch.setattr("qlstm.sessions.scheduler.PIECE_SECONDS", 0)

    async def scenario(bench):
        handles, inputs, sizes = await bench.handles(801), bench.codes(800, 2), []
        batch, expected = bench.served.pipeline.batch, bench.expected(inputs)
        monkeypatch.setattr(bench.served.pipeline, "batch", lambda n, *others: sizes.append(n) or batch(n, *others))

        async def run_wide(step):
            if kind == "infer":
                return same(await bench.infer(inputs[:, :1]), expected[:, :1])
            outcome = await bench.many(handles[1:], step, inputs[:, step : step + 1], live=False)
            return same(outcome.output[:, 0], expected[:, step])

        await run_wide(0)
        assert sizes == [800]
        await bench.many(handles[:1], 0, bench.codes(1, 1))
        sizes.clear()
        wide = asyncio.create_task(run_wide(1))
        while not sizes:
            await asyncio.sleep(0)
        for step in range(1, 4):
            before = len(sizes)
            await bench.many(handles[:1], step, bench.codes(1, 1))
            assert sizes[before:].index(1) <= 2
        assert not wide.done()
        await wide
        assert sum(sizes) == 803 and max(sizes) == MIN_PIECE_WORK

    play(scenario)


def test_one_sessions_requests_in_one_job_start_step_and_end_it_in_order(play):
    async def scenario(bench):
        caller, inputs = Caller(bench), bench.codes(3, 6)
        parts = [(Operation.START, 0, 2), (Operation.STEP, 2, 3), (Operation.STEP, 3, 4), (Operation.END, 4, 6)]
        sent = [[caller.send(name, op, inputs[n, a:b]) for op, a, b in parts] for n, name in enumerate("abc")]
        outputs = [np.concatenate([each.output for each in await asyncio.gather(*futures)]) for futures in sent]
        same(outputs, bench.expected(inputs))
        assert len(caller.submitted) == 1 and not await bench.sessions.list_sessions("")

    play(scenario)


def test_a_row_that_waits_for_its_turn_holds_back_no_other(play, store):
    gate = Gate(store, "commit")

    async def scenario(bench):
        caller, handles = Caller(bench), (await bench.handles(3)).tolist()
        async with gate.holding():
            reset = bench.sessions.reset(key(0))
            first, *others = [caller.send(handle, Operation.STEP, bench.codes(1)) for handle in handles]
            await asyncio.gather(*others)
            assert len(caller.submitted) == 1 and not first.done() and not reset.done()
        assert (await first).offset == 2 * INPUTS

    play(scenario)


def test_a_row_whose_claim_fails_spares_the_others(serve_once, play, store):
    gate = Gate(store, "claim")

    async def scenario(bench):
        await bench.create("here")
        caller, gate.refuses = Caller(bench), lambda *_: OSError("the disk has gone")
        answers = await asyncio.gather(
            *(caller.send(name, Operation.STEP, bench.codes(1)) for name in ("away", "here"))
        )
        assert [each.status for each in answers] == [Status.FAILED, Status.OK] and len(caller.submitted) == 1
        gate.refuses = lambda *_: None

    play(scenario)


def test_of_merged_rows_only_the_one_that_another_replica_took_runs_again(catalog, tmp_path):
    async def main(store):
        async with Sessions(catalog, LIMITS, store) as first, Sessions(catalog, LIMITS, store) as second:
            here, there = Bench(first), Bench(second)
            caller, inputs = Caller(here), here.codes(2, 2)
            await here.handles(2)
            await there.advance(0, inputs[0, :1])
            taken, kept = await asyncio.gather(*(caller.send(str(n), Operation.STEP, inputs[n, 1 - n]) for n in (0, 1)))
            same([taken.output[0], kept.output[0]], here.expected(inputs)[[0, 1], [1, 0]])
            assert (taken.offset, kept.offset) == (2 * INPUTS, INPUTS)
            assert first.metrics.registry.get_sample_value("qlstm_sessions_fenced_total") == 1
            await asyncio.gather(first.delete(key(0)), first.delete(key(1)))
        second.table.forget(np.flatnonzero(second.table.epoch))  # The pool is the next test's too.

    with RedisServer(tmp_path) as redis, open_store(redis.url) as shared:
        asyncio.run(main(shared))


def test_limits_count_each_of_the_merged_requests(play):
    async def scenario(bench):
        caller = Caller(bench)
        for name in range(7):
            await bench.create(name)
        steps = [4, 6, 4, 4, 4, 4, 4]
        sent = [caller.send(str(name), Operation.SEQUENCE, bench.codes(count)) for name, count in enumerate(steps)]
        errors = [each.error and type(each.error) for each in await asyncio.gather(*sent)]
        assert errors == [None, OverLimit, None, None, None, Overloaded, Overloaded]

    play(scenario, max_steps=5, max_queue=4)


def test_a_streams_frames_wait_for_room_in_order_and_its_end_waits_for_them(serve_once):
    inputs = np.random.default_rng(0).integers(-128, 128, (1, 20, INPUTS), np.int8)

    async def scenario(bench):
        sessions = bench.sessions
        stream, opened = await bench.stream("a")
        frames = [bench.many(opened.handles, step, inputs[:, step : step + 1]) for step in range(20)]
        sessions.end_stream(stream.number, NO_HANDLES)
        await asyncio.sleep(0)
        assert sessions.queue.requests.used == 2
        same(np.concatenate([each.output for each in await asyncio.gather(*frames)], 1), bench.expected(inputs))

    async def afterwards(bench):
        info = await bench.sessions.describe(key("a"))
        assert (info.step, info.steps_lost) == (20, False)

    serve_once(scenario, max_queue=2)
    serve_once(afterwards)


def test_merged_rows_that_outnumber_the_spare_rows_all_run(play, device, bundle):
    async def scenario(bench):
        handles, inputs = await bench.handles(40), bench.codes(40, 3)
        hoard, outcomes, done = bench.served.allocate(bench.served.pool.free - 50), [], asyncio.Event()

        def deliver(outcome):
            outcomes.append(outcome)
            if sum(len(each.output) for each in outcomes) == 40:
                done.set()

        bench.sessions.submit(rows_of(bench.served, Operation.SEQUENCE, 0, inputs, handles), deliver)
        await done.wait()
        bench.served.pool.release(hoard)
        assert 1 < len(outcomes) < 15
        for outcome in outcomes:
            same(outcome.output, bench.expected(inputs)[outcome.results.row])

    with closing(Catalog(device, Limits(max_sessions=40))) as small:
        small.load(bundle)
        play(scenario, catalog=small, max_sessions=40)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.float32])
@pytest.mark.parametrize("size", [5, 8])
def test_a_rows_fingerprint_does_not_depend_on_its_neighbours(dtype, size):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 30, 200)
    starts, values = lengths.cumsum() - lengths, rng.integers(-99, 99, lengths.sum()).astype(dtype)
    rows = np.split(values, starts[1:])
    merged = fingerprint_rows(values, starts, lengths, size)
    same(merged, [fingerprint_chunks(row[None], size)[0] for row in rows])
    whole = np.flatnonzero(lengths == 2 * size)
    same(merged[whole], fingerprint_steps(np.array([rows[row].reshape(2, size) for row in whole])))


@pytest.mark.parametrize("error", [StepConflict.steps_lost(7), EndedOnOtherVersion("abc"), OverLimit("a", code="b")])
def test_errors_cross_between_processes_whole(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_a_gpu_keeps_sixty_thousand_streams_resident_by_default():
    assert Limits().quota(Footprint(8192, 8192, 80 << 30, 20 << 30)).resident > 60_000


def test_rows_that_come_from_several_workers_are_one_job_and_each_gets_its_own(play, monkeypatch):
    jobs, start_rows = [], stepping.start_rows
    monkeypatch.setattr(
        stepping, "start_rows", lambda table, job: jobs.append(len(job.numbers)) or start_rows(table, job)
    )

    async def scenario(bench):
        handles, inputs = await bench.handles(9), bench.codes(9, 2)
        expected, got = bench.expected(inputs), asyncio.Queue()
        # The last names a session of the first again, and a step that is not its own.
        parts = [([0, 1, 2], 0), ([3], 0), ([4, 5, 6, 7, 8], 0), ([1, 8], 1), ([3], 7)]
        for index, (chosen, step) in enumerate(parts):
            rows = rows_of(bench.served, Operation.STEP, step, inputs[chosen, step % 2], handles[chosen])
            bench.sessions.submit(rows, lambda outcome, index=index: got.put_nowait((index, outcome)))
        left = {(index, row) for index, (chosen, _) in enumerate(parts) for row in range(len(chosen))}
        while left:
            index, outcome = await got.get()
            chosen, step = parts[index]
            for row, status, output in zip(
                outcome.results.row.tolist(), outcome.results.status, outcome.output, strict=True
            ):
                left.remove((index, row))
                assert status == (Status.STEP_MISMATCH if step == 7 else Status.OK)
                same(output[0], 0 if step == 7 else expected[chosen[row], step])
        assert jobs == [9, 3]

    play(scenario)


def test_the_loop_goes_on_while_a_long_batch_runs(play, monkeypatch):
    async def scenario(bench):
        pipeline, inputs = bench.served.pipeline, bench.codes(1, 1)
        handles, gate = await bench.handles(2), cl.UserEvent(pipeline.device.context)
        monkeypatch.setattr(bench.served, "step_seconds", 1.0)
        monkeypatch.setattr(pipeline._runner, "runs_inline", lambda *_: False)
        pipeline._runner._batch.cache_clear()
        cl.enqueue_barrier(pipeline._queue, [gate])
        running = bench.many(handles[:1], 0, inputs)
        try:
            await until(lambda: pipeline._runner.in_flight)
            assert (await bench.sessions.export_state(key(1))).state and not running.done()
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
        same((await running).output, bench.expected(inputs))

    play(scenario)


def test_a_kept_answer_leaves_a_workers_memory_once_it_has_stayed():
    answers, memory = KeptAnswers(4, 1 << 20), mmap.mmap(-1, 4096)
    output = np.frombuffer(memory, np.int8).reshape(1, 2, -1)
    output[0] = 7
    answers.keep(np.array([0]), output)
    for is_lent in (True, True, False):
        kept = answers.of(0, output.dtype.name)
        assert np.shares_memory(kept, output) == is_lent and (kept == 7).all()
        answers.settle()


def test_a_checkpoint_of_one_answer_does_not_hold_those_beside_it():
    answers, output = KeptAnswers(4, 1 << 20), np.arange(8, dtype=np.int8).reshape(2, 2, 2)
    answers.keep(np.array([3, 0]), output)
    same(kept := answers.of(0, "int8"), output[1])
    assert not np.shares_memory(kept, output)
