"""The packed use of /v1/stream: any number of sessions in a frame, each with its own status."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from qlstm.api.ports import ReplyForm, check_sample_rate
from qlstm.api.schemas import SESSION_ID, check_fields
from qlstm.api.stream import frames
from qlstm.api.stream.clipping import clipped_counts
from qlstm.api.stream.conversation import Conversation, Fields, Reply, wrong_shape
from qlstm.api.stream.progress import GrantedHandles, PackedProgress
from qlstm.errors import InvalidInput
from qlstm.model import Array
from qlstm.sessions.inputs import encode_rows, is_ready
from qlstm.sessions.messages import NO_HANDLE, UNNUMBERED, Integers, Opened, Operation, Outcome, Rows, Status

if TYPE_CHECKING:
    from qlstm.api.stream.connection import Connection


class Packed(Conversation):
    def __init__(self, connection: "Connection", owner: str, progress: PackedProgress) -> None:
        super().__init__(connection, owner, progress)
        self._granted = progress.granted = GrantedHandles(self._limits.slots)

    @classmethod
    async def hello(cls, connection: "Connection", owner: str, fields: Fields) -> "Packed":
        frame, sessions = check_fields(frames.Hello, fields), connection.service.sessions
        await sessions.check_ready(store=False)
        view = await sessions.find_model(frame.model, frame.version, owner)
        check_sample_rate(view.model, frame.sample_rate)
        return cls(connection, owner, connection.begin(PackedProgress, view))

    async def open(self, fields: Fields, reply: Reply) -> None:
        frame = check_fields(frames.Open, fields)
        if not frame.ids:
            raise InvalidInput("ids is empty; expected at least one session id", code="invalid_field")
        frames.check_rows(len(frame.ids), self._view.max_rows)
        tokens, times = frames.tokens(frame.tokens, len(frame.ids)), Counter(frame.ids)
        status = np.where([times[each] > 1 for each in frame.ids], Status.DUPLICATE, Status.OK).astype(np.uint8)
        status[[not SESSION_ID.fullmatch(each) for each in frame.ids]] = Status.INVALID_ID
        valid = np.flatnonzero(status == Status.OK)
        ids, tokens = [frame.ids[row] for row in valid.tolist()], tokens[valid]
        create, resume = frame.create is not False, bool(frame.resume)

        async def answer(opened: Opened) -> Fields:
            self._granted.grant(opened.handles[opened.handles != NO_HANDLE])
            handles, lost = np.full(len(status), NO_HANDLE, np.int64), np.zeros_like(status)
            tokens, steps, offsets = np.zeros((3, len(status)), np.int64)
            status[valid], handles[valid], tokens[valid] = opened.status, opened.handles, opened.tokens
            steps[valid], offsets[valid], lost[valid] = opened.step, opened.offset, opened.steps_lost
            positions = {"steps": steps, "offsets": offsets, "steps_lost": lost}
            return {"status": status, "handles": handles, "tokens": tokens, **positions}

        stream = self._progress.number
        opening = self._sessions.open(
            self._view, self._owner, ids, stream, create=create, resume=resume, ttl=frame.ttl, tokens=tokens
        )
        self.connection.complete_later(reply, opening, answer)

    async def step(self, fields: Fields, reply: Reply) -> None:
        frame = check_fields(frames.StepRows, fields)
        handles, size = self._handles(frame.handles), self.model.input.size
        values, form = await self._input(frame)
        rows, axes = len(handles), values.ndim
        if axes not in (2, 3) or (len(values), values.shape[-1]) != (rows, size) or not values.size:
            raise wrong_shape(values, f"[{rows}, {size}] or [{rows}, steps, {size}], with a row for each handle")
        steps = values[0].size // size

        def own_fields(outcome: Outcome) -> Fields:
            output = _widened(outcome.output, steps)
            return {"steps": outcome.step, **form.fields(output if axes == 3 else output[:, 0])}

        operation = Operation.STEP if steps == 1 else Operation.SEQUENCE
        await self._run(reply, operation, handles, frames.starts(frame.steps, "steps", rows), values, form, own_fields)

    async def chunk(self, fields: Fields, reply: Reply) -> None:
        frame = check_fields(frames.ChunkRows, fields)
        handles = self._handles(frame.handles)
        values, form = await self._input(frame, chunk=True)
        if values.ndim != 2 or len(values) != len(handles) or not values.size:
            raise wrong_shape(values, f"[{len(handles)}, values], with a row for each handle")
        steps = -(-values.shape[1] // self.model.input.size)

        def own_fields(outcome: Outcome) -> Fields:
            output = form.fields(_widened(outcome.output, steps))
            return {"steps": outcome.step, "offsets": outcome.offset, "counts": outcome.counts, **output}

        offsets = frames.starts(frame.offsets, "offsets", len(handles))
        await self._run(reply, Operation.CHUNK, handles, offsets, values, form, own_fields)

    async def reset(self, fields: Fields, reply: Reply) -> None:
        frame = check_fields(frames.ResetRows, fields)
        handles = self._handles(frame.handles)
        steps = frames.starts(frame.steps, "steps", len(handles))

        async def answer(outcome: Outcome) -> Fields:
            return _common_fields(outcome) | {"steps": outcome.step, "offsets": outcome.offset}

        self.connection.complete_later(reply, self._queue(Operation.RESET, self._advance(handles), steps), answer)

    async def close(self, fields: Fields, reply: Reply) -> None:
        handles, progress = self._handles(check_fields(frames.CloseRows, fields).handles), self._progress
        handles, early = self._granted.closable(handles, progress.acked if progress.acknowledges else progress.taken)

        async def answer(outcome: Outcome) -> Fields:
            status = _common_fields(outcome)["status"].copy()
            status[early] = Status.UNACKNOWLEDGED
            return {"status": status, "steps": outcome.step}

        closing = self._queue(Operation.DELETE, handles, np.full(len(handles), UNNUMBERED, np.int64))
        self.connection.complete_later(reply, closing, answer)

    async def _run(
        self,
        reply: Reply,
        operation: Operation,
        handles: Integers,
        starts: Integers,
        values: Array,
        form: ReplyForm,
        own_fields: Callable[[Outcome], Fields],
    ) -> None:
        model, codec, values = self.model, self._codec, values.reshape(len(handles), -1)
        await self._make_room(reply, *values.shape, form)
        inputs, faults = values, None
        if not is_ready(model, values):
            inputs, faults = await codec.convert(encode_rows, values, model, operation != Operation.CHUNK)
        as_sent = values if self._may_clip(values) else None

        async def answer(outcome: Outcome) -> Fields:
            fields = _common_fields(outcome)
            if form.converts:
                outcome = outcome._replace(output=await codec.convert(form.decode, outcome.output))
            clipped = None if outcome.clipped is None else outcome.clipped.sum(axis=1)
            if as_sent is not None:
                on_host = await codec.convert(clipped_counts, as_sent, model, outcome.status)
                clipped = on_host if clipped is None else clipped + on_host
            if clipped is not None and (total := int(clipped.sum())):
                self._sessions.count_clipped(self._view.name, total)
                fields["clipped"] = clipped
            return fields | own_fields(outcome)

        running = self._queue(operation, self._advance(handles), starts, inputs, faults, form.dtype)
        self.connection.complete_later(reply, running, answer)

    def _queue(
        self,
        operation: Operation,
        handles: Integers,
        starts: Integers,
        inputs: Array | None = None,
        faults: Array | None = None,
        output_dtype: str | None = None,
    ) -> Awaitable[Outcome]:
        count = len(handles)
        values = np.empty(0, self.model.input.dtype) if inputs is None else inputs.reshape(-1)
        operations, lengths = np.full(count, operation, np.uint8), np.full(count, len(values) // count, np.int64)
        rows = Rows(self._view, self._owner, operations, starts, lengths, values, handles, faults=faults, packed=True)
        rows.output_dtype = output_dtype
        return self._submit(rows)

    def _advance(self, handles: Integers) -> Integers:
        self._progress.note_change()
        return self._granted.advance(handles, self._progress.taken)

    def _handles(self, tensor: object) -> Integers:
        handles = frames.integers(tensor, "handles")
        frames.check_rows(len(handles), self._view.max_rows)
        return handles

    operations: ClassVar = {
        "open": open,
        "step": step,
        "chunk": chunk,
        "reset": reset,
        "close": close,
        "sync": Conversation.sync,
    }


def _common_fields(outcome: Outcome) -> Fields:
    if outcome.error is not None:
        raise outcome.error
    return {"status": outcome.status, "durable_steps": np.minimum(outcome.durable_step, outcome.step)}


def _widened(output: Array, steps: int) -> Array:
    """A reply's shape follows from its frame alone, whatever the rows completed."""
    missing = steps - output.shape[1]
    return np.pad(output, ((0, 0), (0, missing), (0, 0))) if missing > 0 else output[:, :steps]
