"""The shipped HAProxy and nginx configurations, before two replicas that have room for unequal numbers of calls."""

import json
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from calling import RATE, call_to, gain
from client_models import CODES, EXPECTED, MODEL
from haproxy_server import SHIPPED, haproxy
from nginx_server import nginx
from qlstm.model import write_bundle
from serving import error_of, serve, wait_until
from streaming import stream_to

pytestmark = pytest.mark.skipif(
    not (shutil.which("haproxy") and shutil.which("nginx")), reason="haproxy or nginx is absent"
)
ROOM = (2, 5)
CALL = {"filter": "half", "sample_rate": RATE}
AUDIO = np.random.default_rng(0).integers(-9000, 9000, 600_000, np.int16) * 2  # More than nginx's default of 1 MB


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(gain(0.5), folder / "half.safetensors")
    write_bundle(MODEL, folder / "small.safetensors")
    with serve(folder, "--max-streams", ROOM[0]) as small, serve(folder, "--max-streams", ROOM[1]) as large:
        yield small, large


@pytest.fixture
def replicas(started):
    wait_until(lambda: not any(each.metric("qlstm_capacity_used") for each in started))
    return started


def connections(replicas):
    return tuple(each.metric("qlstm_stream_connections") for each in replicas)


def behind(stack, start, folder, replicas, *options):
    url = stack.enter_context(start(folder, [each.address[1] for each in replicas], *options))
    return SimpleNamespace(url=url, http=stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60)))


@pytest.mark.parametrize("start", [haproxy, nginx])
def test_a_call_a_stream_an_upload_and_an_error_pass(start, replicas, tmp_path):
    with ExitStack() as stack:
        proxy = behind(stack, start, tmp_path, replicas)
        with call_to(proxy, {"origin": proxy.url, "additional_headers": {"X-Request-Id": "mine"}}, **CALL) as call:
            assert call.ready["id"] == call.connection.response.headers["x-request-id"] == "mine"
            np.testing.assert_array_equal(call.run(AUDIO[:3200]), AUDIO[:3200] // 2)
        with stream_to(proxy) as stream:
            stream.call("attach", model="small")
            np.testing.assert_array_equal(stream.call("step", input=CODES[0])["output"], EXPECTED[0])
        assert proxy.http.post("/v1/audio", params=CALL, content=AUDIO.tobytes()).content == (AUDIO // 2).tobytes()
        assert error_of(proxy.http.get("/v1/models/absent"), 404)["code"] == "unknown_model"


@pytest.mark.parametrize("start", [haproxy, nginx])
def test_a_refused_call_tries_the_other_replica_and_is_refused_when_both_are_full(start, replicas, tmp_path):
    # HAProxy's checks must not be what finds the full replica.
    options = [SHIPPED.replace("?room=true", "")] if start is haproxy else []
    with ExitStack() as stack:
        proxy, before = (
            behind(stack, start, tmp_path, replicas, *options),
            replicas[0].metric("qlstm_streams_refused_total"),
        )
        for _ in range(sum(ROOM)):
            stack.enter_context(call_to(proxy, **CALL))
        assert replicas[0].metric("qlstm_streams_refused_total") > before
        with pytest.raises(InvalidStatus) as refused, call_to(proxy, **CALL):
            pass
        response = refused.value.response
        assert (response.status_code, json.loads(response.body)["code"]) == (429, "at_capacity")
        assert response.headers["retry-after"] == "1" and "x-refusal-status" not in response.headers


def test_haproxy_deals_by_load(replicas, tmp_path):
    with ExitStack() as stack:
        proxy = behind(stack, haproxy, tmp_path, replicas)
        streams = []
        for _ in range(6):
            before, stream = connections(replicas), stack.enter_context(stream_to(proxy))
            streams.append((connections(replicas)[0] > before[0], stream))
        assert connections(replicas) == (3, 3)
        for is_on_first, stream in streams:
            if is_on_first:
                stream.connection.close()
        wait_until(lambda: connections(replicas) == (0, 3))
        for _ in range(2):
            stack.enter_context(stream_to(proxy))
        assert connections(replicas) == (2, 3)


def test_haproxy_keeps_streams_from_a_full_replica_and_lets_them_resume_when_all_are_full(replicas, tmp_path):
    def fill(replica, count):
        for _ in range(count):
            stack.enter_context(call_to(replica, **CALL))
        assert replica.http.get("/readyz").status_code == 200
        before = replica.metric("qlstm_errors_total", code="unavailable")
        wait_until(lambda: replica.metric("qlstm_errors_total", code="unavailable") >= before + 3)  # Failed checks

    for replica in replicas:
        replica.call("PUT", "/v1/sessions/kept", model="small")
    with ExitStack() as stack:
        proxy = behind(stack, haproxy, tmp_path, replicas, SHIPPED.replace("inter 1s", "inter 200ms"))
        fill(replicas[0], ROOM[0])
        for _ in range(3):
            assert "error" not in stack.enter_context(stream_to(proxy)).call("attach", model="small")
        fill(replicas[1], ROOM[1] - 3)
        assert stack.enter_context(stream_to(proxy)).call("attach", model="small")["code"] == "at_capacity"
        assert stack.enter_context(stream_to(proxy)).call("attach", id="kept")["step"] == 0
