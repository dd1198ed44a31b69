"""What the simple and the packed use of /v1/stream share."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from qlstm.api.ports import ReplyForm, check_sample_rate, join_inputs
from qlstm.api.schemas import InferRequest, check_fields, check_one_input
from qlstm.api.stream import frames
from qlstm.api.stream.progress import Progress
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Array
from qlstm.model.clipping import clips_input
from qlstm.sessions.errors import OverLimit
from qlstm.sessions.messages import ModelView, Outcome, Rows

if TYPE_CHECKING:
    from qlstm.api.stream.connection import Connection

Fields = dict[str, Any]

PROTOCOL = 1
MAX_IN_FLIGHT = 64
ROW_BYTES = 41  # A row's status, steps, offset, count and clipped values in a reply


class Reply:
    """A frame's place among the replies, and the memory that it holds until its reply is sent."""

    __slots__ = ("answer", "arrived", "frame_bytes", "reply_bytes")

    def __init__(self, frame_bytes: int) -> None:
        self.frame_bytes, self.reply_bytes, self.arrived = frame_bytes, 0, perf_counter()
        self.answer: Fields | QlstmError | None = None


class Conversation:
    """The frames of one connection after its first, for one model version.

    An operation returns once its work is queued, so that the next frame need not wait. It completes its reply later.
    """

    operations: ClassVar[Mapping[str, Callable[[Any, Fields, Reply], Awaitable[None]]]]

    def __init__(self, connection: "Connection", owner: str, progress: Progress) -> None:
        self.connection, self._owner, self._progress = connection, owner, progress
        self._service = service = connection.service
        self._sessions, self._codec, self._limits = service.sessions, service.codec, service.sessions.limits
        self._view: ModelView = progress.model
        self.model = progress.model.model

    def greeting(self) -> Fields:
        return {
            "protocol": PROTOCOL,
            "model": self._view.name,
            "version": self._view.version,
            "input_size": self.model.input.size,
            "output_size": self.model.output.size,
            "inputs": [port.describe() for port in self.model.inputs],
            "outputs": [port.describe() for port in self.model.outputs],
            "sample_rate": self.model.sample_rate,
            "gives_audio": self.model.gives_audio,
            "lag": self.model.lag,
            "max_rows": self._view.max_rows,
            "max_frame_bytes": self._limits.max_body_bytes,
            "max_in_flight": MAX_IN_FLIGHT,
        }

    def take_quickly(self, message: bytes, reply: Reply) -> bool:
        """Queues a usual frame without waiting. After False, the frame goes to its operation."""
        return False

    async def sync(self, fields: Fields, reply: Reply) -> None:
        check_fields(frames.Sync, fields)
        progress = self._progress
        if not progress.acknowledges or progress.acked == progress.taken - 1:
            await self.connection.earlier_replies_sent()
            await self.connection.streams.checkpointer.sync(progress)
            progress.durable = progress.taken
        self.connection.complete(reply, {})

    async def _input(self, frame: InferRequest, *, chunk: bool = False) -> tuple[Array, ReplyForm]:
        check_one_input(frame)
        check_sample_rate(self.model, frame.sample_rate)
        model, named = self.model, frame.inputs
        values = frame.input if named is None else await join_inputs(self._codec, model, named, chunk=chunk)
        return values, ReplyForm(model, values, frame.output_dtype, frame.by_name, named is not None)

    async def _make_room(self, reply: Reply, rows: int, length: int, form: ReplyForm) -> None:
        """Waits for the memory of the reply to so many rows of `length` values."""
        steps = rows * -(-length // self.model.input.size)
        size = form.count(steps) * form.itemsize + rows * ROW_BYTES
        if size > (limit := self._limits.max_body_bytes):
            message = f"the reply would take {size} bytes and the limit is {limit} (--max-body-bytes)"
            raise OverLimit(f"{message}; send the input in several frames")
        if steps > (limit := self._limits.max_steps):
            message = f"the input has {steps} steps and the limit is {limit} (--max-steps)"
            raise OverLimit(f"{message}; send it in parts", code="too_many_steps")
        if (wait := self.connection.replies.take(size)) is not None:
            await wait
        reply.reply_bytes = size

    def _submit(self, rows: Rows) -> Awaitable[Outcome]:
        """For rows that have a single outcome, and that go by themselves."""
        delivered: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._sessions.submit(rows, lambda outcome: None if delivered.done() else delivered.set_result(outcome))
        return delivered

    def _may_clip(self, values: Array) -> bool:
        return clips_input(self.model, values)


def wrong_shape(values: Array, expected: str) -> InvalidInput:
    return InvalidInput(f"input has shape {list(np.shape(values))}; expected {expected}", code="wrong_shape")
