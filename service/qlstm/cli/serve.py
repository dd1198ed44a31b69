"""`qlstm serve`: serve a folder of bundles. Every option is also a QLSTM_* variable, and the option wins."""

from __future__ import annotations

import argparse
import logging
import platform
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path

from qlstm.cli.options import add_device_settings, add_setting, default_folder
from qlstm.cli.pull import bundle_path, pull
from qlstm.errors import DeviceError, InvalidInput, QlstmError
from qlstm.sessions.limits import Limits

log = logging.getLogger(__name__)

DEMO_MODEL = "silero-vad"


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("serve", help="serve the bundles in a folder, with a console at /")
    folder = "the folder of NAME.safetensors bundles (QLSTM_DIR; default: models)"
    parser.add_argument("dir", type=Path, nargs="?", default=default_folder(), metavar="DIR", help=folder)
    add = partial(add_setting, parser)
    add("--host", "the address to listen on", default="127.0.0.1")
    add("--port", "the port to listen on; 0 takes a free one", type=_whole_number(0, 65535), default=8000)
    add_device_settings(parser)
    add("--workers", "processes that serve connections (default: by device)", type=_whole_number(1, 64), metavar="N")
    state = "where sessions are kept: an SQLite file, or a redis:// URL that replicas share"
    add("--state", f"{state} (default: a file in your state directory)", metavar="FILE|URL")
    add("--demo", f"first pull {DEMO_MODEL} into DIR, unless it is there", action="store_true")
    add("--log-format", "auto is text on a terminal", type=str.lower, choices=("auto", "json", "text"), default="auto")
    levels = ("debug", "info", "warning", "error")
    add("--log-level", "the least severe lines to log", type=str.lower, choices=levels, default="info")
    delay = "after SIGTERM, seconds to go on serving while not ready"
    add("--drain-delay", delay, type=_whole_number(0, 3600), default=0, metavar="N")
    grace = "after that, the most seconds to wait for calls to end"
    add("--call-grace", grace, type=_whole_number(0, 86400), default=300, metavar="N")

    add = partial(add_setting, parser.add_argument_group("access"))
    keys = "KEY or OWNER:KEY; repeat it, or use commas. Prefer the variable, which other users cannot list"
    add("--api-key", keys, action="append", metavar="KEY")
    add("--api-key-file", "a file with a key on each line, which SIGHUP reads again", metavar="FILE")
    add("--tls-cert", "serve HTTPS with this PEM certificate, followed by its chain", metavar="FILE")
    add("--tls-key", "the certificate's private key, as unencrypted PEM", metavar="FILE")
    add("--allow-anonymous", "listen beyond loopback even without a key", action="store_true")
    add("--allowed-hosts", "without a key: more names to accept in Host and Origin, with commas", metavar="NAMES")

    add = partial(add_setting, parser.add_argument_group("limits"), metavar="N")
    for limit in fields(Limits):
        parse = _whole_number(1, limit.metadata.get("most", 2**40))
        add(f"--{limit.name.replace('_', '-')}", limit.metadata["help"], type=parse, default=limit.default)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if platform.system() == "Windows":
        raise QlstmError("the server needs Linux, and this is Windows; use a container, or WSL2")

    from qlstm.api.stopping import Unsaved
    from qlstm.server.main import serve
    from qlstm.server.process import start_logging
    from qlstm.server.settings import Certificate, KeySources, Settings
    from qlstm.server.store_process import StoreLost

    start_logging(arguments.log_format, arguments.log_level)
    keys = _split(",".join(arguments.api_key or []))
    if arguments.api_key and not keys:
        raise InvalidInput("--api-key or QLSTM_API_KEY is empty; expected KEY or OWNER:KEY")
    key_file = Path(arguments.api_key_file) if arguments.api_key_file else None
    sources = KeySources(keys, key_file, _split(arguments.allowed_hosts or ""))
    certificate, key = arguments.tls_cert, arguments.tls_key
    if bool(certificate) != bool(key):
        raise InvalidInput(f"--tls-{'key' if certificate else 'cert'} is missing; TLS needs --tls-cert and --tls-key")
    settings = Settings(
        folder=arguments.dir,
        host=arguments.host,
        port=arguments.port,
        device=arguments.device,
        kernels=arguments.kernels,
        state=arguments.state,
        workers=arguments.workers,
        limits=Limits(**{limit.name: getattr(arguments, limit.name) for limit in fields(Limits)}),
        keys=sources,
        access=sources.read(),
        allow_anonymous=arguments.allow_anonymous,
        drain_delay=arguments.drain_delay,
        call_grace=arguments.call_grace,
        log_format=arguments.log_format,
        log_level=arguments.log_level,
        tls=Certificate(Path(certificate), Path(key)) if certificate else None,
    )
    if arguments.demo and not bundle_path(DEMO_MODEL, arguments.dir).exists():
        pull(DEMO_MODEL, arguments.dir)
    try:
        serve(settings)
    except (DeviceError, StoreLost, Unsaved) as error:
        log.critical("Exiting: %s", error, extra={"code": error.code})
        return 1
    return 0


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"found {text!r}; expected a whole number from {least} to {most}")
        return int(text)

    return parse
