"""`qlstm run` gives what the reference gives."""

import io

import numpy as np
import pytest
import soundfile

from client_models import DEEP
from port_models import HOP, MIXER, RATE, canceller, doubler, flat, mixer_inputs, mixer_outputs
from qlstm import reference
from qlstm.cli import main
from qlstm.model import Graph, Model, write_bundle
from random_models import random_codes, random_integer_lstm

MODEL = Model([random_integer_lstm(np.random.default_rng(0), 3, 5)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bundle(MODEL, "tiny.safetensors")
    return tmp_path


def test_streams_of_codes_keep_their_state_across_pieces():
    codes = random_codes(np.random.default_rng(1), (300, 30, 3))
    np.save("codes.npy", codes)
    assert main(["run", "tiny.safetensors", "codes.npy", "-o", "out.npy"]) == 0
    np.testing.assert_array_equal(np.load("out.npy"), reference.run(MODEL, codes), strict=True)


def test_csv_gives_real_values_printed_or_written(folder, capsys):
    real = np.random.default_rng(2).uniform(-1, 1, (6, 3)).astype(np.float32)
    np.savetxt("in.csv", real, delimiter=";", header="x;y;z")
    assert main(["run", "tiny.safetensors", "in.csv"]) == 0
    printed = capsys.readouterr().out
    expected = MODEL.decode(reference.run(MODEL, MODEL.encode(real)[None])[0], real=True)
    np.testing.assert_array_equal(np.loadtxt(io.StringIO(printed), np.float32, delimiter=","), expected)
    assert main(["run", "tiny.safetensors", "in.csv", "-o", "out.csv"]) == 0
    assert (folder / "out.csv").read_text() == printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.csv", "absent.csv: No such file"),
        ("streams.npy -o out.csv", "CSV holds one stream"),
        ("streams.npy -o out.txt", "ends in .npy or .csv"),
        ("streams.npy -o out.wav", "has no sample rate, so it gives no audio"),
        ("streams.npy -o out.npy --kernels fastest", "fastest"),
        ("streams.npy -o absent/out.npy", "'absent' does not exist"),
        ("streams.npy -o ./streams.npy", "is the input"),
    ],
)
def test_a_refusal_writes_nothing(folder, capsys, arguments, message):
    np.save("streams.npy", np.zeros((2, 4, 3)))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(["run", "tiny.safetensors", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_ports_go_in_and_out_by_name_or_flat(capsys):
    write_bundle(MIXER, "mixer.safetensors")
    inputs = mixer_inputs(5)
    expected = mixer_outputs(inputs)
    np.savez("in.npz", **inputs | {"gain": inputs["gain"].ravel()})
    assert main(["run", "mixer.safetensors", "in.npz", "-o", "out.npz"]) == 0
    with np.load("out.npz") as found:
        np.testing.assert_equal(dict(found), expected)
    np.save("in.npy", flat(inputs))
    assert main(["run", "mixer.safetensors", "in.npy", "-o", "out.npy", "--kernels", "portable"]) == 0
    np.testing.assert_array_equal(np.load("out.npy"), flat(expected))
    np.savez("in.npz", frame=inputs["frame"])
    assert main(["run", "mixer.safetensors", "in.npz"]) == 1
    assert "in.npz: the inputs lack 'word'" in capsys.readouterr().err
    np.savez("in.npz", **inputs | {"gain": np.array([{}])})
    assert main(["run", "mixer.safetensors", "in.npz"]) == 1
    assert "as numpy.savez writes them" in capsys.readouterr().err


@pytest.mark.parametrize(("length", "subtype"), [(1, "FLOAT"), (10 * HOP, "PCM_16"), (10 * HOP + 1, "FLOAT")])
def test_audio_keeps_its_length_to_the_last_sample(length, subtype):
    write_bundle(doubler(), "doubler.safetensors")
    samples = np.random.default_rng(3).integers(-30000, 30000, length) / 32768
    soundfile.write("in.wav", samples, RATE, subtype)
    assert main(["run", "doubler.safetensors", "in.wav", "-o", "out.wav"]) == 0
    assert soundfile.info("out.wav").subtype == subtype
    expected = 2 * samples if subtype == "FLOAT" else np.clip(2 * samples, -1, 32767 / 32768)
    np.testing.assert_allclose(soundfile.read("out.wav")[0], expected, atol=1e-5)


def test_audio_at_another_rate_comes_back_at_that_rate_and_in_phase():
    write_bundle(doubler(), "doubler.safetensors")
    tone = 0.4 * np.sin(np.arange(4411) / 10) * np.hanning(4411)
    soundfile.write("in.wav", tone, 44100, "PCM_24")
    assert main(["run", "doubler.safetensors", "in.wav", "-o", "out.wav"]) == 0
    found, rate = soundfile.read("out.wav")
    assert rate == 44100
    np.testing.assert_allclose(found, 2 * tone, atol=1e-3)


def test_each_port_of_audio_is_a_channel(capsys):
    write_bundle(canceller(), "canceller.safetensors")
    near, far = np.random.default_rng(4).integers(-9000, 9000, (2, 21), np.int16)
    soundfile.write("in.wav", np.stack([near, far], axis=1), RATE)
    assert main(["run", "canceller.safetensors", "in.wav", "-o", "out.wav"]) == 0
    np.testing.assert_array_equal(soundfile.read("out.wav", dtype="int16")[0].T, [near - far, far])
    soundfile.write("mono.wav", near, RATE)
    np.save("mono.npy", near)
    for name, message in (("mono.wav", "one for each of the inputs near, far"), ("mono.npy", "expected [steps, 8]")):
        assert main(["run", "canceller.safetensors", name]) == 1
        assert message in capsys.readouterr().err


def test_inspect_shows_ports_lag_and_what_each_layer_reads(capsys):
    graph = Graph()
    parts = [graph.input("first", 4)]
    for _ in range(120):
        parts.append(graph.map("Tanh", parts[-1]))
    graph.output("sum", graph.reduce("Add", graph.concatenate([parts[0], parts[2], *parts[5:]])))
    for model, lines in (
        (MIXER, ["frame [2, 3]", "word [1], token ids below 7", "peak [1]"]),
        (doubler(), ["16,000 Hz, 2 ms a step; the output lags by 96 samples (6 ms)"]),
        (graph.model(), ["120 map, 1 reduce", "reads input, 1, 4-119", "\n  7  map"]),
    ):
        write_bundle(model, "graph.safetensors")
        assert main(["inspect", "graph.safetensors"]) == 0
        text = capsys.readouterr().out
        assert [line for line in lines if line not in text] == []


def test_columns_pick_from_a_table_or_an_array(capsys):
    real = np.random.default_rng(3).uniform(-0.5, 0.5, (6, 4)).astype(np.float32)
    np.savetxt("in.csv", real, delimiter=",", header="a,b,c,d")
    np.save("in.npy", real)
    expected = MODEL.decode(reference.run(MODEL, MODEL.encode(real[:, [3, 0, 1]])[None])[0], real=True)
    for name, columns in [("in.csv", "d,1,b"), ("in.npy", "4,1,2")]:
        assert main(["run", "tiny.safetensors", name, "--columns", columns, "-o", "out.npy"]) == 0
        np.testing.assert_array_equal(np.load("out.npy"), expected)
    assert main(["run", "tiny.safetensors", "in.csv", "--channel", "1"]) != 0
    assert "has no channels" in capsys.readouterr().err


def test_channel_picks_one_of_two_that_cancel(capsys):
    write_bundle(Model(MODEL.layers, sample_rate=8000), "audio.safetensors")
    samples = np.float32(np.random.default_rng(4).uniform(-0.5, 0.5, 30))
    soundfile.write("in.wav", np.outer(samples, [-1, 1]), 8000, "FLOAT")
    assert main(["run", "audio.safetensors", "in.wav", "--channel", "2", "-o", "out.npy"]) == 0
    expected = MODEL.decode(reference.run(MODEL, MODEL.encode(samples.reshape(1, -1, 3)))[0], real=True)
    np.testing.assert_array_equal(np.load("out.npy"), expected)
    for options, message in [("", "cancel when mixed"), ("--channel 0", "no channel 0"), ("--columns 1", "no columns")]:
        assert main(["run", "audio.safetensors", "in.wav", *options.split()]) != 0
        assert message in capsys.readouterr().err


def test_values_that_are_clipped_inside_the_model_are_counted(capsys):
    write_bundle(DEEP, "deep.safetensors")
    np.save("in.npy", np.tile(np.float32([0, 2, 0, -3]), (5000, 1)))
    assert main(["run", "deep.safetensors", "in.npy", "-o", "out.npy"]) == 0
    assert "10,000 values were clipped" in capsys.readouterr().err


def test_clipped_values_are_counted_on_standard_error(capsys):
    np.save("in.npy", np.float32([[0, 1e3, 0], [-1e3, 0, 0]]))
    assert main(["run", "tiny.safetensors", "in.npy"]) == 0
    printed = capsys.readouterr()
    assert "2 values were clipped" in printed.err
    assert np.loadtxt(io.StringIO(printed.out), delimiter=",").shape == (2, 5)
    np.save("in.npy", np.zeros((2, 3)))
    assert main(["run", "tiny.safetensors", "in.npy"]) == 0
    assert "clipped" not in capsys.readouterr().err
