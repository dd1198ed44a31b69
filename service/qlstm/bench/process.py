"""One load process. It opens its sessions and says so, is told its window, and answers with its tally."""

import asyncio
import gc
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import picows

from qlstm.bench.load import Share
from qlstm.bench.over_call import CallLoad
from qlstm.bench.over_http import HttpLoad
from qlstm.bench.over_packed import PackedLoad, close_sessions
from qlstm.bench.over_stream import StreamLoad
from qlstm.bench.tally import Tally, Window
from qlstm.client import Client
from qlstm.client.plans import TIMEOUT
from qlstm.errors import QlstmError

if sys.platform == "win32":
    from asyncio import run
else:
    import resource

    from uvloop import run

_TRANSPORTS: dict[str, type[HttpLoad | PackedLoad | StreamLoad]] = {
    "call": CallLoad,
    "http": HttpLoad,
    "packed": PackedLoad,
    "stream": StreamLoad,
}


def main(share: Share, parent: Connection) -> None:
    if sys.platform != "win32":
        with suppress(ValueError, OSError):  # macOS gives less than the limit that it states.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with suppress(KeyboardInterrupt, EOFError, BrokenPipeError):  # The run was called off.
        parent.send(_outcome(share, parent))


def _outcome(share: Share, parent: Connection) -> Tally | QlstmError:
    try:
        return run(_work(share, parent))
    except Exception as errors:
        error = _first(errors)
        if isinstance(error, OSError | picows.WSError):
            return share.settings.unreachable(error)
        if isinstance(error, QlstmError):
            return error
        raise


async def _work(share: Share, parent: Connection) -> Tally:
    tally, settings = Tally(), share.settings
    load = _TRANSPORTS[share.load.transport](share, tally)
    try:
        await asyncio.wait_for(load.open(), max(settings.timeout or 0, TIMEOUT))
        gc.disable()  # Its pauses would count as the server's delays, and a run makes no cycles.
        parent.send(None)
        window: Window = await asyncio.to_thread(parent.recv)
        await asyncio.sleep(window.start - time.monotonic())
        used = time.process_time()
        await load.run(window, settings.timeout or TIMEOUT)
        tally.busy = (time.process_time() - used) / (window.end - window.start)
        tally.sum_up(window)
        return tally
    finally:
        load.close()
        # Closing by the frame opens the sessions again, which a full server refuses for those that it has ended.
        by_frame = isinstance(load, PackedLoad) and not tally.ended
        if not isinstance(load, CallLoad):
            await (close_sessions(share) if by_frame else asyncio.to_thread(_delete_sessions, share))


def _delete_sessions(share: Share) -> None:
    with Client(share.settings.url, api_key=share.settings.api_key, retries=4) as client:
        client.delete_sessions(share.ids)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
