"""Options that a QLSTM_* variable can also give. The option wins, and both are checked in the same way."""

import argparse
import os
from typing import Any

import configargparse


class Parser(configargparse.ArgumentParser):  # type: ignore[misc]
    def parse_known_args(self, args: Any = None, namespace: Any = None, **options: Any) -> Any:
        """An empty variable counts as unset, since Compose passes one for each that its user left out."""
        options["env_vars"] = {name: value for name, value in os.environ.items() if value}
        return super().parse_known_args(args, namespace, **options)


def add_setting(parser: argparse._ActionsContainer, flag: str, text: str, **options: Any) -> None:
    """Adds an option whose variable is named after it: --max-queue is also QLSTM_MAX_QUEUE."""
    options.setdefault("env_var", "QLSTM_" + flag.removeprefix("--").replace("-", "_").upper())
    parser.add_argument(
        flag, help=text if options.get("default") is None else f"{text} (default: %(default)s)", **options
    )


def add_device_settings(parser: argparse.ArgumentParser) -> None:
    add_setting(parser, "--device", "gpu, cpu, an index from `qlstm devices`, or part of a name (default: the best)")
    add_setting(parser, "--kernels", "tensor-core, cpu or portable (default: the device's best)", metavar="K")


def default_folder() -> str:
    """Not a setting as the others are, since ConfigArgParse gives a positional argument no variable."""
    return os.environ.get("QLSTM_DIR") or "models"
