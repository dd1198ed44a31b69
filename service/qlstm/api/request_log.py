"""Request ids, and the log lines that clients can cause. Those are bounded, so that no client can flood the log."""

import asyncio
import logging
import re
from collections.abc import Mapping
from random import getrandbits

log = logging.getLogger(__name__)

ID_HEADER = b"x-request-id"
REQUEST_ID = "qlstm.request_id"  # In the ASGI scope of every request
MOST_LINES, PERIOD_SECONDS = 100, 10  # For each topic, in each worker
_WELL_FORMED = re.compile(rb"[\w.:=+/@-]{1,128}")


def request_id_of(headers: Mapping[bytes, bytes]) -> bytes:
    """The client's id if it is well formed, or else a new one."""
    given = headers.get(ID_HEADER)
    return given if given and _WELL_FORMED.fullmatch(given) else b"%032x" % getrandbits(128)


class Topic:
    """Logs the first lines of each period, and then how many it left out."""

    def __init__(self, name: str, level: int) -> None:
        self._name, self._level = name, level
        self._lines = 0

    def write(self, message: str, **fields: object) -> None:
        """Whatever a client chose belongs in `fields`, which the log quotes."""
        if not self._lines:
            asyncio.get_running_loop().call_later(PERIOD_SECONDS, self.end_period)
        self._lines += 1
        if self._lines <= MOST_LINES:
            log.log(self._level, message, extra=fields)

    def end_period(self) -> None:
        left_out, self._lines = self._lines - MOST_LINES, 0
        if left_out > 0:
            log.log(self._level, "Left out lines about %s", self._name, extra={"left_out": left_out})
