"""The console while the server, the network, the key or the folder of models changes under it."""

import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from browsing import KEY, TABLE, chromium, drop, real_output, save, saved_output, visit
from qlstm.model import write_bundle
from serving import reserved_port, serve, wait_until


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


LONG = np.float32(np.random.default_rng(0).integers(-64, 64, (12, 3)) / 32)
LONG_CSV = "\n".join(",".join(map(str, row)) for row in LONG)
# No build ends while the file `hold` is in the model folder.
HELD_BUILDS = """
import os, sys, time
from qlstm.sessions.catalog import versions, watcher
watcher.POLL_SECONDS = 0.05
load = versions.Catalog.load
def held(*arguments):
    while os.path.exists(sys.argv[2] + "/hold"):
        time.sleep(0.01)
    return load(*arguments)
versions.Catalog.load = held
"""
READINGS = """async (readings) => {
    const { addReading } = await import("./console/charts.js?apart");
    return readings.map(([steps, asked, answered]) => {
        const times = [["a", 0.02], ["b c}", 0.026]].map(([model, seconds]) =>
            `qlstm_server_seconds_sum{kind="frame",model="${model}"} ${steps * seconds}\\n` +
            `qlstm_server_seconds_count{kind="frame",model="${model}"} ${steps}\\n`);
        addReading(`${times.join("")}qlstm_steps_total ${steps}`, asked, answered);
        return [...document.querySelectorAll("#steps output, #latency output")].map((each) => each.value);
    });
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(TABLE, folder / "table.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, prelude=HELD_BUILDS) as started:
        yield started


@pytest.fixture
def page(browser, server):
    with visit(browser, server) as opened:
        yield opened


def run_until_the_fifth_step(page):
    """Gives that step's request, which is held back."""
    held = []
    page.route(
        "**/sequence",
        lambda route: (
            held.append(route) if route.request.post_data_json["step"] == 4 and not held else route.continue_()
        ),
    )
    drop(page, "table", "long.csv", LONG_CSV)
    wait_until(lambda: page.wait_for_timeout(10) or held)
    return held[0]


@pytest.mark.slow
def test_a_paused_server_is_shown_and_stop_keeps_the_partial_output_as_such(page, server):
    request = run_until_the_fifth_step(page)
    expect(page.locator("#health")).to_have_text("Serving")
    expect(page.locator("#sessions output")).to_have_text("1")
    server.process.send_signal(signal.SIGSTOP)
    try:
        request.continue_()
        page.get_by_role("button", name="Stop").click()
        assert page.locator("#trial-status").text_content() == "long.csv: stopped after 4 steps"
        expect(page.locator("#result-note")).to_have_text("Partial output: 4 of 12 steps.")
        saved = save(page, "Save partial CSV")
        assert saved.suggested_filename == "long-output-partial.csv"
        np.testing.assert_array_equal(np.loadtxt(saved.path(), "f4", delimiter=","), real_output(TABLE, LONG[:4]))
        expect(page.locator("#health")).to_have_text("Not answering", timeout=20_000)
        assert page.locator("#charts output").all_text_contents() == ["\u2013"] * 4
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#health")).to_have_text("Serving")


def test_a_run_outlasts_a_cut_that_loses_a_reply(page):
    request = run_until_the_fifth_step(page)
    assert request.fetch().ok
    page.context.set_offline(True)
    request.abort("connectionreset")
    page.wait_for_timeout(1000)
    page.context.set_offline(False)
    np.testing.assert_array_equal(saved_output(page), real_output(TABLE, LONG))


def test_a_slow_reply_draws_no_spike_and_latency_is_the_time_in_the_server(page):
    """The server makes 100 steps a second. It takes the third reading at once, and the reply takes five seconds."""
    shown = page.evaluate(READINGS, [[0, 0, 0], [100, 1, 1], [200, 2, 7], [800, 8, 8], [900, 9, 9]])
    assert shown[1:] == [["100", "23 ms"]] * 4


def test_the_folders_troubles_are_at_the_top_and_a_removed_model_erases_no_result(page, folder):
    page.set_viewport_size({"width": 375, "height": 667})
    notices = page.locator("#notices p")
    page.locator("#ports summary").click()
    page.get_by_role("radio").focus()
    (folder / "hold").touch()
    write_bundle(TABLE, folder / "next.safetensors")
    expect(notices).to_have_text(["next is building its kernels."])
    (folder / "hold").unlink()
    expect(page.locator(".model")).to_have_count(2)
    expect(page.locator("#ports table")).to_be_visible()
    expect(page.get_by_role("radio", name="table")).to_be_focused()
    drop(page, "next", "steps.csv", LONG_CSV)
    before = saved_output(page)

    (folder / "next.safetensors").write_bytes(b"cut off")
    (folder / "<b>.onnx").write_bytes(b"")
    expect(notices).to_contain_text(["next did not load. Its earlier version still serves.", "<b>.onnx is not served"])
    page.evaluate("scrollTo(0, 0)")
    expect(notices.last).to_be_in_viewport()

    (folder / "next.safetensors").unlink()
    expect(page.locator("#result-note")).to_have_text("next is no longer served.")
    np.testing.assert_array_equal(saved_output(page), before)


def test_a_page_that_waits_for_a_key_does_not_fill_the_log(browser, tmp_path):
    write_bundle(TABLE, tmp_path / "table.safetensors")
    with serve(tmp_path, "--api-key", KEY) as keyed, visit(browser, keyed) as page:
        expect(page.get_by_label("API key")).to_be_visible()
        for _ in range(4):
            page.wait_for_event("request", lambda request: request.url.endswith("/readyz"))
        assert len(keyed.logged(message="Refused access")) <= 2  # The first status may come after the first refusal.


def test_a_key_can_be_changed_and_is_not_asked_for_once_the_server_has_drained_and_needs_none(browser, tmp_path):
    other = "another-key-of-enough-length"
    (tmp_path / "keys").write_text(f"ann:{KEY}\nbob:{other}\n")
    write_bundle(TABLE, tmp_path / "table.safetensors")
    with (
        reserved_port() as port,
        serve(tmp_path, "--api-key-file", tmp_path / "keys", "--drain-delay", 60, port=port) as keyed,
        visit(browser, keyed) as page,
    ):
        field, sign_out = page.get_by_label("API key"), page.get_by_role("button", name="Sign out")

        def enter(key):
            expect(field).to_be_focused()
            field.fill(key)
            field.press("Enter")

        enter("wrong")
        expect(page.locator("#key-error")).to_contain_text("not one of this server's")
        field.fill("w")
        expect(page.locator("#key-error")).to_be_hidden()
        enter(KEY)
        for call in ("#curl", "#python"):
            expect(page.locator(call)).to_contain_text("set the environment variable QLSTM_API_KEY")
        expect(page.locator("#curl")).to_contain_text("Bearer $QLSTM_API_KEY")
        page.set_viewport_size({"width": 340, "height": 600})
        assert page.locator("h1").bounding_box()["height"] < 40, "Sign out leaves the name too little room."
        page.reload()
        drop(page, "table", "steps.csv", "1,2,3")
        expect(page.locator("#result")).to_be_visible()
        assert KEY not in page.content()
        sign_out.click()
        assert page.evaluate("sessionStorage.length") == 0
        enter(other)
        expect(page.locator("#drop-zone")).to_be_visible()
        sign_out.click()

        keyed.process.terminate()
        expect(page.locator("#health")).to_have_text("Stopping")
        keyed.process.kill()
        expect(page.locator("#server-error")).to_contain_text("the server does not answer")
        keyed.process.wait()
        (tmp_path / "table.safetensors").unlink()
        with serve(tmp_path, port=port):
            expect(page.get_by_text("No model is served yet")).to_be_visible()
            expect(field).to_be_hidden()
