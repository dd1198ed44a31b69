"""What each process of a server asks of the system and of Python's memory management."""

import ctypes
import gc
import logging
import os
import platform
import signal
import sys
from contextlib import suppress

log = logging.getLogger(__name__)

_MIB = 1 << 20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8  # glibc's malloc.h
_PR_SET_PDEATHSIG = _MFD_CLOEXEC = 1
GC_OBJECTS = 50_000  # More than waiting requests hold, so that most end before a collection has to walk them


def tune_memory() -> None:
    """Call it when all is loaded."""
    gc.collect()
    gc.freeze()  # Or each full collection would stall all requests while it walks every imported module.
    gc.set_threshold(GC_OBJECTS)
    # glibc would give each large frame's buffers back to the system, and the next would fault them in page by page.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 128 * _MIB)
        mallopt(_M_TOP_PAD, 16 * _MIB)


def share_one_heap() -> None:
    """Call it before any thread starts. A thread's own heap gives memory back, whatever `tune_memory` says."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def follow_parent() -> None:
    """For the processes that the engine process starts."""
    # Ctrl-C and service managers signal every process of the server, and the engine process leads the stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Even one that hangs ends with its parent. One whose parent has ended already finds its channel closed.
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
    """Their arrays are small, and a pool of BLAS threads for each core would only take memory."""
    return {"OPENBLAS_NUM_THREADS": "1", **os.environ}


def ending(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


def allow_open_files(count: int) -> None:
    """Workers inherit the limit."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
        if 0 <= (allowed := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < count:
            log.warning("The system allows %d open files, too few for --max-connections; raise `ulimit -n`", allowed)
