"""A process for work that would hold the GIL for too long."""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import TypeVar

from qlstm.sessions.errors import Unavailable

T = TypeVar("T")


class HelperProcess:
    """Runs one call at a time. The process starts at the first call, and again after it has died."""

    def __init__(self) -> None:
        self._process: ProcessPoolExecutor | None = None
        self._helpers: set[BaseProcess] = set()

    def close(self) -> None:
        for helper in self._helpers:
            helper.kill()
        if self._process is not None:
            self._process.shutdown(wait=False, cancel_futures=True)

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        if self._process is None:
            others = set(multiprocessing.active_children())
            # The process is spawned, since a fork would copy the OpenCL driver's threads and locks.
            self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_helper)
            self._process.submit(int)  # The first call starts the process.
            self._helpers = set(multiprocessing.active_children()) - others
        process = self._process
        try:
            return await asyncio.get_running_loop().run_in_executor(process, function, *arguments)
        except BrokenProcessPool:
            if self._process is process:
                self._process = None
            raise Unavailable("the process that handles large bodies ended, perhaps out of memory; try again") from None


def _start_helper() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # A stop is for the server, which then ends the helper.
        signal.signal(number, signal.SIG_IGN)
    logging.disable()  # The server logs what the helper raises, and a library's own lines would not be JSON.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
