"""Host memory that a device reaches quickly: by fast copies, or from its kernels with no copy at all."""

import ctypes
from typing import NamedTuple, cast

import numpy as np
import pyopencl as cl

from qlstm.errors import DeviceError
from qlstm.model import Array

_LOCATION_HOST_NV = 1


class HostMemory(NamedTuple):
    buffer: cl.Buffer
    bytes: Array  # It stays mapped for as long as it lives.


def allocate(queue: cl.CommandQueue, size: int) -> HostMemory:
    if "cl_nv_create_buffer" in queue.device.extensions:
        buffer = _nvidia_host_buffer(queue, size)
    else:
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
    return HostMemory(buffer, mapped(queue, buffer))


def mapped(queue: cl.CommandQueue, buffer: cl.Buffer) -> Array:
    access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
    return np.asarray(cl.enqueue_map_buffer(queue, buffer, access, 0, (buffer.size,), np.dtype(np.uint8))[0])


def kernels_can_use(queue: cl.CommandQueue, probe: cl.Program) -> bool:
    """OpenCL leaves a kernel's use of mapped memory undefined, so this tests it on memory that is not mirrored."""
    if queue.device.type != cl.device_type.CPU and "cl_nv_create_buffer" not in queue.device.extensions:
        return False
    memory, kernel = allocate(queue, 4096), cl.Kernel(probe, "probe")
    number = memory.bytes.view(np.int32)
    for start in (1, 1000):
        number[0] = start
        kernel(queue, (1,), (1,), memory.buffer).wait()
        if number[0] != start + 42:
            return False
    return True


def _nvidia_host_buffer(queue: cl.CommandQueue, size: int) -> cl.Buffer:
    """NVIDIA keeps an ordinary buffer on the device. pyopencl has no binding for the extension that says otherwise."""
    pointer, flags = ctypes.c_void_p, ctypes.c_uint64
    # Looking in pyopencl's own library finds the OpenCL loader that it was linked with.
    find = ctypes.CDLL(cl._cl.__file__).clGetExtensionFunctionAddressForPlatform
    find.restype, find.argtypes = pointer, [pointer, ctypes.c_char_p]
    signature = ctypes.CFUNCTYPE(pointer, pointer, flags, flags, ctypes.c_size_t, pointer, pointer)
    create = signature(find(queue.device.platform.int_ptr, b"clCreateBufferNV"))
    handle = create(queue.context.int_ptr, cl.mem_flags.READ_WRITE, _LOCATION_HOST_NV, size, None, None)
    if not handle:
        raise DeviceError(f"the driver could not pin {size} bytes of host memory")
    return cast(cl.Buffer, cl.Buffer.from_int_ptr(handle, retain=False))
