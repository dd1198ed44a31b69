"""Turns other frameworks' files into models. A reader refuses by name whatever it cannot carry over."""

import os
from collections.abc import Callable
from pathlib import Path

from qlstm.convert import routes
from qlstm.convert.core.options import Options
from qlstm.errors import InvalidModel, MissingExtra
from qlstm.model import Model

__all__ = ["Options", "convert_file"]


def _read_tflite(path: Path) -> Model:
    from qlstm.convert.tflite_chain import build_model
    from qlstm.convert.tflite_file import parse_graph

    return build_model(parse_graph(path.read_bytes()))


def _read_keras(path: Path) -> Model:
    from qlstm.convert.keras_chain import read_keras

    return read_keras(path)


def _read_onnx(path: Path) -> Model:
    from qlstm.convert.onnx_reader import read_onnx

    return read_onnx(path)


# By suffix. Each imports its format's library when called, because serving needs none of them.
_READERS: dict[str, Callable[[Path], Model]] = {".keras": _read_keras, ".onnx": _read_onnx, ".tflite": _read_tflite}


def convert_file(path: str | os.PathLike[str]) -> Model:
    path = Path(path)
    suffix = path.suffix.lower()
    reader = _READERS.get(suffix)
    if reader is None:
        found = f"a {path.suffix} file" if path.suffix else "a name with no suffix"
        route = f". {routes.BY_SUFFIX[suffix]}" if suffix in routes.BY_SUFFIX else ""
        raise InvalidModel(f"{path.name}: found {found}; expected {' or '.join(_READERS)}{route}")
    try:
        return reader(path)
    except ModuleNotFoundError as error:
        raise MissingExtra(f"reading {path.suffix} files", error.name) from error
    except InvalidModel as error:
        raise InvalidModel(f"{path.name}: {error}") from None
