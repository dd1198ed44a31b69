"""Brings the sessions that jobs name from the store, and the model versions that those sessions run."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from qlstm.errors import QlstmError
from qlstm.sessions.catalog.versions import Catalog, ServedModel
from qlstm.sessions.durability import records
from qlstm.sessions.durability.copies import Writes
from qlstm.sessions.durability.store_thread import Epochs, StoreThread
from qlstm.sessions.errors import Unavailable, as_job_error
from qlstm.sessions.jobs import NO_SLOTS, Control, Job, RowJob
from qlstm.sessions.limits import MIB
from qlstm.sessions.messages import ANY_TOKEN
from qlstm.sessions.queue import JobQueue
from qlstm.sessions.store import Claim, Record, Store, StoreUnavailable
from qlstm.sessions.store.interface import NO_VERSION
from qlstm.sessions.table import DOUBTED, PARKED, SessionTable, Slots

log = logging.getLogger(__name__)

_CLAIM_BYTES = 64 * MIB  # One claim reads at most this much, unless a single job names more.

Version = tuple[str, str]  # A model's name and version
Built = dict[Version, ServedModel | None]  # None where the store has no whole bundle


class _Fetched(NamedTuple):
    fenced: set[str]  # The checked keys that another replica has taken
    claims: dict[int, Claim]  # By slot


class Claimer:
    """Jobs keep their turn while they wait here, and are then screened again. The store gets one claim at a time."""

    def __init__(
        self, table: SessionTable, queue: JobQueue, thread: StoreThread, store: Store, catalog: Catalog
    ) -> None:
        self._table, self._queue, self._store, self._catalog = table, queue, thread, catalog
        self._restore = partial(restore_model, catalog, store)
        self._builder = ThreadPoolExecutor(1, "qlstm-builder")
        self.waiting: list[Job] = []
        self._sent = False
        # For jobs that are back from the store: the slots whose stored session has another token than the job names
        self._wrong_tokens: dict[Job, Slots] = {}
        self._short_of_model: dict[Version, list[Job]] = {}
        self._built: Built = {}  # It keeps the waiting jobs' versions loaded until their sessions refer to them.

    def screen(self, job: Job) -> list[Job]:
        """Gives the part of a job whose sessions are in memory, and keeps the rest."""
        try:
            here, absent = self._divide(job)
        except Exception as error:
            self._queue.fail(job, as_job_error(error))
            return []
        self.waiting += absent
        return here

    def send(self) -> None:
        """Asks the store for the sessions of the first waiting jobs, unless a claim is under way."""
        if self._sent or not self.waiting:
            return
        table, store, built = self._table, self._store, self._built
        named_slots = [job.slots for job in self.waiting]
        totals = np.cumsum([len(each) for each in named_slots])
        count = max(int(np.searchsorted(totals, _CLAIM_BYTES // self._catalog.largest_record, "right")), 1)
        jobs, self.waiting = self.waiting[:count], self.waiting[count:]
        self._sent, self._built = True, built if self.waiting else {}
        slots = np.concatenate(named_slots[:count])
        table.forget(slots[table.epoch[slots] == DOUBTED])
        absent = slots[table.epoch[slots] == 0]
        unverified = [job for job in jobs if isinstance(job, Control) and self._needs_verifying(job)]
        checked = np.concatenate([NO_SLOTS, *(job.slots[table.epoch[job.slots] > 0] for job in unverified)])
        for job in unverified:
            job.verified = True
        names = dict(zip(absent.tolist(), table.name[absent].tolist(), strict=True))
        named = (pair for job in jobs for pair in _tokens_of(job)) if store.shared else ()
        tokens = {slot: token for slot, token in named if token != ANY_TOKEN and slot in names}
        fetch = partial(_fetch, store, table.epochs(checked), names, tokens)
        store.ask(fetch, partial(self._conclude, jobs, absent, checked, built))

    def drop_waiting(self, error: QlstmError) -> None:
        for jobs in (self.waiting, *self._short_of_model.values()):
            for job in jobs:
                self._queue.fail(job, error)
            jobs.clear()

    def close(self) -> None:
        self._builder.shutdown(cancel_futures=True)

    def _divide(self, job: Job) -> tuple[list[Job], list[Job]]:
        """Returns the part of a job that can go on, and the part that must wait."""
        wrong_tokens = self._wrong_tokens.pop(job, None)
        if isinstance(job, Control):
            return ([], [job]) if self._must_wait(job, wrong_tokens) else ([job], [])
        assert isinstance(job, RowJob)
        absent = self._table.epoch[job.slots] <= 0
        if wrong_tokens is not None:
            absent &= ~np.isin(job.slots, wrong_tokens)
        if not (count := np.count_nonzero(absent)):
            return [job], []
        return ([], [job]) if count == len(absent) else ([job.pick(~absent)], [job.pick(absent)])

    def _must_wait(self, job: Control, wrong_tokens: Slots | None) -> bool:
        self._rewind(job)
        needed = job.slots if wrong_tokens is None else np.setdiff1d(job.slots, wrong_tokens)
        return self._needs_verifying(job) or bool((self._table.epoch[needed] <= 0).any())

    def _rewind(self, job: Control) -> None:
        if job.rewinds:
            table, job.rewinds = self._table, False
            slots = job.slots if job.tokens is None else job.slots[table.fits(job.slots, job.tokens)]
            if job.stream is not None:
                table.holds.release(job.stream, slots)
            else:  # A move takes back only the steps that a client will send again.
                slots = slots[~table.holds.are_held_without_acks(slots)]
            table.forget(slots)

    def _needs_verifying(self, job: Control) -> bool:
        """The store fences each key for itself, so a fork could copy a stale parent."""
        return self._store.shared and len(job.slots) > 1 and not job.verified

    def _conclude(
        self, jobs: list[Job], absent: Slots, checked: Slots, built: Built, result: _Fetched | StoreUnavailable
    ) -> None:
        self._sent = False
        try:
            if isinstance(result, StoreUnavailable):
                raise result
            fenced, claims = result
            if fenced:
                self._table.epoch[checked[[name in fenced for name in self._table.name[checked]]]] = DOUBTED
            lacking = self._take(claims, built)
        except Exception as error:
            refusal = as_job_error(error)
            self._table.epoch[absent] = DOUBTED
            for job in jobs:
                self._queue.fail(job, refusal)
            return
        unclaimed = np.setdiff1d(absent, list(claims)) if len(claims) < len(absent) else NO_SLOTS
        self._table.note_unknown(unclaimed)
        for job in _one_job_per_row(jobs) if lacking else jobs:
            versions = (lacking[slot] for slot in job.slots.tolist() if slot in lacking)
            if lacking and (version := next(versions, None)):
                self._wait_for_model(job, version)
                continue
            if len(unclaimed) and len(own := np.intersect1d(job.slots, unclaimed)):
                self._wrong_tokens[job] = own
            self._queue.ready.append(job)

    def _take(self, claims: dict[int, Claim], built: Built) -> dict[int, Version]:
        """Parks the sessions that were found. Gives those whose version must be built first, which stay unclaimed."""
        table = self._table
        lacking: dict[int, Version] = {}
        found: dict[ServedModel, dict[int, Record]] = defaultdict(dict)
        for slot, (epoch, record, expired, damaged) in claims.items():
            table.endings.pop(slot, None)
            cause: object = "its checksum is wrong"
            try:
                if record is not None:
                    version = records.label(record.data), record.version
                    if record.version == NO_VERSION:
                        table.endings[slot] = record
                    elif (model := self._catalog.loaded(*version)) is not None:
                        found[model][slot] = records.read_session(record, model)
                    elif version in built:
                        raise records.Unreadable(f"the store has no whole bundle of its version, {record.version!r}")
                    else:
                        lacking[slot] = version
                        continue
            except records.Unreadable as error:
                damaged, cause = True, error
            if damaged:
                log.error("Session %r is damaged, and can only be deleted: %s", table.name[slot], cause)
            table.epoch[slot], table.expired[slot], table.damaged[slot] = epoch, expired, damaged
        for model, members in found.items():
            self._park(model, members)
        return lacking

    def _park(self, model: ServedModel, members: dict[int, Record]) -> None:
        table, slots = self._table, np.array(list(members))
        headers = records.headers_in([record.data for record in members.values()])
        for name in records.COLUMNS:
            getattr(table, name)[slots] = headers[name]
        for slot, record in members.items():
            table.parked[slot] = record.data
            table.claimed_bytes += len(record.data)
            if record.answer:
                table.answers.keep(np.array([slot]), records.answer_of(record.answer, model))
        table.set_model(slots, model)
        table.row[slots], table.has_grown = PARKED, True
        table.note_saved(slots)

    def _wait_for_model(self, job: Job, version: Version) -> None:
        if version not in self._short_of_model:
            building = self._builder.submit(self._restore, *version)
            building.add_done_callback(lambda done: self._queue.post(partial(self._take_model, version, done)))
        self._short_of_model.setdefault(version, []).append(job)

    def _take_model(self, version: Version, building: Future[ServedModel | None]) -> None:
        jobs = self._short_of_model.pop(version)
        if (error := building.exception()) is None:
            self._built[version] = building.result()
            self.waiting += jobs
            return
        log.error("Cannot load %s, version %s, from the store: %s", *version, error)
        refusal = Unavailable(f"this session runs {version[0]!r} version {version[1]}, which did not load: {error}")
        for job in jobs:
            self._queue.fail(job, refusal)


def _one_job_per_row(jobs: list[Job]) -> Iterator[Job]:
    """Each row becomes a job, so that none waits for a version that only another needs."""
    for job in jobs:
        if isinstance(job, RowJob):
            yield from (job.pick(slice(row, row + 1)) for row in range(len(job.numbers)))
        else:
            yield job


def _tokens_of(job: Job) -> list[tuple[int, int]]:
    """The slots for which a job names a token, with that token."""
    if isinstance(job, RowJob):
        return list(zip(job.slots.tolist(), job.columns.session.tolist(), strict=True))
    if isinstance(job, Control) and job.tokens is not None:
        return list(zip(job.slots.tolist(), job.tokens.tolist(), strict=True))
    return []


def _fetch(store: StoreThread, checks: Epochs, names: dict[int, str], tokens: dict[int, int]) -> _Fetched:
    """Runs on the store's thread. Tokens are checked first, since a claim ends a stream on another replica."""
    fenced = store.commit(Writes(), [], checks)
    found = map(records.token_in, store.peek([names[slot] for slot in tokens]))
    others = {slot for (slot, token), stored in zip(tokens.items(), found, strict=True) if stored not in (None, token)}
    wanted = [slot for slot in names if slot not in others]
    return _Fetched(fenced, dict(zip(wanted, store.claim([names[slot] for slot in wanted]), strict=True)))


def restore_model(catalog: Catalog, store: Store, name: str, version: str) -> ServedModel | None:
    """Builds a version from the store's bundle, or returns None if that is gone or damaged. This call blocks."""
    data = store.get_bundle(version)
    return None if data is None else catalog.restore(name, data)
