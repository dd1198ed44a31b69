"""Starts a server: the socket, the device, the models, then uvicorn."""

import ctypes
import gc
import ipaddress
import logging
import platform
import socket
from contextlib import closing, suppress
from pathlib import Path

import uvicorn

from qlstm.api.app import create_app
from qlstm.api.shortcuts import RepeatProtocol
from qlstm.engine import Device, open_device
from qlstm.errors import QlstmError
from qlstm.sessions.catalog import Catalog
from qlstm.sessions.limits import MIB, Limits
from qlstm.sessions.service import Sessions

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # Longer than most clients and proxies keep a connection, so that they close it first
DRAIN_SECONDS = 30
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # glibc's malloc.h
GC_OBJECTS = 50_000  # More than waiting requests hold, so that most end before a collection has to walk them


def serve(folder: Path, *, host: str, port: int, device: str | None, kernels: str | None, limits: Limits) -> None:
    """Serves the bundles in `folder` until SIGINT or SIGTERM."""
    # Bound first: a port in use should not cost the seconds that building kernels takes.
    with _bind(host, port) as listener, closing(Catalog(open_device(device, kernels), limits)) as catalog:
        _report_device(catalog.device, chosen=device is not None)
        catalog.load_folder(folder)
        if not catalog.current:
            log.warning("No model to serve in %s; `qlstm convert` makes bundles, and --demo pulls one", folder)
        config = uvicorn.Config(
            create_app(Sessions(catalog, limits)),
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            lifespan="on",
            http=RepeatProtocol,
            ws="websockets-sansio",
            ws_max_size=limits.max_body_bytes,
            ws_per_message_deflate=False,  # It would cost many times what the steps do.
            ws_ping_timeout=None,  # A client that is held back cannot get its pong through.
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        gc.freeze()  # Or each full collection would stall all requests while it walks every imported module.
        gc.set_threshold(GC_OBJECTS)
        _reuse_freed_memory()
        listener.listen(config.backlog)
        _report_address(listener)
        with suppress(KeyboardInterrupt):  # uvicorn raises it again after a clean shutdown.
            uvicorn.Server(config).run([listener])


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


def _report_address(listener: socket.socket) -> None:
    address, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(address).is_loopback:
        log.warning("There is no authentication: whoever can reach %s can use and read every session", address)
    log.info("Listening on http://%s:%d", f"[{address}]" if ":" in address else address, port)
