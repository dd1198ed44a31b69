"""Walks a model's graph, and lowers each layer into a schedule: one for a few steps, or one for long sequences."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from qlstm.engine.activations import activation_after
from qlstm.engine.delay_lines import DelayLine, delay_lines
from qlstm.engine.device import Device
from qlstm.engine.layers import heavy_multiplications, lower
from qlstm.engine.operation import StatePlace
from qlstm.engine.schedule import Schedule, Value
from qlstm.engine.stages import LoopTooHeavy, Pace, Site
from qlstm.model import Array, Conv1d, FloatDense, Layer, Model, State
from qlstm.model.loops import in_order
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, INPUT, Wire, element_of, source_of

MAX_STAGES = 128  # The time to compile a kernel grows faster than its length.
_MAX_LOOP_STAGES = 2 * MAX_STAGES
# On a loop, each session reads a matrix for itself, where a tiled kernel would read it once for many. So the loops may
# have only a few multiplications in heavy layers, or more if those are a small share of the model's weights.
_FEW_MULTIPLICATIONS, _MOST_MULTIPLICATIONS, _LOOPS_SHARE = 1 << 16, 1 << 20, 0.25

# Each layer's tiled operations, by its index. A model's schedules share them, and so their weights.
SharedOperations = defaultdict[int, list[Any]]


def _shape(layer: Layer) -> frozenset[tuple[str, str, tuple[int, ...]]]:
    return frozenset((name, each.values.dtype.name, each.values.shape) for name, each in layer.tensors.items())


class _Walk:
    """A schedule while it is built, and the labels that each of the model's sources has become in it."""

    def __init__(self, device: Device, model: Model, places: Sequence[StatePlace], shared: SharedOperations) -> None:
        self._device, self._model, self._places, self._shared = device, model, places, shared
        self.schedule = Schedule(model.input.size, model.input.dtype, device.family.lanes)
        # A layer that only moves values becomes a list of labels.
        self.lowered: dict[int, Value | Array] = {INPUT: self.schedule.input}
        self._absorbed: set[int] = set()  # The layers that a product applies itself
        self._shapes = Counter(map(_shape, model.layers))

    def site(self, index: int, pace: Pace) -> Site:
        has_twin = self._shapes[_shape(self._model.layers[index])] > 1
        return Site(self._device, self.schedule, self._places[index], pace, self._shared[index], has_twin)

    def line_site(self, line: DelayLine, pace: Pace) -> Site:
        row = StatePlace(self._places[0].row_bytes, {"line": 0})
        return Site(self._device, self.schedule, row, pace, scattered=line.places)

    def labels(self, source: int) -> Array:
        return found.labels if isinstance(found := self.lowered[source], Value) else found

    def read(self, wire: Wire) -> Array:
        if wire.run:
            return self.labels(wire.run)[: wire.size]
        result = wire.labels.copy()
        for source, at, elements in wire.parts:
            if source != CONSTANT:
                result[at] = self.labels(source)[elements]
        return result

    def add_layer(self, index: int, pace: Pace) -> None:
        if index in self._absorbed:
            return
        layer, site = self._model.layers[index], self.site(index, pace)
        reads = self.read(self._model.wiring.reads[index])
        is_tiled = isinstance(layer, FloatDense | Conv1d) and heavy_multiplications(layer) and pace is not Pace.LOOP
        # A CPU has no launch to save, and applies a function quicker to whole vectors.
        if is_tiled and not self._device.family.is_cpu and (activation := activation_after(self._model, index)):
            result = cast(Value, lower(layer, reads, replace(site, then=activation.defines)))
            result.can_be_output = False  # The product checks only that its own results are finite.
            self._absorbed.update(range(index + 1, activation.last + 1))
            self.lowered[FIRST_LAYER + activation.last] = result
        else:
            self.lowered[FIRST_LAYER + index] = lower(layer, reads, site)

    def add_line(self, line: DelayLine, value: Value) -> None:
        """From now on, the states' values that the line holds are read from `value`."""
        for source, at, elements in Wire(line.holds).parts:
            if source not in self.lowered:
                self.lowered[source] = np.zeros(self._model.signals[source].size, np.int64)
            self.labels(source)[elements] = value.labels[at]

    def limit_kernel(self) -> None:
        if len(self.schedule.open.stages) >= MAX_STAGES:
            self.schedule.end_kernel()

    def finish(self) -> Schedule:
        self.schedule.give(self.read(self._model.wiring.result), self._model.output.dtype)
        return self.schedule


def step_schedule(device: Device, model: Model, places: Sequence[StatePlace], shared: SharedOperations) -> Schedule:
    """The schedule with the fewest kernels. If the model feeds back, it takes only single steps."""
    walk, pace = _Walk(device, model, places, shared), Pace.SINGLE if model.feeds_back else Pace.SHORT
    # These states read a later layer. Each is listed under the last source that it waits for.
    waiting: dict[int, list[tuple[Site, Wire]]] = defaultdict(list)
    for index, (layer, wire) in enumerate(zip(model.layers, model.wiring.reads, strict=True)):
        source = FIRST_LAYER + index
        if isinstance(layer, State) and model.feeds_back:
            site = walk.site(index, pace)
            walk.lowered[source] = site.state("value", layer.output.size)
            waiting[max(source, wire.sources[-1])].append((site, wire))
        else:
            walk.add_layer(index, pace)
        for state_site, state_wire in waiting.pop(source, []):
            state_site.keep("value", walk.read(state_wire))
        walk.limit_kernel()
    return walk.finish()


def sequence_schedule(
    device: Device, model: Model, places: Sequence[StatePlace], shared: SharedOperations
) -> Schedule | None:
    """The schedule in which each loop has a kernel of its own. Returns None if one of them is too heavy for that."""
    lines = delay_lines(model, places) if model.feeds_back else []
    parts = _parts_in_order(model, lines)
    looping = [model.layers[index] for _, indices, is_loop in parts if is_loop for index in indices]
    weights = sum(tensor.values.size for layer in model.layers for tensor in layer.tensors.values())
    allowed = min(max(_FEW_MULTIPLICATIONS, _LOOPS_SHARE * weights), _MOST_MULTIPLICATIONS)
    if sum(map(heavy_multiplications, looping)) > allowed:
        return None

    walk = _Walk(device, model, places, shared)
    for own_lines, indices, is_loop in parts:
        if is_loop:
            try:
                _add_loop(walk, own_lines, indices)
            except LoopTooHeavy:
                return None
        elif own_lines:
            (line,) = own_lines
            site, size = walk.line_site(line, Pace.LONG), line.holds.size
            walk.add_line(line, site.recall("line", size, walk.read(Wire(line.feed)), size))
        else:
            walk.add_layer(indices[0], Pace.LONG)
        walk.limit_kernel()
    return walk.finish()


def _add_loop(walk: _Walk, lines: list[DelayLine], indices: list[int]) -> None:
    with walk.schedule.loop():
        sites = [walk.line_site(line, Pace.LOOP) for line in lines]
        values = [site.carried_state("line", line.holds.size) for site, line in zip(sites, lines, strict=True)]
        for line, value in zip(lines, values, strict=True):
            walk.add_line(line, value)
        for index in indices:
            walk.add_layer(index, Pace.LOOP)
        for site, line, value in zip(sites, lines, values, strict=True):
            site.keep("line", np.concatenate([value.labels[line.feed.size :], walk.read(Wire(line.feed))]))
        if len(walk.schedule.open.stages) > _MAX_LOOP_STAGES:
            raise LoopTooHeavy


def _parts_in_order(model: Model, lines: list[DelayLine]) -> list[tuple[list[DelayLine], list[int], bool]]:
    """Each part is a line, a layer's index, or the lines and layers of a loop. The lines replace the states."""
    # The graph's nodes are the lines and then the layers, so a line comes right after the layer that feeds it.
    first = len(lines)
    nodes_of: dict[int, Array] = {}  # for each value of a state
    for node, line in enumerate(lines):
        for source, _, elements in Wire(line.holds).parts:
            nodes_of.setdefault(source, np.zeros(model.signals[source].size, np.int64))[elements] = node

    def needs(wire: Wire) -> set[int]:
        nodes = {first + source - FIRST_LAYER for source in wire.sources if source not in nodes_of and source > INPUT}
        for source in nodes_of.keys() & set(wire.sources):
            elements = element_of(wire.labels[source_of(wire.labels) == source])
            nodes.update(np.unique(nodes_of[source][elements]).tolist())
        return nodes

    replaced = {first + source - FIRST_LAYER for source in nodes_of}
    wires = [*(Wire(line.feed) for line in lines), *model.wiring.reads]
    return [
        ([lines[node] for node in nodes if node < first], [node - first for node in nodes if node >= first], is_loop)
        for nodes, is_loop in in_order([needs(wire) for wire in wires])
        if nodes[0] not in replaced
    ]
