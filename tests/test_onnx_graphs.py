"""The ONNX reader's options and refusals, on graphs written as text."""

import numpy as np
import pytest

from onnx_graphs import WEIGHTS, graph, lstm, lstm_by_the_spec
from qlstm import reference
from qlstm.convert import Options, convert_file
from qlstm.convert.core.importer import import_source
from qlstm.convert.core.operators.movers import Movers
from qlstm.convert.formats.onnx import parse
from qlstm.errors import InvalidModel

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 6, 3)).astype(np.float32)
H = lstm_by_the_spec(X)
MATRIX, VECTOR = RANDOM.normal(size=(4, 4)), RANDOM.normal(size=4)
STATE_INPUTS = "float[T, N, 3] x, float[1, N, 4] a, float[1, N, 4] b"


def read_onnx(data, **options):
    return import_source(parse(data), Options(**options)).model


def assert_gives(data, expected, x=X, tolerance=1e-5):
    model = read_onnx(data)
    np.testing.assert_allclose(reference.run(model, x), expected, rtol=0, atol=tolerance)
    return model


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("peepholes", [False, True])
@pytest.mark.parametrize("input_forget", [0, 1])
def test_lstm_options(layout, peepholes, input_forget):
    node = lstm(options=f"layout = {layout}, input_forget = {input_forget}", rest=", , , , P" * peepholes, outputs="y")
    (layer,) = assert_gives(graph(node), lstm_by_the_spec(X, peepholes, input_forget)).layers
    assert (layer.cifg, layer.peephole) == (input_forget, peepholes)


def test_relu_lstm():
    node = lstm(options='activations = ["Sigmoid", "Relu", "Relu"]', outputs="y")
    assert_gives(graph(node), lstm_by_the_spec(X, activation=lambda x: np.maximum(x, 0)))


@pytest.mark.parametrize("shape", ["1, 1, 3", "5, 5, 3", "3, 3, 3", "T, 1, 3", "1, N, 3"])
def test_the_traced_shape_does_not_bind(shape):
    assert_gives(graph(lstm(outputs="y"), f"float[{shape}] x"), H)


def test_float16_weights_stay_float16():
    model = assert_gives(graph(lstm(outputs="y"), "float16[T, N, 3] x", dtype=np.float16), H, tolerance=3e-3)
    assert model.layers[0].precision == "fp16"


@pytest.mark.parametrize(
    ("tail", "constants", "expected"),
    [
        ("a = Mul(s, v) y = Sub(v, a)", {"v": VECTOR}, VECTOR - H * VECTOR),
        ("a = Div(s, v) y = Tanh(a)", {"v": 0.5}, np.tanh(2 * H)),
        ("y = Gather<axis = 3>(s, i)", {"i": [3, 0, 0]}, H[..., [3, 0, 0]]),
        ("a = MatMul(s, m) y = Gather<axis = 3>(a, i)", {"m": MATRIX, "i": [2, 1]}, (H @ MATRIX)[..., [2, 1]]),
        (
            "a = Gather<axis = 3>(s, i) y = MatMul(a, m)",
            {"m": MATRIX, "i": [1, 1, 3, 0]},
            H[..., [1, 1, 3, 0]] @ MATRIX,
        ),
        ("y = MatMul(s, v)", {"v": VECTOR}, H @ VECTOR[:, None]),
        ("a = Transpose<perm = [0, 1, 3, 2]>(s) y = MatMul(m, a)", {"m": MATRIX}, H @ MATRIX.T),
        (
            "a = Flatten<axis = 3>(s) y = Gemm<alpha = 2.0, beta = 3.0>(a, m, v)",
            {"m": MATRIX, "v": VECTOR},
            2 * H @ MATRIX + 3 * VECTOR,
        ),
        (
            "a = Reshape(s, shape) y = Transpose<perm = [0, 2, 1]>(a)",
            {"shape": [-1, 2, 2]},
            H[..., [0, 2, 1, 3]],
        ),
        (
            "a = Reshape(s, shape) y = ReduceL2(a, last)",
            {"shape": [-1, 2, 2], "last": [-1]},
            np.hypot(H[..., ::2], H[..., 1::2]),
        ),
        ("y = Pad(s, pads)", {"pads": [0, 0, 0, 1, 0, 0, 0, 2]}, np.pad(H, ((0, 0), (0, 0), (1, 2)))),
        ("a = Softmax(s) y = Log(a)", {}, H - np.log(np.exp(H).sum(-1, keepdims=True))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_operators_after_the_lstm(tail, constants, expected):
    assert_gives(graph(lstm() + tail, **constants), expected)


def test_old_softmax_spans_the_trailing_axes():
    data = graph(lstm() + "a = Reshape(s, shape) y = Softmax(a)", opset=11, shape=[-1, 2, 2])
    assert_gives(data, np.exp(H) / np.exp(H).sum(-1, keepdims=True))


@pytest.mark.parametrize("seed", range(20))
def test_any_shifted_and_cropped_convolution(seed):
    random = np.random.default_rng(seed)
    channels, kernel, stride, dilation, pad = random.integers(1, 4, 5).tolist()
    before, after, first = random.integers(0, 3, 3).tolist()
    x = random.normal(size=(2, 4, channels, 20)).astype(np.float32)
    weights, shift = random.normal(size=(1, channels, kernel)) / 2, random.normal(size=(channels, 1))
    body = (
        'a = Pad<mode = "edge">(x, pads) b = Add(a, shift) '
        f"c = Conv<strides = [{stride}], dilations = [{dilation}], pads = [{before}, {after}]>(b, k) "
        "d = Slice(c, first, stop, last) " + lstm("d", outputs="y")
    )
    pads = [0, 0, pad, 0, 0, pad]
    data = graph(
        body,
        f"float[T, {channels}, 20] x",
        pads=pads,
        shift=shift,
        k=weights,
        first=[first],
        stop=[first + 3],
        last=[2],
    )
    padded = np.pad(np.pad(x, [(0, 0)] * 3 + [(pad, pad)], "edge") + shift, [(0, 0)] * 3 + [(before, after)])
    taps = stride * np.arange(first, first + 3)[:, None] + dilation * np.arange(kernel)
    features = np.einsum("btcpk,ck->btp", padded[..., taps], weights[0])
    assert_gives(data, lstm_by_the_spec(features), x.reshape(2, 4, -1))


def test_states_are_paired_by_wiring():
    body = lstm(rest=", , c, h", outputs="s, c_out, h_out") + "y = Relu(s)"
    data = graph(body, "float[1, N, 4] h, float[T, N, 3] x, float[1, N, 4] c", "h_out, y, c_out")
    assert_gives(data, np.maximum(H, 0))


def packed_state(order):
    body = "a, b = Split<num_outputs = 2>(state) " + lstm(rest=", , a, b", outputs="y, h, c")
    return graph(body + f"next = Concat<axis = 0>({order})", "float[T, N, 3] x, float[2, N, 4] state", "y, next")


def test_packed_state():
    assert_gives(packed_state("h, c"), H)


def with_option(option, **fields):
    return graph(lstm(options=option, outputs="y"), **fields)


def with_tail(tail, **fields):
    return graph(lstm() + tail, **fields)


def convolved_over_time(shape):
    body = "a = Conv<pads = [1, 1]>(x, k) b = Transpose<perm = [2, 0, 1]>(a) " + lstm("b", outputs="y")
    return graph(body, f"float[{shape}] x", k=np.ones((3, 3, 3)))


REFUSED = {
    "is bidirectional.*forward LSTM": with_option('direction = "bidirectional"'),
    "is reverse": with_option('direction = "reverse"'),
    "steps in reverse": graph("a = Slice(x, m, end, z, m) " + lstm("a", outputs="y"), m=[-1], end=[-(2**62)], z=[0]),
    "clip is 3": with_option("clip = 3.0"),
    "activations is.*HardSigmoid": with_option('activations = ["HardSigmoid", "Tanh", "Tanh"]'),
    "activations is.*Relu": with_option('activations = ["Sigmoid", "Relu", "Tanh"]'),
    "attribute: zoneout": with_option("zoneout = 1"),
    "opset 7": with_option("", opset=7),
    "^GRU 'y' is not an LSTM": graph("y = GRU<hidden_size = 4>(x, W, R)"),
    "DynamicQuantizeLSTM.*--precision": graph("y = com.microsoft.DynamicQuantizeLSTM(x, W, R)"),
    "unrolled": graph("a = Sigmoid(x) b = Tanh(x) y = Mul(a, b)"),
    "Swirl 'y' is an unknown operator": with_tail("y = Swirl(s)"),
    "other.Relu 'y' is an unknown operator": with_tail("y = other.Relu(s)"),
    "Elu 'y': this operator is not supported": with_tail("y = Elu(s)"),
    "Clip 'y': clips to": with_tail("y = Clip(s, low)", low=-1.0),
    "random": with_tail("n = RandomNormal<shape = [4]>() y = Add(s, n)"),
    "Cast 'y': casts values to int32": with_tail("y = Cast<to = 6>(s)"),
    "compares its input with 0": graph("n = Less(x, z) a = Where(n, z, x) " + lstm("a", outputs="y"), z=0.0),
    "initial_c is a constant that is not zero": graph(
        lstm(rest=", , , c", outputs="y"), "float[T, 1, 3] x", c=np.ones((1, 1, 4))
    ),
    "'n' is an LSTM's sequence_lens": graph(lstm(rest=", n", outputs="y"), "float[T, N, 3] x, int32[N] n"),
    "sequence_lens cuts": graph(lstm(rest=", n", outputs="y"), "float[5, 1, 3] x", n=np.int32([3])),
    "'state' comes back in another order": packed_state("c, h"),
    "initial state is computed, or shares": graph(
        lstm(rest=", , a, a", outputs="y"), "float[T, N, 3] x, float[1, N, 4] a"
    ),
    "only part of the LSTMs' state": graph(lstm(rest=", , a", outputs="y"), "float[T, N, 3] x, float[1, N, 4] a"),
    "reads a cell state": graph(lstm(outputs="s, h, c") + "y = Tanh(c)"),
    r"inputs \['x', 'a', 'b'\]": with_tail("y = Add(s, a)", inputs=STATE_INPUTS),
    r"outputs \['y', 'z'\]": with_tail("y = Relu(s) z = Tanh(s)", outputs="y, z"),
    "Add 'y': joins two branches": with_tail("a = MatMul(s, m) y = Add(s, a)", m=MATRIX),
    "Mul 'y': joins two branches": with_tail("a = Sigmoid(s) y = Mul(s, a)"),
    "output 'y' joins two branches": with_tail("a = Relu(s) y = Concat<axis = 3>(s, a)"),
    "Conv 'a': mixes values of different steps": convolved_over_time("N, 3, T"),
    "Conv 'a': mixes values": convolved_over_time("1, 3, 8"),
    "Conv 'a': .*across time": convolved_over_time("1, 3, 1"),
    "ReduceMean 'y': mixes values of different steps": with_tail("y = ReduceMean(s, z)", z=[0]),
    "Softmax 'y': mixes values of different steps": with_tail("y = Softmax<axis = 0>(s)"),
    "ReduceMax 'y': pooling": with_tail("y = ReduceMax(s, z)", z=[0]),
    "output 'y' is arithmetic that no layer computes": with_tail("y = Mul(s, s)"),
    "reads only some steps": with_tail("y = Gather(s, i)", i=6),
    "cuts the stream at step -100": with_tail("y = Slice(s, i, end)", i=[-100], end=[2**62]),
    "differs between steps": with_tail("y = Add(s, v)", inputs="float[2, 1, 3] x", v=MATRIX[:2, None, None]),
    "does not read the input's steps": graph(
        "a = Reshape(x, shape) " + lstm("a", outputs="y"), "float[1, 12] x", shape=[4, 1, 3]
    ),
    "only time and batch to be open": with_option("", inputs="float[T, N, I] x"),
    "smaller example": with_option("", inputs="float[1000000, 1000000, 3] x"),
    "Expand 'a': makes a tensor": with_tail("a = Expand(v, shape) y = Add(s, a)", v=0.0, shape=[10**6, 10**6]),
    "NaN or infinity": with_option("", R=WEIGHTS["R"] * np.nan),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(InvalidModel, match=message):
        read_onnx(REFUSED[message])


def test_a_misreading_is_caught_by_running_the_graph(monkeypatch):
    monkeypatch.setattr(Movers, "Gather", lambda self, x, indices, axis: np.take(x, indices[::-1], axis))
    with pytest.raises(InvalidModel, match="differ from the file"):
        read_onnx(with_tail("y = Gather<axis = 3>(s, i)", i=[0, 1]))


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".pkl"])
def test_pickles_are_not_opened(tmp_path, suffix):
    with pytest.raises(InvalidModel, match=r"torch\.onnx\.export"):
        convert_file(tmp_path / f"absent{suffix}")
