"""An event loop in a thread, through which blocking code uses a call's socket."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from typing import Any

from qlstm.client.errors import call_ended
from qlstm.client.plans import T


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopped = self._loop.create_future()
        self._lock, self.is_stopped = threading.Lock(), False
        threading.Thread(target=self._serve, name="qlstm call", daemon=True).start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self.is_stopped:
                work.close()
                raise call_ended()
            result = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return result.result()
        except CancelledError:  # Another thread has stopped the loop.
            raise call_ended() from None
        finally:
            result.cancel()  # After Ctrl-C

    def stop(self) -> None:
        """Returns at once. The thread cancels its tasks and ends."""
        with self._lock:
            if not self.is_stopped:
                self.is_stopped = True
                self._loop.call_soon_threadsafe(self._stopped.set_result, None)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_until_complete(self._stopped)
