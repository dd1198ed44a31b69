"""Reads and writes inference bodies: JSON, optionally followed by binary tensors, optionally compressed."""

import asyncio
import math
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from qlstm import wire
from qlstm.api.codec import INLINE_JSON_BYTES, INLINE_VALUES, Codec, Raw, encode_reply
from qlstm.api.http.messages import BINARY, UnsupportedMediaType, WireRequest
from qlstm.api.schemas import StartStep, Token
from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.api.v2.schemas import DATATYPE_NAMES, DATATYPES, UNSERVED, RequestId, SequenceId, V2InferRequest, V2Input
from qlstm.errors import InvalidInput
from qlstm.model import Array
from qlstm.sessions.errors import OverLimit

JSON_LENGTH = b"inference-header-content-length"
_CACHED_BYTES = 1024
_read_own_fields = TypeAdapter(tuple[RequestId, SequenceId, StartStep, Token | None]).validator.validate_python
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


class InferFields(NamedTuple):
    """A request's JSON. Many requests may share one `body`, so the fields that vary are kept apart from it."""

    body: V2InferRequest
    id: str | None
    sequence_id: int | str
    step: int | None
    token: int | None


class SmallRequest(NamedTuple):
    fields: InferFields
    rest: bytes  # Its JSON, without the ids, numbers and data
    lists: list[object]  # Each input's data, or None
    data: bytes  # What follows the JSON
    is_binary: bool  # Whether all inputs are binary

    def tensors(self) -> dict[str, Array]:
        inputs = self.fields.body.inputs
        if self.is_binary:
            return _inputs(inputs, memoryview(self.data))
        if self.data or any(each.parameters and each.parameters.binary_data_size is not None for each in inputs):
            raise InvalidInput("the inputs are not all binary, nor all lists")
        return {tensor.name: _from_lists(tensor, data) for tensor, data in zip(inputs, self.lists, strict=True)}


async def read_request(request: WireRequest) -> tuple[V2InferRequest, dict[str, Array]]:
    """The request's fields, and its inputs by name."""
    headers = request.raw_headers
    body = await (_encoded_body(request) if b"content-encoding" in headers else request.read_bytes())
    length = _json_length(headers, body)
    fields = await _fields(request.service.codec, body[:length])
    return fields, _inputs(fields.inputs, memoryview(body)[length:])


def read_small_request(headers: Mapping[bytes, bytes], body: bytes) -> SmallRequest:
    """A quick `read_request` for a sequence's step. If it raises anything, `read_request` decides.

    Without their ids, numbers and data, the steps of all sequences have the same JSON, which is checked only once.
    """
    length = _json_length(headers, body)
    found = from_json(body[:length])
    parameters = found["parameters"]
    own = (
        found.pop("id", None),
        parameters.pop("sequence_id"),
        parameters.pop("step", None),
        parameters.pop("token", None),
    )
    lists = [tensor.pop("data", None) for tensor in found["inputs"]]
    if len(common := to_json(found)) > _CACHED_BYTES:
        raise OverLimit("the JSON is too long to keep")
    fields = InferFields(_cached_fields(common), *_read_own_fields(own, strict=True))
    return SmallRequest(fields, common, lists, body[length:], length < len(body) and lists.count(None) == len(lists))


async def write_reply(codec: Codec, fields: dict[str, Any], outputs: dict[str, Array], binary: dict[str, bool]) -> Raw:
    listed = sum(output.size for name, output in outputs.items() if not binary[name])
    size = sum(output.nbytes for name, output in outputs.items() if binary[name])
    if listed <= INLINE_VALUES and size <= SMALL_BYTES:
        return write_small_reply(fields, outputs, binary)
    attached = _add_outputs(fields, outputs, binary)
    if listed > INLINE_VALUES:
        head = await codec.in_process(encode_reply, fields, wire.JSON)
    else:
        head = encode_reply(fields, wire.JSON)
    if not attached:
        return Raw(head, wire.JSON)
    tail = attached[0] if len(attached) == 1 else await asyncio.to_thread(np.concatenate, attached, axis=None)
    return Raw(head, BINARY, wire.pack_tensor(tail)["data"], ((JSON_LENGTH, b"%d" % len(head)),))


def write_small_reply(fields: dict[str, Any], outputs: dict[str, Array], binary: dict[str, bool]) -> Raw:
    attached = _add_outputs(fields, outputs, binary)
    head = encode_reply(fields, wire.JSON)
    if not attached:
        return Raw(head, wire.JSON)
    body = b"".join([head, *map(np.ndarray.tobytes, attached)])  # This copy costs less than a second write.
    return Raw(body, BINARY, b"", ((JSON_LENGTH, b"%d" % len(head)),))


def _add_outputs(fields: dict[str, Any], outputs: dict[str, Array], binary: dict[str, bool]) -> list[Array]:
    """Adds the outputs to `fields`, and returns the binary ones, which follow the JSON."""
    fields["outputs"] = tensors = []
    attached: list[Array] = []
    for name, output in outputs.items():
        tensor: dict[str, Any] = {"name": name, "datatype": DATATYPE_NAMES[output.dtype], "shape": output.shape}
        tensors.append(tensor)
        if binary[name]:
            tensor["parameters"] = {"binary_data_size": output.nbytes}
            attached.append(output)
        else:
            tensor["data"] = output.reshape(-1)
    return attached


def _json_length(headers: Mapping[bytes, bytes], body: bytes) -> int:
    declared = headers.get(JSON_LENGTH, b"0")
    if not declared.isdigit() or len(declared) > 18 or int(declared) > len(body):
        found = declared[:40].decode("latin-1")
        raise wire.MalformedBody(f"Inference-Header-Content-Length is {found!r}; expected a size up to {len(body)}")
    return int(declared) or len(body)


def decode_fields(text: bytes, max_values: int) -> V2InferRequest:
    """Checks the JSON part, and makes its `data` an array."""
    try:
        request = V2InferRequest.model_validate(wire.decode_body(text, wire.JSON, max_values))
    except ValidationError as error:
        raise _invalid_field(error) from None
    for field, tensors in (("inputs", request.inputs), ("outputs", request.outputs or ())):
        if len(tensors) > 1 and len({tensor.name for tensor in tensors}) < len(tensors):
            raise InvalidInput(f"{field} names a tensor twice; expected each once", code="invalid_field")
    for tensor in request.inputs:
        if tensor.datatype not in DATATYPES:
            message = f"the input's datatype is {tensor.datatype[:40]!r}; expected one of {', '.join(DATATYPES)}"
            raise InvalidInput(message, code="wrong_type")
        if tensor.data is not None:
            tensor.data = _from_lists(tensor, tensor.data)
    return request


@lru_cache(1024)
def _cached_fields(text: bytes) -> V2InferRequest:
    """Requests share the result, so it must not be changed."""
    return decode_fields(text, INLINE_VALUES)


async def _fields(codec: Codec, text: bytes) -> V2InferRequest:
    if len(text) <= INLINE_JSON_BYTES:
        with suppress(wire.TooManyValues):
            return decode_fields(text, INLINE_VALUES)
    return await codec.in_process(decode_fields, text, codec.max_values)


async def _encoded_body(request: WireRequest) -> bytes:
    encoding = request.raw_headers.pop(b"content-encoding").lower()
    if encoding == b"identity":
        return await request.read_bytes()
    if encoding not in _WINDOW_BITS:
        found = encoding[:40].decode("latin-1")
        raise UnsupportedMediaType(f"Content-Encoding is {found!r}; expected gzip, deflate or none")
    return await _inflate(request, await request.read_bytes(), _WINDOW_BITS[encoding])


async def _inflate(request: WireRequest, packed: bytes, window_bits: int) -> bytes:
    """Decompresses in pieces that double in size, and checks the limits after each piece."""
    inflater, limit = zlib.decompressobj(window_bits), request.service.limits.max_body_bytes
    pieces: list[bytes] = []
    size = 0
    while not inflater.eof:
        room = min(max(size, SMALL_BYTES), limit + 1 - size)
        try:
            piece = await asyncio.to_thread(inflater.decompress, packed, room)
        except zlib.error as error:
            raise wire.MalformedBody(f"the body is not compressed as Content-Encoding says: {error}") from None
        if not piece and not inflater.eof:
            raise wire.MalformedBody("the compressed body is cut off")
        size += len(piece)
        if size > limit:
            raise OverLimit(f"the body inflates to more than the limit of {limit} bytes (--max-body-bytes)")
        request.hold(len(piece))
        pieces.append(piece)
        packed = inflater.unconsumed_tail
    if inflater.unused_data:
        raise wire.MalformedBody(f"{len(inflater.unused_data)} bytes follow the compressed body; expected none")
    return pieces[0] if len(pieces) == 1 else await asyncio.to_thread(b"".join, pieces)


def _inputs(tensors: list[V2Input], tail: memoryview) -> dict[str, Array]:
    """Binary tensors follow the JSON in the order in which it lists them."""
    size = 0
    for tensor in tensors:
        declared = tensor.parameters.binary_data_size if tensor.parameters else None
        if (declared is None) == (tensor.data is None):
            found = "neither data nor" if declared is None else "both data and"
            raise InvalidInput(f"the input has {found} binary_data_size; expected one of them", code="invalid_field")
        size += declared or 0
    if len(tail) != size:
        raise wire.MalformedBody(f"{len(tail)} bytes follow the JSON; expected {size} (binary_data_size)")
    arrays, start = {}, 0
    for tensor in tensors:
        arrays[tensor.name] = values = tensor.data if tensor.data is not None else _from_bytes(tensor, tail, start)
        start += values.nbytes * (tensor.data is None)
    return arrays


def _from_bytes(tensor: V2Input, tail: memoryview, start: int) -> Array:
    dtype, declared = DATATYPES[tensor.datatype], tensor.parameters and tensor.parameters.binary_data_size
    if declared != (expected := math.prod(tensor.shape) * dtype.itemsize):
        message = f"the input has {declared} bytes; expected {expected} for {tensor.datatype} of shape {tensor.shape}"
        raise InvalidInput(message, code="wrong_shape")
    return np.ndarray(tensor.shape, dtype, tail, start)


def _from_lists(tensor: V2Input, data: Any) -> Array:
    dtype, values, nesting = DATATYPES[tensor.datatype], [data], []
    while (kinds := set(map(type, values))) == {list}:
        nesting.append(set(map(len, values)))
        values = list(chain.from_iterable(values))
    if not kinds <= ({int, float} if dtype.kind == "f" else {int}):
        expected = "numbers" if dtype.kind == "f" else "whole numbers"
        raise InvalidInput(f"the data holds what is not {tensor.datatype}; expected {expected}", code="wrong_type")
    count = math.prod(tensor.shape)
    if nesting not in ([{count}], [{size} for size in tensor.shape]):
        message = f"the data has {len(values)} values in {len(nesting)} levels"
        raise InvalidInput(f"{message}; expected {count}, flat or nested as {tensor.shape}", code="wrong_shape")
    try:
        with np.errstate(over="ignore"):
            return np.array(values, dtype).reshape(tensor.shape)
    except OverflowError:
        raise InvalidInput(f"the data holds a number outside {tensor.datatype}'s range", code="out_of_range") from None


def _invalid_field(error: ValidationError) -> InvalidInput:
    problem = error.errors(include_url=False)[0]
    place = ".".join(str(part)[:40] for part in problem["loc"])
    if problem["loc"][:2] == ("parameters", "sequence_id"):
        message = "parameters.sequence_id is invalid; expected a number from 0 to 2^64 - 1, or up to 128 characters"
    elif problem["type"] == UNSERVED:
        message = f"{place}.{problem['msg']}"
    elif problem["type"] == "extra_forbidden":
        message = f"{place} is not supported; expected only the fields that /openapi.json lists"
    else:
        found = repr(problem["input"][:40]) if type(problem["input"]) is str else "invalid"
        message = f"{place} is {found}: {problem['msg'].replace('Input should be', 'expected')}"
    return InvalidInput(message, code="invalid_field")
