"""Opens a Keras model's file: a JSON description of the layers, and HDF5 that holds their weights."""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model import Array

MAX_JSON_BYTES = 8 << 20
MAX_WEIGHT_BYTES = 4 << 30
# Weights hardly compress, so past SMALL_BYTES a member may be only MAX_EXPANSION times the size of the archive.
SMALL_BYTES = 32 << 20
MAX_EXPANSION = 10

_SAVE_AGAIN = "Build the model in Keras, load its weights, and save it with model.save('model.keras')"


class Reference(NamedTuple):
    """One output of one of a layer's calls."""

    layer: str
    call: int
    output: int


@dataclass
class Variables:
    """The weights of a model or layer. An archive has a group for each; an .h5 file lists `names` for a top layer."""

    file: h5py.File
    size: int  # of the file
    path: str = ""
    names: list[str] | None = None
    unread: list[str] = field(default_factory=list)
    read_bytes: dict[str, int] = field(default_factory=dict)

    def of_layer(self, name: str, place: str) -> "Variables":
        """A member of this model. An archive keeps it at a `place` that is named by class and order."""
        if self.path == "/model_weights":
            group = self._find(f"{self.path}/{name}")
            names = list(np.char.decode(np.asarray(group.attrs["weight_names"], "S"))) if group else []
            return replace(self, path=f"{self.path}/{name}", names=names, unread=list(names))
        if self.names is None:
            members = "layers" if self.part("layers").exists else "_layer_checkpoint_dependencies"
            return self.part(f"{members}/{place}")
        self.unread.clear()
        names = [each for each in self.names if name in each.split("/")[:-1]]
        return replace(self, names=names, unread=list(names))

    @property
    def exists(self) -> bool:
        return self._find(self.path) is not None

    def part(self, attribute: str) -> "Variables":
        return replace(self, path=f"{self.path}/{attribute}") if self.names is None else self

    def read(self, *shapes: tuple[int, ...]) -> list[Array]:
        if self.names is None:
            names = [f"vars/{index}" for index in range(len(self._find(f"{self.path}/vars") or ()))]
        else:
            names, self.unread[:] = self.unread[: len(shapes)], self.unread[len(shapes) :]
        if len(names) != len(shapes):
            raise InvalidModel(f"found {len(names)} variables; expected {len(shapes)}. {_SAVE_AGAIN}")
        return [self._array(f"{self.path}/{name}", shape) for name, shape in zip(names, shapes, strict=True)]

    def _find(self, path: str) -> Any:
        node = self.file
        for name in path.split("/")[1:]:
            # Any other kind of link can lead to another file.
            held = isinstance(node, h5py.Group) and isinstance(node.get(name, getlink=True), h5py.HardLink)
            node = node[name] if held else None
        return node

    def _array(self, path: str, shape: tuple[int, ...]) -> Array:
        dataset = self._find(path)
        if not isinstance(dataset, h5py.Dataset):
            raise InvalidModel(f"the file does not hold {path}. {_SAVE_AGAIN}")
        if (dataset.dtype.kind != "f" and shape) or dataset.shape != shape:
            raise InvalidModel(f"{path} is {dataset.dtype} {dataset.shape}; expected floats of shape {shape}")
        self.read_bytes[path] = dataset.nbytes
        if dataset.chunks or dataset.external or dataset.is_virtual or sum(self.read_bytes.values()) > self.size:
            raise InvalidModel(f"{path} is compressed or stored elsewhere; expected a plain array. {_SAVE_AGAIN}")
        with np.errstate(over="ignore"):
            return np.asarray(dataset[()], np.float16 if dataset.dtype.itemsize == 2 else np.float32)


def open_model(file: BinaryIO) -> tuple[str, Any, Variables]:
    """The version of Keras that saved the model, its description and its weights."""
    older, size = file.read(4) == b"\x89HDF", file.seek(0, io.SEEK_END)
    if older:
        weights = h5py.File(file, "r")
        if "model_config" not in weights.attrs:
            raise InvalidModel(f"found weights alone; expected the model's layers too. {_SAVE_AGAIN}")
        version, text = weights.attrs["keras_version"], weights.attrs["model_config"]
        if len(text) > MAX_JSON_BYTES:
            raise InvalidModel(f"the description has {len(text)} bytes; expected at most {MAX_JSON_BYTES}")
        return (
            np.bytes_(version).decode(),
            json.loads(text, object_hook=_decoded),
            Variables(weights, size, "/model_weights"),
        )
    try:
        with zipfile.ZipFile(file) as archive:
            version = json.loads(_member(archive, "metadata.json", MAX_JSON_BYTES))["keras_version"]
            text = _member(archive, "config.json", MAX_JSON_BYTES)
            data = _member(archive, "model.weights.h5", min(max(SMALL_BYTES, MAX_EXPANSION * size), MAX_WEIGHT_BYTES))
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise InvalidModel(f"not a whole .keras archive or .h5 file: {error}") from None
    return str(version), json.loads(text, object_hook=_decoded), Variables(h5py.File(io.BytesIO(data), "r"), len(data))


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


def _decoded(found: dict[str, Any]) -> Any:
    """The Python values that Keras writes as JSON objects."""
    match found:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return Reference(*history)
        case {"class_name": "__tuple__" | "__numpy__" | "__tensor__"}:
            return found["items"] if "items" in found else found["config"]["value"]
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__slice__"}:
            return found["config"]
        case {"start": start, "stop": stop, "step": step}:
            return slice(start, stop, step)
    return found
