"""Text from a recogniser: in calls, from files, through the client, and by `qlstm run` and `qlstm bench`."""

import io
import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

import qlstm
from calling import RATE, call_to, gain, loudness
from qlstm.bench.check import check_tokens
from qlstm.cli import main
from qlstm.convert.transducer import read_transducer
from qlstm.errors import InvalidInput
from qlstm.model import Graph, write_bundle
from qlstm.model.transcript import Transcript, whole_text
from qlstm.tokens import text_of
from serving import serve, wait_until
from spoken_digits import spoken_digits

STEP, LAG = 640, 1280
TOKENS = ["<blk>", "▁A", "B", "▁C", "▁", "中", "<0xC3>", "<0xA9>"]
needs_speech = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")


def speller(frames=1):
    """Each frame's id is 16 times the level in its middle."""
    graph = Graph()
    levels = graph.window(graph.input("x", STEP), STEP + LAG)[:STEP].reshape(frames, -1)[:, STEP // frames // 2]
    distances = levels.reshape(frames, 1) * 16 - np.arange(len(TOKENS))
    graph.output("ids", graph.argmax(0 - distances * distances).reshape(frames))
    return graph.model(RATE, LAG, TOKENS)


def spelling(ids, rate=RATE):
    return np.repeat(np.int16(ids) * 2048, STEP * rate // RATE)


def final(text, time, end, *words):
    words = [{"text": word, "time": start} for word, start in zip(text.split(), words, strict=True)]
    return {"type": "text", "text": text, "final": True, "time": time, "end": end, "words": words}


def partial(text, time, end):
    return {"type": "text", "text": text, "final": False, "time": time, "end": end}


IDS = [0] * 5 + [1, 0, 2, 4, 3] + [0] * 30 + [3, 2]
FINALS = [final("AB C", 0.2, 0.4, 0.2, 0.36), final("CB", 1.6, 1.68, 1.6)]
EVENTS = [partial("A", 0.2, 0.24), partial("AB", 0.2, 0.32), partial("AB C", 0.2, 0.4), FINALS[0]]
EVENTS += [partial("C", 1.6, 1.64), partial("CB", 1.6, 1.68), FINALS[1]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    digits = read_transducer(Path(__file__).parents[1] / "fixtures" / "digits")
    models = {"spell": speller(), "twice": speller(2), "digits": digits, "same": gain(1), "loud": loudness()}
    for name, model in models.items():
        write_bundle(model, folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as server:
        yield server
        wait_until(lambda: server.metric("qlstm_sessions") == server.metric("qlstm_stream_bytes") == 0)
        assert "Traceback" not in server.log


def events_of(server, samples, size=320, **query):
    with call_to(server, **{"transcribe": "spell", "sample_rate": RATE} | query) as call:
        data = samples.tobytes()
        call.send(data, range(size, len(data), size))
        call.finish()
    return call.events[:-1]


def finals_of(ids, min_silence=None):
    transcript = Transcript(speller(), min_silence)
    finals = transcript.add(ids) + transcript.finish()
    assert whole_text(finals) == text_of(TOKENS, ids)
    return finals


def test_a_short_silence_ends_an_utterance_only_between_words():
    assert [each["text"] for each in finals_of([1, 0, 0, 0, 2, 0, 0, 0, 3, 1], 0.1)] == ["AB", "C A"]
    assert [each.get("joins") for each in finals_of([2, *[0] * 30, 2, *[0] * 30, 4, *[0] * 30, 2])] == [
        None,
        True,
        None,
    ]
    assert [word["text"] for word in finals_of([1, 6, 7, 5, 5])[0]["words"]] == ["Aé", "中", "中"]


def test_an_utterance_is_bounded():
    assert {len(each["text"].split()[-1]) for each in finals_of([1, 2, 2] * 400)} == {3}
    assert [len(finals_of(ids)) for ids in ([1, 2, 2] * 400, [5] * 1200, [2] * 1200)] == [3, 3, 2]


@pytest.mark.parametrize("size", [333, 1 << 20])
@pytest.mark.parametrize("query", [{}, {"filter": "same"}, {"detect": "loud"}, {"filter": "same", "detect": "loud"}])
def test_a_call_gives_the_same_text_in_any_company_and_any_cuts(server, query, size):
    events = events_of(server, spelling(IDS), size, threshold=0.02, **query)
    assert [each for each in events if each["type"] == "text"] == EVENTS
    assert any(each["type"] == "speech_end" for each in events) == ("detect" in query)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_a_final_comes_after_silence_with_times_in_the_callers_audio(server, rate):
    with call_to(server, transcribe="spell", sample_rate=rate, min_silence=0.8) as call:
        call.send(spelling(IDS[:33], rate).tobytes(), range(7, 20_000, 701))
        assert [call.receive() for _ in range(4)] == EVENTS[:4]


def test_no_time_is_past_the_end_and_silence_gives_no_text(server):
    assert events_of(server, spelling([0, 1])[:-160])[-1] == final("A", 0.04, 0.07, 0.04)
    assert events_of(server, spelling([0, 4, 0])) == events_of(server, spelling([])) == []


def test_a_step_may_have_several_frames(server):
    assert events_of(server, spelling([0, 1]), transcribe="twice")[-1] == final("A A", 0.04, 0.08, 0.04, 0.06)


def test_each_channel_has_its_own_text(server):
    both = np.stack([spelling(IDS), spelling([0] * 20 + [1] + [0] * 21)], axis=1)
    events = events_of(server, both, channels=2)
    assert [each for each in events if each["channel"] == 1] == [each | {"channel": 1} for each in EVENTS]
    with qlstm.Client(server.url) as client:
        found = client.transcribe(both.tobytes(), transcribe="spell", sample_rate=RATE, channels=2)
    assert found["text"] == "AB C A CB" and [each["channel"] for each in found["utterances"]] == [1, 2, 1]


def test_a_file_gives_its_utterances(server):
    soundfile.write(file := io.BytesIO(), spelling(IDS), RATE, format="WAV")
    utterances = [{"start": each["time"]} | {name: each[name] for name in ("text", "end", "words")} for each in FINALS]
    with qlstm.Client(server.url) as client:
        assert client.transcribe(file.getvalue(), transcribe="spell") == {"text": "AB C CB", "utterances": utterances}
        assert client.transcribe(file.getvalue(), transcribe="spell", filter="same", detect="loud", threshold=0.02)[
            "speech"
        ]
        long = client.transcribe(spelling([1] * 3000).tobytes(), transcribe="spell", sample_rate=RATE)
        assert long["text"].split() == ["A"] * 3000


@pytest.mark.parametrize("query", [{"detect": "spell"}, {"filter": "spell"}, {"transcribe": "loud"}])
def test_a_model_of_another_kind_is_refused(server, query):
    with qlstm.Client(server.url) as client, pytest.raises(InvalidInput) as refusal:
        client.call(sample_rate=RATE, **query)
    assert refusal.value.code == "wrong_model"


@needs_speech
def test_spoken_digits_come_out_everywhere(server, folder, tmp_path, capsys):
    (first, one), (second, two) = (spoken_digits("espeak-ng:en-us+m1", seed, 4, 1) for seed in (1, 2))
    samples = soxr.resample(np.concatenate([first, second[:-RATE]]), RATE, 48000)
    expected = [" ".join(one), " ".join(two)]
    soundfile.write(path := tmp_path / "digits.flac", samples, 48000)
    with qlstm.Client(server.url) as client:
        with client.call(transcribe="digits", sample_rate=48000, encoding="float32") as call:
            call.send(samples.tobytes())
            call.end()
            assert [event["text"] for event in call if event["final"]] == expected
        found = client.transcribe(path, transcribe="digits", min_silence=0)
        assert [each["text"] for each in found["utterances"]] == one + two
    assert main(["run", str(folder / "digits.safetensors"), str(path)]) == 0
    assert capsys.readouterr().out.splitlines() == expected


def test_the_consoles_sample_is_understood(server):
    sample = server.http.get("/console/sample.wav").content
    found = server.http.post("/v1/audio?transcribe=digits", content=sample).json()
    assert len(sample) < 200_000 and found["text"] == "THREE ONE FOUR ONE FIVE NINE"


def test_run_prints_or_writes_text_or_ids(folder, tmp_path, monkeypatch, capsys):
    def run(*arguments, status=0):
        assert main(["run", str(folder / "spell.safetensors"), *arguments]) == status
        return capsys.readouterr().out.splitlines()

    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", spelling(IDS), RATE)
    soundfile.write("b.wav", np.stack([spelling([0, 1]), spelling([3, 0])], axis=1), RATE)
    np.save("c.npy", spelling([1, 2]))
    named = ["b.wav: channel 2: C", "b.wav: channel 1: A", "c.npy: AB"]
    assert (run("a.wav"), run("b.wav", "c.npy"), run("b.wav", "--channel", "2")) == (["AB C", "CB"], named, ["C"])
    for arguments in ("a.wav -o a.txt", "a.wav -o a.npy", "a.wav -o a.csv", "a.wav c.npy -o out"):
        run(*arguments.split())
    assert Path("a.txt").read_text() == Path("out/a.txt").read_text() == "AB C\nCB\n"
    assert np.load("a.npy").ravel().tolist() == np.loadtxt("a.csv", int).tolist() == [0, 0, *IDS[:-2]]
    run("a.wav", "--segments", status=1)
    assert main(["inspect", str(folder / "spell.safetensors")]) == 0
    assert "recogniser with 8 tokens" in capsys.readouterr().out


def test_run_prints_while_a_recorder_writes(folder):
    header = struct.pack(
        "<4sI8sIHHIIHH4sI", b"RIFF", 2**32 - 1, b"WAVEfmt ", 16, 1, 1, RATE, 2 * RATE, 2, 16, b"data", 0
    )
    command = [sys.executable, "-m", "qlstm", "run", folder / "spell.safetensors", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(header + spelling(IDS + [0] * 10).tobytes())
        assert process.stdout.readline() == b"AB C\n"
        assert (process.communicate(timeout=60)[0], process.returncode) == (b"CB\n", 0)


@pytest.mark.parametrize("options", ["--transport call", "--transport call --detect loud", "--chunks"])
def test_bench_times_and_checks_a_recogniser(server, capsys, options):
    brief = "--sessions 6 --seconds 1 --warm-up 0 --json"
    assert main(["bench", server.url, "spell", *options.split(), *brief.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["check"]["of_tokens"] and report["check"]["largest_difference"] == 0
    assert report["p50_ms"] > 0 and ("call" not in options or report["missed_steps"] == 0)


def test_only_a_float_recogniser_may_differ_in_the_bench():
    def passes(precision, different):
        return check_tokens({"layers": [{"kind": "lstm", "precision": precision}]}, 100, 100, different).passed

    assert passes("int8", 0) and passes("fp32", 1) and not passes("int8", 1) and not passes("fp32", 11)
