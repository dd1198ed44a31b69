"""How much local memory a kernel may declare, which on NVIDIA's GPUs is not what they report."""

import logging
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from qlstm.engine.discovery import DeviceInfo
from qlstm.engine.source import kernel_text

log = logging.getLogger(__name__)

NVIDIA = "NVIDIA CUDA"
# All report 48 KB. With a recent driver, an H100 runs a static array of the first size. An A100 has room for the
# second, and an L4 for the third.
LARGE_BYTES = 224 << 10, 160 << 10, 98 << 10
# NVIDIA's compiler takes a few bytes for itself, and our arrays are aligned to this.
_NVIDIA_RESERVE = 64
_PROBE_GROUP = 32


def reported_bytes(info: DeviceInfo) -> int:
    return int(info.handle.local_mem_size) - _NVIDIA_RESERVE * (info.platform == NVIDIA)


def probed_bytes(info: DeviceInfo, sizes: Sequence[int]) -> int:
    """The first of the sizes with which a kernel works, or else what the device reports."""
    for size in sizes:
        if (problem := _try_local_array(info.handle, size)) is None:
            return size
    log.info(
        "%s does not run kernels with %d KB of local memory, so large models will be slower; a newer driver may (%s)",
        *(info.name, size >> 10, problem),
    )
    return reported_bytes(info)


def _try_local_array(handle: cl.Device, size: int) -> str | None:
    sums = np.zeros(_PROBE_GROUP, np.uint32)
    try:
        context = cl.Context([handle])  # The probe has its own context, since a failed launch can spoil one for good.
        queue = cl.CommandQueue(context)
        program = cl.Program(context, f"#define LOCAL_BYTES {size}\n{kernel_text('probe_local')}").build()
        buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, sums.nbytes)
        cl.Kernel(program, "probe_local")(queue, sums.shape, sums.shape, buffer)
        cl.enqueue_copy(queue, sums, buffer)
    except cl.Error as error:
        return " ".join(str(error).split())
    return None if sums.sum(dtype=np.uint64) == np.arange(size // 4).sum() else "a test kernel gave a wrong answer"
