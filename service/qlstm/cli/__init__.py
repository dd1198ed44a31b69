"""The `qlstm` command. Each module here adds one subcommand, and imports what it needs only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from qlstm.cli import bench, convert, devices, inspect, pull, run, serve, sessions, store
from qlstm.cli.options import Parser
from qlstm.errors import QlstmError

_COMMANDS = (serve, convert, pull, run, inspect, devices, sessions, store, bench)
_INTERRUPTED = 130


def make_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = Parser(
        prog="qlstm",
        description="Serve quantized LSTMs on OpenCL.",
        epilog="Start with `qlstm serve --demo`. `qlstm COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"qlstm {version('qlstm-serve')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(subparsers)
        subparsers.choices[command.__name__.rpartition(".")[2]].description = command.__doc__
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        parser = make_parser()
        if not (sys.argv[1:] if argv is None else argv):
            parser.exit(2, parser.format_help())
        arguments = parser.parse_args(argv)
        return arguments.run(arguments) or 0
    except QlstmError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename2 or error.filename}: {error.strerror}" if error.filename else str(error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    print(f"qlstm: {message}", file=sys.stderr)
    return 1
