"""Ports are joined and sliced at the edge, so that sessions see one input vector and one output vector."""

from typing import Any

import numpy as np

from qlstm import wire
from qlstm.api.codec import Codec
from qlstm.errors import InvalidInput
from qlstm.model import Array, Model
from qlstm.sessions.inputs import as_type


async def join_inputs(codec: Codec, model: Model, tensors: dict[str, Array], *, chunk: bool = False) -> Array:
    """Joins named tensors into the one array that a request's `input` would hold."""
    ports = [port.describe() for port in model.inputs]
    if chunk:
        return wire.only_port(tensors, ports)
    largest = max(tensors.values(), key=np.size, default=np.empty(0))
    return await codec.convert(lambda _: wire.join_ports(tensors, ports, bool(model.sample_rate)), largest)


def check_sample_rate(model: Model, stated: int | None) -> None:
    if stated is None or stated == model.sample_rate:
        return
    if model.sample_rate:
        remedy = f"the model takes {model.sample_rate} Hz; resample the audio, as the Python client does"
    else:
        remedy = "the model takes no audio; expected no sample_rate"
    raise InvalidInput(f"sample_rate is {stated}, but {remedy}", code="wrong_sample_rate")


class ReplyForm:
    """How a request wants its output. It is made before anything advances, since it may refuse."""

    __slots__ = ("_model", "_real", "by_name", "dtype")

    def __init__(self, model: Model, values: Array, dtype: str | None, by_name: bool | None, named: bool) -> None:
        """`named` is true if the request gave its inputs by name."""
        # Token ids stay int32 whatever type is asked for, since float16 would round them.
        self._model, self._real = model, not model.tokens and (dtype is not None or model.is_real(values))
        self.dtype = (dtype or "float32") if self._real else model.output.dtype
        self.by_name = (named or len(model.outputs) > 1) if by_name is None else by_name
        if dtype == "int16" and not model.gives_audio:
            message = "output_dtype is int16, which is PCM, but the model gives no audio; expected a float type"
            raise InvalidInput(message, code="invalid_field")

    @property
    def converts(self) -> bool:
        return self._real and (self.dtype != "float32" or self._model.output.quantized)

    def count(self, steps: int) -> int:
        """The values in a reply for this many steps."""
        return steps * self._model.output.size * (1 + self.by_name)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def decode(self, output: Array) -> Array:
        return as_type(self._model.decode(output, self._real), self.dtype)

    def fields(self, output: Array) -> dict[str, Any]:
        return {"output": output, "outputs": self._model.split_output(output)} if self.by_name else {"output": output}
