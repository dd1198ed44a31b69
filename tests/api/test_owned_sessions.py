"""An owner lists and deletes its sessions, and no other's: by the routes, the clients and `qlstm sessions`."""
# ruff: noqa: F811

import json
import time

import numpy as np
import pytest

import qlstm
from client_models import CODES, EXPECTED, MODEL
from either_client import connect  # noqa: F401
from qlstm import client as errors
from qlstm.cli import main
from qlstm.client import owned
from qlstm.model import write_bundle
from serving import error_of, serve

ANN, ANNA = "a" * 20, "b" * 20
AS_ANN = {"authorization": f"Bearer {ANN}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--api-key", f"ann:{ANN},anna:{ANNA}", "--max-sessions", 4096, "--max-resident", 512) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(autouse=True)
def ann(server):
    """Another owner has sessions throughout, of which one has an id that Ann uses too."""
    with qlstm.Client(server.url, api_key=ANN) as ann, qlstm.Client(server.url, api_key=ANNA) as anna:
        with anna.session("small", "b") as shared_id, anna.session("small", "hers") as hers:
            yield ann
            ann.delete_sessions(ann.sessions())
            for session in (shared_id, hers):
                np.testing.assert_array_equal(session.step(CODES[0, 0]), EXPECTED[0, 0])
        assert server.metric("qlstm_sessions") == 0


def test_the_list_comes_in_pages(server, ann):
    opened = {name: ann.session("small", name, ttl=500) for name in ("c", "a", "b", "B", "a+1")}
    opened["c"].sequence(CODES[0, :3])
    pages, after = [], ""
    while after is not None:
        page = server.http.get("/v1/sessions", params={"limit": 2, "after": after}, headers=AS_ANN).json()
        pages.append([each["id"] for each in page["sessions"]])
        after = page["next"]
    assert pages == [["B", "a"], ["a+1", "b"], ["c"]]
    assert ann.sessions()[-1] == {
        **{name: getattr(opened["c"], name) for name in ("id", "model", "version", "token")},
        **{"step": 3, "damaged": False, "expires_at": pytest.approx(time.time() + 500, abs=200)},
    }


def test_more_sessions_than_a_page_or_the_device_holds(connect, server, ann):
    packed = ann.packed("small")
    packed.open(ids := [f"s{number:04}" for number in range(1100)]).check()
    packed.detach()
    client = connect(server.url, api_key=ANN)
    assert [each["id"] for each in client.sessions()] == ids
    assert client.delete_sessions(["s1099", "hers", "s0000", "s0000"]) == ["s0000", "s1099"]
    assert client.delete_sessions(client.sessions()) == ids[1:-1]
    assert client.sessions() == []


def test_deleting_by_id_lists_only_what_it_must(ann, monkeypatch):
    ids = sorted(["-", "0", "a", "a+", "a+~", "a-", "a0", "a0~~", "a1", "b" + "~" * 127, "c"])
    for name in ids:
        ann.session("small", name)
    listed = []

    def page(*arguments, real=owned._page):
        found = yield from real(*arguments)
        listed.extend(each["id"] for each in found["sessions"])
        return found

    monkeypatch.setattr(owned, "_page", page)
    assert ann.delete_sessions(["", "no id", "a00", "z"]) == []
    listed.clear()
    for name in reversed(ids):
        assert ann.delete_sessions([name]) == [name]
    assert listed == ids[::-1]


def test_the_route_says_which_it_deleted(server, ann):
    a, b, _ = (ann.session("small", name) for name in "abc")
    body = {"ids": ["a", "b", "c", "c", "hers"], "tokens": [a.token, a.token, 0, 0, 0]}
    assert server.http.post("/v1/sessions:delete", json=body, headers=AS_ANN).json() == {"deleted": ["a", "c"]}
    assert [each["token"] for each in ann.sessions()] == [b.token]


def test_bad_requests_change_nothing(server, ann):
    ann.session("small", "a")
    for body in ({}, {"ids": "a"}, {"ids": ["a", "no id"]}, {"ids": ["a"] * 1001}, {"ids": ["a"], "tokens": []}):
        error_of(server.http.post("/v1/sessions:delete", json=body, headers=AS_ANN), 422)
    for query in ("limit=0", "limit=1001", "after=%00", "owner=anna"):
        error_of(server.http.get(f"/v1/sessions?{query}", headers=AS_ANN), 422)
    error_of(server.http.get("/v1/sessions"), 401)
    error_of(server.http.post("/v1/sessions:delete", json={"ids": ["a"]}), 401)
    with pytest.raises(errors.InvalidInput):
        ann.delete_sessions("abc")
    assert len(ann.sessions()) == 1


def test_the_command(server, ann, capsys, monkeypatch):
    def command(*arguments, status=0):
        assert main(["sessions", server.url, *arguments]) == status
        return capsys.readouterr()

    (version,) = {ann.session("small", name).version for name in "abcd"}
    monkeypatch.setenv("QLSTM_API_KEY", f"ann:{ANN}")
    assert [line.split()[:4] for line in command().out.splitlines()] == [
        ["ID", "MODEL", "VERSION", "STEP"],
        *([name, "small", version, "0"] for name in "abcd"),
    ]
    assert [json.loads(line)["id"] for line in command("--json", "--api-key", ANNA).out.splitlines()] == ["b", "hers"]
    assert command("--delete", "a").out == "Deleted 1 session\n"
    assert command("--delete", "b", "hers", status=1).err == "qlstm: there is no session 'hers'\n"
    assert "several" in command("--delete-all", "--api-key", f"{ANN},{ANNA}", status=1).err
    assert "key" in command("--delete-all", "--api-key", "wrong", status=1).err
    assert command("--delete-all").out == "Deleted 2 sessions\n"
    assert not ann.sessions()
