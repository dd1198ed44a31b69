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
from contextlib import ExitStack, suppress

import numpy as np

from qlstm.api import metrics, stopping
from qlstm.api.transport.allowances import Counted
from qlstm.api.transport.peers import SPARE_CONNECTIONS
from qlstm.errors import QlstmError
from qlstm.server.arena import ARENA_BYTES
from qlstm.server.link import Agent
from qlstm.server.process import child_environment, ending, memory_file
from qlstm.server.settings import Settings
from qlstm.server.workers.assignment import Assignment, create_board, open_board
from qlstm.server.workers.handover import Dealer
from qlstm.sessions.service import LocalSessions

log = logging.getLogger(__name__)

_COMMAND = (sys.executable, "-P", "-m", "qlstm.server.workers.main")
_BACK_OFF_SECONDS = (0, 0.1, 0.5, 2, 5)  # Before each start in a row of workers that did not last
_LASTING_SECONDS = 30
_TICK_SECONDS = 0.05
_COLLECT_SECONDS = 2  # That /metrics waits for a worker, before it takes that worker's earlier figures
_EXIT_SECONDS = 5  # For a worker whose time to finish is up
CHECK_SECONDS = 0.5
_MISSES_TO_AVOID, _MISSES_TO_KILL, _CHECKS_PER_COLLECTION = 2, 120, 10


class WorkerPool:
    def __init__(self, sessions: LocalSessions, settings: Settings, listener: socket.socket, workers: int) -> None:
        self._sessions, self._settings, self._count = sessions, settings, workers
        self._board_file = create_board(workers, settings.access.owners)
        self._board = open_board(self._board_file, settings.access.owners)
        self._dealer = Dealer(listener, self._board, settings.limits.max_connections + SPARE_CONNECTIONS)
        self._agents: dict[int, Agent] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._shared_models: object = None
        self._ended_metrics = metrics.packed([])
        self._started, self._stopping = False, asyncio.Event()
        self._stop_delay = 0
        self.unsaved: QlstmError | None = None
        self._metrics = metrics.WorkerMetrics(sessions.registry)

    async def start(self) -> None:
        """Returns once every worker is ready."""
        self._keepers = [asyncio.create_task(self._keep(worker)) for worker in range(self._count)]
        self._chores = [asyncio.create_task(chore) for chore in (self._follow_models(), self._check_workers())]
        while len(self._dealer) < self._count:
            for keeper in (await asyncio.wait(self._keepers, timeout=_TICK_SECONDS))[0]:
                self._stopping.set()
                keeper.result()
        self._started = True
        self._dealer.start()

    def begin_stop(self, delay: int) -> None:
        self._stopping.set()
        self._stop_delay = delay
        for worker, agent in self._agents.items():
            if agent.is_serving:
                agent.channel.send("stop", delay)
            else:
                self._processes[worker].kill()

    async def wait_stopped(self) -> None:
        await asyncio.wait(self._keepers, timeout=self._stop_delay)
        self._dealer.close()
        await asyncio.wait(self._keepers, timeout=stopping.FINISH_SECONDS + _EXIT_SECONDS)
        for process in self._processes.values():
            process.kill()
        await asyncio.gather(*self._keepers)
        for chore in self._chores:
            chore.cancel()

    def share_models(self) -> None:
        if (current := self._sessions.catalog.current) is not self._shared_models:
            self._shared_models = current
            for agent in self._agents.values():
                agent.channel.send("models", current)

    async def collect_metrics(self) -> list[bytes]:
        """Each process's. The worker that asked adds them up, which would hold up every step here."""
        if asked := [agent.collect_metrics() for agent in self._agents.values() if agent.is_serving]:
            await asyncio.wait(asked, timeout=_COLLECT_SECONDS)
        self._sessions.update_metrics()
        of_workers = (agent.metrics for agent in self._agents.values())
        return [metrics.packed(self._sessions.registry.collect()), *of_workers, self._ended_metrics]

    async def _follow_models(self) -> None:
        while True:
            self.share_models()
            await asyncio.sleep(_TICK_SECONDS)

    async def _check_workers(self) -> None:
        """A worker that hangs gets no new connections, and in the end is killed.

        It counts checks and not seconds, so a pause of the whole machine is held against no worker.
        """
        beats, missed = self._board[:, Counted.HEARTBEATS, -1], np.zeros(self._count, np.int64)
        for check in itertools.count(1):
            before = beats.copy()
            await asyncio.sleep(CHECK_SECONDS)
            missed = (missed + 1) * ((beats == before) & (beats > 0))
            self._dealer.hung = set(np.flatnonzero(missed >= _MISSES_TO_AVOID).tolist())
            for worker, agent in self._agents.items():
                if missed[worker] == _MISSES_TO_KILL:
                    log.error("Worker %d does not answer, and is ended", worker)
                    self._processes[worker].kill()
                elif not check % _CHECKS_PER_COLLECTION:  # So that most of a worker's counts outlive it
                    agent.collect_metrics()

    async def _keep(self, worker: int) -> None:
        """Keeps one place filled until the stop."""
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
            self._metrics.deaths.inc()
            failures = 0 if time.monotonic() - began > _LASTING_SECONDS else failures
            seconds = _BACK_OFF_SECONDS[min(failures, len(_BACK_OFF_SECONDS) - 1)]
            failures += 1
            log.error("Worker %d %s; another starts in %g s", worker, cause, seconds, extra={"code": "worker_died"})
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), seconds)

    async def _run(self, worker: int) -> str:
        """One process's life. Gives how it ended."""
        with ExitStack() as life:
            agent, process, channel, handover = self._spawn(worker, life)
            await asyncio.get_running_loop().create_unix_connection(lambda: agent.channel, sock=channel)
            self._agents[worker], self._processes[worker] = agent, process
            if self._stopping.is_set():
                process.kill()
            agent.channel.send("models", self._sessions.catalog.current)
            await agent.ready.wait()
            if agent.is_serving:
                self._dealer.add(worker, handover)
                with self._metrics.running.track_inprogress():
                    await agent.gone.wait()
                self._dealer.remove(worker)
            deadline = time.monotonic() + 1  # Its own status says more than that of a kill.
            while process.poll() is None:
                if time.monotonic() > deadline:
                    process.kill()
                await asyncio.sleep(_TICK_SECONDS / 10)
        self._board[worker] = 0
        del self._agents[worker], self._processes[worker]
        self._ended_metrics = metrics.lasting([self._ended_metrics, agent.metrics])
        status = process.returncode
        cause = ending(status)
        if self._stopping.is_set() and agent.abandoned_streams and status:
            self.unsaved = QlstmError(f"worker {worker} {cause} before its streams had ended")
        return cause

    def _spawn(
        self, worker: int, life: ExitStack
    ) -> tuple[Agent, subprocess.Popen[bytes], socket.socket, socket.socket]:
        with ExitStack() as passed:

            def pair(kind: int) -> tuple[socket.socket, int]:
                ours, theirs = socket.socketpair(type=kind)
                return life.enter_context(ours), passed.enter_context(theirs).fileno()

            def file(size: int) -> int:
                passed.callback(os.close, descriptor := memory_file(size))
                return descriptor

            (channel, their_channel), (handover, their_handover) = pair(socket.SOCK_STREAM), pair(socket.SOCK_SEQPACKET)
            arenas, letter = (file(ARENA_BYTES), file(ARENA_BYTES)), file(0)
            descriptors = (self._board_file, their_channel, their_handover)
            assignment = Assignment(self._settings, worker, self._sessions.shares_store, *descriptors, arenas)
            os.pwrite(letter, pickle.dumps(assignment), 0)
            agent = Agent(self._sessions, worker, arenas[::-1], self)
            passed_on = (*descriptors, *arenas)
            process = subprocess.Popen(_COMMAND, stdin=letter, pass_fds=passed_on, env=child_environment())
            life.callback(process.kill)
        return agent, process, channel, handover
