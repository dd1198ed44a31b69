"""What a server uses while a load runs: CPU time by process and thread, memory, and the age of its checkpoints."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from qlstm.bench.tally import Window

POLL_SECONDS = 0.7  # Out of step with the checkpoints, so that every part of their cycle is seen
_NAP_SECONDS = 0.01
_SHOWN = 0.02  # Of a core


@dataclass
class Usage:
    memory_mib: list[int] = field(default_factory=list)  # At the start, the middle and the end
    checkpoint_age: float = 0.0  # The largest seen
    engine_threads: dict[str, float] = field(default_factory=dict)  # Shares of a core
    workers: list[float] = field(default_factory=list)
    store: float = 0.0  # Its process, if it has one
    device_busy: float = 0.0
    batch_sessions: float = 0.0  # The mean
    capacity_used: dict[str, float] = field(default_factory=dict)
    # These tell a host that holds the whole machine up from a server that is slow.
    stolen: float = 0.0  # The share of all cores' time that a hypervisor kept
    longest_pause: float = 0.0  # Of an idle thread outside the server, in seconds

    def watch(self, url: str, pid: int, window: Window) -> None:
        """Takes until the window's end."""
        engine = psutil.Process(pid)
        workers = engine.children(recursive=True)
        with httpx.Client(base_url=url, trust_env=False, timeout=30) as http, ThreadPoolExecutor(1) as idler:
            time.sleep(max(0, window.measured - time.monotonic()))
            began, threads, used = time.monotonic(), _threads(engine), [_seconds(each) for each in workers]
            pausing, stolen = idler.submit(_longest_pause, window.end - 0.1), psutil.cpu_times().steal
            first = last = _metrics(http)
            self.memory_mib.append(_memory_mib([engine, *workers]))
            for until in ((window.measured + window.end) / 2, window.end - 0.1):
                while (left := until - time.monotonic()) > 0:
                    time.sleep(min(left, POLL_SECONDS))
                    last = _metrics(http)
                    self.checkpoint_age = max(self.checkpoint_age, last.get("qlstm_checkpoint_age_seconds", 0))
                self.memory_mib.append(_memory_mib([engine, *workers]))
        seconds = time.monotonic() - began
        self.longest_pause = pausing.result()
        self.stolen = (psutil.cpu_times().steal - stolen) / seconds / (psutil.cpu_count() or 1)
        shares = {name: (now - threads.get(name, 0)) / seconds for name, now in _threads(engine).items()}
        self.engine_threads = {name: share for name, share in shares.items() if share >= _SHOWN}
        busy = {each: (_seconds(each) - before) / seconds for each, before in zip(workers, used, strict=True)}
        self.store = sum(busy.pop(each) for each in workers if "store_process" in " ".join(each.cmdline()))
        self.workers = list(busy.values())
        grown = {name: value - first.get(name, 0) for name, value in last.items()}
        self.device_busy = grown["qlstm_device_busy_seconds_total"] / seconds
        self.batch_sessions = grown["qlstm_batch_sessions_sum"] / max(grown["qlstm_batch_sessions_count"], 1)
        prefix = "qlstm_capacity_used "
        self.capacity_used = {
            name.removeprefix(prefix): share for name, share in last.items() if name.startswith(prefix)
        }

    def __str__(self) -> str:
        threads = ", ".join(f"{name} {share:.0%}" for name, share in self.engine_threads.items())
        workers = " ".join(f"{share:.0%}" for share in self.workers if share >= _SHOWN)
        capacity = ", ".join(f"{name} {share:.0%}" for name, share in self.capacity_used.items())
        memory = ", ".join(map(str, self.memory_mib))
        return (
            f"memory     {memory} MiB; checkpoint age at most {self.checkpoint_age:.1f} s\n"
            f"cpu        engine: {threads}; store: {self.store:.0%}; workers: {workers or 'none'}\n"
            f"device     {self.device_busy:.0%} busy, {self.batch_sessions:,.0f} sessions a batch\n"
            f"host       {self.stolen:.1%} stolen; an idle thread paused up to {self.longest_pause * 1e3:.0f} ms\n"
            f"capacity   {capacity} used"
        )


def _longest_pause(until: float) -> float:
    longest = 0.0
    while (began := time.monotonic()) < until:
        time.sleep(_NAP_SECONDS)
        longest = max(longest, time.monotonic() - began - _NAP_SECONDS)
    return longest


def _metrics(http: httpx.Client) -> dict[str, float]:
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {" ".join([each.name, *each.labels.values()]): each.value for family in families for each in family.samples}


def _seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def _threads(process: psutil.Process) -> dict[str, float]:
    """A thread is known by its name, and by how much later than the process's its id is."""
    seconds = {}
    for thread in process.threads():
        with suppress(OSError):
            name = Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text().strip()
            label = "main" if thread.id == process.pid else f"{name}+{thread.id - process.pid}"
            seconds[label] = thread.user_time + thread.system_time
    return seconds


def _memory_mib(processes: list[psutil.Process]) -> int:
    """Resident, so shared memory counts in each process. Finer figures stall the process that they are read from."""
    return sum(process.memory_info().rss for process in processes) >> 20
