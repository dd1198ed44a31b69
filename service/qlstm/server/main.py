"""The engine process: binds the port, loads the device and the models, starts the workers, and leads the stop."""

import asyncio
import ipaddress
import logging
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial

import uvicorn

from qlstm.api import stopping
from qlstm.api.stopping import Phase
from qlstm.api.transport.peers import SPARE_CONNECTIONS
from qlstm.api.web_server import BACKLOG
from qlstm.engine import Device, open_device
from qlstm.engine.cores import usable_cores
from qlstm.errors import DeviceError, InvalidInput, QlstmError
from qlstm.model import Bundle
from qlstm.server import process
from qlstm.server.link import Links
from qlstm.server.reloading import reloaded
from qlstm.server.settings import Settings
from qlstm.server.signals import Signals
from qlstm.server.store_process import StoreProcess
from qlstm.server.workers.only import OnlyWorker
from qlstm.server.workers.supervisor import WorkerPool, default_workers
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.catalog.watcher import FolderWatcher
from qlstm.sessions.service import Sessions
from qlstm.sessions.store import Store, open_store
from qlstm.sessions.store.interface import LARGE_BUNDLE_BYTES

log = logging.getLogger(__name__)

FAULT_SECONDS = 3  # From a device fault to the exit, so that probes and clients learn the cause
_POLL_SECONDS = 0.02
_BUSY_BYTES = 64 << 20  # A busy engine uses this much of the heap for arrays that come and go.
_OTHER_FILES = 128  # File descriptors that the server needs beside its connections
_Workers = OnlyWorker | WorkerPool


def serve(settings: Settings) -> None:
    """Serves until SIGINT or SIGTERM. It raises DeviceError after a fault, and Unsaved if answered steps are lost."""
    limits, signals = settings.limits, Signals(settings)
    process.share_one_heap()
    if (settings.workers or 1) > 1 and sys.platform != "linux":
        raise InvalidInput("several workers need Linux; leave --workers out")
    # The port is bound first, so that one in use is reported before the slow build of the kernels.
    with signals.holding_hangups(), _bind(settings.host, settings.port) as listener:
        _check_exposure(listener, settings)
        process.allow_open_files(limits.max_connections + SPARE_CONNECTIONS + _OTHER_FILES)
        device = open_device(settings.device, settings.kernels)
        settings = replace(settings, workers=settings.workers or default_workers(device.info.kind, usable_cores()))
        with _open_store(settings) as store, closing(Catalog(device, limits)) as catalog:
            log.info("Keeping sessions in %s", store.location)
            _report_device(catalog.device, chosen=settings.device is not None)
            watcher = FolderWatcher(catalog, settings.folder, partial(_save_if_large, settings, store))
            if not catalog.current:
                advice = "`qlstm convert` makes bundles, and --demo pulls one"
                log.warning("No model to serve in %s, so the server is not ready; %s", settings.folder, advice)
            elif catalog.broken:
                log.warning("Not ready until the broken bundles are mended or removed")
            sessions = Sessions(catalog, limits, store, settings.access.owners)
            with watcher.watching():
                _run_until_stopped(sessions, settings, listener, signals)
    log.info("Stopped")


def _open_store(settings: Settings) -> Store:
    bounds = {"max_answer_bytes": settings.limits.max_answer_bytes, "max_expired": settings.limits.max_sessions}
    opener = partial(open_store, settings.state, folder=settings.folder, **bounds)
    return opener() if settings.workers == 1 else StoreProcess(opener, settings.log_format, settings.log_level)


def _save_if_large(settings: Settings, store: Store, bundle: Bundle) -> None:
    """Otherwise its first session saves it, and all other commits wait for seconds."""
    if len(bundle.data) <= LARGE_BUNDLE_BYTES:
        return
    with suppress(QlstmError):  # The first session tries again, and reports the failure.
        if not store.has_bundle(bundle.version):
            # The store's process takes one call at a time, so Redis gets the parts over a connection of their own.
            with open_store(settings.state) if store.shared else nullcontext(store) as target:
                target.put_bundle(bundle.version, bundle.data)


def _run_until_stopped(sessions: Sessions, settings: Settings, listener: socket.socket, signals: Signals) -> None:
    """The event loop gets a thread of its own. It can hang in the device's driver, and this one must take signals."""
    begun = threading.Event()

    def run() -> None:
        with asyncio.Runner(loop_factory=uvicorn.Config("", log_config=None).get_loop_factory()) as runner:
            runner.run(_serve(sessions, settings, listener, signals, begun))

    with signals.catching_stops(sessions), ThreadPoolExecutor(1, "qlstm-loop") as thread:
        signals.follow(serving := thread.submit(run), begun)
        serving.result()
    signals.clock.saved = True


async def _serve(
    sessions: Sessions, settings: Settings, listener: socket.socket, signals: Signals, begun: threading.Event
) -> None:
    async with sessions:
        begun.set()
        workers = await _start_workers(sessions, settings, listener)
        followers = [
            asyncio.create_task(_follow_reloads(signals, workers, settings)),
            asyncio.create_task(_follow_stop(signals, workers, sessions)),
        ]
        while signals.phase < Phase.FINISHING and _fault(sessions) is None:
            await asyncio.sleep(_POLL_SECONDS)
        exit_at = time.monotonic() + FAULT_SECONDS
        while signals.phase is Phase.SERVING and time.monotonic() < exit_at:
            await asyncio.sleep(_POLL_SECONDS)
        signals.finish()
        await workers.wait_stopped()
        for follower in followers:
            follower.cancel()
        sessions.catalog.builder.stop()  # The save must not wait for the build of a stored version.
    if (fault := _fault(sessions)) is not None:
        raise fault
    if (
        cause := sessions.checkpoints.loss or (workers.unsaved if isinstance(workers, WorkerPool) else None)
    ) is not None:
        raise stopping.Unsaved(f"some answered steps of streams could not be saved: {cause}")


async def _follow_reloads(signals: Signals, workers: _Workers, settings: Settings) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if signals.wants_reload.is_set():
            signals.wants_reload.clear()
            settings = await asyncio.to_thread(reloaded, settings)
            await workers.reload(settings)
            log.info("Reload finished; the owners of keys are %s", ", ".join(settings.access.owners) or "none")


async def _follow_stop(signals: Signals, workers: _Workers, sessions: Sessions) -> None:
    phase = Phase.SERVING
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if signals.phase is not phase:
            workers.enter(phase := signals.phase)
            calls = len(sessions.calls.live)
            if phase is Phase.DRAINING:
                log.info("Stopping: no longer ready, with %d calls open; a second signal stops at once", calls)
            elif phase is Phase.FINISHING:
                log.info("Stopping: closing %d calls, and finishing accepted work", calls)
            else:
                log.info("Stopping at once: dropping unfinished work, and saving the sessions")


async def _start_workers(sessions: Sessions, settings: Settings, listener: socket.socket) -> _Workers:
    count, links = settings.workers or 1, Links(sessions)
    workers: _Workers
    if count == 1:
        workers = OnlyWorker(links, settings)
        sessions.metrics.workers.set(1)
        process.tune_memory()
        await workers.start([listener])
    else:
        log.info("Starting %d workers", count)
        workers = WorkerPool(links, settings, listener, count)
        process.tune_memory(_BUSY_BYTES)
        listener.listen(BACKLOG)
        await workers.start()
    scheme, (address, port) = "https" if settings.tls else "http", listener.getsockname()[:2]
    log.info("Listening on %s://%s:%d", scheme, f"[{address}]" if ":" in address else address, port)
    return workers


def _fault(sessions: Sessions) -> QlstmError | None:
    """Returns the fault, if there is one, from which only a restart recovers."""
    if isinstance(sessions.queue.refusal, DeviceError):
        return sessions.queue.refusal
    return sessions.store.loss if isinstance(sessions.store, StoreProcess) else None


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
