"""Bodies and tensors as they travel between client and server. docs/http.md describes the format."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from qlstm.errors import InvalidInput, QlstmError

JSON = "application/json"
MSGPACK = "application/msgpack"
TENSOR_FIELDS = ("input", "output")
PORT_FIELDS = ("inputs", "outputs")  # Maps of tensors, by port name
MAX_AXES = 3
MAX_NAMED_AXES = 10  # Sequences, steps and a port's own
DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in (
        *("float16", "float32", "float64"),
        *("int8", "int16", "int32", "int64"),
        *("uint8", "uint16", "uint32", "uint64"),
    )
}
# As a model's description lists them: each has a name, a shape and a vocabulary.
Ports = Sequence[Mapping[str, Any]]
_MAX_FLOAT16 = 65504
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_KIND_NAMES = {dict: "a map", list: "a list", str: "text", bytes: "bytes", bool: "a boolean", type(None): "null"}


class MalformedBody(QlstmError):
    """Bytes that are not the JSON or msgpack that they claim to be."""

    status = 400
    code = "malformed_body"


class TooManyValues(QlstmError):
    """Each value outside a binary tensor becomes a Python object, so their number has a limit of its own."""

    status = 413
    code = "too_many_values"


def encode_body(fields: dict[str, Any], media_type: str) -> bytes:
    """Arrays become binary tensors in msgpack, and nested lists in JSON."""
    if media_type == MSGPACK:
        packed: bytes = msgpack.packb(fields, default=pack_tensor)
        return packed
    # A float32 widens to a double exactly, and that double's shortest form reads back as the same float32.
    return _JSON_ENCODER.encode(fields).encode()


def split_msgpack_body(fields: dict[str, Any], name: str) -> tuple[bytes, memoryview]:
    """A body in two parts, of which the second is the data of the tensor `name`, uncopied."""
    tensor = pack_tensor(fields[name])
    data = tensor.pop("data")
    others = {key: value for key, value in fields.items() if key != name}
    # With empty data last, the body ends in that data's two-byte header, which a "bin 32" header replaces.
    head = encode_body({**others, name: {**tensor, "data": b""}}, MSGPACK)[:-2]
    return head + b"\xc6" + len(data).to_bytes(4, "big"), data


def decode_body(body: bytes, media_type: str, max_values: int | None = None) -> dict[str, Any]:
    """The fields of a body, with its tensors as arrays."""
    if max_values is not None and len(body) <= max_values:
        max_values = None  # Every value takes a byte at least.
    fields = _unpack(body, max_values) if media_type == MSGPACK else _parse(body, max_values)
    if type(fields) is not dict:
        raise InvalidInput(f"the body is {_kind(fields)}; expected a map of fields", code="invalid_field")
    for name in TENSOR_FIELDS:
        if name in fields and not (fields[name] is None and f"{name}s" in fields):
            fields[name] = unpack_tensor(fields[name], name)
    for name in PORT_FIELDS:
        if name in fields and type(fields[name]) is dict:
            fields[name] = unpack_ports(fields[name], name)
    return fields


def unpack_ports(tensors: Mapping[str, object], field: str) -> dict[str, NDArray[Any]]:
    return {name: unpack_tensor(each, f"{field}[{name[:40]!r}]", MAX_NAMED_AXES) for name, each in tensors.items()}


def join_ports(tensors: Mapping[str, NDArray[Any]], ports: Ports, audio: bool) -> NDArray[Any]:
    """From each port's [..., *shape] to one [..., I]. Tensors of different types become real values."""
    _check_names(tensors, ports)
    parts: list[NDArray[Any]] = []
    for port in ports:
        tensor, shape = tensors[port["name"]], tuple(port["shape"])
        steps = parts[0].shape[:-1] if parts else tensor.shape[: -len(shape)]
        if tensor.shape != (*steps, *shape):
            expected = (
                f"{[*steps, *shape]}, with the steps of {ports[0]['name']!r}"
                if parts
                else f"one that ends in {list(shape)}"
            )
            message = f"input {port['name']!r} has shape {list(tensor.shape)}; expected {expected}"
            raise InvalidInput(message, code="wrong_shape")
        parts.append(tensor.reshape(*steps, math.prod(shape)))
    if len(parts) == 1:
        return parts[0]
    if len({part.dtype for part in parts}) > 1 or any(port["vocabulary"] for port in ports):
        parts = [_as_real(part, port, audio) for part, port in zip(parts, ports, strict=True)]
    return np.concatenate(parts, axis=-1)


def only_port(tensors: Mapping[str, NDArray[Any]], ports: Ports) -> NDArray[Any]:
    """The values of a chunk that was given by name."""
    if len(ports) > 1:
        message = f"a chunk is one run of values, and the model has {len(ports)} inputs; expected whole steps"
        raise InvalidInput(message, code="invalid_field")
    _check_names(tensors, ports)
    return tensors[ports[0]["name"]]


def split_ports(values: NDArray[Any], ports: Ports) -> dict[str, NDArray[Any]]:
    """From [..., O] to each port's [..., *shape]."""
    parts = np.split(values, np.cumsum([math.prod(port["shape"]) for port in ports[:-1]], dtype=int), axis=-1)
    return {
        port["name"]: part.reshape(*part.shape[:-1], *port["shape"]) for port, part in zip(ports, parts, strict=True)
    }


def to_pcm(samples: NDArray[Any]) -> NDArray[np.int16]:
    """Rounds to the nearest, and saturates."""
    with np.errstate(invalid="ignore"):  # A refused row's output may hold anything.
        pcm: NDArray[np.int16] = np.rint(samples.clip(-1, 32767 / 32768) * np.float32(32768)).astype(np.int16)
    return pcm


def to_float16(values: NDArray[Any]) -> NDArray[Any]:
    """Rounds to the nearest, and saturates."""
    return values.clip(-_MAX_FLOAT16, _MAX_FLOAT16).astype(np.float16)


def _check_names(tensors: Mapping[str, object], ports: Ports) -> None:
    names = [port["name"] for port in ports]
    if tensors.keys() != set(names):
        unknown = [str(name)[:40] for name in tensors if name not in names]
        missing = [name for name in names if name not in tensors]
        found = f"have an unknown name {unknown[0]!r}" if unknown else f"lack {missing[0]!r}"
        raise InvalidInput(f"the inputs {found}; expected {', '.join(map(repr, names))}", code="invalid_field")


def _as_real(values: NDArray[Any], port: Mapping[str, Any], audio: bool) -> NDArray[Any]:
    if values.dtype.kind == "f":
        return values
    if audio and values.dtype == np.int16:
        return np.asarray(values / np.float32(32768))
    if port["vocabulary"] and values.dtype.kind in "iu":
        return values.astype(np.float32)
    message = f"input {port['name']!r} is {values.dtype}; expected real values (float32), or codes in every input"
    raise InvalidInput(message, code="wrong_type")


def pack_tensor(array: NDArray[Any]) -> dict[str, Any]:
    if (name := _DTYPE_NAMES.get(array.dtype)) and array.size and array.flags.c_contiguous:
        return {"dtype": name, "shape": array.shape, "data": array.data.cast("B")}
    dtype = array.dtype.newbyteorder("<")
    if dtype not in _DTYPE_NAMES:
        raise InvalidInput(f"a tensor is {array.dtype}; expected one of {', '.join(DTYPES)}", code="wrong_type")
    data = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
    return {"dtype": _DTYPE_NAMES[dtype], "shape": array.shape, "data": data}


def unpack_tensor(value: object, name: str = "the tensor", max_axes: int = MAX_AXES) -> NDArray[Any]:
    """Nested lists give float32. A binary tensor gives a read-only view of its bytes."""
    if type(value) is list:
        return _from_lists(value, name, max_axes)
    if type(value) is not dict or value.keys() != {"dtype", "shape", "data"} or type(value["data"]) is not bytes:
        raise InvalidInput(
            f"{name} is {_kind(value)} and no tensor; expected nested lists of numbers or, in msgpack only, "
            "a map of just dtype, shape and data (bytes)",
            code="wrong_type",
        )
    dtype_name, shape, data = value["dtype"], value["shape"], value["data"]
    if type(dtype_name) is not str or dtype_name not in DTYPES:
        found = repr(dtype_name[:40]) if type(dtype_name) is str else _kind(dtype_name)
        raise InvalidInput(f"the dtype of {name} is {found}; expected one of {', '.join(DTYPES)}", code="wrong_type")
    if type(shape) is not list or len(shape) > max_axes or not all(type(n) is int and n > 0 for n in shape):
        raise InvalidInput(f"the shape of {name} must list at most {max_axes} sizes above 0", code="wrong_shape")
    return view_tensor(dtype_name, shape, data, name)


def view_tensor(dtype_name: str, shape: Sequence[int], data: bytes | memoryview, name: str) -> NDArray[Any]:
    dtype = DTYPES[dtype_name]
    if len(data) != (expected := math.prod(shape) * dtype.itemsize):
        message = f"{name} has {len(data)} bytes of data; expected {expected} for {dtype_name} of shape {list(shape)}"
        raise InvalidInput(message, code="wrong_shape")
    return np.frombuffer(data, dtype).reshape(shape)


def _from_lists(values: list[Any], name: str, max_axes: int) -> NDArray[np.float32]:
    # Checked level by level, because NumPy would take booleans and text such as "1" for numbers.
    shape = [len(values)]
    while (kinds := set(map(type, values))) == {list}:
        if len(shape) == max_axes:
            raise InvalidInput(f"{name} is nested too deeply; expected at most {max_axes} axes", code="wrong_shape")
        lengths = set(map(len, values))
        if len(lengths) > 1:
            message = f"{name} has rows of {min(lengths)} and of {max(lengths)} values; expected rows of one length"
            raise InvalidInput(message, code="wrong_shape")
        shape.append(lengths.pop())
        values = list(chain.from_iterable(values))
    if not kinds <= {int, float}:
        found = _kind(next(value for value in values if type(value) not in (int, float)))
        raise InvalidInput(f"{name} holds {found} among its values; expected numbers only", code="wrong_type")
    try:
        with np.errstate(over="ignore"):
            return np.array(values, np.float32).reshape(shape)
    except OverflowError:
        raise InvalidInput(f"{name} holds a number too large for float32", code="not_finite") from None


def _parse(body: bytes, max_values: int | None) -> object:
    if max_values is not None and body.count(b",") + body.count(b"[") + body.count(b"{") > max_values:
        raise _too_many(max_values)
    try:
        return json.loads(body)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise MalformedBody(f"the body is not valid JSON, or is cut off: {error}") from None


def _unpack(body: bytes, max_values: int | None) -> object:
    try:
        return msgpack.unpackb(body) if max_values is None else _unpack_counting(body, max_values)
    except msgpack.StackError:
        raise _too_deep() from None
    except ValueError as error:
        reason = "more bytes follow it" if isinstance(error, msgpack.ExtraData) else str(error) or "unknown type byte"
        raise MalformedBody(f"the body is not valid msgpack, or is cut off: {reason}") from None


def _unpack_counting(body: bytes, max_values: int) -> object:
    left = max_values

    def count(container: Any) -> Any:
        nonlocal left
        left -= len(container) + 1
        if left < 0:
            raise _too_many(max_values)
        return container

    try:
        return msgpack.unpackb(
            body, list_hook=count, object_hook=count, max_array_len=max_values, max_map_len=max_values
        )
    except ValueError as error:
        if "exceeds max_array_len" in str(error) or "exceeds max_map_len" in str(error):
            raise _too_many(max_values) from None
        raise


def _too_many(limit: int) -> TooManyValues:
    return TooManyValues(f"the body has more than {limit} values; send it in parts, or as a binary msgpack tensor")


def _too_deep() -> MalformedBody:
    return MalformedBody(f"the body is nested too deeply; a tensor has at most {MAX_AXES} axes")


def _kind(value: object) -> str:
    return _KIND_NAMES.get(type(value), "a number" if isinstance(value, int | float) else "an extension value")


_JSON_ENCODER = json.JSONEncoder(separators=(",", ":"), default=np.ndarray.tolist)
