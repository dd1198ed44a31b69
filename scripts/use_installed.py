"""Use an installed qlstm as a newcomer would: import all of it, write a bundle, serve it and step a session."""

import importlib
import pkgutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

import qlstm
from qlstm.model import IntegerDense, Model, Signal, Tensor, write_bundle

START_SECONDS = 120


def import_everything() -> None:
    """Fails if a module needs a package that only the tests install."""
    for module in pkgutil.walk_packages(qlstm.__path__, "qlstm."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)


def write_negating_model(path: Path) -> None:
    signal = Signal(4, "int8", 0.5)
    tensors = {"weights": Tensor(-np.eye(4, dtype=np.int8), 1.0), "bias": Tensor(np.zeros(4, np.int32))}
    write_bundle(Model([IntegerDense(input=signal, output=signal, tensors=tensors)]), path)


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


def main() -> None:
    import_everything()
    with tempfile.TemporaryDirectory() as folder:
        write_negating_model(Path(folder, "negate.safetensors"))
        port = free_port()
        server = subprocess.Popen([Path(sys.executable).with_name("qlstm"), "serve", folder, "--port", str(port)])
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client:
                wait_until_ready(server, client)
                client.put("/v1/sessions/first", json={"model": "negate"}).raise_for_status()
                reply = client.post("/v1/sessions/first/step", json={"input": [1, -2, 0.5, 0]}).raise_for_status()
        finally:
            server.terminate()
            server.wait()
    np.testing.assert_array_equal(reply.json()["output"], [-1, 2, -0.5, 0])


if __name__ == "__main__":
    main()
