"""The page at /docs, in headless Chromium against a real server."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from browsing import KEY, chromium
from port_models import MIXER
from qlstm.model import write_bundle
from serving import error_of, serve, wait_until
from streaming import MODELS

ODD_NAME = '<b>a "name", #1?'
WITH_A_MODELS_BODY = ["put_session", "step", "v2_infer"]
IS_FILLED_IN = """(block) => !block.querySelector(".opblock-loading-animation")
    && [...block.querySelectorAll("textarea, [data-param-in=path] input")].every((field) => field.value)"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in {ODD_NAME: MODELS["small"], "tokens": MODELS["tokens"], "mixer": MIXER}.items():
        write_bundle(model, folder / f"{name}.safetensors")
    with serve(folder, "--max-sessions", 48, env={"QLSTM_API_KEY": KEY}) as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@contextmanager
def visit(browser, server):
    """The page must ask nothing of another site, put no key in a URL, and log no error but a refused key."""
    problems, urls = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{server.url}/docs")
        yield page
    assert [problem for problem in problems if "status of 401" not in problem] == []
    assert f"{server.url}/docs/swagger-ui-bundle.js" in urls
    assert [url for url in urls if not url.startswith(f"{server.url}/") or KEY in url] == []


def sign_in(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use this key").click()


def execute(page, operation):
    """Sends an operation's example as it stands, and gives the reply, which must be a success."""
    block = page.locator(f".opblock[id$='-{operation}']")
    heading = block.locator(".opblock-summary-control")
    heading.dispatch_event("click")  # A real click first waits for the long page to be drawn, several times.
    block.locator(".responses-wrapper").wait_for()
    wait_until(lambda: block.evaluate(IS_FILLED_IN))
    with page.expect_response(lambda response: response.request.resource_type == "fetch") as sent:
        block.locator("button.execute").dispatch_event("click")
    assert sent.value.status == 200, (operation, sent.value.text())
    expect(block.locator(".live-responses-table .response .response-col_status")).to_have_text("200")
    heading.dispatch_event("click")
    return sent.value


def test_it_asks_for_the_key_and_keeps_it(browser, server):
    error_of(server.http.get("/openapi.json"), 401)
    with visit(browser, server) as page:
        expect(page.get_by_role("status")).to_have_text("This server needs an API key.")
        sign_in(page, "wrong")
        expect(page.get_by_role("status")).to_contain_text("not one of this server's")
        sign_in(page)
        expect(page.get_by_label("API key")).to_be_hidden()
        page.reload()
        assert ODD_NAME in [model["name"] for model in execute(page, "list_models").json()["models"]]


NOTE_RESTORES = "addEventListener('pageshow', ({ persisted }) => persisted && localStorage.setItem('restored', 1))"


def test_back_after_signing_out_asks_for_the_key(browser, server):
    with visit(browser, server) as page:
        sign_in(page)
        execute(page, "list_models")
        page.evaluate(NOTE_RESTORES)
        page.get_by_role("link", name="Console").click()
        page.get_by_role("button", name="Sign out").click()
        page.evaluate("history.back()")
        expect(page.get_by_role("button", name="Use this key")).to_be_visible()
        assert page.evaluate("localStorage.restored"), "The back/forward cache was not used."
        assert KEY not in page.content() and not page.get_by_label("API key").input_value()


def test_logout_forgets_the_key(browser, server):
    with visit(browser, server) as page:
        sign_in(page)
        page.locator(".auth-wrapper .authorize").dispatch_event("click")
        page.get_by_text("Logout").dispatch_event("click")
        expect(page.get_by_role("status")).to_have_text("This server needs an API key.")
        assert page.evaluate("sessionStorage.length") == 0


@pytest.mark.slow
def test_every_example_works_but_those_that_need_a_file(browser, server):
    paths = server.http.get("/openapi.json", headers={"authorization": f"Bearer {KEY}"}).json()["paths"]
    operations = [
        operation["operationId"]
        for methods in paths.values()
        for operation in methods.values()
        if "application/json" in operation.get("requestBody", {}).get("content", ["application/json"])
    ]
    last = ["delete_session", "delete_sessions"]
    assert len(operations) > 25
    with visit(browser, server) as page:
        sign_in(page)
        expect(page.get_by_label("Examples for")).to_have_value(ODD_NAME)
        for operation in ["put_session", *(each for each in operations if each not in ["put_session", *last]), *last]:
            execute(page, operation)


def test_the_examples_follow_the_chosen_model(browser, server):
    with visit(browser, server) as page:
        sign_in(page)
        for name in ("tokens", "mixer"):
            page.get_by_label("Examples for").select_option(name)
            replies = {operation: execute(page, operation).json() for operation in WITH_A_MODELS_BODY}
            assert replies["put_session"]["model"] == replies["v2_infer"]["model_name"] == name
            assert replies["step"]["step"] == 1


def test_it_needs_neither_a_key_nor_a_model(browser, tmp_path):
    with serve(tmp_path) as empty, visit(browser, empty) as page:
        expect(page.get_by_role("status")).to_contain_text("No model is served")
        assert execute(page, "health").json()["status"] == "ok"
