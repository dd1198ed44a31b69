"""The store of a single server: one SQLite file.

Nobody else can change the file, so its keys are looked up in memory, and epochs are kept nowhere else. Each change is
planned first, then synced to the file, and only then made in memory.
"""

import logging
import os
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, compress, islice, takewhile
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from qlstm.sessions.store import sqlite_blocks as blocks
from qlstm.sessions.store import sqlite_rows as rows
from qlstm.sessions.store.checksums import checksum, version_of
from qlstm.sessions.store.interface import (
    BUNDLE_SECONDS,
    CLAIM_SECONDS,
    LISTED_BYTES,
    NO_VERSION,
    PART_BYTES,
    SWEEP_KEYS,
    TOMBSTONE_SECONDS,
    Bounds,
    Claim,
    Counts,
    Listed,
    MissingBundle,
    Record,
    Store,
    StoreUnavailable,
    Swept,
    Write,
    as_writes,
)
from qlstm.sessions.store.sqlite_contents import Contents, Edit
from qlstm.sessions.store.sqlite_file import (
    READ_ERRORS,
    admit_readers,
    connect,
    empty_log,
    explain,
    is_damage,
)
from qlstm.sessions.store.sqlite_reading import read_contents
from qlstm.sessions.store.sqlite_recovery import CommitCountFile, recover
from qlstm.sessions.store.sqlite_rows import Timed, Totals
from qlstm.sessions.store.sqlite_tables import SCHEMA, Change, Table, Tables

log = logging.getLogger(__name__)

_SWEEP_PAGES = 4096  # The most that one sweep gives back to the file system: 32 MiB
_CLOSE_PAGES = 8 * _SWEEP_PAGES
_COMPACTED_BYTES = 8 << 20  # One compaction merges sparse blocks of this total size.
# Commits compact too once the waste in blocks exceeds the live bytes by this much, so that sweeps cannot fall behind.
_MOST_WASTE = 64 << 20
# A long answer moves from the log to the file each time that this much is written, so that no commit waits for it all.
_LOGGED_BYTES = 4 * PART_BYTES
# A disk that refused a commit may still have room for a page or two.
_PROBE_BYTES_AFTER_FAILURE = 256 * 1024


class SqliteStore(Store):
    shared = False

    def __init__(self, path: Path, bounds: Bounds) -> None:
        self.location = str(path)
        try:
            with ExitStack() as undo:
                self._db, found_format = connect(path, SCHEMA)
                undo.callback(self._db.close)
                self._count_file = CommitCountFile(path)
                undo.callback(self._count_file.close, remove=not self._count_file.commits)
                self._cached_contents: Contents | None = recover(self._db, path, found_format, self._count_file)
                admit_readers(self._db)
                undo.pop_all()
        except (OSError, *READ_ERRORS) as error:
            raise explain(error, path) from error
        self._tables, self._bounds, self._lock = Tables(self._db, checked=True), bounds, Lock()
        self._epoch = time.time_ns() // 1000
        self._epochs: dict[str, int] = {}
        self._unused: dict[str, float] = {}  # The expiry time of each claim on a key without a record
        self._written_ahead = 0  # Bytes since the last sweep
        self._failing = self._closed = False

    def claim(self, keys: Sequence[str], now: float | None = None) -> list[Claim]:
        now = time.time() if now is None else now
        with self._locked():
            contents = self._contents
            present = [key for key in dict.fromkeys(keys) if key in contents.places]
            self._retire([key for key in self._select(present, now, due=True) if contents.is_session(key)], now)
            contents = self._contents
            heads = contents.places
            records = self._read([key for key in present if key in heads], with_answers=True)
            epoch = self._epoch = self._epoch + 1
            self._epochs.update(dict.fromkeys(keys, epoch))
            self._unused.update((key, now + CLAIM_SECONDS) for key in keys if key not in heads)
            return [
                Claim(epoch, records.get(key), key in contents.expired, key in heads and key not in records)
                for key in keys
            ]

    def commit(
        self,
        writes: Iterable[Write] = (),
        deletes: Sequence[tuple[str, int]] = (),
        checks: Sequence[tuple[str, int]] = (),
    ) -> set[str]:
        writes = as_writes(writes)
        with self._locked():
            contents, epochs = self._contents, self._epochs
            columns = _columns(writes)
            keys, named, versions = columns[:3]
            if missing := set(versions) - contents.bundles.keys() - {NO_VERSION}:
                raise MissingBundle(min(missing))
            fenced = {key for key, epoch in chain(deletes, checks) if epochs.get(key) != epoch}
            deleted = {key for key, epoch in deletes if epochs.get(key) == epoch}
            if deleted or tuple(map(epochs.get, keys)) != named or len(set(keys)) < len(keys):
                fenced |= {key for key, epoch in zip(keys, named, strict=True) if epochs.get(key) != epoch}
                taken = {each[0]: each for each in writes if epochs.get(each[0]) == each[1] and each[0] not in deleted}
                columns = _columns(list(taken.values()))
            if columns[0] or deleted:
                self._change(columns, deleted)
                if contents.blocks.total_size > 2 * contents.blocks.total_live + _MOST_WASTE:
                    with suppress(sqlite3.Error, MemoryError):  # The commit stands all the same.
                        self._compact()
        return fenced

    def write_ahead(self, answer: memoryview) -> bool:
        if len(answer) > self._bounds.answer_bytes:
            return True
        with self._locked():
            partial = self._contents.answers.partial(answer)
            if partial.written < len(answer):
                self._save([partial.next_part()])
                partial.advance()
                self._written_ahead += PART_BYTES
                if not self._written_ahead % _LOGGED_BYTES:
                    self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            return partial.written == len(answer)

    def put_bundle(self, version: str, data: bytes, now: float | None = None) -> None:
        until = (time.time() if now is None else now) + BUNDLE_SECONDS
        with self._locked():
            contents = self._contents
            old = contents.bundles.get(version)
            timed = Timed(old.row, max(old.until, until)) if old else Timed(contents.new_row(), until)
            self._save([rows.put_timed(Table.BUNDLES, timed, data)])
            contents.bundles[version] = timed

    def has_bundle(self, version: str) -> bool:
        with self._locked():
            return version in self._contents.bundles

    def get_bundle(self, version: str) -> bytes | None:
        with self._locked():
            if (timed := self._contents.bundles.get(version)) is None:
                return None
            value = self._tables.read(Table.BUNDLES, [(timed.row, 0)]).get(timed.row, b"")
            if (parsed := rows.parse_timed(Table.BUNDLES, timed.row, value)) and version_of(parsed[1]) == version:
                return parsed[1]
            log.error("The state store's copy of model version %s is damaged", version)
            self._save([(Table.BUNDLES, timed.row, None)])
            del self._contents.bundles[version]
            return None

    def list_sessions(self, owner: str, after: str, limit: int, now: float | None = None) -> list[Listed]:
        now, start = time.time() if now is None else now, f"{owner}/{after}"
        with self._locked():
            keys = list(islice(self._contents.sessions_after(start, now), limit))
            records = self._read(keys, with_answers=False, most_bytes=LISTED_BYTES)
        return [Listed(key, records.get(key)) for key in keys]

    def peek(self, keys: Sequence[str], now: float | None = None) -> list[Record | None]:
        now = time.time() if now is None else now
        with self._locked():
            live = self._select([key for key in keys if key in self._contents.places], now, due=False)
            return list(map(self._read(live, with_answers=False, most_bytes=LISTED_BYTES).get, keys))

    def sweep(self, now: float | None = None, keep: Collection[str] = ()) -> Swept:
        now = time.time() if now is None else now
        with self._locked():
            due = self._contents.overdue(now)[:SWEEP_KEYS]
            expired = list(filter(self._contents.is_session, due))
            self._forget_claims(now)
            self._retire(due, now)
            forgotten = self._tidy(now, keep)
            self._compact()
            # While long answers keep coming, each takes the room that the one before left.
            self._tables.give_back_space(_SWEEP_PAGES, 4 * self._written_ahead)
            self._written_ahead = 0
        return Swept(expired, SWEEP_KEYS in (len(due), forgotten))

    def counts(self) -> Counts:
        with self._locked():
            owners = {owner: len(keys) for owner, keys in self._contents.owners.items()}
            return Counts(sum(owners.values()), len(self._contents.expired), len(self._contents.bundles), owners)

    def probe(self) -> None:
        with self._locked():
            self._save([(Table.PROGRESS, 1, os.urandom(_PROBE_BYTES_AFTER_FAILURE) if self._failing else None)])

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            emptied_log = False
            with suppress(sqlite3.Error):  # Every commit is safe in the log already.
                self._tables.give_back_space(_CLOSE_PAGES)
                emptied_log = empty_log(self._db)
            self._count_file.close(remove=emptied_log)
            self._db.close()

    @property
    def _contents(self) -> Contents:
        if self._cached_contents is None:
            self._cached_contents = read_contents(self._tables)
        return self._cached_contents

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise StoreUnavailable("the state store failed: it is closed")
            try:
                yield
            except sqlite3.Error as error:
                advice = "; restart the server, which mends what it can" if is_damage(error) else ""
                raise StoreUnavailable(f"the state store failed: {error}{advice}") from error

    def _save(self, changes: Sequence[Change], added_heads: int = 0) -> None:
        if not changes:
            return
        totals = Totals(self._contents.commits + 1, len(self._contents.places) + added_heads)
        self._failing = True
        self._tables.apply([*changes, rows.put_totals(totals)])
        self._failing = False
        self._contents.commits = totals.commits
        self._count_file.note(totals.commits)

    def _make(self, edit: Edit) -> None:
        self._save(edit.changes, edit.added)
        try:
            self._contents.apply(edit)
        except MemoryError:  # The file has the change and the memory only part of it, so the file is read again.
            self._cached_contents = None

    def _select(self, keys: list[str], now: float, *, due: bool) -> list[str]:
        """The keys whose records are overdue or, with `due=False`, those whose records are not."""
        expires_at = self._contents.heads["expires_at"][list(map(self._contents.places.__getitem__, keys))]
        return list(compress(keys, ((expires_at <= now) == due).tolist()))

    def _read(self, keys: list[str], *, with_answers: bool, most_bytes: int | None = None) -> dict[str, Record]:
        """Leaves out the records that are damaged."""
        contents = self._contents
        places = list(map(contents.places.__getitem__, keys))
        heads, answers = contents.heads_at(places), self._read_answers(keys) if with_answers else {}
        fields, records = heads[["expires_at", "size", "checksum"]].tolist(), {}
        for index, data in blocks.read(self._tables, contents.blocks, heads):
            key, version, (expires_at, *expected) = keys[index], contents.versions[places[index]], fields[index]
            if version is not None and [len(data), checksum(data)] == expected:
                records[key] = Record(version, expires_at, data[:most_bytes], answers.get(key, b""))
        return records

    def _read_answers(self, keys: list[str]) -> dict[str, bytes]:
        """A damaged answer is treated as dropped."""
        kept = self._contents.answers.kept
        wanted = {key: kept[key] for key in keys if key in kept}
        sizes = ((row, min(answer.size, PART_BYTES)) for answer in wanted.values() for row in answer.rows)
        parts = self._tables.read(Table.ANSWERS, sizes)
        found = {key: b"".join(parts.pop(row, b"") for row in answer.rows) for key, answer in wanted.items()}
        return {key: data for key, data in found.items() if (len(data), checksum(data)) == wanted[key][1:]}

    def _change(self, columns: list[tuple[Any, ...]], deleted: Collection[str]) -> None:
        contents = self._contents
        keys, _, versions, expires_at, data, answers = columns
        answered = dict(compress(zip(keys, answers, strict=True), answers)) if any(answers) else {}
        removed = [key for key in deleted if key in contents.places]
        edit = contents.plan(keys, versions, expires_at, data, answered, removed, self._bounds.answer_bytes)
        edit.changes += [(Table.EXPIRED, contents.expired[key].row, None) for key in deleted if key in contents.expired]
        self._make(edit)
        for name in filter(None, edit.names.values()):
            self._unused.pop(name.key, None)
        for key in deleted:
            for table in (contents.expired, self._epochs, self._unused):
                table.pop(key, None)

    def _compact(self) -> None:
        """Moves the records that remain in sparse blocks to new ones."""
        contents = self._contents
        if sparse := contents.blocks.sparsest(_COMPACTED_BYTES):
            places = np.flatnonzero(np.isin(contents.heads["block"], sparse))
            found = dict(blocks.read(self._tables, contents.blocks, contents.heads_at(places)))
            self._make(contents.plan_move(places, [found.get(index, b"") for index in range(len(places))]))

    def _retire(self, keys: Collection[str], now: float) -> None:
        """Removes records that are past their time, and remembers that the sessions among them expired."""
        if not keys:
            return
        contents = self._contents
        expired = {key: Timed(contents.new_row(), now + TOMBSTONE_SECONDS) for key in filter(contents.is_session, keys)}
        edit = contents.plan(deleted=keys)
        edit.changes += [rows.put_timed(Table.EXPIRED, timed, key.encode()) for key, timed in expired.items()]
        self._make(edit)
        for key in keys:
            self._epochs.pop(key, None)
        contents.expired.update(expired)

    def _forget_claims(self, now: float) -> None:
        for key in [key for key, until in self._unused.items() if until <= now]:
            del self._unused[key]
            self._epochs.pop(key, None)

    def _tidy(self, now: float, keep: Collection[str]) -> int:
        """Drops what is too old or past the bounds. Gives the number of expired keys that it forgot for their age."""
        contents = self._contents
        for version in contents.bundles.keys() & keep:
            row, until = contents.bundles[version]
            contents.bundles[version] = Timed(row, max(until, now + BUNDLE_SECONDS))
        bundles = [each for each, timed in contents.bundles.items() if timed.until <= now and not contents.users[each]]
        oldest = islice(contents.expired.values(), SWEEP_KEYS)
        aged = sum(1 for _ in takewhile(lambda timed: timed.until <= now, oldest))
        expired = list(islice(contents.expired, max(aged, len(contents.expired) - self._bounds.expired)))
        contents.answers.drop_old_partials()
        answers = contents.answers.surplus({}, (), self._bounds.answer_bytes)
        self._save(
            [(Table.BUNDLES, contents.bundles[version].row, None) for version in bundles]
            + [(Table.EXPIRED, contents.expired[key].row, None) for key in expired]
            + [(Table.ANSWERS, row, None) for row in contents.answers.loose]
            + list(contents.answers.deletions(answers))
        )
        contents.answers.loose = []
        for version in bundles:
            del contents.bundles[version]
        for key in expired:
            del contents.expired[key]
        for key in answers:
            contents.answers.forget(key)
        return aged


def _columns(writes: Sequence[Write]) -> list[tuple[Any, ...]]:
    return list(zip(*writes, strict=True)) or [()] * len(Write._fields)
