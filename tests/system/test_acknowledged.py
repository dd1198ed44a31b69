"""No crash loses what was acknowledged, or applies a step twice. QLSTM_CRASHES says how many crashes to try."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from client_models import MODEL
from ledger import NAME, SIZE, Ledger
from ledger_load import load_until_killed
from power_loss import Disk
from qlstm.model import write_bundle
from serving import serve

CRASHES = int(os.environ.get("QLSTM_CRASHES", 4))


@pytest.fixture
def folder(tmp_path):
    write_bundle(MODEL, tmp_path / "models" / f"{NAME}.safetensors")
    return tmp_path / "models"


@pytest.mark.slow
def test_crashes_and_power_loss_keep_all_that_was_acknowledged(folder, tmp_path):
    disk, ledger, rng = Disk(tmp_path), Ledger(), np.random.default_rng(8)
    # In a random order, so that power also fails after a crash has left the files unsynced.
    for crash, power_fails in enumerate([*rng.permutation(CRASHES) % 2, None]):
        with serve(folder, "--state", disk.folder / "state.db", env=disk.env) as server:
            ledger.audit(server)
            if power_fails is not None:
                with load_until_killed(server, ledger, seed=crash):
                    time.sleep(rng.uniform(0, 1.5))  # Checkpoints come once a second.
            assert "Traceback" not in server.log
        if power_fails:
            disk.lose_power()
    print(f"{CRASHES} crashes, {CRASHES // 2} with power loss: {dict(ledger.counts)}")
    assert all(ledger.counts[kind] for kind in ("audited", "opens", "closes", "retries"))


def test_the_audit_notices_each_kind_of_fault(folder):
    def audit(sent, applied, saved=3, opens=True, closed=False):
        """`applied` lists the steps of its tape that the server's session really gets."""
        ledger = Ledger()
        session = ledger.new("test")
        steps, path = session.take(4 * SIZE)[1].reshape(4, SIZE), f"/v1/sessions/{session.id}"
        session.opened, session.sent, session.saved = True, sent * SIZE, saved * SIZE
        server.http.delete(path)
        if opens:
            server.call("PUT", path, model=NAME)
            server.call("POST", f"{path}/sequence", input=steps[applied])
        if closed:
            ledger.closed(session)
        ledger.audit(server)

    with serve(folder) as server:
        audit(4, [0, 1, 2])
        for fault, arguments in {
            "steps are lost": {"sent": 3, "applied": [0, 1]},
            "steps are doubled": {"sent": 3, "applied": [0, 1, 1, 2]},
            "not that of offset 24": {"sent": 4, "applied": [0, 1, 1, 2]},
            "not that of offset 18": {"sent": 4, "applied": [0, 2, 3]},
            "open is lost": {"sent": 3, "applied": [], "opens": False},
            "closed session is back": {"sent": 3, "applied": [0, 1, 2], "closed": True},
        }.items():
            with pytest.raises(AssertionError, match=fault):
                audit(**arguments)


@pytest.mark.parametrize(("synchronous", "power_fails", "kept"), [("NORMAL", 0, 2), ("NORMAL", 1, 1), ("FULL", 1, 2)])
def test_power_loss_drops_just_what_was_not_synced(tmp_path, synchronous, power_fails, kept):
    disk = Disk(tmp_path)
    commands = "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t(a); INSERT INTO t VALUES (1);"
    commands += f"PRAGMA synchronous={synchronous}; INSERT INTO t VALUES (2);"
    script = "import os, sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.executescript(sys.argv[2]); os._exit(0)"
    subprocess.run([sys.executable, "-c", script, disk.folder / "db", commands], env=os.environ | disk.env, check=True)
    if power_fails:
        disk.lose_power()
    with closing(sqlite3.connect(disk.folder / "db")) as database:
        assert database.execute("SELECT count(*) FROM t").fetchone() == (kept,)
