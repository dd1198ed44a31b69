"""The deployment files agree with the server. test_proxies.py and test_replicas.py run the proxies'."""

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

from client_models import MODEL
from haproxy_server import SHIPPED, haproxy
from qlstm.api import stopping, web_server
from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.cli import make_parser
from qlstm.model import write_bundle
from serving import serve, wait_until

ROOT = Path(__file__).parents[2]
FILES = [ROOT / "Dockerfile", ROOT / "compose.yaml", *(ROOT / "deploy").rglob("*.yaml")]
GIB = 1 << 30
MODEL_VERSIONS = 4  # That a pod has room for
ENGINE_BYTES, OTHER_PROCESS_BYTES = GIB, GIB // 2  # Allowances for each process's own code, driver and shared memory
each_deployment = pytest.mark.parametrize("folder", ["kubernetes", "calls"])


def pod_of(path):
    return next(yaml.safe_load_all((ROOT / "deploy" / path).read_text()))["spec"]["template"]["spec"]


def values_of(container):
    return {each["name"]: each["value"] for each in container["env"] if "value" in each}


@pytest.fixture
def settings_with(monkeypatch):
    def parse(environment):
        monkeypatch.setattr(os, "environ", environment)
        return make_parser().parse_args(["serve"])

    return parse


def longest_stop(settings):
    return settings.drain_delay + settings.call_grace + stopping.FINISH_SECONDS + stopping.SAVE_SECONDS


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
    write_bundle(MODEL, tmp_path / "small.safetensors")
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


def test_the_images_server_is_not_process_1_which_would_ignore_sigterm_while_it_starts():
    text = (ROOT / "Dockerfile").read_text()
    assert re.findall(r'ENTRYPOINT \["(\w+)"', text) == ["tini"]
    assert "tini" in text.partition("apt-get install")[2].partition("&&")[0].split()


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


@each_deployment
def test_a_pods_memory_covers_its_limits(folder, settings_with):
    (container,) = pod_of(f"{folder}/qlstm.yaml")["containers"]
    limits, resources = settings_with(values_of(container)), container["resources"]
    needed = (
        3 * limits.max_queue_bytes  # The queue, HTTP's bytes in transit, and those of streams
        + 2 * SMALL_BYTES * limits.max_connections
        + limits.max_answer_bytes
        + MODEL_VERSIONS * limits.max_parked_bytes
        + ENGINE_BYTES
        + OTHER_PROCESS_BYTES * (limits.workers + 1)
    )
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    assert int(resources["limits"]["memory"].removesuffix("Gi")) * GIB >= needed


@each_deployment
def test_a_pods_grace_period_covers_a_stop(folder, settings_with):
    pod = pod_of(f"{folder}/qlstm.yaml")
    assert pod["terminationGracePeriodSeconds"] > longest_stop(settings_with(values_of(pod["containers"][0])))


def test_the_grace_periods_of_compose_and_haproxy_cover_a_stop(settings_with):
    scaled = yaml.safe_load((ROOT / "deploy/compose.scale.yaml").read_text().replace("!reset", ""))["services"]
    server = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["qlstm"]
    settings = settings_with(scaled["qlstm"]["environment"])
    assert int(server["stop_grace_period"].removesuffix("s")) > longest_stop(settings)
    hard_stop, proxy = int(re.search(r"hard-stop-after (\d+)s", SHIPPED)[1]), pod_of("kubernetes/haproxy.yaml")
    pause = int(proxy["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    assert settings.call_grace <= hard_stop < int(scaled["haproxy"]["stop_grace_period"].removesuffix("s"))
    assert pause + hard_stop < proxy["terminationGracePeriodSeconds"]


def test_idle_connections_outlast_those_of_googles_load_balancers():
    both = SHIPPED + (ROOT / "deploy/nginx.conf").read_text()
    found = re.findall(r"(?:timeout client|timeout http-keep-alive|keepalive_timeout) (\d+)s", both)
    assert len(found) == 3 and min(web_server.KEEP_ALIVE_SECONDS, *map(int, found)) > 600


def test_replicas_for_calls_keep_models_and_kernels_on_volumes_and_scale_by_a_real_metric():
    pod, folder = pod_of("calls/qlstm.yaml"), ROOT / "deploy/calls"
    listed = yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]
    objects = [each for name in listed for each in yaml.safe_load_all((folder / name).read_text())]
    claims = {each["metadata"]["name"] for each in objects if each["kind"] == "PersistentVolumeClaim"}
    kept = {each["name"] for each in pod["volumes"] if each.get("persistentVolumeClaim", {}).get("claimName") in claims}
    (container,) = pod["containers"]
    assert {each["mountPath"] for each in container["volumeMounts"] if each["name"] in kept} == {"/models", "/cache"}
    assert values_of(container)["CUDA_CACHE_PATH"].startswith("/cache/") and "QLSTM_STATE" not in values_of(container)
    assert "replicas" not in objects[0]["spec"]  # Or each `kubectl apply` would undo the autoscaler's work.
    assert objects[-1]["spec"]["metrics"][0]["pods"]["metric"]["name"] == "qlstm_capacity_used"
