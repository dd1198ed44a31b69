"""Reads and writes inference bodies: JSON, optionally followed by binary tensors, optionally compressed."""

import asyncio
import math
import zlib
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
from pydantic import ValidationError
from pydantic_core import to_json

from qlstm import wire
from qlstm.api.codec import INLINE_JSON_BYTES, INLINE_VALUES, Raw
from qlstm.api.http.endpoint import BINARY, Call, UnsupportedMediaType
from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.api.v2.schemas import DATATYPE_NAMES, DATATYPES, UNSERVED, V2InferRequest, V2Input
from qlstm.errors import InvalidInput
from qlstm.model import Array
from qlstm.sessions.errors import OverLimit

JSON_LENGTH = b"inference-header-content-length"
_CACHED_BYTES = 512
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


async def read_request(call: Call) -> tuple[V2InferRequest, dict[str, Array]]:
    """The request's fields, and its inputs by name."""
    body = await (_encoded_body(call) if b"content-encoding" in call.headers else call.body())
    declared = call.headers.get(JSON_LENGTH, b"0")
    if not declared.isdigit() or len(declared) > 18 or int(declared) > len(body):
        found = declared[:40].decode("latin-1")
        raise wire.MalformedBody(f"Inference-Header-Content-Length is {found!r}; expected a size up to {len(body)}")
    length = int(declared) or len(body)
    if length < len(body) and length <= _CACHED_BYTES:
        request = _cached_fields(body[:length])
    else:
        request = await _fields(call, body[:length])
    return request, _inputs(request.inputs, memoryview(body)[length:])


async def write_reply(call: Call, fields: dict[str, Any], outputs: dict[str, Array], binary: dict[str, bool]) -> Raw:
    fields["outputs"] = tensors = []
    attached: list[Array] = []
    listed = size = 0
    for name, output in outputs.items():
        tensor: dict[str, Any] = {"name": name, "datatype": DATATYPE_NAMES[output.dtype], "shape": output.shape}
        tensors.append(tensor)
        if binary[name]:
            tensor["parameters"] = {"binary_data_size": output.nbytes}
            attached.append(output)
            size += output.nbytes
        else:
            tensor["data"] = output.reshape(-1)
            listed += output.size
    if listed > INLINE_VALUES:
        head = await call.service.codec.in_process(wire.encode_body, fields, wire.JSON)
    else:
        head = wire.encode_body(fields, wire.JSON) if listed else to_json(fields)
    if not attached:
        return Raw(head, wire.JSON)
    headers = ((JSON_LENGTH, b"%d" % len(head)),)
    if size <= SMALL_BYTES:  # One write is cheaper than no copy.
        return Raw(b"".join([head, *map(np.ndarray.tobytes, attached)]), BINARY, headers=headers)
    tail = attached[0] if len(attached) == 1 else await asyncio.to_thread(np.concatenate, attached, axis=None)
    return Raw(head, BINARY, wire.pack_tensor(tail)["data"], headers)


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
            tensor.data = _from_lists(tensor)
    return request


@lru_cache(4096)
def _cached_fields(text: bytes) -> V2InferRequest:
    """With a binary tensor, a sequence's unnumbered steps all have the same JSON. The result must not be changed."""
    return decode_fields(text, INLINE_VALUES)


async def _fields(call: Call, text: bytes) -> V2InferRequest:
    if len(text) <= INLINE_JSON_BYTES:
        with suppress(wire.TooManyValues):
            return decode_fields(text, INLINE_VALUES)
    return await call.service.codec.in_process(decode_fields, text, call.service.codec.max_values)


async def _encoded_body(call: Call) -> bytes:
    encoding = call.headers.pop(b"content-encoding").lower()
    if encoding == b"identity":
        return await call.body()
    if encoding not in _WINDOW_BITS:
        found = encoding[:40].decode("latin-1")
        raise UnsupportedMediaType(f"Content-Encoding is {found!r}; expected gzip, deflate or none")
    return await _inflate(call, await call.body(), _WINDOW_BITS[encoding])


async def _inflate(call: Call, packed: bytes, window_bits: int) -> bytes:
    """Works in pieces that double in size, and counts each against the limits before it makes the next."""
    inflater, limit = zlib.decompressobj(window_bits), call.sessions.limits.max_body_bytes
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
        call.hold(len(piece))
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


def _from_lists(tensor: V2Input) -> Array:
    dtype, values, nesting = DATATYPES[tensor.datatype], [tensor.data], []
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
