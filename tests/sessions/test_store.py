"""The store's contract, against a real SQLite file and a real Redis."""

import random
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from qlstm.sessions.store import Counts, MissingBundle, Record, StoreUnavailable, Write, open_store
from qlstm.sessions.store.checksums import version_of
from qlstm.sessions.store.interface import (
    BUNDLE_SECONDS,
    CLAIM_SECONDS,
    LARGE_BUNDLE_BYTES,
    NO_VERSION,
    SWEEP_KEYS,
    TOMBSTONE_SECONDS,
)
from redis_server import RedisServer

NOW = 1_000_000
LATER = 4e9
V1, V2, V3 = map(version_of, (b"one", b"\0two", b"three"))


@pytest.fixture(params=["sqlite", "redis"])
def server(request, tmp_path):
    if request.param == "sqlite":
        yield None
    else:
        with RedisServer(tmp_path) as server:
            yield server


@pytest.fixture
def location(server, tmp_path):
    return server.url if server else str(tmp_path / "state.db")


@pytest.fixture
def store(location):
    with open_store(location) as store:
        store.put_bundle(V1, b"one", NOW)
        yield store


def create(store, keys, data=b"state", expires_at=LATER):
    claims = store.claim(keys, NOW)
    writes = [Write(key, claim.epoch, V1, expires_at, data) for key, claim in zip(keys, claims, strict=True)]
    assert store.commit(writes) == set()
    return writes


def stored(store, keys):
    return [claim.record and claim.record.data for claim in store.claim(keys, NOW)]


def test_empty_calls(store):
    assert (store.claim([]), store.commit(), store.sweep(NOW)) == ([], set(), ([], False))
    assert store.get_bundle("absent") is None


def test_keys_and_records_are_opaque(store):
    keys = ["", "a", "A", "a\0b", "a\0c", "1", "01", "'; DROP TABLE slots; --", 'é"\\\n🎤', "{x}*"]
    data = [b"", b"\0", b"\0\0a", bytes(range(256)), b"\xff\xfe", b"", b"1", b"\xef\xbb\xbf", b"x" * 300_000, b"\0"]
    writes = [write._replace(data=value) for write, value in zip(create(store, keys), data, strict=True)]
    assert store.commit(writes) == set()
    assert [claim.record for claim in store.claim(keys, NOW)] == [Record(V1, LATER, value) for value in data]
    assert store.commit(writes) == set(keys)


def test_a_later_claim_fences_out_writes_deletes_and_checks(store):
    a, b, c, d = create(store, list("abcd"))
    store.claim(list("abc"), NOW)
    assert store.commit([a._replace(data=b"stale"), d._replace(data=b"new")], [b[:2]], [c[:2], d[:2]]) == set("abc")
    assert stored(store, list("abcd")) == [b"state", b"state", b"state", b"new"]


def test_of_two_creators_the_later_wins(store):
    first, second = (store.claim(["a"], NOW)[0] for _ in range(2))
    assert store.commit([Write("a", second.epoch, V1, LATER, b"second")]) == set()
    assert store.commit([Write("a", first.epoch, V1, LATER, b"first")]) == {"a"}
    assert stored(store, ["a"]) == [b"second"]


def test_epochs_go_on_after_a_delete_and_a_restart(store, location):
    (old,) = create(store, ["a"])
    assert store.commit(deletes=[old[:2]]) == set()
    assert store.commit([old]) == {"a"}
    store.close()
    with open_store(location) as again:
        (claim,) = again.claim(["a"], NOW)
        assert claim.epoch > old.epoch and claim[1:] == (None, False, False)
        assert again.get_bundle(V1) == b"one"


def test_an_expired_session_says_so_for_a_time(store):
    a, _, c = create(store, list("abc"), expires_at=NOW + 10)
    store.commit([c._replace(expires_at=LATER)])
    assert store.claim(["b"], NOW + 10)[0][1:] == (None, True, False)
    assert store.sweep(NOW + 10).expired == ["a"]
    assert store.commit([a]) == {"a"}
    assert store.counts() == Counts(sessions=1, expired=2, bundles=1, owners={"c": 1})
    assert store.claim(["a"], NOW + 20)[0].expired
    store.sweep(NOW + 10 + TOMBSTONE_SECONDS)
    assert store.counts() == Counts(sessions=1, expired=0, bundles=1, owners={"c": 1})
    assert not store.claim(["a"], NOW + 10 + TOMBSTONE_SECONDS)[0].expired


def test_a_record_without_a_version_is_no_session(store):
    (claim,) = store.claim(["a"], NOW)
    assert store.commit([Write("a", claim.epoch, NO_VERSION, NOW + 10, b"note")]) == set()
    assert (stored(store, ["a"]), store.counts()[:2]) == ([b"note"], (0, 0))
    assert store.sweep(NOW + 10).expired == []
    assert (store.claim(["a"], NOW + 10)[0][1:], store.counts()[:2]) == ((None, False, False), (0, 0))


def test_a_record_without_a_version_needs_no_bundle_and_outlives_a_restart(store, location):
    (session,) = create(store, ["a"])
    assert store.commit([session._replace(version=NO_VERSION, data=b"note")]) == set()
    store.sweep(NOW + BUNDLE_SECONDS)
    store.close()
    with open_store(location) as again:
        (claim,) = again.claim(["a"], NOW + BUNDLE_SECONDS)
        assert (claim.record, again.counts()) == (Record(NO_VERSION, LATER, b"note"), (0, 0, 0, {}))
        again.put_bundle(V1, b"one", NOW)
        assert again.commit([session._replace(epoch=claim.epoch)]) == set()
        assert (stored(again, ["a"]), again.counts()) == ([b"state"], (1, 0, 1, {"a": 1}))


def test_a_bundle_stays_while_it_is_used_or_kept(store):
    (write,) = create(store, ["a"])
    store.put_bundle(V2, b"\0two", NOW)
    store.put_bundle(V3, b"three", NOW)
    store.sweep(NOW + BUNDLE_SECONDS - 1)
    assert store.counts().bundles == 3
    store.sweep(NOW + BUNDLE_SECONDS, keep=[V2, "absent"])
    assert [store.get_bundle(version) for version in (V1, V2, V3)] == [b"one", b"\0two", None]
    with pytest.raises(MissingBundle, match=V3):
        store.commit([write._replace(data=b"new"), write._replace(key="b", version=V3)], [write[:2]])
    (claim,) = store.claim(["a"], NOW)
    assert claim.record.data == b"state"
    store.commit(deletes=[("a", claim.epoch)])
    store.sweep(NOW + 2 * BUNDLE_SECONDS)
    assert store.counts() == (0, 0, 0, {})


def answers(store, keys):
    return [claim.record.answer for claim in store.claim(list(keys), NOW)]


def test_the_oldest_answers_go_past_their_bound(location):
    with open_store(location, max_answer_bytes=30) as store:
        store.put_bundle(V1, b"one")
        a, b, c, d, e = (write._replace(answer=write.key.encode() * 10) for write in create(store, list("abcde")))
        for writes in ([c], [b, a], [c], [e._replace(answer=b"e" * 31)], [d]):
            store.commit(writes)
    with open_store(location, max_answer_bytes=20) as store:
        assert answers(store, "abcde") == [a.answer, b"", c.answer, d.answer, b""]
        store.sweep(NOW)
        assert answers(store, "abcde") == [b"", b"", c.answer, d.answer, b""]
        assert stored(store, list("abcde")) == [b"state"] * 5
        # A delete and a write without an answer both make room.
        epoch = store.claim(list("abcde"), NOW)[0].epoch
        store.commit([c._replace(epoch=epoch, answer=b"")], [("d", epoch)])
        store.commit([a._replace(epoch=epoch), b._replace(epoch=epoch)])
        assert answers(store, "abc") == [a.answer, b.answer, b""]
        epoch = store.claim(list("abce"), NOW)[0].epoch
        store.commit([write._replace(epoch=epoch) for write in (e, b, c)])
        assert answers(store, "abce") == [b"", b.answer, c.answer, b""]


def test_the_keys_that_expired_first_are_forgotten_past_their_bound(location):
    with open_store(location, max_expired=3) as store:
        store.put_bundle(V1, b"one")
        for turn, key in enumerate("edcba"):
            create(store, [key], expires_at=NOW + turn)
            store.sweep(NOW + turn)
    with open_store(location) as store:
        assert [claim.expired for claim in store.claim(list("edcba"), NOW)] == [False, False, True, True, True]


def test_a_peek_reads_unexpired_records_and_claims_none(store):
    writes = create(store, ["a/kept"], b"x" * 600) + create(store, ["a/due"], expires_at=NOW + 1)
    absent, kept, due = store.peek(["a/absent", "a/kept", "a/due"], NOW + 1)
    assert (absent, kept.data, due) == (None, b"x" * 512, None)
    assert store.commit(writes) == set()


def test_sessions_are_counted_and_listed_by_owner_without_a_claim(store):
    ids = sorted(f"{number}é/x" for number in range(300))
    writes = create(store, [f"ann/{each}" for each in reversed(ids)] + ["/a", "anna/a"], bytes(range(256)) * 3)
    ending, overdue, deleted = create(store, ["ann/ending", "ann/1", "bob/a"], expires_at=NOW + 1)
    store.commit([writes[0]._replace(answer=b"kept"), ending._replace(version=NO_VERSION)], [deleted[:2]])
    assert store.counts() == (303, 0, 1, {"ann": 301, "": 1, "anna": 1})
    record = Record(V1, LATER, bytes(range(256)) * 2)
    assert store.list_sessions("ann", "", 1000) == [(f"ann/{each}", record) for each in ids]
    assert [each.key for each in store.list_sessions("ann", ids[0], 200)] == [f"ann/{each}" for each in ids[1:201]]
    assert (store.list_sessions("", "", 5), store.list_sessions("bob", "", 5)) == ([("/a", record)], [])
    assert store.commit(checks=[write[:2] for write in [*writes, overdue]]) == set()


def test_a_bundle_that_is_not_its_version_is_asked_for_again(store):
    (write,) = create(store, ["a"])
    store.put_bundle(V1, b"onf")
    assert store.get_bundle(V1) is None
    with pytest.raises(MissingBundle):
        store.commit([write])
    store.put_bundle(V1, b"one")
    assert (store.commit([write]), store.get_bundle(V1)) == (set(), b"one")


def test_a_large_bundle_is_kept_whole(store, location):
    data = random.Random(0).randbytes(LARGE_BUNDLE_BYTES + 5)
    version = version_of(data)
    assert not store.has_bundle(version)
    for _ in range(2):
        store.put_bundle(version, data)
    store.close()
    with open_store(location) as again:
        assert again.has_bundle(version) and again.get_bundle(version) == data


def test_ten_thousand_sessions_in_a_call(store):
    keys = [f"owner/{number}" for number in range(10_001)]
    chance = random.Random(0)
    writes = [write._replace(data=chance.randbytes(1500)) for write in create(store, keys, expires_at=NOW + 1)]
    assert store.commit(writes) == set()
    assert stored(store, keys) == [write.data for write in writes]
    assert store.commit(writes) == set(keys)
    sweeps = [store.sweep(NOW + 1) for _ in range(3)]
    assert [(len(swept.expired), swept.more) for swept in sweeps] == [(SWEEP_KEYS, True)] * 2 + [(1, False)]


@pytest.mark.parametrize("seed", range(2))
def test_random_calls_agree_with_a_dictionary(store, seed):
    chance, now = random.Random(seed), NOW
    epochs, seen, records, unused, expired = {}, {key: [-1] for key in "abcdef"}, {}, {}, {}

    def forget(key, *tables):
        for table in tables:
            table.pop(key, None)

    def expire(key):
        forget(key, records, epochs)
        expired[key] = now + TOMBSTONE_SECONDS

    def some():
        return [(key, chance.choice(seen[key][-2:])) for key in chance.choices("abcdef", k=chance.randrange(4))]

    for _ in range(500):
        now += chance.choice([0, 1, 50] * 10 + [TOMBSTONE_SECONDS])
        action = chance.choice(["claim", "commit", "commit", "sweep"])
        if action == "claim":
            keys = [key for key, _ in some()]
            for key, claim in dict(zip(keys, store.claim(keys, now), strict=True)).items():
                if key in records and records[key].expires_at <= now:
                    expire(key)
                if key not in records:
                    unused[key] = now + CLAIM_SECONDS
                assert claim.epoch > seen[key][-1] and claim[1:] == (records.get(key), key in expired, False)
                epochs[key] = claim.epoch
                seen[key].append(claim.epoch)
        elif action == "commit":
            version = chance.choice([V1, V2])
            store.put_bundle(version, b"one" if version == V1 else b"\0two", now)
            writes = [
                Write(*pair, version, now + chance.choice([5, 900]), chance.randbytes(3), chance.randbytes(size))
                for pair, size in zip(some(), chance.choices([0, 5], k=4), strict=False)
            ]
            deletes, checks = some()[:1], some()
            fenced = {key for key, epoch, *_ in writes + deletes + checks if epochs.get(key) != epoch}
            assert store.commit(writes, deletes, checks) == fenced
            for write in writes:
                if epochs.get(write.key) == write.epoch:
                    records[write.key] = Record(*write[2:])
                    forget(write.key, unused, expired)
            for key, epoch in deletes:
                if epochs.get(key) == epoch:
                    forget(key, epochs, records, unused, expired)
        else:
            overdue = sorted(key for key, record in records.items() if record.expires_at <= now)
            assert sorted(store.sweep(now).expired) == overdue
            for key in [key for key, until in unused.items() if until <= now]:
                forget(key, unused, epochs)
            expired = {key: until for key, until in expired.items() if until > now}
            for key in overdue:
                expire(key)
            assert all(store.get_bundle(record.version) for record in records.values())
        assert store.counts()[:2] == (len(records), len(expired))


def test_threads_that_fight_over_a_session_lose_no_update(store):
    create(store, ["a"], b"0")

    def add(_):
        (claim,) = store.claim(["a"], NOW)
        return not store.commit([Write("a", claim.epoch, V1, LATER, b"%d" % (int(claim.record.data) + 1))])

    with ThreadPoolExecutor(4) as pool:
        added = sum(pool.map(add, range(300)))
    assert added and stored(store, ["a"]) == [b"%d" % added]


WRITER = """
import itertools, sys
from qlstm.sessions.store import open_store
store = open_store(sys.argv[1])
store.put_bundle(sys.argv[2], b"one")
keys = [str(number) for number in range(1500)]
claims = store.claim(keys)
for turn in itertools.count():
    store.commit([(key, claim.epoch, sys.argv[2], 4e9, b"%500d" % turn) for key, claim in zip(keys, claims)])
    print(turn, flush=True)
"""


def test_a_kill_keeps_each_acknowledged_commit_whole(server, location):
    for pause in (0, 0.013, 0.047):
        with subprocess.Popen([sys.executable, "-c", WRITER, location, V1], stdout=subprocess.PIPE) as writer:
            first = writer.stdout.readline()
            time.sleep(pause)
            writer.kill()
            acknowledged = int((first + writer.stdout.read()).split()[-1])
        if server:
            server.kill()
            server.start()
        with open_store(location) as store:
            (turn,) = set(stored(store, [str(number) for number in range(1500)]))
            assert int(turn) in (acknowledged, acknowledged + 1)


@contextmanager
def full_disk(server):
    """Makes the kernel refuse to let the store's files grow."""
    process = server.process.pid if server else 0
    before = resource.prlimit(process, resource.RLIMIT_FSIZE)
    resource.prlimit(process, resource.RLIMIT_FSIZE, (1, before[1]))
    try:
        if server:
            server.admin.set("any write", "shows Redis that its disk is full")
        yield
    finally:
        resource.prlimit(process, resource.RLIMIT_FSIZE, before)
    while server and server.admin.info()["aof_last_write_status"] != "ok":
        time.sleep(0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_applies_nothing_and_passes(location, server):
    if server:
        # A Redis that syncs each write exits when its disk is full.
        server.admin.config_set("appendfsync", "everysec")
        location += "?persistence=unsynced"
    with open_store(location) as store:
        store.put_bundle(V1, b"one")
        check_a_full_disk(store, server)


def check_a_full_disk(store, server):
    keys = [str(number) for number in range(1500)]
    writes = [write._replace(data=b"new") for write in create(store, keys)]
    with full_disk(server):
        for call in (
            lambda: store.commit(writes[:1]),
            lambda: store.commit(writes, [writes[0][:2]]),
            store.probe,
            lambda: store.put_bundle(V2, b"\0two"),
        ):
            with pytest.raises(StoreUnavailable) as caught:
                call()
            assert caught.value.status == 503
    assert store.counts()[:3] == (1500, 0, 1)
    store.probe()
    assert store.commit(writes[1:2]) == set()
    assert stored(store, keys) == [b"state", b"new"] + [b"state"] * 1498
