"""Runs the shipped nginx configuration on loopback."""

import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import qlstm
from serving import reserved_port

SHIPPED = (Path(__file__).parents[2] / "deploy/nginx.conf").read_text()


@contextmanager
def nginx(folder, replica_ports):
    """The shipped configuration, with these replicas and a free port. Gives its URL."""
    (line,) = re.findall(r"(?m)^ +server 127.0.0.1:8000.*\n", SHIPPED)
    with reserved_port() as port:
        site = SHIPPED.replace(":8080;", f":{port};")
        site = site.replace(line, "".join(line.replace("8000", str(each)) for each in replica_ports))
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        main = f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}"
        (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {paths}\n{site} }}")
        with subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
            try:
                with qlstm.Client(url := f"http://127.0.0.1:{port}") as client:
                    client.models()
                yield url
            finally:
                process.kill()
