"""What is particular to the SQLite file, and to a Redis server."""

import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import pytest

from qlstm.errors import QlstmError
from qlstm.sessions.store import StoreUnavailable, UnusableStore, Write, open_store, redis_link
from qlstm.sessions.store.checksums import version_of
from redis_server import Proxy, RedisServer, free_port
from serving import wait_until

V1 = version_of(b"one")


def create(store, key="a", expires_at=4e9):
    store.put_bundle(V1, b"one")
    write = Write(key, store.claim([key])[0].epoch, V1, expires_at, b"state")
    assert store.commit([write]) == set()
    return write


def change(path, statement):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(statement)


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.mark.skipif(sys.platform != "linux", reason="the state directory differs")
def test_the_default_file_is_its_owners_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for _ in range(2):
        with open_store(folder=tmp_path) as store:
            create(store)
            modes = [path.stat().st_mode & 0o777 for path in (tmp_path / "qlstm").iterdir()]
        assert ((tmp_path / "qlstm").stat().st_mode & 0o777, modes) == (0o700, [0o600] * 5)
        Path(store.location).chmod(0o644)


@pytest.mark.parametrize("new", [True, False])
def test_two_servers_cannot_share_a_file(tmp_path, new):
    path, link = tmp_path / "state.db", tmp_path / "link.db"
    link.symlink_to(path)
    if not new:
        open_store(path).close()
    with open_store(path) as store:
        with pytest.raises(UnusableStore, match=r"another process uses .* --state FILE"):
            open_store(path)
        script = "import sys; from qlstm.sessions.store import open_store; open_store(sys.argv[1])"
        other = subprocess.run([sys.executable, "-c", script, link], capture_output=True, text=True)
        assert "another process uses" in other.stderr
        create(store)


@pytest.mark.parametrize("content", [b"\n", b"notes " * 1000, None], ids=["byte", "text", "database"])
def test_a_file_that_is_not_ours_is_left_alone(tmp_path, content):
    path = tmp_path / "other"
    path.write_bytes(content) if content else change(path, "CREATE TABLE customers (name)")
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises(UnusableStore, match="not a qlstm state file"):
        open_store(path)
    assert (path.read_bytes(), path.stat().st_mode) == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_place_that_cannot_hold_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UnusableStore, match="not a qlstm state file"):
        open_store(tmp_path)
    with pytest.raises(UnusableStore, match="cannot open"):
        open_store(tmp_path / "file/state.db")


AS_ANOTHER_USER = """
import os, sys
import qlstm.sessions.store.sqlite
os.setgid(12345), os.setuid(12345)
qlstm.sessions.store.open_store(sys.argv[1]).probe()
"""


@pytest.mark.as_root  # Only root can be two users.
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's users and groups")
def test_another_users_file_opens_through_its_group():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state.db")
        open_store(path).close()
        for each, mode in ((path.parent, 0o770), (path, 0o660)):
            os.chown(each, 0, 12345)
            each.chmod(mode)
        subprocess.run([sys.executable, "-c", AS_ANOTHER_USER, path], check=True)
        assert (path.stat().st_uid, path.stat().st_mode & 0o777) == (0, 0o660)


EACH_CALL = """
import os, sys
from qlstm.sessions.store import open_store
def done(name): os.write(1, f"after {name}".encode())
store = open_store(sys.argv[1]); done("open")
store.put_bundle("v", b""); done("put_bundle")
epoch = store.claim(["a"])[0].epoch; done("claim")
store.commit([("a", epoch, "v", 4e9, b"state")]); done("write")
store.sweep(); done("sweep")
store.commit(deletes=[("a", epoch)]); done("delete")
store.probe(); done("probe")
"""


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is absent")
def test_what_changes_the_file_is_synced_and_nothing_else_waits_for_the_disk(tmp_path):
    path, trace = tmp_path / "new/state.db", tmp_path / "trace"
    command = ["strace", "-y", "-e", "trace=fsync,fdatasync,write", "-o", trace, sys.executable, "-c", EACH_CALL, path]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    parts = re.split(r'"after (\w+)"', trace.read_text())
    synced = {
        name: set(re.findall(r"sync\(\d+<(.*)>", calls)) for calls, name in zip(parts[::2], parts[1::2], strict=False)
    }
    assert synced.pop("open") >= {str(tmp_path), str(path.parent), str(path)}
    log = {f"{path}-wal"}
    assert log <= synced.pop("put_bundle")
    assert synced == {"claim": set(), "write": log, "sweep": set(), "delete": log, "probe": log}


@pytest.mark.parametrize("upgraded", [False, True])
def test_the_file_stays_within_its_bounds_and_gives_space_back(tmp_path, upgraded):
    path = tmp_path / "state.db"
    if upgraded:
        shutil.copy(Path(__file__).parents[1] / "fixtures/stored/1/state.db", path)

    def megabytes():
        return sum(file.stat().st_size for file in tmp_path.iterdir()) / 1e6

    with open_store(path, max_answer_bytes=10**7) as store:
        writes = [create(store, str(number))._replace(answer=bytes(10**6)) for number in range(40)]
        for write in writes:
            store.commit([write])
        assert 10 < path.stat().st_size / 1e6 < 12
        store.commit(deletes=[write[:2] for write in writes])
        store.sweep()
        assert megabytes() < 0.2


def test_a_newer_format_is_refused(tmp_path, server):
    for location in (tmp_path / "state.db", server.url):
        open_store(location).close()
    change(tmp_path / "state.db", "PRAGMA user_version = 3")
    assert server.admin.incr("qlstm:format") == 3
    for location in (tmp_path / "state.db", server.url):
        with pytest.raises(UnusableStore, match="has format 3, but this qlstm reads formats up to 2"):
            open_store(location)


def test_settings_that_would_lose_sessions_are_refused(server):
    server.admin.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(UnusableStore, match="noeviction"):
        open_store(server.url)
    server.admin.config_set("maxmemory-policy", "volatile-lru")
    server.admin.config_set("appendonly", "no")
    with pytest.raises(UnusableStore, match="appendonly yes"):
        open_store(server.url)
    with open_store(f"{server.url}/3?persistence=optional") as store:
        create(store)
    assert server.admin.info("keyspace")["db3"]["expires"] == 0


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("CONFIG SET appendfsync everysec", "set that to always"),
        ("CONFIG SET no-appendfsync-on-rewrite yes", "set that to no"),
        ("ACL SETUSER default -config", "allow this user CONFIG GET"),
    ],
)
def test_a_server_that_may_answer_before_it_syncs_needs_consent(server, command, advice):
    with open_store(server.url) as idle, open_store(server.url) as busy:
        server.admin.execute_command(*command.split())
        for call in (idle.probe, busy.sweep, lambda: create(busy)):
            with pytest.raises(StoreUnavailable, match=advice):
                call()
    with pytest.raises(UnusableStore, match=f"{advice}.*persistence=unsynced"):
        open_store(server.url)
    with pytest.raises(UnusableStore, match="persistence is one of"):
        open_store(f"{server.url}?persistence=unsinced")
    with open_store(f"{server.url}?persistence=unsynced") as store:
        create(store)


@pytest.fixture
def replica(server, tmp_path):
    server.admin.config_set("repl-diskless-sync", "no")
    with RedisServer(tmp_path / "replica", "--replicaof", "127.0.0.1", server.port) as replica:
        wait_until(lambda: server.admin.info().get("slave0", {}).get("state") == "online")
        yield replica


def test_the_new_primary_is_found_and_checked_after_a_failover(server, replica):
    with Proxy(server.port) as name, open_store(name.url) as early, open_store(name.url) as late:
        write = create(early)
        replica.admin.replicaof("NO", "ONE")
        server.admin.replicaof("127.0.0.1", replica.port)
        for call in (lambda: early.commit(checks=[write[:2]]), early.probe):
            with pytest.raises(StoreUnavailable, match="is a replica"):
                call()
        name.port = replica.port
        # This one still has its connection to the former primary, and does not even fail once.
        assert late.commit([write._replace(data=b"new")]) == set()
        replica.admin.config_set("appendfsync", "no")
        with pytest.raises(StoreUnavailable, match="appendfsync no"):
            early.claim(["a"])
        replica.admin.config_set("appendfsync", "always")
        assert early.claim(["a"])[0].record.data == b"new"
        early.probe()


@pytest.mark.parametrize("persistence", ["synced", "unsynced", "optional"])
def test_a_commit_counts_only_once_a_replica_has_it(server, replica, persistence):
    url = f"{server.url}?socket_timeout=2&persistence={persistence}"
    with open_store(url) as store, open_store(f"{server.url}?replicas=0") as careless:
        write = create(careless)
        replica.process.send_signal(signal.SIGSTOP)
        with pytest.raises(StoreUnavailable, match="reached 0 of its replicas"):
            store.commit([write])
        assert careless.commit([write]) == set()
        replica.kill()
        wait_until(lambda: not server.admin.info()["connected_slaves"])
        assert store.commit([write]) == set()


def test_a_server_out_of_memory_applies_nothing_but_can_be_swept(server):
    with open_store(server.url) as store:
        a, b = create(store), create(store, "b", expires_at=3e9)
        server.admin.config_set("maxmemory", 1)
        with pytest.raises(StoreUnavailable, match="maxmemory"):
            store.commit([a._replace(data=b"new")], [b[:2]])
        assert store.sweep(3e9).expired == ["b"]
        server.admin.config_set("maxmemory", 0)
        assert store.claim(["a"])[0].record.data == b"state"


def test_claims_on_absent_keys_do_not_keep_a_full_server_full(server):
    with open_store(server.url) as store:
        server.admin.config_set("maxmemory", 1)
        assert store.claim(["absent"], now=1000)[0].record is None
        store.sweep(1010)
        assert not server.admin.keys("*absent")


@pytest.mark.parametrize("field", ["maxmemory_policy", "redis_version", "role"])
def test_a_server_may_leave_fields_out_of_its_info(server, monkeypatch, field):
    def ask(connection, *command, real=redis_link._ask):
        reply = real(connection, *command)
        return reply.replace(f"\n{field}:".encode(), b"\nother:") if command == ("INFO",) else reply

    monkeypatch.setattr(redis_link, "_ask", ask)
    server.admin.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(UnusableStore, match="noeviction"):
        open_store(server.url)
    server.admin.config_set("maxmemory-policy", "noeviction")
    server.admin.execute_command("ACL SETUSER default -config")
    with open_store(f"{server.url}?persistence=optional") as store:
        create(store)


def test_a_page_looks_only_at_its_own_sessions(tmp_path):
    class Counting(dict):
        lookups = 0

        def __getitem__(self, key):
            self.lookups += 1
            return super().__getitem__(key)

    with open_store(tmp_path / "state.db") as store:
        store.put_bundle(V1, b"one")
        keys = [f"ann/{number:04}" for number in range(5000)]
        store.commit([Write(key, each.epoch, V1, 4e9, b"") for key, each in zip(keys, store.claim(keys), strict=True)])
        store._contents.places = places = Counting(store._contents.places)
        assert [each.key for each in store.list_sessions("ann", "2000", 2)] == keys[2001:2003]
        assert places.lookups < 10


def test_a_server_that_dies_or_freezes_is_unavailable_until_it_is_back(server):
    with open_store(f"{server.url}?socket_timeout=0.5") as store:
        write = create(store)
        server.kill()
        with pytest.raises(StoreUnavailable):
            store.commit([write])
        with pytest.raises(StoreUnavailable, match=server.url):
            open_store(server.url)
        server.start()
        assert store.commit([write]) == set()
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(StoreUnavailable, match="Timeout"):
            store.commit([write._replace(data=b"unknown")])
        server.process.send_signal(signal.SIGCONT)
        assert store.claim(["a"])[0].record.data in (b"state", b"unknown")


def test_epochs_do_not_repeat_after_the_server_lost_its_data(server):
    with open_store(server.url) as first, open_store(server.url) as second:
        old = create(first)
        server.admin.flushall()
        assert create(second).epoch > old.epoch
        assert first.commit([old]) == {"a"}


def test_a_password_works_and_is_never_shown(tmp_path):
    with RedisServer(tmp_path, "--requirepass", "s3cret/#") as server:
        address = f"127.0.0.1:{server.port}"
        with open_store(f"redis://:s3cret%2F%23@{address}") as store:
            create(store)
            assert store.location == f"redis://{address}/0"
        for url in [
            f"redis://:s3cret@{address}",
            f"redis://:s3cret/#@{address}",
            f"redis://127.0.0.1:1/s3cret@{address}",
            f"redis://127.0.0.1:1#s3cret@{address}",
            f"redis://{address}?s3cret=1",
            f"redis://:s3cret@{address}/first",
            f"postgres://me:s3cret@{address}",
            f"redis:/:s3cret@{address}",
            address,
        ]:
            with pytest.raises(QlstmError) as caught:
                open_store(url)
            assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is absent")
def test_tls_checks_the_certificate(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    files = ["--tls-cert-file", certificate, "--tls-key-file", key]
    with RedisServer(tmp_path, "--tls-port", port, "--tls-auth-clients", "no", *files):
        with pytest.raises(StoreUnavailable, match="certificate verify failed"):
            open_store(f"rediss://127.0.0.1:{port}")
        with open_store(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}") as store:
            create(store)
