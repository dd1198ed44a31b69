"""A session as the bytes that the store keeps: a header, its model's name, state, last answer and buffered values."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import QlstmError
from qlstm.sessions.catalog import ServedModel
from qlstm.sessions.errors import EndedOnOtherVersion
from qlstm.sessions.store.interface import NO_VERSION
from qlstm.sessions.table import PARKED, UNNUMBERED, Change, SessionTable, Slots

FORMAT = 1
HEADER = np.dtype(
    [
        ("format", "u1"),
        ("unsure", "u1"),  # Steps may have been answered that this record lacks
        ("operation", "u1"),
        ("name_bytes", "<u2"),
        ("buffered", "<u4"),
        ("answer_steps", "<u4"),
        ("ttl", "<u4"),
        ("last_use", "<f8"),
        ("step", "<i8"),
        ("named_step", "<i8"),
        ("fingerprint", "<u8"),
    ]
)
# The fields that are also columns of the table
COLUMNS = ("unsure", "operation", "buffered", "answer_steps", "ttl", "last_use", "step", "named_step", "fingerprint")
ENDING_SECONDS = 600  # How long the answer that ended a sequence is kept for a repeat
# A stream's steps reach the store late, and the store must not expire their session meanwhile.
_STREAM_GRACE_SECONDS = 60

Writes = list[Any]  # Plain tuples with the fields of store.Write, which cost less to make


class Ending(NamedTuple):
    request: tuple[int, int, int]  # Its operation, named step and fingerprint
    output: NDArray[Any]  # [T,O]
    step: int


def of_change(table: SessionTable, change: Change, now: float, held: bool) -> Writes:
    """The sessions as a change will leave them. `held` says that a stream is taking them."""
    slots, model = change.slots, change.model
    headers = _headers_of(change)
    headers["last_use"] = now
    headers["ttl"] = (change.ttl or table.default_ttl) if change.opens else table.ttl[slots]
    headers["unsure"] = held or table.held[slots] > 0
    answers = change.output
    if answers is not None and answers.shape[1] > 1 and not table.keeps_answer(change):
        answers = None
    if answers is not None:
        headers["answer_steps"] = answers.shape[1]
    data = _join(model, headers, change.rows, answers)
    if change.tails is not None:
        _add_tails(data, headers, change.tails, np.arange(len(slots)))
    return _writes(table, model, slots, headers, data)


def of_sessions(table: SessionTable, model: ServedModel, slots: Slots, unsure: NDArray[np.bool_] | bool) -> Writes:
    """The sessions as they are now, resident or parked."""
    headers = np.zeros(len(slots), HEADER)
    for name in COLUMNS:
        headers[name] = getattr(table, name)[slots]
    headers["unsure"] = unsure
    rows = table.row[slots]
    parked = rows == PARKED
    if not parked.any():
        return _writes(table, model, slots, headers, _resident(table, model, slots, headers))
    resident = iter(_resident(table, model, slots[~parked], headers[~parked]))
    data = [
        bytes([FORMAT, flag]) + table.parked[slot][2:] if slot in table.parked else next(resident)
        for slot, flag in zip(slots.tolist(), headers["unsure"].tolist(), strict=True)
    ]
    return _writes(table, model, slots, headers, data)


def of_ending(table: SessionTable, change: Change, now: float) -> Writes:
    """What stays of a sequence whose last request may be repeated: that request's answer."""
    assert change.output is not None
    headers, version = _headers_of(change), change.model.version.encode()
    headers["format"], headers["name_bytes"], headers["answer_steps"] = FORMAT, len(version), change.output.shape[1]
    data, slot = headers.tobytes() + version + change.output.tobytes(), change.slots.item()
    return [(table.name[slot], table.epoch.item(slot), NO_VERSION, now + ENDING_SECONDS, data)]


def ending(data: bytes, model: ServedModel) -> Ending:
    if label(data) != model.version:
        raise EndedOnOtherVersion(label(data))
    header = headers_in([data])[0]
    output = np.frombuffer(data, model.last_output.dtype, offset=HEADER.itemsize + len(model.version))
    request = (int(header["operation"]), int(header["named_step"]), int(header["fingerprint"]))
    return Ending(request, output.reshape(header["answer_steps"], -1), int(header["step"]))


def label(data: bytes) -> str:
    """The name of a session's model, or the model version of an ending."""
    if len(data) < HEADER.itemsize or data[0] != FORMAT:
        message = f"the store holds this session in a format that this server cannot read; expected format {FORMAT}"
        raise QlstmError(message, code="unreadable_session")
    return data[HEADER.itemsize : HEADER.itemsize + int.from_bytes(data[3:5], "little")].decode()


def headers_in(data: Sequence[bytes]) -> NDArray[Any]:
    return np.frombuffer(b"".join(each[: HEADER.itemsize] for each in data), HEADER)


def restore(table: SessionTable, model: ServedModel, slots: Slots, rows: NDArray[np.int32]) -> None:
    """Puts the records of parked sessions into `rows`, and their answers and buffered values where they belong."""
    data = [table.parked[slot] for slot in slots.tolist()]
    start = HEADER.itemsize + len(model.name.encode())
    end = start + model.model.state_bytes
    states = np.frombuffer(b"".join(each[start:end] for each in data), np.uint8)
    model.pool.write(rows, states.reshape(len(data), end - start))
    outputs, tails = model.last_output, model.tails
    counts = zip(table.answer_steps[slots].tolist(), table.buffered[slots].tolist(), strict=True)
    for index, (steps, buffered) in enumerate(counts):
        if steps:
            answer = np.frombuffer(data[index], outputs.dtype, steps * outputs.shape[1], end)
            if steps == 1:
                outputs[rows[index]] = answer
            else:
                table.answers.keep(slots[index : index + 1], answer.reshape(1, steps, -1))
        if buffered:
            tails[slots[index], -buffered:] = np.frombuffer(data[index][-buffered * tails.itemsize :], tails.dtype)


def _headers_of(change: Change) -> NDArray[Any]:
    headers = np.zeros(len(change.slots), HEADER)
    headers["operation"], headers["step"], headers["buffered"] = change.operation, change.steps, change.buffered
    headers["named_step"], headers["fingerprint"] = change.named_step, change.fingerprint
    return headers


def _resident(table: SessionTable, model: ServedModel, slots: Slots, headers: NDArray[Any]) -> list[bytes]:
    rows, steps = table.row[slots], headers["answer_steps"]
    steps[headers["named_step"] == UNNUMBERED] = 0
    if (steps == 1).all():
        data = _join(model, headers, rows, model.last_output[rows])
    else:
        answers = {index: model.last_output[rows[index]].tobytes() for index in np.flatnonzero(steps == 1).tolist()}
        for index in np.flatnonzero(steps > 1).tolist():
            if (answer := table.answers.of(slots.item(index))) is None:
                steps[index] = 0
            else:
                answers[index] = answer.tobytes()
        data = _join(model, headers, rows, None)
        for index, answer_bytes in answers.items():
            data[index] += answer_bytes
    _add_tails(data, headers, model.tails, slots)
    return data


def _join(
    model: ServedModel, headers: NDArray[Any], rows: NDArray[np.int32], answers: NDArray[Any] | None
) -> list[bytes]:
    count, name = len(rows), np.frombuffer(model.name.encode(), np.uint8)
    if not count:
        return []
    headers["format"], headers["name_bytes"] = FORMAT, len(name)
    start = HEADER.itemsize + len(name)
    end = start + model.model.state_bytes
    block = np.empty((count, end + (0 if answers is None else answers[0].nbytes)), np.uint8)
    block[:, : HEADER.itemsize] = headers.view(np.uint8).reshape(count, -1)
    block[:, HEADER.itemsize : start] = name
    block[:, start:end] = model.pool.read(rows) if rows.any() else model.model.fresh_state()
    if answers is not None:
        block[:, end:] = np.ascontiguousarray(answers).reshape(count, -1).view(np.uint8)
    data: list[bytes] = block.view(f"V{block.shape[1]}")[:, 0].tolist()
    return data


def _add_tails(data: list[bytes], headers: NDArray[Any], tails: NDArray[Any], places: Slots) -> None:
    chosen = np.flatnonzero(headers["buffered"])
    counts = headers["buffered"][chosen].tolist()
    for index, place, count in zip(chosen.tolist(), places[chosen].tolist(), counts, strict=True):
        data[index] += tails[place, -count:].tobytes()


def _writes(table: SessionTable, model: ServedModel, slots: Slots, headers: NDArray[Any], data: list[bytes]) -> Writes:
    expires_at = headers["last_use"] + headers["ttl"] + headers["unsure"] * _STREAM_GRACE_SECONDS
    names, epochs = table.name[slots].tolist(), table.epoch[slots].tolist()
    return list(zip(names, epochs, repeat(model.version), expires_at.tolist(), data))
