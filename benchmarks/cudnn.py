"""The peer: `torch.nn.LSTM` or `GRU` on cuDNN, called as a good stateful server would call it.

It gets its own best settings: time-major input, flattened weights, inference mode, input and row numbers in one upload,
buffers allocated once, and one wait a call. The CUDA graph holds the copies too.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from benchmarks.cuda import DEVICE, DTYPES, Staging, capture
from benchmarks.shapes import POOL_ROWS, Layer, Load
from benchmarks.timing import Timing, measure
from qlstm.model import Array


def time_eager(layer: Layer, load: Load, seconds: float) -> Timing:
    network = network_for("lstm", "fp16", layer)
    with torch.inference_mode():
        server = Server(network, layer, load)
        return measure(lambda: server.call(server.enqueue), seconds)


def time_graph(cell: str, precision: str, layer: Layer, load: Load, seconds: float) -> Timing:
    network = network_for(cell, precision, layer)
    with torch.inference_mode():
        server = Server(network, layer, load)
        expected = server.first_output(server.enqueue)
        replay = capture(server.enqueue)
        # A graph that missed part of the work would be fast and wrong.
        np.testing.assert_allclose(server.first_output(replay), expected, atol=1e-2, equal_nan=False)
        return measure(lambda: server.call(replay), seconds)


@lru_cache(maxsize=3)
def network_for(cell: str, precision: str, layer: Layer) -> torch.nn.RNNBase:
    torch.manual_seed(0)
    options = {"device": DEVICE, "dtype": DTYPES[precision]}
    if cell == "gru":
        network = torch.nn.GRU(layer.inputs, layer.cells, **options)
    else:
        network = torch.nn.LSTM(layer.inputs, layer.cells, proj_size=layer.projection, **options)
    network.eval().requires_grad_(False)
    network.flatten_parameters()
    return network


class Server:
    """The state pool and the staging buffers for one shape. `stand_in` is called in the network's place."""

    def __init__(
        self, network: torch.nn.RNNBase, layer: Layer, load: Load, stand_in: Callable[..., Any] | None = None
    ) -> None:
        rng, dtype = np.random.default_rng(0), network.weight_ih_l0.dtype
        sizes = [layer.outputs, layer.cells] if isinstance(network, torch.nn.LSTM) else [layer.cells]
        self._network = stand_in or network
        self._pools = [torch.zeros(1, POOL_ROWS, size, dtype=dtype, device=DEVICE) for size in sizes]
        inputs = rng.random((load.steps, load.sessions, layer.inputs), dtype=np.float32) * 2 - 1
        self._inputs = torch.from_numpy(inputs).to(dtype).numpy()
        rows = rng.permutation(POOL_ROWS)[: load.sessions]
        self._staging = Staging(rows, self._inputs, (load.steps, load.sessions, layer.outputs))

    def enqueue(self) -> None:
        staging, is_gru = self._staging, len(self._pools) == 1
        staging.upload()
        state = tuple(pool.index_select(1, staging.rows) for pool in self._pools)
        output, state = self._network(staging.inputs, state[0] if is_gru else state)
        for pool, vector in zip(self._pools, [state] if is_gru else state, strict=True):
            pool.index_copy_(1, staging.rows, vector)
        staging.download(output)

    def call(self, launch: Callable[[], None]) -> float:
        return self._staging.call(launch, self._inputs)

    def first_output(self, launch: Callable[[], None]) -> Array:
        """The last step's output from a fresh state."""
        for pool in self._pools:
            pool.zero_()
        self._staging.output[-1] = np.nan
        self.call(launch)
        return self._staging.output[-1].astype(np.float32)
