"""Writes .tflite files with LiteRT's own schema classes, and runs them in LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from qlstm.model import GATES

# The inputs of both LSTM operators in order, after the data. Written out, so as not to share a mistake with the reader.
LSTM_INPUTS = """
    input_to_input_weights input_to_forget_weights input_to_cell_weights input_to_output_weights
    recurrent_to_input_weights recurrent_to_forget_weights recurrent_to_cell_weights recurrent_to_output_weights
    cell_to_input_weights cell_to_forget_weights cell_to_output_weights
    input_gate_bias forget_gate_bias cell_bias output_gate_bias
    projection_weights projection_bias output_state cell_state
    input_layer_norm_weights forget_layer_norm_weights cell_layer_norm_weights output_layer_norm_weights
"""
LAYOUTS = ("single_step", "time_major", "batch_major")


def input_shape(layout, batch, steps, size):
    return {"single_step": [batch, size], "time_major": [steps, batch, size], "batch_major": [batch, steps, size]}[
        layout
    ]


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class TfliteFile:
    """A chain of operators. Each method adds one that reads `end`, the output of the one before."""

    def __init__(self, shape, signal):
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])
        self.end = self.signal(shape, signal)
        self.graph.inputs = [self.end]

    @property
    def shape(self):
        return list(self.graph.tensors[self.end].shape)

    def tensor(self, name, shape, dtype, scale=None, zero_point=0, variable=False):
        tensor = schema.TensorT(name=name, shape=list(shape), type=getattr(schema.TensorType, dtype.upper()))
        tensor.isVariable = variable
        if scale is not None:
            scales = np.atleast_1d(np.float32(scale))
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[zero_point] * len(scales))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def signal(self, shape, signal, name=None, variable=False):
        name = name or f"signal{len(self.graph.tensors)}"
        return self.tensor(name, shape, signal.dtype, signal.scale, signal.zero_point, variable)

    def constant(self, name, values, scale=None):
        index = self.tensor(name, values.shape, values.dtype.name, scale)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return index

    def weights(self, name, tensor, hybrid=True):
        """A layer's tensor. float16, and int8 unless `hybrid`, reach the operator through DEQUANTIZE."""
        stored = self.constant(name, tensor.values, tensor.scale)
        if tensor.values.dtype == np.float32 or (hybrid and tensor.values.dtype == np.int8):
            return stored
        return self.dequantized(stored, self.tensor(f"real_{name}", tensor.values.shape, "float32"))

    def dequantized(self, stored, real):
        end, self.end = self.end, stored
        self.operator("DEQUANTIZE", real)
        self.end = end
        return real

    def named(self, name):
        return next(tensor for tensor in self.graph.tensors if tensor.name == name)

    def operator(self, name, output, inputs=(), options=None, intermediates=None):
        code = getattr(schema.BuiltinOperator, name)
        operator = schema.OperatorT(
            opcodeIndex=len(self.model.operatorCodes), inputs=[self.end, *inputs], outputs=[output]
        )
        operator.intermediates = intermediates
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code))
        self.graph.operators.append(operator)
        self.end = output
        self.graph.outputs = [output]
        return self

    def elementwise(self, name, output, options=None):
        return self.operator(name, self.signal(self.shape, output), options=options)

    def _same_codes(self, shape):
        source = self.graph.tensors[self.end]
        index = self.tensor(f"signal{len(self.graph.tensors)}", shape, "int8")
        self.graph.tensors[index].type, self.graph.tensors[index].quantization = source.type, source.quantization
        return index

    def reshape(self, shape):
        return self.operator("RESHAPE", self._same_codes(shape), [self.constant("shape", np.int32(shape))])

    def transpose(self, order):
        output = self._same_codes([self.shape[axis] for axis in order])
        return self.operator("TRANSPOSE", output, [self.constant("order", np.int32(order))])

    def pick(self, axis, index):
        """Keeps one index of one axis, which goes away."""
        rank = len(self.shape)
        begin = np.int32(index * (np.arange(rank) == axis))
        bounds = [self.constant("bounds", values) for values in (begin, begin + 1, np.ones(rank, np.int32))]
        others = 2**rank - 1 - 2**axis
        options = schema.StridedSliceOptionsT(beginMask=others, endMask=others, shrinkAxisMask=2**axis)
        return self.operator("STRIDED_SLICE", self._same_codes(np.delete(self.shape, axis)), bounds, options)

    def dense(self, layer, hybrid=True):
        weights = layer.tensors["weights"]
        inputs = [self.weights("weights", weights, hybrid), -1]
        if "bias" in layer.tensors and not layer.input.quantized:
            inputs[1] = self.weights("bias", layer.tensors["bias"])
        elif "bias" in layer.tensors:
            inputs[1] = self.constant("bias", layer.tensors["bias"].values, weights.scales * layer.input.step)
        options = schema.FullyConnectedOptionsT(
            fusedActivationFunction=getattr(schema.ActivationFunctionType, layer.activation.upper()), keepNumDims=True
        )
        output = self.signal([*self.shape[:-1], layer.output.size], layer.output)
        return self.operator("FULLY_CONNECTED", output, inputs, options)

    def lstm(self, layer, layout="batch_major"):
        batch = self.shape[1 if layout == "time_major" else 0]
        if layer.input.quantized:
            indices = {name: self.constant(name, tensor.values, tensor.scale) for name, tensor in layer.tensors.items()}
            cell_type, activation = ("int16", layer.cell_scale), "tanh"
            intermediates = [
                self.tensor(gate, [0], "int16", getattr(layer, f"{gate}_intermediate_scale") or 1.0) for gate in GATES
            ]
            zero_point = -layer.hidden_zero_point if layer.projection else layer.hidden_zero_point
            intermediates.append(self.tensor("hidden", [0], "int8", layer.hidden_state_scale, zero_point))
        else:
            indices = {name: self.weights(name, tensor) for name, tensor in layer.tensors.items()}
            cell_type, activation, intermediates = ("float32",), layer.activation, None
        indices["output_state"] = self.signal([batch, layer.output.size], layer.output, "output_state", variable=True)
        indices["cell_state"] = self.tensor("cell_state", [batch, layer.cells], *cell_type, variable=True)
        if layer.precision == "fp16":  # as TensorFlow's converter writes it
            for state, size in (("output_state", layer.output.size), ("cell_state", layer.cells)):
                self.dequantized(self.constant("zeros", np.zeros((batch, size), np.float16)), indices[state])

        shared = {
            "fusedActivationFunction": getattr(schema.ActivationFunctionType, activation.upper()),
            "cellClip": layer.cell_clip,
            "projClip": layer.projection_clip,
        }
        name, options = "LSTM", schema.LSTMOptionsT(**shared)
        if layout != "single_step":
            name = "UNIDIRECTIONAL_SEQUENCE_LSTM"
            options = schema.UnidirectionalSequenceLSTMOptionsT(timeMajor=layout == "time_major", **shared)
        output = self.signal([*self.shape[:-1], layer.output.size], layer.output)
        return self.operator(name, output, [indices.get(n, -1) for n in LSTM_INPUTS.split()], options, intermediates)

    def to_bytes(self):
        return packed(self.model)

    def save(self, folder, name="model.tflite"):
        (folder / name).write_bytes(self.to_bytes())
        return folder / name

    def run(self, input, layout="batch_major"):
        """LiteRT's output [B, T, O] for `input` [B, T, I], from a fresh state."""
        interpreter = Interpreter(
            model_content=self.to_bytes(),
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        interpreter.allocate_tensors()

        def invoke(values):
            interpreter.set_tensor(self.graph.inputs[0], np.ascontiguousarray(values))
            interpreter.invoke()
            return interpreter.get_tensor(self.end)

        if layout == "single_step":
            return np.stack([invoke(step) for step in input.swapaxes(0, 1)], axis=1)
        return invoke(input.swapaxes(0, 1)).swapaxes(0, 1) if layout == "time_major" else invoke(input)
