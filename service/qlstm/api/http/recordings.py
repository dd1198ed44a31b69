"""Decodes and encodes a request's audio files. Memory is counted first, and nothing starts once the client has left."""

import math

import numpy as np

from qlstm.api.http.messages import WireRequest
from qlstm.errors import InvalidInput
from qlstm.files import Recording, TooMuchSound, check_rate, checked_steps, encode_wav, measure_wav, parse_wav
from qlstm.model import Model

MAX_SAMPLES = 1 << 25  # Over all channels: as many as 64 MiB of 16-bit audio hold
_SAMPLE_BYTES = 4


async def decode_recording(
    request: WireRequest, data: bytes, model: Model, channel: int | None, reply_bytes_per_sample: float
) -> Recording:
    """Decodes a file into the model's steps, and reserves memory for those and for the reply."""
    uploads, owner = request.service.codec.uploads, request.owner

    async def decode() -> Recording:
        rate, ports = model.sample_rate, model.inputs
        in_file, resampled = await uploads.in_process(owner, measure_wav, data, rate, len(ports), MAX_SAMPLES)
        # The file's own samples are freed before the reply is made.
        beside_steps = max(_SAMPLE_BYTES * in_file, math.ceil(reply_bytes_per_sample * resampled))
        request.hold(_SAMPLE_BYTES * resampled + beside_steps)
        sound = await uploads.in_process(owner, parse_wav, data, rate, ports, channel)
        return sound._replace(steps=await uploads.in_thread(owner, checked_steps, sound.steps, model))

    return await request.while_connected(decode())


async def encode_recording(request: WireRequest, output: Recording, model: Model) -> bytes:
    """The WAV file of a model's audio, with the length, rate and width that `output` states."""
    assert output.sample_rate and model.sample_rate
    check_rate(output.sample_rate, model.sample_rate)
    most = max(output.samples * len(model.outputs), output.steps.size * output.sample_rate // model.sample_rate)
    if most > MAX_SAMPLES:
        raise TooMuchSound
    request.hold(_SAMPLE_BYTES * most)
    return await request.while_connected(request.service.codec.uploads.in_thread(request.owner, _encode, output, model))


def _encode(output: Recording, model: Model) -> bytes:
    if not np.isfinite(output.steps).all():
        raise InvalidInput("the audio holds NaN or infinity; expected samples", code="not_finite")
    return encode_wav(output.steps, model, output)
