"""What the PyTorch peers share: their settings, and calls from pinned memory to pinned memory in a CUDA graph."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
import torch

from qlstm.model import Array

DEVICE = "cuda"
DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
_ALIGNMENT = 256  # Of the input behind the row numbers, so that cuDNN may use its widest loads.


def describe() -> str:
    """Name the peer and its GPU, or raise if it cannot run here."""
    if not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
        raise RuntimeError(f"PyTorch {torch.__version__} finds no CUDA device with cuDNN")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # That keeps 11 of float32's 24 bits.
    return f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, {torch.cuda.get_device_name()}"


def capture(enqueue: Callable[[], None]) -> Callable[[], None]:
    """Gives the call that replays it. Capturing runs it a few times."""
    # Libraries set up handles and workspaces on a stream's first use, which must not happen during the capture.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            enqueue()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        enqueue()
    graph.captured = enqueue  # A graph keeps only addresses, so this keeps the tensors at them alive.
    replay: Callable[[], None] = graph.replay
    return replay


class Staging:
    """The buffers of one shape, allocated once. Row numbers and input, which has the output's type, share an upload."""

    def __init__(self, rows: Array, inputs: Array, output_shape: tuple[int, ...]) -> None:
        self._stream, dtype = torch.cuda.current_stream(), torch.from_numpy(inputs).dtype
        self._row_numbers = rows.astype(np.int64)
        start = -(-self._row_numbers.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._pinned_request = torch.empty(start + inputs.nbytes, dtype=torch.uint8, pin_memory=True)
        self._pinned_output = torch.empty(output_shape, dtype=dtype, pin_memory=True)
        self._request = torch.empty_like(self._pinned_request, device=DEVICE, pin_memory=False)
        self.rows = self._request[: self._row_numbers.nbytes].view(torch.int64)
        self.inputs = self._request[start:].view(dtype).view(inputs.shape)
        pinned = self._pinned_request.numpy()
        self._host_rows = pinned[: self._row_numbers.nbytes].view(np.int64)
        self._host_inputs = pinned[start:].view(inputs.dtype).reshape(inputs.shape)
        self.output: Array = self._pinned_output.numpy()
        self._fill(inputs)

    def _fill(self, inputs: Array) -> None:
        self._host_rows[:], self._host_inputs[:] = self._row_numbers, inputs

    def upload(self) -> None:
        self._request.copy_(self._pinned_request, non_blocking=True)

    def download(self, output: torch.Tensor) -> None:
        self._pinned_output.copy_(output, non_blocking=True)

    def call(self, launch: Callable[[], None], inputs: Array) -> float:
        """Serve a request, and return the seconds from pinned input to pinned output."""
        self._fill(inputs)
        start = time.perf_counter()
        launch()
        self._stream.synchronize()
        return time.perf_counter() - start
