"""Sessions of graphs on a real server: with every kind of state, with none, and with the most that is allowed."""

import numpy as np
import pytest

import qlstm
from qlstm import reference
from qlstm.model import Graph, write_bundle
from qlstm.model.model import MAX_STATE_BYTES
from qlstm.sessions.durability.snapshot import Snapshot
from random_graphs import random_rnn
from serving import reserved_port, serve

HOP = 8


def looped(graph, x):
    """It feeds back, and no fresh state of it is zero."""
    rng = np.random.default_rng(0)
    memory = graph.state(rng.normal(size=HOP))
    y = graph.apply(random_rnn(rng, "gru", HOP, HOP), x + memory)
    graph.keep(memory, 0.9 * memory + y[::-1])
    return graph.apply(random_rnn(rng, "gru_reset_before", HOP, HOP), y)


def windowed(graph, x):
    return graph.overlap_add(graph.window(x, 3 * HOP) * np.hanning(3 * HOP), HOP)


def stateless(graph, x):
    return x * x[::-1]


def largest(graph, x):
    windows = [graph.window(x + index, MAX_STATE_BYTES // 32) for index in range(8)]
    return graph.concatenate([window[-3 * HOP :: 3] for window in windows])


def build(step):
    graph = Graph()
    graph.output("y", step(graph, graph.input("x", HOP)))
    return graph.model()


MODELS = {step.__name__: build(step) for step in (looped, windowed, stateless)}


def signal(*shape):
    return np.random.default_rng(1).normal(size=(*shape, HOP)).astype(np.float32)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    for name, model in MODELS.items():
        write_bundle(model, folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--max-resident", 4) as server:
        yield server


@pytest.mark.parametrize("name", MODELS)
def test_retries_forks_snapshots_and_resets(server, name):
    x, path = signal(9), server.open(name)
    expected = reference.run(MODELS[name], x[None])[0]
    assert Snapshot.parse(server.http.get(f"{path}/state").content).state == MODELS[name].fresh_state().tobytes()
    for start, end in ((0, 1), (0, 1), (1, 5), (1, 5)):
        assert_close(
            server.call("POST", f"{path}/sequence", input=x[start:end], step=start)["output"], expected[start:end]
        )
    with qlstm.Client(server.url) as client:
        session = client.session(name, path.rpartition("/")[2])
        copies = [session, *(session.fork() for _ in range(5)), client.restore(session.export_state())]
        for copy in copies:  # More than are resident
            assert_close(copy.sequence(x[5:]), expected[5:])
        session.reset()
        assert_close(session.fork().sequence(x), expected)
        assert_close(client.infer(name, np.stack([x] * 3)), [expected] * 3)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_chunks_of_one_or_two_steps_survive_a_kill(folder, tmp_path, name):
    x, size, outputs = signal(6, 15), 10, [[] for _ in range(6)]
    chunks = x.reshape(6, -1, size).swapaxes(0, 1)
    (own := tmp_path / "models").mkdir()
    (own / f"{name}.safetensors").symlink_to(folder / f"{name}.safetensors")

    def feed(chunks):
        for chunk in chunks:
            for part in (slice(0, 4), slice(4, 6)):
                rows = packed.chunk(handles[part], chunk[part]).check()
                for output, answer, count in zip(outputs[part], rows.output, rows.counts, strict=True):
                    output.extend(answer[:count])

    options = ("--state", tmp_path / "state.db", "--max-resident", 4)
    with reserved_port() as port, qlstm.Client(f"http://127.0.0.1:{port}") as client:
        with serve(own, *options, port=port) as first:
            packed = client.packed(name)
            handles = packed.open(6).check().handles
            feed(chunks[:3])
            packed.sync()
            feed(chunks[3:7])
            first.process.kill()
        with serve(own, *options, port=port), packed:
            feed(chunks[7:])
            assert packed.reconnects
    assert_close(outputs, reference.run(MODELS[name], x))


@pytest.mark.slow
def test_a_model_with_the_most_state_is_served(tmp_path):
    model, x = build(largest), signal(5)
    assert model.state_bytes > 0.999 * MAX_STATE_BYTES
    write_bundle(model, tmp_path / "largest.safetensors")
    expected = reference.run(model, x[None])[0]
    with serve(tmp_path, "--max-resident-bytes", 1) as server, qlstm.Client(server.url) as client:
        session = client.session("largest")
        assert_close(session.sequence(x[:3]), expected[:3])
        for copy in (session.fork(), client.restore(session.export_state()), client.stream("largest", session.id)):
            assert_close(copy.step(x[3]), expected[3])
        copy.detach()
        with client.packed("largest") as packed:
            assert packed.max_rows == 2
