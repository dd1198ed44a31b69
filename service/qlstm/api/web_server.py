"""One worker's uvicorn. It takes no signals: the engine process says when it starts and stops."""

import asyncio
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from qlstm.api import stopping
from qlstm.api.app import create_app
from qlstm.api.http_protocol import HttpProtocol
from qlstm.api.service import Service

# A proxy must close an idle connection first, or it may send a request into one that is closing. Google's wait 600 s.
KEEP_ALIVE_SECONDS = 620
BACKLOG = 4096
_FAREWELL_SECONDS = 0.5  # In a hurried stop, the time that errors and close codes get to reach the clients


class WebServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            lifespan="on",
            backlog=BACKLOG,
            http=HttpProtocol,
            ws="none",  # HttpProtocol handles WebSocket upgrades itself.
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=stopping.FINISH_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._ready = asyncio.Event()

    async def start(self, listeners: list[socket.socket]) -> None:
        self._serving = asyncio.create_task(self.serve(listeners))
        self._serving.add_done_callback(lambda _: self._ready.set())
        await self._ready.wait()
        if self._serving.done():
            self._serving.result()

    def listen_through(self, source: Any) -> None:
        """Takes connections from `source`, which is closed like an asyncio server at the stop."""
        self.servers.append(source)

    def new_protocol(self) -> asyncio.Protocol:
        return HttpProtocol(config=self.config, server_state=self.server_state, app_state=self.lifespan.state)

    def enter(self, phase: stopping.Phase) -> None:
        """Phases only go forward, and may be skipped."""
        if not self._service.draining:
            self._service.draining = self.server_state.lame_duck = True
            for connection in list(self.server_state.connections):
                connection.retire(within=0)  # Its next reply asks the client to reconnect.
        self.should_exit = phase >= stopping.Phase.FINISHING
        if phase is stopping.Phase.HURRYING:
            asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._drop_all)

    async def wait_stopped(self) -> None:
        await self._serving

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._check_progress()
        self._watching = asyncio.create_task(self._service.live.watch())
        self._ready.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(stopping.FINISH_SECONDS, self._service.peers.drop_slow_readers)
        await super().shutdown(sockets)
        self._watching.cancel()
        self._service.flush_log()

    def _drop_all(self) -> None:
        for task in self.server_state.tasks:
            task.cancel()
        for peer in self._service.peers:
            peer.socket.abort()

    def _check_progress(self) -> None:
        """Runs on its own timer, since uvicorn's `on_tick` ends when the stop begins."""
        asyncio.get_running_loop().call_later(1, self._check_progress)
        self._service.peers.check_progress(time.monotonic())
