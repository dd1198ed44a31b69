"""An index of the SQLite file, kept in memory. It plans the row changes that each commit needs."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, cast
from zlib import crc32

import numpy as np
from sortedcontainers import SortedList  # type: ignore[import-untyped]

from qlstm.sessions.store import sqlite_blocks as blocks
from qlstm.sessions.store import sqlite_rows as rows
from qlstm.sessions.store.checksums import checksums
from qlstm.sessions.store.interface import NO_VERSION, owner_of
from qlstm.sessions.store.sqlite_answers import Answer, Answers
from qlstm.sessions.store.sqlite_blocks import Blocks
from qlstm.sessions.store.sqlite_rows import HEAD, PAGE_BYTES, PAGE_HEADS, Heads, Integers, Name, Timed
from qlstm.sessions.store.sqlite_tables import Change, Table

_EMPTY_PAGE = bytes(PAGE_BYTES)


@dataclass(slots=True)
class Edit:
    """A planned change. `Contents.apply` makes it in memory, once the file has its `changes`."""

    places: Integers
    heads: Heads  # The head of a removed record is all zeros.
    changes: list[Change]
    new_blocks: dict[int, int]  # The size of each new block
    freed: dict[int, int]  # The bytes of each older block that are superseded
    names: dict[int, Name | None] = field(default_factory=dict)  # The names that change, by place
    answers: dict[str, Answer | None] = field(default_factory=dict)
    added: int = 0  # The change in the number of heads


class Contents:
    """Each key with a record has a place: the number of its head, and of its rows in the tables of names."""

    def __init__(self) -> None:
        self.places: dict[str, int] = {}
        self.keys: list[str | None] = []  # By place, like the next four
        self.versions: list[str | None] = []
        self.heads: Heads = np.zeros(0, HEAD)
        self.used = np.zeros(0, bool)
        self._name_checksums: list[int] = []
        self.owners: dict[str, SortedList] = {}  # The keys of each owner's sessions
        self.users: Counter[str] = Counter()  # The number of records of each version
        self.blocks, self.answers = Blocks(), Answers(self.new_row)
        self.expired: OrderedDict[str, Timed] = OrderedDict()  # Oldest first
        self.bundles: dict[str, Timed] = {}
        self.commits = 0
        self.last_row = 0
        self.sound = True  # It is False if any row was found damaged.

    def new_row(self, count: int = 1) -> int:
        """Reserves `count` new row numbers and returns the first. Heads and names use their places instead."""
        self.last_row += count
        return self.last_row - count + 1

    def heads_at(self, places: Integers | list[int]) -> Heads:
        return rows.as_bytes(self.heads)[places].view(HEAD)[:, 0]

    def is_session(self, key: str) -> bool:
        return self.versions[self.places[key]] != NO_VERSION

    def overdue(self, now: float) -> list[str]:
        due = np.flatnonzero(self.used & (self.heads["expires_at"] <= now))
        return cast(list[str], list(map(self.keys.__getitem__, due.tolist())))

    def sessions_after(self, key: str, now: float) -> Iterable[str]:
        """The keys of the same owner's unexpired sessions that follow this key, in order."""
        owned, expires_at = self.owners.get(owner_of(key)), self.heads["expires_at"]
        later = owned.irange(key, inclusive=(False, True)) if owned else ()
        return (each for each in later if expires_at[self.places[each]] > now)

    def vacant_places(self, count: int) -> list[int]:
        self.reserve(len(self.places) + count)
        vacant: list[int] = np.flatnonzero(~self.used)[:count].tolist()
        return vacant

    def reserve(self, places: int) -> None:
        if places > len(self.used):
            more = -(-max(places - len(self.used), len(self.used) // 2) // PAGE_HEADS) * PAGE_HEADS
            self.heads = np.concatenate([self.heads, np.zeros(more, HEAD)])
            self.used = np.concatenate([self.used, np.zeros(more, bool)])
            self.keys += [None] * more
            self.versions += [None] * more
            self._name_checksums += [0] * more

    def plan(
        self,
        keys: Sequence[str] = (),
        versions: Sequence[str] = (),
        expires_at: Sequence[float] = (),
        data: Sequence[bytes] = (),
        answers: dict[str, bytes] | None = None,
        deleted: Collection[str] = (),
        most_answer_bytes: int = 0,
    ) -> Edit:
        """Writes the records of distinct keys, and removes those of the `deleted` keys, which must exist.

        Only what is new or has an answer takes a loop in Python.
        """
        places: list[Any] = list(map(self.places.get, keys))
        if added := places.count(None):
            vacant = iter(self.vacant_places(added))
            places = [next(vacant) if place is None else place for place in places]
        names: dict[int, Name | None] = {}
        if (before := list(map(self.versions.__getitem__, places))) != list(versions):
            changing = zip(places, keys, versions, before, strict=True)
            names = {place: Name(key, version) for place, key, version, old in changing if version != old}
        gone = [self.places[key] for key in deleted]
        heads = np.zeros(len(places) + len(gone), HEAD)
        written = heads[: len(places)]
        written["expires_at"], written["checksum"] = expires_at, checksums(data)
        kept, answer_changes = self._plan_answers(keys, written, answers or {}, deleted, most_answer_bytes)
        edit = self._plan_heads(places, gone, heads, data, names | dict.fromkeys(gone))
        edit.changes += answer_changes
        edit.answers, edit.added = kept, added - len(gone)
        return edit

    def plan_move(self, places: Integers, data: Sequence[bytes]) -> Edit:
        """Puts records into new blocks. Each keeps its checksum, so a damaged one stays damaged."""
        return self._plan_heads(places.tolist(), [], self.heads_at(places), data, {})

    def apply(self, edit: Edit) -> None:
        rows.as_bytes(self.heads)[edit.places] = rows.as_bytes(edit.heads)
        self.blocks.free(edit.freed)
        self.blocks.add(edit.new_blocks)
        for place, name in edit.names.items():
            self.rename(place, name)
        for key, answer in edit.answers.items():
            self.answers.forget(key)
            if answer is not None:
                self.answers.keep(key, answer)

    def rename(self, place: int, name: Name | None) -> None:
        """Gives a place to a key, or another version to its key, or with None vacates it."""
        if (key := self.keys[place]) is not None and (version := self.versions[place]) is not None:
            del self.places[key]
            self.users[version] -= 1
            if not self.users[version]:
                del self.users[version]
            if version != NO_VERSION:
                self.owners[owner := owner_of(key)].remove(key)
                if not self.owners[owner]:
                    del self.owners[owner]
        self.keys[place], self.versions[place] = name or (None, None)
        self.used[place] = name is not None
        if name is not None:
            self.places[name.key], self._name_checksums[place] = place, crc32(name.encode())
            self.expired.pop(name.key, None)
            self.users[name.version] += 1
            if name.version != NO_VERSION:
                if (owner := owner_of(name.key)) not in self.owners:
                    self.owners[owner] = SortedList()
                self.owners[owner].add(name.key)

    def _plan_heads(
        self, written: list[int], gone: list[int], heads: Heads, data: Sequence[bytes], names: dict[int, Name | None]
    ) -> Edit:
        places, count = np.array(written + gone, np.int64), len(written)
        freed = blocks.live_bytes(self.heads_at(places))
        # Deletions come first, so that the new blocks reuse their pages.
        changes = [change for block in self.blocks.emptied(freed) for change in blocks.drop(block)]
        packed, new_blocks = blocks.pack(data, places[:count], heads[:count], self.new_row)
        changes += packed
        sums = list(map(self._name_checksums.__getitem__, written))
        if names:
            renamed = zip(map(names.get, written), sums, strict=True)
            sums = [crc32(name.encode()) if name else old for name, old in renamed]
        heads["seal"][:count] = rows.seals(heads[:count], sums)
        for place, name in names.items():
            changes += rows.put_name(place, name)
            if name is not None and name.key in self.expired:
                changes.append((Table.EXPIRED, self.expired[name.key].row, None))
        return Edit(places, heads, changes + self._pages(places, heads), new_blocks, freed, names)

    def _pages(self, places: Integers, heads: Heads) -> list[Change]:
        of_each, within = np.divmod(places, PAGE_HEADS)
        numbers = np.array(sorted(set(of_each.tolist())), np.int64)
        pages = rows.as_bytes(self.heads).reshape(-1, PAGE_HEADS, HEAD.itemsize)[numbers]
        pages[numbers.searchsorted(of_each), within] = rows.as_bytes(heads)
        values = pages.reshape(-1).view(f"V{PAGE_BYTES}").tolist()
        if not heads["seal"].all():
            values = [None if value == _EMPTY_PAGE else value for value in values]
        return list(zip(repeat(Table.HEADS.value), numbers.tolist(), values))

    def _plan_answers(
        self, keys: Sequence[str], heads: Heads, new: dict[str, bytes], deleted: Collection[str], most_bytes: int
    ) -> tuple[dict[str, Answer | None], list[Change]]:
        answers = self.answers
        replaced = {*filter(answers.kept.__contains__, [*keys, *deleted])} if answers.kept else set()
        new = {key: data for key, data in new.items() if len(data) <= most_bytes}
        dropped = set(answers.surplus(new, replaced, most_bytes) if new else ())
        after: dict[str, Answer | None] = dict.fromkeys((replaced | dropped) - (new.keys() - dropped))
        changes = list(answers.deletions(replaced | dropped))
        for index, key in enumerate(keys if new else ()):
            if key in new and key not in dropped:
                answer, parts = answers.finish(new[key])
                heads["answer"][index], heads["answer_size"][index], heads["answer_checksum"][index] = answer
                after[key] = answer
                changes += parts
        return after, changes
