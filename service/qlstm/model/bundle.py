"""The bundle file: safetensors, with a versioned JSON manifest in its metadata. docs/bundles.md has the format."""

import hashlib
import json
import os
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from qlstm.errors import InvalidModel
from qlstm.model.float_layers import (
    Conv1d,
    Embedding,
    FloatActivation,
    FloatDense,
    FloatSoftmax,
    LayerNorm,
    Magnitude,
    Scale,
)
from qlstm.model.float_lstm import FloatLstm
from qlstm.model.graph_layers import Conv2d, Fourier, Map, OverlapAdd, Reduce, State
from qlstm.model.integer_layers import IntegerActivation, IntegerDense, IntegerSoftmax
from qlstm.model.integer_lstm import IntegerLstm
from qlstm.model.layer import Layer
from qlstm.model.model import Model
from qlstm.model.moving_layers import Context, Dequantize, Pad, Quantize, Transpose
from qlstm.model.rnn import Rnn
from qlstm.model.signal import Array, Signal, Tensor, checked_integer
from qlstm.model.wiring import INPUT, Port, Wire, Wiring

FORMAT_VERSION = 3
SUFFIX = ".safetensors"
LAYER_CLASSES: tuple[type[Layer], ...] = (
    *(IntegerLstm, IntegerDense, IntegerActivation, IntegerSoftmax),
    *(FloatLstm, FloatDense, FloatActivation, FloatSoftmax, Conv1d, Embedding, LayerNorm, Magnitude, Scale),
    *(Rnn, Conv2d, Map, Reduce, Fourier, OverlapAdd, State),
    *(Context, Pad, Transpose, Quantize, Dequantize),
)

_MANIFEST_KEY = "qlstm"
_BLANK_CHECKSUM = "0" * 64


@dataclass(frozen=True, eq=False)
class Bundle:
    name: str
    version: str
    model: Model
    data: bytes = field(repr=False)


def bundle_bytes(model: Model) -> bytes:
    arrays: dict[str, Array] = {}

    def stored(wire: Wire, name: str) -> int | None:
        """The source of a run. Any other wire becomes a tensor."""
        if wire.run is None:
            arrays[f"wires.{name}"] = wire.labels
        return wire.run

    entries = []
    for index, (layer, wire) in enumerate(zip(model.layers, model.wiring.reads, strict=True)):
        for name, tensor in layer.tensors.items():
            arrays[f"{index}.{name}"] = tensor.values
            if tensor.scale is not None:
                arrays[f"{index}.{name}.scale"] = tensor.scales
        signals = {"input": asdict(layer.input), "output": asdict(layer.output)}
        entries.append({"kind": layer.kind, **signals, "params": layer.params, "reads": stored(wire, str(index))})
    manifest = {
        "format": _lowest_format(model),
        "input": asdict(model.input),
        "inputs": [port.describe() for port in model.inputs],
        "layers": entries,
        "result": stored(model.wiring.result, "result"),
        "outputs": [port.describe() for port in model.outputs],
        "sample_rate": model.sample_rate,
        "lag": model.lag,
        "window": model.window,
    }
    if model.columns:  # A bundle without them keeps the bytes, and so the version, that it always had.
        manifest["columns"] = model.columns
    if model.tokens:
        manifest["tokens"] = model.tokens
    return pack_bundle(manifest, arrays)


def _lowest_format(model: Model) -> int:
    """A model that needs nothing of a newer format keeps its bytes, and so its version and its sessions."""
    return 3 if model.tokens or any("idle_steps" in layer.params for layer in model.layers) else 2


def pack_bundle(manifest: dict[str, Any], arrays: dict[str, Array]) -> bytes:
    """The file of a manifest and its tensors, with its checksum filled in."""
    text = json.dumps(manifest | {"checksum": _BLANK_CHECKSUM}, sort_keys=True)
    blank = safetensors.numpy.save(arrays, {_MANIFEST_KEY: text})
    return blank.replace(_BLANK_CHECKSUM.encode(), hashlib.sha256(blank).hexdigest().encode(), 1)


def _checksum(manifest: Any, arrays: dict[str, Array], data: bytes) -> str:
    """Any bytes would pass for weights, and any digits for a scale. Format 1 covered only the tensors."""
    if manifest["format"] == 1:
        covered = b"".join(arrays[key].tobytes() for key in sorted(arrays))
    else:
        covered = data.replace(manifest["checksum"].encode(), _BLANK_CHECKSUM.encode(), 1)
    return hashlib.sha256(covered).hexdigest()


def write_bundle(model: Model, path: str | os.PathLike[str]) -> Bundle:
    """Write the file whole or not at all, so that a server watching its folder never reads half."""
    path = Path(path)
    bundle = parse_bundle(path.stem, bundle_bytes(model))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(bundle.data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return bundle


def read_bundle(path: str | os.PathLike[str]) -> Bundle:
    path = Path(path)
    try:
        return parse_bundle(path.stem, path.read_bytes())
    except InvalidModel as error:
        raise InvalidModel(f"{path.name}: {error}") from None


def parse_bundle(name: str, data: bytes) -> Bundle:
    try:
        arrays = safetensors.numpy.load(data)
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise InvalidModel(f"not a whole safetensors file ({error}); expected a bundle from `qlstm convert`") from None
    try:
        manifest = _manifest(data)
        if manifest["checksum"] != _checksum(manifest, arrays, data):
            raise InvalidModel("the file does not match its checksum; expected a whole, unchanged bundle")
        model = _build_model(manifest, arrays)
    except InvalidModel:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidModel(f"the manifest is malformed ({type(error).__name__}: {error})") from None
    return Bundle(name, hashlib.sha256(data).hexdigest()[:16], model, data)


def _manifest(data: bytes) -> Any:
    # The library gives metadata for a path only, and bundles also come from memory.
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    text = (header.get("__metadata__") or {}).get(_MANIFEST_KEY)
    if text is None:
        raise InvalidModel("a safetensors file with no qlstm manifest; expected a bundle from `qlstm convert`")
    manifest = json.loads(text)
    if manifest["format"] not in range(1, FORMAT_VERSION + 1):
        raise InvalidModel(
            f"the bundle has format {manifest['format']!r}; expected 1 to {FORMAT_VERSION}. A newer qlstm may read it"
        )
    return manifest


def _build_model(manifest: Any, arrays: dict[str, Array]) -> Model:
    layers = []
    for index, entry in enumerate(manifest["layers"]):
        try:
            layers.append(_build_layer(entry, _take_tensors(arrays, f"{index}.")))
        except InvalidModel as error:
            raise InvalidModel(f"layer {index}: {error}") from None
    wiring = None if manifest["format"] == 1 else _build_wiring(manifest, layers, arrays)  # Format 1 is a chain.
    if arrays:
        raise InvalidModel(f"found a tensor {min(arrays)!r}; expected only those of the manifest's layers")
    options = ("sample_rate", "lag", "window", "columns", "tokens")
    return Model(layers, wiring=wiring, **{name: manifest[name] for name in options if name in manifest})


def _build_wiring(manifest: Any, layers: list[Layer], arrays: dict[str, Array]) -> Wiring:
    def wire(run: object, name: str, size: int) -> Wire:
        if run is not None:
            return Wire.of(checked_integer(f"the source of wire {name}", run, INPUT, INPUT + len(layers)), size)
        if (labels := arrays.pop(f"wires.{name}")).dtype != np.int64:
            raise InvalidModel(f"wires.{name} is {labels.dtype}; expected int64")
        return Wire(labels)

    inputs, outputs = (tuple(Port(**port) for port in manifest[side]) for side in ("inputs", "outputs"))
    entries = enumerate(zip(manifest["layers"], layers, strict=True))
    return Wiring(
        input=Signal(**manifest["input"]),
        inputs=inputs,
        reads=tuple(wire(entry["reads"], str(index), layer.input.size) for index, (entry, layer) in entries),
        result=wire(manifest["result"], "result", sum(port.size for port in outputs)),
        outputs=outputs,
    )


def _take_tensors(arrays: dict[str, Array], prefix: str) -> dict[str, Tensor]:
    tensors = {}
    for key in [key for key in arrays if key.startswith(prefix) and not key.endswith(".scale")]:
        scale = arrays.pop(f"{key}.scale", None)
        if scale is not None and (scale.dtype != np.float32 or scale.ndim != 1):
            raise InvalidModel(f"{key}.scale is {scale.dtype} {list(scale.shape)}; expected a float32 vector")
        single = scale.item() if scale is not None and len(scale) == 1 else scale
        tensors[key.removeprefix(prefix)] = Tensor(arrays.pop(key), single)
    return tensors


def _build_layer(entry: Any, tensors: dict[str, Tensor]) -> Layer:
    source, result = Signal(**entry["input"]), Signal(**entry["output"])
    for layer_class in LAYER_CLASSES:
        if layer_class.kind == entry["kind"] and source.dtype in layer_class.input_types:
            return layer_class(input=source, output=result, tensors=tensors, **entry["params"])
    kinds = ", ".join(sorted({cls.kind for cls in LAYER_CLASSES if source.dtype in cls.input_types}))
    raise InvalidModel(f"found a layer of kind {entry['kind']!r} with {source.dtype} input; expected one of {kinds}")
