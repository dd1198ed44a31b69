"""Sessions as the event loop sees them: bounded calls that hand a job to the worker and await its answer."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import DeviceError, InvalidInput, QlstmError
from qlstm.sessions import advance, bulk, chunks, lifecycle
from qlstm.sessions.batching.admission import Admission, Cost
from qlstm.sessions.batching.jobs import Control, Finished, Infer, Job, Many, Outcome, Step
from qlstm.sessions.batching.worker import Worker
from qlstm.sessions.catalog.versions import Catalog, ServedModel
from qlstm.sessions.durability import listing
from qlstm.sessions.durability.checkpoints import Checkpoints
from qlstm.sessions.durability.claims import restore_model
from qlstm.sessions.durability.snapshot import Snapshot
from qlstm.sessions.durability.store import Store, StoreUnavailable
from qlstm.sessions.errors import OverLimit, Unavailable
from qlstm.sessions.lifecycle import SessionInfo
from qlstm.sessions.limits import Limits
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.table import ANY_TOKEN, UNNUMBERED, Change, Holder, Key, Operation, SessionTable, Slots

T = TypeVar("T")

TIDY_SECONDS = 1
_ROUNDS_PER_LEASE = 60


class Sessions:
    """The sessions of one device. Use it from one event loop, inside `async with`.

    Calls that return a future are queued before they return, and apply in the order of the calls. Cancelling a call
    only discards its answer. Inputs are as `Model.encode` gives them, and must stay unchanged until the answer.
    A call whose `token` is not its session's finds no session. The queue is divided among the `owners`.
    """

    def __init__(self, catalog: Catalog, limits: Limits, store: Store, owners: Collection[str] = ()) -> None:
        self.catalog, self.limits, self.store, self.owners = catalog, limits, store, owners
        self.metrics = Metrics()
        self.refusal: QlstmError | None = Unavailable("the server is starting")  # Why no job is accepted now
        # In monotonic time, once the server is stopping. Past it, unfinished work is dropped and only saving goes on.
        self.stop_deadline: float | None = None
        self._table = SessionTable(limits, owners)
        self.checkpoints = Checkpoints(
            self._table,
            self._enqueue,
            shared=store.shared,
            is_stopping=lambda: self.stop_deadline is not None or self.refusal is not None,
        )
        self._admission = Admission(limits, owners)
        self._outbox: list[Job] = []
        self._pending: dict[Job, tuple[asyncio.Future[Any], Cost | None]] = {}
        self._searches: dict[str, asyncio.Lock] = {}  # By owner

    async def __aenter__(self) -> "Sessions":
        self._loop = loop = asyncio.get_running_loop()
        self._worker = Worker(
            self._table,
            self.store,
            self.catalog,
            self.limits,
            self.metrics,
            deliver=lambda finished: loop.call_soon_threadsafe(self._deliver, finished),
            fail=lambda error: loop.call_soon_threadsafe(self._fail, error),
            is_overdue=lambda: (deadline := self.stop_deadline) is not None and time.monotonic() >= deadline,
        )
        await self._tidy_store(())
        self._tidying = asyncio.create_task(self._keep_tidy())
        self.refusal = None
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.refusal = self.refusal or Unavailable("the server is shutting down")
        self._tidying.cancel()
        await self.checkpoints.close()
        self._flush()
        await asyncio.to_thread(self._worker.stop)

    @property
    def unsaved(self) -> QlstmError | None:
        """Why the stop could not save steps that were answered."""
        return self.checkpoints.loss

    def create(
        self, key: Key, model: str, version: str | None = None, ttl: int | None = None
    ) -> asyncio.Future[SessionInfo]:
        return self.control(
            [key], partial(lifecycle.create, catalog=self.catalog, name=model, version=version, ttl=ttl)
        )

    def describe(self, key: Key, token: int = ANY_TOKEN) -> asyncio.Future[SessionInfo]:
        return self._with_token([key], token, lifecycle.describe)

    def delete(self, key: Key, token: int = ANY_TOKEN) -> asyncio.Future[SessionInfo | None]:
        """Gives the session as it was, or None if it was damaged."""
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
        """Runs `perform` on the worker, in the turn of distinct sessions, and commits the change that it returns."""
        return self._submit(Control(keys, perform), _cost(keys))

    async def list_sessions(self, owner: str, after: str = "", limit: int = 1000) -> list[listing.ListedSession]:
        """The owner's sessions whose ids follow `after`, in order. Fewer than `limit` means that there are no more."""
        self.check_accepting()
        return await asyncio.to_thread(listing.list_sessions, self.store, owner, after, limit)

    async def model_of(self, key: Key) -> ServedModel:
        """The model to encode a session's input for. The worker checks that it still is, so a look is enough."""
        return self.peek_model(key) or (await self.describe(key)).model

    async def find_model(self, name: str, version: str | None, owner: str) -> ServedModel:
        """As `Catalog.find`, but an owner may also name a version that only the store has, to resume its sessions."""
        if version is not None and self.catalog.loaded(name, version) is None:
            async with self._searches.setdefault(owner, asyncio.Lock()):  # So that no owner takes all the threads
                resumes = await asyncio.to_thread(listing.has_session_of, self.store, owner, name, version)
            if resumes:
                return await self.stored_model(name, version)
        return self.catalog.find(name, version)

    async def stored_model(self, name: str, version: str) -> ServedModel:
        """A version under the name that a stored record gives it. Never a client's name: each costs a pool."""
        served = self.catalog.loaded(name, version)
        served = served or await asyncio.to_thread(restore_model, self.catalog, self.store, name, version)
        return served or self.catalog.find(name, version)

    def peek_model(self, key: Key) -> ServedModel | None:
        """The model of a session that is open and here now, whatever is queued for it."""
        slot = self._table.slots.get(key)
        model: ServedModel | None = None if slot is None else self._table.model[slot]
        return model

    def advance(
        self,
        key: Key,
        model: ServedModel,
        operation: Operation,
        inputs: NDArray[Any],
        step: int | None = None,
        token: int = ANY_TOKEN,
    ) -> asyncio.Future[tuple[NDArray[Any], int]]:
        """Advances one session by `inputs[T,I]`. Gives the output `[T,O]` and the step that it reached."""
        size = self._measure(model, inputs, 2)
        return self._submit(Step(model, key, _named(step), operation, inputs, token), Cost(key.owner, size, 1))

    def advance_many(
        self,
        model: ServedModel,
        handles: NDArray[np.int64],
        steps: NDArray[np.int64],
        inputs: NDArray[Any],
        faults: NDArray[np.uint8] | None = None,
        *,
        owner: str,
    ) -> asyncio.Future[Outcome]:
        """Advances sessions by `inputs[B,T,I]`, each from the step named (or UNNUMBERED) and with its own status.

        `inputs` and `faults` may be as `encode_rows` gives them.
        """
        size = self._measure(model, inputs, 3)
        _check_rows(handles, steps, len(inputs))
        begin = partial(advance.start_many, named_steps=steps, inputs=inputs, faults=faults)
        return self._submit(Many(model, handles, begin), Cost(owner, size))

    def feed_many(
        self,
        model: ServedModel,
        handles: NDArray[np.int64],
        offsets: NDArray[np.int64],
        inputs: NDArray[Any],
        faults: NDArray[np.uint8] | None = None,
        *,
        owner: str,
    ) -> asyncio.Future[Outcome]:
        """Adds `inputs[B,N]` to what the sessions have buffered, and runs the steps that this completes."""
        rows, length = inputs.shape
        _check_rows(handles, offsets, rows)
        steps = rows * chunks.most_steps(model, length)
        size = self._check_size(model, steps, steps * model.model.input.nbytes)
        begin = partial(chunks.start, named_offsets=offsets, inputs=inputs, faults=faults)
        return self._submit(Many(model, handles, begin), Cost(owner, size))

    def open_many(
        self,
        model: ServedModel,
        keys: Sequence[Key],
        create: bool,
        ttl: int | None = None,
        holder: Holder | None = None,
        resume: bool = False,
        tokens: NDArray[np.int64] | None = None,
    ) -> asyncio.Future[bulk.Opened]:
        """Finds the sessions of distinct keys, and with `create` opens the missing ones. `resume` rewinds them first.

        Without a `holder`, a handle ends when its session is parked.
        """
        tokens = np.full(len(keys), ANY_TOKEN, np.int64) if tokens is None else tokens
        most_held = self.limits.max_sessions if holder is None else self.limits.quota(model.footprint).held
        perform = partial(
            bulk.open_all, model=model, create=create and not resume, ttl=ttl, tokens=tokens, most_held=most_held
        )
        return self._submit(Control(keys, perform, holder, tokens, resume), _cost(keys))

    def reset_many(
        self, model: ServedModel, handles: NDArray[np.int64], steps: NDArray[np.int64], owner: str
    ) -> asyncio.Future[Outcome]:
        _check_rows(handles, steps, len(handles))
        return self._submit(Many(model, handles, partial(bulk.reset_all, named_steps=steps)), Cost(owner))

    def close_many(self, model: ServedModel, handles: NDArray[np.int64], owner: str) -> asyncio.Future[Outcome]:
        return self._submit(Many(model, handles, bulk.close_all), Cost(owner))

    async def infer(self, model: ServedModel, inputs: NDArray[Any], owner: str) -> NDArray[Any]:
        """Runs each sequence of `inputs[B,T,I]` from a fresh state. Cancelling it ends its work on the device."""
        self.catalog.check_served(model)
        self._admission.check_size(owner, self._measure(model, inputs, 3))
        width = self.limits.quota(model.footprint).spare_rows // 4  # Two rows a sequence, and half for the sessions
        parts: list[NDArray[Any]] = []
        for first in range(0, len(inputs), width):
            job = Infer(model, inputs[first : first + width])
            try:
                parts.append(await self._submit(job, Cost(owner, self._measure(model, job.input, 3))))
            except asyncio.CancelledError:
                self._worker.cancel(job)
                raise
        return parts[0] if len(parts) == 1 else await asyncio.to_thread(np.concatenate, parts)

    def check_accepting(self) -> None:
        if self.refusal is not None:
            raise type(self.refusal)(str(self.refusal))  # A new one, or tracebacks would pile up on the stored one

    def check_ready(self) -> None:
        self.check_accepting()
        if (failure := self._worker.store_thread.failure) is not None:
            raise StoreUnavailable(failure)

    def update_metrics(self) -> None:
        metrics, device = self.metrics, self.catalog.device
        metrics.device.labels(device.info.name, device.info.kind, device.kernels).set(1)
        metrics.note_team_stalls(device.team_stalls)
        sessions, resident = self._table.open_sessions, int(np.count_nonzero(self._table.epoch > 0))
        resident = max(resident - len(self._table.parked), 0)
        metrics.sessions.set(sessions)
        metrics.resident.set(resident)
        metrics.parked.set(max(sessions - resident, 0))
        metrics.store_failing.set(self._worker.store_thread.failure is not None)
        metrics.checkpoint_age.set(self.checkpoints.age)
        metrics.queue.set(self._admission.requests.used)
        metrics.queue_bytes.set(self._admission.bytes.used)
        metrics.answer_bytes.set(self._table.answers.bytes)
        metrics.versions.set(self.catalog.versions)
        metrics.broken.set(len(self.catalog.broken))
        metrics.rows_used.clear()
        for name, served in self.catalog.current.items():
            metrics.steps.labels(name)
            metrics.rows_used.labels(name).set(served.rows_used)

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
        overdue = await self._enqueue(Control.chore(self._worker.residency.tidy))
        for model, handles in overdue.items():
            await self._enqueue(Many(model, handles, bulk.expire_all, needs_state=False))

    async def _tidy_store(self, versions: Collection[str]) -> None:
        def recount(stored: dict[str, int] | StoreUnavailable) -> None:
            if not isinstance(stored, StoreUnavailable):
                self._table.recount(stored)

        thread = self._worker.store_thread
        await asyncio.wrap_future(thread.ask(thread.check_health, lambda _: None))
        await asyncio.wrap_future(thread.ask(partial(thread.sweep, versions), recount))

    async def _retry_checkpoints(self) -> None:
        if (job := self._worker.retry_checkpoints()) is not None:
            await self._enqueue(job)

    def _measure(self, model: ServedModel, inputs: NDArray[Any], axes: int) -> int:
        """Checks an input against the limits, and returns the bytes that it and its output take."""
        if inputs.ndim != axes or inputs.shape[-1] != model.model.input.size or not inputs.size:
            raise InvalidInput(
                f"the input has shape {list(inputs.shape)}; expected {axes} axes, "
                f"with at least one step of {model.model.input.size} values"
            )
        return self._check_size(model, inputs.size // model.model.input.size, inputs.nbytes)

    def _check_size(self, model: ServedModel, steps: int, input_bytes: int) -> int:
        if steps > self.limits.max_steps:
            message = f"the input has {steps} steps and the limit is {self.limits.max_steps} (--max-steps)"
            raise OverLimit(f"{message}; send it in parts", code="too_many_steps")
        return input_bytes + steps * model.output_bytes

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
        return self._submit(
            Control(keys, partial(perform, token=token), None, tokens, erases=erases), _cost(keys, size)
        )

    def _submit(self, job: Job, cost: Cost) -> asyncio.Future[Any]:
        self.check_accepting()
        self._admission.admit(cost)
        return self._enqueue(job, cost)

    def _enqueue(self, job: Job, cost: Cost | None = None) -> asyncio.Future[Any]:
        """Past the queue's limits, and while the server stops: saving must not be refused."""
        if isinstance(self.refusal, DeviceError):
            self.check_accepting()
        future = self._loop.create_future()
        self._pending[job] = (future, cost)
        if not self._outbox:
            # Requests that the loop has already read join this one, so the worker wakes once for them all.
            self._loop.call_soon(self._flush)
        self._outbox.append(job)
        return future

    def _flush(self) -> None:
        jobs, self._outbox = self._outbox, []
        self._worker.submit(jobs)

    def _deliver(self, finished: list[Finished]) -> None:
        for each in finished:
            for job, result in zip(each.jobs, each.results, strict=True):
                self._answer(job, result)

    def _fail(self, error: QlstmError) -> None:
        self.refusal = error
        for job in list(self._pending):
            self._answer(job, error)

    def _answer(self, job: Job, result: object) -> None:
        future, cost = self._pending.pop(job)
        if cost is not None:
            self._admission.release(cost)
        if future.cancelled():
            return
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)


def _check_rows(handles: NDArray[np.int64], numbers: NDArray[np.int64], rows: int) -> None:
    if not handles.shape == numbers.shape == (rows,):
        message = f"found {handles.size} handles and {numbers.size} steps or offsets; expected {rows} of each"
        raise InvalidInput(message, code="wrong_shape")


def _cost(keys: Sequence[Key], size: int = 0) -> Cost:
    """The keys of one request have one owner."""
    return Cost(keys[0].owner if keys else "", size, len(keys))


def _named(step: int | None) -> int:
    return UNNUMBERED if step is None else step
