"""Files that ONNX Runtime's quantizer and optimizer wrote, against the runtime's own answers for them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from onnx_graphs import graph, lstm
from qlstm import reference
from qlstm.convert import convert_file
from qlstm.errors import InvalidModel

RNG = np.random.default_rng(0)
SHAPES = {"K": (8, 3, 3), "k": (8,), "M": (8, 6), "m": (6,), "D": (4, 8), "G": (3, 8), "Q": (8, 8)}
WEIGHTS = {name: RNG.uniform(-0.5, 0.5, shape) for name, shape in SHAPES.items()}
HEAD = " p = MatMul(h, M) y = Add(p, m)"
# Each has its nodes, its input, and the order that takes [batch, steps, values] to the axes of that and of its output.
NETWORKS = {
    "lstm": (lstm() + "a = Squeeze(s, one) d = MatMul(a, D) h = Relu(d)" + HEAD, "T, 1, 3", (1, 0, 2), (1, 0, 2)),
    "conv": (
        "c = Conv<pads = [2, 0]>(x, K, k) r = Relu(c) h = Transpose<perm = [0, 2, 1]>(r)" + HEAD,
        "1, 3, T",
        (0, 2, 1),
        (0, 1, 2),
    ),
}
X = RNG.uniform(-1, 1, (1, 30, 3)).astype(np.float32)


def save(path, body, sizes, opset=17):
    model = onnx.load_from_string(graph(body, f"float[{sizes}] x", opset=opset, one=[1], half=0.5, **WEIGHTS))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def optimized(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(path.with_name("optimized.onnx")), 4
    onnxruntime.InferenceSession(path, options)
    return path.with_name("optimized.onnx")


def run(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


class Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"x": x}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["dynamic", "optimized", "unsigned", "qdq", "trained"])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_quantized_file_keeps_its_weights(tmp_path, network, form, per_channel):
    body, sizes, before, after = NETWORKS[network]
    source, path, x = save(tmp_path / "float.onnx", body, sizes), tmp_path / "int8.onnx", X.transpose(before)
    if form in ("qdq", "trained"):
        extra = {"AddQDQPairToWeight": form == "trained"}  # as training with quantization exports them
        quantization.quantize_static(source, path, Samples(x), per_channel=per_channel, extra_options=extra)
    else:
        codes = quantization.QuantType.QUInt8 if form == "unsigned" else quantization.QuantType.QInt8
        # With the full range, the runtime's own sums saturate on CPUs that lack VNNI.
        quantization.quantize_dynamic(source, path, per_channel=per_channel, weight_type=codes, reduce_range=True)
    model, expected = convert_file(optimized(path) if form == "optimized" else path), run(path, x).transpose(after)
    np.testing.assert_allclose(reference.run(model, X), expected, atol=0.02 * np.abs(expected).max())
    if form != "unsigned":
        kinds = ("dense", "conv1d") if form in ("qdq", "trained") else ("dense", "conv1d", "lstm")
        assert {layer.precision for layer in model.layers if layer.kind in kinds} == {"int8-weights"}


def test_the_qoperator_form_is_refused_with_the_forms_that_are_read(tmp_path):
    body, sizes, before, _ = NETWORKS["conv"]
    source, path = save(tmp_path / "float.onnx", body, sizes), tmp_path / "int8.onnx"
    quantization.quantize_static(source, path, Samples(X.transpose(before)), quantization.QuantFormat.QOperator)
    with pytest.raises(InvalidModel, match="QDQ or dynamically"):
        convert_file(path)


@pytest.mark.parametrize(
    "operator, body, shape",
    [
        ("FusedConv", "c = Conv(x, K, k) y = LeakyRelu<alpha = 0.3>(c)", (1, 3, 3)),
        ("FusedGemm", "g = Gemm(x, G, k) y = LeakyRelu<alpha = 0.3>(g)", (1, 3)),
        ("FusedMatMul", "t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(t, x) y = Mul(p, half)", (1, 2, 3)),
        ("QuickGelu", "s = Sigmoid(x) y = Mul(x, s)", (1, 3)),
    ],
)
def test_what_the_optimizer_fuses_is_read(tmp_path, operator, body, shape):
    source = save(tmp_path / "float.onnx", body, str(shape)[1:-1])
    path, x = optimized(source), RNG.normal(size=shape).astype(np.float32)
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    found = reference.run(convert_file(path), x.reshape(1, 1, -1))
    np.testing.assert_allclose(found.ravel(), run(source, x).ravel(), atol=1e-5)


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(
    "node",
    [
        "Gelu(x)",
        "BiasGelu(x, k)",
        "FastGelu(x, k)",
        "SkipLayerNormalization(x, x, k, k, k)",
        "FusedMatMul<transB = 1, alpha = 2.0>(x, Q)",
    ],
)
def test_the_runtimes_own_operators_are_read(tmp_path, node, opset):
    (path := tmp_path / "m.onnx").write_bytes(
        graph(f"y = com.microsoft.{node}", "float[1, 1, 8] x", opset=opset, **WEIGHTS)
    )
    x = RNG.normal(size=(1, 1, 8)).astype(np.float32)
    np.testing.assert_allclose(reference.run(convert_file(path), x), run(path, x), atol=1e-5)
