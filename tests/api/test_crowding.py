"""Peers that stall, or take all they can, beside others who must still be served."""

import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from websockets.frames import Frame, Opcode

from client_models import CODES, EXPECTED, MODEL
from qlstm import wire
from qlstm.api.transport.peers import SPARE_CONNECTIONS
from qlstm.model import FloatDense, Model, Signal, Tensor, write_bundle
from raw_sockets import frame, raw_socket, request
from serving import error_of, serve, wait_until

MB = 1 << 20
ANN, BOB = "ann-0123456789abcdef", "bob-0123456789abcdef"
CONNECTIONS, ANNS_CONNECTIONS = 16, 12
LIMITS = ("--max-sessions", 64, "--max-body-bytes", 16 * MB, "--max-queue-bytes", 128 * MB)
ANNS_BODIES, ANNS_FRAMES = 96 * MB, 48 * MB
WIDE = Model([FloatDense(input=Signal(4), output=Signal(4096), tensors={"weights": Tensor(np.ones((4096, 4), "f"))})])
LARGE_REPLY = np.ones((1000, 4), np.float32)  # 16 KB, for which 16 MB come back
LONG = np.tile(CODES[0], (1000, 1))  # More than always passes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    write_bundle(WIDE, folder / "wide.safetensors")
    return folder


@pytest.fixture(scope="module")
def patient(folder):
    """Ends no stalled peer. With more workers, each would close its own oldest socket."""
    options = ("--max-connections", CONNECTIONS, "--max-request-seconds", 3600, "--api-key", f"ann:{ANN},bob:{BOB}")
    prelude = "from qlstm.api.transport import websocket; websocket.PRESSED_SECONDS = 3600"
    with serve(folder, *LIMITS, *options, "--workers", 1, prelude=prelude) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def dial(patient):
    """Opens sockets. Once they are closed, the server must hold nothing of them."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(raw_socket(patient))
    wait_until(lambda: is_empty(patient))


def is_empty(server):
    return [server.metric(f"qlstm_{name}") for name in ("connections", "stream_bytes", "body_bytes")] == [1, 0, 0]


def attached(peer, key=None, model="small"):
    assert "error" not in peer.upgrade().call("attach", model=model, key=key)
    return peer


def infer(peer, key, values):
    peer.send(request("/v1/models/small/infer", f"Authorization: Bearer {key}\r\n", input=values))
    return peer.reply()


def check_steps(peer, values):
    np.testing.assert_array_equal(wire.unpack_tensor(peer.call("step", input=values)["output"])[:20], EXPECTED[0, :20])


def begin_frame(peer, size):
    peer.send(struct.pack("!BBQ4x", 0x82, 0xFF, size) + bytes(20_000))


def test_half_sent_frames_count_and_stop_neither_small_frames_nor_another_owner(patient, dial):
    stalled = [attached(dial(), ANN) for _ in range(6)]
    for peer in stalled:
        begin_frame(peer, 16 * MB)
    wait_until(lambda: patient.metric("qlstm_stream_bytes") == ANNS_FRAMES)
    check_steps(attached(dial(), ANN), CODES[0])
    check_steps(attached(dial(), BOB), LONG)
    wait_until(lambda: patient.metric("qlstm_stream_bytes") == ANNS_FRAMES)
    with pytest.raises(TimeoutError):  # The server does not read those that have no memory.
        stalled[-1].socket.settimeout(1)
        stalled[-1].send(bytes(16 * MB - 20_001))


def test_unread_replies_count_and_wait_their_turn(patient, dial):
    stalled = [attached(dial(), ANN, "wide") for _ in range(5)]
    before = patient.metric("qlstm_steps_total")
    for peer in stalled:
        peer.send(frame("step", input=LARGE_REPLY))
        patient.http.get("/healthz")
    wait_until(lambda: patient.metric("qlstm_steps_total") - before == 3000)
    assert attached(dial(), BOB, "wide").call("step", input=LARGE_REPLY)["step"] == 1000
    assert attached(dial(), ANN, "wide").call("step", input=LARGE_REPLY[0])["step"] == 1
    assert patient.metric("qlstm_steps_total") - before == 4001
    wait_until(lambda: 0.9 * ANNS_FRAMES < patient.metric("qlstm_stream_bytes") <= ANNS_FRAMES)
    assert [peer.message()["step"] for peer in stalled] == [1000] * 5


def test_a_fragmented_message_counts_and_arrives_whole(patient, dial):
    peer, data = attached(dial(), ANN), wire.encode_body({"op": "step", "input": LONG}, wire.MSGPACK)
    peer.send(Frame(Opcode.BINARY, data[:100_000], fin=False).serialize(mask=True))
    wait_until(lambda: patient.metric("qlstm_stream_bytes") == 200_000)  # It may well double.
    peer.send(Frame(Opcode.CONT, data[100_000:]).serialize(mask=True))
    assert peer.message()["step"] == len(LONG)
    wait_until(lambda: patient.metric("qlstm_stream_bytes") == 0)


def test_slow_fragments_hold_up_no_large_frame(patient, dial):
    for _ in range(6):
        attached(dial(), ANN).send(Frame(Opcode.BINARY, bytes(100_000), fin=False).serialize(mask=True))
    wait_until(lambda: patient.metric("qlstm_stream_bytes") == 6 * 200_000)
    check_steps(attached(dial(), ANN), LONG)


def test_fragmented_messages_that_do_not_fit_together_all_arrive(dial):
    def send(peer):
        for index in range(15):
            peer.send(Frame(Opcode.CONT if index else Opcode.BINARY, bytes(MB), index == 14).serialize(mask=True))
        return peer.message()["code"]

    with ThreadPoolExecutor(10) as threads:
        assert set(threads.map(send, [attached(dial(), ANN) for _ in range(10)])) == {"malformed_body"}


def test_a_request_that_lost_its_upgrade_header_is_told_so(patient):
    response = patient.http.get("/v1/stream")
    assert "Upgrade: websocket" in error_of(response, 426)["error"] and response.headers["upgrade"] == "websocket"


def test_endless_empty_fragments_end_the_stream(dial):
    peer = attached(dial(), ANN)
    first, more = (Frame(kind, b"", fin=False).serialize(mask=True) for kind in (Opcode.BINARY, Opcode.CONT))
    peer.send(first + more * 530_000)
    assert peer.incoming.read(4)[2:] == (1009).to_bytes(2)


def test_stalled_uploads_leave_another_owner_its_share(patient, dial):
    head = f"POST /v1/models/small/infer HTTP/1.1\r\nAuthorization: Bearer {ANN}\r\nContent-Length: {16 * MB}\r\n\r\n"
    for _ in range(8):
        dial().send(head.encode() + bytes(16 * MB - 1))
    wait_until(lambda: patient.metric("qlstm_errors_total", code="queue_full") == 2)
    assert patient.metric("qlstm_body_bytes") <= ANNS_BODIES
    assert infer(dial(), ANN, np.tile(LONG, (10, 1)))[0] == 429
    assert infer(dial(), ANN, CODES[0])[0] == infer(dial(), BOB, LONG)[0] == 200


def test_no_owner_takes_all_connections(dial):
    for _ in range(ANNS_CONNECTIONS):
        attached(dial(), ANN)
    assert dial().upgrade().call("hello", model="small", key=ANN)["code"] == "too_many_connections"
    assert infer(dial(), ANN, CODES[0])[1]["code"] == "too_many_connections"
    bobs = [infer(dial(), BOB, CODES[0])[0] for _ in range(CONNECTIONS - ANNS_CONNECTIONS + 1)]
    assert bobs == [200] * (CONNECTIONS - ANNS_CONNECTIONS) + [429]


def test_sockets_without_a_key_give_way_the_oldest_first(patient, dial):
    stream = attached(dial(), ANN)
    silent = [dial().upgrade(), *(dial() for _ in range(CONNECTIONS + SPARE_CONNECTIONS + 10))]
    assert infer(dial(), BOB, CODES[0])[0] == 200
    silent[0].wait_for_end()
    assert silent[1].reply()[1]["code"] == "too_many_connections"
    assert silent[1].headers["retry-after"] == "1"
    check_steps(stream, CODES[0])
    assert infer(silent[-1], BOB, CODES[0])[0] == 200
    assert patient.metric("qlstm_connections") == CONNECTIONS + SPARE_CONNECTIONS


def test_pongs_do_not_pile_up_for_a_peer_that_does_not_read(patient, dial):
    peer = attached(dial(), ANN, "wide")
    peer.send(frame("step", input=LARGE_REPLY))
    peer.incoming.peek(1)
    before = patient.metric("qlstm_steps_total")
    peer.send(b"".join(Frame(Opcode.PING, b"%d" % count).serialize(mask=True) for count in range(1000)))
    peer.send(frame("step", input=LARGE_REPLY[0]))
    wait_until(lambda: patient.metric("qlstm_steps_total") > before)
    assert peer.message()["step"] == 1000
    assert peer.incoming.read(5) == Frame(Opcode.PONG, b"999").serialize(mask=False)


def test_a_stalled_stream_is_ended_and_an_idle_one_is_not(folder):
    with serve(folder, *LIMITS, "--max-request-seconds", 2) as server, ExitStack() as stack:

        def dial():
            return stack.enter_context(raw_socket(server))

        idle = attached(dial())
        dial().upgrade()
        attached(dial()).send(b"\x82")
        begin_frame(attached(dial()), MB)
        attached(dial()).send(Frame(Opcode.BINARY, b"x", fin=False).serialize(mask=True))
        attached(dial(), model="wide").send(frame("step", input=LARGE_REPLY))
        wait_until(lambda: server.metric("qlstm_errors_total", code="request_timeout") == 5)
        check_steps(idle, CODES[0])
        idle.send(Frame(Opcode.CLOSE, b"").serialize(mask=True))
        wait_until(lambda: is_empty(server))


def test_a_stalled_stream_gives_way_sooner_to_one_that_waits_for_its_memory(folder):
    prelude = "from qlstm.api.transport import websocket; websocket.PRESSED_SECONDS = 1"
    with serve(folder, *LIMITS, "--max-request-seconds", 3600, prelude=prelude) as server, ExitStack() as stack:
        for _ in range(4):
            begin_frame(attached(stack.enter_context(raw_socket(server))), 16 * MB)
        wait_until(lambda: server.metric("qlstm_stream_bytes") == 64 * MB)  # A single owner gets it all.
        check_steps(attached(stack.enter_context(raw_socket(server))), np.tile(LONG, (5, 1)))
        assert server.metric("qlstm_errors_total", code="request_timeout") >= 1
