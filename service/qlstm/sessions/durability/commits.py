"""The one place where sessions change: at once for a stream's steps, and for all else once the store has synced it."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.durability import records
from qlstm.sessions.durability.copies import Copies, Writes
from qlstm.sessions.durability.store_thread import Epochs, StoreThread
from qlstm.sessions.errors import SessionMoved, as_job_error, as_save_error
from qlstm.sessions.jobs import NO_SLOTS, Control, Job, RowJob
from qlstm.sessions.limits import MIB
from qlstm.sessions.messages import UNNUMBERED, Operation
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.queue import JobQueue
from qlstm.sessions.store import StoreUnavailable
from qlstm.sessions.store.interface import PART_BYTES
from qlstm.sessions.table import DOUBTED, Change, SessionTable, Slots

_GROUP_BYTES = 64 * MIB  # A group takes no more requests once their states and outputs come to this.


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
class Save(Job):
    """Writes checkpoints without waiting for a turn. Its result says which sessions no other replica has taken."""

    checkpoints: list[Checkpoint]


@dataclass(slots=True)
class _Group:
    """What goes into one commit of the store."""

    now: float
    saves: list[Save] = field(default_factory=list)
    # Each has a mask of the sessions that are written.
    checkpoints: list[tuple[Checkpoint, NDArray[np.bool_]]] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    writes: Writes = field(default_factory=Writes)
    deletes: Epochs = field(default_factory=list)
    checks: Epochs = field(default_factory=list)
    models: set[ServedModel] = field(default_factory=set)


class Committer:
    """The store commits one group at a time, and jobs that finish meanwhile go into the next group.

    A group is formed after the one before it has applied. So the table shows which checkpoints a newer write has
    overtaken, and within a group the requests' writes follow the checkpoints'. Jobs keep their turn meanwhile.
    """

    def __init__(self, table: SessionTable, queue: JobQueue, store: StoreThread, metrics: Metrics) -> None:
        self._table, self._queue, self._store, self._metrics = table, queue, store, metrics
        self._jobs: deque[Job] = deque()
        self._saves: list[Save] = []
        self._sent: _Group | None = None
        self._writing_ahead = 0  # Jobs whose long answers are on their way to the store
        # While these are unsaved, streams may take no more steps.
        self.failed_checkpoints: list[Checkpoint] = []
        self.checkpoint_failure: str | None = None

    @property
    def has_changes(self) -> bool:
        """Whether jobs are waiting that may give rows back."""
        return bool(self._jobs or self._writing_ahead or (self._sent and self._sent.jobs))

    def add(self, job: Job) -> None:
        if job.change is not None:
            self._table.stage(job.change)
        if self._needs_store(job):
            answers: list[memoryview] = []
            with suppress(MemoryError):  # The commit then writes them whole, or fails this job.
                answers = [] if job.change is None else records.long_answers(self._table, job.change)
            self._write_ahead(answers, partial(self._jobs.append, job))
        elif self._apply(job, time.time(), saved=False):
            self._queue.finished.append(job)

    def save(self, job: Save) -> None:
        answers = (answer for each in job.checkpoints for answer in each.copies.answers or ())
        long_answers = [memoryview(each) for each in answers if len(each) > PART_BYTES]
        self._write_ahead(long_answers, lambda: self._saves.append(job))

    def send(self) -> None:
        """Sends the waiting jobs to the store, unless it is committing a group already."""
        if self._sent is not None or not (self._jobs or self._saves):
            return
        # A full store refuses a whole commit for one write, so the deletes that would free it go by themselves.
        if self._store.failure is not None and (taken := list(filter(_only_deletes, self._jobs))):
            self._jobs, saves = deque(filterfalse(_only_deletes, self._jobs)), []
        else:
            taken, saves, self._saves = self._take_jobs(), self._saves, []
        group = self._sent = self._plan_saves(saves)
        states = _read_states(taken)
        for index, job in enumerate(taken):
            try:
                self._plan(group, job, states.get(index))
            except Exception as error:
                self._abandon(job, as_save_error(error))
        commit = partial(self._store.commit, group.writes, group.deletes, group.checks, group.models)
        self._store.ask(commit, partial(self._conclude, group))

    def _take_jobs(self) -> list[Job]:
        size, taken = 0, []
        while self._jobs and size < _GROUP_BYTES:
            taken.append(self._jobs.popleft())
            try:
                size += _most_bytes(self._table, taken[-1])
            except MemoryError:
                break
        return taken

    def _plan_saves(self, saves: list[Save]) -> _Group:
        """Starts a group. If that fails, these jobs get the error, and a later checkpoint saves their sessions."""
        group = _Group(time.time(), saves)
        try:
            checkpoints = [each for job in saves for each in job.checkpoints]
            for checkpoint in sorted(checkpoints, key=lambda each: each.taken_at):
                self._plan_checkpoint(group, checkpoint)
        except Exception as error:
            self._refuse_saves(saves, as_save_error(error))
            return _Group(group.now)
        return group

    def _refuse_saves(self, saves: list[Save], error: Exception) -> None:
        for job in saves:
            self._queue.fail(job, error)

    def _write_ahead(self, answers: list[memoryview], then: Callable[[], None]) -> None:
        """Writes long answers a part at a time, so that other jobs' commits wait for one part at most."""

        def go_on(is_whole: bool | StoreUnavailable) -> None:
            self._writing_ahead -= 1
            # After a failure, the commit writes the rest itself and reports any error to the job.
            self._write_ahead([] if isinstance(is_whole, StoreUnavailable) else answers[is_whole:], then)

        if not answers:
            return then()
        self._writing_ahead += 1
        self._store.ask(partial(self._store.write_ahead, answers[0]), go_on)

    def _needs_store(self, job: Job) -> bool:
        if not len(job.slots):
            return False
        if not job.stored:
            return job.change is not None and job.change.closes
        return self._store.shared or job.change is not None or _held(job) is not None or _erases(job)

    def _plan_checkpoint(self, group: _Group, checkpoint: Checkpoint) -> None:
        chosen = self._are_same_copies(checkpoint) & (self._table.saved[checkpoint.slots] <= checkpoint.revisions)
        group.writes.parts.append(checkpoint.copies if chosen.all() else checkpoint.copies.take(chosen))
        group.checkpoints.append((checkpoint, chosen))
        group.models.add(checkpoint.model)

    def _plan(self, group: _Group, job: Job, states: NDArray[np.uint8] | None) -> None:
        """Adds a job to the group. If that raises, the group has none of its writes."""
        table, change, held, slots = self._table, job.change, _held(job), job.slots
        writes = Writes().parts
        deleted = slots if _erases(job) else NO_SLOTS
        if change is not None:
            group.models.add(change.model)
            if not change.closes:
                states = records.states_of([change])[0] if states is None else states
                writes.append(records.of_change(table, change, states, group.now, held is not None))
            elif change.operation is Operation.EXPIRE:
                writes.append(records.of_expiry(table, change))
            elif change.output is not None and change.named_step != UNNUMBERED and table.keeps_answer(change):
                writes.append(records.of_ending(table, change, group.now))
            else:
                deleted = change.slots
        if held is not None and len(found := held[~table.runs(held, None)]):
            group.models.add(table.model[found[0]])
            writes.append(records.of_sessions(table, table.model[found[0]], found, True))
        # A job with several keys was verified before it ran.
        unchanged = change is None or (isinstance(job, RowJob) and job.stored and len(change.slots) < len(slots))
        if unchanged and self._store.shared:
            group.checks += table.epochs(slots[table.epoch[slots] != 0])
        if len(deleted):
            group.deletes += table.epochs(deleted)
        group.writes.parts += writes
        group.jobs.append(job)

    def _conclude(self, group: _Group, fenced: set[str] | StoreUnavailable) -> None:
        self._sent = None
        if isinstance(fenced, StoreUnavailable):
            return self._fail(group, fenced)
        if group.checkpoints and (group.writes or self._store.failure is None):
            self.failed_checkpoints, self.checkpoint_failure = [], None
        try:
            for checkpoint, chosen in group.checkpoints:
                self._note_saved(checkpoint, chosen & self._are_same_copies(checkpoint), fenced)
            kept = [[self._table.epoch[each.slots] != DOUBTED for each in job.checkpoints] for job in group.saves]
        except Exception as error:  # The sessions still count as unsaved, so they are written again.
            self._refuse_saves(group.saves, as_save_error(error))
        else:
            for job, result in zip(group.saves, kept, strict=True):
                job.result = result
                self._queue.finished.append(job)
        for each in group.jobs:
            lost = np.array([name in fenced for name in self._table.name[each.slots]]) if fenced else None
            if lost is not None and lost.any():
                self._apply_in_part(each, lost, group.now)
            elif self._apply(each, group.now, saved=True):
                self._queue.finished.append(each)

    def _fail(self, group: _Group, error: StoreUnavailable) -> None:
        if self._store.shared:  # The writes may have applied, or may yet. Only a new claim settles that.
            doubted: list[Slots] = [each.slots[rows & self._are_same_copies(each)] for each, rows in group.checkpoints]
            doubted += [each.change.slots for each in group.jobs if each.change is not None]
            doubted += [held for each in group.jobs if (held := _held(each)) is not None]
            for slots in doubted:
                self._table.epoch[slots] = DOUBTED
        elif group.checkpoints:
            self.failed_checkpoints, self.checkpoint_failure = [each for each, _ in group.checkpoints], str(error)
        self._refuse_saves(group.saves, error)
        for each in group.jobs:
            self._abandon(each, error)

    def _are_same_copies(self, checkpoint: Checkpoint) -> NDArray[np.bool_]:
        table, slots = self._table, checkpoint.slots
        same: NDArray[np.bool_] = table.generation[slots] == checkpoint.generations
        same &= table.epoch[slots] == checkpoint.epochs
        return same

    def _note_saved(self, checkpoint: Checkpoint, chosen: NDArray[np.bool_], fenced: set[str]) -> None:
        table = self._table
        if fenced:
            lost = np.array([key in fenced for key in checkpoint.copies.keys], bool)
            table.epoch[checkpoint.slots[chosen & lost]] = DOUBTED
            chosen &= ~lost
        slots = checkpoint.slots[chosen]
        table.saved[slots], table.durable_step[slots] = checkpoint.revisions[chosen], checkpoint.steps[chosen]

    def _apply(self, job: Job, now: float, *, saved: bool) -> bool:
        """Applies a job's change to the table. If that fails, the job gets the error and this returns False."""
        table = self._table
        try:
            if _erases(job):
                table.close(job.slots)
            if job.change is not None:
                table.apply(job.change, now)
                if saved:
                    table.note_saved(job.change.slots)
            if isinstance(job, Control) and job.stream is not None and job.held is not None:
                table.holds.hold(job.held, job.stream)
                table.note_saved(job.held)
        except Exception as error:
            table.epoch[job.slots] = DOUBTED  # These copies may be half changed, and the store's are whole.
            self._queue.fail(job, as_job_error(error))
            return False
        return True

    def _apply_in_part(self, job: Job, lost: NDArray[np.bool_], now: float) -> None:
        """Applies a change whose `lost` sessions the store fenced out. Those are dropped before their next use."""
        table, slots = self._table, job.slots
        self._metrics.fenced.inc(int(lost.sum()))
        table.holds.revoke(slots[lost])
        if isinstance(job, Control):
            job.held = None
        if not self._apply(job, now, saved=True):
            return
        table.epoch[slots[lost]] = DOUBTED
        if not job.stored:
            return self._queue.fail(job, SessionMoved.error())
        if isinstance(job, RowJob) and not lost.all():
            applied = job.pick(~lost)
            applied.result = job.result if isinstance(job.result, Exception) else job.result.part(~lost)
            self._queue.finished.append(applied)
            job = job.pick(lost)
        self._queue.repeat(job)

    def _abandon(self, job: Job, error: Exception) -> None:
        if job.change is not None:
            self._table.abandon(job.change)
        self._queue.fail(job, error)


def _held(job: Job) -> Slots | None:
    return job.held if isinstance(job, Control) else None


def _erases(job: Job) -> bool:
    return isinstance(job, Control) and job.erases


def _only_deletes(job: Job) -> bool:
    if (change := job.change) is None:
        return _erases(job)
    return change.closes and change.output is None and change.operation is not Operation.EXPIRE


def _most_bytes(table: SessionTable, job: Job) -> int:
    """An estimate of the bytes that a job adds to its group."""
    size = 0
    if (change := job.change) is not None:
        size += 0 if change.closes else len(change.slots) * (change.model.model.state_bytes + records.HEADER.itemsize)
        size += 0 if change.output is None else change.output.nbytes
    if (held := _held(job)) is not None and len(found := held[~table.runs(held, None)]):
        size += len(found) * table.model[found[0]].footprint.record
    return size


def _read_states(jobs: list[Job]) -> dict[int, NDArray[np.uint8]]:
    """Reads the new states with one device read for each model. The result's keys are indices in `jobs`."""
    changes: dict[ServedModel, dict[int, Change]] = defaultdict(dict)
    for index, job in enumerate(jobs):
        if job.change is not None and not job.change.closes:
            changes[job.change.model][index] = job.change
    states: dict[int, NDArray[np.uint8]] = {}
    for members in changes.values():
        with suppress(Exception):  # Each job then reads for itself, and only those that fail again get an error.
            states.update(zip(members, records.states_of(list(members.values())), strict=True))
    return states
