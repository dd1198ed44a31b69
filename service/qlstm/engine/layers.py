"""Which operation runs each kind of layer."""

from functools import singledispatch

from qlstm.engine.device import Device
from qlstm.engine.gemm import integer_gemm
from qlstm.engine.integer_lstm import integer_arithmetic
from qlstm.engine.lstm import LstmOperation
from qlstm.engine.operation import ItemOperation, Operation, StatePlace
from qlstm.engine.source import C_TYPES, Defines
from qlstm.errors import InvalidModel
from qlstm.model import IntegerActivation, IntegerDense, IntegerLstm, IntegerSoftmax, Layer
from qlstm.model.integer_layers import SOFTMAX_BITS


@singledispatch
def configure(layer: Layer, device: Device, place: StatePlace) -> Operation:
    raise InvalidModel(f"there is no kernel for a layer of class {type(layer).__name__}")


@configure.register
def _(layer: IntegerLstm, device: Device, place: StatePlace) -> Operation:
    return LstmOperation(device, layer, place, integer_arithmetic(device, layer))


@configure.register
def _(layer: IntegerDense, device: Device, place: StatePlace) -> Operation:
    return integer_gemm(device, layer.gemm)


@configure.register
def _(layer: IntegerActivation, device: Device, place: StatePlace) -> Operation:
    size, table = layer.input.size, device.constant(layer.table)
    return ItemOperation(
        device, ["integer_activation"], {"SIZE": size}, [table], items_per_step=size, bytes_per_step=size
    )


@configure.register
def _(layer: IntegerSoftmax, device: Device, place: StatePlace) -> Operation:
    lowest, highest = layer.output.code_range
    defines: Defines = {
        "SIZE": layer.input.size,
        "INPUT_TYPE": C_TYPES[layer.input.dtype],
        "OUTPUT_TYPE": C_TYPES[layer.output.dtype],
        "FRACTION_BITS": SOFTMAX_BITS,
        "MULTIPLIER": layer.multiplier,
        "ZERO_POINT": layer.output.zero_point,
        "LOWEST": lowest,
        "HIGHEST": highest,
    }
    files, table = ["tile", "integer_math", "integer_softmax"], device.constant(layer.table)
    return ItemOperation(device, files, defines, [table], items_per_step=1, bytes_per_step=layer.output.nbytes)
