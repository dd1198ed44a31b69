"""`qlstm bench` against a real server, and its arithmetic. Nothing here asserts a speed."""
# ruff: noqa: F811

import json
import re
import time

import msgpack
import numpy as np
import pytest

import qlstm
from benchmarks import soak, streams
from calling import gain, loudness
from client_models import CODES, EXPECTED, MAX_SESSIONS, server, started  # noqa: F401
from qlstm import wire
from qlstm.bench import Load, Report
from qlstm.bench.check import Check, check_outputs, is_out_of_step
from qlstm.bench.load import Share
from qlstm.bench.over_http import HttpLoad
from qlstm.bench.over_packed import Group
from qlstm.bench.over_stream import Caller
from qlstm.bench.tally import Sample, Tally, Window
from qlstm.cli import main
from qlstm.client.plans import Settings
from qlstm.model import write_bundle
from serving import serve

BRIEF = ["--seconds", "0.3", "--warm-up", "0"]
each_transport = pytest.mark.parametrize("transport", ["http", "packed", "stream"])


@each_transport
@pytest.mark.parametrize("options", ["small --processes 2", "audio --real-time --connections 2"])
def test_a_run_is_checked_and_leaves_no_session(server, capsys, transport, options):
    before = server.metric("qlstm_steps_total")
    command = ["bench", server.url, *options.split(), "--transport", transport, "--sessions", "9", "--json", *BRIEF]
    assert main(command) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["check"]["steps"] > 0 and report["check"]["tolerance"] == report["check"]["largest_difference"] == 0
    assert report["steps"] <= server.metric("qlstm_steps_total") - before
    assert 0 < report["p50_ms"] <= report["p99_ms"] <= report["max_ms"]
    assert report["load"]["period"] == (0.02 if "--real-time" in options or transport == "stream" else None)
    assert report["errors"] == report["refused_sessions"] == 0


@each_transport
def test_a_refused_run_says_why_and_leaves_no_session(server, capsys, transport):
    options = ["--transport", transport, "--sessions", str(MAX_SESSIONS + 2), "--processes", "2", *BRIEF]
    assert main(["bench", server.url, "small", *options]) == 1
    assert "sessions" in capsys.readouterr().err


def test_real_time_needs_an_audio_model(server, capsys):
    assert main(["bench", server.url, "small", "--real-time"]) == 1
    assert "--period" in capsys.readouterr().err


@pytest.mark.parametrize("transport", ["packed", "stream"])
def test_chunks_need_not_be_whole_steps(server, capsys, transport):
    options = ["--transport", transport, "--chunks", "--period", "15", "--sessions", "3", "--json", *BRIEF]
    assert main(["bench", server.url, "audio", *options]) == 0
    assert json.loads(capsys.readouterr().out)["check"]["steps"] > 0
    assert main(["bench", server.url, "small", *options]) == 1
    assert "audio" in capsys.readouterr().err


def test_one_wrong_code_fails_the_check(server):
    outputs = EXPECTED.copy()
    samples = [Sample(CODES[0], list(outputs[0])), Sample(CODES[1], list(outputs[1, :5]))]
    with qlstm.Client(server.url) as client:
        assert check_outputs(client, client.model("small"), samples) == Check(25, 0, 0, True)
        outputs[1, 4, 2] ^= 1
        assert check_outputs(client, client.model("small"), samples) == Check(25, 1, 0, False)


@pytest.mark.parametrize("seed", range(5))
def test_a_lost_or_doubled_step_shows_in_outputs_below_the_tolerance(seed):
    rng = np.random.default_rng(seed)
    expected = np.resize(rng.uniform(0, 0.01, 7), (101, 1))
    found = expected + rng.normal(0, 1e-4, expected.shape)
    assert not is_out_of_step(found, expected)
    assert is_out_of_step(np.delete(found, 50, axis=0), expected[:-1])
    assert is_out_of_step(np.insert(found, 50, found[50], axis=0)[:-1], expected)


def test_every_reply_must_be_at_its_step(server):
    with qlstm.Client(server.url) as client:
        share = Share(Settings(server.url), Load("small", sessions=3), client.model("small"), 0, "run")
    tally, inputs = Tally(), share.inputs()
    rows = {"status": np.array([0, 1, 0], np.uint8), "steps": np.array([1, 1, 2])}
    Group(share, range(3), np.arange(3), inputs).take(msgpack.unpackb(wire.encode_body(rows, wire.MSGPACK)), tally)
    assert tally.errors == 2
    caller = Caller(share, tally, "id", inputs[0])
    for step, errors in [(1, 2), (1, 3)]:
        caller.due.append(0.0)
        caller.take({"step": step, "output": {}})
        assert tally.errors == errors
    assert "expected 5" in HttpLoad(share, tally).fault(0, 4, 200, msgpack.packb({"step": 6}))
    assert not Report.of(share.load, [tally], Check(1, 0, 0, True)).passed


def test_latency_counts_steps_from_when_they_were_due_even_if_never_answered(monkeypatch):
    first, second = Tally(), Tally()
    warming, prompt, late = (0.0, 0.9, 500, 500), (1.0, 1.25, 97, 97), (2.5, 3.5, 1, 1)
    first.replies.extend(warming + prompt)
    second.replies.extend(late)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: 3.0)
        second.miss([2.5], 2)
    for tally in (first, second):
        tally.sum_up(Window(0, 1, 3))
    report = Report.of(Load("m", seconds=2), [first, second], Check(1, 0, 0, True))
    assert (report.steps_per_second, report.missed_steps) == (48.5, 2)
    assert (report.p50_ms, report.p99_ms, report.max_ms) == (250, 500, 1000)
    assert "p99 500.00 ms" in str(report)


def test_the_benchmark_keeps_its_other_parts_when_one_fails(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")  # So that Silero cannot be pulled
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    options = "--parts silero beside=2 --layer 6/20 --sequence-steps 500 --processes 1 --timeout 60"
    assert streams.main([*options.split(), *BRIEF, "--json", str(tmp_path / "figures.json")]) == 1
    results = json.loads((tmp_path / "figures.json").read_text())
    [silero], [beside] = results["silero"], results["beside=2"]
    assert "silero-vad" in silero["error"]
    assert beside["passed"] and beside["sequence_seconds"] and len(beside["memory_mib"]) == 3
    assert "500-step sequences" in capsys.readouterr().out


def test_every_kind_of_the_soaks_clients_gets_right_outputs(capsys):
    """Its verdict depends on speed, so only its count of failures is checked."""
    options = "--minutes 2 --minute-seconds 1 --warm-up 0 --clients 8 --period 0.01 --layer 6/20"
    soak.main(options.split())
    assert re.search(r"Steps: [1-9][\d,]* right; errors and wrong outputs: 0\n", capsys.readouterr().out)


@pytest.mark.parametrize("options", ["half", "loud", "half --detect loud --sample-rate 8000 --encoding mulaw"])
def test_calls_are_timed_and_checked(tmp_path, capsys, options):
    write_bundle(gain(0.5), tmp_path / "half.safetensors")
    write_bundle(loudness(), tmp_path / "loud.safetensors")
    with serve(tmp_path, "--max-streams", 12) as server:
        command = ["bench", server.url, *options.split(), "--transport", "call", "--sessions", "8", "--json"]
        assert main([*command, "--seconds", "0.8", "--warm-up", "0"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["check"]["steps"] > 20 and report["check"]["largest_difference"] < 0.1 and report["p50_ms"] > 0
    assert (report["refused_sessions"], bool(report["detector_p99_ms"])) == (
        (2, True) if "mu" in options else (0, False)
    )
