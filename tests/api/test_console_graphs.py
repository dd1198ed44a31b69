"""The console with graphs: audio out, ports and many outputs. And the routes that read and write its WAV files."""

import io

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from browsing import (
    TONE,
    chromium,
    drop,
    save,
    saved_output,
    visit,
    wav_of,
)
from port_models import HOP, LAG, MIXER, canceller, doubler, flat, mixer_inputs, mixer_outputs
from qlstm.cli import main
from qlstm.model import Graph, write_bundle
from serving import error_of, serve


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


def classifier():
    """Its answer is the one of 20 outputs that is nearest to its input."""
    graph = Graph()
    distance = graph.input("x", 1) - np.arange(20, dtype=np.float32)
    graph.output("<b>class", distance * distance * -1.0)
    return graph.model()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in {"mixer": MIXER, "doubler": doubler(), "canceller": canceller(), "which": classifier()}.items():
        write_bundle(model, folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--max-sessions", 32) as started:
        yield started
        assert "Traceback" not in started.log


@pytest.fixture(scope="module")
def page(browser, server):
    with visit(browser, server) as opened:
        yield opened


def noise(*shape):
    return np.random.default_rng(0).uniform(-0.2, 0.2, shape).astype(np.float32)


def test_graphs_show_their_ports_and_run_with_them_flattened(page):
    inputs = mixer_inputs(4)
    drop(page, "mixer", "steps.csv", "\n".join(",".join(map(str, row)) for row in flat(inputs)))
    np.testing.assert_array_equal(saved_output(page), flat(mixer_outputs(inputs)))
    card = page.locator(".model:has(:checked)")
    expect(card.locator(".ports td")).to_contain_text(["frame", "2 \u00d7 3", "word", "7 tokens", "total", "peak"])
    expect(card.locator(".layers tr")).to_have_count(1 + len(MIXER.layers))

    drop(page, "canceller", "noisy.wav", wav_of(noise(320), 16000))
    expect(page.locator("#trial-error")).to_contain_text("one for each of the inputs near, far")
    expect(page.locator("#microphone")).to_be_hidden()


@pytest.mark.parametrize(
    ("name", "shape", "rate", "subtype"),
    [
        ("doubler", [333], 16_000, "PCM_16"),
        ("doubler", [999], 44_100, "FLOAT"),
        ("canceller", [30, 2], 16_000, "FLOAT"),
    ],
)
def test_saved_audio_is_that_of_qlstm_run(page, folder, tmp_path, name, shape, rate, subtype):
    given, written = tmp_path / "noisy.wav", tmp_path / "clean.wav"
    given.write_bytes(wav_of(noise(*shape), rate, subtype))
    assert not main(["run", str(folder / f"{name}.safetensors"), str(given), "-o", str(written)])
    drop(page, name, "noisy.wav", given.read_bytes())
    expect(page.locator("#trial-status")).to_contain_text("noisy.wav: done")
    saved = save(page, "Save WAV")
    assert saved.suggested_filename == "noisy-output.wav"
    assert (soundfile.info(saved.path()).samplerate, soundfile.info(saved.path()).subtype) == (rate, subtype)
    np.testing.assert_allclose(soundfile.read(saved.path())[0], soundfile.read(written)[0], atol=1e-6)


BRIGHTEST_ROW = """(canvas) => {
    const { data } = canvas.getContext("2d").getImageData(canvas.width / 2, 0, 1, canvas.height);
    const greens = [...data].filter((_, index) => index % 4 === 1);
    return [1 - greens.indexOf(Math.max(...greens)) / canvas.height, Math.max(...greens)];
}"""
KEEP_PLAYED = """() => {
    const { start } = AudioBufferSourceNode.prototype;
    AudioBufferSourceNode.prototype.start = function () {
        window.played = [...this.buffer.getChannelData(0)];
        start.call(this);
    };
}"""


def test_audio_is_played_without_its_lag_and_shown_as_spectrograms(page):
    tone = np.float32(0.03 * np.sin(2 * np.pi * 2000 / 16_000 * np.arange(30 * HOP))) + noise(30 * HOP) / 100
    drop(page, "doubler", "tone.wav", wav_of(tone, 16_000))
    np.testing.assert_allclose(saved_output(page).ravel()[LAG:], 2 * tone[:-LAG], atol=2e-4)
    before, after = (page.locator(f"#{each}-spectrogram").evaluate(BRIGHTEST_ROW) for each in ("input", "output"))
    assert before[0] == after[0] == pytest.approx(2000 / 8000, abs=0.02) and after[1] > before[1]

    page.evaluate(KEEP_PLAYED)
    for name, gain in {"Play input": 1, "Play result": 2}.items():
        page.get_by_role("button", name=name).click()
        np.testing.assert_allclose(page.evaluate("played"), gain * tone, atol=2e-4)
        expect(page.get_by_role("button", name=name)).to_have_attribute("aria-pressed", "false")


def test_a_classifiers_answer_is_drawn_and_can_be_zoomed_into_and_read(page):
    drop(page, "which", "x.csv", "12\n" * 9 + "15\n" * 9 + "17\n" * 9)
    readout, pictures = page.locator("#readout"), page.locator("#pictures")
    expect(readout.locator("li")).to_contain_text(["Step 26", "[12]: -25", "[15]: -4", "Greatest is <b>class[17]: 0"])
    for text, shown in {"20": "from 0 to 19", "8-9, 19": ""}.items():
        page.get_by_label("Outputs").fill(text)
        page.get_by_label("Outputs").press("Enter")
        expect(page.locator("#outputs-error")).to_contain_text(shown)
    expect(readout.locator(".dot")).to_have_text(["<b>class[8]: -81", "<b>class[9]: -64", "<b>class[19]: -4"])

    def step_at_the_left(expected):
        pictures.hover(position={"x": 46, "y": 50})
        expect(readout.locator("li").first).to_have_text(f"Step {expected}")

    page.get_by_role("button", name="Zoom in").click()
    step_at_the_left(9)
    page.get_by_label("Position in time").fill("18")
    step_at_the_left(18)
    pictures.press("ArrowLeft")
    expect(readout).to_contain_text("Greatest is <b>class[15]")
    page.get_by_role("button", name="Show all").click()
    step_at_the_left(0)
    width = pictures.bounding_box()["width"]
    ends = [{"x": x, "y": 50} for x in (44 + (width - 48) * 2 / 3, width - 4)]
    pictures.drag_to(pictures, source_position=ends[0], target_position=ends[1])
    step_at_the_left(18)


def test_the_wav_routes_refuse_what_is_malformed_or_would_grow_too_large(server):
    def refusal(path, content, status):
        return error_of(server.http.post(f"/v1/models/{path}", content=content), status)

    assert "takes no audio" in refusal("mixer/wav", wav_of(TONE, 16_000), 422)["error"]
    assert refusal("doubler/wav", wav_of(np.full(9, np.nan), 16_000), 422)["code"] == "not_finite"
    assert refusal("doubler/wav", wav_of(np.zeros(2_200_000), 1000, "PCM_U8"), 413)["code"] == "too_large"
    assert refusal("doubler/wav", wav_of(TONE[:1], 16_000) * 9000, 413)["code"] == "too_large"
    packed = io.BytesIO()
    with soundfile.SoundFile(packed, "w", 48_000, 8, format="FLAC") as file:
        for _ in range(65):
            file.write(np.zeros((1 << 16, 8), np.int16))
    assert refusal("doubler/wav", packed.getvalue(), 413)["code"] == "too_large"

    step, form = bytes(4 * HOP), "wav/output?samples={}&sample_rate={}".format
    assert "gives no audio" in refusal(f"mixer/{form(1, 16_000)}", step, 422)["error"]
    assert refusal(f"doubler/{form(1, 16_000)}", step[1:], 422)["code"] == "wrong_shape"
    assert refusal(f"doubler/{form(1, 16_000)}", b"\xff" * len(step), 422)["code"] == "not_finite"
    assert "at least 1000 Hz" in refusal(f"doubler/{form(1, 1)}", step, 422)["error"]
    assert refusal(f"doubler/{form(10**9, 16_000)}", step, 413)["code"] == "too_large"
    assert refusal(f"doubler/{form(1, 768_000)}", step * 30_000, 413)["code"] == "too_large"
    short = server.http.post(f"/v1/models/doubler/{form(5, 8000)}", content=step)  # It ends within the lag.
    assert soundfile.read(io.BytesIO(short.content))[0].tolist() == [0] * 5
