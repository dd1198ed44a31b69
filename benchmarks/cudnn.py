"""The peer: `torch.nn.LSTM` in fp16 on cuDNN, called as a good stateful server would call it.

It gets its own best settings: time-major input, flattened weights, inference mode, input and row numbers in one upload,
buffers allocated once, and one wait a call. The CUDA graph holds the copies too.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from benchmarks.shapes import POOL_ROWS, Layer, Load
from benchmarks.timing import Timing, measure

DEVICE = "cuda"
ALIGNMENT = 256  # Of the input behind the row numbers, so that cuDNN may use its widest loads.


def describe() -> str:
    """Name the peer and its GPU, or raise if it cannot run here."""
    if not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
        raise RuntimeError(f"PyTorch {torch.__version__} finds no CUDA device with cuDNN")
    return f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, {torch.cuda.get_device_name()}"


def time_eager(layer: Layer, load: Load, seconds: float) -> Timing:
    lstm = _lstm(layer)
    with torch.inference_mode():
        server = _Server(lstm, layer, load)
        return measure(lambda: server.call(server.enqueue), seconds)


def time_graph(layer: Layer, load: Load, seconds: float) -> Timing:
    lstm = _lstm(layer)
    with torch.inference_mode():
        server = _Server(lstm, layer, load)
        expected = server.first_output(server.enqueue)
        graph = _capture(server.enqueue)
        # A graph that missed part of the work would be fast and wrong.
        np.testing.assert_allclose(server.first_output(graph.replay), expected, atol=1e-2, equal_nan=False)
        return measure(lambda: server.call(graph.replay), seconds)


@lru_cache(maxsize=1)
def _lstm(layer: Layer) -> torch.nn.LSTM:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    lstm = torch.nn.LSTM(layer.inputs, layer.cells, proj_size=layer.projection, device=DEVICE, dtype=torch.float16)
    lstm.eval().requires_grad_(False)
    lstm.flatten_parameters()
    return lstm


def _capture(enqueue: Callable[[], None]) -> torch.cuda.CUDAGraph:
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
    return graph


class _Server:
    """The state pool and the staging buffers for one shape."""

    def __init__(self, lstm: torch.nn.LSTM, layer: Layer, load: Load) -> None:
        rng = np.random.default_rng(0)
        self.lstm = lstm
        self.stream = torch.cuda.current_stream()
        self.output_states = torch.zeros(1, POOL_ROWS, layer.outputs, dtype=torch.float16, device=DEVICE)
        self.cell_states = torch.zeros(1, POOL_ROWS, layer.cells, dtype=torch.float16, device=DEVICE)

        rows = rng.permutation(POOL_ROWS)[: load.sessions].astype(np.int64)
        inputs = rng.random((load.steps, load.sessions, layer.inputs), dtype=np.float32) * 2 - 1
        padding = np.zeros(-rows.nbytes % ALIGNMENT, np.uint8)
        half_inputs = torch.from_numpy(inputs).half().numpy()
        self.request = np.concatenate([rows.view(np.uint8), padding, half_inputs.ravel().view(np.uint8)])

        self.pinned_request = torch.empty(self.request.size, dtype=torch.uint8, pin_memory=True)
        self.pinned_output = torch.empty(load.steps, load.sessions, layer.outputs, dtype=torch.float16, pin_memory=True)
        self.device_request = torch.empty(self.request.size, dtype=torch.uint8, device=DEVICE)
        self.rows = self.device_request[: rows.nbytes].view(torch.int64)
        self.inputs = self.device_request[rows.nbytes + padding.size :].view(torch.float16).view(inputs.shape)

    def enqueue(self) -> None:
        self.device_request.copy_(self.pinned_request, non_blocking=True)
        state = self.output_states.index_select(1, self.rows), self.cell_states.index_select(1, self.rows)
        output, (output_state, cell_state) = self.lstm(self.inputs, state)
        self.output_states.index_copy_(1, self.rows, output_state)
        self.cell_states.index_copy_(1, self.rows, cell_state)
        self.pinned_output.copy_(output, non_blocking=True)

    def call(self, launch: Callable[[], None]) -> float:
        """Serve the request once, and return the seconds from pinned input to pinned output."""
        self.pinned_request.numpy()[:] = self.request
        start = time.perf_counter()
        launch()
        self.stream.synchronize()
        return time.perf_counter() - start

    def first_output(self, launch: Callable[[], None]) -> np.ndarray:
        """The last step's output from a fresh state."""
        self.output_states.zero_()
        self.cell_states.zero_()
        self.pinned_output.numpy()[-1] = np.nan
        self.call(launch)
        return self.pinned_output[-1].float().numpy()
