"""The parts that several workers are made of, each without a server."""

import asyncio
import os
import socket
from contextlib import asynccontextmanager

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.parser import text_string_to_metric_families

from qlstm.api import metrics
from qlstm.api.transport.board import Board, Counted
from qlstm.api.transport.memory import SMALL_BYTES, Account, Budget
from qlstm.engine.cores import usable_cores
from qlstm.server.channel import LENT_BYTES, Arena, Channel
from qlstm.server.process import memory_file
from qlstm.server.workers.supervisor import default_workers
from qlstm.sessions.errors import Overloaded, StepConflict
from qlstm.sessions.messages import ModelView
from random_graphs import random_graph

ARENA = 1 << 20


@pytest.mark.parametrize(
    ("kind", "cores", "workers"),
    [
        ("cpu", 64, 1),
        ("gpu", 0.5, 1),
        ("gpu", 3.5, 1),
        ("gpu", 4, 2),
        ("gpu", 10, 6),
        ("gpu", 16, 12),
        ("gpu", 192, 12),
    ],
)
def test_the_default_suits_the_device_and_the_cores(kind, cores, workers):
    assert default_workers(kind, cores) == workers


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pods/one", {"pods/one/cpu.max": "max 100000", "pods/cpu.max": "400000 100000"}, 4),
        ("4:cpu,cpuacct:/docker/1f", {"cpu,cpuacct/cpu.cfs_quota_us": "3", "cpu,cpuacct/cpu.cfs_period_us": "1"}, 3),
        ("5:cpuset:/\n4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cores_heed_affinity_and_a_containers_limit(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert usable_cores(tmp_path) == 16
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_pages_past_the_kept_ones_go_back_only_once_they_are_out_of_use(monkeypatch):
    monkeypatch.setattr("qlstm.server.channel._KEPT_BYTES", ARENA // 4)
    monkeypatch.setattr("qlstm.server.channel._UNUSED_SECONDS", 3600)
    arena = Arena(file := memory_file(ARENA))
    arena.allocate(ARENA)[:] = 1
    arena.trim()
    assert os.fstat(file).st_blocks * 512 == ARENA
    monkeypatch.setattr("qlstm.server.channel._UNUSED_SECONDS", 0)
    held = arena.allocate(ARENA // 2)
    arena.trim()
    assert os.fstat(file).st_blocks * 512 == ARENA // 2 and held.all()


@pytest.mark.parametrize("seed", range(3))
def test_an_arenas_blocks_never_overlap_and_all_room_comes_back(seed):
    rng, arena, held = np.random.default_rng(seed), Arena(memory_file(ARENA)), {}
    for mark in range(1, 250):
        if held and rng.random() < 0.4:
            del held[rng.choice(list(held))]
        elif (block := arena.allocate(int(rng.integers(2, ARENA // 8)))) is not None:
            block[:] = mark
            held[mark] = block[1:].view(np.int8)  # A view alone keeps the place.
        block = None
        assert all((view.view(np.uint8) == mark).all() for mark, view in held.items())
    assert arena.allocate(ARENA) is None
    held.clear()
    assert arena.allocate(ARENA) is not None


@asynccontextmanager
async def channel():
    """One end of a channel, and the queue of what arrives at the other."""
    arenas, arrived, ends = (memory_file(ARENA), memory_file(ARENA)), asyncio.Queue(), []
    for files, end in zip((arenas, arenas[::-1]), socket.socketpair(), strict=True):
        ends.append(Channel(*files, lambda *message: arrived.put_nowait(message), lambda: None))
        await asyncio.get_running_loop().create_unix_connection(lambda: ends[-1], sock=end)
    async with asyncio.timeout(60):
        yield ends[0], arrived
    for end in ends:
        end.close()


def test_arrays_cross_whole_and_in_order_also_when_the_arena_is_full():
    rng = np.random.default_rng(0)
    sizes = [0, 1, LENT_BYTES, *rng.integers(ARENA // 8, size=20), 2 * ARENA]
    arrays = [rng.integers(100, size=(size, 2)).astype(rng.choice(["i1", "i2", "f4", "?"])) for size in sizes]
    arrays += [arrays[5][::2], arrays[6].T, np.frombuffer(bytes(range(256)) * 256, np.uint64), np.array(3.5)]

    async def cross():
        async with channel() as (sender, arrived):
            for array in arrays:
                sender.send(array)
            return [(await arrived.get())[0] for _ in arrays]

    for found, array in zip(asyncio.run(cross()), arrays, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)


def test_a_block_crosses_without_a_copy_and_is_lent_until_its_reader_drops_it():
    async def cross():
        async with channel() as (sender, arrived):
            block = sender.arena.allocate(ARENA)
            sender.send(block.view(np.float32))
            part = (await arrived.get())[0][100:200]
            block[:] = 255
            assert np.isnan(part).all()
            del block
            await asyncio.sleep(0.25)
            assert sender.arena.allocate(1) is None
            del part
            while sender.arena.allocate(ARENA) is None:
                await asyncio.sleep(0.01)

    asyncio.run(cross())


def test_errors_keep_their_class_and_fields():
    async def cross():
        async with channel() as (sender, arrived):
            sender.send(StepConflict.steps_lost(7), Overloaded("full", code="too_many_sessions"))
            return await arrived.get()

    conflict, overloaded = asyncio.run(cross())
    assert (type(conflict), conflict.code, conflict.step) == (StepConflict, "steps_lost", 7)
    assert (type(overloaded), overloaded.code, str(overloaded)) == (Overloaded, "too_many_sessions", "full")


@pytest.mark.parametrize("seed", range(20))
def test_any_graph_crosses_with_its_description_and_keeps_no_shared_memory(seed):
    model = random_graph(seed, feeds_back=seed % 2)

    async def cross():
        async with channel() as (sender, arrived):
            sender.send(ModelView(7, "graph", "1", model, 10))
            (view,) = await arrived.get()
            assert sender.arena.allocate(ARENA) is not None
            return view

    view = asyncio.run(cross())
    assert (view.id, view.max_rows, view.model.describe()) == (7, 10, model.describe())
    assert view.model.fresh_state().tobytes() == model.fresh_state().tobytes()


def test_workers_wait_for_each_others_memory_and_a_dead_ones_comes_back():
    owners, size = ["ann", "bob"], 10 * SMALL_BYTES
    file = memory_file(2 * Board(owners).counts.nbytes)
    boards = [Board(owners, file, worker) for worker in range(2)]
    first, second = (Budget(4 * size, board, Counted.BODIES, Counted.BODY_WAITS) for board in boards)

    async def wait():
        holder = Account(first, "ann")
        assert holder.take(3 * size) is None and not holder.holds_others_up
        assert Account(second, "bob").has_room(size) and not Account(second, "ann").has_room(size)
        granted = Account(second, "ann").take(size)
        await asyncio.sleep(0.02)
        assert not granted.done() and holder.holds_others_up
        boards[0].counts[0] = 0
        await asyncio.wait_for(granted, 60)
        assert first.shares.room("ann") == 2 * size

    asyncio.run(wait())


def test_metrics_are_summed_and_only_counts_outlast_a_process():
    families = []
    for value in (1, 2):
        registry = CollectorRegistry()
        Counter("errors", "", ["code"], registry=registry).labels("a").inc(value)
        Gauge("open", "", registry=registry).set(value)
        Histogram("seconds", "", buckets=[1.5], registry=registry).observe(value)
        families.append(metrics.packed(registry.collect()))
    text = metrics.as_text([families[0], metrics.lasting(families[1:])]).decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    found = {(each.name, *each.labels.values()): each.value for each in samples if "_created" not in each.name}
    buckets = {("seconds_bucket", "1.5"): 1, ("seconds_bucket", "+Inf"): 2}
    assert found == {("errors_total", "a"): 3, ("open",): 1, ("seconds_count",): 2, ("seconds_sum",): 3, **buckets}
