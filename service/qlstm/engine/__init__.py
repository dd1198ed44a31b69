"""Models on an OpenCL device. Nothing outside this package uses pyopencl."""

from qlstm.engine.batch import Batch
from qlstm.engine.builder import Builder
from qlstm.engine.calls import Gemm, LstmLayer
from qlstm.engine.device import Device, open_device
from qlstm.engine.discovery import DeviceInfo, list_devices, probe_device
from qlstm.engine.families import FAMILIES
from qlstm.engine.pipeline import Pipeline
from qlstm.engine.pool import FRESH_ROW, StatePool

__all__ = [
    "FAMILIES",
    "FRESH_ROW",
    "Batch",
    "Builder",
    "Device",
    "DeviceInfo",
    "Gemm",
    "LstmLayer",
    "Pipeline",
    "StatePool",
    "list_devices",
    "open_device",
    "probe_device",
]
