"""What the names of a file's inputs, outputs and axes say about its state and its batch."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from onnx import ValueInfoProto

from qlstm.convert.core.layout import Input
from qlstm.convert.core.options import Options
from qlstm.convert.core.source import Source

STATE_WORDS = re.compile(r"state|cache|hidden|buffer|memory|past|(^|[^a-z])[hc]([^a-z]|$)", re.IGNORECASE)
_LATER = {"new", "next", "updated", "present"}
_INPUT_MARKS = {"in", "input", "old", "prev", "previous", "past"}
_OUTPUT_MARKS = {"out", "output", *_LATER}


def pair_by_name(source: Source, inputs: list[Input], options: Options) -> dict[str, str]:
    """The state inputs that no option names, each with the output that has its name and its shape."""
    if options.other_inputs_are_ports:
        return {}
    outputs = {info.name: info for info in source.proto.graph.output if info.name not in options.states.values()}
    free = {each.name: each for each in inputs if each.name not in options.states}
    returned = _by_stem(outputs, _OUTPUT_MARKS)
    namesakes = {
        names[0]: returned[stem][0]
        for stem, names in _by_stem(free, _INPUT_MARKS).items()
        if len(names) == len(returned[stem]) == 1 and any(word.isalpha() for word in stem)
    }
    # Where `left_in` gives `left_out`, `right_in` and `right_out` are data too.
    first = next((name for name in free if not STATE_WORDS.search(name)), None)
    pairs = {
        name: output
        for name, output in namesakes.items()
        if _fits(free[name], outputs[output])
        and (
            STATE_WORDS.search(name)
            or (name != first and _LATER.intersection(_words(output)))
            or (first not in namesakes and not any(isinstance(size, str) for size in free[name].sizes[1:]))
        )
    }
    return pairs if len(pairs) < min(len(free), len(outputs)) else {}


def with_batch_of_one(inputs: list[Input], states: Collection[str]) -> list[Input]:
    """Fixes each open axis that is surely a batch, so that it is never traced as time."""
    of_states = {size for each in inputs if each.name in states for size in each.sizes if isinstance(size, str)}

    def is_batch(each: Input, axis: int) -> bool:
        size = each.sizes[axis]
        if not isinstance(size, str):
            return False
        # State has no time axis, so what it leaves open is the batch, which the other inputs have too.
        only_open = not any(isinstance(other, str) for other in each.sizes[1:])
        shared = bool(size and size in of_states) or (bool(of_states) and only_open)
        return "batch" in size.lower() or (axis == 0 and shared and each.name not in states)

    return [
        replace(each, sizes=tuple(1 if is_batch(each, axis) else size for axis, size in enumerate(each.sizes)))
        for each in inputs
    ]


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def _by_stem(names: Iterable[str], marks: set[str]) -> dict[tuple[str, ...], list[str]]:
    found = defaultdict(list)
    for name in names:
        found[tuple(word for word in _words(name) if word not in marks)].append(name)
    return found


def _fits(input: Input, output: ValueInfoProto) -> bool:
    """Sizes that the file does not declare are compared later, in the trace."""
    sizes = [axis.dim_value for axis in output.type.tensor_type.shape.dim]
    if len(sizes) != len(input.sizes):
        return True
    return all(isinstance(a, str) or b <= 0 or a == b for a, b in zip(input.sizes, sizes, strict=True))
