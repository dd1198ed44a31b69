"""The phases of a stop, and a bound on the time that it takes, whatever clients, the device or the store do."""

import logging
import os
import threading
import time
from enum import IntEnum, auto

from qlstm.errors import QlstmError

log = logging.getLogger(__name__)

FINISH_SECONDS = 30  # For accepted work to be answered
SAVE_SECONDS = 10  # After that, for saving the sessions


class Phase(IntEnum):
    SERVING = 0
    DRAINING = auto()  # The server is not ready, and still serves.
    FINISHING = auto()  # It no longer listens, and answers what it has accepted.
    HURRYING = auto()  # It drops that work too, and only saves the sessions.


class Unsaved(QlstmError):
    code = "unsaved"


class StopClock:
    """Ends the process when the time is up. Nothing else could end a call that hangs in a driver or on a disk."""

    def __init__(self) -> None:
        self.saved = False

    def start(self, finish_seconds: float) -> float:
        """Starts the countdown, and returns the monotonic time by which accepted work must be answered."""
        timer = threading.Timer(finish_seconds + SAVE_SECONDS, self._exit)
        timer.daemon = True
        timer.start()
        return time.monotonic() + finish_seconds

    def _exit(self) -> None:
        # The last log line gets its own thread, since writing to the log can hang too.
        last_log = threading.Thread(target=self._say_why, daemon=True)
        last_log.start()
        last_log.join(0.5)
        os._exit(0 if self.saved else 1)

    def _say_why(self) -> None:
        if self.saved:
            log.warning("Stopped: the sessions are saved, and there is no time left to tidy up")
        else:
            message = "Exiting: the sessions were not saved in time; the store or the device does not answer"
            log.critical(message, extra={"code": Unsaved.code})
