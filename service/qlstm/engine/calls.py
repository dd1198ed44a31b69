"""The LSTM layer and low-precision GEMM as plain Python calls, for use without a server."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from threading import Lock

import numpy as np

from qlstm.engine.device import Device, device_errors, open_device
from qlstm.engine.gemm import integer_gemm
from qlstm.engine.pipeline import Pipeline
from qlstm.engine.results import PinnedResults
from qlstm.engine.runner import Port, Runner
from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import GATES, Array, FloatLstm, GemmSpec, Lstm, Model

# A large array takes longer to copy than to multiply.
_DIRECT_BYTES = 1 << 20  # From this size on, the driver copies it straight to or from the GPU.
_THREADED_BYTES = 8 << 20  # From this size on, several threads copy an input quicker than the driver does.
_THREAD_BYTES, _MOST_THREADS = 2 << 20, 8  # Waking a thread for less would gain nothing.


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
        self._driving, self._results = Lock(), PinnedResults(device)
        self._copiers = ThreadPoolExecutor(_MOST_THREADS - 1, "qlstm-gemm")
        self._has_own_memory = not device.shares_memory
        with device_errors("packing a matrix"):
            queue = device.queue()
            self._runner = Runner(device, queue, [integer_gemm(device, spec)], ports, pool=None, depth=1)
            if device.may_limit_groups:
                self._runner.precompile()

    def __call__(self, a: Array) -> Array:
        a, (inputs, outputs) = np.asarray(a), self.spec.b.shape
        if a.ndim == 0 or a.shape[-1] != inputs or a.dtype != self.spec.a_dtype:
            raise InvalidInput(f"a is {a.dtype} {list(a.shape)}; expected {self.spec.a_dtype} [..., {inputs}]")
        rows = a.reshape(-1, inputs)
        shape, dtype, most = (len(rows), outputs), self.spec.output_dtype, self._runner.max_work
        with self._driving:
            is_large = self._has_own_memory and len(rows) * self._runner.output.nbytes >= _DIRECT_BYTES
            result = self._results.empty(shape, dtype) if is_large else np.empty(shape, dtype)
            for start in range(0, len(rows), most):
                self._multiply(rows[start : start + most], result[start : start + most])
        return result.reshape(*a.shape[:-1], outputs)

    def _multiply(self, rows: Array, result: Array) -> None:
        batch, whole = self._runner.batch(1, len(rows)), slice(0, 1)
        try:
            if self._has_own_memory and rows.nbytes >= _THREADED_BYTES:
                self._copy_together(batch.input[0], rows)
            elif rows.nbytes < _DIRECT_BYTES or not batch.upload_from(whole, rows):
                batch.input[0] = rows
            is_direct = result.nbytes >= _DIRECT_BYTES and batch.download_to(whole, result)
            batch.launch()
            batch.wait()
            if not is_direct:
                result[:] = batch.output[0]
        finally:
            batch.release()

    def _copy_together(self, to: Array, rows: Array) -> None:
        threads = min(rows.nbytes // _THREAD_BYTES, _MOST_THREADS)
        own, *others = zip(np.array_split(to, threads), np.array_split(rows, threads), strict=True)
        copies = [self._copiers.submit(np.copyto, *piece) for piece in others]
        np.copyto(*own)
        for copy in copies:
            copy.result()
