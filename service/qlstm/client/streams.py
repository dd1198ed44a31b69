"""Plans for the two uses of `/v1/stream`. docs/stream.md is the protocol."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qlstm import wire
from qlstm.client.audio import Converter, Packet, check_model
from qlstm.client.calls import Array, Fields, Input, Output, as_audio, as_tensor, as_tensors, new_id, type_name
from qlstm.client.encodings import AudioFormat, is_raw
from qlstm.client.errors import AT_CAPACITY, Conflict, Overloaded, Unavailable, UnknownSession, error_from, steps_lost
from qlstm.client.plans import Attempts, Plan, Settings
from qlstm.client.positions import NO_HANDLE
from qlstm.client.replay import Frame, Link, Result, StreamCore
from qlstm.errors import InvalidInput, QlstmError

# A stream follows its sessions to another version only if these fields of the greeting stay as they are.
_FORM = ("inputs", "outputs", "sample_rate", "lag")


class Status(IntEnum):
    """What became of one row of a packed frame."""

    OK = 0
    REPEATED = 1
    UNKNOWN_SESSION = 2
    STEP_MISMATCH = 3
    ANSWER_DROPPED = 4
    NOT_FINITE = 5
    DUPLICATE = 6
    OUT_OF_RANGE = 7
    PARTIAL_STEP = 8
    MODEL_MISMATCH = 9
    TOO_MANY_SESSIONS = 10
    INVALID_ID = 11
    STEPS_LOST = 12
    UNACKNOWLEDGED = 13
    SESSION_EXPIRED = 14
    DAMAGED_SESSION = 15


@dataclass(frozen=True)
class Rows:
    """The reply to a packed frame, row for row."""

    handles: Array
    status: Array
    steps: Array
    output: Array | None = None
    counts: Array | None = None  # After a chunk: how many of each row's outputs are real
    _ports: wire.Ports = field(default=(), repr=False)
    clipped: Array | None = None  # After a step or chunk: each row's values beyond the model's calibrated range
    versions: list[str | None] | None = None  # After an open: the version that each row's session runs

    @property
    def outputs(self) -> dict[str, Array] | None:
        """`output` by port name."""
        return None if self.output is None else wire.split_ports(self.output, self._ports)

    @property
    def ok(self) -> Array:
        applied: Array = self.status <= Status.REPEATED
        return applied

    def check(self) -> "Rows":
        """Raises the error of the first refused row, if there is one."""
        if len(refused := np.flatnonzero(~self.ok)):
            row = refused[0]
            code = next((status.name.lower() for status in Status if status == self.status[row]), "refused")
            message = f"{len(refused)} of {len(self.status)} rows were refused; the first is row {row}, for {code}"
            raise error_from(None, {"error": message, "code": code, "step": int(self.steps[row])})
        return self


class _Numbering(StreamCore[Result]):
    def __init__(self, settings: Settings, output_dtype: DTypeLike | None) -> None:
        super().__init__(settings)
        self._output_dtype = type_name(output_dtype)
        self._has_sent_codes = False  # Codes mean other values to another version.

    @property
    def lag(self) -> int:
        """The samples by which audio or token output is behind the input."""
        return int(self._greeting.get("lag", 0))

    def _check_follows(self, before: Fields) -> None:
        """Raises unless the version in the latest greeting takes the frames that were made for the one before."""
        now = self._greeting
        differs = self._has_sent_codes or any(now.get(name) != before.get(name) for name in _FORM)
        if now["version"] != before["version"] and differs:
            self._greeting = before
            message = f"this stream's sessions have left version {before['version']}, and version {now['version']}"
            remedy = "takes other codes or ports, or has another rate or lag; open them on a new stream"
            raise error_from(None, {"error": f"{message} {remedy}", "code": "version_mismatch"})

    def _input_fields(self, op: str, values: Input | None) -> Fields:
        """Ports are joined and sliced here, so a frame that is replayed has one tensor, and no output comes twice."""
        if values is None:
            return {}
        greeting = self._greeting
        if not isinstance(values, Mapping):
            fields: Fields = {"input": as_tensor(values)}
        elif op == "chunk":
            fields = {"input": wire.only_port(as_tensors(values), greeting["inputs"])}
        else:
            fields = {"input": wire.join_ports(as_tensors(values), greeting["inputs"], bool(greeting["sample_rate"]))}
        self._has_sent_codes |= fields["input"].itemsize == 1
        if len(greeting.get("outputs", ())) > 1:
            fields["by_name"] = False
        if self._output_dtype:
            fields["output_dtype"] = self._output_dtype
        return fields

    def _number(self, op: str, offsets: Array, values: int) -> tuple[Array, Array]:
        """The step or offset that each row names, and the offset that it will reach."""
        if op == "chunk":
            return offsets, offsets + values
        size = self._input_size
        # Both round up, so that a step never lands where a refused frame before it should have.
        steps = -(-offsets // size) if op == "step" and self._busy else offsets // size
        return steps, (steps + max(1, -(-values // size))) * size


class SimpleCore(_Numbering[Output]):
    id: str
    _handle: Array

    def __init__(self, settings: Settings, output_dtype: DTypeLike | None, audio_format: AudioFormat) -> None:
        super().__init__(settings, output_dtype)
        self._format = audio_format
        self._converter: Converter | None = None

    @property
    def lag(self) -> int:
        """The samples, at the caller's rate, by which audio or token output is behind the input."""
        return self._audio().lag if self._converts("chunk") else super().lag

    @property
    def offset(self) -> int:
        """The input values sent so far, which is where the next frame starts."""
        return int(self._positions.offsets(self._handle)[0])

    @property
    def next_step(self) -> int:
        return self.offset // self._input_size

    def _attach(
        self, model: str, session_id: str | None, version: str | None, ttl: int | None, accept_lost: bool
    ) -> Plan[None]:
        self.id = new_id() if session_id is None else session_id
        self._first = {"model": model, "version": version, "ttl": ttl}
        self._accept_lost = accept_lost or session_id is None
        return self._connect()

    def _begin(self, link: Link) -> Plan[None]:
        remote = np.array([0])
        if before := self._greeting:
            token = self._positions.tokens(self._handle).item()
            named = {"token": token, "version": self._first["version"]} if token else {"version": self.version}
            if self._names_offsets:
                named["offset"] = self._positions.confirmed(self._handle).item()
            greeting = yield from self._greet(link, op="attach", id=self.id, resume=True, **named)
            self._check_follows(before)
            self._positions.resume(self._handle, remote, np.array([greeting["offset"]]))
            return
        greeting = yield from self._greet(link, op="attach", id=self.id, **self._first)
        if greeting["steps_lost"] and not (self._accept_lost or (self._loss and not greeting["offset"])):
            raise steps_lost(self.id, greeting["step"])
        offsets, tokens = np.array([greeting["offset"]]), np.array([greeting.get("token", 0)])
        self._handle = self._positions.add([self.id], remote, offsets, tokens)

    def _explain(self, frame: Frame[Any], refusal: Fields) -> QlstmError:
        if refusal["code"] == "step_mismatch" and refusal["offset"] < self._positions.confirmed(self._handle)[0]:
            return steps_lost(self.id, refusal["step"])
        return error_from(None, refusal)

    def _converts(self, op: str) -> bool:
        """Whether arrays go through the converter. Whole steps that the model takes as they are do not."""
        if not self._format.stated or not check_model(self._format, self._greeting):
            return False
        return op == "chunk" or not self._audio().native

    def _audio(self) -> Converter:
        if self._converter is None:
            self._converter = Converter(self._format, self._greeting, self._output_dtype)
        return self._converter

    def _change(self, op: str, values: Input) -> Frame[Output]:
        if is_raw(values) or self._converts(op):
            return self._packet_frame(self._audio().take(as_audio(values)))
        fields, by_name = self._input_fields(op, values), isinstance(values, Mapping)
        # No output still has the type that others will have, so that joining them does not widen codes.
        dtype = self._output_dtype or (fields["input"].dtype if fields["input"].itemsize == 1 else np.float32)
        if self._greeting.get("gives_tokens"):
            dtype = np.int32

        def answer(output: Array | None) -> Output:
            if output is None:
                output = np.empty((0, self._greeting["output_size"]), dtype)
            return wire.split_ports(output, self._greeting["outputs"]) if by_name else output

        if op == "chunk" and not fields["input"].size:  # A chunk cannot be empty, but every send has its reply.
            return self._frame(lambda _: answer(None), op="sync")
        if op == "chunk" and fields["input"].shape[1:] == (1,):  # Sound cards give mono as [frames, 1].
            fields["input"] = fields["input"].ravel()
        return self._numbered(op, fields, answer)

    def _flush(self) -> Frame[Output]:
        return self._packet_frame(self._audio().end(self.offset % self._input_size))

    def _reset(self) -> Frame[Output]:
        if (converter := self._converter) is None:
            return self._numbered("reset", {}, lambda _: None)
        frame = self._numbered("reset", {}, lambda _: converter.restart_output())
        frame.undo = partial(converter.take_back, converter.restart_input())
        return frame

    def _packet_frame(self, packet: Packet) -> Frame[Output]:
        converter = self._audio()
        if not len(packet.samples):  # A chunk cannot be empty, but every send has its reply, in order.
            return self._frame(lambda _: converter.give(packet, None), op="sync")
        fields = {"input": packet.samples} | ({"by_name": False} if len(self._greeting["outputs"]) > 1 else {})
        try:
            frame = self._numbered("chunk", fields, partial(converter.give, packet))
        except QlstmError:
            converter.take_back(packet)
            raise
        frame.undo = partial(converter.take_back, packet)
        return frame

    def _numbered(self, op: str, fields: Fields, answer: Callable[[Array | None], Output]) -> Frame[Output]:
        row = self._positions.look_up(self._handle)
        named, ends = self._number(op, row.offsets, np.size(fields.get("input", ())))
        fields["offset" if op == "chunk" else "step"] = int(named[0])

        def read(reply: Fields) -> Output:
            frame.reached = np.array([reply.get("offset", reply["step"] * self._input_size)])
            self._positions.settle(row, np.array([True]), frame.reached)
            self.clipped += reply.get("clipped", 0)
            return answer(None if reply.get("output") is None else _array(reply, "output"))

        frame = self._frame(read, row, op=op, **fields)
        self._positions.expect(row, ends)
        return frame

    def _delete_sessions(self) -> Plan[None]:
        with suppress(UnknownSession):
            yield from self._ask(self._frame(dict, op="close", barrier=True))


class PackedCore(_Numbering[Rows]):
    def __init__(self, settings: Settings, output_dtype: DTypeLike | None) -> None:
        super().__init__(settings, output_dtype)
        # The handles found so on resuming. The server gave them none of its own, so it calls them unknown.
        self._unresumed = dict.fromkeys(
            (Status.SESSION_EXPIRED, Status.DAMAGED_SESSION, Status.MODEL_MISMATCH), np.empty(0, np.int64)
        )

    @property
    def max_rows(self) -> int:
        return int(self._greeting["max_rows"])

    def _hello(self, model: str, version: str | None, sample_rate: int | None) -> Plan[None]:
        self._greeting_asked: Fields = {"model": model, "version": version}
        if sample_rate is not None:
            self._greeting_asked["sample_rate"] = sample_rate
        self._takes_any_version = version is None
        return self._connect()

    def _begin(self, link: Link) -> Plan[None]:
        before = self._greeting
        try:
            greeting = yield from self._greet(link, op="hello", **self._greeting_asked)
        except Conflict as error:
            if not self._takes_any_version:
                raise
            # A replaced version is kept only for its sessions, so go on with the current one.
            self._greeting_asked["version"] = None
            raise Unavailable(str(error), code=error.code) from None
        if before and self._needs_its_version():
            self._check_follows(before)
        self._greeting_asked["version"] = greeting["version"]
        live, replies = self._positions.live, []
        for start in range(0, len(live), self.max_rows):
            part = live[start : start + self.max_rows]
            named = {"tokens": tokens} if (tokens := self._positions.tokens(part)).any() else {}
            if self._names_offsets:
                named["offsets"] = self._positions.confirmed(part)
            reply = yield from self._exchange(link, op="open", ids=self._positions.ids(part), resume=True, **named)
            if (_array(reply, "status") == Status.TOO_MANY_SESSIONS).any():
                raise error_from(503, {"error": "the server has no room to resume", "code": "too_many_sessions"})
            replies.append((part, reply))
        if self._turn_to([version for _, reply in replies for version in self._versions(reply)]):
            raise Unavailable("the stream's sessions were moved to another version", code="session_moved")
        for part, reply in replies:
            status = _array(reply, "status")
            self._positions.resume(part, _array(reply, "handles"), _array(reply, "offsets"))
            for why, earlier in self._unresumed.items():
                self._unresumed[why] = np.intersect1d(np.append(earlier, part[status == why]), self._positions.handles)

    def _versions(self, opened: Fields) -> list[str | None]:
        status = _array(opened, "status").tolist()
        others = opened.get("versions") or [None] * len(status)
        return [self.version if each <= Status.REPEATED else other for each, other in zip(status, others, strict=True)]

    def _turn_to(self, versions: Sequence[str | None]) -> bool:
        """If all these sessions run one other version, the next connection asks for that."""
        found = set(versions) - {None}
        if turns := self._takes_any_version and len(found) == 1 and self.version not in found:
            self._greeting_asked["version"] = found.pop()
        return turns

    def _needs_its_version(self) -> bool:
        """Whether the stream has a session that it is not closing."""
        closing = [frame.rows.handles for frame in self._backlog if frame.barrier and frame.rows is not None]
        return not np.isin(self._positions.live, np.concatenate([[NO_HANDLE], *closing])).all()

    def _open(self, sessions: int | Sequence[str], create: bool, ttl: int | None, accept_lost: bool) -> Plan[Rows]:
        if isinstance(sessions, str):
            raise InvalidInput("open was given one text; expected a list of ids, or a number of sessions")

        def frame_for(ids: list[str]) -> Frame[Rows]:
            def read(reply: Fields) -> Rows:
                names = ("status", "handles", "steps", "offsets", "steps_lost")
                status, remote, steps, offsets, lost = (_array(reply, name) for name in names)
                tokens = _array(reply, "tokens") if "tokens" in reply else np.zeros_like(remote)
                known = self._positions.handles_of(ids)
                # No steps are lost if the session is where this stream left it, or is new from a lost attempt.
                whole = (offsets == self._positions.confirmed(known)) & ((known != NO_HANDLE) | (frame.sends > 1))
                refused = (lost > 0) & ~whole & (not accept_lost)
                status[refused], remote[refused] = Status.STEPS_LOST, NO_HANDLE
                handles = self._positions.add(ids, remote, offsets, tokens)
                self._forget(handles[(handles == known) & (known != NO_HANDLE)])
                return Rows(handles, status, steps, versions=self._versions(reply))

            # Opening saves a session as it is, so the outputs that it owes must have come, and so must its close.
            again = bool((self._positions.handles_of(ids) != NO_HANDLE).any())
            frame = self._frame(read, op="open", ids=ids, create=create, ttl=ttl, barrier=again)
            return frame

        ids = [new_id() for _ in range(sessions)] if isinstance(sessions, int) else list(sessions)
        rows = yield from self._in_parts(ids, frame_for)
        # A gateway that has restarted goes on with its sessions' version, though the model was replaced meanwhile.
        if not (self._busy or len(self._positions.live)) and self._turn_to(rows.versions or ()):
            self._drop_link(None)
            rows = yield from self._in_parts(ids, frame_for)
        return rows

    def _forget(self, handles: Array) -> None:
        """These sessions are saved, maybe at an earlier offset than kept rows reached, which must then not replay."""
        for frame in self._kept if len(handles) else ():
            assert frame.rows is not None and frame.reached is not None
            frame.reached[np.isin(frame.rows.handles, handles)] = 0

    def _change(self, op: str, handles: ArrayLike, values: Input | None = None) -> Frame[Rows]:
        rows = self._positions.look_up(_as_handles(handles))
        fields = self._input_fields(op, values)
        named, ends = self._number(op, rows.offsets, np.size(fields.get("input", ())) // max(1, len(rows.handles)))
        fields["offsets" if op == "chunk" else "steps"] = named

        def read(reply: Fields) -> Rows:
            output, counts = (None if reply.get(name) is None else _array(reply, name) for name in ("output", "counts"))
            ports = self._greeting.get("outputs", ())
            status, steps = _array(reply, "status"), _array(reply, "steps")
            clipped = _array(reply, "clipped") if "clipped" in reply else np.zeros_like(steps)
            self.clipped += int(clipped.sum())
            result = Rows(rows.handles.copy(), status, steps, output, counts, ports, clipped)
            reached = _array(reply, "offsets") if "offsets" in reply else result.steps * self._input_size
            if not (applied := result.ok).all():
                behind = result.steps < self._positions.confirmed(rows.handles) // self._input_size
                if "offsets" in reply:
                    behind = reached < self._positions.confirmed(rows.handles)
                result.status[(result.status == Status.STEP_MISMATCH) & behind] = Status.STEPS_LOST
                for why, unresumed in self._unresumed.items():
                    result.status[np.isin(rows.handles, unresumed)] = why
            self._positions.settle(rows, applied, reached)
            frame.reached = reached * applied
            return result

        frame = self._frame(read, rows, op=op, handles=rows.remote, **fields)
        self._positions.expect(rows, ends)
        return frame

    def _delete(self, handles: ArrayLike) -> Plan[Rows]:
        def frame_for(part: Array) -> Frame[Rows]:
            def read(reply: Fields) -> Rows:
                status, steps = _array(reply, "status"), _array(reply, "steps")
                if frame.sends > 1:  # An attempt whose reply was lost has closed these.
                    closed = (status == Status.UNKNOWN_SESSION) & (rows.remote != NO_HANDLE)
                    status[closed], steps[closed] = Status.OK, rows.offsets[closed] // self._input_size
                status[np.isin(part, self._unresumed[Status.DAMAGED_SESSION])] = Status.DAMAGED_SESSION
                self._positions.remove(part[(status <= Status.UNKNOWN_SESSION) | (status == Status.SESSION_EXPIRED)])
                return Rows(part, status, steps)

            rows = self._positions.look_up(part)
            frame = self._frame(read, rows, op="close", handles=rows.remote, barrier=True)
            return frame

        return self._in_parts(_as_handles(handles), frame_for)

    def _delete_sessions(self) -> Plan[None]:
        yield from self._drain()  # An `open` that was cancelled may still add handles.
        yield from self._delete(self._positions.handles)

    def _in_parts(self, rows: Any, frame_for: Callable[[Any], Frame[Rows]]) -> Plan[Rows]:
        parts = [Rows(np.empty(0, np.int64), np.empty(0, np.uint8), np.empty(0, np.int64))]
        for start in range(0, len(rows), self.max_rows):
            parts.append((yield from self._ask_patiently(partial(frame_for, rows[start : start + self.max_rows]))))
        handles, status, steps = zip(*((part.handles, part.status, part.steps) for part in parts), strict=True)
        versions = [version for part in parts for version in part.versions or ()] or None
        return Rows(np.concatenate(handles), np.concatenate(status), np.concatenate(steps), versions=versions)

    def _ask_patiently(self, make_frame: Callable[[], Frame[Rows]]) -> Plan[Rows]:
        attempts = Attempts(self._settings)
        while True:
            try:
                return (yield from self._ask(make_frame()))
            except Overloaded as error:
                if error.code != AT_CAPACITY:
                    raise
                yield attempts.after(error)


def _as_handles(handles: ArrayLike) -> Array:
    array = np.asarray(handles)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidInput(f"handles is {array.dtype} {list(array.shape)}; expected a row of integers from `open`")
    return array.astype(np.int64)


def _array(reply: Fields, name: str) -> Array:
    return wire.unpack_tensor(reply[name], name).copy()
