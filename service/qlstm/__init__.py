"""Quantized LSTMs on OpenCL, with each stream's state kept on the device."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qlstm.client import AsyncClient, Client
    from qlstm.engine import Gemm, LstmLayer

__all__ = ["AsyncClient", "Client", "Gemm", "LstmLayer"]

# Imported on first use, so that `import qlstm` loads no OpenCL.
_HOMES = {"AsyncClient": "qlstm.client", "Client": "qlstm.client", "Gemm": "qlstm.engine", "LstmLayer": "qlstm.engine"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qlstm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


# The subpackages that qlstm-client leaves out.
_SERVER_ONLY = "api bench cli convert engine files kernels model reference server sessions"


class _MissingServerFinder:
    """The last finder that an import asks. It explains why a subpackage of the server was not found."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        package, _, subpackage = name.partition(".")
        if package == __name__ and subpackage in _SERVER_ONLY.split():
            raise ModuleNotFoundError(
                f"{name} is part of the package qlstm-serve, and only qlstm-client is installed. "
                "Run `pip install .` in a clone, or `pip install git+REPOSITORY`"
            )


if find_spec("qlstm.cli") is None:
    sys.meta_path.append(_MissingServerFinder())
