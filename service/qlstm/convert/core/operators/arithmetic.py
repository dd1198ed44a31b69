"""Elementwise operators, reductions, norms and products."""

import math
from functools import partial, partialmethod, reduce
from typing import Any

import numpy as np

from qlstm.convert.core.operators.base import LOWEST, Ints, Labels, Operators, expect, is_constant, tensors
from qlstm.convert.core.tape import check_size
from qlstm.errors import InvalidModel
from qlstm.model import OPERATORS, Array, Conv2d, Embedding, FloatDense, FloatSoftmax
from qlstm.model.wiring import ZERO, constant_labels, constant_of


class Arithmetic(Operators):
    def elementwise(self, function: str, *inputs: Labels | None, **attributes: float) -> Array:
        """Any row of the operator table."""
        defaults = OPERATORS[function].operands
        given = {name: each for name, each in zip(defaults, inputs, strict=False) if each is not None}
        for name in attributes:
            expect("an attribute", name, *defaults)
        operands: dict[str, Any] = defaults | attributes | given
        # Across steps, a 0 or a 1 may be where a recurrence starts, and the first step must look like the others.
        return (self.adjust if self.tape.length == 1 else self.map)(function, *operands.values())

    def _variadic(self, function: str, *inputs: Labels) -> Array:
        return reduce(partial(self.map, function), inputs)

    Sum, Max, Min = partialmethod(_variadic, "Add"), partialmethod(_variadic, "Max"), partialmethod(_variadic, "Min")

    def Mean(self, *inputs: Labels) -> Array:
        return self.map("Div", self._variadic("Add", *inputs), len(inputs))

    def Div(self, x: Labels, y: Labels) -> Array:
        if self.gives.kind not in "iu":
            return self.map("Div", x, y)
        # A device's quotient may be a little under the whole number, so it cannot just be cut off.
        return self.map("Round", self.map("Div", self.map("Sub", x, self.map("Fmod", x, y)), y))

    def Mod(self, x: Labels, y: Labels, fmod: int = 0) -> Array:
        rest = self.map("Fmod", x, y)
        if fmod:
            return rest
        return self.map("Where", self.map("Less", self.map("Mul", rest, y), 0), self.map("Add", rest, y), rest)

    def Pow(self, x: Labels, y: Labels) -> Array:
        x, y = np.broadcast_arrays(x, y)
        if (y == constant_labels(2)).all():
            return self.map("Mul", x, x)
        return self.map("Sqrt", x) if (y == constant_labels(0.5)).all() else self.map("Pow", x, y)

    def Gelu(self, x: Labels, approximate: str = "none") -> Array:
        return self.map("TanhGelu" if approximate == "tanh" else "Gelu", x)

    def IsInf(self, x: Labels, detect_negative: int = 1, detect_positive: int = 1) -> Array:
        signed = self.map("Abs", x) if detect_negative and detect_positive else x
        return self.map("Equal", signed, math.inf if detect_positive else -math.inf if detect_negative else math.nan)

    def Where(self, chosen: Labels, x: Labels, y: Labels) -> Array:
        return np.where(chosen != ZERO, x, y) if is_constant(chosen) else self.map("Where", chosen, x, y)

    def Cast(
        self, x: Labels, like: Labels | None = None, to: int = 0, saturate: int = 1, round_mode: str = ""
    ) -> Array:
        if self.gives == self.given or self.gives.name in ("float32", "float64"):
            return x
        if self.gives.name in ("float16", "bool"):
            return self.map("RoundToHalf", x) if self.gives.kind == "f" else self.map("Not", self.map("Not", x))
        if self.gives.kind in "iu" and self.given.kind == "f":
            return self.map("Trunc", x)
        if self.gives.name in ("int32", "int64") or (self.gives.kind in "iu" and np.can_cast(self.given, self.gives)):
            return x
        raise InvalidModel(f"casts to {self.gives}; expected float16, float32, float64, int32, int64 or bool")

    CastLike = Cast

    def Gather(self, table: Array, ids: Labels, axis: int = 0) -> Array:
        rows, axis = np.moveaxis(table, axis, 0), axis % table.ndim
        found = self.tape.add(
            Embedding, ids[..., None], rows[0].size, tensors=tensors(weights=rows.reshape(len(rows), -1))
        )
        return np.moveaxis(found.reshape(ids.shape + rows.shape[1:]), range(ids.ndim), range(axis, axis + ids.ndim))

    def OneHot(self, ids: Labels, depth: Array, values: Labels, axis: int = -1) -> Array:
        ids, count = ids[..., None] if self.given.kind != "f" else self.map("Trunc", ids[..., None]), int(depth.item())
        hot = self.map("Or", *(self.map("Equal", ids, np.arange(count) - shift) for shift in (0.0, float(count))))
        return np.moveaxis(self.map("Where", hot, values[1], values[0]), -1, axis)

    def reduction(
        self, name: str, x: Labels, axes: Ints | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        """Any operator whose name is Reduce and then this one."""
        over = tuple(axes) if axes is not None and len(axes) else () if noop_with_empty_axes else tuple(range(x.ndim))
        if name == "Mean":
            x = self.mean(x, over)
        elif name == "LogSumExp":
            largest = self.map("Max", self.reduce("Max", x, over), LOWEST)
            total = self.reduce("Add", self.map("Exp", self.map("Sub", x, largest)), over)
            x = self.map("Add", self.map("Log", total), largest)
        else:
            x = self.map("Abs", x) if name == "L1" else self.map("Mul", x, x) if name in ("L2", "SumSquare") else x
            x = self.reduce({"Max": "Max", "Min": "Min", "Prod": "Mul"}.get(name, "Add"), x, over)
            x = self.map("Sqrt", x) if name == "L2" else self.map("Log", x) if name == "LogSum" else x
        return x if keepdims else x.squeeze(over)

    def GlobalAveragePool(self, x: Labels) -> Array:
        return self.mean(x, range(2, x.ndim))

    def GlobalMaxPool(self, x: Labels) -> Array:
        return self.reduce("Max", x, range(2, x.ndim))

    def _place_of(
        self, function: str, x: Labels, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Array:
        x = np.moveaxis(x, axis, -1)
        best, places = self.map("Equal", x, self.reduce(function, x)), np.arange(x.shape[-1], dtype=np.float32)
        candidates = self.map("Where", best, places, -1 if select_last_index else len(places))
        found = self.reduce("Max" if select_last_index else "Min", candidates)
        return np.moveaxis(found, -1, axis) if keepdims else found[..., 0]

    ArgMax, ArgMin = partialmethod(_place_of, "Max"), partialmethod(_place_of, "Min")

    def CumSum(self, x: Labels, axis: Array, exclusive: int = 0, reverse: int = 0) -> Array:
        x = np.moveaxis(x, axis.item(), -1)[..., :: -1 if reverse else 1]
        if self.tape.along_time(x, -1):
            totals = [np.full(x.shape[:-1], ZERO)]
            for step in np.moveaxis(x, -1, 0):
                totals.append(self.map("Add", totals[-1], step))
            x = np.stack(totals[:-1] if exclusive else totals[1:], -1)
        else:
            check_size(x.shape[-1] ** 2)
            x = self._product(x, constant_labels(np.tri(x.shape[-1], k=-exclusive).T))
        return np.moveaxis(x[..., :: -1 if reverse else 1], -1, axis.item())

    def _softmax(self, log: bool, x: Labels, axis: int | None = None) -> Array:
        axis = (1 if self.opset < 13 else -1) if axis is None else axis
        rows = x.reshape(*x.shape[:axis], -1) if self.opset < 13 else np.moveaxis(x, axis, -1)
        times = self.tape.times(rows).max(axis=-1)[self.tape.streams(rows).max(axis=-1) <= 0]
        if len(np.unique(times)) == len(times):  # That layer takes one row a step.
            rows = self.tape.add(FloatSoftmax, rows, rows.shape[-1], log=log)
        else:
            shifted = self.map("Sub", rows, self.reduce("Max", rows))
            total = self.reduce("Add", powers := self.map("Exp", shifted))
            rows = self.map("Sub", shifted, self.map("Log", total)) if log else self.map("Div", powers, total)
        return rows.reshape(x.shape) if self.opset < 13 else np.moveaxis(rows, -1, axis)

    Softmax, LogSoftmax = partialmethod(_softmax, False), partialmethod(_softmax, True)

    def _normalize(self, x: Array, first: int, scale: Array, bias: Array, epsilon: float) -> Array:
        axes = range(first % x.ndim, x.ndim)
        centred = self.map("Sub", x, self.mean(x, axes))
        return self._rescale(centred, self.mean(self.map("Mul", centred, centred), axes), epsilon, scale, bias)

    def _rescale(self, centred: Array, variance: Array, epsilon: float, scale: Array, bias: Array) -> Array:
        deviation = self.map("Sqrt", self.map("Add", variance, epsilon))
        return self.adjust("Add", self.adjust("Mul", self.map("Div", centred, deviation), scale), bias)

    def LayerNormalization(
        self,
        x: Labels,
        scale: Labels,
        bias: Labels | None = None,
        axis: int = -1,
        epsilon: float = 1e-5,
        stash_type: int = 1,
    ) -> Array:
        return self._normalize(x, axis, scale, np.array(ZERO) if bias is None else bias, epsilon)

    def InstanceNormalization(self, x: Labels, scale: Labels, bias: Labels, epsilon: float = 1e-5) -> Array:
        shape = (-1, *[1] * (x.ndim - 2))
        return self._normalize(x, 2, scale.reshape(shape), bias.reshape(shape), epsilon)

    def BatchNormalization(
        self, x: Labels, *terms: Labels, epsilon: float = 1e-5, momentum: float = 0, training_mode: int = 0
    ) -> Array:
        expect("training_mode", training_mode, 0)
        scale, bias, mean, variance = (term.reshape(-1, *[1] * (x.ndim - 2)) for term in terms)
        return self._rescale(self.map("Sub", x, mean), variance, epsilon, scale, bias)

    def LpNormalization(self, x: Labels, axis: int = -1, p: int = 2) -> Array:
        expect("p", p, 1, 2)
        norm = self.reduction(f"L{p}", x, [axis])
        return self.map("Where", norm, self.map("Div", x, norm), 0)

    def _product(self, a: Labels, b: Labels) -> Array:
        if b.ndim == 1 or a.ndim == 1:
            return self._product(a, b[:, None])[..., 0] if b.ndim == 1 else self._product(a[None], b)[..., 0, :]
        if not is_constant(b):
            if is_constant(a):
                return self._product(b.swapaxes(-1, -2), a.swapaxes(-1, -2)).swapaxes(-1, -2)
            return self.reduce("Add", self.map("Mul", a[..., None, :], b.swapaxes(-1, -2)[..., None, :, :]))[..., 0]
        a = np.broadcast_to(a, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:])
        # Along the axes where the matrices differ, each is a group of one convolution.
        groups = [axis for axis in range(-b.ndim, -2) if (b != b.take([0], axis)).any()]
        weights = constant_of(b[tuple(slice(None) if axis in groups else 0 for axis in range(-b.ndim, -2))])
        weights, places = weights.swapaxes(-1, -2).reshape(-1, b.shape[-2]), range(-1 - len(groups), -1)
        if not groups:
            return self.tape.add(FloatDense, a, len(weights), tensors=tensors(weights=weights))
        rows = np.moveaxis(a, groups, places)
        fields = {
            "size": (1, 1),
            "groups": len(weights) // b.shape[-1],
            "tensors": tensors(weights=weights[:, None, None]),
        }
        result = self.tape.add(Conv2d, rows.reshape(*rows.shape[: places[0]], -1), len(weights), **fields)
        return np.moveaxis(result.reshape(*rows.shape[:-1], -1), places, groups)

    MatMul = _product

    def Gemm(
        self,
        a: Labels,
        b: Labels,
        c: Labels | None = None,
        transA: int = 0,
        transB: int = 0,
        alpha: float = 1,
        beta: float = 1,
    ) -> Array:
        product = self._product(a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b)
        product = self.adjust("Mul", product, constant_labels(alpha))
        return (
            product if c is None or not beta else self.map("Add", product, self.adjust("Mul", c, constant_labels(beta)))
        )

    def Einsum(self, *operands: Labels, equation: str) -> Array:
        left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
        right = right if arrow else "." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
        pairs = list(zip(left.split(","), operands, strict=True))
        dots = "0123456789"[: max(x.ndim - len(term.replace(".", "")) for term, x in pairs)]
        terms = [(term.replace(".", dots[len(dots) - (x.ndim - len(term) + 1) :]), x) for term, x in pairs]
        right, (names, x) = right.replace(".", dots), terms.pop(0)
        while terms:
            other, y = terms.pop(0)
            needed = right + "".join(term for term, _ in terms)
            shared = "".join(c for c in dict.fromkeys(names) if c in other)
            batch, inner = ("".join(c for c in shared if (c in needed) == kept) for kept in (True, False))
            rows, columns = ("".join(c for c in dict.fromkeys(term) if c not in shared) for term in (names, other))
            x, y = _arranged(x, names, batch + rows + inner), _arranged(y, other, batch + inner + columns)
            shape = x.shape[len(batch) : len(batch + rows)] + y.shape[len(shared) :]
            size = math.prod(y.shape[len(batch) : len(shared)])
            x = self._product(x.reshape(*x.shape[: len(batch)], -1, size), y.reshape(*y.shape[: len(batch)], size, -1))
            names, x = batch + rows + columns, x.reshape(x.shape[:-2] + shape)
        summed = "".join(c for c in dict.fromkeys(names) if c not in right)
        x = _arranged(x, names, right + summed)
        return self.reduce("Add", x, range(len(right), x.ndim)).reshape(x.shape[: len(right)])


def _arranged(x: Array, names: str, order: str) -> Array:
    """Transposes, and takes the diagonal of axes that share a name."""
    return np.asarray(np.einsum(x, [order.index(name) for name in names], list(range(len(order)))))
