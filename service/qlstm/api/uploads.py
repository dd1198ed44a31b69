"""Work on uploaded files. It has a process of its own, so that it holds up no request's JSON."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from qlstm.api.helper_process import HelperProcess

T = TypeVar("T")


class Uploads:
    """Runs one call at a time, and the owners take turns. A call that is cancelled while it waits never runs."""

    def __init__(self) -> None:
        self._helper = HelperProcess()
        self._running = asyncio.Lock()
        self._owner_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def in_process(self, owner: str, function: Callable[..., T], *arguments: object) -> T:
        async with self._owner_locks[owner]:  # Each owner has at most one call in line for `_running`.
            await self._running.acquire()
            # A call that has begun cannot be stopped, so it keeps its turn even if its caller is cancelled.
            call = asyncio.create_task(self._helper.run(function, *arguments))
            call.add_done_callback(self._end_turn)
            await asyncio.wait([call])
            return call.result()

    def close(self) -> None:
        self._helper.close()

    def _end_turn(self, call: asyncio.Task[Any]) -> None:
        self._running.release()
        if not call.cancelled():
            call.exception()  # Or asyncio would log the error of a call whose client has left.
