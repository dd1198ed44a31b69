"""The LSTM layer and low-precision GEMM as plain Python calls, for use without a server."""

import numpy as np
import pyopencl as cl

from qlstm.engine.device import Device, device_errors, open_device
from qlstm.engine.gemm import integer_gemm
from qlstm.engine.pipeline import Pipeline
from qlstm.engine.runner import Port, Runner
from qlstm.errors import InvalidInput
from qlstm.model import Array, GemmSpec, Lstm, Model


class LstmLayer:
    """Configure once, then call: `cell_state, output_state, output = layer(x, cell_state, output_state)`.

    `x` is [batch, inputs] for one step or [steps, batch, inputs] for several. A state left out is fresh.
    """

    def __init__(self, layer: Lstm, device: Device | None = None) -> None:
        self.layer = layer
        self._pipeline = Pipeline(device or open_device(), Model([layer]), precompile=False)

    def __call__(
        self, x: Array, cell_state: Array | None = None, output_state: Array | None = None
    ) -> tuple[Array, Array, Array]:
        model, x = self._pipeline.model, np.asarray(x)
        if x.ndim not in (2, 3) or x.dtype != model.input.dtype or x.shape[-1] != model.input.size:
            shapes = f"[batch, {model.input.size}] or [steps, batch, {model.input.size}]"
            raise InvalidInput(f"x is {x.dtype} {list(x.shape)}; expected {model.input.dtype} {shapes}")
        given = {"cell_state": cell_state, "output_state": output_state}
        parts = [
            _state_bytes(name, given[name], fresh, x.shape[-2]) for name, fresh in self.layer.fresh_state().items()
        ]
        states = np.concatenate(parts, axis=1)
        output = self._pipeline.infer(x[:, None] if x.ndim == 2 else x.swapaxes(0, 1), states)
        (state,) = model.split_state(states)
        return state["cell_state"], state["output_state"], output[:, 0] if x.ndim == 2 else output.swapaxes(0, 1)


def _state_bytes(name: str, values: Array | None, fresh: Array, batch: int) -> Array:
    values = np.tile(fresh, (batch, 1)) if values is None else np.ascontiguousarray(values)
    if values.dtype != fresh.dtype or values.shape != (batch, fresh.size):
        raise InvalidInput(
            f"{name} is {values.dtype} {list(values.shape)}; expected {fresh.dtype} [{batch}, {fresh.size}]"
        )
    return values.view(np.uint8)


class Gemm:
    """Packs `spec.b` once, then maps each `a` of [..., K] to [..., N]."""

    def __init__(self, spec: GemmSpec, device: Device | None = None) -> None:
        self.spec = spec
        device = device or open_device()
        inputs, outputs = spec.b.shape
        ports = Port(inputs, spec.a_dtype), Port(outputs, spec.output_dtype)
        with device_errors("packing a matrix"):
            queue = cl.CommandQueue(device.context)
            self._runner = Runner(device, queue, [integer_gemm(device, spec)], ports, pool=None, depth=1)

    def __call__(self, a: Array) -> Array:
        a, (inputs, outputs) = np.asarray(a), self.spec.b.shape
        if a.ndim == 0 or a.shape[-1] != inputs or a.dtype != self.spec.a_dtype:
            raise InvalidInput(f"a is {a.dtype} {list(a.shape)}; expected {self.spec.a_dtype} [..., {inputs}]")
        rows = a.reshape(-1, inputs)
        result = np.empty((len(rows), outputs), self.spec.output_dtype)
        for start in range(0, len(rows), self._runner.max_work):
            part = rows[start : start + self._runner.max_work]
            batch = self._runner.batch(1, len(part))
            try:
                batch.input[0] = part
                batch.launch()
                batch.wait()
                result[start : start + len(part)] = batch.output[0]
            finally:
                batch.release()
        return result.reshape(*a.shape[:-1], outputs)
