"""Small frames of simple streams, merged: their input is checked, and their output converted, for all at once."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from qlstm.api.ports import ReplyForm
from qlstm.api.stream.clipping import clipped_counts
from qlstm.api.stream.conversation import Fields, Reply
from qlstm.errors import InvalidInput, QlstmError
from qlstm.sessions.inputs import encode_values, is_ready
from qlstm.sessions.messages import Operation, Outcome, Rows, Status

if TYPE_CHECKING:
    from qlstm.api.stream.simple import Simple

_CHUNK, _REPEATED = Operation.CHUNK.value, Status.REPEATED.value
_MOST_VALUES = 1 << 20  # Of an output that is converted whole. A larger one is mostly padding.


@dataclass(slots=True)
class Layout:
    """What follows from a frame's input type and the output that it asks for."""

    dtype: np.dtype[Any]
    form: ReplyForm
    decoding: tuple[bool, str] | None  # The same for rows whose outputs are decoded alike. None if they are named.
    step_bytes: int  # Of output
    most_steps: int  # In a frame that is merged
    chunk_unit: int  # A chunk's length is a multiple of it
    may_clip: bool


@dataclass(slots=True)
class Row:
    """A frame on its way through the Gatherer."""

    stream: "Simple"
    reply: Reply
    operation: int
    position: int
    data: bytes = b""  # As it was sent
    layout: Layout | None = None
    one_axis: bool = False  # Its output is [O], not [T,O]
    error: QlstmError | None = None  # Of its input


def encode(rows: Rows, tickets: list[Row]) -> None:
    """Turns the values as they were sent into what the sessions take. A row with bad values gets its error."""
    model = rows.model.model
    if not rows.values.size or is_ready(model, rows.values):
        return
    try:
        rows.values = encode_values(rows.values, model)
        return
    except InvalidInput:
        values, rows.faults = rows.values.copy(), np.zeros(len(tickets), np.uint8)
    for index, part in enumerate(np.split(values, np.cumsum(rows.lengths[:-1]))):
        try:
            encode_values(part, model)
        except InvalidInput as error:
            part[:], tickets[index].error = 0, error.with_traceback(None)
            rows.faults[index] = Status.NOT_FINITE if error.code == "not_finite" else Status.OUT_OF_RANGE
    rows.values = encode_values(values, model)


def answer(outcome: Outcome, tickets: list[Row]) -> None:
    """Completes the rows' replies. The usual ones are made here, as `Simple.answer` would make them."""
    _, most_steps, width = outcome.output.shape
    is_small, clipped = outcome.output.size <= _MOST_VALUES, _count_clipped(outcome, tickets)
    decoded: dict[object, tuple[str, bytes]] = {}
    durable_steps = np.minimum(outcome.durable_step, outcome.step)
    columns = (each.tolist() for each in (outcome.status, outcome.step, outcome.offset, durable_steps, outcome.counts))
    for index, (row, status, step, offset, durable_step, count) in enumerate(zip(tickets, *columns, strict=True)):
        layout, fields = row.layout, {"step": step, "durable_step": durable_step}
        result: Fields | QlstmError = fields
        if status > _REPEATED or layout is None or layout.decoding is None or not is_small:
            result = row.stream.answer(row, outcome, index)
        else:
            if row.operation == _CHUNK:
                fields["offset"] = offset
            if count:
                if layout.decoding not in decoded:
                    output = layout.form.decode(outcome.output)
                    decoded[layout.decoding] = output.dtype.name, output.tobytes()
                dtype, data = decoded[layout.decoding]
                start, shape = index * most_steps * layout.step_bytes, (width,) if row.one_axis else (count, width)
                fields["output"] = {
                    "dtype": dtype,
                    "shape": shape,
                    "data": data[start : start + count * layout.step_bytes],
                }
        if clipped[index] and isinstance(result, dict):
            row.stream.note_clipped(result, clipped[index])
        row.stream.connection.complete(row.reply, result)


def _count_clipped(outcome: Outcome, tickets: list[Row]) -> list[int]:
    """For each row, on the device and on the host. All rows of an outcome have one model and one type."""
    by_size, clipped = defaultdict(list), outcome.clipped_by_row()
    for index, row in enumerate(tickets):
        if row.layout is not None and row.layout.may_clip:
            by_size[len(row.data), row.layout.dtype].append(index)
    for (_, dtype), indices in by_size.items():
        values = np.frombuffer(b"".join([tickets[each].data for each in indices]), dtype).reshape(len(indices), -1)
        counts = clipped_counts(values, tickets[0].stream.model, outcome.status[indices])
        for index, count in zip(indices, counts.tolist(), strict=True):
            clipped[index] += count
    return clipped
