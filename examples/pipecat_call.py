"""Plays a recording into a Pipecat pipeline as if it were a call. Prints its turns, and saves the cleaned audio."""

import argparse
import asyncio
from collections.abc import AsyncIterator

import numpy as np
import soundfile
from pipecat.frames.frames import (
    EndFrame,
    ErrorFrame,
    Frame,
    InputAudioRawFrame,
    StartFrame,
    VADUserStartedSpeakingFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.audio.vad_processor import VADProcessor
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

from qlstm.voice.pipecat import NoiseFilter, VoiceDetector


class Caller(BaseInputTransport):
    """Stands where a real agent has its WebRTC or telephone transport."""

    async def start(self, frame: StartFrame) -> None:
        await super().start(frame)
        await self.set_transport_ready(frame)


class Listener(FrameProcessor):
    """Stands where a real agent has its speech recognition."""

    def __init__(self) -> None:
        super().__init__()
        self.audio = bytearray()
        self.turns: list[int] = []  # The samples at which speech started and ended, by turns
        self.faults: list[str] = []

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, InputAudioRawFrame):
            self.audio += frame.audio
        elif isinstance(frame, VADUserStartedSpeakingFrame | VADUserStoppedSpeakingFrame):
            self.turns.append(len(self.audio) // 2)
        await self.push_frame(frame, direction)


async def call(packets: AsyncIterator[bytes], rate: int, noise: NoiseFilter | None, voice: VoiceDetector) -> Listener:
    caller, listener = Caller(TransportParams(audio_in_enabled=True, audio_in_filter=noise)), Listener()
    pipeline = Pipeline([caller, VADProcessor(vad_analyzer=voice), listener])
    worker = PipelineWorker(pipeline, params=PipelineParams(audio_in_sample_rate=rate), enable_rtvi=False)
    started = asyncio.Event()

    async def on_error(_: PipelineWorker, frame: ErrorFrame) -> None:
        listener.faults.append(frame.error)

    async def speak() -> None:
        await started.wait()
        sent = 0
        async for packet in packets:
            await caller.push_audio_frame(InputAudioRawFrame(packet, rate, 1))
            sent += len(packet)
        while len(listener.audio) < sent:
            await asyncio.sleep(0.01)
        await worker.queue_frame(EndFrame())

    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    worker.add_event_handler("on_pipeline_error", on_error)
    runner = WorkerRunner()
    await runner.add_workers(worker)
    await asyncio.gather(runner.run(), speak())
    return listener


async def in_real_time(path: str, rate: int) -> AsyncIterator[bytes]:
    for block in soundfile.blocks(path, rate // 50, dtype="int16", always_2d=True):
        yield block[:, 0].tobytes()
        await asyncio.sleep(0.02)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("noisy")
    parser.add_argument("clean")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--strength", type=float, default=1.0, help="from 0, the input, to 1, the filter's output")
    args = parser.parse_args()
    rate = soundfile.info(args.noisy).samplerate
    noise, voice = NoiseFilter(args.url, strength=args.strength), VoiceDetector(args.url)
    heard = asyncio.run(call(in_real_time(args.noisy, rate), rate, noise, voice))
    for fault in heard.faults:
        print(fault)
    for index, sample in enumerate(heard.turns):
        print(f"{sample / rate:6.2f} s  speech {'ends' if index % 2 else 'starts'}")
    soundfile.write(args.clean, np.frombuffer(heard.audio, np.int16), rate)
