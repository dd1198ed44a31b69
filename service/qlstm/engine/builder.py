"""Builds kernels in a child process first, so that a compiler that crashes or hangs cannot end this one.

The child leaves its work in the driver's cache, where this process then finds it. An empty file records each build that
went well, so a start with nothing new to build starts no child.
"""

import ctypes
import hashlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import platformdirs
import pyopencl as cl

from qlstm.engine.device import Device, largest_group
from qlstm.engine.discovery import DeviceInfo, list_devices
from qlstm.engine.local_memory import NVIDIA
from qlstm.engine.operation import BATCH_SHAPE, Variant
from qlstm.errors import DeviceError

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 300  # A child has hung if it finishes no kernel in a whole period of this length.

_COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import main; main()")
# The child writes only these to its standard output.
_OPENED, _PROGRESS, _DONE = b"o", b".", b"d"
_QUOTED_CHARACTERS = 600
_PR_SET_PDEATHSIG = 1


class BuildStopped(DeviceError):
    """The builder was stopped, which says nothing about the model."""


class Build(NamedTuple):
    """All that a child needs to build a kernel and launch it once. It needs no weights."""

    source: str
    name: str
    options: tuple[str, ...]
    inline: bool
    group_size: int
    buffer_sizes: list[int]

    @classmethod
    def of(cls, variant: Variant, inline: bool, buffers: Sequence[cl.Buffer]) -> "Build":
        options, sizes = variant.device.family.build_options, [each.size for each in buffers]
        return cls(variant.source, variant.files[-1], options, inline, variant.group_size, sizes)


class Builder:
    """Any thread may use it. Each call has a child of its own, so calls from several threads build side by side."""

    def __init__(self, device: Device) -> None:
        self._info = device.info
        self._records = platformdirs.user_cache_path("qlstm") / "built"
        self._safe: set[str] = set()  # It records good builds even if the cache folder cannot be written.
        self._lock = threading.Lock()
        self._children: set[subprocess.Popen[bytes]] = set()
        self._stopped = False

    def try_first(self, builds: Sequence[Build]) -> None:
        """Returns once this process can safely make these builds. Raises DeviceError if it cannot."""
        keyed = {self._key(build): build for build in builds}
        new = {key: build for key, build in keyed.items() if not self._is_safe(key)}
        if new and self._try_in_child(list(new.values())):
            self._safe.update(new)
            with suppress(OSError):
                self._records.mkdir(parents=True, exist_ok=True)
                for key in new:
                    (self._records / key).touch()

    def stop(self) -> None:
        """Ends the children. Calls that wait for one, or would need one later, raise BuildStopped."""
        with self._lock:
            self._stopped = True
            for child in self._children:
                child.kill()

    def _key(self, build: Build) -> str:
        handle = self._info.handle_for(build.inline)
        compiler = handle.platform.version, handle.driver_version, handle.version, handle.name
        return hashlib.sha256(repr((compiler, build.options, build.source)).encode()).hexdigest()

    def _is_safe(self, key: str) -> bool:
        return key in self._safe or os.path.exists(self._records / key)

    def _try_in_child(self, builds: list[Build]) -> bool:
        """Returns False if the child could not use the device, as where a GPU admits only one process."""
        request = pickle.dumps((os.getpid(), self._info.index, self._info.name, builds))
        with self._lock:
            if self._stopped:
                raise BuildStopped("the server is stopping")
            pipe, environment = subprocess.PIPE, {"OPENBLAS_NUM_THREADS": "1", **os.environ}
            # In a session of its own, it does not get the terminal's Ctrl-C.
            child = subprocess.Popen(
                _COMMAND, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
            )
            self._children.add(child)
        with child:
            try:
                progress, said = self._wait_for(child, request)
            finally:
                child.kill()
                with self._lock:
                    self._children.remove(child)
        if _DONE in progress:
            return True
        if self._stopped:
            raise BuildStopped("the server is stopping")
        words, status = " ".join(said.decode(errors="replace").split()), child.returncode
        if status > 0 and _OPENED not in progress:
            message = "No child process can use %s, so kernels are built in this one, which a compiler's crash ends: %s"
            log.warning(message, self._info.name, words[-_QUOTED_CHARACTERS:])
            return False
        ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
        quote = f": {words[:_QUOTED_CHARACTERS]}" if words else ""
        raise DeviceError(f"the compiler of {self._info.name} {ending} on this model's kernels{quote}")

    def _wait_for(self, child: subprocess.Popen[bytes], request: bytes | None) -> tuple[bytes, bytes]:
        progress = None
        while True:
            try:
                return child.communicate(request, PATIENCE_SECONDS)
            except subprocess.TimeoutExpired as waited:
                if waited.output == progress:
                    raise DeviceError(
                        f"the compiler of {self._info.name} hung: "
                        f"it finished none of this model's kernels in {PATIENCE_SECONDS} s"
                    ) from None
                request, progress = None, waited.output


def compiler_threads(info: DeviceInfo) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(16, info.compute_units))


def launch_empty(queue: cl.CommandQueue, kernel: cl.Kernel, group_size: int, buffers: Sequence[cl.Buffer]) -> None:
    """Runs one group on a batch with no sessions, which stores nothing."""
    kernel.set_args(BATCH_SHAPE.pack(0, 1, 0, 0, 0, 0, 0, 0), *buffers)
    cl.enqueue_nd_range_kernel(queue, kernel, (group_size, 1), (group_size, 1)).wait()


def main() -> None:
    """The child process runs this."""
    # The signal comes when the thread that started the child ends, and that thread waits for the child.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent, index, name, builds = pickle.load(sys.stdin.buffer)
    if sys.platform == "linux" and os.getppid() != parent:
        return
    report = os.dup(1)
    os.dup2(2, 1)  # What drivers print must go to standard error.
    try:
        info = next((each for each in list_devices() if (each.index, each.name) == (index, name)), None)
        if info is None:
            sys.exit("the child found no such device")
        context = info.new_context()
        os.write(report, _OPENED)

        def compiled(build: Build) -> cl.Kernel:
            program = cl.Program(context, build.source).build(list(build.options), [info.handle_for(build.inline)])
            os.write(report, _PROGRESS)
            return cl.Kernel(program, build.name)

        with compiler_threads(info) as threads:
            kernels = list(threads.map(compiled, builds))
        # NVIDIA's driver has finished compiling, and a launch would take the GPU away from the server.
        if info.platform != NVIDIA:
            for build, kernel in zip(builds, kernels, strict=True):
                _launch_on_zeros(cl.CommandQueue(context, info.handle_for(build.inline)), kernel, build)
                os.write(report, _PROGRESS)
    except cl.Error as error:
        sys.exit(str(error))
    os.write(report, _DONE)


def _launch_on_zeros(queue: cl.CommandQueue, kernel: cl.Kernel, build: Build) -> None:
    if build.group_size <= largest_group(kernel, queue.device):  # If not, the parent builds it for smaller groups.
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffers = [cl.Buffer(queue.context, flags, hostbuf=np.zeros(size, np.uint8)) for size in build.buffer_sizes]
        launch_empty(queue, kernel, build.group_size, buffers)
