"""A call, for asyncio and for blocking code. It is never resumed, since its audio matters only while it is live."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Self

from qlstm.client.call_socket import MOST_MESSAGE_BYTES, CallSocket, check_strength
from qlstm.client.calls import Fields
from qlstm.client.encodings import Bytes, check_no_header, is_raw
from qlstm.client.errors import Overloaded, TooLarge, Unavailable, call_ended
from qlstm.client.loop_thread import LoopThread
from qlstm.client.plans import Attempts, Settings
from qlstm.errors import InvalidInput, QlstmError

Message = bytes | Fields  # The filter's audio, or an event


class AsyncCall:
    """One task may send while another receives. Its methods are those of `Call`, which documents them."""

    id: str
    delay: int
    _socket: CallSocket

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._changed = asyncio.Event()
        self._error: QlstmError | None = None
        self._takes_audio = True

    @classmethod
    async def open(cls, settings: Settings, query: Fields) -> Self:
        attempts = Attempts(settings)
        while True:
            call = cls()
            try:
                call._socket = socket = await CallSocket.open(settings, query, call)
            except (Unavailable, Overloaded) as error:
                await asyncio.sleep(attempts.after(error).seconds)
            else:
                call.id, call.delay = socket.id, socket.delay
                return call

    async def send(self, audio: Bytes) -> None:
        if not is_raw(audio):
            message = f"the audio is of type {type(audio).__name__}; expected bytes in the call's encoding"
            raise InvalidInput(message, code="wrong_type")
        check_no_header(audio)
        if len(data := bytes(audio)) > MOST_MESSAGE_BYTES:
            raise TooLarge(f"the audio has {len(data)} bytes; expected at most {MOST_MESSAGE_BYTES}", code="too_large")
        await self._socket.writable.wait()
        self._check_running()
        self._socket.send(data)

    async def set(self, *, strength: float) -> None:
        self._check_running()
        self._socket.tell(type="set", strength=check_strength(strength))

    async def end(self) -> None:
        self._check_running()
        self._takes_audio = False
        self._socket.tell(type="end")

    async def receive(self, timeout: float | None = None) -> Message | None:
        while not self._messages and self._socket.is_open:
            self._changed.clear()
            async with asyncio.timeout(timeout):
                await self._changed.wait()
        if self._messages:
            return self._messages.popleft()
        if self._error is not None:
            raise self._error
        return None

    async def __aiter__(self) -> AsyncIterator[Message]:
        while (message := await self.receive()) is not None:
            yield message

    async def close(self) -> None:
        self._socket.close()
        self._messages.clear()
        self._error = None
        self._changed.set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _check_running(self) -> None:
        if self._error is not None:
            raise self._error
        if not (self._takes_audio and self._socket.is_open):
            raise call_ended()

    # What the socket calls

    def on_audio(self, audio: Bytes) -> None:
        self._messages.append(bytes(audio))
        self._changed.set()

    def on_event(self, event: Fields) -> None:
        self._messages.append(event)
        self._changed.set()

    def on_end(self, error: QlstmError | None) -> None:
        self._error = error
        self._changed.set()


class Call:
    """One thread may send while another receives. The replies are `delay` samples behind the audio."""

    def __init__(self, settings: Settings, query: Fields) -> None:
        self._thread = LoopThread()
        try:
            self._call = self._thread.run(AsyncCall.open(settings, query))
        except BaseException:
            self._thread.stop()
            raise
        self.id, self.delay = self._call.id, self._call.delay

    def send(self, audio: Bytes) -> None:
        """Send samples, cut anywhere, without waiting for the reply."""
        self._thread.run(self._call.send(audio))

    def set(self, *, strength: float) -> None:
        self._thread.run(self._call.set(strength=strength))

    def end(self) -> None:
        """Say that no more audio follows. The last samples and events then come."""
        self._thread.run(self._call.end())

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next reply or event, or None once the call is over. Raises TimeoutError if none comes in time."""
        with suppress(IndexError):  # A message that has come is taken without waking the other thread.
            return self._call._messages.popleft()
        return None if self._thread.is_stopped else self._thread.run(self._call.receive(timeout))

    def __iter__(self) -> Iterator[Message]:
        return iter(self.receive, None)

    def close(self) -> None:
        """Hang up, and drop what has not been received."""
        with suppress(InvalidInput):  # It is closed already.
            self._thread.run(self._call.close())
        self._thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
