"""Errors about sessions, served models and load."""

import logging
from typing import Any

from qlstm.errors import DeviceError, InvalidInput, QlstmError
from qlstm.sessions.messages import Status
from qlstm.sessions.store import StoreUnavailable

log = logging.getLogger(__name__)


def as_job_error(error: Exception) -> QlstmError:
    """The error for the caller of a failed job. A device fault concerns all jobs, so it is raised instead."""
    if isinstance(error, DeviceError):
        raise error
    if isinstance(error, QlstmError):
        return error
    log.error("A request failed in a way that it never should", exc_info=error)
    return QlstmError("the server failed on this request; its log has the cause")


def as_save_error(error: Exception) -> QlstmError:
    """As `as_job_error`, for work that saves sessions. A lack of memory is treated like a full disk."""
    if not isinstance(error, MemoryError):
        return as_job_error(error)
    log.error("The host has no memory to save sessions")
    return StoreUnavailable("the host has no memory to save sessions; try again")


class EngineStopped(DeviceError):
    """The engine's loop failed. As after a device fault, no session in memory can be trusted."""

    code = "unavailable"


class UnknownModel(QlstmError):
    status = 404
    code = "unknown_model"


class UnknownSession(QlstmError):
    status = 404
    code = "unknown_session"

    @classmethod
    def named(cls, session_id: str) -> "UnknownSession":
        return cls(f"there is no session {session_id!r}; create it first, or import a snapshot")


class EndedOnOtherVersion(UnknownSession):
    """The sequence ended on another model version. Only that version can tell whether the request repeats the end."""

    def __init__(self, version: str) -> None:
        super().__init__(f"the sequence has ended, on model version {version}")
        self.version = version

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.version,)


class SessionExpired(QlstmError):
    status = 410
    code = "session_expired"

    @classmethod
    def named(cls, session_id: str) -> "SessionExpired":
        return cls(
            f"session {session_id!r} went unused for too long and has expired; create it anew, with a longer ttl"
        )


class DamagedSession(QlstmError):
    """A stored session that cannot be read. It stays so until it is deleted or expires."""

    status = 500
    code = "damaged_session"

    @classmethod
    def named(cls, session_id: str) -> "DamagedSession":
        return cls(f"session {session_id!r} is damaged in the state store and cannot go on; delete it, and start anew")


class Conflict(QlstmError):
    """A request that contradicts what the server holds."""

    status = 409
    code = "conflict"


class StepConflict(Conflict):
    """A request that names another step than the session's. `step` is the session's."""

    code = "step_mismatch"

    def __init__(self, message: str, step: int, *, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.step = step

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.step), self.__dict__

    @classmethod
    def between(cls, named: int, step: int) -> "StepConflict":
        return cls(f"the session is at step {step}, but the request names step {named} and is not a repeat", step)

    @classmethod
    def steps_lost(cls, step: int) -> "StepConflict":
        message = f"the session may have lost steps, with a stream or by expiring, and is at step {step}"
        return cls(f"{message}; name that step to go on from it, or reset the session", step, code="steps_lost")


class InvalidSnapshot(QlstmError):
    status = 422
    code = "invalid_snapshot"


class OverLimit(QlstmError):
    """A request that is too large, however idle the server is."""

    status = 413
    code = "too_large"


class Overloaded(QlstmError):
    """A request that may succeed later."""

    status = 429
    code = "queue_full"


class AtCapacity(Overloaded):
    code = "at_capacity"


class Unavailable(QlstmError):
    status = 503
    code = "unavailable"


class ModelBuilding(Unavailable):
    code = "model_building"


class SessionMoved(Unavailable):
    code = "session_moved"

    @classmethod
    def error(cls) -> "SessionMoved":
        return cls(
            "a session was moved, or taken by another connection or replica; try again, or on a stream resume it"
        )


def version_mismatch(name: str, running: str, asked: str) -> Conflict:
    """For a request that names a session, and another version than it runs."""
    message = f"the session runs version {running} of model {name!r}, not {asked[:100]!r}; name that version or none"
    return Conflict(f"{message}, or move the session", code="version_mismatch")


def version_not_served(name: str, current: str, asked: str) -> Conflict:
    message = f"the current version of model {name!r} is {current}, and you have no session of version {asked[:100]!r}"
    return Conflict(f"{message}; name the current one, or put that file back in the folder", code="version_mismatch")


def refusal(session_id: str, status: int, named_step: int, step: int) -> QlstmError:
    """A row's status as the error of a request for one session."""
    if status == Status.UNKNOWN_SESSION:
        return UnknownSession.named(session_id)
    if status == Status.SESSION_EXPIRED:
        return SessionExpired.named(session_id)
    if status == Status.DAMAGED_SESSION:
        return DamagedSession.named(session_id)
    if status == Status.STEPS_LOST:
        return StepConflict.steps_lost(step)
    if status == Status.UNACKNOWLEDGED:
        return Conflict("ack does not cover this session's last frame; read its reply first", code="unacknowledged")
    if status == Status.NOT_FINITE:
        return not_finite()
    if status == Status.ANSWER_DROPPED:
        message = f"this sequence was applied and the session is at step {step}, but the answer is no longer kept"
        return StepConflict(f"{message} (see --max-answer-bytes)", step, code="answer_dropped")
    if status == Status.PARTIAL_STEP:
        message = "the session has buffered part of a step; send the rest as a chunk on /v1/stream, or reset it"
        return StepConflict(message, step, code="partial_step")
    return StepConflict.between(named_step, step)


def not_finite() -> InvalidInput:
    message = "this input would make the state or the output NaN or infinite, or an integer in the model reach 2^24"
    return InvalidInput(message, code="not_finite")
