"""Input files as people save them give the clean file's values, or an error that names the cause."""

import io

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from qlstm.errors import InvalidInput
from qlstm.files import read_input, read_streams, write_csv, write_output
from qlstm.files.table import Inputs, read_table
from qlstm.model import FloatActivation, Model, Signal

CLEAN = [[0.5, -1.25, 3], [1e-3, 2, -0.75]]


def model_of(size, sample_rate=None):
    return Model([FloatActivation(input=Signal(size), output=Signal(size), function="relu")], sample_rate)


@pytest.fixture
def read_csv(tmp_path):
    def read(content, model):
        path = tmp_path / "Steps.CSV"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_input(path, model)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1.25,3\n1e-3,2,-0.75\n",
        "0,5;-1,25;3\n1E-03;2;-0,75",
        "0.5;-1.25;3\n0.001;2;-0.75\n",
        "0,5\t-1,25\t3\n0,001\t2\t-0,75\n",
        "  0.5  -1.25   3\n.001 +2 \N{MINUS SIGN}0.75\n",
        "0.5, -1.25, 3\r1e-3, 2, -0.75\r",
        '"0,5","-1,25",3\n"0,001",2,"-0,75"\n',
        "\ufeff0.5,-1.25,3\r\n1e-3,2,-0.75\r\n",
        "\n\n0.5,-1.25,3,,\n,,,,\n  \n1e-3,2,-0.75,,\n\n",
        "# x1, x2, x3\n0.5,-1.25,3\n1e-3,2,-0.75\n",
        "Run 7, left sensor;;\n2024-05-01;;\n\nx;y;z (m/s²)\n0,5;-1,25;3\n0,001;2;-0,75\n",
        "sep=;\n0,5;-1,25;3\n0,001;2;-0,75\n",
    ],
)
def test_csv_as_people_save_it(read_csv, text):
    np.testing.assert_array_equal(read_csv(text, model_of(3)), np.float32(CLEAN))


@pytest.mark.parametrize(
    ("content", "size", "message"),
    [
        ("", 2, "no row of numbers"),
        ("x,y\n", 2, "no row of numbers"),
        ("1,,3\n4,5,6\n", 3, "line 1, column 2 is empty"),
        ("x,y\n1,oops\n4,5\n", 2, "line 2, column 2 holds 'oops'"),
        ("NaN,NaN\n4,5\n", 2, "line 1, column 1 holds 'NaN'"),
        ("x\n#DIV/0!\n4\n", 1, "line 2, column 1 holds '#DIV/0!'"),
        ("x\nabout 0.5\n4\n", 1, "line 2, column 1 holds 'about 0.5'"),
        ('x\n""\n4\n', 1, "line 2 is empty"),
        ("1\n2\n\n4\n", 1, "line 3 is empty"),
        ("5%\n4\n", 1, "line 1, column 1 holds '5%'"),
        ("1,2\n3\n", 2, "line 2 has 1 values; expected 2"),
        ("1,2\nTotal,2\n", 2, "line 2 starts with 'Total'"),
        (",x,y\n0,1.5,2.5\n", 2, "column of times or row numbers"),
        ("0,5\n1,5\n", 1, "If commas mark decimals"),
        ("1.234;5\n6;7\n", 2, "decimals or for thousands"),
        ('"1,234",5\n6,7\n', 2, "decimals or for thousands"),
        ("1.234;5,5\n", 2, "one decimal mark"),
        ("1.234,5;5\n", 2, "holds '1.234,5'"),
        ("0,1\n0.5,2.0\n", 2, "may be a header"),
        ("1e40,1\n", 2, "infinity"),
        ("1,2\n".encode("utf-16-le"), 2, "UTF-16 with a BOM"),
    ],
)
def test_csv_that_would_take_a_guess_is_refused(read_csv, content, size, message):
    with pytest.raises(InvalidInput, match=r"Steps\.CSV") as raised:
        read_csv(content, model_of(size))
    assert message in str(raised.value)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=6, max_size=6),
    st.sampled_from([(1, ",", "."), (2, ",", "."), (3, ";", ","), (2, "\t", "."), (6, " ", ".")]),
)
def test_written_csv_reads_back_exactly_in_any_dialect(numbers, dialect):
    width, separator, mark = dialect
    values, file = np.float32(numbers).reshape(-1, width), io.StringIO()
    write_csv(file, values)
    text = file.getvalue().translate({ord(","): separator, ord("."): mark})
    np.testing.assert_array_equal(read_table(text, Inputs(width)).values, values)


def test_npy_shapes(tmp_path):
    path, values = tmp_path / "steps.NPY", np.arange(24, dtype=">f8").reshape(2, 4, 3)
    write_output(path, np.asfortranarray(values))
    np.testing.assert_array_equal(read_streams(path, model_of(3)), values)
    write_output(path, values[0, 0])
    assert [read_input(path, model_of(size)).shape for size in (1, 3)] == [(3, 1), (1, 3)]
    with pytest.raises(InvalidInput, match=r"shape \[3\]; expected \[steps, 2\]"):
        read_input(path, model_of(2))


def test_npy_that_is_pickled_cut_off_or_empty_is_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    np.save(tmp_path / "empty.npy", np.zeros((0, 3)))
    np.save(tmp_path / "cut.npy", np.zeros((9, 3)))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-8])
    (tmp_path / "text.npy").write_text("1,2,3")
    for path in tmp_path.iterdir():
        with pytest.raises(InvalidInput, match=f"{path.name}: .*expected"):
            read_input(path, model_of(3))


def tone(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate)


@pytest.mark.parametrize(
    ("rate", "subtype", "gains", "tolerance"),
    [
        (16000, "PCM_16", [1], 1e-4),
        (16000, "PCM_U8", [1], 1e-2),
        (16000, "FLOAT", [0.5, 1.5], 1e-6),
        (48000, "PCM_24", [2, 0], 1e-4),
        (44100, "PCM_32", [1], 1e-4),
        (8000, "ULAW", [1], 2e-2),
    ],
)
def test_wav_gives_mono_at_the_models_rate(tmp_path, rate, subtype, gains, tolerance):
    soundfile.write(tmp_path / "tone.wav", np.outer(tone(rate), gains), rate, subtype)
    steps = read_input(tmp_path / "tone.wav", model_of(512, 16000))
    assert steps.shape == (8, 512)
    inside = slice(200, 3800)  # Resampling rings where the tone starts and stops.
    np.testing.assert_allclose(steps.ravel()[inside], tone(16000)[inside], atol=tolerance)
    assert not steps.ravel()[4000:].any()


def test_samples_in_npy_and_csv_are_cut_into_steps(tmp_path, read_csv):
    model, expected = model_of(2, 8000), [[0.5, -0.25], [0.125, 0]]
    np.save(tmp_path / "pcm.npy", np.int16([16384, -8192, 4096]))
    assert model.encode(read_input(tmp_path / "pcm.npy", model)).tolist() == expected
    assert read_csv("0.5\n-0.25\n0.125\n", model).tolist() == expected
    with pytest.raises(InvalidInput, match="divide it by 32768"):
        read_csv("16384\n-8192\n", model)


def test_wav_refusals(tmp_path):
    soundfile.write(tmp_path / "slow.wav", np.zeros(10), 1)
    soundfile.write(tmp_path / "fast.wav", np.zeros(10), 2_000_000_000)
    (tmp_path / "text.wav").write_text("<html>")
    for name, rate, message in [
        ("slow.wav", None, "--sample-rate"),
        ("slow.wav", 16000, "1 Hz; expected at least 1000 Hz"),
        ("fast.wav", 16000, "2000000000 Hz; expected at most 768000 Hz"),
        ("text.wav", 16000, "expected a WAV, FLAC"),
        ("text.wav", None, "expected one of .npy"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            read_input(tmp_path / name, model_of(4, rate))
