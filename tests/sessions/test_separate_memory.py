"""A device whose memory is not the host's: large inputs and outputs cross unstaged, and state is read by a kernel.

A CPU is told that it has such memory, and then takes the same ways as a GPU.
"""
# ruff: noqa: F811

import asyncio
import os
import socket
from contextlib import closing

import numpy as np
import pytest

from qlstm.api.engine_client import EngineClient
from qlstm.engine import Device, batch, staging
from qlstm.server.channel import Channel
from qlstm.server.link import Links, WorkerLink
from qlstm.server.process import memory_file
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.messages import Operation, Status
from session_bench import INPUTS, LIMITS, bundle, catalog, key, packed, play, rows_of, store  # noqa: F401

pytestmark = pytest.mark.exactness
same = np.testing.assert_array_equal
ROWS = 900


@pytest.fixture(scope="module", params=[True, False], ids=["kernels reach the host", "only copies do"])
def apart(request, device, bundle):
    device = Device(device.info)
    device.shares_memory, device.reaches_host = False, device.reaches_host and request.param
    with closing(Catalog(device, LIMITS)) as catalog:
        catalog.load(bundle)
        yield catalog


@pytest.fixture
def unstaged(monkeypatch):
    """Gives the number of callers' arrays in each copy to or from the device."""
    counts, pieces = [], staging._pieces
    monkeypatch.setattr(staging, "_UNSTAGED_BYTES", 2000)
    monkeypatch.setattr(batch, "_DIRECT_READ_BYTES", 2000)
    monkeypatch.setattr(staging, "_pieces", lambda *given: counts.append(len(given[1])) or pieces(*given))
    return counts


def test_wide_and_narrow_frames_share_a_batch(play, apart, unstaged):
    async def scenario(bench):
        handles, inputs = await bench.handles(ROWS), bench.codes(ROWS, 4)
        parts, expected = np.split(np.arange(ROWS), [3, 400, 405, 895]), bench.expected(inputs)
        for step in range(4):
            frames = [bench.many(handles[part], step, inputs[part, step : step + 1]) for part in parts]
            same(np.concatenate([each.output for each in await asyncio.gather(*frames)]), expected[:, step : step + 1])
        await bench.sessions.import_state(key("copy"), await bench.sessions.export_state(key(7)))
        more = bench.codes(3)
        same((await bench.advance("copy", more))[0], bench.expected(np.concatenate([inputs[7], more]))[4:])

    play(scenario, apart)
    assert unstaged.count(2) == 8


def test_sequences_and_chunks_fill_only_their_own_steps(play, apart, unstaged):
    async def scenario(bench):
        handles, inputs = await bench.handles(ROWS), bench.codes(ROWS, 25)
        flat, expected = inputs.reshape(ROWS, -1), bench.expected(inputs)
        same((await bench.many(handles, 0, inputs[:, :20])).output, expected[:, :20])
        for start, counted in ((20 * INPUTS, slice(20, 22)), (22 * INPUTS + 6, slice(22, 25))):
            outcome = await packed(
                bench.sessions, bench.served, Operation.CHUNK, handles, start, flat[:, start:][:, :30]
            )
            same(outcome.output, expected[:, counted])

    play(scenario, apart)
    assert sum(unstaged) >= 2


def test_a_large_frame_pins_its_workers_memory_and_a_crowd_of_small_ones_does_not(play, apart, unstaged, monkeypatch):
    size, resident, pin = 1 << 20, [], apart.device.pin
    arenas = memory_file(size), memory_file(size)

    def note_and_pin(*place):
        resident.append(sum(os.fstat(file).st_blocks * 512 for file in arenas))
        return pin(*place)

    monkeypatch.setattr("qlstm.server.link._LARGE_BYTES", 2000)

    async def scenario(bench):
        link, worker, pinning = WorkerLink(Links(bench.sessions)), EngineClient(), []
        ours = Channel(*arenas, link.receive, link.lose)
        theirs = Channel(*arenas[::-1], worker.receive, lambda: None)
        for channel, end in zip((ours, theirs), socket.socketpair(), strict=True):
            await asyncio.get_running_loop().create_unix_connection(lambda channel=channel: channel, sock=end)
        link.connect(ours.send, ours.buffer)
        worker.send = theirs.send
        link.on_large_rows = lambda: pinning.append(asyncio.create_task(ours.pin(note_and_pin)))
        handles, inputs = await bench.handles(ROWS), bench.codes(ROWS, 3)
        expected = bench.expected(inputs)

        async def step(number, is_packed):
            rows = rows_of(bench.served, Operation.STEP, number, inputs[:, number], handles, packed=is_packed)
            same((await worker.run(rows)).output[:, 0], expected[:, number])

        await step(0, False)
        assert not pinning
        await step(1, True)
        await pinning[0]
        await step(2, True)
        theirs.close()
        await link.is_gone.wait()

    play(scenario, apart)
    # The driver is called on the loop, so it must find the pages there.
    assert len(resident) == 2 and resident[0] >= size and resident[1] == 2 * size


def test_an_answer_holds_nothing_of_what_its_memory_held_before(play):
    async def scenario(bench):
        handles, inputs = await bench.handles(3), bench.codes(3, 4).reshape(3, -1)
        await packed(bench.sessions, bench.served, Operation.CHUNK, handles[:1], 0, inputs[:1, :6])
        answer = asyncio.Future()
        rows = rows_of(bench.served, Operation.CHUNK, np.array([6, 0, 99]), inputs[:, 6:24], handles)
        bench.sessions.submit(rows, answer.set_result, lambda size: np.full(size, 77, np.uint8))
        outcome = await answer
        assert (outcome.results.status[2], outcome.results.steps.tolist()) == (Status.STEP_MISMATCH, [2, 1, 0])
        assert outcome.output[1, 0].any() and not outcome.output[1, 1].any() and not outcome.output[2].any()

    play(scenario)
