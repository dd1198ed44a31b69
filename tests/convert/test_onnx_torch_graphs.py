"""PyTorch models that are more than a chain of LSTMs, from fixtures/onnx/make_torch_graphs.py."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from qlstm import reference
from qlstm.convert import Options, convert_file
from qlstm.errors import InvalidModel

FIXTURES = Path(__file__).parents[1] / "fixtures" / "onnx" / "graphs"
BROKEN = "projected.dynamo"


@pytest.mark.parametrize("name", sorted({path.stem for path in FIXTURES.glob("*.onnx")} - {BROKEN}))
def test_an_export_matches_pytorch_at_another_length(name):
    path, expected = FIXTURES / f"{name}.onnx", np.load(FIXTURES / f"{name.split('.')[0]}.npz")
    graph = onnx.load(path).graph
    states = {given.name: returned.name for given, returned in zip(graph.input[1:], graph.output[1:], strict=True)}
    model = convert_file(path, Options(states=states))
    np.testing.assert_allclose(reference.run(model, expected["x"]), expected["y"], rtol=0, atol=1e-5)


def test_an_export_that_lost_its_projection_names_one_that_keeps_it():
    with pytest.raises(InvalidModel, match=r"proj_size.*run_decompositions"):
        convert_file(FIXTURES / f"{BROKEN}.onnx")
