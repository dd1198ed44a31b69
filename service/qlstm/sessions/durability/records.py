"""A session as the bytes that the store keeps: a header, its model's name, state, last output and buffered values.

The record holds that output if it is of one step, or if it is short and the record is a checkpoint's. Any other output
is the record's `answer`, which the store keeps apart and may drop.
Format 1 had no token, and kept every output inline; it is upgraded as it is read.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.durability.copies import Copies, Ragged, as_bytes
from qlstm.sessions.errors import EndedOnOtherVersion
from qlstm.sessions.messages import UNNUMBERED
from qlstm.sessions.store.interface import NO_VERSION, PART_BYTES, Record, Write
from qlstm.sessions.table import PARKED, UNRECORDED_TOKEN, Change, SessionTable, Slots

FORMAT = 2
HEADER = np.dtype(
    [
        ("format", "u1"),
        ("steps_lost", "u1"),  # Steps that this record lacks may have been answered.
        ("operation", "u1"),
        ("name_bytes", "<u2"),
        ("buffered", "<u4"),
        ("answer_steps", "<u4"),
        ("ttl", "<u4"),
        ("last_use", "<f8"),
        ("step", "<i8"),
        ("named_step", "<i8"),
        ("fingerprint", "<u8"),
        ("token", "<i8"),
    ]
)
_FORMAT_1_HEADER_BYTES = HEADER.itemsize - 8
_SIZES = struct.Struct("<3xHII")  # name_bytes, buffered and answer_steps, in every format
# The session table has these too.
COLUMNS = tuple(name for name in HEADER.names or () if name not in ("format", "name_bytes"))
ENDING_SECONDS = 600  # How long the answer that ended a sequence is kept for a repeat
# A stream's steps reach the store late, and the store must not expire their session meanwhile.
_STREAM_GRACE_SECONDS = 60
# A checkpoint keeps answers up to this size in the record. Storing them apart would cost more than all the rest.
_INLINE_BYTES = 4096


class Unreadable(ValueError):
    """A record that is not what its own header and its model say."""


class Ending(NamedTuple):
    request: tuple[int, int, int]  # Its operation, named step and fingerprint
    output: NDArray[Any] | None  # [T,O], unless the store has dropped it
    step: int
    token: int


def states_of(changes: Sequence[Change]) -> list[NDArray[np.uint8]]:
    """The states that changes of one model will leave. Each read waits for the device, so they share one."""
    states = _states(changes[0].model, np.concatenate([change.rows for change in changes]))
    stops = accumulate(len(change.rows) for change in changes)
    return [states[stop - len(change.rows) : stop] for change, stop in zip(changes, stops, strict=True)]


def of_change(table: SessionTable, change: Change, states: NDArray[np.uint8], now: float, held: bool) -> Copies:
    """The sessions as a change will leave them. `held` says that a stream is taking them."""
    slots, model, output = change.slots, change.model, change.output
    headers = _headers_of(table, change)
    headers["last_use"] = now
    headers["ttl"] = (change.ttl or table.default_ttl) if change.opens else table.ttl[slots]
    headers["steps_lost"] = held or (table.holds.count[slots] > 0) | change.steps_lost
    inline, answers = None, None
    if output is not None and output.shape[1] == 1:
        headers["answer_steps"], inline = 1, Ragged(as_bytes(output), np.full(len(slots), model.output_bytes))
    elif output is not None and table.keeps_answer(change):
        numbered = headers["named_step"] != UNNUMBERED
        headers["answer_steps"] = output.shape[1] * numbered
        answers = [_view(each) if kept else b"" for each, kept in zip(output, numbered.tolist(), strict=True)]
    return _copies(table, model, slots, headers, states, inline, change.tails, answers)


def long_answers(table: SessionTable, change: Change) -> list[memoryview]:
    """The answers of a change that the store should write ahead."""
    output = change.output
    if output is None or output.shape[1] == 1 or output[:1].nbytes <= PART_BYTES or not table.keeps_answer(change):
        return []
    return [_view(each) for each in output]


def of_sessions(
    table: SessionTable, model: ServedModel, slots: Slots, steps_lost: NDArray[np.bool_] | bool, *, inline: bool = False
) -> Copies:
    """The sessions as they are now, resident or parked. With `inline`, short answers are part of the records."""
    headers, rows = _headers_now(table, slots, steps_lost), table.row[slots]
    steps, is_parked = headers["answer_steps"].astype(np.int64), rows == PARKED
    apart = (steps > 1) & (is_parked | (steps * model.output_bytes > (_INLINE_BYTES if inline else 0)))
    answers: list[bytes | memoryview] = [b""] * len(slots) if apart.any() else []
    for index in np.flatnonzero(apart).tolist():
        if (answer := table.answers.of(slots.item(index), model.model.output.dtype)) is not None:
            answers[index] = _view(answer)
    rows[is_parked], buffered = FRESH_ROW, headers["buffered"] * ~is_parked
    outputs = _outputs(table, model, slots, steps * ~(apart | is_parked))
    tails = model.tails.read(slots * (buffered > 0), int(buffered.max())) if buffered.any() else None
    copies = _copies(table, model, slots, headers, _states(model, rows), outputs, tails, answers)
    if is_parked.any():
        records = zip(map(table.parked.get, slots.tolist()), headers["steps_lost"].tolist(), strict=True)
        copies.parked = [record and bytes([FORMAT, lost]) + record[2:] for record, lost in records]
    return copies


def of_ending(table: SessionTable, change: Change, now: float) -> list[Write]:
    """What stays of a sequence whose last request may be repeated: that request's answer."""
    assert change.output is not None
    headers, version = _headers_of(table, change), change.model.version.encode()
    headers["format"], headers["name_bytes"], headers["answer_steps"] = FORMAT, len(version), change.output.shape[1]
    data, slot = headers.tobytes() + version, change.slots.item()
    answer = _view(change.output)
    return [Write(table.name[slot], table.epoch.item(slot), NO_VERSION, now + ENDING_SECONDS, data, answer)]


def of_expiry(table: SessionTable, change: Change) -> list[Write]:
    """Records with an expiry time in the past, so that the store treats these sessions as expired."""
    return [Write(name, epoch, change.model.version, 0.0, b"") for name, epoch in table.epochs(change.slots)]


def label(data: bytes) -> str:
    """The name of a session's model, or the model version of an ending. Raises Unreadable."""
    start = _header_bytes(data)
    end = start + _SIZES.unpack_from(data)[0]
    if not start < end <= len(data):
        raise Unreadable("its name is missing")
    try:
        return data[start:end].decode()
    except UnicodeDecodeError:
        raise Unreadable("its name is no text") from None


def token_in(record: Record | None) -> int | None:
    """The session's token, or None if there is no record or it cannot be read."""
    try:
        if record is not None and label(record.data):
            return int(headers_in([record.data])["token"][0])
    except Unreadable:
        pass
    return None


def headers_in(data: Sequence[bytes]) -> NDArray[Any]:
    """The headers of records. Check each record with `label` first."""
    return np.frombuffer(b"".join(map(_header, data)), HEADER)


def read_session(record: Record, model: ServedModel) -> Record:
    """A session's record in today's format, and checked so that `restore` cannot fail on it. Raises Unreadable."""
    data, answer, start = record.data, record.answer, _header_bytes(record.data)
    name_bytes, buffered, steps = _SIZES.unpack_from(data)
    state_end = start + name_bytes + model.model.state_bytes
    tail_bytes = buffered * model.tails.dtype.itemsize
    is_inline = steps == 1 or data[0] == 1 or len(data) > state_end + tail_bytes
    output_end = state_end + (steps * model.output_bytes if is_inline else 0)
    if buffered >= model.tails.size or len(data) != output_end + tail_bytes:
        raise Unreadable("its size does not fit its model")
    if is_inline and steps > 1:
        data, answer = data[:state_end] + data[output_end:], data[state_end:output_end]
    if data[0] == 1:
        data = _header(data) + data[start:]
    is_whole = steps > 1 and len(answer) == steps * model.output_bytes
    return Record(record.version, record.expires_at, data, answer if is_whole else b"")


def ending(record: Record, model: ServedModel) -> Ending:
    if (version := label(record.data)) != model.version:
        raise EndedOnOtherVersion(version)
    header = headers_in([record.data])[0]
    answer = record.data[_FORMAT_1_HEADER_BYTES + len(version) :] if record.data[0] == 1 else record.answer
    output = answer_of(answer, model)[0] if len(answer) == int(header["answer_steps"]) * model.output_bytes else None
    request = (int(header["operation"]), int(header["named_step"]), int(header["fingerprint"]))
    return Ending(request, output, int(header["step"]), int(header["token"]))


def answer_of(answer: bytes, model: ServedModel) -> NDArray[Any]:
    return np.frombuffer(answer, model.model.output.dtype).reshape(1, -1, model.model.output.size)


def restore(table: SessionTable, model: ServedModel, slots: Slots, rows: NDArray[np.int32]) -> None:
    """Puts the records of parked sessions into `rows`, and their outputs and buffered values where they belong."""
    data = [table.parked[slot] for slot in slots.tolist()]
    start = HEADER.itemsize + len(model.name.encode())
    end = start + model.model.state_bytes
    states = np.frombuffer(b"".join(each[start:end] for each in data), np.uint8)
    model.pool.write(rows, states.reshape(len(data), end - start))
    headers = headers_in(data)
    output, tails = model.model.output, model.tails
    counts = zip(headers["answer_steps"].tolist(), headers["buffered"].tolist(), strict=True)
    for index, (steps, buffered) in enumerate(counts):
        if steps == 1:
            model.last_output.write(rows[index : index + 1], np.frombuffer(data[index], output.dtype, output.size, end))
        if buffered:
            values = np.frombuffer(data[index][-buffered * tails.dtype.itemsize :], tails.dtype)
            tails.write(slots[index : index + 1], values[None])


def _header_bytes(data: bytes) -> int:
    size = {b"\1": _FORMAT_1_HEADER_BYTES, b"\2": HEADER.itemsize}.get(data[:1])
    if size is None or len(data) < size:
        raise Unreadable(f"it has no header of format 1 to {FORMAT}")
    return size


def _header(data: bytes) -> bytes:
    if data[0] == FORMAT:
        return data[: HEADER.itemsize]
    return bytes([FORMAT]) + data[1:_FORMAT_1_HEADER_BYTES] + UNRECORDED_TOKEN.to_bytes(8, "little")


def _headers_of(table: SessionTable, change: Change) -> NDArray[Any]:
    headers = np.zeros(len(change.slots), HEADER)
    headers["operation"], headers["step"], headers["buffered"] = change.operation, change.steps, change.buffered
    headers["named_step"], headers["fingerprint"] = change.named_step, change.fingerprint
    headers["token"] = change.tokens if change.opens else table.token[change.slots]
    return headers


def _headers_now(table: SessionTable, slots: Slots, steps_lost: NDArray[np.bool_] | bool) -> NDArray[Any]:
    headers = np.zeros(len(slots), HEADER)
    for name in COLUMNS:
        headers[name] = getattr(table, name)[slots]
    headers["steps_lost"] = steps_lost
    headers["answer_steps"][headers["named_step"] == UNNUMBERED] = 0  # Nobody can ask for it again.
    return headers


def _states(model: ServedModel, rows: NDArray[np.int32]) -> NDArray[np.uint8]:
    if rows.any():
        return model.pool.read(rows)
    return np.broadcast_to(model.model.fresh_state(), (len(rows), model.model.state_bytes))


def _outputs(table: SessionTable, model: ServedModel, slots: Slots, steps: NDArray[np.int64]) -> Ragged | None:
    """The last `steps` outputs of each session, where they are still kept."""
    counts, last, port = np.flatnonzero(np.bincount(steps)).tolist(), model.last_output, model.model.output
    if not any(counts):
        return None
    if counts == [1]:
        return Ragged(as_bytes(last.read(table.row[slots])), steps * model.output_bytes)
    outputs, sizes = np.zeros((len(slots), counts[-1], port.size), port.dtype), steps * model.output_bytes
    single, several = np.flatnonzero(steps == 1), np.flatnonzero(steps > 1)
    outputs[single, 0] = last.read(table.row[slots[single]])
    sizes[several[~table.answers.recall(slots[several], outputs, several)]] = 0
    return Ragged(as_bytes(outputs), sizes)


def _copies(
    table: SessionTable,
    model: ServedModel,
    slots: Slots,
    headers: NDArray[Any],
    states: NDArray[np.uint8],
    outputs: Ragged | None,
    tails: NDArray[Any] | None,
    answers: Sequence[bytes | memoryview] | None,
) -> Copies:
    """Each row of `tails` ends in its session's buffered values."""
    name, buffered = model.name.encode(), None
    headers["format"], headers["name_bytes"] = FORMAT, len(name)
    if tails is not None and (most := int(headers["buffered"].max())):
        tails = model.tails.widened(tails[:, -most:])
        buffered = Ragged(as_bytes(tails), headers["buffered"].astype(np.int64) * tails.itemsize)
    expires_at = headers["last_use"] + headers["ttl"] + headers["steps_lost"] * _STREAM_GRACE_SECONDS
    keys, epochs = table.name[slots].tolist(), table.epoch[slots]
    return Copies(name, model.version, keys, epochs, expires_at, as_bytes(headers), states, outputs, buffered, answers)


def _view(output: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(output).reshape(-1).view(np.uint8).data
