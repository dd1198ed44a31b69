"""kernels/integer_softmax.cl on the host."""

from qlstm.engine.device import Device
from qlstm.engine.operation import Launch, Variant, item_group_size, item_groups
from qlstm.engine.source import C_TYPES, Defines
from qlstm.model import IntegerSoftmax
from qlstm.model.integer_layers import SOFTMAX_BITS


class IntegerSoftmaxOperation:
    def __init__(self, device: Device, layer: IntegerSoftmax) -> None:
        self._device, self._size = device, layer.input.size
        lowest, highest = layer.output.code_range
        defines: Defines = {
            "GROUP_SIZE": item_group_size(device, self._size),
            "SIZE": self._size,
            "INPUT_TYPE": C_TYPES[layer.input.dtype],
            "OUTPUT_TYPE": C_TYPES[layer.output.dtype],
            "REDUCED": "long",
            "FRACTION_BITS": SOFTMAX_BITS,
            "MULTIPLIER": layer.multiplier,
            "ZERO_POINT": layer.output.zero_point,
            "LOWEST": lowest,
            "HIGHEST": highest,
        }
        files = ["tile", "integer_math", "reduce", "integer_softmax"]
        self.variants = [Variant(device, files, defines, [device.constant(layer.table)])]
        self.bytes_per_step = layer.output.nbytes

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        return [Launch(self.variants[0], item_groups(self._device, sessions * steps, self._size), input_reads=2)]
