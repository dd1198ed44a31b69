"""The program of a child process that builds kernels, one request after another, until its input ends.

It runs as a script and imports nothing of qlstm, so that it starts quickly.
"""

import ctypes
import os
import pickle
import signal
import sys
import time
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # The signal comes when the thread that started the child ends, and that thread waits for the child.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent, niceness, places = pickle.load(sys.stdin.buffer)
    if sys.platform == "linux" and os.getppid() != parent:
        return
    os.nice(niceness)  # The driver's threads start later, and inherit it.
    report = os.dup(1)
    os.dup2(2, 1)  # What drivers print must go to standard error.
    handles = [_find(*place) for place in places]
    context = cl.Context(handles)
    os.write(report, b"opened\n")
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        source, name, options, inline, launch = pickle.load(sys.stdin.buffer)
        started, handle = time.monotonic(), handles[-1 if inline else 0]
        kernel = cl.Kernel(cl.Program(context, source).build(list(options), [handle]), name)
        if launch:
            _launch_on_zeros(cl.CommandQueue(context, handle), kernel, *launch)
        os.write(report, b"%.2f\n" % (time.monotonic() - started))


def _find(platform: str, index: int, name: str) -> cl.Device:
    for each in cl.get_platforms():
        if each.name == platform and (found := each.get_devices()[index : index + 1]) and found[0].name == name:
            return found[0]
    sys.exit("the child found no such device")


def _launch_on_zeros(queue: cl.CommandQueue, kernel: cl.Kernel, group: int, shape: bytes, sizes: Sequence[int]) -> None:
    # If the group is too large, the parent builds the kernel again for smaller groups.
    if group <= kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device):
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffers = [cl.Buffer(queue.context, flags, hostbuf=np.zeros(size, np.uint8)) for size in sizes]
        kernel.set_args(shape, *buffers)
        cl.enqueue_nd_range_kernel(queue, kernel, (group, 1), (group, 1)).wait()


if __name__ == "__main__":
    try:
        main()
    except cl.Error as error:
        sys.exit(str(error))
