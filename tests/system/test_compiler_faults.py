"""PoCL's compiler really crashes or hangs here, on an operator whose expression is replaced."""

import os
import re
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from uuid import uuid4

import psutil
import pytest

from qlstm.engine import builder, compiler, open_device
from qlstm.errors import DeviceError
from qlstm.model import OPERATORS, Graph, bundle_bytes, parse_bundle, write_bundle
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.catalog.watcher import FolderWatcher
from qlstm.sessions.limits import Limits
from serving import error_of, serve, wait_until

CRASH_IN_BUILD = '_Pragma("clang __debug crash") -x'
# PoCL aborts when it cannot load the machine code, which it makes at the first launch.
CRASH_AT_LAUNCH = '({ __asm__ volatile("call no_such_function@PLT"); -x; })'
OPTIONS = ("--device", "cpu", "--max-sessions", 8)


def model_of(operator):
    graph = Graph()
    graph.output("y", graph.map(operator, graph.input("x", 3)))
    return graph.model()


GOOD, BAD = model_of("Abs"), model_of("Neg")


def prelude(expression):
    return f"from qlstm.model import OPERATORS; vars(OPERATORS['Neg'])['expression'] = {expression!r}"


def spoil(monkeypatch, expression):
    monkeypatch.setitem(OPERATORS, "Neg", replace(OPERATORS["Neg"], expression=expression))


@pytest.fixture
def hang(tmp_path):
    """An expression on which the compiler waits for a pipe that nobody writes to."""
    os.mkfifo(tmp_path / "pipe")
    return f'-x)\n#include "{tmp_path}/pipe"\n#define UNUSED ('


@pytest.fixture
def catalog():
    with closing(Catalog(open_device("cpu"), Limits(max_sessions=8))) as catalog:
        yield catalog


@contextmanager
def hung_child(server, pipe):
    """The pipe opens for writing only once the compiler reads it, and keeps the compiler waiting while it is open."""
    writers = []

    def opens():
        with suppress(OSError):
            writers.append(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
        return writers

    wait_until(opens)
    try:
        yield next(each for each in psutil.Process(server.process.pid).children() if "builder" in each.cmdline()[-1])
    finally:
        os.close(writers[0])


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_crash_is_one_models_error_at_the_start_in_the_folder_and_in_the_store(tmp_path):
    folder, options = tmp_path / "models", (*OPTIONS, "--state", tmp_path / "state.db")
    write_bundle(GOOD, folder / "good.safetensors")
    write_bundle(BAD, folder / "stored.safetensors")
    with serve(folder, *options) as server:
        stored = server.open("stored")
    (folder / "stored.safetensors").rename(folder / "first.safetensors")

    with serve(folder, *options, prelude=prelude(CRASH_IN_BUILD)) as server:
        good = server.open("good")
        write_bundle(BAD, folder / "later.safetensors")
        wait_until(lambda: "Not serving later" in server.log)
        for response, status in [
            (server.send("POST", "/v1/sessions", model="first"), 404),
            (server.send("POST", "/v1/sessions", model="later"), 404),
            (server.send("POST", f"{stored}/step", input=[1, 2, 3]), 503),
        ]:
            assert re.search("the compiler of .* crashed", error_of(response, status)["error"])
        assert server.call("POST", f"{good}/step", input=[1, -2, 3])["output"].tolist() == [1, 2, 3]


def test_a_crash_at_the_first_launch_is_caught_too(catalog, monkeypatch):
    spoil(monkeypatch, CRASH_AT_LAUNCH)
    with pytest.raises(DeviceError, match=r"the compiler of .* crashed"):
        catalog.load(parse_bundle("bad", bundle_bytes(BAD)))


def test_a_compiler_that_hangs_is_ended(catalog, monkeypatch, hang):
    spoil(monkeypatch, hang)
    monkeypatch.setattr(compiler, "PATIENCE_SECONDS", 1)
    before = psutil.Process().children()
    with pytest.raises(DeviceError, match=r"the compiler of .* hung"):
        catalog.load(parse_bundle("bad", bundle_bytes(BAD)))
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(("end", "status"), [("kill", -9), ("terminate", 0)])
def test_a_hung_compiler_ends_with_its_server(tmp_path, hang, end, status):
    with serve(tmp_path, *OPTIONS, prelude=prelude(hang)) as server:
        write_bundle(BAD, tmp_path / "bad.safetensors")
        with hung_child(server, tmp_path / "pipe") as child:
            getattr(server.process, end)()
            assert server.process.wait(60) == status
            wait_until(lambda: has_ended(child))
        assert "Not serving" not in server.log and "no time left" not in server.log


def test_known_kernels_need_no_child_and_one_that_cannot_open_the_device_is_done_without(tmp_path, monkeypatch, caplog):
    device = open_device("cpu")

    def load(model):
        caplog.clear()
        with closing(Catalog(device, Limits(max_sessions=8))) as catalog:
            catalog.load(parse_bundle("any", bundle_bytes(model)))
        return "No child process can use" in caplog.text

    monkeypatch.setattr(builder.platformdirs, "user_cache_path", lambda name: tmp_path)
    assert not load(GOOD)
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path / "none.icd"))
    assert not load(GOOD)
    assert load(BAD)


def test_a_crash_spares_the_model_that_is_built_beside_it(tmp_path, catalog, monkeypatch):
    spoil(monkeypatch, CRASH_IN_BUILD)
    monkeypatch.setitem(OPERATORS, "Abs", replace(OPERATORS["Abs"], expression=f"fabs(x) /* {uuid4()} */"))
    for name, model in {"bad": BAD, "good": GOOD, "twin": GOOD, "worse": BAD}.items():
        write_bundle(model, tmp_path / f"{name}.safetensors")
    FolderWatcher(catalog, tmp_path)
    assert (catalog.current.keys(), catalog.broken.keys()) == ({"good", "twin"}, {"bad", "worse"})
