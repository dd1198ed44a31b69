"""The fast way in for small steps: from the HTTP parser to the sessions, with no task and no routing.

It makes the same checks as the routes, and passes any request that fails them, or is unusual, on to the routes.
One client's steps differ only in ids, numbers and data, so each set of headers and each body layout is checked once.
"""

import re
import time
from functools import partial
from typing import NamedTuple, Protocol
from urllib.parse import unquote_to_bytes

from qlstm.api.codec import Raw
from qlstm.api.http.inference import STEP_PATH
from qlstm.api.http.messages import error_reply, reply_type
from qlstm.api.http.steps import Stepped, count_clipped, submit
from qlstm.api.request_log import ID_HEADER, request_id_of
from qlstm.api.schemas import SESSION_ID_PATTERN
from qlstm.api.service import Service
from qlstm.api.step_forms import Step, V1Steps, V2Steps, remember
from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.api.transport.peers import Peer
from qlstm.api.v2.infer import INFER_PATHS, as_triton_answers
from qlstm.errors import InvalidInput, QlstmError

_PATHS = rb"/v1/sessions/(%b)/step|/v2/models/([\w.-]+)(?:/versions/(\w+))?/infer" % SESSION_ID_PATTERN[1:-1].encode()
_TARGET, _REQUEST_LINE = re.compile(_PATHS), re.compile(rb"POST (?:%b) HTTP/1\.1(?=\r\n)" % _PATHS)
_UNUSUAL_HEADERS = frozenset((b"transfer-encoding", b"content-encoding", b"expect", b"upgrade", b"origin"))
_KNOWN_HEAD_BYTES = 2048


class Exchange(Protocol):
    """The connection's side of one request. Exactly one of these methods is called."""

    def reply(self, status: int, reply: Raw) -> None: ...

    def hand_to_routes(self) -> None:
        """Passes the request to FastAPI. It must not have changed anything yet."""


class Head(NamedTuple):
    """Headers that allow the fast way."""

    listed: list[tuple[bytes, bytes]]
    headers: dict[bytes, bytes]
    owner: str
    body_bytes: int


class SmallStep:
    __slots__ = ("head", "id", "peer", "started", "target")

    def __init__(self, target: re.Match[bytes], head: Head, peer: Peer) -> None:
        self.target, self.head, self.started = target, head, time.perf_counter()
        self.peer, self.id = peer, request_id_of(head.headers)

    @property
    def path(self) -> bytes:
        return self.target[0].split()[self.target.re is _REQUEST_LINE]


class FastSteps:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._v1, self._v2 = V1Steps(service), V2Steps(service)
        self._most_body_bytes = min(SMALL_BYTES, service.limits.max_body_bytes)
        self._owners: dict[tuple[bytes | None, bytes | None], str] = {}  # By accepted Authorization and Host
        self._heads: dict[bytes, Head] = {}  # By the bytes between the request line and the body
        service.key_caches += self._owners, self._heads
        self._seconds = [service.seconds[(path,)] for path in (STEP_PATH, *INFER_PATHS)]  # In the order of `_PATHS`

    def recognise(self, url: bytes, listed: list[tuple[bytes, bytes]], peer: Peer) -> SmallStep | None:
        """Checks a POST's URL and headers, and returns None unless it may take the fast way."""
        if (target := _TARGET.fullmatch(unquote_to_bytes(url) if b"%" in url else url)) is None:
            return None
        headers = dict(listed)
        size = int(headers.get(b"content-length", 0))
        if not 0 < size <= self._most_body_bytes or not _UNUSUAL_HEADERS.isdisjoint(headers):
            return None
        caller = headers.get(b"authorization"), headers.get(b"host")
        try:
            if (owner := self._owners.get(caller)) is None:
                owner = remember(self._owners, caller, self._service.access.admit(headers))
            self._service.peers.admit(peer, owner)
        except QlstmError:
            return None
        return SmallStep(target, Head(listed, headers, owner, size), peer)

    def learn(self, request: bytes, step: SmallStep) -> None:
        """Remembers the headers of `request`, which the parser has just read as exactly this one step."""
        if ID_HEADER in step.head.headers:  # These headers will not come again, and would push out those that do.
            return
        line, end = _REQUEST_LINE.match(request), request.find(b"\r\n\r\n") + 4
        if line and len(request) - step.head.body_bytes == end <= _KNOWN_HEAD_BYTES:
            remember(self._heads, request[line.end() : end], step.head)

    def recognise_whole(self, request: bytes, peer: Peer) -> SmallStep | None:
        """Recognises a complete request without the parser, if an earlier step had the same headers."""
        if line := _REQUEST_LINE.match(request):
            end = request.find(b"\r\n\r\n", 0, _KNOWN_HEAD_BYTES) + 4
            head = self._heads.get(request[line.end() : end])
            if head and len(request) == end + head.body_bytes and peer.owner == head.owner:
                return SmallStep(line, head, peer)
        return None

    def start(self, request: SmallStep, body: bytes, exchange: Exchange) -> None:
        target, (_, headers, owner, _) = request.target, request.head
        try:
            if target.lastindex == 1:
                step = self._v1.read(owner, target[1].decode(), headers, body)
            else:
                step = self._v2.read(owner, target[2].decode(), (target[3] or b"1").decode(), headers, body)
            # Any request may use this much memory without counting against the budget.
            if step and len(body) + step.form.reply_bytes <= min(SMALL_BYTES, self._service.bodies.shares.most(owner)):
                served, key, form, values, position, token, _ = step
                answer = partial(self._answer, request, exchange, step)
                inputs = values if form.takes_codes else served.model.encode(values)
                return submit(self._service, served, key, form.operation, inputs, position, token, answer)
        except Exception:  # The route meets the same error, and reports it.
            pass
        exchange.hand_to_routes()

    def _answer(self, request: SmallStep, exchange: Exchange, step: Step, result: Stepped | QlstmError) -> None:
        try:
            if isinstance(result, QlstmError):
                if isinstance(result, InvalidInput):  # The device has run the step, which must not happen twice.
                    raise result if request.target.lastindex == 1 else as_triton_answers(result)
                if result.status >= 429:
                    raise result
                return exchange.hand_to_routes()  # Perhaps the model was guessed wrongly.
            count = result.clipped + count_clipped(step.values, step.served.model)
            clipped = self._service.clipped_field(step.served, count)
            status, reply = 200, step.form.write(step, result.output, result.step, result.token, clipped)
            self._service.fast_steps.inc()
        except Exception as error:
            shown = self._service.report(error, request.peer, request.id)
            status, reply = shown.status, error_reply(shown, reply_type(request.head.headers))
        seconds = time.perf_counter() - request.started
        self._seconds[(request.target.lastindex or 1) - 1].observe(seconds)
        self._service.model_seconds["request", step.served.name].observe(seconds)
        exchange.reply(status, reply)
