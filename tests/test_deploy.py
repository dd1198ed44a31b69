"""The deployment files agree with the server. test_replicas.py runs HAProxy's."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = [ROOT / "Dockerfile", ROOT / "compose.yaml", *(ROOT / "deploy").rglob("*.yaml")]


def variables(text):
    return set(re.findall(r"QLSTM_[A-Z_]+", text))


def test_every_variable_has_a_reader():
    command = [sys.executable, "-m", "qlstm", "serve", "--help"]
    known = variables(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    known |= variables((ROOT / "deploy/haproxy.cfg").read_text())
    # ${NAME} is for compose itself.
    used = variables(re.sub(r"\$\{[^}]*\}", "", "".join(file.read_text() for file in FILES)))
    assert "QLSTM_STATE" in used and used <= known


def test_compose_publishes_on_loopback_only():
    published = [
        port for file in FILES for port in re.findall(r"^ +- \"?(\S*:\d+)\"?$", file.read_text(), re.MULTILINE)
    ]
    assert published and all(port.startswith("127.0.0.1:") for port in published)


@pytest.mark.skipif(not shutil.which("haproxy"), reason="haproxy is absent")
def test_haproxy_accepts_its_configuration():
    settings = {"QLSTM_BIND": "127.0.0.1:8000", "QLSTM_REPLICAS": "localhost:8001"}
    subprocess.run(["haproxy", "-c", "-f", ROOT / "deploy/haproxy.cfg"], env=os.environ | settings, check=True)
