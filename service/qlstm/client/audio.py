"""Turns a caller's packets of audio into a model's samples, and a model's audio back.

It works outside the retries: a packet is converted once and its output once, so a replay sends the same bytes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm import wire
from qlstm.client.encodings import BYTES, AudioFormat, Bytes, check_no_header
from qlstm.client.resampler import NO_SAMPLES, Mark, Resampler, Samples
from qlstm.errors import InvalidInput

_CANCELLED = 0.1  # of the power that unrelated channels would mix to
_SECONDS_TO_JUDGE = 0.1
_SILENT_POWER = 1e-5  # Below -50 dB there is only hum or noise to lose.


class _Progress(NamedTuple):
    cut: bytes = b""  # The start of a frame that the last packet split
    frames: int = 0  # Since the recording began
    form: str = "float32"  # Of the last packet
    mixed: float = 0  # The energy of the channels' mean, since the recording began
    unrelated: float = 0  # What that would be if the channels were unrelated


class Packet(NamedTuple):
    samples: Samples  # At the model's rate. There may be none.
    form: str  # Of its audio output: BYTES, or an array's type
    before: tuple[_Progress, Mark]
    total: int | None = None  # If it ends a recording: the frames of output that the whole recording gives
    excess: int = 0  # The zeros that only fill its last step


def check_model(audio_format: AudioFormat, model: Mapping[str, Any]) -> bool:
    """Whether the client can convert this model's audio. Raises if the format needs that, and it cannot."""
    convertible = len(model["inputs"]) == 1 and not (model["gives_audio"] and len(model["outputs"]) > 1)
    if not model["sample_rate"] or not (convertible or audio_format.is_native(model["sample_rate"])):
        raise _unconvertible(model)
    return convertible


def _unconvertible(model: Mapping[str, Any]) -> InvalidInput:
    if rate := model["sample_rate"]:
        message = f"the model has several audio ports; expected arrays at its own {rate} Hz, with no other format"
    else:
        message = "the model takes no audio; expected arrays of steps, and no sample_rate, channels or encoding"
    return InvalidInput(message, code="wrong_sample_rate")


class Converter:
    """The audio of one session. `model` is its description, or a stream's greeting."""

    def __init__(self, audio_format: AudioFormat, model: Mapping[str, Any], output_dtype: str | None) -> None:
        if not check_model(audio_format, model):
            raise _unconvertible(model)
        self._format, self._model, self._output_dtype = audio_format, model, output_dtype
        self.step_size = int(np.prod(model["inputs"][0]["shape"]))
        self.output_size = sum(int(np.prod(port["shape"])) for port in model["outputs"])
        theirs, ours = model["sample_rate"], int(audio_format.sample_rate or model["sample_rate"])
        self.native, self._resamples = audio_format.is_native(theirs), ours != theirs
        self._frames_to_judge = _SECONDS_TO_JUDGE * ours
        self.lag: int = round(model["lag"] * ours / theirs)
        self._inward, self._outward = Resampler(ours, theirs), Resampler(theirs, ours)
        self._progress = _Progress()

    def copy(self) -> "Converter":
        twin = Converter(self._format, self._model, self._output_dtype)
        twin._progress = self._progress
        twin._inward.go_to(self._inward.mark)
        twin._outward.go_to(self._outward.mark)
        return twin

    def take(self, audio: Bytes | NDArray[Any]) -> Packet:
        progress, mark = self._progress, self._inward.mark
        if isinstance(audio, Bytes):
            check_no_header(audio)
            (values, cut), form = self._format.split(progress.cut + bytes(audio)), BYTES
        elif progress.cut:
            raise InvalidInput("the last packet ended within a frame; expected bytes that finish it", code="wrong_type")
        else:
            values, cut, form = audio, b"", self._output_dtype or audio.dtype.name
        frames = self._format.decode(values)
        samples = frames.mean(axis=1)
        after = progress._replace(cut=cut, frames=progress.frames + len(samples), form=form)
        self._progress = self._check_mix(after, frames, samples) if frames.shape[1] > 1 and len(frames) else after
        return Packet(self._inward.feed(samples), form, (progress, mark))

    def _check_mix(self, progress: _Progress, frames: Samples, mean: Samples) -> _Progress:
        """Adds a packet's energy, and refuses it if the channels have cancelled over the recording so far."""
        mixed = progress.mixed + float(mean.var()) * len(mean)
        unrelated = progress.unrelated + float(frames.var(axis=0).mean()) * len(mean) / frames.shape[1]
        heard = progress.frames >= self._frames_to_judge and unrelated > _SILENT_POWER * progress.frames
        if heard and mixed < _CANCELLED * unrelated:
            raise InvalidInput(
                f"the {frames.shape[1]} channels cancel when mixed, as they do when one is wired the other way round; "
                "send only one"
            )
        return progress._replace(mixed=mixed, unrelated=unrelated)

    def end(self, buffered: int) -> Packet:
        """What the resampler held, and silence that brings the last output out. `buffered` await a whole step."""
        progress, mark = self._progress, self._inward.mark
        samples = self._inward.feed(NO_SAMPLES, last=True)
        lag = self._model["lag"]
        excess = -(buffered + len(samples) + lag) % self.step_size
        self._progress = _Progress(form=progress.form)
        form = progress.form if progress.form == BYTES else self._output_dtype or progress.form
        return Packet(np.pad(samples, (0, lag + excess)), form, (progress, mark), progress.frames + self.lag, excess)

    def take_back(self, packet: Packet) -> None:
        """As if this packet, and all after it, had never come."""
        self._progress, mark = packet.before
        self._inward.go_to(mark)

    def give(self, packet: Packet, output: NDArray[Any] | None) -> NDArray[Any] | bytes:
        """The caller's answer, from the output [T,O] of the steps that the packet completed."""
        if self._model.get("gives_tokens"):
            return np.empty((0, self.output_size), np.int32) if output is None else output
        if output is None:
            output = np.empty((0, self.output_size), np.float32)
        if not self._model["gives_audio"]:
            return self._narrowed(output)
        given = self._outward.mark.given
        samples = self._outward.feed(output.ravel()[: output.size - packet.excess], last=packet.total is not None)
        if packet.total is not None and self._resamples:  # Rounding to two rates may have added or lost a few.
            owed = max(0, packet.total - given)
            samples = np.pad(samples[:owed], (0, max(0, owed - len(samples))))
        return self._format.encode(samples if packet.form == BYTES else self._narrowed(samples), packet.form)

    def _narrowed(self, output: NDArray[Any]) -> NDArray[Any]:
        return wire.to_float16(output) if self._output_dtype == "float16" else output

    def restart_input(self) -> Packet:
        """Drops what is held. Gives a packet by which to take that back."""
        packet = Packet(NO_SAMPLES, self._progress.form, (self._progress, self._inward.mark))
        self._progress = _Progress(form=packet.form)
        self._inward.go_to(Mark())
        return packet

    def restart_output(self) -> None:
        self._outward.go_to(Mark())
