"""HTTP connections. This is the only file that uses private parts of uvicorn."""

import asyncio
import time
from functools import lru_cache
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from qlstm import wire
from qlstm.api.access import Forbidden, Unauthorized
from qlstm.api.codec import Raw
from qlstm.api.fast_steps import FastSteps, SmallStep
from qlstm.api.http.messages import error_reply
from qlstm.api.request_log import ID_HEADER, REQUEST_ID, request_id_of
from qlstm.api.service import Service
from qlstm.api.transport.peers import PEER, Peer, RequestTimeout, Stall, TooManyConnections
from qlstm.api.transport.tls import Handshake
from qlstm.api.upgrades import Upgrade
from qlstm.errors import QlstmError
from qlstm.sessions.errors import OverLimit

HEAD_BYTES = 1 << 16
SLICE_BYTES = 1 << 13  # Input is parsed in slices, since many tiny requests take far more memory than their bytes.
_REFUSAL_SECONDS = 0.05  # The time that a refusal gets to be sent before its socket is closed


class HeadTooLarge(OverLimit):
    status = 431


@lru_cache(256)
def _reply_head(status: int, media_type: str, size: int, *headers: tuple[bytes, bytes]) -> bytes:
    """It ends where the request's id belongs."""
    kind, length = (b"content-type", media_type.encode()), (b"content-length", b"%d" % size)
    lines = b"\r\n".join(b"%b: %b" % header for header in (kind, length, *headers, (ID_HEADER, b"")))
    return b"HTTP/1.1 %d %b\r\n%b" % (status, HTTPStatus(status).phrase.encode(), lines)


class _Flow(FlowControl):
    backlog = b""  # Received while earlier requests are served

    def resume_reading(self) -> None:
        if not self.backlog:
            super().resume_reading()

    def keep(self, data: bytes) -> None:
        self.backlog += data
        self.pause_reading()

    def take_backlog(self) -> bytes:
        backlog, self.backlog = self.backlog, b""
        return backlog


class _LimitedHttp(HttpToolsProtocol):
    """Bounds the time and memory that requests take before the application sees them."""

    _parsing = False  # The parser is inside a request
    _messages = 0
    _head_bytes: int | None = None  # None unless the request line or the headers are being read
    _plain_head = b""  # The head of a request whose Upgrade is declined, without that header
    flow: _Flow
    _running: Any = None  # A RequestResponseCycle or a _FastExchange
    _drains = 0
    _idle_since: float | None = None  # It replaces uvicorn's keep-alive timer after a fast step.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.service: Service = self.app_state["service"]
        service, self._stall = self.service, Stall()
        if service.tls is None:
            self._peer = Peer(transport, self)
            self._begin(transport)
            service.peers.add(self._peer)
        else:
            seconds = service.limits.max_request_seconds
            self._peer = Handshake(transport, service.peers, seconds, service.tls, self._begin, self._break_cycles).peer

    def connection_lost(self, exc: Exception | None) -> None:
        if self._running is not None:  # uvicorn tells only the last of pipelined requests.
            self._running.disconnected = True
        super().connection_lost(exc)
        self.service.peers.remove(self._peer)
        self._break_cycles()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        at = 0
        while at < len(data) and self._peer.handler is self and not self.transport.is_closing():
            if self.pipeline or self.flow.backlog:
                return self.flow.keep(data[at:])
            self._parse(data[at : at + SLICE_BYTES])
            at += SLICE_BYTES

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._parsing, self._head_bytes = True, 0
        self.scope[PEER] = self._peer  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        self._head_bytes, parser = None, self.parser
        if parser.should_upgrade() and not self._should_upgrade() and b"upgrade" in dict(self.headers):
            # The parser would skip the body, so it gets the request again without that header.
            line = b"%b %b HTTP/%b\r\n" % (parser.get_method(), self.url, parser.get_http_version().encode())
            headers = (b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
            self._plain_head = b"".join((line, *headers, b"\r\n"))
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._plain_head:
            self._parsing = False
            self._messages += 1
            super().on_message_complete()
            if not self.pipeline:
                self.flow.resume_reading()  # Only reading shows that the peer has gone.

    def on_response_complete(self) -> None:
        backlog = self.flow.take_backlog()
        super().on_response_complete()
        if backlog:
            self.data_received(backlog)

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def handle_websocket_upgrade(self) -> None:
        if self._is_answering():
            return self._peer.socket.abort()
        self._peer.request_id = request_id_of(dict(self.headers))
        upgrade = Upgrade(self.service, self._peer, self.headers, self.connections)
        try:
            self.service.peers.admit(self._peer, self.service.access.admit(dict(self.headers)))
        except TooManyConnections as error:
            return upgrade.refuse(error)
        except (Unauthorized, Forbidden):
            pass  # The stream decides, since its first frame may bring a key.
        upgrade.start(self.parser.get_method(), self.url)
        if self._peer.handler is not self:
            self._break_cycles()

    def _should_upgrade_to_ws(self) -> bool:
        return True

    def check_progress(self, now: float) -> None:
        unsent, reading = self._peer.unsent, self._parsing and not self.pipeline
        silent = self.timeout_keep_alive_task is None and self._idle_since is None and not self._is_answering()
        waits = reading or unsent or silent
        seconds = self.service.limits.max_request_seconds
        if self._stall.seconds(now, (self._messages, reading, unsent, self._drains) if waits else None) < seconds:
            return
        if reading and not unsent and (self._head_bytes is not None or not self.cycle.response_started):
            self._refuse(RequestTimeout(f"the request did not arrive whole within {seconds} s (--max-request-seconds)"))
            self._parsing = False
        else:
            self._peer.socket.abort()

    def evict(self) -> None:
        if self._is_answering():
            return self._peer.socket.abort()
        self._refuse(self.service.peers.refusal())
        self.loop.call_later(_REFUSAL_SECONDS, self._peer.socket.abort)

    def _begin(self, transport: asyncio.Transport) -> asyncio.Protocol:
        self._peer.handler = self
        super().connection_made(transport)
        self._peer.address = self.client[0] if self.client else ""
        self.flow = _Flow(transport)
        return self

    def _break_cycles(self) -> None:
        """Drops what refers back to this object, so that it is freed without a garbage collection."""
        self.cycle = self._running = self.parser = None  # type: ignore[assignment]

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        request_id = cycle.scope[REQUEST_ID] = request_id_of(dict(cycle.scope["headers"]))  # type: ignore[literal-required]
        cycle.default_headers = [*cycle.default_headers, (ID_HEADER, request_id)]
        super()._start_asgi_task(cycle, app)

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserError:
                return self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as asked:
                if not self._plain_head:
                    return self.handle_websocket_upgrade() if self._should_upgrade() else None
                data, self._plain_head = self._plain_head + data[asked.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # uvicorn sets this too.
        if self._head_bytes is not None:
            # The first part is left out, since it may also hold the body of the request before.
            self._head_bytes += len(data) if self._head_bytes else 1
            if self._head_bytes > HEAD_BYTES:
                self._refuse(HeadTooLarge(f"the request line and headers have more than {HEAD_BYTES} bytes"))

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse(self, error: QlstmError) -> None:
        if self.transport.is_closing():
            return
        request_id = request_id_of(dict(self.headers) if self._parsing else {})
        reply = error_reply(self.service.report(error, self._peer, request_id), wire.JSON)
        headers = dict(reply.headers) | {b"connection": b"close"}
        head = _reply_head(error.status, wire.JSON, len(reply.body), *headers.items())
        self.transport.write(b"%b%b\r\n\r\n%b" % (head, request_id, reply.body))
        self.transport.close()


class _FastExchange:
    """A request on the fast way. uvicorn takes it for a RequestResponseCycle, so later requests wait for it."""

    __slots__ = ("_protocol", "body", "disconnected", "keep_alive", "response_complete", "step")
    response_started = False
    message_event = asyncio.Event()  # uvicorn sets it, and nothing waits for it.

    def __init__(self, protocol: "HttpProtocol", step: SmallStep, body: bytes) -> None:
        self._protocol, self.step, self.body = protocol, step, body
        self.keep_alive = time.monotonic() < protocol.deadline and not protocol.service.draining
        self.response_complete = self.disconnected = False

    def reply(self, status: int, reply: Raw) -> None:
        protocol, self.response_complete = self._protocol, True
        if protocol.transport.is_closing():
            return
        headers = reply.headers if self.keep_alive else (*reply.headers, (b"connection", b"close"))
        head = _reply_head(status, reply.media_type, len(reply.body), *headers, *protocol.server_state.default_headers)
        protocol.transport.write(b"".join((head, self.step.id, b"\r\n\r\n", reply.body)))
        if not self.keep_alive:
            protocol.transport.close()
        protocol.on_fast_reply()

    def hand_to_routes(self) -> None:
        protocol = self._protocol
        cycle = RequestResponseCycle(
            scope=protocol.scope_of(self.step),
            transport=protocol.transport,
            flow=protocol.flow,
            logger=protocol.logger,
            access_logger=protocol.access_logger,
            access_log=protocol.access_log,
            default_headers=protocol.server_state.default_headers,
            message_event=asyncio.Event(),
            expect_100_continue=False,
            keep_alive=self.keep_alive,
            on_response=protocol.on_response_complete,
        )
        cycle.body, cycle.more_body, cycle.disconnected = bytearray(self.body), False, self.disconnected
        cycle.message_event.set()
        protocol.run_in_place_of(self, cycle)


class HttpProtocol(_LimitedHttp):
    """Offers each POST on an idle connection to the fast way for steps, before any task is made for it."""

    cycle: Any
    _arriving: _FastExchange | None = None  # A fast step whose body is still arriving

    def data_received(self, data: bytes) -> None:
        if self._parsing or self.pipeline or self.flow.backlog or self.flow.write_paused or self._is_answering():
            return super().data_received(data)
        fast_steps: FastSteps = self.app_state["fast_steps"]
        if not self.transport.is_closing() and (step := fast_steps.recognise_whole(data, self._peer)):
            self._unset_keepalive_if_required()
            self._messages += 1
            self._running = self.cycle = exchange = _FastExchange(self, step, data[-step.head.body_bytes :])
            return fast_steps.start(step, exchange.body, exchange)
        before = self.cycle
        super().data_received(data)
        if self.cycle is not before and isinstance(self.cycle, _FastExchange) and not self._parsing:
            fast_steps.learn(data, self.cycle.step)

    def scope_of(self, step: SmallStep) -> Any:
        """Builds the step's ASGI scope. The parser may have skipped this request, or be reading the next."""
        return {
            "type": "http",
            "asgi": {"version": self.asgi_version, "spec_version": "2.3"},
            "http_version": "1.1",
            "server": self.server,
            "client": self.client,
            "scheme": self.scheme,
            "root_path": self.root_path,
            "headers": list(step.head.listed),
            "state": self.app_state.copy(),
            "method": "POST",
            "path": step.path.decode(),
            "raw_path": step.path,
            "query_string": b"",
            PEER: self._peer,
        }

    def on_headers_complete(self) -> None:
        parser = self.parser
        if (
            parser.get_method() == b"POST"
            and not (self._is_answering() or self.flow.write_paused)
            and parser.should_keep_alive()
            and parser.get_http_version() == "1.1"
            and (step := self.app_state["fast_steps"].recognise(self.url, self.headers, self._peer))
        ):
            self._head_bytes = None
            self._arriving = self.cycle = _FastExchange(self, step, b"")
            self._running = self.cycle
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._arriving is None:
            super().on_body(body)
        else:
            self._arriving.body += body

    def on_message_complete(self) -> None:
        if (exchange := self._arriving) is None:
            return super().on_message_complete()
        self._arriving, self._parsing = None, False
        self._messages += 1
        self.app_state["fast_steps"].start(exchange.step, exchange.body, exchange)

    def on_fast_reply(self) -> None:
        if self.pipeline or self.flow.backlog or self.flow.read_paused:
            self.on_response_complete()
        else:
            self._unset_keepalive_if_required()
            self._idle_since = time.monotonic()  # A timer for each step would cost too much.

    def check_progress(self, now: float) -> None:
        if self._idle_since is not None and now - self._idle_since >= self.timeout_keep_alive:
            self.timeout_keep_alive_handler()
        super().check_progress(now)

    def _unset_keepalive_if_required(self) -> None:
        self._idle_since = None
        super()._unset_keepalive_if_required()

    def run_in_place_of(self, exchange: _FastExchange, cycle: RequestResponseCycle) -> None:
        if self.cycle is exchange:
            self.cycle = cycle
        self._start_asgi_task(cycle, self.app)
