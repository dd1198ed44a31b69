"""The console with graphs: audio out, ports and many outputs."""

import re

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from browsing import (
    KEY,
    choose,
    chromium,
    drop,
    save,
    saved_output,
    try_sample,
    visit,
    wav_of,
)
from calling import limiter, loudness, tone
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


def chatterer():
    """A recogniser that gives a word for each 40 ms, whatever it hears."""
    graph = Graph()
    graph.output("ids", graph.argmax(graph.input("x", 640)[:2].reshape(1, 2) * 0.0 + np.float32([0, 1])).reshape(1))
    return graph.model(16_000, 0, ["<blk>", "▁<b>word"])


def spotter():
    """It hears audio, and is neither a denoiser nor a detector."""
    graph = Graph()
    graph.output("y", graph.input("x", 160)[:2] * 2.0)
    return graph.model(16_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = {"mixer": MIXER, "doubler": doubler(), "canceller": canceller(), "which": classifier()}
    models |= {"spotter": spotter(), "loud": loudness(), "chatterer": chatterer(), "limiter": limiter(on_device=True)}
    for name, model in models.items():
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
    expect(page.locator("#ports td")).to_contain_text(["frame", "2 \u00d7 3", "word", "7 tokens", "total", "peak"])
    expect(page.locator("#layers tr")).to_have_count(1 + len(MIXER.layers))
    try_sample(page, "mixer")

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


def test_saved_audio_keeps_its_rate_and_channels_and_follows_the_strength(page):
    sound = np.outer(tone(440, 44_100, 0.05), [-1, 1])
    drop(page, "doubler", "stereo.wav", wav_of(sound, 44_100))
    for strength, gain in {"50": 1.5, "100": 2}.items():  # Later tests get the strength of the last result.
        page.get_by_label("Strength").fill(strength)
        expect(page.locator("#trial-status")).to_contain_text("stereo.wav: done")
        found, rate = soundfile.read(save(page, "Save WAV").path())
        assert rate == 44_100
        np.testing.assert_allclose(found[200:700], gain * sound[200:700], atol=0.01)


def test_a_recordings_clipped_values_are_reported(page):
    drop(page, "limiter", "loud.wav", wav_of(np.tile([0.9, 0, -0.9, 0], 100), 16_000))
    expect(page.locator("#result-note")).to_contain_text("200 values clipped")


def test_channels_that_cancel_are_refused_where_the_page_mixes_them(page):
    drop(page, "spotter", "a.wav", wav_of(np.outer(tone(440, 16_000, 0.05), [1, -1]), 16_000))
    expect(page.locator("#trial-error")).to_contain_text("cancel when mixed")


SHADED = """(canvas) => [0.25, 0.75].map((share) => {
    const [red, green] = canvas.getContext("2d").getImageData(share * canvas.width, 30, 1, 1).data;
    return green > red + 50;
})"""


def test_speech_is_shaded_and_listed(page):
    sound = np.pad(tone(440, 16_000, 1, 0.44), (16_000, 0))
    sound[0] = 1  # The waveform is scaled to this click, which leaves room above the tone.
    drop(page, "loud", "turn.wav", wav_of(sound, 16_000))
    expect(page.locator("#found")).to_have_text("Speech from 1.0 to 2.0 s")
    wait_until(lambda: page.locator("#plot").evaluate(SHADED) == [False, True])


def test_a_recognisers_text_is_shown_as_text_for_a_file_and_the_microphone(page):
    drop(page, "chatterer", "a.wav", wav_of(noise(1280), 16_000))
    expect(page.locator("#found")).to_contain_text("<b>word <b>word")
    expect(page.locator(".model:has(:checked)")).to_contain_text("Transcribes 16 kHz audio")
    page.get_by_role("button", name="Use microphone").click()
    expect(page.locator("#result-title")).to_have_text("Microphone through chatterer")
    expect(page.locator("#found")).to_contain_text("<b>word <b>word")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#trial-status")).to_contain_text("Microphone: done")
    assert page.locator("main b").count() == 0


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
    expect(page.locator("#result-title")).to_have_text("tone.wav through doubler")
    expect(page.locator("#readout")).to_contain_text("Step 29")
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
    expect(page.locator("#cursor")).to_be_visible()
    expect(page.get_by_label("Position in time")).to_have_value("17")
    page.get_by_role("button", name="Show all").click()
    step_at_the_left(0)
    width = pictures.bounding_box()["width"]
    ends = [{"x": x, "y": 50} for x in (44 + (width - 48) * 2 / 3, width - 4)]
    pictures.drag_to(pictures, source_position=ends[0], target_position=ends[1])
    step_at_the_left(18)


def listen(page, name):
    """Uses the microphone until it has heard the browser's fake one beep."""
    choose(page, name)
    page.get_by_role("button", name="Use microphone").click()
    expect(page.locator("#result-title")).to_have_text(f"Microphone through {name}")
    expect(page.locator("#readout")).to_contain_text(re.compile(r"· (1\.[2-9]|[2-9]\.)"))


def test_the_microphone_is_a_call_whose_result_is_lined_up(page, server):
    listen(page, "doubler")
    expect(page.locator("#readout")).to_contain_text(re.compile(r"Result: -?\d+ dB"))
    assert server.metric("qlstm_sessions") == 1 and server.http.get("/v1/sessions").json()["sessions"] == []
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: server.metric("qlstm_sessions") == 0)
    page.evaluate(KEEP_PLAYED)
    page.get_by_role("button", name="Play input").click()
    heard, (saved, rate) = np.float32(page.evaluate("played")), soundfile.read(save(page, "Save WAV").path())
    assert rate == 16_000 and len(saved) == len(heard) - LAG - HOP and heard.max() > 0.01
    np.testing.assert_allclose(saved, 2 * heard[: len(saved)], atol=2e-3)


def test_the_strength_of_a_call_changes_as_it_runs(page):
    with page.expect_websocket() as opening:
        choose(page, "doubler")
        page.get_by_role("button", name="Use microphone").click()
    expect(page.locator("#trial-status")).to_have_text("Microphone: listening")
    with opening.value.expect_event("framesent", lambda sent: sent == '{"type":"set","strength":0.25}'):
        page.get_by_label("Strength").fill("25")
    expect(page.locator("#trial-status")).to_have_text("Microphone: listening")
    page.get_by_role("button", name="Stop").click()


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
