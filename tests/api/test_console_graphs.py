"""The console with graphs: audio out, ports and many outputs."""

import re

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from browsing import (
    KEY,
    chromium,
    drop,
    save,
    saved_output,
    visit,
    wav_of,
)
from calling import tone
from port_models import HOP, LAG, MIXER, canceller, doubler, flat, mixer_inputs, mixer_outputs
from qlstm.cli import main
from qlstm.model import Graph, write_bundle
from serving import serve, wait_until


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


def spotter():
    """It hears audio, and is neither a denoiser nor a detector."""
    graph = Graph()
    graph.output("y", graph.input("x", 160)[:2] * 2.0)
    return graph.model(16_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = {"mixer": MIXER, "doubler": doubler(), "canceller": canceller(), "which": classifier()}
    for name, model in (models | {"spotter": spotter()}).items():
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
        ("doubler", [999], 16_000, "FLOAT"),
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


@pytest.mark.parametrize(("rate", "saved_as"), [(44_100, (44_100, 2)), (44_101, (16_000, 1))])
def test_saved_audio_keeps_its_rate_and_channels_if_the_server_takes_the_file(page, rate, saved_as):
    drop(page, "doubler", f"{rate}.wav", wav_of(np.outer(tone(440, rate, 0.05), [0.5, 1]), rate))
    expect(page.locator("#trial-status")).to_contain_text(f"{rate}.wav: done")
    found, found_rate = soundfile.read(save(page, "Save WAV").path(), always_2d=True)
    assert (found_rate, found.shape[1]) == saved_as
    expected = np.outer(tone(440, found_rate, 0.05), [1, 2] if found_rate == rate else [1.5])
    np.testing.assert_allclose(found[200:700], expected[200:700], atol=0.01)
    assert ("cannot resample" in page.locator("#trial-notes").text_content()) == (found_rate != rate)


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
    sound = np.float32(0.03 * np.sin(2 * np.pi * 2000 / 16_000 * np.arange(30 * HOP))) + noise(30 * HOP) / 100
    drop(page, "doubler", "tone.wav", wav_of(sound, 16_000))
    np.testing.assert_allclose(saved_output(page).ravel()[LAG:], 2 * sound[:-LAG], atol=2e-4)
    before, after = (page.locator(f"#{each}-spectrogram").evaluate(BRIGHTEST_ROW) for each in ("input", "output"))
    assert before[0] == after[0] == pytest.approx(2000 / 8000, abs=0.02) and after[1] > before[1]

    page.evaluate(KEEP_PLAYED)
    for name, gain in {"Play input": 1, "Play result": 2}.items():
        page.get_by_role("button", name=name).click()
        np.testing.assert_allclose(page.evaluate("played"), gain * sound, atol=2e-4)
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


def listen(page, name):
    """Uses the microphone until it has heard the browser's fake one beep."""
    page.get_by_role("radio", name=name).check()
    page.get_by_role("button", name="Use microphone").click()
    expect(page.locator("#result-title")).to_have_text(f"Microphone through {name}")
    expect(page.locator("#readout")).to_contain_text(re.compile(r"· (1\.[2-9]|[2-9]\.)"))


def test_the_microphone_is_a_call_whose_result_is_lined_up(page, server):
    listen(page, "doubler")
    assert server.metric("qlstm_sessions") == 1 and server.http.get("/v1/sessions").json()["sessions"] == []
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: server.metric("qlstm_sessions") == 0)
    page.evaluate(KEEP_PLAYED)
    page.get_by_role("button", name="Play input").click()
    heard, (saved, rate) = np.float32(page.evaluate("played")), soundfile.read(save(page, "Save WAV").path())
    assert rate == 16_000 and len(saved) == len(heard) - LAG - HOP and heard.max() > 0.01
    np.testing.assert_allclose(saved, 2 * heard[: len(saved)], atol=2e-3)


def test_other_audio_models_hear_the_microphone_through_a_session(page, server):
    listen(page, "spotter")
    assert len(server.http.get("/v1/sessions").json()["sessions"]) == 1
    page.get_by_role("button", name="Stop").click()


def test_the_microphone_works_with_any_key_and_says_why_a_call_ended(browser, tmp_path):
    write_bundle(doubler(), tmp_path / "doubler.safetensors")
    unfit = "no/subprotocol/holds/this=="
    with serve(tmp_path, "--api-key", f"ann:{unfit},bob:{KEY}") as keyed, visit(browser, keyed) as page:
        for key, listed in ((unfit, 1), (KEY, 0)):
            if key == KEY:
                page.get_by_role("button", name="Sign out").click()
                page.reload()  # Or the first run's readout would pass for the second's.
            page.get_by_label("API key").fill(key)
            page.get_by_label("API key").press("Enter")
            listen(page, "doubler")
            sessions = keyed.http.get("/v1/sessions", headers={"authorization": f"Bearer {key}"}).json()["sessions"]
            assert len(sessions) == listed
        keyed.process.terminate()
        expect(page.locator("#trial-error")).to_contain_text("shutting down")
        assert soundfile.info(save(page, "Save WAV").path()).duration > 1
