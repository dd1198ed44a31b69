"""The sessions as a worker sees them: every call goes to its `Agent` in the engine process."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, ProcessCollector

from qlstm.api import metrics
from qlstm.errors import QlstmError
from qlstm.server.channel import Channel
from qlstm.server.models import ReceivedModels, Version
from qlstm.sessions.durability.snapshot import Snapshot
from qlstm.sessions.fingerprint import add_fingerprints
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import (
    ANY_TOKEN,
    Flags,
    Health,
    Integers,
    Key,
    ListedSession,
    Models,
    ModelView,
    Opened,
    Outcome,
    Rows,
    SessionInfo,
)

_SWEEP_SECONDS = 1
_SETTLE_SECONDS = 0.01
_GUESSES = 1 << 16


@dataclass(slots=True)
class _Submitted:
    deliver: Callable[[Outcome], None]
    unanswered: int


class RemoteSessions:
    """The methods that begin with `_on_` take the engine's messages. `interface.Sessions` describes the others."""

    def __init__(
        self,
        limits: Limits,
        owners: Collection[str],
        shares_store: bool,
        arenas: tuple[int, int],
        *,
        stop: Callable[[int], None],
        lost: Callable[[], None],
    ) -> None:
        self.limits, self.owners, self.shares_store = limits, owners, shares_store
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._clipped = Counter("qlstm_clipped_values", "Values clipped", ["model"], registry=self.registry)
        self._models = models = ReceivedModels()
        self.channel = Channel(*arenas, self._receive, lost, {ModelView: models.reduce}, models.resolve)
        self._send, self._on_stop, self._on_forget = self.channel.send, stop, models.forget
        self._on_taken: Callable[[int], None] = lambda stream: None
        self._numbers = itertools.count(1)
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._submitted: dict[int, _Submitted] = {}
        self._current: dict[str, ModelView] = {}
        self._streams: dict[int, Version] = {}
        self._guesses: OrderedDict[Key, Version] = OrderedDict()
        self._latest_seen: Version | None = None
        self._loop = asyncio.get_running_loop()
        self._sweep()

    async def announce(self) -> None:
        """Learns the models, and tells the engine process that this worker takes connections."""
        await self.settle()
        self._send("ready")

    async def settle(self) -> None:
        """Returns once every row has its answer, and the engine process has all that was sent to it."""
        while self._submitted:  # When a stop's time is up, the engine refuses the rest.
            await asyncio.sleep(_SETTLE_SECONDS)
        await self._call("list_models")

    def submit(self, rows: Rows, deliver: Callable[[Outcome], None]) -> None:
        add_fingerprints(rows)
        self._submitted[number := next(self._numbers)] = _Submitted(deliver, len(rows.operations))
        self._send("submit", number, *(getattr(rows, column) for column in Rows.__slots__))

    def buffer(self, size: int) -> NDArray[np.uint8]:
        return self.channel.buffer(size)

    async def infer(
        self, model: ModelView, inputs: NDArray[Any], owner: str, output_dtype: str | None = None
    ) -> tuple[NDArray[Any], int]:
        number = next(self._numbers)
        try:
            return cast(
                tuple[NDArray[Any], int], await self._ask(number, "call", "infer", (model, inputs, owner, output_dtype))
            )
        except asyncio.CancelledError:
            self._send("cancel", number)
            raise

    def create(
        self, key: Key, model: str, version: str | None = None, ttl: int | None = None
    ) -> Awaitable[SessionInfo]:
        return self._call("create", key, model, version, ttl)

    def describe(self, key: Key, token: int = ANY_TOKEN) -> Awaitable[SessionInfo]:
        return self._call("describe", key, token)

    def delete(self, key: Key, token: int = ANY_TOKEN) -> Awaitable[SessionInfo | None]:
        return self._call("delete", key, token)

    def reset(self, key: Key, step: int | None = None, token: int = ANY_TOKEN) -> Awaitable[SessionInfo]:
        return self._call("reset", key, step, token)

    def fork(self, parent: Key, child: Key, step: int | None = None, token: int = ANY_TOKEN) -> Awaitable[SessionInfo]:
        return self._call("fork", parent, child, step, token)

    def export_state(self, key: Key, token: int = ANY_TOKEN) -> Awaitable[Snapshot]:
        return self._call("export_state", key, token)

    def import_state(
        self, key: Key, snapshot: Snapshot, step: int | None = None, token: int = ANY_TOKEN, only_new: bool = False
    ) -> Awaitable[SessionInfo]:
        return self._call("import_state", key, snapshot, step, token, only_new)

    async def list_sessions(self, owner: str, after: str = "", limit: int = 1000) -> Sequence[ListedSession]:
        return cast(Sequence[ListedSession], await self._call("list_sessions", owner, after, limit))

    def peek_model(self, key: Key) -> ModelView | None:
        # Most sessions share a model. Without that guess, each would cost every worker a call of its own.
        version = self._guesses.get(key, self._latest_seen)
        return None if version is None else self._models.view(version)

    def current_model(self, name: str) -> ModelView | None:
        return self._current.get(name)

    async def find_model(self, name: str, version: str | None = None, owner: str | None = None) -> ModelView:
        return cast(ModelView, await self._call("find_model", name, version, owner))

    async def stored_model(self, name: str, version: str) -> ModelView:
        return cast(ModelView, await self._call("stored_model", name, version))

    async def list_models(self) -> Models:
        return cast(Models, await self._call("list_models"))

    def begin_stream(self, model: ModelView) -> int:
        self._send("begin_stream", stream := next(self._numbers), model)
        self._streams[stream] = (model.name, model.version)
        return stream

    def watch_streams(self, taken: Callable[[int], None]) -> None:
        self._on_taken = taken

    def open(
        self,
        model: ModelView,
        owner: str,
        ids: Sequence[str],
        stream: int | None,
        *,
        create: bool,
        resume: bool = False,
        ttl: int | None = None,
        tokens: Integers | None = None,
    ) -> Awaitable[Opened]:
        options = {"create": create, "resume": resume, "ttl": ttl, "tokens": tokens}
        return self._ask(next(self._numbers), "open", model, owner, ids, stream, options)

    def copy_checkpoint(self, model: ModelView, handles: Integers) -> Awaitable[int]:
        return self._ask(next(self._numbers), "copy_checkpoint", model, handles)

    def save_checkpoint(self, checkpoint: int, chosen: Flags, last: bool) -> Awaitable[Flags]:
        return self._ask(next(self._numbers), "save_checkpoint", checkpoint, chosen, last)

    def end_streams(self, model: ModelView, streams: Sequence[int], withheld: Integers | None) -> None:
        for stream in streams:
            self._streams.pop(stream, None)
        self._send("end_streams", model, streams, withheld)

    async def health(self) -> Health:
        return cast(Health, await self._call("health"))

    async def check_ready(self, *, store: bool = True) -> None:
        await self._ask(next(self._numbers), "check_ready", store)

    async def render_metrics(self) -> bytes:
        collected = await self._ask(next(self._numbers), "collect_metrics")
        return await asyncio.to_thread(metrics.as_text, collected)

    def count_clipped(self, model: str, values: int) -> None:
        self._clipped.labels(model).inc(values)

    def note_loop(self, busy: float, lag: float) -> None:
        self._send("loop", busy, lag)

    def note_checkpoint_age(self, seconds: float) -> None:
        self._send("checkpoint_age", seconds)

    def _call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        return self._ask(next(self._numbers), "call", method, arguments)

    def _ask(self, number: int, kind: str, *arguments: object) -> asyncio.Future[Any]:
        self._send(kind, number, *arguments)
        future = self._calls[number] = self._loop.create_future()
        return future

    def _sweep(self) -> None:
        self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        needed = {*self._streams.values(), *((name, model.version) for name, model in self._current.items())}
        for version, times in self._models.sweep(needed):
            self._send("release", version, times)

    def _receive(self, kind: str, *arguments: object) -> None:
        try:
            getattr(self, f"_on_{kind}")(*arguments)
        except Exception as error:  # One request's callback must not end every connection.
            self._loop.call_exception_handler({"message": f"A callback for {kind} failed", "exception": error})

    def _on_outcome(
        self, number: int, table: Integers, output: NDArray[Any], clipped: Integers | None, error: QlstmError | None
    ) -> None:
        rows, status, *others = table
        outcome = Outcome._make([rows, status.astype(np.uint8), *others, output, clipped, error])
        submitted = self._submitted[number]
        submitted.unanswered -= len(outcome.rows)
        if not submitted.unanswered:
            del self._submitted[number]
        submitted.deliver(outcome)

    def _on_result(self, number: int, result: object) -> None:
        if isinstance(result, SessionInfo):
            self._guesses[result.key] = self._latest_seen = (result.model.name, result.model.version)
            if len(self._guesses) > _GUESSES:
                self._guesses.popitem(last=False)
        if (future := self._calls.pop(number)).cancelled():
            return
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)

    def _on_models(self, current: dict[str, ModelView]) -> None:
        self._current = current

    def _on_collect(self) -> None:
        self._send("collected", metrics.packed(self.registry.collect()))
