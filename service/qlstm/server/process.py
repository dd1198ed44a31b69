"""What each process of a server sets up and asks of the system: its log, its memory and its files."""

import ctypes
import gc
import json
import logging
import os
import platform
import signal
import sys
import threading
from contextlib import suppress
from types import TracebackType

from pythonjsonlogger.core import RESERVED_ATTRS
from pythonjsonlogger.json import JsonFormatter

from qlstm.api import request_log

log = logging.getLogger(__name__)

_MIB = 1 << 20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8  # glibc's malloc.h
_PR_SET_PDEATHSIG = _MFD_CLOEXEC = 1
GC_OBJECTS = 50_000  # Waiting requests hold fewer objects, so most end before a collection has to visit them.


def tune_memory(touched_bytes: int = 0) -> None:
    """Tunes the garbage collector and malloc. Call it once everything is loaded.

    It also touches so much of the heap, or page faults would make the first busy second late.
    """
    gc.collect()
    gc.freeze()  # Or each full collection would stall all requests while it walks every imported module.
    gc.set_threshold(GC_OBJECTS)
    # glibc would give each large frame's buffers back to the system, and the next would fault them in page by page.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 128 * _MIB)
        mallopt(_M_TOP_PAD, 16 * _MIB)
        [b"1" * _MIB for _ in range(touched_bytes // _MIB)]


def share_one_heap() -> None:
    """Call it before any thread starts. glibc's heaps for other threads ignore the settings of `tune_memory`."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def follow_parent() -> None:
    """Makes a child of the engine process ignore stop signals, and die with its parent."""
    # Ctrl-C and service managers signal every process of the server, and the engine process leads the stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # This also ends a child that hangs. If the parent has died already, the child finds its channel closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def memory_file(size: int) -> int:
    """The descriptor of a file without a name. It does not count against /dev/shm, and goes with its last user."""
    # Some builds of Python lack os.memfd_create, though the system has it.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"qlstm", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, size)
    return descriptor


def child_environment() -> dict[str, str]:
    """Gives a child process one BLAS thread. Its arrays are small, so more threads would only take memory."""
    return {"OPENBLAS_NUM_THREADS": "1", **os.environ}


def ending(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


def allow_open_files(count: int) -> None:
    """Raises the limit on open files to `count`, if the system allows it. Workers inherit the limit."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
        if 0 <= (allowed := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < count:
            log.warning("The system allows %d open files, too few for --max-connections; raise `ulimit -n`", allowed)


class _TextFormatter(logging.Formatter):
    """Adds the fields of lines about requests. They are quoted, so a client's text cannot pass for a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = vars(record).items() if record.name == request_log.log.name else ()
        quoted = (f" {name}={json.dumps(value)}" for name, value in fields if name not in RESERVED_ATTRS)
        return super().formatMessage(record) + "".join(quoted)


def start_logging(form: str, level: str) -> None:
    """`form` is json, text, or auto, which takes text on a terminal."""
    handler = logging.StreamHandler()
    if form == "text" or (form == "auto" and sys.stderr.isatty()):
        handler.setFormatter(_TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    else:
        names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
        handler.setFormatter(JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("qlstm").setLevel(level.upper())
    handler.setLevel(level.upper())  # This holds for libraries too, which otherwise log from warnings up.
    # Python would print these in plain text, between the log's lines.
    sys.excepthook = _log_uncaught
    sys.unraisablehook = lambda met: _log_uncaught(met.exc_type, met.exc_value, None)
    threading.excepthook = lambda met: _log_uncaught(met.exc_type, met.exc_value, None)
    # multiprocessing's resource tracker inherits this filter. Without it, it would warn after a quick exit.
    sys.warnoptions.append("ignore:resource_tracker")


def _log_uncaught(kind: type[BaseException], error: BaseException | None, traceback: TracebackType | None) -> None:
    log.error("Nothing handled a %s", kind.__name__, exc_info=error)
