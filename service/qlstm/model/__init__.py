"""Layers, their validation, and the bundle file. Nothing here touches a device."""

from qlstm.model.bundle import Bundle, bundle_bytes, parse_bundle, read_bundle, write_bundle
from qlstm.model.float_layers import (
    Conv1d,
    Embedding,
    FloatActivation,
    FloatDense,
    FloatSoftmax,
    LayerNorm,
    Magnitude,
    Scale,
)
from qlstm.model.float_lstm import FloatLstm
from qlstm.model.gemm import FixedPointStage, FloatStage, GemmSpec, IntegerStage, OutputStage
from qlstm.model.graph import Graph, Value
from qlstm.model.graph_layers import Conv2d, Fourier, Map, OverlapAdd, Reduce, State
from qlstm.model.integer_layers import IntegerActivation, IntegerDense, IntegerSoftmax
from qlstm.model.integer_lstm import IntegerLstm
from qlstm.model.layer import Layer
from qlstm.model.lstm import GATES, Lstm, gate_names
from qlstm.model.model import Model
from qlstm.model.moving_layers import Context, Dequantize, Pad, Quantize, Transpose
from qlstm.model.operators import OPERATORS
from qlstm.model.rnn import Rnn
from qlstm.model.signal import Array, Signal, Tensor
from qlstm.model.wiring import Port

__all__ = [
    "GATES",
    "OPERATORS",
    "Array",
    "Bundle",
    "Context",
    "Conv1d",
    "Conv2d",
    "Dequantize",
    "Embedding",
    "FixedPointStage",
    "FloatActivation",
    "FloatDense",
    "FloatLstm",
    "FloatSoftmax",
    "FloatStage",
    "Fourier",
    "GemmSpec",
    "Graph",
    "IntegerActivation",
    "IntegerDense",
    "IntegerLstm",
    "IntegerSoftmax",
    "IntegerStage",
    "Layer",
    "LayerNorm",
    "Lstm",
    "Magnitude",
    "Map",
    "Model",
    "OutputStage",
    "OverlapAdd",
    "Pad",
    "Port",
    "Quantize",
    "Reduce",
    "Rnn",
    "Scale",
    "Signal",
    "State",
    "Tensor",
    "Transpose",
    "Value",
    "bundle_bytes",
    "gate_names",
    "parse_bundle",
    "read_bundle",
    "write_bundle",
]
