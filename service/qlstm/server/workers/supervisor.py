"""Starts the worker processes, replaces one that dies, and stops them all."""

import asyncio
import itertools
import logging
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import numpy as np

from qlstm.api import stopping
from qlstm.api.transport.board import Board, Counted
from qlstm.api.transport.peers import SPARE_CONNECTIONS
from qlstm.errors import QlstmError
from qlstm.server.channel import ARENA_BYTES, Channel
from qlstm.server.link import Links, WorkerLink
from qlstm.server.process import child_environment, ending, memory_file
from qlstm.server.settings import Assignment, Settings
from qlstm.server.workers.handover import Acceptor

log = logging.getLogger(__name__)

_COMMAND = (sys.executable, "-P", "-m", "qlstm.server.workers.main")
_BACK_OFF_SECONDS = (0, 0.1, 0.5, 2, 5)  # The pause before a restart grows while workers keep dying early.
_STABLE_SECONDS = 30
_TICK_SECONDS = 0.05
_MOST_BY_DEFAULT = 12  # More workers would only wait for the one engine.
_EXIT_SECONDS = 5  # A worker is killed so long after its deadline to finish.
CHECK_SECONDS = 0.5
_MISSES_TO_AVOID, _MISSES_TO_KILL, _CHECKS_PER_COLLECTION = 2, 120, 10


def default_workers(device_kind: str, cores: float) -> int:
    """A CPU device needs the cores itself. Beside a GPU, workers leave four, or half of fewer than eight."""
    if device_kind == "cpu" or sys.platform != "linux":
        return 1
    return min(max(int(cores) - 4, int(cores) // 2, 1), _MOST_BY_DEFAULT)


class WorkerPool:
    def __init__(self, links: Links, settings: Settings, listener: socket.socket, workers: int) -> None:
        self._links, self._settings, self._count = links, settings, workers
        self._owners = settings.access.owners
        self._board_file = memory_file(workers * Board(self._owners).counts.nbytes)
        self._board = Board(self._owners, self._board_file).counts
        self._acceptor = Acceptor(listener, self._board, settings.limits.max_connections + SPARE_CONNECTIONS)
        self._workers: dict[int, WorkerLink] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._supervisors: list[asyncio.Task[None]] = []
        self._pinning: set[asyncio.Task[None]] = set()
        self._started, self._stopping = False, asyncio.Event()
        self._phase = stopping.Phase.SERVING
        self.unsaved: QlstmError | None = None
        self._metrics = links.sessions.metrics

    async def start(self) -> None:
        """Returns once every worker is ready."""
        self._supervisors = [asyncio.create_task(self._supervise(worker)) for worker in range(self._count)]
        self._checking = asyncio.create_task(self._check_workers())
        while len(self._acceptor) < self._count:
            for supervisor in (await asyncio.wait(self._supervisors, timeout=_TICK_SECONDS))[0]:
                self._stopping.set()
                supervisor.result()
        self._started = True
        self._acceptor.start()

    async def reload(self, settings: Settings) -> None:
        """Returns once the workers use these keys and this certificate, unless one of them hangs."""
        self._settings = settings
        for link in self._workers.values():
            link.send("reload", settings.access, settings.tls)
        await self._links.collect_metrics()  # A worker answers its messages in order.

    def enter(self, phase: stopping.Phase) -> None:
        """While the server drains, a worker that dies is still replaced."""
        self._phase = phase
        if phase >= stopping.Phase.FINISHING:
            self._stopping.set()
            self._acceptor.close()
        for worker, link in self._workers.items():
            if link.is_ready.is_set() or not self._stopping.is_set():
                link.send("stop", phase)
            else:
                self._processes[worker].kill()

    async def wait_stopped(self) -> None:
        await asyncio.wait(self._supervisors, timeout=stopping.FINISH_SECONDS + _EXIT_SECONDS)
        for process in self._processes.values():
            process.kill()
        await asyncio.gather(*self._supervisors)
        self._checking.cancel()

    async def _check_workers(self) -> None:
        """A worker that hangs gets no new connections, and in the end is killed.

        It counts checks and not seconds, so no worker is blamed for a pause of the whole machine.
        """
        beats, missed = self._board[:, Counted.HEARTBEATS, -1], np.zeros(self._count, np.int64)
        for check in itertools.count(1):
            before = beats.copy()
            await asyncio.sleep(CHECK_SECONDS)
            missed = (missed + 1) * ((beats == before) & (beats > 0))
            self._acceptor.hung = set(np.flatnonzero(missed >= _MISSES_TO_AVOID).tolist())
            for worker, link in self._workers.items():
                if missed[worker] == _MISSES_TO_KILL:
                    log.error("Worker %d does not answer, and is ended", worker)
                    self._processes[worker].kill()
                elif not check % _CHECKS_PER_COLLECTION and not link.is_gone.is_set():
                    link.collect_metrics()  # If the worker dies, only its latest counts are lost.

    async def _supervise(self, worker: int) -> None:
        """Restarts this worker whenever it dies, until the server stops."""
        failures = 0
        while not self._stopping.is_set():
            began = time.monotonic()
            try:
                cause = await self._run(worker)
            except OSError as error:
                cause = f"could not start: {error}"
            if self._stopping.is_set():
                return
            if not self._started:
                raise QlstmError(f"worker {worker} {cause}; --workers 1 needs no other process", code="worker_failed")
            self._metrics.worker_deaths.inc()
            failures = 0 if time.monotonic() - began > _STABLE_SECONDS else failures
            seconds = _BACK_OFF_SECONDS[min(failures, len(_BACK_OFF_SECONDS) - 1)]
            failures += 1
            log.error("Worker %d %s; another starts in %g s", worker, cause, seconds, extra={"code": "worker_died"})
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), seconds)

    async def _run(self, worker: int) -> str:
        """Runs one worker process to its end, and says how it ended."""
        with ExitStack() as cleanup:
            link, assigned = WorkerLink(self._links), self._settings
            process, channel, channel_socket, handover = self._spawn(worker, link, cleanup)
            await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=channel_socket)
            link.connect(channel.send, channel.buffer)
            if not (device := self._links.sessions.catalog.device).shares_memory:
                # Until a request is large, pinning a worker's arenas would only take memory.
                link.on_large_rows = lambda: self._pin(channel, device.pin)
            self._workers[worker], self._processes[worker] = link, process
            if self._stopping.is_set():
                process.kill()
            elif self._phase is stopping.Phase.DRAINING:
                link.send("stop", self._phase)
            if self._settings is not assigned:
                link.send("reload", self._settings.access, self._settings.tls)
            await link.is_ready.wait()
            if not link.is_gone.is_set():
                self._acceptor.add(worker, handover)
                with self._metrics.workers.track_inprogress():
                    await link.is_gone.wait()
                self._acceptor.remove(worker)
            deadline = time.monotonic() + 1  # It gets time to exit, since its own status says more than a kill's.
            while process.poll() is None:
                if time.monotonic() > deadline:
                    process.kill()
                await asyncio.sleep(_TICK_SECONDS / 10)
        self._board[worker] = 0
        del self._workers[worker], self._processes[worker]
        status = process.returncode
        cause = ending(status)
        if self._stopping.is_set() and link.abandoned_streams and status:
            self.unsaved = QlstmError(f"worker {worker} {cause} before its streams had ended")
        return cause

    def _pin(self, channel: Channel, pin: Callable[[int, int], object]) -> None:
        self._pinning.add(task := asyncio.create_task(channel.pin(pin)))
        task.add_done_callback(self._pinning.discard)

    def _spawn(
        self, worker: int, link: WorkerLink, cleanup: ExitStack
    ) -> tuple[subprocess.Popen[bytes], Channel, socket.socket, socket.socket]:
        with ExitStack() as passed:

            def pair(kind: int) -> tuple[socket.socket, int]:
                ours, theirs = socket.socketpair(type=kind)
                return cleanup.enter_context(ours), passed.enter_context(theirs).fileno()

            def file(size: int) -> int:
                passed.callback(os.close, descriptor := memory_file(size))
                return descriptor

            (own_channel, their_channel), (handover, their_handover) = (
                pair(socket.SOCK_STREAM),
                pair(socket.SOCK_SEQPACKET),
            )
            arenas, stdin = (file(ARENA_BYTES), file(ARENA_BYTES)), file(0)
            descriptors = (self._board_file, their_channel, their_handover)
            assignment = Assignment(self._settings, self._owners, worker, *descriptors, arenas)
            os.pwrite(stdin, pickle.dumps(assignment), 0)
            channel = Channel(*arenas[::-1], link.receive, link.lose)
            passed_on = (*descriptors, *arenas)
            process = subprocess.Popen(_COMMAND, stdin=stdin, pass_fds=passed_on, env=child_environment())
            cleanup.callback(process.kill)
        return process, channel, own_channel, handover
