"""The asyncio client. Its methods are those of the blocking one, which documents them."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from functools import cached_property
from typing import Any, Generic, Protocol, Self, TypeVar, Unpack

import httpx
from numpy.typing import ArrayLike, DTypeLike
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from qlstm.client import calls, owned, plans
from qlstm.client.call_socket import CallOptions, FilterOptions, SpeechOptions, TextOptions
from qlstm.client.calls import Audio, Fields, Input, Output, Recording
from qlstm.client.encodings import AudioFormat, Encoding
from qlstm.client.live import AsyncCall
from qlstm.client.plans import (
    DEFAULT_URL,
    Alone,
    Connect,
    Disconnect,
    Pause,
    Plan,
    Receive,
    Request,
    Send,
    Settings,
    T,
    carry_out_async,
)
from qlstm.client.replay import Result, StreamCore
from qlstm.client.session import SessionCore
from qlstm.client.streams import PackedCore, Rows, SimpleCore


class _Closing:
    async def close(self) -> None:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _Closable(Protocol):
    async def close(self) -> None: ...


Opened = TypeVar("Opened", bound=_Closable)


class Opening(Generic[Opened]):
    """For `await` or `async with`."""

    def __init__(self, start: Callable[[], Awaitable[Opened]]) -> None:
        self._start = start

    def __await__(self) -> Generator[Any, None, Opened]:
        return self._start().__await__()

    async def __aenter__(self) -> Opened:
        self._opened = await self._start()
        return self._opened

    async def __aexit__(self, *_: object) -> None:
        await self._opened.close()


class AsyncClient(_Closing):
    """A qlstm server, for asyncio."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = plans.TIMEOUT,
        retries: int | None = None,
        patience: float = plans.PATIENCE,
        replay_bytes: int = plans.REPLAY_BYTES,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        self._settings = Settings(url, api_key, timeout, retries, patience, replay_bytes, ssl_context)
        self._http = httpx.AsyncClient(**self._settings.http_options)

    @property
    def clipped(self) -> int:
        return self._settings.clipped

    async def models(self) -> list[Fields]:
        return await self._run(calls.list_models(self._settings))

    async def model(self, name: str) -> Fields:
        return await self._run(calls.describe_model(self._settings, name))

    async def infer(
        self, model: str, values: Input, *, output_dtype: DTypeLike | None = None, sample_rate: int | None = None
    ) -> Output:
        return await self._run(calls.infer(self._settings, model, values, output_dtype, sample_rate))

    def session(
        self,
        model: str,
        id: str | None = None,
        *,
        version: str | None = None,
        ttl: int | None = None,
        accept_lost_steps: bool = False,
        output_dtype: DTypeLike | None = None,
        sample_rate: int | None = None,
        channels: int | None = None,
        encoding: Encoding | None = None,
    ) -> "Opening[AsyncSession]":
        audio_format = AudioFormat(sample_rate, channels, encoding)
        plan = calls.open_session(self._settings, model, id, version, ttl, accept_lost_steps, audio_format)
        return self._session(plan, output_dtype, audio_format)

    async def sessions(self) -> list[Fields]:
        return await self._run(owned.list_sessions(self._settings))

    async def delete_sessions(self, sessions: Iterable[str | Fields]) -> list[str]:
        return await self._run(owned.delete_sessions(self._settings, sessions))

    async def move_sessions(
        self, model: str, *, version: str | None = None, ids: Iterable[str] | None = None, real_values: bool = False
    ) -> Fields:
        return await self._run(owned.move_sessions(self._settings, model, version, ids, real_values))

    def restore(
        self,
        snapshot: bytes,
        id: str | None = None,
        *,
        output_dtype: DTypeLike | None = None,
        sample_rate: int | None = None,
        channels: int | None = None,
        encoding: Encoding | None = None,
    ) -> "Opening[AsyncSession]":
        audio_format = AudioFormat(sample_rate, channels, encoding)
        return self._session(calls.restore(self._settings, snapshot, id), output_dtype, audio_format)

    def stream(
        self,
        model: str,
        id: str | None = None,
        *,
        version: str | None = None,
        ttl: int | None = None,
        accept_lost_steps: bool = False,
        output_dtype: DTypeLike | None = None,
        sample_rate: int | None = None,
        channels: int | None = None,
        encoding: Encoding | None = None,
    ) -> "Opening[AsyncStream]":
        audio_format = AudioFormat(sample_rate, channels, encoding)
        stream = AsyncStream(self._settings, output_dtype, audio_format)

        async def start() -> AsyncStream:
            await self._run(calls.check_format(self._settings, model, version, audio_format))
            return await stream._start(stream._attach(model, id, version, ttl, accept_lost_steps))

        return Opening(start)

    def packed(
        self,
        model: str,
        *,
        version: str | None = None,
        output_dtype: DTypeLike | None = None,
        sample_rate: int | None = None,
    ) -> "Opening[AsyncPackedStream]":
        stream = AsyncPackedStream(self._settings, output_dtype)
        return Opening(lambda: stream._start(stream._hello(model, version, sample_rate)))

    def call(self, *, sample_rate: int, **options: Unpack[CallOptions]) -> Opening[AsyncCall]:
        return Opening(lambda: AsyncCall.open(self._settings, {"sample_rate": sample_rate, **options}))

    async def clean(
        self, recording: Recording, *, filter: str, sample_rate: int | None = None, **options: Unpack[FilterOptions]
    ) -> bytes:
        query = {"filter": filter, "sample_rate": sample_rate, **options}
        return await self._run(calls.clean(self._settings, recording, query))

    async def find_speech(
        self, recording: Recording, *, detect: str, sample_rate: int | None = None, **options: Unpack[SpeechOptions]
    ) -> Fields:
        query = {"detect": detect, "sample_rate": sample_rate, **options}
        return await self._run(calls.findings(self._settings, recording, query))

    async def transcribe(
        self, recording: Recording, *, transcribe: str, sample_rate: int | None = None, **options: Unpack[TextOptions]
    ) -> Fields:
        query = {"transcribe": transcribe, "sample_rate": sample_rate, **options}
        return await self._run(calls.findings(self._settings, recording, query))

    async def close(self) -> None:
        await self._http.aclose()

    def _session(
        self, plan: Plan[Fields], output_dtype: DTypeLike | None, audio_format: AudioFormat
    ) -> "Opening[AsyncSession]":
        async def start() -> AsyncSession:
            dtype = calls.type_name(output_dtype)
            return AsyncSession(self, await self._run(plan), dtype, audio_format)

        return Opening(start)

    async def _run(self, plan: Plan[T]) -> T:
        return await carry_out_async(plan, self._perform)

    async def _perform(self, effect: Request | Pause) -> httpx.Response | None:
        if isinstance(effect, Pause):
            await asyncio.sleep(effect.seconds)
            return None
        try:
            return await self._http.request(effect.method, effect.url, content=effect.content, headers=effect.headers)
        except httpx.TransportError as error:
            raise self._settings.unreachable(error) from error


class AsyncSession(SessionCore, _Closing):
    """One session over HTTP. Calls from several tasks take turns."""

    def __init__(
        self, client: AsyncClient, fields: Fields, output_dtype: str | None, audio_format: AudioFormat
    ) -> None:
        super().__init__(client._settings, fields, output_dtype, audio_format)
        self._client, self._turn = client, asyncio.Lock()

    async def step(self, values: Input) -> Output:
        return await self._run(self._advance("step", values))

    async def sequence(self, values: Input) -> Output:
        return await self._run(self._advance("sequence", values))

    async def chunk(self, audio: Audio) -> Output:
        return await self._run(self._chunk(audio))

    async def flush(self) -> Output:
        return await self._run(self._chunk(None))

    async def reset(self) -> None:
        await self._run(self._reset())

    def fork(self, id: str | None = None) -> "Opening[AsyncSession]":
        async def start() -> AsyncSession:
            return await self._run(
                self._fork(id, lambda fields: AsyncSession(self._client, fields, self._output_dtype, self._format))
            )

        return Opening(start)

    async def export_state(self) -> bytes:
        return await self._run(self._export())

    async def import_state(self, snapshot: bytes) -> None:
        await self._run(self._import(snapshot))

    async def refresh(self) -> int:
        return await self._run(self._refresh())

    async def close(self) -> None:
        await self._run(self._close())

    async def _run(self, plan: Plan[T]) -> T:
        async with self._turn:
            return await self._client._run(plan)


class _Socket:
    def __init__(self, connection: ClientConnection) -> None:
        self.connection = connection
        self._reading, self._messages = asyncio.Lock(), 0

    async def receive(self, timeout: float | None, awaited: bool) -> bytes | str | None:
        seen = self._messages
        try:
            async with asyncio.timeout(timeout), self._reading:
                if self._messages != seen:
                    return None
                message = await self.connection.recv()
                self._messages += 1
                return message
        except TimeoutError:
            if awaited:
                raise
            return None


class _Connection(StreamCore[Result], _Closing):
    @cached_property
    def _alone(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def close(self) -> None:
        await self._run(self._close())

    async def detach(self) -> None:
        await self._run(self._detach())

    async def sync(self) -> None:
        await self._run(self._sync())

    async def _run(self, plan: Plan[T]) -> T:
        return await carry_out_async(plan, self._perform)

    async def _start(self, greeting: Plan[Any]) -> Self:
        try:
            await self._run(greeting)
        except asyncio.CancelledError:
            await self._run(self._hang_up())
            raise
        return self

    async def _perform(self, effect: object) -> Any:
        if isinstance(effect, Alone):
            async with self._alone:
                return await self._run(effect.plan)
        try:
            match effect:
                case Send(peer, message):
                    async with asyncio.timeout(self._settings.timeout):
                        await peer.connection.send(message)
                case Receive(peer, awaited):
                    return await peer.receive(self._settings.timeout, awaited)
                case Connect():
                    return _Socket(await connect(**self._settings.socket_options))
                case Pause(seconds):
                    await asyncio.sleep(seconds)
                case Disconnect(peer, polite=True):
                    await peer.connection.close()
                case Disconnect(peer):
                    peer.connection.transport.abort()
        except (OSError, WebSocketException) as error:
            raise calls.socket_failure(self._settings, error) from error


class AsyncStream(SimpleCore, _Connection[Output]):
    """One session on a WebSocket, where one task may send while another receives."""

    async def send(self, values: Input) -> None:
        await self._run(self._send(self._change("step", values)))

    async def send_chunk(self, values: Input) -> None:
        await self._run(self._send(self._change("chunk", values)))

    async def receive(self) -> Output:
        return await self._run(self._receive())

    async def step(self, values: Input) -> Output:
        return await self._run(self._ask(self._change("step", values)))

    async def chunk(self, values: Input) -> Output:
        return await self._run(self._ask(self._change("chunk", values)))

    async def flush(self) -> Output:
        return await self._run(self._ask(self._flush()))

    async def reset(self) -> None:
        await self._run(self._ask(self._reset()))


class AsyncPackedStream(PackedCore, _Connection[Rows]):
    """Many sessions on a WebSocket, where one task may send while another receives."""

    async def open(
        self,
        sessions: int | Sequence[str],
        *,
        create: bool = True,
        ttl: int | None = None,
        accept_lost_steps: bool = False,
    ) -> Rows:
        return await self._run(self._open(sessions, create, ttl, accept_lost_steps))

    async def send(self, handles: ArrayLike, values: Input) -> None:
        await self._run(self._send(self._change("step", handles, values)))

    async def send_chunk(self, handles: ArrayLike, values: Input) -> None:
        await self._run(self._send(self._change("chunk", handles, values)))

    async def receive(self) -> Rows:
        return await self._run(self._receive())

    async def step(self, handles: ArrayLike, values: Input) -> Rows:
        return await self._run(self._ask(self._change("step", handles, values)))

    async def chunk(self, handles: ArrayLike, values: Input) -> Rows:
        return await self._run(self._ask(self._change("chunk", handles, values)))

    async def reset(self, handles: ArrayLike) -> Rows:
        return await self._run(self._ask(self._change("reset", handles)))

    async def delete(self, handles: ArrayLike) -> Rows:
        return await self._run(self._delete(handles))
