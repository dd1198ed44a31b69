"""How hard an event loop that owns sockets is working."""

import asyncio
import time
from collections.abc import Callable

_NAP_SECONDS = 0.05
_NAPS = 10  # For each report


async def watch_loop(note: Callable[[float, float], None]) -> None:
    """Reports the share of a core that this loop uses, and how late its timers typically are."""
    note(0.0, 0.0)
    while True:
        began, used, lags = time.monotonic(), time.thread_time(), []
        for _ in range(_NAPS):
            due = time.monotonic() + _NAP_SECONDS
            await asyncio.sleep(_NAP_SECONDS)
            lags.append(time.monotonic() - due)
        note((time.thread_time() - used) / (time.monotonic() - began), sorted(lags)[_NAPS // 2])
