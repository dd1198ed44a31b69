"""A model loaded on a device: its kernels, its state pool and its staging memory."""

from contextlib import suppress

import numpy as np
import pyopencl as cl

from qlstm.engine.batch import Batch
from qlstm.engine.builder import Builder
from qlstm.engine.device import Device, device_errors
from qlstm.engine.lowering import lower_model
from qlstm.engine.operation import NARROW_INPUT, NARROW_OUTPUT
from qlstm.engine.pool import FRESH_ROW, StatePool
from qlstm.engine.runner import Port, Runner
from qlstm.engine.window import lower_windowed
from qlstm.errors import InvalidInput
from qlstm.model import Array, Model


class Pipeline:
    """One thread at a time may drive it. Batches run in the order of their launch.

    With `precompile` off, a kernel is built when a batch first needs it, which suits a single run.
    With a `builder`, kernels are built side by side in child processes. Precompiling then waits only for the first
    variants, and the others are built while batches run. `name` is for the log.
    """

    depth = 3  # batches in flight

    def __init__(
        self,
        device: Device,
        model: Model,
        rows: int = 4096,
        *,
        max_work: int | None = None,
        precompile: bool = True,
        builder: Builder | None = None,
        name: str = "a model",
    ) -> None:
        self._name = name
        device.fit_groups(lambda fitted: self._load(fitted, model, rows, max_work, precompile, builder))

    def _load(
        self, device: Device, model: Model, rows: int, max_work: int | None, precompile: bool, builder: Builder | None
    ) -> None:
        self.device, self.model = device, model
        with device_errors("loading a model"):
            self._queue = device.queue()
            self.pool = StatePool(device, self._queue, model, rows)
            places = self.pool.layout.places
            if model.window:
                operations, arena_plan = lower_windowed(device, model, places[0])
            else:
                operations, arena_plan = lower_model(device, model, places)
            ports = Port(model.input.size, model.input.dtype), Port(model.output.size, model.output.dtype)
            signals = [model.output, *(signal for layer in model.layers for signal in (layer.input, layer.output))]
            self._runner = Runner(
                device,
                self._queue,
                operations,
                ports,
                pool=self.pool,
                depth=self.depth,
                arena_plan=arena_plan,
                can_fault=not all(signal.quantized for signal in signals),
                max_work=max_work,
                sequences=not model.feeds_back,
                builder=builder,
                name=self._name,
            )
            if precompile or device.may_limit_groups:
                self._runner.precompile()
        self.narrow = arena_plan.narrow
        self.clipped = 0  # Values that `quantize` layers have clipped in `run` and `infer`
        self.max_sessions, self.max_work = self._runner.max_sessions, self._runner.max_work
        # Whether a few steps are quicker one by one, since a batch of several takes many more launches.
        self.prefers_single_steps = model.feeds_back and not model.window

    @property
    def max_steps(self) -> int:
        """The most steps of one session in a batch. It may rise when more kernels are built."""
        return 1 if self.prefers_single_steps and not self._runner.has_second_schedule else self.max_work

    @property
    def kernels_building(self) -> int:
        return self._runner.loader.building

    def batch(self, sessions: int, steps: int, narrow_input: bool = False, narrow_output: bool = False) -> Batch:
        """Take a staging slot. Targets must be distinct, and none may be a source in the same batch.

        A narrow input or output has the 16-bit type that `self.narrow` names, so half as many bytes cross the bus.
        Raises PoolFull, and changes nothing, if there is no memory for a batch of this size.
        """
        if (narrow_input and not self.narrow.input) or (narrow_output and not self.narrow.output):
            raise ValueError(f"asked for a narrow end; the model has only {self.narrow}")
        if steps > self.max_steps:
            raise ValueError(f"asked for {steps} steps of a session; expected up to {self.max_steps}")
        return self._runner.batch(sessions, steps, narrow_input * NARROW_INPUT | narrow_output * NARROW_OUTPUT)

    def reserve(self, work: int) -> None:
        """Allocates now what batches of so many steps in all would allocate on their way. Raises PoolFull."""
        self._runner.reserve_slots(min(work, self.max_work))

    def run(self, source: Array, target: Array, inputs: Array) -> tuple[Array, Array]:
        """Run one batch of [sessions, steps, inputs]. Returns the output, and which sessions stayed finite."""
        self._check_input(inputs)
        batch = self.batch(*inputs.shape[:2])
        try:
            batch.source[:], batch.target[:], batch.input[:] = source, target, inputs
            batch.launch()
            batch.wait()
            if batch.clipped is not None:
                self.clipped += int(batch.clipped.sum())
            return batch.output.copy(), batch.finite.copy()
        finally:
            batch.release()

    def infer(self, inputs: Array, states: Array | None = None) -> Array:
        """Run [sessions, steps, inputs] of any size, from fresh state or from `states`, which then advance in place."""
        self._check_input(inputs)
        output = np.empty((*inputs.shape[:2], self.model.output.size), self.model.output.dtype)
        at_once = max(1, min(self.max_sessions, self.pool.free // 2))
        for start in range(0, len(inputs), at_once):
            part = slice(start, start + at_once)
            self._infer_part(inputs[part], output[part], None if states is None else states[part])
        return output

    def _infer_part(self, inputs: Array, output: Array, states: Array | None) -> None:
        sessions, steps = inputs.shape[:2]
        rows = self.pool.allocate(2 * sessions).reshape(2, sessions)
        try:
            source = np.full(sessions, FRESH_ROW)
            if states is not None:
                source = rows[1]
                self.pool.write(source, states)
            length = min(self.max_steps, self.max_work // sessions)
            for turn, start in enumerate(range(0, steps, length)):
                piece = np.s_[:, start : start + length]
                output[piece], finite = self.run(source, rows[turn % 2], inputs[piece])
                if not finite.all():
                    message = "the input drives the model to NaN or infinity, or one of its integers to 2^24"
                    raise InvalidInput(message, code="not_finite")
                source = rows[turn % 2]
            if states is not None:
                states[:] = self.pool.read(source)
        finally:
            self.pool.release(rows.ravel())

    def _check_input(self, inputs: Array) -> None:
        signal = self.model.input
        if inputs.ndim != 3 or inputs.shape[2] != signal.size or inputs.dtype != signal.dtype:
            raise InvalidInput(
                f"input is {inputs.dtype} {list(inputs.shape)}; expected {signal.dtype} [B, T, {signal.size}]"
            )

    def close(self) -> None:
        """Free the device memory. The pipeline cannot be used again."""
        with suppress(cl.Error):  # A failed device has nothing left to finish.
            self._queue.finish()
            self.pool.close()
        self._runner.close()
