"""The engine's end of one child process that builds kernels."""

import os
import pickle
import selectors
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from qlstm.engine.discovery import DeviceInfo
from qlstm.engine.local_memory import NVIDIA
from qlstm.engine.operation import EMPTY_BATCH
from qlstm.errors import DeviceError

PATIENCE_SECONDS = 300  # A child has hung if one kernel takes it this long.

_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("builder_child.py")))
_QUOTED_CHARACTERS = 600


class Build(NamedTuple):
    """All that a child needs to build a kernel and launch it once. It needs no weights."""

    source: str
    name: str
    options: tuple[str, ...]
    inline: bool
    group_size: int
    buffer_sizes: list[int]


class NoDevice(DeviceError):
    """The child could not use the device, as where a GPU admits only one process or has no memory left."""


class Compiler:
    """The thread that makes it must outlive it. After an error it can only be closed."""

    def __init__(self, info: DeviceInfo, niceness: int) -> None:
        self._info, self._niceness, self._opened = info, niceness, False
        # With PoCL's threads pinned, all children would compile on the same core.
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ, "POCL_AFFINITY": "0"}
        if has_src_build_cache(info.handle):
            environment["PYOPENCL_NO_CACHE"] = "1"  # The children would only queue for its database.
        pipe = subprocess.PIPE
        # In a process group of its own, it does not get the terminal's Ctrl-C.
        self._child = subprocess.Popen(
            _COMMAND, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, process_group=0
        )

    def build(self, build: Build) -> float:
        """Returns the seconds that it took. Raises DeviceError if the compiler fails, crashes or hangs."""
        info = self._info
        if not self._opened:
            self._ask(
                (os.getpid(), self._niceness, [_place(each) for each in (info.handle, info.inline_handle) if each])
            )
            self._opened = True
        # PoCL finishes compiling at the first launch. NVIDIA's driver does not, and the server needs the GPU.
        launch = None if info.platform == NVIDIA else (build.group_size, EMPTY_BATCH, build.buffer_sizes)
        return float(self._ask((build.source, build.name, build.options, build.inline, launch)))

    def kill(self) -> None:
        """Any thread may call it."""
        self._child.kill()

    def close(self) -> None:
        with self._child:
            self._child.kill()

    def _ask(self, request: object) -> bytes:
        child, unsent, said = self._child, pickle.dumps(request), b""
        assert child.stdin and child.stdout and child.stderr
        deadline = time.monotonic() + PATIENCE_SECONDS
        with suppress(BrokenPipeError):  # Its last words say why.
            while unsent:
                unsent = unsent[child.stdin.write(unsent) :]
        with selectors.DefaultSelector() as pipes:
            for pipe in (child.stdout, child.stderr):
                pipes.register(pipe, selectors.EVENT_READ)
            while pipes.get_map():
                if not (ready := pipes.select(deadline - time.monotonic())):
                    raise DeviceError(
                        f"the compiler of {self._info.name} hung: "
                        f"it did not finish one of this model's kernels in {PATIENCE_SECONDS} s"
                    )
                for key, _ in ready:
                    if not (data := os.read(key.fd, 1 << 16)):
                        pipes.unregister(key.fileobj)
                    elif key.fileobj is child.stdout:
                        return data
                    else:
                        said += data
        words, status = " ".join(said.decode(errors="replace").split()), child.wait()
        if status > 0 and not self._opened:
            raise NoDevice(words[-_QUOTED_CHARACTERS:])
        ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
        quote = f": {words[:_QUOTED_CHARACTERS]}" if words else ""
        raise DeviceError(f"the compiler of {self._info.name} {ending} on this model's kernels{quote}")


def _place(handle: cl.Device) -> tuple[str, int, str]:
    """How a child finds the same device."""
    return handle.platform.name, handle.platform.get_devices().index(handle), handle.name
