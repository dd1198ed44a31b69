"""The benchmark still fits the engine, and its checks and sums are right. Nothing here asserts a speed."""

import json
import re
from pathlib import Path

import pytest

from benchmarks import engine, models, recogniser_peer, report
from benchmarks.interfaces import __main__ as interfaces
from benchmarks.timing import Timing
from port_models import doubler
from qlstm import reference
from qlstm.engine import Pipeline
from qlstm.model import write_bundle


def run(tmp_path, *arguments):
    path = tmp_path / "results.json"
    status = engine.main(
        ["--layers", "20/24/12", "--forms", "int8", "--no-peers", "--seconds", "0", "--json", str(path), *arguments]
    )
    return status, json.loads(path.read_text())["shapes"]


def test_a_failing_shape_loses_no_other(tmp_path, capsys):
    status, (first, too_large, last) = run(tmp_path, "--loads", "5x3", "99999x1", "1x1")
    assert status == 1
    assert "expected at most" in too_large["failures"]["int8"]
    assert [list(shape["timings"]) for shape in (first, too_large, last)] == [["int8"], [], ["int8"]]
    assert re.search(r"99999 x 1 \| [\d,]+ \| failed", capsys.readouterr().out)
    assert 0 < first["floor_us"] < too_large["floor_us"]


def test_a_result_unlike_the_reference_gets_no_time(tmp_path, monkeypatch):
    run_layer = reference.run_layer
    monkeypatch.setattr(reference, "run_layer", lambda layer, input, state: run_layer(layer, input))
    status, (shape,) = run(tmp_path, "--loads", "2x2")
    assert (status, shape["timings"]) == (1, {})
    assert "differs from the reference" in shape["failures"]["int8"]


def test_the_mean_is_geometric_and_needs_every_shape():
    def result(ours, theirs):
        return report.Result("", "", {"int8": Timing(ours, 0, 0, 1), "peer": Timing(theirs, 0, 0, 1)})

    results = [result(10, 80), result(10, 5)]
    assert report.mean_speedup(results, report.Comparison("int8", "peer")) == pytest.approx(2)
    failed = report.Result("", "", failures={"peer": "no memory"})
    assert report.mean_speedup([*results, failed], report.Comparison("int8", "peer")) is None


def test_a_gru_is_timed_where_there_is_no_projection(tmp_path):
    status, shapes = run(tmp_path, "--layers", "20/24", "20/24/12", "--loads", "2x1", "--forms", "fp16 GRU")
    assert (status, [list(shape["timings"]) for shape in shapes]) == (0, [["fp16 GRU"], []])


def test_a_whole_model_gets_no_time_unless_its_audio_is_right(device):
    recording = models.Recording.of(doubler(), "fp32")
    steps = models.EngineSteps(Pipeline(device, doubler(), rows=20, precompile=False), 5)
    assert recording.timer(steps.step, 5)(0) > 0
    with pytest.raises(AssertionError, match="Not equal"):  # Its sessions are no longer fresh.
        recording.timer(steps.step, 5)


def test_the_recognisers_peer_reports_each_batch_size(tmp_path):
    folder, path = Path(__file__).parents[1] / "fixtures/digits", tmp_path / "results.json"
    recogniser_peer.main([str(folder), "--cores", "2", "--batches", "1", "4", "--seconds", "0", "--json", str(path)])
    assert [row["batch"] for row in json.loads(path.read_text())["rows"]] == [1, 4]


@pytest.mark.slow
def test_the_interfaces_agree_with_onnx_runtime_and_get_a_time(tmp_path, capsys):
    write_bundle(doubler(), bundle := tmp_path / "doubler.safetensors")
    interfaces.main([str(bundle), "--scale", "0", "--seconds", "0", "--ways", "^(?!`qlstm)"])
    rows = re.findall(r"(?m)^\| (.+?) \| [\d,.]+ \| [\d,.]+ \|$", capsys.readouterr().out)
    assert {"ONNX Runtime", "`/v2`, binary", "`AsyncClient` packed", "`Client` call, 20 ms frames"} <= set(rows)
