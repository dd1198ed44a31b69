"""Local memory beyond what a device reports is probed for, and kernels are exact without it."""

from dataclasses import replace
from itertools import islice, product
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from qlstm import reference
from qlstm.engine import Device, Pipeline, local_memory
from qlstm.engine.families import choose_family
from qlstm.model import Model
from random_models import random_float_lstm, random_integer_dense, random_integer_lstm

REPORTED = 48 << 10


def test_the_probe_finds_memory_that_works(device):
    assert local_memory.probed_bytes(device.info, [16 << 10]) == 16 << 10


@pytest.mark.parametrize(
    "source", ["#error too much shared data", "kernel void probe_local(global uint *s) { *s = 1; }"]
)
def test_a_probe_that_does_not_build_or_answers_wrongly_falls_back(device, source, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(local_memory, "kernel_text", lambda name: source)
    assert local_memory.probed_bytes(device.info, [16 << 10]) == local_memory.reported_bytes(device.info)
    assert "16 KB of local memory" in caplog.text


@pytest.mark.parametrize(("room", "size"), [(227, 224 << 10), (163, 160 << 10), (99, 98 << 10), (48, REPORTED - 64)])
def test_a_gpu_gets_the_most_memory_that_passes_the_probe(device, room, size, monkeypatch):
    monkeypatch.setattr(
        local_memory, "_try_local_array", lambda handle, size: "too much" if size > room << 10 else None
    )
    handle = SimpleNamespace(get_info=lambda what: 8, local_mem_size=REPORTED)
    gpu = replace(device.info, platform=local_memory.NVIDIA, kind="gpu", handle=handle)
    assert choose_family(gpu, None).local_bytes == size


@pytest.fixture
def small_device(device, monkeypatch):
    """On Hopper the driver really refuses the probe. A CPU is told that it has as little."""
    monkeypatch.setattr(local_memory, "LARGE_BYTES", [1 << 20])
    if device.info.kind == "cpu":
        monkeypatch.setattr(local_memory, "reported_bytes", lambda info: REPORTED)
    return Device(device.info)


def large_models(rng):
    """Each would use more local memory if it could."""
    lstm = random_integer_lstm(rng, 7000, 24)
    yield Model([lstm, random_integer_dense(rng, lstm.output, 40)])
    yield Model([random_integer_lstm(rng, 257, 512)])
    yield Model([random_integer_lstm(rng, 640, 2048, 640, layer_norm=True)])
    yield Model([random_float_lstm(rng, 1024, 512)])


@pytest.mark.exactness
def test_kernels_keep_to_the_reported_memory_and_stay_exact(small_device):
    rng = np.random.default_rng(1)
    # A CPU has few shapes of kernel, and is slow to build them.
    models, batches = (4, (1, 40, 300)) if small_device.info.kind == "gpu" else (1, (40,))
    for model, sessions in product(islice(large_models(rng), models), batches):
        pipeline = Pipeline(small_device, model, rows=1024, precompile=False)
        x = model.encode(rng.normal(0, 0.5, (sessions, 3, model.input.size)))
        states = np.tile(model.fresh_state(), (sessions, 1))
        output = np.concatenate([pipeline.infer(piece, states) for piece in np.split(x, [1], axis=1)], axis=1)
        np.testing.assert_allclose(output, reference.run(model, x), rtol=0, atol=1e-5)
        # A recent driver would run a kernel that is too large, and an older one would not.
        for launch in [*pipeline._runner.plan(sessions, 1), *pipeline._runner.plan(sessions, 2)]:
            size = cl.kernel_work_group_info.LOCAL_MEM_SIZE
            assert launch.variant.kernel.get_work_group_info(size, small_device.info.handle) <= REPORTED
