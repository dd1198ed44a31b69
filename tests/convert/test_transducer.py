"""A recogniser's folder becomes one model, or is refused with its cause. tests/system compares it with sherpa-onnx."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from qlstm import reference
from qlstm.cli import main
from qlstm.convert import convert_file
from qlstm.convert.accuracy import convert_precision
from qlstm.convert.quantize.speech import MOST_SECONDS, edit_distance, equal_pieces
from qlstm.errors import InvalidModel
from qlstm.model import IntegerLstm, Lstm, bundle_bytes
from qlstm.tokens import text_of
from spoken_digits import HELD_OUT_VOICES, TRAINING_VOICES, spoken_digits

DIGITS = Path(__file__).parents[1] / "fixtures/digits"
needs_voices = pytest.mark.skipif(not (shutil.which("espeak-ng") and shutil.which("flite")), reason="no synthesisers")


@pytest.fixture(scope="module")
def digits():
    return convert_file(DIGITS)


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(DIGITS, tmp_path / "model"))


def set_metadata(folder, part, **values):
    (path,) = folder.glob(f"{part}*.onnx")
    model = onnx.load(path)
    metadata = {each.key: each.value for each in model.metadata_props} | values
    del model.metadata_props[:]
    onnx.helper.set_model_props(model, {key: value for key, value in metadata.items() if value is not None})
    onnx.save(model, path)


def steps_of(samples, steps):
    return np.pad(samples, (0, 640 * steps - len(samples))).reshape(steps, 640)


def share_right(model, spoken):
    ids = reference.run(model, np.stack([steps_of(samples, 160) for samples, _ in spoken]))
    heard = [text_of(model.tokens, each.ravel().tolist()).split() for each in ids]
    wrong = sum(edit_distance(words, found) for (_, words), found in zip(spoken, heard, strict=True))
    return 1 - wrong / sum(len(words) for _, words in spoken)


def test_a_step_is_40_ms_and_gives_one_id(digits):
    assert (digits.sample_rate, digits.input.size, digits.lag) == (16000, 640, 1280)
    assert (digits.output.dtype, digits.output.size, digits.tokens[0]) == ("int32", 1, "<blk>")
    assert {layer.idle_steps for layer in digits.layers if isinstance(layer, Lstm)} == {2}


@pytest.mark.slow
@needs_voices
def test_words_are_right_in_a_new_voice_and_stay_so_in_int8(digits):
    calibration = [steps_of(spoken_digits(voice, 0)[0], 130) for voice in TRAINING_VOICES[::17]]
    rounded, report = convert_precision(digits, "int8", calibration, min_snr=20)
    assert all(isinstance(layer, IntegerLstm) for layer in rounded.layers if isinstance(layer, Lstm))
    assert report.errors.words.words >= 15 and "Words that differ from the source's" in str(report)
    assert report.errors.words.differing <= 1
    spoken = [spoken_digits(HELD_OUT_VOICES[-1], seed, count=7) for seed in range(30)]
    exact = share_right(digits, spoken)
    assert exact >= 0.95
    assert share_right(rounded, spoken) >= exact - 0.01  # Two words; benchmarks/digits.py measures on far more.


def test_a_long_calibration_is_sampled_throughout(digits):
    streams = [np.full((steps, 640), number, np.float32) for number, steps in enumerate([20_000, 3, 20_000])]
    pieces = equal_pieces(digits, streams)
    assert sum(map(len, pieces)) == 25 * MOST_SECONDS and len({len(each) for each in pieces}) == 1
    assert [pieces[0][0, 0], pieces[-1][-1, 0]] == [0, 2]


@pytest.mark.parametrize(("one", "other", "distance"), [("abc", "abc", 0), ("abc", "", 3), ("kitten", "sitting", 3)])
def test_edit_distance(one, other, distance):
    assert edit_distance(one, other) == edit_distance(other, one) == distance


def test_a_folder_as_people_keep_it_gives_the_same_bundle(digits, folder):
    tokens = folder / "tokens.txt"
    lines = tokens.read_text(encoding="utf-8").replace(" ", "\t").splitlines()
    tokens.write_bytes("\r\n".join(["", *lines[::-1], ""]).encode("utf-8-sig"))
    for path in folder.glob("*.onnx"):
        path.with_suffix(".int8.onnx").write_bytes(b"never read")
        path.rename(path.with_name(path.name.upper()))
    assert bundle_bytes(convert_file(folder)) == bundle_bytes(digits)


def test_weights_that_are_listed_as_inputs_give_the_same_bundle(digits, folder):
    for path in folder.glob("*.onnx"):
        model = onnx.load(path)
        for each in model.graph.initializer:
            model.graph.input.append(onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims))
        onnx.save(model, path)
    assert bundle_bytes(convert_file(folder)) == bundle_bytes(digits)


def _write_encoder_of_two_frames(folder):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        encoder (float[N, 2, 80] x, float[1, N, 3] h, float[1, N, 3] c)
            => (float[2, 1, N, 3] y, float[1, N, 3] new_h, float[1, N, 3] new_c) {
            frames = Transpose <perm = [1, 0, 2]> (x)
            y, new_h, new_c = LSTM <hidden_size = 3> (frames, W, R, "", "", h, c)
        }""")
    for name, columns in (("W", 80), ("R", 3)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((1, 12, columns), 0.1, np.float32), name))
    onnx.save(model, next(folder.glob("encoder*")))
    set_metadata(folder, "encoder", model_type="lstm", T="2", decode_chunk_len="2")


def _replace_tokens(folder, change):
    path = folder / "tokens.txt"
    path.write_text("\n".join(change(path.read_text(encoding="utf-8").splitlines())), encoding="utf-8")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: set_metadata(f, "encoder", model_type="zipformer2"), r"encoder.*onnx: is a 'zipformer2' encoder"),
        (lambda f: set_metadata(f, "encoder", model_type=None), "has no model_type"),
        (lambda f: set_metadata(f, "encoder", T="13"), "takes 9 frames; expected the 13"),
        (lambda f: set_metadata(f, "encoder", decode_chunk_len="many"), "decode_chunk_len='many'"),
        (_write_encoder_of_two_frames, "encoder.*onnx: has a recurrent operator .* takes several frames"),
        (lambda f: set_metadata(f, "decoder", context_size="3"), "embeds the last 3 token ids"),
        (lambda f: (f / "tokens.txt").unlink(), "found no tokens.txt"),
        (lambda f: shutil.copy(next(f.glob("joiner*")), f / "joiner-2.onnx"), "joiner-2.onnx and joiner-epoch"),
        (lambda f: shutil.copy(next(f.glob("decoder*")), next(f.glob("joiner*"))), "joiner.*onnx: takes 2 values"),
        (lambda f: _replace_tokens(f, lambda lines: lines[:5]), "tokens.txt: has no token with the id 5"),
        (lambda f: _replace_tokens(f, lambda lines: [*lines, "X 90"]), "Is it another model's list"),
        (lambda f: _replace_tokens(f, lambda lines: [*lines, "X 3"]), "an id that no other has"),
    ],
)
def test_other_files_are_refused_by_name(folder, spoil, message):
    spoil(folder)
    with pytest.raises(InvalidModel, match=message):
        convert_file(folder)


def test_an_archive_or_the_folder_around_it_is_refused_with_what_to_give(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidModel, match=r"or a recogniser's folder\. Unpack it first$"):
        convert_file(shutil.make_archive("model", "bztar", DIGITS))
    with pytest.raises(InvalidModel, match=r"^\.: found no encoder"):
        convert_file(".")


@pytest.mark.parametrize("option", [["--hop", "160"], ["--sample-rate", "8000"]])
def test_a_folder_takes_no_options_on_reading(tmp_path, option, capsys):
    assert main(["convert", str(DIGITS), "-o", str(tmp_path / "a.safetensors"), *option])
    assert "expected none" in capsys.readouterr().err and not list(tmp_path.iterdir())
