"""The examples' calls, in the real frameworks, against `qlstm run`. A plain `pytest` does not collect this file.

docs/voice.md has the command.
"""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
import soxr
from livekit import rtc
from livekit.agents import Agent, AgentSession, io
from livekit.agents.voice.room_io._input import _ParticipantAudioInputStream
from pipecat.audio.vad.vad_analyzer import VADAnalyzer, VADState
from pipecat.frames.frames import FilterUpdateSettingsFrame

from delay_proxy import delay_proxy
from manual import BLOCK, FRAMEWORK
from qlstm.cli import main
from qlstm.client import UnknownModel
from qlstm.client.call_socket import CallSocket
from qlstm.voice.livekit import NoiseFilter as LiveKitFilter
from qlstm.voice.livekit import VoiceDetector as LiveKitDetector
from qlstm.voice.pipecat import NoiseFilter as PipecatFilter
from qlstm.voice.turns import TurnRules, Turns
from serving import reserved_port, serve, wait_until

ROOT, BUNDLES = Path(__file__).parents[3], Path(os.environ["QLSTM_TEST_BUNDLES"])
RATE, PACKET, WINDOW, NEVER_LATE = 16000, 160, 512, 60
DELAYS = {"dtln": 512, "gtcrn": 512}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in (*DELAYS, "silero-vad"):
        (folder / f"{name}.safetensors").write_bytes((BUNDLES / f"{name}.safetensors").read_bytes())
    return folder


@pytest.fixture(scope="module")
def started(folder):
    with serve(folder, "--max-sessions", 64) as server:
        yield server


@pytest.fixture
def server(started):
    yield started
    wait_until(lambda: started.metric("qlstm_sessions") == 0)


@pytest.fixture(params=["pipecat", "livekit"])
def framework(request):
    return request.param


@pytest.fixture
def example(framework):
    return import_module(f"examples.{framework}_call")


def read(path):
    pcm = soundfile.read(path, dtype="int16")[0]
    return pcm[: len(pcm) // PACKET * PACKET]


def run(model, pcm, output):
    soundfile.write(source := output.with_name("input.wav"), pcm, RATE)
    assert main(["run", str(BUNDLES / f"{model}.safetensors"), str(source), "-o", str(output)]) == 0
    return np.load(output).ravel() if output.suffix == ".npy" else soundfile.read(output, dtype="int16")[0]


async def packets(pcm, size=PACKET, pause=0):
    for packet in pcm.reshape(-1, size):
        yield packet.tobytes()
        await asyncio.sleep(pause)


def turns_of(framework, pcm, probabilities):
    """The samples at which the framework's rules start and end speech, given these probabilities."""
    if framework == "livekit":
        turns = Turns(TurnRules())
        return [WINDOW * (step + 1) for step, value in enumerate(probabilities) if turns.add(b"", value)]

    class Replay(VADAnalyzer):
        values = iter(probabilities)

        def num_frames_required(self):
            return WINDOW

        def voice_confidence(self, buffer):
            return next(self.values)

    analyzer, found = Replay(), []
    analyzer.set_sample_rate(RATE)
    for index, packet in enumerate(pcm.reshape(-1, PACKET)):
        if analyzer._run_analyzer(packet.tobytes()) == (VADState.QUIET if len(found) % 2 else VADState.SPEAKING):
            found.append(PACKET * (index + 1))
    return found


@pytest.mark.parametrize("model", DELAYS)
def test_the_audio_is_that_of_qlstm_run(example, server, shared, tmp_path, model):
    noisy, delay = read(shared / "models/gtcrn/noisy.wav"), DELAYS[model]
    noise = example.NoiseFilter(server.url, model=model, deadline=NEVER_LATE)
    voice = example.VoiceDetector(server.url, deadline=NEVER_LATE)
    heard = asyncio.run(example.call(packets(noisy), RATE, noise, voice))
    found, expected = np.frombuffer(heard.audio, np.int16), run(model, noisy, tmp_path / "clean.wav")
    error = np.abs(found[delay:].astype(int) - expected[:-delay])
    print(f"\n{model}: {np.count_nonzero(error)} of {len(error)} samples differ, by at most {error.max()}")
    assert len(found) == len(noisy) and error.max() <= 2


def test_the_turns_are_those_of_qlstm_run(framework, example, server, shared, tmp_path):
    speech = read(shared / "models/speech/speech_16k.wav")
    voice = example.VoiceDetector(server.url, deadline=NEVER_LATE)
    heard = asyncio.run(example.call(packets(speech), RATE, None, voice))
    expected = turns_of(framework, speech, run("silero-vad", speech, tmp_path / "speech.npy"))
    print(f"\n{len(expected)} starts and ends of speech")
    assert heard.turns == expected and len(expected) > 10 and not heard.faults


@pytest.mark.parametrize("rate", [8000, 48000])
def test_another_rate_gives_turns_at_the_same_times(framework, example, server, shared, tmp_path, rate):
    speech = read(shared / "models/speech/speech_16k.wav")[: 10 * RATE]
    theirs = soxr.resample(speech, RATE, rate)
    voice = example.VoiceDetector(server.url, deadline=NEVER_LATE)
    heard = asyncio.run(example.call(packets(theirs, rate // 100), rate, None, voice))
    back = soxr.resample(theirs, rate, RATE)
    expected = turns_of(framework, back, run("silero-vad", back, tmp_path / "speech.npy"))
    assert expected and np.array(heard.turns) / rate == pytest.approx(np.array(expected) / RATE, abs=0.1)


def test_a_distant_server_cleans_all_and_finds_the_same_turns(framework, example, server, shared, tmp_path):
    speech = read(shared / "models/speech/speech_16k.wav")[: 10 * RATE]
    with delay_proxy(server.address, 0.06) as proxy:
        noise, voice = example.NoiseFilter(proxy.url), example.VoiceDetector(proxy.url)
        heard = asyncio.run(example.call(packets(speech, pause=0.01), RATE, noise, voice))
    found, clean = np.frombuffer(heard.audio, np.int16), run("dtln", speech, tmp_path / "clean.wav").astype(int)
    delay = min(range(512, 4000), key=lambda delay: np.abs(found[delay:] - clean[:-delay]).max())
    expected = turns_of(framework, found, run("silero-vad", found, tmp_path / "speech.npy"))
    print(f"\n{delay / RATE * 1000:g} ms late; turns {heard.turns} for {expected}")
    assert len(found) == len(speech) and np.abs(found[delay:] - clean[:-delay]).max() <= 2
    # Pipecat's turns have no time of their own, so they are seen as late as their probabilities come.
    assert expected and heard.turns == pytest.approx(expected, abs=0.15 * RATE * (framework == "pipecat"))
    assert not heard.faults


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
def test_without_a_server_audio_passes_and_speech_is_heard(framework, example, shared, tmp_path, rate):
    speech = read(shared / "models/speech/speech_16k.wav")[: 5 * RATE]
    theirs = soxr.resample(speech, RATE, rate)
    with reserved_port() as port:
        noise, voice = (kind(f"http://127.0.0.1:{port}") for kind in (example.NoiseFilter, example.VoiceDetector))
        heard = asyncio.run(example.call(packets(theirs, rate // 100), rate, noise, voice))
    expected = turns_of(framework, speech, run("silero-vad", speech, tmp_path / "speech.npy"))
    assert heard.audio == theirs.tobytes() and len(heard.faults) == 1
    assert np.array(heard.turns[:2]) / rate == pytest.approx(np.array(expected[:2]) / RATE, abs=0.2)


@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_the_call_goes_on_after_an_outage(example, folder, shared, caplog, outage):
    speech, sent, marks, servers = read(shared / "models/speech/speech_16k.wav")[: 3 * RATE], [], {}, []
    caplog.set_level("INFO", "qlstm.voice")

    def start():
        servers.append(stack.enter_context(serve(folder, "--max-sessions", 64, port=port)))

    async def say(pcm):
        async for packet in packets(pcm, pause=0.01):
            sent.append(packet)
            yield packet

    async def caller():
        async for packet in say(speech):
            yield packet
        servers[0].process.send_signal(signal.SIGKILL if outage == "killed" else signal.SIGSTOP)
        marks["away"] = PACKET * len(sent)
        async for packet in say(np.tile(speech, 2)):
            yield packet
        marks["returning"] = PACKET * len(sent)
        returning = asyncio.create_task(asyncio.to_thread(start if outage == "killed" else lambda: None))
        servers[0].process.send_signal(signal.SIGCONT)
        while caplog.text.count("is back") < 2:
            assert len(sent) < 6000, "they never recovered"
            async for packet in say(np.zeros(PACKET, np.int16)):
                yield packet
        await returning
        async for packet in say(np.zeros(RATE, np.int16)):  # It ends the turn that was under way.
            yield packet
        marks["back"] = PACKET * len(sent)
        async for packet in say(speech):
            yield packet

    with reserved_port() as port, ExitStack() as stack:
        start()
        noise, voice = (kind(servers[0].url, deadline=1) for kind in (example.NoiseFilter, example.VoiceDetector))
        heard = asyncio.run(example.call(caller(), RATE, noise, voice))
        wait_until(lambda: servers[-1].metric("qlstm_sessions") == 0)

    pcm, found = np.frombuffer(b"".join(sent), np.int16), np.frombuffer(heard.audio, np.int16)
    away, back = slice(marks["away"] + PACKET, marks["returning"] - RATE), slice(marks["back"], len(pcm) - RATE)
    delay = heard.audio.index(pcm[away].tobytes()) // 2 - away.start
    print(f"\n{outage}: {delay} samples late; turns {heard.turns}, {marks}, {heard.faults}")
    assert len(found) == len(pcm) and (found[delay:][back] != pcm[back]).mean() > 0.5 and len(heard.faults) == 1
    for part in (away, back):
        assert any(part.start < turn < part.stop for turn in heard.turns[::2])
    assert not [record for record in caplog.records if record.name == "asyncio" and record.levelname == "ERROR"]


def test_a_wrong_model_is_an_error_at_the_start(framework, example, server):
    if framework == "livekit":
        for kind in (example.NoiseFilter, example.VoiceDetector):
            with pytest.raises(UnknownModel):
                kind(server.url, model="wrong", deadline=NEVER_LATE)
        return
    noise = example.NoiseFilter(server.url, model="no-filter", deadline=NEVER_LATE)
    voice = example.VoiceDetector(server.url, model="no-detector", deadline=NEVER_LATE)
    heard = asyncio.run(example.call(packets(np.zeros(RATE, np.int16)), RATE, noise, voice))
    assert len(heard.faults) == 2 and "no-filter" in heard.faults[0] and "no-detector" in heard.faults[1]


def test_pipecat_changes_strength_with_a_frame(server):
    noisy = np.random.default_rng(0).integers(-3000, 3000, RATE).astype(np.int16)

    async def clean():
        await (noise := PipecatFilter(server.url, deadline=NEVER_LATE)).start(RATE)
        before = await noise.filter(noisy.tobytes())
        await noise.process_frame(FilterUpdateSettingsFrame({"strength": 0}))
        after = await noise.filter(noisy.tobytes())
        await noise.stop()
        return (np.frombuffer(each, np.int16)[-4000:].std() for each in (before, after))

    before, after = asyncio.run(clean())
    assert before < after / 4 and after == pytest.approx(noisy.std(), rel=0.05)


def frames_of(pcm, rate, channels=1):
    size = rate // 20 * channels
    return [rtc.AudioFrame(each.tobytes(), rate, channels, rate // 20) for each in pcm.reshape(-1, size)]


@pytest.mark.parametrize("rate", [48000, RATE])
def test_livekits_pre_connect_buffer_leaves_the_call_alone(server, monkeypatch, rate):
    noisy, opened, open_socket = np.random.default_rng(0).integers(-3000, 3000, 480000, np.int16), [], CallSocket.open
    noise = LiveKitFilter(server.url)
    monkeypatch.setattr(CallSocket, "open", lambda *arguments: opened.append(1) or open_socket(*arguments))

    async def hear():
        for index, frame in enumerate(frames_of(noisy[:RATE], RATE)):
            clean = noise._process(frame)
            await asyncio.sleep(0.05)
            if index == 3:
                buffer = frames_of(noisy, rate)
                found = list(_ParticipantAudioInputStream._apply_audio_processor(Mock(_processor=noise), buffer))
                await asyncio.sleep(0)
        noise._close()
        return clean, len(found) == len(buffer) and found[-1] is buffer[-1]

    clean, has_passed = asyncio.run(hear())
    assert has_passed and len(opened) == 1 and np.std(clean.data) < noisy.std() / 4


def test_livekits_filter_follows_a_change_of_format_and_lets_go_unclosed(server):
    noisy = np.random.default_rng(0).integers(-3000, 3000, 96000, np.int16)
    noise = LiveKitFilter(server.url, deadline=NEVER_LATE)

    async def hear():
        for frames in (frames_of(noisy[:RATE], RATE), frames_of(noisy, 48000, 2)):
            for frame in frames:
                clean = noise._process(frame)
                await asyncio.sleep(0)
            assert len(clean.data) == len(frame.data) and np.std(clean.data) < noisy.std() / 4
        source = rtc.AudioSource(RATE, 1, queue_size_ms=0)
        track = rtc.LocalAudioTrack.create_audio_track("caller", source)
        audio = rtc.AudioStream.from_track(track=track, sample_rate=RATE, noise_cancellation=noise)
        async for packet in packets(noisy[:RATE], pause=0.01):
            await source.capture_frame(rtc.AudioFrame(packet, RATE, 1, PACKET))
        await asyncio.gather(audio.aclose(), source.aclose())

    asyncio.run(hear())
    wait_until(lambda: not any(thread.name == "qlstm call" for thread in threading.enumerate()))


def test_livekits_detector_follows_a_change_to_inverted_stereo(server, shared):
    speech = read(shared / "models/speech/speech_16k.wav")[: 5 * RATE]
    stereo = soxr.resample(speech[RATE * 3 // 2 :], RATE, 48000)[:, None] * np.int16([1, -1])

    async def hear(frames):
        stream = LiveKitDetector(server.url, deadline=NEVER_LATE).stream()
        for frame in frames:
            stream.push_frame(frame)
        stream.end_input()
        events = [event async for event in stream]
        await stream.aclose()
        return events

    plain = asyncio.run(hear(frames_of(speech, RATE)))
    changed = asyncio.run(hear(frames_of(speech[: RATE * 3 // 2], RATE) + frames_of(stereo, 48000, 2)))
    times = [event.timestamp for event in changed]
    assert times == sorted(times) and 5 - times[-1] < 0.032
    ends = [next(event for event in each if event.type == "end_of_speech") for each in (plain, changed)]
    assert ends[1].timestamp == pytest.approx(ends[0].timestamp, abs=0.1)
    assert ends[1].frames[0].duration == pytest.approx(ends[0].frames[0].duration, abs=0.1)


def test_the_example_and_the_page_run(framework, server, shared, tmp_path):
    noisy, script = shared / "models/gtcrn/noisy.wav", ROOT / f"examples/{framework}_call.py"
    command = [sys.executable, script, noisy, tmp_path / "clean.wav", "--url", server.url]
    assert "speech starts" in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout
    assert soundfile.info(tmp_path / "clean.wav").frames >= soundfile.info(noisy).frames

    async def page():
        blocks = BLOCK.findall((ROOT / "docs/voice.md").read_text("utf-8"))
        (code,) = [code for _, code in blocks if framework in FRAMEWORK.findall(code)]
        exec(code.replace("http://127.0.0.1:8000", server.url), {})

    asyncio.run(page())


def test_a_livekit_agent_hears_its_user(server, shared):
    speech, states = read(shared / "models/speech/speech_16k.wav")[: 5 * RATE], []
    source = packets(speech, pause=0.01)

    class Microphone(io.AudioInput):
        async def __anext__(self):
            return rtc.AudioFrame(await anext(source), RATE, 1, PACKET)

    async def talk():
        local_only = {"turn_detection": "vad", "interruption": {"mode": "vad"}}
        session = AgentSession(vad=LiveKitDetector(server.url), turn_handling=local_only)
        session.input.audio = Microphone(label="recording")
        session.on("user_state_changed", lambda event: states.append(event.new_state))
        await session.start(Agent(instructions=""))
        await asyncio.to_thread(wait_until, lambda: len(states) >= 2)
        await session.aclose()

    asyncio.run(talk())
    assert states[:2] == ["speaking", "listening"]
