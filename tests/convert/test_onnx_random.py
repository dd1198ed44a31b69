"""Random graphs must convert, and agree with ONNX Runtime on a stream that the importer has not seen."""

import numpy as np
import onnxruntime
import pytest

from onnx_graphs import graph
from qlstm import reference
from qlstm.convert import Options
from qlstm.convert.core.importer import import_source
from qlstm.convert.formats.onnx import parse

CHANNELS, WIDTH, STEPS = 4, 6, 45
UNARY = ("Relu", "Tanh", "Sigmoid", "Elu", "Softplus", "Abs", "Neg", "Erf", "HardSwish", "LeakyRelu<alpha = 0.3>")


class RandomGraph:
    """Each block takes a value [1, CHANNELS, positions] to another. If `causal`, the positions are time."""

    def __init__(self, seed, causal, values):
        self.random, self.causal, self.values = np.random.default_rng(seed), causal, values
        self.lines, self.constants = [], {}
        blocks = [self.unary, self.binary, self.scaled, self.dense, self.normed, self.shuffled, self.convolved]
        blocks += [self.pooled, self.transposed, self.recurrent, self.summed] + [self.attended] * (not causal)
        for _ in range(self.pick(3, 4, 5, 6)):
            self.values.append(self.pick(*blocks)(self.values[-1]))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def weights(self, *shape):
        return self.random.uniform(-0.6, 0.6, shape)

    def node(self, operator, *inputs):
        names = [each if isinstance(each, str) else f"k{len(self.lines)}_{place}" for place, each in enumerate(inputs)]
        self.constants |= {name: each for name, each in zip(names, inputs, strict=True) if not isinstance(each, str)}
        self.lines.append(f"v{len(self.lines)} = {operator}({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def channels_last(self, x, operator, *inputs):
        swap = "Transpose<perm = [0, 2, 1]>"
        return self.node(swap, self.node(operator, self.node(swap, x), *inputs))

    def padding(self, total):
        before = total if self.causal else self.pick(*range(total + 1))
        return [before, total - before]

    def unary(self, x):
        return self.node(self.pick(*UNARY), x)

    def binary(self, x):
        return self.node(self.pick("Add", "Sub", "Mul", "Max", "Min"), x, self.pick(*self.values))

    def scaled(self, x):
        if self.pick(False, True):
            return self.node("BatchNormalization", x, *self.weights(3, CHANNELS), self.weights(CHANNELS) + 1)
        return self.node(self.pick("Add", "Sub", "Mul", "Div", "PRelu"), x, self.weights(CHANNELS, 1) + 1)

    def dense(self, x):
        matrix = self.weights(CHANNELS, CHANNELS)
        return self.node("MatMul", matrix, x) if self.pick(False, True) else self.channels_last(x, "MatMul", matrix)

    def normed(self, x):
        if self.pick(False, True):
            return self.channels_last(x, "LayerNormalization<epsilon = 0.1>", *self.weights(2, CHANNELS))
        return self.node(f"{self.pick('Softmax', 'LogSoftmax')}<axis = {1 if self.causal else self.pick(1, 2)}>", x)

    def shuffled(self, x):
        joined = self.node("Concat<axis = 1>", x, self.pick(*self.values))
        return self.node("Gather<axis = 1>", joined, [0, *self.random.integers(2 * CHANNELS, size=CHANNELS - 1)])

    def summed(self, x):
        if self.pick(False, False, True):
            return self.node("Tanh", self.node("CumSum", x, 2))
        operator = self.pick("ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp")
        return self.node("Sub", x, self.node(operator, x, [1 if self.causal else self.pick(1, 2)]))

    def convolved(self, x):
        taps, gap, groups = self.pick(2, 3), self.pick(1, 2, 3), self.pick(1, 2, 4)
        pads, style = self.padding(gap * (taps - 1)), self.pick("attribute", "operator", "cut")
        if style == "operator":  # One value has one past, so only a value of its own may be padded with other than 0.
            x, pads = (
                self.node("Pad", self.node("Atan", x), [0, 0, pads[0], 0, 0, pads[1]], self.pick(0.0, 0.5)),
                [0, 0],
            )
        operator = f"Conv<dilations = [{gap}], group = {groups}, pads = {[pads[0], pads[1] + 2 * (style == 'cut')]}>"
        y = self.node(operator, x, self.weights(CHANNELS, CHANNELS // groups, taps), self.weights(CHANNELS))
        return self.node("Slice", y, [0], [-2], [2]) if style == "cut" else y

    def pooled(self, x):
        operator = self.pick("MaxPool<", "AveragePool<count_include_pad = 1, ")
        return self.node(f"{operator}kernel_shape = [3], pads = {self.padding(2)}>", self.node("Sin", x))

    def transposed(self, x):
        stride, groups = 1 if self.causal else self.pick(1, 2, 3), self.pick(1, 2)
        options = f"strides = [{stride}], group = {groups}, pads = {self.padding(2)[::-1]}"
        y = self.node(f"ConvTranspose<{options}>", x, self.weights(CHANNELS, CHANNELS // groups, 3))
        return self.node(f"AveragePool<kernel_shape = [{stride}], strides = [{stride}], ceil_mode = 1>", y)

    def recurrent(self, x):
        direction = "forward" if self.causal else self.pick("forward", "reverse", "bidirectional")
        sides = 1 + (direction == "bidirectional")
        cells, hard = CHANNELS // sides, ", ".join(['"HardSigmoid", "Tanh"'] * sides)
        operator, gates = self.pick(
            ("LSTM<", 4),
            ("LSTM<input_forget = 1, ", 4),
            ("GRU<", 3),
            ("GRU<linear_before_reset = 1, ", 3),
            (f"GRU<activations = [{hard}], activation_alpha = {[0.3] * sides}, activation_beta = {[0.5] * sides}, ", 3),
            ("RNN<", 1),
        )
        tensors = [self.weights(sides, gates * cells, size) for size in (CHANNELS, cells)]
        tensors += [self.weights(sides, 2 * gates * cells), "", self.weights(sides, 1, cells)]
        steps = self.node("Transpose<perm = [2, 0, 1]>", x)
        y = self.node(f'{operator}hidden_size = {cells}, direction = "{direction}">', steps, *tensors)
        return self.node("Reshape", self.node("Transpose<perm = [2, 1, 3, 0]>", y), [1, CHANNELS, -1])

    def attended(self, x):
        scores = self.node('Einsum<equation = "bcp,bcq->bpq">', x, self.pick(*self.values))
        return self.node("MatMul", x, self.node("Softmax", scores))

    def file(self, inputs, outputs):
        return graph(" ".join(self.lines), inputs, outputs, **self.constants)


def runtime(data):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(data, options)


@pytest.mark.parametrize("seed", range(60))
def test_a_sequence_model(seed):
    made = RandomGraph(seed, True, ["x"])
    y = made.node("Identity", made.convolved(made.values[-1]))
    data = made.file(f"float[1, {CHANNELS}, T] x", y)
    x = made.random.normal(size=(1, CHANNELS, STEPS)).astype(np.float32)
    found = reference.run(import_source(parse(data), Options()).model, x.swapaxes(1, 2))
    np.testing.assert_allclose(found.swapaxes(1, 2), runtime(data).run(None, {"x": x})[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_a_step_model_with_state(seed):
    made, shape = RandomGraph(seed, False, ["state", "x"]), [1, CHANNELS, WIDTH]
    y = made.node("MatMul", made.weights(CHANNELS, CHANNELS), made.node("Add", made.values[-1], "state"))
    following = made.node("Tanh", made.node("Mul", made.pick(*made.values[1:]), np.array(0.5)))
    data = made.file(f"float{shape} x, float{shape} state", f"{y}, {following}")
    x = made.random.normal(size=(12, *shape)).astype(np.float32)
    session, state, expected = runtime(data), np.zeros(shape, np.float32), []
    for step in x:
        result, state = session.run(None, {"x": step, "state": state})
        expected.append(result.ravel())
    model = import_source(parse(data), Options(states={"state": following})).model
    np.testing.assert_allclose(reference.run(model, x.reshape(1, len(x), -1))[0], expected, rtol=1e-4, atol=1e-4)
