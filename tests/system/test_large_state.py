"""Sessions with much state: pools that grow, and what is bounded in bytes."""

import asyncio
from contextlib import closing

import numpy as np
import pyopencl as cl
import pytest

from qlstm import reference
from qlstm.engine import FRESH_ROW, Pipeline
from qlstm.errors import PoolFull
from qlstm.model import Context, Model, Signal, bundle_bytes, parse_bundle
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.durability import claims, commits
from qlstm.sessions.errors import Overloaded
from qlstm.sessions.limits import MIB, Footprint, Limits
from session_bench import INPUTS, LIMITS, Gate, key, play, serve_once, store  # noqa: F401

STATE_BYTES = 72_000
MODEL = Model([Context(input=Signal(INPUTS, "int8", 0.1), output=Signal(INPUTS + STATE_BYTES, "int8", 0.1))])
SESSION_BYTES = 2 * STATE_BYTES  # With its output


@pytest.fixture(scope="module")
def catalog(device):
    with closing(Catalog(device, LIMITS)) as catalog:
        catalog.load(parse_bundle("small", bundle_bytes(MODEL)))
        yield catalog


@pytest.mark.parametrize("seed", range(5))
def test_a_quota_fits_its_bytes_and_lets_the_widest_request_run(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        size, memory, sessions, resident = (int(2 ** rng.uniform(*r)) for r in ((4, 25), (30, 37), (0, 20), (0, 20)))
        limits = Limits(max_sessions=sessions, max_resident=resident, max_resident_bytes=rng.choice([None, 1 << 40]))
        quota = limits.quota(Footprint(size, size, memory, memory // 4))
        rows = quota.resident + quota.spare_rows
        assert rows <= 6 or (rows + 1) * size <= memory // (4 if limits.max_resident_bytes else 8)
        assert 1 <= quota.resident <= resident and 1 <= quota.max_rows <= limits.max_rows
        assert 4 <= quota.spare_rows >= 2 * quota.max_rows and quota.max_rows * size <= 256 * MIB
        assert (quota.held - quota.resident) * size <= limits.max_parked_bytes


def test_small_sessions_are_bounded_by_the_counts_alone():
    assert Limits().quota(Footprint(4096, 4096, 4 << 30, 1 << 30))[:3] == (114687, 16384, 8192)


def test_an_unused_model_takes_little_memory(device):
    with closing(Catalog(device, Limits())) as unused:
        served = unused.load(parse_bundle("unused", bundle_bytes(MODEL)))
        assert served.pool.buffer.size + served.last_output.nbytes + served.tails.nbytes < MIB
        assert served.pool.capacity > 1000


@pytest.mark.exactness
def test_a_pool_grows_behind_the_batches_in_flight(each_device):
    x = np.random.default_rng(0).integers(-128, 128, (1, 9, INPUTS), dtype=np.int8)
    with closing(Pipeline(each_device, MODEL, rows=1 << 24, precompile=False)) as pipeline:
        source, flying, outputs, sizes = FRESH_ROW, [], [], set()
        for step in range(9):
            target = pipeline.pool.allocate(1 + step**2).max()
            flying.append(batch := pipeline.batch(1, 1))
            batch.source[:], batch.target[:], batch.input[:] = source, target, x[:, step]
            batch.launch()
            source = target
            sizes.add(pipeline.pool.buffer.size)
            while len(flying) == pipeline.depth or (step == 8 and flying):
                flying[0].wait()
                outputs.append(flying[0].output.copy())
                flying.pop(0).release()
    assert len(sizes) > 4
    np.testing.assert_array_equal(np.concatenate(outputs, axis=1), reference.run(MODEL, x))


def refuse_buffers_over(device, monkeypatch, most):
    """The driver itself refuses a buffer past its largest."""
    real = device.buffer
    huge = 2 * device.info.memory_bytes
    monkeypatch.setattr(device, "buffer", lambda queue, size: real(queue, size if size <= most else huge))
    with pytest.raises(cl.Error):
        device.buffer(device.queue(), most + 1)


def test_a_growth_that_the_device_refuses_changes_nothing(device, monkeypatch):
    with closing(Pipeline(device, MODEL, precompile=False)) as pipeline:
        pool, states = pipeline.pool, np.random.default_rng(0).integers(0, 256, (8, STATE_BYTES), dtype=np.uint8)
        pool.write(rows := pool.allocate(8), states)
        with monkeypatch.context() as patch:
            refuse_buffers_over(device, patch, 11 * STATE_BYTES)
            pool.allocate(1)  # Twice the pool does not fit, but this does.
            with pytest.raises(PoolFull, match="no memory for more"):
                pool.allocate(5)
            assert (pool.used, pool.free) == (9, 0)
        assert len({*rows, *pool.allocate(5)}) == 13 and pool.free == pool.capacity - 14
        np.testing.assert_array_equal(pool.read(rows), states)


def test_sessions_are_parked_when_the_device_has_no_more_memory(play, device, monkeypatch):  # noqa: F811
    async def scenario(bench):
        x = bench.codes(12, 2)
        await bench.handles(12)
        refuse_buffers_over(device, monkeypatch, 6 * STATE_BYTES)
        for step in range(2):
            results = await asyncio.gather(*(bench.advance(name, x[name, step : step + 1]) for name in range(12)))
        np.testing.assert_array_equal([output[0] for output, _ in results], bench.expected(x)[:, 1])
        await asyncio.gather(*(bench.sessions.delete(key(name)) for name in range(12)))

    with closing(Catalog(device, LIMITS)) as new:
        new.load(parse_bundle("small", bundle_bytes(MODEL)))
        play(scenario, catalog=new)


def test_residency_and_the_sessions_of_streams_are_bounded_in_bytes(play):  # noqa: F811
    async def scenario(bench):
        x, table = bench.codes(12, 2), bench.sessions.table
        handles = np.concatenate([(await bench.stream(*range(n, n + 3)))[1].handles for n in range(0, 12, 3)])
        for step in range(2):
            for row in range(12):
                outcome = await bench.many(handles[row : row + 1], step, x[row : row + 1, step : step + 1])
                np.testing.assert_array_equal(outcome.output[0, 0], bench.expected(x[row])[step])
        assert bench.served.rows_used == 8 and len(table.parked) == 4
        with pytest.raises(Overloaded, match="--max-parked-bytes"):
            await bench.stream("one more")
        assert table.open_sessions == 12
        await bench.stream(0)  # A second stream of the same session takes no more memory.
        await bench.sessions.delete(key(1))
        await bench.stream("one more")

    play(scenario, max_resident_bytes=int(13.5 * SESSION_BYTES), max_parked_bytes=int(4.5 * SESSION_BYTES))


def test_checkpoints_go_in_slices_of_a_few_megabytes(play, store):  # noqa: F811
    written = Gate(store, "commit")

    async def scenario(bench):
        stream, opened = await bench.stream(*range(100))
        await bench.many(opened.handles, 0, bench.codes(100, 1))
        written.calls.clear()
        await bench.sessions.sync(stream.number)
        sizes = [sum(len(write[4]) for write in writes) for writes, *_ in written.calls]
        assert sizes[0] <= 2 * MIB and max(sizes) <= 8 * MIB < sum(sizes)
        assert [each.step for each in await bench.sessions.list_sessions("")] == [1] * 100

    play(scenario)


def test_the_store_is_written_and_read_in_portions(serve_once, store, monkeypatch):  # noqa: F811
    monkeypatch.setattr(commits, "_GROUP_BYTES", 4 * STATE_BYTES)
    monkeypatch.setattr(claims, "_CLAIM_BYTES", int(4.5 * SESSION_BYTES))
    written, read = Gate(store, "commit"), Gate(store, "claim")

    async def create(bench):
        await bench.handles(30)

    async def look(bench):
        await asyncio.gather(*(bench.sessions.describe(key(name)) for name in range(30)))
        assert len(bench.sessions.table.parked) <= 8

    serve_once(create)
    assert max(len(writes) for writes, *_ in written.calls) <= 4
    read.calls.clear()
    serve_once(look, max_parked_bytes=4 * STATE_BYTES)
    assert max(len(keys) for keys, *_ in read.calls) == 4
