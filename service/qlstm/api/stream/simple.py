"""The simple use of /v1/stream: one session, whose frames are merged with those of the other connections."""

import uuid
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import msgpack
import numpy as np

from qlstm import wire
from qlstm.api.ports import ReplyForm, check_sample_rate
from qlstm.api.schemas import MAX_STEP, check_fields
from qlstm.api.service import error_fields, when_queue_has_room
from qlstm.api.stream import frames
from qlstm.api.stream.clipping import clipped_counts
from qlstm.api.stream.conversation import ROW_BYTES, Conversation, Fields, Reply, wrong_shape
from qlstm.api.stream.merged import Layout, Row
from qlstm.api.stream.progress import SimpleProgress
from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Array
from qlstm.sessions.errors import (
    Conflict,
    Overloaded,
    SessionExpired,
    StepConflict,
    UnknownSession,
    refusal,
    version_mismatch,
)
from qlstm.sessions.inputs import encode_values, is_ready
from qlstm.sessions.messages import (
    ANY_TOKEN,
    UNNUMBERED,
    Key,
    ModelView,
    Opened,
    Operation,
    Outcome,
    Rows,
    Sessions,
    Status,
)

if TYPE_CHECKING:
    from qlstm.api.stream.connection import Connection

_MERGED_BYTES = 1 << 14  # A frame with more input or output goes by itself, and is converted on a thread.
_STEP, _SEQUENCE, _CHUNK = Operation.STEP.value, Operation.SEQUENCE.value, Operation.CHUNK.value


class Simple(Conversation):
    """A bad row is the frame's error."""

    def __init__(self, connection: "Connection", key: Key, progress: SimpleProgress, opened: Opened) -> None:
        super().__init__(connection, key.owner, progress)
        self._id, self._handle = key.id, opened.handles.item()
        progress.handles = opened.handles
        position = {"step": opened.step.item(), "offset": opened.offset.item()}
        self._session = {
            "id": key.id,
            "token": opened.tokens.item(),
            "steps_lost": opened.steps_lost.item(),
            **position,
        }
        self._size, self._gatherer = self.model.input.size, connection.streams.gatherer
        self._layouts: dict[tuple[object, object], Layout] = {}  # By the types that earlier, valid frames named

    @classmethod
    async def attach(cls, connection: "Connection", owner: str, fields: Fields) -> "Simple":
        frame, sessions = check_fields(frames.Attach, fields), connection.service.sessions
        if frame.id is None and (frame.model is None or frame.resume or frame.token):
            missing = "neither id nor model" if frame.model is None else "resume or a token but no id"
            raise InvalidInput(f"attach has {missing}; expected an id, a model or both", code="invalid_field")
        key = Key(owner, frame.id or uuid.uuid4().hex)
        view, token = await _find(sessions, key, frame)
        if frame.model not in (None, view.name):
            raise Conflict(f"session {key.id!r} exists with model {view.name!r}", code="model_mismatch")
        if frame.version not in (None, view.version):
            raise version_mismatch(view, str(frame.version))
        check_sample_rate(view.model, frame.sample_rate)
        progress, tokens = connection.begin(SimpleProgress, view), np.array([token], np.int64)
        create, resume = token == ANY_TOKEN, bool(frame.resume)
        opened = await sessions.open(
            view, owner, [key.id], progress.number, create=create, resume=resume, ttl=frame.ttl, tokens=tokens
        )
        if (status := opened.status.item()) > Status.REPEATED:
            raise _not_attached(key.id, status, sessions.limits.max_sessions)
        return cls(connection, key, progress, opened)

    def greeting(self) -> Fields:
        return super().greeting() | self._session

    def take_quickly(self, message: bytes, reply: Reply) -> bool:
        """A small `step` or `chunk`, in types that an earlier frame had. It takes nothing that those would refuse."""
        try:
            fields = msgpack.unpackb(message)
            name, tensor = fields.pop("op"), fields.pop("input")
            layout = self._layouts[tensor["dtype"], fields.pop("output_dtype", None)]
            shape, data, length = tensor["shape"], tensor["data"], tensor["shape"][-1]
        except Exception:
            return False
        if type(data) is not bytes or type(shape) is not list or type(length) is not int or len(tensor) != 3:
            return False
        if name == "chunk" and len(shape) == 1 and not length % layout.chunk_unit:
            operation, position, steps = _CHUNK, fields.pop("offset", None), -(-length // self._size)
        elif name == "step" and length == self._size and len(shape) <= 2 and type(shape[0]) is int:
            steps = shape[0] if len(shape) == 2 else 1
            operation, position, length = _STEP if steps == 1 else _SEQUENCE, fields.pop("step", None), steps * length
        else:
            return False
        if position is None:
            position = UNNUMBERED
        elif type(position) is not int or not 0 <= position <= MAX_STEP:
            return False
        ack, progress, replies = fields.pop("ack", None), self._progress, self.connection.replies
        if fields:
            rate = fields.pop("sample_rate", None)
            if fields or type(rate) is not int or rate != self.model.sample_rate:
                return False
        size = steps * layout.step_bytes + ROW_BYTES
        if len(data) != length * layout.dtype.itemsize or not 0 < steps <= layout.most_steps:
            return False
        if replies.held + size > SMALL_BYTES:
            return False
        if ack is not None:
            if type(ack) is not int or not 0 <= ack <= progress.answered:
                return False
            progress.acknowledge(ack)
        replies.add(size)
        reply.reply_bytes = size
        self._gather(Row(self, reply, operation, position, data, layout, name == "step" and len(shape) == 1))
        return True

    async def step(self, fields: Fields, reply: Reply) -> None:
        frame = check_fields(frames.Step, fields)
        values, form = await self._input(frame)
        size = self._size
        if values.ndim not in (1, 2) or values.shape[-1] != size or not values.size:
            raise wrong_shape(values, f"[{size}] or [steps, {size}]; other lengths go in a chunk")
        await self._run(
            reply, _STEP if values.size == size else _SEQUENCE, frame.step, values, form, frame.output_dtype
        )

    async def chunk(self, fields: Fields, reply: Reply) -> None:
        frame = check_fields(frames.Chunk, fields)
        values, form = await self._input(frame, chunk=True)
        if values.ndim != 1 or not values.size:
            raise wrong_shape(values, "[values]")
        await self._run(reply, _CHUNK, frame.offset, values, form, frame.output_dtype)

    async def reset(self, fields: Fields, reply: Reply) -> None:
        step = check_fields(frames.Reset, fields).step
        self._gather(Row(self, reply, Operation.RESET, UNNUMBERED if step is None else step))

    async def close(self, fields: Fields, reply: Reply) -> None:
        check_fields(frames.Close, fields)
        if self._progress.acknowledges and self._progress.changed > self._progress.acked:
            raise refusal(self._id, Status.UNACKNOWLEDGED, 0, 0)
        self._gather(Row(self, reply, Operation.DELETE, UNNUMBERED))

    def answer(self, row: Row, outcome: Outcome, index: int, output: Array | None = None) -> Fields | QlstmError:
        """The reply to any row. `output` is the row's own, if it has been decoded."""
        if (error := row.error or outcome.error) is not None:
            return self._service.report(error)
        status, step = int(outcome.status[index]), int(outcome.step[index])
        position = {"step": step, "offset": int(outcome.offset[index])}
        if status > Status.REPEATED:
            error = refusal(self._id, status, row.position, step)
            if status == Status.STEP_MISMATCH:
                unit = "offset" if row.operation == _CHUNK else "step"
                found = f"the session is at {unit} {position[unit]}, but the frame names {row.position}"
                error = StepConflict(f"{found} and is not a repeat", step)
            return error_fields(self._service.report(error)) | (position if isinstance(error, StepConflict) else {})
        if row.operation == Operation.DELETE:
            return {"step": step}
        fields: Fields = position if row.operation in (_CHUNK, Operation.RESET) else {"step": step}
        fields["durable_step"] = min(int(outcome.durable_step[index]), step)
        if row.layout is not None and (count := outcome.counts[index]):
            output = row.layout.form.decode(outcome.output[index, :count].copy()) if output is None else output
            fields |= row.layout.form.fields(output[0] if row.one_axis else output)
        return fields

    def note_clipped(self, fields: Fields, count: int) -> None:
        self._sessions.count_clipped(self._view.name, count)
        fields["clipped"] = count

    async def _run(
        self, reply: Reply, operation: int, start: int | None, values: Array, form: ReplyForm, output_dtype: str | None
    ) -> None:
        one_axis, values = operation == _STEP and values.ndim == 1, values.reshape(-1)
        await self._make_room(reply, 1, len(values), form)
        inputs = (
            values if is_ready(self.model, values) else await self._codec.convert(encode_values, values, self.model)
        )
        layout = self._layout(values, form)
        row = Row(self, reply, operation, UNNUMBERED if start is None else start, b"", layout, one_axis)
        if max(values.nbytes, reply.reply_bytes) > _MERGED_BYTES:
            await self._gatherer.make_way(self._handle)
            return self._run_alone(row, form, values, inputs)
        if not form.by_name and len(self.model.outputs) == 1 and values.dtype.name in wire.DTYPES:
            self._layouts[values.dtype.name, output_dtype] = layout
        row.data = values.tobytes()
        self._gather(row)

    def _layout(self, values: Array, form: ReplyForm) -> Layout:
        model, limits = self.model, self._limits
        step_bytes = form.count(1) * form.itemsize
        mixes_tokens = not model.vocabulary and any(port.vocabulary for port in model.inputs)
        return Layout(
            dtype=values.dtype,
            form=form,
            decoding=None if form.by_name else (form.converts, form.dtype),
            step_bytes=step_bytes,
            most_steps=min(limits.max_steps, (min(limits.max_body_bytes, _MERGED_BYTES) - ROW_BYTES) // step_bytes),
            chunk_unit=self._size if mixes_tokens else 1,
            may_clip=self._may_clip(values),
        )

    def _gather(self, row: Row) -> None:
        if row.operation != Operation.DELETE:
            self._progress.note_change()
        dtype = np.dtype(self.model.input.dtype) if row.layout is None else row.layout.dtype
        self._gatherer.add(self._view, self._owner, self._handle, row.operation, row.position, row.data, dtype, row)

    def _run_alone(self, row: Row, form: ReplyForm, values: Array, inputs: Array) -> None:
        as_sent = values[None] if self._may_clip(values) else None

        async def answer(outcome: Outcome) -> Fields | QlstmError:
            if outcome.status[0] > Status.REPEATED:
                return self.answer(row, outcome, 0)
            output = await self._codec.convert(form.decode, outcome.output[0, : outcome.counts[0]])
            fields = self.answer(row, outcome, 0, output)
            (clipped,) = outcome.clipped_by_row()
            if as_sent is not None:
                clipped += (await self._codec.convert(clipped_counts, as_sent, self.model, outcome.status)).item()
            if clipped and isinstance(fields, dict):
                self.note_clipped(fields, clipped)
            return fields

        self._progress.note_change()
        positions, lengths, handles = np.array([[row.position], [len(inputs)], [self._handle]], np.int64)
        rows = Rows(self._view, self._owner, np.array([row.operation], np.uint8), positions, lengths, inputs, handles)
        self.connection.complete_later(row.reply, self._submit(rows), answer)

    operations: ClassVar = {"step": step, "chunk": chunk, "reset": reset, "close": close, "sync": Conversation.sync}


async def _find(sessions: Sessions, key: Key, frame: frames.Attach) -> tuple[ModelView, int]:
    """The session's model and token, or the model of a session that is to be created and ANY_TOKEN."""
    if frame.id is not None:
        try:
            found = await when_queue_has_room(partial(sessions.describe, key, frame.token or ANY_TOKEN))
            return found.model, found.token
        except (UnknownSession, SessionExpired):
            if frame.model is None or frame.resume or frame.token:
                raise
    assert frame.model is not None
    return await sessions.find_model(frame.model, frame.version), ANY_TOKEN


def _not_attached(session_id: str, status: int, most_sessions: int) -> QlstmError:
    if status == Status.TOO_MANY_SESSIONS:
        reached = f"the limit of {most_sessions} sessions, or your share of it, is reached"
        return Overloaded(f"{reached}; delete some or raise --max-sessions", code="too_many_sessions")
    if status == Status.MODEL_MISMATCH:
        return Conflict(f"session {session_id!r} exists with another model or version", code="model_mismatch")
    return refusal(session_id, status, 0, 0)
