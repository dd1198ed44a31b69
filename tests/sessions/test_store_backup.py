"""`qlstm store backup` and `restore`, beside running stores and after crashes."""

import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from qlstm.cli import main
from qlstm.sessions.store import UnusableStore, Write, open_store
from qlstm.sessions.store.checksums import version_of
from redis_server import RedisServer
from serving import wait_until

V1 = version_of(b"one")
KEYS = [f"/{number}" for number in range(300)]
STORED = Path(__file__).parents[1] / "fixtures/stored"
CRASH = f"""
import os, sys
from qlstm.sessions.store import open_store
store = open_store(sys.argv[1])
for key in {KEYS[:30]}:
    store.commit([(key, store.claim([key])[0].epoch, {V1!r}, 4e9, b"later" * 200)])
os._exit(0)
"""


def write_all(store, data):
    store.put_bundle(V1, b"one")
    store.commit([Write(key, claim.epoch, V1, 4e9, data) for key, claim in zip(KEYS, store.claim(KEYS), strict=True)])


def states(path=None, **where):
    with open_store(path, **where) as store:
        return {claim.record and claim.record.data for claim in store.claim(KEYS)}


def names(folder):
    return sorted(each.name for each in folder.iterdir())


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.delenv("QLSTM_STATE", raising=False)

    def command(*arguments, status=0):
        found, output = main(["store", *map(str, arguments)]), capsys.readouterr()
        assert found == status, output
        return output.err if status else output.out

    return command


@pytest.fixture
def path(tmp_path):
    with open_store(path := tmp_path / "state/state.db") as store:
        write_all(store, b"first" * 200)
    return path


@pytest.fixture
def backup(command, path, tmp_path):
    (tmp_path / "backups").mkdir()
    backup = tmp_path / "backups/one?.db"
    assert "300 sessions from" in command("backup", backup, "--state", path)
    assert (names(backup.parent), backup.stat().st_mode & 0o777) == ([backup.name], 0o600)
    assert names(path.parent) == [path.name]
    return backup


def crash(path):
    subprocess.run([sys.executable, "-c", CRASH, path], check=True)
    assert Path(f"{path}-wal").stat().st_size


@pytest.mark.parametrize("harm", ["none", "deleted", "cut short", "schema", "copied over", "no log"])
def test_a_restore_after_a_crash_gives_exactly_the_backup(command, path, backup, harm):
    crash(path)
    before, content = backup.read_bytes(), path.read_bytes()
    match harm:
        case "deleted":
            path.unlink()
        case "cut short":
            path.write_bytes(content[:20000])
        case "schema":
            path.write_bytes(content.replace(b"CREATE TABLE", b"CREATE FABLE"))
        case "copied over":
            shutil.copy(backup, path)
        case "no log":
            Path(f"{path}-wal").unlink()
    assert "Restored 300 sessions from" in command("restore", backup, "--state", path)
    assert [name for name in names(path.parent) if "replaced" not in name] == [path.name]
    assert states(path) == {b"first" * 200}
    assert (backup.read_bytes(), names(backup.parent)) == (before, [backup.name])


def test_a_restore_can_be_undone(command, path, backup):
    crash(path)
    output = command("restore", backup, "--state", path)
    (kept,) = path.parent.glob("*-replaced-*")
    assert str(kept) in output
    command("restore", kept, "--state", path)
    assert states(path) == {b"first" * 200, b"later" * 200}


def test_a_backup_after_a_crash_has_the_log_or_is_refused(command, path, tmp_path):
    crash(path)
    copy = shutil.copytree(path.parent, tmp_path / "copy") / path.name
    command("backup", tmp_path / "whole", "--state", path)
    assert states(tmp_path / "whole") == {b"first" * 200, b"later" * 200}
    Path(f"{copy}-wal").unlink()
    assert "lost the latest 30 commits" in command("backup", tmp_path / "older", "--state", copy, status=1)
    assert names(tmp_path) == ["copy", "state", "whole"]


@pytest.mark.parametrize("is_new", [True, False])
def test_a_backup_beside_commits_is_of_one_moment(path, tmp_path, is_new):
    path, done, rounds = tmp_path / "new.db" if is_new else path, threading.Event(), [0]

    def commit():
        while not done.wait(0.005):
            write_all(store, b"%1000d" % (rounds[0] + 1))
            store.sweep()
            rounds[0] += 1

    with open_store(path) as store:
        write_all(store, b"0")
        (writer := threading.Thread(target=commit)).start()
        try:
            script = "import sys; from qlstm.cli import main; sys.exit(main())"
            arguments = ["store", "backup", tmp_path / "backup", "--state", path]
            subprocess.run([sys.executable, "-c", script, *arguments], check=True)
            assert writer.is_alive()
        finally:
            done.set()
            writer.join()
    (state,) = states(tmp_path / "backup")
    assert 0 < int(state) <= rounds[0]


def test_a_store_works_and_stops_while_a_backup_reads_it(path):
    with open_store(path) as store, closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT * FROM heads")
        write_all(store, bytes(10000))
        write_all(store, b"small")
        store.sweep()
        store.close()
    assert states(path) == {b"small"}


def test_a_restore_beside_a_server_is_refused(command, path, backup):
    with open_store(path) as store:
        write_all(store, b"second")
        assert "stop its server first" in command("restore", backup, "--state", path, status=1)
        write_all(store, b"third")
    assert (states(path), names(path.parent)) == ({b"third"}, [path.name])


def test_bad_input_changes_nothing(command, path, backup, tmp_path):
    (text := tmp_path / "text").write_text("notes " * 1000)
    (empty := tmp_path / "empty").touch()
    (short := tmp_path / "short").write_bytes(backup.read_bytes()[:-20000])
    with closing(sqlite3.connect(other := tmp_path / "other")) as database:
        database.execute("CREATE TABLE customers (name)")
    before = {each: each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()}
    for file in (text, empty, short, other, tmp_path / "absent", tmp_path):
        assert f"cannot restore {file}" in command("restore", file, "--state", path, status=1)
        assert f"cannot back up {file}" in command("backup", tmp_path / "new", "--state", file, status=1)
    for store in (text, other):
        assert "not a qlstm state file" in command("restore", backup, "--state", store, status=1)
    assert "the store itself" in command("restore", path, "--state", path, status=1)
    assert "exists already" in command("backup", backup, "--state", path, status=1)
    assert "not a folder" in command("backup", tmp_path / "absent/new", "--state", path, status=1)
    assert "redis-cli --rdb" in command("backup", tmp_path / "new", "--state", "redis://127.0.0.1:1", status=1)
    assert before == {each: each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()}


def test_damaged_sessions_are_counted(command, path, backup):
    backup.write_bytes(backup.read_bytes().replace(b"first" * 20, b"worst" * 20, 1))
    assert "300 sessions (1 damaged)" in command("restore", backup, "--state", path)


@pytest.mark.skipif(sys.platform != "linux", reason="the state directory differs")
def test_the_default_store_of_a_model_folder(command, backup, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (folder := tmp_path / "models").mkdir()
    assert "has no store" in command("backup", tmp_path / "new", folder, status=1)
    assert names(folder) == []
    command("restore", backup, folder)
    assert states(folder=folder) == {b"first" * 200}
    monkeypatch.chdir(tmp_path)
    assert "300 sessions" in command("backup", "new")


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="redis-cli is absent")
def test_the_manuals_steps_for_redis(tmp_path):
    (restored := tmp_path / "restored").mkdir()
    with RedisServer(tmp_path / "old", "--repl-diskless-sync-delay", 0) as old, open_store(old.url) as store:
        write_all(store, b"first")
        subprocess.run(["redis-cli", "-u", old.url, "--rdb", restored / "dump.rdb"], check=True, capture_output=True)
        write_all(store, b"later")
    with RedisServer(restored, "--appendonly", "no") as server:
        server.admin.config_set("appendonly", "yes")
        wait_until(lambda: not any(map(server.admin.info().get, ("aof_rewrite_in_progress", "aof_rewrite_scheduled"))))
    with RedisServer(restored) as server:
        assert states(server.url) == {b"first"}


@pytest.mark.parametrize("number", [1, 2])
def test_every_format_stays_as_it_is(command, path, tmp_path, number):
    def dump(file):
        with closing(sqlite3.connect(file)) as database:
            return list(database.iterdump()), database.execute("PRAGMA user_version").fetchall()

    shutil.copy(STORED / f"{number}/state.db", old := tmp_path / "old.db")
    command("backup", tmp_path / "backup", "--state", old)
    command("restore", tmp_path / "backup", "--state", path)
    assert dump(path) == dump(old)
    assert dump(path)[1] == [(number,)]
    with open_store(path) as restored, open_store(old) as original:
        assert restored.counts() == original.counts()
        with pytest.raises(UnusableStore, match="another process"):
            open_store(path)
