"""The console in headless Chromium against real servers, and the routes that exist for it."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from browsing import (
    AUDIO,
    COUNT_COLOURS,
    FLOAT,
    MARKUP,
    STEPS,
    TABLE,
    TONE,
    choose,
    chromium,
    drop,
    real_output,
    save,
    saved_output,
    try_sample,
    visit,
    wav_of,
)
from port_models import doubler
from qlstm.model import Model, write_bundle
from qlstm.sessions.durability.snapshot import Snapshot
from serving import error_of, serve, wait_until

WINDOWED = Model(FLOAT.layers, window=2)


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = {MARKUP: TABLE, "audio": AUDIO, "float": FLOAT, "windowed": WINDOWED, "doubler": doubler()}
    for name, model in models.items():
        write_bundle(model, folder / f"{name}.safetensors")
    with serve(folder) as started:
        (folder / "<b>cut.safetensors").write_bytes(b"cut off")  # A server that starts with it is never ready.
        yield started
        assert "Traceback" not in started.log


@pytest.fixture(scope="module")
def shared_page(browser, server):
    with visit(browser, server) as page:
        yield page


@pytest.fixture
def page(shared_page, server):
    """Each test must leave no session behind."""
    yield shared_page
    wait_until(lambda: server.metric("qlstm_sessions") == 0, 10)


def test_the_page_shows_the_device_and_models_with_their_names_as_text(page, server):
    expect(page.locator("#device")).to_contain_text(server.http.get("/healthz").json()["device"])
    expect(page.locator(".model strong")).to_have_text(["doubler", "audio", MARKUP, "float", "windowed"])
    lines = ["Cleans 16 kHz audio", "Detects speech in 16 kHz audio", "Takes 3 readings a step, and gives 8 values"]
    expect(page.locator(".model span")).to_contain_text(lines)
    choose(page, MARKUP)
    expect(page.locator("#trial-title")).to_have_text(f"Try {MARKUP}")
    expect(page.locator("#details")).to_contain_text(server.http.get("/v1/models").json()["models"][0]["version"])
    expect(page.locator("#layers td")).to_contain_text(["lstm", "int8", "3 → 8"])
    expect(page.locator("#notices")).to_contain_text("<b>cut did not load")
    assert page.locator("main img, main b").count() == 0
    assert "default-src 'none'" in server.http.get("/").headers["content-security-policy"]

    page.locator(".model :checked").press("ArrowDown")
    expect(page.locator("#trial-title")).to_have_text("Try float")


def test_a_phones_first_screen_runs_the_sample_in_one_tap(page):
    page.set_viewport_size({"width": 340, "height": 600})
    page.reload()
    expect(page.locator(".model button").first).to_be_in_viewport(ratio=1)
    expect(page.locator("#intro")).to_be_in_viewport(ratio=1)
    try_sample(page, "doubler")
    expect(page.get_by_role("button", name="Play result")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    drop(page, MARKUP, "steps.csv", "1,2,3\n")
    expect(page.locator("#trial-status")).to_have_text("steps.csv: done, 1 step")
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.set_viewport_size({"width": 1280, "height": 720})


def test_the_strength_goes_back_to_the_results_when_a_run_gives_nothing(page):
    try_sample(page, "doubler")
    held = []
    page.route("**/v1/audio?*", lambda route: held.append(route), times=1)
    page.get_by_label("Strength").fill("30")
    wait_until(lambda: page.wait_for_timeout(10) or held)
    assert "strength=0.3" in held[0].request.url
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#strength-value")).to_have_text("100%")


def test_clipped_input_is_reported_and_the_made_up_sample_has_none(page):
    drop(page, MARKUP, "far.csv", "100,2,3\n1,-100,3\n")
    expect(page.locator("#result-note")).to_contain_text("2 values clipped")
    try_sample(page, MARKUP)
    expect(page.locator("#result-note")).to_have_text(re.compile("^Note: the input is made up"))
    assert len(np.unique(saved_output(page), axis=0)) > 10
    assert page.locator("#heat").evaluate(COUNT_COLOURS) > 20


def test_errors_and_notes_go_with_their_cause(page):
    drop(page, MARKUP, "timed.csv", "t,x,y,z\n2024-05-01,0.5,-1.25,3\n")
    expect(page.locator("#result-note")).to_contain_text("left out column 1")
    page.get_by_label("Outputs").fill("99")
    page.get_by_label("Outputs").press("Enter")
    expect(page.locator("#outputs-error")).to_be_visible()
    page.get_by_label("Outputs").fill("")
    expect(page.locator("#outputs-error")).to_be_hidden()
    drop(page, MARKUP, "bad.csv", "1,2\n")
    expect(page.locator("#trial-error")).to_be_visible()
    choose(page, "float")
    for part in ("#trial-error", "#trial-status", "#result-note"):
        expect(page.locator(part)).to_be_hidden()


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
        ("audio", "a.wav", "not audio", "expected audio, such as a WAV"),
        pytest.param("audio", "a.wav", wav_of(TONE, 8000, "GSM610"), "give it to `qlstm run`", id="gsm"),
        pytest.param("audio", "a.wav", wav_of(TONE, 16_000) * 2, "several files joined", id="joined"),
    ],
)
def test_a_bad_file_gets_an_error_that_names_the_cause_and_erases_nothing(page, model, name, content, message):
    drop(page, model, "good.csv", "1,2,3\n" if model == MARKUP else "0.5\n")
    before = saved_output(page)
    drop(page, model, name, content)
    expect(page.locator("#trial-error")).to_contain_text(message)
    expect(page.locator("#trial-status")).to_have_text("The result below is the earlier one.")
    expect(page.locator("#result-title")).to_have_text(f"good.csv through {model}")
    np.testing.assert_array_equal(np.loadtxt(save(page, "Save CSV").path(), delimiter=",", ndmin=2), before)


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
    expect(page.locator("#result-note")).to_contain_text("left out column 1 ('<b>')")
    np.testing.assert_array_equal(saved_output(page), real_output(TABLE, STEPS[:1]))


def test_a_model_with_a_window_runs_with_no_cell_strip(page):
    drop(page, "windowed", "steps.csv", "\n".join(",".join(map(str, row)) for row in STEPS))
    expect(page.locator("#trial-status")).to_have_text("steps.csv: done, 3 steps")
    expect(page.locator("#state")).to_be_hidden()
    np.testing.assert_allclose(saved_output(page), real_output(WINDOWED, STEPS), atol=1e-5)


def test_a_wav_is_posted_and_drawn(page):
    samples = np.float32(np.random.default_rng(1).integers(-100, 100, 3100) / 128)
    choose(page, "audio")
    with page.expect_file_chooser() as choosing:
        page.get_by_role("button", name="Choose a file").press("Enter")
    with page.expect_request("**/v1/audio?detect=audio*"):
        choosing.value.set_files({"name": "noise.wav", "mimeType": "audio/wav", "buffer": wav_of(samples, 16_000)})
    expect(page.locator("#trial-status")).to_have_text("noise.wav: done, 20 steps")
    expected = real_output(AUDIO, np.pad(samples, (0, 100)).reshape(20, 160))
    np.testing.assert_allclose(saved_output(page), expected, atol=1e-6)
    expect(page.locator("#readout")).to_contain_text("Step 19")
    assert page.locator("#plot").evaluate(COUNT_COLOURS) > 20

    drop(page, "audio", "stereo.wav", wav_of(np.zeros((4700, 2)), 48_000))
    expect(page.locator("#trial-status")).to_have_text("stereo.wav: done, 10 steps")


def test_the_microphone_streams_until_it_is_stopped_or_the_page_closes(page, server):
    choose(page, "audio")
    page.get_by_role("button", name="Use microphone").press("Enter")
    expect(page.locator("#result-title")).to_have_text("Microphone through audio")
    expect(page.locator("#sessions output")).to_have_text("1")
    for chart in ("steps", "latency", "batch"):
        expect(page.locator(f"#{chart} output")).to_have_text(re.compile("[1-9]"))
    expect(page.get_by_role("button", name="Stop")).to_be_focused()
    page.get_by_role("button", name="Stop").dblclick(delay=60)  # The second tap must start nothing.
    expect(page.locator("#trial-status")).to_have_text(re.compile(r"Microphone: stopped after \d+ steps"))
    expect(page.locator("#sessions output")).to_have_text("0")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()

    page.get_by_role("button", name="Use microphone").press("Enter")
    expect(page.locator("#trial-status")).to_have_text("Microphone: listening")
    page.reload()


KEEP_MICROPHONE = """() => {
    const devices = navigator.mediaDevices, open = devices.getUserMedia.bind(devices);
    devices.getUserMedia = async (wanted) => (window.microphone = await open(wanted));
}"""


def test_choosing_another_model_ends_the_recording_and_leaves_it_with_its_own(page):
    page.reload()
    page.evaluate(KEEP_MICROPHONE)
    choose(page, "audio")
    page.get_by_role("button", name="Use microphone").click()
    expect(page.locator("#result-title")).to_have_text("Microphone through audio")
    choose(page, "doubler")
    assert not page.evaluate("microphone.active")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    expect(page.locator("#result")).to_be_hidden()
    choose(page, "audio")
    expect(page.locator("#result")).to_contain_text("Microphone through audio", use_inner_text=True)


def test_neither_apply_nor_another_file_discards_a_recording(page):
    drop(page, "audio", "steps.csv", "0.5\n")
    expect(page.locator("#trial-status")).to_have_text("steps.csv: done, 1 step")
    expect(page.get_by_role("button", name="Apply")).to_be_visible()
    page.get_by_role("button", name="Use microphone").click()
    expect(page.locator("#result-title")).to_have_text("Microphone through audio")
    expect(page.get_by_role("button", name="Apply")).to_be_hidden()
    drop(page, "audio", "steps.csv", "0.5\n")
    expect(page.locator("#trial-error")).to_contain_text("Stop the microphone first")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#trial-status")).to_contain_text("Microphone: stopped after")
    expect(page.locator("#trial-error")).to_be_hidden()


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


@pytest.mark.parametrize(
    ("stated", "tail"), [(6000, b"LIST\0\4\0\0" + bytes(1024)), (2000, b""), (0, b"")], ids=["tagged", "short", "zero"]
)
def test_a_wav_is_read_whole_whatever_length_it_states(page, stated, tail):
    samples = np.float32(np.random.default_rng(2).integers(-100, 100, 3000) / 128)
    content = wav_of(samples, 16_000, "PCM_16")
    name = f"{stated}.wav"
    drop(page, "audio", name, content[:40] + stated.to_bytes(4, "little") + content[44:] + tail)
    expect(page.locator("#trial-status")).to_have_text(f"{name}: done, 19 steps")
    expected = real_output(AUDIO, np.pad(samples, (0, 40)).reshape(-1, 160))
    np.testing.assert_allclose(saved_output(page), expected, atol=1e-6)


def run_the_calls(page, model, folder):
    """Copies the curl and the Python call, and yields what each prints."""
    choose(page, model)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for kind, command in {"curl": ["sh", "-c"], "python": [sys.executable, "-c"]}.items():
        page.locator(f"#copy-{kind}").click()
        expect(page.locator(f"#copy-{kind}")).to_have_text("Copied")
        code = page.evaluate("navigator.clipboard.readText()")
        yield subprocess.check_output([*command, code], text=True, cwd=folder, env=os.environ | {"no_proxy": "*"})


def test_the_calls_to_copy_run_as_they_are(page, tmp_path):
    for printed in run_the_calls(page, MARKUP, tmp_path):
        values = re.search(r"\[([^][]+)\]", printed)[1].replace(",", " ").split()
        np.testing.assert_allclose(np.float32(values), real_output(TABLE, np.zeros((1, 3), np.float32))[0], atol=1e-6)
    assert page.get_by_role("link", name="API docs").get_attribute("href") == "docs"

    choose(page, "doubler")
    with page.expect_download() as saving:
        page.get_by_role("link", name="Download sample.wav").click()
    saving.value.save_as(sample := tmp_path / saving.value.suggested_filename)
    for _ in run_the_calls(page, "doubler", tmp_path):
        assert soundfile.info(tmp_path / "clean.wav").frames == soundfile.info(sample).frames
        (tmp_path / "clean.wav").unlink()
