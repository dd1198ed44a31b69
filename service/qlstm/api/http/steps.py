"""Checks the steps of HTTP requests, and submits them to the engine."""

import asyncio
import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from fastapi import Depends

from qlstm.api.codec import INLINE_ARRAY_SIZE
from qlstm.api.http.messages import WireRequest
from qlstm.api.outbox import Lane
from qlstm.api.ports import ReplyForm
from qlstm.api.service import Service
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Array, Model
from qlstm.model.clipping import clips_input, count_clipped_input
from qlstm.sessions.errors import OverLimit, refusal
from qlstm.sessions.messages import UNNUMBERED, Key, ModelView, Outcome, Rows, Status, new_table

if TYPE_CHECKING:
    from qlstm.sessions.service import Sessions
else:
    Sessions = Any

JSON_NUMBER_BYTES = 24
_LAST_SUCCESS = int(Status.REPEATED)


class Stepped(NamedTuple):
    """The result of a request that has applied, or was a repeat."""

    output: Array  # [T,O]
    step: int
    token: int
    clipped: int  # The number of values that the device clipped


Answer = Callable[[Stepped | QlstmError], None]
_Ticket = tuple[Answer, str, int]  # The callback, the session's id, and the step that the request names


class StepLane(Lane[_Ticket]):
    first_rows = 64  # These go early, so that the store works while the other requests are read.

    def prepare(self, rows: Rows, tickets: list[_Ticket]) -> Rows:
        return rows._replace(ids=[ticket[1] for ticket in tickets])

    def answer(self, outcome: Outcome, tickets: list[_Ticket]) -> None:
        _answer_each(outcome, tickets)


def submit(
    service: Service,
    model: ModelView,
    key: Key,
    operation: int,
    inputs: Array,
    step: int | None,
    token: int,
    answer: Answer,
) -> None:
    """Queues a small, encoded input. The routes and the fast way both use this, so steps keep their order."""
    position, lane = UNNUMBERED if step is None else step, service.outbox.lane(StepLane, model, key.owner, inputs.dtype)
    lane.add((answer, key.id, position), (operation, position, inputs.size, token, 1), inputs.tobytes())


async def advance(
    service: Service, model: ModelView, key: Key, operation: int, inputs: Array, step: int | None, token: int
) -> Stepped:
    future: asyncio.Future[Stepped] = asyncio.get_running_loop().create_future()
    if inputs.size <= INLINE_ARRAY_SIZE:
        submit(service, model, key, operation, inputs, step, token, partial(_settle, future))
        return await future
    position = UNNUMBERED if step is None else step
    rows = Rows(model.id, key.owner, new_table(operation, position, inputs.size, token), inputs.reshape(-1), [key.id])
    await service.codec.add_fingerprints(rows, model.model.input.size)
    service.outbox.flush(StepLane)
    _answer_each(await service.engine.run(rows), [(partial(_settle, future), key.id, position)])
    return await future


async def clipped_field(service: Service, served: ModelView, values: Array, on_device: int) -> dict[str, int]:
    """Returns the reply's `clipped` field for steps that have applied. `values` are the input as it was sent."""
    return service.clipped_field(served, on_device + await service.codec.convert(count_clipped, values, served.model))


async def _sessions(request: WireRequest) -> Sessions:
    request.service.outbox.flush(StepLane)  # Steps that came before this request stay ahead of it.
    return request.service.engine.call


TheSessions = Annotated[Sessions, Depends(_sessions)]


def check_shape(model: Model, values: Array, axes: tuple[int, ...], expected: str) -> None:
    if values.ndim not in axes or values.shape[-1] != model.input.size:
        message = f"input has shape {list(values.shape)}; expected {expected.format(model.input.size)}"
        raise InvalidInput(message, code="wrong_shape")


def reply_bytes(service: Service, model: Model, values: Array, form: ReplyForm, as_json: bool) -> int:
    """The memory that the reply will take. One that could not be sent is refused before anything advances."""
    outputs, limit = form.count(values.size // model.input.size), service.codec.max_values
    if outputs > limit and as_json:
        message = f"the reply would have {outputs} values and JSON carries at most {limit}"
        raise OverLimit(
            f"{message}; send the input in parts, or use msgpack or /v2 binary data", code="too_many_values"
        )
    return outputs * (JSON_NUMBER_BYTES if as_json else form.itemsize)


def count_clipped(values: Array, model: Model) -> int:
    return int(count_clipped_input(model, values[None])[0]) if clips_input(model, values) else 0


def _answer_each(outcome: Outcome, tickets: list[_Ticket]) -> None:
    _, statuses, steps, _, _, counts, tokens = outcome.table.tolist()
    on_device = [0] * len(tickets) if outcome.clipped is None else outcome.clipped.sum(axis=1).tolist()
    rows = zip(tickets, statuses, steps, counts, tokens, on_device, strict=True)
    for row, ((answer, session_id, position), status, step, count, token, clipped) in enumerate(rows):
        if status <= _LAST_SUCCESS:
            answer(Stepped(outcome.output[row, :count], step, token, clipped))
        elif outcome.error is not None:
            answer(copy.copy(outcome.error))  # A route may change its error's status.
        else:
            answer(refusal(session_id, status, position, step))


def _settle(future: asyncio.Future[Stepped], result: Stepped | QlstmError) -> None:
    if future.cancelled():
        return
    if isinstance(result, QlstmError):
        future.set_exception(result)
    else:
        future.set_result(result)
