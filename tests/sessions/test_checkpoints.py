"""The checkpoints of many streams together, and long answers on their way to the store."""
# ruff: noqa: F811

import asyncio
import gc

import numpy as np
import pytest

from qlstm.sessions.durability import checkpoints
from qlstm.sessions.durability.copies import Copies
from qlstm.sessions.messages import Operation, Status
from qlstm.sessions.store.interface import PART_BYTES
from session_bench import INPUTS, Gate, bundle, catalog, key, packed, play, rows_of, serve_once, store, submit, until  # noqa: F401

same = np.testing.assert_array_equal


@pytest.fixture(autouse=True)
def narrow_slices(monkeypatch):
    monkeypatch.setattr(checkpoints, "SLICE_SESSIONS", 4)


@pytest.fixture
def no_clock(monkeypatch):
    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", 10**6)


async def stored_steps(sessions):
    return [each.step for each in await sessions.list_sessions("")]


async def stepped_streams(bench, *groups):
    """Streams that acknowledge, each with one answered frame."""
    streams = []
    for names in groups:
        stream, opened = await bench.stream(*names, acknowledges=True)
        await bench.many(opened.handles, 0, bench.codes(len(names), 1), progress={stream.number: (1, 0)})
        streams.append(stream)
    return streams


def test_each_streams_part_of_one_copy_is_saved_when_it_acknowledges(play, no_clock):
    async def scenario(bench):
        sessions, told = bench.sessions, []
        sessions.workers[0] = lambda *message: told.append(message)
        first, second, _ = streams = await stepped_streams(bench, [0, 3, 6, 9], [1, 4, 7], [2, 5, 8])
        await sessions.delete(key(0))
        sessions.note_ack(first.number, 1)
        sessions.checkpoints.start_checkpoints(streams)
        await until(lambda: first.durable)
        assert await stored_steps(sessions) == [0, 0, 1] * 3
        # The second frame is not in the copy, and so it needs no acknowledgement.
        handles = np.array([bench.handle(name) for name in (1, 4, 7)])
        await bench.many(handles, 1, bench.codes(3, 1), progress={second.number: (2, 1)})
        await until(lambda: second.durable)
        assert await stored_steps(sessions) == [1, 0, 1] * 3
        assert told == [("saved", {first.number: 1}), ("saved", {second.number: 1})]

    play(scenario)


def test_a_stream_that_does_not_acknowledge_keeps_only_its_own_copies_in_memory(play, no_clock):
    def copied_keys():
        return {name for each in gc.get_objects() if type(each) is Copies for name in each.keys}

    async def scenario(bench):
        sessions = bench.sessions
        silent, *others = streams = await stepped_streams(bench, ["silent"], ["a", "b"], ["c", "d", "e"])
        for stream in others:
            sessions.note_ack(stream.number, 1)
        gc.collect()
        sessions.checkpoints.start_checkpoints(streams)
        await until(lambda: all(stream.durable for stream in others))
        gc.collect()
        assert copied_keys() == {"/silent"} and not silent.durable
        sessions.end_stream(silent.number, None)
        await until(lambda: not copied_keys())
        assert await stored_steps(sessions) == [1] * 5 + [0]

    play(scenario)


def test_joined_frames_that_were_refused_are_not_durable_until_they_have_run_singly(play, no_clock):
    async def scenario(bench):
        sessions, inputs = bench.sessions, bench.codes(3)
        stream, opened = await bench.stream("a")

        async def send(step, frames, fault=Status.OK):
            operation, progress = Operation.STEP if frames == 1 else Operation.SEQUENCE, (step + frames, 0)
            rows = rows_of(bench.served, operation, step, inputs[step : step + frames], opened.handles, frames=frames)
            rows.columns.fault[:] = fault
            assert (await submit(sessions, rows._replace(progress={stream.number: progress}))).results.status == fault
            return await checkpoint()

        async def checkpoint():
            sessions.checkpoints.start_checkpoints([stream])
            await until(lambda: not stream.in_checkpoint)
            return stream.durable, await stored_steps(sessions)

        assert await send(0, 3, Status.NOT_FINITE) == (0, [0])
        await bench.many(opened.handles + sessions.table.size, 0, inputs[None, :1])  # A stale handle to its slot
        assert await checkpoint() == (0, [0])
        assert await send(0, 1) == (1, [1])
        assert await send(1, 2) == (3, [3])

    play(scenario)


@pytest.mark.parametrize(("withheld", "steps"), [([], [1] * 6), ([1, 5], [1, 0, 1, 1, 1, 0]), (None, [0] * 6)])
def test_streams_end_together_without_their_withheld_steps(serve_once, withheld, steps):
    async def scenario(bench):
        streams, opened = zip(*[await bench.stream(*names) for names in ([0], [1, 2], [3, 4, 5])], strict=True)
        handles = np.concatenate([each.handles for each in opened])
        stepping = bench.many(handles, 0, bench.codes(6, 1))
        for stream, own in zip(streams, opened, strict=True):
            unacknowledged = None if withheld is None else np.intersect1d(handles[withheld], own.handles)
            bench.sessions.end_stream(stream.number, unacknowledged)
        assert not (await stepping).results.status.any()

    async def afterwards(bench):
        _, opened = await bench.stream(*range(6))
        assert (opened.step.tolist(), opened.steps_lost.tolist()) == (steps, [not step for step in steps])

    serve_once(scenario)
    serve_once(afterwards)


@pytest.mark.parametrize("seed", range(3))
def test_a_checkpoint_keeps_buffered_values_and_answers_of_any_length(serve_once, seed):
    rng, count, steps = np.random.default_rng(seed), 14, 420
    lengths = rng.permutation([*rng.integers(1, 4 * INPUTS, count - 3), INPUTS, 2 * INPUTS, (steps - 5) * INPUTS + 1])
    codes, answers = rng.integers(-128, 128, (count, steps * INPUTS), np.int8), []

    def feed(bench, handles, row, start, stop):
        chunk = codes[row : row + 1, start:stop]
        return packed(bench.sessions, bench.served, Operation.CHUNK, handles[row : row + 1], start, chunk)

    async def scenario(bench):
        stream, opened = await bench.stream(*range(count))
        for row, length in enumerate(lengths):
            answers.append((await feed(bench, opened.handles, row, 0, length)).output[0])
        await bench.sessions.sync(stream.number)

    async def afterwards(bench):
        _, opened = await bench.stream(*range(count))
        same(opened.offset, lengths)
        for row, (length, expected) in enumerate(
            zip(lengths, bench.expected(codes.reshape(count, steps, -1)), strict=True)
        ):
            repeated = await feed(bench, opened.handles, row, 0, length)
            assert repeated.results.status == Status.REPEATED
            same(repeated.output[0, : length // INPUTS], answers[row][: length // INPUTS])
            same((await feed(bench, opened.handles, row, length, None)).output[0], expected[length // INPUTS :])

    serve_once(scenario)
    serve_once(afterwards)


def test_other_requests_commit_between_the_parts_of_a_long_answer(serve_once, store, catalog):
    parts, commits = Gate(store, "write_ahead"), Gate(store, "commit")
    inputs = np.zeros((3 * PART_BYTES // catalog.find("small").output_bytes, INPUTS), np.int8)
    order, answers = [], []

    async def scenario(bench):
        await asyncio.gather(bench.create("long"), bench.create("short"))
        parts.refuses = lambda _: order.append("part")
        commits.refuses = lambda writes, *_: order.extend(write[0] for write in writes)
        async with parts.holding():
            long = bench.advance("long", inputs, 0)
            await until(lambda: parts.calls)
            short = bench.advance("short", inputs[:1], 0)
            await until(lambda: bench.sessions.loop.committer._sent)
        answers.append((await long)[0])
        await short
        assert order == ["part", "/short", "part", "part", "/long"]
        assert not store._contents.answers._partials

    async def afterwards(bench):
        same((await bench.advance("long", inputs, 0))[0], answers[0])

    serve_once(scenario)
    serve_once(afterwards)


def test_the_requests_of_a_commit_share_one_read_of_the_device(serve_once, store, catalog, monkeypatch):
    commits, pool, reads = Gate(store, "commit"), catalog.find("small").pool, []
    inputs = np.random.default_rng(0).integers(-128, 128, (5, 8, INPUTS), np.int8)

    async def scenario(bench):
        await bench.handles(5)
        async with commits.holding():
            calls = [bench.create("first")]
            await until(lambda: commits.calls)
            for name in range(5):
                calls.append(bench.advance(name, inputs[name, : name + 1]))
                await until(lambda: len(bench.sessions.loop.committer._jobs) == len(calls) - 1)
            monkeypatch.setattr(pool, "read", lambda rows, read=pool.read: reads.append(len(rows)) or read(rows))
        await asyncio.gather(*calls)
        assert reads == [5]

    async def afterwards(bench):
        for name, expected in enumerate(bench.expected(inputs)):
            same((await bench.advance(name, inputs[name, name + 1 :]))[0], expected[name + 1 :])

    serve_once(scenario)
    serve_once(afterwards)
