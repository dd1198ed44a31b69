"""What signals do to the engine process. Its main thread takes them, since the event loop can hang in a driver."""

import math
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from qlstm.api import stopping
from qlstm.api.stopping import Phase
from qlstm.server.settings import Settings
from qlstm.sessions.service import Sessions

_HANGUP = () if sys.platform == "win32" else (signal.SIGHUP,)
_WATCH_SECONDS, _DRAIN_POLL_SECONDS = 0.5, 0.02
_ECHO_SECONDS = 0.25  # A wrapper such as `timeout` delivers one signal twice, which is no request to hurry.


class Signals:
    """The event loop follows `phase` and `wants_reload`."""

    def __init__(self, settings: Settings) -> None:
        self.phase, self.wants_reload, self.clock = Phase.SERVING, threading.Event(), stopping.StopClock()
        self._settings, self._has_terminal = settings, os.isatty(2)
        self._received: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # A handler may safely add to this kind.
        self._told_at = self._calls_until = math.inf
        self._sessions: Sessions | None = None

    @contextmanager
    def holding_hangups(self) -> Iterator[None]:
        """Keeps SIGHUP for `follow`. Threads and child processes inherit the block, so it can end none of them."""
        with self._catching(*_HANGUP):
            _block_hangups(True)
            try:
                yield
            finally:
                _block_hangups(False)

    @contextmanager
    def catching_stops(self, sessions: Sessions) -> Iterator[None]:
        """Takes SIGHUP back too. PoCL's LLVM has caught it since, and its handler would make SIGTERM kill again."""
        self._sessions = sessions
        with self._catching(signal.SIGINT, signal.SIGTERM, *_HANGUP):
            yield

    def follow(self, serving: Future[None], begun: threading.Event) -> None:
        """Acts on signals until `serving` is done. `begun` is set once there may be calls.

        This thread must start no process from here on.
        """
        _block_hangups(False)
        serving.add_done_callback(lambda _: self._received.put(None))
        while not serving.done():
            # The wait is short even without a stop, since the system may give a signal to any thread.
            seconds = _DRAIN_POLL_SECONDS if self.phase is Phase.DRAINING else _WATCH_SECONDS
            with suppress(queue.Empty):
                if (number := self._received.get(timeout=seconds)) is not None:
                    self._take(number)
            if self.phase is Phase.DRAINING and not (begun.is_set() and self._must_drain()):
                self.finish()

    def finish(self) -> None:
        """The event loop also calls it, after a fault."""
        if self.phase < Phase.FINISHING:
            self._enter(Phase.FINISHING, stopping.FINISH_SECONDS)

    def _take(self, number: int) -> None:
        now = time.monotonic()
        is_echo = 0 <= now - self._told_at < _ECHO_SECONDS
        # A terminal that closes sends SIGHUP too, and a server that outlived it would hold its port unseen.
        has_lost_terminal = self._has_terminal and not os.isatty(2)
        if number in _HANGUP and not has_lost_terminal:
            self.wants_reload.set()
        elif self.phase is Phase.SERVING:
            self._told_at, self.phase = now, Phase.DRAINING
            # Somebody who presses Ctrl-C does not want to wait for calls.
            grace = self._settings.call_grace if number == signal.SIGTERM else 0
            self._calls_until = now + self._settings.drain_delay + grace
        elif self.phase < Phase.HURRYING and number not in _HANGUP and not is_echo:
            self._enter(Phase.HURRYING, 0)

    def _must_drain(self) -> bool:
        assert self._sessions is not None
        now, calls = time.monotonic(), self._sessions.calls
        if now < self._told_at + self._settings.drain_delay:
            return True
        calls.refuses_live = True
        return bool(calls.live) and now < self._calls_until

    def _enter(self, phase: Phase, finish_seconds: float) -> None:
        assert self._sessions is not None
        self._sessions.stop_deadline, self.phase = self.clock.start(finish_seconds), phase

    @contextmanager
    def _catching(self, *numbers: int) -> Iterator[None]:
        before = {number: signal.signal(number, lambda number, _: self._received.put(number)) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _block_hangups(blocked: bool) -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK if blocked else signal.SIG_UNBLOCK, _HANGUP)
