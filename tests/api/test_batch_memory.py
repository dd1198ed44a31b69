"""A batch that finds no memory shrinks or fails alone, and the worker goes on."""
# ruff: noqa: F811

import asyncio
from contextlib import closing

import numpy as np
import pyopencl as cl
import pytest

from qlstm.engine import Device, host_memory
from qlstm.engine.runner import Runner
from qlstm.errors import DeviceError, PoolFull
from qlstm.sessions.catalog.versions import Catalog
from session_bench import LIMITS, bundle, catalog, play, store  # noqa: F401

same = np.testing.assert_array_equal


@pytest.fixture
def unused_catalog(device, bundle):
    with closing(Catalog(device, LIMITS)) as catalog:
        catalog.load(bundle)
        yield catalog


@pytest.mark.parametrize("memory", ["staging", "arena"])
def test_work_is_cut_to_the_memory_that_there_is(play, unused_catalog, monkeypatch, memory):
    refused = []

    def unpinned(queue, size):
        refused.append(size)
        raise DeviceError("the driver could not pin host memory")

    def too_large(device, queue, size):
        refused.append(size)
        return cl.Buffer(device.context, cl.mem_flags.READ_WRITE, 1 << 50)

    async def scenario(bench):
        handles, inputs = await bench.handles(7), bench.codes(7, 10)
        with monkeypatch.context() as patch:
            patch.setattr(
                *((host_memory, "allocate", unpinned) if memory == "staging" else (Device, "buffer", too_large))
            )
            outputs = [(await bench.many(handles, 0, inputs[:, :1])).output]
            outputs.append((await bench.many(handles, 1, inputs[:, 1:6])).output)
            outputs.append(await asyncio.gather(*(bench.infer(each[None]) for each in inputs)))
        same(np.hstack(outputs[:2]), bench.expected(inputs)[:, :6])
        same(np.concatenate(outputs[2]), bench.expected(inputs))
        same((await bench.many(handles, 6, inputs[:, 6:])).output, bench.expected(inputs)[:, 6:])
        assert refused

    play(scenario, unused_catalog)


@pytest.mark.parametrize("steps", [1, 5])
def test_work_of_which_no_step_fits_fails_and_changes_nothing(play, unused_catalog, monkeypatch, steps):
    def refuse(*arguments):
        raise PoolFull("no memory for this batch")

    async def scenario(bench):
        await bench.create("a")
        inputs = bench.codes(steps)
        with monkeypatch.context() as patch, pytest.raises(PoolFull):
            patch.setattr(Runner, "reserve", refuse)
            await bench.advance("a", inputs, 0)
        same((await bench.advance("a", inputs, 0))[0], bench.expected(inputs))

    play(scenario, unused_catalog)
