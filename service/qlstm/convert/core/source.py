"""What a format's parser hands to the importer, and what a user can say about a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from numpy.typing import ArrayLike
from onnx import ModelProto

from qlstm.model import Layer, Signal

# The operator `Layer` of this domain runs `Source.layers[index]` on the last axis. One with state takes [batch, steps,
# inputs]. It carries what ONNX cannot say, such as an integer LSTM.
DOMAIN = "qlstm"


@dataclass(frozen=True)
class Source:
    proto: ModelProto
    layers: Sequence[Layer] = ()
    codes: Signal | None = None  # the type of the inputs, if they are quantized
    time_axis: int | None = None  # of the first input, if the format has a rule for that


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `qlstm convert` that say how to read the file."""

    constants: Mapping[str, ArrayLike] = field(default_factory=dict)  # --set
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # --shape
    states: Mapping[str, str] = field(default_factory=dict)  # --state INPUT=OUTPUT
    other_inputs_are_ports: bool = False  # --state none
    hop: int | None = None
