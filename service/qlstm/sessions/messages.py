"""The plain data that workers and the engine exchange. This file loads no OpenCL."""

import io
import pickle
from dataclasses import dataclass
from enum import IntEnum
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import QlstmError
from qlstm.model import Model

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

UNNUMBERED = -1  # The position of a request that names no step or offset
NO_HANDLE = -1
REVIEW_SECONDS = 0.25  # A worker reports its `Delays` this often.
SHORT_STEPS = 8  # A row of up to this many steps runs whole, and a longer one in pieces. Live frames are short.
ANY_TOKEN = 0  # The request names no token. A token tells apart the sessions that have had the same id.


class Key(NamedTuple):
    owner: str
    id: str

    @property
    def stored_name(self) -> str:
        return f"{self.owner}/{self.id}"

    @classmethod
    def from_stored_name(cls, name: str) -> "Key":
        owner, _, session_id = name.partition("/")
        return cls(owner, session_id)


class Operation(IntEnum):
    """What changed a session. The store keeps these numbers."""

    CREATE = 0
    STEP = 1  # On a stream, every row of exactly one step is a STEP.
    SEQUENCE = 2
    RESET = 3
    IMPORT = 4
    FORK = 5
    DELETE = 6
    CHUNK = 7  # Any number of values, numbered by offset
    EXPIRE = 8
    MOVE = 9  # To another version of its model
    # Steps that also open or reset the session, close it, or both
    START = 16
    END = 17
    START_AND_END = 18


class Status(IntEnum):
    """What became of one row. `errors.refusal` makes an error of it."""

    OK = 0
    REPEATED = 1  # A repeat of the last request: same answer, nothing advanced
    UNKNOWN_SESSION = 2
    STEP_MISMATCH = 3
    ANSWER_DROPPED = 4  # A repeat of a sequence whose answer is no longer kept
    NOT_FINITE = 5
    DUPLICATE = 6  # The request names this session more than once
    OUT_OF_RANGE = 7
    PARTIAL_STEP = 8  # Whole steps for a session that has buffered part of one
    MODEL_MISMATCH = 9
    TOO_MANY_SESSIONS = 10
    INVALID_ID = 11
    STEPS_LOST = 12  # An unnumbered request for a session that may have lost steps
    UNACKNOWLEDGED = 13
    SESSION_EXPIRED = 14
    DAMAGED_SESSION = 15
    FAILED = 255  # The outcome's `error` says why. No client gets this number.


@dataclass(frozen=True, eq=False)
class ModelView:
    """One version of a model, as a worker knows it. Messages name it by `id`, which is never used again."""

    id: int
    name: str
    version: str
    model: Model
    max_rows: int  # The most sessions that one request may name

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker runs no model, so it gets only the shapes of the matrices, which read as zeros there.

        The model gets a pickle of its own, or its arrays would stay in the channel's shared memory.
        """
        pickler = pickle.Pickler(pickled := io.BytesIO(), 5)
        pickler.dispatch_table = {
            MappingProxyType: lambda mapping: (_read_only, (dict(mapping),)),
            np.ndarray: _reduce_matrix_to_shape,
        }
        pickler.dump((self.id, self.name, self.version, self.model, self.max_rows))
        return _unpickle_view, (pickled.getvalue(),)


def _reduce_matrix_to_shape(array: NDArray[Any]) -> Any:
    return array.__reduce__() if array.ndim < 2 else (np.broadcast_to, (np.zeros((), array.dtype), array.shape))


def _read_only(items: dict[str, Any]) -> MappingProxyType[str, Any]:
    return MappingProxyType(items)


def _unpickle_view(pickled: bytes) -> ModelView:
    return ModelView(*pickle.loads(pickled))


class Columns(NamedTuple):
    """The lines of `Rows.table`, each with a number for every row. They travel as one array, which costs least."""

    operation: Integers  # STEP, SEQUENCE, CHUNK, RESET, DELETE or, by id, START, END and START_AND_END
    position: Integers  # The step that it starts from, a chunk's offset, or UNNUMBERED
    length: Integers  # In values: whole steps, any number above 0 for a chunk, and 0 for RESET and DELETE
    session: Integers  # The session's handle, or its token if the rows have `ids`
    frames: Integers  # How many equal frames are joined in the row. A stream that is behind joins them to catch up.
    fault: Integers  # The Status of bad input, or 0
    fingerprint: Integers  # The fingerprint of the last frame's input, if the row is numbered


class Rows(NamedTuple):
    """Requests for sessions of one model and one owner. A session's rows apply in the order in which they are sent.

    Rows that name their sessions by id are stored before they are answered, and a full queue refuses them. Rows of
    streams name handles, are saved by checkpoints, and wait for room in the queue.
    """

    model: int
    owner: str
    table: Integers  # [Columns, rows]
    # All rows' values, flat, as `inputs.encode_values` gives them. Streams may also send what `inputs.is_ready` takes.
    # They must stay unchanged until every row is answered.
    values: NDArray[Any]
    ids: list[str] | None = None
    # For each stream among the rows: the number of its last frame here, and the last that its client has acknowledged
    progress: dict[int, tuple[int, int]] | None = None
    # The rows are one packed frame, and have one operation and one length. The frame gets a single outcome, with
    # all rows in order. A handle that it names twice is a DUPLICATE.
    packed: bool = False
    is_call: bool = False  # Its sessions are never saved, so it runs even while the store fails.
    live: bool = True  # Rows that are not live give way to those that are.
    output_dtype: str | None = None  # The type that the client wants. The device writes it if it can.

    @property
    def columns(self) -> Columns:
        return Columns(*self.table)


def new_table(operation: int, positions: Integers | int, length: int, sessions: Integers | int) -> Integers:
    """The table of rows that have one operation and one length."""
    table = np.zeros((len(Columns._fields), np.size(sessions)), np.int64)
    table[0], table[1], table[2], table[3], table[4] = operation, positions, length, sessions, 1
    return table


class Results(NamedTuple):
    """The lines of `Outcome.table`."""

    row: Integers  # The index in the submitted `Rows`, in rising order
    status: Integers
    step: Integers  # Where its session is now
    offset: Integers  # The same position in input values, including buffered ones
    durable_step: Integers  # The step of the session's resume point
    steps: Integers  # The number of steps in its output
    token: Integers  # The session's token, if the row succeeded


class Outcome(NamedTuple):
    """What became of some of the rows of one `Rows`. The receiver must not change its arrays."""

    table: Integers  # [Results, rows]
    output: NDArray[Any]  # [rows, most steps, O] in the model's type or `output_dtype`, with zeros past a row's steps
    # [rows, most steps]: the values that the device clipped, if any. A repeat has them all in its first step.
    clipped: Integers | None = None
    error: QlstmError | None = None  # Why all of these rows FAILED

    @classmethod
    def failed(cls, rows: Integers, error: QlstmError) -> "Outcome":
        table = np.zeros((len(Results._fields), len(rows)), np.int64)
        table[0], table[1] = rows, Status.FAILED
        return cls(table, np.empty((len(rows), 0, 0)), None, error)

    @property
    def results(self) -> Results:
        return Results(*self.table)

    def part(self, chosen: Flags | slice) -> "Outcome":
        clipped = None if self.clipped is None else self.clipped[chosen]
        return Outcome(self.table[:, chosen], self.output[chosen], clipped, self.error)


class Opened(NamedTuple):
    status: NDArray[np.uint8]  # OK for a new session, and REPEATED for one that was open
    handles: Integers
    step: Integers
    offset: Integers
    steps_lost: Flags
    tokens: Integers  # 0 in the rows without a handle
    versions: dict[int, str]  # By row, for the sessions that run another version of the stream's model


class Moved(NamedTuple):
    version: str
    moved: int
    missing: list[str]  # The ids that were named and are no whole session of the model


class SessionInfo(NamedTuple):
    key: Key
    model_id: int
    model: str
    version: str
    step: int
    buffered: int
    token: int
    steps_lost: bool = False


class ListedSession(NamedTuple):
    """`step` is that of the resume point. Of a damaged session only the id is known, and any token deletes it."""

    id: str
    model: str | None
    version: str | None
    step: int | None
    token: int
    expires_at: float | None
    damaged: bool


class Unserved(NamedTuple):
    """The files in the model folder that are not served."""

    broken: dict[str, str]  # Why each bundle did not load
    building: frozenset[str]  # New or replaced bundles that are not loaded yet
    stray: dict[str, str]  # By file name, what to do about each model that is no bundle


class Health(NamedTuple):
    device: str
    kernels: str


class Delays(NamedTuple):
    """How a worker's live streams have fared since its last report."""

    worker: int
    streams: list[int]
    sessions: int
    seconds: float  # How long the median session waited for a reply
    lateness: float  # That wait divided by the longest that is still on time
    pace: float  # The share of real time at which their audio was answered
