"""The engine's end of its link to one worker, whose end is an `EngineClient`."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from qlstm.api import metrics
from qlstm.api.engine_client import EngineClient
from qlstm.errors import QlstmError
from qlstm.sessions.jobs import Allocate, own_memory
from qlstm.sessions.messages import Outcome, Rows
from qlstm.sessions.service import Sessions

log = logging.getLogger(__name__)

_LARGE_BYTES = 256 << 10
_COLLECT_SECONDS = 2  # If a worker takes longer to answer, /metrics uses its earlier figures.
_MODEL_SECONDS = 0.05  # How often the catalog is checked for changed models
_STREAM_BITS = 40


class Links:
    """The links to all workers. Use it inside the event loop."""

    def __init__(self, sessions: Sessions) -> None:
        self.sessions = sessions
        self.open: set[WorkerLink] = set()
        self.numbers = itertools.count(1)
        self.ended_metrics = metrics.packed([])  # The counters of workers that have ended
        self._follow_models()

    def share_models(self) -> None:
        catalog = self.sessions.catalog
        current = [served.id for served in catalog.current.values()]
        loaded = {served.id: served.view for served in catalog.loaded_models()}
        for link in self.open:
            if link.current != current or link.loaded != loaded.keys():
                new = [view for model_id, view in loaded.items() if model_id not in link.loaded]
                link.current, link.loaded = current, set(loaded)
                link.send("models", new, link.loaded, current)

    async def collect_metrics(self) -> list[bytes]:
        """Returns the metrics of each process."""
        if asked := [link.collect_metrics() for link in self.open if link.is_ready.is_set()]:
            await asyncio.wait(asked, timeout=_COLLECT_SECONDS)
        self.sessions.update_metrics()
        of_workers = (link.metrics for link in self.open)
        return [metrics.packed(self.sessions.metrics.registry.collect()), *of_workers, self.ended_metrics]

    def _follow_models(self) -> None:
        self.share_models()
        asyncio.get_running_loop().call_later(_MODEL_SECONDS, self._follow_models)


class WorkerLink:
    """The methods that begin with `_on_` take the worker's messages."""

    def __init__(self, links: Links) -> None:
        self._links, self._sessions, self._number = links, links.sessions, next(links.numbers) << _STREAM_BITS
        self.is_ready, self.is_gone = asyncio.Event(), asyncio.Event()
        self.abandoned_streams = 0
        self.on_large_rows: Callable[[], object] | None = None  # Called for the first large request only
        # The models that the worker was last told of, and the metrics that it last sent
        self.current: list[int] = []
        self.loaded: set[int] = set()
        self.metrics = metrics.packed([])
        self._collections: deque[asyncio.Future[None]] = deque()
        self._calls: dict[int, asyncio.Future[Any]] = {}

    def connect(self, send: Callable[..., None], allocate: Allocate = own_memory) -> None:
        """`allocate` gives the memory for outputs."""
        self.send, self._allocate = send, allocate
        self._sessions.workers[self._number] = send
        self._links.open.add(self)
        send("welcome", self._number)
        self._links.share_models()

    def receive(self, kind: str, *arguments: object) -> None:
        getattr(self, f"_on_{kind}")(*arguments)

    def lose(self) -> None:
        """Releases all that the worker held, after it has ended."""
        self._links.open.remove(self)
        self._links.ended_metrics = metrics.lasting([self._links.ended_metrics, self.metrics])
        self.abandoned_streams = self._sessions.drop_worker(self._number)
        for call in self._calls.values():
            call.cancel()
        while self._collections:
            self._collections.popleft().set_result(None)
        self.is_gone.set()
        self.is_ready.set()  # This wakes whoever still waits for the worker to start.

    def collect_metrics(self) -> asyncio.Future[None]:
        """Asks the worker for its metrics. The future is done when `metrics` holds them."""
        self._collections.append(future := asyncio.get_running_loop().create_future())
        self.send("collect")
        return future

    def _on_rows(self, number: int, *fields: Any) -> None:
        rows = Rows(*fields)
        # A join of many small requests does not count: it means that the server is behind, and pinning takes time.
        if self.on_large_rows and rows.values.nbytes >= _LARGE_BYTES and (rows.packed or rows.table.shape[1] == 1):
            self.on_large_rows()
            self.on_large_rows = None
        self._sessions.submit(rows, partial(self._deliver, number), self._allocate)

    def _deliver(self, number: int, outcome: Outcome) -> None:
        self.send("outcome", number, *outcome)

    def _on_call(self, number: int, method: str, arguments: tuple[object, ...], options: dict[str, object]) -> None:
        target = self._links if method == "collect_metrics" else self._sessions
        start: Callable[..., Awaitable[Any]] = getattr(target, method)
        try:
            call = self._calls[number] = asyncio.ensure_future(start(*arguments, **options))
        except Exception as error:
            self.send("result", number, _for_worker(error))
        else:
            call.add_done_callback(partial(self._finish, number))

    def _finish(self, number: int, call: asyncio.Future[Any]) -> None:
        del self._calls[number]
        self._links.share_models()  # A client may name this result's model to any worker, so all must know it.
        error = QlstmError("the request was cancelled") if call.cancelled() else call.exception()
        self.send("result", number, call.result() if error is None else _for_worker(error))

    def _on_cancel(self, number: int) -> None:
        if number in self._calls:
            self._calls[number].cancel()

    def _on_notify(self, method: str, *arguments: object) -> None:
        getattr(self._sessions, method)(*arguments)

    def _on_ready(self) -> None:
        self.is_ready.set()

    def _on_collected(self, families: bytes) -> None:
        self.metrics = families
        self._collections.popleft().set_result(None)


def connect_directly(links: Links) -> EngineClient:
    """Connects a worker that runs in the engine's own process."""
    link, engine = WorkerLink(links), EngineClient()
    engine.send = link.receive
    link.connect(engine.receive)
    link.is_ready.set()
    return engine


def _for_worker(error: BaseException) -> QlstmError:
    if isinstance(error, QlstmError):
        return error
    log.error("A worker's call failed in a way that it never should", exc_info=error)
    return QlstmError("the server failed; its log has the cause")
