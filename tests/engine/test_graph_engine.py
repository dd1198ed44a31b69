"""Graphs on the device, against the reference. A test packs many cases into one model, since builds are slow."""

from dataclasses import replace

import numpy as np
import pytest

from qlstm import model as m
from qlstm import reference
from qlstm.engine import FRESH_ROW, Pipeline, layers
from qlstm.engine.arena import plan_places
from qlstm.engine.boxes import find_boxes
from qlstm.model import OPERATORS, Graph, Model, Port, Signal
from qlstm.model.draft import Draft
from random_elementwise import quarters, random_elementwise
from random_graphs import random_conv2d, random_graph, random_rnn
from random_models import random_codes, random_float_lstm, random_integer_dense, random_matrix

pytestmark = pytest.mark.exactness


def in_pieces(pipeline, x, cuts):
    states = np.tile(pipeline.model.fresh_state(), (len(x), 1))
    output = np.concatenate([pipeline.infer(piece, states) for piece in np.split(x, cuts, axis=1)], axis=1)
    return output, states


def expect_reference(model, output, x, tolerance=2e-5):
    expected = model.split_output(reference.run(model, x))
    for name, found in model.split_output(output).items():
        np.testing.assert_allclose(found, expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("feeds_back", [False, True])
def test_a_random_graph_equals_the_reference_in_any_batch_and_chunking(each_device, feeds_back):
    for seed in range(6 if each_device.info.kind == "gpu" else 1):
        model = random_graph(2 * seed + feeds_back, feeds_back)
        assert model.feeds_back == feeds_back
        pipeline = Pipeline(each_device, model, rows=256, precompile=False)
        x = normal(70, 7, model.input.size)
        output, states = in_pieces(pipeline, x, [])
        expect_reference(model, output, x)
        for found, whole in zip(in_pieces(pipeline, x[-2:], [1, 3]), (output, states), strict=True):
            # The single step of a model that feeds back has kernels of its own, which may round differently.
            tolerance = 2e-5 * feeds_back
            np.testing.assert_allclose(found.view("f4"), whole[-2:].view("f4"), rtol=tolerance, atol=tolerance)


def test_every_operator_equals_its_function(each_device):
    special = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 2.5, -3.5, 20.0, -20.0, 1e-6, 1e5, -1e5, 1e30, np.inf, -np.inf, np.nan]
    values = np.concatenate([special, 1.5 * normal(22)]).astype(np.float32)
    graph = Graph()
    operands = graph.input("operands", 5, values.size)
    required = {name: list(operator.operands.values()).count(None) for name, operator in OPERATORS.items()}
    mapped = [graph.map(name, *(operands[index] for index in range(count))) for name, count in required.items()]
    graph.output("results", graph.concatenate(mapped))
    model = graph.model()
    x = np.stack([np.roll(values, shift * turn) for turn in range(9) for shift in range(5)]).reshape(1, 9, -1)
    pipeline = Pipeline(each_device, model, rows=2, precompile=False)
    output, finite = pipeline.run(np.array([FRESH_ROW]), pipeline.pool.allocate(1), x)
    assert not finite.any()
    results, _ = reference.advance(model, x)
    for layer, expected, found in zip(model.layers, results[2:], np.split(output, len(OPERATORS), axis=2), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=layer.function)


def test_random_comparisons_and_choices_equal_the_reference(each_device):
    """A compiler optimises across stages, so operators that are right alone can fail together."""
    for seed in range(12 if each_device.info.kind == "gpu" else 3 if each_device.family.is_cpu else 1):
        model = random_elementwise(seed)
        x = quarters(np.random.default_rng(seed), 5, 3, model.input.size)
        expect_reference(model, Pipeline(each_device, model, rows=16, precompile=False).infer(x), x)


def test_heavy_layers_take_tiles_between_fused_kernels(each_device, monkeypatch):
    monkeypatch.setattr(layers, "TILED_WEIGHTS", 200)
    monkeypatch.setattr(each_device, "family", replace(each_device.family, chains=False))
    rng, graph = np.random.default_rng(1), Graph()
    samples = graph.input("samples", 12)
    spectrum = graph.stft(samples, 24, np.hanning(24))
    early = graph.reduce("Max", spectrum)  # read again after several kernels
    image = graph.apply(random_conv2d(rng, (4, 3), (21, 3, 2, 2), dilation=(1, 2)), spectrum[:12])
    memory = graph.apply(random_float_lstm(rng, 6, 10), image[::7])
    mask = graph.apply(random_rnn(rng, "gru", 10, 13), memory)
    graph.output("samples", graph.istft(spectrum * mask.reshape(13, 1) + early, 24, 12))
    graph.output("memory", memory)
    model = graph.model()
    pipeline = Pipeline(each_device, model, rows=16, precompile=False)
    assert sum(launch.variant.files[-1] != "fused" for launch in pipeline._runner.plan(1, 1)) == 5
    x = normal(3, 6, 12)
    expect_reference(model, in_pieces(pipeline, x, [2])[0], x)


def test_work_too_large_for_local_memory_spills(each_device, monkeypatch):
    monkeypatch.setattr(each_device, "family", replace(each_device.family, local_bytes=4096))
    graph = Graph()
    x = graph.input("x", 2000)
    graph.output("shares", graph.map("Exp", x) / graph.reduce("Add", graph.map("Abs", x)))
    model = graph.model()
    pipeline = Pipeline(each_device, model, rows=64, precompile=False)
    assert pipeline._runner.plan(1, 1)[0].variant.defines["SPILL"]
    for x in (normal(1, 1, 2000), normal(30, 20, 2000)):
        expect_reference(model, pipeline.infer(x), x)


def test_wires_carry_codes(each_device):
    rng, draft = np.random.default_rng(2), Draft()
    draft.input_type = Signal(1, "int8", 0.01, -7)
    codes = draft.add_input(Port("codes", (4, 5)))
    window = draft.add(m.Context, codes.T[1:4], 17)
    padded = draft.add(m.Pad, np.concatenate([window, codes[0]]), 25, before=3)
    dense = random_integer_dense(rng, draft.signal(padded), 9)
    draft.outputs["result"] = draft.place(dense, padded[::-1])[[8, 0, 0, 3]]
    model = draft.model()
    x = random_codes(rng, (3, 4, 20))
    output, _ = in_pieces(Pipeline(each_device, model, rows=8, precompile=False), x, [1])
    np.testing.assert_array_equal(output, reference.run(model, x))


def test_a_model_without_layers_reads_ids_as_reals(each_device):
    draft = Draft()
    draft.input_type = Signal(1, "int32")
    draft.outputs["ids"] = draft.add_input(Port("ids", (2, 3), vocabulary=1000)).T
    ids = np.arange(12, dtype=np.int32).reshape(2, 1, 6)
    output = Pipeline(each_device, draft.model(), rows=4, precompile=False).infer(ids)
    np.testing.assert_array_equal(output[:, 0], np.float32([[0, 3, 1, 4, 2, 5], [6, 9, 7, 10, 8, 11]]), strict=True)


def logarithms():
    """Each input's logarithm goes to another place, and is then clipped."""
    graph = Graph()
    x = graph.input("x", 6)
    logs, delayed, codes = graph.map("Log", x[:5]), graph.state([0.0]), Signal(1, "int8", 0.1)
    graph.keep(delayed, logs[1])
    table = {"weights": random_matrix(np.random.default_rng(3), (3, 2), "fp16")}
    quantized = graph.apply(m.Quantize(input=Signal(1), output=codes), logs[2])
    overlapped = graph.overlap_add(graph.concatenate([x[:1], logs[3:4]]), 1)
    graph.output("clipped", graph.map("Clip", graph.concatenate([logs[:1], delayed, quantized, overlapped]), -9, 9))
    graph.output("bare", logs[4])
    graph.output("embedded", graph.apply(m.Embedding(input=Signal(1), output=Signal(2), tensors=table), x[5]))
    return graph.model()


@pytest.mark.parametrize("steps", [1, 3])
def test_an_infinity_is_a_fault_only_in_state_codes_or_output(each_device, steps):
    pipeline = Pipeline(each_device, logarithms(), rows=8, precompile=False)
    x = np.ones((7, steps, 6), np.float32)
    x[range(6), 0, range(6)] = [0, 0, 0, 0, 0, 1.5]
    output, finite = pipeline.run(np.full(7, FRESH_ROW), pipeline.pool.allocate(7), x)
    assert finite.tolist() == [True, False, False, False, False, False, True]
    expect_reference(pipeline.model, output[finite], x[finite])


def test_memory_grows_with_the_batches_while_others_are_in_flight(device):
    model = Model([m.Context(input=Signal(37), output=Signal(40))], sample_rate=8000)
    pipeline = Pipeline(device, model, rows=1 << 16, precompile=False)
    runner = pipeline._runner
    assert runner.arena.size + sum(slot.upload.device.size + slot.download.device.size for slot in runner._slots) < 1e6
    pcm = random_codes(np.random.default_rng(4), (2, 1000, 37), "int16")
    pieces, source, batches = np.split(pcm, [1, 50], axis=1), FRESH_ROW, []
    for piece in pieces:
        batches.append(batch := pipeline.batch(*piece.shape[:2], narrow_input=True))
        batch.source[:], batch.input[:] = source, piece
        batch.target[:] = source = pipeline.pool.allocate(pipeline.pool.rows)[-2:]
        batch.launch()
    for batch in batches:
        batch.wait()
    np.testing.assert_array_equal(np.hstack([batch.output for batch in batches]), reference.run(model, pcm))


def test_boxes_give_back_their_lists():
    grid = np.arange(360).reshape(3, 4, 5, 6)
    views = [
        grid.T,
        grid[1:, ::-2, :, 2],
        np.broadcast_to(grid[0, 0, :, :1], (2, 5, 3)),
        np.pad(grid[0, 0, 0], 3, "reflect"),
    ]
    for view, count in zip(views, [1, 1, 1, 3], strict=True):
        boxes = find_boxes(view.reshape(1, -1))
        assert len(boxes) == count
        for entries, shape, strides in boxes:
            found = view.ravel()[entries.start] + strides @ np.indices(shape).reshape(len(shape), -1)
            np.testing.assert_array_equal(found[0], view.ravel()[entries])
    assert find_boxes(np.random.default_rng(5).permutation(100)[None]) is None


def test_values_share_memory_only_if_they_never_meet():
    rng = np.random.default_rng(6)
    sizes = dict(enumerate(rng.integers(1, 500, 60).tolist()))
    lives = {key: range(key, key + int(rng.integers(1, 8))) for key in sizes}
    places, total = plan_places(
        [[k for k in sizes if turn in (lives[k][0], lives[k][-1])] for turn in range(70)], sizes
    )
    assert total < sum(sizes.values()) / 4
    for turn in range(70):
        used = np.concatenate([[-1], *(places[key] + np.arange(sizes[key]) for key in sizes if turn in lives[key])])
        assert len(set(used)) == len(used)
        assert used.max() < total
