"""Train the small recogniser of spoken digits in tests/fixtures/digits. Its README says how to run this."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.transducer import BLANK, HOP, MELS, SPECIAL_TOKENS, STRIDE, WINDOW, Sizes, Transducer, export, fbank
from tests.support.spoken_digits import DIGITS, RATE, TRAINING_VOICES, spoken_digits

SPELLINGS = {word: [f"▁{word}"] for word in DIGITS} | {
    "ZERO": ["▁ZE", "RO"],
    "FOUR": ["▁F", "OUR"],
    "FIVE": ["▁F", "IVE"],
    "SEVEN": ["▁SE", "VEN"],
}
PIECES = list(dict.fromkeys(itertools.chain(*SPELLINGS.values())))
TOKENS = {word: [len(SPECIAL_TOKENS) + PIECES.index(piece) for piece in SPELLINGS[word]] for word in DIGITS}
SIZES = Sizes(
    layers=2, width=64, cells=96, feed_forward=128, channels=(8, 16, 32), decoder=32, joiner=64, vocabulary=16
)

PHRASES, STREAMS, FRAMES = 4000, 24, 64  # A step trains on 64 encoder frames, or 2.6 s, of each of 24 streams.
SAMPLES = (FRAMES * STRIDE + WINDOW - STRIDE) * HOP
FLOOR = float(np.log(np.finfo(np.float32).eps))
CENTRE, SPREAD = -6.0, 4.0  # Training sees features scaled by these, which end up in the first convolution.
IMPOSSIBLE = -1e4
LEARNING_RATE = 5e-3

Samples = NDArray[np.float32]
Phrase = tuple[Samples, list[str]]


class Batch(NamedTuple):
    features: Tensor  # [streams, feature frames, mels]
    tokens: Tensor  # [streams, context + tokens], padded with blanks
    allowed: Tensor  # [streams, frames, tokens]: whether a frame may give a token


def synthesise() -> list[Phrase]:
    """Half of the phrases come from flite, which has few voices but sounds more like a person."""
    programs = [[voice for voice in TRAINING_VOICES if voice.startswith(name)] for name in ("espeak-ng", "flite")]

    def phrase(index: int) -> Phrase:
        random = np.random.default_rng([index, 1])
        # Tests use small seeds, so these start far above them.
        return spoken_digits(random.choice(programs[index % 2]), 10**9 + index, random.integers(1, 6), pause=0)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(phrase, range(PHRASES)))


class Batches(IterableDataset[Batch]):
    """Endless batches of phrases, distorted and laid out between pauses."""

    def __init__(self, phrases: list[Phrase]) -> None:
        self._phrases, self._random = phrases, np.random.default_rng(0)
        self._noises = [self._coloured_noise(slope) for slope in np.linspace(-1, 0.3, 16)]

    def __iter__(self) -> Iterator[Batch]:
        while True:
            audio, labels = zip(*(self._speech() for _ in range(STREAMS)), strict=True)
            longest = max(map(len, labels))
            tokens = torch.full((STREAMS, SIZES.context + longest), BLANK)
            allowed = torch.zeros(STREAMS, FRAMES, longest, dtype=torch.bool)
            for stream, row in enumerate(labels):
                tokens[stream, : SIZES.context] = torch.tensor(self._context())
                for position, (token, frames) in enumerate(row):
                    tokens[stream, SIZES.context + position] = token
                    allowed[stream, frames, position] = True
            features = fbank(torch.from_numpy(np.stack([self._through_a_line(samples) for samples in audio])))
            yield Batch(self._distorted(features), tokens, allowed)

    def _coloured_noise(self, slope: float) -> Samples:
        spectrum = np.fft.rfft(self._random.standard_normal(20 * RATE))
        noise = np.fft.irfft(spectrum * (np.linspace(0, RATE / 2, len(spectrum)) + 50) ** slope)
        return (noise / noise.std()).astype(np.float32)

    def _context(self) -> list[int]:
        earlier = [token for word in self._random.choice(DIGITS, self._random.integers(4)) for token in TOKENS[word]]
        return [-1, BLANK, *earlier][-SIZES.context :]

    def _speech(self) -> tuple[Samples, list[tuple[int, slice]]]:
        """One stream's samples, and its tokens with the frames in which each may come."""
        random, audio, labels = self._random, np.zeros(SAMPLES, np.float32), []
        start = int(random.choice([0, random.uniform(0, 0.6), SAMPLES], p=[0.2, 0.72, 0.08]) * RATE)
        for index in random.integers(len(self._phrases), size=4):
            samples, words = self._phrases[index]
            # Resampling moves the formants, as a vocal tract of another length would.
            samples = soxr.resample(samples, RATE, RATE * np.exp(random.uniform(-0.18, 0.2)), "LQ")
            if start + len(samples) > SAMPLES - 0.15 * RATE:
                continue
            audio[start : start + len(samples)] = samples * (random.uniform(0.5, 1) / np.abs(samples).max())
            # Words are taken to be equally long, so the limits on a token's time leave some slack.
            edges = np.linspace(start, start + len(samples), len(words) + 1) / (STRIDE * HOP)
            for word, (first, last) in zip(words, itertools.pairwise(edges), strict=True):
                labels += [(token, slice(int(first) + 2, int(last) + 5)) for token in TOKENS[word]]
            start += len(samples) + int(random.uniform(0.02, 0.5) * RATE)
        return audio, labels

    def _through_a_line(self, audio: Samples) -> Samples:
        """Add echoes and noise, choose a volume, and sometimes keep only a telephone's band."""
        random = self._random
        if random.random() < 0.3:
            for delay in random.integers(20, 800, size=3):
                audio[delay:] += random.uniform(-0.4, 0.4) * audio[:-delay]
        if random.random() < 0.65:
            noise = self._noises[random.integers(len(self._noises))][random.integers(10 * RATE) :][:SAMPLES]
            noise = noise * 10 ** random.uniform(-3.5, -1.4 if audio.any() else -0.3)
            start, end = sorted(random.integers(SAMPLES, size=2)) if random.random() < 0.3 else (0, SAMPLES)
            audio[start:end] += noise[start:end]
        if random.random() < 0.15:
            audio = soxr.resample(soxr.resample(audio, RATE, 8000), 8000, RATE)
        return (audio * 10 ** random.uniform(-1.5, 0.1)).clip(-1, 1)

    def _distorted(self, features: Tensor) -> Tensor:
        """Warp, colour and mask the spectrum, so that the model cannot rely on the details of a few voices."""

        def curves(knots: int) -> Tensor:
            return functional.interpolate(torch.randn(STREAMS, 1, knots), MELS, mode="linear", align_corners=True)

        bands = torch.arange(MELS)
        source = (bands + 1.2 * curves(5)).clamp(0, MELS - 1.001).expand_as(features)
        features = torch.lerp(features.gather(2, source.long()), features.gather(2, source.long() + 1), source.frac())
        features = torch.where(features > FLOOR + 0.01, features + curves(3) + 0.7 * curves(10), features)
        features = scaled(features.clamp(min=FLOOR))
        for _ in range(2):
            hidden = (bands - MELS * torch.rand(STREAMS, 1, 1)).abs() < 7 * torch.rand(STREAMS, 1, 1) - 2
            features = torch.where(hidden, features.mean(2, keepdim=True), features)
        return features


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum. PyTorch's own takes no convolutions and needs fast bfloat16."""

    def __init__(self, matrices: list[Tensor]) -> None:
        super().__init__(matrices, {"lr": LEARNING_RATE})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for weights in group["params"]:
            momentum = self.state[weights].setdefault("momentum", torch.zeros_like(weights)).lerp_(weights.grad, 0.1)
            update = weights.grad.lerp(momentum, 0.9).flatten(1)
            update /= update.norm() + 1e-7
            wide = update.T if len(update) > update.shape[1] else update
            for _ in range(5):  # This Newton-Schulz iteration moves every singular value towards 1.
                gram = wide @ wide.T
                wide.copy_(3.4445 * wide + (2.0315 * gram @ gram - 4.775 * gram) @ wide)
            weights -= group["lr"] * (0.2 * max(update.shape) ** 0.5 * update.view(weights.shape) + 0.1 * weights)


def scaled(features: Tensor) -> Tensor:
    return (features - CENTRE) / SPREAD


def transducer_loss(model: Transducer, encoded: Tensor, batch: Batch) -> Tensor:
    """The negative log-likelihood per token, over alignments with one token or blank a frame, as in greedy search."""
    contexts, targets = batch.tokens.unfold(1, SIZES.context, 1), batch.tokens[:, SIZES.context :]
    decoded = model.decoder(contexts.flatten(0, 1)).unflatten(0, contexts.shape[:2])
    scores = model.joiner(encoded[:, :, None], decoded[:, None]).log_softmax(3)
    advance = scores[:, :, :-1].gather(3, targets[:, None, :, None].expand(-1, FRAMES, -1, -1))[..., 0]
    advance = advance.masked_fill(~batch.allowed, IMPOSSIBLE)
    # Entry n of a row is the log-probability that the stream has given its first n tokens.
    given = functional.pad(torch.zeros(STREAMS, 1), (0, targets.shape[1]), value=IMPOSSIBLE)
    for blank, token in zip(scores[..., BLANK].unbind(1), advance.unbind(1), strict=True):
        given = torch.logaddexp(given + blank, functional.pad(given[:, :-1] + token, (1, 0), value=IMPOSSIBLE))
    counts = (targets != BLANK).sum(1, keepdim=True)
    likelihoods = given.gather(1, counts)
    return -likelihoods[likelihoods > IMPOSSIBLE / 2].sum() / counts.sum()


@torch.no_grad()
def wait_in_silence(model: Transducer, hidden: Tensor, cell: Tensor) -> None:
    """Move the first two streams on by 20 s, of digital silence and of noise, so that cells drift as in a call."""
    noise = torch.randn(2, 20 * RATE) * torch.tensor([[0], [1]]) * 10 ** torch.empty(()).uniform_(-4, -1.5)
    _, hidden[:, :2], cell[:, :2] = model.encoder(scaled(fbank(noise)), hidden[:, :2], cell[:, :2])


def train(phrases: list[Phrase], steps: int) -> Transducer:
    torch.manual_seed(0)
    model = Transducer(SIZES)
    for module in model.encoder.encoder_embed.conv[::2]:
        torch.nn.init.kaiming_normal_(module.weight)
    model.encoder.encoder_embed.conv.to(memory_format=torch.channels_last)  # Convolutions are faster this way.
    matrices = [weights for weights in model.encoder.parameters() if weights.dim() > 1][1:]
    others = [weights for weights in model.parameters() if all(weights is not matrix for matrix in matrices)]
    optimisers = Muon(matrices), torch.optim.AdamW(others, betas=(0.9, 0.98), fused=True)
    hidden, cell = model.encoder.initial_state(STREAMS)
    losses = []
    for step, batch in enumerate(itertools.islice(DataLoader(Batches(phrases), None, num_workers=1), steps), 1):
        encoded, hidden, cell = model.encoder(batch.features, hidden, cell)
        loss = transducer_loss(model, encoded, batch)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(step / 30, 1.01 - step / steps)
            optimiser.step()
        # Most streams carry their state into the next step, so the model learns to run without a reset.
        goes_on = torch.rand(STREAMS, 1) > torch.linspace(0, 0.3, STREAMS)[:, None]
        hidden, cell = hidden.detach() * goes_on, cell.detach() * goes_on
        if step % 10 == 0:
            wait_in_silence(model, hidden, cell)
        losses.append(loss.item())
        if step % 100 == 0:
            print(f"Step {step}: loss {np.mean(losses[-100:]):.3f}", flush=True)

    first = model.encoder.encoder_embed.conv[0]
    with torch.no_grad():
        first.weight /= SPREAD
        first.bias -= CENTRE * first.weight.sum((1, 2, 3))
    return model.to(memory_format=torch.contiguous_format)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=3200)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # The other core prepares batches.
    export(train(synthesise(), arguments.steps), PIECES, arguments.folder)


if __name__ == "__main__":
    main()
