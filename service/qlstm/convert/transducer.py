"""A speech recogniser in the files that sherpa-onnx publishes: features, encoder and greedy search as one model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import ValueInfoProto

from qlstm import reference
from qlstm.convert.core.evaluate import evaluator
from qlstm.convert.core.importer import import_source
from qlstm.convert.core.options import Options
from qlstm.convert.core.source import Source
from qlstm.convert.formats.onnx import parse
from qlstm.errors import InvalidModel
from qlstm.model import Embedding, Graph, Model, Port, Rnn, Signal, Tensor, Value
from qlstm.model.fbank import HOP, RATE, fbank
from qlstm.model.wiring import INPUT
from qlstm.tokens import BLANK, UNKNOWN

_PARTS = ("encoder", "decoder", "joiner")
_LAYOUT = "encoder*.onnx, decoder*.onnx, joiner*.onnx and tokens.txt, as sherpa-onnx publishes a transducer"
_MOST_FRAMES, _MOST_CONTEXT = 256, 16


def read_transducer(folder: Path) -> Model:
    """A step takes samples, and gives a token id for each frame of the encoder."""
    encoder_file, decoder_file, joiner_file = (_find(folder, f"{part}*.onnx") for part in _PARTS)
    tokens_file = _find(folder, "tokens.txt")
    with _naming(encoder_file):
        encoder, stride = _read_encoder(parse(encoder_file))
    with _naming(decoder_file):
        decoder = _read_decoder(parse(decoder_file))
    with _naming(joiner_file):
        joiner = _read_one_call(parse(joiner_file))
        _check_fit(encoder, decoder, joiner)
    with _naming(tokens_file):
        tokens = _read_tokens(tokens_file, joiner.output.size)

    length, mels = encoder.inputs[0].shape
    lookahead = length // stride  # The steps that pass before the encoder's first frames are complete
    graph = Graph()
    features = fbank(graph, graph.input("input", stride * HOP), mels)
    latest = graph.window(features, ((lookahead + 1) * stride - 1) * mels)
    encoded = graph.apply(encoder, latest[: length * mels], idle_steps=lookahead).reshape(-1, joiner.inputs[0].size)
    graph.output("tokens", _search(graph, encoded, graph.after(lookahead), decoder, joiner, tokens))
    return graph.model(RATE, lookahead * stride * HOP, tokens)


def _search(graph: Graph, encoded: Value, is_ready: Value, decoder: Model, joiner: Model, tokens: list[str]) -> Value:
    """Greedy search. Each frame's best token joins the decoder's context, unless it is the blank or unknown."""
    context = before = graph.state([len(tokens)] * (decoder.input.size - 1) + [BLANK])
    found = []
    for frame in range(encoded.shape[0]):
        best = graph.argmax(graph.apply(joiner, encoded[frame], graph.apply(decoder, context)))
        counts = is_ready * (1 - graph.map("Equal", best, tokens.index(UNKNOWN))) if UNKNOWN in tokens else is_ready
        found.append(token := best * counts)
        context = graph.map("Where", token, graph.concatenate([context[1:], token]), context)
    graph.keep(before, context)
    return graph.concatenate(found)


def _find(folder: Path, pattern: str) -> Path:
    """Published folders have an int8 twin of each file, which is read only if it is alone."""
    found = sorted(path for path in folder.iterdir() if Path(path.name.lower()).match(pattern))
    found = [path for path in found if ".int8." not in path.name.lower()] or found
    if not found:
        raise InvalidModel(f"found no {pattern}; expected {_LAYOUT}")
    if len(found) > 1:
        raise InvalidModel(f"found {' and '.join(path.name for path in found[:4])}; expected one {pattern}")
    return found[0]


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidModel as error:
        raise InvalidModel(f"{path.name}: {error}") from None


def _metadata(source: Source) -> dict[str, str]:
    return {each.key: each.value for each in source.proto.metadata_props}


def _number(metadata: Mapping[str, str], name: str, low: int, high: int) -> int:
    text = metadata.get(name, "")
    if not (text.isdecimal() and len(text) < 10 and low <= int(text) <= high):
        raise InvalidModel(f"its metadata has {name}={text[:40]!r}; expected a number from {low} to {high}")
    return int(text)


def _inputs(source: Source) -> list[ValueInfoProto]:
    """Some exports list their weights as inputs too."""
    weights = {tensor.name for tensor in source.proto.graph.initializer}
    return [each for each in source.proto.graph.input if each.name not in weights]


def _read_one_call(source: Source, states: Mapping[str, str] | None = None) -> Model:
    """One call of the file is one step. Its open axes are the batch."""
    inputs = {each.name: each.type.tensor_type.shape.dim for each in _inputs(source)}
    shapes = {name: [axis.dim_value or 1 for axis in axes] for name, axes in inputs.items()}
    first = next(iter(shapes.values()), [])
    options = Options(shapes=shapes, states=states or {}, other_inputs_are_ports=True, hop=int(np.prod(first)))
    return import_source(source, options).model


def _read_encoder(source: Source) -> tuple[Model, int]:
    """Gives it with the number of feature frames by which it moves on."""
    metadata, inputs, outputs = _metadata(source), _inputs(source), source.proto.graph.output
    if (kind := metadata.get("model_type", "")) != "lstm":
        found = f"is a {kind[:40]!r} encoder" if kind else "has no model_type in its metadata"
        raise InvalidModel(f"{found}; expected 'lstm', the only kind of encoder that can be read")
    stride = _number(metadata, "decode_chunk_len", 2, _MOST_FRAMES)
    length = _number(metadata, "T", stride, _MOST_FRAMES)
    if not len(inputs) == len(outputs) == 3:
        raise InvalidModel(f"has {len(inputs)} inputs and {len(outputs)} outputs; expected three of each")
    if not (axes := inputs[0].type.tensor_type.shape.dim) or len(axes) != 3 or not axes[2].dim_value:
        raise InvalidModel(f"{inputs[0].name!r} has another shape; expected [streams, frames, mels]")
    axes[1].dim_value = axes[1].dim_value or length
    if axes[1].dim_value != length:
        raise InvalidModel(f"takes {axes[1].dim_value} frames; expected the {length} of its metadata's T")
    # sherpa-onnx pairs the states by their places, whatever their names.
    states = {state.name: result.name for state, result in zip(inputs[1:], outputs[1:], strict=True)}
    model = _read_one_call(source, states)
    if any(isinstance(layer, Rnn) and layer.carried for layer in model.layers):
        raise InvalidModel(
            "has a recurrent operator that is no LSTM, or that takes several frames in a call; expected LSTMs that "
            "take one, as icefall exports them with T=9 and decode_chunk_len=4"
        )
    return model, stride


def _read_decoder(source: Source) -> Model:
    """A search starts from ids of -1, which exports embed in different ways. Here they get a row after the last."""
    size = _number(_metadata(source), "context_size", 1, _MOST_CONTEXT)
    if len(inputs := _inputs(source)) != 1 or len(axes := inputs[0].type.tensor_type.shape.dim) != 2:
        raise InvalidModel("takes other inputs; expected only token ids of [streams, context_size]")
    axes[1].dim_value = axes[1].dim_value or size
    model = _read_one_call(source)
    if not model.vocabulary or model.state_bytes or model.input.size != size:
        raise InvalidModel(f"is no stateless decoder; expected one that embeds the last {size} token ids")
    starts = np.triu(np.ones((size, size), np.int64)) - 1  # Each row has one more -1 in front of its blanks.
    run, name = evaluator(source), model.inputs[0].name
    expected = np.stack([next(iter(run({name: ids[None]}).values())).ravel() for ids in starts])
    for row in (None, -1, 0):
        extended = _with_start_row(model, row)
        found = reference.run(extended, np.where(starts < 0, model.vocabulary, starts)[None])[0]
        if np.abs(found - expected).max() <= (0.05 if source.quantized else 1e-3) * np.abs(expected).max():
            return extended
    raise InvalidModel("embeds the id -1, with which a search starts, in an unknown way; expected zeros or a token's")


def _with_start_row(decoder: Model, row: int | None) -> Model:
    """Appends a copy of that row to the embedding, or zeros."""
    layers = list(decoder.layers)
    for index, (layer, wire) in enumerate(zip(layers, decoder.wiring.reads, strict=True)):
        if isinstance(layer, Embedding) and wire.sources == (INPUT,):
            table = layer.tensors["weights"].real()
            added = np.zeros_like(table[0]) if row is None else table[row]
            layers[index] = replace(layer, tensors={"weights": Tensor(np.vstack([table, added]))})
    ports = (Port("ids", decoder.inputs[0].shape, (decoder.vocabulary or 0) + 1),)
    return Model(layers, wiring=replace(decoder.wiring, input=Signal(decoder.input.size, "int32"), inputs=ports))


def _check_fit(encoder: Model, decoder: Model, joiner: Model) -> None:
    sizes, vocabulary = [port.size for port in joiner.inputs], (decoder.vocabulary or 0) - 1
    if len(sizes) != 2 or encoder.output.size % sizes[0] or sizes[1] != decoder.output.size:
        expected = f"the encoder's {encoder.output.size} and the decoder's {decoder.output.size}"
        raise InvalidModel(f"takes {' and '.join(map(str, sizes))} values; expected {expected}")
    if joiner.output.size != vocabulary:
        raise InvalidModel(
            f"gives {joiner.output.size} logits; expected one for each of the decoder's {vocabulary} ids"
        )


def _read_tokens(path: Path, count: int) -> list[str]:
    """Each line has a token and its id. An id alone is the space's."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise InvalidModel("is not UTF-8; expected the file as it was published") from None
    tokens = {}
    for number, line in enumerate(lines, 1):
        if text := line.strip(" \t"):
            token, _, index = text.replace("\t", " ").rpartition(" ")
            if not (index.isascii() and index.isdecimal() and len(index) < 10) or int(index) in tokens:
                raise InvalidModel(f"line {number} is {text[:40]!r}; expected a token, and an id that no other has")
            tokens[int(index)] = token.strip(" ") or " "
    if missing := [index for index in range(count) if index not in tokens]:
        raise InvalidModel(f"has no token with the id {missing[0]}; expected one for each of the joiner's {count}")
    if sum(not token.startswith("#") for index, token in tokens.items() if index >= count):
        raise InvalidModel(f"has {len(tokens)} tokens; expected the joiner's {count}. Is it another model's list?")
    return [tokens[index] for index in range(count)]
