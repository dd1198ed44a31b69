"""`qlstm run` gives what the reference gives."""

import io

import numpy as np
import pytest

from qlstm import reference
from qlstm.cli import main
from qlstm.model import Model, write_bundle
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
