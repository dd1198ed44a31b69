"""The server's log: plain lines for people, or one JSON object a line for programs."""

import logging
import sys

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
