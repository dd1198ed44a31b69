"""Turns other frameworks' files into models. A reader refuses by name whatever it cannot carry over."""

import os
from collections.abc import Callable
from pathlib import Path

from qlstm.errors import InvalidModel, QlstmError
from qlstm.model import Model

__all__ = ["convert_file"]


def _read_tflite(path: Path) -> Model:
    from qlstm.convert.tflite_chain import build_model
    from qlstm.convert.tflite_file import parse_graph

    return build_model(parse_graph(path.read_bytes()))


# By suffix. Each imports its format's library when called, because serving needs none of them.
_READERS: dict[str, Callable[[Path], Model]] = {".tflite": _read_tflite}


def convert_file(path: str | os.PathLike[str]) -> Model:
    path = Path(path)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        found = f"a {path.suffix} file" if path.suffix else "a name with no suffix"
        raise InvalidModel(f"{path.name}: found {found}; expected {' or '.join(_READERS)}")
    try:
        return reader(path)
    except ModuleNotFoundError as error:
        raise QlstmError(
            f"reading {path.suffix} files needs the package {error.name!r}; "
            "install it with: pip install 'qlstm-serve[convert]'",
            code="missing_extra",
        ) from error
    except InvalidModel as error:
        raise InvalidModel(f"{path.name}: {error}") from None
