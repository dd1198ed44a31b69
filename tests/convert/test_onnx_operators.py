"""Holds the importer's operators to ONNX's own test cases. Each case is right or refused, never wrong."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from qlstm import reference
from qlstm.convert.core.budget import Budget
from qlstm.convert.core.operators.arithmetic import Arithmetic
from qlstm.convert.core.operators.movers import Movers
from qlstm.convert.core.operators.recurrent import Recurrent
from qlstm.convert.core.operators.windows import Windows
from qlstm.convert.core.source import Source
from qlstm.convert.core.tape import NO_STREAM, Tape, Traced
from qlstm.convert.core.walk import walk
from qlstm.errors import InvalidModel
from qlstm.model import OPERATORS
from qlstm.model.wiring import constant_of

# Supported, though neither a method nor a row of the table
OTHERS = """
    Attention CenterCropPad Constant ConstantOfShape GroupNormalization Identity If Loop MeanVarianceNormalization Range
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    RMSNormalization RotaryEmbedding Scan Shape Shrink Size SpaceToDepth
"""
# Why cases of supported operators are refused, and their names
REFUSED = {
    "small and unsigned integers wrap around": r"^(add|sub|mul)_(int8|int16|uint\d+)$",
    "a float32 power of an integer is not exact": r"^pow_types_int(32|64)_",
    "only training does that": r"^batchnorm_.*_training_mode$|^training_dropout",
    "a layer has at least one input and one output": r"^gemm_linear_empty",
    "the places of the largest values are not computed": r"^maxpool_with_argmax",
    "runtimes do not agree on the divisor": r"^averagepool_.*dilations.*count_include_pad_is_1_ceil_mode_is_True",
    "ONNX's own inference rejects the case": r"^negative_pad_axes$",
    "these modes are for pictures": r"^resize_.*(cubic|crop|antialias|not_larger|not_smaller|symmetric)",
    "opset 8 is too old": r"^scan_sum$",
    "a scatter only replaces": r"^scatter.*(add|mean|mul|max|min|duplicate)",
}
BEYOND_FLOAT32 = {"test_log1p_near_negative_one_float64"}


def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases() if "_expanded" not in case.name]


def arrays(values):
    return [numpy_helper.to_array(each) if isinstance(each, TensorProto) else each for each in values]


def replay(tape, inputs, outputs):
    """Runs the recorded layers on the inputs' values."""
    memory = np.zeros(tape.size, np.float32)

    def read(labels):
        return np.where(tape.index(labels) > 0, memory[tape.index(labels)], constant_of(labels))

    for labels, values in inputs:
        memory[tape.index(labels)] = values
    for call in tape.calls:
        if call.layer:
            memory[tape.index(call.gives)] = reference.run_layer(call.layer, read(call.reads)[None])[0][0]
    return [read(each.labels) if isinstance(each, Traced) else each for each in outputs]


def run(case):
    """Every input varies, but those that a refusal asks for as constants."""
    values = dict(zip([info.name for info in case.model.graph.input], arrays(case.data_sets[0][0]), strict=True))
    varying = {name for name, each in values.items() if each.size}
    while True:
        tape = Tape(1, Budget(0))
        labels = {n: tape.input(np.zeros(values[n].shape, int), np.full(values[n].shape, NO_STREAM)) for n in varying}
        try:
            outputs = walk(Source(case.model), tape, values | {n: Traced(labels[n], values[n].dtype) for n in varying})
        except InvalidModel as error:
            if not (asked := re.search(r"needs a constant where it depends on the input (.*?)\. ", str(error))):
                raise
            varying -= set(re.findall("'(.*?)'", asked[1]))
        else:
            return replay(tape, [(labels[name], values[name]) for name in varying], outputs.values())


def is_plain(case):
    """Of the standard domain, on tensors of NumPy's own number types."""
    values = arrays([*case.data_sets[0][0], *case.data_sets[0][1]])
    numbers = [isinstance(each, np.ndarray | np.generic) and each.dtype.isbuiltin == 1 for each in values]
    return all(numbers) and all(each.dtype.kind in "fiub" for each in values) and not case.model.graph.node[-1].domain


def check(case):
    for found, expected in zip(run(case), arrays(case.data_sets[0][1]), strict=True):
        assert found.shape == expected.shape, case.name
        tolerance = 3e-3 if expected.dtype == np.float16 else 1e-3
        np.testing.assert_allclose(found, expected.astype(float), rtol=tolerance, atol=1e-4, err_msg=case.name)


# One test, since ONNX takes seconds to make its cases, in each process that asks for them.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
def test_each_case_is_right_or_refused_for_a_listed_reason():
    right, refused = set(), set()
    for case in (case for case in cases() if is_plain(case) and case.name not in BEYOND_FLOAT32):
        try:
            check(case)
            right.add(case.model.graph.node[-1].op_type)
        except InvalidModel:
            refused.add((case.model.graph.node[-1].op_type, case.name.removeprefix("test_")))
    supported = {name for family in (Movers, Arithmetic, Windows, Recurrent) for name in vars(family)}
    supported = {name for name in {*supported, *OPERATORS, *OTHERS.split()} if onnx.defs.has(name)}
    assert supported - right == set()
    refused = {name for operator, name in refused if operator in supported}
    assert {name for name in refused if not re.search("|".join(REFUSED.values()), name)} == set()
    assert [reason for reason, names in REFUSED.items() if not any(re.search(names, name) for name in refused)] == []
