"""Turns other frameworks' files into models. A file is read right, or refused with its cause."""

import os
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from qlstm.convert.core.options import Options
from qlstm.errors import InvalidModel
from qlstm.model import Model

__all__ = ["Converted", "Options", "convert_file", "convert_with_notes"]

# Each parser is imported when it is needed, because serving needs none of their libraries.
_FORMATS = {".keras": "keras", ".h5": "keras", ".hdf5": "keras", ".onnx": "onnx", ".tflite": "tflite"}
_PICKLE = (
    "PyTorch's files are pickles, which are never loaded; export the model with "
    "torch.onnx.export(model.eval(), (example_input,), 'model.onnx')"
)
_ADVICE = {
    **dict.fromkeys((".pt", ".pth", ".pkl"), _PICKLE),
    **dict.fromkeys((".bz2", ".gz", ".tar", ".zip"), "Unpack it first"),
}


class Converted(NamedTuple):
    model: Model
    notes: list[str]  # what its user should know about how the file was read


def convert_file(path: str | os.PathLike[str], options: Options | None = None) -> Model:
    return convert_with_notes(path, options).model


def convert_with_notes(path: str | os.PathLike[str], options: Options | None = None) -> Converted:
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in _FORMATS and not path.is_dir():
        found = f"a {path.suffix} file" if path.suffix else "a name with no suffix"
        expected = ".keras, .h5, .onnx or .tflite, or a recogniser's folder"
        advice = f". {_ADVICE[suffix]}" if suffix in _ADVICE else ""
        raise InvalidModel(f"{path.name}: found {found}; expected {expected}{advice}")
    try:
        if path.is_dir():
            return _convert_folder(path, options or Options())
        from qlstm.convert.core.importer import import_source

        source = import_module(f"qlstm.convert.formats.{_FORMATS[suffix]}").parse(path)
        return Converted(*import_source(source, options or Options()))
    except InvalidModel as error:
        raise InvalidModel(f"{path.name or path}: {error}") from None


def _convert_folder(path: Path, options: Options) -> Converted:
    from qlstm.convert.core.importer import QUANTIZED_NOTE
    from qlstm.convert.transducer import read_transducer

    if options != Options():
        raise InvalidModel("found options on how to read a file; expected none, since a transducer's files say it all")
    model = read_transducer(path)
    return Converted(model, [QUANTIZED_NOTE] * any(layer.precision == "int8-weights" for layer in model.layers))
