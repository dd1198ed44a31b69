"""The blocking client."""

import socket
import ssl
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self, Unpack

import httpx
from numpy.typing import ArrayLike, DTypeLike
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from qlstm.client import calls, owned, plans
from qlstm.client.call_socket import CallOptions, FilterOptions, SpeechOptions, TextOptions
from qlstm.client.calls import Audio, Fields, Input, Output, Recording
from qlstm.client.encodings import AudioFormat, Encoding
from qlstm.client.live import Call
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
    carry_out,
)
from qlstm.client.replay import Result, StreamCore
from qlstm.client.session import SessionCore
from qlstm.client.streams import PackedCore, Rows, SimpleCore
from qlstm.errors import InvalidInput


class _Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client(_Closing):
    """A qlstm server. `timeout` is the seconds for each attempt, and `patience` those for attempts after a failure."""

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
        self._http = httpx.Client(**self._settings.http_options)

    @property
    def clipped(self) -> int:
        """The input values of all `infer` calls so far that were beyond their model's calibrated range."""
        return self._settings.clipped

    def models(self) -> list[Fields]:
        return self._run(calls.list_models(self._settings))

    def model(self, name: str) -> Fields:
        """A model's version, sizes, types, scales and layers."""
        return self._run(calls.describe_model(self._settings, name))

    def infer(
        self, model: str, values: Input, *, output_dtype: DTypeLike | None = None, sample_rate: int | None = None
    ) -> Output:
        """Run [T,I] or [B,T,I] from a fresh state."""
        return self._run(calls.infer(self._settings, model, values, output_dtype, sample_rate))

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
    ) -> "Session":
        """Open a session, or go on with the one that has this id."""
        audio_format = AudioFormat(sample_rate, channels, encoding)
        plan = calls.open_session(self._settings, model, id, version, ttl, accept_lost_steps, audio_format)
        return self._session(plan, output_dtype, audio_format)

    def sessions(self) -> list[Fields]:
        """This key's sessions, in the order of their ids."""
        return self._run(owned.list_sessions(self._settings))

    def delete_sessions(self, sessions: Iterable[str | Fields]) -> list[str]:
        """Delete sessions, given by id or as `sessions` lists them. Gives the ids, less those not found."""
        return self._run(owned.delete_sessions(self._settings, sessions))

    def move_sessions(
        self, model: str, *, version: str | None = None, ids: Iterable[str] | None = None, real_values: bool = False
    ) -> Fields:
        """Move all or some sessions to a version, by default the current one. Gives `version`, `moved`, `missing`."""
        return self._run(owned.move_sessions(self._settings, model, version, ids, real_values))

    def restore(
        self,
        snapshot: bytes,
        id: str | None = None,
        *,
        output_dtype: DTypeLike | None = None,
        sample_rate: int | None = None,
        channels: int | None = None,
        encoding: Encoding | None = None,
    ) -> "Session":
        """Open a new session with an exported state."""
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
    ) -> "Stream":
        """As `session`, over a WebSocket of its own."""
        audio_format = AudioFormat(sample_rate, channels, encoding)
        stream = Stream(self._settings, output_dtype, audio_format)
        self._run(calls.check_format(self._settings, model, version, audio_format))
        stream._run(stream._attach(model, id, version, ttl, accept_lost_steps))
        return stream

    def packed(
        self,
        model: str,
        *,
        version: str | None = None,
        output_dtype: DTypeLike | None = None,
        sample_rate: int | None = None,
    ) -> "PackedStream":
        """A WebSocket for many sessions of one model."""
        stream = PackedStream(self._settings, output_dtype)
        stream._run(stream._hello(model, version, sample_rate))
        return stream

    def call(self, *, sample_rate: int, **options: Unpack[CallOptions]) -> Call:
        """Live audio through the models `filter`, `detect` and `transcribe`. docs/audio.md has the options."""
        return Call(self._settings, {"sample_rate": sample_rate, **options})

    def clean(
        self, recording: Recording, *, filter: str, sample_rate: int | None = None, **options: Unpack[FilterOptions]
    ) -> bytes:
        """A WAV file of what the filter makes of a recording. Samples without a header come back in their own form."""
        query = {"filter": filter, "sample_rate": sample_rate, **options}
        return self._run(calls.clean(self._settings, recording, query))

    def find_speech(
        self, recording: Recording, *, detect: str, sample_rate: int | None = None, **options: Unpack[SpeechOptions]
    ) -> Fields:
        """Its `speech` is a list with the `start` and `end` of each turn, in seconds."""
        query = {"detect": detect, "sample_rate": sample_rate, **options}
        return self._run(calls.findings(self._settings, recording, query))

    def transcribe(
        self, recording: Recording, *, transcribe: str, sample_rate: int | None = None, **options: Unpack[TextOptions]
    ) -> Fields:
        """Its `text` is the whole, and its `utterances` have their times and words."""
        query = {"transcribe": transcribe, "sample_rate": sample_rate, **options}
        return self._run(calls.findings(self._settings, recording, query))

    def close(self) -> None:
        """End the HTTP connections. Sessions stay open."""
        self._http.close()

    def _session(self, plan: Plan[Fields], output_dtype: DTypeLike | None, audio_format: AudioFormat) -> "Session":
        dtype = calls.type_name(output_dtype)
        return Session(self, self._run(plan), dtype, audio_format)

    def _run(self, plan: Plan[T]) -> T:
        return carry_out(plan, self._perform)

    def _perform(self, effect: Request | Pause) -> httpx.Response | None:
        if isinstance(effect, Pause):
            time.sleep(effect.seconds)
            return None
        try:
            return self._http.request(effect.method, effect.url, content=effect.content, headers=effect.headers)
        except httpx.TransportError as error:
            raise self._settings.unreachable(error) from error


class Session(SessionCore, _Closing):
    """One session over HTTP. Calls from several threads take turns."""

    def __init__(self, client: Client, fields: Fields, output_dtype: str | None, audio_format: AudioFormat) -> None:
        super().__init__(client._settings, fields, output_dtype, audio_format)
        self._client, self._turn = client, threading.Lock()

    def step(self, values: Input) -> Output:
        """[I] gives [O]."""
        return self._run(self._advance("step", values))

    def sequence(self, values: Input) -> Output:
        """[T,I] gives [T,O]. All steps apply, or none."""
        return self._run(self._advance("sequence", values))

    def chunk(self, audio: Audio) -> Output:
        """Audio of any length gives the output of the steps that it completes."""
        return self._run(self._chunk(audio))

    def flush(self) -> Output:
        """End a recording: run the audio that is still held back, and give its output."""
        return self._run(self._chunk(None))

    def reset(self) -> None:
        self._run(self._reset())

    def fork(self, id: str | None = None) -> "Session":
        """A new session with this one's state."""
        return self._run(self._fork(id, lambda fields: Session(self._client, fields, self._output_dtype, self._format)))

    def export_state(self) -> bytes:
        return self._run(self._export())

    def import_state(self, snapshot: bytes) -> None:
        self._run(self._import(snapshot))

    def refresh(self) -> int:
        """Go on from wherever the server says that the session is, and return that step."""
        return self._run(self._refresh())

    def close(self) -> None:
        """Delete the session."""
        self._run(self._close())

    def _run(self, plan: Plan[T]) -> T:
        with self._turn:
            return self._client._run(plan)


class _Socket:
    def __init__(self, settings: Settings) -> None:
        self._opened = ExitStack()
        self.connection = self._opened.enter_context(connect(**settings.socket_options))
        self.connection.socket.settimeout(settings.timeout)  # Or a send to a frozen server would never end

    def close(self, polite: bool) -> None:
        if not polite:
            with suppress(OSError):
                self.connection.socket.shutdown(socket.SHUT_RDWR)
        self._opened.close()


class _Connection(StreamCore[Result], _Closing):
    def close(self) -> None:
        """Delete the stream's sessions, and disconnect."""
        self._run(self._close())

    def detach(self) -> None:
        """Wait until all that was sent is answered and saved, and disconnect. The sessions stay open."""
        self._run(self._detach())

    def sync(self) -> None:
        """Wait until all that was sent is answered and saved."""
        self._run(self._sync())

    def _run(self, plan: Plan[T]) -> T:
        return carry_out(plan, self._perform)

    def _perform(self, effect: object) -> Any:
        if isinstance(effect, Alone):
            return self._run(effect.plan)
        try:
            match effect:
                case Send(peer, message):
                    peer.connection.send(message)
                case Receive(awaited=False):
                    raise InvalidInput("there is nothing to receive; expected a send first")
                case Receive(peer):
                    return peer.connection.recv(self._settings.timeout)
                case Connect():
                    return _Socket(self._settings)
                case Pause(seconds):
                    time.sleep(seconds)
                case Disconnect(peer, polite):
                    peer.close(polite)
        except (OSError, WebSocketException) as error:
            raise calls.socket_failure(self._settings, error) from error


class Stream(SimpleCore, _Connection[Output]):
    """One session on a WebSocket, for one thread."""

    def send(self, values: Input) -> None:
        """Send [I] or [T,I] without waiting."""
        self._run(self._send(self._change("step", values)))

    def send_chunk(self, values: Input) -> None:
        """Send any number of values without waiting. The server buffers them to whole steps."""
        self._run(self._send(self._change("chunk", values)))

    def receive(self) -> Output:
        """The output of the oldest send: [O] or [T,O]. For a chunk, T may be 0."""
        return self._run(self._receive())

    def step(self, values: Input) -> Output:
        """As `send`, and wait for its output."""
        return self._run(self._ask(self._change("step", values)))

    def chunk(self, values: Input) -> Output:
        """As `send_chunk`, and wait for its output."""
        return self._run(self._ask(self._change("chunk", values)))

    def flush(self) -> Output:
        """End a recording: run the audio that is still held back, and give its output."""
        return self._run(self._ask(self._flush()))

    def reset(self) -> None:
        self._run(self._ask(self._reset()))


class PackedStream(PackedCore, _Connection[Rows]):
    """Many sessions on a WebSocket, for one thread. A refused row raises nothing: see `Rows`."""

    def open(
        self,
        sessions: int | Sequence[str],
        *,
        create: bool = True,
        ttl: int | None = None,
        accept_lost_steps: bool = False,
    ) -> Rows:
        """Open this many new sessions, or those with these ids. The result holds their handles."""
        return self._run(self._open(sessions, create, ttl, accept_lost_steps))

    def send(self, handles: ArrayLike, values: Input) -> None:
        """Send [B,I] or [B,T,I] without waiting."""
        self._run(self._send(self._change("step", handles, values)))

    def send_chunk(self, handles: ArrayLike, values: Input) -> None:
        """Send [B,N], for any N, without waiting."""
        self._run(self._send(self._change("chunk", handles, values)))

    def receive(self) -> Rows:
        """The reply to the oldest send."""
        return self._run(self._receive())

    def step(self, handles: ArrayLike, values: Input) -> Rows:
        """As `send`, and wait for its reply."""
        return self._run(self._ask(self._change("step", handles, values)))

    def chunk(self, handles: ArrayLike, values: Input) -> Rows:
        """As `send_chunk`, and wait for its reply."""
        return self._run(self._ask(self._change("chunk", handles, values)))

    def reset(self, handles: ArrayLike) -> Rows:
        return self._run(self._ask(self._change("reset", handles)))

    def delete(self, handles: ArrayLike) -> Rows:
        return self._run(self._delete(handles))
