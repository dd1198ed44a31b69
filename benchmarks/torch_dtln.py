"""The peer: whole DTLN in PyTorch, PCM to PCM, in a CUDA graph. All of a session's state is one row of a pool."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

from benchmarks.cuda import DEVICE, DTYPES, Staging, capture
from benchmarks.shapes import POOL_ROWS
from qlstm.model import Array, FloatLstm, Layer, LayerNorm, Model, gate_names

BLOCK, HOP, CELLS = 512, 128, 128
_TORCH_GATES = ("input", "forget", "cell", "output")


class TorchDtln:
    """`model` is DTLN in float32. Its LSTMs run `on_cudnn`, or else as PyTorch's own fused cells."""

    @torch.inference_mode()
    def __init__(self, model: Model, precision: str, sessions: int, on_cudnn: bool) -> None:
        self._dtype, self._on_cudnn = DTYPES[precision], on_cudnn
        lstms = [layer for layer in model.layers if isinstance(layer, FloatLstm)]
        self._stacks = [self._stack(lstms[:2]), self._stack(lstms[2:])]
        self._dense = [self._weights_and_bias(layer) for layer in model.layers if layer.kind == "dense"]
        (norm,) = (layer for layer in model.layers if isinstance(layer, LayerNorm))
        self._norm = (norm.input.size,), *self._weights_and_bias(norm), norm.epsilon
        self._sizes = [BLOCK - HOP, BLOCK - HOP, 4 * CELLS, 4 * CELLS]
        self._pool = torch.zeros(POOL_ROWS, sum(self._sizes), dtype=self._dtype, device=DEVICE)
        rows = np.random.default_rng(0).permutation(POOL_ROWS)[:sessions]
        self._staging = Staging(rows, np.zeros((sessions, HOP), np.int16), (sessions, HOP))
        self._replay = capture(self._enqueue)
        self._pool.zero_()

    def step(self, pcm: Array) -> tuple[float, Array]:
        return self._staging.call(self._replay, pcm), self._staging.output

    def _tensor(self, values: Array | None) -> torch.Tensor | None:
        return None if values is None else torch.tensor(values, dtype=self._dtype, device=DEVICE)

    def _weights_and_bias(self, layer: Layer) -> tuple[torch.Tensor | None, ...]:
        return self._tensor(layer.values("weights")), self._tensor(layer.values("bias"))

    def _stack(self, layers: list[FloatLstm]) -> torch.nn.LSTM:
        stack = torch.nn.LSTM(layers[0].input.size, CELLS, len(layers), device=DEVICE, dtype=self._dtype).eval()
        for layer, parameters in zip(layers, stack.all_weights, strict=True):
            for field, parameter in zip(("input_weights", "recurrent_weights", "bias"), parameters, strict=False):
                gates = [layer.tensors[getattr(gate_names(gate), field)].values for gate in _TORCH_GATES]
                parameter.copy_(self._tensor(np.concatenate(gates)))
            parameters[-1].zero_()
        stack.flatten_parameters()
        return stack

    def _recur(self, stack: torch.nn.LSTM, x: torch.Tensor, state: torch.Tensor) -> list[torch.Tensor]:
        """From the state [session, both layers' h and then their c] to its four new vectors."""
        state = state.view(-1, 4, CELLS).transpose(0, 1)
        if self._on_cudnn:
            _, (h, c) = stack(x[None], state.contiguous().split(2))
            return [*h, *c]
        first = torch.lstm_cell(x, (state[0], state[2]), *stack.all_weights[0])
        second = torch.lstm_cell(first[0], (state[1], state[3]), *stack.all_weights[1])
        return [first[0], second[0], first[1], second[1]]

    def _enqueue(self) -> None:
        staging, (to_mask, encoder, to_gains, decoder) = self._staging, self._dense
        staging.upload()
        context, overlap, first, second = self._pool.index_select(0, staging.rows).split(self._sizes, dim=1)
        block = torch.cat([context, staging.inputs * 2.0**-15], dim=1)
        spectrum = torch.fft.rfft(block)
        first = self._recur(self._stacks[0], spectrum.abs().to(self._dtype), first)
        masked = torch.fft.irfft(spectrum * functional.linear(first[1], *to_mask).sigmoid_())
        encoded = functional.linear(masked.to(self._dtype), *encoder)
        second = self._recur(self._stacks[1], functional.layer_norm(encoded, *self._norm), second)
        cleaned = functional.linear(encoded * functional.linear(second[1], *to_gains).sigmoid_(), *decoder)
        cleaned[:, : BLOCK - HOP] += overlap
        state = torch.cat([block[:, HOP:].to(self._dtype), cleaned[:, HOP:], *first, *second], dim=1)
        self._pool.index_copy_(0, staging.rows, state)
        staging.download((cleaned[:, :HOP].float() * 2.0**15).round_().clamp_(-32768, 32767).to(torch.int16))
