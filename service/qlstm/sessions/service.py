"""All that a worker may ask of the engine: `submit` for rows, and the other public methods through its `call`.

A method that is not `async` has queued its job when it returns, and such jobs apply in the order of their calls.
Cancelling one only discards its answer. A call whose `token` is not its session's finds no session.
"""

import asyncio
import time
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import DeviceError, InvalidInput, QlstmError
from qlstm.sessions import lifecycle
from qlstm.sessions.calls import Calls
from qlstm.sessions.capacity import Capacity
from qlstm.sessions.catalog.versions import Catalog, ServedModel
from qlstm.sessions.durability import listing
from qlstm.sessions.durability.checkpoints import Checkpoints
from qlstm.sessions.durability.claims import restore_model
from qlstm.sessions.durability.snapshot import Snapshot
from qlstm.sessions.errors import Unavailable, UnknownSession
from qlstm.sessions.holds import Stream
from qlstm.sessions.jobs import Allocate, Control, Infer, RowJob, Sender, own_memory
from qlstm.sessions.limits import Limits
from qlstm.sessions.loop import Loop
from qlstm.sessions.messages import (
    ANY_TOKEN,
    REVIEW_SECONDS,
    UNNUMBERED,
    Delays,
    Health,
    Integers,
    Key,
    ListedSession,
    Moved,
    Opened,
    Outcome,
    Rows,
    SessionInfo,
    Unserved,
)
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.moves import Moves
from qlstm.sessions.queue import JobQueue
from qlstm.sessions.store import Store, StoreUnavailable
from qlstm.sessions.table import Change, SessionTable, Slots
from qlstm.sessions.tidying import Tidier

T = TypeVar("T")


class Sessions:
    """Use it inside `async with`."""

    def __init__(self, catalog: Catalog, limits: Limits, store: Store, owners: Collection[str] = ()) -> None:
        self.catalog, self.limits, self.store, self.owners = catalog, limits, store, owners
        self.metrics, self.table = Metrics(), SessionTable(limits, owners)
        self.workers: dict[int, Callable[..., None]] = {}  # Each sends a message to its worker.
        self.stop_deadline: float | None = None  # In monotonic time, once the server is stopping
        self._searches: dict[str, asyncio.Lock] = {}  # By owner

    async def __aenter__(self) -> "Sessions":
        self.queue = JobQueue(self.table, self.limits, self.owners)
        self.loop = Loop(self.table, self.queue, self.store, self.catalog, self.limits, self.metrics, self._is_overdue)
        self.checkpoints = Checkpoints(self.table, self.queue, self, shared=self.store.shared)
        calls: dict[int, Stream] = {}
        self.capacity = Capacity(
            self.table, ChainMap(calls, self.checkpoints.streams), self.metrics, self.limits.max_streams
        )
        self.calls = Calls(calls, self.table, self.queue, self.capacity, self.limits)
        self._moves = Moves(self.catalog, self.store, self.queue, self._find, self._restore)
        self._tidier = Tidier(self.table, self.queue, self.loop, self.catalog, self.metrics)
        await self._tidier.tidy_store()
        self._background = [asyncio.create_task(task) for task in (self._tidier.run(), self._review_capacity())]
        self.queue.refusal = None
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.queue.refusal = self.queue.refusal or Unavailable("the server is shutting down")
        for task in self._background:
            task.cancel()
        await self.checkpoints.close()
        await self.loop.stop()

    # Steps

    def submit(self, rows: Rows, deliver: Callable[[Outcome], None], allocate: Allocate = own_memory) -> None:
        """Never raises. Each row is in exactly one outcome, which `deliver` gets in a later turn of the event loop."""
        count, batches = rows.table.shape[1], self.loop.batches
        if rows.progress:
            self.checkpoints.progress.update(rows.progress)
        try:
            if (model := self.catalog.by_id.get(rows.model)) is None:
                raise UnknownSession("no session runs this version of the model any more")
            self.queue.add_rows(RowJob(model, rows, [Sender(deliver, allocate, count, count)]))
            batches.waiting_since = batches.waiting_since or time.perf_counter()
        except QlstmError as error:
            asyncio.get_running_loop().call_soon(deliver, Outcome.failed(np.arange(count), error))

    async def infer(
        self, model_id: int, inputs: NDArray[Any], owner: str, output_dtype: str | None = None
    ) -> tuple[NDArray[Any], int]:
        """Runs each sequence of `inputs[B,T,I]` from a fresh state. Cancelling it ends its work on the device.

        It gives the output, and how many values the device clipped.
        """
        model, batches = self._model(model_id), self.loop.batches
        self.catalog.check_served(model)
        if inputs.ndim != 3 or inputs.shape[-1] != model.model.input.size or not inputs.size:
            expected = f"3 axes, with at least one step of {model.model.input.size} values"
            raise InvalidInput(f"the input has shape {list(inputs.shape)}; expected {expected}")
        sequence_bytes = inputs[0].nbytes + inputs.shape[1] * model.output_bytes
        self.queue.check_size(owner, len(inputs) * sequence_bytes, len(inputs) * inputs.shape[1])
        # A sequence takes two rows, and sessions keep half of the spare rows.
        width = self.limits.quota(model.footprint).spare_rows // 4
        parts: list[tuple[NDArray[Any], int]] = []
        for first in range(0, len(inputs), width):
            part = inputs[first : first + width]
            job = Infer(model, part, output_dtype, owner=owner, size=len(part) * sequence_bytes)
            batches.waiting_since = batches.waiting_since or time.perf_counter()
            try:
                parts.append(await self.queue.add(job))
            except asyncio.CancelledError:
                self.queue.post(partial(batches.drop, Unavailable("the request was cancelled"), job))
                raise
        outputs, clipped = zip(*parts, strict=True)
        return parts[0] if len(parts) == 1 else (await asyncio.to_thread(np.concatenate, outputs), sum(clipped))

    # One session

    def create(
        self, key: Key, model: str, version: str | None = None, ttl: int | None = None
    ) -> asyncio.Future[SessionInfo]:
        return self.control(
            [key], partial(lifecycle.create, catalog=self.catalog, name=model, version=version, ttl=ttl)
        )

    def describe(self, key: Key, token: int = ANY_TOKEN) -> asyncio.Future[SessionInfo]:
        def perform(table: SessionTable, slots: Slots) -> tuple[SessionInfo, None]:
            info = lifecycle.describe(table, slots, token)
            self._tidier.keep_loaded(table.model[slots[0]])
            return info, None

        return self.control([key], perform, token)

    def delete(self, key: Key, token: int = ANY_TOKEN) -> asyncio.Future[SessionInfo | None]:
        """Gives the session as it was, or None if it was damaged."""
        return self.control([key], partial(lifecycle.delete, token=token), token, deletes=True)

    def reset(self, key: Key, step: int | None = None, token: int = ANY_TOKEN) -> asyncio.Future[SessionInfo]:
        return self.control([key], partial(lifecycle.reset, named_step=_named(step), token=token), token)

    def fork(
        self, parent: Key, child: Key, step: int | None = None, token: int = ANY_TOKEN
    ) -> asyncio.Future[SessionInfo]:
        if parent == child:
            raise lifecycle.session_exists(child)
        return self.control([parent, child], partial(lifecycle.fork, named_step=_named(step), token=token), token)

    def export_state(self, key: Key, token: int = ANY_TOKEN) -> asyncio.Future[Snapshot]:
        return self.control([key], partial(lifecycle.export_state, token=token), token)

    def import_state(
        self, key: Key, snapshot: Snapshot, step: int | None = None, token: int = ANY_TOKEN, only_new: bool = False
    ) -> asyncio.Future[SessionInfo]:
        perform = partial(lifecycle.import_state, catalog=self.catalog, snapshot=snapshot, only_new=only_new)
        return self.control([key], partial(perform, named_step=_named(step), token=token), token, len(snapshot.state))

    def control(
        self,
        keys: Sequence[Key],
        perform: Callable[[SessionTable, Slots], tuple[T, Change | None]],
        token: int = ANY_TOKEN,
        size: int = 0,
        deletes: bool = False,
    ) -> asyncio.Future[T]:
        """Runs `perform` in the turn of one owner's sessions, and commits its change. `token` is for `keys[0]`."""
        tokens, owner = np.array([token] + [ANY_TOKEN] * (len(keys) - 1), np.int64), keys[0].owner if keys else ""
        return self.queue.add(Control(keys, perform, tokens, deletes=deletes, owner=owner, size=size, ids=len(keys)))

    async def list_sessions(self, owner: str, after: str = "", limit: int = 1000) -> Sequence[ListedSession]:
        """The owner's sessions whose ids follow `after`, in order. Fewer than `limit` means that there are no more."""
        self.queue.check_accepting()
        return await asyncio.to_thread(listing.list_sessions, self.store, owner, after, limit)

    async def move(
        self, owner: str, name: str, version: str | None, ids: Sequence[str] | None, real_values: bool = False
    ) -> Moved:
        return await self._moves.move(owner, name, version, ids, real_values)

    # Models

    async def find_model(self, name: str, version: str | None = None, owner: str | None = None) -> int:
        """The id of the current version, or of one that `owner` has a session of. Without an owner, any loaded one."""
        model = self.catalog.find(name, version) if owner is None else await self._find(name, version, owner)
        return self._tidier.keep_loaded(model)

    async def await_moves(self, owner: str, name: str) -> None:
        """A gateway whose stream a move has ended waits here, so that it does not find its sessions half moved."""
        await self._moves.wait(owner, name)

    async def _find(self, name: str, version: str | None, owner: str) -> ServedModel:
        served = None if version is None else self.catalog.loaded(name, version)
        if version is None or (served is not None and served is self.catalog.current.get(name)):
            return served or self.catalog.find_current(name)
        if served is not None and self.table.has_session_of(owner, served):
            return served
        async with self._searches.setdefault(owner, asyncio.Lock()):  # One owner must not take all the threads.
            has_session = await asyncio.to_thread(listing.has_session_of, self.store, owner, name, version)
        return (has_session and await self._restore(name, version)) or self.catalog.find_current(name, version)

    async def stored_model(self, name: str, version: str) -> int:
        """Loads a version from the store. `name` must come from a stored record, since each name costs a pool."""
        return self._tidier.keep_loaded(await self._restore(name, version) or self.catalog.find(name, version))

    async def _restore(self, name: str, version: str) -> ServedModel | None:
        served = self.catalog.loaded(name, version)
        return served or await asyncio.to_thread(restore_model, self.catalog, self.store, name, version)

    async def list_unserved(self) -> Unserved:
        return Unserved(self.catalog.broken, self.catalog.building, self.catalog.stray)

    def _model(self, model_id: int) -> ServedModel:
        if (model := self.catalog.by_id.get(model_id)) is None:
            raise Unavailable("the model was replaced while this request was read; try again")
        return model

    # Streams

    def begin_stream(self, worker: int, number: int, model_id: int, owner: str, acknowledges: bool) -> None:
        """The worker chooses the number, and must call `end_stream` with it."""
        end = partial(self._close, worker, number)
        try:
            self.checkpoints.add(Stream(number, worker, self._model(model_id), owner, acknowledges, end))
        except Unavailable as error:
            end(error)

    def open(
        self,
        number: int,
        ids: Sequence[str],
        tokens: Integers,
        *,
        create: bool,
        resume: bool = False,
        ttl: int | None = None,
        offsets: Integers | None = None,
    ) -> asyncio.Future[Opened]:
        """Gives a stream the handles of distinct ids. `create` opens the missing ones, and `resume` rewinds them first.

        It waits for room in the queue, in line with the stream's rows.
        """
        stream = self._stream(number)
        model, keys = stream.model, [Key(stream.owner, each) for each in ids]
        self.capacity.admit_again(model.name, keys)
        perform = partial(
            lifecycle.open_all,
            model=model,
            create=create and not resume,
            ttl=ttl,
            tokens=tokens,
            most_held=self.limits.quota(model.footprint).held,
            admit=partial(self.capacity.admit, model.name),
            offsets=offsets,
        )
        opened = self.queue.add(
            Control(keys, perform, tokens, stream, resume, owner=stream.owner, ids=len(keys), waits=True)
        )
        stream.opening.add(opened)
        opened.add_done_callback(stream.opening.discard)
        return asyncio.shield(opened)

    def note_ack(self, number: int, ack: int) -> None:
        """Notes an `ack` that came in a frame without rows."""
        if (progress := self.checkpoints.progress.get(number)) is not None:
            self.checkpoints.progress[number] = progress[0], ack

    def sync(self, number: int) -> asyncio.Future[None]:
        return self.checkpoints.sync(self._stream(number))

    def end_stream(self, number: int, withheld: Integers | None) -> None:
        if (stream := self.checkpoints.streams.get(number)) is not None:
            self.checkpoints.end(stream, withheld)

    async def report_delays(self, delays: Delays) -> bool:
        """Says whether live streams are late anywhere in the server."""
        self.capacity.report(delays)
        return self.capacity.lateness >= 1

    def _stream(self, number: int) -> Stream:
        if (stream := self.checkpoints.streams.get(number)) is None:
            raise Unavailable("the stream has ended")
        return stream

    # Calls

    def open_call(
        self, worker: int, number: int, model_ids: list[int], owner: str, channels: int, is_live: bool
    ) -> asyncio.Future[list[list[int]]]:
        """Gives the handles of a session for each model and channel."""
        models, end = [self._model(each) for each in model_ids], partial(self._close, worker, number)
        handles = self.calls.open(Stream(number, worker, models[0], owner, False, end), models, channels, is_live)
        opened = asyncio.get_running_loop().create_future()
        opened.set_result(handles)
        return opened

    def end_call(self, number: int) -> None:
        self.calls.end(number)

    def _close(self, worker: int, number: int, error: QlstmError) -> None:
        """Has a worker close a stream or call. It waits a turn, since the table may be in the midst of a change."""
        asyncio.get_running_loop().call_soon(self.tell, worker, "close", number, error)

    # The server

    async def health(self) -> Health:
        """Raises DeviceError once the server needs a restart."""
        if isinstance(self.queue.refusal, DeviceError):
            self.queue.check_accepting()
        return Health(self.catalog.device.info.name, self.catalog.device.kernels)

    async def check_ready(self, *, store: bool = True) -> None:
        """Raises the error that a request would get now, if any. `store=False` ignores a failing store."""
        self.queue.check_accepting()
        if store and (failure := self.loop.store_thread.failure) is not None:
            raise StoreUnavailable(failure)

    async def check_models(self) -> None:
        """Raises Unavailable if the model folder is a reason to take no traffic.

        A bad rollout must take none. But replicas share the folder, so a later mistake must not stop those that serve.
        """
        catalog = self.catalog
        if (broken := catalog.broken) and not (catalog.has_been_whole and catalog.current):
            raise Unavailable(f"these bundles do not load: {', '.join(sorted(broken))}; mend or remove them")
        if not (catalog.has_been_whole or catalog.current):
            raise Unavailable("the server has no model yet")

    async def check_room(self) -> None:
        if max(self.capacity.used.values()) >= 1:
            raise Unavailable("the server has no capacity for new streams or calls")

    # The rest is for the engine's own process.

    @property
    def is_stopping(self) -> bool:
        return self.stop_deadline is not None or self.queue.refusal is not None

    def between_rounds(self, work: Callable[[], T]) -> T:
        return self.loop.call(work)

    def tell(self, worker: int, *message: object) -> None:
        if (send := self.workers.get(worker)) is not None:
            send(*message)

    def drop_worker(self, worker: int) -> int:
        """Ends a lost worker's streams and counts them. They are not saved, since clients may have missed answers."""
        del self.workers[worker]
        self.calls.drop_worker(worker)
        streams = [stream for stream in self.checkpoints.streams.values() if stream.worker == worker]
        for stream in streams:
            self.checkpoints.end(stream, None)
        return len(streams)

    def update_metrics(self) -> None:
        metrics, device, table = self.metrics, self.catalog.device, self.table
        metrics.device.labels(device.info.name, device.info.kind, device.kernels).set(1)
        metrics.note_team_stalls(device.team_stalls)
        resident = max(int(np.count_nonzero(table.epoch > 0)) + table.in_calls.total() - len(table.parked), 0)
        metrics.sessions.set(table.open_sessions)
        metrics.resident.set(resident)
        metrics.parked.set(max(table.open_sessions - resident, 0))
        metrics.store_failing.set(self.loop.store_thread.failure is not None)
        metrics.checkpoint_age.set(self.checkpoints.age)
        for resource, share in self.capacity.used.items():
            metrics.capacity_used.labels(resource).set(share)
        metrics.queue.set(self.queue.requests.used)
        metrics.queue_bytes.set(self.queue.bytes.used)
        metrics.answer_bytes.set(table.answers.bytes)
        metrics.versions.set(self.catalog.versions)
        metrics.broken.set(len(self.catalog.broken))
        metrics.kernels_building.set(self.catalog.kernels_building)
        metrics.rows_used.clear()
        for name, served in self.catalog.current.items():
            metrics.steps.labels(name)  # Prometheus sees no increase in a series that starts above zero.
            metrics.rows_used.labels(name).set(served.rows_used)

    def _is_overdue(self) -> bool:
        return self.stop_deadline is not None and time.monotonic() >= self.stop_deadline

    async def _review_capacity(self) -> None:
        while True:
            await asyncio.sleep(REVIEW_SECONDS / 3)
            self.capacity.review()


def _named(step: int | None) -> int:
    return UNNUMBERED if step is None else step
