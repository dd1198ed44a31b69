"""The LSTM layer and low-precision GEMM as plain Python calls, for use without a server."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from threading import Lock

import numpy as np

from qlstm.engine.device import Device, device_errors, open_device
from qlstm.engine.families import divide_up
from qlstm.engine.gemm import integer_gemm
from qlstm.engine.pipeline import Pipeline
from qlstm.engine.runner import Port, Runner
from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import GATES, Array, FloatLstm, GemmSpec, Lstm, Model

_COPYING_THREADS = 4
_PIECE_BYTES, _PIECE_ROWS = 3 << 20, 128  # The least that is worth a thread


@dataclass(frozen=True, eq=False, kw_only=True)
class _TracedLstm(FloatLstm):
    """Its state has room for the gate values, which the kernel then fills."""

    def fresh_state(self) -> dict[str, Array]:
        return super().fresh_state() | {f"{gate}_gate": np.zeros(self.cells, np.float32) for gate in GATES}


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
        state, output = _advance(self._pipeline, x, {"cell_state": cell_state, "output_state": output_state})
        return state["cell_state"], state["output_state"], output

    def gates(self, x: Array, cell_state: Array | None = None, output_state: Array | None = None) -> dict[str, Array]:
        """A float layer's "input", "forget", "cell" and "output" gates, [batch, cells], in the last step of `x`."""
        state, _ = _advance(self._traced, x, {"cell_state": cell_state, "output_state": output_state})
        return {gate: state[f"{gate}_gate"] for gate in GATES}

    @cached_property
    def _traced(self) -> Pipeline:
        layer = self.layer
        if not isinstance(layer, FloatLstm):
            raise InvalidModel("gate values were asked of an integer LSTM; expected a float one")
        traced = _TracedLstm(input=layer.input, output=layer.output, tensors=layer.tensors, **layer.params)
        return Pipeline(self._pipeline.device, Model([traced]), precompile=False)


def _advance(pipeline: Pipeline, x: Array, given: dict[str, Array | None]) -> tuple[dict[str, Array], Array]:
    model, x = pipeline.model, np.asarray(x)
    if x.ndim not in (2, 3) or x.dtype != model.input.dtype or x.shape[-1] != model.input.size:
        shapes = f"[batch, {model.input.size}] or [steps, batch, {model.input.size}]"
        raise InvalidInput(f"x is {x.dtype} {list(x.shape)}; expected {model.input.dtype} {shapes}")
    fresh = model.layers[0].fresh_state()
    states = np.concatenate([_state_bytes(name, given.get(name), fresh[name], x.shape[-2]) for name in fresh], axis=1)
    model.check_state(states)
    output = pipeline.infer(model.encode(x[:, None] if x.ndim == 2 else x.swapaxes(0, 1)), states)
    return model.split_state(states)[0], output[:, 0] if x.ndim == 2 else output.swapaxes(0, 1)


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
        (device or open_device()).fit_groups(self._load)

    def _load(self, device: Device) -> None:
        spec, (inputs, outputs) = self.spec, self.spec.b.shape
        ports = Port(inputs, spec.a_dtype), Port(outputs, spec.output_dtype)
        # Copying takes far longer than a GPU's product, so threads copy some pieces while the GPU has another.
        depth = 1 if device.shares_memory else _COPYING_THREADS
        self._threads, self._driving = ThreadPoolExecutor(depth, "qlstm-gemm") if depth > 1 else None, Lock()
        with device_errors("packing a matrix"):
            queue = device.queue()
            self._runner = Runner(device, queue, [integer_gemm(device, spec)], ports, pool=None, depth=depth)
            if device.may_limit_groups:
                self._runner.precompile()

    def __call__(self, a: Array) -> Array:
        a, (inputs, outputs) = np.asarray(a), self.spec.b.shape
        if a.ndim == 0 or a.shape[-1] != inputs or a.dtype != self.spec.a_dtype:
            raise InvalidInput(f"a is {a.dtype} {list(a.shape)}; expected {self.spec.a_dtype} [..., {inputs}]")
        rows = a.reshape(-1, inputs)
        result = np.empty((len(rows), outputs), self.spec.output_dtype)
        wanted = max(rows.nbytes, result.nbytes) // _PIECE_BYTES if self._threads else 1
        count = max(min(wanted, len(rows) // _PIECE_ROWS), divide_up(len(rows), self._runner.max_work))
        if count == 1:
            self._multiply(rows, result)
        elif count:
            run = self._threads.map if self._threads else map
            list(run(self._multiply, np.array_split(rows, count), np.array_split(result, count)))
        return result.reshape(*a.shape[:-1], outputs)

    def _multiply(self, rows: Array, result: Array) -> None:
        with self._driving:
            batch = self._runner.batch(1, len(rows))
        try:
            batch.input[0] = rows
            with self._driving:
                batch.launch()
                batch.wait()
            result[:] = batch.output[0]
        finally:
            with self._driving:
                batch.release()
