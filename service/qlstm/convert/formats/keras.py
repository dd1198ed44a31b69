"""Reads a model that Keras 2 or 3 saved, by following its description from the inputs. No code in the file is run."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import Any

from onnx import TensorProto, ValueInfoProto, checker, helper, shape_inference

from qlstm.convert.core.source import Source
from qlstm.convert.formats.keras_file import Reference, Variables, open_model
from qlstm.convert.formats.keras_graph import Builder, Shape, Value, is_built_in, listed
from qlstm.convert.formats.keras_layers import KEEPING_MASKS, LAYERS, merge
from qlstm.convert.formats.keras_operations import OPERATIONS
from qlstm.convert.formats.writing import assemble
from qlstm.errors import InvalidModel
from qlstm.model.signal import MAX_SIGNAL_SIZE, checked_integer

MAX_KERAS_LAYERS = 1024

_MODELS = ("Sequential", "Functional", "Model")
_FLOAT_POLICIES = (None, "float32", "float16", "float64", "mixed_float16", "mixed_bfloat16")
_ELSEWHERE = "Use the layers in docs/formats.md, do its work in the client, or export the model to ONNX"
_MERGE_MODES = {"concat": "Concat", "sum": "Add", "mul": "Mul", "ave": "Mean"}
_OF_ONNX = (checker.ValidationError, shape_inference.InferenceError)
# The description has no schema; a part that is missing or of another type surfaces as one of these.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, OSError, RuntimeError, *_OF_ONNX)


def parse(path: Path) -> Source:
    with path.open("rb") as file:
        try:
            version, description, variables = open_model(file)
            if not version.startswith(("2.", "3.")):
                raise InvalidModel(f"it was saved by Keras {version[:20]}; expected 2 or 3. Save it with one of those")
            return _Parser(tuple(map(int, version.split(".")[:2]))).source(description, variables)
        except InvalidModel:
            raise
        except _MALFORMED as error:
            raise InvalidModel(f"the file is not as Keras writes it: {type(error).__name__}: {error}") from None


class _Parser(Builder):
    def __init__(self, version: tuple[int, ...]) -> None:
        super().__init__(version)
        self._calls = 0
        self._stored: dict[str, Variables] = {}  # An archive stores a layer once, however many models hold it.

    def source(self, model: Any, variables: Variables) -> Source:
        if not is_built_in(model) or model["class_name"] not in _MODELS:
            raise InvalidModel(
                f"found a model of class {model['class_name']}; expected Sequential or Functional. "
                "A subclass is Python code, which is never run; call its layers on a keras.Input and save that Model"
            )
        inputs = {name: self._input(name, shape) for name, shape in _input_shapes(model).items()}
        outputs = self._model(model, variables, list(inputs.values()))
        declared = [self._declared(name, value) for name, value in inputs.items()]
        proto = assemble(self.nodes, declared, {name: y.name for name, y in outputs.items()}, self.constants.values())
        timed = len(declared[0].type.tensor_type.shape.dim) > 2 or declared[0].name in self.tokens
        time_axis = 1 if timed and (self.recurrent or not self.planar) else None
        answers = [name for name, value in outputs.items() if value.name not in self.states]
        return Source(proto, self.layers, time_axis=time_axis, answers=answers, stateful=self.stateful, least_window=1)

    def _input(self, name: str, shape: Shape) -> Value:
        """An input is declared last, when its use is known. This is that input as the file has it."""
        sizes = [size and checked_integer("the size of an input's axis", size, 1, MAX_SIGNAL_SIZE) for size in shape]
        value = self.op("Cast", self.value((1, *sizes), name), to=TensorProto.FLOAT)
        value = value if None in sizes else self.reshape(value, 1, *sizes)
        self.origins[value.name] = name
        return value

    def _declared(self, name: str, value: Value) -> ValueInfoProto:
        while value.name in self.reshaped and self.uses[value.name] == 1 and None not in value.shape:
            value = self.reshaped[value.name]
        sizes = [size or ("steps" if axis == 1 else f"{name}_{axis}") for axis, size in enumerate(value.shape)]
        return helper.make_tensor_value_info(
            name, TensorProto.INT32 if name in self.tokens else TensorProto.FLOAT, sizes
        )

    def _model(self, model: Any, variables: Variables, inputs: list[Value]) -> dict[str, Value]:
        entries, places, seen = _entries(model), [], Counter[str]()
        for entry in entries:
            # An archive stores weights by class and order, not by the layer's name: dense, dense_1 and so on.
            group = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", entry["class_name"]).lower()
            places.append(f"{group}_{seen[group]}" if seen[group] else group)
            seen[group] += 1
            if variables.names is None and (stored := variables.of_layer(_name(entry), places[-1])).exists:
                self._stored[_name(entry)] = stored

        def call(index: int, operands: list[Any], options: dict[str, Any]) -> list[Value]:
            entry = entries[index]
            own = variables.of_layer(_name(entry), places[index])
            own = self._stored.get(_name(entry), own) if "shared_object_id" in entry and not own.exists else own
            results = self._apply(entry, own, operands, options)
            if own.unread:
                raise InvalidModel(f"layer {_name(entry)!r} has the variable {own.unread[0]}; expected no more")
            return results

        if model["class_name"] != "Sequential":
            return self._functional(model["config"], inputs, call)
        for index, entry in enumerate(entries):
            if entry["class_name"] != "InputLayer":
                inputs = call(index, [inputs[0] if len(inputs) == 1 else inputs], {})
        return {_name(entries[-1]) + f"_{index}" * bool(index): value for index, value in enumerate(inputs)}

    def _functional(self, config: Any, inputs: list[Value], call: Callable[..., list[Value]]) -> dict[str, Value]:
        entries, ends = config["layers"], _ends(config["output_layers"])
        starts = _ends(config["input_layers"]).values()
        made = {(start.layer, 0): [value] for start, value in zip(starts, inputs, strict=True)}
        waiting = [
            (index, number, _arguments(node))
            for index, entry in enumerate(entries)
            for number, node in enumerate(entry["inbound_nodes"])
        ]
        # The calls of a nested model may be numbered from 1: in Keras 2 everywhere, and in Keras 3 among the outputs.
        first: dict[str, int] = {}
        if self.keras_2:
            for each in sorted(_leaves([[node for *_, node in waiting], ends], Reference), reverse=True):
                first[each.layer] = each.call
        else:
            nested = [entry["name"] for entry in entries if entry["class_name"] == "Functional"]
            ends = {name: end._replace(call=max(end.call - (end.layer in nested), 0)) for name, end in ends.items()}

        def key(reference: Reference) -> tuple[str, int]:
            return reference.layer, reference.call - first.get(reference.layer, 0)

        def resolved(found: Any) -> Any:
            if isinstance(found, Reference):
                return made[key(found)][found.output]
            if isinstance(found, dict):
                return {name: resolved(each) for name, each in found.items()}
            return [resolved(each) for each in found] if isinstance(found, list) else found

        while waiting:
            ready = next((each for each in waiting if all(key(r) in made for r in _leaves(each[2], Reference))), None)
            if ready is None:
                raise InvalidModel(f"layer {entries[waiting[0][0]]['name']!r} reads a value that no layer gives")
            waiting.remove(ready)
            made[entries[ready[0]]["name"], ready[1]] = call(ready[0], *resolved(ready[2]))
        taken = {start.layer for start in starts}
        return {name + "_out" * (name in taken): resolved(end) for name, end in ends.items()}

    def _apply(self, entry: Any, variables: Variables, operands: list[Any], arguments: dict[str, Any]) -> list[Value]:
        kind, name = entry["class_name"], _name(entry)
        self._calls += 1
        if self._calls > MAX_KERAS_LAYERS:
            raise InvalidModel(f"found more than {MAX_KERAS_LAYERS} calls of layers; expected at most that")
        try:
            if not is_built_in(entry) or kind == "Lambda":
                raise InvalidModel(f"it is a custom layer, whose Python code is never run. {_ELSEWHERE}")
            self.layer_name, self.variables = name, variables
            arguments = {option: value for option, value in arguments.items() if value is not None}
            if isinstance(mask := arguments.get("mask"), Value):
                operands = [operands[0].masked(mask), *operands[1:]]
            elif mask and isinstance(operands[0], list):
                operands = [[x.masked(own or x.mask) for x, own in zip_longest(operands[0], mask)], *operands[1:]]
            if kind in _MODELS:
                return list(self.build(_Parser._nested, [entry, operands], arguments).values())
            results = listed(self._layer(entry, operands, entry["config"] | arguments))
            if _is_op(entry) or (self.keras_2 and kind in ("Rescaling", "Normalization")):
                return [y.masked(None) for y in results]
            return [results[0].masked(operands[0].mask)] if kind in KEEPING_MASKS else results
        except InvalidModel as error:
            raise InvalidModel(f"layer {name!r} ({kind}): {error}") from None
        except _MALFORMED as error:
            raise InvalidModel(
                f"layer {name!r} ({kind}) is not as Keras writes it: {type(error).__name__}: {error}. "
                f"If the class is your own, its code is never run. {_ELSEWHERE}"
            ) from None

    def _nested(self, model: Any, operands: list[Any]) -> dict[str, Value]:
        if isinstance(operands[0], dict):
            operands = [operands[0][name] for name in _ends(model["config"]["input_layers"])]
        return self._model(model, self.variables, _leaves(operands, Value))

    def _layer(self, entry: Any, operands: list[Any], options: dict[str, Any]) -> Any:
        kind = entry["class_name"]
        if _is_op(entry):
            kind = options.pop("function", kind)
            function = OPERATIONS.get(kind.split(".")[-1].removeprefix("reduce_").replace("_", "").lower())
        else:
            wrappers = {"TimeDistributed": _Parser._time_distributed, "Bidirectional": _Parser._bidirectional}
            function = (LAYERS | wrappers).get(kind)
        if function is None:
            raise InvalidModel(f"{kind} is not supported. {_ELSEWHERE}")
        if not (_is_op(entry) and kind.lower().endswith(("cast", "tensor"))):
            policy = options.pop("dtype", None)
            if isinstance(policy, dict):
                policy = policy["config"].get("mode") or policy["config"].get("name", policy["class_name"])
            if options.pop("quantization_config", None) or not (policy in _FLOAT_POLICIES or _is_op(entry)):
                raise InvalidModel(
                    f"it has the dtype {policy} or is quantized; expected float32 or float16. "
                    "Save the float model, and quantize it with --precision"
                )
        return self.build(function, operands, options)

    def _time_distributed(self, x: Value, layer: Any) -> list[Value]:
        rows = self.reshape(x, -1, *x.shape[2:]).masked(x.mask and self.reshape(x.mask, -1, *x.mask.shape[2:]))
        rows = rows if rows.mask and rows.mask.rank > 1 else rows.masked(None)
        self.distributed += 1
        results = self._apply(layer, self.variables.part("layer"), [rows], {})
        self.distributed -= 1

        def steps(y: Value) -> Value:
            return self.reshape(y, *x.shape[:2], *y.shape[1:])

        # Keras 3 passes on the mask that it was given, and Keras 2 prefers the inner layer's.
        masks = (steps(y.mask) if y.mask and self.keras_2 else x.mask for y in results)
        return [steps(y).masked(mask if self.passes_masks else None) for y, mask in zip(results, masks, strict=True)]

    def _bidirectional(
        self, x: Any, layer: Any, merge_mode: Any = "concat", backward_layer: Any = None, initial_state: Any = None
    ) -> list[Value]:
        x, *given = listed(x)
        given, variables, outputs, states = given or initial_state or [], self.variables, [], []
        sequences, half = layer["config"]["return_sequences"], len(given) // 2
        turned = layer | {"config": layer["config"] | {"go_backwards": not layer["config"]["go_backwards"]}}
        for side, entry, start in (
            ("forward", layer, given[:half]),
            ("backward", backward_layer or turned, given[half:]),
        ):
            arguments = {"initial_state": start, "zero_output_for_mask": sequences}
            y, *last = self._apply(entry, variables.part(f"{side}_layer"), [x], arguments)
            outputs.append(self.cut(y, 1, None, None, -1) if side == "backward" and sequences else y.masked(None))
            states += last
        outputs = [merge(_MERGE_MODES[merge_mode], self, outputs)] if merge_mode else outputs
        return [y.masked(x.mask if sequences and self.passes_masks else None) for y in outputs] + states


def _is_op(entry: Any) -> bool:
    from_keras_ops = ".ops." in f"{entry['module']}." if "module" in entry else "trainable" not in entry["config"]
    return from_keras_ops or entry["class_name"] in ("TFOpLambda", "SlicingOpLambda")


def _name(entry: Any) -> str:
    return str(entry.get("name") or entry["config"]["name"])


def _entries(model: Any) -> Any:
    return model["config"] if isinstance(model["config"], list) else model["config"]["layers"]  # a list until 2.2


def _input_shapes(model: Any) -> dict[str, Shape]:
    """Without the batch."""
    entries = {_name(entry): entry for entry in _entries(model)}
    if model["class_name"] == "Sequential":
        first = _entries(model)[0]
        starts = {_name(first) if first["class_name"] == "InputLayer" else "input": first["config"]}
    else:
        starts = {name: entries[end.layer]["config"] for name, end in _ends(model["config"]["input_layers"]).items()}
    shapes = {name: config.get("batch_shape") or config.get("batch_input_shape") for name, config in starts.items()}
    if not all(shapes.values()):
        raise InvalidModel("the model has no input shape; build it, or start it with keras.Input, and save it again")
    return {name: tuple(shape[1:]) for name, shape in shapes.items()}


def _leaves(found: Any, kind: type) -> list[Any]:
    parts = found.values() if isinstance(found, dict) else found if isinstance(found, list) else ()
    return [found] if isinstance(found, kind) else [leaf for part in parts for leaf in _leaves(part, kind)]


def _referring(found: Any, options: dict[str, Any]) -> Any:
    """Makes references of the lists [layer, call, output]. Keras 2 puts the call's `options` behind them."""
    match found:
        case list([str(layer), int(call), output, *more]):
            options |= _referring(more[0], {}) if more else {}
            return output if layer == "_CONSTANT_VALUE" else Reference(layer, call, output)
        case list():
            return [_referring(each, options) for each in found]
        case dict():
            return {name: _referring(each, options) for name, each in found.items()}
    return found


def _arguments(node: Any) -> list[Any]:
    """A call's operands and options."""
    if isinstance(node, dict) and "args" in node:
        return [node["args"], node["kwargs"]]
    options: dict[str, Any] = {}
    inputs = _referring(node, options)
    return [inputs if isinstance(inputs, list) and len(inputs) == 1 else [inputs], options]


def _ends(found: Any) -> dict[str, Reference]:
    """A model's inputs or outputs, by the keys of its dictionary or else the names of their layers."""
    found, ends = _referring(found, {}), dict[str, Reference]()
    for key, part in found.items() if isinstance(found, dict) else [(None, found)]:
        for end in _leaves(part, Reference):
            name = key or end.layer
            ends[f"{name}_{len(ends)}" if name in ends else name] = end
    return ends
