"""Starts the load processes together, and checks what they got."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from qlstm.bench import process
from qlstm.bench.check import check_outputs
from qlstm.bench.load import CALL_PERIOD, Load, Share, step_seconds
from qlstm.bench.over_call import check_calls
from qlstm.bench.report import Report
from qlstm.bench.tally import Tally, Window
from qlstm.client import Client
from qlstm.client.calls import Fields, new_id
from qlstm.client.plans import Settings
from qlstm.errors import InvalidInput, QlstmError

_START_SECONDS = 0.05


def measure(
    url: str,
    load: Load,
    *,
    api_key: str | None = None,
    timeout: float = 60.0,
    meanwhile: Callable[[Window], None] = lambda window: None,
) -> Report:
    """`meanwhile` is called as the load starts, and may take until it ends."""
    settings, run_id = Settings(url, api_key, timeout), new_id()[:12]
    with Client(url, api_key=api_key, retries=2) as client:
        described = client.model(load.model)
        load = _fitted(load, described)
        window = step_seconds(client.model(load.detect or load.model)) if load.transport == "call" else 0.0
        shares = [Share(settings, load, described, index, run_id, window) for index in range(load.processes)]
        tallies = _run(shares, meanwhile)
        samples = [each for tally in tallies for each in tally.samples.values() if each.is_answered]
        if not samples:
            causes = [
                tally.first_error or "the server is at its capacity"
                for tally in tallies
                if tally.errors or tally.refused or tally.ended
            ]
            if described.get("tokens") and window and not causes:
                raise QlstmError("no text came to be timed; expected a recogniser that finds tokens in noise")
            raise QlstmError(f"no step was answered: {causes[0] if causes else 'the run or its timeout is too short'}")
        check = check_calls(shares[0], samples) if window else check_outputs(client, described, samples)
        return Report.of(load, tallies, check)


def _fitted(load: Load, described: Fields) -> Load:
    takes_pcm = bool(described["sample_rate"]) and len(described["inputs"]) == 1
    if load.chunks and not (takes_pcm and load.transport != "http"):
        raise InvalidInput("found --chunks; expected it on a stream, for a model whose one input is audio")
    if load.transport != "call" and (load.detect or load.sample_rate or load.encoding != "pcm"):
        raise InvalidInput("found --detect, --sample-rate or --encoding; expected them with --transport call")
    if load.transport == "call" and not takes_pcm:
        raise InvalidInput(
            f"{load.model!r} takes no audio; expected a filter, a detector or a recogniser for --transport call"
        )
    if load.transport in ("stream", "call"):
        load = replace(load, chunks=takes_pcm)
    if load.chunks or load.transport == "stream":
        load = replace(load, period=load.period or CALL_PERIOD)
    return replace(load, processes=min(load.processes, load.sessions))


def _run(shares: list[Share], meanwhile: Callable[[Window], None]) -> list[Tally]:
    load, spawn = shares[0].load, multiprocessing.get_context("spawn")
    # Leaving closes each process's pipe and waits for it, and a process deletes its sessions however it ends.
    with ExitStack() as children, ExitStack() as open_pipes:
        pipes = []
        for share in shares:
            ours, theirs = spawn.Pipe()
            pipes.append(open_pipes.enter_context(ours))
            with theirs:
                child = spawn.Process(target=process.main, args=(share, theirs))
                child.start()
            children.callback(child.join)
        _hear_from(pipes)
        start = time.monotonic() + _START_SECONDS
        window = Window(start, start + load.warm_up, start + load.warm_up + load.seconds)
        for pipe in pipes:
            pipe.send(window)
        meanwhile(window)
        return _hear_from(pipes)


def _hear_from(pipes: Sequence[Connection]) -> list[Any]:
    try:
        replies = [pipe.recv() for pipe in pipes]
    except EOFError:
        raise QlstmError("a load process ended without a result") from None
    for reply in replies:
        if isinstance(reply, QlstmError):
            raise reply
    return replies
