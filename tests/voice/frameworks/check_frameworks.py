"""The examples' calls, in the real frameworks, against `qlstm run`. A plain `pytest` does not collect this file.

docs/voice.md has the command.
"""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from livekit import rtc
from livekit.agents import Agent, AgentSession, io
from pipecat.audio.vad.vad_analyzer import VADAnalyzer, VADState

from manual import BLOCK
from qlstm.cli import main
from qlstm.voice.link import DEADLINE, Link
from qlstm.voice.livekit import VoiceDetector as LiveKitDetector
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


@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_the_call_goes_on_after_an_outage(example, folder, shared, tmp_path, monkeypatch, outage):
    speech = read(shared / "models/speech/speech_16k.wav")[: 3 * RATE]
    sent, marks, servers, ask = [], {}, [], Link.ask
    answered = {PACKET: [], WINDOW: []}  # The filter's frames, and the detector's

    def recorded(link, pcm):
        # The usual deadline holds only in the outage, so that a slow machine does not cause another.
        link._target = replace(link._target, deadline=DEADLINE if marks.keys() == {"away"} else NEVER_LATE)
        answered[len(pcm)].append((answer := ask(link, pcm)) is not None)
        return answer

    def start():
        options = "--max-sessions", 64, "--state", tmp_path / "state.db"
        servers.append(stack.enter_context(serve(folder, *options, port=port)))

    async def say(pcm):
        for packet in pcm.reshape(-1, PACKET):
            sent.append(packet)
            yield packet.tobytes()
            while any(len(answers) < PACKET * len(sent) // size for size, answers in answered.items()):
                await asyncio.sleep(0.002)

    async def caller():
        async for packet in say(speech[: 3 * RATE // 2]):
            yield packet
        servers[0].process.send_signal(signal.SIGKILL if outage == "killed" else signal.SIGSTOP)
        marks["away"] = PACKET * len(sent)
        async for packet in say(speech[3 * RATE // 2 :]):
            yield packet
        marks["returning"] = PACKET * len(sent)
        if outage == "killed":
            await asyncio.to_thread(start)
        servers[-1].process.send_signal(signal.SIGCONT)
        while not all(answers[-1] for answers in answered.values()):
            assert len(sent) < 5000, "they never recovered"
            async for packet in say(speech[: 4 * PACKET]):
                yield packet
            await asyncio.sleep(0.1)
        marks["back"] = PACKET * len(sent)
        async for packet in say(speech):
            yield packet

    monkeypatch.setattr(Link, "ask", recorded)
    with reserved_port() as port, ExitStack() as stack:
        start()
        noise, voice = (
            kind(servers[0].url, deadline=NEVER_LATE) for kind in (example.NoiseFilter, example.VoiceDetector)
        )
        heard = asyncio.run(example.call(caller(), RATE, noise, voice))
        wait_until(lambda: servers[-1].metric("qlstm_sessions") == 0)

    delay, pcm = DELAYS["dtln"], np.concatenate(sent)
    assert len(heard.audio) == pcm.nbytes
    found, resumed = (
        np.frombuffer(heard.audio, np.int16)[delay:],
        PACKET * (len(sent) - answered[PACKET][::-1].index(0)),
    )
    assert (found[marks["away"] : resumed] == pcm[marks["away"] : resumed]).all()
    error = np.abs(found[resumed:].astype(int) - run("dtln", pcm[resumed:], tmp_path / "clean.wav")[:-delay])
    print(f"\n{outage}: off by at most {error.max()} afterwards; turns {heard.turns}, {marks}, {heard.faults}")
    assert resumed < marks["back"] and error.max() <= 2 and len(heard.faults) == 1
    first_start, first_end, second_start, *_ = heard.turns
    assert first_start < marks["away"] < first_end < marks["returning"] <= marks["back"] < second_start


def test_the_example_and_the_page_run(framework, server, shared, tmp_path):
    noisy, script = shared / "models/gtcrn/noisy.wav", ROOT / f"examples/{framework}_call.py"
    command = [sys.executable, script, noisy, tmp_path / "clean.wav", "--url", server.url]
    assert "speech starts" in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout
    assert soundfile.info(tmp_path / "clean.wav").frames >= soundfile.info(noisy).frames

    async def page():
        for language, code in BLOCK.findall((ROOT / f"docs/{framework}.md").read_text("utf-8")):
            if language == "python":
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
