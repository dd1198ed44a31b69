"""The steps of HTTP requests on their way to the sessions, and the checks that come before."""

import asyncio
import copy
from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from fastapi import Depends

from qlstm.api.codec import INLINE_ARRAY_SIZE
from qlstm.api.http.messages import WireRequest
from qlstm.api.outbox import Gatherer
from qlstm.api.ports import ReplyForm
from qlstm.api.service import Service
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Array, Model
from qlstm.model.clipping import clips_input, count_clipped_input
from qlstm.sessions.errors import OverLimit, refusal
from qlstm.sessions.messages import UNNUMBERED, Key, ModelView, Outcome, Sessions, Status

JSON_NUMBER_BYTES = 24
_LAST_SUCCESS = int(Status.REPEATED)


class Stepped(NamedTuple):
    """A request that has applied, or was a repeat."""

    output: Array  # [T,O]
    step: int
    token: int
    clipped: int  # By the device


Answer = Callable[[Stepped | QlstmError], None]


class Stepper:
    """The routes and the fast way both come through here, so that steps keep their order of arrival."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._gatherer: Gatherer[tuple[Answer, str, int]] = Gatherer(service.sessions, _answer_each)
        self.flush = self._gatherer.flush

    def submit(
        self, model: ModelView, key: Key, operation: int, inputs: Array, step: int | None, token: int, answer: Answer
    ) -> None:
        """`inputs` are as `Model.encode` gives them."""
        position = UNNUMBERED if step is None else step
        data = inputs.tobytes() if inputs.size <= INLINE_ARRAY_SIZE else inputs.ravel().view(np.uint8).data
        ticket = (answer, key.id, position)
        self._gatherer.add(model, key.owner, key.id, operation, position, data, inputs.dtype, ticket, token)

    def advance(
        self, model: ModelView, key: Key, operation: int, inputs: Array, step: int | None, token: int
    ) -> asyncio.Future[Stepped]:
        future: asyncio.Future[Stepped] = asyncio.get_running_loop().create_future()
        self.submit(model, key, operation, inputs, step, token, partial(_settle, future))
        return future

    def clipped_field(self, served: ModelView, values: Array, on_device: int) -> dict[str, int]:
        """For the reply to few steps that have applied. `values` are as they were sent."""
        return self._note_clipped(served, on_device + _count_clipped(values, served.model))

    async def large_clipped_field(self, served: ModelView, values: Array, on_device: int) -> dict[str, int]:
        on_host = await self._service.codec.convert(_count_clipped, values, served.model)
        return self._note_clipped(served, on_device + on_host)

    def _note_clipped(self, served: ModelView, count: int) -> dict[str, int]:
        if not count:
            return {}
        self._service.sessions.count_clipped(served.name, count)
        return {"clipped": count}


async def _stepper(request: WireRequest) -> Stepper:
    stepper: Stepper = request.state.stepper
    return stepper


async def _sessions(request: WireRequest) -> Sessions:
    request.state.stepper.flush()  # Steps that came before this request stay ahead of it.
    return request.service.sessions


TheStepper = Annotated[Stepper, Depends(_stepper)]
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


def _count_clipped(values: Array, model: Model) -> int:
    return int(count_clipped_input(model, values[None])[0]) if clips_input(model, values) else 0


def _answer_each(outcome: Outcome, tickets: list[tuple[Answer, str, int]]) -> None:
    columns = outcome.status.tolist(), outcome.step.tolist(), outcome.counts.tolist(), outcome.token.tolist()
    rows = zip(tickets, *columns, outcome.clipped_by_row(), strict=True)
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
