"""The state store in a process of its own, so that its Python takes no time from the engine's.

The engine process starts it, and sends pickled calls to its standard input.
"""

import io
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np

from qlstm.errors import QlstmError
from qlstm.server import process
from qlstm.server.channel import uncopied
from qlstm.sessions.store import Claim, Counts, Listed, Record, Store, StoreUnavailable, Swept, Write
from qlstm.sessions.store.interface import PART_BYTES, PARTIAL_ANSWER_SECONDS, memory_identity

log = logging.getLogger(__name__)

_COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import main; main()")
_PIPE_BYTES = 1 << 20  # The most that Linux gives any user
_Identity = tuple[int, int]


class StoreLost(StoreUnavailable):
    """The store's process has died, which stops the server."""


@dataclass(slots=True)
class _PartialAnswer:
    """A long answer whose first parts have been sent to the store's process."""

    answer: memoryview  # This reference keeps any other answer from getting the same address.
    sent: int = 0
    touched: float = 0.0


class StoreProcess(Store):
    """Calls `open_store` in a child process, which ends with the thread that made this object."""

    def __init__(self, open_store: Callable[[], Store], log_format: str, log_level: str) -> None:
        self._process = subprocess.Popen(
            _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=process.child_environment()
        )
        self._requests, self._replies = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        _widen(self._requests)
        self._lock = threading.RLock()
        self._partial_answers: dict[_Identity, _PartialAnswer] = {}
        try:
            self.shared, self.location = self._call("open", open_store, log_format, log_level)
        except BaseException:
            self._end()
            raise

    @property
    def loss(self) -> QlstmError | None:
        """The error if the process has died. That needs a restart, since its last commit may not have applied."""
        status = self._process.poll()
        return None if status is None else StoreLost(f"the state store's process {process.ending(status)}")

    def claim(self, keys: Sequence[str], now: float | None = None) -> list[Claim]:
        return cast(list[Claim], self._call("claim", keys, now))

    def commit(
        self,
        writes: Iterable[Write] = (),
        deletes: Sequence[tuple[str, int]] = (),
        checks: Sequence[tuple[str, int]] = (),
    ) -> set[str]:
        return cast(set[str], self._call("commit", writes, deletes, checks))

    def write_ahead(self, answer: memoryview) -> bool:
        with self._lock:
            partial = self._partial_answers.setdefault(identity := memory_identity(answer), _PartialAnswer(answer))
            start, partial.touched = partial.sent, time.monotonic()
            part = uncopied(answer[start : start + PART_BYTES])
            partial.sent = min(start + PART_BYTES, len(answer))
            is_written = self._call("write_part", identity, start, part)
            return bool(is_written) and partial.sent == len(answer)

    def put_bundle(self, version: str, data: bytes, now: float | None = None) -> None:
        self._call("put_bundle", version, uncopied(memoryview(data)), now)

    def has_bundle(self, version: str) -> bool:
        return cast(bool, self._call("has_bundle", version))

    def get_bundle(self, version: str) -> bytes | None:
        return cast(bytes | None, self._call("get_bundle", version))

    def list_sessions(self, owner: str, after: str, limit: int, now: float | None = None) -> list[Listed]:
        return cast(list[Listed], self._call("list_sessions", owner, after, limit, now))

    def peek(self, keys: Sequence[str], now: float | None = None) -> list[Record | None]:
        return cast(list[Record | None], self._call("peek", keys, now))

    def sweep(self, now: float | None = None, keep: Collection[str] = ()) -> Swept:
        with self._lock:
            oldest = time.monotonic() - PARTIAL_ANSWER_SECONDS
            old = [key for key, partial in self._partial_answers.items() if partial.touched <= oldest]
            for identity in old:
                del self._partial_answers[identity]
                self._call("drop_draft", identity)
        return cast(Swept, self._call("sweep", now, keep))

    def counts(self) -> Counts:
        return cast(Counts, self._call("counts"))

    def probe(self) -> None:
        self._call("probe")

    def close(self) -> None:
        with self._lock:
            with suppress(StoreUnavailable):
                self._call("close")
            self._end()

    def _end(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._requests, self._replies):
            with suppress(OSError):
                pipe.close()

    def _call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            # The call is pickled before any of it is sent, so that an error cannot leave half of it in the pipe.
            call, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
            pickler = pickle.Pickler(call, 5, buffer_callback=buffers.append)
            pickler.dispatch_table = {memoryview: self._reduce_answer}
            pickler.dump((method, arguments))
            try:
                pickle.dump((call.getvalue(), buffers), self._requests, 5)
                self._requests.flush()
                result = pickle.load(self._replies)
            except (OSError, EOFError, ValueError, MemoryError, pickle.UnpicklingError) as error:
                self._process.kill()
                raise StoreUnavailable("the state store failed: its process has ended") from error
        if isinstance(result, Exception):
            raise result
        return result

    def _reduce_answer(self, answer: memoryview) -> tuple[Any, ...]:
        if self._partial_answers and (partial := self._partial_answers.pop(identity := memory_identity(answer), None)):
            return _whole_answer, (identity, partial.sent, uncopied(answer[partial.sent :]))
        return bytes, (uncopied(answer),)


def _widen(pipe: IO[bytes]) -> None:
    import fcntl

    with suppress(PermissionError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


# The rest runs in the store's process.

_answers: dict[_Identity, memoryview] = {}  # The long answers that have arrived in part


def _add_part(identity: _Identity, start: int, part: bytes) -> memoryview:
    if not start:
        _answers[identity] = memoryview(np.empty(identity[1], np.uint8).data)
    _answers[identity][start : start + len(part)] = part
    return _answers[identity]


def _whole_answer(identity: _Identity, start: int, rest: bytes) -> memoryview:
    _add_part(identity, start, rest)
    return _answers.pop(identity)


class _Calls:
    """The calls that the store's process takes, beside the methods of `Store`."""

    store: Store

    def open(self, open_store: Callable[[], Store], log_format: str, log_level: str) -> tuple[bool, str]:
        process.start_logging(log_format, log_level)
        self.store = open_store()
        process.tune_memory()
        return self.store.shared, self.store.location

    def write_part(self, identity: _Identity, start: int, part: bytes) -> bool:
        return self.store.write_ahead(_add_part(identity, start, part))

    def drop_draft(self, identity: _Identity) -> None:
        _answers.pop(identity, None)


def main() -> None:
    process.follow_parent()
    requests, replies, calls = sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), _Calls()
    os.dup2(2, 1)  # Nothing that a library prints may get among the replies.
    with suppress(EOFError):
        while True:
            call, buffers = pickle.load(requests)
            try:
                method, arguments = pickle.loads(call, buffers=buffers)
                result = (getattr(calls, method, None) or getattr(calls.store, method))(*arguments)
            except QlstmError as error:
                result = error
            except Exception as error:
                log.exception("A call to the state store failed")
                result = StoreUnavailable(f"the state store failed: {error!r}")
            replies.write(pickle.dumps(result, 5))
            replies.flush()
