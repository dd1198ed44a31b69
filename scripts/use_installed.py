"""Use an installed qlstm as a newcomer would: convert a model, serve it beside the demo and open the pages.

Usage: use_installed.py [PYTHON], where PYTHON has only qlstm-client and also calls the server.
"""

import importlib
import pkgutil
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

import qlstm

START_SECONDS = 300
QLSTM = Path(sys.executable).with_name("qlstm")
USE_CLIENT = Path(__file__).with_name("use_client.py")
FIXTURES = Path(__file__).parents[1] / "tests/fixtures/keras"
NEED_AN_EXTRA = ("qlstm.voice.livekit", "qlstm.voice.pipecat")


def import_everything() -> None:
    """Fails if a module needs a package that only the tests install."""
    for module in pkgutil.walk_packages(qlstm.__path__, "qlstm."):
        if not module.name.endswith("__main__") and module.name not in NEED_AN_EXTRA:
            importlib.import_module(module.name)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until_ready(server: subprocess.Popen[bytes], client: httpx.Client) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            client.get("/readyz").raise_for_status()
            return
        except httpx.HTTPError:
            time.sleep(0.2)
    sys.exit("The installed server did not become ready.")


def check_session(client: httpx.Client) -> None:
    with np.load(FIXTURES / "expected.npz") as keras:
        inputs, outputs = keras["one_layer_x"][0], keras["one_layer_y"][0]
    client.put("/v1/sessions/first", json={"model": "mine"}).raise_for_status()
    for values, expected in zip(inputs, outputs, strict=True):
        reply = client.post("/v1/sessions/first/step", json={"input": values.tolist()}).raise_for_status()
        np.testing.assert_allclose(reply.json()["output"], expected, rtol=0, atol=1e-5)


def check_demo(client: httpx.Client) -> None:
    reply = client.post("/v1/models/silero-vad/infer", json={"input": [[0.0] * 512]}).raise_for_status()
    assert 0 < reply.json()["output"][0][0] < 0.5, "silence is no speech"


def check_page(client: httpx.Client, path: str) -> None:
    """The page, and every file that it and its scripts name."""
    page = client.get(path).raise_for_status()
    assert page.headers["content-type"].startswith("text/html")
    waiting, seen = [page], set()
    while waiting:
        reply = waiting.pop()
        if "swagger-ui" in reply.url.path:  # Its text names files that it never loads.
            continue
        for url in {reply.url.join(name) for name in re.findall(r'"([\w./-]+\.(?:js|css|svg))"', reply.text)} - seen:
            seen.add(url)
            waiting.append(client.get(url).raise_for_status())
    assert {".js", ".css"} <= {Path(url.path).suffix for url in seen}
    print(f"The page {path} and its {len(seen)} files are served.")


def main() -> None:
    import_everything()
    with tempfile.TemporaryDirectory() as folder:
        convert = [QLSTM, "convert", FIXTURES / "one_layer.keras", "-o", "models/mine.safetensors"]
        subprocess.run(convert, cwd=folder, check=True)
        port = free_port()
        server = subprocess.Popen([QLSTM, "serve", "--demo", "--port", str(port), "--state", "state.db"], cwd=folder)
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
                wait_until_ready(server, client)
                check_session(client)
                check_demo(client)
                check_page(client, "/")
                check_page(client, "/docs")
                assert "/v1/sessions" in client.get("/openapi.json").json()["paths"]
                for python in sys.argv[1:]:
                    subprocess.run([python, USE_CLIENT, str(client.base_url)], check=True)
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
