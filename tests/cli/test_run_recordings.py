"""`qlstm run` takes recordings by their content, many at once, and `convert` gives a model its scale."""

import io
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

from calling import RATE, WINDOW, gain, loudness
from qlstm.cli import main
from qlstm.model import write_bundle

NOISE = np.random.default_rng(0).integers(-9000, 9000, (150_001, 2), np.int16) * 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bundle(gain(0.5), "half.safetensors")
    write_bundle(loudness(), "loud.safetensors")
    Path("in").mkdir()


def pcm(path):
    return soundfile.read(path, dtype="int16")[0]


def test_a_folder_runs_together_keeps_its_channels_and_names_a_bad_file(capsys):
    sounds = {
        "long.flac": NOISE,
        "misnamed.csv": NOISE[:70_000, 0],
        "inverted.wav": np.outer(NOISE[:9, 0], np.int16([1, -1])),
    }
    for name, samples in sounds.items():
        soundfile.write(f"in/{name}", samples, RATE, format="FLAC")
    Path("in/bad.mp3").write_text("<html>")
    Path("in/labels.tsv").write_text("long\tnoise\n")
    assert main(["run", "half.safetensors", "in", "-o", "out"]) == 1
    errors = capsys.readouterr().err
    assert "bad.mp3: it is not a recording" in errors and "left out labels.tsv" in errors
    assert len(list(Path("out").iterdir())) == len(sounds)
    for name, samples in sounds.items():
        np.testing.assert_array_equal(pcm(f"out/{Path(name).stem}.wav"), samples // 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in", "expected -o FOLDER"),
        ("in -o out.wav", "expected -o FOLDER"),
        ("in -o out", "would both write"),
        ("in/a.wav -o in", "is the input"),
        ("in/a.wav --segments", "expected a detector"),
    ],
)
def test_a_refusal_writes_nothing(capsys, arguments, message):
    for name in ("in/a.wav", "in/a.flac"):
        soundfile.write(name, NOISE[:9], RATE)
    before = set(Path().rglob("*"))
    assert main(["run", "half.safetensors", *arguments.split()]) == 1
    assert message in capsys.readouterr().err and set(Path().rglob("*")) == before


@pytest.mark.parametrize("is_table", [False, True])
def test_a_pipe_is_known_by_its_content(monkeypatch, is_table):
    file = io.BytesIO()
    np.savetxt(file, NOISE[:99, 0] / 32768) if is_table else soundfile.write(file, NOISE[:99, 0], RATE, format="FLAC")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(file.getvalue())))
    assert main(["run", "half.safetensors", "-", "-o", "out.wav"]) == 0
    np.testing.assert_array_equal(soundfile.read("out.wav")[0], NOISE[:99, 0] / 65536)


def test_segments_have_times_and_hear_every_channel(capsys):
    samples = np.zeros((200 * WINDOW, 2))
    samples[10 * WINDOW : 30 * WINDOW, 0] = samples[120 * WINDOW :, 1] = 0.9
    soundfile.write("in/a.wav", samples, RATE)
    soundfile.write("in/b.wav", samples[: 20 * WINDOW], RATE)
    assert main(["run", "loud.safetensors", "in/a.wav", "--segments"]) == 0
    assert capsys.readouterr().out == "start,end\n0.32,0.96\n3.84,6.4\n"
    assert main(["run", "loud.safetensors", "in", "--segments"]) == 0
    header, *rows = capsys.readouterr().out.split()
    assert (header, sorted(rows)) == (
        "file,start,end",
        ["in/a.wav,0.32,0.96", "in/a.wav,3.84,6.4", "in/b.wav,0.32,0.64"],
    )


def test_memory_does_not_grow_with_length():
    peaks = []
    for repeats in (2, 20):
        soundfile.write("in.wav", np.tile(NOISE, (repeats, 1)), RATE)
        tracemalloc.start()
        assert main(["run", "half.safetensors", "in.wav", "-o", "out.wav"]) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (4 << 20)


@pytest.mark.parametrize(
    ("kind", "options", "scale", "words"),
    [
        ("int16", [], 32768, "is int16"),
        ("float", ["--audio-scale", "100"], 100, "-100 to 100"),
        ("float", [], 1, "Assumed"),
    ],
)
def test_a_model_gets_samples_at_its_own_scale(capsys, kind, options, scale, words):
    text = f"""<ir_version: 8, opset_import: ["": 17]> peak ({kind}[1, 4] x) => (float[1, 1] y) {{
        real = Cast<to = 1>(x)
        y = ReduceMax<axes = [1]>(real) }}"""
    onnx.save(onnx.parser.parse_model(text), "peak.onnx")
    assert main(["convert", "peak.onnx", "-o", "peak.safetensors", "--sample-rate", str(RATE), *options]) == 0
    assert words in capsys.readouterr().out
    soundfile.write("in.wav", samples := NOISE[:40, 0], RATE)
    assert main(["run", "peak.safetensors", "in.wav", "-o", "out.npy"]) == 0
    np.testing.assert_allclose(np.load("out.npy")[:, 0], samples.reshape(-1, 4).max(axis=1) / 32768 * scale, rtol=1e-6)
