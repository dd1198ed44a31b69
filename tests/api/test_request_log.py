"""Request ids, and the log lines that clients cause."""

import asyncio
import logging
import re
from importlib.metadata import version

import pytest
from websockets.exceptions import InvalidStatus

from calling import RATE, call_to, gain, tone
from client_models import CODES, MODEL
from qlstm import wire
from qlstm.api import request_log
from qlstm.model import write_bundle
from qlstm.server import process
from raw_sockets import raw_socket, request
from serving import serve, wait_until
from streaming import stream_to

KEY, WRONG = "right-0123456789abcdef", "wrong-0123456789abcdef"
BEARER = f"Authorization: Bearer {KEY}\r\n"
CALL = {"filter": "same", "sample_rate": RATE}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(gain(1), folder / "same.safetensors")
    write_bundle(MODEL, folder / "small.safetensors")
    with serve(folder, "--max-streams", 1, env={"QLSTM_API_KEY": f"ann:{KEY}"}) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server
        assert not any(text in server.log for text in (KEY, WRONG, "Traceback"))


def as_request(request_id, key=KEY):
    return {"additional_headers": {"Authorization": f"Bearer {key}", "X-Request-Id": request_id}}


def line_of(server, request_id):
    wait_until(lambda: server.logged(request_id=request_id))
    (line,) = server.logged(request_id=request_id)
    return line


@pytest.mark.parametrize("path", ["/v1/sessions/ids/step", "/v1/models/small/infer", "/absent"])
def test_a_well_formed_id_is_echoed_and_any_other_request_gets_a_new_one(server, path):
    def id_of(header):
        peer.send(request(path, BEARER + header, input=CODES[0, 0]))
        peer.reply()
        (found,) = peer.headers.get_all("x-request-id")
        return found

    server.call("PUT", "/v1/sessions/ids", model="small")
    before = server.metric("qlstm_fast_steps_total")
    with raw_socket(server) as peer:
        assert [id_of(f"X-Request-Id: {given}\r\n") for given in ("a-1", "a-1", "b/2=")] == ["a-1", "a-1", "b/2="]
        made = {id_of(f"X-Request-Id: {given}\r\n") for given in ("", 'a "b"', "é", "x" * 129)}
        made |= {id_of("") for _ in range(3)}
    assert len(made) == 7 and all(re.fullmatch("[0-9a-f]{32}", each) for each in made)
    # A worker that has not seen the session yet leaves its first step to the routes.
    assert (server.metric("qlstm_fast_steps_total") - before >= 9) == path.endswith("step")


def test_a_refused_key_is_logged_however_it_came(server):
    response = server.http.get(f"/v1/models?key={WRONG}", headers={"authorization": f"Bearer {WRONG}"})
    with pytest.raises(InvalidStatus) as refused, call_to(server, as_request("bad-call", WRONG), **CALL):
        pass
    with stream_to(server) as stream:
        stream.call("attach", model="small", key=WRONG)
    for reply in (response, refused.value.response, stream.connection.response):
        line = line_of(server, reply.headers["x-request-id"])
        assert (line["level"], line["code"], line["client"]) == ("WARNING", "unauthorized", "127.0.0.1")


def test_a_whole_call_a_whole_stream_and_a_refusal_for_capacity_have_a_line_each(server):
    with call_to(server, as_request("first"), **CALL) as call:
        with pytest.raises(InvalidStatus), call_to(server, as_request("second"), **CALL):
            pass
        call.run(wire.to_pcm(tone(440, RATE, 0.1)))
    assert line_of(server, "second").items() >= {"code": "at_capacity", "owner": "ann"}.items()
    assert line_of(server, "first").items() >= {"owner": "ann", "model": "same", "messages": 6, "close": 1000}.items()
    assert server.metric("qlstm_server_seconds_count", kind="frame", model="same") == 6
    wait_until(lambda: not server.metric("qlstm_capacity_used"))
    with stream_to(server) as stream:
        stream.call("attach", model="small")
        stream.connection.close(4000, WRONG)
    line = line_of(server, stream.connection.response.headers["x-request-id"])
    assert line.items() >= {"message": "A stream ended", "model": "small", "close": 4000, "reason": ""}.items()


def test_the_metrics_name_the_version_and_only_served_models(server):
    assert server.metric("qlstm_build_info", version=version("qlstm-serve")) == 1
    assert server.send("POST", "/v1/models/made-up/infer", input=CODES[0]).status_code == 404
    assert "made-up" not in server.http.get("/metrics").text


def test_lines_beyond_the_bound_are_counted(caplog, monkeypatch):
    async def flood():
        topic = request_log.Topic("floods", logging.WARNING)
        for _ in range(2):
            for _ in range(request_log.MOST_LINES + 7):
                topic.write("Refused")
            await asyncio.sleep(0.05)

    monkeypatch.setattr(request_log, "PERIOD_SECONDS", 0.01)
    asyncio.run(flood())
    assert [vars(each).get("left_out") for each in caplog.records] == 2 * ([None] * request_log.MOST_LINES + [7])


def test_the_text_log_quotes_what_a_client_chose():
    record = logging.makeLogRecord({"name": request_log.log.name, "msg": "Refused", "error": "a\nINFO \x1b[2J"})
    assert process._TextFormatter().format(record) == r'Refused error="a\nINFO \u001b[2J"'


def test_the_log_level_holds_in_every_process(tmp_path):
    # The test finds the server's port in a line that this level would hide.
    announce = "import logging; logging.getLogger('qlstm.server.main').info = logging.getLogger('qlstm').warning"
    write_bundle(MODEL, tmp_path / "small.safetensors")
    with serve(tmp_path, "--workers", 2, "--log-level", "warning", prelude=announce) as server:
        with stream_to(server) as stream:
            stream.call("attach", model="small")
        assert server.http.get("/v1/models", headers={"host": "elsewhere.example"}).status_code == 403
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert server.logged(code="forbidden_host") and not server.logged(level="INFO")
