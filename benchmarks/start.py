"""How long a first start takes: `python -m benchmarks.start BUNDLE...`."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import qlstm
from benchmarks.server import listening_server, wait_for_kernels
from qlstm.model import parse_bundle

CACHES = {"XDG_CACHE_HOME": ".", "CUDA_CACHE_PATH": "cuda", "POCL_CACHE_DIR": "pocl"}
SLOWEST = 5


def cpu_seconds(pid: int) -> float:
    """The time of a process and of all its children, living or ended."""
    server, seconds = psutil.Process(pid), 0.0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def one_step(bundle: Path) -> np.ndarray:
    signal = parse_bundle(bundle.stem, bundle.read_bytes()).model.input
    return np.zeros(signal.size, signal.dtype)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--caches", type=Path, help="keep the caches here, for later runs (default: new, empty ones)")
    parser.add_argument("--python", default=sys.executable, help="the interpreter of another installation of qlstm")
    parser.add_argument("--serve", default="", help="options for `qlstm serve`")
    args = parser.parse_args(argv)
    steps = {bundle.stem: one_step(bundle) for bundle in args.bundles}
    with tempfile.TemporaryDirectory() as scratch:
        folder, caches = Path(scratch, "models"), (args.caches or Path(scratch, "caches")).resolve()
        folder.mkdir()
        for bundle in args.bundles:
            (folder / bundle.name).symlink_to(bundle.resolve())
        for variable, name in CACHES.items():
            (caches / name).mkdir(parents=True, exist_ok=True)
            os.environ[variable] = str(caches / name)
        earlier, started = set(caches.glob("qlstm/built/*")), time.monotonic()
        with listening_server(folder, args.serve.split(), args.python) as (url, pid), qlstm.Client(url) as client:

            def report(event: str) -> None:
                builds = len(set(caches.glob("qlstm/built/*")) - earlier)
                print(f"{event:<20}{time.monotonic() - started:7.1f} s{cpu_seconds(pid):8.1f} CPU s{builds:5} builds")

            report("Ready")
            for name, step in steps.items():
                client.session(name).step(step)
            report("A step of each model")
            wait_for_kernels(url)
            report("All kernels built")
        records = filter(None, (path.read_text().strip() for path in set(caches.glob("qlstm/built/*")) - earlier))
        for record in sorted(records, key=lambda record: -float(record.split()[0]))[:SLOWEST]:
            print(f"  {record}")


if __name__ == "__main__":
    main()
