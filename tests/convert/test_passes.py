"""The importer's rewrites keep a model's function, and give the layers that they promise."""

import numpy as np
import pytest

from qlstm import reference
from qlstm.convert import Options
from qlstm.convert.core.states import close_states
from qlstm.convert.optimise.cells import recognise_cells
from qlstm.convert.optimise.simplify import simplify
from qlstm.model import Embedding, Signal, Tensor
from qlstm.model.draft import Draft
from random_drafts import Speller, random_model


def kinds(model):
    return [layer.kind for layer in model.layers]


def assert_same(model, other, x=None):
    x = np.random.default_rng(0).normal(size=(2, 6, model.input.size)).astype(np.float32) if x is None else x
    expected = reference.run(model, x)
    np.testing.assert_allclose(reference.run(other, x), expected, atol=2e-5 * max(1, np.abs(expected).max()))


def rewritten(model, x=None):
    """After all the passes, which must change no value."""
    draft = Draft.of(model)
    recognise_cells(draft)
    if "rnn" in kinds(draft.model()):
        close_states(draft, {}, set(draft.outputs), Options(other_inputs_are_ports=True), {}, timed={"x"})
    simplify(draft)
    assert_same(model, result := draft.model(), x)
    return result


def finished(speller, y, x=None):
    speller.graph.output("y", y)
    return rewritten(speller.graph.model(), x)


@pytest.mark.parametrize("block", range(6))
def test_random_graphs_keep_their_function_and_do_not_grow(block):
    for seed in range(50 * block, 50 * block + 50):
        model = random_model(seed)
        assert len(rewritten(model).layers) <= len(model.layers), seed


@pytest.mark.parametrize("seed", range(36))
def test_an_unrolled_lstm_becomes_one_layer(seed):
    speller = Speller(seed, "int8" if seed % 3 == 0 else "float32")
    graph, (peepholes, cifg, projection) = speller.graph, (speller.choose(False, True) for _ in range(3))
    h, c = graph.state(speller.normal(3 if projection else 4)), graph.state(speller.normal(4))
    new_h, new_c = speller.lstm(graph.input("x", 4), h, c, peepholes, cifg)
    new_h = speller.dense(new_h, 3) if projection else new_h
    graph.keep(h, new_h)
    graph.keep(c, new_c)
    (layer,) = finished(speller, new_h).layers
    assert (layer.kind, layer.peephole, layer.cifg, layer.projection) == ("lstm", peepholes, cifg, projection)
    assert layer.precision == ("int8-weights" if seed % 3 == 0 else "fp32")
    assert bool(layer.gate_slope) == (speller.gate_spelling != "sigmoid")


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("cell", ["lstm", "gru", "gru_reset_before", "plain"])
def test_an_unrolled_cell_of_several_rows_becomes_one_layer(cell, seed):
    speller = Speller(seed)
    graph = speller.graph
    x, h = graph.input("x", 2, 3), graph.state(speller.normal(2, 4))
    if cell == "lstm":
        new_h, new_c = speller.lstm(x, h, c := graph.state(np.zeros((2, 4))))
        graph.keep(c, new_c)
    elif cell == "plain":
        new_h = graph.map("Tanh", *speller.sums(x, h, 4, 1))
    else:
        new_h = speller.gru(x, h, cell == "gru_reset_before")
    graph.keep(h, new_h)
    (layer,) = finished(speller, new_h).layers
    assert (layer.cell, layer.rows, layer.carried) == (cell, 2, True)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_step_file_has_its_state_found_though_every_input_has_the_same_size(cell, seed):
    def build(step_file):
        speller = Speller(seed)
        graph, x = speller.graph, speller.graph.input("a", 4)
        old = [graph.input(name, 4) if step_file else graph.state(np.zeros(4)) for name in "bc"[: 1 + (cell == "lstm")]]
        new = speller.lstm(x, *old) if cell == "lstm" else [speller.gru(x, *old, reset_before=seed % 2)]
        graph.output("y", speller.dense(new[0], 2))
        for name, state, value in zip("pq", old, new, strict=False):
            graph.output(name, value) if step_file else graph.keep(state, value)
        return graph.model()

    draft = Draft.of(build(step_file=True))
    recognise_cells(draft)
    states = close_states(draft, {}, set(), Options(), {}, timed=())
    simplify(draft)
    assert states.pairs == ({"b": "p", "c": "q"} if cell == "lstm" else {"b": "p"})
    assert kinds(draft.model()) == ["lstm" if cell == "lstm" else "rnn", "dense"]
    assert_same(build(step_file=False), draft.model())


@pytest.mark.parametrize("change", ["scaled gate", "mixed activations", "gate reads the cell", "cell is shown"])
def test_what_is_not_quite_a_plain_lstm_keeps_its_function(change):
    speller = Speller(1)
    graph = speller.graph
    h, c = graph.state(np.zeros(4)), graph.state(np.zeros(4))
    i, f, g, o = speller.sums(graph.input("x", 3), h, 4, 4)
    forget = speller.gate(f) * (0.9 if change == "scaled gate" else 1)
    new_c = forget * c + speller.gate(i) * graph.map("Relu" if change == "mixed activations" else "Tanh", g)
    o = o + speller.dense(graph.map("Sin", new_c), 4) if change == "gate reads the cell" else o
    new_h = speller.gate(o) * graph.map("Tanh", new_c)
    graph.keep(h, new_h)
    graph.keep(c, new_c)
    assert "lstm" not in kinds(finished(speller, new_c if change == "cell is shown" else new_h))


def test_scalings_fold_into_matrices_but_stay_at_both_ends():
    speller = Speller(0)
    graph = speller.graph
    x = (graph.input("x", 3) - [20, 50, 1e5]) / [5, 20, 900]
    hidden = graph.map("Relu", speller.dense(x, 5) * speller.normal(5) + speller.normal(5)) * 3 - 1
    y = (speller.dense(hidden, 3, bias=False) + speller.normal(3)) * [5, 20, 900] + [20, 50, 1e5]
    model = finished(speller, y)
    assert [getattr(layer, "function", None) for layer in model.layers] == ["Sub", "Div", None, None, "Mul", "Add"]
    assert model.layers[2].activation == "relu"


def test_a_channels_first_front_end_becomes_a_chain_without_gathers():
    speller = Speller(0)
    graph = speller.graph
    spectrum = speller.convolution(graph.input("x", 1, 20, 1), 6, (1, 4), stride=(1, 2))[:, 1:].transpose(2, 0, 1)
    size = graph.map("Sqrt", graph.map("Pow", spectrum[:3], 2) + spectrum[3:] * spectrum[3:] + 1e-6)
    padded = graph.concatenate([np.zeros((3, 1, 1)), size, np.zeros((3, 1, 2))]).transpose(1, 2, 0)
    features = graph.map("Relu", speller.convolution(padded, 2, (1, 3)).transpose(2, 0, 1))
    model = finished(speller, speller.dense(features.reshape(-1), 2))
    assert kinds(model) == ["conv1d", "magnitude", "conv1d", "dense"]
    assert (model.layers[0].positions, model.layers[2].pad_before, model.layers[2].pad_after) == (8, 1, 2)
    assert all(model.whole_source(wire) for wire in model.wiring.reads[1:])


def test_a_norm_in_primitives_becomes_a_layer():
    speller = Speller(0)
    graph = speller.graph
    x = graph.input("x", 5)
    centred = x - graph.reduce("Add", x) / 5
    x = centred / graph.map("Sqrt", graph.reduce("Add", centred * centred) * 0.2 + 1e-3) * speller.normal(5) + 1
    assert kinds(finished(speller, x)) == ["layer_norm"]


def test_layers_that_change_nothing_go():
    speller = Speller(0)
    x = speller.graph.input("x", 3)
    model = finished(speller, speller.graph.map("Sin", x * 1) * speller.graph.map("Cos", x + 0))
    assert [layer.function for layer in model.layers] == ["Sin", "Cos", "Mul"]


@pytest.mark.parametrize(("glue", "other_port"), [("wrap", False), ("wrap", True), ("shift", False)])
def test_a_port_of_token_ids_gets_its_vocabulary(glue, other_port):
    speller = Speller(0)
    graph, ids = speller.graph, speller.graph.input("ids", 2)
    ids = graph.map("Where", graph.map("Less", ids, 0), ids + 7, ids) if glue == "wrap" else ids + 1
    table = Embedding(input=Signal(2), output=Signal(6), tensors={"weights": Tensor(speller.normal(7, 3))})
    y = graph.apply(table, ids)
    x = speller.rng.integers(6, size=(2, 5, 2 + other_port)).astype(np.float32)
    model = finished(speller, y * graph.input("gain", 1) if other_port else y, x)
    assert model.inputs[0].vocabulary == (7 if glue == "wrap" else None)
    assert model.input.dtype == ("int32" if glue == "wrap" and not other_port else "float32")
    assert (kinds(model)[0] == "embedding") == (glue == "wrap")
