"""A real Redis on loopback. QLSTM_TEST_REDIS names another program, such as valkey-server."""

import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress

import msgpack
import pytest
import redis


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Proxy:
    """One address for whichever server `port` names, as a DNS name is. Open connections stay where they lead."""

    def __init__(self, port):
        self.port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self.port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    @staticmethod
    def _pass_on(source, target):
        with source, suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)


class RedisServer:
    def __init__(self, folder, *options):
        program = os.environ.get("QLSTM_TEST_REDIS") or shutil.which("redis-server")
        if not program:
            pytest.skip("redis-server is absent")
        os.makedirs(folder, exist_ok=True)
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

    def load(self, path):
        """Runs the commands in a file that stored_files.py wrote."""
        for command in msgpack.unpackb(path.read_bytes()):
            self.admin.execute_command(*command)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.admin.close()
        self.kill()
