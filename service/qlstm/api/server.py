"""Starts a server: the socket, the device, the models, then uvicorn."""

import asyncio
import ctypes
import gc
import ipaddress
import logging
import platform
import socket
import ssl
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import uvicorn

from qlstm.api import stopping
from qlstm.api.access import Access
from qlstm.api.app import create_app
from qlstm.api.service import Service
from qlstm.api.transport.peers import SPARE_CONNECTIONS
from qlstm.api.transport.protocols import HttpProtocol, StreamProtocol
from qlstm.engine import Device, open_device
from qlstm.errors import DeviceError, InvalidInput, QlstmError
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.catalog.watcher import FolderWatcher
from qlstm.sessions.durability.store import open_store
from qlstm.sessions.limits import MIB, Limits
from qlstm.sessions.service import Sessions

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # Longer than most clients and proxies keep a connection, so that they close it first
FAULT_SECONDS = 3  # From a device fault to the exit, so that probes and clients learn the cause
_OTHER_FILES = 128  # Open beside the connections
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # glibc's malloc.h
GC_OBJECTS = 50_000  # More than waiting requests hold, so that most end before a collection has to walk them


@dataclass(frozen=True, kw_only=True)
class Settings:
    folder: Path
    host: str
    port: int
    device: str | None
    kernels: str | None
    state: str | None
    limits: Limits
    access: Access
    allow_anonymous: bool
    drain_delay: int
    tls: ssl.SSLContext | None = None


def serve(settings: Settings) -> None:
    """Serves until SIGINT or SIGTERM. It raises DeviceError after a fault, and Unsaved if answered steps are lost."""
    limits = settings.limits
    # Bound first: a port in use should not cost the seconds that building kernels takes.
    with _bind(settings.host, settings.port) as listener:
        _check_exposure(listener, settings)
        _allow_open_files(limits.max_connections + SPARE_CONNECTIONS + _OTHER_FILES)
        with (
            open_store(
                settings.state,
                folder=settings.folder,
                max_answer_bytes=limits.max_answer_bytes,
                max_expired=limits.max_sessions,
            ) as store,
            closing(Catalog(open_device(settings.device, settings.kernels), limits)) as catalog,
        ):
            log.info("Keeping sessions in %s", store.location)
            _report_device(catalog.device, chosen=settings.device is not None)
            watcher = FolderWatcher(catalog, settings.folder)
            if not catalog.current:
                advice = "`qlstm convert` makes bundles, and --demo pulls one"
                log.warning("No model to serve in %s; %s", settings.folder, advice)
            sessions = Sessions(catalog, limits, store, settings.access.owners)
            server = _Server(Service(sessions, settings.access, settings.tls), settings.drain_delay)
            gc.collect()
            gc.freeze()  # Or each full collection would stall all requests while it walks every imported module.
            gc.set_threshold(GC_OBJECTS)
            _reuse_freed_memory()
            listener.listen(server.config.backlog)
            with watcher.watching():
                server.run([listener])
            if server.fault is not None:
                raise server.fault
            if sessions.unsaved is not None:
                raise stopping.Unsaved(f"some answered steps of streams could not be saved: {sessions.unsaved}")
    log.info("Stopped")


class _Server(uvicorn.Server):
    def __init__(self, service: Service, drain_delay: int) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            lifespan="on",
            http=HttpProtocol,
            ws=StreamProtocol,
            ws_max_size=service.sessions.limits.max_body_bytes,
            ws_per_message_deflate=False,  # It would cost many times what the steps do.
            ws_ping_timeout=None,  # A client that is held back cannot get its pong through.
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=drain_delay,
            timeout_graceful_shutdown=stopping.FINISH_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._exit_at: float | None = None
        self._clock = stopping.StopClock()

    @property
    def fault(self) -> DeviceError | None:
        refusal = self._service.sessions.refusal
        return refusal if isinstance(refusal, DeviceError) else None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._check_progress()
        scheme = "https" if self._service.tls else "http"
        for listener in sockets or ():
            address, port = listener.getsockname()[:2]
            log.info("Listening on %s://%s:%d", scheme, f"[{address}]" if ":" in address else address, port)

    async def on_tick(self, counter: int) -> bool:
        if self.fault is not None:
            self._exit_at = self._exit_at or time.monotonic() + FAULT_SECONDS
            self.config.timeout_lame_duck = 0
            self.should_exit |= time.monotonic() > self._exit_at
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it never skips saving the sessions, and does not raise the signal again at the end."""
        self.should_exit = True
        self._begin_stop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping: no longer ready, and finishing accepted work")
        self._begin_stop()
        seconds = self.config.timeout_lame_duck + stopping.FINISH_SECONDS
        asyncio.get_running_loop().call_later(seconds, self._service.peers.drop_slow_readers)
        await super().shutdown(sockets)
        self._clock.saved = self.fault is None and self._service.sessions.unsaved is None

    def _begin_stop(self) -> None:
        if not self._service.draining:
            self._service.draining = True
            self._service.sessions.stop_deadline = self._clock.start(self.config.timeout_lame_duck)

    def _check_progress(self) -> None:
        """Not in `on_tick`, which ends when the stop begins."""
        asyncio.get_running_loop().call_later(1, self._check_progress)
        self._service.peers.check_progress(time.monotonic())


def _check_exposure(listener: socket.socket, settings: Settings) -> None:
    address = listener.getsockname()[0]
    if settings.access.needs_key:
        log.info("Requests need an API key; the owners are %s", ", ".join(settings.access.owners))
        if settings.tls is None and not ipaddress.ip_address(address).is_loopback:
            log.info("Keys arrive unencrypted; give --tls-cert and --tls-key, unless a proxy in front does TLS")
    elif not ipaddress.ip_address(address).is_loopback:
        risk = f"whoever can reach {address} can use and read every session"
        if not settings.allow_anonymous:
            raise InvalidInput(f"without an API key, {risk}; set QLSTM_API_KEY, or accept that with --allow-anonymous")
        log.warning("There is no authentication: %s", risk)


def _allow_open_files(count: int) -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
        if 0 <= (allowed := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < count:
            log.warning("The system allows %d open files, too few for --max-connections; raise `ulimit -n`", allowed)


def _reuse_freed_memory() -> None:
    """glibc would give each large frame's buffers back to the system, and the next would fault them in page by page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 128 * MIB)
        mallopt(_M_TOP_PAD, 16 * MIB)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        message = f"cannot listen on {host} port {port}: {error}; choose another with --host or --port"
        raise QlstmError(message, code="cannot_listen") from None
    return listener


def _report_device(device: Device, *, chosen: bool) -> None:
    info = device.info
    if info.kind != "cpu":
        log.info("Running on %s (%s) with the %s kernels", info.name, info.platform, device.kernels)
        return
    lead = "Running" if chosen else "No GPU was found: running"
    log.info("%s on the CPU, %s (%s), with the %s kernels", lead, info.name, info.platform, device.kernels)
