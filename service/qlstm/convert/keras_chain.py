"""Follows a Keras model's description from its input to its output, and checks that it is one chain."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from qlstm.convert.keras_file import open_archive
from qlstm.convert.keras_layers import BUILDERS
from qlstm.convert.keras_stream import KerasLayer, Stream
from qlstm.errors import InvalidModel
from qlstm.model import Model

MAX_KERAS_LAYERS = 1024

_MODELS = ("Sequential", "Functional")
_ONLY_LSTM = "The only recurrent layer that is served is the LSTM"
_CODE = "It holds Python code, which is never run; replace it with built-in layers, or do its work in the client"
_ADVICE = {
    "Bidirectional": "It reads backwards too, which needs the whole sequence, so it cannot be streamed",
    "GRU": _ONLY_LSTM,
    "SimpleRNN": _ONLY_LSTM,
    "Lambda": _CODE,
    "Masking": "Remove it and send only the real steps; streams need no padding",
    "GetItem": "If it picks the last step, remove it and read the last output",
    "Normalization": "Remove it and normalize in the client, or fold it into the next layer's weights",
    "TextVectorization": "Remove it and send token ids",
}
_ONE_CHAIN = "Save the chain alone. If the others are LSTM states, leave them out: each session keeps its own"


def read_keras(path: Path) -> Model:
    description, weights = open_archive(path)
    try:
        if not _is_built_in(description) or description["class_name"] not in _MODELS:
            raise InvalidModel(
                f"found a model of class {description['class_name']}; expected Sequential or Functional. "
                "A subclass is Python code, which is never run; put its layers in a keras.Sequential and save that"
            )
        layers = list(_chain(description, "layers"))
        if len(layers) > MAX_KERAS_LAYERS:
            raise InvalidModel(f"found {len(layers)} layers; expected at most {MAX_KERAS_LAYERS}")
        stream = Stream(_input_shape(description), weights, tokens=_takes_tokens(layers))
        for layer in layers:
            try:
                BUILDERS[layer.kind](layer, stream)
                layer.refuse_unread()
            except InvalidModel as error:
                raise InvalidModel(f"layer {layer.name!r} ({layer.kind}): {error}") from None
    except InvalidModel:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        # The description has no schema; a part that is missing or of another type surfaces as one of these.
        raise InvalidModel(f"the archive is not as Keras 3 writes it: {type(error).__name__}: {error}") from None
    return Model(stream.layers)


def _is_built_in(entry: Any) -> bool:
    return str(entry.get("module")).split(".")[0] == "keras"


def _takes_tokens(layers: list[KerasLayer]) -> bool:
    return any(layer.kind == "Embedding" for layer in layers)


def _input_shape(description: Any) -> list[Any]:
    first = description["config"]["layers"][0]
    if first["class_name"] != "InputLayer":
        raise InvalidModel("the model has no input shape; build it, or start it with keras.Input, and save it again")
    return list(first["config"]["batch_shape"][1:])


def _chain(model: Any, path: str) -> Iterator[KerasLayer]:
    """The layers in order, with nested models opened. `path` is where the model's weights are."""
    entries = model["config"]["layers"]
    for entry in entries:
        _refuse_unsupported(entry)
    if model["class_name"] == "Functional":
        _check_wiring(model["config"])
    # Weights are stored by class and order, not by the layer's name: dense, dense_1 and so on.
    seen: Counter[str] = Counter()
    for entry in entries:
        kind = entry["class_name"]
        group = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", kind).lower()
        place = f"{path}/{group}_{seen[kind]}" if seen[kind] else f"{path}/{group}"
        seen[kind] += 1
        if kind != "InputLayer":
            yield from _opened(entry, place)


def _opened(entry: Any, path: str) -> Iterator[KerasLayer]:
    kind, config = entry["class_name"], entry["config"]
    if kind in _MODELS:
        yield from _chain(entry, f"{path}/layers")
    elif kind == "TimeDistributed":
        wrapper = KerasLayer(kind, config, path)
        inner = wrapper.take("layer")
        wrapper.refuse_unread()
        _refuse_unsupported(inner)
        for layer in _opened(inner, f"{path}/layer"):
            if layer.within_step:
                raise InvalidModel(f"layer {wrapper.name!r} has one TimeDistributed inside another; expected one")
            layer.within_step = True
            yield layer
    elif kind == "RNN":
        cell = config["cell"]
        if cell["class_name"] != "LSTMCell" or not _is_built_in(cell):
            raise InvalidModel(f"layer {config['name']!r} is an RNN of {cell['class_name']}. {_ONLY_LSTM}")
        yield KerasLayer("LSTM", {k: v for k, v in (cell["config"] | config).items() if k != "cell"}, path)
    else:
        yield KerasLayer(kind, config, path)


def _refuse_unsupported(entry: Any) -> None:
    kind, name = entry["class_name"], entry["config"].get("name")
    if not _is_built_in(entry):
        raise InvalidModel(f"layer {name!r} is a custom layer, {kind}. {_CODE}")
    if kind not in (*BUILDERS, *_MODELS, "InputLayer", "TimeDistributed", "RNN"):
        advice = _ADVICE.get(kind, f"Expected only {', '.join(BUILDERS)}")
        raise InvalidModel(f"layer {name!r} ({kind}) is not supported. {advice}")


def _check_wiring(config: Any) -> None:
    entries = config["layers"]
    for end, entry in (("input", entries[0]), ("output", entries[-1])):
        found = config[f"{end}_layers"]
        found = list(found.values()) if isinstance(found, dict) else [found] if isinstance(found[0], str) else found
        if [(name, index) for name, _, index in found] != [(entry["name"], 0)]:
            names = ", ".join(repr(name) for name, _, _ in found[:4])
            raise InvalidModel(f"found the model {end}s {names}; expected one, {entry['name']!r}. {_ONE_CHAIN}")
    for before, entry in pairwise(entries):
        calls = entry["inbound_nodes"]
        sources = [_source(argument) for call in calls for argument in call["args"]]
        if sources != [(before["name"], 0)]:
            raise InvalidModel(
                f"layer {entry['name']!r} is called {len(calls)} times on {len(sources)} arguments; "
                f"expected one call on the output of {before['name']!r}, because a model is one chain of layers"
            )
        for name, value in calls[0]["kwargs"].items():
            if value is not None and (name, value) != ("training", False):
                raise InvalidModel(f"layer {entry['name']!r} is called with the argument {name}; expected none")


def _source(argument: Any) -> tuple[str, int] | None:
    """The layer that an argument comes from, and which of its outputs it is."""
    if not isinstance(argument, dict) or argument["class_name"] != "__keras_tensor__":
        return None
    name, _, index = argument["config"]["keras_history"]
    return name, index
