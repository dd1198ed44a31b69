"""The engine's work. A job is one object from its arrival to its answer, and each stage fills in its part."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import QlstmError
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.holds import Stream
from qlstm.sessions.messages import Columns, Flags, Integers, Key, Operation, Outcome, Rows, Status
from qlstm.sessions.table import Change, SessionTable, Slots

NO_SLOTS: Slots = np.empty(0, np.int64)
OK = Status.OK.value  # NumPy takes five times as long over a member of an enum.
_OPERATION_BITS = 8

Allocate = Callable[[int], NDArray[np.uint8]]  # Its argument is a size in bytes.


def own_memory(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)


@dataclass(slots=True, eq=False, kw_only=True)
class Job:
    owner: str = ""
    # These four count against the queue's limits until the job is answered.
    requests: int = 1
    size: int = 0  # In bytes
    steps: int = 0
    ids: int = 0  # Session ids, each of which may take a slot of the table
    waits: bool = False  # If the queue is full, the job waits and is not refused.

    # The job runs when it is first in line for all of these sessions.
    slots: Slots = field(default_factory=lambda: NO_SLOTS)
    attempts: int = 0
    result: Any = None  # An exception is raised to the caller.
    change: Change | None = None  # What must be committed before it is answered
    future: asyncio.Future[Any] | None = None  # It gets the result. A RowJob has senders instead.

    @property
    def stored(self) -> bool:
        """Whether its answer waits for the store. Other jobs wait for it only to close sessions."""
        return False

    def fail(self, error: Exception) -> None:
        self.result, self.change = error, None


@dataclass(slots=True, eq=False)
class Control(Job):
    """Calls `perform` with the slots of distinct `keys`, in their turn. It returns a result and what to commit.

    `perform` may be called again, if it raises PoolFull or met a stale copy of a session.
    """

    keys: Sequence[Key]
    perform: Callable[[SessionTable, Slots], tuple[object, Change | None]]
    tokens: Integers | None = None  # The token that the request names for each key
    stream: Stream | None = None  # It gets the handles in the result.
    rewinds: bool = False  # The sessions that have these tokens start from their resume points.
    deletes: bool = False
    held: Slots | None = None  # The commit gives these sessions to `stream`.
    erases: bool = False  # Its sessions are damaged, and the commit removes their records.
    verified: bool = False  # The store has confirmed that no other replica took its sessions.

    @property
    def stored(self) -> bool:
        return True

    def fail(self, error: Exception) -> None:
        self.result, self.change, self.held, self.erases = error, None, None, False


@dataclass(slots=True, eq=False)
class Upkeep(Job):
    """The server's own work on the sessions of `handles`. It waits for their turn, and leaves parked ones parked.

    `perform` gets the slots of those that are still open, and returns what to commit.
    """

    model: ServedModel
    handles: Integers
    perform: Callable[[SessionTable, Slots], Change | None]


@dataclass(slots=True, eq=False)
class Infer(Job):
    """Runs `input[B,T,I]` from a fresh state. It gives the output, and how many values the device clipped."""

    model: ServedModel
    input: NDArray[Any]
    output_dtype: str | None  # As in `Rows`


@dataclass(slots=True, eq=False)
class Sender:
    """Where the outcomes of one `Rows` go."""

    deliver: Callable[[Outcome], None]
    allocate: Allocate  # It gives the memory for the output.
    count: int
    unanswered: int
    answered: list[Integers] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class RowJob(Job):
    """Steps, resets and closes sessions. Its result is an Outcome.

    It covers some of `rows`, which may come from several senders. Each job that `split` gives makes one change.
    """

    model: ServedModel
    rows: Rows
    senders: list[Sender]  # In the order of their rows
    # These are filled in when the queue takes it.
    numbers: Integers = field(init=False)  # The indices of the job's rows in `rows`, in rising order
    columns: Columns = field(init=False)
    starts: Integers = field(init=False)  # Where each row's values start
    widths: Integers = field(init=False)  # Each row's steps, rounded up. A chunk may complete one fewer.
    row_slots: Slots = field(default_factory=lambda: NO_SLOTS)
    refusals: NDArray[np.uint8] | None = None  # Each row's Status, if some were refused on arrival
    resolved_at: int | None = None  # `SessionTable.turnover` at the time when all handles were found open

    @classmethod
    def joined(cls, jobs: list["RowJob"]) -> "RowJob":
        """Joins jobs that have just arrived. They must have one model, one owner and one type of values."""
        parts = [job.rows for job in jobs]
        table, values = (
            np.concatenate([each.table for each in parts], 1),
            np.concatenate([each.values for each in parts]),
        )
        ids = parts[0].ids and list(chain.from_iterable(each.ids or () for each in parts))
        rows = parts[0]._replace(table=table, values=values, ids=ids, progress=None)
        return cls(jobs[0].model, rows, [sender for job in jobs for sender in job.senders])

    @property
    def stored(self) -> bool:
        return self.rows.ids is not None

    @property
    def divisible(self) -> bool:
        return len(self.numbers) > 1 and not self.rows.packed

    def lay_out(self) -> None:
        """Fills in the fields above for all of `rows`."""
        self.columns = columns = self.rows.columns
        self.numbers, self.starts = np.arange(len(columns.length)), columns.length.cumsum() - columns.length
        self.widths = (columns.length + (self.model.model.input.size - 1)) // self.model.model.input.size
        self._measure()

    def pick(self, chosen: Integers | Flags | slice) -> "RowJob":
        job = RowJob(self.model, self.rows, self.senders, attempts=self.attempts)
        job.numbers, job.starts, job.widths = self.numbers[chosen], self.starts[chosen], self.widths[chosen]
        job.columns = Columns(*self.rows.table[:, job.numbers])
        job._measure()
        if len(self.row_slots):
            job.place(self.row_slots[chosen], None if self.refusals is None else self.refusals[chosen])
            job.resolved_at = self.resolved_at
        return job

    def place(self, slots: Slots, refusals: NDArray[np.uint8] | None = None) -> None:
        self.row_slots, self.refusals = slots, refusals
        self.slots = slots if refusals is None else slots[refusals == OK]

    def halves(self) -> tuple["RowJob", "RowJob"]:
        middle = len(self.numbers) // 2
        return self.pick(slice(middle)), self.pick(slice(middle, None))

    def split(self) -> list["RowJob"]:
        """Divides the job so that each part has one operation and one width. The parts can still share a batch."""
        if not self.divisible:
            return [self]
        columns, size = self.columns, self.model.model.input.size
        kinds = self.widths << _OPERATION_BITS | columns.operation
        if np.count_nonzero(is_joined := columns.frames > 1):  # The answers that are kept must have one width too.
            last_widths = (columns.length // columns.frames + (size - 1)) // size
            kinds = kinds | last_widths * is_joined << 48
        distinct, jobs = set(kinds.tolist()), []
        for kind in distinct:
            # A change opens or closes all of its sessions or none, so each start and each end needs its own job.
            if kind % (1 << _OPERATION_BITS) >= Operation.START:
                jobs += [self.pick(slice(row, row + 1)) for row in np.flatnonzero(kinds == kind).tolist()]
            else:
                jobs.append(self if len(distinct) == 1 else self.pick(kinds == kind))
        return jobs

    def allocate_output(self, size: int) -> NDArray[np.uint8]:
        return self.senders[0].allocate(size) if len(self.senders) == 1 else own_memory(size)

    def outcomes(self) -> list[tuple[Sender, Outcome]]:
        """Its result, divided among the senders."""
        outcome = Outcome.failed(self.numbers, self.result) if isinstance(self.result, QlstmError) else self.result
        if len(self.senders) == 1:
            return [(self.senders[0], outcome)]
        firsts = np.cumsum([0, *(sender.count for sender in self.senders)])
        places = self.numbers.searchsorted(firsts)
        outcome.table[0] -= np.repeat(firsts[:-1], np.diff(places))
        spans = zip(self.senders, places.tolist(), places[1:].tolist(), strict=False)
        return [(sender, outcome.part(slice(start, stop))) for sender, start, stop in spans if start < stop]

    def _measure(self) -> None:
        """A simple stream's row counts as no request. Each stream sends one at a time, and connections are limited."""
        self.owner, self.waits, self.ids = self.rows.owner, not self.stored, len(self.numbers) * self.stored
        self.requests = self.ids or int(self.rows.packed)
        self.steps = int(self.widths.sum())
        self.size = int(self.columns.length.sum()) * self.rows.values.itemsize + self.steps * self.model.output_bytes
