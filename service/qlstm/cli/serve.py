"""`qlstm serve`: every option is also a QLSTM_* variable, and the option wins."""

import argparse
import logging
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from qlstm.cli.pull import bundle_path, pull
from qlstm.errors import InvalidInput
from qlstm.sessions.limits import Limits

DEMO_MODEL = "silero-vad"
_SWITCH_VALUES = {"1": True, "true": True, "0": False, "false": False, "": False}


def register(subparsers: "argparse._SubParsersAction[Any]") -> None:
    parser = subparsers.add_parser("serve", help="serve the bundles in a folder over HTTP")
    _setting(parser, "dir", Path, "models", "the folder of NAME.safetensors bundles", nargs="?", metavar="DIR")
    _setting(parser, "--host", str, "127.0.0.1", "the address to listen on")
    _setting(parser, "--port", _whole_number(0, 65535), 8000, "the port to listen on; 0 takes a free one")
    _setting(parser, "--device", str, None, "gpu, cpu, an index from `qlstm devices`, or part of a name")
    _setting(parser, "--kernels", str, None, "tensor-core, cpu or portable")
    demo = f"first pull {DEMO_MODEL} into DIR, unless it is there (QLSTM_DEMO=1)"
    parser.add_argument("--demo", action="store_true", help=demo)
    group = parser.add_argument_group("limits")
    for limit in fields(Limits):
        parse = _whole_number(1, limit.metadata.get("most", 2**40))
        _setting(group, f"--{limit.name.replace('_', '-')}", parse, limit.default, limit.metadata["help"], metavar="N")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from qlstm.api.server import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("qlstm").setLevel(logging.INFO)
    if (arguments.demo or _switch("QLSTM_DEMO")) and not bundle_path(DEMO_MODEL, arguments.dir).exists():
        pull(DEMO_MODEL, arguments.dir)
    serve(
        arguments.dir,
        host=arguments.host,
        port=arguments.port,
        device=arguments.device,
        kernels=arguments.kernels,
        limits=Limits(**{limit.name: getattr(arguments, limit.name) for limit in fields(Limits)}),
    )


def _setting(
    parser: argparse._ActionsContainer, name: str, parse: Callable[[str], Any], default: Any, text: str, **more: Any
) -> None:
    variable = "QLSTM_" + name.removeprefix("--").replace("-", "_").upper()
    text = f"{text} ({variable}; default: {'the best' if default is None else default})"
    # argparse parses a default that is text, so a variable is checked just as its option is.
    parser.add_argument(name, type=parse, default=os.environ.get(variable) or default, help=text, **more)


def _switch(variable: str) -> bool:
    text = os.environ.get(variable, "")
    if text.lower() not in _SWITCH_VALUES:
        raise InvalidInput(f"{variable} is {text!r}; expected 1, true, 0 or false")
    return _SWITCH_VALUES[text.lower()]


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"found {text!r}; expected a whole number from {least} to {most}")
        return int(text)

    return parse
