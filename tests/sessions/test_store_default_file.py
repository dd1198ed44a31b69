"""Each model folder has its own default store, wherever it goes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from qlstm.sessions.store import open_store
from serving import serve
from stored_files import FOLDER

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the state directory differs")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


def file_of(folder, *, read_only=False):
    Path(folder).mkdir(exist_ok=True)
    if read_only:  # Permissions would not stop root, but a file in the marker's way does.
        Path(folder, ".qlstm").touch()
    with open_store(folder=Path(folder)) as store:
        return store.location


def run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("read_only", [False, True])
def test_folders_keep_their_own_files_when_they_swap_places(read_only):
    a, b = file_of("a", read_only=read_only), file_of("b", read_only=read_only)
    for move in ("a c", "b a", "c b"):
        run(f"mv {move}")
    os.symlink("a", "link")
    assert a != b
    assert [file_of("b"), file_of("a"), file_of("link")] == [a, b, b]


def test_a_folder_moved_to_another_file_system_keeps_its_file():
    original = file_of("a")
    run("cp -a a b")
    run("rm -r a")
    assert file_of("b") == original
    assert file_of("a") != original


@pytest.mark.parametrize("copy", ["cp -r", "cp -a", "cp -al"])
@pytest.mark.parametrize("read_only", [False, True])
def test_a_copy_gets_its_own_file(copy, read_only):
    original = file_of("a", read_only=read_only)
    run(f"{copy} a b")
    copied = file_of("b")
    assert copied != original
    assert [file_of("a"), file_of("b")] == [original, copied]


def test_a_copy_of_a_moved_folder_does_not_take_its_file():
    original = file_of("a")
    run("mv a b")
    run("cp -r b c")
    assert file_of("c") != original == file_of("b")


def test_a_folder_that_is_made_anew_in_the_same_place_keeps_the_file():
    original = file_of("a")
    shutil.rmtree("a")
    assert file_of("b") != original == file_of("a")


def test_the_marker_finds_the_file_without_the_register():
    original = file_of("a")
    os.remove("state/qlstm/folders.db")
    assert file_of("b") != original == file_of("a")


@pytest.mark.skipif(not shutil.which("git"), reason="git is absent")
def test_git_does_not_see_the_marker():
    run("git init a")
    file_of("a")
    assert (os.path.exists("a/.qlstm/store"), run("git -C a status --porcelain")) == (True, "")


def test_the_first_folder_to_start_adopts_the_earlier_default_file():
    os.makedirs("state/qlstm")
    shutil.copy(FOLDER / "1/state.db", "state/qlstm")
    for folder in "ab":
        shutil.copytree(FOLDER / "1/models", folder)
    for folder, sessions, adopts in (("a", 3, True), ("b", 0, False), ("a", 3, False)):
        with serve(folder, env={"QLSTM_STATE": ""}) as server:
            assert (server.metric("qlstm_sessions"), "adopts the sessions" in server.log) == (sessions, adopts)
