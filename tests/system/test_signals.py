"""SIGHUP reloads keys and certificates, and a stop waits for calls."""

import os
import pty
import signal
import ssl
import subprocess
import time
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

import qlstm
from calling import RATE, call_to, gain, tone
from client_models import CODES, MODEL
from qlstm import wire
from qlstm.errors import QlstmError
from qlstm.model import write_bundle
from raw_sockets import raw_socket, request
from serving import COMMAND, serve, wait_until
from streaming import stream_to

ANN, BOB, EVE = (f"{name}-0123456789abcdef" for name in ("ann", "bob", "eve"))
CALL = {"filter": "same", "sample_rate": RATE}
AUDIO = wire.to_pcm(tone(440, RATE, 0.1))
OWN_GROUP = "import os, sys\nif 'serve' in sys.orig_argv: os.setpgid(0, 0)"
each_kind_of_server = pytest.mark.parametrize("workers", [1, 2])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(gain(1), folder / "same.safetensors")
    write_bundle(MODEL, folder / "small.safetensors")
    return folder


def new_certificate(folder):
    """Gives a context that trusts only this one."""
    new = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"openssl {new} -keyout key.pem -out cert.pem".split(), cwd=folder, check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "cert.pem")


def bearer(key):
    return f"Authorization: Bearer {key}\r\n"


@each_kind_of_server
def test_a_hangup_reloads_keys_and_the_certificate(folder, tmp_path, workers):
    def reload():
        before = server.log.count("Reload finished")
        os.killpg(server.process.pid, signal.SIGHUP)
        wait_until(lambda: server.log.count("Reload finished") > before)

    def statuses(*keys):
        """Each key is shown on two connections at once, and so to every worker."""
        with raw_socket(server, trust) as first, raw_socket(server, trust) as second:
            for key in keys:
                for peer in (first, second):
                    peer.send(request("/v1/models", bearer(key), "GET"))
            return [{first.reply()[0], second.reply()[0]} for _ in keys]

    keys, trust = tmp_path / "keys", new_certificate(tmp_path)
    keys.write_text(f"ann:{ANN}\nbob:{BOB}\n")
    options = ("--api-key-file", keys, "--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem")
    with serve(folder, "--workers", workers, *options, prelude=OWN_GROUP, trust=trust) as server, ExitStack() as stack:
        kept, revoked = (
            stack.enter_context(call_to(server, {"ssl": trust, "subprotocols": ["bearer", key]}, **CALL))
            for key in (ANN, BOB)
        )
        stream, stepper = (stack.enter_context(raw_socket(server, trust)) for _ in range(2))
        stream.upgrade().call("attach", model="small", key=BOB)
        stepper.send(request("/v1/sessions/fast", bearer(BOB), "PUT", model="small"))
        step = request("/v1/sessions/fast/step", bearer(BOB), input=CODES[0, 0])
        for _ in range(3):
            assert stepper.reply()[0] == 200
            stepper.send(step)
        assert stepper.reply()[0] == 200

        # A long list starts a helper process, which must survive the signal too.
        long = request("/v1/models/small/infer", bearer(ANN), input=[[0] * 6] * 2000)
        with raw_socket(server, trust) as peer:
            peer.send(long)
            assert peer.reply()[0] == 200
        children = psutil.Process(server.process.pid).children(recursive=True)
        helpers = [each for each in children if "multiprocessing" in " ".join(each.cmdline())]

        keys.write_text(f"ann:{ANN}\neve:{EVE}\nidle:{EVE[::-1]}\n")
        trust = new_certificate(tmp_path)
        reload()
        assert statuses(ANN, BOB, EVE) == [{200}, {401}, {200}]
        stepper.send(step)
        assert stepper.reply()[0] == 401
        assert revoked.receive()["code"] == "unauthorized"
        with pytest.raises(ConnectionClosed, match="1008"):
            revoked.receive()
        assert stream.incoming.read(16) == b"\x88\x0e" + (1008).to_bytes(2) + b"unauthorized"
        np.testing.assert_array_equal(kept.run(AUDIO), AUDIO)

        (tmp_path / "key.pem").write_text("cut off")
        for spoil in (lambda: keys.write_text("# none\n"), lambda: keys.write_text(f"{BOB} ?"), keys.unlink):
            spoil()
            reload()
            assert statuses(ANN, BOB, "") == [{200}, {401}, {401}]
        keys.write_text(f"eve:{EVE}\n")
        reload()  # The certificate is still bad.
        assert len(server.logged(code="reload_failed")) == 7 and not server.logged(code="worker_died")
        assert helpers and all(each.status() != psutil.STATUS_ZOMBIE for each in helpers)
        for worker in server.workers:
            worker.kill()  # Their successors must get what is in use now.
        wait_until(lambda: len(server.logged(code="worker_died")) == workers * (workers > 1))
        assert statuses(ANN, EVE) == [{401}, {200}]
        assert not any(text in server.log for text in (ANN, BOB, EVE, "Traceback"))


def test_the_client_gives_up_a_stream_whose_key_is_revoked(folder, tmp_path):
    (keys := tmp_path / "keys").write_text(ANN)
    with serve(folder, "--api-key-file", keys) as server, qlstm.Client(server.url, api_key=ANN) as client:
        with pytest.raises(QlstmError) as refused, client.stream("small") as stream:
            stream.step(CODES[0, 0])
            keys.write_text(BOB)
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: "Reload finished" in server.log)
            stream.step(CODES[0, 1])
        assert refused.value.code == "unauthorized"


def test_a_hangup_during_the_start_is_kept_for_later_and_a_closed_terminal_stops_the_server(folder):
    def read_until(text):
        nonlocal shown
        while text not in shown:
            shown += os.read(terminal, 4096)

    (terminal, its_end), shown = pty.openpty(), b""
    with subprocess.Popen([*COMMAND, folder, "--port", "0"], stderr=its_end) as process:
        try:
            os.close(its_end)
            read_until(b"Keeping sessions")
            process.send_signal(signal.SIGHUP)
            read_until(b"Reload finished")
            os.close(terminal)
            process.send_signal(signal.SIGHUP)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_stop_of_the_whole_group_leaves_the_helper_process_to_its_work(folder):
    table = ",".join(["1"] * MODEL.input.size).encode() + b"\n"
    with serve(folder, "--workers", 1, "--call-grace", 3600, prelude=OWN_GROUP) as server, call_to(server, **CALL):
        post = partial(server.http.post, "/v1/models/small/csv", headers={"content-type": "text/csv"})
        assert post(content=b"").status_code == 422  # The decoder of text warns of an empty file.
        os.killpg(server.process.pid, signal.SIGTERM)
        wait_until(lambda: "Stopping" in server.log)
        assert post(content=table).status_code == 200
        assert all(line.startswith("{") for line in server.log.splitlines())


def is_refused(server):
    with suppress(InvalidStatus), call_to(server, **CALL):
        return False
    return True


@each_kind_of_server
def test_a_stop_waits_for_calls_and_refuses_new_ones(folder, workers):
    with serve(folder, "--workers", workers, "--call-grace", 3600) as server, stream_to(server) as stream:
        server.process.send_signal(signal.SIGHUP)  # A reload must leave the handler of SIGTERM in place.
        wait_until(lambda: "Reload finished" in server.log)
        stream.call("attach", model="small")
        with call_to(server, **CALL) as call:
            server.process.terminate()
            wait_until(lambda: server.http.get("/readyz").status_code == 503)
            assert is_refused(server) and server.http.get("/healthz").status_code == 200
            assert stream.call("step", input=CODES[0])["step"] == len(CODES[0])
            np.testing.assert_array_equal(call.run(AUDIO), AUDIO)
        with pytest.raises(ConnectionClosed, match="1012"):
            stream.receive()
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(("grace", "number"), [(1, signal.SIGTERM), (3600, signal.SIGINT)], ids=["limit", "ctrl-c"])
def test_a_call_is_closed_at_the_limit_or_by_ctrl_c(folder, grace, number):
    with serve(folder, "--call-grace", grace) as server, call_to(server, **CALL) as call:
        server.process.send_signal(number)
        assert call.receive()["code"] == "unavailable"
        assert server.process.wait(60) == 0


@each_kind_of_server
def test_a_second_signal_waits_for_nobody_and_still_saves(folder, tmp_path, workers):
    state = ("--state", tmp_path / "state.db")
    patient = "from qlstm.api import stopping; stopping.FINISH_SECONDS = 3600"
    with (
        serve(folder, *state, "--workers", workers, "--call-grace", 3600, prelude=patient) as server,
        call_to(server, **CALL) as call,
        raw_socket(server) as stream,
        raw_socket(server) as stalled,
    ):
        stalled.send(request("/v1/sessions", model="small")[:-1])
        stream.upgrade().call("attach", model="small", id="kept")
        stream.call("step", input=CODES[0])
        server.process.terminate()
        wait_until(lambda: "Stopping" in server.log)
        time.sleep(0.3)  # A signal that follows sooner counts as the same one.
        server.process.terminate()
        assert call.receive()["code"] == "unavailable"
        assert server.process.wait(50) == 0 and "Traceback" not in server.log
    with serve(folder, *state) as server:
        assert server.http.get("/v1/sessions/kept").json()["step"] == len(CODES[0])
