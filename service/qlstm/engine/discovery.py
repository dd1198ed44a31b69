"""Finding the OpenCL devices, and saying what to do where none works."""

import ctypes
import os
import shutil
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pyopencl as cl

from qlstm.engine.source import kernel_text
from qlstm.errors import DeviceError

# PoCL links its kernels with the `ld` of binutils.
_INSTALL_POCL = {
    "apt-get": "apt-get install pocl-opencl-icd binutils",
    "dnf": "dnf install pocl binutils",
    "pacman": "pacman -S pocl binutils",
    "zypper": "zypper install pocl binutils",
}
_POCL = "Portable Computing Language"
_KINDS = ("gpu", "cpu", "other")


@dataclass(frozen=True)
class DeviceInfo:
    index: int
    name: str
    platform: str
    kind: str
    memory_bytes: int
    compute_units: int
    handle: cl.Device = field(repr=False, compare=False)
    # PoCL may also offer the same processor through a driver that runs kernels on the calling thread.
    inline_handle: cl.Device | None = field(default=None, repr=False, compare=False)

    def handle_for(self, inline: bool) -> cl.Device:
        return self.inline_handle if inline and self.inline_handle else self.handle

    def new_context(self) -> cl.Context:
        return cl.Context([self.handle, *filter(None, [self.inline_handle])])


def list_devices() -> list[DeviceInfo]:
    """Every device, GPUs first. A platform that the loader lists twice appears once."""
    found: dict[int, cl.Device] = {}
    for platform in _platforms():
        try:
            found.update({device.int_ptr: device for device in platform.get_devices()})
        except cl.Error:
            continue  # This driver is installed without its hardware.
    inline = {device.platform.int_ptr: device for device in found.values() if _runs_inline(device)}
    devices = [device for device in found.values() if not _runs_inline(device)] or list(inline.values())
    devices.sort(key=lambda device: _KINDS.index(_kind(device)))
    return [_describe(index, device, inline.get(device.platform.int_ptr)) for index, device in enumerate(devices)]


def _describe(index: int, device: cl.Device, inline: cl.Device | None) -> DeviceInfo:
    names, kind = (device.name.strip(), device.platform.name.strip()), _kind(device)
    twin = inline if kind == "cpu" and inline != device else None
    return DeviceInfo(index, *names, kind, device.global_mem_size, device.max_compute_units, device, twin)


def _runs_inline(device: cl.Device) -> bool:
    return device.platform.name == _POCL and device.name.startswith(("basic", "cpu-minimal"))


def _platforms() -> list[cl.Platform]:
    # PoCL lists its one-thread driver, "basic", only when asked. Asking hides every driver that is not named, and
    # naming "cuda" aborts the process where there is no GPU.
    if not _has_cuda():
        os.environ.setdefault("POCL_DEVICES", "pthread basic")
    # Linux tends to wake all of PoCL's threads on one core. PoCL pins thread n to core n, so every core must be ours.
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == os.cpu_count():
        os.environ.setdefault("POCL_AFFINITY", "1")
    try:
        return list(cl.get_platforms())
    except cl.Error:
        return []


def _has_cuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _kind(device: cl.Device) -> str:
    return "gpu" if device.type & cl.device_type.GPU else "cpu" if device.type & cl.device_type.CPU else "other"


@cache
def probe_device(info: DeviceInfo) -> str | None:
    """Why the device cannot run a kernel, or None if it can."""
    # PoCL aborts the whole process when it cannot start its linker.
    if info.platform == _POCL and info.kind == "cpu" and shutil.which("ld") is None:
        return "PoCL needs the linker `ld`, which is not on PATH"
    answer = np.zeros(1, np.int32)
    try:
        context = cl.Context([info.handle])
        queue = cl.CommandQueue(context)
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=answer)
        cl.Kernel(cl.Program(context, kernel_text("probe")).build(), "probe")(queue, (1,), (1,), buffer)
        cl.enqueue_copy(queue, answer, buffer)
    except cl.Error as error:
        if "unknown target CPU" in str(error):
            return "this PoCL is older than the processor"
        return " ".join(str(error).split())
    return None if answer[0] == 42 else "a test kernel gave a wrong answer"


def choose_device(choice: str | None) -> DeviceInfo:
    """The first working device that `choice` allows: "gpu", "cpu", an index, or part of a name."""
    devices = list_devices()
    if not devices:
        raise DeviceError(f"found no OpenCL device. {_install_advice()}", code="no_device")
    candidates = [info for info in devices if _matches(info, (choice or "").strip().lower())]
    if not candidates:
        names = "; ".join(f"{info.index}: {info.name} ({info.kind})" for info in devices)
        raise DeviceError(f"no OpenCL device matches {choice!r}; expected one of {names}", code="no_device")
    for info in candidates:
        if probe_device(info) is None:
            return info
    reasons = "; ".join(f"{info.name}: {probe_device(info)}" for info in candidates)
    raise DeviceError(f"no OpenCL device can run kernels. {reasons}. {_install_advice()}", code="no_device")


def _install_advice() -> str:
    """Gives the one command that brings a working driver, where the system's package manager is known."""
    commands = [command for manager, command in _INSTALL_POCL.items() if shutil.which(manager)]
    advice = "Install your GPU's OpenCL driver, or PoCL to run on the CPU"
    advice += f": `sudo {commands[0]}`" if commands else ""
    if _has_cuda():
        advice += ". NVIDIA's driver needs /etc/OpenCL/vendors/nvidia.icd to hold the line libnvidia-opencl.so.1"
    return advice


def _matches(info: DeviceInfo, choice: str) -> bool:
    if choice in _KINDS:
        return info.kind == choice
    if choice.isdecimal():
        return info.index == int(choice)
    return choice in ("", "auto") or choice in f"{info.name} {info.platform}".lower()
