"""The protocol does no I/O. Each operation is a plan: a generator that yields what it needs done.

A shell does it, blocking or not, and sends the result back or throws its error in.
"""

import random
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import httpx

from qlstm.client.errors import ConnectionFailed
from qlstm.errors import InvalidInput, QlstmError

T = TypeVar("T")
Plan = Generator[Any, Any, T]

DEFAULT_URL = "http://127.0.0.1:8000"
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0


class Request(NamedTuple):
    """Gives an httpx.Response."""

    method: str
    url: str
    content: bytes | None
    headers: dict[str, str]


class Pause(NamedTuple):
    seconds: float


class Connect(NamedTuple):
    """Opens the stream's WebSocket."""


class Send(NamedTuple):
    message: bytes


class Receive(NamedTuple):
    """Gives the next message, or None if another task took it."""

    awaited: bool  # Whether a frame is still unanswered


class Disconnect(NamedTuple):
    pass


@dataclass(frozen=True)
class Settings:
    url: str
    api_key: str | None = field(default=None, repr=False)
    timeout: float | None = 60.0
    retries: int = 8

    def __post_init__(self) -> None:
        try:
            url = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise InvalidInput(f"the URL is not valid: {error}; expected one like {DEFAULT_URL}") from None
        if url.userinfo:
            raise InvalidInput("the URL holds a user name or password; expected an API key apart from it")
        if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
            raise InvalidInput(f"the URL is {self.url!r}; expected one like {DEFAULT_URL}")
        if self.api_key is not None and not (self.api_key and all("!" <= letter <= "~" for letter in self.api_key)):
            raise InvalidInput("the API key is empty or holds a space or special character; expected printable ASCII")
        if self.retries < 0:
            raise InvalidInput(f"retries is {self.retries}; expected 0 or more")
        object.__setattr__(self, "url", str(url).rstrip("/"))

    @property
    def headers(self) -> dict[str, str]:
        return {} if self.api_key is None else {"authorization": f"Bearer {self.api_key}"}

    @property
    def socket_options(self) -> dict[str, Any]:
        return {
            "uri": f"ws{self.url.removeprefix('http')}/v1/stream",
            "additional_headers": self.headers,
            "compression": None,
            "open_timeout": self.timeout,
            "ping_timeout": self.timeout,
            "max_size": None,
            "max_queue": None,  # Replies are always taken, so a send never waits on its own caller's receive.
        }

    def unreachable(self, error: Exception) -> ConnectionFailed:
        return ConnectionFailed(f"no reply from {self.url}: {str(error) or type(error).__name__}")


def segment(name: str) -> str:
    """A session id or model name as one segment of a path."""
    # Servers and proxies decode a path before they route it, so no quoting can protect these.
    if name in ("", ".", "..") or "/" in name:
        raise InvalidInput(f"{name[:140]!r} is no session id or model name; expected one path segment")
    return quote(name, safe="")


def back_off(failures: int, at_least: float = 0.0) -> Pause:
    # Spread out, so that the clients of a restarted server do not all come back at once.
    return Pause(max(at_least, min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(failures, 16))) * random.uniform(1, 1.25))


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
