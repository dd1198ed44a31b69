"""The checkpoints of many streams together, and long answers on their way to the store."""
# ruff: noqa: F811

import asyncio

import numpy as np
import pytest

from qlstm.sessions.durability import checkpoints
from qlstm.sessions.messages import Operation, Status
from qlstm.sessions.store.interface import PART_BYTES
from session_bench import INPUTS, Gate, bundle, catalog, key, packed, play, serve_once, store, until  # noqa: F401

same = np.testing.assert_array_equal


@pytest.fixture(autouse=True)
def narrow_slices(monkeypatch):
    monkeypatch.setattr(checkpoints, "SLICE_SESSIONS", 4)


async def stored_steps(sessions):
    return [each.step for each in await sessions.list_sessions("")]


def test_the_rows_of_a_copy_are_saved_as_they_are_chosen(play):
    async def scenario(bench):
        sessions, rows = bench.sessions, np.arange(10)
        _, opened = await bench.stream(*range(10))
        await bench.many(opened.handles, 0, bench.codes(10, 1))
        await sessions.delete(key(0))
        copy = await sessions.copy_checkpoint(bench.served, opened.handles)
        await bench.many(opened.handles, 1, bench.codes(10, 1))
        assert (await sessions.save_checkpoint(copy, rows % 3 == 0, False)).all()
        assert await stored_steps(sessions) == [0, 0, 1] * 3
        assert sum(each.unsaved.sum() for each in sessions.checkpoints._copies[copy]) == 6
        # What remains was not copied again.
        assert sum(len(each.rows) for each in sessions.checkpoints._copies[copy]) == 9
        assert (await sessions.save_checkpoint(copy, rows % 3 == 1, True)).all()
        assert await stored_steps(sessions) == [1, 0, 1] * 3
        assert not sessions.checkpoints._copies

    play(scenario)


@pytest.mark.parametrize(("withheld", "steps"), [([], [1] * 6), ([1, 5], [1, 0, 1, 1, 1, 0]), (None, [0] * 6)])
def test_streams_end_together_without_their_withheld_steps(serve_once, withheld, steps):
    async def scenario(bench):
        holders, opened = zip(*[await bench.stream(*names) for names in ([0], [1, 2], [3, 4, 5])], strict=True)
        handles = np.concatenate([each.handles for each in opened])
        stepping = bench.many(handles, 0, bench.codes(6, 1))
        bench.sessions.checkpoints.end_streams(bench.served, holders, None if withheld is None else handles[withheld])
        assert not (await stepping).status.any()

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
        _, opened = await bench.stream(*range(count))
        for row, length in enumerate(lengths):
            answers.append((await feed(bench, opened.handles, row, 0, length)).output[0])
        copy = await bench.sessions.copy_checkpoint(bench.served, opened.handles)
        await bench.sessions.save_checkpoint(copy, np.ones(count, bool), True)

    async def afterwards(bench):
        _, opened = await bench.stream(*range(count))
        same(opened.offset, lengths)
        for row, (length, expected) in enumerate(
            zip(lengths, bench.expected(codes.reshape(count, steps, -1)), strict=True)
        ):
            repeated = await feed(bench, opened.handles, row, 0, length)
            assert repeated.status == Status.REPEATED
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
            await until(lambda: bench.sessions._dispatcher._committer._sent)
        answers.append((await long)[0])
        await short
        assert order == ["part", "/short", "part", "part", "/long"]
        assert not store._contents.answers._drafts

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
                await until(lambda: len(bench.sessions._dispatcher._committer._finished) == len(calls) - 1)
            monkeypatch.setattr(pool, "read", lambda rows, read=pool.read: reads.append(len(rows)) or read(rows))
        await asyncio.gather(*calls)
        assert reads == [5]

    async def afterwards(bench):
        for name, expected in enumerate(bench.expected(inputs)):
            same((await bench.advance(name, inputs[name, name + 1 :]))[0], expected[name + 1 :])

    serve_once(scenario)
    serve_once(afterwards)
