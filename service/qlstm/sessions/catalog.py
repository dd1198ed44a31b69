"""The models that a server has loaded."""

import logging
from pathlib import Path

import numpy as np

from qlstm.engine import Device, Pipeline
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Bundle, read_bundle
from qlstm.sessions.errors import Conflict, UnknownModel
from qlstm.sessions.limits import Limits

log = logging.getLogger(__name__)


class ServedModel:
    """One version of a model, configured on the device. Sessions refer to this object, never to a name."""

    def __init__(self, bundle: Bundle, device: Device, limits: Limits) -> None:
        self.name = bundle.name
        self.version = bundle.version
        self.bundle = bundle
        self.model = bundle.model
        self.pipeline = Pipeline(device, bundle.model, rows=limits.max_sessions + limits.spare_rows)
        self.pool = self.pipeline.pool
        # The output of the single step that wrote each row: the answer to a repeat of that step.
        self.last_output = np.zeros((self.pool.capacity + 1, self.model.output.size), self.model.output.dtype)
        # The last input values of the session in each slot. Those that it has buffered are at the end.
        self.tails = np.zeros((limits.slots, self.model.input.size), self.model.input.dtype)
        self.output_bytes = self.model.output.nbytes

    @property
    def rows_used(self) -> int:
        return self.pool.capacity - self.pool.free


class Catalog:
    """Every loaded version of every model, and which version new sessions get."""

    def __init__(self, device: Device, limits: Limits) -> None:
        self.device = device
        self._limits = limits
        self._versions: dict[tuple[str, str], ServedModel] = {}
        self.current: dict[str, ServedModel] = {}
        self.broken: dict[str, str] = {}

    def load(self, bundle: Bundle) -> ServedModel:
        """Makes a bundle the current version of its name. Builds kernels, so keep it off the event loop."""
        key = (bundle.name, bundle.version)
        served = self._versions.get(key) or ServedModel(bundle, self.device, self._limits)
        self._versions[key] = self.current[bundle.name] = served
        self.broken.pop(bundle.name, None)
        return served

    def load_folder(self, folder: Path) -> None:
        """Loads every bundle in a folder. A broken one is reported and the others still serve."""
        if not folder.is_dir():
            raise InvalidInput(f"{folder} is not a folder; name the folder that holds your NAME.safetensors bundles")
        for path in sorted(folder.iterdir()):
            if path.suffix.lower() in (".tflite", ".onnx", ".keras", ".h5"):
                log.warning("%s is not a bundle; `qlstm convert` makes one from it", path.name)
            if path.suffix.lower() != ".safetensors" or path.name.startswith("."):
                continue
            try:
                served = self.load(read_bundle(path))
            except (QlstmError, OSError) as error:
                self.broken[path.stem] = str(error)
                log.error("Not serving %s: %s", path.name, error)
            else:
                log.info("Serving %s, version %s", served.name, served.version)

    def find(self, name: str, version: str | None = None) -> ServedModel:
        if version is not None and (name, version) in self._versions:
            return self._versions[name, version]
        served = self.current.get(name)
        if served is None:
            if name in self.broken:
                raise UnknownModel(f"model {name!r} could not be loaded: {self.broken[name]}")
            names = ", ".join(sorted(self.current)) or "none"
            raise UnknownModel(f"there is no model {name[:100]!r}; served models: {names}")
        if version is not None:
            raise version_mismatch(served, version)
        return served

    def close(self) -> None:
        for served in self._versions.values():
            served.pipeline.close()


def version_mismatch(served: ServedModel, version: str) -> Conflict:
    message = f"model {served.name!r} has version {served.version} here, not {version[:100]!r}"
    return Conflict(message, code="version_mismatch")
