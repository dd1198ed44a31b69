"""A peer for sequences: FlashRNN's LSTM in float16, called as `benchmarks.cudnn` calls cuDNN's. It has no projection.

Its CUDA backends are built on first use, which takes minutes for each shape.
"""

from __future__ import annotations

import sys
from functools import partial

import numpy as np
import torch
from flashrnn import FlashRNNConfig, flashrnn

from benchmarks.cuda import capture
from benchmarks.cudnn import Server, network_for
from benchmarks.shapes import Layer, Load
from benchmarks.timing import Timing, measure

# The order of each backend's axes in the input terms, the recurrent weights and the bias: Time, Batch, Head, Gate, the
# cell's Dimension and the Previous step's.
LAYOUTS = {
    "cuda_fused": ("TBHDG", "HDGP", "HDG"),
    "triton_fused": ("TBGHD", "GHDP", "GHD"),
    "cuda": ("TBHGD", "HPGD", "HGD"),
}
_unbuildable: set[str] = set()
State = tuple[torch.Tensor, ...]


def time_best(layer: Layer, load: Load, seconds: float) -> Timing:
    """The quickest backend that runs this shape."""
    timings = {}
    for backend in [each for each in LAYOUTS if each not in _unbuildable]:
        try:
            timings[backend] = time_backend(backend, layer, load, seconds)
        except Exception as error:
            print(f"FlashRNN's {backend} failed on {layer}, {load}: {str(error)[-500:]}", file=sys.stderr)
            if "Error building extension" in str(error):
                _unbuildable.add(backend)
    if not timings:
        raise RuntimeError("no backend of FlashRNN runs this shape")
    return min(timings.values(), key=lambda timing: timing.median_us)


@torch.no_grad()
def time_backend(backend: str, layer: Layer, load: Load, seconds: float) -> Timing:
    network = network_for("lstm", "fp16", layer)
    server, peer = Server(network, layer, load), Server(network, layer, load, _Lstm(network, backend, load.sessions))
    expected = server.first_output(server.enqueue)
    np.testing.assert_allclose(peer.first_output(peer.enqueue), expected, atol=1e-2, equal_nan=False)
    eager = measure(partial(peer.call, peer.enqueue), seconds)
    if backend == "cuda":  # It waits for its own streams, which a graph cannot hold.
        return eager
    replay = capture(peer.enqueue)
    np.testing.assert_allclose(peer.first_output(replay), expected, atol=1e-2, equal_nan=False)
    return min(eager, measure(partial(peer.call, replay), seconds), key=lambda timing: timing.median_us)


class _Lstm:
    """The network's weights, laid out as the backend reads them."""

    def __init__(self, network: torch.nn.RNNBase, backend: str, sessions: int) -> None:
        terms, recurrent, bias = LAYOUTS[backend]
        cells, (input_weights, recurrent_weights, *biases) = network.hidden_size, network.all_weights[0]

        def arranged(values: torch.Tensor, axes: str, wanted: str) -> torch.Tensor:
            return torch.einsum(f"{axes}->{wanted}", values.view(4, 1, cells, *values.shape[1:])).contiguous()

        self._input_weights = arranged(input_weights, "GHDI", f"{terms[2:]}I")
        self._recurrent = arranged(recurrent_weights, "GHDP", recurrent)
        self._bias = arranged(biases[0] + biases[1], "GHD", bias)
        shapes = {"input_shape": terms, "recurrent_shape": recurrent, "bias_shape": bias, "output_shape": "STBHD"}
        batch = -(-sessions // 8) * 8 if backend == "cuda_fused" else 8
        self._config = FlashRNNConfig(
            backend, hidden_dim=cells, num_heads=1, batch_size=batch, dtype="float16", **shapes
        )

    def __call__(self, inputs: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
        weights = self._input_weights
        terms = torch.nn.functional.linear(inputs, weights.flatten(0, 2)).unflatten(2, weights.shape[:3])
        states, last = flashrnn(
            terms, self._recurrent, self._bias, torch.stack(state)[:, :, :, None], config=self._config
        )
        return states[0, :, :, 0], tuple(last[:, :, :, 0])
