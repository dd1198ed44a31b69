"""The deployment files agree with the server. test_replicas.py runs HAProxy's."""

import http.client
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import yaml

from haproxy_server import SHIPPED, haproxy
from serving import serve, wait_until

ROOT = Path(__file__).parents[2]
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


@pytest.mark.skipif(not shutil.which("haproxy"), reason="haproxy is absent")
def test_haproxy_keeps_idle_connections_and_answers_when_no_replica_is_ready(tmp_path):
    hasty = SHIPPED.replace("timeout http-request 10s", "timeout http-request 1s")
    assert hasty != SHIPPED
    with serve(tmp_path) as server, haproxy(tmp_path, [server.address[1]], hasty) as url:
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)

        def get():
            connection.request("GET", "/healthz")
            response = connection.getresponse()
            response.read()
            return response

        assert get().status == 200
        time.sleep(1.5)
        assert get().status == 200
        connection.close()
        server.process.kill()
        wait_until(lambda: httpx.get(f"{url}/healthz", trust_env=False, timeout=60).status_code == 503)
        assert get().headers["Retry-After"] == "1"
        connection.close()


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    last_stage = (ROOT / "Dockerfile").read_text().rsplit("\nFROM ", 1)[1]
    assert re.search(r"LD_LIBRARY_PATH=\S*/usr/local/nvidia/lib64", last_stage)


def test_a_failing_store_restarts_no_replica_and_leaves_the_proxies_in_their_service():
    def container(name):
        deployment = next(yaml.safe_load_all((ROOT / f"deploy/kubernetes/{name}.yaml").read_text()))
        return deployment["spec"]["template"]["spec"]["containers"][0]

    assert {container("qlstm")[probe]["httpGet"]["path"] for probe in ("startupProbe", "livenessProbe")} == {"/healthz"}
    # Any request to a proxy needs a ready replica.
    assert all("tcpSocket" in container("haproxy")[probe] for probe in ("readinessProbe", "livenessProbe"))


@pytest.mark.parametrize(("certificate", "scheme"), [("", "http"), ("/tls/cert.pem", "https")])
def test_the_images_health_check_speaks_tls_when_the_server_does(certificate, scheme):
    (arguments,) = re.findall(r"CMD curl (.*)", (ROOT / "Dockerfile").read_text())
    env = {"QLSTM_PORT": "8000", "QLSTM_TLS_CERT": certificate}
    words = subprocess.run(f"echo {arguments}", shell=True, env=env, capture_output=True, text=True).stdout.split()
    assert words[-1] == f"{scheme}://127.0.0.1:8000/healthz" and "--insecure" in words
