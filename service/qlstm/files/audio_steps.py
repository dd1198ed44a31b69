"""A recording to a model's steps, a piece at a time, so that its length costs no memory."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import BinaryIO

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.files.live_wav import LiveWav
from qlstm.files.sound import Decoder
from qlstm.model import Array, Model

# No recording is beyond these, and a damaged header must not turn a small file into gigabytes.
_MAX_UPSAMPLING, _MAX_SAMPLE_RATE = 16, 768_000
_CANCELLED = 0.25  # of the power that unrelated channels would mix to
_DECODED_AT_ONCE = 1 << 15
_LIVE_SAMPLES = 1 << 11  # Live audio is decoded and run in pieces of this size.
_PIECE_SAMPLES, _MOST_PIECE_STEPS = 1 << 16, 1024


class AudioSteps:
    """A model with several inputs takes a channel for each. Otherwise channels are mixed, unless they stay `apart`."""

    def __init__(
        self, file: BinaryIO | LiveWav, model: Model, channel: int | None = None, *, apart: bool = False
    ) -> None:
        if not model.sample_rate:
            raise InvalidInput(
                "the model has no sample rate, so it takes no audio. If its input is audio samples, convert it with "
                "`qlstm convert --sample-rate HZ`; if it takes features, give those as .npy or .csv"
            )
        self.sound = file if isinstance(file, LiveWav) else Decoder(file)
        self._is_live = isinstance(file, LiveWav)
        self._rate, self._ports, self._channel = model.sample_rate, model.inputs, channel
        self._mixes = len(model.inputs) == 1 and not apart

    def pieces(self, silence: int = 0) -> Iterator[Array]:
        """Each is [streams, steps, inputs], and only the last is shorter. `silence` samples are added at the end."""
        hop, ports = self._ports[0].size, len(self._ports)
        steps = min(max(1, (_LIVE_SAMPLES if self._is_live else _PIECE_SAMPLES) // hop), _MOST_PIECE_STEPS)
        for samples in _regrouped(self._resampled(silence), steps * hop):
            blocks = np.pad(samples, ((0, -len(samples) % hop), (0, 0))).reshape(-1, hop, samples.shape[1])
            yield blocks.transpose(2, 0, 1) if ports == 1 else blocks.transpose(0, 2, 1).reshape(1, -1, hop * ports)

    def _resampled(self, silence: int) -> Iterator[Array]:
        import soxr

        blocks = map(
            self._picked, _regrouped(self.sound.blocks(), _LIVE_SAMPLES if self._is_live else _DECODED_AT_ONCE)
        )
        chosen = mix(blocks) if self._mixes else blocks
        first = next(chosen)
        _check_rate(self.sound.rate, self._rate)
        if self.sound.rate == self._rate:
            yield from chain([first], chosen)
        else:
            resampler = soxr.ResampleStream(self.sound.rate, self._rate, first.shape[1])
            yield from map(resampler.resample_chunk, chain([first], chosen))
            yield resampler.resample_chunk(first[:0], last=True)
        yield np.zeros((silence, first.shape[1]), np.float32)

    def _picked(self, channels: Array) -> Array:
        if self._channel is not None:
            if self._channel not in range(1, (count := channels.shape[1]) + 1):
                raise InvalidInput(f"there is no channel {self._channel}; expected a number from 1 to {count}")
            channels = channels[:, [self._channel - 1]]
        names = ", ".join(port.name for port in self._ports)
        if len({port.size for port in self._ports}) > 1:
            raise InvalidInput(
                f"the model's inputs ({names}) are not all audio; expected a .npz with an array for each"
            )
        if len(self._ports) not in (1, channels.shape[1]):
            raise InvalidInput(f"found {channels.shape[1]} channel(s); expected one for each of the inputs {names}")
        return channels


def mix(blocks: Iterable[Array]) -> Iterator[Array]:
    """The mean of each block's channels, as [samples, 1]. At the end, it fails if that lost the sound."""
    length, count = 0, 1
    sums = squares = np.zeros(1)  # of each channel, and last of the mix
    for block in blocks:
        if (count := block.shape[1]) == 1:
            yield block
            continue
        with np.errstate(invalid="ignore", over="ignore"):  # The model refuses samples that are not finite.
            rows = np.array(block.T, np.float64, order="C")
            rows = np.vstack([rows, rows.mean(axis=0)])
            length, sums, squares = length + len(block), sums + rows.sum(axis=1), squares + (rows**2).sum(axis=1)
        yield rows[-1, :, None].astype(np.float32)
    if length > 1 and np.isfinite(squares).all():
        powers = squares / length - (sums / length) ** 2
        if powers[-1] + 1e-12 < _CANCELLED * powers[:-1].mean() / count:
            raise InvalidInput(
                f"its {count} channels cancel when mixed, as they do when one is wired the other way round; "
                "pick one with --channel 1"
            )


def _regrouped(blocks: Iterable[Array], length: int) -> Iterator[Array]:
    """The same samples in blocks of `length`, and then the rest."""
    held: list[Array] = []
    count = 0
    for block in filter(len, blocks):
        held.append(block)
        if (count := count + len(block)) >= length:
            joined, count = np.concatenate(held), count % length
            whole = len(joined) - count
            yield from np.split(joined[:whole], whole // length)
            held = [joined[whole:]]
    if count:
        yield np.concatenate(held)


def _check_rate(rate: int, model_rate: int) -> None:
    if rate * _MAX_UPSAMPLING < model_rate:
        raise InvalidInput(f"the sample rate is {rate} Hz; expected at least {model_rate / _MAX_UPSAMPLING:g} Hz")
    if rate > (highest := max(model_rate, _MAX_SAMPLE_RATE)):
        raise InvalidInput(f"the sample rate is {rate} Hz; expected at most {highest} Hz")
