"""Reads and checks the SQLite file's contents, once, when it opens."""

import time
from collections import Counter
from zlib import crc32

import numpy as np

from qlstm.sessions.store import sqlite_rows as rows
from qlstm.sessions.store.checksums import version_of
from qlstm.sessions.store.interface import TOMBSTONE_SECONDS
from qlstm.sessions.store.sqlite_answers import Answer
from qlstm.sessions.store.sqlite_blocks import live_bytes
from qlstm.sessions.store.sqlite_contents import Contents
from qlstm.sessions.store.sqlite_rows import NAME_TABLES, PAGE_BYTES, PAGE_HEADS, UNKNOWN_VERSION, Name
from qlstm.sessions.store.sqlite_tables import Table, Tables

_LAST_ROW = 1 << 62  # Only damage makes a higher number, and none could follow it.


class LostContents(Exception):
    """Damage after which nobody can tell which sessions there were."""


def read_contents(tables: Tables) -> Contents:
    contents = Contents()
    numbers = {table: tables.rows(table) for table in Table}

    def whole(table: Table) -> dict[int, bytes]:
        return tables.read(table, ((row, PAGE_BYTES) for row in numbers[table]))

    totals = rows.parse_totals(tables.read(Table.PROGRESS, [(0, 0)]).get(0, b""))
    if totals is None and (any(numbers.values()) or not tables.is_sound()):
        raise LostContents("its count of sessions cannot be read")
    contents.commits, expected = totals or (0, 0)

    for row, value in whole(Table.EXPIRED).items():
        if timed := rows.parse_timed(Table.EXPIRED, row, value):
            contents.expired[timed[1].decode()] = timed[0]
    for row in numbers[Table.BUNDLES]:
        if timed := rows.parse_timed(Table.BUNDLES, row, tables.read(Table.BUNDLES, [(row, 0)]).get(row, b"")):
            contents.bundles[version_of(timed[1])] = timed[0]
    members = {row: each for row, value in whole(Table.MEMBERS).items() if (each := rows.parse_members(row, value))}
    first, spare = (
        {(place, name) for place, value in whole(table).items() if (name := rows.parse_name(table, place, value))}
        for table in NAME_TABLES
    )
    contents.sound = first == spare
    _read_heads(contents, list(first | spare), whole(Table.HEADS), {row: each[1] for row, each in members.items()})
    if (missing := expected - len(contents.places)) > 0:
        raise LostContents(f"the ids of {missing} of its {expected} sessions cannot be read")

    live = live_bytes(contents.heads)
    sizes = {row: members[row][0] if row in members else live[row] for row in live}
    contents.blocks.add(sizes)
    contents.blocks.free({row: sizes[row] - live[row] for row in live})
    reserved = _find_answers(contents, set(numbers[Table.ANSWERS]))
    seen = (row for each in numbers.values() for row in each if row < _LAST_ROW)
    contents.last_row = max(max(seen, default=0), max(live, default=0), reserved)

    kept = dict.fromkeys(NAME_TABLES, len(contents.places))
    kept |= {Table.EXPIRED: len(contents.expired), Table.BUNDLES: len(contents.bundles), Table.MEMBERS: len(live)}
    contents.sound &= all(len(numbers[table]) == count for table, count in kept.items())
    contents.sound &= live.keys() == members.keys() == set(numbers[Table.BLOCKS])
    return contents


def _read_heads(
    contents: Contents, named: list[tuple[int, Name]], pages: dict[int, bytes], members: dict[int, np.ndarray]
) -> None:
    """A name without a head that can be trusted becomes a damaged session."""
    places = np.array([place for place, _ in named], np.int64)
    contents.reserve(int(places.max(initial=-1)) + 1)
    size = len(contents.heads)
    joined = b"".join(pages.get(page, b"")[:PAGE_BYTES].ljust(PAGE_BYTES, b"\0") for page in range(size // PAGE_HEADS))
    heads = np.frombuffer(joined, rows.HEAD)[places]
    trusted = heads["seal"] == rows.seals(heads, [crc32(name.encode()) for _, name in named])
    # Blocks still hold superseded records. If the disk lost a write, an old head would find an intact but old record.
    newest = np.zeros(size, np.int64)
    for block in sorted(members):
        newest[members[block][members[block] < size]] = block
    trusted &= (heads["block"] >= newest[places]) | (heads["block"] == 0)
    if len(counts := Counter(name.key for _, name in named)) < len(named):
        trusted &= [counts[name.key] == 1 for _, name in named]
    contents.heads[places[trusted]] = heads[trusted]
    for index in np.flatnonzero(trusted).tolist():
        contents.rename(*named[index])

    doubted = sorted(counts.keys() - contents.places.keys())
    for place, key in zip(contents.vacant_places(len(doubted)), doubted, strict=True):
        contents.rename(place, Name(key, UNKNOWN_VERSION))
        contents.heads["expires_at"][place] = time.time() + TOMBSTONE_SECONDS
        contents.sound = False


def _find_answers(contents: Contents, parts: set[int]) -> int:
    """Keeps the answers that have all their parts. Returns the last row that a head names, which must not be reused."""
    places = np.flatnonzero(contents.heads["answer"])
    fields = contents.heads[places][["answer", "answer_size", "answer_checksum"]].tolist()
    last = 0
    for answer, place in sorted(zip(map(Answer._make, fields), places.tolist(), strict=True)):
        last = max(last, answer.rows.stop)
        if parts.issuperset(answer.rows) and (key := contents.keys[place]) is not None:
            contents.answers.keep(key, answer)
            parts.difference_update(answer.rows)
    contents.answers.loose = sorted(parts)
    return last
