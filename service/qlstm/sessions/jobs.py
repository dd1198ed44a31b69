"""The requests that the dispatcher takes, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.durability.copies import Copies
from qlstm.sessions.messages import Key, Status
from qlstm.sessions.row_job import RowJob
from qlstm.sessions.table import Change, HoldingStream, SessionTable, Slots

NO_SLOTS: Slots = np.empty(0, np.int64)


OK = Status.OK.value  # For the step path: NumPy takes five times as long over a member of an enum.


@dataclass(slots=True, eq=False)
class Upkeep:
    """The server's own work on sessions that handles name, in their turn. It needs none of them on the device.

    `perform` gets the slots of those that are still open, and returns what to commit.
    """

    model: ServedModel
    handles: NDArray[np.int64]
    perform: Callable[[SessionTable, Slots], Change | None]
    slots: Slots = field(init=False)


@dataclass(slots=True, eq=False)
class Infer:
    """Runs `input[B,T,I]` from a fresh state. Gives the output."""

    model: ServedModel
    input: NDArray[Any]
    output_dtype: str | None = None  # As in `Rows`
    cancelled: bool = False  # Its caller has gone


@dataclass(slots=True, eq=False)
class Control:
    """Calls `perform` with the slots of distinct `keys`, in their turn. It returns a result and what to commit.

    `perform` changes nothing itself, and may be called again if it raises PoolFull.
    """

    keys: Sequence[Key]
    perform: Callable[[SessionTable, Slots], tuple[object, Change | None]]
    holder: HoldingStream | None = None  # The stream that gets the handles in its result
    tokens: NDArray[np.int64] | None = None  # Those that it names, one for each key
    rewinds: bool = False  # The sessions that have these tokens start from their resume points
    erases: bool = False  # It removes the records of damaged sessions
    attempts: int = 0
    verified: bool = False  # The store has confirmed that no other replica took its sessions
    slots: Slots = field(init=False)


class Checkpoint(NamedTuple):
    """Copies of some sessions, which may become their resume points."""

    model: ServedModel
    taken_at: int  # The table's latest revision
    slots: Slots
    epochs: NDArray[np.int64]
    generations: NDArray[np.int64]
    revisions: NDArray[np.int64]
    steps: NDArray[np.int64]
    copies: Copies

    def take(self, chosen: NDArray[np.bool_]) -> "Checkpoint":
        slots, epochs, generations, revisions, steps = (column[chosen] for column in self[2:-1])
        return Checkpoint(
            self.model, self.taken_at, slots, epochs, generations, revisions, steps, self.copies.take(chosen)
        )


@dataclass(slots=True, eq=False)
class Save:
    """Makes checkpoints the resume points, in no session's turn. Tells for each which sessions are still ours."""

    checkpoints: Sequence[Checkpoint]


Job = RowJob | Upkeep | Infer | Control | Save


def slots_of(job: Job) -> Slots:
    """The sessions whose turn a job takes."""
    return NO_SLOTS if isinstance(job, Infer | Save) else job.slots


class Finished(NamedTuple):
    """A job that only awaits the commit. A result that is an exception is raised to the caller."""

    job: Job
    result: Any
    slots: Slots  # Sessions whose turn it holds
    change: Change | None = None
    held: Slots | None = None  # Sessions that the job's holder takes
    erases: bool = False  # Its sessions are damaged, and their records go

    @classmethod
    def failed(cls, job: Job, error: Exception) -> "Finished":
        return cls(job, error, slots_of(job))
