"""`qlstm bench` against a real server, and its arithmetic. Nothing here asserts a speed."""
# ruff: noqa: F811

import json

import pytest

import qlstm
from benchmarks import streams
from client_models import CODES, EXPECTED, MAX_SESSIONS, server, started  # noqa: F401
from qlstm.bench import Load, Report
from qlstm.bench.load import Sample, Tally, Window
from qlstm.bench.report import Check
from qlstm.bench.runner import check_outputs
from qlstm.cli import main

BRIEF = ["--seconds", "0.3", "--warm-up", "0"]
both_transports = pytest.mark.parametrize("transport", ["http", "packed"])


@both_transports
@pytest.mark.parametrize("options", ["small --processes 2", "audio --real-time --connections 2"])
def test_a_run_is_checked_and_leaves_no_session(server, capsys, transport, options):
    before = server.metric("qlstm_steps_total")
    command = ["bench", server.url, *options.split(), "--transport", transport, "--sessions", "9", "--json", *BRIEF]
    assert main(command) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["check"]["steps"] > 0 and report["check"]["tolerance"] == report["check"]["largest_difference"] == 0
    assert report["steps"] <= server.metric("qlstm_steps_total") - before
    assert 0 < report["p50_ms"] <= report["p99_ms"] <= report["max_ms"]
    assert report["load"]["period"] == (0.02 if "--real-time" in options else None)


@both_transports
def test_a_refused_run_says_why_and_leaves_no_session(server, capsys, transport):
    options = ["--transport", transport, "--sessions", str(MAX_SESSIONS + 2), "--processes", "2", *BRIEF]
    assert main(["bench", server.url, "small", *options]) == 1
    assert "sessions" in capsys.readouterr().err


def test_real_time_needs_an_audio_model(server, capsys):
    assert main(["bench", server.url, "small", "--real-time"]) == 1
    assert "--period" in capsys.readouterr().err


def test_one_wrong_code_fails_the_check(server):
    outputs = EXPECTED.copy()
    samples = [Sample(CODES[0], list(outputs[0])), Sample(CODES[1], list(outputs[1, :5]))]
    with qlstm.Client(server.url) as client:
        assert check_outputs(client, client.model("small"), samples) == Check(25, 0, 0, True)
        outputs[1, 4, 2] ^= 1
        assert check_outputs(client, client.model("small"), samples) == Check(25, 1, 0, False)


def test_latency_counts_steps_from_when_they_were_due_even_if_never_sent():
    warming, prompt, late = (0.0, 0.9, 500), (1.0, 1.25, 97), (2.5, 3.5, 1)
    tallies = [Tally([warming, prompt]), Tally([late], missed=[(2.5, 2)])]
    report = Report.of(Load("m", seconds=2), Window(0, 1, 3), tallies, Check(1, 0, 0, True))
    assert (report.steps_per_second, report.missed_steps) == (48.5, 2)
    assert (report.p50_ms, report.p99_ms, report.max_ms) == (250, 500, 1000)
    assert "p99 500.00 ms" in str(report)


def test_the_benchmark_keeps_its_other_parts_when_one_fails(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")  # So that Silero cannot be pulled
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    options = "--parts silero beside --layer 6/20 --bystanders 2 --sequence-steps 500 --processes 1"
    assert streams.main([*options.split(), *BRIEF, "--json", str(tmp_path / "figures.json")]) == 1
    results = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert "silero-vad" in results["silero"]["error"]
    assert results["beside"]["check"]["passed"] and results["beside"]["sequence_seconds"]
    assert "| beside 500-step sequences" in capsys.readouterr().out
