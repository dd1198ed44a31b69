"""How the importer finds the step and the state of a file, and what it says where it cannot."""

import numpy as np
import onnxruntime
import pytest

from onnx_graphs import graph, lstm
from qlstm import reference
from qlstm.cli import main
from qlstm.convert import Options, convert_file, convert_with_notes
from qlstm.errors import InvalidModel
from qlstm.model import read_bundle

RNG = np.random.default_rng(0)
CACHE = "w = Concat<axis = 1>(past, x) y = ReduceSum<keepdims = 1>(w, one) next = Slice(w, one, end, one)"
CACHE_INPUTS = "float[1, 1] x, float[1, 3] past"


@pytest.fixture
def save(tmp_path):
    def save(*arguments, **options):
        (tmp_path / "m.onnx").write_bytes(graph(*arguments, zero=[0], one=[1], end=[2**40], **options))
        return tmp_path / "m.onnx"

    return save


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def assert_streams_like_the_file(path, model, steps):
    x = normal(1, steps, model.input.size)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x.swapaxes(1, 2)})
    np.testing.assert_allclose(reference.run(model, x), expected.swapaxes(1, 2), atol=1e-5)


def test_a_convolution_that_reaches_far_beyond_the_first_trace_keeps_all_its_past(save):
    path = save("y = Conv<pads = [300, 0], dilations = [150]>(x, K)", "float[1, 2, T] x", K=normal(2, 2, 3))
    assert_streams_like_the_file(path, convert_file(path), 700)


def test_what_pads_the_start_becomes_the_fresh_state(save):
    body = "p = Pad(x, pads, value) y = Conv(p, K)"
    path = save(body, "float[1, 2, T] x", K=normal(2, 2, 3), pads=[0, 0, 2, 0, 0, 0], value=0.75)
    assert_streams_like_the_file(path, convert_file(path), 20)


def test_two_operators_may_pad_one_value_differently(save):
    body = "m = MaxPool<kernel_shape = [3], pads = [2, 0]>(x) c = Conv<pads = [2, 0]>(x, K) y = Add(m, c)"
    path = save(body, "float[1, 2, T] x", K=normal(2, 2, 3))
    assert_streams_like_the_file(path, convert_file(path), 20)


def test_a_recurrence_written_out_for_each_step_goes_on_past_the_files_length(save):
    def unrolled(steps):
        body = f"{', '.join(f'x{t}' for t in range(steps))} = Split<axis = 2, num_outputs = {steps}>(x) "
        for t in range(steps):
            body += f"a{t} = Mul({f'h{t - 1}' if t else 'start'}, decay) b{t} = Add(x{t}, a{t}) h{t} = Tanh(b{t}) "
        body += f"y = Concat<axis = 2>({', '.join(f'h{t}' for t in range(steps))})"
        return save(body, f"float[1, 2, {steps}] x", start=np.zeros((1, 2, 1)), decay=[[0.5], [-0.9]])

    model = convert_file(unrolled(5))
    assert model.feeds_back and model.input.size == 2
    assert_streams_like_the_file(unrolled(12), model, 12)


@pytest.mark.parametrize(
    "body, cause",
    [
        ("y = Conv<pads = [1, 1]>(x, K)", "neither one result for each step"),
        ("y = ReduceMean(x, two)", "depends on the length of the stream"),
        ("c = Conv<pads = [2, 0]>(x, K) y = Softmax<axis = 2>(c)", "cannot run one step at a time"),
        ('p = Pad<mode = "edge">(x, pads) y = Conv(p, K)', "does something else at step"),
    ],
)
def test_what_needs_the_future_or_the_start_is_refused_with_advice_that_works(save, body, cause):
    path = save(body, "float[1, 2, T] x", K=normal(2, 2, 3), two=[2], pads=[0, 0, 2, 0, 0, 0])
    with pytest.raises(InvalidModel, match=f"{cause}.*--shape x=1,2,N"):
        convert_file(path)
    model, x = convert_file(path, Options(shapes={"x": (1, 2, 6)}, hop=12)), normal(1, 2, 6)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(reference.run(model, x.reshape(1, 1, 12)).ravel(), expected.ravel(), atol=1e-5)


def test_a_cache_gets_the_flag_that_makes_it_state(save, tmp_path, capsys):
    path, bundle = save(CACHE, CACHE_INPUTS, "y, next"), tmp_path / "m.safetensors"
    assert main(["convert", str(path), "-o", str(bundle)]) == 1 and not bundle.exists()
    assert "--state past=next" in capsys.readouterr().err
    assert not main(["convert", str(path), "-o", str(bundle), "--state", "past=next"])
    assert reference.run(read_bundle(bundle).model, np.ones((1, 6, 1))).ravel().tolist() == [1, 2, 3, 4, 4, 4]
    assert not main(["convert", str(path), "-o", str(bundle), "--state", "none"])
    assert [port.name for port in read_bundle(bundle).model.inputs] == ["x", "past"]


def test_an_input_that_only_has_an_outputs_shape_stays_a_port_with_a_note(save):
    model, notes = convert_with_notes(save("y = Relu(a) z = Exp(b)", "float[1, 2] a, float[1, 3] b", "y, z"))
    assert [(port.name, port.shape) for port in model.inputs + model.outputs] == [
        *[("a", (2,)), ("b", (3,))],
        *[("y", (2,)), ("z", (3,))],
    ]
    assert len(notes) == 1 and "--state b=z" in notes[0]


def test_an_input_without_the_time_axis_comes_with_every_step(save):
    path = save(
        "c = Conv<pads = [1, 0]>(x, K) y = Mul(c, gain)", "float[1, 1, T] x, float[1] gain", K=np.ones((1, 1, 2))
    )
    assert reference.run(convert_file(path), np.float32([[[1, 2], [3, 10]]])).ravel().tolist() == [2, 40]


def test_set_shape_and_hop_make_a_sliding_step(save, tmp_path):
    path, bundle = (
        save("s = ReduceSum(x, one) y = Mul(s, gain)", "float[B, N] x, float gain"),
        tmp_path / "m.safetensors",
    )
    assert not main(["convert", str(path), "-o", str(bundle), "--set", "gain=2", "--shape", "x=1,5", "--hop", "2"])
    assert reference.run(read_bundle(bundle).model, np.ones((1, 4, 2))).ravel().tolist() == [4, 8, 10, 10]


@pytest.mark.parametrize(
    "options, message",
    [
        (Options(constants={"rate": 1}), "--set names 'rate'"),
        (Options(constants={"past": [1, 2]}), "--set gives 'past'"),
        (Options(shapes={"x": (1, 2)}), "--shape gives 'x'"),
        (Options(states={"past": "y"}), "--state names the output 'y'"),
        (Options(states={"past": "next"}, hop=2), "--hop is 2"),
    ],
)
def test_an_option_that_does_not_fit_the_file_is_refused(save, options, message):
    with pytest.raises(InvalidModel, match=message):
        convert_file(save(CACHE, CACHE_INPUTS, "y, next"), options)


def test_a_misreading_fails_the_self_check_at_any_length(save, monkeypatch):
    from qlstm.convert.core import reading

    def swap(draft, _):
        draft.outputs["y"] = draft.outputs["y"][::-1]

    monkeypatch.setattr(reading, "simplify", swap)
    with pytest.raises(InvalidModel, match="differ from the file's output 'y'"):
        convert_file(save("y = Conv<pads = [2, 0]>(x, K)", "float[1, 2, 2000] x", K=normal(2, 2, 3)))


def test_the_self_check_sees_through_a_saturated_output(save, monkeypatch):
    from qlstm.convert.core import reading

    def swap(draft, _):
        draft.outputs["y"] = draft.outputs["y"][::-1]

    monkeypatch.setattr(reading, "simplify", swap)
    with pytest.raises(InvalidModel, match="differ from the file's output 'y'"):
        convert_file(save("a = Abs(x) m = MatMul(a, K) y = Tanh(m)", "float[1, 8] x", K=[[100.0, 200.0]] * 8))


def test_a_long_file_that_does_something_else_in_its_middle_is_not_streamed(save):
    gain = np.where(np.arange(600) // 100 == 3, 2.0, 1.0)
    path = save("c = Conv<pads = [2, 0]>(x, K) y = Mul(c, gain)", "float[1, 1, 600] x", K=normal(1, 1, 3), gain=gain)
    assert convert_file(path).input.size == 600


def test_an_input_that_starts_both_h_and_c_is_no_state(save):
    path = save(lstm(rest=", , z, z") + "y = Relu(s)", "float[1, 1, 3] x, float[1, 1, 4] z")
    model, x, z = convert_file(path), normal(3, 1, 1, 3), normal(3, 1, 1, 4)
    assert [port.name for port in model.inputs] == ["x", "z"]
    source = onnxruntime.InferenceSession(path)
    expected = [source.run(None, {"x": a, "z": b})[0].ravel() for a, b in zip(x, z, strict=True)]
    np.testing.assert_allclose(
        reference.run(model, np.concatenate([x, z], -1).reshape(1, 3, 7))[0], expected, atol=1e-5
    )


def test_a_hop_that_would_mix_channels_is_refused_with_advice_that_works(save):
    path = save("c = Conv<pads = [1, 1]>(x, K) y = ReduceSum(c, two)", "float[1, 2, 5] x", K=normal(2, 2, 3), two=[2])
    with pytest.raises(InvalidModel, match=r"between the rows of 'x' \[2, 5\].*--window"):
        convert_file(path, Options(hop=2))
    model, x = convert_file(path, Options(window=5)), normal(1, 8, 2)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x[:, -5:].swapaxes(1, 2)})
    np.testing.assert_allclose(reference.run(model, x)[0, -1], expected.ravel(), atol=1e-5)


def test_a_file_that_numbers_its_steps_is_traced_far_enough_to_show_it(save):
    body = "s = Shape(x) n = Gather(s, two) t = Range(first, n, step) k = Div(t, frame) g = Cast<to = 1>(k) "
    body += "c = Conv<pads = [2, 0]>(x, K) y = Add(c, g)"
    with pytest.raises(InvalidModel, match="cannot run one step at a time"):
        convert_file(save(body, "float[1, 1, T] x", K=normal(1, 1, 3), two=2, first=0, step=1, frame=100))
