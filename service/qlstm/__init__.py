"""Quantized LSTMs on OpenCL, with each stream's state kept on the device."""

from importlib import import_module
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
