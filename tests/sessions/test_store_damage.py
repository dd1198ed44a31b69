"""Bits flipped in a stopped store. A session is as it was, or is called damaged, or the whole store is refused.

QLSTM_TEST_FLIPS multiplies the number of rounds.
"""

import os
import random
import shutil
import struct
from collections import Counter
from zlib import crc32

import numpy as np
import pytest

from client_models import CODES, EXPECTED, MODEL
from qlstm import wire
from qlstm.model import write_bundle
from qlstm.sessions.store import Record, UnusableStore, Write, open_store
from qlstm.sessions.store.checksums import version_of
from qlstm.sessions.store.sqlite_rows import HEAD
from redis_server import RedisServer
from serving import error_of, serve

ROUNDS = int(os.environ.get("QLSTM_TEST_FLIPS", "1"))
BUNDLE = b"a bundle " * 20
VERSION = version_of(BUNDLE)


def fill(store, sessions=40):
    """Writes each session several times, so that older copies lie about. Gives the records that must be found."""
    chance, records = random.Random(0), {}
    store.put_bundle(VERSION, BUNDLE)
    keys = [f"ann/session-{number:03}" for number in range(sessions)]
    epoch = store.claim([*keys, "ann/deleted", "ann/expired"])[0].epoch
    store.commit([Write("ann/deleted", epoch, VERSION, 4e9, b"gone"), Write("ann/expired", epoch, VERSION, 1, b"old")])
    for turn in range(3):
        for key in keys:
            data = chance.randbytes(chance.choice([40] * 6 + [900] * 3 + [17_000 if sessions > 10 else 40]))
            records[key] = Record(VERSION, 4e9 + turn, data, chance.randbytes(chance.choice([0, 30])))
        store.commit([Write(key, epoch, *record) for key, record in records.items()])
    store.commit(deletes=[("ann/deleted", epoch)])
    store.sweep()
    return records


def damaged_keys(store, records):
    """Checks that nothing else changed, and that the damaged sessions can be deleted and the others written."""
    listed = dict(store.list_sessions("ann", "", 1000))
    *claims, deleted, expired = store.claim([*records, "ann/deleted", "ann/expired"])
    assert deleted.record is None and expired.record is None
    found = dict(zip(records, claims, strict=True))
    for key, claim in found.items():
        assert claim.damaged or claim.record in (records[key], records[key]._replace(answer=b"")), key
        assert listed.get(key) in (None, Record(*records[key][:2], records[key].data[:512]))
    assert store.get_bundle(VERSION) in (BUNDLE, None)
    store.put_bundle(VERSION, BUNDLE)
    damaged = [key for key, claim in found.items() if claim.damaged]
    writes = [Write(key, claim.epoch, VERSION, 4e9, key.encode()) for key, claim in found.items() if claim.record]
    assert store.commit(writes, [(key, deleted.epoch) for key in damaged]) == set()
    store.sweep()
    again = [(claim.damaged, claim.record and claim.record.data) for claim in store.claim(list(records))]
    assert again == [(False, None if key in damaged else key.encode()) for key in records]
    return damaged


def flipped(content, places, chance):
    content = bytearray(content)
    for place in places:
        content[place] ^= 1 << chance.randrange(8)
    return content


def outcome(folder, files, records):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    try:
        store = open_store(folder / "state.db")
    except UnusableStore as error:
        assert str(folder) in str(error)
        return "refused"
    with store:
        assert store.counts().sessions >= len(records)
        return len(damaged_keys(store, records))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The records, the file after a clean stop, and the files after a kill."""
    folder = tmp_path_factory.mktemp("store")
    with open_store(folder / "state.db") as store:
        records = fill(store)
        killed = {path.name: path.read_bytes() for path in folder.iterdir()}
    return records, (folder / "state.db").read_bytes(), killed


def test_a_flip_in_a_record_or_a_key_costs_that_session_at_most(stopped, tmp_path):
    (records, content, _), chance = stopped, random.Random(0)
    key = next(key for key, record in records.items() if len(record.data) == 900)
    data, name = content.rindex(records[key].data), f"{VERSION} {key}".encode()
    head = content.rindex(struct.pack("<II", 900, crc32(records[key].data))) - HEAD.fields["size"][1]
    for place in [data, data + 899, *range(head, head + HEAD.itemsize, 3)]:
        assert outcome(tmp_path / "flipped", {"state.db": flipped(content, [place], chance)}, records) == 1
    for start in (content.index(name), content.rindex(name)):  # From the row's header, over its checksum, to its end
        for place in range(start - 9, start + len(name), 3):
            assert outcome(tmp_path / "flipped", {"state.db": flipped(content, [place], chance)}, records) == 0
    for place in (data + 5, head + 5):
        (tmp_path / "state.db").write_bytes(flipped(content, [place], chance))
        for _ in range(2):
            with open_store(tmp_path / "state.db") as store:
                assert [each.key for each in store.list_sessions("ann", "", 100) if not each.record] == [key]
                assert store.counts().owners == {"ann": len(records)}


@pytest.mark.parametrize("where", ["anywhere", "structure"])
@pytest.mark.slow
def test_random_flips_in_the_file_never_change_or_lose_a_session_in_silence(stopped, tmp_path, where):
    (records, content, _), chance, outcomes = stopped, random.Random(1), Counter()
    places = np.flatnonzero(np.frombuffer(content, np.uint8)).tolist()
    if where == "structure":  # The file's header and schema, and each page's header and first pointers
        places = [*range(120), *range(7600, 8192, 5)]
        places += [page + offset for page in range(8192, len(content), 8192) for offset in range(16)]
    for _ in range(100 * ROUNDS):
        files = {"state.db": flipped(content, chance.sample(places, chance.choice([1, 1, 1, 4])), chance)}
        outcomes[outcome(tmp_path / "flipped", files, records)] += 1
    print(outcomes)
    assert outcomes[0] and outcomes[1] and outcomes["refused"] < outcomes.total() / 2


def test_a_damaged_or_missing_log_does_not_set_sessions_back(stopped, tmp_path):
    (records, _, files), chance, folder = stopped, random.Random(2), tmp_path / "flipped"
    assert outcome(folder, files, records) == 0
    log = files["state.db-wal"]
    for place in [0, len(log) - 1, *chance.sample(range(len(log)), 10 * ROUNDS)]:
        assert outcome(folder, files | {"state.db-wal": flipped(log, [place], chance)}, records) == "refused"
    assert outcome(folder, files | {"state.db-latest": flipped(files["state.db-latest"], [5], chance)}, records) == 0
    assert outcome(folder, files | {"state.db-wal": b""}, records) == "refused"
    with pytest.raises(UnusableStore, match=r"lacks its latest \d+ commits.* delete .*state.db-latest"):
        open_store(folder / "state.db")
    (folder / "state.db-latest").unlink()
    open_store(folder / "state.db").close()


@pytest.mark.slow
def test_flips_in_the_log_of_redis_never_change_or_lose_a_session_in_silence(tmp_path):
    chance, outcomes = random.Random(3), Counter()
    with RedisServer(tmp_path, "--aof-load-truncated", "no") as server:
        with open_store(server.url) as store:
            records = fill(store, sessions=4)
        server.kill()
        (log,) = tmp_path.rglob("*.incr.aof")
        content = log.read_bytes()
        start = content.index(b"MULTI")  # Before it is the number of the database, which nothing can vouch for.
        # The last write of a session: both its key and its head in each of their places, and its data
        key = b"ann/session-003"
        aimed = [content.rindex(part) + 3 for part in (b"slot:" + key + b"\r\n$4\r\nhead", records[key.decode()].data)]
        aimed += [content.rindex(b"4000000002.0"), content.rindex(b"\r\n" + key + b"\r\n$38") + 5]
        for place in aimed + chance.sample(range(start, len(content)), 20 * ROUNDS):
            log.write_bytes(flipped(content, [place], chance))
            try:
                server.start()
                store = open_store(server.url)
            except (RuntimeError, UnusableStore):
                found = "refused"
            else:
                with store:
                    found = len(damaged_keys(store, records))
            server.kill()
            assert found == 1 if place in aimed else found in (0, 1, "refused")
            outcomes[found] += 1
    print(outcomes)


@pytest.mark.slow
def test_a_server_answers_rightly_or_names_the_damaged_session(tmp_path):
    write_bundle(MODEL, tmp_path / "models/small.safetensors")
    path, chance, outcomes = tmp_path / "state.db", random.Random(4), Counter()
    paths = [f"/v1/sessions/caller-{number:02}" for number in range(30)]
    with serve(tmp_path / "models", "--state", path) as server:
        for number, session in enumerate(paths):
            server.call("PUT", session, model="small")
            server.call("POST", f"{session}/sequence", input=CODES[number % 3, :10], step=0)
    with open_store(path) as store:
        first = store.claim(["/caller-00"])[0].record.data
    content = path.read_bytes()
    places = np.flatnonzero(np.frombuffer(content, np.uint8)).tolist()
    for turn in range(3 * ROUNDS):
        for file in tmp_path.glob("state.db*"):
            file.unlink()
        path.write_bytes(flipped(content, chance.sample(places, 8) if turn else [content.rindex(first) + 70], chance))
        try:
            with serve(tmp_path / "models", "--state", path) as server:
                found = Counter(go_on(server, session, number % 3) for number, session in enumerate(paths))
                assert "Traceback" not in server.log
        except RuntimeError as error:
            assert str(path) in str(error) and "Traceback" not in str(error)
            found = Counter(refused=1)
        assert turn or found == {"right": 29, "damaged": 1}
        outcomes += found
    print(outcomes)


def go_on(server, session, row):
    # As a client does after a restart. This would make a session that had vanished anew, at step 0.
    if (opened := server.send("PUT", session, model="small")).status_code != 200:
        error = error_of(opened, opened.status_code)
        assert error["code"] == "damaged_session" and session.rpartition("/")[2] in error["error"]
        assert server.http.delete(session).is_success
        assert server.call("PUT", session, model="small")["step"] == 0
        return "damaged"
    if (repeated := server.send("POST", f"{session}/sequence", input=CODES[row, :10], step=0)).status_code == 200:
        np.testing.assert_array_equal(wire.decode_body(repeated.content, wire.MSGPACK)["output"], EXPECTED[row, :10])
    assert wire.decode_body(opened.content, wire.MSGPACK)["step"] == 10
    reply = server.call("POST", f"{session}/sequence", input=CODES[row, 10:])
    np.testing.assert_array_equal(reply["output"], EXPECTED[row, 10:])
    return "right"
