"""One load process. Its parent sends a Share and then a Window, and it answers each with a pickle."""

import asyncio
import pickle
import sys
import time
from contextlib import suppress

from websockets.exceptions import WebSocketException

from qlstm.bench.load import Share, Tally, Window
from qlstm.bench.over_http import HttpLoad
from qlstm.bench.over_stream import PackedLoad
from qlstm.errors import QlstmError


async def work(share: Share) -> Tally:
    load = HttpLoad(share) if share.load.transport == "http" else PackedLoad(share)
    patience = share.settings.timeout or 60
    try:
        await asyncio.wait_for(load.open(), patience)
        _tell(None)
        window: Window = pickle.load(sys.stdin.buffer)
        await asyncio.sleep(window.start - time.monotonic())
        used = time.process_time()
        tally = await asyncio.wait_for(load.run(window), window.end - window.start + patience)
        tally.busy = (time.process_time() - used) / (window.end - window.start)
        return tally
    finally:
        await asyncio.wait_for(load.close(), patience)


def _tell(message: object) -> None:
    # With PYTHONUNBUFFERED, sys.stdout may write only part of its bytes, and pickle would not notice.
    with open(sys.stdout.fileno(), "wb", closefd=False) as pipe:
        pickle.dump(message, pipe)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def main() -> None:
    if sys.platform == "win32":
        run = asyncio.run
    else:
        from uvloop import run
    share: Share = pickle.load(sys.stdin.buffer)
    try:
        _tell(run(work(share)))
    except EOFError:  # The parent called the run off.
        pass
    except Exception as errors:
        error = _first(errors)
        if isinstance(error, OSError | WebSocketException):
            error = share.settings.unreachable(error)
        if not isinstance(error, QlstmError):
            raise
        _tell(error)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError):
        main()
