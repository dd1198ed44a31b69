"""What the ways into the product share."""

import asyncio
import http.client
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import qlstm
from benchmarks.server import QLSTM
from qlstm.model import Array


class Way(NamedTuple):
    """Only `run` is timed. `read` turns its result into numbers, which must agree with the first way's."""

    name: str
    run: Callable[[], Any]
    read: Callable[[Any], Array] | None = np.asarray


@dataclass
class Setting:
    folder: Path  # For files. Its `models` are what the server has.
    url: str
    client: qlstm.Client
    async_client: qlstm.AsyncClient
    loop: asyncio.AbstractEventLoop

    @cached_property
    def _connection(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.url.removeprefix("http://"))

    def bundle(self, name: str) -> Path:
        return self.folder / "models" / f"{name}.safetensors"

    def post(self, path: str, body: bytes, media_type: str, headers: dict[str, str] | None = None) -> bytes:
        """From bytes to bytes, so that the time is the server's and not a client library's."""
        self._connection.request("POST", path, body, {"content-type": media_type, **(headers or {})})
        answer = (reply := self._connection.getresponse()).read()
        if reply.status != http.HTTPStatus.OK:
            raise RuntimeError(f"{path}: {reply.status} {answer[:200]!r}")
        return answer


def command(*arguments: object) -> str:
    return subprocess.run([*QLSTM, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout
