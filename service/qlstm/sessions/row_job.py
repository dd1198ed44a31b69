"""The job that steps, resets and closes sessions: some of the rows that were submitted together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.fingerprint import fingerprint_rows
from qlstm.sessions.inputs import cut_rows
from qlstm.sessions.messages import Flags, Integers, Operation, Rows
from qlstm.sessions.table import Slots

# These open or close a session along with their steps, which a change does to all of its sessions or to none.
STARTING = frozenset({Operation.START, Operation.START_AND_END})
ENDING = frozenset({Operation.END, Operation.START_AND_END})
_OPERATION_BITS = 8

Allocate = Callable[[int], NDArray[np.uint8]]  # Gives so many bytes


@dataclass(slots=True, eq=False)
class Submission:
    """`Rows` on their way. The dispatcher cuts them into jobs."""

    model: ServedModel
    rows: Rows
    widths: Integers  # The steps that each row completes at best. A chunk may complete one fewer.
    allocate: Allocate  # For the outputs
    parts: Sequence["Submission"] = ()  # Those that were merged into it
    resolved_at: int | None = None  # The table's turnover when all of its handles were found open


@dataclass(slots=True, eq=False)
class RowJob:
    """Rows of one submission. Once it has `split`, they have one operation and one width. It gives an Outcome."""

    submission: Submission
    numbers: Integers  # Of its rows in the submission, rising
    starts: Integers  # Of their values
    row_slots: Slots
    refusals: NDArray[np.uint8] | None  # A Status for each row, if any was refused on arrival and so takes no turn
    slots: Slots  # Of the rows that take a turn
    attempts: int = 0

    @classmethod
    def whole(cls, submission: Submission, slots: Slots, refusals: NDArray[np.uint8] | None) -> "RowJob":
        lengths = submission.rows.lengths
        taken = slots if refusals is None else slots[refusals == 0]
        return cls(submission, np.arange(len(slots)), lengths.cumsum() - lengths, slots, refusals, taken)

    @property
    def model(self) -> ServedModel:
        return self.submission.model

    @property
    def stored(self) -> bool:
        """Whether its answer waits for the store."""
        return self.submission.rows.ids is not None

    @property
    def divisible(self) -> bool:
        return len(self.numbers) > 1 and not self.submission.rows.packed

    def column(self, values: NDArray[Any]) -> NDArray[Any]:
        """Its own part of one of the submission's columns."""
        return values if len(values) == len(self.numbers) else values[self.numbers]

    def values(self, chosen: Integers | slice) -> NDArray[Any]:
        """As `[rows, longest]`, and no copy where they lie so."""
        rows = self.submission.rows
        return cut_rows(rows.values, self.starts[chosen], self.column(rows.lengths)[chosen])

    def fingerprints(self, chosen: Integers | slice) -> NDArray[np.uint64]:
        rows = self.submission.rows
        if rows.fingerprints is not None:
            return self.column(rows.fingerprints)[chosen]
        lengths = self.column(rows.lengths)[chosen]
        return fingerprint_rows(rows.values, self.starts[chosen], lengths, self.model.model.input.size)

    def pick(self, chosen: Integers | Flags | slice) -> "RowJob":
        slots, refusals = self.row_slots[chosen], None if self.refusals is None else self.refusals[chosen]
        taken = slots if refusals is None else slots[refusals == 0]
        return RowJob(self.submission, self.numbers[chosen], self.starts[chosen], slots, refusals, taken, self.attempts)

    def split(self) -> list["RowJob"]:
        """Jobs that can each make one change. Their batches are shared all the same."""
        if not self.divisible:
            return [self]
        kinds = self.column(self.submission.widths) << _OPERATION_BITS | self.column(self.submission.rows.operations)
        distinct = set(kinds.tolist())
        jobs = []
        for kind in distinct:
            if kind % (1 << _OPERATION_BITS) >= Operation.START:
                jobs += [self.pick(slice(row, row + 1)) for row in np.flatnonzero(kinds == kind).tolist()]
            else:
                jobs.append(self if len(distinct) == 1 else self.pick(kinds == kind))
        return jobs
