"""A real int8 noise suppressor, converted and served, against LiteRT's recorded outputs."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from qlstm.convert import convert_file
from qlstm.model import Lstm, Model, write_bundle
from serving import serve

pytestmark = pytest.mark.exactness
NEIGHBOURS, THREADS = 100, 4


@pytest.fixture(scope="module")
def recorded(shared):
    with np.load(shared / "models/dtln_int8/expected.npz") as arrays:
        return {name: arrays[name].reshape(1250, -1) for name in ("x", "lstm_out", "y")}


@pytest.fixture(scope="module")
def server(shared, each_device, tmp_path_factory):
    """Serves the whole model, and the model up to its second LSTM, whose output is otherwise hidden."""
    folder = tmp_path_factory.mktemp("dtln")
    model = convert_file(shared / "models/dtln_int8/dtln_noise_suppression.tflite")
    last_lstm = max(index for index, layer in enumerate(model.layers) if isinstance(layer, Lstm))
    write_bundle(model, folder / "y.safetensors")
    write_bundle(Model(model.layers[: last_lstm + 1]), folder / "lstm_out.safetensors")
    with serve(folder, "--kernels", each_device.kernels) as server:
        yield server


def assert_matches(name, output, expected):
    assert output.dtype == expected.dtype
    if name == "lstm_out":
        np.testing.assert_array_equal(output, expected)
    else:
        assert np.abs(output.astype(int) - expected).max() <= 3
        assert np.mean(output == expected) >= 0.99


@pytest.fixture
def busy(server, recorded):
    """Keeps 100 other sessions stepping, each on its own stretch of the recording, and checks them too."""
    stop, started = threading.Event(), threading.Barrier(THREADS + 1, timeout=120)

    def work(first):
        rng = np.random.default_rng(first)
        names = {offset: ("lstm_out", "y")[offset // THREADS % 2] for offset in range(first, NEIGHBOURS, THREADS)}
        paths = {offset: server.open(name) for offset, name in names.items()}
        outputs = {offset: [] for offset in names}
        for lap in itertools.count():
            for offset, path in paths.items():
                done = len(outputs[offset])
                frames = stretch(offset, done, done + rng.choice([1, 1, 1, 5]))
                outputs[offset].extend(server.call("POST", f"{path}/sequence", input=frames, step=done)["output"])
            if lap == 0:
                started.wait()
            if stop.is_set():
                return [(names[offset], offset, np.array(output)) for offset, output in outputs.items()]

    def stretch(offset, start, end):
        return recorded["x"].take(np.arange(start, end) + 12 * offset, axis=0, mode="wrap")

    with ThreadPoolExecutor(THREADS) as pool:
        workers = [pool.submit(work, first) for first in range(THREADS)]
        try:
            started.wait()
            yield
        finally:
            stop.set()
    for name, offset, output in itertools.chain.from_iterable(worker.result() for worker in workers):
        alone = server.call("POST", f"/v1/models/{name}/infer", input=stretch(offset, 0, len(output)))["output"]
        np.testing.assert_array_equal(output, alone)


def check_steps_a_sequence_and_chunks(server, recorded, name):
    def in_chunks(cuts):
        path = server.open(name)
        replies = [server.call("POST", f"{path}/sequence", input=chunk) for chunk in np.split(recorded["x"], cuts)]
        return np.concatenate([reply["output"] for reply in replies])

    path = server.open(name)
    steps = [server.call("POST", f"{path}/step", input=x, step=step)["output"] for step, x in enumerate(recorded["x"])]
    assert_matches(name, np.array(steps), recorded[name])
    np.testing.assert_array_equal(in_chunks([]), steps)
    np.testing.assert_array_equal(in_chunks(np.unique(np.random.default_rng(0).integers(1, 1250, 60))), steps)


@pytest.mark.slow
def test_steps_a_sequence_and_chunks_match_among_busy_sessions(server, recorded, busy):
    # Both at once, since the neighbours do most of the work for as long as the test lasts
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(check_steps_a_sequence_and_chunks, server, recorded), ["lstm_out", "y"]))
