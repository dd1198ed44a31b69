"""An LSTM transducer in PyTorch, with the architecture of icefall's `lstm_transducer_stateless2`, at any size.

`python -m benchmarks.transducer FOLDER` writes one with random weights, in the files that sherpa-onnx publishes.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import math
import string
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

RATE, FRAME, HOP, FFT, MELS = 16000, 400, 160, 512, 80
WINDOW, STRIDE = 9, 4  # The encoder reads 9 feature frames for each of its own, and moves on by 4.
BLANK = 0
SPECIAL_TOKENS = ("<blk>", "<sos/eos>", "<unk>")

State = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of the published models, which have 83 million weights."""

    layers: int = 12
    width: int = 512
    cells: int = 1024
    feed_forward: int = 2048
    channels: tuple[int, int, int] = (8, 32, 128)
    decoder: int = 512
    group: int = 1  # The channels in each group of the decoder's convolution. Later icefall recipes have 4.
    joiner: int = 512
    context: int = 2
    vocabulary: int = 500


def fbank(samples: Tensor) -> Tensor:
    """Kaldi's features as sherpa-onnx computes them, from [streams, samples] in -1..1 to [streams, frames, mels]."""
    overhang, count = (FRAME - HOP) // 2, (samples.shape[1] + HOP // 2) // HOP
    mirrored = torch.cat([samples[:, :overhang].flip(1), samples, samples[:, -FRAME:].flip(1)], dim=1)
    frames = mirrored.unfold(1, FRAME, HOP)[:, :count]
    frames = frames - frames.mean(2, keepdim=True)
    frames = frames - 0.97 * torch.cat([frames[..., :1], frames[..., :-1]], dim=2)
    spectrum = torch.fft.rfft(frames * torch.hann_window(FRAME, periodic=False).to(samples) ** 0.85, FFT)
    bins = torch.log1p(torch.fft.rfftfreq(FFT, 1 / RATE) / 700)
    centres = torch.linspace(math.log1p(20 / 700), math.log1p(7600 / 700), MELS + 2)
    triangles = (1 - (bins[:, None] - centres[1:-1]).abs() / (centres[1] - centres[0])).clamp(min=0)
    energies = (spectrum.real**2 + spectrum.imag**2) @ triangles.to(samples)
    return energies.clamp(min=torch.finfo(torch.float32).eps).log()


class DoubleSwish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x - 1.0)


class BasicNorm(nn.Module):
    """icefall learns the logarithm of `epsilon`, and exports its exponential as a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.epsilon = 0.25

    def forward(self, x: Tensor) -> Tensor:
        return x * ((x * x).mean(-1, keepdim=True) + self.epsilon) ** -0.5


class Subsampling(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.conv = nn.Sequential()
        for (inputs, outputs), stride in zip(itertools.pairwise((1, *sizes.channels)), (1, 2, 2), strict=True):
            self.conv.extend([nn.Conv2d(inputs, outputs, 3, stride), DoubleSwish()])
        self.out = nn.Linear(sizes.channels[-1] * (((MELS - 3) // 2 - 1) // 2), sizes.width)
        self.out_norm = BasicNorm()

    def forward(self, features: Tensor) -> Tensor:
        maps = self.conv(features.unsqueeze(1))
        streams, channels, frames, bands = maps.size()
        return self.out_norm(self.out(maps.transpose(1, 2).reshape(streams, frames, channels * bands)))


class EncoderLayer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.lstm = nn.LSTM(sizes.width, sizes.cells, proj_size=sizes.width)
        self.feed_forward = nn.Sequential(
            nn.Linear(sizes.width, sizes.feed_forward), DoubleSwish(), nn.Linear(sizes.feed_forward, sizes.width)
        )
        self.norm_final = BasicNorm()

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        recurrent, state = self.lstm(x, state)
        x = recurrent + x
        return self.norm_final(x + self.feed_forward(x)), state


class Encoder(nn.Module):
    """Turns [streams, 4 * frames + 5, mels] into [streams, frames, joiner]. A state is [layers, streams, size]."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.encoder_embed = Subsampling(sizes)
        self.layers = nn.ModuleList(EncoderLayer(sizes) for _ in range(sizes.layers))
        self.encoder_proj = nn.Linear(sizes.width, sizes.joiner)

    def initial_state(self, streams: int) -> State:
        sizes, zeros = self.sizes, self.encoder_proj.weight.new_zeros
        return zeros(sizes.layers, streams, sizes.width), zeros(sizes.layers, streams, sizes.cells)

    def forward(self, features: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.encoder_embed(features).permute(1, 0, 2)
        states = []
        for index, layer in enumerate(self.layers):
            x, state = layer(x, (hidden[index : index + 1], cell[index : index + 1]))
            states.append(state)
        hidden, cell = (torch.cat(parts) for parts in zip(*states, strict=True))
        return self.encoder_proj(x.permute(1, 0, 2)), hidden, cell


class Decoder(nn.Module):
    """Turns the last tokens, [streams, context], into [streams, joiner].

    A search starts with ids of -1. If `masked`, they embed to zeros. Otherwise they take the embedding's last row in
    ONNX, as they do in the decoders that icefall exported by tracing.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.masked = True
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.decoder, padding_idx=BLANK)
        self.conv: nn.Module = nn.Identity()
        if sizes.context > 1:
            groups = sizes.decoder // sizes.group
            self.conv = nn.Conv1d(sizes.decoder, sizes.decoder, sizes.context, groups=groups, bias=False)
        self.decoder_proj = nn.Linear(sizes.decoder, sizes.joiner)

    def forward(self, y: Tensor) -> Tensor:
        y = y.to(torch.int64)
        embedded = self.embedding(y.clamp(min=0)) * (y >= 0).unsqueeze(-1) if self.masked else self.embedding(y)
        mixed = self.conv(embedded.permute(0, 2, 1)).permute(0, 2, 1)
        return self.decoder_proj(functional.relu(mixed).squeeze(1))


class Joiner(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.output_linear = nn.Linear(sizes.joiner, sizes.vocabulary)

    def forward(self, encoded: Tensor, decoded: Tensor) -> Tensor:
        return self.output_linear(torch.tanh(encoded + decoded))


class Transducer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.encoder, self.decoder, self.joiner = Encoder(sizes), Decoder(sizes), Joiner(sizes)

    def search(self, encoded: Tensor) -> Tensor:
        """Greedy search from the start of each stream. It gives a token or the blank for each encoder frame."""
        context = torch.full((len(encoded), self.sizes.context), -1, device=encoded.device)
        context[:, -1] = BLANK
        tokens = []
        for frame in encoded.unbind(1):
            token = self.joiner(frame, self.decoder(context)).argmax(1, keepdim=True)
            context = torch.where(token == BLANK, context, torch.cat([context[:, 1:], token], dim=1))
            tokens.append(token)
        return torch.cat(tokens, dim=1)


class SpelledOutLstm(nn.Module):
    """ONNX's LSTM has no projection, so the published files hold a cell's arithmetic instead."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        # These are not parameters, so they become Constant nodes before folding, as in the published files.
        self.input_weights, self.recurrent_weights = lstm.weight_ih_l0.detach(), lstm.weight_hh_l0.detach()
        self.bias, self.projection = (lstm.bias_ih_l0 + lstm.bias_hh_l0).detach(), lstm.weight_hr_l0.detach()

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        frames = x.unbind(0)
        hidden, cell = (part.squeeze(0) for part in state)
        outputs = []
        for frame in frames:
            gates = functional.linear(frame, self.input_weights, self.bias)
            gates = gates + functional.linear(hidden, self.recurrent_weights)
            admit, keep, candidate, show = gates.chunk(4, dim=1)
            admit, keep, candidate, show = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), show.sigmoid()
            cell = keep * cell + admit * candidate
            hidden = functional.linear(show * cell.tanh(), self.projection)
            outputs.append(hidden)
        return torch.stack(outputs), (hidden.unsqueeze(0), cell.unsqueeze(0))


def _write_onnx(
    module: nn.Module, path: Path, inputs: dict[str, Tensor], outputs: list[str], metadata: dict[str, object]
) -> None:
    batch_axes = {name: {1 if "state" in name else 0: "N"} for name in [*inputs, *outputs]}
    with warnings.catch_warnings(action="ignore"):  # The exporter that icefall uses is deprecated.
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=batch_axes,
            opset_version=13,
            dynamo=False,
        )
    written = onnx.load(path)
    onnx.helper.set_model_props(written, {key: str(value) for key, value in metadata.items()})
    onnx.save(written, path)


@torch.no_grad()
def export(model: Transducer, pieces: Sequence[str], folder: Path) -> None:
    """Write `model` as sherpa-onnx publishes it. `pieces` are the tokens that follow the special ones."""
    sizes, model = model.sizes, copy.deepcopy(model).cpu().eval()
    folder.mkdir(parents=True, exist_ok=True)
    for layer in model.encoder.layers:
        layer.lstm = SpelledOutLstm(layer.lstm)
    hidden, cell = model.encoder.initial_state(1)
    _write_onnx(
        model.encoder,
        folder / "encoder-epoch-99-avg-1.onnx",
        {"x": torch.zeros(1, WINDOW, MELS), "state0": hidden, "state1": cell},
        ["encoder_out", "new_state0", "new_state1"],
        {
            "model_type": "lstm",
            "version": 1,
            "model_author": "qlstm",
            "decode_chunk_len": STRIDE,
            "T": WINDOW,
            "num_encoder_layers": sizes.layers,
            "d_model": sizes.width,
            "rnn_hidden_size": sizes.cells,
        },
    )
    _write_onnx(
        model.decoder,
        folder / "decoder-epoch-99-avg-1.onnx",
        {"y": torch.zeros(10, sizes.context, dtype=torch.int64)},
        ["decoder_out"],
        {"context_size": sizes.context, "vocab_size": sizes.vocabulary},
    )
    _write_onnx(
        model.joiner,
        folder / "joiner-epoch-99-avg-1.onnx",
        {"encoder_out": torch.zeros(11, sizes.joiner), "decoder_out": torch.zeros(11, sizes.joiner)},
        ["logit"],
        {"joiner_dim": sizes.joiner},
    )
    # Published lists end with the lexicon's disambiguation symbols, which the joiner never gives.
    tokens = [*SPECIAL_TOKENS, *pieces, "#0", "#1"]
    (folder / "tokens.txt").write_text("".join(f"{token} {i}\n" for i, token in enumerate(tokens)), encoding="utf-8")


def _babble(streams: int, syllables: int) -> Tensor:
    """Audio that varies as speech does: every 0.1 s it has another pitch, spectrum, loudness and hiss."""
    count, length = streams * syllables, RATE // 10
    buzz = (torch.arange(length) * torch.empty(count, 1).uniform_(80, 260) / RATE) % 1 - 0.5
    source = buzz + torch.randn(count, length) * 10 ** torch.empty(count, 1).uniform_(-2.5, 0)
    formants = functional.interpolate(torch.randn(count, 1, 16), length // 2 + 1, mode="linear")[:, 0].exp()
    sounds = torch.fft.irfft(torch.fft.rfft(source) * formants) * 10 ** torch.empty(count, 1).uniform_(-2.5, -0.5)
    speech = (sounds * torch.hann_window(length).sqrt()).reshape(streams, -1)
    return speech + torch.randn_like(speech) * torch.logspace(-3, -0.5, streams)[:, None]


def _standardise(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook that rescales a layer, so that its outputs have a mean of 0 and a deviation of 1."""
    by_channel = output.movedim(1 if isinstance(layer, nn.Conv2d) else -1, 0).flatten(1)
    mean = by_channel.mean(1)
    deviation = (by_channel - mean[:, None]).std()
    layer.weight /= deviation
    layer.bias.copy_((layer.bias - mean) / deviation)
    return layer.forward(*inputs)


@torch.no_grad()
def random_transducer(sizes: Sizes, seed: int = 0) -> Transducer:
    """Random weights that act like trained ones: values stay near 1, and a quarter of the frames give a token."""
    torch.manual_seed(seed)
    model = Transducer(sizes).eval()
    for weights in model.parameters():
        if weights.dim() > 1:
            weights.normal_(std=weights[0].numel() ** -0.5)
    for module in model.modules():
        if isinstance(module, BasicNorm):
            module.epsilon = torch.empty(()).uniform_(0.1, 0.5).item()
        elif isinstance(module, nn.LSTM):
            module.bias_ih_l0[sizes.cells : 2 * sizes.cells].normal_(1, 1)  # Cells forget at different rates.
    first = model.encoder.encoder_embed.conv[0].weight
    first -= first.mean(2, keepdim=True)  # Loudness and timbre would otherwise decide the tokens of a whole recording.
    model.decoder.embedding.weight.normal_()[BLANK] = 0

    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_hook(_standardise) for layer in layers]
    # At full strength, the residual branches would magnify rounding errors and the context would drown the audio.
    branches = [layer.feed_forward[-1] for layer in model.encoder.layers]
    hooks += [layer.register_forward_hook(_weaken) for layer in [*branches, model.decoder.decoder_proj]]
    encoded, _, _ = model.encoder(fbank(_babble(streams=16, syllables=20)), *model.encoder.initial_state(16))
    frames = encoded.flatten(0, 1)
    model.joiner(frames, model.decoder(torch.randint(sizes.vocabulary, (len(frames), sizes.context))))
    for hook in hooks:
        hook.remove()

    output = model.joiner.output_linear
    output.weight[BLANK] = 0  # A fixed threshold keeps the share of blanks alike in all kinds of audio.
    output.bias[1 : len(SPECIAL_TOKENS)] -= 1
    low, high = -10.0, 10.0
    for _ in range(12):
        output.bias[BLANK] = middle = (low + high) / 2
        too_many = (model.search(encoded) != BLANK).float().mean() > 0.25
        low, high = (middle, high) if too_many else (low, middle)
    return model


def _weaken(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook that rescales a layer to a third of its strength."""
    layer.weight /= 3
    layer.bias /= 3
    return output / 3


def made_up_pieces(count: int) -> list[str]:
    """Word pieces of capital letters, half of which start a word."""
    spellings = (
        "".join(letters)
        for length in range(1, 5)
        for letters in itertools.product(string.ascii_uppercase, repeat=length)
    )
    pieces = (start + spelling for spelling in spellings for start in ("▁", ""))
    return list(itertools.islice(itertools.chain(["▁"], pieces), count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unmasked", action="store_true", help="export a decoder that does not mask negative ids")
    for size in fields(Sizes):
        count = len(size.default) if isinstance(size.default, tuple) else None
        parser.add_argument(
            f"--{size.name.replace('_', '-')}", type=int, nargs=count, default=size.default, help="size"
        )
    arguments = parser.parse_args()
    sizes = Sizes(**{size.name: getattr(arguments, size.name) for size in fields(Sizes)})
    model = random_transducer(sizes, arguments.seed)
    model.decoder.masked = not arguments.unmasked
    export(model, made_up_pieces(sizes.vocabulary - len(SPECIAL_TOKENS)), arguments.folder)
    print(f"Wrote {sum(weights.numel() for weights in model.parameters()):,} weights to {arguments.folder}")


if __name__ == "__main__":
    main()
