"""Which operation runs each kind of layer."""

from functools import singledispatch

from qlstm import model
from qlstm.engine.device import Device
from qlstm.engine.float_products import activation_constant, convolution, float_arithmetic, float_dense, row_scales
from qlstm.engine.gemm import integer_gemm
from qlstm.engine.integer_lstm import integer_arithmetic
from qlstm.engine.lstm import LstmOperation
from qlstm.engine.operation import Operation, StatePlace, StepOperation
from qlstm.engine.source import Defines
from qlstm.errors import InvalidModel
from qlstm.model.integer_layers import SOFTMAX_BITS
from qlstm.model.moving_layers import Rearrangement


@singledispatch
def configure(layer: model.Layer, device: Device, place: StatePlace) -> Operation:
    raise InvalidModel(f"there is no kernel for a layer of class {type(layer).__name__}")


def pcm_to_real(signal: model.Signal, device: Device) -> Operation:
    """Turns int16 PCM into an audio model's input, so that half as many bytes cross the bus."""
    same_size = model.FloatActivation(input=signal, output=signal, function="identity")
    return StepOperation(device, same_size, ["dequantize"], {"INPUT_TYPE": "short", "SCALE": 2.0**-15, "ZERO_POINT": 0})


def _code_defines(signal: model.Signal) -> Defines:
    lowest, highest = signal.code_range
    return {"SCALE": float(signal.step), "ZERO_POINT": signal.zero_point, "LOWEST": lowest, "HIGHEST": highest}


@configure.register
def _(layer: model.IntegerLstm, device: Device, place: StatePlace) -> Operation:
    return LstmOperation(device, layer, place, integer_arithmetic(device, layer))


@configure.register
def _(layer: model.IntegerDense, device: Device, place: StatePlace) -> Operation:
    return integer_gemm(device, layer.gemm)


@configure.register
def _(layer: model.IntegerActivation, device: Device, place: StatePlace) -> Operation:
    return StepOperation(device, layer, ["integer_activation"], {}, [layer.table])


@configure.register
def _(layer: model.IntegerSoftmax, device: Device, place: StatePlace) -> Operation:
    defines: Defines = {"REDUCED": "long", "FRACTION_BITS": SOFTMAX_BITS, "MULTIPLIER": layer.multiplier}
    files = ["integer_math", "reduce", "integer_softmax"]
    return StepOperation(device, layer, files, {**defines, **_code_defines(layer.output)}, [layer.table])


@configure.register
def _(layer: model.FloatLstm, device: Device, place: StatePlace) -> Operation:
    return LstmOperation(device, layer, place, float_arithmetic(device, layer, place))


@configure.register
def _(layer: model.FloatDense, device: Device, place: StatePlace) -> Operation:
    return float_dense(device, layer)


@configure.register
def _(layer: model.Conv1d, device: Device, place: StatePlace) -> Operation:
    return convolution(device, layer)


@configure.register
def _(layer: model.FloatActivation, device: Device, place: StatePlace) -> Operation:
    defines = {"ACTIVATION": activation_constant(layer.function)}
    return StepOperation(device, layer, ["float_math", "float_activation"], defines)


@configure.register
def _(layer: model.FloatSoftmax, device: Device, place: StatePlace) -> Operation:
    defines: Defines = {"REDUCED": "float", "BETA": layer.beta, "LOGARITHM": layer.log}
    return StepOperation(device, layer, ["reduce", "float_softmax"], defines)


@configure.register
def _(layer: model.LayerNorm, device: Device, place: StatePlace) -> Operation:
    constants = [layer.tensors[name].values for name in ("weights", "bias")]
    defines: Defines = {"REDUCED": "float", "EPSILON": layer.epsilon}
    return StepOperation(device, layer, ["reduce", "layer_norm"], defines, constants)


@configure.register
def _(layer: model.Scale, device: Device, place: StatePlace) -> Operation:
    return StepOperation(device, layer, ["scale"], {}, [layer.tensors["weights"].values])


@configure.register
def _(layer: model.Magnitude, device: Device, place: StatePlace) -> Operation:
    return StepOperation(device, layer, ["magnitude"], {"CHANNELS": layer.channels, "EPSILON": layer.epsilon})


@configure.register
def _(layer: model.Embedding, device: Device, place: StatePlace) -> Operation:
    table = layer.tensors["weights"]
    defines = {"VOCABULARY": layer.vocabulary, "WIDTH": table.values.shape[1], "WEIGHT_BITS": 8 * table.values.itemsize}
    return StepOperation(device, layer, ["float_math", "embedding"], defines, [table.values, row_scales(table)])


@configure.register
def _(layer: Rearrangement, device: Device, place: StatePlace) -> Operation:
    return StepOperation(device, layer, ["rearrange"], {"ZERO": layer.input.zero_point}, [layer.indices])


@configure.register
def _(layer: model.Context, device: Device, place: StatePlace) -> Operation:
    defines = {"ROW_BYTES": place.row_bytes, "STATE_OFFSET": place.offsets["context"]}
    return StepOperation(device, layer, ["context"], defines)


@configure.register
def _(layer: model.Quantize, device: Device, place: StatePlace) -> Operation:
    return StepOperation(device, layer, ["quantize"], _code_defines(layer.output))


@configure.register
def _(layer: model.Dequantize, device: Device, place: StatePlace) -> Operation:
    return StepOperation(device, layer, ["dequantize"], _code_defines(layer.input))
