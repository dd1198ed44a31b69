"""Drives the console in headless Chromium, with a few tiny models."""

import io
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from qlstm import reference
from qlstm.model import Model, Signal
from random_models import random_float_lstm, random_integer_dense, random_integer_lstm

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
NO_BACK_CACHE = ["--disable-back-forward-cache"]  # Playwright passes it, but people's browsers keep that cache.
# Chromium names a failed request by how far it had come when a test cut the network or killed the server.
CUTS = "INTERNET|CONNECTION|SOCKET_NOT_CONNECTED|EMPTY_RESPONSE|CONTENT_LENGTH_MISMATCH|INCOMPLETE_CHUNKED_ENCODING"
DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.getElementById("trial").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
COUNT_COLOURS = """(canvas) => new Set(new Uint32Array(
    canvas.getContext("2d").getImageData(50, 0, canvas.width - 50, canvas.height).data.buffer)).size"""

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("Chromium is not installed")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=path, args=BROWSER_FLAGS, ignore_default_args=NO_BACK_CACHE
        ) as opened,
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
    expected = re.compile(rf"Failed to load resource: .*(status of (401|404|422|503)|ERR_({CUTS}))|Canvas2D: Multiple")
    assert [problem for problem in problems if not expected.match(problem)] == []
    assert [url for url in urls if not url.startswith(server.url + "/") or KEY in url] == []


def choose(page, model):
    page.get_by_role("radio", name=re.compile("^" + re.escape(model[:4]))).check()


def try_sample(page, model):
    page.get_by_role("button", name=f"Try sample with {model}").click()
    expect(page.locator("#trial-status")).to_contain_text("Sample: done")


def drop(page, model, name, content):
    choose(page, model)
    page.evaluate(DROP, [name, list(content.encode() if isinstance(content, str) else content)])


def save(page, button):
    with page.expect_download() as saving:
        page.get_by_role("button", name=button).click()
    return saving.value


def saved_output(page):
    expect(page.locator("#trial-status")).to_contain_text(": done")
    return np.loadtxt(save(page, "Save CSV").path(), np.float32, delimiter=",", ndmin=2)


def real_output(model, steps):
    return model.decode(reference.run(model, model.encode(steps)[None])[0], real=True)


def wav_of(samples, rate, subtype="FLOAT"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format="WAV")
    return file.getvalue()
