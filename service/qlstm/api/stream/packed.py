"""The packed use of /v1/stream: any number of sessions in a frame, each with its own status."""

import asyncio
from collections import Counter
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from qlstm.api.ports import ReplyForm
from qlstm.api.schemas import MAX_TOKEN, SESSION_ID
from qlstm.api.stream import frames
from qlstm.api.stream.stream import Fields, Reply, Stream, wrong_shape
from qlstm.errors import InvalidInput
from qlstm.model import Array
from qlstm.model.clipping import clips_input, count_clipped_input
from qlstm.sessions.errors import OverLimit
from qlstm.sessions.inputs import encode_rows, is_ready
from qlstm.sessions.messages import (
    ANY_TOKEN,
    NO_HANDLE,
    UNNUMBERED,
    Flags,
    Integers,
    Operation,
    Outcome,
    Rows,
    Status,
    new_table,
)


class Packed(Stream):
    decoder = frames.Decoder(
        frames.Open, frames.StepRows, frames.ChunkRows, frames.ResetRows, frames.CloseRows, frames.Sync
    )

    async def start(self, first: frames.Hello) -> Fields:
        self._granted = GrantedHandles(self.service.limits.slots)
        await self.engine.call.check_ready(store=False)
        await self.engine.call.await_moves(self.owner, first.model)
        self.begin(await self.engine.find_model(first.model, first.version, self.owner), first.sample_rate)
        return {}

    def leave(self) -> None:
        self.end(self._granted.named_after(self.acked if self.acknowledges else self.taken))

    def open(self, frame: frames.Open, reply: Reply) -> None:
        if not frame.ids:
            raise InvalidInput("ids is empty; expected at least one session id", code="invalid_field")
        count, times = self._check_rows(len(frame.ids)), Counter(frame.ids)
        named_tokens = frames.column(frame.tokens, "tokens", ANY_TOKEN, count)
        if ((named_tokens < 0) | (named_tokens > MAX_TOKEN)).any():
            message = f"tokens holds what is no token; expected numbers from 0 to {MAX_TOKEN}"
            raise InvalidInput(message, code="out_of_range")
        status = np.where([times[each] > 1 for each in frame.ids], Status.DUPLICATE, Status.OK).astype(np.uint8)
        status[[not SESSION_ID.fullmatch(each) for each in frame.ids]] = Status.INVALID_ID
        valid = np.flatnonzero(status == Status.OK)
        opening = self.engine.call.open(
            self.number,
            [frame.ids[row] for row in valid.tolist()],
            named_tokens[valid],
            create=frame.create is not False,
            resume=bool(frame.resume),
            ttl=frame.ttl,
            offsets=frames.column(frame.offsets, "offsets", UNNUMBERED, count)[valid],
        )

        async def answer() -> None:
            opened = await opening
            self._granted.grant(opened.handles[opened.handles != NO_HANDLE])
            self.pace.sessions += int(np.count_nonzero(opened.handles != NO_HANDLE))
            handles, lost = np.full(count, NO_HANDLE, np.int64), np.zeros_like(status)
            tokens, steps, offsets = np.zeros((3, count), np.int64)
            status[valid], handles[valid], tokens[valid] = opened.status, opened.handles, opened.tokens
            steps[valid], offsets[valid], lost[valid] = opened.step, opened.offset, opened.steps_lost
            positions: Fields = {"steps": steps, "offsets": offsets, "steps_lost": lost}
            if versions := {valid.item(row): version for row, version in opened.versions.items()}:
                positions["versions"] = [versions.get(row) for row in range(count)]
            self.complete(reply, {"status": status, "handles": handles, "tokens": tokens, **positions})

        self.note_ack()
        self.follow(reply, answer()).add_done_callback(
            lambda _: opening.cancel() or opening.cancelled() or opening.exception()
        )

    def run(self, frame: frames.StepRows | frames.ChunkRows, reply: Reply) -> None:
        self.take_slowly(reply, self._run(frame, reply))

    def reset(self, frame: frames.ResetRows, reply: Reply) -> None:
        handles = self._handles(frame.handles)
        steps = frames.column(frame.steps, "steps", UNNUMBERED, len(handles))
        running = self._submit(self._rows(Operation.RESET, steps, handles), reply)

        async def answer() -> None:
            outcome = await running
            positions = {"steps": outcome.results.step, "offsets": outcome.results.offset}
            self.complete(reply, _common_fields(outcome) | positions)

        self.follow(reply, answer())

    def close(self, frame: frames.CloseRows, reply: Reply) -> None:
        received = self.acked if self.acknowledges else self.taken
        handles, early = self._granted.closable(self._handles(frame.handles), received)
        self.note_ack()
        closing = self.engine.run(self._rows(Operation.DELETE, UNNUMBERED, handles))

        async def answer() -> None:
            outcome = await closing
            status = _common_fields(outcome)["status"]
            status[early] = Status.UNACKNOWLEDGED
            self.pace.sessions = max(self.pace.sessions - int(np.count_nonzero(status == Status.OK)), 0)
            self.complete(reply, {"status": status, "steps": outcome.results.step})

        self.follow(reply, answer())

    operations: ClassVar = {
        frames.Open: open,
        frames.StepRows: run,
        frames.ChunkRows: run,
        frames.ResetRows: reset,
        frames.CloseRows: close,
        frames.Sync: Stream.sync,
    }

    async def _run(self, frame: frames.StepRows | frames.ChunkRows, reply: Reply) -> None:
        model, codec, handles = self.model, self.service.codec, self._handles(frame.handles)
        values = await self.read_input(frame, is_chunk=isinstance(frame, frames.ChunkRows))
        form, count, size = self.reply_form(frame, values), len(handles), model.input.size
        if isinstance(frame, frames.ChunkRows):
            if values.ndim != 2 or len(values) != count or not values.size:
                raise wrong_shape(values, f"[{count}, values], with a row for each handle")
            operation, positions = Operation.CHUNK, frames.column(frame.offsets, "offsets", UNNUMBERED, count)
        else:
            if values.ndim not in (2, 3) or (len(values), values.shape[-1]) != (count, size) or not values.size:
                raise wrong_shape(values, f"[{count}, {size}] or [{count}, steps, {size}], with a row for each handle")
            operation = Operation.STEP if values[0].size == size else Operation.SEQUENCE
            positions = frames.column(frame.steps, "steps", UNNUMBERED, count)
        await self.reserve(reply, self.reply_size(count, length := values[0].size, form))
        rows, inputs = self._rows(operation, positions, handles, length), values.reshape(count, length)
        if not is_ready(model, inputs):
            inputs = await codec.convert(encode_rows, inputs, model, rows.columns, operation != Operation.CHUNK)
        rows = rows._replace(values=inputs.reshape(-1), output_dtype=form.dtype, live=not self.pace.is_flat_out)
        await codec.add_fingerprints(rows, size)
        self.pace.arrive_packed(reply.arrived, length / (model.sample_rate or np.inf), count, len(self.waiting) == 1)
        as_sent = values if clips_input(model, values) else values[:0]  # The rest need not stay in memory.
        self.follow(reply, self._answer(reply, self._submit(rows, reply), operation, as_sent, form))

    async def _answer(
        self, reply: Reply, running: asyncio.Future[Outcome], operation: Operation, as_sent: Array, form: ReplyForm
    ) -> None:
        outcome, codec = await running, self.service.codec
        fields, results, output = _common_fields(outcome), outcome.results, outcome.output
        if form.converts:
            output = await codec.convert(form.decode, output)
        clipped = None if outcome.clipped is None else outcome.clipped.sum(axis=1)
        if len(as_sent):
            on_host = await codec.convert(partial(count_clipped_input, self.model), as_sent)
            clipped = on_host * (results.status <= Status.REPEATED) + (0 if clipped is None else clipped)
        if clipped is not None and self.service.clipped_field(self.view, int(clipped.sum())):
            fields["clipped"] = clipped
        if operation == Operation.CHUNK:
            fields |= {"offsets": results.offset, "counts": results.steps}
        # A reply's shape follows from its frame alone, whatever the rows completed.
        steps = -(-int(np.prod(as_sent.shape[1:])) // self.model.input.size)
        if (missing := steps - output.shape[1]) > 0:
            output = np.pad(output, ((0, 0), (0, missing), (0, 0)))
        output = output[:, 0] if operation == Operation.STEP and as_sent.ndim == 2 else output[:, :steps]
        self.complete(reply, fields | {"steps": results.step} | form.fields(output))

    def _rows(self, operation: Operation, positions: Integers | int, handles: Integers, length: int = 0) -> Rows:
        table = new_table(operation, positions, length, handles)
        return Rows(self.view.id, self.owner, table, np.empty(0, self.model.input.dtype), packed=True)

    def _submit(self, rows: Rows, reply: Reply) -> asyncio.Future[Outcome]:
        """For rows that may change their sessions."""
        self.changed, handles = reply.number, rows.columns.session
        handles[:] = self._granted.advance(handles, reply.number)
        return self.engine.run(rows._replace(progress={self.number: (reply.number, self.acked)}))

    def _handles(self, tensor: frames.Tensor) -> Integers:
        self._check_rows(len(handles := frames.integers(tensor, "handles")))
        return handles

    def _check_rows(self, count: int) -> int:
        if count > (limit := self.view.max_rows):
            raise OverLimit(f"the frame has {count} rows and the limit is {limit}; send them in several frames")
        return count


def _common_fields(outcome: Outcome) -> Fields:
    if outcome.error is not None:
        raise outcome.error
    results = outcome.results
    return {"status": results.status.astype(np.uint8), "durable_steps": np.minimum(results.durable_step, results.step)}


class GrantedHandles:
    """The handles that one connection was given, with the last frame that named each."""

    def __init__(self, all_slots: int) -> None:
        # A slot is a handle's remainder. For each that this connection has used, in rising order: the handle last
        # given, and its last frame. The first entry matches no handle, so every search finds one.
        self._all_slots = all_slots
        self._slots, self._granted = np.full((2, 1), NO_HANDLE, np.int64)
        self._last_frame = np.zeros(1, np.int64)

    def grant(self, handles: Integers) -> None:
        slots = handles % self._all_slots
        if len(new := np.unique(slots[self._slots[self._places(handles)] != slots])):
            before = self._slots.searchsorted(new)
            self._slots = np.insert(self._slots, before, new)
            self._granted = np.insert(self._granted, before, NO_HANDLE)
            self._last_frame = np.insert(self._last_frame, before, 0)
        places = self._places(handles)
        self._last_frame[places[self._granted[places] != handles]] = 0
        self._granted[places] = handles

    def advance(self, handles: Integers, frame: int) -> Integers:
        """Notes that a frame changes these sessions. Handles that were not granted become NO_HANDLE."""
        places = self._places(handles)
        own = self._granted[places] == handles
        self._last_frame[places[own & (handles != NO_HANDLE)]] = frame
        return np.where(own, handles, NO_HANDLE)

    def closable(self, handles: Integers, received: int) -> tuple[Integers, Flags]:
        """The handles that may be closed, NO_HANDLE for the others, and which of those have outputs on their way."""
        places = self._places(handles)
        own = (self._granted[places] == handles) & (handles != NO_HANDLE)
        early = own & (self._last_frame[places] > received)
        return np.where(own & ~early, handles, NO_HANDLE), early

    def named_after(self, frame: int) -> Integers:
        return self._granted[self._last_frame > frame]

    def _places(self, handles: Integers) -> NDArray[np.intp]:
        """Where each handle's slot is, if it is here. A grant moves them."""
        return self._slots.searchsorted(handles % self._all_slots, "right") - 1
