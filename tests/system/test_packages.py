"""The two distributions of one source. scripts/check-wheel.sh builds and installs them."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from qlstm.cli import main

ROOT = Path(__file__).parents[2]
SERVER, CLIENT = (tomllib.loads((folder / "pyproject.toml").read_text("utf-8")) for folder in (ROOT, ROOT / "client"))
SERVER_ONLY = sorted(
    {".".join(name.split(".")[:2]) for name in SERVER["tool"]["setuptools"]["packages"]}
    - set(CLIENT["tool"]["setuptools"]["packages"])
)
NOT_ON_WINDOWS = ("fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty", "uvloop")


@pytest.fixture(scope="module")
def client_only(tmp_path_factory):
    """Runs Python with only the client's share of the source. -S keeps an editable install of the server out."""
    folder = tmp_path_factory.mktemp("client")
    left_out = [name.removeprefix("qlstm.") for name in SERVER_ONLY]
    shutil.copytree(ROOT / "service/qlstm", folder / "qlstm", ignore=shutil.ignore_patterns(*left_out))
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("platlib")}

    def run(*arguments):
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=60)

    return run


def test_the_client_has_the_servers_version_and_bounds():
    server, client = SERVER["project"], CLIENT["project"]
    for key in ("version", "requires-python", "license"):
        assert client[key] == server[key]
    assert set(client["dependencies"]) < set(server["dependencies"])
    assert client["optional-dependencies"] | {"convert": []} == server["optional-dependencies"]


def test_each_name_of_the_server_says_which_package_has_it(client_only):
    statements = [f"import {name}" for name in SERVER_ONLY]
    statements += ["from qlstm import Gemm", "from qlstm import engine", "from qlstm.convert.quantize import quantize"]
    for statement in statements:
        assert "is part of the package qlstm-serve" in client_only("-c", statement).stderr, statement
    assert "No module named 'qlstm.misspelt'" in client_only("-c", "import qlstm.misspelt").stderr


def test_the_command_without_the_server_says_how_to_install_it(client_only):
    result = client_only("-m", "qlstm", "serve")
    assert result.returncode == 1
    assert result.stderr.startswith("qlstm: ")
    assert "pip install" in result.stderr


def test_the_client_imports_nothing_that_windows_lacks(client_only):
    modules = "qlstm.client, qlstm.voice.denoiser, qlstm.voice.detector, qlstm.voice.turns"
    result = client_only("-c", f"import sys; sys.modules.update(dict.fromkeys({NOT_ON_WINDOWS})); import {modules}")
    assert result.returncode == 0, result.stderr


def test_the_server_refuses_windows_before_it_downloads(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    assert main(["serve", "--demo", str(tmp_path)]) == 1
    assert "the server needs Linux" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
