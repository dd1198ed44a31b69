"""What the frames of /v1/stream do, in simple and in packed use.

An operation queues its work and returns a function that awaits the reply, so the next frame need not wait.
"""

import asyncio
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from qlstm.api.clipped import clipped_rows
from qlstm.api.ports import ReplyForm, check_sample_rate, join_inputs
from qlstm.api.schemas import SESSION_ID, InferRequest, check_fields, check_one_input
from qlstm.api.service import Service, error_fields
from qlstm.api.stream import frames
from qlstm.api.stream.progress import Progress
from qlstm.errors import InvalidInput
from qlstm.model import Array
from qlstm.sessions.advance import refusal
from qlstm.sessions.batching.jobs import Outcome, Status
from qlstm.sessions.bulk import NO_HANDLE, Opened
from qlstm.sessions.catalog.versions import ServedModel, version_mismatch
from qlstm.sessions.chunks import most_steps
from qlstm.sessions.errors import Conflict, OverLimit, Overloaded, SessionExpired, StepConflict, UnknownSession
from qlstm.sessions.inputs import encode_rows, encode_values, is_ready
from qlstm.sessions.table import UNNUMBERED, Key

T = TypeVar("T")
Fields = dict[str, Any]
Integers = NDArray[np.int64]

PROTOCOL = 1
MAX_IN_FLIGHT = 64
_QUEUE_RETRY_SECONDS = 0.005
_ROW_BYTES = 41  # A row's status, steps, offset, count and clipped values in a reply


class Pending(NamedTuple):
    """A frame whose work is queued."""

    work: asyncio.Future[Any]
    reply: Callable[[Any], Awaitable[Fields]]  # Takes the result of `work`
    alone: bool = False  # No later frame is taken until it is answered


class Use:
    """What both uses share: the operations on arrays of sessions of one model version."""

    operations: dict[str, Callable[[Any, Fields], Awaitable[Pending]]]
    make_room: Callable[[int], Awaitable[None]]  # Waits until a reply of this size may be made. The stream sets it.

    def __init__(self, service: Service, owner: str, served: ServedModel, progress: Progress) -> None:
        self.progress, self._owner, self._service = progress, owner, service
        self._sessions, self._codec, self._limits = service.sessions, service.codec, service.sessions.limits
        self._served, self._model = served, served.model

    def greeting(self) -> Fields:
        return {
            "protocol": PROTOCOL,
            "model": self._served.name,
            "version": self._served.version,
            "input_size": self._model.input.size,
            "output_size": self._model.output.size,
            "inputs": [port.describe() for port in self._model.inputs],
            "outputs": [port.describe() for port in self._model.outputs],
            "sample_rate": self._model.sample_rate,
            "gives_audio": self._model.gives_audio,
            "lag": self._model.lag,
            "max_rows": self._served.max_rows,
            "max_frame_bytes": self._limits.max_body_bytes,
            "max_in_flight": MAX_IN_FLIGHT,
        }

    async def sync(self, fields: Fields) -> Pending:
        check_fields(frames.Sync, fields)

        async def reply(_: None) -> Fields:
            if covers_all:
                await self.progress.sync()
            return {}

        covers_all = not self.progress.acknowledges or self.progress.acked == self.progress.taken - 1
        return Pending(asyncio.ensure_future(asyncio.sleep(0)), reply, alone=covers_all)

    async def _input(self, frame: InferRequest, *, chunk: bool = False) -> tuple[Array, ReplyForm]:
        check_one_input(frame)
        check_sample_rate(self._model, frame.sample_rate)
        model, named = self._model, frame.inputs
        values = frame.input if named is None else await join_inputs(self._codec, model, named, chunk=chunk)
        return values, ReplyForm(model, values, frame.output_dtype, frame.by_name, named is not None)

    async def _run(
        self, handles: Integers, starts: Integers, values: Array, form: ReplyForm, reply: Callable[[Outcome], Fields]
    ) -> Pending:
        """Queues steps `values[B,T,I]`, or chunks `values[B,N]`."""
        outputs = form.count(len(values) * most_steps(self._served, values[0].size))
        size = outputs * form.itemsize + len(values) * _ROW_BYTES
        if size > (limit := self._limits.max_body_bytes):
            message = f"the reply would take {size} bytes and the limit is {limit} (--max-body-bytes)"
            raise OverLimit(f"{message}; send the input in several frames")
        await self.make_room(size)
        inputs, faults = (values, None) if is_ready(self._model, values) else await self._encode(values)
        handles = self.progress.advance(handles)
        submit = self._sessions.advance_many if values.ndim == 3 else self._sessions.feed_many

        async def decoded(outcome: Outcome) -> Fields:
            if form.converts:
                outcome = outcome._replace(output=await self._codec.convert(form.decode, outcome.output))
            fields = self._with_durable(reply(outcome), handles, outcome)
            if (clipped := await clipped_rows(self._service, self._served, values, outcome)) is not None:
                fields["clipped"] = clipped if "status" in fields else clipped.item()
            return fields

        work = await queued(partial(submit, self._served, handles, starts, inputs, faults, owner=self._owner))
        return Pending(work, decoded)

    async def _encode(self, values: Array) -> tuple[Array, NDArray[np.uint8] | None]:
        return await self._codec.convert(encode_rows, values, self._model)

    async def _reset(self, handles: Integers, steps: Integers, reply: Callable[[Outcome], Fields]) -> Pending:
        handles = self.progress.advance(handles)
        submit = partial(self._sessions.reset_many, self._served, handles, steps, owner=self._owner)
        return await _pending(submit, lambda outcome: self._with_durable(reply(outcome), handles, outcome))

    async def _close(self, handles: Integers, reply: Callable[[Outcome], Fields]) -> Pending:
        handles, early = self.progress.closable(handles)

        def marked(outcome: Outcome) -> Fields:
            outcome.status[early] = Status.UNACKNOWLEDGED
            return reply(outcome)

        return await _pending(partial(self._sessions.close_many, self._served, handles, owner=self._owner), marked)

    def _with_durable(self, reply: Fields, handles: Integers, outcome: Outcome) -> Fields:
        # The minimum also hides the slots that refused handles point to.
        steps = np.minimum(self._sessions.checkpoints.durable_steps(handles), outcome.step)
        if "status" in reply:
            reply["durable_steps"] = steps
        elif "error" not in reply:
            reply["durable_step"] = steps.item()
        return reply

    def _offsets(self, rows: Outcome | Opened) -> Integers:
        return rows.step * self._model.input.size + rows.buffered


class Simple(Use):
    """One session. A bad row is the frame's error."""

    def __init__(self, service: Service, key: Key, served: ServedModel, progress: Progress, opened: Opened) -> None:
        super().__init__(service, key.owner, served, progress)
        self._key, self._opened = key, opened
        self._handles = opened.handles
        progress.grant(opened.handles)

    @classmethod
    async def attach(cls, service: Service, owner: str, fields: Fields, acknowledges: bool) -> "Simple":
        frame, sessions = check_fields(frames.Attach, fields), service.sessions
        if frame.id is None and (frame.model is None or frame.resume or frame.token):
            missing = "neither id nor model" if frame.model is None else "resume or a token but no id"
            raise InvalidInput(f"attach has {missing}; expected an id, a model or both", code="invalid_field")
        key = Key(owner, frame.id or uuid.uuid4().hex)
        find = partial(sessions.describe, key, token=frame.token or 0)
        if frame.model is not None and not (frame.resume or frame.token):
            if frame.sample_rate is not None:  # Checked first, so that a refusal opens no session
                try:
                    served = (await (await queued(find))).model
                except (UnknownSession, SessionExpired):
                    served = sessions.catalog.find(frame.model, frame.version)
                check_sample_rate(served.model, frame.sample_rate)
            find = partial(sessions.create, key, frame.model, frame.version, frame.ttl)
        found = await (await queued(find))
        served, tokens = found.model, np.array([found.token], np.int64)
        if frame.model not in (None, served.name):
            raise Conflict(f"session {key.id!r} exists with model {served.name!r}", code="model_mismatch")
        if frame.version not in (None, served.version):
            raise version_mismatch(served, str(frame.version))
        check_sample_rate(served.model, frame.sample_rate)
        progress = Progress(sessions, served, acknowledges, single=True)
        take = partial(
            sessions.open_many, served, [key], False, None, progress.holder, bool(frame.resume), tokens=tokens
        )
        opened = await (await queued(take))
        if (status := opened.status.item()) != Status.REPEATED:
            explains = status in (Status.SESSION_EXPIRED, Status.DAMAGED_SESSION)
            raise refusal(key.id, status if explains else Status.UNKNOWN_SESSION, 0, 0)
        return cls(service, key, served, progress, opened)

    def greeting(self) -> Fields:
        opened = self._opened
        session = {"id": self._key.id, "token": opened.tokens.item(), "steps_lost": opened.unsure.item()}
        return super().greeting() | session | self._position(opened)

    async def step(self, fields: Fields) -> Pending:
        frame = check_fields(frames.Step, fields)
        values, form = await self._input(frame)
        axes, size = values.ndim, self._model.input.size
        if axes not in (1, 2) or values.shape[-1] != size or not values.size:
            raise _wrong_shape(values, f"[{size}] or [steps, {size}]; other lengths go in a chunk")

        def reply(outcome: Outcome) -> Fields:
            output = outcome.output[0] if axes == 2 else outcome.output[0, 0]
            return self._refused(outcome, step) or {**form.fields(output), "step": outcome.step.item()}

        step = frame.step
        return await self._run(self._handles, _start(step), values.reshape(1, -1, size), form, reply)

    async def chunk(self, fields: Fields) -> Pending:
        frame = check_fields(frames.Chunk, fields)
        values, form = await self._input(frame, chunk=True)
        if values.ndim != 1 or not values.size:
            raise _wrong_shape(values, "[values]")

        def reply(outcome: Outcome) -> Fields:
            assert outcome.counts is not None
            output = form.fields(outcome.output[0, :count]) if (count := outcome.counts.item()) else {}
            return self._refused(outcome, offset, "offset") or output | self._position(outcome)

        offset = frame.offset
        return await self._run(self._handles, _start(offset), values[None], form, reply)

    async def reset(self, fields: Fields) -> Pending:
        step = check_fields(frames.Reset, fields).step
        return await self._reset(
            self._handles, _start(step), lambda row: self._refused(row, step) or self._position(row)
        )

    async def close(self, fields: Fields) -> Pending:
        check_fields(frames.Close, fields)
        return await self._close(self._handles, lambda row: self._refused(row, None) or {"step": row.step.item()})

    async def _encode(self, values: Array) -> tuple[Array, None]:
        return await self._codec.convert(encode_values, values, self._model), None

    def _position(self, outcome: Outcome | Opened) -> Fields:
        return {"step": outcome.step.item(), "offset": self._offsets(outcome).item()}

    def _refused(self, outcome: Outcome, named: int | None, unit: str = "step") -> Fields | None:
        if (status := outcome.status.item()) <= Status.REPEATED:
            return None
        position = self._position(outcome)
        error = refusal(self._key.id, status, named or 0, position["step"])
        if status == Status.STEP_MISMATCH:
            message = f"the session is at {unit} {position[unit]}, but the frame names {named} and is not a repeat"
            error = StepConflict(message, position["step"])
        return error_fields(self._service.report(error)) | (position if isinstance(error, StepConflict) else {})

    operations = {"step": step, "chunk": chunk, "reset": reset, "close": close, "sync": Use.sync}  # noqa: RUF012


class Packed(Use):
    """Any number of sessions, each with its own status."""

    def __init__(self, service: Service, owner: str, served: ServedModel, acknowledges: bool) -> None:
        super().__init__(service, owner, served, Progress(service.sessions, served, acknowledges, single=False))

    @classmethod
    async def hello(cls, service: Service, owner: str, fields: Fields, acknowledges: bool) -> "Packed":
        frame = check_fields(frames.Hello, fields)
        service.sessions.check_accepting()
        served = await service.sessions.find_model(frame.model, frame.version, owner)
        check_sample_rate(served.model, frame.sample_rate)
        return cls(service, owner, served, acknowledges)

    async def open(self, fields: Fields) -> Pending:
        frame = check_fields(frames.Open, fields)
        ids = frame.ids
        if not ids:
            raise InvalidInput("ids is empty; expected at least one session id", code="invalid_field")
        frames.check_rows(len(ids), self._served.max_rows)
        named_tokens, uses = frames.tokens(frame.tokens, len(ids)), Counter(ids)
        status = np.where([uses[each] > 1 for each in ids], Status.DUPLICATE, Status.OK).astype(np.uint8)
        status[[not SESSION_ID.fullmatch(each) for each in ids]] = Status.INVALID_ID
        valid = np.flatnonzero(status == Status.OK)
        keys = [Key(self._owner, ids[row]) for row in valid.tolist()]

        def reply(opened: Opened) -> Fields:
            self.progress.grant(opened.handles[opened.handles != NO_HANDLE])
            handles, (steps, offsets) = np.full(len(status), NO_HANDLE, np.int64), np.zeros((2, len(status)), np.int64)
            status[valid], handles[valid] = opened.status, opened.handles
            steps[valid], offsets[valid] = opened.step, self._offsets(opened)
            lost, tokens = np.zeros_like(status), np.zeros_like(handles)
            lost[valid], tokens[valid] = opened.unsure, opened.tokens
            positions = {"steps": steps, "offsets": offsets, "steps_lost": lost}
            return {"status": status, "handles": handles, "tokens": tokens, **positions}

        options = (frame.create is not False, frame.ttl, self.progress.holder, bool(frame.resume))
        submit = partial(self._sessions.open_many, self._served, keys, *options, tokens=named_tokens[valid])
        return await _pending(submit, reply)

    async def step(self, fields: Fields) -> Pending:
        frame = check_fields(frames.StepRows, fields)
        handles, size = self._handles(frame.handles), self._model.input.size
        values, form = await self._input(frame)
        rows, axes = len(handles), values.ndim
        if axes not in (2, 3) or (len(values), values.shape[-1]) != (rows, size) or not values.size:
            raise _wrong_shape(values, f"[{rows}, {size}] or [{rows}, steps, {size}], with a row for each handle")

        def reply(outcome: Outcome) -> Fields:
            output = outcome.output if axes == 3 else outcome.output[:, 0]
            return {"status": outcome.status, "steps": outcome.step, **form.fields(output)}

        return await self._run(
            handles, frames.starts(frame.steps, "steps", rows), values.reshape(rows, -1, size), form, reply
        )

    async def chunk(self, fields: Fields) -> Pending:
        frame = check_fields(frames.ChunkRows, fields)
        handles = self._handles(frame.handles)
        values, form = await self._input(frame, chunk=True)
        if values.ndim != 2 or len(values) != len(handles) or not values.size:
            raise _wrong_shape(values, f"[{len(handles)}, values], with a row for each handle")

        def reply(outcome: Outcome) -> Fields:
            return {**self._positions(outcome), "counts": outcome.counts, **form.fields(outcome.output)}

        return await self._run(handles, frames.starts(frame.offsets, "offsets", len(handles)), values, form, reply)

    async def reset(self, fields: Fields) -> Pending:
        frame = check_fields(frames.ResetRows, fields)
        handles = self._handles(frame.handles)
        return await self._reset(handles, frames.starts(frame.steps, "steps", len(handles)), self._positions)

    async def close(self, fields: Fields) -> Pending:
        handles = self._handles(check_fields(frames.CloseRows, fields).handles)
        return await self._close(handles, lambda rows: {"status": rows.status, "steps": rows.step})

    def _handles(self, tensor: object) -> Integers:
        handles = frames.integers(tensor, "handles")
        frames.check_rows(len(handles), self._served.max_rows)
        return handles

    def _positions(self, outcome: Outcome) -> Fields:
        return {"status": outcome.status, "steps": outcome.step, "offsets": self._offsets(outcome)}

    operations = {"open": open, "step": step, "chunk": chunk, "reset": reset, "close": close, "sync": Use.sync}  # noqa: RUF012


FIRST_OPERATIONS: dict[str, Callable[[Service, str, Fields, bool], Awaitable[Use]]] = {
    "attach": Simple.attach,
    "hello": Packed.hello,
}


async def queued(submit: Callable[[], asyncio.Future[T]]) -> asyncio.Future[T]:
    """Waits for room in the queue. A refusal would make every numbered frame behind this one fail too."""
    while True:
        try:
            return submit()
        except Overloaded:
            await asyncio.sleep(_QUEUE_RETRY_SECONDS)


async def _pending(submit: Callable[[], asyncio.Future[T]], reply: Callable[[T], Fields]) -> Pending:
    async def answer(result: T) -> Fields:
        return reply(result)

    return Pending(await queued(submit), answer)


def _start(number: int | None) -> Integers:
    return np.array([UNNUMBERED if number is None else number], np.int64)


def _wrong_shape(values: Array, expected: str) -> InvalidInput:
    return InvalidInput(f"input has shape {list(values.shape)}; expected {expected}", code="wrong_shape")
