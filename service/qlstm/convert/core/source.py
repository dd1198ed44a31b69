"""What a format's parser hands to the importer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import ModelProto, TensorProto

from qlstm.model import Array, Layer, Rnn, Signal

# The operator `Layer` of this domain runs `Source.layers[index]` on the last axis. It carries what ONNX cannot say,
# such as an integer LSTM or a mask. One with state takes [batch, steps, inputs]. So does an `Rnn` that is not
# `carried`, which may also take the h and c to start from, and gives every h and then the last h and c.
DOMAIN = "qlstm"


@dataclass(frozen=True)
class Source:
    proto: ModelProto
    layers: Sequence[Layer] = ()
    codes: Signal | None = None  # the type of the inputs, if they are quantized
    time_axis: int | None = None  # of the first input, if the format has a rule for that
    # State that the format itself declares, as inputs and outputs that the parser made: each input's output
    states: Mapping[str, str] = field(default_factory=dict)
    fresh: Mapping[str, Array] = field(default_factory=dict)  # of those inputs, unless it is zeros
    stateful: bool = False  # Its makers meant its cells to carry on from call to call.
    answers: Collection[str] = ()  # outputs that are served even if they only show a last state
    # From this length up, a file that answers once gets its own window. None: the length may be only an example's.
    least_window: int | None = None
    quantized: bool = False  # Its float weights stand for int8 codes.

    @property
    def in_half(self) -> bool:
        return any(tensor.data_type == TensorProto.FLOAT16 for tensor in self.proto.graph.initializer)


def run_layer(
    layer: Layer, inputs: list[Array], apply: Callable[[Layer, Array], Array], recur: Callable[..., tuple[Array, Array]]
) -> list[Array]:
    """The outputs of a `Layer` node, as labels or as values."""
    x, *start = inputs
    if not isinstance(layer, Rnn) or layer.carried:
        return [apply(layer, x)]
    state = np.concatenate(start, axis=1) if start else np.zeros((len(x), layer.state_size), x.dtype)
    h, last = recur(layer, x, state)
    return [h, *np.split(last, layer.state_size // layer.cells, axis=1)]
