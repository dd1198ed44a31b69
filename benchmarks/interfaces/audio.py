"""One recording through an audio model, as fast as each way takes it."""

import io
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
import soundfile
import soxr

from benchmarks.interfaces.ways import Setting, Way, command
from qlstm import wire
from qlstm.engine import Pipeline, open_device
from qlstm.model import read_bundle

FRAME_SECONDS = 0.02


def recordings(setting: Setting, seconds: float, name: str) -> Iterator[Way]:
    """Each way presents its result differently, so only the tests compare them."""
    model = read_bundle(setting.bundle(name)).model
    rate, hop = model.sample_rate or 0, model.input.size
    sample, sample_rate = soundfile.read(io.BytesIO((files("qlstm.api.console") / "sample.wav").read_bytes()))
    pcm = wire.to_pcm(np.resize(soxr.resample(sample, sample_rate, rate), int(seconds * rate / hop) * hop))
    with closing(Pipeline(open_device(), model, 3, precompile=False)) as pipeline:
        yield Way("The engine alone", partial(pipeline.infer, model.encode(pcm.reshape(1, -1, hop))), None)

    role = "filter" if model.gives_audio else "transcribe" if model.tokens else "detect"
    wav, flac = setting.folder / "in.wav", setting.folder / "in.flac"
    soundfile.write(wav, pcm, rate)
    soundfile.write(flac, soxr.resample(pcm, rate, 44100), 44100)
    options = {"filter": ["-o", setting.folder / "out.wav"], "detect": ["--segments"], "transcribe": []}[role]
    for kind, path in (("WAV", wav), ("FLAC at 44.1 kHz", flac)):
        yield Way(f"`qlstm run`, {kind}", partial(command, "run", setting.bundle(name), path, *options), None)
        post = partial(setting.post, f"/v1/audio?{role}={name}", path.read_bytes(), "application/octet-stream")
        yield Way(f"`POST /v1/audio`, {kind}", post, None)

    frames = np.split(pcm, range(size := int(rate * FRAME_SECONDS), len(pcm), size))
    query: dict[str, Any] = {role: name, "sample_rate": rate}

    def call() -> list[object]:
        with setting.client.call(**query) as opened:
            for frame in frames:
                opened.send(frame.tobytes())
            opened.end()
            return list(opened)

    async def async_call() -> list[object]:
        async with setting.async_client.call(**query) as opened:
            for frame in frames:
                await opened.send(frame.tobytes())
            await opened.end()
            return [message async for message in opened]

    def stream() -> list[object]:
        with setting.client.stream(name) as opened:
            for frame in frames:
                opened.send_chunk(frame)
            return [opened.receive() for _ in frames]

    def session() -> object:
        with setting.client.session(name) as opened:
            return opened.sequence(pcm.reshape(-1, hop))

    yield Way("`Client` call, 20 ms frames", call, None)
    yield Way("`AsyncClient` call, 20 ms frames", lambda: setting.loop.run_until_complete(async_call()), None)
    yield Way("`Client` stream, 20 ms frames", stream, None)
    yield Way("`Client` session, one sequence", session, None)
