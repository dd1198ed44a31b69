"""Reads a source as the model of one step, by trying each way that its axes could be meant."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qlstm.convert.core.budget import Budget, OverBudget
from qlstm.convert.core.layout import Input, Layout, declared_inputs, layouts, output_places, port_shape
from qlstm.convert.core.options import Options
from qlstm.convert.core.pairing import with_batch_of_one
from qlstm.convert.core.roll import Roll
from qlstm.convert.core.source import Source
from qlstm.convert.core.states import States, close_states
from qlstm.convert.core.tape import NO_STREAM, Misfit, NotStreamable, Tape, Traced
from qlstm.convert.core.walk import walk
from qlstm.convert.optimise.cells import recognise_cells
from qlstm.convert.optimise.simplify import simplify
from qlstm.errors import InvalidModel
from qlstm.model import Array, Context, Model, Port, Rnn, bundle_bytes
from qlstm.model.draft import Draft
from qlstm.model.signal import MAX_SIGNAL_SIZE
from qlstm.model.wiring import constant_labels

_SHORTEST, _LONGEST = 7, 1 << 14  # lengths at which an open time axis is traced


class TooLarge(InvalidModel):
    """Reading the file would take too much memory or time."""


@dataclass(frozen=True)
class Reading:
    model: Model
    layout: Layout
    length: int
    constants: dict[str, Array]
    places: dict[str, Array]  # of each of the file's outputs, as `output_places` gives them
    states: States
    answers_once: bool  # and not for every step


class Reader:
    def __init__(self, source: Source, options: Options, check: Callable[[Reading], None], budget: Budget) -> None:
        self._source, self._options, self._check, self._budget = source, options, check, budget
        inputs, self._constants = declared_inputs(source, options)
        self._inputs = with_batch_of_one(inputs, options.states)
        self._failures: list[tuple[int, InvalidModel]] = []  # each with how far it came
        # Failures after which no other reading would be the one that the model's maker meant
        self._decisive: list[InvalidModel] = []
        self._recurring: list[tuple[Input, int]] = []  # the axes on which those came

    def read(self) -> Reading:
        try:
            return self._search()
        except OverBudget as error:
            cure = "Export one step, or a short example with a batch of 1, and leave out large computed constants"
            data = [each for each in self._inputs if each.name not in self._options.states]
            if shapes := [_shape_flag(each) for each in data if any(isinstance(size, str) for size in each.sizes)]:
                cure = f"It leaves sizes open; give those of one call with {' '.join(shapes)}, and 1 for a batch"
            raise TooLarge(f"{error}, which is the limit for a file of its size. {cure}") from None

    def _search(self) -> Reading:
        if not self._inputs:
            raise InvalidModel("has no input that varies; expected at least one")
        leaders = [each for each in self._inputs if each.name not in self._options.states]
        axes = [(each, axis) for each in leaders for axis in range(len(each.sizes))]
        if self._source.time_axis is not None:
            axes = [(self._inputs[0], self._source.time_axis)]
        open_axes = [(each, axis) for each, axis in axes if isinstance(each.sizes[axis], str)]
        for each, axis in open_axes:
            if found := self._try(each, axis):
                return found
        whole = None if self._decisive else self._try(self._inputs[0], None)
        if whole and (self._options.hop or _is_one_step(whole)):
            return whole
        for each, axis in [] if open_axes and self._decisive else axes:
            if (each, axis) not in open_axes and each.sizes[axis] != 1 and (found := self._try(each, axis)):
                return found
        if found := self._try_windows(axes):
            return found
        if whole and (whole.model.state_bytes or not self._decisive):
            return whole
        furthest = max(self._failures, key=lambda failure: failure[0])[1]
        raise self._refusal(self._decisive[0] if self._decisive else furthest, open_axes)

    def _try_windows(self, axes: list[tuple[Input, int]]) -> Reading | None:
        """For a file that cannot stream: runs it whole on a window, if that was asked for or is its format's rule."""
        asked, source = self._options.window, self._source
        by_rule = asked is None and source.least_window and not (source.stateful or self._options.hop)
        known = [(each, axis) for each, axis in axes if (each, axis) in self._recurring or source.time_axis is not None]
        for each, axis in known or (axes if isinstance(asked, int) else []):
            size = each.sizes[axis]
            window = asked if isinstance(asked, int) else size if by_rule and isinstance(size, int) else 0
            if window > 1 and (isinstance(size, str) or size == window):
                found = self._try(each, axis, window)
                if found and (found.answers_once or asked):
                    return found
        return None

    def _refusal(self, error: InvalidModel, open_axes: list[tuple[Input, int]]) -> InvalidModel:
        first = open_axes[0][0] if open_axes else self._inputs[0]
        shape = _shape_flag(first)
        if "--set" not in str(error) and (lengths := self._lengths()):
            sizes = [1 if size and size in lengths.sizes and isinstance(size, str) else size for size in first.sizes]
            return InvalidModel(
                f"cannot run one step at a time while it takes {lengths.name!r}, which seems to be the length of each "
                "sequence, as for pack_padded_sequence. A stream has none, so fix it with "
                f"--set {lengths.name}=N {_shape_flag(replace(first, sizes=tuple(sizes)))}, for any N such as 8"
            )
        if isinstance(error, NotStreamable) and any(layer.fresh_state() for layer in self._source.layers):
            return InvalidModel(f"{error}. Convert it from a float .keras or .onnx file")
        if isinstance(error, NotStreamable):
            own = "".join(f", which is {each.sizes[axis]}" for each, axis in self._recurring[:1] if not open_axes)
            how = f"give its sizes with {shape}, and add" if open_axes else "add"
            cached = f". If the file passes its state in and out, give the sizes of one call with {shape}, and --state"
            return InvalidModel(
                f"{error}, so it cannot run one step at a time along that axis. To run it whole on the latest steps, "
                f"add --window with their number{own}. To take the whole input as one step, "
                f"{how} --hop with the number of values that are new in each"
                + cached
                * (bool(open_axes) and len(self._inputs) > 1)
            )
        if isinstance(error, Misfit) and open_axes:
            return InvalidModel(f"{error}. The file leaves sizes open; give them with {shape}")
        return error

    def _lengths(self) -> Input | None:
        """The input that tells a recurrence where each sequence of a batch ends."""
        nodes = self._source.proto.graph.node
        needed = {name for node in nodes if node.op_type in ("LSTM", "GRU", "RNN") for name in node.input[4:5] if name}
        for node in reversed(nodes):
            if node.op_type != "Shape" and needed.intersection(node.output):
                needed.update(filter(None, node.input))
        return next((each for each in self._inputs if each.name in needed and each.dtype.kind in "iu"), None)

    def _try(self, leader: Input, axis: int | None, window: int | None = None) -> Reading | None:
        """The first reading in which that axis is time. None if all fail, or if the file makes no use of time there."""
        for layout in layouts(self._inputs, leader, axis):
            layout, length = replace(layout, window=window), window or layout.size(layout.time)
            tapes = [Tape(_SHORTEST if isinstance(length, str) else length, self._budget)]
            try:
                found = self._read_open(layout, tapes) if isinstance(length, str) else self._read(layout, tapes[0])
                if found and (not layout.batch or found.model.state_bytes):
                    self._check(found)
                    return found
            except InvalidModel as error:
                if layout.batch:
                    continue  # That axis was no batch, and the same reading without one comes next.
                self._failures.append(((1 + len(tapes[-1].calls)) * (1 if layout.time else 2), error))
                if axis is not None and (tapes[-1].recurs or isinstance(length, str)) and not isinstance(error, Misfit):
                    self._decisive.append(error)
                    self._recurring.append((leader, axis))
        return None

    def _read_open(self, layout: Layout, tapes: list[Tape]) -> Reading | None:
        """Traces at a length beyond the reach of every operator, and again at another, which must change nothing."""
        while True:
            tape, found = tapes[-1], None
            try:
                found = self._read(layout, tape)
            except InvalidModel:
                if 2 * tape.reach <= tape.length:
                    raise
            if 2 * tape.reach <= tape.length:
                break
            if 2 * tape.reach > _LONGEST:
                raise NotStreamable(f"spans {tape.reach} steps; expected at most {_LONGEST // 2}")
            tapes[-1] = Tape(2 * tape.reach + _SHORTEST, self._budget)
        longer = found and self._read(layout, Tape(tape.length + 4, self._budget))
        if found and not (longer and bundle_bytes(longer.model) == bundle_bytes(found.model)):
            raise NotStreamable("depends on the length of the stream, as a mean or a softmax across all steps does")
        return found

    def _read(self, layout: Layout, tape: Tape) -> Reading | None:
        draft, values, ports, length = Draft(), {}, {}, tape.length
        draft.input_type = self._source.codes or draft.input_type
        if layout.window:
            tape.filled = tape.input(np.arange(length), np.full(length, NO_STREAM))
            ports[int(tape.filled[0])] = draft.add(Context, constant_labels([1]), length)
        for each in self._inputs:
            times, streams, shape = layout.grid(each, length)
            if (size := math.prod(shape)) > MAX_SIGNAL_SIZE:
                raise Misfit(f"the input {each.name!r} has {size} values a step; expected at most {MAX_SIGNAL_SIZE}")
            values[each.name] = Traced(tape.input(times, streams), each.dtype)
            labels = draft.add_input(Port(each.name, shape)).ravel()
            if layout.window and each.name in layout.time:
                latest = draft.add(Context, labels, length * len(labels))
                labels = latest[np.argsort(np.argsort(times[streams <= 0], kind="stable"))]
            ports[int(values[each.name].labels.flat[0])] = labels
        outputs = {
            name: value.labels if isinstance(value, Traced) else constant_labels(value)
            for name, value in walk(self._source, tape, {**values, **self._constants}).items()
        }
        if empty := [name for name, labels in outputs.items() if not labels.size]:
            raise Misfit(f"the output {empty[0]!r} is empty; expected values")
        count = int(layout.size(layout.batch))
        places = {name: output_places(tape, name, labels, count) for name, labels in outputs.items()}
        each_step = {name for name, where in places.items() if where.shape[1] > 1}
        answers_once = not each_step
        if layout.window:
            answers_once &= all(len(np.unique(tape.times(labels))) <= 2 for labels in outputs.values())
            places = {name: where[:, -1:] for name, where in places.items()}
            tape.collapse()
        roll = Roll(tape, draft, ports)
        last = {name: labels.ravel()[places[name][0, -1]] for name, labels in outputs.items()}
        roll.step({name: np.reshape(labels, port_shape(labels.shape)) for name, labels in last.items()})
        lengths = [where.shape[1] for where in places.values()]
        if layout.time and not (layout.window or self._uses_time(layout, roll, lengths)):
            return None
        recognise_cells(draft, self._budget.check)
        states = close_states(
            draft, roll.starts, {*each_step, *self._source.answers}, self._options, self._source.fresh, layout.time
        )
        simplify(draft, self._budget.check)
        return Reading(draft.model(), layout, length, self._constants, places, states, answers_once)

    def _uses_time(self, layout: Layout, roll: Roll, lengths: list[int]) -> bool:
        """Any axis of a fixed size can be cut into steps, so it takes more than that to show that one is time."""
        length, ranks = layout.size(layout.time), [len(each.sizes) for each in self._inputs if each.name in layout.time]
        if roll.recurs or self._source.time_axis is not None:
            return True
        return roll.looks_back and (isinstance(length, str) or (set(lengths) == {length} and ranks[0] > 2))


def _shape_flag(input: Input) -> str:
    return f"--shape {input.name}=" + ",".join(str(size) if isinstance(size, int) else "N" for size in input.sizes)


def _is_one_step(whole: Reading) -> bool:
    """Whether the file keeps state from call to call, with no sign of several steps in a call."""
    long_cells = [layer for layer in whole.model.layers if isinstance(layer, Rnn) and layer.length > 1]
    return bool(whole.model.state_bytes) and not any(whole.states.assumed or layer.carried for layer in long_cells)
