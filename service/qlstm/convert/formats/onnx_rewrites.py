"""Spells out quantized operators, and those that ONNX Runtime fuses, in standard ONNX on floats.

Weights keep exactly the values that their codes stand for. Activations are not rounded to 8 bits, but they are still
clipped to a fixed range, because a quantizer drops each Relu that such a range implies.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from qlstm.convert.core.evaluate import names_read
from qlstm.convert.core.walk import STANDARD, describe, opset_of
from qlstm.errors import InvalidModel
from qlstm.model import Array

_RUNTIME = "com.microsoft"
_STANDARD_SINCE = {"LayerNormalization": 17, "Gelu": 20}
_ACTIVATION_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def rewrite(model: ModelProto) -> bool:
    """Changes the model in place, and tells whether it was quantized. Its nodes must be in order."""
    rewriter = _Rewriter(model)
    rewriter.rewrite(model.graph)
    return rewriter.quantized


class _Rewriter:
    """A method with an operator's name takes that node's inputs and attributes, and gives its results' names."""

    def __init__(self, model: ModelProto) -> None:
        self.quantized = False
        self._opset, self._count = opset_of(model), 0
        self._nodes: list[NodeProto] = []
        self._constants: dict[str, TensorProto] = {}
        self._unrounded: dict[str, tuple[str, float, float, np.dtype[Any]]] = {}  # by the name of their codes
        self._node = NodeProto()

    def rewrite(self, graph: GraphProto) -> None:
        self._constants |= {tensor.name: tensor for tensor in graph.initializer}
        nodes, before = [], self._count
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.rewrite(attribute.g)
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                self._constants[node.output[0]] = node.attribute[0].t
            nodes += self._replacement(node)
        if self._count > before:
            _keep_needed(graph, nodes)

    def _replacement(self, node: NodeProto) -> list[NodeProto]:
        name = node.op_type
        method: Callable[..., Any] | None = getattr(self, name, None) if name[:1].isupper() else None
        is_standard = node.domain in STANDARD and self._opset >= _STANDARD_SINCE.get(name, math.inf)
        if method is None or is_standard or node.domain not in (*STANDARD, _RUNTIME):
            return [node]
        self._node, self._nodes = node, []
        self.quantized |= "uantize" in name or "Integer" in name
        try:
            found = method(*node.input, **{each.name: helper.get_attribute_value(each) for each in node.attribute})
        except (TypeError, ValueError, LookupError) as error:
            raise InvalidModel(
                f"{describe(node)} has a form that is not supported ({error}). Convert the float model as it was "
                "exported, with --precision if you wish"
            ) from None
        results = [found] if isinstance(found, str) else found
        for place, output in enumerate(node.output):
            if output and not (place < len(results) and results[place]):
                raise InvalidModel(f"{describe(node)} gives {output!r}, which only training needs; export without it")
            if output:
                self._nodes.append(helper.make_node("Identity", [results[place]], [output]))
        return self._nodes

    def _name(self) -> str:
        self._count += 1
        return f"{next(filter(None, self._node.output))}/part {self._count}"

    def _add(self, operator: str, *inputs: str | float | Array, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self._nodes.append(helper.make_node(operator, names, [result := self._name()], **attributes))
        return result

    def _constant(self, values: float | Array) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.asarray(values, np.float32)))

    def _known(self, name: str) -> Array:
        if name and name not in self._constants:
            raise ValueError(f"{name!r} is no constant")
        return numpy_helper.to_array(self._constants[name]) if name else np.zeros((), np.uint8)

    def _clip(self, x: str, low: float, high: float) -> str:
        return self._add("Clip", x, low, high) if self._opset > 10 else self._add("Clip", x, min=low, max=high)

    def _plus(self, x: str, bias: str) -> str:
        return self._add("Add", x, bias) if bias else x

    def _centred(self, codes: str, zero: str, axis: int = -1) -> str:
        """Codes less their zero point, as floats."""
        if codes in self._constants:
            values = self._known(codes).astype(np.float32)
            return self._constant(values - _along(self._known(zero), values, axis))
        real = self._add("Cast", codes, to=TensorProto.FLOAT)
        return self._add("Sub", real, self._add("Cast", zero, to=TensorProto.FLOAT)) if zero else real

    def QuantizeLinear(self, x: str, scale: str, zero: str = "", axis: int = 1, saturate: int = 1) -> str:
        step, offset = self._known(scale), self._known(zero)
        limits = np.iinfo(offset.dtype)
        if x in self._constants:
            real = self._known(x)
            codes = np.rint(real / _along(step, real, axis)) + _along(offset, real, axis)
            codes = codes.clip(limits.min, limits.max)
            self._constants[self._node.output[0]] = numpy_helper.from_array(codes)
            return self._constant(codes)
        self._unrounded[self._node.output[0]] = x, step.item(), offset.item(), offset.dtype
        rounded = self._add("Round", self._add("Div", x, step.item()))
        return self._clip(self._add("Add", rounded, offset.item()), float(limits.min), float(limits.max))

    def DequantizeLinear(self, codes: str, scale: str, zero: str = "", axis: int = 1) -> str:
        if codes in self._constants:
            values = self._known(codes).astype(np.float32)
            step, offset = (_along(self._known(name), values, axis) for name in (scale, zero))
            return self._constant((values - offset) * step)
        own_step = self._known(scale).item() if scale in self._constants else None
        if codes in self._unrounded and self._unrounded[codes][1:3] == (own_step, self._known(zero).item()):
            x, unit, middle, dtype = self._unrounded[codes]
            return self._clip(x, (np.iinfo(dtype).min - middle) * unit, (np.iinfo(dtype).max - middle) * unit)
        return self._add("Mul", self._centred(codes, zero), scale)

    def DynamicQuantizeLinear(self, x: str) -> list[str]:
        return [x, self._constant(1), self._constant(0)]

    def MatMulInteger(self, a: str, b: str, a_zero: str = "", b_zero: str = "") -> str:
        return self._add("MatMul", self._centred(a, a_zero, -2), self._centred(b, b_zero))

    def ConvInteger(self, x: str, weights: str, x_zero: str = "", zero: str = "", **attributes: Any) -> str:
        return self._add("Conv", self._centred(x, x_zero), self._centred(weights, zero, 0), **attributes)

    def DynamicQuantizeMatMul(self, a: str, b: str, scale: str, zero: str = "", bias: str = "") -> str:
        return self._plus(self._add("MatMul", a, self._add("Mul", self._centred(b, zero), scale)), bias)

    def MatMulIntegerToFloat(
        self, a: str, b: str, a_scale: str, b_scale: str, a_zero: str = "", b_zero: str = "", bias: str = ""
    ) -> str:
        real = self._add("Mul", self._centred(a, a_zero), a_scale)
        return self.DynamicQuantizeMatMul(real, b, b_scale, b_zero, bias)

    def DynamicQuantizeLSTM(self, *inputs: str, **attributes: Any) -> list[str]:
        """Its matrices are transposed, and have a scale for each direction, or for each of its rows."""
        matrices = []
        for name, place in ((inputs[1], 8), (inputs[2], 10)):
            codes = self._known(name).swapaxes(1, 2).astype(np.float32)
            scale, zero = (self._known(inputs[place + n]).reshape(len(codes), -1, 1) for n in (0, 1))
            matrices.append(self._constant((codes - zero) * scale))
        results = [name and self._name() for name in self._node.output]
        self._nodes.append(helper.make_node("LSTM", [inputs[0], *matrices, *inputs[3:8]], results, **attributes))
        return results

    def FusedConv(self, x: str, weights: str, bias: str = "", residual: str = "", **attributes: Any) -> str:
        function, values = attributes.pop("activation", b"Identity").decode(), attributes.pop("activation_params", [])
        y = self._plus(self._add("Conv", *filter(None, (x, weights, bias)), **attributes), residual)
        if function == "Clip":
            return self._clip(y, *values)
        return self._add(function, y, **dict(zip(_ACTIVATION_PARAMETERS.get(function, ()), values, strict=True)))

    def FusedGemm(self, *inputs: str, activation: bytes = b"Identity", **attributes: Any) -> str:
        names = [name for name in attributes if name.startswith("activation_")]
        parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in names}
        return self._add(activation.decode(), self._add("Gemm", *inputs, **attributes), **parameters)

    def FusedMatMul(
        self,
        a: str,
        b: str,
        alpha: float = 1,
        transA: int = 0,
        transB: int = 0,
        transBatchA: int = 0,
        transBatchB: int = 0,
    ) -> str:
        def arranged(x: str, batch: int, transposed: int) -> str:
            equation = f"{'i...j' if batch else '...ij'}->{'...ji' if transposed else '...ij'}"
            return self._add("Einsum", x, equation=equation) if batch or transposed else x

        product = self._add("MatMul", arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
        return product if alpha == 1 else self._add("Mul", product, alpha)

    def Gelu(self, x: str) -> str:
        return self._gated(x, self._add("Erf", self._add("Mul", x, math.sqrt(0.5))))

    def BiasGelu(self, x: str, bias: str) -> str:
        return self.Gelu(self._plus(x, bias))

    def FastGelu(self, x: str, bias: str = "") -> str:
        x = self._plus(x, bias)
        cubic = self._add("Add", x, self._add("Mul", self._add("Mul", self._add("Mul", x, x), x), 0.044715))
        return self._gated(x, self._add("Tanh", self._add("Mul", cubic, math.sqrt(2 / math.pi))))

    def _gated(self, x: str, gate: str) -> str:
        return self._add("Mul", self._add("Mul", x, 0.5), self._add("Add", gate, 1))

    def QuickGelu(self, x: str, alpha: float = 1.702) -> str:
        return self._add("Mul", x, self._add("Sigmoid", self._add("Mul", x, alpha)))

    def LayerNormalization(
        self, x: str, scale: str, bias: str = "", axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
    ) -> str:
        """The runtime also writes this operator into files whose opset does not have it."""
        if self._opset >= 17:
            return self._add("LayerNormalization", *filter(None, (x, scale, bias)), axis=axis, epsilon=epsilon)
        axes = list(range(axis if axis < 0 else -self._known(scale).ndim, 0))
        centred = self._add("Sub", x, self._add("ReduceMean", x, axes=axes))
        variance = self._add("ReduceMean", self._add("Mul", centred, centred), axes=axes)
        normal = self._add("Div", centred, self._add("Sqrt", self._add("Add", variance, epsilon)))
        return self._plus(self._add("Mul", normal, scale), bias)

    def SkipLayerNormalization(
        self, x: str, skip: str, scale: str, shift: str = "", bias: str = "", epsilon: float = 1e-12
    ) -> list[str]:
        total = self._plus(self._plus(x, skip), bias)
        return [self.LayerNormalization(total, scale, shift, epsilon=epsilon), "", "", total]


def _along(values: Array, like: Array, axis: int) -> Array:
    """One scale or zero point, or one for each place on an axis, shaped to broadcast."""
    return values.astype(np.float32).reshape(
        () if values.size == 1 else (-1, *[1] * (like.ndim - 1 - axis % like.ndim))
    )


def _keep_needed(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """Gives a graph those of the nodes that its outputs need. Its notes on types no longer hold."""
    needed, kept = {info.name for info in graph.output}, GraphProto()
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed |= names_read([node])
            kept.node.append(node)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(reversed(kept.node))
