"""Runs the shipped HAProxy configuration on loopback."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import qlstm
from serving import reserved_port

SHIPPED = (Path(__file__).parents[2] / "deploy/haproxy.cfg").read_text()


@contextmanager
def haproxy(folder, replica_ports, shipped=SHIPPED):
    """The shipped configuration, with fixed addresses in place of its DNS name. Gives its URL."""
    servers = "\n".join(f"    server replica{port} 127.0.0.1:{port}" for port in replica_ports)
    config, replaced = re.subn(r"(?m)^ +server-template .*$", servers, shipped)
    assert replaced == 2
    (folder / "haproxy.cfg").write_text(config)
    with reserved_port() as port:
        env = os.environ | {"QLSTM_BIND": f"127.0.0.1:{port}"}
        with subprocess.Popen(["haproxy", "-db", "-f", folder / "haproxy.cfg"], env=env) as process:
            try:
                with qlstm.Client(url := f"http://127.0.0.1:{port}") as client:
                    client.models()
                yield url
            finally:
                process.kill()
