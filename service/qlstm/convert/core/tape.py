"""Records one call of a file, over all its steps, as rows of layers.

A tensor that depends on the input is an array of labels, as in model/wiring.py. Operators that only move data run on
the labels, so those that reach an operator which computes say exactly what it reads, whatever glue the exporter put in
between. Every value has a time, which is that of the latest input that it depends on.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from qlstm import reference
from qlstm.convert.core.budget import Budget
from qlstm.errors import InvalidModel
from qlstm.model import Array, Layer, Map, Rnn, Signal
from qlstm.model.wiring import constant_labels, constant_of

MAX_VALUES = 1 << 25  # in one tensor
_BYTES_PER_VALUE = 32  # its label, its time and stream, and what `Roll` notes of it
_FIRST_LABEL = 1 << 32  # those below are constants
# In place of a time
CONSTANT, TIMELESS = -2, -1
NO_STREAM = -1


class Misfit(InvalidModel):
    """Operands whose shapes do not fit their operator, as when an open axis was given the wrong size."""


class NotStreamable(InvalidModel):
    """The file cannot be run step by step along the axis that is being tried as time."""


def check_size(count: int) -> None:
    if count > MAX_VALUES:
        raise InvalidModel(
            f"makes {count} values; expected at most {MAX_VALUES}. "
            "Give open sizes with --shape, or export with a smaller example batch and length, which do not bind the "
            "served model"
        )


@dataclass(frozen=True, eq=False)
class Traced:
    """`dtype` is the file's. Whatever it is, a served value is a float32 or a code."""

    labels: Array
    dtype: np.dtype[Any]


@dataclass(frozen=True, eq=False)
class Call:
    layer: Layer | None  # of one row; None for an input
    reads: Array  # [rows, the layer's inputs]
    gives: Array  # [rows, the layer's outputs]

    @cached_property
    def key(self) -> bytes:
        """The same for calls of equal layers."""
        if self.layer is None:
            return self.gives[:1].tobytes()
        digest = hashlib.blake2b(repr((type(self.layer), self.layer.output, self.layer.params)).encode())
        for tensor in self.layer.tensors.values():
            digest.update(tensor.values.data)
        return digest.digest()


def recur_within(
    apply: Callable[[Layer, Array], Array], cell: Rnn, x: Array, state: Array, **changes: Any
) -> tuple[Array, Array]:
    """As `Tape.recur`, but as one layer over all positions. `apply` runs that on labels or on values."""
    (rows, length, inputs), size = x.shape, state.shape[1]
    input, output = Signal(length * inputs + size), Signal((length - 1) * cell.cells + size)
    layer = replace(cell, input=input, output=output, length=length, **changes)
    gives = apply(layer, np.concatenate([x.reshape(rows, -1), state], axis=1))
    return gives[:, : length * cell.cells].reshape(rows, length, -1), gives[:, layer.final_state[0]]


class Tape:
    def __init__(self, length: int, budget: Budget) -> None:
        self.length = length
        self.budget, self._held = budget, 0
        self._counted: set[int] = set()  # the ids of the tensors that recorded layers hold
        self.calls: list[Call] = []
        self.recurs = False  # a recurrent operator met the time axis
        self.reach = 0  # the most steps that an operator spans, which a trace must exceed to show it
        # Set for a file that runs whole on a window: for each step, 1 once the stream has filled it
        self.filled: Array | None = None
        self.size = 1  # The first place stands for every constant.
        self._notes = np.array([[CONSTANT], [NO_STREAM]], np.int32)

    def hold(self, count: int) -> None:
        """Counts this many more bytes against the budget."""
        self._held += count
        self.budget.check(self._held)

    def index(self, labels: Array) -> Array:
        index: Array = np.maximum(labels - _FIRST_LABEL, 0)
        return index

    def times(self, labels: Array) -> Array:
        return np.asarray(self._notes[0][self.index(labels)])

    def streams(self, labels: Array) -> Array:
        return np.asarray(self._notes[1][self.index(labels)])

    def input(self, times: Array, streams: Array) -> Array:
        """Labels an input whose values have these times and streams."""
        gives = self._label(times.size, 1)
        self._record(Call(None, gives[:, :0], gives), times.ravel(), streams.ravel())
        return gives.reshape(times.shape)

    def along_time(self, labels: Array, axis: int) -> bool:
        times = np.moveaxis(self.times(labels), axis, 0)
        latest = times.reshape(len(times), -1).max(axis=1, initial=CONSTANT) if times.size else times
        return len(np.unique(latest[latest >= 0])) > 1

    def spans(self, labels: Array, axis: int, steps: int) -> None:
        """Notes that an operator pads, cuts or looks this far along an axis. Call it before anything can fail."""
        if steps > self.reach and self.along_time(labels, axis):
            self.reach = steps

    def add(self, kind: type[Layer], reads: Array, outputs: int, /, **fields: Any) -> Array:
        """Applies a float layer without state to the rows `reads` [..., inputs]. Gives [..., outputs]."""
        return self.apply(kind(input=Signal(reads.shape[-1]), output=Signal(outputs), **fields), reads)

    def apply(self, layer: Layer, reads: Array) -> Array:
        """As `add`, for a layer of one row that is made already. One with state takes [streams, steps, inputs]."""
        if reads.shape[-1] != layer.input.size:
            raise Misfit(f"reads {reads.shape[-1]} values; expected {layer.input.size}")
        rows = reads.reshape(-1, layer.input.size)
        gives, times = self._label(len(rows), layer.output.size), self.times(rows).max(axis=1)
        if layer.fresh_state():
            if self.filled is not None:
                raise NotStreamable("keeps state of its own, so it cannot run within a step")
            self._check_in_order(times.reshape(reads.shape[:2]), forward=True)
        self._record(Call(layer, rows, gives), times, self._stream_of(rows))
        if (known := times == CONSTANT).any():
            values, _ = reference.run_layer(layer, constant_of(rows[known, None]).astype(layer.input.dtype))
            gives = gives.copy()
            gives[known] = constant_labels(values[:, 0])
        return gives.reshape(*reads.shape[:-1], layer.output.size)

    def recur(self, cell: Rnn, x: Array, state: Array) -> tuple[Array, Array]:
        """A cell over `x` [rows, length, inputs] from `state` [rows, S]. Gives each h, and the last state."""
        (rows, length, _), size = x.shape, state.shape[1]
        if not self.along_time(x, 1):
            return recur_within(self.apply, cell, x, state)
        if self.filled is not None:
            return self._recur_over_window(cell, x, state, self.filled)
        times = self.times(x).max(axis=2)
        self._check_in_order(times, forward=not cell.reverse)
        gives = self._label(rows * length, size).reshape(rows, length, size)
        reads = np.concatenate([x, np.concatenate([state[:, None], gives[:, :-1]], axis=1)], axis=2)
        streams = np.repeat(self._stream_of(x.reshape(rows, -1)), length)
        self._record(Call(cell, reads.reshape(rows * length, -1), gives.reshape(-1, size)), times.ravel(), streams)
        return gives[..., : cell.cells], gives[:, -1]

    def _recur_over_window(self, cell: Rnn, x: Array, state: Array, filled: Array) -> tuple[Array, Array]:
        """Skips the positions that a young stream has not filled, and gives zeros there."""
        times = self.times(x).max(axis=2)
        line = times.max(axis=0)
        in_order = np.arange(self.length)[:: 1 if line[0] < line[-1] else -1]
        places = in_order if len(line) == self.length else line - line.min()
        mask = np.broadcast_to(filled[places, None], (*times.shape, 1))
        if cell.masked:
            x, mask = x[..., :-1], self.add(Map, np.concatenate([x[..., -1:], mask], axis=2), 1, function="And")
        h, final = recur_within(self.apply, cell, np.concatenate([x, mask], axis=2), state, masked=True)
        h = self.add(Map, np.stack(np.broadcast_arrays(h, filled[places, None]), axis=-1), 1, function="Mul")[..., 0]
        self._notes[0, self.index(h)] = times[..., None]  # So that the next layer finds the window's axis too
        return h, final

    def collapse(self) -> None:
        """Makes all that was recorded one step."""
        self.length = 1
        np.minimum(self._notes[0], 0, out=self._notes[0])

    def _check_in_order(self, times: Array, forward: bool) -> None:
        self.recurs = True
        if not forward or (times[:, 0] > times[:, -1]).any():
            raise NotStreamable("reads its steps backwards, which needs the end of a stream before its start")
        if times.shape[1] != self.length or (times != np.arange(self.length)).any():
            raise NotStreamable(
                "does not take one position for each step of the input, as after a convolution or pooling across "
                "time that is not causal, or that has a stride"
            )

    def _stream_of(self, rows: Array) -> Array:
        streams = self.streams(rows)
        stream: Array = streams.max(axis=1)
        if ((streams != stream[:, None]) & (streams != NO_STREAM)).any():
            raise Misfit("mixes the rows of a batch")
        return stream

    def _label(self, rows: int, width: int) -> Array:
        check_size(rows * width)
        self.hold(rows * width * _BYTES_PER_VALUE)
        self.size += rows * width
        return _FIRST_LABEL + np.arange(self.size - rows * width, self.size).reshape(rows, width)

    def _record(self, call: Call, times: Array, streams: Array) -> None:
        tensors = {id(each): each.values.nbytes for each in call.layer.tensors.values()} if call.layer else {}
        self.hold(call.reads.nbytes + sum(size for key, size in tensors.items() if key not in self._counted))
        self._counted.update(tensors)
        if self.size > self._notes.shape[1]:
            self._notes = np.pad(self._notes, ((0, 0), (0, self.size)))
        self._notes[:, self.size - call.gives.size : self.size] = np.repeat([times, streams], call.gives.shape[1], 1)
        self.calls.append(call)
