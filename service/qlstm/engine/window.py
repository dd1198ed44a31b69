"""A model with a window: its layers run on each step's window, as if that were a new session's sequence."""

from dataclasses import replace

import numpy as np

from qlstm.engine.arena import ALIGNMENT, ArenaPlan, Route
from qlstm.engine.device import Device
from qlstm.engine.families import round_up
from qlstm.engine.lowering import lower_for_windows
from qlstm.engine.operation import Launch, Launcher, StatePlace, Variant, item_group_size, item_groups
from qlstm.engine.pool import RowLayout
from qlstm.engine.source import C_TYPES, Defines
from qlstm.model import Model, Signal


def lower_windowed(device: Device, model: Model, place: StatePlace) -> tuple[list[Launcher], ArenaPlan]:
    """As `lower_model`. The windows, their outputs and the layers' state all lie in the arena."""
    window, inner = model.window or 1, model.with_window(None)
    scratch = RowLayout(inner)
    layers, arena_plan = lower_for_windows(device, inner, scratch.places, window)
    span = arena_plan.rounds.step
    fresh = np.zeros(scratch.row_bytes, np.uint8)
    state = inner.fresh_state()
    for padded, packed in scratch.spans:
        fresh[padded] = state[packed]

    sizes = [span * arena_plan.bytes_per_step, span * model.input.nbytes, span * model.output.nbytes]
    sizes += [2 * scratch.row_bytes, ALIGNMENT]
    inputs, outputs, rows, entries, total = np.cumsum([round_up(size, ALIGNMENT) for size in sizes]).tolist()
    places = {"SCRATCH_PLACE": rows, "SCRATCH_BYTES": scratch.row_bytes, "ENTRY_PLACE": entries}

    def mover(name: str, signal: Signal, values: int, defines: Defines) -> Variant:
        defines = {**places, **defines, "WINDOW": window, "SPAN": span, "SIZE": signal.size}
        defines |= {"TYPE": C_TYPES[signal.dtype], "GROUP_SIZE": item_group_size(device, values)}
        return Variant(device, ("window", name), defines, (), uses_arena=True, cost=32 * values * (window // span))

    offsets = {f"{name.upper()}_OFFSET": offset for name, offset in place.offsets.items()}
    filled = span * model.input.size + scratch.row_bytes // 16
    fill = mover("window_fill", model.input, filled, {"ROW_BYTES": place.row_bytes, **offsets})
    operations: list[Launcher] = [
        _Mover(replace(fill, constants=[device.constant(fresh)]), filled, window),
        *(_OnWindows(each, window, span, places) for each in layers),
        _Mover(mover("window_pick", model.output, model.output.size, {}), model.output.size, 1),
    ]
    routes = [
        Route(inputs if reads is None else span * reads, outputs if writes is None else span * writes, span * between)
        for reads, writes, between in arena_plan.routes
    ]
    routes = [Route(writes=inputs), *routes, Route(reads=outputs)]
    return operations, ArenaPlan(routes, total, arena_plan.rounds, counters=arena_plan.counters)


class _Mover:
    """A kernel that copies about `values` values for each window. Up to `readers` windows read the same value."""

    bytes_per_step = 0

    def __init__(self, variant: Variant, values: int, readers: int) -> None:
        self.variants, self._values, self._readers = [variant], values, readers

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        groups = item_groups(self.variants[0].device, sessions * steps, self._values)
        return [Launch(self.variants[0], groups, input_reads=1 + min(steps, self._readers))]


class _OnWindows:
    """One of the layers' operations, which takes `span` steps of every window in a round."""

    def __init__(self, operation: Launcher, window: int, span: int, places: Defines) -> None:
        self._operation, self._span = operation, span
        self._twins = {
            each: replace(each, defines={**each.defines, **places, "ON_WINDOWS": 1}, cost=window * each.step_cost)
            for each in operation.variants
        }
        self.variants = list(self._twins.values())
        self.bytes_per_step = span * operation.bytes_per_step

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        shape = sessions * steps, self._span
        launches = self._operation.plan(*shape, waiting)
        return [
            each._replace(variant=self._twins[each.variant], input_reads=1, streams=False, relays=False, windows=shape)
            for each in launches
        ]
