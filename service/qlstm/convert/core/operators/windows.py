"""The operators that slide a window: convolution, pooling, resizing and Fourier transforms."""

import math
from functools import partialmethod
from typing import Any, NamedTuple

import numpy as np

from qlstm.convert.core.operators.base import LOWEST, Ints, Labels, Operators, expect, padded, tensors
from qlstm.convert.core.tape import Misfit, check_size
from qlstm.model import Array, Conv2d, Fourier, Reduce
from qlstm.model.wiring import ZERO, constant_labels

_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


class _Axis(NamedTuple):
    size: int
    taps: int
    stride: int
    gap: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return self.gap * (self.taps - 1) + 1

    def windows(self, ceil: int = 0) -> Array:
        """The places [windows, taps] along the padded axis."""
        room = self.before + self.size + self.after - self.span
        if room + ceil * (self.stride - 1) < 0:
            raise Misfit(f"has a window of {self.span} on an axis of {room + self.span}; expected one that fits")
        check_size((room // self.stride + 1) * self.taps)
        starts = np.arange(0, room + 1 + ceil * (self.stride - 1), self.stride)
        return starts[(starts < self.before + self.size) | (not ceil), None] + self.gap * np.arange(self.taps)

    def padded_by(self, total: int, auto_pad: str) -> "_Axis":
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)


class Windows(Operators):
    def _axes(
        self,
        x: Array,
        kernel_shape: Ints,
        strides: Ints = (),
        dilations: Ints = (),
        pads: Ints = (),
        auto_pad: str = "NOTSET",
    ) -> list[_Axis]:
        expect("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        ones, widths = [1] * (x.ndim - 2), np.reshape(list(pads) or [0, 0] * (x.ndim - 2), (2, -1)).tolist()
        columns = x.shape[2:], kernel_shape, list(strides) or ones, list(dilations) or ones, *widths
        axes = [_Axis(*numbers) for numbers in zip(*columns, strict=True)]
        for number, axis in enumerate(axes):
            self.spans(x, 2 + number, max(axis.span, axis.before, axis.after, axis.stride))
        if auto_pad.startswith("SAME"):
            return [a.padded_by(max(a.span - 1 - (a.size - 1) % a.stride, 0), auto_pad) for a in axes]
        return axes

    def Conv(self, x: Labels, weights: Array, bias: Array | None = None, group: int = 1, **geometry: Any) -> Array:
        geometry["kernel_shape"] = weights.shape[2:]
        return self._convolve(x, weights, bias, group, self._axes(x, **geometry))

    def _convolve(self, x: Array, weights: Array, bias: Array | None, groups: int, axes: list[_Axis]) -> Array:
        if x.shape[1] != groups * weights.shape[1]:
            raise Misfit(f"reads {x.shape[1]} channels; expected {groups * weights.shape[1]}")
        timed = [self.tape.along_time(x, 2 + number) for number in range(len(axes))]
        # The windows along these axes become rows of their own: a row must belong to one step, and has two axes.
        unfolded = [number for number in range(len(axes)) if timed[number] or len(axes) > 2]
        kept = [number for number in range(len(axes)) if number not in unfolded]
        windows, late = [axis.windows() for axis in axes], np.zeros(1, bool)
        x = np.moveaxis(padded(x, [(axis.before, axis.after) for axis in axes]), 1, -1)
        for lead, number in enumerate(unfolded, 1):
            check_size(x.size // x.shape[lead + number] * windows[number].size)
            x = np.moveaxis(x.take(windows[number], lead + number), lead + number, lead)
            late = late[..., None] | timed[number] & (windows[number][:, -1] >= axes[number].before + axes[number].size)
        steps = [(1, 1)] * 2 + [(axis.stride, axis.gap) if n in kept else (1, 1) for n, axis in enumerate(axes)]
        (stride, dilation), rows = zip(*steps[-2:], strict=True), x.shape[: 1 + len(unfolded)]
        size, kernel = (math.prod(x.shape[len(rows) : -2]), x.shape[-2]), np.moveaxis(weights, 1, -1)
        values = tensors(weights=kernel.reshape(len(kernel), -1, *kernel.shape[-2:]), bias=bias)
        shape = [len(windows[number]) for number in kept] + [len(kernel)]
        fields = {"size": size, "stride": stride, "dilation": dilation, "groups": groups, "tensors": values}
        result = self.add_apart(Conv2d, x.reshape(*rows, -1), math.prod(shape), late, **fields).reshape(*rows, *shape)
        return np.moveaxis(result, range(1, result.ndim), [2 + number for number in unfolded + kept] + [1])

    def ConvTranspose(
        self, x: Labels, weights: Array, bias: Array | None = None, group: int = 1, **named: Any
    ) -> Array:
        extra, wanted = named.pop("output_padding", [0] * (x.ndim - 2)), named.pop("output_shape", None)
        named["kernel_shape"] = weights.shape[2:]
        axes, auto_pad = self._axes(x, **named), named.get("auto_pad", "")
        full = [a.stride * (a.size - 1) + a.span + more for a, more in zip(axes, extra, strict=True)]
        if wanted or auto_pad.startswith("SAME"):
            sizes = wanted[-len(axes) :] if wanted else [axis.size * axis.stride for axis in axes]
            axes = [a.padded_by(max(n - size, 0), auto_pad) for a, n, size in zip(axes, full, sizes, strict=True)]
        else:
            sizes = [n - axis.before - axis.after for axis, n in zip(axes, full, strict=True)]
        kernel = weights.reshape(group, -1, *weights.shape[1:]).swapaxes(1, 2)
        kernel = kernel.reshape(-1, *kernel.shape[2:])  # [outputs, channels of a group, taps...]
        if all(axis.stride == 1 for axis in axes):
            pairs = zip(axes, sizes, strict=True)
            axes = [a._replace(before=a.span - 1 - a.before, after=size - a.size + a.before) for a, size in pairs]
            return self._convolve(x, np.flip(kernel, tuple(range(2, x.ndim))), bias, group, axes)
        # Each position is multiplied by all taps, and each result sums the products that fall on it.
        matrix = np.moveaxis(kernel, 1, -1).reshape(-1, kernel.shape[1], *[1] * len(axes))
        products = self._convolve(x, matrix, None, group, [_Axis(axis.size, 1, 1, 1, 0, 0) for axis in axes])
        products = padded(products.reshape(len(x), -1, *kernel.shape[2:], *x.shape[2:]), [(0, 1)] * len(axes))
        taps, places, late = [], [], np.zeros(1, bool)
        for number, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
            check_size(size * axis.taps)
            place, rest = np.divmod(
                np.arange(size)[:, None] + axis.before - axis.gap * np.arange(axis.taps), axis.stride
            )
            order = np.argsort(rest != 0, axis=1, kind="stable")[:, : (rest == 0).sum(axis=1).max()]
            late = late[..., None] | self.tape.along_time(x, 2 + number) & (place[:, 0] >= axis.size)
            place = np.where((rest == 0) & (place >= 0) & (place < axis.size), place, axis.size)
            taps.append(order)
            places.append(np.take_along_axis(place, order, 1))
        terms = _gather(products, taps, places)
        if bias is not None:
            column = constant_labels(bias).reshape(-1, *[1] * (x.ndim - 1))
            terms = np.concatenate([terms, np.broadcast_to(column, (*terms.shape[:-1], 1))], -1)
        return self.add_apart(Reduce, terms, 1, late, function="Add")[..., 0]

    def _pool(
        self,
        function: str,
        x: Labels,
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        storage_order: int = 0,
        **named: Any,
    ) -> Array:
        axes = self._axes(x, **named)
        if ceil_mode and count_include_pad:  # ONNX's runtimes do not agree on what is counted otherwise.
            expect("a dilation beside ceil_mode and count_include_pad", max(axis.gap for axis in axes), 1)
        windows, widths = [axis.windows(ceil_mode) for axis in axes], [(axis.before, axis.after) for axis in axes]
        beyond = [(0, axis.stride * ceil_mode) for axis in axes]
        fill = constant_labels(LOWEST) if function == "Max" else ZERO
        result = self.reduce(function, _gather(padded(padded(x, widths, fill), beyond, fill), windows))[..., 0]
        counted = padded(padded(np.ones((1, 1, *x.shape[2:])), widths, count_include_pad), beyond)
        return result if function == "Max" else self.map("Div", result, _gather(counted, windows).sum(axis=-1))

    MaxPool, AveragePool = partialmethod(_pool, "Max"), partialmethod(_pool, "Add")

    def Resize(self, x: Labels, *inputs: Any, mode: str = "nearest", axes: Ints = (), **named: Any) -> Array:
        early = self.opset < 11
        scales, sizes = inputs[0 if early else 1], inputs[2] if len(inputs) > 2 else None
        transform = named.pop("coordinate_transformation_mode", "asymmetric" if early else "half_pixel")
        rounding = named.pop("nearest_mode", "floor" if early else "round_prefer_floor")
        expect("mode", mode, "nearest", "linear")
        expect("coordinate_transformation_mode", transform, *_TRANSFORMS)
        for name in named.keys() - {"cubic_coeff_a", "exclude_outside", "extrapolation_value"}:  # of other modes
            expect(name, named[name], "stretch" if name == "keep_aspect_ratio_policy" else 0)
        for number, axis in enumerate(list(axes) or range(x.ndim)):
            old = x.shape[axis]
            scale = np.float32(scales[number] if sizes is None else sizes[number] / old)
            new = int(old * scale if sizes is None else sizes[number])
            check_size(x.size // old * new)
            half = 0.5 if transform == "half_pixel" or (transform == "pytorch_half_pixel" and new > 1) else 0
            at: Array = np.arange(new, dtype=np.float32)
            at = at * (old - 1) / max(new - 1, 1) if transform == "align_corners" else (at + half) / scale - half
            at = np.clip(at, 0, old - 1)
            if mode == "nearest":
                shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
                at = np.ceil(at + shift) if rounding in ("ceil", "round_prefer_floor") else np.floor(at + shift)
            x, above = x.take(np.floor(at).astype(int), axis), x.take(np.ceil(at).astype(int), axis)
            if (share := (at % 1).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))).any():
                x = self.map("Add", self.map("Mul", x, 1 - share), self.map("Mul", above, share))
        return x

    Upsample = Resize

    def DFT(self, x: Labels, length: Any = None, axis: Any = None, inverse: int = 0, onesided: int = 0) -> Array:
        axis = int((1 if self.opset < 20 else -2) if axis is None else axis)
        x, to_real = np.moveaxis(x, axis, -2), inverse and onesided
        points = int((2 * x.shape[-2] - 2 if to_real else x.shape[-2]) if length is None else length)
        bins = points // 2 + 1
        x = padded(x, [(0, (bins if to_real else points) - x.shape[-2]), (0, 0)])
        if to_real:
            result = self.tape.add(Fourier, x.reshape(*x.shape[:-2], -1), points, points=points, inverse=True)
            return np.moveaxis(result[..., None], -2, axis)
        # The real and the imaginary part are each transformed as a real signal, whose upper bins mirror the lower.
        parts = self.tape.add(Fourier, np.moveaxis(x, -1, 0), 2 * bins, points=points)
        places = np.arange(bins if onesided else points)
        real, imaginary = (parts[..., part::2].take(np.minimum(places, points - places), -1) for part in (0, 1))
        if inverse or not onesided:
            imaginary = self.map("Mul", imaginary, np.where((places < bins) == bool(inverse), -1.0, 1.0))
        if len(parts) == 2:
            real, imaginary = self.map("Sub", real[:1], imaginary[1:]), self.map("Add", imaginary[:1], real[1:])
        result = np.stack([real[0], imaginary[0]], -1)
        return np.moveaxis(self.map("Div", result, points) if inverse else result, -2, axis)

    def STFT(self, x: Labels, hop: Array, window: Labels | None = None, length: Any = None, onesided: int = 1) -> Array:
        x, taps = x.reshape(*x.shape[:2], -1), int(length if window is None else window.size)
        (axis,) = self._axes(x.swapaxes(1, 2), [taps], [hop.item()])
        frames = np.moveaxis(_gather(x.swapaxes(1, 2), [axis.windows()]), 1, -1)
        return self.DFT(frames if window is None else self.map("Mul", frames, window[:, None]), None, 2, 0, onesided)


def _gather(x: Array, *groups: list[Array]) -> Array:
    """From [batch, channels, ...] to [batch, channels, windows..., taps]. A group has [windows, taps] for each axis."""
    rank = len(groups[0])
    check_size(math.prod(x.shape[:2]) * math.prod(places.size for places in groups[0]))
    others = [tuple(other for other in range(2 * rank) if other % rank != axis) for axis in range(rank)]
    index: list[Any] = [np.expand_dims(places, others[axis]) for group in groups for axis, places in enumerate(group)]
    result = x[:, :, *index]
    return result.reshape(*result.shape[: 2 + rank], -1)
