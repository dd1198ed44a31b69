"""All that the API may use of the sessions. They are in this process, or in the engine's behind a proxy.

So arguments and results are plain data, which can be pickled. This file loads no OpenCL.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry

from qlstm.errors import QlstmError
from qlstm.model import Model
from qlstm.sessions.limits import Limits

if TYPE_CHECKING:
    from qlstm.sessions.durability.snapshot import Snapshot

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

UNNUMBERED = -1  # In place of the step or offset that a request starts from
NO_HANDLE = -1
ANY_TOKEN = 0  # Of a request that names none. A token tells a session from every other that had or will have its id.


class Key(NamedTuple):
    owner: str
    id: str

    @property
    def stored_name(self) -> str:
        return f"{self.owner}/{self.id}"


class Operation(IntEnum):
    """What changed a session. The store keeps these numbers."""

    CREATE = 0
    STEP = 1  # On a stream, any row of one step
    SEQUENCE = 2
    RESET = 3
    IMPORT = 4
    FORK = 5
    DELETE = 6
    CHUNK = 7  # Any number of values, numbered by offset
    EXPIRE = 8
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
    FAILED = 255  # With the outcome's `error`. Never sent to a client.


@dataclass(eq=False)
class ModelView:
    """One version of a model. A process has one object for each, and only the name and version cross to another."""

    name: str
    version: str
    model: Model
    max_rows: int  # Sessions that one request may name


@dataclass(slots=True, eq=False)
class Rows:
    """Requests for sessions of one model and one owner, as columns. A session's rows apply in order of submission.

    Rows name their sessions by `ids`, and are stored before they are answered, or by `handles`, and are saved by
    checkpoints. A full queue refuses the first kind, and makes the second wait.
    """

    model: ModelView
    owner: str
    operations: NDArray[np.uint8]  # STEP, SEQUENCE, CHUNK, RESET, DELETE or, by id, START, END and START_AND_END
    positions: Integers  # The step that each starts from, a chunk's offset, or UNNUMBERED
    lengths: Integers  # In values: whole steps, any number above 0 for a chunk, and 0 for RESET and DELETE
    # All rows' values, flat, as `inputs.encode_values` gives them. By handle, whatever `inputs.is_ready` takes will do.
    # They must stay unchanged until every row is answered.
    values: NDArray[Any]
    handles: Integers | None = None
    ids: Sequence[str] | None = None
    tokens: Integers | None = None  # With ids
    faults: NDArray[np.uint8] | None = None  # The Status of bad input, as `inputs.encode_rows` gives it
    # A packed frame, whose rows have one operation and one length. It gets a single outcome, with all rows in order,
    # and a handle that it names twice is a DUPLICATE.
    packed: bool = False
    # In a packed frame, the type that the caller will turn the output into. If the device can write that, it does.
    output_dtype: str | None = None
    fingerprints: NDArray[np.uint64] | None = None  # A proxy spares the engine these: `fingerprint.add_fingerprints`


class Outcome(NamedTuple):
    """What became of some of the rows of one `Rows`. Its arrays are the receiver's to read, and not to change."""

    rows: Integers  # Which, in rising order
    status: NDArray[np.uint8]
    step: Integers  # Where each session is now
    offset: Integers  # The same in input values, with those that are buffered
    durable_step: Integers  # Of its resume point
    counts: Integers  # The steps of output that each row has
    token: Integers  # Of the session, in the rows that succeeded
    output: NDArray[
        Any
    ]  # [rows, most steps, O] in the model's type or `output_dtype`, with zeros past each row's count
    # [rows, steps]: the values that the device clipped, with a repeat's all in its first step. None if it clipped none.
    clipped: Integers | None = None
    error: QlstmError | None = None  # Why all of these rows FAILED

    @classmethod
    def failed(cls, rows: Integers, error: QlstmError) -> "Outcome":
        status, zeros = np.full(len(rows), Status.FAILED, np.uint8), np.zeros(len(rows), np.int64)
        return cls(rows, status, zeros, zeros, zeros, zeros, zeros, np.empty((len(rows), 0, 0)), None, error)

    def part(self, chosen: Flags | slice) -> "Outcome":
        return Outcome._make([*(None if column is None else column[chosen] for column in self[:-1]), self.error])

    def clipped_by_row(self) -> list[int]:
        return [0] * len(self.rows) if self.clipped is None else self.clipped.sum(axis=1).tolist()


class Opened(NamedTuple):
    status: NDArray[np.uint8]  # OK for a new session, and REPEATED for one that was open
    handles: Integers
    step: Integers
    offset: Integers
    steps_lost: Flags
    tokens: Integers  # 0 in the rows without a handle


class SessionInfo(NamedTuple):
    key: Key
    model: ModelView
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


class Models(NamedTuple):
    current: dict[str, ModelView]  # By name
    broken: dict[str, str]  # Why each bundle did not load
    building: frozenset[str]  # New or replaced bundles that are not loaded yet
    stray: dict[str, str]  # By file name, what to do about each model that is no bundle


class Health(NamedTuple):
    device: str
    kernels: str


class Sessions(Protocol):
    """Use it from one event loop.

    A call that is not `async` is queued before it returns, and such calls apply in the order in which they were made.
    Its error may be raised at once or by its result. Cancelling it only discards the answer. A call whose `token` is
    not its session's finds no session.
    """

    limits: Limits
    owners: Collection[str]
    shares_store: bool  # With other replicas
    registry: CollectorRegistry  # For the API's own metrics

    # Steps

    def submit(self, rows: Rows, deliver: Callable[[Outcome], None]) -> None:
        """Never raises. Each row is in exactly one outcome, which `deliver` gets in a later turn of the loop.

        One session's outcomes come in the order of its rows, but for a row that is refused without taking its turn.
        """

    def buffer(self, size: int) -> NDArray[np.uint8]:
        """Memory that `submit` need not copy, for the `values` of rows that are submitted before the next `await`."""

    async def infer(
        self, model: ModelView, inputs: NDArray[Any], owner: str, output_dtype: str | None = None
    ) -> tuple[NDArray[Any], int]:
        """Runs each sequence of `inputs[B,T,I]` from a fresh state. Cancelling it ends its work on the device.

        It gives the output, and how many values the device clipped.
        """

    # One session

    def create(
        self, key: Key, model: str, version: str | None = None, ttl: int | None = None
    ) -> Awaitable[SessionInfo]: ...

    def describe(self, key: Key, token: int = ANY_TOKEN) -> Awaitable[SessionInfo]: ...

    def delete(self, key: Key, token: int = ANY_TOKEN) -> Awaitable[SessionInfo | None]:
        """Gives the session as it was, or None if it was damaged."""

    def reset(self, key: Key, step: int | None = None, token: int = ANY_TOKEN) -> Awaitable[SessionInfo]: ...

    def fork(
        self, parent: Key, child: Key, step: int | None = None, token: int = ANY_TOKEN
    ) -> Awaitable[SessionInfo]: ...

    def export_state(self, key: Key, token: int = ANY_TOKEN) -> Awaitable["Snapshot"]: ...

    def import_state(
        self, key: Key, snapshot: "Snapshot", step: int | None = None, token: int = ANY_TOKEN, only_new: bool = False
    ) -> Awaitable[SessionInfo]: ...

    async def list_sessions(self, owner: str, after: str = "", limit: int = 1000) -> Sequence[ListedSession]:
        """The owner's sessions whose ids follow `after`, in order. Fewer than `limit` means that there are no more."""

    # Models

    def peek_model(self, key: Key) -> ModelView | None:
        """A guess at a session's model, which may be stale: a row for another model is an UNKNOWN_SESSION.

        So where there is none, or a request is refused, `describe` the session and try again if its model differs.
        """

    def current_model(self, name: str) -> ModelView | None:
        """The version that new sessions get. Where there is none, `find_model` says why."""

    async def find_model(self, name: str, version: str | None = None, owner: str | None = None) -> ModelView:
        """A loaded version. An `owner` may also name one that only the store has, to resume its sessions."""

    async def stored_model(self, name: str, version: str) -> ModelView:
        """A version under the name that a stored record gives it. Never a client's name: each costs a pool."""

    async def list_models(self) -> Models: ...

    # Streams

    def begin_stream(self, model: ModelView) -> int:
        """A number for a connection, which keeps its model version loaded until `end_streams`."""

    def watch_streams(self, taken: Callable[[int], None]) -> None:
        """Sets the callback for a stream one of whose sessions was rewound or went elsewhere."""

    def open(
        self,
        model: ModelView,
        owner: str,
        ids: Sequence[str],
        stream: int | None,
        *,
        create: bool,
        resume: bool = False,
        ttl: int | None = None,
        tokens: Integers | None = None,
    ) -> Awaitable[Opened]:
        """Gives a stream the handles of distinct ids. `create` opens the missing ones, and `resume` rewinds them first.

        It waits for room in the queue, in line with the rows by handle. Without a stream, a handle ends when its
        session is parked. It raises Overloaded if the sessions that it would create would make other streams late.
        """

    def copy_checkpoint(self, model: ModelView, handles: Integers) -> Awaitable[int]:
        """Copies the sessions as they are committed now, and gives the copy's number. It waits for no row."""

    def save_checkpoint(self, checkpoint: int, chosen: Flags, last: bool) -> Awaitable[Flags]:
        """Makes the chosen rows of a copy their sessions' resume points. The `last` call drops the copy.

        It gives False for each row whose session has gone to another replica, and may raise StoreUnavailable.
        """

    def end_streams(self, model: ModelView, streams: Sequence[int], withheld: Integers | None) -> None:
        """Lets go of the streams' sessions once their rows have applied, and saves all but the `withheld` handles.

        None withholds them all.
        """

    # The server

    async def health(self) -> Health:
        """Raises DeviceError once the server needs a restart."""

    async def check_ready(self, *, store: bool = True) -> None:
        """Raises what a request would meet now, unless all is well. Without `store`, a failing store is no matter."""

    async def render_metrics(self) -> bytes:
        """The whole server's, in Prometheus's text format."""

    def count_clipped(self, model: str, values: int) -> None: ...

    def note_loop(self, busy: float, lag: float) -> None:
        """Takes the reports of `loop_watch.watch_loop`, which every loop that owns sockets must run."""

    def note_checkpoint_age(self, seconds: float) -> None:
        """The longest that the steps of this worker's streams have awaited saving. Call it about once a second."""
