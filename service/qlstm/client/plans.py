"""The protocol does no I/O. Each operation is a plan: a generator that yields what it needs done.

A shell does it, blocking or not, and sends the result back or throws its error in.
"""

import os
import random
import ssl
import time
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import httpx

from qlstm.client.errors import AT_CAPACITY, ConnectionFailed, Overloaded
from qlstm.client.proxies import proxy_for
from qlstm.errors import InvalidInput, QlstmError

T = TypeVar("T")
Plan = Generator[Any, Any, T]

DEFAULT_URL = "http://127.0.0.1:8000"
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
FEW_RETRIES = 8
TIMEOUT, PATIENCE, REPLAY_BYTES = 60.0, 120.0, 512 << 20


class Request(NamedTuple):
    """Gives an httpx.Response."""

    method: str
    url: str
    content: bytes | None
    headers: dict[str, str]


class Pause(NamedTuple):
    seconds: float


class Connect(NamedTuple):
    """Gives a new WebSocket."""


class Send(NamedTuple):
    socket: Any
    message: bytes


class Receive(NamedTuple):
    """Gives the next message. Gives None if another task took it, or if none came and none was awaited."""

    socket: Any
    awaited: bool  # Whether a frame is still unanswered


class Disconnect(NamedTuple):
    socket: Any
    polite: bool  # Whether to wait for the closing handshake, which a frozen server never finishes


class Alone(NamedTuple):
    """Carries out a plan while no other task of the stream does."""

    plan: Plan[None]


@dataclass
class Settings:
    url: str
    api_key: str | None = field(default=None, repr=False)
    timeout: float | None = TIMEOUT
    retries: int | None = None
    patience: float = PATIENCE
    replay_bytes: int = REPLAY_BYTES
    ssl_context: ssl.SSLContext | None = None
    reached: bool = field(default=False, init=False)  # Whether the server has ever answered
    clipped: int = field(default=0, init=False)  # By `infer`

    def __post_init__(self) -> None:
        try:
            url = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise InvalidInput(f"the URL is not valid: {error}; expected one like {DEFAULT_URL}") from None
        if url.userinfo:
            raise InvalidInput("the URL holds a user name or password; expected an API key apart from it")
        if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
            raise InvalidInput(f"the URL is {self.url!r}; expected one like {DEFAULT_URL}")
        if self.api_key is None:
            self.api_key = _key_from_environment()
        if self.api_key is not None and not (self.api_key and all("!" <= letter <= "~" for letter in self.api_key)):
            raise InvalidInput("the API key is empty or holds a space or special character; expected printable ASCII")
        for name in ("retries", "patience", "replay_bytes"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise InvalidInput(f"{name} is {value}; expected 0 or more")
        if self.ssl_context is not None and url.scheme != "https":
            raise InvalidInput(f"there is an ssl_context, but the URL is {self.url!r}; expected one with https")
        self.url = str(url).rstrip("/")

    @property
    def headers(self) -> dict[str, str]:
        return {} if self.api_key is None else {"authorization": f"Bearer {self.api_key}"}

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        """One for requests and streams, whose libraries would each trust other authorities."""
        if self.ssl_context is not None or not self.url.startswith("https"):
            return self.ssl_context
        context = httpx.create_ssl_context()
        context.load_default_certs()
        return context

    @cached_property
    def proxy(self) -> str | None:
        """One for requests and streams, whose libraries would each read other variables."""
        return proxy_for(httpx.URL(self.url))

    @property
    def http_options(self) -> dict[str, Any]:
        return {"timeout": self.timeout, "verify": self.tls or True, "proxy": self.proxy, "trust_env": False}

    @property
    def socket_options(self) -> dict[str, Any]:
        return {
            "uri": self.socket_url("/v1/stream"),
            "additional_headers": self.headers,
            "ssl": self.tls,
            "proxy": self.proxy,
            "compression": None,
            "open_timeout": self.timeout,
            "ping_timeout": self.timeout,
            "max_size": None,
            "max_queue": None,  # Replies are always taken, so a send never waits on its own caller's receive.
        }

    def socket_url(self, path: str) -> str:
        return f"ws{self.url.removeprefix('http')}{path}"

    def unreachable(self, error: Exception) -> ConnectionFailed:
        return ConnectionFailed(f"no reply from {self.url}: {str(error) or type(error).__name__}")


def _key_from_environment() -> str | None:
    """Takes OWNER:KEY too, since the server reads the same variable."""
    given = os.environ.get("QLSTM_API_KEY", "").strip()
    if "," in given:
        raise InvalidInput("QLSTM_API_KEY holds several keys; expected one, or an api_key that says which")
    return given.rpartition(":")[2] or None


def segment(name: str) -> str:
    """A session id or model name as one segment of a path."""
    # Servers and proxies decode a path before they route it, so no quoting can protect these.
    if name in ("", ".", "..") or "/" in name:
        raise InvalidInput(f"{name[:140]!r} is no session id or model name; expected one path segment")
    return quote(name, safe="")


class Attempts:
    """Decides whether to try again after each failure in a row."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._failures, self._first_failure = settings, 0, 0.0

    def after(self, error: QlstmError, at_least: float = 0.0) -> Pause:
        """The pause before the next attempt. Raises the error if there is to be none."""
        settings, failures, now = self._settings, self._failures, time.monotonic()
        if not failures:
            self._first_failure = now
        retries = settings.retries
        # Patience is for a server that is coming back or has callers to finish, and not for a wrong URL or a set limit.
        if retries is None and error.code != AT_CAPACITY and (isinstance(error, Overloaded) or not settings.reached):
            retries = FEW_RETRIES
        if (retries is not None and failures >= retries) or now - self._first_failure >= settings.patience:
            raise error
        self._failures += 1
        # Spread out, so that the clients of a restarted server do not all come back at once.
        pause = max(at_least, min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(failures, 16)))
        return Pause(pause * random.uniform(1, 1.25))


def carry_out(plan: Plan[T], perform: Callable[[Any], Any]) -> T:
    resume: Callable[[Any], Any] = plan.send
    result = None
    while True:
        try:
            effect = resume(result)
        except StopIteration as end:
            value: T = end.value
            return value
        try:
            resume, result = plan.send, perform(effect)
        except QlstmError as error:
            resume, result = plan.throw, error


async def carry_out_async(plan: Plan[T], perform: Callable[[Any], Awaitable[Any]]) -> T:
    resume: Callable[[Any], Any] = plan.send
    result = None
    while True:
        try:
            effect = resume(result)
        except StopIteration as end:
            value: T = end.value
            return value
        try:
            resume, result = plan.send, await perform(effect)
        except QlstmError as error:
            resume, result = plan.throw, error
