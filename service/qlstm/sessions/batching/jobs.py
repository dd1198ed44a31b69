"""The requests that the worker takes, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.interface import Status
from qlstm.sessions.table import ANY_TOKEN, Change, Holder, Key, Operation, SessionTable, Slots

if TYPE_CHECKING:
    from qlstm.sessions.batching.run import Started

NO_SLOTS: Slots = np.empty(0, np.int64)


OK = Status.OK.value  # For the step path: NumPy takes five times as long over a member of an enum.


class Outcome(NamedTuple):
    status: NDArray[np.uint8]  # [B]
    step: NDArray[np.int64]  # [B]: where each session is now
    output: NDArray[Any]  # [B,T,O] in the model's output type; zeros unless the status is OK or REPEATED
    buffered: NDArray[np.int64]  # [B]
    counts: NDArray[np.int64] | None = None  # [B]: the steps that each chunk completed


@dataclass(slots=True, eq=False)
class Step:
    """Advances one session by `input[T,I]`. Gives `(output[T,O], step)`."""

    model: ServedModel
    key: Key
    named_step: int
    operation: Operation
    input: NDArray[Any]
    token: int = ANY_TOKEN
    slot: int = field(init=False)


@dataclass(slots=True, eq=False)
class Many:
    """Calls `begin` in the turn of the sessions that `handles` name. Gives an Outcome.

    `begin` gets a slot and a Status for each handle. It changes no session, and may be called again after PoolFull.
    """

    model: ServedModel
    handles: NDArray[np.int64]
    begin: Callable[[SessionTable, "Many", Slots, NDArray[np.uint8]], "Started"]
    needs_state: bool = True
    refusals: NDArray[np.uint8] = field(init=False)  # A Status per row, known on arrival
    slots: Slots = field(init=False)  # Those of the rows that were not refused

    def answer(self, outcome: Outcome, change: Change | None) -> "Finished":
        return Finished([self], [outcome], self.slots, change if change is not None and len(change.slots) else None)


@dataclass(slots=True, eq=False)
class Infer:
    """Runs `input[B,T,I]` from a fresh state. Gives the output."""

    model: ServedModel
    input: NDArray[Any]
    cancelled: bool = False  # Its caller has gone


@dataclass(slots=True, eq=False)
class Control:
    """Calls `perform` with the slots of distinct `keys`, in their turn. It returns a result and what to commit.

    `perform` changes nothing itself, and may be called again if it raises PoolFull.
    """

    keys: Sequence[Key]
    perform: Callable[[SessionTable, Slots], tuple[object, Change | None]]
    holder: Holder | None = None  # The stream that gets the handles in its result
    tokens: NDArray[np.int64] | None = None  # Those that it names, one for each key
    rewinds: bool = False  # The sessions that have these tokens start from their resume points
    erases: bool = False  # It removes the records of damaged sessions
    verified: bool = False  # The store has confirmed that no other replica took its sessions
    slots: Slots = field(init=False)

    @classmethod
    def chore(cls, call: Callable[[], object]) -> "Control":
        """Just calls a function on the worker, in no session's turn."""
        return cls([], lambda table, slots: (call(), None))


class Checkpoint(NamedTuple):
    """Copies of some sessions, which may become their resume points."""

    model: ServedModel
    taken_at: int  # The table's latest revision
    slots: Slots
    epochs: NDArray[np.int64]
    generations: NDArray[np.int64]
    revisions: NDArray[np.int64]
    steps: NDArray[np.int64]
    writes: list[Any]

    def take(self, chosen: NDArray[np.bool_]) -> "Checkpoint":
        slots, epochs, generations, revisions, steps = (column[chosen] for column in self[2:-1])
        writes = list(compress(self.writes, chosen.tolist()))
        return Checkpoint(self.model, self.taken_at, slots, epochs, generations, revisions, steps, writes)


@dataclass(slots=True, eq=False)
class Save:
    """Makes checkpoints the resume points, in no session's turn. Tells for each which sessions are still ours."""

    checkpoints: Sequence[Checkpoint]


Job = Step | Many | Infer | Control | Save


def slots_of(job: Job) -> Slots:
    """The sessions whose turn a job takes."""
    if isinstance(job, Step):
        return np.array([job.slot])
    return job.slots if isinstance(job, Many | Control) else NO_SLOTS


class Finished(NamedTuple):
    """Jobs that only await the commit. A result that is an exception is raised to the caller."""

    jobs: Sequence[Job]
    results: Sequence[object]
    slots: Slots  # Sessions whose turn these jobs hold
    change: Change | None = None
    held: Slots | None = None  # Sessions that the job's holder takes
    erases: bool = False  # Its sessions are damaged, and their records go

    @classmethod
    def failed(cls, jobs: Sequence[Job], error: Exception) -> "Finished":
        return cls(jobs, [error] * len(jobs), np.concatenate([slots_of(job) for job in jobs]))
