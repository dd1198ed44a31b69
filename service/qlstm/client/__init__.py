"""The Python client. docs/client.md is its manual."""

from qlstm.client.asynchronous import AsyncClient, AsyncPackedStream, AsyncSession, AsyncStream
from qlstm.client.blocking import Client, PackedStream, Session, Stream
from qlstm.client.errors import (
    AnswerDropped,
    Conflict,
    ConnectionFailed,
    DamagedSession,
    Overloaded,
    SessionExpired,
    StepMismatch,
    StepsLost,
    TooLarge,
    Unauthorized,
    Unavailable,
    UnexpectedReply,
    UnknownModel,
    UnknownSession,
)
from qlstm.client.live import AsyncCall, Call
from qlstm.client.streams import Rows, Status
from qlstm.errors import InvalidInput, QlstmError
from qlstm.tokens import text_of

__all__ = [
    "AnswerDropped",
    "AsyncCall",
    "AsyncClient",
    "AsyncPackedStream",
    "AsyncSession",
    "AsyncStream",
    "Call",
    "Client",
    "Conflict",
    "ConnectionFailed",
    "DamagedSession",
    "InvalidInput",
    "Overloaded",
    "PackedStream",
    "QlstmError",
    "Rows",
    "Session",
    "SessionExpired",
    "Status",
    "StepMismatch",
    "StepsLost",
    "Stream",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "UnexpectedReply",
    "UnknownModel",
    "UnknownSession",
    "text_of",
]
