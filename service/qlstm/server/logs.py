"""The server's log: plain lines for people, or one JSON object a line for programs."""

import logging
import sys
import threading
from types import TracebackType

from pythonjsonlogger.json import JsonFormatter


def start_logging(form: str) -> None:
    """`form` is json, text, or auto, which takes text on a terminal."""
    handler = logging.StreamHandler()
    if form == "text" or (form == "auto" and sys.stderr.isatty()):
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    else:
        names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
        handler.setFormatter(JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("qlstm").setLevel(logging.INFO)
    # Python would print these in plain text, between the log's lines.
    sys.excepthook = _log_uncaught
    sys.unraisablehook = lambda met: _log_uncaught(met.exc_type, met.exc_value, None)
    threading.excepthook = lambda met: _log_uncaught(met.exc_type, met.exc_value, None)
    # The process in which multiprocessing tidies up inherits this, or it would report that work after a quick exit.
    sys.warnoptions.append("ignore:resource_tracker")


def _log_uncaught(kind: type[BaseException], error: BaseException | None, traceback: TracebackType | None) -> None:
    logging.getLogger(__name__).error("Nothing handled a %s", kind.__name__, exc_info=error)
