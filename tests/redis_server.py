"""A real Redis on loopback. QLSTM_TEST_REDIS names another program, such as valkey-server."""

import os
import shutil
import socket
import subprocess
import time

import pytest
import redis


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RedisServer:
    def __init__(self, folder, *options):
        program = os.environ.get("QLSTM_TEST_REDIS") or shutil.which("redis-server")
        if not program:
            pytest.skip("redis-server is absent")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.admin = redis.Redis("127.0.0.1", self.port, retry=None)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(folder)]
        self._command += ["--save", "", "--appendonly", "yes", "--appendfsync", "always", *map(str, options)]
        self.start()

    def start(self):
        # It inherits Python's indifference to SIGXFSZ, so that a file size limit acts as a full disk.
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, restore_signals=False)
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.admin.ping()
                return
            except redis.AuthenticationError:
                return
            except redis.ConnectionError:
                time.sleep(0.02)
        self.kill()
        raise RuntimeError(f"{self._command} did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.admin.close()
        self.kill()
