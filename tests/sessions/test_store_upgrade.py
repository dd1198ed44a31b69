"""A store of format 1 opens whole, whenever its upgrade is cut short and whatever an earlier replica still does."""

import itertools
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgpack
import pytest
import redis

from qlstm.sessions.store import Record, Write, open_store
from qlstm.sessions.store.checksums import version_of
from qlstm.sessions.store.redis_link import RedisLink
from redis_server import RedisServer
from stored_files import FOLDER

VERSION = version_of(b"one")
RECORDS = {f"ann/{number}": Record(VERSION, 4e9 + number / 7, b"%1000d" % number) for number in range(2500)}
RECORDS["ann/ending"] = Record("", 4e9, b"\0last")


def check_whole(location, others=0):
    with open_store(location) as store:
        *claims, expired, vacant = store.claim([*RECORDS, "ann/expired", "ann/vacant"])
        assert [claim.record for claim in claims] == list(RECORDS.values())
        assert (expired[1:], vacant[1:]) == ((None, True, False), (None, False, False))
        store.sweep()
        assert (store.counts().owners, store.get_bundle(VERSION)) == ({"ann": 2500 + others}, b"one")
        assert len(store.list_sessions("ann", "", 5000)) == 2500 + others


# Past the limit the kernel ends the process, in the middle of a write.
DYING = """
import resource, signal, sys
import qlstm.sessions.store.sqlite
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
qlstm.sessions.store.open_store(sys.argv[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
def test_a_crash_while_a_file_is_upgraded_loses_nothing(tmp_path):
    original = shutil.copy(FOLDER / "1/state.db", tmp_path / "original.db")
    with closing(sqlite3.connect(original)) as old, old:
        rows = [(key, "session", *record[:3]) for key, record in RECORDS.items()]
        rows += [("ann/expired", "expired", "", 4e9, b""), ("ann/vacant", "vacant", "", 4e9, b"")]
        old.executemany("INSERT INTO slots (key, kind, version, due, data) VALUES (?, ?, ?, ?, ?)", rows)
        old.execute("INSERT INTO bundles VALUES (?, 0)", (VERSION,))
        old.execute("INSERT INTO bundle_files VALUES (?, ?)", (VERSION, b"one"))
    path = shutil.copy(original, tmp_path / "state.db")
    open_store(path).close()
    # The log is a little larger than the draft, so the second limit strikes just before the commit.
    for limit, log_written in ((10**6, False), (path.stat().st_size, True)):
        shutil.copy(original, path)
        assert subprocess.run([sys.executable, "-c", DYING, path, str(limit)]).returncode < 0
        assert bool((tmp_path / "state.db-wal").stat().st_size) == log_written
        check_whole(path, others=3)
        assert sorted(file.name for file in tmp_path.iterdir()) == ["original.db", "state.db"]


class EarlierReplica:
    """Runs the script of format 1, as a replica does that started before the upgrade."""

    def __init__(self, server):
        self._script = server.admin.register_script((FOLDER.parent / "redis_format_1.lua").read_text())
        server.admin.set("qlstm:format", 1)
        self.call("put_bundle", VERSION, b"one", 0)
        self.epoch = self.call("claim", [*RECORDS, "ann/expired", "ann/vacant"], 0, 4e9, 4e9)[0]
        writes = [(key, self.epoch, *record[:3]) for key, record in RECORDS.items()]
        assert self.call("commit", [VERSION], [*writes, ("ann/expired", self.epoch, VERSION, 1, b"")], [], []) == []
        assert self.call("sweep", 2, 5000, 4e9, [], 0)[0] == [b"ann/expired"]

    def call(self, operation, *arguments):
        return self._script(args=(operation, msgpack.packb(arguments, use_bin_type=False)))

    def check_shut_out(self):
        for call in (("claim", ["ann/1", "ann/new"], 0, 4e9, 4e9), ("sweep", 5e9, 5000, 5e9, [], 0), ("counts",)):
            with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
                self.call(*call)
        self.call("put_bundle", VERSION, b"one", 0)
        held = [(key, self.epoch) for key in [*RECORDS, "ann/vacant"]]
        for parts in (([(*pair, VERSION, 1, b"late") for pair in held], [], []), ([], held, []), ([], [], held)):
            assert len(self.call("commit", [VERSION], *parts)) == len(held)


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


def test_an_earlier_replica_is_shut_out_from_the_first_call_of_an_upgrade(server, monkeypatch):
    earlier, call, crashes = EarlierReplica(server), RedisLink.call, 0

    def crash_after_a_change(link, operation, *arguments):
        reply = call(link, operation, *arguments)
        if operation == "move_old_slots" or not crashes:
            raise KeyboardInterrupt
        return reply

    with monkeypatch.context() as patch:
        patch.setattr(RedisLink, "call", crash_after_a_change)
        for crashes in itertools.count():  # noqa: B007
            try:
                open_store(server.url).close()
                break
            except KeyboardInterrupt:
                earlier.check_shut_out()
    assert crashes == 4
    earlier.check_shut_out()
    check_whole(server.url)
    assert (server.admin.get("qlstm:format"), server.admin.keys("qlstm:slot:*")) == (b"2", [])


def test_replicas_that_upgrade_at_once_do_not_undo_each_others_writes(server):
    earlier = EarlierReplica(server)

    def start_and_write(key):
        with open_store(server.url) as store:
            (claim,) = store.claim([key])
            assert claim.record == RECORDS[key] and claim.epoch > earlier.epoch
            assert store.commit([Write(key, claim.epoch, VERSION, 4e9, b"new")]) == set()

    keys = ["ann/0", "ann/1200", "ann/2499"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(start_and_write, keys))
    with open_store(server.url) as store:
        assert [claim.record.data for claim in store.claim(keys)] == [b"new"] * 3
        assert store.counts() == (2500, 1, 1, {"ann": 2500})


def test_a_running_replica_upgrades_a_restored_backup(server):
    with open_store(server.url) as store:
        server.admin.flushall()
        EarlierReplica(server)
        assert store.claim(["ann/7"])[0].record == RECORDS["ann/7"]
