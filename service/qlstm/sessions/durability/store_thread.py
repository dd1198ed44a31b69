"""A thread calls the store, so that the event loop never waits for it. It also tracks the store's health."""

import logging
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.durability.copies import Writes
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.queue import JobQueue
from qlstm.sessions.store import Claim, MissingBundle, Record, Store, StoreUnavailable, Write
from qlstm.sessions.store.interface import NO_VERSION

log = logging.getLogger(__name__)

T = TypeVar("T")
Epochs = list[tuple[str, int]]

STUCK_SECONDS = 10  # A store that takes longer over one call counts as failing.
_REPORT_SECONDS = 10
_TRIAL_BYTES = 64 << 10, 4 << 20  # The smallest and the largest trial write


class StoreThread:
    """Calls run one at a time and in order, and their results reach the loop in that order."""

    def __init__(self, store: Store, metrics: Metrics, queue: JobQueue) -> None:
        self.shared = store.shared
        self._store, self._metrics, self._queue = store, metrics, queue
        self._thread = ThreadPoolExecutor(1, "qlstm-store")
        self._failure: str | None = None
        self._refused_bytes: int | None = None  # The size of the last write, if it failed
        self._wrote = False  # A write has succeeded since the last health check.
        self._call_started: float | None = None
        self._last_report = -float("inf")

    @property
    def failure(self) -> str | None:
        """Why the store is failing, or None if it works."""
        started = self._call_started
        if started is not None and time.monotonic() > started + STUCK_SECONDS:
            return f"the state store has not answered for {STUCK_SECONDS} s"
        return self._failure

    def ask(self, call: Callable[[], T], then: Callable[[T | StoreUnavailable], None]) -> Future[None]:
        """Runs `call` on the store's thread, and passes its result to `then` in the loop's next round."""

        def run() -> None:
            result: T | StoreUnavailable
            try:
                result = call()
            except StoreUnavailable as error:
                result = error
            except Exception as error:
                log.exception("A call to the state store failed")
                result = StoreUnavailable(f"the state store failed: {error!r}")
                self._failure = str(result)
            self._queue.post(partial(then, result))

        return self._thread.submit(run)

    def close(self) -> None:
        self._thread.shutdown()

    # The rest is for `ask` to call.

    def claim(self, names: Sequence[str]) -> list[Claim]:
        return self._write("claim", partial(self._store.claim, names), []) if names else []

    def peek(self, names: Sequence[str]) -> list[Record | None]:
        return self._call("peek", partial(self._store.peek, names)) if names else []

    def commit(self, writes: Writes, deletes: Epochs, checks: Epochs, models: Collection[ServedModel] = ()) -> set[str]:
        """Gives the keys that were fenced out. `models` are those of the writes."""
        if not (writes or deletes or checks):
            return set()
        unsent = {model.version: model for model in models}
        while True:
            try:
                fenced = self._write("commit", partial(self._store.commit, writes, deletes, checks), writes)
                break
            except MissingBundle as missing:
                if (model := unsent.pop(missing.version, None)) is None:
                    raise
                self._write("put_bundle", partial(self._store.put_bundle, model.version, model.bundle.data), writes)
        if writes:
            self._failure, self._refused_bytes, self._wrote = None, None, True
        return fenced

    def write_ahead(self, answer: memoryview) -> bool:
        return self._call("write_ahead", partial(self._store.write_ahead, answer))

    def check_health(self) -> None:
        """Finds out whether a store without traffic has begun to fail, or works again."""
        wrote, self._wrote = self._wrote, False
        if wrote:
            return
        try:
            self._call("probe", self._store.probe)
            if self._refused_bytes is not None:
                self._try_writing(self._refused_bytes)
        except StoreUnavailable as error:
            self._failure = str(error)
        else:
            self._failure = self._refused_bytes = None

    def sweep(self, versions: Collection[str]) -> list[str]:
        """Expires stored sessions, and gives their keys."""
        return self._call("sweep", partial(self._store.sweep, None, versions)).expired

    def count(self) -> dict[str, int]:
        """Counts each owner's sessions."""
        return dict(self._call("count", self._store.counts).owners)

    def _try_writing(self, size: int) -> None:
        """A probe may fit where sessions do not, so this writes as much as was refused, under a key of no owner."""
        key, size = f"trial-{uuid.uuid4().hex}", min(max(size, _TRIAL_BYTES[0]), _TRIAL_BYTES[1])
        (claim,) = self._call("probe", partial(self._store.claim, [key]))
        write = Write(key, claim.epoch, NO_VERSION, time.time(), bytes(size))
        try:
            self._call("probe", partial(self._store.commit, [write], [], []))
        finally:
            self._call("probe", partial(self._store.commit, [], [(key, claim.epoch)], []))

    def _write(self, name: str, call: Callable[[], T], writes: Iterable[Write]) -> T:
        try:
            return self._call(name, call)
        except MissingBundle:
            raise
        except StoreUnavailable as error:
            self._failure, self._refused_bytes = str(error), sum(len(data) + len(answer) for *_, data, answer in writes)
            raise

    def _call(self, name: str, call: Callable[[], T]) -> T:
        started = self._call_started = time.monotonic()
        try:
            return call()
        except MissingBundle:
            raise
        except StoreUnavailable as error:
            self._metrics.store_errors.inc()
            if started > self._last_report + _REPORT_SECONDS:
                self._last_report = started
                log.error("The state store failed: %s", error)
            raise
        finally:
            self._call_started = None
            self._metrics.store_seconds.labels(name).observe(time.monotonic() - started)
