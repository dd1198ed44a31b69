"""Calibration compares its plans on short pieces of long streams, which must not cost a range its meaning."""

import numpy as np
import pytest

from qlstm import reference
from qlstm.convert.quantize.fitting import calibrated
from qlstm.convert.quantize.streams import shortened
from qlstm.model import FloatDense, Graph, Signal, Tensor


@pytest.mark.parametrize("length", [1, 2048, 2049, 3072, 10_007])
def test_short_streams_cover_every_step_in_order(length):
    short = shortened([np.arange(length)[:, None]])
    assert set(np.concatenate(short).ravel()) == set(range(length))
    assert all(len(each) == len(short[0]) <= 2048 and (np.diff(each, axis=0) == 1).all() for each in short)


@pytest.mark.parametrize("sizes", [(1, 1), (1, 1000)], ids=["one plan", "several plans"])
def test_ranges_hold_state_that_builds_up_slowly(sizes):
    graph = Graph()
    readings = graph.input("readings", 2)
    graph.keep(before := graph.state([0, 0]), total := before + readings)
    weights = Tensor(np.float32([[1 / size for size in sizes]]))
    graph.output("sum", graph.apply(FloatDense(input=Signal(2), output=Signal(1), tensors={"weights": weights}), total))
    stream = np.random.default_rng(0).uniform(0, 1, (4000, 2)).astype(np.float32) * np.float32(sizes)
    plan = calibrated(graph.model(), "int8", [stream], False, True)
    converted = plan.build().model
    found = converted.decode(reference.run(converted, stream[None]), real=True)
    assert found[0, -1, 0] == pytest.approx((stream / sizes).sum(), rel=0.05)
