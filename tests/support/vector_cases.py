"""Reads the conformance vectors: one JSON file for each case, with its tensors, parameters and expected results."""

import json

import numpy as np

from qlstm.model import FixedPointStage, FloatLstm, GemmSpec, IntegerLstm, IntegerStage, Signal, Tensor


def load_cases(shared, kind):
    cases = [json.loads(path.read_text()) for path in sorted((shared / "vectors").rglob("*.json"))]
    cases = [case for case in cases if case["kind"] == kind]
    assert cases, f"no {kind} vectors in {shared}"
    return cases


def array(entry):
    return np.array(entry["values"], entry["dtype"]).reshape(entry["shape"])


def _signal(entry):
    return Signal(entry["shape"][-1], entry["dtype"], entry["scale"], entry["zero_point"])


def integer_lstm(case):
    return IntegerLstm(
        input=_signal(case["inputs"]),
        output=_signal(case["initial_state"]["output_state"]),
        tensors={name: Tensor(array(entry), entry["scale"]) for name, entry in case["tensors"].items()},
        cell_scale=case["initial_state"]["cell_state"]["scale"],
        **case["params"],
    )


def float_lstm(case, matrix_dtype="float32"):
    tensors = {name: array(entry) for name, entry in case["tensors"].items()}
    return FloatLstm(
        input=Signal(case["inputs"]["shape"][-1]),
        output=Signal(case["initial_state"]["output_state"]["shape"][-1]),
        tensors={name: Tensor(v.astype(matrix_dtype) if v.ndim == 2 else v) for name, v in tensors.items()},
        **case["params"],
    )


def gemm_spec(case):
    tensors, params = case["tensors"], dict(case["params"])
    stage_class = {"none": None, "fixedpoint": FixedPointStage, "integer": IntegerStage}[params.pop("output_stage")]
    if "output_zero_point" in params:
        params["zero_point"] = params.pop("output_zero_point")
    return GemmSpec(
        array(tensors["b"]),
        a_dtype=tensors["a"]["dtype"],
        a_zero_point=tensors["a"]["zero_point"],
        b_zero_point=tensors["b"]["zero_point"],
        bias=array(tensors["bias"]) if "bias" in tensors else None,
        stage=stage_class and stage_class(dtype=case["expected"]["output"]["dtype"], **params),
    )
