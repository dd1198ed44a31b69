"""Decodes requests and encodes replies without stalling the event loop.

Small ones are done in place. Large arrays go to a thread, where NumPy releases the GIL. Large nested lists go to a
helper process, because the JSON and msgpack codecs hold the GIL from start to end.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import orjson

from qlstm import wire
from qlstm.api.helper_process import HelperProcess
from qlstm.api.schemas import R, check_fields
from qlstm.api.uploads import Uploads
from qlstm.model import Array
from qlstm.sessions.inputs import add_fingerprints
from qlstm.sessions.messages import Rows

T = TypeVar("T")
INLINE_VALUES = 8192  # Python objects that the event loop may make or print at once
INLINE_JSON_BYTES = 1 << 18
INLINE_ARRAY_SIZE = 1 << 16
INLINE_FINGERPRINT_BYTES = 8 << 20


class Raw(NamedTuple):
    """A reply that is already bytes: `body`, and then `tail`."""

    body: bytes
    media_type: str
    tail: bytes | memoryview = b""
    headers: tuple[tuple[bytes, bytes], ...] = ()


class Codec:
    def __init__(self, max_body_bytes: int) -> None:
        self.max_values = max(max_body_bytes // 8, INLINE_VALUES)
        # A single thread and a single process bound the temporary memory.
        self._thread = ThreadPoolExecutor(1, "qlstm-codec")
        self._helper = HelperProcess()
        self.uploads = Uploads()

    async def decode(self, schema: type[R], body: bytes, media_type: str) -> R:
        if media_type == wire.MSGPACK or len(body) <= INLINE_JSON_BYTES:
            with suppress(wire.TooManyValues):
                return decode_request(schema, body, media_type, INLINE_VALUES)
        return await self.in_process(decode_request, schema, body, media_type, self.max_values)

    async def encode(self, fields: dict[str, Any], media_type: str) -> Raw:
        output = fields.get("output")
        if not isinstance(output, np.ndarray):
            return Raw(wire.encode_body(fields, media_type), media_type)
        if output.size <= INLINE_VALUES:
            return Raw(encode_reply(fields, media_type), media_type)
        if media_type == wire.JSON:
            return Raw(await self.in_process(encode_reply, fields, media_type), media_type)
        if "outputs" in fields:  # Named outputs are copied into the body.
            head, data = await self.convert(lambda _: wire.split_msgpack_body(fields, "output"), output)
        else:
            head, data = wire.split_msgpack_body(fields, "output")
        return Raw(head, media_type, data)

    async def convert(self, function: Callable[..., T], array: Array, *arguments: object) -> T:
        """Calls a NumPy function of an array."""
        if array.size <= INLINE_ARRAY_SIZE:
            return function(array, *arguments)
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, array, *arguments)

    async def add_fingerprints(self, rows: Rows, step_size: int) -> None:
        if rows.values.nbytes <= INLINE_FINGERPRINT_BYTES:
            return add_fingerprints(rows, step_size)
        await asyncio.get_running_loop().run_in_executor(self._thread, add_fingerprints, rows, step_size)

    def close(self) -> None:
        """Does not wait for work in progress, since its requests are gone."""
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._helper.close()
        self.uploads.close()

    async def in_process(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._helper.run(function, *arguments)


def decode_request(schema: type[R], body: bytes, media_type: str, max_values: int) -> R:
    return check_fields(schema, wire.decode_body(body, media_type, max_values))


def encode_reply(fields: dict[str, Any], media_type: str) -> bytes:
    """As `wire.encode_body`, but many times as fast for the JSON of arrays. Their values must be finite."""
    return wire.encode_body(fields, media_type) if media_type == wire.MSGPACK else orjson.dumps(fields, _array_json)


def _array_json(array: Array) -> orjson.Fragment:
    # Floats are written as doubles, so that a reader gets exactly the values that msgpack gives.
    values = np.ascontiguousarray(array, np.float64 if array.dtype.kind == "f" else None)
    return orjson.Fragment(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))
