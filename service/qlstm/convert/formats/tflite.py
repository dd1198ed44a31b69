"""Reads a .tflite file as a source of ONNX operators."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from qlstm.convert.core.source import Source
from qlstm.convert.formats.tflite_file import USE_FLOAT, USE_SOURCE, Graph, Operand, Operator, parse_graph
from qlstm.convert.formats.tflite_graph import (
    CELLS,
    ON_CODES,
    SUPPORTED,
    Scope,
    Translation,
    Variable,
    code_type,
    shared_code_type,
)
from qlstm.convert.formats.tflite_operators import TYPES
from qlstm.convert.formats.writing import assemble
from qlstm.errors import InvalidModel
from qlstm.model import Array

_RESHAPES = {"RESHAPE", "SQUEEZE", "EXPAND_DIMS"}
_ROW_BY_ROW = {*_RESHAPES, *ON_CODES, "DEQUANTIZE", "FULLY_CONNECTED", "SOFTMAX", "LOG_SOFTMAX"}


def parse(path: Path) -> Source:
    graph = parse_graph(path.read_bytes())
    _refuse_unsupported({operator.name for operator in _all_operators(graph)})
    if not graph.inputs or not graph.outputs:
        raise InvalidModel("the model has no input or no output; expected at least one of each")
    # The service quantizes real input, and answers it with real output, by itself.
    starts = [
        _past(graph, operand, {"QUANTIZE"}) if operand.dtype == "float32" else operand for operand in graph.inputs
    ]
    codes = shared_code_type(starts)
    starts = starts if codes else graph.inputs
    ends = [_before_dequantize(graph, operand, starts) for operand in graph.outputs]
    ends = ends if (gives_codes := shared_code_type(ends)) else graph.outputs

    shared, names = Translation(), _port_names(graph)
    g, first = shared.nodes, starts[0]
    shapes, given = [_declared_shape(operand) for operand in graph.inputs], names[: len(starts)]
    if len(starts) == 1 and (steps := _shape_of_steps(graph, first)):
        shapes, given = [steps], [g.Reshape(given[0], first.shape)]
    scope = Scope(shared, dict(zip(starts, given, strict=True)) if codes else {})
    for operand, name in [] if codes else zip(starts, given, strict=True):
        scope.set_real(operand, name)
    scope.run(graph)
    types = [helper.np_dtype_to_tensor_dtype(np.dtype(codes.dtype)) if codes else _type(each) for each in starts]
    inputs = list(map(helper.make_tensor_value_info, names, types, shapes))
    results = [scope.value(operand) if gives_codes else scope.real(operand) for operand in ends]
    outputs = dict(zip(names[len(starts) :], results, strict=True))
    if not all(isinstance(result, str) for result in results):
        raise InvalidModel("an output is complex; expected its real and imaginary parts as outputs of their own")

    states, fresh = {}, {}
    for variable in (variable for variable in shared.variables.values() if variable.read):
        value = _fresh(variable)
        if variable.assigned:
            states[variable.name], fresh[variable.name] = g.name(), value.astype(np.float32)
            inputs.append(helper.make_tensor_value_info(variable.name, TensorProto.FLOAT, value.shape))
            outputs[states[variable.name]] = variable.assigned
        else:
            g.nodes.insert(0, helper.make_node("Identity", [g.constant(value)], [variable.name]))
    proto = assemble(g.nodes, inputs, outputs, g.constants)
    return Source(proto, shared.layers, codes, _time_axis(graph, shapes[0]), states, fresh, least_window=2)


def _all_operators(graph: Graph) -> Iterator[Operator]:
    for operator in graph.operators:
        yield operator
        for called in operator.calls.values():
            yield from _all_operators(called)


def _refuse_unsupported(names: set[str]) -> None:
    if any(name.startswith("BIDIRECTIONAL") or (name.startswith("REVERSE") and names & set(CELLS)) for name in names):
        raise InvalidModel(f"it has a fused layer that reads backwards, which cannot be streamed. {USE_SOURCE}")
    if unsupported := sorted(names - SUPPORTED):
        lists = any("TensorList" in name for name in unsupported)
        advice = "Export with a fixed batch size and length, which do not bind the served model"
        raise InvalidModel(f"unsupported operators: {', '.join(unsupported)}. {advice if lists else USE_SOURCE}")


def _past(graph: Graph, operand: Operand, kinds: set[str]) -> Operand:
    """What this tensor becomes, while its only reader is an operator of these kinds."""
    for op in graph.operators:
        if op.name in kinds and op.optional(0) is operand and op.outputs and operand not in graph.outputs:
            if sum(operand in other.inputs for other in graph.operators) > 1:
                break
            operand = op.result
            if op.name == "QUANTIZE":
                break
    return operand


def _before_dequantize(graph: Graph, operand: Operand, starts: list[Operand]) -> Operand:
    found = (op.optional(0) for op in graph.operators if op.name == "DEQUANTIZE" and op.outputs == [operand])
    return next((codes for codes in found if codes and codes not in starts), operand)


def _port_names(graph: Graph) -> list[str]:
    if len(graph.inputs) == len(graph.outputs) == 1:
        return ["input", "output"]
    names: list[str] = []
    for operand in (*graph.inputs, *graph.outputs):
        name = graph.names.get(operand, operand.name).lstrip("#")
        names.append(name if name and name not in names else f"{name}_{len(names)}")
    return names


def _type(operand: Operand) -> int:
    """Of an input that is sent as real values."""
    return TYPES.get(operand.dtype, TensorProto.FLOAT)


def _declared_shape(operand: Operand) -> list[int | None]:
    if min(operand.shape, default=1) < 1:
        raise InvalidModel(f"the input is {operand}; expected sizes of 1 or more")
    # An open first axis is the batch.
    return [None if axis and axis in operand.open_axes else size for axis, size in enumerate(operand.shape)]


def _row_by_row(graph: Graph) -> bool:
    return all(op.name in _ROW_BY_ROW for op in graph.operators)


def _shape_of_steps(graph: Graph, input: Operand) -> list[int | None]:
    """Another shape for the only input, where its own hides what a step is: one row of the first layer."""
    read, operators = _past(graph, input, _RESHAPES), graph.operators
    if not read.shape or read.elements != input.elements or min(read.shape) < 1:
        return []
    if _row_by_row(graph):
        return [math.prod(read.shape[:-1]), read.shape[-1]]
    fused = any(op.name in CELLS and op.optional(0) is read for op in operators)
    return list(read.shape) if fused and read is not input and not input.open_axes[1:] else []


def _time_axis(graph: Graph, shape: list[int | None]) -> int | None:
    """Of the first input, where the file leaves no doubt."""
    if len(graph.inputs) == 1 and _row_by_row(graph) and len(shape) == 2:
        return 0
    cell = next((op for op in graph.operators if op.name in CELLS and "SEQUENCE" in op.name), None)
    lengths = cell.required(0).shape[0 if cell["TimeMajor"] else 1 :][:1] if cell else ()
    axes = [axis for axis, size in enumerate(shape[:2]) if size != 1 and (size,) == lengths]
    return axes[0] if len(axes) == 1 else None


def _fresh(variable: Variable) -> Array:
    if variable.initial is None or variable.read is None:
        raise InvalidModel(f"{variable.read} is a variable with no first value; expected one that CALL_ONCE assigns")
    if len({code_type(operand) for operand in variable.uses}) > 1:
        raise InvalidModel(f"{variable.read} is a variable with several types or scales; expected one. {USE_FLOAT}")
    codes, values = code_type(variable.read), variable.initial.values()
    return codes.dequantize(values) if codes else variable.initial.real().astype(variable.read.dtype)
