"""The SQLite file keeps records in blocks, beside superseded ones, and long answers in parts."""

import random
import sqlite3
from contextlib import closing

import pytest

from qlstm.sessions.store import Write, open_store, sqlite, sqlite_answers
from qlstm.sessions.store.checksums import version_of
from qlstm.sessions.store.interface import PART_BYTES

VERSION = version_of(b"one")
KEYS = [f"ann/{number}" for number in range(400)]


@pytest.fixture
def path(tmp_path):
    with open_store(tmp_path / "state.db") as store:
        store.put_bundle(VERSION, b"one")
    return tmp_path / "state.db"


def write(store, records, answer=b""):
    epoch = store.claim(list(records))[0].epoch
    assert not store.commit([Write(key, epoch, VERSION, 4e9, data, answer) for key, data in records.items()])
    return records


def read(store, keys):
    claims = zip(keys, store.claim(list(keys)), strict=True)
    return {key: "damaged" if claim.damaged else claim.record and claim.record.data for key, claim in claims}


def query(path, statement, *values):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement, values).fetchall()


def stored_bytes(path, table):
    return query(path, f"SELECT total(length(value)) FROM {table}")[0][0]


def test_many_sessions_take_few_rows_and_superseded_blocks_go(path):
    with open_store(path) as store:
        for turn in range(3):
            write(store, dict.fromkeys(KEYS, b"%1000d" % turn))
    assert query(path, "SELECT count(*) FROM blocks") == [(7,)]
    assert stored_bytes(path, "blocks") == 1000 * len(KEYS)


@pytest.mark.parametrize("by", ["sweeps", "commits"])
def test_sparse_blocks_are_merged(path, monkeypatch, by):
    """Each commit leaves one session behind in its block, the worst that can happen."""
    monkeypatch.setattr(sqlite, "_MOST_WASTE", 0 if by == "commits" else 1 << 40)
    latest = {}
    with open_store(path) as store:
        for turn in range(40):
            latest |= write(store, {key: b"%1000d" % turn for key in [KEYS[turn], *KEYS[-30:]]})
        if by == "sweeps":
            store.sweep()
        assert read(store, latest) == latest
    assert stored_bytes(path, "blocks") <= 2 * 1001 * len(latest)


def test_a_damaged_record_stays_damaged_when_it_moves_and_its_older_copy_is_not_served(path):
    with open_store(path) as store:
        records = write(store, dict.fromkeys(KEYS[:9], b"first"))
        records |= write(store, {KEYS[0]: b"the newest", KEYS[1]: b"its neighbour", KEYS[2]: bytes(100)})
        records |= write(store, {KEYS[2]: b"gone from there"})
    path.write_bytes(path.read_bytes().replace(b"the newest", b"the nevest"))
    for _ in range(2):
        with open_store(path) as store:
            assert read(store, records) == records | {KEYS[0]: "damaged"}
            store.sweep()
    assert stored_bytes(path, "blocks") < 100


def test_heads_that_the_disk_has_set_back_do_not_bring_older_records_back(path):
    with open_store(path) as store:
        records = write(store, dict.fromkeys(KEYS[:9], b"first"))
    ((older,),) = query(path, "SELECT value FROM heads")
    with open_store(path) as store:
        write(store, {KEYS[0]: b"second"})
    query(path, "UPDATE heads SET value = ?", older)
    for _ in range(2):
        with open_store(path) as store:
            assert read(store, records) == records | {KEYS[0]: "damaged"}


@pytest.mark.parametrize("seed", range(2))
def test_random_commits_sweeps_and_restarts_agree_with_a_dictionary(path, seed):
    chance, expected = random.Random(seed), dict.fromkeys(KEYS)
    for _ in range(6):
        with open_store(path) as store:
            assert read(store, KEYS) == expected
            for _ in range(8):
                keys = chance.sample(KEYS, chance.choice([1, 20, 300]))
                if chance.random() < 0.3:
                    epoch = store.claim(keys)[0].epoch
                    store.commit(deletes=[(key, epoch) for key in keys])
                    expected |= dict.fromkeys(keys)
                else:
                    sizes = chance.choices([0, 50, 1500, 70_000], [5, 20, 20, 1], k=len(keys))
                    expected |= write(store, dict(zip(keys, map(chance.randbytes, sizes), strict=True)))
                if chance.random() < 0.3:
                    store.sweep()
    assert not path.with_name("state.db-damaged").exists()


@pytest.mark.parametrize("parts_ahead", [0, 2, 4])
def test_a_long_answer_is_whole_however_much_was_written_ahead(path, parts_ahead):
    answer = random.Random(0).randbytes(3 * PART_BYTES + 5)
    with open_store(path) as store:
        assert [store.write_ahead(memoryview(answer)) for _ in range(parts_ahead)] == [0, 0, 0, 1][:parts_ahead]
        write(store, {"ann/a": b"state"}, memoryview(answer))
        store.sweep()
    with open_store(path) as store:
        assert store.claim(["ann/a"])[0].record.answer == answer
    assert stored_bytes(path, "answers") == len(answer)


@pytest.mark.parametrize("restarts", [False, True])
def test_parts_that_no_commit_takes_are_dropped(path, monkeypatch, restarts):
    monkeypatch.setattr(sqlite_answers, "PARTIAL_ANSWER_SECONDS", 0)
    with open_store(path) as store:
        store.write_ahead(bytes(2 * PART_BYTES))
        if not restarts:
            store.sweep()
    if restarts:
        assert stored_bytes(path, "answers") == PART_BYTES
        with open_store(path) as store:
            store.sweep()
    assert stored_bytes(path, "answers") == 0
    assert not path.with_name("state.db-damaged").exists()
