"""The Node example, between a mock of Twilio's Media Streams and a real server."""

import base64
import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from calling import call_to, gain, loudness, tone
from qlstm.api.audio.formats import encoding
from qlstm.model import write_bundle
from qlstm.wire import to_pcm
from serving import serve, wait_until

GATEWAY = Path(__file__).parents[2] / "examples/twilio_gateway.cjs"
KEY, FRAME = "a-key-of-enough-length", 160
NODE_ENV = os.environ | {"NODE_PATH": os.environ.get("NODE_PATH", "/usr/share/nodejs")}  # Where Debian puts `ws`


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("node") or subprocess.run(["node", "-e", "require('ws')"], env=NODE_ENV).returncode:
        pytest.skip("Node or its package ws is not installed")
    folder = tmp_path_factory.mktemp("models")
    write_bundle(gain(0.5), folder / "dtln.safetensors")
    write_bundle(loudness(), folder / "silero-vad.safetensors")
    with serve(folder, "--api-key", KEY) as started:
        yield started


@contextmanager
def gateway(server, key, log):
    """Gives its URL."""
    env = NODE_ENV | {"QLSTM_URL": server.url.replace("http", "ws"), "QLSTM_API_KEY": key, "PORT": "0"}
    with log.open("w") as output, subprocess.Popen(["node", GATEWAY], env=env, stdout=output) as process:
        try:
            wait_until(lambda: "\n" in log.read_text())
            yield f"ws://127.0.0.1:{log.read_text().split()[3]}"
            assert process.poll() is None
        finally:
            process.terminate()


def twilio_messages(sid, audio):
    form = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
    events = [("start", {"streamSid": sid, "callSid": "CA1", "tracks": ["inbound"], "mediaFormat": form})]
    for chunk, start in enumerate(range(0, len(audio), FRAME)):
        place = {"track": "inbound", "chunk": str(chunk + 1), "timestamp": str(20 * chunk)}
        events.append(("media", place | {"payload": base64.b64encode(audio[start : start + FRAME]).decode()}))
    events.insert(9, ("dtmf", {"track": "inbound_track", "digit": "1"}))
    yield json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"})
    for number, (event, fields) in enumerate(events, 1):
        yield json.dumps({"event": event, "sequenceNumber": str(number), "streamSid": sid, event: fields})


def test_each_caller_gets_their_own_clean_audio_and_turns(server, tmp_path):
    """Both are still speaking when they hang up."""
    log = tmp_path / "log"
    sounds = {"MZ1": np.pad(tone(500, 8000, 0.64, 0.9), (2560, 0)), "MZ2": tone(700, 8000, 0.96, 0.9)}
    sent = {sid: encoding("mulaw").encode(to_pcm(sound)) for sid, sound in sounds.items()}
    query = {"filter": "dtln", "sample_rate": 8000, "encoding": "mulaw"}
    with gateway(server, KEY, log) as url, connect(url, proxy=None) as first, connect(url, proxy=None) as second:
        first.send("not JSON")
        for messages in zip(*(twilio_messages(sid, audio) for sid, audio in sent.items()), strict=True):
            first.send(messages[0])
            second.send(messages[1])
        for twilio, (sid, audio) in zip((first, second), sent.items(), strict=True):
            replies = [json.loads(twilio.recv(60)) for _ in range(len(audio) // FRAME)]
            found = b"".join(base64.b64decode(reply["media"].pop("payload")) for reply in replies)
            assert all(reply == {"event": "media", "streamSid": sid, "media": {}} for reply in replies)
            with call_to(server, {"subprotocols": ["bearer", KEY]}, **query) as direct:
                direct.send(audio, range(FRAME, len(audio), FRAME))
                expected = direct.finish()[: len(audio)]
            # In another batch, the resampler may round a sample to the neighbouring code.
            np.testing.assert_allclose(*map(encoding("mulaw").decode, (found, expected)), rtol=0.07, atol=8)
            twilio.send(json.dumps({"event": "stop", "streamSid": sid, "stop": {"callSid": "CA1"}}))
            twilio.close()
        wait_until(lambda: log.read_text().count("speech_end") == 2)
        wait_until(lambda: server.metric("qlstm_sessions") == 0)
    turns = sorted(line for line in log.read_text().splitlines() if "speech" in line)
    assert turns == ["MZ1 speech_end 0.96", "MZ1 speech_start 0.32", "MZ2 speech_end 0.96", "MZ2 speech_start 0"]


def test_a_refused_call_is_logged_and_handed_back_to_twilio(server, tmp_path):
    with gateway(server, "wrong", tmp_path / "log") as url, connect(url, proxy=None) as twilio:
        with pytest.raises(ConnectionClosed):
            twilio.recv(60)
        wait_until(lambda: "401" in (tmp_path / "log").read_text())
