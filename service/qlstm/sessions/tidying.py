"""The engine's work of each second: it expires sessions, lets old versions unload, and checks the store."""

import asyncio
import itertools
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from qlstm.errors import QlstmError
from qlstm.sessions import lifecycle
from qlstm.sessions.catalog.versions import Catalog, ServedModel
from qlstm.sessions.durability.commits import Save
from qlstm.sessions.jobs import Upkeep
from qlstm.sessions.loop import Loop
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.queue import JobQueue
from qlstm.sessions.store import StoreUnavailable
from qlstm.sessions.table import SessionTable

TIDY_SECONDS = 1
_TIDIES_PER_RENEWAL = 60
_LOADED_SECONDS = 3  # A version stays loaded this long after a worker got its id, since the worker may still name it.


class Tidier:
    def __init__(self, table: SessionTable, queue: JobQueue, loop: Loop, catalog: Catalog, metrics: Metrics) -> None:
        self._table, self._queue, self._loop, self._catalog, self._metrics = table, queue, loop, catalog, metrics
        self._loaded_until: dict[ServedModel, float] = {}

    def keep_loaded(self, model: ServedModel) -> int:
        """Gives the version's id, for a worker."""
        self._loaded_until[model] = time.monotonic() + _LOADED_SECONDS
        return model.id

    async def run(self) -> None:
        for count in itertools.count():
            self._tidy_versions()
            await asyncio.sleep(TIDY_SECONDS)
            # The store keeps the bundles of loaded versions, since a closed session's last request may be repeated.
            versions = () if count % _TIDIES_PER_RENEWAL else self._catalog.loaded_versions
            with suppress(QlstmError):  # Each is logged where it arises.
                await self._tidy_table()
            await self.tidy_store(versions)
            with suppress(QlstmError):
                if self._loop.committer.failed_checkpoints:
                    await self._queue.add(Save(self._loop.committer.failed_checkpoints, requests=0))

    async def tidy_store(self, versions: Collection[str] = ()) -> None:
        thread = self._loop.store_thread
        await asyncio.wrap_future(thread.ask(thread.check_health, lambda _: None))
        await asyncio.wrap_future(thread.ask(partial(thread.sweep, versions), self._note_expired))
        await asyncio.wrap_future(thread.ask(thread.count, self._recount))

    def _tidy_versions(self) -> None:
        """The current versions always stay loaded, since workers name them without asking."""
        self._loaded_until = {model: until for model, until in self._loaded_until.items() if until > time.monotonic()}
        for model in self._catalog.current.values():
            self.keep_loaded(model)

    async def _tidy_table(self) -> None:
        self._loop.call(self._table.answers.settle)
        for model, handles in self._loop.call(self._loop.residency.tidy).items():
            await self._queue.add(Upkeep(model, handles, partial(lifecycle.expire_all, model=model), requests=0))

    def _note_expired(self, names: list[str] | StoreUnavailable) -> None:
        if not isinstance(names, StoreUnavailable):
            self._table.doubt(names)  # The table may still have a session that the store has just expired.
            self._metrics.expired.inc(len(names))

    def _recount(self, stored: dict[str, int] | StoreUnavailable) -> None:
        if not isinstance(stored, StoreUnavailable):
            self._table.recount(stored)
