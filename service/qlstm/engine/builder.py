"""Builds kernels in child processes first, side by side, so that a compiler that crashes or hangs cannot end this one.

Drivers compile one program at a time in a process, so threads would gain nothing. A child leaves its work in the
driver's cache, where this process then finds it. A small file records each build that went well, so a start with
nothing new to build starts no child.
"""

import hashlib
import logging
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import platformdirs

from qlstm.engine.compiler import Build, Compiler, NoDevice
from qlstm.engine.cores import usable_cores
from qlstm.engine.device import Device
from qlstm.errors import DeviceError

log = logging.getLogger(__name__)

_MOST_CHILDREN = 8  # Each has a context on the device, which takes some hundred MB of a GPU's memory.
_BACKGROUND_NICENESS = 10


class BuildStopped(DeviceError):
    """The builder was stopped, which says nothing about the model."""


class Order:
    """The builds that one caller waits for. Iterating gives each one's index and error, as it ends."""

    def __init__(self, count: int) -> None:
        self._count, self.cancelled = count, False
        self.ended: SimpleQueue[tuple[int, DeviceError | None]] = SimpleQueue()

    def __iter__(self) -> Iterator[tuple[int, DeviceError | None]]:
        for _ in range(self._count):
            result = self.ended.get()
            if self.cancelled:
                return
            yield result

    def cancel(self) -> None:
        """Ends the iteration, and drops the builds that have not begun and that no other order wants."""
        self.cancelled = True
        self.ended.put((0, None))


@dataclass(eq=False)
class _Job:
    key: str
    build: Build
    rank: float  # The lowest is built first.
    waiting: list[tuple[Order, int]] = field(default_factory=list)
    begun: bool = False


@dataclass(eq=False)
class _Pool:
    """Jobs of one priority. Each of its threads has a child, and both end when no job is left for them."""

    most_threads: int
    niceness: int
    jobs: dict[str, _Job] = field(default_factory=dict)
    threads: set[threading.Thread] = field(default_factory=set)
    holds: int = 0  # No job begins while this is above zero.


class Builder:
    """Any thread may use it. All models share its children, and equal sources are built once."""

    def __init__(self, device: Device) -> None:
        self._info = device.info
        self._records = platformdirs.user_cache_path("qlstm") / "built"
        self._safe: set[str] = set()  # It records good builds even if the cache folder cannot be written.
        self._lock = threading.Lock()
        cores = math.ceil(usable_cores())
        self.side_by_side = min(cores, _MOST_CHILDREN)
        self._urgent = _Pool(self.side_by_side, 0)
        # A low priority does not protect the server from a container's CPU limit, so half of the cores stay free.
        self._background = _Pool(min(max(cores // 2, 1), _MOST_CHILDREN), _BACKGROUND_NICENESS)
        self._compilers: set[Compiler] = set()
        self._stopped = False

    def knows(self, build: Build) -> bool:
        """Whether it went well before, so that this process can make it at once."""
        return self._is_safe(self._key(build))

    def order(self, builds: Sequence[Build], ranks: Sequence[float], *, urgent: bool) -> Order:
        """This process can safely make each build that ends without an error. Lower ranks are built first."""
        order, pool = Order(len(builds)), self._urgent if urgent else self._background
        keys = [self._key(build) for build in builds]
        with self._lock:
            for index, (key, build, rank) in enumerate(zip(keys, builds, ranks, strict=True)):
                if self._is_safe(key):
                    order.ended.put((index, None))
                elif self._stopped:
                    order.ended.put((index, BuildStopped("the server is stopping")))
                else:
                    pool.jobs.setdefault(key, _Job(key, build, rank)).waiting.append((order, index))
            self._start_threads(pool)
        return order

    @contextmanager
    def holding_background(self) -> Iterator[None]:
        """Leaves the cores to the models that cannot serve yet."""
        with self._lock:
            self._background.holds += 1
        try:
            yield
        finally:
            with self._lock:
                self._background.holds -= 1
                self._start_threads(self._background)

    def stop(self) -> None:
        """Ends the children. Builds that wait for one, or would need one later, end with BuildStopped."""
        with self._lock:
            self._stopped = True
            for compiler in self._compilers:
                compiler.kill()
            for pool in (self._urgent, self._background):
                for job in list(pool.jobs.values()):
                    self._end(pool, job, BuildStopped("the server is stopping"))

    def _key(self, build: Build) -> str:
        handle = self._info.handle_for(build.inline)
        compiler = handle.platform.version, handle.driver_version, handle.version, handle.name
        return hashlib.sha256(repr((compiler, build.options, build.source)).encode()).hexdigest()

    def _is_safe(self, key: str) -> bool:
        return key in self._safe or os.path.exists(self._records / key)

    def _start_threads(self, pool: _Pool) -> None:
        while not pool.holds and len(pool.threads) < min(pool.most_threads, len(pool.jobs)):
            thread = threading.Thread(target=self._work, args=(pool,), name="qlstm-compiler", daemon=True)
            thread.start()
            pool.threads.add(thread)

    def _work(self, pool: _Pool) -> None:
        compiler: Compiler | None = None
        while job := self._take(pool):
            try:
                compiler = compiler or self._new_compiler(pool)
                self._record(job, compiler.build(job.build))
                error = None
            except Exception as failure:  # Whatever went wrong, those who wait must hear of it.
                self._close(compiler)
                compiler, error = None, failure if isinstance(failure, DeviceError) else DeviceError(repr(failure))
            with self._lock:
                if isinstance(error, NoDevice):
                    return self._do_without_child(pool, job, error)
                self._end(pool, job, error)
        self._close(compiler)

    def _take(self, pool: _Pool) -> _Job | None:
        """The next job for this thread. If there is none, the thread leaves the pool."""
        with self._lock:
            while not pool.holds and (free := [job for job in pool.jobs.values() if not job.begun]):
                job = min(free, key=lambda job: job.rank)
                if job.key in self._safe or all(order.cancelled for order, _ in job.waiting):
                    self._end(pool, job, None)
                else:
                    job.begun = True
                    return job
            pool.threads.remove(threading.current_thread())
            return None

    def _end(self, pool: _Pool, job: _Job, error: DeviceError | None) -> None:
        if pool.jobs.pop(job.key, None):
            for order, index in job.waiting:
                order.ended.put((index, error))

    def _do_without_child(self, pool: _Pool, job: _Job, cause: NoDevice) -> None:
        """Leaves the job to the pool's other threads. The last thread leaves all jobs to this process."""
        job.begun = False
        pool.threads.remove(threading.current_thread())
        if not pool.threads:
            message = "No child process can use %s, so kernels are built in this one, which a compiler's crash ends: %s"
            log.warning(message, self._info.name, cause)
            for each in list(pool.jobs.values()):
                self._end(pool, each, None)

    def _new_compiler(self, pool: _Pool) -> Compiler:
        try:
            compiler = Compiler(self._info, pool.niceness)
        except OSError as error:
            raise NoDevice(str(error)) from error
        with self._lock:
            self._compilers.add(compiler)
            if self._stopped:
                compiler.kill()
        return compiler

    def _close(self, compiler: Compiler | None) -> None:
        if compiler:
            with self._lock:
                self._compilers.remove(compiler)
            compiler.close()

    def _record(self, job: _Job, seconds: float) -> None:
        self._safe.add(job.key)
        with suppress(OSError):
            self._records.mkdir(parents=True, exist_ok=True)
            (self._records / job.key).write_text(f"{seconds} s for {job.build.name}, {len(job.build.source)} bytes\n")
