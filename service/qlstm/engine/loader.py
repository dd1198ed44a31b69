"""Brings a model's kernels into this process: the first variants at once, and the others while the model serves."""

import logging
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from time import monotonic
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from qlstm.engine.builder import Builder, BuildStopped, Order
from qlstm.engine.compiler import Build
from qlstm.engine.device import Device, device_errors
from qlstm.engine.operation import EMPTY_BATCH, Variant
from qlstm.engine.pool import FRESH_ROW
from qlstm.errors import DeviceError

log = logging.getLogger(__name__)

_WARM_SECONDS = 5  # A model waits this long for the optional kernels that the driver's cache already holds.
_FEWEST_SHARED = 4  # Fewer builds are over sooner in this process than children would start for them.
_MACRO_WEIGHT = 10  # A fused kernel's stages are macros, and each expands to much code.


class Kernel(NamedTuple):
    """A variant as built for one of the device's drivers."""

    variant: Variant
    inline: bool = False


class Loader:
    """It shares no queue and no writable memory with the model's batches, so it may work beside them.

    `scratch_bytes` is the most that an empty batch may touch of any memory other than a kernel's constants.
    """

    def __init__(self, device: Device, scratch_bytes: int, builder: Builder | None, name: str) -> None:
        self._device, self._scratch_bytes, self._builder, self._name = device, scratch_bytes, builder, name
        # It is replaced and never changed in place. This class does not touch a kernel once it is in here.
        self.loaded: frozenset[Kernel] = frozenset()
        self.building = 0  # The optional kernels that are still to come
        self._seconds, self._failed = 0.0, False
        self._background = ExitStack()

    def load(self, kernels: Sequence[Kernel]) -> None:
        """Returns once all are loaded. Raises DeviceError."""
        if not self._builder:
            for kernel in kernels:
                self._load(kernel)
            return
        builds = [self._build(kernel) for kernel in kernels]
        # The longest go first, so that the children finish together.
        lengths = [len(each.source) + _MACRO_WEIGHT * len(str(each.defines)) for each, _ in kernels]
        order = self._builder.order(builds, [-length for length in lengths], urgent=True)
        try:
            for index, error in order:
                if error:
                    raise error
                self._load(kernels[index])
        finally:
            order.cancel()

    def load_if_many(self, kernels: Sequence[Kernel]) -> None:
        """Builds side by side, if that is quicker than leaving each kernel to its first launch."""
        builder, new = self._builder, [kernel for kernel in kernels if kernel not in self.loaded]
        if builder and builder.side_by_side > 1:
            unknown = {build.source for build in map(self._build, new) if not builder.knows(build)}
            if len(unknown) >= _FEWEST_SHARED:
                self.load(new)

    def load_in_background(self, kernels: Sequence[Kernel]) -> None:
        """Takes the most wanted first. One that fails is left out."""
        assert self._builder
        deadline, later = monotonic() + _WARM_SECONDS, []
        for kernel in kernels:
            if monotonic() < deadline and self._builder.knows(self._build(kernel)):
                self._load_optional(kernel, None)
            else:
                later.append(kernel)
        if later:
            self.building = len(later)
            order = self._builder.order([self._build(kernel) for kernel in later], range(len(later)), urgent=False)
            thread = threading.Thread(target=self._follow, args=(order, later), name="qlstm-loader", daemon=True)
            thread.start()
            self._background.callback(thread.join)
            self._background.callback(order.cancel)

    def close(self) -> None:
        self._background.close()

    def _follow(self, order: Order, kernels: Sequence[Kernel]) -> None:
        for index, error in order:
            if isinstance(error, BuildStopped):
                return
            self._load_optional(kernels[index], error)
            self.building -= 1
        if not self.building:
            message = "Finished building for %s; loading its %d kernels from the driver's cache took %.1f s"
            log.info(message, self._name, len(self.loaded), self._seconds, extra={"model": self._name})

    def _load_optional(self, kernel: Kernel, error: DeviceError | None) -> None:
        try:
            if error:
                raise error
            self._load(kernel)
        except DeviceError as failure:
            if not self._failed:
                message = "%s goes on without some of its quicker kernels: %s"
                log.warning(message, self._name, failure, extra={"model": self._name})
            self._failed = True

    def _load(self, kernel: Kernel) -> None:
        """Also runs one group on a batch with no sessions, because some drivers finish loading at the first launch."""
        (variant, inline), started = kernel, monotonic()
        with device_errors("loading a kernel"):
            (rows, scratch), group = self._memory, (variant.group_size, 1)
            built = variant.inline_kernel if inline else variant.kernel
            built.set_args(
                EMPTY_BATCH, scratch, scratch, rows, *[scratch] * 3, *variant.last_arguments(scratch, scratch)
            )
            cl.enqueue_nd_range_kernel(self._queues[inline], built, group, group).wait()
        self.loaded |= {kernel}
        self._seconds += monotonic() - started

    @cached_property
    def _queues(self) -> dict[bool, cl.CommandQueue]:
        inline = [True] if self._device.info.inline_handle else []
        return {each: self._device.queue(each) for each in (False, *inline)}

    @cached_property
    def _memory(self) -> tuple[cl.Buffer, cl.Buffer]:
        scratch = self._device.buffer(self._queues[False], self._scratch_bytes)
        self._queues[False].finish()
        return self._device.constant(np.array([FRESH_ROW], np.int32)), scratch

    def _build(self, kernel: Kernel) -> Build:
        (variant, inline), scratch = kernel, self._memory[1]
        sizes = [each.size for each in (*[scratch] * 6, *variant.last_arguments(scratch, scratch))]
        options = variant.device.family.build_options
        return Build(variant.source, variant.files[-1], options, inline, variant.group_size, sizes)
