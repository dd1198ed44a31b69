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
from qlstm.model.integer_layers import IntegerActivation, IntegerDense, IntegerSoftmax
from qlstm.model.integer_lstm import IntegerLstm
from qlstm.model.layer import Layer
from qlstm.model.lstm import GATES, Lstm, gate_names
from qlstm.model.model import Model
from qlstm.model.moving_layers import Context, Dequantize, Pad, Quantize, Transpose
from qlstm.model.signal import Array, Signal, Tensor

__all__ = [
    "GATES",
    "Array",
    "Bundle",
    "Context",
    "Conv1d",
    "Dequantize",
    "Embedding",
    "FixedPointStage",
    "FloatActivation",
    "FloatDense",
    "FloatLstm",
    "FloatSoftmax",
    "FloatStage",
    "GemmSpec",
    "IntegerActivation",
    "IntegerDense",
    "IntegerLstm",
    "IntegerSoftmax",
    "IntegerStage",
    "Layer",
    "LayerNorm",
    "Lstm",
    "Magnitude",
    "Model",
    "OutputStage",
    "Pad",
    "Quantize",
    "Scale",
    "Signal",
    "Tensor",
    "Transpose",
    "bundle_bytes",
    "gate_names",
    "parse_bundle",
    "read_bundle",
    "write_bundle",
]
