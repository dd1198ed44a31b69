"""Stores a layer's matrices in the file's own smaller type, where that loses nothing."""

from dataclasses import replace

import numpy as np

from qlstm.model import Array, Layer, Tensor

_CODE_TOLERANCE = 1e-4  # float32's rounding of a code times its scale, with room for scalings that were folded in
_FIRST_COLUMNS = 8  # A few columns rule out most scales cheaply.


def in_half(layer: Layer) -> Layer:
    matrices = _float_matrices(layer)
    with np.errstate(over="ignore"):
        halves = {name: Tensor(values.astype(np.float16)) for name, values in matrices.items()}
    exact = all(np.array_equal(halves[name].values, values) for name, values in matrices.items())
    return replace(layer, tensors={**layer.tensors, **halves}) if halves and exact else layer


def in_int8(layer: Layer) -> Layer:
    matrices = _float_matrices(layer)
    coded = {name: tensor for name, values in matrices.items() if (tensor := _as_codes(values))}
    return replace(layer, tensors={**layer.tensors, **coded}) if coded and len(coded) == len(matrices) else layer


def _float_matrices(layer: Layer) -> dict[str, Array]:
    matrices = {name: tensor.values for name, tensor in layer.tensors.items() if tensor.values.ndim > 1}
    return matrices if layer.precision == "fp32" else {}


def _as_codes(values: Array) -> Tensor | None:
    """Finds each row's scale again, by trying each code that its largest weight could have had."""
    rows = values.reshape(len(values), -1).astype(np.float64)
    peaks = np.abs(rows).max(axis=1)
    scales = np.where(peaks > 0, 0.0, 1.0)
    for code in (127, 128, *range(126, 0, -1)):
        found = np.flatnonzero(scales == 0)
        for columns in (_FIRST_COLUMNS, None):
            codes = rows[found, :columns] * (code / peaks[found, None])
            found = found[((np.abs(codes - np.rint(codes)) < _CODE_TOLERANCE) & (codes < 127.5)).all(axis=1)]
        scales[found] = peaks[found] / code
    if (scales < np.finfo(np.float32).tiny).any():
        return None
    return Tensor(np.rint(rows / scales[:, None]).astype(np.int8).reshape(values.shape), scales.astype(np.float32))
