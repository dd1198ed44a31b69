"""What the client raises. Each error keeps the server's message, `code` and `status`."""

from typing import Any

from qlstm.errors import InvalidInput, QlstmError

AT_CAPACITY = "at_capacity"  # The code with which a full server refuses or ends a stream


class Unauthorized(QlstmError):
    """The API key is missing or not accepted."""


class UnknownModel(QlstmError):
    pass


class UnknownSession(QlstmError):
    pass


class SessionExpired(UnknownSession):
    """The session went unused for its `ttl`."""


class DamagedSession(QlstmError):
    """The store's copy of the session is damaged. It can only be deleted."""


class Conflict(QlstmError):
    """A request that contradicts what the server holds."""


class StepMismatch(Conflict):
    """The session is not where this client left it. `step` is where it is."""

    step: int | None = None


class AnswerDropped(StepMismatch):
    """The sequence applied, once, but its reply was lost and the server no longer has it."""


class StepsLost(StepMismatch):
    """The session is, or may be, behind outputs that its client has seen. `step` is where it is."""


class TooLarge(QlstmError):
    """Past one of the server's limits, however idle it is."""


class Overloaded(QlstmError):
    """The server stayed at a limit through every retry. Nothing was applied."""


class Unavailable(QlstmError):
    """The server, or a proxy before it, could not serve through every retry."""


class ConnectionFailed(Unavailable, ConnectionError):
    """No reply came, so the request may or may not have applied."""

    status = 503
    code = "connection_failed"


class UnexpectedReply(QlstmError):
    """A reply that no qlstm server gives."""

    status = 502
    code = "unexpected_reply"


_BY_CODE: dict[str, type[QlstmError]] = {
    "unknown_model": UnknownModel,
    "unknown_session": UnknownSession,
    "step_mismatch": StepMismatch,
    "answer_dropped": AnswerDropped,
    "session_expired": SessionExpired,
    "steps_lost": StepsLost,
    "damaged_session": DamagedSession,
    "session_exists": Conflict,
}
_BY_STATUS: dict[int, type[QlstmError]] = {
    400: InvalidInput,
    401: Unauthorized,
    403: Unauthorized,
    409: Conflict,
    413: TooLarge,
    422: InvalidInput,
    429: Overloaded,
    502: Unavailable,
    503: Unavailable,
    504: Unavailable,
}


# A stream's errors carry no status. Those not listed are about the frame's input.
_STREAM_STATUS = {
    code: status
    for status, codes in {
        401: "unauthorized",
        404: "unknown_model unknown_session",
        409: "step_mismatch answer_dropped partial_step steps_lost unacknowledged model_mismatch version_mismatch",
        410: "session_expired",
        413: "too_large too_many_steps too_many_values",
        429: "queue_full too_many_sessions too_many_connections at_capacity",
        500: "internal_error damaged_session",
        503: "device_error model_building pool_full unavailable store_unavailable session_moved",
    }.items()
    for code in codes.split()
}


def error_from(status: int | None, fields: dict[str, Any]) -> QlstmError:
    code = str(fields["code"])
    status = status or _STREAM_STATUS.get(code, 422)
    other = UnexpectedReply if code == UnexpectedReply.code else QlstmError
    error = (_BY_CODE.get(code) or _BY_STATUS.get(status, other))(str(fields["error"]), code=code)
    error.status = status
    if isinstance(error, StepMismatch):
        error.step = fields.get("step")
    return error


def steps_lost(session_id: str, step: int) -> QlstmError:
    message = f"session {session_id!r} is at step {step}, and may have lost steps or expired"
    remedy = "open it with accept_lost_steps=True, and send on from there or reset it"
    return error_from(None, {"error": f"{message}; {remedy}", "code": "steps_lost", "step": step})


def call_ended() -> QlstmError:
    return InvalidInput("the call has ended; expected a new one for more audio")
