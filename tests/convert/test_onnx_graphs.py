"""The ONNX reader's options and refusals, on graphs written as text."""

import numpy as np
import pytest

from onnx_graphs import WEIGHTS, graph, lstm, lstm_by_the_spec
from qlstm import reference
from qlstm.convert import Options, convert_file
from qlstm.convert.core.importer import import_source
from qlstm.convert.core.operators.arithmetic import Arithmetic
from qlstm.convert.formats.onnx import parse
from qlstm.errors import InvalidModel

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 6, 3)).astype(np.float32)
H = lstm_by_the_spec(X)
MATRIX, VECTOR = RANDOM.normal(size=(4, 4)), RANDOM.normal(size=4)


def read_onnx(data, **options):
    return import_source(parse(data), Options(**options)).model


def assert_gives(data, expected, x=X, tolerance=1e-5, **options):
    model = read_onnx(data, **options)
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
    assert_gives(graph(lstm(outputs="y"), f"float[{shape}] x"), H, window="none")


def test_a_float64_file_is_served_as_float32():
    data = graph(lstm() + "y = Cast<to = 1>(s)", "double[T, N, 3] x", dtype=np.float64)
    assert_gives(data, H)


def test_a_cast_to_float16_rounds():
    model = read_onnx(graph("a = Cast<to = 10>(x) y = Cast<to = 1>(a)", "float[1, 3] x"))
    np.testing.assert_array_equal(reference.run(model, X), X.astype(np.float16))


def test_adding_zero_does_not_hide_a_state():
    body = "z = Mul(rate, zero) h = Add(a, z) " + lstm(rest=", , h, b", outputs="y, c, d")
    data = graph(body, "float[1, 1, 3] x, float[1, 1, 4] a, float[1, 1, 4] b, float rate", "y, c, d", zero=0.0)
    model = read_onnx(data, constants={"rate": 16000})
    np.testing.assert_allclose(reference.run(model, X), H, rtol=0, atol=1e-5)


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
        ("y = Elu(s)", {}, np.where(H < 0, np.expm1(H), H)),
        ("y = Clip(s, low)", {"low": -0.1}, np.maximum(H, -0.1)),
        ("a = MatMul(s, m) y = Add(s, a)", {"m": MATRIX}, H + H @ MATRIX),
        ("a = Relu(s) y = Concat<axis = 3>(s, a)", {}, np.concatenate([H, np.maximum(H, 0)], -1)),
        (
            "a = Mul(s, k) b = Cast<to = 6>(a) c = Div(b, n) y = Cast<to = 1>(c)",
            {"k": 20.0, "n": np.int32(3)},
            np.trunc(H * 20 / 3),
        ),
        ("y = CumSum(s, z)", {"z": 0}, H.cumsum(axis=1)),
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


def both_ways(direction):
    doubled = {
        name: np.concatenate([values] * (1 + (direction == "bidirectional"))) for name, values in WEIGHTS.items()
    }
    return with_option(f'direction = "{direction}"', **doubled)


def counted_loop(count):
    body = "b (int64 i, bool c, float[] a) => (bool d, float[] e) { d = Identity(c) e = Identity(a) }"
    return graph(f"y = Loop<body = {body}>(n, , x)", "float[1, 3] x", n=count)


BRANCHES = "then_branch = t () => (float[] a) { a = Relu(s) }, else_branch = e () => (float[] b) { b = Neg(s) }"
SWITCHED = with_tail(f"y = If<{BRANCHES}>(flag)", inputs="float[T, N, 3] x, bool flag")
REFUSED = {
    "LSTM 'y' reads its steps backwards.*--hop": both_ways("bidirectional"),
    "LSTM 'y' reads its steps backwards": both_ways("reverse"),
    "steps backwards": graph("a = Slice(x, m, end, z, m) " + lstm("a", outputs="y"), m=[-1], end=[-(2**62)], z=[0]),
    "LSTM 'y' has clip, which is not supported": with_option("clip = 3.0"),
    "gate function = softsign": with_option('activations = ["Softsign", "Tanh", "Tanh"]'),
    "activations.*Relu.*the same one": with_option('activations = ["Sigmoid", "Relu", "Tanh"]'),
    "attribute: zoneout": with_option("zoneout = 1"),
    "opset 7": with_option("", opset=7),
    "^GRU 'y' .*expected float32": graph("y = GRU<hidden_size = 4>(x, W, R)"),
    "DynamicQuantizeLSTM.*--precision": graph("y = com.microsoft.DynamicQuantizeLSTM(x, W, R)"),
    "QuantizeLinear 'y' .*--precision": with_tail("y = QuantizeLinear(s, s)"),
    "Swirl 'y' is an unknown operator": with_tail("y = Swirl(s)"),
    "other.Relu 'y' is an unknown operator": with_tail("y = other.Relu(s)"),
    "Hardmax 'y' is not supported": with_tail("y = Hardmax(s)"),
    "random": with_tail("n = RandomNormal<shape = [4]>() y = Add(s, n)"),
    "Cast 'y' casts to bfloat16": with_tail("y = Cast<to = 16>(s)"),
    "If 'y' needs a constant.*--set flag=VALUE$": SWITCHED,
    "Reshape 'y' needs a constant.*--set n=VALUE$": with_tail(
        "y = Reshape(s, n)", inputs="float[T, N, 3] x, int64[1] n"
    ),
    "Gather 'y' needs a constant.*do not depend on its data": with_tail(
        "i = ArgMax<axis = 3>(s) y = Gather<axis = 3>(s, i)"
    ),
    "Loop 'y' runs too long": counted_loop(2**40),
    "cannot run one step at a time": graph(lstm(rest=", n", outputs="y"), "float[T, N, 3] x, int32[N] n"),
    "something else at step": graph(lstm(rest=", n", outputs="y"), "float[5, 1, 3] x", n=np.int32([3])),
    "'state' comes back in another order": packed_state("c, h"),
    "LSTM 'y' .*not causal.*--shape": convolved_over_time("N, 3, T"),
    "LSTM 'y' .*not causal": convolved_over_time("1, 3, 8"),
    "depends on the length": with_tail("y = ReduceMean(s, z)", z=[0]),
    "a softmax across all steps": with_tail("y = Softmax<axis = 0>(s)"),
    "length of the stream": with_tail("y = ReduceMax(s, z)", z=[0]),
    "neither one result for each step": with_tail("y = Gather(s, i)", i=5),
    "the same at each": with_tail("y = Add(s, v)", inputs="float[2, 1, 3] x", v=MATRIX[:2, None, None]),
    "one position for each step": graph(
        "a = Reshape(x, shape) " + lstm("a", outputs="y"), "float[1, 12] x", shape=[4, 1, 3]
    ),
    "expected 3.*--shape x=": with_option("", inputs="float[T, N, I] x"),
    "smaller example": with_option("", inputs="float[1000000, 1000000, 3] x"),
    "Expand 'a' makes": with_tail("a = Expand(v, shape) y = Add(s, a)", v=0.0, shape=[10**6, 10**6]),
    "Range 'a' makes": with_tail("a = Range(z, n, one) y = Gather(s, a)", z=0, n=10**12, one=1),
    "NaN or infinity": with_option("", R=WEIGHTS["R"] * np.nan),
}


def test_the_data_chooses_the_branch_at_each_step():
    body = f"s = Tanh(x) m = ReduceSum<keepdims = 0>(s) flag = Less(m, z) y = If<{BRANCHES}>(flag)"
    s = np.tanh(X)
    assert_gives(graph(body, "float[1, 3] x", z=0.0), np.where(s.sum(-1, keepdims=True) < 0, np.maximum(s, 0), -s))


def test_sequences_as_a_scripted_loop_uses_them():
    step = "e = SequenceAt(parts, i) f = Tanh(e) t = SequenceInsert(r, f) d = Identity(c)"
    body = f"b (int64 i, bool c, seq(float[]) r) => (bool d, seq(float[]) t) {{ {step} }}"
    split = "parts = SplitToSequence<axis = 1, keepdims = 0>(x) n = SequenceLength(parts) none = SequenceEmpty() "
    data = graph(
        f"{split} all = Loop<body = {body}>(n, on, none) y = ConcatFromSequence<axis = 1, new_axis = 1>(all)",
        "float[1, 3] x",
        on=True,
    )
    assert_gives(data, np.tanh(X))


@pytest.mark.parametrize("flag", [False, True])
def test_a_setting_chooses_the_branch(flag):
    model = read_onnx(SWITCHED, constants={"flag": flag})
    np.testing.assert_allclose(reference.run(model, X), np.maximum(H, 0) if flag else -H, rtol=0, atol=1e-5)


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(InvalidModel, match=message):
        read_onnx(REFUSED[message])


def test_a_misreading_is_caught_by_running_the_graph(monkeypatch):
    monkeypatch.setattr(Arithmetic, "Gelu", Arithmetic.Mean)
    with pytest.raises(InvalidModel, match="differ from the file"):
        read_onnx(with_tail("y = Gelu(s)", opset=20))


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".pkl"])
def test_pickles_are_not_opened(tmp_path, suffix):
    with pytest.raises(InvalidModel, match=r"torch\.onnx\.export"):
        convert_file(tmp_path / f"absent{suffix}")
