"""The sessions of calls. They last as long as their call, and the store never hears of them."""

import asyncio
from contextlib import suppress

import numpy as np

from qlstm.errors import DeviceError
from qlstm.sessions.capacity import Capacity
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.errors import Unavailable
from qlstm.sessions.holds import Stream
from qlstm.sessions.jobs import Upkeep
from qlstm.sessions.limits import Limits
from qlstm.sessions.queue import JobQueue
from qlstm.sessions.table import SessionTable


class Calls:
    """It keeps the open calls in `by_number`, which `capacity` reads."""

    def __init__(
        self, by_number: dict[int, Stream], table: SessionTable, queue: JobQueue, capacity: Capacity, limits: Limits
    ) -> None:
        self._open, self._table, self._queue, self._capacity, self._limits = by_number, table, queue, capacity, limits
        self.live: set[int] = set()  # Those that are not uploads
        self.refuses_live = False  # A stop sets it, and then waits for `live` to empty.

    def open(self, call: Stream, models: list[ServedModel], channels: int, is_live: bool) -> list[list[int]]:
        """Gives the handles of a session for each model and channel."""
        table = self._table
        self._queue.check_accepting()
        if is_live and self.refuses_live:
            raise Unavailable("the server is shutting down; call again")
        table.check_share(call.owner, channels * len(models))
        for model in models:
            table.check_held(model, channels, self._limits.quota(model.footprint).held)
        if is_live:
            self._capacity.admit(models[0].name, channels * len(models))
            self.live.add(call.number)
        self._open[call.number] = call
        return [table.handles(table.open_for_call(call, model, channels)).tolist() for model in models]

    def end(self, number: int) -> None:
        if (call := self._open.pop(number, None)) is None:
            return
        self.live.discard(number)
        table, slots = self._table, np.array(list(call.slots), np.int64)
        for model in set(table.model[slots].tolist()):
            handles = table.handles(slots[table.runs(slots, model)])
            with suppress(DeviceError):
                closing = self._queue.add(
                    Upkeep(model, handles, SessionTable.close_for_call, owner=call.owner, requests=0, waits=True)
                )
                closing.add_done_callback(asyncio.Future.exception)  # Only a server that is stopping fails it.

    def drop_worker(self, worker: int) -> None:
        for call in [call for call in self._open.values() if call.worker == worker]:
            self.end(call.number)
