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

KEEP_ALIVE_SECONDS = 75  # Longer than most clients and proxies keep a connection, so that they close it first
BACKLOG = 4096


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

    def begin_stop(self, delay: int) -> None:
        """Reports not ready, serves for `delay` more seconds, and then finishes the work that it has accepted."""
        self.config.timeout_lame_duck = delay
        self.should_exit = self._service.draining = True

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
        seconds = self.config.timeout_lame_duck + stopping.FINISH_SECONDS
        asyncio.get_running_loop().call_later(seconds, self._service.peers.drop_slow_readers)
        await super().shutdown(sockets)
        self._watching.cancel()

    def _check_progress(self) -> None:
        """Runs on its own timer, since uvicorn's `on_tick` ends when the stop begins."""
        asyncio.get_running_loop().call_later(1, self._check_progress)
        self._service.peers.check_progress(time.monotonic())
