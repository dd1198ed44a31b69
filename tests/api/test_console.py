"""The console in headless Chromium against real servers, and the two routes that exist for it."""

import io
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from port_models import LAG, MIXER, canceller, doubler, flat, mixer_inputs, mixer_outputs
from qlstm import reference
from qlstm.model import Model, Signal, write_bundle
from qlstm.sessions.durability.snapshot import Snapshot
from random_models import random_float_lstm, random_integer_dense, random_integer_lstm
from serving import error_of, serve, wait_until

RNG = np.random.default_rng(0)
MARKUP = '<img src=x onerror=alert(1)> & "50%" #1?'
TABLE = Model([random_integer_lstm(RNG, 3, 8, input=Signal(3, "int8", 1 / 32), cell_scale=2.0**-11)])
HEARING = random_integer_lstm(RNG, 160, 8, input=Signal(160, "int8", 1 / 128))
AUDIO = Model([HEARING, random_integer_dense(RNG, HEARING.output, 1)], sample_rate=16_000)
FLOAT = Model([random_float_lstm(RNG, 3, 4)])
STEPS = np.float32([[0.5, -1.25, 3], [0.001, 2, -0.75], [1.5, 0, -2]])
TONE = np.float32(0.5 * np.sin(np.arange(800) / 5))
KEY = "a-key-of-enough-length"
BROWSER_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
]
DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.getElementById("trial").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
COUNT_COLOURS = """(canvas) => new Set(new Uint32Array(
    canvas.getContext("2d").getImageData(50, 0, canvas.width - 50, canvas.height).data.buffer)).size"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in {MARKUP: TABLE, "audio": AUDIO, "float": FLOAT}.items():
        write_bundle(model, folder / f"{name}.safetensors")
    (folder / "<b>cut.safetensors").write_bytes(b"cut off")
    with serve(folder) as started:
        yield started
        assert "Traceback" not in started.log


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("Chromium is not installed")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS) as opened,
    ):
        yield opened


@contextmanager
def visit(browser, server):
    """The console, which must log no error but the server's refusals, and ask nothing of another site."""
    problems, urls = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        yield page
    expected = re.compile(
        r"Failed to load resource: .*(status of (401|422)|ERR_CONNECTION)|Canvas2D: Multiple readback"
    )
    assert [problem for problem in problems if not expected.match(problem)] == []
    assert [url for url in urls if not url.startswith(server.url + "/") or KEY in url] == []


@pytest.fixture(scope="module")
def shared_page(browser, server):
    with visit(browser, server) as page:
        yield page


@pytest.fixture
def page(shared_page, server):
    """Each test must leave no session behind."""
    yield shared_page
    wait_until(lambda: server.metric("qlstm_sessions") == 0, 10)


def drop(page, model, name, content):
    page.get_by_role("radio", name=re.compile("^" + re.escape(model[:4]))).check()
    page.evaluate(DROP, [name, list(content.encode() if isinstance(content, str) else content)])


def saved_output(page):
    with page.expect_download() as saving:
        page.get_by_role("button", name="Save output").click()
    return np.loadtxt(saving.value.path(), np.float32, delimiter=",", ndmin=2)


def real_output(model, steps):
    return model.decode(reference.run(model, model.encode(steps)[None])[0], real=True)


def wav_of(samples, rate):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, "FLOAT", format="WAV")
    return file.getvalue()


def test_the_page_shows_the_device_and_models_with_their_names_as_text(page, server):
    expect(page.locator("#device")).to_contain_text(server.http.get("/healthz").json()["device"])
    expect(page.locator(".model strong")).to_have_text([MARKUP, "audio", "float"])
    expect(page.locator("#trial-title")).to_have_text(f"Try {MARKUP}")
    first = page.locator(".model").first
    expect(first).to_contain_text(server.http.get("/v1/models").json()["models"][0]["version"])
    expect(first.locator("td")).to_contain_text(["lstm", "int8", "3 → 8"])
    expect(page.locator("#broken")).to_contain_text("<b>cut did not load")
    assert page.locator("main img, main b").count() == 0
    assert "default-src 'none'" in server.http.get("/").headers["content-security-policy"]

    first.get_by_role("radio").press("ArrowDown")
    expect(page.locator("#trial-title")).to_have_text("Try audio")


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1.25,3\n0.001,2,-0.75\n1.5,0,-2\n",
        "\ufeff0,5;-1,25;3\r\n0,001;2;-0,75\r\n1,5;0;-2\r\n",
        "Run 7, left sensor\n\nx,y,z\n0.5,-1.25,3\n\n,,\n1e-3,2,-0.75\n1.5,0,-2\n\n",
    ],
)
def test_csv_as_people_save_it_gives_the_clean_result(page, text):
    drop(page, MARKUP, "<i>Steps.CSV", text)
    expect(page.locator("#trial-status")).to_have_text("<i>Steps.CSV: done, 3 steps")
    np.testing.assert_array_equal(saved_output(page), real_output(TABLE, STEPS))


@pytest.mark.parametrize(
    ("model", "name", "content", "message"),
    [
        (MARKUP, "a.csv", "x,y,z\n1,<b>,3\n", "a.csv: line 2, column 2 holds '<b>'"),
        (MARKUP, "a.csv", "1.234;5;6\n", "decimals or for thousands"),
        (MARKUP, "a.csv", "", "no row of numbers"),
        (MARKUP, "a.wav", "RIFF", "takes no audio"),
        ("audio", "a.wav", "not audio", "expected a WAV file"),
        pytest.param("audio", "a.wav", wav_of(TONE, 16_000) * 2, "several WAV files joined", id="joined"),
        pytest.param("audio", "a.wav", wav_of(TONE, 16_000) + TONE.tobytes(), "too short a length", id="short"),
        pytest.param("audio", "a.wav", wav_of(np.outer(TONE, [1, -1]), 16_000), "cancel when mixed", id="inverted"),
    ],
)
def test_a_bad_file_gets_an_error_that_names_the_cause(page, model, name, content, message):
    drop(page, model, name, content)
    expect(page.locator("#trial-error")).to_contain_text(message)
    expect(page.locator("#result")).to_be_hidden()


def test_the_columns_field_picks_and_orders_and_a_time_column_gets_a_note(page):
    rows = [f"12:0{minute};{z:g};ok;{x:g};{y:g}\n" for minute, (x, y, z) in enumerate(STEPS)]
    drop(page, MARKUP, "log.csv", "".join(["Zeit;z & °C;state;x;y\n", *rows]).replace(".", ",").encode("cp1252"))
    expect(page.locator("#trial-error")).to_contain_text("in the Columns field, from 'Zeit', 'z & °C'")
    page.get_by_label("Columns").fill("x, 5, z & °C")
    page.get_by_label("Columns").press("Enter")
    expect(page.locator("#trial-status")).to_have_text("log.csv: done, 3 steps")
    np.testing.assert_array_equal(saved_output(page), real_output(TABLE, STEPS))

    page.get_by_label("Columns").fill("")
    drop(page, MARKUP, "timed.csv", "<b>,x,y,z\n2024-05-01,0.5,-1.25,3\n")
    expect(page.locator("#trial-status")).to_have_text("timed.csv: done, 1 step")
    expect(page.locator("#trial-notes")).to_contain_text("left out column 1 ('<b>')")
    np.testing.assert_array_equal(saved_output(page), real_output(TABLE, STEPS[:1]))


def test_a_model_with_a_window_runs_with_no_cell_strip(browser, tmp_path):
    windowed = Model(FLOAT.layers, window=2)
    write_bundle(windowed, tmp_path / "windowed.safetensors")
    with serve(tmp_path) as started, visit(browser, started) as page:
        drop(page, "windowed", "steps.csv", "\n".join(",".join(map(str, row)) for row in STEPS))
        expect(page.locator("#trial-status")).to_have_text("steps.csv: done, 3 steps")
        expect(page.locator("#state")).to_be_hidden()
        np.testing.assert_allclose(saved_output(page), real_output(windowed, STEPS), atol=1e-5)


def test_a_wav_is_streamed_and_drawn(page):
    samples = np.float32(np.random.default_rng(1).integers(-100, 100, 3100) / 128)
    page.get_by_role("radio", name="audio").check()
    with page.expect_file_chooser() as choosing:
        page.get_by_role("button", name="Choose WAV").press("Enter")
    choosing.value.set_files({"name": "noise.wav", "mimeType": "audio/wav", "buffer": wav_of(samples, 16_000)})
    expect(page.locator("#trial-status")).to_have_text("noise.wav: done, 20 steps")
    np.testing.assert_array_equal(saved_output(page), real_output(AUDIO, np.pad(samples, (0, 100)).reshape(20, 160)))
    assert page.locator("#plot").evaluate(COUNT_COLOURS) > 20
    assert page.locator("#heat").evaluate(COUNT_COLOURS) > 20

    drop(page, "audio", "stereo.wav", wav_of(np.zeros((4700, 2)), 48_000))
    expect(page.locator("#trial-status")).to_have_text("stereo.wav: done, 10 steps")


def test_the_microphone_streams_until_it_is_stopped_or_the_page_closes(page, server):
    page.get_by_role("radio", name="audio").check()
    page.get_by_role("button", name="Use microphone").press("Enter")
    expect(page.locator("#heat")).to_be_visible()
    expect(page.locator("#sessions output")).to_have_text("1")
    for chart in ("steps", "latency", "batch"):
        expect(page.locator(f"#{chart} output")).to_have_text(re.compile("[1-9]"))
    page.keyboard.press("Enter")  # The focus has moved to Stop.
    expect(page.locator("#trial-status")).to_have_text(re.compile(r"Microphone: stopped after \d+ steps"))
    assert server.metric("qlstm_sessions") == 0

    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#heat")).to_be_visible()
    page.reload()


def test_a_phone_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 340, "height": 700})
    drop(page, MARKUP, "steps.csv", "1,2,3\n")
    expect(page.locator("#trial-status")).to_have_text("steps.csv: done, 1 step")
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_a_key_is_asked_for_and_an_empty_or_absent_server_is_explained(browser, tmp_path):
    with serve(tmp_path, env={"QLSTM_API_KEY": KEY}) as keyed, visit(browser, keyed) as page:
        field = page.get_by_label("API key")
        expect(field).to_be_focused()
        field.fill("wrong")
        field.press("Enter")
        expect(page.locator("#key-error")).to_contain_text("not one of this server's")
        field.fill(KEY)
        field.press("Enter")
        expect(page.get_by_text("No model is served yet")).to_be_visible()
        page.reload()
        expect(page.get_by_text("No model is served yet")).to_be_visible()
        expect(field).to_be_hidden()
        keyed.process.terminate()
        expect(page.locator("#server-error")).to_contain_text("the server does not answer")


@pytest.mark.parametrize(("name", "model"), [(MARKUP, TABLE), ("float", FLOAT)], ids=["int", "fp"])
def test_cells_are_the_real_cell_state(server, name, model):
    path = server.open(name)
    assert not any(server.http.get(f"{path}/cells").json()["layers"][0]["cell_state"])
    server.call("POST", f"{path}/sequence", input=STEPS)
    (found,) = server.http.get(f"{path}/cells").json()["layers"]
    state = Snapshot.parse(server.http.get(f"{path}/state").content).state
    cells = model.layers[0].cells
    expected = np.frombuffer(state, np.int16, cells) / 2048 if model is TABLE else np.frombuffer(state, "f4", cells)
    assert expected.any() and found == {"layer": 0, "cell_state": expected.tolist()}
    assert server.call("DELETE", path)["step"] == 3
    assert error_of(server.http.get(f"{path}/cells"), 404)["code"] == "unknown_session"


def test_the_csv_route_pads_audio_and_refuses_what_the_model_would(server):
    def read(model, content):
        return server.http.post(f"/v1/models/{model}/csv", content=content, headers={"content-type": "text/csv"})

    assert read("audio", "0.5\n-0.25\n").json() == {"input": [[0.5, -0.25] + [0] * 158], "notes": []}
    assert error_of(read("float", "1e40,1,1\n"), 422)["code"] == "not_finite"
    assert error_of(read("float", "1,2\n"), 422)["code"] == "wrong_shape"
    assert "plain number" in error_of(read("float", "1" * 100_000 + "x,2,3\n"), 422)["error"]
    assert error_of(read("float", "1,2,3\n" * 200_000), 413)["code"] == "too_large"


def test_graphs_run_with_their_ports_flattened(browser, tmp_path):
    for name, model in {"mixer": MIXER, "doubler": doubler(), "canceller": canceller()}.items():
        write_bundle(model, tmp_path / f"{name}.safetensors")
    inputs, samples = mixer_inputs(4), np.random.default_rng(0).uniform(-0.4, 0.4, 320).astype(np.float32)
    with serve(tmp_path, "--max-sessions", 32) as server, visit(browser, server) as page:
        drop(page, "mixer", "steps.csv", "\n".join(",".join(map(str, row)) for row in flat(inputs)))
        np.testing.assert_array_equal(saved_output(page), flat(mixer_outputs(inputs)))
        drop(page, "doubler", "noisy.wav", wav_of(samples, 16000))
        np.testing.assert_allclose(saved_output(page).ravel()[LAG:], 2 * samples[:-LAG], atol=2e-4)
        drop(page, "canceller", "noisy.wav", wav_of(samples, 16000))
        expect(page.locator("#trial-error")).to_contain_text("has several inputs")
        expect(page.locator("#microphone")).to_be_hidden()
