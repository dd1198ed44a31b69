"""Starts a real `qlstm serve` process on a free loopback port, and talks to it."""

import json
import os
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import msgpack
import psutil
from prometheus_client.parser import text_string_to_metric_families

from qlstm import wire

COMMAND = [sys.executable, "-c", "import sys; from qlstm.cli import main; sys.exit(main())", "serve"]
START_SECONDS = 600  # Building every kernel of a large model on a busy machine
_NO_CA = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Server:
    def __init__(self, process, url, log_path, trust=None):
        self.process, self.url, self._log_path = process, url, log_path
        self.address = ("127.0.0.1", httpx.URL(url).port)
        self.http = httpx.Client(
            base_url=url, timeout=120, trust_env=False, limits=httpx.Limits(), verify=trust or _NO_CA
        )

    @property
    def log(self):
        return self._log_path.read_text()

    def logged(self, **fields):
        """The log's lines that have these fields."""
        lines = map(json.loads, self.log.split("\n")[:-1])
        return [line for line in lines if fields.items() <= line.items()]

    @property
    def workers(self):
        """The worker processes that are alive. There is none when the engine process is the only worker."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found += [child] if "qlstm.server.workers.main" in child.cmdline() else []
        return found

    def send(self, method, path, media_type=wire.MSGPACK, **fields):
        """The response to a request whose body holds `fields`."""
        body = wire.encode_body(fields, media_type)
        return self.http.request(method, path, content=body, headers={"content-type": media_type})

    def call(self, method, path, media_type=wire.MSGPACK, **fields):
        """The fields of the reply to a request that must succeed."""
        response = self.send(method, path, media_type, **fields)
        assert response.status_code == 200, response.content[:500]
        assert response.headers["content-type"] == media_type
        return wire.decode_body(response.content, media_type)

    def open(self, model):
        """Opens a session and returns its path."""
        return "/v1/sessions/" + self.call("POST", "/v1/sessions", model=model)["id"]

    def metric(self, name, **labels):
        """The sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def error_of(response, status):
    """The fields of an error reply, which must have this status."""
    assert response.status_code == status, response.content[:500]
    is_json = response.headers["content-type"] == wire.JSON
    fields = response.json() if is_json else msgpack.unpackb(response.content)
    assert fields["error"] and fields["code"]
    return fields


@contextmanager
def reserved_port():
    """A loopback port that nothing else is given, even while the server that listens on it is down."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def serve(folder, *options, env=None, port=0, prelude="", trust=None):
    """A running Server for the bundles in `folder`. `env` adds to the environment.

    Its state is in a temporary file, unless `options` or `env` name another. `prelude` is Python code that its
    processes run first, and `trust` an SSLContext that accepts its certificate. A stop waits for no call.
    """
    with tempfile.TemporaryDirectory() as scratch:
        log_path = Path(scratch) / "server.log"
        own = {"QLSTM_STATE": str(Path(scratch) / "state.db"), "QLSTM_CALL_GRACE": "0"}
        env = os.environ | own | (env or {})
        with log_path.open("w") as log:
            command = [*COMMAND, str(folder), "--host", "127.0.0.1", "--port", str(port), *map(str, options)]
            if prelude:
                command[2] = f"{prelude}\n{command[2]}"
                env |= _for_workers(prelude, Path(scratch))
            process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            server = Server(process, _wait_for_url(process, log_path), log_path, trust)
            with server.http:
                assert server.http.get("/healthz").status_code == 200
                yield server
        finally:
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()


def _for_workers(prelude, folder):
    """Variables that make worker processes run the prelude too."""
    code = f"import sys\nif 'qlstm.server.workers.main' in sys.orig_argv:\n    exec({prelude!r})\n"
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def _wait_for_url(process, log_path):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"Listening on (https?://\S+:\d+)\D", log_path.read_text()):
            return found[1]
        time.sleep(0.05)
    raise RuntimeError(f"the server did not start:\n{log_path.read_text()}")
