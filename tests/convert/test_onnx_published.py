"""ONNX files as people publish them: with named states, open batches, links, NaN, or a size that cannot be traced."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from onnx_graphs import graph
from qlstm import reference
from qlstm.cli import main
from qlstm.convert import Options, convert_file, convert_with_notes
from qlstm.convert.core import budget
from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import bundle_bytes, read_bundle, write_bundle
from serving import serve

FIXTURES = Path(__file__).parents[1] / "fixtures"
ONES = np.ones((1, 4, 1), np.float32)


@pytest.fixture
def save(tmp_path):
    def save(*arguments, **options):
        (tmp_path / "m.onnx").write_bytes(graph(*arguments, **options))
        return tmp_path / "m.onnx"

    return save


def case(name):
    folder = FIXTURES / "published" / name
    return folder / "model.onnx", np.load(folder / "input.npy"), np.load(folder / "expected.npz")["y"].reshape(-1, 2)


def two_sums(save, a, b, next_a, next_b, batches=("1", "1")):
    """The outputs are in another order than the inputs, and the answer comes last."""
    body = f"{next_a} = Add({a}, x) {next_b} = Add({b}, {next_a}) y = Neg({next_b})"
    inputs = f"float[{batches[0]}, 1] x, float[{batches[1]}, 1] {a}, float[{batches[1]}, 1] {b}"
    return save(body, inputs, f"{next_b}, {next_a}, y")


@pytest.mark.parametrize("batches", [("1", "1"), ("N", "N"), ("?", "?"), ("batch_size", "1")])
@pytest.mark.parametrize(
    "names",
    [
        ("cache_in_0", "cache_in_1", "cache_out_0", "cache_out_1"),
        ("sum", "sum_2", "new_sum", "new_sum_2"),
        ("mean", "level", "mean_out", "level_out"),
        ("inCache1", "inCache11", "outCache1", "outCache11"),
    ],
)
def test_states_are_paired_by_name(save, names, batches):
    model, (note,) = convert_with_notes(two_sums(save, *names, batches))
    assert reference.run(model, ONES).ravel().tolist() == [-1, -3, -6, -10]
    assert f"{names[0]} from {names[2]}, {names[1]} from {names[3]}" in note


def test_the_advice_never_chooses_between_outputs(save):
    with pytest.raises(InvalidModel, match=r"--state a=q\|p\|y --state b=q\|p\|y"):
        convert_file(two_sums(save, "a", "b", "p", "q"))


def test_channels_with_matching_names_are_no_state(save):
    body = "left_out = Relu(left_in) right_out = Relu(right_in)"
    model = convert_file(
        save(body, "float[1, 2] left_in, float[1, 2] right_in", "left_out, right_out"),
    )
    assert len(model.inputs) == len(model.outputs) == 2


def test_a_state_starts_from_the_value_given(save, tmp_path):
    path, bundle = two_sums(save, "a", "b", "new_a", "new_b"), tmp_path / "m.safetensors"
    assert not main(["convert", str(path), "-o", str(bundle), "--fresh", "b=100"])
    assert reference.run(read_bundle(bundle).model, ONES).ravel().tolist() == [-101, -103, -106, -110]
    for fresh in ({"x": 1}, {"z": 1}, {"a": [1, 2]}, {"a": np.nan}):
        with pytest.raises(InvalidModel, match="--fresh"):
            convert_file(path, Options(fresh=fresh))


def test_the_sum_of_memory_is_bounded_and_the_refusal_names_the_open_sizes(save, monkeypatch):
    monkeypatch.setattr(budget, "_BYTES", 1 << 20)
    body = " ".join(f"c{n} = ConstantOfShape(size) s{n} = ReduceSum(c{n})" for n in range(40)) + " y = Add(x, s0)"
    with pytest.raises(InvalidModel, match=r"MB to trace.*--shape x=N,4, and 1 for a batch"):
        convert_file(save(body, "float[T, 4] x", size=[1 << 16]))


def test_the_sum_of_time_is_bounded(save, monkeypatch):
    monkeypatch.setattr(budget, "_MOST_SECONDS", -1)
    with pytest.raises(InvalidModel, match=r"CPU time.*Export one step"):
        convert_file(save("y = Relu(x)", "float[1, 4] x"))


def test_functions_are_measured_before_they_are_inlined(save):
    model = onnx.load(path := save("y = own.f30(x)", "float[1, 4] x"))
    for level in range(31):
        inner = {"op_type": f"f{level - 1}", "domain": "own"} if level else {"op_type": "Relu"}
        nodes = [helper.make_node(inputs=[a], outputs=[b], **inner) for a, b in ("am", "mb")]
        model.functions.append(helper.make_function("own", f"f{level}", ["a"], ["b"], nodes, model.opset_import))
    onnx.save(model, path)
    with pytest.raises(InvalidModel, match="functions that expand"):
        convert_file(path)


def test_links_may_lead_to_where_the_model_is_and_nowhere_else(tmp_path):
    (data,) = (FIXTURES / "onnx").glob("*.onnx.data")
    original, blobs, links = data.with_suffix(""), tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), links.mkdir()
    for number, file in enumerate((original, data)):
        (links / file.name).symlink_to(shutil.copy(file, blobs / str(number)))
    assert bundle_bytes(convert_file(links / original.name)) == bundle_bytes(convert_file(original))
    (links / data.name).unlink()
    (links / data.name).symlink_to(shutil.copy(data, tmp_path))
    with pytest.raises(InvalidModel, match="beside the model"):
        convert_file(links / original.name)


def test_nodes_may_be_out_of_order():
    path, x, y = case("fp16-unsorted")
    np.testing.assert_allclose(reference.run(convert_file(path), x[None])[0], y, atol=1e-3)


def test_a_packed_sequence_gets_advice_that_works():
    path, x, y = case("packed-lengths")
    with pytest.raises(InvalidModel, match="--set lengths=N --shape x=1,N,4"):
        convert_file(path)
    model = convert_file(path, Options(constants={"lengths": 8}, shapes={"x": (1, 8, 4)}))
    np.testing.assert_allclose(reference.run(model, x[None])[0], y, atol=1e-5)


@pytest.mark.parametrize("test", ["gap = IsNaN(s)", "same = Equal(s, s) gap = Not(same)"])
def test_only_the_values_that_a_model_tests_may_be_nan(save, test):
    body = f"s = Mul(x, two) {test} filled = Where(gap, two, s) y = Mul(filled, gain)"
    model = convert_file(save(body, "float[1, 1] x, float[1, 1] gain", two=2.0))
    assert reference.run(model, model.encode(np.float32([[[np.nan, 3]]]))).item() == 6
    for step in ([1, np.nan], [np.inf, 1]):
        with pytest.raises(InvalidInput, match="NaN or infinity"):
            model.encode(np.float32([step]))


@pytest.mark.slow
def test_nan_reaches_the_model_that_fills_it_in(tmp_path):
    (path, x, y), models = case("nan-input"), tmp_path / "models"
    models.mkdir()
    assert np.isnan(x[:-1]).any()
    write_bundle(model := convert_file(path), bundle := models / "fills.safetensors")
    write_bundle(model.with_window(len(x)), models / "window.safetensors")
    write_bundle(convert_file(case("fp16-unsorted")[0]), models / "plain.safetensors")
    assert not main(["run", str(bundle), str(path.with_name("input.npy")), "-o", str(tmp_path / "y.npy")])
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), y, atol=1e-5)
    with serve(models) as server:
        for name in ("fills", "window"):
            session = server.open(name)
            np.testing.assert_allclose(
                server.call("POST", f"{session}/sequence", input=x[:-1])["output"], y[:-1], atol=1e-5
            )
            snapshot = server.http.get(f"{session}/state").content
            assert server.http.put(f"/v1/sessions/{name}/state", content=snapshot).status_code == 200
            np.testing.assert_allclose(
                server.call("POST", f"/v1/sessions/{name}/step", input=x[-1])["output"], y[-1], atol=1e-5
            )
        step = '{"input": [1, NaN, 1, 1]}'
        for name, status in (("fills", 200), ("plain", 422)):
            answer = server.http.post(
                f"{server.open(name)}/step", content=step, headers={"content-type": "application/json"}
            )
            assert answer.status_code == status, answer.text
