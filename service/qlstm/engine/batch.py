"""One batch on its way through the device: its launches, and when its input and output cross the bus."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyopencl as cl

from qlstm.engine.arena import Route
from qlstm.engine.device import device_errors
from qlstm.engine.families import divide_up, round_up
from qlstm.engine.operation import (
    BATCH_SHAPE,
    COUNT_BYTES,
    DIRECT_READERS,
    MARKS_END,
    NARROW_INPUT,
    NARROW_OUTPUT,
    RELAY_BYTES,
    RELAYED_INPUT,
    STREAMED_INPUT,
    Launch,
    Variant,
)
from qlstm.engine.staging import StagingSlot, Transfer, header_bytes
from qlstm.errors import DeviceError
from qlstm.model import Array

if TYPE_CHECKING:
    from qlstm.engine.runner import Runner

# Up to this size, a kernel that uses host memory is quicker than a copy. No cache holds that memory, so each group
# that reads a value or a row number crosses the bus for it.
_DIRECT_READ_BYTES = 24 << 10
_DIRECT_WRITE_BYTES = 2 << 20  # This limit is for scattered writes. Contiguous ones always beat a copy.
_LONG_UPLOAD_BYTES = 256 << 10
_MOST_POLLS = 3000  # Polling a kernel's end mark this often takes about 0.1 ms, with the GIL held.
# A large batch crosses the bus in parts. Each shortens the first and the last copy, but its own launches take as long
# as copying so many bytes. The best number of parts is then the square root of the batch's bytes over these.
_PART_BYTES = 1.8e6
_PART_STEPS = 256  # A part has a multiple of this, which every wide product's rows divide.


def _watch(done: cl.Event | None) -> None:
    if done is not None:
        with device_errors("running a batch"):
            cl.wait_for_events([done])


class _BoundLaunch(NamedTuple):
    variant: Variant
    shape: tuple[int, ...]  # The fields of BATCH_SHAPE, without the tag
    buffers: tuple[cl.Buffer, ...]  # The arguments that come before the pool
    own_pool: cl.Buffer | None
    last_buffers: list[cl.Buffer]
    grid: tuple[int, int]
    group: tuple[int, int]
    row_steps: int


class Batch:
    """One shape of work in one staging slot. Fill the views, `launch`, `wait`, read the views, `release`."""

    def __init__(self, runner: "Runner", slot: StagingSlot, sessions: int, steps: int, modes: int) -> None:
        self._runner, self._slot, self._sessions, self._steps = runner, slot, sessions, steps
        self._modes, port, result = modes, runner.input, runner.output
        if modes & NARROW_INPUT and runner.narrow.input:
            port = port._replace(dtype=runner.narrow.input)
        if modes & NARROW_OUTPUT and runner.narrow.output:
            result = result._replace(dtype=runner.narrow.output)
        self._input_offset = header_bytes(8 * sessions)
        self._upload = Transfer(slot.upload, 0, self._input_offset + sessions * steps * port.nbytes)
        self._rows = self._upload.bytes[: 8 * sessions].view(np.uint32)
        # The counts of clipped values, then one flag for a stall and one for each session. They lie before the output,
        # so one copy brings all.
        flags, count_bytes = 1 + sessions * runner.can_fault, sessions * steps * runner.counters * COUNT_BYTES
        self._flag_offset = runner.output_offset - header_bytes(flags + 1)
        self._download_offset = self._flag_offset - header_bytes(count_bytes)
        end = runner.output_offset + sessions * steps * result.nbytes
        self._download = Transfer(slot.download, self._download_offset, end)
        self._reports = self._download.bytes[: header_bytes(count_bytes) + flags]
        self._no_reports = bytes(self._reports.size)
        self._counts, self._flags = self._reports[:count_bytes].view(np.uint32), self._reports[-flags:]
        self._end_mark = slot.download.host.bytes[runner.output_offset - 1 :].data
        self._done: cl.Event | None = None
        self._reported = False  # Its last launch reported clipped or non-finite values.
        self.plan()

        self.source: Array = self._rows[:sessions].view(np.int32)
        self.target: Array = self._rows[sessions:].view(np.int32)
        self.input: Array = self._upload.bytes[self._input_offset :].view(port.dtype).reshape(sessions, steps, -1)
        output = slot.download.host.bytes[runner.output_offset : end]
        self.output: Array = output.view(result.dtype).reshape(sessions, steps, -1)
        self.finite: Array = np.ones(sessions, bool)
        self.clipped: Array | None = None  # [sessions, steps], if a `quantize` layer clipped any value

    def plan(self) -> None:
        runner, slot = self._runner, self._slot
        work, routed = self._sessions * self._steps, runner.routed_plan(self._sessions, self._steps)
        launches = [launch for launch, _ in routed]
        # A batch that stalls runs again without teams, and by then it is too late to refuse it.
        waits = any(launch.variant.mail_bytes for launch in launches)
        runner.reserve(launches + (runner.plan_without_teams(self._sessions, self._steps) if waits else []), work)
        self._copy_in, self._copy_out = self._copies(launches)
        parts = round(((self._upload.size + self._download.size) / _PART_BYTES) ** 0.5)
        has_parts = bool(self._copy_in and launches[0].row_steps and parts > 1)
        self._part_steps = round_up(divide_up(work, parts), _PART_STEPS) if has_parts else work
        self._copy_out |= bool(self._download.unstaged)
        self._inline_queue = runner.inline_queue if runner.runs_inline(launches, work) else None
        self._marks_end = launches[-1].variant.marks_end and not self._copy_out
        host, first = slot.upload.host.buffer, launches[0]
        self._calls = self._bind(routed, slot.upload.device if self._copy_in else host, 0)
        self._calls_without_copy = None
        # Only the first kernel may read the host's memory. In the others, each group would wait for the bus.
        if self._copy_in and runner.device.reaches_host and all(route.reads is not None for _, route in routed[1:]):
            if first.streams:
                self._calls_without_copy = self._bind(routed, host, STREAMED_INPUT)
            elif first.relays and len(launches) == 1 and self._marks_end and self._upload.size <= RELAY_BYTES:
                self._calls_without_copy = self._bind(routed, host, RELAYED_INPUT)

    def _bind(self, routed: list[tuple[Launch, Route]], upload: cl.Buffer, input_mode: int) -> list[_BoundLaunch]:
        runner, slot, work = self._runner, self._slot, self._sessions * self._steps
        download = slot.download.device if self._copy_out else slot.download.host.buffer
        input_mode |= self._modes & NARROW_INPUT
        calls: list[_BoundLaunch] = []
        for launch, (reads, writes, _) in routed:
            source, read_at = (upload, self._input_offset) if reads is None else (runner.arena, reads * work)
            result, write_at = (download, runner.output_offset) if writes is None else (runner.arena, writes * work)
            size = launch.variant.group_size
            modes = input_mode * (reads is None) | self._modes & NARROW_OUTPUT * (writes is None)
            modes |= MARKS_END * (self._marks_end and len(calls) == len(routed) - 1)
            offsets = read_at, write_at, self._flag_offset, self._download_offset
            shape = (*(launch.windows or (self._sessions, self._steps)), *offsets, modes)
            grid = (launch.groups * size, launch.group_rows)
            buffers = (source, result, upload, download), runner.arena if launch.windows else None
            last = runner.last_arguments(launch.variant)
            calls.append(_BoundLaunch(launch.variant, shape, *buffers, last, grid, (size, 1), launch.row_steps))
        return calls

    def _copies(self, launches: Sequence[Launch]) -> tuple[bool, bool]:
        """Whether to copy the input and the output. A kernel that uses host memory overlaps that with its work."""
        device = self._runner.device
        if device.shares_memory or not device.reaches_host:
            return (not device.shares_memory,) * 2
        readers = max(launch.input_reads for launch in launches)
        return (
            readers > DIRECT_READERS or self._upload.size * readers > _DIRECT_READ_BYTES,
            launches[-1].scatters or (not launches[-1].writes_runs and self._download.size > _DIRECT_WRITE_BYTES),
        )

    def upload_from(self, place: slice, values: Array) -> bool:
        """Returns True if the device will fetch `values` for `input[place]`. They must not change until it has."""
        return self._copy_in and self._upload.take(place.start, values, self.input)

    def download_to(self, place: slice, output: Array) -> bool:
        """Returns True if the device will copy this part of the batch's output straight to `output`."""
        if self._runner.device.shares_memory or not self._download.take(place.start, output, self.output):
            return False
        if not self._copy_out:
            self.plan()
        return True

    def launch(self) -> None:
        runner = self._runner
        inline_queue = None if runner.in_flight else self._inline_queue  # It would overtake the batches in flight.
        queue = inline_queue or runner.queue
        # One access outside the pool would end every session on the device.
        if runner.pool is not None and self._rows.item(self._rows.argmax()) > runner.pool.rows:
            runner.pool.check(self._rows.view(np.int32))
        try:
            self._end_mark[0] = 0
            # Behind another batch, the upload costs no time. On an idle device, it had better overlap the kernels.
            calls, before, downloaded = self._calls, None, 0
            if self._calls_without_copy and not (runner.in_flight or self._upload.unstaged):
                calls = self._calls_without_copy
            elif self._part_steps < self._sessions * self._steps and not runner.in_flight:
                calls, done, downloaded = self._start_in_parts()
                before = [done]
            elif self._copy_in:
                before = self._start_upload()
            pool = runner.pool_buffer
            for first_time in runner.rounds:
                for call in calls:
                    kernel = self._kernel(call, pool, first_time, bool(inline_queue))
                    done = cl.enqueue_nd_range_kernel(queue, kernel, call.grid, call.group, None, before)
                    before = None
            if self._copy_out:
                done = self._download.to_host(queue, 0, self._download.size - downloaded, before)
            queue.flush()
            if inline_queue:
                done.wait()  # The next batch, on the other queue, must not overtake it.
        except cl.Error as error:
            raise DeviceError(f"OpenCL failed while starting a batch: {error}") from error
        self._done = done
        runner.in_flight.append(self)

    def _kernel(self, call: _BoundLaunch, pool: cl.Buffer, first_time: int = 0, inline: bool = False) -> cl.Kernel:
        """The call's kernel, with its arguments set. One that needs no tag gets `first_time` as its tag."""
        runner, variant = self._runner, call.variant
        kernel = variant.inline_kernel if inline else variant.kernel
        if variant.mail_bytes or runner.rounds.stop > 1 or runner.bound.get(id(kernel)) is not call:
            runner.bound[id(kernel)] = call
            tag = runner.take_tags(call.shape[1] * variant.exchanges) if variant.mail_bytes else first_time
            shape = BATCH_SHAPE.pack(*call.shape, tag)
            kernel.set_args(shape, *call.buffers, call.own_pool or pool, *call.last_buffers)
        return kernel

    def _start_upload(self) -> list[cl.Event] | None:
        """Returns what the first kernel must wait for. A long copy runs beside the batch before, if there is one."""
        runner = self._runner
        if not (runner.in_flight and self._upload.size > _LONG_UPLOAD_BYTES):
            self._upload.to_device(runner.queue, 0, self._upload.size)
            return None
        uploaded = self._upload.to_device(runner.side_queue, 0, self._upload.size)
        runner.side_queue.flush()
        return [uploaded]

    def _start_in_parts(self) -> tuple[list[_BoundLaunch], cl.Event, int]:
        """Runs the first launches for one part of the steps after another, on two queues in turn.

        So one part is copied while another is computed. Returns the other launches, the side queue's last event, and
        how many bytes at the end of the download are on their way.
        """
        runner, work = self._runner, self._sessions * self._steps
        # A third launch might write where the first one's results lie.
        count = 2 if len(self._calls) > 1 and self._calls[1].row_steps else 1
        calls, rest = self._calls[:count], self._calls[count:]
        output_start = self._download.size - self.output.nbytes
        input_bytes = self.input.nbytes // work
        output_bytes = self.output.nbytes // work if self._copy_out and not rest else 0
        pool, queues, before = runner.pool_buffer, (runner.queue, runner.side_queue), None
        ends: list[cl.Event] = []
        for index, start in enumerate(range(0, work, self._part_steps)):
            queue, stop = queues[index % 2], min(start + self._part_steps, work)
            first_byte = self._input_offset + start * input_bytes if start else 0
            uploaded = self._upload.to_device(queue, first_byte, self._input_offset + stop * input_bytes)
            for call in calls:
                grid, offset = (call.grid[0], divide_up(stop - start, call.row_steps)), (0, start // call.row_steps)
                done = cl.enqueue_nd_range_kernel(queue, self._kernel(call, pool), grid, call.group, offset, before)
                before = None
            if output_bytes:
                first_byte, end = output_start + start * output_bytes, output_start + stop * output_bytes
                done = self._download.to_host(queue, first_byte, end)
            queue.flush()
            ends.append(done)
            # The side queue needs the row numbers, and all that the main queue did before.
            before = None if start else [uploaded]
        return rest, ends[1::2][-1], work * output_bytes

    @property
    def has_ended(self) -> bool:
        """A batch that failed has ended too, and `wait` raises its error."""
        if self._done is None or self._end_mark[0]:
            return True
        return self._done.command_execution_status <= cl.command_execution_status.COMPLETE

    def watcher(self) -> Callable[[], None]:
        """Returns a function that blocks until this launch has ended. Any thread may call it."""
        return partial(_watch, self._done)

    def wait(self) -> None:
        if self._done is None:
            return
        try:
            mark = self._end_mark
            for _ in repeat(None, _MOST_POLLS * self._marks_end):
                if mark[0]:
                    break
            else:
                self._done.wait()
            if self._reported or self._reports.tobytes() != self._no_reports:
                self._read_reports()
        except cl.Error as error:
            raise DeviceError(f"OpenCL failed while running a batch: {error}") from error
        finally:
            self._done = None
            self._runner.in_flight.remove(self)

    def _read_reports(self) -> None:
        if self.stalled:
            self._runner.repeat_without_waiting()
        self.finite[:] = self._flags[1:] == 0 if self._runner.can_fault else True
        self.clipped = None
        if np.count_nonzero(self._counts):
            self.clipped = self._counts.reshape(self._sessions, self._steps, -1).sum(axis=2, dtype=np.int64)
        self._reported = self.clipped is not None or not self.finite.all()
        self.clear_reports()

    @property
    def stalled(self) -> bool:
        return bool(self._flags[0])

    def clear_reports(self) -> None:
        """The host must zero the flags and counts, since kernels never write a zero to them."""
        self._reports[:] = 0
        if self._copy_out:
            device, zero = self._slot.download.device, np.zeros(1, np.uint8)
            cl.enqueue_fill_buffer(self._runner.queue, device, zero, self._download_offset, self._reports.size)

    def release(self) -> None:
        try:
            self.wait()
        finally:
            self._slot.taken = False
            self._upload.clear()
            self._download.clear()
