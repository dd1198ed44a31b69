"""Plays a recording into a LiveKit audio track as if it were a call. Prints its turns, and saves the cleaned audio."""

import argparse
import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import numpy as np
import soundfile
from livekit import rtc
from livekit.agents.vad import VADEventType

from qlstm.voice.livekit import NoiseFilter, VoiceDetector


@dataclass
class Heard:
    audio: bytearray = field(default_factory=bytearray)
    turns: list[int] = field(default_factory=list)  # The samples at which speech started and ended, by turns
    faults: list[str] = field(default_factory=list)


async def call(packets: AsyncIterator[bytes], rate: int, noise: NoiseFilter | None, voice: VoiceDetector) -> Heard:
    """Each packet holds 10 ms. The track is local, so there is no room and no LiveKit server."""
    source = rtc.AudioSource(rate, 1, queue_size_ms=0)
    track = rtc.LocalAudioTrack.create_audio_track("caller", source)
    audio = rtc.AudioStream(track, sample_rate=rate, noise_cancellation=noise)
    speech, heard = voice.stream(), Heard()
    voice.on("error", lambda fault: heard.faults.append(str(fault)))

    async def speak() -> None:
        async for packet in packets:
            await source.capture_frame(rtc.AudioFrame(packet, rate, 1, len(packet) // 2))
            frame = (await anext(audio)).frame
            heard.audio += bytes(frame.data)
            speech.push_frame(frame)
        speech.end_input()

    async def listen() -> None:
        async for event in speech:
            if event.type != VADEventType.INFERENCE_DONE:
                heard.turns.append(event.samples_index)

    try:
        await asyncio.gather(speak(), listen())
    finally:
        await asyncio.gather(speech.aclose(), audio.aclose(), source.aclose())
    return heard


async def in_real_time(path: str, rate: int) -> AsyncIterator[bytes]:
    for block in soundfile.blocks(path, rate // 100, dtype="int16", always_2d=True, fill_value=0):
        yield block[:, 0].tobytes()
        await asyncio.sleep(0.01)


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
