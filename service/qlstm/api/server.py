"""The engine process: binds the port, loads the device and the models, starts the workers, and leads the stop."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import uvicorn

from qlstm.api import process, stopping
from qlstm.api.service import Service
from qlstm.api.settings import Settings
from qlstm.api.transport.peers import SPARE_CONNECTIONS
from qlstm.api.web_server import BACKLOG, WebServer
from qlstm.api.workers.count import default_workers, usable_cores
from qlstm.api.workers.metrics import WorkerMetrics
from qlstm.api.workers.pool import WorkerPool
from qlstm.engine import Device, open_device
from qlstm.errors import DeviceError, InvalidInput, QlstmError
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.catalog.watcher import FolderWatcher
from qlstm.sessions.durability.store import open_store
from qlstm.sessions.service import LocalSessions

log = logging.getLogger(__name__)

FAULT_SECONDS = 3  # From a device fault to the exit, so that probes and clients learn the cause
_WATCH_SECONDS = 0.1
_OTHER_FILES = 128  # Open beside the connections


def serve(settings: Settings) -> None:
    """Serves until SIGINT or SIGTERM. It raises DeviceError after a fault, and Unsaved if answered steps are lost."""
    limits = settings.limits
    if (settings.workers or 1) > 1 and sys.platform != "linux":
        raise InvalidInput("several workers need Linux; leave --workers out")
    # Bound first: a port in use should not cost the seconds that building kernels takes.
    with _bind(settings.host, settings.port) as listener:
        _check_exposure(listener, settings)
        process.allow_open_files(limits.max_connections + SPARE_CONNECTIONS + _OTHER_FILES)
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
            sessions = LocalSessions(catalog, limits, store, settings.access.owners)
            loop_factory = uvicorn.Config("", log_config=None).get_loop_factory()
            with watcher.watching(), asyncio.Runner(loop_factory=loop_factory) as runner:
                runner.run(_serve_until_stopped(sessions, settings, listener))
    log.info("Stopped")


async def _serve_until_stopped(sessions: LocalSessions, settings: Settings, listener: socket.socket) -> None:
    loop, clock, told_to_stop = asyncio.get_running_loop(), stopping.StopClock(), asyncio.Event()

    def start_clock(delay: int) -> None:
        sessions.stop_deadline = sessions.stop_deadline or clock.start(delay)

    def on_signal() -> None:
        start_clock(settings.drain_delay)  # Here, since the loop may be what hangs
        loop.call_soon_threadsafe(told_to_stop.set)

    with _stop_signals(on_signal):
        async with sessions:
            workers = await _start_workers(sessions, settings, listener)
            while not told_to_stop.is_set() and _fault(sessions) is None:
                await _wait(told_to_stop, _WATCH_SECONDS)
            await _wait(told_to_stop, FAULT_SECONDS)
            delay = 0 if _fault(sessions) else settings.drain_delay
            start_clock(delay)
            workers.begin_stop(delay)
            log.info("Stopping: no longer ready, and finishing accepted work")
            await workers.wait_stopped()
    if (fault := _fault(sessions)) is not None:
        raise fault
    if (cause := sessions.unsaved or (workers.unsaved if isinstance(workers, WorkerPool) else None)) is not None:
        raise stopping.Unsaved(f"some answered steps of streams could not be saved: {cause}")
    clock.saved = True


async def _start_workers(
    sessions: LocalSessions, settings: Settings, listener: socket.socket
) -> WebServer | WorkerPool:
    count = settings.workers or default_workers(sessions.catalog.device.info.kind, usable_cores())
    workers: WebServer | WorkerPool
    if count == 1:
        service = Service(sessions, settings.access, settings.tls.context if settings.tls else None)
        WorkerMetrics(service.registry).running.set(1)
        workers = WebServer(service)
        process.tune_memory()
        await workers.start([listener])
    else:
        log.info("Starting %d workers", count)
        workers = WorkerPool(sessions, settings, listener, count)
        process.tune_memory()
        listener.listen(BACKLOG)
        await workers.start()
    scheme, (address, port) = "https" if settings.tls else "http", listener.getsockname()[:2]
    log.info("Listening on %s://%s:%d", scheme, f"[{address}]" if ":" in address else address, port)
    return workers


@contextmanager
def _stop_signals(handle: Callable[[], None]) -> Iterator[None]:
    """A second signal changes nothing, so the sessions are always saved."""
    before = {number: signal.signal(number, lambda *_: handle()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)


def _fault(sessions: LocalSessions) -> DeviceError | None:
    return sessions.refusal if isinstance(sessions.refusal, DeviceError) else None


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
