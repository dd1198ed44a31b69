"""`qlstm serve`: every option is also a QLSTM_* variable, and the option wins."""

import argparse
import logging
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from qlstm.sessions.limits import Limits


def register(subparsers: "argparse._SubParsersAction[Any]") -> None:
    parser = subparsers.add_parser("serve", help="serve the bundles in a folder over HTTP")
    _setting(parser, "dir", Path, "models", "the folder of NAME.safetensors bundles", nargs="?", metavar="DIR")
    _setting(parser, "--host", str, "127.0.0.1", "the address to listen on")
    _setting(parser, "--port", _whole_number(0, 65535), 8000, "the port to listen on; 0 takes a free one")
    _setting(parser, "--device", str, None, "gpu, cpu, an index from `qlstm devices`, or part of a name")
    _setting(parser, "--kernels", str, None, "tensor-core, cpu or portable")
    group = parser.add_argument_group("limits")
    for limit in fields(Limits):
        parse = _whole_number(1, limit.metadata.get("most", 2**40))
        _setting(group, f"--{limit.name.replace('_', '-')}", parse, limit.default, limit.metadata["help"], metavar="N")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from qlstm.api.server import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("qlstm").setLevel(logging.INFO)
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


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"found {text!r}; expected a whole number from {least} to {most}")
        return int(text)

    return parse
