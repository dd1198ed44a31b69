"""The store of a single server: one SQLite file.

Nobody else can change the file, so its keys are looked up in memory, and epochs are kept nowhere else. Each change is
planned first, then synced to the file, and only then made in memory.
"""

import heapq
import logging
import math
import os
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice, takewhile
from operator import itemgetter
from pathlib import Path
from threading import Lock

from qlstm.sessions.durability.store import sqlite_rows as rows
from qlstm.sessions.durability.store.checksums import checksum, version_of
from qlstm.sessions.durability.store.interface import (
    BUNDLE_SECONDS,
    CLAIM_SECONDS,
    LISTED_BYTES,
    NO_VERSION,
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
from qlstm.sessions.durability.store.sqlite_file import READ_ERRORS, connect, explain, is_damage
from qlstm.sessions.durability.store.sqlite_recovery import Witness, recover
from qlstm.sessions.durability.store.sqlite_rows import Head, Progress, Timed
from qlstm.sessions.durability.store.sqlite_tables import SCHEMA, Change, Table, Tables, batches

log = logging.getLogger(__name__)

_SWEEP_PAGES = 4096  # The most that one sweep gives back to the file system: 32 MiB
_CLOSE_PAGES = 8 * _SWEEP_PAGES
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
                self._witness = Witness(path)
                undo.callback(self._witness.close, remove=not self._witness.commits)
                self._contents = recover(self._db, path, found_format, self._witness)
                undo.pop_all()
        except (OSError, *READ_ERRORS) as error:
            raise explain(error, path) from error
        self._tables, self._bounds, self._lock = Tables(self._db), bounds, Lock()
        self._epoch = time.time_ns() // 1000
        self._epochs: dict[str, int] = {}
        self._unused: dict[str, float] = {}  # Until when each claim on a key without a record stays good
        self._next_expiry = -math.inf  # No record expires before this
        self._failing = self._closed = False

    def claim(self, keys: Sequence[str], now: float | None = None) -> list[Claim]:
        now = time.time() if now is None else now
        with self._turn():
            contents = self._contents
            heads = {key: head for key in keys if (head := contents.heads.get(key))}
            overdue = [key for key, head in heads.items() if head.expires_at <= now and head.version != NO_VERSION]
            self._retire(overdue, now)
            for key in overdue:
                del heads[key]
            records = self._read(heads, with_answers=True)
            epoch = self._epoch = self._epoch + 1
            self._epochs.update(dict.fromkeys(keys, epoch))
            self._unused.update((key, now + CLAIM_SECONDS) for key in keys if key not in heads)
            return [
                Claim(epoch, records.get(key), key in contents.expired, key in heads and key not in records)
                for key in keys
            ]

    def commit(
        self,
        writes: Sequence[Write] = (),
        deletes: Sequence[tuple[str, int]] = (),
        checks: Sequence[tuple[str, int]] = (),
    ) -> set[str]:
        with self._turn():
            contents, epochs = self._contents, self._epochs
            if missing := set(map(itemgetter(2), writes)) - contents.bundles.keys() - {NO_VERSION}:
                raise MissingBundle(min(missing))
            compared = chain((write[:2] for write in writes), deletes, checks)
            fenced = {key for key, epoch in compared if epochs.get(key) != epoch}
            doomed = {key for key, epoch in deletes if epochs.get(key) == epoch}
            taken = {
                write[0]: write
                for write in as_writes(writes)
                if epochs.get(write[0]) == write[1] and write[0] not in doomed
            }
            self._change(taken.values(), doomed)
        return fenced

    def put_bundle(self, version: str, data: bytes, now: float | None = None) -> None:
        until = (time.time() if now is None else now) + BUNDLE_SECONDS
        with self._turn():
            contents = self._contents
            old = contents.bundles.get(version)
            timed = Timed(old.row, max(old.until, until)) if old else Timed(contents.new_row(), until)
            self._save([rows.put_timed(Table.BUNDLES, timed, data)])
            contents.bundles[version] = timed

    def get_bundle(self, version: str) -> bytes | None:
        with self._turn():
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
        listed = []
        with self._turn():
            heads, owned = self._contents.heads, self._contents.owners.get(owner, ())
            keys = heapq.nsmallest(limit, [key for key in owned if key > start and heads[key].expires_at > now])
            for batch in batches((key, heads[key].size) for key in keys):
                records = self._read({key: heads[key] for key in batch}, with_answers=False)
                cut = {key: record._replace(data=record.data[:LISTED_BYTES]) for key, record in records.items()}
                listed += [Listed(key, cut.get(key)) for key in batch]
        return listed

    def peek(self, keys: Sequence[str], now: float | None = None) -> list[Record | None]:
        now = time.time() if now is None else now
        with self._turn():
            heads = self._contents.heads
            live = {key: heads[key] for key in keys if key in heads and heads[key].expires_at > now}
            found = map(self._read(live, with_answers=False).get, keys)
        return [record._replace(data=record.data[:LISTED_BYTES]) if record else None for record in found]

    def sweep(self, now: float | None = None, keep: Collection[str] = ()) -> Swept:
        now = time.time() if now is None else now
        with self._turn():
            heads, due = self._contents.heads, []
            if now >= self._next_expiry:
                due = list(islice((key for key, head in heads.items() if head.expires_at <= now), SWEEP_KEYS))
            expired = [key for key in due if heads[key].version != NO_VERSION]
            self._forget_claims(now)
            self._retire(due, now)
            if now >= self._next_expiry:
                self._next_expiry = min((head.expires_at for head in heads.values()), default=math.inf)
            forgotten = self._tidy(now, keep)
            self._tables.give_back_space(_SWEEP_PAGES)
        return Swept(expired, SWEEP_KEYS in (len(due), forgotten))

    def counts(self) -> Counts:
        with self._turn():
            owners = {owner: len(keys) for owner, keys in self._contents.owners.items()}
            return Counts(sum(owners.values()), len(self._contents.expired), len(self._contents.bundles), owners)

    def probe(self) -> None:
        with self._turn():
            self._save([(Table.PROGRESS, 1, os.urandom(_PROBE_BYTES_AFTER_FAILURE) if self._failing else None)])

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            emptied_log = False
            with suppress(sqlite3.Error):  # Every commit is safe in the log already.
                self._tables.give_back_space(_CLOSE_PAGES)
                emptied_log = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0] == 0
            self._witness.close(remove=emptied_log)
            self._db.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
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
        progress = Progress(self._contents.commits + 1, len(self._contents.heads) + added_heads)
        self._failing = True
        self._tables.apply([*changes, rows.put_progress(progress)])
        self._failing = False
        self._contents.commits = progress.commits
        self._witness.note(progress.commits)

    def _read(self, heads: dict[str, Head], *, with_answers: bool) -> dict[str, Record]:
        """Leaves out the records that are damaged. A damaged answer is as good as a dropped one."""
        answered = [heads[key] for key in heads if key in self._contents.answers] if with_answers else []
        found = self._tables.read(Table.ANSWERS, ((head.row, head.answer_size) for head in answered))
        answers = {head.row: found[head.row] for head in answered if head.matches_answer(found.get(head.row, b""))}
        data = self._tables.read(Table.RECORDS, ((head.row, head.size) for head in heads.values()))
        return {
            key: Record(head.version, head.expires_at, data[head.row], answers.get(head.row, b""))
            for key, head in heads.items()
            if head.row in data and head.matches(data[head.row])
        }

    def _change(self, writes: Collection[Write], doomed: Collection[str]) -> None:
        contents, commit = self._contents, self._contents.commits + 1
        changes: list[Change] = []
        heads: dict[str, Head] = {}
        answers: dict[str, bytes] = {}
        added = 0
        for key, _, version, expires_at, data, answer in writes:
            if old := contents.heads.get(key):
                row = old.row
            else:
                row, added = contents.new_row(), added + 1
                changes.append(rows.put_name(key, row))
                if key in contents.expired:
                    changes.append((Table.EXPIRED, contents.expired[key].row, None))
            if answer and len(answer) <= self._bounds.answer_bytes:
                answers[key], kept = answer, (len(answer), checksum(answer))
            else:
                kept = 0, 0
                if key in contents.answers:
                    changes.append((Table.ANSWERS, row, None))
            head = heads[key] = Head(row, version, expires_at, len(data), checksum(data), *kept, commit)
            changes += rows.put_head(key, head), (Table.RECORDS, row, data)
        for key in doomed:
            if key in contents.heads:
                changes += rows.drop_record(contents.heads[key].row)
                added -= 1
            elif key in contents.expired:
                changes.append((Table.EXPIRED, contents.expired[key].row, None))
        dropped = self._surplus_answers(answers, {*heads, *doomed}) if answers else []
        changes += [(Table.ANSWERS, (heads.get(key) or contents.heads[key]).row, None) for key in dropped]
        changes += [(Table.ANSWERS, heads[key].row, answers[key]) for key in answers.keys() - dropped]
        self._save(changes, added)

        for key, head in heads.items():
            contents.put(key, head)
            self._unused.pop(key, None)
        self._next_expiry = min([self._next_expiry, *(head.expires_at for head in heads.values())])
        for key in dropped:
            contents.drop_answer(key)
        for key in doomed:
            if key in contents.heads:
                contents.remove(key)
            for table in (contents.expired, self._epochs, self._unused):
                table.pop(key, None)

    def _surplus_answers(self, new: dict[str, bytes], replaced: Collection[str]) -> list[str]:
        """The keys whose answers must go, oldest first, for the others to be within the bound."""
        old, surplus = self._contents.answers, []
        total = self._contents.answer_bytes + sum(map(len, new.values())) - sum(old.get(key, 0) for key in replaced)
        staying = (pair for pair in old.items() if pair[0] not in replaced)
        for key, size in chain(staying, ((key, len(answer)) for key, answer in new.items())):
            if total <= self._bounds.answer_bytes:
                break
            surplus.append(key)
            total -= size
        return surplus

    def _retire(self, keys: Collection[str], now: float) -> None:
        """Removes records that are past their time, and remembers that the sessions among them expired."""
        contents = self._contents
        sessions = [key for key in keys if contents.heads[key].version != NO_VERSION]
        expired = {key: Timed(contents.new_row(), now + TOMBSTONE_SECONDS) for key in sessions}
        changes = [change for key in keys for change in rows.drop_record(contents.heads[key].row)]
        changes += [rows.put_timed(Table.EXPIRED, timed, key.encode()) for key, timed in expired.items()]
        self._save(changes, -len(keys))
        for key in keys:
            contents.remove(key)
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
        answers = self._surplus_answers({}, ())
        self._save(
            [(Table.BUNDLES, contents.bundles[version].row, None) for version in bundles]
            + [(Table.EXPIRED, contents.expired[key].row, None) for key in expired]
            + [(Table.ANSWERS, contents.heads[key].row, None) for key in answers]
        )
        for version in bundles:
            del contents.bundles[version]
        for key in expired:
            del contents.expired[key]
        for key in answers:
            contents.drop_answer(key)
        return aged
