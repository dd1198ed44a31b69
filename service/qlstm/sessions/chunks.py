"""Input of any length for arrays of sessions: whole steps run, and the rest is buffered in the same commit."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from qlstm.sessions.advance import positions, recall, refuse_blind
from qlstm.sessions.batching.jobs import Finished, Many, Outcome, Status
from qlstm.sessions.batching.run import Run, Started
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.fingerprint import fingerprint_chunks
from qlstm.sessions.inputs import copy_input
from qlstm.sessions.table import UNNUMBERED, Change, Operation, SessionTable, Slots


def most_steps(model: ServedModel, length: int) -> int:
    """The steps that a chunk completes at best. Depending on what was buffered, it may be one fewer."""
    return -(-length // model.model.input.size)


def start(
    table: SessionTable,
    job: Many,
    slots: Slots,
    status: NDArray[np.uint8],
    *,
    named_offsets: NDArray[np.int64],
    inputs: NDArray[Any],
    faults: NDArray[np.uint8] | None,
) -> Started:
    model, (sessions, length) = job.model, inputs.shape
    size, width = model.model.input.size, most_steps(model, length)
    steps, buffered = positions(table, slots, status, faults)
    refuse_blind(table, slots, status, named_offsets)
    counts = np.zeros(sessions, np.int64)
    output = np.zeros((sessions, width, model.last_output.shape[1]), model.last_output.dtype)
    fingerprints = fingerprint_chunks(inputs, size)

    offsets = steps * size + buffered
    misfits = (status == Status.OK) & (named_offsets != offsets) & (named_offsets != UNNUMBERED)
    if misfits.any():
        status[misfits] = Status.STEP_MISMATCH
        same_request = (table.operation[slots] == Operation.CHUNK) & (table.named_step[slots] == named_offsets)
        same_input = (named_offsets == offsets - length) & (table.fingerprint[slots] == fingerprints)
        repeats = np.flatnonzero(misfits & same_request & same_input)
        status[repeats], output[repeats] = recall(table, model, slots[repeats], width)
        counts[repeats] = (steps - named_offsets // size)[repeats] * (status[repeats] == Status.REPEATED)

    chosen = np.flatnonzero(status == Status.OK)
    counts[chosen] = (buffered[chosen] + length) // size
    groups = [members for count in (width - 1, width) if count and len(members := chosen[counts[chosen] == count])]
    cutter = _Cutter(model, slots, buffered, inputs)
    rows = table.row[slots]

    def answer() -> Finished:
        applied = np.flatnonzero(status == Status.OK)
        pick = slice(None) if len(applied) == sessions else applied
        steps[pick] += counts[pick]
        buffered[pick] = (buffered[pick] + length) % size
        change = Change(
            model=model,
            slots=slots[pick],
            rows=rows[pick],
            steps=steps[pick],
            operation=Operation.CHUNK,
            named_step=named_offsets[pick],
            fingerprint=fingerprints[pick],
            output=output[pick],
            buffered=buffered[pick],
            tails=None if cutter.tails is None else cutter.tails[pick],
        )
        return job.answer(Outcome(status, steps, output, buffered, counts), change)

    unfinished = len(groups)

    def finish(members: Slots, run: Run) -> Finished | None:
        nonlocal unfinished
        rows[members], output[members, : run.output.shape[1]] = run.rows, run.output
        if not run.finite.all():
            failed = members[~run.finite]
            status[failed], counts[failed], output[failed] = Status.NOT_FINITE, 0, 0
            run.discard(~run.finite)
        unfinished -= 1
        return None if unfinished else answer()

    runs: list[Run] = []
    try:
        for each in groups:
            whole_steps = cutter.steps(each, counts[each[0]])
            runs.append(Run(model, rows[each], whole_steps, partial(finish, each), fingerprinted=False))
    except Exception:
        for run in runs:
            run.abandon()
        raise
    return runs or answer()


class _Cutter:
    """Cuts what each session has buffered, followed by its chunk, into steps and a new tail."""

    def __init__(self, model: ServedModel, slots: Slots, buffered: NDArray[np.int64], chunks: NDArray[Any]) -> None:
        self._size = size = model.model.input.size
        self.tails: NDArray[Any] | None = None
        if chunks.shape[1] % size == 0 and not buffered.any():
            self._values, self._starts = chunks, np.zeros_like(buffered)
            return
        kept = int(buffered.max())
        self._values = np.empty((len(chunks), size + chunks.shape[1]), model.tails.dtype)
        self._values[:, size - kept : size] = model.tails_for(slots)[slots, size - kept :]
        copy_input(self._values[:, size:], chunks)
        self._starts = size - buffered
        # Only what stays buffered is worth a copy.
        left = int(((buffered + chunks.shape[1]) % size).max())
        self.tails = self._values[:, -left:] if left else None

    def steps(self, members: Slots, count: int) -> NDArray[Any]:
        windows = sliding_window_view(self._values, count * self._size, axis=1)
        return windows[members, self._starts[members]].reshape(len(members), count, self._size)
