"""Acts for one worker in the engine process, and remembers what it holds, to give that back if it dies."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import numpy as np

from qlstm.api import metrics
from qlstm.errors import QlstmError
from qlstm.server.channel import Channel
from qlstm.server.models import SentModels, Version
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.messages import Flags, Integers, ModelView, Outcome, Rows
from qlstm.sessions.service import LocalSessions

log = logging.getLogger(__name__)

_ENDED_STREAM = -1
_PINNING_BYTES = 256 << 10  # Until one request is so large, pinning a worker's arenas would only take memory.


class Colleagues(Protocol):
    """What concerns all workers."""

    def share_models(self) -> None: ...

    async def collect_metrics(self) -> list[bytes]: ...


class Agent:
    """The methods that begin with `_on_` take the messages of the worker's `RemoteSessions`."""

    def __init__(self, sessions: LocalSessions, worker: int, arenas: tuple[int, int], colleagues: Colleagues) -> None:
        self._sessions, self._worker, self._colleagues = sessions, worker, colleagues
        self._models = models = SentModels()
        self.channel = Channel(*arenas, self._receive, self._lost, {ServedModel: models.reduce}, models.resolve)
        self._send = self.channel.send
        self.ready, self.gone = asyncio.Event(), asyncio.Event()
        self.metrics = metrics.packed([])  # As last collected
        self._collections: deque[asyncio.Future[None]] = deque()
        self.abandoned_streams = 0
        self._pinning: asyncio.Task[None] | None = None
        self._work: dict[int, asyncio.Future[Any]] = {}
        self._infers: set[int] = set()
        self._streams: dict[int, tuple[int, ModelView]] = {}  # By the worker's number, with the engine's
        self._checkpoints: set[int] = set()

    @property
    def is_serving(self) -> bool:
        return self.ready.is_set() and not self.gone.is_set()

    def collect_metrics(self) -> asyncio.Future[None]:
        """Done once `metrics` is fresh."""
        self._collections.append(future := asyncio.get_running_loop().create_future())
        self._send("collect")
        return future

    def _receive(self, kind: str, *arguments: object) -> None:
        getattr(self, f"_on_{kind}")(*arguments)

    def _on_ready(self) -> None:
        self.ready.set()

    def _on_submit(self, number: int, *columns: Any) -> None:
        rows = Rows(*columns)
        if rows.values.nbytes >= _PINNING_BYTES and self._pinning is None:
            device = self._sessions.catalog.device
            # Many small requests are as large together only while the server is behind, the worst time for this.
            if (rows.packed or len(rows.lengths) == 1) and not device.shares_memory:
                self._pinning = asyncio.create_task(self.channel.pin(device.pin))
        self._sessions.submit(rows, partial(self._deliver, number), self.channel.buffer)

    def _deliver(self, number: int, outcome: Outcome) -> None:
        # Each array costs the engine more than its bytes do.
        self._send("outcome", number, np.array(outcome[:-3], np.int64), *outcome[-3:])

    def _on_call(self, number: int, method: str, arguments: tuple[object, ...]) -> None:
        if method == "infer":
            self._infers.add(number)
        self._start(number, getattr(self._sessions, method), *arguments)

    def _on_cancel(self, number: int) -> None:
        if number in self._work:
            self._work[number].cancel()

    def _on_check_ready(self, number: int, store: bool) -> None:
        self._start(number, self._sessions.check_ready, store=store)

    def _on_collect_metrics(self, number: int) -> None:
        self._start(number, self._colleagues.collect_metrics)

    def _on_collected(self, families: bytes) -> None:
        self.metrics = families
        self._collections.popleft().set_result(None)

    def _on_loop(self, busy: float, lag: float) -> None:
        self._sessions.note_loop(busy, lag, worker=self._worker)

    def _on_checkpoint_age(self, seconds: float) -> None:
        self._sessions.note_checkpoint_age(seconds, worker=self._worker)

    def _on_release(self, version: Version, times: int) -> None:
        if self._models.release(version, times):
            self._send("forget", version)

    def _on_begin_stream(self, stream: int, model: ModelView) -> None:
        self._streams[stream] = self._sessions.begin_stream(model, taken=lambda _: self._send("taken", stream)), model

    def _on_open(
        self, number: int, model: ModelView, owner: str, ids: Sequence[str], stream: int | None, options: dict[str, Any]
    ) -> None:
        known = None if stream is None else self._streams[stream][0] if stream in self._streams else _ENDED_STREAM
        self._start(number, self._sessions.open, model, owner, ids, known, **options)

    def _on_end_streams(self, model: ModelView, streams: Sequence[int], withheld: Integers | None) -> None:
        numbers = [self._streams.pop(stream)[0] for stream in streams if stream in self._streams]
        self._sessions.end_streams(model, numbers, withheld)

    def _on_copy_checkpoint(self, number: int, model: ModelView, handles: Integers) -> None:
        async def keep(copying: Awaitable[int]) -> int:
            self._checkpoints.add(checkpoint := await copying)
            if self.gone.is_set():
                self._drop_checkpoints()
            return checkpoint

        self._start(number, lambda: keep(self._sessions.copy_checkpoint(model, handles)))

    def _on_save_checkpoint(self, number: int, checkpoint: int, chosen: Flags, last: bool) -> None:
        if last:
            self._checkpoints.discard(checkpoint)
        self._start(number, self._sessions.save_checkpoint, checkpoint, chosen, last)

    def _start(self, number: int, call: Callable[..., Awaitable[Any]], *arguments: object, **options: object) -> None:
        try:
            work = self._work[number] = asyncio.ensure_future(call(*arguments, **options))
        except Exception as error:
            self._send("result", number, _for_worker(error))
        else:
            work.add_done_callback(partial(self._finish, number))

    def _finish(self, number: int, work: asyncio.Future[Any]) -> None:
        del self._work[number]
        self._infers.discard(number)
        self._colleagues.share_models()  # So no worker knows less of the models than an answer has told a client.
        error = QlstmError("the request was cancelled") if work.cancelled() else work.exception()
        self._send("result", number, work.result() if error is None else _for_worker(error))

    def _lost(self) -> None:
        """Nobody knows which answers reached their clients, so no more of its streams' steps may be saved."""
        self.gone.set()
        self.ready.set()  # Nobody need wait for that any more.
        self.abandoned_streams = len(self._streams)
        by_model: dict[ModelView, list[int]] = {}
        for stream, model in self._streams.values():
            by_model.setdefault(model, []).append(stream)
        self._streams.clear()
        for model, streams in by_model.items():
            with suppress(QlstmError):
                self._sessions.end_streams(model, streams, None)
        self._drop_checkpoints()
        for number in self._infers & self._work.keys():
            self._work[number].cancel()
        while self._collections:
            self._collections.popleft().set_result(None)
        self._sessions.note_checkpoint_age(0, worker=self._worker)
        self._models.clear()

    def _drop_checkpoints(self) -> None:
        for checkpoint in list(self._checkpoints):
            self._on_save_checkpoint(-1 - checkpoint, checkpoint, np.zeros(0, bool), last=True)


def _for_worker(error: BaseException) -> QlstmError:
    if isinstance(error, QlstmError):
        return error
    log.error("A worker's call failed in a way that it never should", exc_info=error)
    return QlstmError("the server failed; its log has the cause")
