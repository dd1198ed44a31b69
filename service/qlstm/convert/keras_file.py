"""Opens a Keras 3 .keras archive: a JSON description of the layers, and an HDF5 file of their weights."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from qlstm.convert.routes import FROM_OLDER_KERAS
from qlstm.errors import InvalidModel
from qlstm.model import Array

MAX_JSON_BYTES = 8 << 20
MAX_WEIGHT_BYTES = 4 << 30
# Weights hardly compress, so past SMALL_BYTES a member may be only MAX_EXPANSION times the size of the archive.
SMALL_BYTES = 32 << 20
MAX_EXPANSION = 10

_SAVE_AGAIN = "Save the built model with Keras 3's model.save('model.keras')"


class Weights:
    """The variables in model.weights.h5. Only plain arrays inside that file are read."""

    def __init__(self, data: bytes) -> None:
        try:
            self._file = h5py.File(io.BytesIO(data), "r")
        except (OSError, ValueError, OverflowError) as error:
            raise InvalidModel(f"model.weights.h5 is damaged: {error}") from None
        self._unread = len(data)

    def read(self, layer: str, shapes: list[tuple[int, ...]]) -> list[Array]:
        """All the variables of the layer at a path, which must have these shapes."""
        try:
            count = len(self._find(f"{layer}/vars", h5py.Group))
            if count != len(shapes):
                raise InvalidModel(f"found {count} variables; expected {len(shapes)}")
            return [self._array(f"{layer}/vars/{index}", shape) for index, shape in enumerate(shapes)]
        except (OSError, RuntimeError) as error:
            raise InvalidModel(f"model.weights.h5 is damaged: {error}") from None

    def _find(self, path: str, kind: type) -> Any:
        node = self._file
        for name in path.split("/"):
            # Any other kind of link can lead to another file.
            held = isinstance(node, h5py.Group) and isinstance(node.get(name, getlink=True), h5py.HardLink)
            node = node[name] if held else None
        if not isinstance(node, kind):
            raise InvalidModel(f"model.weights.h5 does not hold {path}. {_SAVE_AGAIN}")
        return node

    def _array(self, path: str, shape: tuple[int, ...]) -> Array:
        dataset = self._find(path, h5py.Dataset)
        if dataset.dtype.kind != "f" or dataset.shape != shape:
            raise InvalidModel(f"{path} is {dataset.dtype} {dataset.shape}; expected floats of shape {shape}")
        self._unread -= dataset.nbytes
        if dataset.chunks or dataset.external or dataset.is_virtual or self._unread < 0:
            raise InvalidModel(f"{path} is compressed or stored elsewhere; expected a plain array. {_SAVE_AGAIN}")
        with np.errstate(over="ignore"):
            return np.asarray(dataset[()], np.float16 if dataset.dtype.itemsize == 2 else np.float32)


def open_archive(path: Path) -> tuple[Any, Weights]:
    """The model's description and its weights."""
    with path.open("rb") as file:
        if file.read(4) == b"\x89HDF":
            raise InvalidModel(f"found Keras's older HDF5 format; expected a zip archive. {FROM_OLDER_KERAS}")
        size = file.seek(0, io.SEEK_END)
        try:
            with zipfile.ZipFile(file) as archive:
                version = str(json.loads(_member(archive, "metadata.json", MAX_JSON_BYTES))["keras_version"])
                if not version.startswith("3."):
                    raise InvalidModel(f"it was saved by Keras {version[:20]}; expected Keras 3. {FROM_OLDER_KERAS}")
                description = json.loads(_member(archive, "config.json", MAX_JSON_BYTES))
                limit = min(max(SMALL_BYTES, MAX_EXPANSION * size), MAX_WEIGHT_BYTES)
                return description, Weights(_member(archive, "model.weights.h5", limit))
        except InvalidModel:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, KeyError, TypeError) as e:
            raise InvalidModel(f"not a whole .keras archive: {e}") from None


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    if name not in archive.namelist():
        raise InvalidModel(f"the archive has no {name}. {_SAVE_AGAIN}")
    info = archive.getinfo(name)
    if info.file_size > limit:
        raise InvalidModel(f"{name} unpacks to {info.file_size} bytes; expected at most {limit}")
    # zipfile cannot bound what the other methods unpack.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InvalidModel(f"{name} is packed with zip method {info.compress_type}; expected none or deflate")
    with archive.open(info) as member:
        return member.read(info.file_size)
