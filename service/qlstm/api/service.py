"""What all requests and streams of one worker share."""

import asyncio
import logging
import ssl
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from prometheus_client import Counter, Gauge

from qlstm.api.access import Access
from qlstm.api.codec import Codec
from qlstm.api.engine_client import EngineClient
from qlstm.api.outbox import Outbox
from qlstm.api.timing import LabelledDurations, LiveStreams
from qlstm.api.transport.board import Board, Counted
from qlstm.api.transport.memory import Budget
from qlstm.api.transport.peers import Peers
from qlstm.errors import QlstmError
from qlstm.sessions.errors import Overloaded, StepConflict
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import ModelView

log = logging.getLogger(__name__)

T = TypeVar("T")

_QUEUE_RETRY_SECONDS = 0.005
_ALERTING_CODES = (
    "internal_error",
    "device_error",
    "store_unavailable",
    "queue_full",
    "too_many_connections",
    "at_capacity",
)


class Service:
    def __init__(
        self,
        engine: EngineClient,
        limits: Limits,
        access: Access,
        tls: ssl.SSLContext | None = None,
        board: Board | None = None,
    ) -> None:
        self.engine, self.limits, self.access, self.tls = engine, limits, access, tls
        self.outbox, self.live = Outbox(engine), LiveStreams(engine)
        self.draining = False  # After a stop signal, the worker still serves but reports that it is not ready.
        self.codec = Codec(limits.max_body_bytes)
        board, size, registry = board or Board(access.owners), limits.max_queue_bytes, engine.registry
        self.peers = Peers(limits.max_connections, board)
        self.bodies = Budget(size, board, Counted.BODIES, Counted.BODY_WAITS)  # For HTTP requests and replies
        self.frames = Budget(size // 2, board, Counted.FRAMES, Counted.FRAME_WAITS)
        self.replies = Budget(size // 2, board, Counted.REPLIES, Counted.REPLY_WAITS)
        self.stream_connections = Gauge("qlstm_stream_connections", "Open stream connections", registry=registry)
        Gauge("qlstm_body_bytes", "Bodies and replies in transit", registry=registry).set_function(
            lambda: self.bodies.held
        )
        Gauge("qlstm_stream_bytes", "Frames and replies in transit", registry=registry).set_function(
            lambda: self.frames.held + self.replies.held
        )
        Gauge("qlstm_connections", "Open connections, streams included", registry=registry).set_function(
            lambda: len(self.peers)
        )
        self.fast_steps = Counter("qlstm_fast_steps", "HTTP steps that took the fast way in", registry=registry)
        self.errors = Counter("qlstm_errors", "Requests refused or failed", ["code"], registry=registry)
        for code in _ALERTING_CODES:  # Prometheus sees no increase in a series that starts above zero.
            self.errors.labels(code)
        self.seconds = LabelledDurations("qlstm_request_seconds", "From headers to reply", "route", registry).of
        meaning = "From the arrival of a request or frame that runs a model to its reply"
        by_kind = LabelledDurations("qlstm_server_seconds", meaning, "kind", registry).of
        self.request_seconds, self.frame_seconds = by_kind["request"], by_kind["frame"]

    def clipped_field(self, model: ModelView, count: int) -> dict[str, int]:
        """Counts clipped values in the metrics, and returns the reply's `clipped` field if there were any."""
        if not count:
            return {}
        self.engine.clipped.labels(model.name).inc(count)
        return {"clipped": count}

    def report(self, error: Exception) -> QlstmError:
        """Counts an error, and gives what a client may see of it."""
        if not isinstance(error, QlstmError):
            # The error's message is not logged, since it may quote the request's values.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s. Traceback:\n%s", type(error).__name__, frames)
            error = QlstmError("the server failed; its log has the cause")
        self.errors.labels(error.code).inc()
        return error


async def when_queue_has_room(call: Callable[[], Awaitable[T]]) -> T:
    """Retries `call` for as long as it is refused with `queue_full`."""
    while True:
        try:
            return await call()
        except Overloaded as error:
            if error.code != Overloaded.code:
                raise
            await asyncio.sleep(_QUEUE_RETRY_SECONDS)


def error_fields(error: QlstmError) -> dict[str, Any]:
    fields: dict[str, Any] = {"error": str(error), "code": error.code}
    if isinstance(error, StepConflict):
        fields["step"] = error.step
    return fields
