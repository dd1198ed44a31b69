"""A worker's way to the engine: `submit` for rows, and `call` for everything else.

Its messages go to a `WorkerLink`, which is in another process unless this is the only worker.
"""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

from prometheus_client import CollectorRegistry, Counter

from qlstm.api import metrics
from qlstm.api.stopping import Phase
from qlstm.errors import QlstmError
from qlstm.sessions.errors import Unavailable
from qlstm.sessions.messages import ANY_TOKEN, Key, ModelView, Outcome, Rows, SessionInfo

if TYPE_CHECKING:  # A worker process must not load OpenCL.
    from qlstm.sessions.service import Sessions

_SETTLE_SECONDS = 0.01
_GUESSES = 1 << 16


class Ending(Protocol):
    """A stream or call, which the engine may end."""

    def fail(self, error: QlstmError) -> None: ...


class StreamEnd(Ending, Protocol):
    durable: int


class _Methods:
    """Turns `methods.name(arguments)` into `send("name", arguments)`."""

    def __init__(self, send: Callable[..., object]) -> None:
        self._send = send

    def __getattr__(self, name: str) -> Callable[..., object]:
        return partial(self._send, name)


class EngineClient:
    """The methods that begin with `_on_` take the link's messages."""

    send: Callable[..., None]  # The code that connects this client to its link sets these three.
    on_stop: Callable[[Phase], None]
    on_reload: Callable[..., None]

    def __init__(self) -> None:
        self.call = cast("Sessions", _Methods(self._call))  # Each method gives a future.
        self.notify = cast("Sessions", _Methods(self._notify))  # These calls return no result.
        self.models: dict[int, ModelView] = {}  # Every loaded version, by id
        self.current: dict[str, ModelView] = {}  # The versions that new sessions get, by name
        self.streams: dict[int, StreamEnd] = {}
        self.calls: dict[int, Ending] = {}
        self.registry = CollectorRegistry()
        self.clipped = Counter("qlstm_clipped_values", "Values clipped", ["model"], registry=self.registry)
        self._numbers = itertools.count(1)
        self._futures: dict[int, asyncio.Future[Any]] = {}
        self._submitted: dict[int, tuple[Callable[[Outcome], None], int]] = {}  # Callbacks, and unanswered rows
        self._guesses: OrderedDict[Key, int] = OrderedDict()
        self._latest_model = 0
        self._loop = asyncio.get_running_loop()

    def submit(self, rows: Rows, deliver: Callable[[Outcome], None]) -> None:
        """Each row is in exactly one outcome, which `deliver` gets in a later turn of the event loop."""
        self._submitted[number := next(self._numbers)] = deliver, rows.table.shape[1]
        self.send("rows", number, *rows)

    def run(self, rows: Rows) -> asyncio.Future[Outcome]:
        """As `submit`, for one row or a packed frame, which have a single outcome."""
        future: asyncio.Future[Outcome] = self._loop.create_future()
        self.submit(rows, lambda outcome: None if future.done() else future.set_result(outcome))
        return future

    def begin_stream(self, stream: StreamEnd, model: ModelView, owner: str, acknowledges: bool) -> int:
        self.streams[number := self.worker + next(self._numbers)] = stream
        self.send("notify", "begin_stream", self.worker, number, model.id, owner, acknowledges)
        return number

    def open_call(
        self, call: Ending, models: list[int], owner: str, channels: int, is_live: bool
    ) -> tuple[int, asyncio.Future[list[list[int]]]]:
        """Gives the call's number, and then its handles. Unless it is refused, it lasts until `end_call`."""
        self.calls[number := self.worker + next(self._numbers)] = call
        return number, self._call("open_call", self.worker, number, models, owner, channels, is_live)

    def end_call(self, number: int) -> None:
        del self.calls[number]
        self.notify.end_call(number)

    def guess_model(self, key: Key) -> ModelView | None:
        """The model that this session had when it was last seen here, or else that of the latest session seen."""
        return self.models.get(self._guesses.get(key, self._latest_model))

    async def model_of(self, key: Key, token: int = ANY_TOKEN) -> ModelView:
        return self.model((await self.call.describe(key, token)).model_id)

    async def find_model(self, name: str, version: str | None = None, owner: str | None = None) -> ModelView:
        return self.model(await self.call.find_model(name, version, owner))

    def model(self, model_id: int) -> ModelView:
        if (model := self.models.get(model_id)) is None:
            raise Unavailable("the model was replaced while this request was read; try again")
        return model

    async def render_metrics(self) -> bytes:
        """Adds up the metrics of all processes. Doing that in the engine would hold up every step."""
        return await asyncio.to_thread(metrics.as_text, await self._call("collect_metrics"))

    async def settle(self) -> None:
        """Returns once every row has its answer, and the engine has all that was sent to it."""
        while self._submitted:  # This ends, since the engine refuses the rest at a stop's deadline.
            await asyncio.sleep(_SETTLE_SECONDS)
        await self.call.list_unserved()

    def receive(self, kind: str, *arguments: object) -> None:
        try:
            getattr(self, f"_on_{kind}")(*arguments)
        except Exception as error:  # One request's callback must not end every connection.
            self._loop.call_exception_handler({"message": f"A callback for {kind} failed", "exception": error})

    def _call(self, method: str, *arguments: object, **options: object) -> asyncio.Future[Any]:
        number = next(self._numbers)
        future = self._futures[number] = self._loop.create_future()
        future.add_done_callback(lambda _: self.send("cancel", number) if number in self._futures else None)
        self.send("call", number, method, arguments, options)
        return future

    def _notify(self, method: str, *arguments: object) -> None:
        self.send("notify", method, *arguments)

    def _on_welcome(self, worker: int) -> None:
        self.worker = worker  # This worker's stream numbers count up from here.

    def _on_outcome(self, number: int, *fields: Any) -> None:
        outcome = Outcome(*fields)
        deliver, unanswered = self._submitted.pop(number)
        if unanswered > len(outcome.output):
            self._submitted[number] = deliver, unanswered - len(outcome.output)
        deliver(outcome)

    def _on_result(self, number: int, result: object) -> None:
        if isinstance(result, SessionInfo):
            self._guesses[result.key] = self._latest_model = result.model_id
            if len(self._guesses) > _GUESSES:
                self._guesses.popitem(last=False)
        if not (future := self._futures.pop(number)).cancelled():
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)  # type: ignore[arg-type]

    def _on_models(self, new: list[ModelView], loaded: set[int], current: list[int]) -> None:
        self.models = {each.id: each for each in (*self.models.values(), *new) if each.id in loaded}
        self.current = {self.models[each].name: self.models[each] for each in current}
        for name in self.current:
            self.clipped.labels(name)  # Prometheus sees no increase in a series that starts above zero.

    def _on_saved(self, frames: dict[int, int]) -> None:
        for number, frame in frames.items():
            if (stream := self.streams.get(number)) is not None:
                stream.durable = max(stream.durable, frame)

    def _on_close(self, number: int, error: QlstmError) -> None:
        if (stream := self.streams.get(number) or self.calls.get(number)) is not None:
            stream.fail(error)

    def _on_collect(self) -> None:
        self.send("collected", metrics.packed(self.registry.collect()))

    def _on_stop(self, phase: Phase) -> None:
        self.on_stop(phase)

    def _on_reload(self, *credentials: object) -> None:
        self.on_reload(*credentials)
