"""The fast way in for small steps: from the HTTP parser to the sessions, with no task and no routing.

It makes the routes' own checks. Whatever fails them, or is unusual, is handed to the routes, which have the last word.
"""

import re
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Protocol
from urllib.parse import unquote_to_bytes

from qlstm import wire
from qlstm.api.codec import INLINE_VALUES, Raw, decode_request
from qlstm.api.http.inference import STEP_PATH, STEP_SHAPE, check_input
from qlstm.api.http.messages import body_type, error_reply, reply_type
from qlstm.api.http.steps import Stepper, reply_bytes
from qlstm.api.ports import ReplyForm
from qlstm.api.schemas import SESSION_ID_PATTERN, AdvanceRequest, check_one_input
from qlstm.api.service import Service
from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.api.transport.peers import Peer
from qlstm.api.v2 import bodies as v2_bodies
from qlstm.api.v2 import infer as v2
from qlstm.errors import QlstmError
from qlstm.model import Array, Model
from qlstm.sessions.interface import ANY_TOKEN, Key, ModelView, Operation

_TARGET = re.compile(
    rb"/v1/sessions/(%b)/step|/v2/models/([\w.-]+)(?:/versions/(\w+))?/infer" % SESSION_ID_PATTERN[1:-1].encode()
)
_UNUSUAL_HEADERS = frozenset((b"transfer-encoding", b"content-encoding", b"expect", b"upgrade", b"origin"))
_KNOWN_CALLERS = 1024


class Exchange(Protocol):
    """A request on its connection. Exactly one of these is called."""

    def reply(self, status: int, reply: Raw) -> None: ...

    def hand_to_routes(self) -> None:
        """Nothing of the request has applied."""


class SmallStep:
    """A request whose head allows the fast way."""

    __slots__ = ("headers", "owner", "started", "target")

    def __init__(self, target: re.Match[bytes], headers: dict[bytes, bytes], owner: str) -> None:
        self.target, self.headers, self.owner, self.started = target, headers, owner, time.perf_counter()


class FastSteps:
    def __init__(self, service: Service, stepper: Stepper) -> None:
        self._service, self._sessions, self._stepper = service, service.sessions, stepper
        self._most_body_bytes = min(SMALL_BYTES, service.sessions.limits.max_body_bytes)
        self._owners: dict[tuple[bytes | None, bytes | None], str] = {}  # By the headers that `Access` let in
        self._likely_model: Callable[[], ModelView | None] = lambda: None
        self._seconds = [service.seconds.labels(path) for path in (STEP_PATH, *v2.INFER_PATHS)]  # As `_TARGET`'s groups

    def recognise(self, url: bytes, header_list: list[tuple[bytes, bytes]], peer: Peer) -> SmallStep | None:
        """Judges the head of a POST."""
        if (target := _TARGET.fullmatch(unquote_to_bytes(url) if b"%" in url else url)) is None:
            return None
        headers = dict(header_list)
        size = int(headers.get(b"content-length", 0))
        if not 0 < size <= self._most_body_bytes or not _UNUSUAL_HEADERS.isdisjoint(headers):
            return None
        caller = headers.get(b"authorization"), headers.get(b"host")
        try:
            if (owner := self._owners.get(caller)) is None:
                if len(self._owners) >= _KNOWN_CALLERS:
                    self._owners.clear()
                owner = self._owners[caller] = self._service.access.admit(headers)
            self._service.peers.admit(peer, owner)
        except QlstmError:
            return None
        return SmallStep(target, headers, owner)

    def start(self, step: SmallStep, body: bytes, exchange: Exchange) -> None:
        try:
            started = (self._start_v1 if step.target.lastindex == 1 else self._start_v2)(step, body, exchange)
        except Exception:  # The route meets the same error, and reports it.
            started = False
        if not started:
            exchange.hand_to_routes()

    def _start_v1(self, step: SmallStep, body: bytes, exchange: Exchange) -> bool:
        key, media_type = Key(step.owner, step.target[1].decode()), body_type(step.headers)
        if media_type is None or (served := self._guess_model(key)) is None:
            return False
        model, fields = served.model, decode_request(AdvanceRequest, body, media_type, INLINE_VALUES)
        check_one_input(fields)
        values = fields.input if fields.inputs is None else _join(model, fields.inputs)
        form = check_input(model, fields, values, STEP_SHAPE)
        if not self._is_small(
            step, len(body) + reply_bytes(self._service, model, values, form, media_type == wire.JSON)
        ):
            return False
        answer = partial(self._answer, step, exchange, partial(self._v1_reply, served, values, form, media_type))
        inputs, token = model.encode(values), fields.token or ANY_TOKEN
        self._stepper.submit(served, key, Operation.STEP, inputs, fields.step, token, answer)
        return True

    def _guess_model(self, key: Key) -> ModelView | None:
        """A session that this worker has not met most likely has the model of the last one that it knew."""
        if (served := self._sessions.peek_model(key)) is None:
            return self._likely_model()
        self._likely_model = weakref.ref(served)  # A guess must keep no version loaded.
        return served

    def _v1_reply(
        self, served: ModelView, values: Array, form: ReplyForm, media_type: str, output: Array, reached: int
    ) -> Raw:
        fields = form.fields(form.decode(output[0]))
        fields["step"] = reached
        return Raw(wire.encode_body(fields | self._stepper.clipped_field(served, values), media_type), media_type)

    def _start_v2(self, step: SmallStep, body: bytes, exchange: Exchange) -> bool:
        fields, tensors = v2_bodies.read_small_request(step.headers, body)
        if not fields.sequence_id:
            return False
        name, version = step.target[2].decode(), (step.target[3] or b"1").decode()
        key = Key(step.owner, v2.session_id(name, fields.sequence_id))
        if (served := v2.guess_model(self._sessions, key, name, version, fields)) is None:
            return False
        model = served.model
        if (values := v2.whole_input(model, tensors)) is None:
            values = _join(model, tensors)
        checked = v2.check_input(self._service, served, fields, values)
        if not self._is_small(step, len(body) + checked.reply_bytes):
            return False
        answer = partial(self._answer, step, exchange, partial(self._v2_reply, checked, key))
        self._stepper.submit(served, key, v2.operation(checked), model.encode(values), fields.step, ANY_TOKEN, answer)
        return True

    def _v2_reply(self, checked: v2.CheckedInput, key: Key, output: Array, reached: int) -> Raw:
        clipped = self._stepper.clipped_field(checked.served, checked.values)
        fields, outputs = v2.reply_parts(checked, checked.form.decode(output), clipped, key, reached)
        return v2_bodies.write_small_reply(fields, outputs, checked.binary)

    def _is_small(self, step: SmallStep, size: int) -> bool:
        """So much memory is any request's due, and is not counted."""
        return size <= SMALL_BYTES and size <= self._service.bodies.shares.most(step.owner)

    def _answer(
        self,
        step: SmallStep,
        exchange: Exchange,
        write: Callable[[Array, int], Raw],
        result: Array | QlstmError,
        reached: int,
    ) -> None:
        if isinstance(result, QlstmError) and result.status < 429:  # Perhaps the model was guessed wrongly.
            return exchange.hand_to_routes()
        try:
            if isinstance(result, QlstmError):
                raise result
            status, reply = 200, write(result, reached)
        except Exception as error:
            shown = self._service.report(error)
            status, reply = shown.status, error_reply(shown, reply_type(step.headers))
        self._service.fast_steps.inc()
        seconds = time.perf_counter() - step.started
        self._seconds[(step.target.lastindex or 1) - 1].observe(seconds)
        self._service.server_seconds.requests.observe(seconds)
        exchange.reply(status, reply)


def _join(model: Model, tensors: dict[str, Array]) -> Array:
    return wire.join_ports(tensors, [port.describe() for port in model.inputs], bool(model.sample_rate))
