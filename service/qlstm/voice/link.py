"""Keeps a call to the server open, and decides how long the audio may wait for its answers."""

import asyncio
import logging
import math
import random
from collections.abc import Callable
from time import monotonic

from qlstm.client import ConnectionFailed, InvalidInput, QlstmError
from qlstm.client.call_socket import CallSocket
from qlstm.client.calls import Fields
from qlstm.client.encodings import AudioFormat, Bytes
from qlstm.client.loop_thread import LoopThread
from qlstm.client.plans import Settings

DEADLINE = 0.2
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 4.0
_STEADY_SECONDS = 10  # After a call that lasted this long, the pauses start anew.
_ATTEMPT_SECONDS = 2.0  # For an attempt to connect, which the audio does not wait for
_START_SECONDS = 1.0  # For the first attempt, where no audio is waiting yet
_NEAR_SECONDS = 0.005  # Up to this round trip, each frame waits for its own answer.
_HANDSHAKES = 3  # Of TCP, TLS and the WebSocket
_MOST_PINGS = 5
_SHORTEST_FRAME, _LONGEST_FRAME = 0.01, 0.05

log = logging.getLogger("qlstm.voice")


class Target:
    """A model on a server, and the seconds that a call may wait for it."""

    def __init__(self, model: str, url: str, api_key: str | None = None, deadline: float = DEADLINE) -> None:
        if not 0 < deadline < math.inf:
            raise InvalidInput(f"deadline is {deadline}; expected a number of seconds above 0")
        self.model, self.deadline = model, deadline
        self.settings = Settings(url, api_key, timeout=max(_ATTEMPT_SECONDS, deadline))
        self.round_trip: float | None = None  # Measured by its first call

    def check(self, role: str) -> None:
        """Blocks for a trial call, and raises if the server refuses the key or the model. `role` is as for a Link."""
        thread = LoopThread()
        try:
            thread.run(Link(self, role, 16000, 1).start())
        finally:
            thread.stop()


class Link:
    """`role` is "filter" or "detect". Each `socket` is a new call, which starts from a fresh state."""

    def __init__(
        self,
        target: Target,
        role: str,
        sample_rate: int,
        channels: int,
        *,
        take_audio: Callable[[Bytes], None] = lambda _: None,
        take_event: Callable[[Fields], None] = lambda _: None,
    ) -> None:
        AudioFormat(sample_rate, channels)
        self._target, self._take_audio, self._take_event = target, take_audio, take_event
        self._query = {role: target.model, "sample_rate": sample_rate, "channels": channels}
        if role == "detect":
            self._query["probabilities"] = "true"
        self.socket: CallSocket | None = None
        self.fault: QlstmError | None = None  # What began the present outage
        self.refusal: QlstmError | None = None  # Of the first attempt, if trying again cannot help
        self.in_flight = 0.0  # The seconds of audio that may be unanswered
        self._behind = 0.0  # The seconds by which waiting for answers has outrun the audio
        self._task: asyncio.Task[None] | None = None
        self._tried, self._dropped = asyncio.Event(), asyncio.Event()
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0

    def open(self) -> None:
        """Starts to connect, on the running loop."""
        if self._task is None:
            self._loop = asyncio.get_running_loop()
            self._task = self._loop.create_task(self._keep_open(), name=f"qlstm {self._target.model}")

    async def start(self, *, has_audio: bool = False) -> None:
        """Waits for the first attempt. A server that is away is no error, but a wrong key or model is."""
        self.open()
        seconds = self._target.deadline + _HANDSHAKES * (self._target.round_trip or 0)
        try:
            await asyncio.wait_for(self._tried.wait(), seconds if has_audio else max(seconds, _START_SECONDS))
        except TimeoutError:
            self._report(self._lateness())
        if self.refusal is not None:
            raise self.refusal

    def close(self) -> None:
        """Returns at once, in any thread."""
        if self._task is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._task.cancel)

    def cover_distance(self, frame_seconds: float) -> None:
        """Lets as many whole frames be in flight as a round trip takes, unless the server is near."""
        if (round_trip := self._target.round_trip or 0) > _NEAR_SECONDS:
            frame = min(max(frame_seconds, _SHORTEST_FRAME), _LONGEST_FRAME)
            self.in_flight = max(self.in_flight, math.ceil((round_trip + _NEAR_SECONDS) / frame) * frame)

    def next_message(self, began: float) -> asyncio.Future[None]:
        """Done when a message comes or the socket is dropped, as it is if the deadline since `began` passes."""
        self._waiter = waiter = self._loop.create_future()
        self._due = began + self._target.deadline + (self._target.round_trip or 0)
        if self._timer is None:  # One timer serves many frames, since making one costs as much as sending a frame.
            self._timer = self._loop.call_later(self._due - began, self._check_deadline)
        return waiter

    def note_wait(self, waited: float, frame_seconds: float) -> bool:
        """Whether `in_flight` has grown, because several frames have waited for longer than they last."""
        if (waited <= frame_seconds and not self._behind) or self.socket is None:
            return False
        target = self._target
        self._behind = max(0.0, self._behind + min(waited - frame_seconds, target.deadline / 4))
        if self._behind <= target.deadline / 2:
            return False
        self._behind = 0.0
        if self.in_flight + waited > (target.round_trip or 0) + _LONGEST_FRAME + target.deadline:
            self.on_end(self._lateness())
            return False
        self.in_flight += waited
        return True

    # What the socket calls

    def on_audio(self, audio: Bytes) -> None:
        self._take_audio(audio)
        self._answered()

    def on_event(self, event: Fields) -> None:
        self._take_event(event)
        self._answered()

    def on_end(self, error: QlstmError | None) -> None:
        if error is not None:
            self._report(error)
        if self.socket is not None:
            self.socket.close()
        if self._timer is not None:
            self._timer.cancel()
        self.socket = self._timer = None
        self._behind = 0.0
        self._dropped.set()
        self._wake()

    def _answered(self) -> None:
        if self.fault is not None:
            self.fault = None
            log.info("%s is back", self._target.model)
        self._wake()

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _check_deadline(self) -> None:
        self._timer = None
        if self._waiter is None or self._waiter.done():
            return
        if (left := self._due - monotonic()) > 0:
            self._timer = self._loop.call_later(left, self._check_deadline)
        else:
            self.on_end(self._lateness())

    def _lateness(self) -> QlstmError:
        return ConnectionFailed(f"{self._target.settings.url} is more than {self._target.deadline:g} s late")

    def _report(self, error: QlstmError) -> None:
        if self.fault is None or (_is_refusal(error) and not _is_refusal(self.fault)):
            self.fault = error
            log.warning("The call goes on without the server's %s until it answers: %s", self._target.model, error)

    async def _keep_open(self) -> None:
        pause = FIRST_PAUSE
        while True:
            began = monotonic()
            try:
                await self._hold_call()
            except QlstmError as error:
                if _is_refusal(error) and not self._tried.is_set():
                    self.refusal = error
                    log.error("The server refuses %s: %s", self._target.model, error)
                    return
                self._report(error)
            finally:
                self._tried.set()
            if monotonic() - began > _STEADY_SECONDS:
                pause = FIRST_PAUSE
            # The pauses are spread out, so that the calls of a restarted server do not all come back at once.
            await asyncio.sleep(pause * random.uniform(0.75, 1))
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _hold_call(self) -> None:
        target, self._dropped = self._target, asyncio.Event()
        socket = await CallSocket.open(target.settings, self._query, self)
        try:
            if target.round_trip is None:
                target.round_trip = await _shortest_round_trip(socket, target.deadline / 4)
            self.socket = socket if socket.is_open else None
            self._tried.set()
            await self._dropped.wait()
        finally:
            socket.close()
            self.on_end(None)


def _is_refusal(error: QlstmError) -> bool:
    return 400 <= error.status < 500 and error.status not in (408, 429)


async def _shortest_round_trip(socket: CallSocket, budget: float) -> float:
    """One slow ping may be a busy moment, which must not delay the whole call."""
    times = [await socket.round_trip()]
    while times[-1] > _NEAR_SECONDS and sum(times) < budget and len(times) < _MOST_PINGS:
        times.append(await socket.round_trip())
    return min(times)
