"""Sessions as their callers see them: bounded calls that hand a job to the dispatcher and await its answer."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from prometheus_client import generate_latest

from qlstm.errors import DeviceError, InvalidInput, QlstmError
from qlstm.sessions import lifecycle, opening
from qlstm.sessions.admission import Cost
from qlstm.sessions.capacity import OWN_LOOP, Capacity
from qlstm.sessions.catalog.versions import Catalog, ServedModel
from qlstm.sessions.costs import FrameCost
from qlstm.sessions.durability import listing
from qlstm.sessions.durability.checkpoints import Checkpoints
from qlstm.sessions.durability.claims import restore_model
from qlstm.sessions.durability.snapshot import Snapshot
from qlstm.sessions.errors import Unavailable
from qlstm.sessions.jobs import Control, Infer, Upkeep
from qlstm.sessions.limits import Limits
from qlstm.sessions.loop import Dispatcher
from qlstm.sessions.messages import (
    ANY_TOKEN,
    UNNUMBERED,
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
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.queue import Intake
from qlstm.sessions.row_job import Allocate
from qlstm.sessions.store import Store, StoreUnavailable
from qlstm.sessions.table import Change, HoldingStream, SessionTable, Slots

T = TypeVar("T")

TIDY_SECONDS = 1
_ROUNDS_PER_LEASE = 60
_AGE_NOTE_SECONDS = 30  # After which a worker that says no more of its checkpoints has gone


class LocalSessions:
    """`interface.Sessions`, in the process that owns the device. Use it inside `async with`."""

    def __init__(self, catalog: Catalog, limits: Limits, store: Store, owners: Collection[str] = ()) -> None:
        self.catalog, self.limits, self.store, self.owners = catalog, limits, store, owners
        self.metrics = Metrics()
        self.registry, self.shares_store = self.metrics.registry, store.shared
        self._intake = Intake(limits, owners)
        # In monotonic time, once the server is stopping. Past it, unfinished work is dropped and only saving goes on.
        self.stop_deadline: float | None = None
        self._table = SessionTable(limits, owners)
        self.checkpoints = Checkpoints(
            self._table,
            self._intake.enqueue,
            lambda work: self._dispatcher.call(work),
            shared=store.shared,
            is_stopping=lambda: self.stop_deadline is not None or self.refusal is not None,
        )
        self._capacity = Capacity(
            self._table,
            catalog.loaded_models,
            FrameCost().measure,
            self.metrics.streams_refused.inc,
            shared_cores=None if catalog.device.info.kind == "gpu" else catalog.device.info.compute_units,
            max_streams=limits.max_streams,
        )
        self._stream_numbers = itertools.count(1)
        self._streams: dict[int, tuple[HoldingStream, ServedModel]] = {}
        self._taken: Callable[[int], None] = lambda stream: None
        self._checkpoint_ages: dict[int, tuple[float, float]] = {}  # By worker, each with when it was noted
        self._searches: dict[str, asyncio.Lock] = {}  # By owner

    async def __aenter__(self) -> "LocalSessions":
        self._loop = asyncio.get_running_loop()
        self._dispatcher = Dispatcher(
            self._table,
            self.store,
            self.catalog,
            self.limits,
            self.metrics,
            deliver=self._intake.deliver,
            fail=self._intake.fail,
            is_overdue=lambda: (deadline := self.stop_deadline) is not None and time.monotonic() >= deadline,
        )
        self._intake.start(self._dispatcher.submit)
        await self._tidy_store(())
        self._tidying = asyncio.create_task(self._keep_tidy())
        self.refusal = None
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.refusal = self.refusal or Unavailable("the server is shutting down")
        self._tidying.cancel()
        self._intake.admission.admit_waiting(past_limits=True)
        await self.checkpoints.close()
        await self._dispatcher.stop()

    @property
    def refusal(self) -> QlstmError | None:
        """Why no request is accepted now."""
        return self._intake.refusal

    @refusal.setter
    def refusal(self, error: QlstmError | None) -> None:
        self._intake.refusal = error

    @property
    def unsaved(self) -> QlstmError | None:
        """Why the stop could not save steps that were answered."""
        return self.checkpoints.loss

    def submit(self, rows: Rows, deliver: Callable[[Outcome], None], allocate: Allocate | None = None) -> None:
        """`allocate` gives the memory of the outputs, where a caller wants them in its own."""
        try:
            model = self._served(rows.model)
        except QlstmError as error:
            return self._intake.refuse_rows(rows, deliver, error)
        deliver = deliver if rows.handles is None else self._capacity.timed(deliver)
        self._intake.submit_rows(model, rows, deliver, allocate or self.buffer)

    def buffer(self, size: int) -> NDArray[np.uint8]:
        return np.empty(size, np.uint8)

    def create(
        self, key: Key, model: str, version: str | None = None, ttl: int | None = None
    ) -> asyncio.Future[SessionInfo]:
        return self.control(
            [key], partial(lifecycle.create, catalog=self.catalog, name=model, version=version, ttl=ttl)
        )

    def describe(self, key: Key, token: int = ANY_TOKEN) -> asyncio.Future[SessionInfo]:
        return self._with_token([key], token, lifecycle.describe)

    def delete(self, key: Key, token: int = ANY_TOKEN) -> asyncio.Future[SessionInfo | None]:
        return self._with_token([key], token, lifecycle.delete, erases=True)

    def reset(self, key: Key, step: int | None = None, token: int = ANY_TOKEN) -> asyncio.Future[SessionInfo]:
        return self._with_token([key], token, partial(lifecycle.reset, named_step=_named(step)))

    def fork(
        self, parent: Key, child: Key, step: int | None = None, token: int = ANY_TOKEN
    ) -> asyncio.Future[SessionInfo]:
        if parent == child:
            raise lifecycle.session_exists(child)
        return self._with_token([parent, child], token, partial(lifecycle.fork, named_step=_named(step)))

    def export_state(self, key: Key, token: int = ANY_TOKEN) -> asyncio.Future[Snapshot]:
        return self._with_token([key], token, lifecycle.export_state)

    def import_state(
        self, key: Key, snapshot: Snapshot, step: int | None = None, token: int = ANY_TOKEN, only_new: bool = False
    ) -> asyncio.Future[SessionInfo]:
        perform = partial(
            lifecycle.import_state, catalog=self.catalog, snapshot=snapshot, named_step=_named(step), only_new=only_new
        )
        return self._with_token([key], token, perform, len(snapshot.state))

    def control(
        self, keys: Sequence[Key], perform: Callable[[SessionTable, Slots], tuple[T, Change | None]]
    ) -> asyncio.Future[T]:
        """Runs `perform` in the turn of distinct sessions, and commits its change."""
        return self._intake.submit(Control(keys, perform), _cost(keys))

    async def list_sessions(self, owner: str, after: str = "", limit: int = 1000) -> Sequence[ListedSession]:
        self._intake.check_accepting()
        return await asyncio.to_thread(listing.list_sessions, self.store, owner, after, limit)

    async def find_model(self, name: str, version: str | None = None, owner: str | None = None) -> ServedModel:
        if version is not None and owner is not None and self.catalog.loaded(name, version) is None:
            async with self._searches.setdefault(owner, asyncio.Lock()):  # So that no owner takes all the threads
                resumes = await asyncio.to_thread(listing.has_session_of, self.store, owner, name, version)
            if resumes:
                return await self.stored_model(name, version)
        return self.catalog.find(name, version)

    async def stored_model(self, name: str, version: str) -> ServedModel:
        served = self.catalog.loaded(name, version)
        served = served or await asyncio.to_thread(restore_model, self.catalog, self.store, name, version)
        return served or self.catalog.find(name, version)

    def peek_model(self, key: Key) -> ServedModel | None:
        slot = self._table.slots.get(key)
        model: ServedModel | None = None if slot is None else self._table.model[slot]
        return model

    def current_model(self, name: str) -> ServedModel | None:
        return self.catalog.current.get(name)

    async def list_models(self) -> Models:
        catalog = self.catalog
        building = catalog.building  # First, so that a model whose build ends now is in one list or both
        return Models(dict(catalog.current), catalog.broken, building, catalog.stray)

    def note_loop(self, busy: float, lag: float, worker: int = OWN_LOOP) -> None:
        self._capacity.note_loop(worker, busy, lag)

    def begin_stream(self, model: ModelView, taken: Callable[[int], None] | None = None) -> int:
        """`taken` stands in for the callback of `watch_streams`."""
        stream = next(self._stream_numbers)
        notify = partial(self._loop.call_soon, taken or self._taken, stream)
        self._streams[stream] = HoldingStream(notify), self._served(model)
        return stream

    def watch_streams(self, taken: Callable[[int], None]) -> None:
        self._taken = taken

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
    ) -> asyncio.Future[Opened]:
        served, keys = self._served(model), [Key(owner, each) for each in ids]
        if stream is not None and stream not in self._streams:
            raise Unavailable("the stream has ended")
        holder = None if stream is None else self._streams[stream][0]
        tokens = np.full(len(keys), ANY_TOKEN, np.int64) if tokens is None else tokens
        most_held = self.limits.max_sessions if holder is None else self.limits.quota(served.footprint).held
        perform = partial(
            opening.open_all,
            model=served,
            create=create and not resume,
            ttl=ttl,
            tokens=tokens,
            most_held=most_held,
            admit=None
            if holder is None
            else lambda slots, new: self._capacity.admit(served, slots, new, len(holder.slots)),
        )
        job = Control(keys, perform, holder, tokens, resume)
        return self._intake.submit(job, Cost(owner, ids=len(keys)), waits=holder is not None)

    def copy_checkpoint(self, model: ModelView, handles: Integers) -> asyncio.Future[int]:
        return asyncio.ensure_future(self.checkpoints.copy_checkpoint(self._served(model), handles))

    def save_checkpoint(self, checkpoint: int, chosen: Flags, last: bool) -> asyncio.Future[Flags]:
        return asyncio.ensure_future(self.checkpoints.save_checkpoint(checkpoint, chosen, last))

    def end_streams(self, model: ModelView, streams: Sequence[int], withheld: Integers | None) -> None:
        if ended := [self._streams.pop(stream) for stream in streams if stream in self._streams]:
            holders, served = [holder for holder, _ in ended], ended[0][1]
            self._intake.admission.after_waiting(partial(self.checkpoints.end_streams, served, holders, withheld))

    async def infer(
        self, model: ModelView, inputs: NDArray[Any], owner: str, output_dtype: str | None = None
    ) -> tuple[NDArray[Any], int]:
        model = self._served(model)
        self.catalog.check_served(model)
        self._intake.admission.check_size(owner, self._measure(model, inputs))
        width = self.limits.quota(model.footprint).spare_rows // 4  # Two rows a sequence, and half for the sessions
        parts: list[tuple[NDArray[Any], int]] = []
        for first in range(0, len(inputs), width):
            job = Infer(model, inputs[first : first + width], output_dtype)
            try:
                parts.append(await self._intake.submit(job, Cost(owner, self._measure(model, job.input))))
            except asyncio.CancelledError:
                self._dispatcher.cancel(job)
                raise
        outputs, clipped = zip(*parts, strict=True)
        return parts[0] if len(parts) == 1 else (await asyncio.to_thread(np.concatenate, outputs), sum(clipped))

    async def health(self) -> Health:
        if isinstance(self.refusal, DeviceError):
            self._intake.check_accepting()
        return Health(self.catalog.device.info.name, self.catalog.device.kernels)

    async def check_ready(self, *, store: bool = True) -> None:
        self._intake.check_accepting()
        if store and (failure := self._dispatcher.store_thread.failure) is not None:
            raise StoreUnavailable(failure)

    async def render_metrics(self) -> bytes:
        self.update_metrics()
        return generate_latest(self.registry)

    def count_clipped(self, model: str, values: int) -> None:
        self.metrics.clipped.labels(model).inc(values)

    def note_checkpoint_age(self, seconds: float, worker: int = 0) -> None:
        self._checkpoint_ages[worker] = seconds, time.monotonic()

    def update_metrics(self) -> None:
        metrics, device = self.metrics, self.catalog.device
        metrics.device.labels(device.info.name, device.info.kind, device.kernels).set(1)
        metrics.note_team_stalls(device.team_stalls)
        sessions, resident = self._table.open_sessions, int(np.count_nonzero(self._table.epoch > 0))
        resident = max(resident - len(self._table.parked), 0)
        metrics.sessions.set(sessions)
        metrics.resident.set(resident)
        metrics.parked.set(max(sessions - resident, 0))
        metrics.store_failing.set(self._dispatcher.store_thread.failure is not None)
        metrics.checkpoint_age.set(self._checkpoint_age())
        for resource, share in self._capacity.used.items():
            metrics.capacity_used.labels(resource).set(share)
        metrics.queue.set(self._intake.admission.requests.used)
        metrics.queue_bytes.set(self._intake.admission.bytes.used)
        metrics.answer_bytes.set(self._table.answers.bytes)
        metrics.versions.set(self.catalog.versions)
        metrics.broken.set(len(self.catalog.broken))
        metrics.rows_used.clear()
        for name, served in self.catalog.current.items():
            metrics.steps.labels(name)  # Prometheus sees no increase in a series that starts above zero.
            metrics.clipped.labels(name)
            metrics.rows_used.labels(name).set(served.rows_used)

    def _checkpoint_age(self) -> float:
        since = time.monotonic() - _AGE_NOTE_SECONDS
        return max((age for age, noted in self._checkpoint_ages.values() if noted > since), default=0)

    async def _keep_tidy(self) -> None:
        for count in itertools.count():
            await asyncio.sleep(TIDY_SECONDS)
            # A bundle outlasts its last session for a while: that session's last request may yet be repeated.
            versions = () if count % _ROUNDS_PER_LEASE else self.catalog.loaded_versions
            with suppress(QlstmError):  # Each is logged where it arises.
                await self._tidy_table()
            await self._tidy_store(versions)
            with suppress(QlstmError):
                await self._retry_checkpoints()

    async def _tidy_table(self) -> None:
        self._capacity.checkpoint_age = self._checkpoint_age()
        self._dispatcher.call(self._capacity.survey)
        self._dispatcher.call(self._table.answers.settle)
        overdue = self._dispatcher.call(self._dispatcher.residency.tidy)
        for model, handles in overdue.items():
            await self._intake.enqueue(Upkeep(model, handles, partial(opening.expire_all, model=model)))

    async def _tidy_store(self, versions: Collection[str]) -> None:
        def recount(stored: dict[str, int] | StoreUnavailable) -> None:
            if not isinstance(stored, StoreUnavailable):
                self._table.recount(stored)

        thread = self._dispatcher.store_thread
        await asyncio.wrap_future(thread.ask(thread.check_health, lambda _: None))
        await asyncio.wrap_future(thread.ask(partial(thread.sweep, versions), recount))

    async def _retry_checkpoints(self) -> None:
        if (job := self._dispatcher.retry_checkpoints()) is not None:
            await self._intake.enqueue(job)

    def _served(self, model: ModelView) -> ServedModel:
        return model if isinstance(model, ServedModel) else self.catalog.find(model.name, model.version)

    def _measure(self, model: ServedModel, inputs: NDArray[Any]) -> int:
        """Checks sequences against the limits, and returns the bytes that they and their output take."""
        if inputs.ndim != 3 or inputs.shape[-1] != model.model.input.size or not inputs.size:
            raise InvalidInput(
                f"the input has shape {list(inputs.shape)}; expected 3 axes, "
                f"with at least one step of {model.model.input.size} values"
            )
        steps = inputs.size // model.model.input.size
        self._intake.check_steps(steps)
        return inputs.nbytes + steps * model.output_bytes

    def _with_token(
        self,
        keys: Sequence[Key],
        token: int,
        perform: Callable[..., tuple[T, Change | None]],
        size: int = 0,
        erases: bool = False,
    ) -> asyncio.Future[T]:
        """As `control`, for a request that may name the token of its first session."""
        tokens = np.array([token] + [ANY_TOKEN] * (len(keys) - 1), np.int64)
        return self._intake.submit(
            Control(keys, partial(perform, token=token), None, tokens, erases=erases), _cost(keys, size)
        )


def _cost(keys: Sequence[Key], size: int = 0) -> Cost:
    """The keys of one request have one owner."""
    return Cost(keys[0].owner if keys else "", size, len(keys))


def _named(step: int | None) -> int:
    return UNNUMBERED if step is None else step
