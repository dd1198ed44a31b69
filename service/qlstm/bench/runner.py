"""Starts the load processes together, and checks what they got."""

import pickle
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from qlstm.bench.load import Load, Sample, Share, Tally, Window
from qlstm.bench.report import Check, Report
from qlstm.client import Client
from qlstm.client.calls import Fields, new_id
from qlstm.client.plans import Settings
from qlstm.errors import QlstmError

FLOAT_TOLERANCE = 0.02  # Of the outputs' size. Batches round floats differently, and an int8 layer may magnify that.
_START_SECONDS = 0.05


def measure(url: str, load: Load, *, api_key: str | None = None, timeout: float = 60.0) -> Report:
    load = replace(load, processes=min(load.processes, load.sessions))
    settings, run_id = Settings(url, api_key, timeout), new_id()[:12]
    with Client(url, api_key=api_key, timeout=timeout, retries=2) as client:
        described = client.model(load.model)
        window, tallies = _run([Share(settings, load, described, index, run_id) for index in range(load.processes)])
        samples = [sample for tally in tallies for sample in tally.samples.values() if sample.outputs]
        return Report.of(load, window, tallies, check_outputs(client, described, samples))


def check_outputs(client: Client, described: Fields, samples: list[Sample]) -> Check:
    if not samples:
        raise QlstmError("no step fell due; expected a run longer than the period")
    # Padded to one length, they run side by side.
    length = max(len(sample.outputs) for sample in samples)
    batch = client.infer(described["name"], np.stack([sample.sent(length) for sample in samples]))
    expected = np.concatenate([row[: len(sample.outputs)] for row, sample in zip(batch, samples, strict=True)])
    found = np.concatenate([sample.outputs for sample in samples])
    signals = [described["input"], *(layer["output"] for layer in described["layers"])]
    exact = all(signal["dtype"] != "float32" for signal in signals)
    tolerance = 0.0 if exact else FLOAT_TOLERANCE * max(1.0, float(np.abs(expected.astype(float)).max()))
    difference = float(np.abs(found.astype(float) - expected).max())
    return Check(len(found), difference, tolerance, difference <= tolerance)


def _run(shares: list[Share]) -> tuple[Window, list[Tally]]:
    load = shares[0].load
    command = [sys.executable, "-P", "-m", "qlstm.bench.worker"]
    # Leaving closes each worker's pipes and waits for it, and a worker closes its sessions however it ends.
    with ExitStack() as stack:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in shares]
        _ask(workers, shares)
        start = time.monotonic() + _START_SECONDS
        window = Window(start, start + load.warm_up, start + load.warm_up + load.seconds)
        return window, _ask(workers, [window] * len(workers))


def _ask(workers: list[Any], messages: list[Any]) -> list[Any]:
    for worker, message in zip(workers, messages, strict=True):
        pickle.dump(message, worker.stdin)
        worker.stdin.flush()
    try:
        replies = [pickle.load(worker.stdout) for worker in workers]
    except EOFError:
        raise QlstmError("a load process ended without a result") from None
    for reply in replies:
        if isinstance(reply, QlstmError):
            raise reply
    return replies
