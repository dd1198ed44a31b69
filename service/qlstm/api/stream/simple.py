"""The simple use of /v1/stream: one session, whose frames go to the engine with those of the other connections."""

import asyncio
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from qlstm.api.engine_client import EngineClient
from qlstm.api.outbox import Lane
from qlstm.api.ports import ReplyForm
from qlstm.api.service import error_fields, when_queue_has_room
from qlstm.api.stream import frames
from qlstm.api.stream.stream import Fields, Reply, Stream, wrong_shape
from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Array
from qlstm.model.clipping import count_clipped_input
from qlstm.sessions.errors import (
    AtCapacity,
    Conflict,
    Overloaded,
    SessionExpired,
    SessionMoved,
    StepConflict,
    UnknownSession,
    refusal,
    version_mismatch,
)
from qlstm.sessions.inputs import as_type, encode_rows, encode_values, is_ready
from qlstm.sessions.messages import (
    ANY_TOKEN,
    SHORT_STEPS,
    UNNUMBERED,
    Key,
    ModelView,
    Operation,
    Outcome,
    Rows,
    Status,
    new_table,
)

_JOINED_BYTES = 1 << 14  # A frame with more input or output goes by itself, and is converted on a thread.
_MOST_FORMS = 16
# While a stream is far behind, its frames wait in the socket, and are taken in bursts.
_MOST_AHEAD, _LEAST_AHEAD = 16, 2
_STEP, _SEQUENCE, _CHUNK = Operation.STEP.value, Operation.SEQUENCE.value, Operation.CHUNK.value
_DELETE, _REPEATED = Operation.DELETE.value, Status.REPEATED.value


@dataclass(slots=True, eq=False)
class _Form:
    """What follows from a frame's operation, the type and shape of its input, and the output that it asks for."""

    lane: "FrameLane"
    operation: int
    reply: ReplyForm | None = None  # The rest is for steps and chunks.
    length: int = 0  # Of the input, in values
    advance: int = 0  # Of the number that the next frame names
    seconds: float = 0.0  # Of audio
    input_bytes: int = 0
    reply_bytes: int = 0
    step_bytes: int = 0  # Of output
    one_axis: bool = False  # Its output is [O], not [T,O].
    is_small: bool = True
    most_joined: int = 1


_Frame = tuple[Reply, _Form, int, bytes | memoryview]  # With its position, and its values as they were sent
_Ticket = tuple["Simple", list[_Frame]]


class FrameLane(Lane[_Ticket]):
    """Its rows' input is checked, and their output converted, for all at once."""

    def __init__(self, engine: EngineClient, model: ModelView, owner: str, dtype: np.dtype[Any], output: str) -> None:
        super().__init__(engine, model, owner, dtype)
        self._output = output

    def prepare(self, rows: Rows, tickets: list[_Ticket]) -> Rows:
        progress = {stream.number: (row[-1][0].number, stream.acked) for stream, row in tickets}
        values, model = rows.values, self.model.model
        if values.size and not is_ready(model, values):
            values = encode_rows(values, model, rows.columns)
        return rows._replace(values=values, progress=progress)

    def answer(self, outcome: Outcome, tickets: list[_Ticket]) -> None:
        model, output = self.model.model, outcome.output
        if output.size:
            output = as_type(model.decode(output, self._output != model.output.dtype), self._output)
        # A copy, or a client that does not read would keep the engine's memory.
        data, row_bytes = output.tobytes(), output[0].nbytes
        may_clip = outcome.clipped is not None or (model.input.quantized and self.dtype != model.input.dtype)
        _, statuses, _, offsets, durable_steps, *_ = outcome.table.tolist()
        for index, (stream, row) in enumerate(tickets):
            if statuses[index] > _REPEATED:
                stream.on_refused(row, outcome, index)
            else:
                stream.on_applied(row, offsets[index], durable_steps[index], data, index * row_bytes)
                if may_clip:
                    stream.add_clipped(row, outcome, index)
            stream.after_row()

    def send_replies(self, tickets: list[_Ticket]) -> None:
        for stream, _ in tickets:
            stream.send_replies()


class Simple(Stream):
    """It has one row in the engine at a time. Equal frames that wait meanwhile join in the next, to catch up."""

    decoder = frames.Decoder(frames.Step, frames.Chunk, frames.Reset, frames.Close, frames.Sync)

    async def start(self, first: frames.Attach) -> Fields:
        self._line: deque[_Frame] = deque()  # Taken, and not yet sent to the engine
        self._running: list[_Frame] | None = None
        self._retries = 0  # So many frames of the line go one by one.
        self._forms: dict[tuple[object, ...], _Form] = {}
        self._handle, self._is_far_behind = -1, False
        if first.id is None and (first.model is None or first.resume or first.token):
            missing = "neither id nor model" if first.model is None else "resume or a token but no id"
            raise InvalidInput(f"attach has {missing}; expected an id, a model or both", code="invalid_field")
        self._id = first.id or uuid.uuid4().hex
        may_create = first.model is not None and not first.resume and not first.token
        view, token = await self._find(first, may_create)
        if first.model not in (None, view.name):
            raise Conflict(f"session {self._id!r} exists with model {view.name!r}", code="model_mismatch")
        if first.version not in (None, view.version):
            raise version_mismatch(view.name, view.version, str(first.version))
        self.begin(view, first.sample_rate)
        self._size, self._width, self.pace.sessions = view.model.input.size, view.model.output.size, 1
        opened = await self.engine.call.open(
            self.number,
            [self._id],
            np.array([ANY_TOKEN if may_create else token], np.int64),  # What was found may have ended since.
            create=may_create,
            resume=bool(first.resume),
            ttl=first.ttl,
            offsets=None if first.offset is None else np.array([first.offset], np.int64),
        )
        if (status := opened.status.item()) > Status.REPEATED:
            was_moved = status == Status.MODEL_MISMATCH and token != ANY_TOKEN  # Since it was found
            raise SessionMoved.error() if was_moved else self._not_attached(status)
        self._handle = opened.handles.item()
        position = {"step": opened.step.item(), "offset": opened.offset.item()}
        return {"id": self._id, "token": opened.tokens.item(), "steps_lost": opened.steps_lost.item(), **position}

    def leave(self) -> None:
        if self._running is not None and len(self._running) > 1:
            return  # Those frames may need a second try. `after_row` comes back here.
        if self._running is not None:
            self._running[0][1].lane.flush()
        while self._line:
            self._retries, lane = 1, self._line[0][1].lane
            self._send_next()
            lane.flush()
        self._running, is_withheld = None, self.acknowledges and self.changed > self.acked
        self.end(np.array([self._handle] if is_withheld else [], np.int64))

    def fail(self, error: QlstmError) -> None:
        if isinstance(error, AtCapacity) and self._line and not self._retries:
            # The server has no time for the frames that wait. To the client it is as if they had not been read.
            while self.waiting and self.waiting[-1].number >= self._line[0][0].number:
                self.waiting.pop()
            self._line.clear()
        super().fail(error)

    # Frames

    def run(self, frame: frames.Step | frames.Chunk, reply: Reply) -> None:
        """A small frame with a binary `input` needs no task, and each of its forms is checked only once."""
        if (tensor := frame.input) is not None and frame.inputs is None:
            key = (type(frame), tensor.dtype, tensor.shape, frame.output_dtype, frame.by_name, frame.sample_rate)
            if (form := self._forms.get(key)) is None or len(tensor.data) != form.input_bytes:
                if len(self._forms) >= _MOST_FORMS:
                    self._forms.clear()
                form = self._forms[key] = self._check(frame, tensor.array("input"))
            if form.is_small and self.replies.held + form.reply_bytes <= SMALL_BYTES:
                self.replies.add(form.reply_bytes)
                reply.reply_bytes = form.reply_bytes
                return self._queue(reply, form, frame.position, tensor.data)
        self.take_slowly(reply, self._run_slowly(frame, reply))

    def reset(self, frame: frames.Reset, reply: Reply) -> None:
        self._queue(reply, self._plain_form(Operation.RESET), frame.step, b"")

    def close(self, frame: frames.Close, reply: Reply) -> None:
        if self.acknowledges and self.changed > self.acked:
            raise refusal(self._id, Status.UNACKNOWLEDGED, 0, 0)
        changed = self.changed
        self._queue(reply, self._plain_form(Operation.DELETE), None, b"")
        self.changed = changed  # A close is saved before it is answered.

    operations: ClassVar = {
        frames.Step: run,
        frames.Chunk: run,
        frames.Reset: reset,
        frames.Close: close,
        frames.Sync: Stream.sync,
    }

    def has_room(self) -> bool:
        # Past SMALL_BYTES, each frame would need a task, just when the server can least afford it.
        ahead = len(self.waiting)
        self._is_far_behind |= ahead >= _MOST_AHEAD or 2 * self.replies.held > SMALL_BYTES
        self._is_far_behind &= ahead > _LEAST_AHEAD and bool(self._line)
        # A client that does not read may be sending all that it is allowed to.
        return not (self._is_far_behind and self.socket.writable) and super().has_room()

    def _check(self, frame: frames.Step | frames.Chunk, values: Array) -> _Form:
        model, size, length, is_chunk = self.model, self._size, values.size, isinstance(frame, frames.Chunk)
        reply = self.reply_form(frame, values)
        if is_chunk and (values.ndim != 1 or not length):
            raise wrong_shape(values, "[values]")
        if not is_chunk and (values.ndim not in (1, 2) or values.shape[-1] != size or not length):
            raise wrong_shape(values, f"[{size}] or [steps, {size}]; other lengths go in a chunk")
        reply_bytes = self.reply_size(1, length, reply)
        is_small = max(values.nbytes, reply_bytes) <= _JOINED_BYTES
        if is_small and not is_ready(model, values):
            encode_values(np.zeros(length, values.dtype), model)  # It refuses a wrong type, whatever the values.
        return _Form(
            lane=self.service.outbox.lane(FrameLane, self.view, self.owner, values.dtype, reply.dtype),
            operation=_CHUNK if is_chunk else _STEP if length == size else _SEQUENCE,
            reply=reply,
            length=length,
            advance=length if is_chunk else length // size,
            seconds=length / model.sample_rate if model.sample_rate else 0.0,
            input_bytes=values.nbytes,
            reply_bytes=reply_bytes,
            step_bytes=self._width * reply.itemsize,
            one_axis=not is_chunk and values.ndim == 1,
            is_small=is_small,
            most_joined=min(min(SHORT_STEPS, self.service.limits.max_steps) * size // length, SHORT_STEPS),
        )

    def _plain_form(self, operation: Operation) -> _Form:
        types = np.dtype(self.model.input.dtype), self.model.output.dtype
        return _Form(self.service.outbox.lane(FrameLane, self.view, self.owner, *types), operation.value)

    def _queue(self, reply: Reply, form: _Form, position: int | None, data: bytes | memoryview) -> None:
        self.changed = reply.number
        reply.due = self.pace.arrive(reply.arrived, form.seconds, len(self.waiting) == 1)
        frame = reply, form, UNNUMBERED if position is None else position, data
        if self._running is None:
            self._running = row = [frame]
            form.lane.add((self, row), (form.operation, frame[2], form.length, self._handle, 1), data)
        else:
            self._line.append(frame)

    def _send_next(self) -> None:
        line = self._line
        self._running = row = [line.popleft()]
        _, form, position, data = row[0]
        operation = form.operation
        if self._retries:
            self._retries -= 1
        elif line:
            advance = 0 if position == UNNUMBERED else form.advance
            while line and len(row) < form.most_joined and line[0][1:3] == (form, position + len(row) * advance):
                row.append(line.popleft())
            if len(row) > 1:
                operation, data = max(operation, _SEQUENCE), b"".join([frame[3] for frame in row])
        form.lane.add((self, row), (operation, position, form.length * len(row), self._handle, len(row)), data)

    async def _run_slowly(self, frame: frames.Step | frames.Chunk, reply: Reply) -> None:
        values = await self.read_input(frame, is_chunk=isinstance(frame, frames.Chunk))
        form, codec = self._check(frame, values), self.service.codec
        await self.reserve(reply, form.reply_bytes)
        if form.is_small:
            return self._queue(reply, form, frame.position, values.tobytes())
        position, values = UNNUMBERED if frame.position is None else frame.position, values.reshape(-1)
        inputs = values if is_ready(self.model, values) else await codec.convert(encode_values, values, self.model)
        rows = Rows(self.view.id, self.owner, new_table(form.operation, position, form.length, self._handle), inputs)
        await codec.add_fingerprints(rows, self._size)
        await self.wait_until(lambda: self._running is None)
        self.changed = reply.number
        reply.due = self.pace.arrive(reply.arrived, form.seconds, len(self.waiting) == 1)
        running = self.engine.run(rows._replace(progress={self.number: (reply.number, self.acked)}))
        self.follow(reply, self._answer_large([(reply, form, position, b"")], values, running))

    # Replies

    def on_applied(self, row: list[_Frame], end: int, durable_step: int, data: bytes | memoryview, at: int) -> None:
        """Makes the replies to a row that took its session to the offset `end`. Its output starts at `data[at]`."""
        form, size = row[0][1], self._size
        offset = end - form.length * len(row)
        for reply, _, _, _ in row:
            before, offset = offset, offset + form.length
            step = offset // size
            fields: Fields = {"step": step, "durable_step": durable_step if durable_step < step else step}
            reply.answer = fields
            if form.operation > _SEQUENCE:
                fields["offset"] = offset
                if form.operation == _DELETE:
                    reply.answer = {"step": step}
            if (steps := step - before // size) and (wanted := form.reply) is not None:
                output, at = data[at : at + steps * form.step_bytes], at + steps * form.step_bytes
                shape = (self._width,) if form.one_axis else (steps, self._width)
                if wanted.by_name or not form.is_small:
                    fields.update(wanted.fields(np.frombuffer(output, wanted.dtype).reshape(shape)))
                else:
                    fields["output"] = {"dtype": wanted.dtype, "shape": shape, "data": output}

    def add_clipped(self, row: list[_Frame], outcome: Outcome, index: int, on_host: int = 0) -> None:
        """Those on the device count in the frame that completes their step."""
        results, first = outcome.results, 0
        last_step = results.step.item(index) - results.steps.item(index)
        for reply, form, _, data in row:
            assert isinstance(reply.answer, dict)
            count = on_host + count_clipped_input(self.model, np.frombuffer(data, form.lane.dtype)[None]).item()
            stop = reply.answer["step"] - last_step
            if outcome.clipped is not None:
                count += int(outcome.clipped[index, first : max(stop, 1) if len(row) == 1 else stop].sum())
            reply.answer |= self.service.clipped_field(self.view, count)
            first = stop

    def on_refused(self, row: list[_Frame], outcome: Outcome, index: int) -> None:
        if len(row) > 1 and outcome.error is None:  # The frames before the one at fault must still apply.
            self._line.extendleft(reversed(row))
            self._retries = len(row)
            return
        for frame in row:
            frame[0].answer = self._refusal(frame, outcome, index)

    def after_row(self) -> None:
        row, self._running = self._running, None
        if self.has_ended:
            if row is not None and len(row) > 1:
                self.leave()
        elif self._line:
            self._send_next()

    def _refusal(self, frame: _Frame, outcome: Outcome, index: int) -> Fields | QlstmError:
        if outcome.error is not None:
            return self.report(outcome.error)
        _, form, named, data = frame
        _, status, step, offset, *_ = outcome.table[:, index].tolist()
        error, position = refusal(self._id, status, named, step), {"step": step, "offset": offset}
        if status == Status.STEP_MISMATCH:
            unit = "offset" if form.operation == _CHUNK else "step"
            found = f"the session is at {unit} {position[unit]}, but the frame names {named}"
            error = StepConflict(f"{found} and is not a repeat", step)
        elif status in (Status.NOT_FINITE, Status.OUT_OF_RANGE) and len(data):
            try:
                encode_values(np.frombuffer(data, form.lane.dtype), self.model)
            except InvalidInput as exact:
                error = exact.with_traceback(None)
        return error_fields(self.report(error)) | (position if isinstance(error, StepConflict) else {})

    async def _answer_large(self, row: list[_Frame], values: Array, running: asyncio.Future[Outcome]) -> None:
        outcome, codec, wanted = await running, self.service.codec, row[0][1].reply
        _, status, _, offset, durable_step, steps, _ = outcome.table[:, 0].tolist()
        if status > _REPEATED or wanted is None:
            self.on_refused(row, outcome, 0)
        else:
            output = await codec.convert(wanted.decode, outcome.output[0, :steps])
            on_host = await codec.convert(partial(count_clipped_input, self.model), values[None])
            self.on_applied(row, offset, durable_step, output.reshape(-1).view(np.uint8).data, 0)
            self.add_clipped(row, outcome, 0, on_host.item())
        self.send_replies()

    # Attaching

    async def _find(self, first: frames.Attach, may_create: bool) -> tuple[ModelView, int]:
        """The session's model and token, or the model of a session that is to be created and ANY_TOKEN."""
        if first.id is not None:
            with suppress(*(UnknownSession, SessionExpired) if may_create else ()):
                describe = partial(self.engine.call.describe, Key(self.owner, first.id), first.token or ANY_TOKEN)
                found = await when_queue_has_room(describe)
                return self.engine.model(found.model_id), found.token
        assert first.model is not None
        return await self.engine.find_model(first.model, first.version, self.owner), ANY_TOKEN

    def _not_attached(self, status: int) -> QlstmError:
        if status == Status.TOO_MANY_SESSIONS:
            reached = f"the limit of {self.service.limits.max_sessions} sessions, or your share of it, is reached"
            return Overloaded(f"{reached}; delete some or raise --max-sessions", code="too_many_sessions")
        if status == Status.MODEL_MISMATCH:
            return Conflict(f"session {self._id!r} exists with another model or version", code="model_mismatch")
        return refusal(self._id, status, 0, 0)
