"""Random .tflite files, converted and run beside LiteRT. LSTM layers must agree to the bit."""

import dataclasses
import itertools
from contextlib import closing

import numpy as np
import pytest

from qlstm import reference
from qlstm.convert import convert_file
from qlstm.model import Signal, Tensor
from random_models import random_codes, random_integer_lstm
from tflite_models import LAYOUTS, TfliteFile, input_shape

OPTIONS = ("cifg", "peephole", "layer_norm", "projection")
COMBINATIONS = [dict(zip(OPTIONS, on, strict=True)) for on in itertools.product((False, True), repeat=4)]


def label(options):
    return "-".join(name for name, on in options.items() if on) or "plain"


def random_layer(rng, source, projection, **options):
    cells = int(rng.integers(3, 70))
    outputs = int(rng.integers(2, cells + 1 if options["peephole"] else 70)) if projection else None
    if rng.random() < 0.5:
        options["cell_clip"] = rng.uniform(0.3, 2)
    if projection and rng.random() < 0.5:
        options["projection_clip"] = rng.uniform(0.2, 0.8)
    inputs = source.size if source else int(rng.integers(1, 70))
    return random_integer_lstm(rng, inputs, cells, outputs, input=source, projection_bias=rng.random() < 0.5, **options)


def padded_for_litert(layer, inputs):
    """The same function with `inputs` inputs, and as many outputs as cells where LiteRT's peephole needs that."""
    outputs = layer.cells if layer.peephole else layer.output.size
    shapes = {
        "input_to_": (layer.cells, inputs),
        "recurrent_to_": (layer.cells, outputs),
        "projection_weights": (outputs, layer.cells),
        "projection_bias": (outputs,),
    }
    tensors = {}
    for name, tensor in layer.tensors.items():
        found = tensor.values.shape
        wanted = next((shape for prefix, shape in shapes.items() if name.startswith(prefix)), found)
        padding = [(0, want - have) for want, have in zip(wanted, found, strict=True)]
        tensors[name] = Tensor(np.pad(tensor.values, padding), tensor.scale)
    return dataclasses.replace(
        layer,
        input=dataclasses.replace(layer.input, size=inputs),
        output=dataclasses.replace(layer.output, size=outputs),
        tensors=tensors,
    )


def random_case(rng, folder, stack, layout):
    """A converted model with one LSTM for each entry of `stack`, an input [B, T, I], and LiteRT's output."""
    layers = []
    for options in stack:
        layers.append(random_layer(rng, layers[-1].output if layers else None, **options))
    batch, steps = int(rng.integers(1, 6)), int(rng.integers(8, 20))
    source = layers[0].input
    ours, theirs = (TfliteFile(input_shape(layout, batch, steps, source.size), source) for _ in range(2))
    for layer in layers:
        ours.lstm(layer, layout)
        theirs.lstm(padded_for_litert(layer, theirs.shape[-1]), layout)
    input = random_codes(rng, (batch, steps, source.size))
    expected = theirs.run(input, layout)[..., : layers[-1].output.size]
    assert len(np.unique(expected)) > 4, "an output this flat would hide mistakes"
    return convert_file(ours.save(folder)), input, expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", COMBINATIONS, ids=label)
@pytest.mark.slow
def test_the_reference_matches_litert(tmp_path, options, layout):
    rng = np.random.default_rng([1, COMBINATIONS.index(options), LAYOUTS.index(layout)])
    for depth in (1, 1, 2, 3):
        stack = [*rng.choice(COMBINATIONS, depth - 1), options]
        model, input, expected = random_case(rng, tmp_path, stack, layout)
        np.testing.assert_array_equal(reference.run(model, input), expected, strict=True)


@pytest.mark.exactness
@pytest.mark.parametrize("index", range(8), ids=lambda i: f"{label(COMBINATIONS[i])}+{label(COMBINATIONS[~i])}")
@pytest.mark.slow
def test_the_kernels_match_litert(tmp_path, each_device, index):
    """Each model stacks a combination on its opposite, so eight of them cover all sixteen."""
    from qlstm.engine import Pipeline

    stack = [COMBINATIONS[index], COMBINATIONS[~index]]
    model, input, expected = random_case(np.random.default_rng([2, index]), tmp_path, stack, LAYOUTS[index % 3])
    with closing(Pipeline(each_device, model, rows=32, precompile=False)) as pipeline:
        np.testing.assert_array_equal(pipeline.infer(input), expected, strict=True)


@pytest.mark.parametrize("projection", [False, True])
@pytest.mark.parametrize("zero_point", [-128, 127])
def test_extreme_zero_points_match_litert(tmp_path, zero_point, projection):
    rng = np.random.default_rng(3)
    signal = Signal(9, "int8", 0.008, zero_point)
    hidden = {"hidden_state_zero_point": -zero_point} if projection else {}
    layer = random_integer_lstm(rng, 9, 9, 9 if projection else None, input=signal, output=signal, **hidden)
    file = TfliteFile([2, 12, 9], signal).lstm(layer)
    input = random_codes(rng, (2, 12, 9))
    np.testing.assert_array_equal(reference.run(convert_file(file.save(tmp_path)), input), file.run(input))
