"""A call's session, kept open by a thread of its own, so that the call never waits longer than a deadline."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from qlstm.client import Client, ConnectionFailed, InvalidInput, QlstmError, Stream
from qlstm.client.calls import Array, Fields, new_id
from qlstm.client.encodings import AudioFormat
from qlstm.client.plans import Settings

DEADLINE = 0.2
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 4.0
_STEADY_SECONDS = 10  # After a session that lasted this long, the pauses start anew.
_TIMEOUT = 2.0  # Of the thread's own attempts, which the call does not wait for
_TTL = 600  # For a session that could not be deleted, because the server was away when the call ended
_POLL_SECONDS = 0.25

log = logging.getLogger("qlstm.voice")


@dataclass(frozen=True)
class Target:
    """A model on a server, and the seconds that a call may wait for it."""

    model: str
    url: str
    api_key: str | None = field(default=None, repr=False)
    deadline: float = DEADLINE

    def __post_init__(self) -> None:
        Settings(self.url, self.api_key)  # Refuses a bad one now, and not in the middle of a call.
        if not 0 < self.deadline < math.inf:
            raise InvalidInput(f"deadline is {self.deadline}; expected a number of seconds above 0")


@dataclass(eq=False)
class Session:
    """The time between two outages. Each starts from a fresh state."""

    model: Fields
    lag: int  # At the call's rate
    requests: SimpleQueue[tuple[Array, Future[Array | None]] | None] = field(default_factory=SimpleQueue)
    live: bool = True
    behind: float = 0.0  # The seconds by which waiting for answers has outrun the audio

    def end(self) -> None:
        self.live = False
        self.requests.put(None)


class Link:
    """`check` raises if the model that it is given is not of the kind that the caller needs."""

    def __init__(self, target: Target, sample_rate: int, channels: int, check: Callable[[Fields], None]) -> None:
        AudioFormat(sample_rate, channels)
        self._target, self._rate, self._channels, self._check = target, sample_rate, channels, check
        self.fault: QlstmError | None = None  # What began the present outage
        self._session: Session | None = None
        self._undeleted: str | None = None
        self._asked = False
        self._tried, self._closed = threading.Event(), threading.Event()
        # No daemon: a program that ends with its call must still delete the session.
        self._thread = threading.Thread(target=self._keep_open, name=f"qlstm {target.model}", daemon=False)
        self._thread.start()

    def ask(self, pcm: Array) -> tuple[Session, Array] | None:
        """The model's output for int16 [frames, channels], or None if the server is away or late."""
        began, deadline = time.monotonic(), self._target.deadline
        if not self._asked:
            self._asked = True
            self._tried.wait(deadline / 2)
        if (session := self._session) is None or not session.live:
            return None
        answer: Future[Array | None] = Future()
        session.requests.put((pcm, answer))
        try:
            # Answers that each meet the deadline, but come slower than the audio, would delay the call without end.
            output = answer.result(deadline - session.behind - (time.monotonic() - began))
        except TimeoutError:
            self._report(ConnectionFailed(f"{self._target.url} is more than {deadline:g} s late"))
            session.end()
            return None
        if output is None:
            return None
        session.behind = max(0.0, session.behind + time.monotonic() - began - len(pcm) / self._rate)
        if self.fault is not None:
            self.fault = None
            log.info("%s is back", self._target.model)
        return session, output

    def close(self) -> None:
        """Returns at once. The thread deletes the session."""
        self._closed.set()
        if session := self._session:
            session.end()

    @property
    def _wanted(self) -> bool:
        return not self._closed.is_set() and threading.main_thread().is_alive()

    def _report(self, error: QlstmError) -> None:
        if self.fault is None and self._wanted:
            self.fault = error
            log.warning("The call goes on without %s until it answers: %s", self._target.model, error)

    def _keep_open(self) -> None:
        target, pause = self._target, FIRST_PAUSE
        with Client(target.url, api_key=target.api_key, timeout=max(_TIMEOUT, target.deadline), retries=0) as client:
            while self._wanted:
                began = time.monotonic()
                try:
                    self._run_session(client)
                except QlstmError as error:
                    self._report(error)
                self._tried.set()
                if time.monotonic() - began > _STEADY_SECONDS:
                    pause = FIRST_PAUSE
                if self._wanted:  # Spread out, so that the calls of a restarted server do not all come back at once.
                    self._closed.wait(pause * random.uniform(0.75, 1))
                pause = min(2 * pause, LONGEST_PAUSE)
            with suppress(QlstmError):
                self._delete_last(client)

    def _delete_last(self, client: Client) -> None:
        if self._undeleted is not None:
            # The id is never used again, so it needs no token, to find which the client would list every session.
            client.delete_sessions([{"id": self._undeleted, "token": 0}])
            self._undeleted = None

    def _run_session(self, client: Client) -> None:
        self._delete_last(client)
        self._check(model := client.model(self._target.model))
        self._undeleted = new_id()
        with client.stream(
            self._target.model, self._undeleted, ttl=_TTL, sample_rate=self._rate, channels=self._channels
        ) as stream:
            self._session = session = Session(model, stream.lag)
            self._tried.set()
            while session.live and self._wanted:
                with suppress(Empty):
                    if request := session.requests.get(timeout=_POLL_SECONDS):
                        self._answer(session, stream, *request)
        self._undeleted = None

    def _answer(self, session: Session, stream: Stream, pcm: Array, answer: Future[Array | None]) -> None:
        output = None
        try:
            output = stream.chunk(pcm)
        except QlstmError as error:
            self._report(error)  # Before the call wakes, so that it finds the cause.
            raise
        finally:
            if output is None:
                session.end()
            answer.set_result(output)
