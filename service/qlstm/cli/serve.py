"""`qlstm serve`: serve a folder of bundles. Every option is also a QLSTM_* variable, and the option wins."""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from qlstm.cli.pull import bundle_path, pull
from qlstm.errors import DeviceError, InvalidInput
from qlstm.sessions.limits import Limits

log = logging.getLogger(__name__)

DEMO_MODEL = "silero-vad"
_SWITCH_VALUES = {"1": True, "true": True, "0": False, "false": False, "": False}


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("serve", help="serve the bundles in a folder, with a console at /")
    _setting(parser, "dir", Path, "models", "the folder of NAME.safetensors bundles", nargs="?", metavar="DIR")
    _setting(parser, "--host", str, "127.0.0.1", "the address to listen on")
    _setting(parser, "--port", _whole_number(0, 65535), 8000, "the port to listen on; 0 takes a free one")
    _setting(parser, "--device", str, None, "gpu, cpu, an index from `qlstm devices`, or part of a name")
    _setting(parser, "--kernels", str, None, "tensor-core, cpu or portable")
    _setting(parser, "--workers", _whole_number(1, 64), None, "processes that serve connections", metavar="N")
    state = "where sessions are kept: an SQLite file, or a redis:// URL that replicas share"
    parser.add_argument(
        "--state",
        default=os.environ.get("QLSTM_STATE") or None,
        metavar="FILE|URL",
        help=f"{state} (QLSTM_STATE; default: state.db in your state directory)",
    )
    demo = f"first pull {DEMO_MODEL} into DIR, unless it is there (QLSTM_DEMO=1)"
    parser.add_argument("--demo", action="store_true", help=demo)
    _setting(parser, "--log-format", _log_format, "auto", "json, text, or auto: text on a terminal", metavar="FORM")
    delay = "after SIGTERM, seconds to go on serving while not ready"
    _setting(parser, "--drain-delay", _whole_number(0, 3600), 0, delay, metavar="N")
    group = parser.add_argument_group("access")
    keys = "KEY or OWNER:KEY; repeat it, or use commas (QLSTM_API_KEY, which other users cannot list)"
    group.add_argument("--api-key", action="append", metavar="KEY", help=keys)
    _setting(group, "--api-key-file", str, "", "a file with a key on each line", metavar="FILE")
    certificate = "serve HTTPS with this PEM certificate, followed by its chain"
    _setting(group, "--tls-cert", str, "", certificate, metavar="FILE")
    _setting(group, "--tls-key", str, "", "the certificate's private key, as unencrypted PEM", metavar="FILE")
    anonymous = "listen beyond loopback even without a key (QLSTM_ALLOW_ANONYMOUS=1)"
    group.add_argument("--allow-anonymous", action="store_true", help=anonymous)
    hosts = "without a key: more names to accept in Host and Origin, with commas"
    _setting(group, "--allowed-hosts", _split, "", hosts, metavar="NAMES")
    group = parser.add_argument_group("limits")
    for limit in fields(Limits):
        parse = _whole_number(1, limit.metadata.get("most", 2**40))
        _setting(group, f"--{limit.name.replace('_', '-')}", parse, limit.default, limit.metadata["help"], metavar="N")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from qlstm.api.access import Access, read_keys
    from qlstm.api.logs import start_logging
    from qlstm.api.server import serve
    from qlstm.api.settings import Settings
    from qlstm.api.stopping import Unsaved
    from qlstm.api.transport.tls import Certificate

    start_logging(arguments.log_format)
    keys = _split(",".join(arguments.api_key or [os.environ.get("QLSTM_API_KEY", "")]))
    if arguments.api_key and not keys:
        raise InvalidInput("--api-key is empty; expected KEY or OWNER:KEY")
    keys += read_keys(Path(arguments.api_key_file)) if arguments.api_key_file else []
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
        access=Access(keys, arguments.allowed_hosts),
        allow_anonymous=arguments.allow_anonymous or _switch("QLSTM_ALLOW_ANONYMOUS"),
        drain_delay=arguments.drain_delay,
        log_format=arguments.log_format,
        tls=Certificate(Path(certificate), Path(key)) if certificate else None,
    )
    if (arguments.demo or _switch("QLSTM_DEMO")) and not bundle_path(DEMO_MODEL, arguments.dir).exists():
        pull(DEMO_MODEL, arguments.dir)
    try:
        serve(settings)
    except (DeviceError, Unsaved) as error:
        log.critical("Exiting: %s", error, extra={"code": error.code})
        return 1
    return 0


def _setting(
    parser: argparse._ActionsContainer, name: str, parse: Callable[[str], Any], default: Any, text: str, **more: Any
) -> None:
    variable = "QLSTM_" + name.removeprefix("--").replace("-", "_").upper()
    text = f"{text} ({variable}; default: {'the best' if default is None else 'none' if default == '' else default})"
    # argparse parses a default that is text, so a variable is checked just as its option is.
    parser.add_argument(name, type=parse, default=os.environ.get(variable) or default, help=text, **more)


def _switch(variable: str) -> bool:
    text = os.environ.get(variable, "")
    if text.lower() not in _SWITCH_VALUES:
        raise InvalidInput(f"{variable} is {text!r}; expected 1, true, 0 or false")
    return _SWITCH_VALUES[text.lower()]


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _log_format(text: str) -> str:
    if text.lower() not in ("auto", "json", "text"):
        raise argparse.ArgumentTypeError(f"found {text!r}; expected auto, json or text")
    return text.lower()


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"found {text!r}; expected a whole number from {least} to {most}")
        return int(text)

    return parse
