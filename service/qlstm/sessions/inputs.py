"""Checks, converts and fingerprints the inputs of many sessions at once. A bad row fails alone.

A 64-bit fingerprint tells a repeated input from a different one. It guards a client against its own mistakes and is no
cryptographic hash. Every process computes the same value.
"""

import hashlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qlstm.errors import InvalidInput
from qlstm.model import Model
from qlstm.model.model import MAX_SAMPLE
from qlstm.sessions.messages import UNNUMBERED, Columns, Integers, Rows, Status
from qlstm.wire import to_float16, to_pcm

_PCM_SCALE = np.float32(1 / 32768)


def is_ready(model: Model, values: NDArray[Any]) -> bool:
    """Whether `copy_input` takes these values as they are. PCM stays 16 bits wide, which halves the work."""
    if model.sample_rate and values.dtype == np.int16:
        return not model.input.quantized
    return not model.is_real(values)


def copy_input(target: NDArray[Any], values: NDArray[Any]) -> None:
    if values.dtype == np.int16 and target.dtype == np.float32:
        np.multiply(values, _PCM_SCALE, out=target)
    else:
        target[...] = values


def as_type(output: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Turns real output into PCM or float16, or back."""
    if output.dtype == dtype:
        return output
    if output.dtype == np.float32:
        return to_pcm(output) if np.dtype(dtype) == np.int16 else to_float16(output)
    copy_input(wide := np.empty(output.shape, np.float32), output)
    return wide


def cut_rows(values: NDArray[Any], starts: Integers, lengths: Integers) -> NDArray[Any]:
    """Cuts flat values into `[rows, longest]`, padded with zeros. `starts` must rise, and rows must not overlap."""
    count, longest = len(starts), int(lengths.max(initial=0))
    if not longest:
        return np.empty((count, 0), values.dtype)
    if not np.count_nonzero(lengths != longest):
        first, end = starts.item(0), starts.item(-1) + longest
        if end - first == count * longest:
            return values[first:end].reshape(count, longest)
        return windows(values, longest)[starts]
    if (missing := starts.item(-1) + longest - len(values)) > 0:
        values = np.concatenate([values, np.zeros(missing, values.dtype)])
    rows = windows(values, longest)[starts]
    np.copyto(rows, 0, where=np.arange(longest) >= lengths[:, None])
    return rows


def windows(values: NDArray[Any], width: int) -> NDArray[Any]:
    """Replaces NumPy's `sliding_window_view`, whose checks take longer than a small batch's copy."""
    values = np.ascontiguousarray(values)
    return np.ndarray((len(values) - width + 1, width), values.dtype, values, 0, (values.itemsize, values.itemsize))


def encode_rows(values: NDArray[Any], model: Model, columns: Columns, keep_half: bool = False) -> NDArray[Any]:
    """Encodes the values of several rows. A row with bad values gets zeros, and its Status in `columns.fault`."""
    try:
        return encode_values(values, model, keep_half).reshape(-1)
    except InvalidInput as error:
        if error.code not in ("not_finite", "out_of_range"):
            raise
    cleaned, lengths = values.flatten(), columns.length
    columns.fault[:] = _faults(model, cut_rows(cleaned, lengths.cumsum() - lengths, lengths))
    cleaned[np.repeat(columns.fault > 0, lengths)] = 0
    return encode_values(cleaned, model, keep_half)


def encode_values(values: NDArray[Any], model: Model, keep_half: bool = False) -> NDArray[Any]:
    """`Model.encode` for any number of values. `keep_half` lets whole steps of float16 stay float16."""
    if keep_half and values.dtype == np.float16 and _takes_any_real(model) and np.isfinite(values).all():
        return values
    flat, size = values.reshape(-1), model.input.size
    if values.shape[-1] % size and not model.vocabulary and any(port.vocabulary for port in model.inputs):
        # Which of the values are token ids would depend on what each session has buffered.
        message = f"the chunk has {values.shape[-1]} values; expected whole steps of {size}, since some are token ids"
        raise InvalidInput(message, code="wrong_shape")
    if missing := -len(flat) % size:
        flat = np.concatenate([flat, np.zeros(missing, flat.dtype)])
    return model.encode(flat.reshape(-1, size)).reshape(-1)[: values.size].reshape(values.shape)


def _takes_any_real(model: Model) -> bool:
    return not (model.input.quantized or model.sample_rate or any(port.vocabulary for port in model.inputs))


def _faults(model: Model, rows: NDArray[Any]) -> NDArray[np.uint8]:
    faults = np.zeros(len(rows), np.uint8)
    if model.vocabulary:
        faults[~_are_tokens(rows, model.vocabulary)] = Status.OUT_OF_RANGE
        return faults
    for port in model.inputs:
        if port.vocabulary:
            ids = rows.reshape(len(rows), -1, model.input.size)[..., model.input_slices[port.name]]
            faults[~_are_tokens(ids.reshape(len(rows), -1), port.vocabulary)] = Status.OUT_OF_RANGE
    with np.errstate(over="ignore"):
        sizes = np.abs(rows.astype(np.float32, copy=False))
    sizes[np.isnan(sizes) & np.resize(model.takes_nan, sizes.shape[1])] = 0
    peaks = sizes.max(axis=1)
    if model.sample_rate:
        faults[peaks > MAX_SAMPLE] = Status.OUT_OF_RANGE
    faults[~np.isfinite(peaks)] = Status.NOT_FINITE
    return faults


def _are_tokens(rows: NDArray[Any], vocabulary: int) -> NDArray[np.bool_]:
    return np.asarray(((rows >= 0) & (rows < vocabulary) & (rows == np.floor(rows))).all(axis=1))


@lru_cache(256)
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.shake_128(b"qlstm fingerprint").digest(8 * count), "<u8")


def fingerprint_steps(inputs: NDArray[Any], first_step: int = 0) -> NDArray[np.uint64]:
    """One value per session of `inputs[B,T,I]`. The values of consecutive pieces add up to that of the whole."""
    words = np.ascontiguousarray(inputs).view(np.uint8)
    if words.shape[2] % 4 == 0:
        words = words.view(np.uint32)
    mixed: NDArray[np.uint64] = np.einsum("bti,i->bt", words, _multipliers(words.shape[2]), dtype=np.uint64)
    # Mixing each step with its position, non-linearly, makes the order of steps count.
    mixed += np.arange(first_step + 1, first_step + 1 + words.shape[1], dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    mixed *= np.uint64(0xD6E8FEB86659FD93)
    mixed ^= mixed >> np.uint64(32)
    total: NDArray[np.uint64] = mixed.sum(axis=1)
    return total


def fingerprint_chunks(chunks: NDArray[Any], step_size: int) -> NDArray[np.uint64]:
    """One value per session of `chunks[B,N]`."""
    steps, rest = divmod(chunks.shape[1], step_size)
    total = np.zeros(len(chunks), np.uint64)
    if steps:
        total += fingerprint_steps(chunks[:, : steps * step_size].reshape(len(chunks), steps, step_size))
    if rest:
        total += fingerprint_steps(chunks[:, None, -rest:], steps)
    return total


def fingerprint_rows(values: NDArray[Any], starts: Integers, lengths: Integers, step_size: int) -> NDArray[np.uint64]:
    """`fingerprint_chunks` for rows of any lengths among flat values."""
    if not np.count_nonzero(lengths != lengths[:1]):
        return fingerprint_chunks(cut_rows(values, starts, lengths), step_size)
    # Padding with zeros does not change a step's fingerprint, unless it changes from being read in bytes to words.
    steps, rest = np.divmod(lengths, step_size)
    kinds = 4 * steps + 2 * (rest > 0) + (rest * values.itemsize % 4 > 0)
    total = np.zeros(len(lengths), np.uint64)
    for kind in set(kinds.tolist()):
        members = np.flatnonzero(kinds == kind)
        total[members] = fingerprint_chunks(cut_rows(values, starts[members], lengths[members]), step_size)
    return total


def add_fingerprints(rows: Rows, step_size: int) -> None:
    """Fills in the `fingerprint` column. Only a row's last frame can be repeated, and only if it is numbered."""
    values, columns = rows.values, rows.columns
    if np.count_nonzero(columns.position != UNNUMBERED):
        last = columns.length // columns.frames
        columns.fingerprint[:] = fingerprint_rows(values, columns.length.cumsum() - last, last, step_size).view(
            np.int64
        )


def fingerprint_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
