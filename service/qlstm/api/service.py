"""What all requests and streams of one worker share."""

import asyncio
import logging
import ssl
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from prometheus_client import Counter, Gauge

from qlstm.api.access import Access, Forbidden, Unauthorized, key_digest
from qlstm.api.codec import Codec
from qlstm.api.engine_client import EngineClient
from qlstm.api.outbox import Outbox
from qlstm.api.request_log import Topic
from qlstm.api.timing import Durations, LabelledDurations, LiveStreams
from qlstm.api.transport.board import Board, Counted
from qlstm.api.transport.memory import Budget
from qlstm.api.transport.peers import Peer, Peers
from qlstm.api.transport.websocket import State, WebSocket
from qlstm.errors import QlstmError
from qlstm.sessions.errors import Overloaded, StepConflict
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import ModelView

log = logging.getLogger(__name__)

T = TypeVar("T")

PASSING_STATUSES = (429, 503)  # The same request may succeed later.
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
        self.seconds = LabelledDurations("qlstm_request_seconds", "From headers to reply", ("route",), registry).of
        meaning = "From the arrival of a request or frame that runs a model to its reply"
        self.model_seconds = LabelledDurations("qlstm_server_seconds", meaning, ("kind", "model"), registry).of
        self.model_seconds["request", ""] = Durations()  # Requests that are refused before their model is known
        self.key_caches: list[dict[Any, Any]] = []  # Whatever remembers an accepted key
        self._refused_keys = Topic("refused keys", logging.WARNING)
        self._refused_load = Topic("refusals for capacity", logging.WARNING)
        self._ended = Topic("streams and calls", logging.INFO)

    def admit_socket(self, peer: Peer, headers: dict[bytes, bytes], key: object) -> str:
        """Lets a stream or call in for as long as its key is valid, and gives its owner."""
        owner = self.access.admit(headers, key)
        self.peers.admit(peer, owner)
        if self.access.needs_key:
            peer.key_digest = key_digest(headers, key) or b""
        return owner

    def reload(self, access: Access, tls: ssl.SSLContext | None) -> None:
        """Ends the streams and calls whose key is gone, or is now another owner's. Requests that were let in finish."""
        self.access, self.tls = access, tls
        for cache in self.key_caches:
            cache.clear()
        for peer in self.peers:
            is_revoked = peer.key_digest and access.owner_of(peer.key_digest) != peer.owner
            if is_revoked and isinstance(socket := peer.handler, WebSocket) and socket.state is State.OPEN:
                socket.listener.fail(Unauthorized("the API key has been revoked"))

    def log_end(self, kind: str, socket: WebSocket, owner: str, models: list[str]) -> None:
        self._ended.write(
            f"A {kind} ended",
            request_id=socket.peer.request_id.decode(),
            client=socket.peer.address,
            owner=owner,
            model=",".join(models),
            seconds=round(time.monotonic() - socket.began, 3),
            messages=socket.messages,
            close=int(socket.close_code),
            reason=socket.close_reason,
        )

    def flush_log(self) -> None:
        for topic in (self._refused_keys, self._refused_load, self._ended):
            topic.end_period()

    def clipped_field(self, model: ModelView, count: int) -> dict[str, int]:
        """Counts clipped values in the metrics, and returns the reply's `clipped` field if there were any."""
        if not count:
            return {}
        self.engine.clipped.labels(model.name).inc(count)
        return {"clipped": count}

    def report(self, error: Exception, peer: Peer, request_id: bytes = b"") -> QlstmError:
        """Counts and logs an error, and gives what a client may see of it. A stream's id is its peer's."""
        about = {"request_id": (request_id or peer.request_id).decode(), "client": peer.address}
        if not isinstance(error, QlstmError):
            # The error's message is not logged, since it may quote the request's values.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s. Traceback:\n%s", type(error).__name__, frames, extra=about)
            error = QlstmError("the server failed; its log has the cause")
        elif isinstance(error, Unauthorized | Forbidden):
            self._refused_keys.write("Refused access", **about, code=error.code, error=str(error))
        elif isinstance(error, Overloaded):
            self._refused_load.write(
                "Refused for capacity", **about, owner=peer.owner, code=error.code, error=str(error)
            )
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
